"""Running a function in float32 although it casts to a narrower type inside.

The function is traced, and its program is rewritten with float32 for every float of 16 bits or
fewer, in loops and branches too. An operation that depends on the very bits, or that is a kernel of
its own, keeps its types and gets a cast on either side. Every product gets the highest precision,
since by default a TPU rounds float32 operands to bfloat16, and a GPU to TF32.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

_OPAQUE = ("bitcast", "pallas", "ffi", "callback", "custom_partitioning", "dot_product_attention")
_HIGHEST = (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGHEST)


def is_narrow(dtype: Any) -> bool:
    """Whether this is a floating dtype of 16 bits or fewer."""
    return (
        isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    )


def as_float32(tree: PyTree) -> PyTree:
    """A tree with its narrow arrays in float32."""
    return jax.tree.map(lambda x: x.astype(np.float32) if is_narrow(_dtype(x)) else x, tree)


def narrow_types(function: Callable[..., Any], *arguments: Any) -> list[str]:
    """The narrow floats that a call takes or computes, and `rounded products` if it has those."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    inside = list(equations(jaxpr))
    types = [_dtype(x.aval) for x in (*jaxpr.invars, *(x for e in inside for x in e.outvars))]
    precisions = {x.params["precision"] for x in inside if _is_product(x)}
    names = sorted({str(dtype) for dtype in types if is_narrow(dtype)})
    return names + ["rounded products"] * any(map(_rounds, precisions - {_HIGHEST}))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """A program's operations, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with float32 in place of each narrower float. It cannot be differentiated."""

    def widened(*arguments: Any) -> Any:
        arguments = as_float32(arguments)
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_widen(program))(*jax.tree.leaves(arguments))
        return jax.tree.structure(shapes).unflatten(results)

    return widened


def _dtype(x: Any) -> Any:
    return getattr(x, "dtype", None)


def _is_product(equation: core.JaxprEqn) -> bool:
    return "precision" in equation.params


def _rounds(precision: Any) -> bool:
    """Whether this device drops bits of float32 operands at this precision."""
    x = np.full((128, 128), 1 + 2**-20, np.float32)  # Large enough for a GPU's tensor cores.
    product = jax.jit(lambda x, y: jnp.matmul(x, y, precision=precision))
    return bool((np.asarray(product(x, np.eye(128, dtype=np.float32))) != x).any())


def _widen(x: Any) -> Any:
    """A program, or any parameter of one of its operations."""
    if isinstance(x, core.ClosedJaxpr):
        return core.ClosedJaxpr(_widen_jaxpr(x.jaxpr), as_float32(list(x.consts)))
    if isinstance(x, core.Jaxpr):
        return _widen_jaxpr(x)
    if type(x) is tuple:
        return tuple(map(_widen, x))
    return np.dtype(np.float32) if is_narrow(x) else x


def _widen_jaxpr(jaxpr: core.Jaxpr) -> core.Jaxpr:
    variables: dict[Any, Any] = {}

    def wide(atom: Any) -> Any:
        if not is_narrow(_dtype(atom.aval)):
            return atom
        aval = atom.aval.update(dtype=np.dtype(np.float32))
        if isinstance(atom, core.Literal):
            return core.Literal(np.asarray(atom.val).astype(np.float32), aval)
        return variables.setdefault(atom, core.Var(aval))

    rewritten = []
    for equation in jaxpr.eqns:
        inputs, outputs = list(map(wide, equation.invars)), list(map(wide, equation.outvars))
        if any(word in equation.primitive.name for word in _OPAQUE):
            narrow = [x if wide(x) is x else core.Var(x.aval) for x in equation.invars]
            rewritten += _casts(inputs, narrow)
            rewritten.append(equation.replace(invars=narrow))
            rewritten += _casts(equation.outvars, outputs)
        else:
            params = {name: _widen(value) for name, value in equation.params.items()}
            params |= {"precision": _HIGHEST} if _is_product(equation) else {}
            rewritten.append(equation.replace(invars=inputs, outvars=outputs, params=params))
    places = {
        name: list(map(wide, getattr(jaxpr, name))) for name in ("constvars", "invars", "outvars")
    }
    return jaxpr.replace(eqns=rewritten, **places)


def _casts(sources: list[Any], targets: list[Any]) -> Iterator[core.JaxprEqn]:
    for source, target in zip(sources, targets, strict=True):
        if source is not target:
            cast = jax.make_jaxpr(lambda x, to=target.aval.dtype: x.astype(to))(source.aval)
            yield cast.eqns[0].replace(invars=[source], outvars=[target])
