"""SciPy sparse matrices, which stay sparse and on the host: SciPy's products outrun XLA's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxgrad.data.blocks import add_up
from jaxgrad.data.chunks import padded, power_of_two
from jaxgrad.data.tables import as_table


def is_sparse(table: Any) -> bool:
    """Whether `table` is a SciPy sparse matrix or array, or is made of them. Imports nothing."""
    return hasattr(table, "tocsr") or getattr(table, "holds_sparse", False)


def as_matrix(X: Any) -> Any:
    """Return `X` as a checked CSR matrix if it is sparse, and otherwise as a dense table."""
    if is_sparse(X) and X.ndim == 2 and 0 not in X.shape and X.dtype.kind != "c":
        return as_csr(X)
    # Any other sparse matrix is refused, in the words used for a dense one of its shape and type.
    dense = np.broadcast_to(X.dtype.type(0), X.shape) if is_sparse(X) else X
    return as_table("X", dense)


def as_csr(matrix: Any) -> Any:
    """Return `matrix` as float64 CSR with one entry a cell, leaving the caller's untouched."""
    from scipy import sparse

    csr = sparse.csr_array(matrix, dtype=np.float64)
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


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
