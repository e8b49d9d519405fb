"""The JAX primitive by which a step calls the host, and the wait for steps in flight.

On one CPU device it lowers to the call of `_ffi.py`, and elsewhere to `io_callback`. It differs
from that in three ways:

- Under `vmap` it calls once, with the parcels of all members.
- The ring passes through it, so differentiating a `scan` does not drop it.
- On a CPU its effect is hidden once tracing is over. JAX dispatches a program with an effect from
  Python, which takes milliseconds for a model's arrays. Until then the effect is that of
  `io_callback`, so JAX refuses it wherever steps would run twice or be thrown away.
"""

import atexit
import contextlib
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import JaxprEqn, Primitive, get_opaque_trace_state, no_effects
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array, ArrayLike, Bool, Int32

from eqtools._logger import _ffi
from eqtools._logger._ffi import Receive
from eqtools._logger._held import reports_here

REFUSAL_ADVICE = (
    "eqtools: a watched optimizer calls the host, which JAX does not allow in a `cond` or a "
    "`while_loop` that `vmap` maps, nor in a `jax.checkpoint` that is differentiated. Pass "
    "`callback=False` to `watch` or `stream`, and call `logger.flush(opt_state)` at least every "
    "`buffer` steps."
)

_send_p = Primitive("eqtools_send")


def send(
    ring: Int32[Array, " words"], envelope: Int32[Array, " 2"], due: Bool[Array, ""], to: Receive
) -> Int32[Array, " words"]:
    """If `due`, call `to` with a NumPy copy of `envelope` and `ring`, end to end. Gives `ring`."""
    return _send_p.bind(ring, envelope, due, receive=to, hidden=False)


def is_refusal(error: BaseException) -> bool:
    """Whether this is one of the errors with which JAX refuses a callback."""
    return "effects not supported" in str(error).lower().replace("effect ", "effects ")


def callbacks_can_lag() -> bool:
    """Whether a callback may reach the host after its step has ended, or after a later one.

    On a CPU or a GPU the program runs the callback itself. A TPU only sends the operands off, and
    would wait for the host on every call if the callback had a result or were ordered.
    """
    return jax.default_backend() not in ("cpu", "gpu")


def wait_for_steps() -> None:
    """Wait until every step with a callback that this thread dispatched has ended."""
    jax.effects_barrier()
    if not _effects_were_hidden:
        return
    # The CPU runs a device's programs in order, but for the tiniest, and so it does those that span
    # several devices.
    devices = jax.local_devices()
    mesh = jax.sharding.Mesh(devices, "all")
    places = [*devices, jax.NamedSharding(mesh, jax.P())] if len(devices) > 1 else devices
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        square = np.ones((32, 32), np.float32)
        jax.block_until_ready([_square(jax.device_put(square, place)) for place in places])


def wait_for_other_threads() -> None:
    """Wait for their steps too. JAX has no barrier for those, so this waits for what they make."""
    for array in jax.live_arrays():
        # It may have been donated meanwhile, and a failed program is its own thread's business.
        with contextlib.suppress(RuntimeError):
            array.block_until_ready()


_effects_were_hidden = False
_square = jax.jit(lambda x: x @ x)


@functools.cache
def _wait_at_exit() -> None:
    """A step that calls into an interpreter that is shutting down would abort the process."""

    def wait(process: int) -> None:
        if os.getpid() == process:  # A forked child has none of JAX's threads.
            wait_for_steps()
            wait_for_other_threads()

    atexit.register(wait, os.getpid())


@functools.cache
def _io_effects() -> Any:
    return jax.make_jaxpr(lambda: io_callback(print, None))().effects


@_send_p.def_effectful_abstract_eval
def _abstract_eval(ring: Any, *_: Any, receive: Receive, hidden: bool) -> tuple[Any, Any]:
    return ring, no_effects if hidden else _io_effects()


@_send_p.def_impl
def _eagerly(ring: Any, envelope: Any, due: Any, *, receive: Receive, hidden: bool) -> Any:
    if reports_here(ring) and np.any(np.asarray(due)):
        receive(np.concatenate([envelope, ring], axis=-1))
    return ring


def _lower(
    context: Any, *operands: Any, receive: Receive, hidden: bool, on_cpu: bool = False
) -> Any:
    module = context.module_context
    # The direct call cannot say which of several devices is to make it.
    direct = on_cpu and getattr(module.axis_context, "num_devices", 0) == 1 and _ffi.is_available()
    if direct:
        module.add_keepalive(receive)
        _wait_at_exit()

    def copy_out(parcel: Any) -> None:
        # JAX work could hang in a callback, and the runtime's buffer lasts only for the call.
        receive(np.asarray(parcel).copy())

    def call(parcel: Array) -> None:
        if direct:
            _ffi.call(receive, parcel)
        else:
            io_callback(copy_out, None, parcel)

    def program(ring: Array, envelope: Array, due: Array) -> Array:
        parcel = jnp.concatenate([envelope, ring], axis=-1)
        jax.lax.cond(due.any(), call, lambda _: None, parcel)
        return ring

    return mlir.lower_fun(program, multiple_results=False)(context, *operands)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Any, int]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    whole = (
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    )
    return _send_p.bind(*whole, **params), 0


def _jvp(primals: Sequence[ArrayLike], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return _send_p.bind(*primals, **params), tangents[0]


def _keep(*arguments: Any) -> tuple[list[bool], JaxprEqn]:
    """The rule for dead-code elimination, which is JAX's last pass before it lowers a program."""
    global _effects_were_hidden
    equation = arguments[-1]  # What comes before it depends on JAX's version.
    with jax.core.eval_context():
        outermost = get_opaque_trace_state()
    # Differentiation runs this pass too, and a transformation around it must still see the effect.
    if jax.default_backend() == "cpu" and get_opaque_trace_state() == outermost:
        _effects_were_hidden = True
        equation = equation.replace(params=equation.params | {"hidden": True}, effects=no_effects)
    return [True] * len(equation.invars), equation


# On a TPU each callback needs a channel of its own, which a cached lowering would not give it.
mlir.register_lowering(_send_p, _lower, cacheable=False)
mlir.register_lowering(_send_p, functools.partial(_lower, on_cpu=True), "cpu", cacheable=False)
batching.primitive_batchers[_send_p] = _batch
ad.primitive_jvps[_send_p] = _jvp
partial_eval.dce_rules[_send_p] = _keep
