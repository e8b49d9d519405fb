"""Walking the operations that hold a program: calls, loops, branches and custom derivatives.

Each is built again with JAX's own function for it, around a walk through its program. The figures
come out as more results.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import eval_jaxpr
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.sharding import PartitionSpec

from eqtools._observe._follow import sliced, without_axis
from eqtools._observe._programs import bind, needed, opened, params_of, scan_inputs
from eqtools._observe._values import Value, Weight, latest
from eqtools._observe._walk import Rule, Walk, on_mesh
from eqtools._tree._sharding import manual_axes
from eqtools.probes._seen import (
    FIELDS,
    TIMES,
    Seen,
    across_devices,
    each_field,
    varying_over,
    without_leading_axes,
)


class _Body:
    """A program as a function for JAX to trace. Afterwards it knows its results' origins."""

    def __init__(
        self, walk: Walk, program: Any, inputs: Sequence[Value], wanted: Sequence[bool]
    ) -> None:
        self.walk, self.program, self.inputs, self.wanted = walk, program, inputs, wanted
        self.start = walk.clock.time
        self.origins: list[Value] = []

    def run(self, inputs: Sequence[Value], **changes: Any) -> tuple[list[Any], Seen]:
        self.walk.clock.time = self.start  # JAX may trace a body twice.
        inner = self.walk.inner(**changes)
        results = inner.run(self.program, inputs, self.wanted)
        self.origins = [value.leaving(self.inputs) for value in results]
        return _arrays(results), inner.seen()

    def __call__(self, *arrays: Any) -> tuple[list[Any], Seen]:
        return self.run(_holding(self.inputs, arrays))

    def finish(self, arrays: Sequence[Any], seen: Seen) -> list[Value]:
        self.walk.parts.append(seen)
        return _holding(self.origins, arrays)


def _arrays(values: Sequence[Value]) -> list[Any]:
    return [value.array for value in values]


def _holding(values: Sequence[Value], arrays: Sequence[Any]) -> list[Value]:
    return [value.holding(array) for value, array in zip(values, arrays, strict=True)]


def _call(
    walk: Walk, eqn: JaxprEqn, inputs: Sequence[Value], wanted: Sequence[bool]
) -> list[Value]:
    """The compiler inlines a nested `jit`, so all that must be kept of one is its shardings."""

    def placed(values: Sequence[Value], which: str) -> list[Value]:
        shardings = eqn.params.get(which) or [None] * len(values)
        return [
            value.holding(jax.jit(lambda x: x, **{which: sharding})(value.array))
            if isinstance(sharding, jax.sharding.Sharding)
            else value
            for value, sharding in zip(values, shardings, strict=True)
        ]

    program = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return placed(walk.run(program, placed(inputs, "in_shardings"), wanted), "out_shardings")


def _remat(
    walk: Walk, eqn: JaxprEqn, inputs: Sequence[Value], wanted: Sequence[bool]
) -> list[Value] | None:
    # In a backward pass that the loss itself takes, building it again would lose its barrier.
    if eqn.params["differentiated"] and eqn.params["prevent_cse"]:
        return None
    body = _Body(walk, eqn.params["jaxpr"], inputs, wanted)
    options = {name: eqn.params[name] for name in ("prevent_cse", "policy")}
    return body.finish(*jax.checkpoint(lambda *xs: body(*xs), **options)(*_arrays(inputs)))


def _remat3(
    walk: Walk, eqn: JaxprEqn, inputs: Sequence[Value], wanted: Sequence[bool]
) -> list[Value]:
    params = params_of(eqn)
    body = _Body(walk, params["jaxpr"], inputs, wanted)
    again = jax.checkpoint(lambda *xs: body(*xs), policy=params["policy"])
    return body.finish(*again(*_arrays(inputs)))


def _scan(
    walk: Walk, eqn: JaxprEqn, inputs: Sequence[Value], wanted: Sequence[bool]
) -> list[Value] | None:
    length, reverse, (fixed, carried) = (
        eqn.params["length"],
        eqn.params["reverse"],
        scan_inputs(eqn),
    )
    if not length:
        return None
    jaxpr, _ = opened(eqn.params["jaxpr"])
    constants, start, rows = (
        inputs[:fixed],
        inputs[fixed : fixed + carried],
        inputs[fixed + carried :],
    )
    # A carry that is needed after the loop, or in it, is needed from each iteration.
    wanted, before = list(wanted), None
    while wanted != before:
        before, live = list(wanted), needed(jaxpr, wanted)
        for i in range(carried):
            wanted[i] |= jaxpr.invars[fixed + i] in live
    # A carry stays a weight only if the body hands it on as it came.
    start = [
        value
        if jaxpr.outvars[i] is jaxpr.invars[fixed + i]
        else Value(value.array, (), value.after)
        for i, value in enumerate(start)
    ]
    body = _Body(walk, eqn.params["jaxpr"], inputs, wanted)

    def step(carry: list[Any], row: tuple[Any, list[Any]]) -> tuple[list[Any], Any]:
        index, arrays = row
        layer, own = walk.layer, []
        for value, array in zip(rows, arrays, strict=True):
            weights = tuple(without_axis(sliced(x, 0, index, 1), 0) for x in value.weights)
            own.append(Value(array, weights, value.after))
            for old, new in zip(value.weights, weights, strict=True):
                layer = new if old.axes and not (new.axes or new.joined) else layer
        fixed_values = _holding(constants, _arrays(constants))
        results, seen = body.run([*fixed_values, *_holding(start, carry), *own], layer=layer)
        return results[:carried], (results[carried:], seen)

    indices = np.arange(length, dtype=np.int32)
    options = {"length": length, "reverse": reverse, "unroll": eqn.params["unroll"]}
    carry, (stacked, seen) = lax.scan(step, _arrays(start), (indices, _arrays(rows)), **options)

    ticks = walk.clock.time - body.start
    walk.clock.time = body.start + ticks * length
    delays = ticks * (indices[::-1] if reverse else indices).astype(np.float32)[:, None]
    seen = each_field(lambda field, x: x + delays if field in TIMES else x, seen)
    body.origins[carried:] = [Value(None, (), value.after) for value in body.origins[carried:]]
    return body.finish([*carry, *stacked], without_leading_axes(seen))


def _cond(
    walk: Walk, eqn: JaxprEqn, inputs: Sequence[Value], wanted: Sequence[bool]
) -> list[Value] | None:
    if eqn.params.get("branches_platforms"):  # A branch may not even compile for this platform.
        return None
    index, *operands = inputs
    bodies, branches, shapes = [], [], {}
    for program in eqn.params["branches"]:
        bodies.append(body := _Body(walk, program, operands, wanted))
        traced, shape = _staged(body, *_arrays(operands))
        branches.append(traced)
        for place, figures in shape[1].items():
            shapes[place] = shapes.get(place, {}) | {k: x.shape for k, x in figures.items()}

    def complete(branch: Callable[..., Any]) -> Callable[..., Any]:
        """Every branch reports every place, with nothing counted where it does not go."""

        def run(*arrays: Any) -> tuple[list[Any], Seen]:
            results, own = branch(*arrays)
            seen = {
                place: {
                    k: jnp.full(shape, FIELDS[k].neutral, jnp.float32) for k, shape in x.items()
                }
                | own.get(place, {})
                for place, x in shapes.items()
            }
            return results, varying_over(seen, manual_axes())

        return run

    results, seen = lax.switch(index.array, list(map(complete, branches)), *_arrays(operands))
    walk.parts.append(seen)
    origins = zip(*(body.origins for body in bodies), strict=True)
    return [Value(x, (), latest(each)) for x, each in zip(results, origins, strict=True)]


def _shard_map(
    walk: Walk, eqn: JaxprEqn, inputs: Sequence[Value], wanted: Sequence[bool]
) -> list[Value]:
    params, body = eqn.params, _Body(walk, eqn.params["jaxpr"], inputs, wanted)
    # The types of the body's values say which axes it makes manual, whatever JAX calls that param.
    types = (x.aval for x in (*params["jaxpr"].invars, *params["jaxpr"].outvars))
    inside = {name for x in types for name in x.sharding.mesh.manual_axes} - set(manual_axes())
    axes = tuple(name for name in params["mesh"].axis_names if name in inside)

    def local(weight: Weight, spec: PartitionSpec, shape: tuple[int, ...]) -> Weight:
        weight = weight._replace(ids=on_mesh(weight.ids, jax.sharding.get_abstract_mesh()))
        for axis, entry in enumerate(spec):
            if names := tuple(name for name in jax.tree.leaves(entry) if name in axes):
                if axis not in weight.axes or weight.rank < 3:
                    weight = weight._replace(split=weight.split | set(names))
                weight = sliced(weight, axis, lax.axis_index(names) * shape[axis], shape[axis])
        return weight

    def on_each_device(sinks: Any, *arrays: Any) -> tuple[list[Any], Seen]:
        own = [
            Value(x, tuple(local(weight, spec, x.shape) for weight in value.weights), value.after)
            for value, spec, x in zip(inputs, params["in_specs"], arrays, strict=True)
        ]
        results, seen = body.run(own, sinks=sinks)
        return results, across_devices(seen, axes)

    results, seen = jax.shard_map(
        on_each_device,
        mesh=params["mesh"],
        in_specs=(PartitionSpec(), *params["in_specs"]),
        out_specs=(list(params["out_specs"]), PartitionSpec()),
        axis_names=set(axes),
        check_vma=params["check_vma"],
    )(walk.sinks, *_arrays(inputs))
    # Outside, a weight is whole again, and its ids are not those of one device.
    for i, value in enumerate(body.origins):
        weights = tuple(x.pooled() if x.axes else x for x in value.weights)
        weights = tuple(x._replace(split=x.split - set(axes)) for x in weights)
        body.origins[i] = Value(None, weights, value.after)
    return body.finish(results, seen)


def _custom_derivative(
    walk: Walk, eqn: JaxprEqn, inputs: Sequence[Value], wanted: Sequence[bool]
) -> list[Value]:
    """Under `grad`, such a function never runs: the forward half of its derivative does.

    So that half is what is walked, and the backward half is called as it is.
    """
    if walk.in_derivative:  # A derivative that calls its own function, for the value.
        return walk.run(eqn.params["call_jaxpr"], inputs, wanted)
    moving = [
        i
        for i, value in enumerate(inputs)
        if i >= eqn.params["num_consts"]
        and jnp.issubdtype(jax.typeof(value.array).dtype, jnp.inexact)
    ]

    def linearised(*arrays: Any) -> tuple[list[Any], Any]:
        def original(*changed: Any) -> list[Any]:
            by_index = dict(enumerate(arrays)) | dict(zip(moving, changed, strict=True))
            return bind(eqn, list(by_index.values()))

        return jax.vjp(original, *(arrays[i] for i in moving))

    program, shape = jax.make_jaxpr(linearised, return_shape=True)(*_arrays(inputs))
    pullback_structure, count = jax.tree.structure(shape[1]), len(eqn.outvars)
    body = _Body(walk, program, inputs, [*wanted, *[False] * pullback_structure.num_leaves])

    # The walk reads traced ids of its own scope, which a custom derivative must be handed.
    def walked(*arrays: Any) -> tuple[list[Any], Seen]:
        return body.run(_holding(inputs, arrays), in_derivative=True)

    half, shape = jax.make_jaxpr(walked, return_shape=True)(*_arrays(inputs))
    jaxpr, captured = opened(half)

    def forward(arrays: list[Any], captured: list[Any]) -> Any:
        flat = eval_jaxpr(jaxpr, captured, *arrays)
        results, seen = jax.tree.structure(shape).unflatten(flat)
        return (results[:count], seen), results[count:]

    def backward(residuals: list[Any], cotangents: Any) -> tuple[list[Any], None]:
        grads = dict(
            zip(moving, pullback_structure.unflatten(residuals)(cotangents[0]), strict=True)
        )
        return [grads.get(i) for i in range(len(inputs))], None

    call = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    call.defvjp(forward, backward)
    results, seen = call(_arrays(inputs), list(captured))
    del body.origins[count:]
    return body.finish(results, lax.stop_gradient(seen))


def _staged(function: Callable[..., Any], *arrays: Any) -> tuple[Callable[..., Any], Any]:
    """`function`, traced once and for all, and the shapes of its results."""
    program, shape = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arrays)
    return lambda *xs: jax.tree.structure(shape).unflatten(jaxpr_as_fun(program)(*xs)), shape


RULES: dict[str, Rule] = {
    "jit": _call,
    "closed_call": _call,
    "eval_jaxpr": _call,
    "remat2": _remat,
    "remat3": _remat3,
    "scan": _scan,
    "cond": _cond,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
}
