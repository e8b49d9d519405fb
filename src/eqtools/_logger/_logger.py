"""The logger, which takes rows from streams and from the loop, and gives them to the sinks."""

import atexit
import os
import signal
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex, final, get_args

import jax
import numpy as np
from jaxtyping import Int32, PyTree

from eqtools._doctor import Finding, LiveDoctor, Rule
from eqtools._logger._callback import (
    REFUSAL_ADVICE,
    Receive,
    is_refusal,
    wait_for_other_threads,
    wait_for_steps,
)
from eqtools._logger._doctor_sink import DoctorSink, OnFinding
from eqtools._logger._held import rings_in
from eqtools._logger._loop_rows import checked_step, row_of, size_of
from eqtools._logger._packed import Packed
from eqtools._logger._receiver import Receiver
from eqtools._logger._ring import parcel_of
from eqtools._logger._sources import Arrival, Sources
from eqtools._logger._streams import Stream, Streams
from eqtools._logger._warnings import AFTER_CLOSING, Warnings
from eqtools._logger._worker import Call, Worker
from eqtools._run import LOOP, Batch, Replaced
from eqtools.sinks._base import Sink, Status

_SECONDS_AFTER_AN_ERROR = 5.0
_SECONDS_HELD = 30.0


@final
class Logger:
    """Takes rows from `stream` and from `log`, and gives each to every sink, in order.

    Each sink has its own thread and its own backlog, of at most 16 MiB in memory and the rest in
    a temporary file. A slow or failing sink costs one warning and holds up nothing else. Use the
    logger as a context manager, or let it close when the interpreter exits.

    A logger can be pickled, so `cloudpickle` takes a watched optimizer. Where the logger is still
    open, loading gives that very logger. Elsewhere it gives a new one with copies of the sinks.

    Args:
        *sinks: Where rows go.
        timeout: Seconds that `close` and a waiting `flush` give a sink that makes no progress,
            and that a TPU's callback may be late by. When an exception leaves the `with` block,
            the sinks get five seconds in all.
        doctor: Run the rules of `eqtools.report.diagnose` live, or a list of `report.Rule`s. Each
            finding is printed and joins `findings`. All but notes are sent as alerts by the sinks
            that can, such as `Wandb`.
        on_finding: A function to call with each finding, which turns the doctor on. It runs on
            the doctor's own thread, so have it set a flag that the loop reads.
        score: The key that the doctor judges by in place of the loss, as for `diagnose`.

    Example:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import eqtools
        >>> params = grads = jnp.array([3.0, 4.0])
        >>> with eqtools.Logger(memory := eqtools.sinks.Memory()) as logger:
        ...     tx = eqtools.watch(optax.sgd(0.1), logger, callback=False)
        ...     updates, state = tx.update(grads, tx.init(params), params)
        ...     logger.flush(state)  # With no callback, the row waited on the device.
        ...     logger.log(0, {"val/loss": 0.5})
        >>> round(memory.rows[0]["norm/grad"], 3), memory.rows[1]
        (5.0, {'step': 0, 'val/loss': 0.5})
    """

    def __init__(
        self,
        *sinks: Sink,
        timeout: float = 30.0,
        doctor: bool | Sequence[Rule] = False,
        on_finding: OnFinding | None = None,
        score: str | None = None,
    ) -> None:
        for sink in sinks:
            if isinstance(sink, type) or not isinstance(sink, Sink):
                raise TypeError(
                    f"{sink!r} is not a sink: an object with `write(rows)` and `close()`. Pass "
                    "sinks one by one, and wrap a function in `eqtools.sinks.Callback`."
                )
        if not timeout > 0:
            raise ValueError(f"`timeout` must be a positive number of seconds, not {timeout!r}.")
        if on_finding is not None and not callable(on_finding):
            raise TypeError(f"`on_finding` must be a function of one finding, not {on_finding!r}.")
        doctor = doctor or on_finding is not None
        self._begin(uuid.uuid4().hex, sinks, timeout, doctor, on_finding, score)
        # Among several processes only one gets rows, and the others must not start a run.
        if not jax.distributed.is_initialized():
            self._tell(Call("open"))

    def _begin(
        self,
        identity: str,
        sinks: Sequence[Sink],
        timeout: float,
        doctor: bool | Sequence[Rule],
        on_finding: OnFinding | None,
        score: str | None,
    ) -> None:
        live = LiveDoctor(None if isinstance(doctor, bool) else doctor, score=score)
        self._identity, _LOGGERS[identity] = identity, self
        self._timeout = timeout
        self._process = os.getpid()
        self._closed = False
        self._warnings = Warnings()
        self._lock = threading.RLock()  # Every sink gets rows and rewinds in the same order.
        self._streams = Streams()
        self._sources = Sources(self._streams, self._pass_on, self._warnings)
        self._receiver = Receiver(self._streams, self._deliver, timeout, self._warnings)
        self._callbacks: dict[tuple[Stream, bool], Receive] = {}
        self._deadline: threading.Timer | None = None  # for the rows that `_sources` holds back
        self._sinks = [Worker(sink, self._sources.forms) for sink in sinks]
        self._doctor_option, self._on_finding, self._score = doctor, on_finding, score
        needed = doctor or any(getattr(sink, "needs_findings", False) for sink in sinks)
        self._doctor = (
            DoctorSink(live, self._tell, on_finding, silent=not doctor) if needed else None
        )
        self._doctors = [Worker(self._doctor, self._sources.forms)] if self._doctor else []
        atexit.register(self._close_at_exit)

    def __reduce__(self) -> tuple[Callable[..., "Logger"], tuple[object, ...]]:
        sinks = [worker.sink for worker in self._sinks]
        doctor = self._doctor_option, self._on_finding, self._score
        return _unpickled, (self._identity, sinks, self._timeout, *doctor)

    @property
    def findings(self) -> list[Finding]:
        """What the live doctor has found so far, in the order in which it told it.

        The doctor works on a thread of its own, a little behind the loop, and
        `flush(opt_state, wait=True)` waits for it. A rollback takes no finding off the list.

        Example:
            >>> import eqtools
            >>> with eqtools.Logger(doctor=True) as logger:
            ...     logger.log(0, {"loss": 2.0})
            ...     logger.log(1, {"loss": float("nan")})
            >>> [(finding.kind, finding.step, finding.severity) for finding in logger.findings]
            [('nonfinite', 1, 'failure')]
        """
        if self._doctor is None or not self._doctor_option:
            raise RuntimeError("This logger has no doctor. Make it with `doctor=True`.")
        return list(self._doctor.findings)

    def log(self, step: SupportsIndex, values: Mapping[str, Any]) -> None:
        """Add a row of your own, such as a validation loss or a sample of text.

        A key that counts its steps again opens a new segment of the run, unless the loop called
        `rewind` or an optimizer was restored.

        Args:
            step: The step that the values belong to, from 0 up.
            values: Numbers, strings and histograms by key. The call waits for any that are still
                being computed on a device.
        """
        self._check_open()
        self._deliver(Batch.of(row_of(step, values)))

    def rewind(self, step: SupportsIndex, opt_state: PyTree = None) -> None:
        """Say that the loop goes back to `step`, so that what it logged from there on is replaced.

        Call it after restoring a checkpoint. It takes effect with the next row. A restored
        optimizer replaces its own rows, and after `rewind(0)` so does a fresh one.

        Args:
            step: The first step of `log` that no longer counts.
            opt_state: The restored state, for pull delivery. The rows that it still holds are then
                not logged a second time.

        Example:
            >>> import eqtools
            >>> with eqtools.Logger(eqtools.sinks.Jsonl("metrics.jsonl")) as logger:
            ...     logger.log(40, {"sample": "nan nan nan"})
            ...     logger.rewind(20)
            ...     logger.log(20, {"lr": 0.01})
            >>> eqtools.report.read_run("metrics.jsonl")
            [{'step': 20, 'lr': 0.01}]
        """
        self._check_open()
        mark, rings = (
            Replaced(LOOP, checked_step(step)),
            () if opt_state is None else rings_in(opt_state),
        )
        if os.getpid() == self._process:
            self._wait_for_every_thread()
            for ring in rings:
                self._receiver.restore(ring)
        self._deliver(mark)

    def alert(self, title: str, text: str) -> None:
        """Send an alert of your own through the sinks that can, such as `Wandb`."""
        self._check_open()
        self._tell(Call("alert", (title, text)))

    def flush(self, opt_state: PyTree = None, *, wait: bool | None = None) -> None:
        """Fetch the rows that `opt_state` still holds, and pass them on to the sinks.

        Args:
            opt_state: The latest state of a watched optimizer, or any pytree that holds it, such as
                a `TrainState` or an `nnx.Optimizer`. The call waits for its step, and for every
                callback up to it. Without a state it waits for the steps in flight, and on a TPU
                until their callbacks have stopped coming for a second.
            wait: If true, return once every sink has every row and the files are on disk. If false,
                do not wait for sinks. By default, wait only for the sinks that keep up, so that a
                slow one cannot stall a loop; without `opt_state`, wait for all.
        """
        self._check_open()
        if os.getpid() != self._process:
            return
        rings = [] if opt_state is None else rings_in(opt_state)
        if opt_state is None:
            self._wait_for_every_thread()
            self._receiver.sequencer.settle()
        else:
            wait_for_steps()
        pulled = [self._receiver.fetch(ring) for ring in rings]
        if wait or not any(pulled):  # After a pull, another optimizer's flush may be next.
            self._release()
        if wait is False:
            return
        fully, start = wait or opt_state is None, time.monotonic()
        if fully:
            self._tell(Call("sync"))
        for worker in self._workers:
            worker.hurry()
        for worker in self._workers:
            if fully:
                worker.wait(start, self._timeout)
            else:
                worker.wait_if_quick()

    def close(self, status: Status | None = None) -> None:
        """Wait for the steps in flight, write their rows and close the sinks.

        Only the first call counts, so it may come inside the logger's `with` block.

        Args:
            status: How the run ended, for sinks that show it, as wandb does: "finished", "failed"
                or "preempted". By default it has failed if an exception is being handled, as in a
                `finally` block, and has finished otherwise.
        """
        if status not in (None, *get_args(Status)):
            raise ValueError(f"`status` must be one of {get_args(Status)}, not {status!r}.")
        self._close(status or _status_after(sys.exception()), float("inf"))

    def __enter__(self) -> "Logger":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._explains(error):
            error.add_note(REFUSAL_ADVICE)
        orderly = error is None or isinstance(error, SystemExit)
        self._close(_status_after(error), float("inf") if orderly else _SECONDS_AFTER_AN_ERROR)

    def _close_at_exit(self) -> None:
        # Python keeps the exception that ended a script. At a prompt, one does not end anything.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error is not None and self._explains(error):
            print(REFUSAL_ADVICE, file=sys.stderr)
        self._close(_status_after(error), float("inf"))

    def _explains(self, error: BaseException) -> bool:
        """JAX refuses a callback once the step is traced, when no code of ours is running."""
        return is_refusal(error) and self._has_callbacks()

    def _has_callbacks(self) -> bool:
        return any(stream.callback for stream in self._streams.all())

    def _wait_for_every_thread(self) -> None:
        wait_for_steps()
        if self._has_callbacks():
            wait_for_other_threads()

    def _close(self, status: Status, seconds: float) -> None:
        # A forked child has this object but not its threads, and the sinks are the parent's.
        if self._closed or os.getpid() != self._process:
            return
        atexit.unregister(self._close_at_exit)
        try:
            self._wait_for_every_thread()
            self._receiver.sequencer.settle(seconds)
        finally:
            self._release()
            self._closed, start = True, time.monotonic()
            if status != "finished":
                self._tell(Call("mark", (status,)))
            for workers in (self._doctors, self._sinks):  # The doctor's alerts go to the sinks.
                for worker in workers:
                    worker.end()
                for worker in workers:
                    if not worker.wait(start, self._timeout, start + seconds):
                        worker.abandon()
        if self._receiver.close() and self._sinks:
            self._warnings.once(
                "unflushed",
                "the logger closed while the last rows may still be on the device. With "
                "`callback=False`, call `logger.flush(opt_state)` after the last step.",
            )

    @property
    def _workers(self) -> list[Worker]:
        return self._doctors + self._sinks

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("This logger is closed. Log and flush inside its `with` block.")

    def _callback(self, stream: Stream, *, can_lag: bool) -> Receive:
        """The function that a stream's program calls with each parcel."""
        take = self._receiver.sent
        if can_lag:
            self._receiver.sequencer.expect(stream.schema)
            take = self._receiver.sequencer.put

        def receive(words: Int32[np.ndarray, "*members words"]) -> None:
            take(stream, parcel_of(words))

        # A program that is dropped while it runs no longer keeps its function alive.
        return self._callbacks.setdefault((stream, can_lag), receive)

    def _deliver(self, item: Arrival | Batch | Replaced) -> None:
        if os.getpid() != self._process:
            self._warnings.once(
                "forked", "rows logged in a forked process are dropped. Log in the parent."
            )
        elif self._closed:
            self._warnings.once("closed", AFTER_CLOSING)
        else:
            with self._lock:
                self._sources.put(item)
                self._time_held_rows()

    def _release(self) -> None:
        """Pass on the rows that wait for their source to be settled."""
        with self._lock:
            self._sources.release(now=True)
            self._time_held_rows()

    def _time_held_rows(self) -> None:
        if self._sources.waiting and self._deadline is None:
            self._deadline = threading.Timer(_SECONDS_HELD, self._release)
            self._deadline.daemon = True
            self._deadline.start()
        elif not self._sources.waiting and self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _pass_on(self, item: Packed | Batch) -> None:
        rows, size = (item.rows, item.nbytes) if isinstance(item, Packed) else (1, size_of(item))
        for worker in self._workers:
            worker.put(item, rows, size)

    def _tell(self, call: Call) -> None:
        for worker in self._sinks:
            worker.put(call)


_LOGGERS: weakref.WeakValueDictionary[str, Logger] = weakref.WeakValueDictionary()


def _unpickled(
    identity: str,
    sinks: Sequence[Sink],
    timeout: float,
    doctor: bool | Sequence[Rule],
    on_finding: OnFinding | None = None,
    score: str | None = None,
) -> Logger:
    """The logger itself if it is open in this process, and otherwise a new one like it."""
    logger = _LOGGERS.get(identity)
    if logger is None or logger._closed or logger._process != os.getpid():
        logger = object.__new__(Logger)
        logger._begin(identity, sinks, timeout, doctor, on_finding, score)
    return logger


def _status_after(error: BaseException | None) -> Status:
    """How a run ended, given the exception that ended it."""
    if not isinstance(error, SystemExit):
        return "finished" if error is None else "failed"
    if error.code == 128 + signal.SIGTERM:  # This is how a handler of that signal exits by custom.
        return "preempted"
    return "failed" if error.code else "finished"
