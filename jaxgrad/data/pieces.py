"""A table whose rows lie in pieces: on several devices or processes, or in a stream of batches."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgrad.data import processes
from jaxgrad.data.padding import padded, power_of_two
from jaxgrad.data.picking import pick

# The number of its first row, and a NumPy, JAX or CSR matrix.
Piece = tuple[int, Any]


@dataclasses.dataclass(frozen=True)
class Pieces:
    """It can be measured and indexed as a matrix is, and every index reads all the pieces."""

    each: Callable[[], Iterable[Piece]]  # Yields the pieces of this process.
    shape: tuple[int, int]
    dtype: np.dtype
    nnz: int | None = None  # The cells stored, if the pieces are sparse.
    is_held: bool = False  # Whether they stay in memory, or are read anew on each pass.
    is_joint: bool = False  # Whether other processes have the other rows.

    @property
    def nbytes(self) -> int:
        """The size of the values."""
        return self.dtype.itemsize * (self.nnz or self.shape[0] * self.shape[1])

    @property
    def holds_sparse(self) -> bool:
        return self.nnz is not None

    def __getitem__(self, indices: np.ndarray) -> Any:
        """Return these rows as a NumPy or CSR matrix, on every process."""
        order = np.argsort(indices, kind="stable")
        found = self.subset(indices[order]).each()
        if self.holds_sparse:
            from scipy import sparse

            if not self.is_joint:
                return sparse.vstack([piece for _, piece in found], "csr")[np.argsort(order)]
        rows = np.zeros((len(indices), self.shape[1]), self.dtype)
        for start, piece in found:
            places = order[start : start + piece.shape[0]]
            rows[places] = piece.toarray() if self.holds_sparse else piece
        if self.is_joint:
            rows = processes.all_sum(rows).astype(self.dtype)
        return sparse.csr_array(rows) if self.holds_sparse else rows

    def subset(self, indices: np.ndarray) -> "Pieces":
        """Return the rows with these ascending numbers, to be read on each pass."""

        def each() -> Iterator[Piece]:
            for start, piece in self.each():
                low, high = np.searchsorted(indices, [start, start + piece.shape[0]])
                if high > low:
                    yield int(low), _on_host(piece, indices[low:high] - start)

        nnz = self.nnz and self.nnz * len(indices) // self.shape[0]
        shape = (len(indices), self.shape[1])
        return dataclasses.replace(self, each=each, shape=shape, nnz=nnz, is_held=False)

    def mapped(self, change: Callable[[Any], Any]) -> "Pieces":
        """Return the table with `change` applied to each piece."""
        changed = dataclasses.replace(
            self, each=lambda: ((start, change(piece)) for start, piece in self.each())
        )
        return changed.held() if self.is_held else changed

    def held(self) -> "Pieces":
        """Return the table with its pieces kept in memory."""
        pieces = list(self.each())
        return dataclasses.replace(self, each=lambda: pieces, is_held=True)


def as_pieces(table: Any, rows: int | None = None) -> Pieces:
    """Return any matrix as `Pieces`: one, or views of so many `rows` each."""
    if isinstance(table, Pieces):
        return table
    count = table.shape[0]
    pieces = [(at, table[at : at + rows]) for at in range(0, count, rows)] if rows else [(0, table)]
    return Pieces(lambda: pieces, table.shape, table.dtype, getattr(table, "nnz", None), True)


def _on_host(piece: Any, indices: np.ndarray) -> Any:
    if not isinstance(piece, jax.Array):
        return piece[indices]
    # Padded, so that few counts are compiled.
    return np.asarray(pick(piece, padded(indices, power_of_two(len(indices)))))[: len(indices)]
