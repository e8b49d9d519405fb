"""Ways to get the same values off the device, on a step of 60k params and 32 tokens."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import optax

import eqtools
from benchmarks.timing import take_turns
from benchmarks.transformer import OPTIMIZER, Discard, Loop, apply, loss, make, whole_step
from eqtools.transforms._watching._readings import find_readings

STEPS = 64


def main() -> None:
    model, tokens = make(layers=2, width=44, rows=1, context=32)
    probed = eqtools.transforms.instrument(OPTIMIZER, *eqtools.probes.defaults())
    sink = Discard()

    def with_scalars(carry: Any, tokens: Any) -> tuple[Any, dict[str, jax.Array]]:
        """A step, and the default probes' values as a dict of scalars."""
        value, grads = jax.value_and_grad(loss)(carry[0], tokens)
        carry = apply(probed, carry, value, grads)
        (readings,) = find_readings(carry[1])
        floats = jax.lax.bitcast_convert_type(readings.cells[1], jnp.float32)
        return carry, {"loss": value} | {
            k: floats[at[0]] for k, at in readings.schema.cells.items()
        }

    def write(values: dict[str, Any]) -> None:
        sink.write([{key: float(x) for key, x in values.items()}])

    def by_debug_callback(carry: Any, tokens: Any) -> Any:
        carry, values = with_scalars(carry, tokens)
        jax.debug.callback(write, values)
        return carry

    class Returned(Loop):
        def __call__(self) -> None:
            for _ in range(self.count):
                self.carry, values = self.step(self.carry, self.inputs)
                write(jax.device_get(values))

    def loop(tx: Any, step: Any = None, kind: type[Loop] = Loop, **options: Any) -> Loop:
        return kind(step or whole_step(tx), (model, tx.init(model)), tokens, STEPS, **options)

    rows = Discard()
    with contextlib.ExitStack() as loggers:

        def watched(**options: Any) -> Loop:
            logger = loggers.enter_context(eqtools.Logger(rows))
            tx = eqtools.watch(OPTIMIZER, logger, **options)
            return loop(tx, after=lambda carry: logger.flush(carry[1], wait=True))

        contenders = {
            "bare": loop(OPTIMIZER),
            "scalars by debug.callback": loop(probed, by_debug_callback),
            "scalars returned and fetched": loop(probed, with_scalars, Returned),
            "watch, callback": watched(),
            "watch, callback every 32": watched(buffer=32),
            "watch, pull": watched(callback=False, buffer=STEPS),
        }
        seconds = take_turns(contenders, rounds=21)
    print(f"{optax.tree.size(model):,} params, {rows.values} values a row")
    for name, time in seconds.items():
        print(f"{name}: {time / STEPS * 1e3:.2f} ms a step, {time / seconds['bare']:.1f}x bare")
    for ours, theirs in [
        ("watch, callback", "scalars by debug.callback"),
        ("watch, pull", "scalars by debug.callback"),
        ("watch, pull", "scalars returned and fetched"),
    ]:
        print(f"{ours} is {seconds[theirs] / seconds[ours]:.1f}x as fast as {theirs}")


if __name__ == "__main__":
    main()
