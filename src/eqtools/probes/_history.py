"""How the gradient and the update relate to their own past."""

import dataclasses
from collections import UserDict
from collections.abc import Iterable, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, PyTree

from eqtools._checks import as_tuple, check_count
from eqtools._kernels._scales import exponent_of, power
from eqtools._kernels._sketch import sketch_shape
from eqtools._run import Key
from eqtools._tree._values import Values, only_if
from eqtools.probes._base import AbstractProbe, zeros_like
from eqtools.probes._context import Context

_SKIPPED = np.finfo(np.float32).max
"""Fills the sketch of a step that no reading was to need, until `every` was changed."""


# optax looks names up in each dict and named tuple of a state, and would take `grad` and `grad_sum`
# for its own. So the next two classes are neither, although checkpoints store them as if they were.


@jax.tree_util.register_pytree_with_keys_class
class Past(UserDict[str, PyTree]):
    """For the gradient and the update, newest first: a matrix of sketches or a tuple of trees."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(tree), x) for tree, x in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, trees: tuple[str, ...], children: Iterable[PyTree]) -> "Past":
        return cls(zip(trees, children, strict=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class HistoryState:
    seen: PyTree  # an int32 count, but JAX also fills a dataclass with shapes and shardings
    past: PyTree
    grad_sum: PyTree

    def __new__(cls, *fields: PyTree, **named: PyTree) -> "HistoryState":
        state = super().__new__(cls)
        if fields:  # The pickle of a named tuple calls this alone, and holds a dict as its past.
            state.seen, state.past, state.grad_sum = fields
            state.past = Past(state.past) if type(state.past) is dict else state.past
        return state


@final
class History(AbstractProbe):
    """`cos/grad_lag1`, `cos/update_lag1`, ... and `cos/grad_sum`.

    The cosine of the gradient, and of the update, with itself `lag` optimizer steps earlier; and
    of the gradient with the sum of all earlier finite gradients. Each is absent until that step
    exists. From the default sketch a cosine has an RMS error of about 0.016.

    Attributes:
        lags: For example `range(1, 65)`. The state grows with the largest.
        sketch: How many numbers stand for a tree. `None` is exact, and keeps two copies of the
            params for each step of the largest lag and one for the sum.
        seed: Chooses the sketch.
        z_scores: Also report `z/grad_lag1` and so on: the cosine over its spread by chance, which
            for a sketch is estimated from the sketch itself.
        grad_sum: Whether to report `cos/grad_sum`, which needs every step whatever `every` is.
        dots: Also report `dot/grad_lag1` and so on: the inner products themselves. From a sketch,
            the error of one is about 0.016 of the product of the two norms.

    Example:
        >>> import jax.numpy as jnp, optax, eqtools
        >>> tx = eqtools.transforms.instrument(optax.sgd(0.1), eqtools.probes.History())
        >>> grad = jnp.array([0.0, 2.0])
        >>> _, state = tx.update(grad, tx.init(grad))
        >>> eqtools.read_metrics(tx.update(-grad, state)[1])
        {'cos/grad_lag1': -1.0, 'cos/grad_sum': -1.0, 'cos/update_lag1': -1.0}
    """

    lags: Sequence[int] = eqx.field(default=(1,), static=True, converter=as_tuple)
    sketch: int | None = eqx.field(default=4096, static=True)
    seed: int = eqx.field(default=0, static=True, kw_only=True)
    z_scores: bool = eqx.field(default=False, static=True, kw_only=True)
    grad_sum: bool = eqx.field(default=True, static=True, kw_only=True)
    dots: bool = eqx.field(default=False, static=True, kw_only=True)

    def __check_init__(self) -> None:
        for lag in self.lags or [self.lags]:
            check_count(self, "lags", lag)
        if self.sketch is not None:
            check_count(self, "sketch", self.sketch)

    def _names(self, kind: str, tree: str) -> tuple[str, ...]:
        lags = tuple(f"{kind}/{tree}_lag{lag}" for lag in self.lags)
        return lags + (f"{kind}/grad_sum",) * (tree == "grad" and self.grad_sum)

    def keys(self, params: PyTree) -> Sequence[Key]:
        kinds = ["cos"] + ["z"] * self.z_scores + ["dot"] * self.dots
        return [key for tree in ("grad", "update") for k in kinds for key in self._names(k, tree)]

    def init(self, params: PyTree) -> HistoryState:
        def room(*steps: int) -> Any:
            if self.sketch is not None:
                return jnp.zeros((*steps, int(np.prod(sketch_shape(self.sketch)))), jnp.float32)
            return tuple(room() for _ in range(*steps)) if steps else zeros_like(params)

        past = Past({tree: room(max(self.lags)) for tree in ("grad", "update")})
        return HistoryState(jnp.zeros((), jnp.int32), past, room() if self.grad_sum else None)

    def _sketch(self, tree: str, context: Context) -> Float32[Array, " buckets"]:
        return context.sketch(tree, self.sketch or 0, self.seed)

    def measure(self, state: HistoryState, context: Context) -> tuple[HistoryState, Values]:
        values = {}
        for tree, past in state.past.items():
            with_sum = tree == "grad" and self.grad_sum
            exists = state.seen >= np.array([*self.lags] + [1] * with_sum, np.int32)
            if self.sketch is None:
                earlier = [past[lag - 1] for lag in self.lags] + [state.grad_sum] * with_sum
                sums = [context.sums(None, tree, earlier=context.leaves(old)) for old in earlier]
                cosines = jnp.stack([x.cosine(tree, "earlier") for x in sums])
                dots = jnp.stack([x.dot(tree, "earlier") for x in sums]) if self.dots else None
                spread = context.size**-0.5
            else:
                earlier = past[np.array(self.lags) - 1]
                if with_sum:
                    earlier = jnp.concatenate([earlier, state.grad_sum[None]])
                now = self._sketch(tree, context)[None]
                cosines, spread = _cosines(jnp.concatenate([now, earlier]))
                dots = jnp.sum(earlier * now, axis=1) if self.dots else None
                exists &= earlier[:, 0] != _SKIPPED
            values[self._names("cos", tree)] = only_if(exists, cosines)
            if self.z_scores:
                values[self._names("z", tree)] = only_if(exists, cosines / spread)
            if dots is not None:
                values[self._names("dot", tree)] = only_if(exists, dots)
        return state, values

    def remember(self, state: HistoryState, context: Context) -> HistoryState:
        past = Past({tree: self._push(tree, old, context) for tree, old in state.past.items()})
        total = state.grad_sum
        if self.grad_sum:
            if self.sketch is None:
                new = past["grad"][0]
                finite = jnp.isfinite(context.sums().norm("grad"))
            else:
                new = self._sketch("grad", context)
                finite = jnp.isfinite(new).all()
            total = jax.tree.map(lambda a, b: jnp.where(finite, a + b, a), total, new)
        return HistoryState(state.seen + 1, past, total)

    def _push(self, tree: str, past: Any, context: Context) -> Any:
        if self.sketch is None:
            return (context.like(past[0], tree), *past[:-1])
        # A step is needed only if some lag will look back at it from a step that is due.
        needed = np.array(sorted({-lag % self.every for lag in self.lags}), np.int32)
        always = len(needed) == self.every or (tree == "grad" and self.grad_sum)
        due = always or (context.step % self.every == needed).any()
        skipped = jnp.full_like(past[0], _SKIPPED)
        new = context.when(due, lambda inside: self._sketch(tree, inside), skipped)
        return jnp.concatenate([new[None], past[:-1]])


def _cosines(
    sketches: Float32[Array, "rows buckets"],
) -> tuple[Float32[Array, " others"], Float32[Array, " others"]]:
    """The cosine of the first sketch with each other one, and its spread by chance."""
    peaks = jnp.abs(sketches).max(axis=1, keepdims=True)
    # Were the factor a constant, XLA would move it out of the squares.
    scaled = sketches * jax.lax.optimization_barrier(power(-jnp.minimum(exponent_of(peaks), 126)))
    terms, lengths = scaled * scaled[:1], jnp.sqrt(jnp.sum(scaled * scaled, axis=1))
    both = jnp.where(lengths * lengths[0] == 0, 1, lengths * lengths[0])
    # By chance alone the buckets' terms would be independent, with random signs.
    spread = jnp.maximum(jnp.sqrt(jnp.sum(terms * terms, axis=1)) / both, 1e-30)
    return jnp.clip(terms.sum(axis=1) / both, -1, 1)[1:], spread[1:]
