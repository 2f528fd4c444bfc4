"""Lay out a table for repeated passes: as one chunk on the device, or in parts that threads read.

A `Chunk` can be summed inside a compiled loop. `Parts` are summed from the host.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data import chunks, processes
from jaxgrad.data.blocks import add_up
from jaxgrad.data.chunks import Chunk
from jaxgrad.data.padding import padded, power_of_two
from jaxgrad.data.picking import pick
from jaxgrad.data.pieces import Pieces, as_pieces
from jaxgrad.data.sparse import SparseChunk
from jaxgrad.data.validation import is_sparse
from jaxgrad.runtime import backend
from jaxgrad.runtime.threads import ahead

# A part smaller than this costs more to dispatch than a second thread saves.
_LEAST_PART_BYTES = 2 << 20
# A sparse value takes as long to read as this many dense ones.
_SPARSE_COST = 4
# Ctrl-C waits for a part to end.
_MOST_PART_BYTES = 512 << 20

Part = Chunk | SparseChunk


class Parts(NamedTuple):
    """Rows that no compiled loop can hold. `loaders()` yields a function to fetch each part."""

    loaders: Callable[[], Iterable[Callable[[], Part]]]
    is_joint: bool = False  # Whether other processes add their own rows to every sum.

    def sum(self, score: Callable[[Any], Any]) -> Any:
        """Add up the pytrees `score(part)` as NumPy arrays, in a fixed order, on all cores."""
        terms = ahead(lambda load: jax.device_get(score(load())), self.loaders(), backend.cores())
        return processes.all_sum(add_up(terms)) if self.is_joint else add_up(terms)


def lay_out(table: Any, extras: tuple[Any, ...]) -> Chunk | Parts:
    """Return the rows of `table` with their `extras`, copying no more than a small table."""
    if isinstance(table, Pieces):
        return _lay_out_pieces(table, extras)
    if isinstance(table, jax.Array):
        return chunks.on_device(table, extras)
    if is_sparse(table):
        spans = _split(table.shape[0], _SPARSE_COST * table.data.nbytes)
        return _held([SparseChunk.of(table, extras, *span) for span in spans])
    if table.nbytes <= backend.resident_bytes():
        return chunks.uploaded(table, extras)
    if backend.on_cpu() and chunks.shared_order(table):
        spans = _split(len(table), table.nbytes)
        capacity = min(power_of_two(spans[0][1]), len(table))
        return _held([chunks.shared(table, extras, *span, capacity) for span in spans])
    return Parts(lambda: _copiers(table, extras))


def _copiers(table: np.ndarray, extras: tuple[Any, ...]) -> Iterator[Callable[[], Chunk]]:
    """Yield functions that each copy a slab of rows."""
    slab = -(-len(table) // -(-len(table) // power_of_two(_slab_rows(table) or 1)))

    def load(start: int) -> Chunk:
        cells, columns = jax.tree.map(lambda a: a[start : start + slab], (table, extras))
        return chunks.copied(cells, columns, power_of_two(slab))

    return (functools.partial(load, at) for at in range(0, len(table), slab))


def _lay_out_pieces(table: Pieces, extras: tuple[Any, ...]) -> Parts:
    def own(start: int, count: int) -> tuple[Any, ...]:
        return jax.tree.map(lambda a: a[start : start + count], extras)

    def loaders() -> Iterator[Callable[[], Part]]:
        count = 0
        for start, piece in table.each():
            count = piece.shape[0]
            if table.is_held:
                laid = lay_out(piece, own(start, count))
                yield from laid.loaders() if isinstance(laid, Parts) else [_ready(laid)]
            # The rest are copied before the next is read, which may reuse their memory.
            elif table.holds_sparse:
                yield _ready(SparseChunk.of(piece.copy(), own(start, count), 0, count))
            else:
                yield from (_ready(load()) for load in _copiers(piece, own(start, count)))
        if not count:
            # A process with none of the rows still brings zeros to the sum.
            yield lambda: chunks.copied(np.zeros((0, table.shape[1]), table.dtype), own(0, 0), 1)

    if not table.is_held:
        return Parts(loaders, table.is_joint)
    ready = list(loaders())
    return Parts(lambda: ready, table.is_joint)


def with_extras(rows: Chunk | Parts, table: Any, extras: tuple[Any, ...]) -> Chunk | Parts:
    """Return the `rows` of `table` with other extras. What is on the device stays there."""
    if isinstance(rows, Parts):
        return lay_out(table, extras)
    extras = jax.tree.map(lambda a: padded(a, rows.capacity), extras)
    return dataclasses.replace(rows, extras=jax.device_put(extras))


def take(table: Any, extras: tuple[Any, ...], indices: np.ndarray) -> Chunk | Parts:
    """Return the rows of `table` at ascending `indices`. `extras` are theirs, on the host."""
    if not isinstance(table, jax.Array):
        subset = as_pieces(table, _slab_rows(table)).subset(indices)
        if subset.nbytes > backend.KEPT_BYTES:
            return lay_out(subset, extras)
        return lay_out(subset.held() if subset.is_joint else table[indices], extras)
    capacity = power_of_two(len(indices))
    wanted, extras = jax.tree.map(lambda a: padded(a, capacity), (indices, extras))
    return chunks.on_device(pick(table, wanted), extras, len(indices))


def _slab_rows(table: Any) -> int | None:
    """Return how many rows of a dense array to copy at once."""
    if not isinstance(table, np.ndarray):
        return None
    return max(backend.tuning().slab_bytes // table[0].nbytes, 1)


def _split(count: int, nbytes: int) -> list[tuple[int, int]]:
    """Return the start and stop of equal parts that keep every core busy."""
    # Two at least, even for one core: only a part of a table can have a shape that others share.
    threads = min(max(backend.cores(), 2), max(nbytes // _LEAST_PART_BYTES, 1))
    size = -(-count // (threads * -(-max(nbytes, 1) // (threads * _MOST_PART_BYTES))))
    return [(start, min(start + size, count)) for start in range(0, count, size)]


def _held(parts: list[Any]) -> Parts:
    return Parts(lambda: map(_ready, parts))


def _ready(part: Part) -> Callable[[], Part]:
    return lambda: part
