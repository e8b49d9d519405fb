"""The device's end of a stream: writing rows into the ring, and calling the host."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from eqtools._logger._callback import Receive, send
from eqtools._logger._ring import (
    FROM_STEP_0,
    NO_INCIDENT,
    ORIGIN_AT,
    WRITTEN_AT,
    Ring,
    checksum,
    fields_of,
    header_of,
    row_words,
    slot_start,
)
from eqtools._logger._schema import INTEGER, KIND, SPARE, SPARE_SHIFT
from eqtools._tree._sharding import is_first, manual_axes

RingWords: TypeAlias = Int32[Array, " words"]


def pack_row(step: Int32[Array, ""], cells: Int32[Array, "2 width"]) -> Int32[Array, " slot"]:
    """The words of a slot, from a step and its cells' tags and bits."""
    return jnp.concatenate([jnp.stack([step, jnp.int32(NO_INCIDENT)]), cells.reshape(-1)])


def with_rates(
    cells: Int32[Array, "2 width"], rates: Float32[Array, " rates"]
) -> Int32[Array, "2 width"]:
    """Put rates into the unused bits of tags, as `Schema` reads them, if there is room."""
    tags, bits = cells
    words = jax.lax.bitcast_convert_type(rates, jnp.int32)
    has_room, places = tags & KIND != INTEGER, jnp.arange(len(tags), dtype=jnp.int32)
    for half in (word >> shift & 0xFFFF for word in words for shift in (0, 16)):
        first = has_room & (places == jax.lax.argmax(has_room, 0, jnp.int32))
        tags = jnp.where(first, tags | SPARE | half << SPARE_SHIFT, tags)
        has_room &= ~first
    return jnp.stack([tags, bits])


def append(words: RingWords, row: Int32[Array, " slot"], keep: Bool[Array, ""]) -> RingWords:
    """Write `row` into the ring's next slot if `keep` is true."""
    # A ring that was made off the mesh has to take on the row's mesh before they are combined.
    words += jnp.zeros_like(fields_of(row).step)
    written = header_of(words).written
    start = slot_start(words, len(row), written)
    old = jax.lax.dynamic_slice_in_dim(words, start, len(row))
    words = jax.lax.dynamic_update_slice_in_dim(words, jnp.where(keep, row, old), start, axis=0)
    return jax.lax.dynamic_update_index_in_dim(
        words, written + keep.astype(jnp.int32), WRITTEN_AT, axis=0
    )


def with_origin(words: RingWords, row: Int32[Array, " slot"]) -> RingWords:
    """If `row` is that of step 0, make its hash the ring's origin."""
    weights = np.arange(len(row), dtype=np.int32) * 2 + 1
    origin = checksum(row * weights) & (FROM_STEP_0 - 1) | FROM_STEP_0
    origin = jnp.where(fields_of(row).step == 0, origin, header_of(words).origin)
    return lax.dynamic_update_index_in_dim(words, origin, ORIGIN_AT, axis=0)


def call_host(before: Ring, words: RingWords, receive: Receive, *, can_lag: bool) -> RingWords:
    """Send the ring to the host as a `Parcel`, if rows were written since it was `before`."""
    first, size = header_of(before.words).written, row_words(before.schema)
    follows = jnp.zeros_like(first)
    if can_lag:
        row = lax.dynamic_slice_in_dim(before.words, slot_start(words, size, first - 1), size)
        follows = jnp.where(first > 0, checksum(row), 0)
    due = header_of(words).written > first
    if manual_axes():  # Inside `shard_map` every device would call.
        due &= is_first(manual_axes())
    return send(words, jnp.stack([first, follows]), due, receive)
