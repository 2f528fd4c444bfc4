"""The row source: a table that yields its rows in pieces, and sums a function over them.

    the rows are                    the pieces are                    made by
    in memory, or a memory map      the one array                     Source.of
    the same, less some rows        its slabs, less those rows        Gapped.without
    sharded over devices            this process's shards             Source.of
    an iterator of batches          read anew on each pass            Source(read, ...)
    on several processes            any of those, on each process     source.joined

A process holds only its own pieces, labels and weights. Of the others' it knows the row counts.
"""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad.data import blocks, distributed
from jaxgrad.data.blocks import Chunk, HostChunk, Matrix, Score, Shards, Targets, Tree, pick
from jaxgrad.data.distributed import Shares
from jaxgrad.data.padding import filled, padded, power_of_two
from jaxgrad.data.validation import is_sparse
from jaxgrad.runtime import backend, memory
from jaxgrad.runtime.threads import ahead, serial_blas

# A chunk smaller than this costs more to dispatch than a second thread saves.
_LEAST_CHUNK_BYTES = 2 << 20
# Ctrl-C waits for a chunk to end.
_MOST_CHUNK_BYTES = 512 << 20
# A host table of this size is fitted in NumPy before an accelerator has compiled one pass.
_SMALL_BYTES = 32 << 20

Loader = Callable[[], Chunk]


@dataclasses.dataclass(frozen=True)
class Source:
    """The rows of a table. Pieces, targets and row numbers are this process's own.

    `count`, `nnz`, `nbytes`, `dtype` and `sum` cover every process.
    A piece is a run of rows: a matrix, or for a user's function any pytree of arrays.
    """

    pieces: list[Tree] | Callable[[], Iterable[Tree]]  # Held, or read anew on each pass.
    shares: Shares
    width: int
    dtype: np.dtype
    nnz: int | None = None  # The entries stored, if the pieces are sparse.
    targets: Targets = (np.zeros(0), None)  # The labels and the weights, once they are known.

    @classmethod
    def of(cls, rows: Tree) -> Self:
        """Return the source of rows that stay where they are. The first array gives the form."""
        first, pieces = jax.tree.leaves(rows)[0], [rows]
        count, width = first.shape[0], math.prod(first.shape[1:])
        if distributed.is_spread(rows):
            pieces = distributed.own_shards(rows, rows)
            count = sum(map(len, pieces))
        return cls(pieces, Shares((count,)), width, first.dtype, getattr(first, "nnz", None))

    def joined(self, setting: dict[str, Tree]) -> Self:
        """Return the source of every process's rows. They must agree on the `setting`."""
        distributed.refuse_differences(setting)
        found = distributed.all_gather((self.count, self.dtype, self.nnz))
        counts, dtypes, nnzs = zip(*found, strict=True)
        shares, nnz = Shares(counts, jax.process_index()), sum(nnzs) if self.is_sparse else None
        return dataclasses.replace(self, shares=shares, dtype=np.result_type(*dtypes), nnz=nnz)

    def is_one_of_several(self, *more: np.ndarray) -> bool:
        """Whether other processes bring other rows, or differ in `more`. Copies count once."""
        pieces = (leaf for piece in self.read() for leaf in jax.tree.leaves(piece))
        arrays = itertools.chain(jax.tree.leaves((self.targets, more)), pieces)
        return distributed.are_joined() and not distributed.have_same_rows(arrays)

    @property
    def count(self) -> int:
        return self.shares.total

    @property
    def is_sparse(self) -> bool:
        return self.nnz is not None

    @property
    def nbytes(self) -> int:
        """The size of the matrix's values."""
        return self.dtype.itemsize * (self.count * self.width if self.nnz is None else self.nnz)

    @property
    def suits_numpy(self) -> bool:
        """Whether the rows lie on the host, and no accelerator would earn back their upload."""
        # A process has no pieces if all the shards of a device array are on the others.
        if not callable(self.pieces) and all(isinstance(each, Array) for each in self.pieces):
            return False
        return self.is_sparse or self.nbytes <= _SMALL_BYTES or backend.on_cpu()

    @property
    def slab_rows(self) -> int:
        """How many rows to copy at once."""
        tuning = backend.host_tuning() if self.suits_numpy else backend.tuning()
        return max(tuning.slab_bytes // max(self.nbytes // self.count, 1), 1)

    @property
    def whole(self) -> Tree:
        """The piece that holds all the rows, or None."""
        if callable(self.pieces) or len(self.pieces) != 1 or self.shares.is_joint:
            return None
        return self.pieces[0]

    @property
    def is_mapped(self) -> bool:
        """Whether the rows lie in one file."""
        return blocks.is_mapped(self.whole.data if is_sparse(self.whole) else self.whole)

    def read(self) -> Iterator[Tree]:
        """Yield the pieces. One that is not held may be overwritten when the next is read."""
        yield from self.pieces() if callable(self.pieces) else self.pieces

    def numbered(self) -> Iterator[tuple[int, Tree]]:
        """Yield the pieces, each with the number of its first row."""
        start = 0
        for piece in self.read():
            yield start, piece
            start += _count(piece)

    def slabs(self, size: int) -> Iterator[Tree]:
        """Yield the pieces cut into views of at most `size` rows, with no padding."""
        for piece in self.read():
            yield from (_cut(piece, at, size) for at in range(0, _count(piece), size))

    def with_targets(self, labels: blocks.Vector, weights: blocks.Vector | None) -> Self:
        """Return the same rows with these labels and weights."""
        return dataclasses.replace(self, targets=(labels, weights))

    def map(self, change: Callable[[Matrix], Matrix]) -> "Source":
        """Return the source with `change`, which keeps the shape, applied to each piece."""
        if self.whole is not None:
            return self.of(change(self.whole)).with_targets(*self.targets)
        if callable(self.pieces):
            return dataclasses.replace(self, pieces=lambda: map(change, self.read()))
        return dataclasses.replace(self, pieces=list(map(change, self.pieces)))

    def stacked(self) -> Matrix:
        """Return a copy of the pieces as one NumPy or CSR matrix."""
        if self.is_sparse:
            from scipy import sparse

            copies = (piece.copy() for piece in self.read())
            return sparse.vstack([sparse.csr_array((0, self.width)), *copies], "csr")
        matrix = np.empty((self.shares.own, self.width), self.dtype)
        for start, piece in self.numbered():
            matrix[start : start + len(piece)] = piece
        return matrix

    def at(self, indices: np.ndarray) -> Tree:
        """Return the rows with these numbers."""
        if self.whole is not None:
            return jax.tree.map(lambda leaf: pick(leaf, indices), self.whole)
        if (np.diff(indices) < 0).any():
            order = np.argsort(indices)
            return self.at(indices[order])[np.argsort(order)]
        return self._subset(indices, Shares((len(indices),))).stacked()

    def take(self, indices: np.ndarray, targets: Targets) -> "Chunk | Source":
        """Lay out the rows at ascending `indices`, with `targets`. Each process takes its own."""
        if isinstance(self.whole, Array):
            capacity = power_of_two(len(indices))
            wanted, targets = jax.tree.map(lambda a: padded(a, capacity), (indices, targets))
            return blocks.on_device(pick(self.whole, wanted), targets, len(indices))
        subset = self._subset(indices, self.shares.among(len(indices))).with_targets(*targets)
        if len(indices) * self.nbytes <= backend.KEPT_BYTES * self.count:
            subset = dataclasses.replace(subset, pieces=[self.at(indices)])
        return subset if subset.suits_numpy else subset.laid_out()

    def laid_out(self) -> "Chunk | Source":
        """Return the rows to sum: one chunk, which a compiled loop can hold, if they fit in one."""
        chunk = _as_one_chunk(self.whole, self.targets)
        return self if chunk is None else chunk

    def sum(self, score: Callable[[Chunk], Tree]) -> Tree:
        """Add up the pytrees that a compiled `score` gives, in a fixed order, on all cores."""
        loaders = self._loaders() if callable(self.pieces) else self._held_loaders
        terms = ahead(lambda load: jax.device_get(score(load())), loaders, backend.cores())
        return self.shares.sum(blocks.add_up(terms))

    def sum_in_numpy(self, score: Callable[[HostChunk], Tree], row_cost: float) -> Tree:
        """Add up this process's `score(chunk)` in NumPy. A row costs as much as so many bytes."""
        if self.whole is not None and self.count * row_cost < 2 * _LEAST_CHUNK_BYTES:
            return score(HostChunk(self.whole, self.targets))
        with serial_blas():
            return blocks.add_up(ahead(score, self._host_chunks(row_cost), backend.cores()))

    def _host_chunks(self, row_cost: float) -> Iterator[HostChunk]:
        if not self.shares.own:
            # A process with none of the rows still brings zeros to the sum.
            yield HostChunk(self._subset(np.zeros(0, int), Shares((0,))).stacked(), self.targets)
            return
        for start, piece in self.numbered():
            rows = HostChunk(piece, _cut(self.targets, start, count := piece.shape[0]))
            if callable(self.pieces):  # Reading the next piece may overwrite this one.
                size = self.slab_rows
                yield from (rows.window(at, size).copy() for at in range(0, count, size))
            else:
                spans = _split(count, count * self.nbytes // self.count, count * row_cost)
                yield from (rows.window(low, high - low) for low, high in spans)

    @functools.cached_property
    def _held_loaders(self) -> list[Loader]:
        return list(self._loaders())

    def _loaders(self) -> Iterator[Loader]:
        """Yield a function that returns each chunk, for a thread to call."""
        if not self.shares.own:
            yield _ready(blocks.copied(np.zeros((0, self.width), self.dtype), self.targets, 1))
            return
        for start, piece in self.numbered():
            targets = _cut(self.targets, start, len(piece))
            if not callable(self.pieces):
                yield from _in_place(piece, targets)
            else:  # It is copied before the next is read, which may reuse its memory.
                yield from (_ready(load()) for load in _copiers(piece, targets))

    def _subset(self, indices: np.ndarray, shares: Shares) -> "Source":
        def read() -> Iterator[Matrix]:
            size = self.slab_rows
            for start, piece in self.numbered():
                low, high = np.searchsorted(indices, [start, start + piece.shape[0]])
                for at in range(low, high, size):
                    yield _picked(piece, indices[at : min(at + size, high)] - start)

        nnz = self.nnz and self.nnz * shares.total // self.count
        return Source(read, shares, self.width, self.dtype, nnz)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gapped(Source):
    """A dense table less some of its rows, which each pass leaves out a slab at a time."""

    table: np.ndarray
    gaps: np.ndarray  # For each row left out, how many of the others come before it.

    @classmethod
    def without(cls, table: np.ndarray, rows: np.ndarray) -> Self:
        """Return the source of all but these ascending `rows`."""
        size = power_of_two(Source.of(table).slab_rows + 1) // 2

        def read() -> Iterator[np.ndarray]:
            for start in range(0, len(table), size):
                slab = table[start : start + size]
                low, high = np.searchsorted(rows, [start, start + size])
                if high - low < len(slab):
                    yield np.delete(slab, rows[low:high] - start, axis=0) if high > low else slab

        shares, gaps = Shares((len(table) - len(rows),)), rows - np.arange(len(rows))
        return cls(read, shares, table.shape[1], table.dtype, table=table, gaps=gaps)

    @property
    def is_mapped(self) -> bool:
        return blocks.is_mapped(self.table)

    def at(self, indices: np.ndarray) -> np.ndarray:
        rows = pick(self.table, indices + np.searchsorted(self.gaps, indices, "right"))
        return rows.astype(self.dtype, copy=False)

    def map(self, change: Callable[[Matrix], Matrix]) -> Source:
        plain = Source(self.pieces, self.shares, self.width, self.dtype, targets=self.targets)
        return plain.map(change)


def _count(rows: Tree) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def _cut(rows: Tree, start: int, count: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[start : start + count], rows)


def _picked(piece: Matrix, indices: np.ndarray) -> Matrix:
    if not isinstance(piece, Array):
        return pick(piece, indices)
    # Padded, so that few counts are compiled.
    return np.asarray(pick(piece, padded(indices, power_of_two(len(indices)))))[: len(indices)]


def _ready(chunk: Chunk) -> Loader:
    return lambda: chunk


def _as_one_chunk(piece: Matrix | None, targets: Targets) -> Chunk | None:
    if isinstance(piece, Array):
        return blocks.on_device(piece, targets)
    fits = isinstance(piece, np.ndarray) and piece.nbytes <= backend.resident_bytes()
    return blocks.uploaded(piece, targets) if fits else None  # type: ignore[arg-type]


def _in_place(piece: Matrix, targets: Targets) -> Iterable[Loader]:
    """Return the chunks of a piece that is held, copying no more than a small one for good."""
    if (chunk := _as_one_chunk(piece, targets)) is not None:
        return [_ready(chunk)]
    if backend.on_cpu() and blocks.shared_order(piece):
        spans = _split(len(piece), piece.nbytes, piece.nbytes)
        capacity = min(power_of_two(spans[0][1]), len(piece))
        return [_ready(blocks.shared(piece, targets, *span, capacity)) for span in spans]
    return _copiers(piece, targets)


def _copiers(piece: np.ndarray, targets: Targets) -> Iterator[Loader]:
    """Yield functions that each copy one of some equal slabs."""
    rows = Source.of((piece, targets))
    size = -(-len(piece) // -(-len(piece) // power_of_two(rows.slab_rows)))
    for slab, own in rows.slabs(size):
        yield functools.partial(blocks.copied, slab, own, power_of_two(size))


def _split(count: int, nbytes: int, cost: float) -> list[tuple[int, int]]:
    """Return the start and stop of equal chunks that keep every core busy."""
    # Two at least, even for one core: only a part of a table can have a shape that others share.
    threads = min(max(backend.cores(), 2), max(int(cost / _LEAST_CHUNK_BYTES), 1))
    size = -(-count // (threads * -(-max(nbytes, 1) // (threads * _MOST_CHUNK_BYTES))))
    return [(start, min(start + size, count)) for start in range(0, count, size or 1)]


class _Reader:
    """Reads a source as bytes, because the thread that calls back may not have x64 enabled."""

    def __init__(self, source: Source, row: Tree, slab: int) -> None:
        self.source, self.row, self.slab = source, row, slab
        self._coming: dict[int, Iterator[Tree]] = {}

    def read_rows(self, indices: np.ndarray) -> Tree:
        return _as_bytes(self.row, len(indices), self.source.at(indices))

    def read_slab(self, index: np.ndarray) -> Tree:
        """Return a slab, and start reading the one after it."""
        slabs = self._coming.pop(int(index), None)
        if slabs is None:
            rest = itertools.islice(self.source.slabs(self.slab), int(index), None)
            slabs = ahead(functools.partial(_as_bytes, self.row, self.slab), rest, 1)
        slab = next(slabs)
        self._coming = {int(index) + 1: slabs}
        return slab


# A program finds its source here by a ticket, so it serves any of one form and keeps none alive.
_readers: dict[int, _Reader] = {}
_tickets = itertools.count()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Callback:
    """A source as an operand of a compiled loop, which calls back for its slabs.

    It can be read for as long as the ticket that `of` made is alive.
    """

    ticket: blocks.Vector
    form: Tree = dataclasses.field(metadata={"static": True})  # `row`, flattened.
    count: int = dataclasses.field(metadata={"static": True})
    slab: int = dataclasses.field(metadata={"static": True})
    kept: _Reader | None = dataclasses.field(default=None, metadata={"static": True})
    is_joint: ClassVar[bool] = False

    @classmethod
    def of(cls, source: Source) -> Self:
        row, ticket = blocks.row_of(source.whole), np.array(next(_tickets), np.int32)
        slab = min(max(backend.tuning().slab_bytes // blocks.row_bytes(row), 1), source.count)
        _readers[int(ticket)] = _Reader(source, row, slab)
        weakref.finalize(ticket, _readers.pop, int(ticket))
        leaves, structure = jax.tree.flatten(row)
        return cls(ticket, (structure, tuple(leaves)), source.count, slab)

    @property
    def row(self) -> Tree:
        return jax.tree.unflatten(*self.form)

    def sum(self, score: Score, size: int) -> Tree:
        """Add up `score` over blocks of `size` rows."""

        def term(index: Array) -> Tree:
            rows = self._fetch(_Reader.read_slab, index, self.slab)
            real = jnp.arange(self.slab) < self.count - index * self.slab
            return blocks.sum_blocks(lambda block: score(*block), (rows, real), size)

        return blocks.accumulate(term, -(-self.count // self.slab))

    def at(self, indices: Array) -> Tree:
        """Return the rows with these numbers."""
        return self._fetch(_Reader.read_rows, indices, len(indices))

    def kept_alive(self) -> Self:
        """Return the operand with its source built into each program that reads it."""
        return dataclasses.replace(self, kept=_readers[int(self.ticket)])

    def _fetch(self, read: Callable[[_Reader, np.ndarray], Tree], where: Array, count: int) -> Tree:
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape, leaf.dtype.itemsize), np.uint8),
            self.row,
        )
        kept = self.kept

        def call_back(ticket: Array, where: Array) -> Tree:
            return read(kept or _readers[int(ticket)], np.asarray(where))

        raw = jax.pure_callback(call_back, shapes, self.ticket, where, vmap_method="sequential")
        return jax.tree.map(_from_bytes, raw, self.row)


def _as_bytes(row: Tree, count: int, rows: Tree) -> Tree:
    def convert(leaf: np.ndarray, like: jax.ShapeDtypeStruct) -> np.ndarray:
        return filled(np.array(leaf, like.dtype, order="C"), count)[..., None].view(np.uint8)

    return jax.tree.map(convert, rows, row)


def _from_bytes(raw: Array, row: jax.ShapeDtypeStruct) -> Array:
    if row.dtype.itemsize == 1:
        raw = raw[..., 0]
    return raw != 0 if row.dtype == bool else lax.bitcast_convert_type(raw, row.dtype)


Operand = Shards | Callback


def as_operand(rows: Tree, *, may_stream: bool) -> Operand:
    """Return checked rows as a compiled loop can sum them, with those of any other process."""
    leaves = jax.tree.leaves(rows)
    count = len(leaves[0])
    if traced := [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]:
        # Only the mesh of a traced array is known. Rows that are sharded at all split like this.
        shards = math.gcd(count, max(jax.typeof(leaf).sharding.mesh.size or 1 for leaf in traced))
        return Shards(rows, (count // shards,) * shards)
    if distributed.are_joined():
        # First, so that a fault on another process is heard before any rows are placed.
        are_global = [*map(distributed.is_global, leaves)]
        distributed.refuse_differences({"the arrays of data, or which are sharded": are_global})
        if not any(are_global):
            own = Source.of(jax.device_get(rows))
            if own.is_one_of_several():
                return _spread(own.joined({"the form of a row of data": str(blocks.row_of(rows))}))
    for leaf in filter(distributed.is_spread, leaves):
        sharding = distributed.rows_like(leaf)
        shards, is_joint = sharding.mesh.shape["rows"], distributed.is_global(leaf)
        return Shards(jax.device_put(rows, sharding), (count // shards,) * shards, is_joint)
    if may_stream and _exceeds_device(leaves):
        return Callback.of(Source.of(jax.device_get(rows)))
    return Shards(rows, (count,))


def _exceeds_device(leaves: list[blocks.Vector]) -> bool:
    """Whether handing `leaves` to JAX would copy more than its device should hold."""
    copied = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
    if backend.on_cpu():
        copied = [
            leaf for leaf in copied if blocks.is_mapped(leaf) and not blocks.is_shareable(leaf)
        ]
    return sum(leaf.nbytes for leaf in copied) > backend.resident_bytes()


def _spread(source: Source) -> Shards:
    """Spread every process's rows over its own devices, as the shards of one array.

    JAX's shards have one shape, so each is padded to the largest.
    """
    shares, local = source.shares, jax.local_device_count()
    counts = tuple(len(range(at, each, local)) for each in shares.counts for at in range(local))
    rows = next(source.read())
    # A CPU holds all its devices' shards, and one more while that is copied.
    copies = local + 1 if backend.on_cpu() else 1
    memory.check_fits(
        copies * max(counts) * blocks.row_bytes(blocks.row_of(rows)),
        f"On several processes each holds a copy of its data, padded to the {max(shares.counts):,} "
        "rows of the largest share, which",
        "Share the rows out evenly, or over more processes.",
    )
    ends = np.cumsum(counts[shares.rank * local :][:local])
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    sharding = distributed.by_rows(np.array(devices)[:, None])

    def spread(leaf: np.ndarray) -> Array:
        runs = (np.minimum(np.arange(max(counts)) + at, shares.own - 1) for at in (0, *ends[:-1]))
        pieces = map(jax.device_put, (leaf[run] for run in runs), jax.local_devices())
        shape = (max(counts) * len(counts), *leaf.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, list(pieces))

    return Shards(jax.tree.map(spread, rows), counts, True)
