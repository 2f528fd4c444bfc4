"""SciPy sparse matrices, which stay sparse and on the host: SciPy's products outrun XLA's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from numpy.lib.stride_tricks import as_strided

from jaxgrad.data.blocks import add_up
from jaxgrad.data.padding import padded, power_of_two


@dataclasses.dataclass(frozen=True)
class SparseChunk:
    """Consecutive rows of a CSR matrix. The extras are padded, as those of a `Chunk` are."""

    cells: Any
    extras: tuple[Any, ...]

    @classmethod
    def of(
        cls, matrix: Any, extras: tuple[Any, ...], start: int, stop: int, capacity: int = 0
    ) -> "SparseChunk":
        """Return rows `start` to `stop`, which share the memory of `matrix`."""
        low, high = matrix.indptr[start], matrix.indptr[stop]
        # SciPy would copy a plain slice of a much longer array.
        stored = (as_strided(array[low:high]) for array in (matrix.data, matrix.indices))
        starts = matrix.indptr[start : stop + 1] - low
        capacity = power_of_two(capacity or stop - start)
        return cls(
            type(matrix)((*stored, starts), shape=(stop - start, matrix.shape[1])),
            jax.tree.map(lambda a: padded(a[start:stop], capacity), extras),
        )

    def window(self, start: int, size: int) -> "SparseChunk":
        """Return up to `size` rows from `start` on."""
        return self.of(self.cells, self.extras, start, min(start + size, self.cells.shape[0]), size)

    def sum(self, score: Callable[["SparseChunk"], Any], most_rows: int) -> Any:
        """Add up the pytrees `score(block)` over equal blocks of rows."""
        count = self.cells.shape[0]
        if count <= most_rows:
            return score(self)
        size = -(-count // -(-count // most_rows))
        return add_up(score(self.window(start, size)) for start in range(0, count, size))

    def squares(self) -> Any:
        """Return the matrix of the squared cells."""
        cells = self.cells
        return type(cells)((cells.data**2, cells.indices, cells.indptr), shape=cells.shape)
