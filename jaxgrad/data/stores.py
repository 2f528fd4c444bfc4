"""Rows that a compiled loop can sum a user's function over: on devices, or fetched from the host.

The rows are a pytree of arrays. Beside them a function gets `real`, which is None or masks padding.
"""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad.data import processes
from jaxgrad.data.agreement import have_same_rows, refuse_differences
from jaxgrad.data.blocks import accumulate, sum_blocks
from jaxgrad.data.chunks import is_mapped, is_shareable
from jaxgrad.data.meshes import by_rows, is_spread, rows_like
from jaxgrad.runtime import backend
from jaxgrad.runtime.threads import ahead

Score = Callable[[Any, Array | None], Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Resident:
    """Rows on devices, in equal shards. Shard i has `counts[i]` rows, and then padding."""

    arrays: Any
    counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def is_joint(self) -> bool:
        """Whether other processes hold some of the rows."""
        return any(
            is_spread(a) and not a.is_fully_addressable for a in jax.tree.leaves(self.arrays)
        )

    @property
    def row(self) -> Any:
        """The shapes of one row."""
        return _row_of(self.arrays)

    def total(self, score: Score, size: int) -> Any:
        """Add up `score` over blocks of `size` rows. Each shard is summed where it lies."""

        def within(rows: Any) -> Any:
            return sum_blocks(lambda block: score(*block), rows, size)

        shards = len(self.counts)
        if shards == 1:
            return within(self.whole())
        stacked = jax.tree.map(lambda leaf: leaf.reshape(shards, -1, *leaf.shape[1:]), self.whole())
        return jax.tree.map(lambda leaf: leaf.sum(axis=0), jax.vmap(within)(stacked))

    def at(self, indices: Array) -> Any:
        """Return the rows with these numbers."""
        gaps = max(self.counts) - np.array(self.counts)
        if gaps.any():
            indices = indices + ((indices[:, None] >= np.cumsum(self.counts)) * gaps).sum(axis=1)
        return jax.tree.map(lambda leaf: leaf[indices], self.arrays)

    def whole(self) -> tuple[Any, Array | None]:
        """Return all the rows, and which are real."""
        if min(self.counts) == max(self.counts):
            return self.arrays, None
        return self.arrays, (jnp.arange(max(self.counts)) < np.array(self.counts)[:, None]).ravel()


class _Reader:
    """NumPy rows, read as bytes, because the thread that calls back may not have x64 enabled."""

    def __init__(self, arrays: Any, slab: int) -> None:
        self.arrays, self.row, self.slab = arrays, _row_of(arrays), slab
        self._coming: dict[int, Any] = {}

    def read(self, where: Any) -> Any:
        return _as_bytes(self.arrays, self.row, where)

    def read_slab(self, index: np.ndarray) -> Any:
        """Return a slab, and start reading the one after it."""
        count = len(jax.tree.leaves(self.arrays)[0])
        slabs = self._coming.pop(int(index), None)
        if slabs is None:
            starts = np.minimum(range(int(index) * self.slab, count, self.slab), count - self.slab)
            spans = [slice(start, start + self.slab) for start in starts]
            slabs = ahead(functools.partial(_as_bytes, self.arrays, self.row), spans, 1)
        slab = next(slabs)
        self._coming = {int(index) + 1: slabs}
        return slab


# A program finds its rows here by a ticket, so it serves any rows of one form and keeps none alive.
_readers: dict[int, _Reader] = {}
_tickets = itertools.count()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hosted:
    """NumPy rows too large for the device. The loop calls back for a slab of them at a time.

    They can be read for as long as the ticket that `of` made is alive.
    """

    ticket: Any
    form: tuple[Any, Any] = dataclasses.field(metadata={"static": True})  # `row`, flattened.
    count: int = dataclasses.field(metadata={"static": True})
    slab: int = dataclasses.field(metadata={"static": True})
    kept: _Reader | None = dataclasses.field(default=None, metadata={"static": True})
    is_joint: ClassVar[bool] = False

    @classmethod
    def of(cls, arrays: Any) -> "Hosted":
        """Return the store of these rows."""
        row, count = _row_of(arrays), len(jax.tree.leaves(arrays)[0])
        slab = min(max(backend.tuning().slab_bytes // row_bytes(row), 1), count)
        ticket = np.array(next(_tickets), np.int32)
        _readers[int(ticket)] = _Reader(arrays, slab)
        weakref.finalize(ticket, _readers.pop, int(ticket))
        leaves, structure = jax.tree.flatten(row)
        return cls(ticket, (structure, tuple(leaves)), count, slab)

    @property
    def row(self) -> Any:
        """The shapes of one row."""
        return jax.tree.unflatten(*self.form)

    def total(self, score: Score, size: int) -> Any:
        """Add up `score` over blocks of `size` rows."""

        def term(index: Array) -> Any:
            # The last slab reaches back into the one before it.
            repeated = jnp.maximum((index + 1) * self.slab - self.count, 0)
            rows = self._fetch(_Reader.read_slab, index, self.slab)
            real = jnp.arange(self.slab) >= repeated
            return sum_blocks(lambda block: score(*block), (rows, real), size)

        return accumulate(term, -(-self.count // self.slab))

    def at(self, indices: Array) -> Any:
        """Return the rows with these numbers."""
        return self._fetch(_Reader.read, indices, len(indices))

    def kept_alive(self) -> "Hosted":
        """Return the store with its rows built into each program that reads it."""
        return dataclasses.replace(self, kept=_readers[int(self.ticket)])

    def _fetch(self, read: Callable[[_Reader, Any], Any], where: Array, count: int) -> Any:
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape, leaf.dtype.itemsize), np.uint8),
            self.row,
        )
        kept = self.kept

        def call_back(ticket: Array, where: Array) -> Any:
            return read(kept or _readers[int(ticket)], np.asarray(where))

        raw = jax.pure_callback(call_back, shapes, self.ticket, where, vmap_method="sequential")
        return jax.tree.map(_from_bytes, raw, self.row)


Store = Resident | Hosted


def store(arrays: Any, *, may_stream: bool) -> Store:
    """Return checked rows in the store that suits them. Under several processes, those of all."""
    leaves = jax.tree.leaves(arrays)
    count = len(leaves[0])
    if traced := [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]:
        # Only the mesh of a traced array is known. Rows that are sharded at all split like this.
        shards = math.gcd(count, max(jax.typeof(leaf).sharding.mesh.size or 1 for leaf in traced))
        return Resident(arrays, (count // shards,) * shards)
    for leaf in filter(is_spread, leaves):
        sharding = rows_like(leaf)
        shards = sharding.mesh.shape["rows"]
        return Resident(jax.device_put(arrays, sharding), (count // shards,) * shards)
    if processes.are_joined() and (joined := _joined(jax.device_get(arrays))):
        return joined
    if may_stream and _exceeds_device(leaves):
        return Hosted.of(jax.device_get(arrays))
    return Resident(arrays, (count,))


def row_bytes(row: Any) -> int:
    """Return the size of a row with these shapes."""
    return max(sum(leaf.dtype.itemsize * math.prod(leaf.shape) for leaf in jax.tree.leaves(row)), 1)


def _row_of(arrays: Any) -> Any:
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(
            leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype)
        ),
        arrays,
    )


def _as_bytes(arrays: Any, row: Any, where: Any) -> Any:
    return jax.tree.map(
        lambda leaf, row: np.array(leaf[where], row.dtype, order="C")[..., None].view(np.uint8),
        arrays,
        row,
    )


def _from_bytes(raw: Array, row: Any) -> Array:
    if row.dtype.itemsize == 1:
        raw = raw[..., 0]
    return raw != 0 if row.dtype == bool else lax.bitcast_convert_type(raw, row.dtype)


def _exceeds_device(leaves: list[Any]) -> bool:
    """Whether handing `leaves` to JAX would copy more than its device should hold."""
    copied = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
    if backend.on_cpu():
        copied = [leaf for leaf in copied if is_mapped(leaf) and not is_shareable(leaf)]
    return sum(leaf.nbytes for leaf in copied) > backend.resident_bytes()


def _joined(arrays: Any) -> Resident | None:
    """Spread every process's rows over its devices, unless all have brought the same rows."""
    leaves, local = jax.tree.leaves(arrays), jax.local_device_count()
    count = len(leaves[0])
    if have_same_rows(leaves):
        return None
    refuse_differences({"the form of a row of data": str(_row_of(arrays))})
    counts = processes.together(lambda: count)
    shares = tuple(len(range(at, each, local)) for each in counts for at in range(local))
    ends = np.cumsum(shares[jax.process_index() * local :][:local])
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    sharding = by_rows(np.array(devices)[:, None])

    def spread(leaf: np.ndarray) -> Array:
        # Padding repeats a real row, at which the function and its gradient are finite.
        runs = (np.minimum(np.arange(max(shares)) + at, count - 1) for at in (0, *ends[:-1]))
        pieces = map(jax.device_put, (leaf[run] for run in runs), jax.local_devices())
        shape = (max(shares) * len(shares), *leaf.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, list(pieces))

    return Resident(jax.tree.map(spread, arrays), shares)
