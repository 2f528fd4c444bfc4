"""SciPy sparse matrices, which stay sparse and on the host: SciPy's products outrun XLA's."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxgrad.data.chunks import padded, power_of_two


def is_sparse(table: Any) -> bool:
    """Whether `table` is a SciPy sparse matrix or array. Imports nothing."""
    return hasattr(table, "tocsr")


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
    def of(cls, matrix: Any, extras: tuple[Any, ...], start: int, stop: int) -> "SparseChunk":
        """Return rows `start` to `stop`."""
        low, high = matrix.indptr[start], matrix.indptr[stop]
        arrays = (
            matrix.data[low:high],
            matrix.indices[low:high],
            matrix.indptr[start : stop + 1] - low,
        )
        capacity = power_of_two(stop - start)
        return cls(
            type(matrix)(arrays, shape=(stop - start, matrix.shape[1])),
            jax.tree.map(lambda a: padded(a[start:stop], capacity), extras),
        )

    def window(self, start: int, size: int) -> "SparseChunk":
        """Return up to `size` rows from `start` on."""
        return self.of(self.cells, self.extras, start, min(start + size, self.cells.shape[0]))

    @functools.cached_property
    def squares(self) -> Any:
        """The matrix of the squared cells."""
        cells = self.cells
        return type(cells)((cells.data**2, cells.indices, cells.indptr), shape=cells.shape)
