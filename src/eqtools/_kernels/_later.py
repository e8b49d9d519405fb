"""A JAX primitive for a function that is traced only if the program comes to need it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

_later_p = Primitive("eqtools_later")
_later_p.multiple_results = True


def later(function: Callable[..., PyTree], types: PyTree, *arguments: PyTree) -> Any:
    """`function(*arguments)`, whose results have these `types`. It must close over no tracer."""
    (leaves, inputs), (results, outputs) = jax.tree.flatten(arguments), jax.tree.flatten(types)

    def flat(*leaves: Any) -> list[Array]:
        return jax.tree.leaves(function(*inputs.unflatten(leaves)))

    return outputs.unflatten(_later_p.bind(*leaves, function=flat, types=tuple(results)))


def _run(*leaves: Any, function: Callable[..., list[Array]], types: object) -> list[Array]:
    return function(*leaves)


def _batch(leaves: Sequence[Any], axes: Sequence[int | None], *, function: Any, types: Any) -> Any:
    return jax.vmap(function, tuple(axes))(*leaves), [0] * len(types)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: Any, types: Any) -> Any:
    return jax.jvp(function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


_later_p.def_impl(_run)
_later_p.def_abstract_eval(lambda *_, function, types: list(types))
mlir.register_lowering(_later_p, mlir.lower_fun(_run, multiple_results=True))
batching.primitive_batchers[_later_p] = _batch
ad.primitive_jvps[_later_p] = _jvp
