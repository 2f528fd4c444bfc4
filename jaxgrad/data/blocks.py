"""Rows as a program or NumPy holds them, and the sum of a function over them, block by block.

A block is as many rows as stay in cache. Each class here has `sum(score, size)`, which adds up the
pytrees that `score` gives for blocks of about `size` rows. A mask, `real`, is false for padding.

    Chunk          a run of a matrix on one device, with its labels and weights
    HostChunk      the same for NumPy to read: a dense or CSR matrix, with no padding
    Shards         any pytree of arrays, on one device or many, for a user's function

`sources.py` makes them from rows that lie anywhere.
"""

import dataclasses
import functools
import math
import mmap
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.stride_tricks import as_strided

from jaxgrad.data.padding import ALIGNMENT, padded, power_of_two, round_up
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import jitted

# Neither has a type of its own: a pytree of arrays; and a NumPy, JAX or SciPy CSR array.
Tree: TypeAlias = Any
Matrix: TypeAlias = Any
Vector = np.ndarray | Array
# The labels of some rows, and their weights or None for all ones.
Targets = tuple[Vector, Vector | None]
Score = Callable[[Tree, Array | None], Tree]
Order = Literal["rows", "strided rows", "columns"]

# With fewer rows, adding up the blocks' results costs as much as computing them.
_LEAST_ROWS = 16
# A window must be shorter than its table to have a length that other tables share. A column-major
# one needs this many for that.
_COLUMN_GROUPS = 4
# All tiny tables of one width share a compiled program.
_LEAST_CAPACITY = 128


def block_rows(row_bytes: int) -> int:
    """Return how many rows of this size make a block: a power of two."""
    return 1 << max(backend.tuning().block_bytes // max(row_bytes, 1), _LEAST_ROWS).bit_length() - 1


def sum_blocks(score: Callable[[Tree], Tree], rows: Tree, size: int) -> Tree:
    """Add up `score(block)` over consecutive blocks of `rows`. Traceable and differentiable.

    `rows` is a pytree of arrays with equal row counts, and `score` returns a pytree. Rows that
    fill no block form a shorter one, so `score` sees every row once and never sees padding.
    """
    whole, left = divmod(len(jax.tree.leaves(rows)[0]), size)
    if whole < 2:
        return score(rows)

    def score_from(start: Tree, length: int) -> Tree:
        return score(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length), rows))

    total = accumulate(lambda index: score_from(index * size, size), whole)
    return jax.tree.map(jnp.add, total, score_from(whole * size, left)) if left else total


def add_up(terms: Iterable[Tree]) -> Tree:
    """Return the sum of some pytrees, in order, holding one at a time. It may reuse the first."""

    def add(total: Tree, term: Tree) -> Tree:
        is_own = isinstance(total, np.ndarray) and total.flags.writeable
        return np.add(total, term, out=total) if is_own else total + term

    return functools.reduce(lambda total, term: jax.tree.map(add, total, term), terms)


def accumulate(term: Callable[[jax.Array], Tree], count: int | jax.Array) -> Tree:
    """Return the sum of the pytrees `term(0)` to `term(count - 1)`."""
    term = jax.jit(term)  # Traced once, for the shapes and for the loop.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, 0))
    return lax.fori_loop(0, count, lambda i, total: jax.tree.map(jnp.add, total, term(i)), zeros)


@functools.lru_cache(maxsize=16)
def scattered(count: int, size: int) -> np.ndarray:
    """Return a random row from each of `size` equal runs of rows, the same ones every time."""
    edges = np.arange(size + 1) * count // max(size, 1)
    rows = edges[:-1] + (np.random.default_rng(0).random(size) * np.diff(edges)).astype(int)
    rows.flags.writeable = False  # Every caller gets this very array.
    return rows


def pick(array: Matrix, indices: Vector) -> Matrix:
    """Return `array[indices]`, for a JAX array as one compiled step."""
    if isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned:
        return array.take(indices, axis=0)  # Quicker, but it would copy any other array whole.
    return _pick(array, indices) if isinstance(array, jax.Array) else array[indices]


@jitted
def _pick(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array[indices]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chunk:
    """Rows `first` to `stop` of a matrix. They are operands, so a program serves many row counts.

    `cells` is the matrix, or flat windows on its memory, each with a group of its columns.
    """

    cells: Tree
    targets: Targets
    place: Tree  # first, stop, the stride between rows or columns, and each window's offset.
    width: int = dataclasses.field(metadata={"static": True})
    order: Order = dataclasses.field(default="rows", metadata={"static": True})

    @property
    def capacity(self) -> int:
        """How many rows there is room for."""
        return len(self.targets[0])

    def sum(self, score: Callable[[tuple[Array, Targets], Array], Tree], most_rows: int) -> Tree:
        """Add up `score((cells, targets), real)` over blocks of rows.

        The cells come as they are stored: (width, rows) if `order` is "columns".
        """
        blocks = -(-self.capacity // most_rows)
        size = -(-self.capacity // blocks)
        first, stop = self.place[0], self.place[1]

        def term(index: Array | int) -> Tree:
            wanted = first + index * size if blocks > 1 else first
            start = jnp.minimum(wanted, self.capacity - size) if blocks > 1 else 0
            rows = jnp.arange(size, dtype=jnp.int32)
            low, high = jnp.int32(wanted - start), jnp.int32(jnp.minimum(stop - start, size))
            return score(self.block(start, size), (rows >= low) & (rows < high))

        return accumulate(term, (stop - first + size - 1) // size) if blocks > 1 else term(0)

    def reweighted(self, weights: np.ndarray) -> "Chunk":
        """Return the same cells, which stay on the device, under other weights."""
        targets = self.targets[0], jax.device_put(padded(weights, self.capacity))
        return dataclasses.replace(self, targets=targets)

    def window(self, start: Array, size: int) -> "Chunk":
        """Return `size` rows from `start` on. They must lie within the capacity."""
        place = jnp.zeros_like(self.place).at[1].set(jnp.minimum(self.place[1] - start, size))
        return Chunk(*self.block(start, size), place, self.width)

    def block(self, start: Array | int, size: int) -> tuple[Array, Targets]:
        """Return the cells and the targets of `size` rows."""
        targets = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), self.targets)
        if not isinstance(self.cells, tuple):
            return lax.dynamic_slice_in_dim(self.cells, start, size), targets
        stride, offsets = self.place[2], self.place[3:]

        def runs(window: Array, starts: Array, length: int) -> Array:
            return jax.vmap(lambda at: lax.dynamic_slice_in_dim(window, at, length))(starts)

        if self.order == "columns":
            groups = zip(self.cells, offsets, _column_groups(self.width), strict=True)
            starts = [(window, at + stride * jnp.arange(len(each))) for window, at, each in groups]
            return jnp.concatenate([runs(w, at + start, size) for w, at in starts]), targets
        window, offset = self.cells[0], offsets[0]
        if self.order == "strided rows":
            return runs(window, offset + stride * (start + jnp.arange(size)), self.width), targets
        flat = lax.dynamic_slice_in_dim(window, offset + start * self.width, size * self.width)
        return flat.reshape(size, -1), targets


def on_device(table: Vector, targets: Targets, count: int | None = None) -> Chunk:
    """Return the first `count` rows of `table` as a chunk. A JAX array stays where it is."""
    place = np.array([0, len(table) if count is None else count, 0, 0])
    home = table.device if isinstance(table, jax.Array) and table.committed else None
    return jax.device_put(Chunk(table, targets, place, table.shape[1]), home)


def copied(table: np.ndarray, targets: Targets, capacity: int) -> Chunk:
    """Return a chunk that holds a padded copy of `table`, still on the host."""
    cells, targets = jax.tree.map(lambda a: padded(a, capacity), (table, targets))
    return Chunk(cells, targets, np.array([0, len(table), 0, 0]), table.shape[1])


def uploaded(table: np.ndarray, targets: Targets) -> Chunk:
    """Copy `table` to the device, a slab at a time so that the host never holds a second copy."""
    slab = power_of_two(backend.tuning().slab_bytes // table[0].nbytes)
    if len(table) <= slab:
        chunk = copied(table, targets, max(power_of_two(len(table)), _LEAST_CAPACITY))
        # A CPU reads that copy where it is.
        return chunk if backend.on_cpu() else jax.device_put(chunk)
    # Eight sizes between powers of two: few compilations, and little memory lost.
    capacity = round_up(len(table), max(power_of_two(len(table)) // 16, 1))
    cells = jnp.zeros((capacity, table.shape[1]), table.dtype)
    for start in (*range(0, len(table) - slab, slab), len(table) - slab):
        cells = _write(cells, table[start : start + slab], start)
    return on_device(cells, jax.tree.map(lambda a: padded(a, capacity), targets), len(table))


def is_mapped(array: object) -> bool:
    """Whether `array` is a view of a file, which may be larger than memory."""
    return isinstance(array, mmap.mmap) or (hasattr(array, "base") and is_mapped(array.base))


def is_shareable(array: np.ndarray) -> bool:
    """Whether JAX on a CPU takes `array` as it is, without a copy."""
    is_native = array.dtype == jax.dtypes.canonicalize_dtype(array.dtype)
    return is_native and array.flags.c_contiguous and not array.ctypes.data % ALIGNMENT


def shared_order(table: np.ndarray) -> Order | None:
    """Return how `table` lies in memory, or None if it cannot be read in place."""
    down, across = (stride / table.itemsize for stride in table.strides)
    if not table.flags.aligned or min(down, across) != 1:
        return None
    return "rows" if table.flags.c_contiguous else "strided rows" if across == 1 else "columns"


def shared(table: np.ndarray, targets: Targets, start: int, stop: int, capacity: int) -> Chunk:
    """Return rows `start` to `stop` as a chunk that reads the memory of `table` on a CPU."""
    order = shared_order(table)
    assert order is not None
    down, across = (stride // table.itemsize for stride in table.strides)
    line = ALIGNMENT // table.itemsize

    def span(rows: int, columns: int) -> int:
        return (rows - 1) * down + (columns - 1) * across + 1

    # The view starts and ends on a cache line. One never crosses a page, so the few cells that lie
    # outside the table are mapped; none of them is used.
    lead = table.ctypes.data % ALIGNMENT // table.itemsize
    total = round_up(lead + span(*table.shape), line)
    strides = (-lead * table.itemsize, table.itemsize)
    memory = as_strided(table, (2, total), strides, writeable=False)[1]

    top, width = min(start, len(table) - capacity), table.shape[1]
    windows, place = [], [start - top, stop - top, max(down, across)]
    for group in _column_groups(width) if order == "columns" else [range(width)]:
        length = (span(capacity, len(group)) // line + 2) * line
        length = min(power_of_two(length) if order == "columns" else length, total)
        corner = lead + top * down + group.start * across
        begin = min(corner // line * line, total - length)
        windows.append(memory[begin : begin + length])
        place.append(corner - begin)
    targets = jax.tree.map(lambda a: a[top : top + capacity], targets)
    return jax.device_put(Chunk(tuple(windows), targets, np.array(place), width, order))


def _column_groups(width: int) -> list[range]:
    size = -(-width // _COLUMN_GROUPS)
    return [range(start, min(start + size, width)) for start in range(0, width, size)]


@functools.partial(jitted, donate_argnums=0)
def _write(cells: Array, slab: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(cells, slab, start, 0)


@dataclasses.dataclass(frozen=True)
class HostChunk:
    """Consecutive rows of a NumPy or CSR matrix."""

    cells: Matrix
    targets: Targets

    @property
    def count(self) -> int:
        return self.cells.shape[0]

    @property
    def nnz(self) -> int | None:
        """The entries stored, if the matrix is sparse."""
        return getattr(self.cells, "nnz", None)

    def window(self, start: int, size: int) -> "HostChunk":
        """Return up to `size` rows from `start` on, which share the memory of these."""
        cells, (labels, weights) = self.cells, self.targets
        rows = slice(start, min(start + size, self.count))
        if rows == slice(0, self.count):
            return self
        cells = cells[rows] if isinstance(cells, np.ndarray) else _sparse_rows(cells, rows)
        return HostChunk(cells, (labels[rows], None if weights is None else weights[rows]))

    def copy(self) -> "HostChunk":
        """Return the same rows, with cells of their own."""
        return HostChunk(self.cells.copy(), self.targets)

    def sum(self, score: Callable[["HostChunk"], Tree], most_rows: int) -> Tree:
        """Add up the pytrees `score(block)` over equal blocks of rows."""
        count = self.count
        if count <= most_rows:
            return score(self)
        size = -(-count // -(-count // most_rows))
        return add_up(score(self.window(start, size)) for start in range(0, count, size))


def _sparse_rows(matrix: Matrix, rows: slice) -> Matrix:
    starts = matrix.indptr[rows.start : rows.stop + 1]
    # SciPy would copy a plain slice of a much longer array.
    stored = (as_strided(array[starts[0] : starts[-1]]) for array in (matrix.data, matrix.indices))
    return type(matrix)((*stored, starts - starts[0]), shape=(len(starts) - 1, matrix.shape[1]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shards:
    """Rows on devices, in equal shards. Shard i has `counts[i]` rows, and then padding.

    The counts are static, so the sum can be differentiated. Padding repeats a real row.
    """

    arrays: Tree
    counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    is_joint: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def row(self) -> Tree:
        return row_of(self.arrays)

    def sum(self, score: Score, size: int) -> Tree:
        """Add up `score` over blocks of `size` rows. Each shard is summed where it lies."""

        def within(rows: Tree) -> Tree:
            return sum_blocks(lambda block: score(*block), rows, size)

        shards = len(self.counts)
        if shards == 1:
            return within(self.whole())
        stacked = jax.tree.map(lambda leaf: leaf.reshape(shards, -1, *leaf.shape[1:]), self.whole())
        return jax.tree.map(lambda leaf: leaf.sum(axis=0), jax.vmap(within)(stacked))

    def at(self, indices: Array) -> Tree:
        """Return the rows with these numbers."""
        gaps = max(self.counts) - np.array(self.counts)
        if gaps.any():
            indices = indices + ((indices[:, None] >= np.cumsum(self.counts)) * gaps).sum(axis=1)
        return jax.tree.map(lambda leaf: leaf[indices], self.arrays)

    def whole(self) -> tuple[Tree, Array | None]:
        """Return all the rows, and which are real."""
        if min(self.counts) == max(self.counts):
            return self.arrays, None
        return self.arrays, (jnp.arange(max(self.counts)) < np.array(self.counts)[:, None]).ravel()


def row_of(arrays: Tree) -> Tree:
    """Return the shapes of one row, as a program gets it."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(
            leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype)
        ),
        arrays,
    )


def row_bytes(row: Tree) -> int:
    """Return the size of a row with these shapes."""
    return max(sum(leaf.dtype.itemsize * math.prod(leaf.shape) for leaf in jax.tree.leaves(row)), 1)
