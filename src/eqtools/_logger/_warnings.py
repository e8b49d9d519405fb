"""Warnings from the logger's threads and callbacks.

An exception there would end a sink's thread or the training step. So a warning that the user's
filter turns into an error is printed, and not raised.
"""

import sys
import warnings

AFTER_CLOSING = "rows came after the logger closed. Train inside its `with` block."


class Warnings:
    """Gives one warning for each kind of trouble, however often that trouble recurs."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, kind: str, message: str) -> None:
        """Warn with `message`, unless there has been a warning of this `kind`."""
        if kind in self._given:
            return
        self._given.add(kind)
        try:
            warnings.warn(f"eqtools: {message}", RuntimeWarning, stacklevel=2)
        except RuntimeWarning as warning:
            print_in_place_of_raising(warning)


def print_in_place_of_raising(warning: RuntimeWarning) -> None:
    """Show a warning that was meant to be an error. The test suite listens here, to fail on it."""
    print(warning, file=sys.stderr)
