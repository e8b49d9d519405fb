"""Readings, which travel in the optimizer's state from where they are taken to `stream`.

Each instrument or optimizer part keeps its latest values in a `Readings`, already packed into
cells. `stream` gathers them into a row, and `read_metrics` decodes them with no logger.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, PyTree

from eqtools._logger._held import to_host
from eqtools._logger._schema import ABSENT, FLOAT, INTEGER, WITHHELD, Schema
from eqtools._run import Key, member_prefixes
from eqtools._tree._sharding import manual_axes, types_track_variation, varying
from eqtools._tree._values import Count, Maybe, Values
from eqtools.transforms._state import on_mesh_of, structure
from eqtools.transforms._watching._metrics import learning_rates

jax.tree_util.register_static(Schema)

_STAMPS = 4093  # of each schema, which come in turn; a prime, so that no inner loop is as long
_SCHEMAS: defaultdict[int, set[Schema]] = defaultdict(set)  # by their stamps over `_STAMPS`


class Readings(NamedTuple):
    """The latest values of some keys.

    Attributes:
        schema: The `Schema`. It is typed as a pytree because optax's type for a state would refuse
            any class of ours.
        cells: The tag of each cell, and below it the cell's bits.
        stamp: A number that changes whenever values are recorded. They are fresh if it moved
            during an update, which holds under any wrapper that skips the update or throws its
            state away. It also names the schema, for copies of a state that keep only the arrays.
    """

    schema: PyTree
    cells: Int32[Array, "2 width"]
    stamp: Int32[Array, ""]

    @staticmethod
    def declare(keys: Iterable[Key], params: PyTree = None) -> "Readings":
        """Readings in which all of `keys` are absent, on the same mesh as `params`."""
        schema = Schema(keys)
        cells = np.zeros((2, max(schema.width, 1)), np.int32)  # orbax refuses an empty array.
        return Readings(
            structure(schema, params), *on_mesh_of(params, (cells, _first_stamp(schema)))
        )

    def record(self, values: Values) -> "Readings":
        """Replace every reading. A declared key that `values` leaves out is absent."""
        width = self.cells.shape[-1]
        pieces, places = [], []
        for key, value in values.items():
            names = key if isinstance(key, tuple) else (key,)
            for name in names:
                if name not in self.schema.cells:
                    raise ValueError(
                        f"A value came for the key {name!r}, which was not declared. A row's keys "
                        f"are fixed at `init`: declare it beside {list(self.schema.cells)[:5]}."
                    )
            cells = [at for name in names for at in self.schema.cells[name]]
            if cells:
                pieces.append(_encode(names[0], value, len(cells)))
                places += cells
        in_order = places == list(range(width))
        if not in_order:  # Each key that got no value is filled from one absent cell at the end.
            pieces.append((jnp.zeros(1, jnp.int32),) * 2)
        halves = zip(*pieces, strict=True)
        cells = jnp.concatenate([x for half in halves for x in half]).reshape(2, -1)
        if not in_order:
            order = np.full(width, len(places), np.int32)
            order[places] = np.arange(len(places))
            cells = jnp.take(cells, order, axis=1, mode="clip")
        stamp = _first_stamp(self.schema) + (self.stamp + 1) % _STAMPS
        return Readings(self.schema, _global_only(cells), stamp)

    def with_first_stamp(self) -> "Readings":
        """The same values, with the stamp that they had before any was recorded."""
        return self._replace(stamp=self.stamp - self.stamp % _STAMPS)


def _first_stamp(schema: Schema) -> np.int32:
    """The lowest of a schema's stamps. They follow from its keys, so any process has the same."""
    fingerprint = zlib.crc32(ascii(schema.keys).encode()) % (2**31 // _STAMPS)
    _SCHEMAS[fingerprint].add(schema)
    return np.int32(fingerprint * _STAMPS)


def _encode(name: str, value: Any, size: int) -> tuple[Int32[Array, " size"], ...]:
    """The tags and the bits of a value, or of a vector of values, which takes `size` cells."""
    present = True
    while isinstance(value, Maybe):
        present, value = jnp.logical_and(present, value.present), value.value
    if isinstance(value, int) and abs(value) >= 2**31:
        value = Count(jnp.int32(value >> 31), jnp.int32(value & (2**31 - 1)))
    if isinstance(value, Count):
        tag, bits = INTEGER + 4 * value.high, value.low
    else:
        try:
            value = jax.lax.stop_gradient(jnp.asarray(value))
        except (TypeError, ValueError) as error:
            raise TypeError(f"The value of {name!r} must be a number, not {value!r}.") from error
        if jnp.issubdtype(value.dtype, jnp.floating):
            tag, bits = FLOAT, jax.lax.bitcast_convert_type(value.astype(jnp.float32), jnp.int32)
        elif jnp.issubdtype(value.dtype, jnp.complexfloating):
            raise TypeError(f"The value of {name!r} is complex. Report its real part or its size.")
        elif np.can_cast(value.dtype, np.int32):
            tag, bits = INTEGER, value.astype(jnp.int32)
        else:
            tag = INTEGER + 4 * (value >> 31).astype(jnp.int32)
            bits = (value & (2**31 - 1)).astype(jnp.int32)
    if bits.size != size:
        raise ValueError(
            f"The value of {name!r} has shape {bits.shape}, where {size} number(s) were declared. "
            "Reduce it to a scalar, or declare a key for each entry."
        )
    tag = jnp.broadcast_to(jnp.where(present, tag, ABSENT).astype(jnp.int32), bits.shape)
    return tag.reshape(size), bits.reshape(size)


def _global_only(cells: Int32[Array, "2 width"]) -> Int32[Array, "2 width"]:
    """Inside `shard_map`, let through only what is the same on every device."""
    if varying(cells):
        raise ValueError(
            f"A reading differs between the devices of the mesh axes {sorted(varying(cells))}. "
            "Make it global with `jax.lax.psum` or `jax.lax.pmean` before you report it."
        )
    if types_track_variation():
        return cells
    same = jax.lax.pmax(cells, manual_axes()) == jax.lax.pmin(cells, manual_axes())
    (tags, bits), (same_tags, same_bits) = cells, same
    withhold = (tags != ABSENT) & ~(same_tags & same_bits)
    return jnp.stack([jnp.where(withhold, WITHHELD, tags), jnp.where(same_bits, bits, 0)])


def find_readings(state: PyTree) -> list[Readings]:
    """Every `Readings` in an optimizer state, in the order of its leaves."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Readings))
    return [node for node in nodes if isinstance(node, Readings)]


def _find_bare_readings(state: PyTree) -> list[Readings]:
    """The readings in a state that `nnx.state` has turned into nested dicts of arrays."""

    def is_bare(node: object) -> bool:
        return isinstance(node, Mapping) and "cells" in node and "stamp" in node

    found = []
    for node in filter(is_bare, jax.tree.leaves(state, is_leaf=is_bare)):
        cells, stamp = to_host(node["cells"]), to_host(node["stamp"])
        candidates = _SCHEMAS.get(int(stamp.max()) // _STAMPS, ())
        schemas = [schema for schema in candidates if max(schema.width, 1) == cells.shape[-1]]
        if len(schemas) != 1:
            raise ValueError(
                "This state holds only arrays, and no optimizer of this process has its keys. "
                "Pass the optimizer itself, or the state that `update` returned."
            )
        found.append(Readings(schemas[0], node["cells"], node["stamp"]))
    return found


def check_keys_differ(found: Iterable[Readings]) -> None:
    """Raise if two readings have one key."""
    Schema(key for readings in found if readings.schema for key in readings.schema.keys)


def read_metrics(opt_state: PyTree) -> dict[str, Any]:
    """The latest readings in an optimizer state, as Python values. No logger is needed.

    The call waits for the step that computes the state. A probe with `every=k` shows what it last
    reported, and a value that does not exist yet is left out. Under `vmap`, the keys of member `i`
    start with `member<i>/`.

    Args:
        opt_state: The state of an optimizer that is watched, or has an `instrument`, a `tap`, a
            `Reading` or one of eqtools' optimizer parts in it. Any pytree that holds it will do,
            such as a `TrainState`, an `nnx.Optimizer`, or the `nnx.state` of one.

    Example:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import eqtools
        >>> tx = optax.chain(eqtools.transforms.tap("grad"), optax.sgd(0.1))
        >>> params, grads = jnp.zeros(2), jnp.array([0.0, 4.0])
        >>> updates, state = tx.update(grads, tx.init(params))
        >>> eqtools.read_metrics(state)
        {'grad/norm': 4.0}
    """
    found = find_readings(opt_state) or _find_bare_readings(opt_state)
    check_keys_differ(found)
    values = {}
    for readings in found:
        cells = to_host(readings.cells)[..., : readings.schema.width]
        for at, member in member_prefixes(cells.shape[:-2]).items():
            values |= {member + key: x for key, x in readings.schema.decode(*cells[at]).items()}
    for key, rate in learning_rates(opt_state).items() if values else ():
        rates = to_host(rate)
        for at, member in member_prefixes(rates.shape).items():
            values.setdefault(member + key, float(rates[at]))
    return values
