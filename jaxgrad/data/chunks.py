"""A run of rows on one device, and the ways to get one there: in place, or by one copy.

A chunk's shape is its capacity, and the rows that count are operands, so one compiled program
serves many row counts.
"""

import dataclasses
import functools
import mmap
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad.data.blocks import accumulate
from jaxgrad.data.padding import ALIGNMENT, padded, power_of_two, round_up
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import jitted

# A window must be shorter than its table to have a length that other tables share. A column-major
# one needs this many for that.
_COLUMN_GROUPS = 4
# All tiny tables of one width share a compiled program.
_LEAST_CAPACITY = 128

Order = Literal["rows", "strided rows", "columns"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chunk:
    """Rows `first` to `stop` of a table.

    `cells` is the table, or flat windows on its memory, each with a group of its columns.
    """

    cells: Any
    extras: tuple[Any, ...]  # Arrays with an entry for each row, such as labels; or None.
    place: Any  # first, stop, the stride between rows or columns, and each window's offset.
    width: int = dataclasses.field(metadata={"static": True})
    order: Order = dataclasses.field(default="rows", metadata={"static": True})

    @property
    def capacity(self) -> int:
        """How many rows there is room for."""
        return len(self.extras[0])

    def sum(self, score: Callable[[Array, Any, Array], Any], most_rows: int) -> Any:
        """Add up `score(cells, extras, real)` over blocks of rows. `real` masks the padding.

        The cells come as they are stored: (width, rows) if `order` is "columns".
        """
        blocks = -(-self.capacity // most_rows)
        size = -(-self.capacity // blocks)
        first, stop = self.place[0], self.place[1]

        def term(index: Array | int) -> Any:
            wanted = first + index * size if blocks > 1 else first
            start = jnp.minimum(wanted, self.capacity - size) if blocks > 1 else 0
            rows = jnp.arange(size, dtype=jnp.int32)
            low, high = jnp.int32(wanted - start), jnp.int32(jnp.minimum(stop - start, size))
            return score(*self.block(start, size), (rows >= low) & (rows < high))

        return accumulate(term, (stop - first + size - 1) // size) if blocks > 1 else term(0)

    def window(self, start: Array, size: int) -> "Chunk":
        """Return `size` rows from `start` on. They must lie within the capacity."""
        place = jnp.zeros_like(self.place).at[1].set(jnp.minimum(self.place[1] - start, size))
        return Chunk(*self.block(start, size), place, self.width)

    def block(self, start: Array | int, size: int) -> tuple[Array, Any]:
        """Return the cells and the extras of `size` rows."""
        extras = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), self.extras)
        if not isinstance(self.cells, tuple):
            return lax.dynamic_slice_in_dim(self.cells, start, size), extras
        stride, offsets = self.place[2], self.place[3:]

        def runs(window: Array, starts: Array, length: int) -> Array:
            return jax.vmap(lambda at: lax.dynamic_slice_in_dim(window, at, length))(starts)

        if self.order == "columns":
            groups = zip(self.cells, offsets, _column_groups(self.width), strict=True)
            starts = [(window, at + stride * jnp.arange(len(each))) for window, at, each in groups]
            return jnp.concatenate([runs(w, at + start, size) for w, at in starts]), extras
        window, offset = self.cells[0], offsets[0]
        if self.order == "strided rows":
            return runs(window, offset + stride * (start + jnp.arange(size)), self.width), extras
        flat = lax.dynamic_slice_in_dim(window, offset + start * self.width, size * self.width)
        return flat.reshape(size, -1), extras


def on_device(table: Any, extras: tuple[Any, ...], count: int | None = None) -> Chunk:
    """Return the first `count` rows of `table` as a chunk. A JAX array stays where it is."""
    place = np.array([0, len(table) if count is None else count, 0, 0])
    home = table.device if isinstance(table, jax.Array) and table.committed else None
    return jax.device_put(Chunk(table, extras, place, table.shape[1]), home)


def copied(table: np.ndarray, extras: tuple[Any, ...], capacity: int) -> Chunk:
    """Return a chunk that holds a padded copy of `table`, still on the host."""
    cells, extras = jax.tree.map(lambda a: padded(a, capacity), (table, extras))
    return Chunk(cells, extras, np.array([0, len(table), 0, 0]), table.shape[1])


def uploaded(table: np.ndarray, extras: tuple[Any, ...]) -> Chunk:
    """Copy `table` to the device, a slab at a time so that the host never holds a second copy."""
    slab = power_of_two(backend.tuning().slab_bytes // table[0].nbytes)
    if len(table) <= slab:
        chunk = copied(table, extras, max(power_of_two(len(table)), _LEAST_CAPACITY))
        # A CPU reads that copy where it is.
        return chunk if backend.on_cpu() else jax.device_put(chunk)
    # Eight sizes between powers of two: few compilations, and little memory lost.
    capacity = round_up(len(table), max(power_of_two(len(table)) // 16, 1))
    cells = jnp.zeros((capacity, table.shape[1]), table.dtype)
    for start in (*range(0, len(table) - slab, slab), len(table) - slab):
        cells = _write(cells, table[start : start + slab], start)
    return on_device(cells, jax.tree.map(lambda a: padded(a, capacity), extras), len(table))


def is_mapped(array: Any) -> bool:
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


def shared(
    table: np.ndarray, extras: tuple[Any, ...], start: int, stop: int, capacity: int
) -> Chunk:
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
    memory = np.lib.stride_tricks.as_strided(table, (2, total), strides, writeable=False)[1]

    top, width = min(start, len(table) - capacity), table.shape[1]
    windows, place = [], [start - top, stop - top, max(down, across)]
    for group in _column_groups(width) if order == "columns" else [range(width)]:
        length = (span(capacity, len(group)) // line + 2) * line
        length = min(power_of_two(length) if order == "columns" else length, total)
        corner = lead + top * down + group.start * across
        begin = min(corner // line * line, total - length)
        windows.append(memory[begin : begin + length])
        place.append(corner - begin)
    extras = jax.tree.map(lambda a: a[top : top + capacity], extras)
    return jax.device_put(Chunk(tuple(windows), extras, np.array(place), width, order))


def _column_groups(width: int) -> list[range]:
    size = -(-width // _COLUMN_GROUPS)
    return [range(start, min(start + size, width)) for start in range(0, width, size)]


@functools.partial(jitted, donate_argnums=0)
def _write(cells: Array, slab: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(cells, slab, start, 0)
