"""Tracing and compiling a watched step of 28 and of 304 leaves, and the probes' state at scale."""

import warnings

import jax
import optax

import eqtools
from benchmarks.timing import take_turns
from benchmarks.transformer import OPTIMIZER, make, whole_step
from eqtools.lm.model import GPT, Architecture


def compare(layers: int, width: int, rounds: int) -> None:
    """Print the times for a transformer of this size."""
    model, tokens = make(layers=layers, width=width, rows=4, context=64)
    with eqtools.Logger() as logger:

        def build(tx: optax.GradientTransformationExtraArgs) -> None:
            jax.clear_caches()
            carry = (model, jax.eval_shape(tx.init, model))
            jax.jit(whole_step(tx), donate_argnums=0).lower(carry, tokens).compile()

        watched = eqtools.watch(OPTIMIZER, logger)
        seconds = take_turns(
            {"bare": lambda: build(OPTIMIZER), "watched": lambda: build(watched)}, rounds
        )
    print(
        f"{len(jax.tree.leaves(model))} leaves: {seconds['watched']:.1f} s against "
        f"{seconds['bare']:.1f} s bare, {seconds['watched'] / seconds['bare']:.2f}x"
    )


def main() -> None:
    compare(2, 44, 7)
    compare(25, 128, 3)
    large = jax.eval_shape(lambda: GPT(Architecture(50257, 1024, 48, 1600, 25), jax.random.key(0)))
    with warnings.catch_warnings(action="ignore"):
        state = eqtools.probes.cost(eqtools.probes.defaults(), large).state_bytes
    print(
        f"default probe state at {optax.tree.size(large) / 1e9:.2f}B params: {state / 1e6:.3f} MB"
    )


if __name__ == "__main__":
    main()
