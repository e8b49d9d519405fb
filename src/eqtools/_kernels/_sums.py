"""Sums over each layer of a tree, and the simplest of them: counts of entries."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from eqtools._kernels._batches import ROW, Members, is_small, owners, pack, shapes_differ, stack
from eqtools._kernels._forms import Form
from eqtools._kernels._matrix import as_matrix
from eqtools._kernels._pass import AbstractKernel, Part, Parts
from eqtools._tree._groups import Layers
from eqtools._tree._layout import Arrays, Layout, Leaf
from eqtools._tree._sharding import most_shards

_EXACT_IN_FLOAT32 = 2**24


@dataclasses.dataclass(frozen=True)
class AbstractLayerSums(AbstractKernel):
    """A kernel that takes a few numbers from each layer."""

    layers: Layers

    @property
    def layout(self) -> Layout:
        return self.layers.layout

    @property
    def apart(self) -> Collection[str]:
        return self.layers.stacked

    @abc.abstractmethod
    def of_layers(
        self, form: Form, layer: Leaf, arrays: Arrays, *more: Any
    ) -> Shaped[Array, "numbers batch"]:
        """The numbers of several layers of one shape, which lie along each array's first axis."""

    def merged(
        self, numbers: Shaped[Array, "numbers rows"], layers: Int32[np.ndarray, " rows"]
    ) -> Shaped[Array, "numbers batch"]:
        """The numbers of whole layers from those of their rows, given each row's layer."""
        return jax.ops.segment_sum(numbers.T, layers, layers[-1] + 1, mode="promise_in_bounds").T

    def part(self, form: Form, members: Members, trees: Sequence[Arrays], *more: Any) -> Part:
        leaf = self.layout.leaves[members[0]]
        if self.layers.is_stacked(leaf):
            part = leaf.all_layers(self.of_layers(form, leaf.layer, [x for (x,) in trees], *more))
        elif shapes_differ(trees[0]):
            rows = self.of_layers(form, ROW, list(map(pack, trees)), *more)
            part = self.merged(rows, owners(trees[0]))
        else:
            # Without its path, a leaf shares its trace with the others of its shape.
            part = self.of_layers(form, leaf._replace(path=""), list(map(stack, trees)), *more)
        return Part(members, self.layout.on_first_copy(leaf, part))

    def in_order(self, parts: Parts, dtype: Any = jnp.float32) -> Shaped[Array, "numbers layers"]:
        """This device's numbers for all layers. Inside `shard_map` they are yet to be added up."""
        # Parts of one dtype are joined and then cast, since each cast is a kernel of its own.
        batches = sorted(parts, key=lambda batch: (parts[batch].dtype.name, batch))
        numbers = [layer for batch in batches for i in batch for layer in self.layers.of_leaf[i]]
        kinds = itertools.groupby((parts[batch] for batch in batches), lambda part: part.dtype)
        joined = jnp.concatenate([jnp.concatenate([*x], 1).astype(dtype) for _, x in kinds], 1)
        if numbers == sorted(numbers):
            return joined
        return jnp.take(joined, np.argsort(numbers), axis=1, mode="clip")


def plain_sums(terms: Sequence[Array], keep: int | None = None) -> Shaped[Array, "terms batch ..."]:
    """Each term's sum over all axes but the first, and but `keep`, for an accelerator."""
    axes = tuple(axis for axis in range(1, terms[0].ndim) if axis != keep)
    return jnp.stack([term.sum(axes, dtype=term.dtype) for term in terms])


def by_rows(
    terms: Callable[..., Sequence[Array]],
    layer: Leaf,
    arrays: Arrays,
    combine: Callable[[Any, Any], Any] = jax.lax.add,
) -> Shaped[Array, "terms batch"]:
    """Each of `terms(*arrays)` combined over all axes but the first, for a CPU.

    One reduction with many results reads the data once. It adds in sequence, so it covers only a
    row at a time, which keeps rounding errors small. Zeros must give zeros, as rows may be padded.
    """
    matrix = as_matrix(layer)
    arrays = [matrix.fold(x, batch=1) for x in arrays]
    # Over a sharded axis each result would be gathered, so each device keeps to its own columns.
    shape, summed = [], []
    for axis, length in enumerate(arrays[0].shape):
        shards = math.gcd(length, most_shards(arrays)) if axis - 1 in matrix.columns else 1
        shape += [shards, length // shards] if shards > 1 else [length]
        summed += [len(shape) - 1] if axis - 1 in matrix.columns else []
    arrays = [x.reshape(shape) for x in arrays]
    values = list(terms(*arrays))
    zero = np.zeros((), values[0].dtype)
    if zero.dtype == np.float32 and not is_small(layer) and summed[-1] == len(shape) - 1:
        # Each float addition waits for the one before, so a few neighbours are added up first.
        few = [x.reshape(*shape[:-1], -1, math.gcd(shape[-1], 4)) for x in arrays]
        each = zip(
            *(terms(*(x[..., i] for x in few)) for i in range(few[0].shape[-1])), strict=True
        )
        values = [functools.reduce(combine, neighbours) for neighbours in each]
    if zero.dtype == np.int32 and is_small(layer) and most_shards(arrays) == 1:
        summed = range(1, len(shape))  # Integers do not round, and this spares a few kernels.
    zeros = [zero] * len(values)
    rows = jax.lax.reduce(values, zeros, lambda xs, ys: list(map(combine, xs, ys)), summed)
    rows = jnp.stack(rows)
    return jax.lax.reduce(rows, zero, combine, range(2, rows.ndim))


Conditions = Callable[..., Sequence[Bool[Array, "..."]]]


@dataclasses.dataclass(frozen=True)
class Counts(AbstractLayerSums):
    """How many entries of each layer meet each of `conditions(*leaves, *more)`."""

    conditions: Conditions

    def of_layers(
        self, form: Form, layer: Leaf, arrays: Arrays, *more: Any
    ) -> Shaped[Array, "conditions batch"]:
        return _count(self.conditions, form, layer, arrays, *more)

    def finish(self, form: Form, parts: Parts) -> Int32[Array, "conditions layers"]:
        return self.layout.total(self.in_order(parts, jnp.int32))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _count(
    conditions: Conditions, form: Form, layer: Leaf, arrays: Arrays, *more: Any
) -> Shaped[Array, "conditions batch"]:
    def ones(dtype: Any, *arrays: Array) -> list[Array]:
        return [met.astype(dtype) for met in conditions(*arrays, *more)]

    if form is not Form.ACCELERATOR:
        return by_rows(partial(ones, jnp.int32), layer, arrays)
    # A TPU fuses only sums of one dtype, so these are float32 for as long as that is exact.
    if math.prod(layer.shape) <= _EXACT_IN_FLOAT32:
        return plain_sums(ones(jnp.float32, *arrays))
    if len(layer.shape) > 1 and math.prod(layer.shape[:-1]) <= _EXACT_IN_FLOAT32:
        columns = plain_sums(ones(jnp.float32, *arrays), keep=len(layer.shape))
        return columns.astype(jnp.int32).sum(axis=2, dtype=jnp.int32)
    return plain_sums(ones(jnp.int32, *arrays))


def plain_dot(a: Arrays, b: Arrays, layout: Layout) -> Float32[Array, ""]:
    """The inner product of two float32 trees whose scale is known to be moderate."""
    parts = [
        layout.on_first_copy(leaf, jnp.sum(x * y))
        for leaf, x, y in zip(layout.leaves, a, b, strict=True)
    ]
    return layout.total(jnp.stack(parts).sum())
