"""Copy a table that is read piece by piece to where any row is quick to reach."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jaxgrad.data.pieces import Pieces
from jaxgrad.runtime import backend


def collected(table: Pieces) -> Any:
    """Return one process's pieces as one matrix: in memory, or if large in a temporary file."""
    count, width = table.shape
    if table.nnz is None:
        with _explained(table.nbytes), _Buffer(table.shape, table.dtype) as cells:
            for _, piece in table.each():
                cells.append(piece)
            return cells.filled()
    from scipy.sparse import csr_array

    index = np.dtype(np.int32 if max(table.nnz, width) < 2**31 else np.int64)
    ends = np.zeros(count + 1, index)
    with (
        _explained(table.nbytes + table.nnz * index.itemsize),
        _Buffer((table.nnz,), table.dtype) as data,
        _Buffer((table.nnz,), index) as columns,
    ):
        for start, piece in table.each():
            data.append(piece.data)
            columns.append(piece.indices)
            ends[start : start + len(piece.indptr)] = ends[start] + piece.indptr
        return csr_array((data.filled(), columns.filled(), ends), table.shape)


class _Buffer:
    """An array of at most this shape, filled from the top.

    A file is mapped only once it is written. On a full disk a write raises, where a store to a map
    would kill the process with SIGBUS.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype, self.length = shape, dtype, 0

    def __enter__(self) -> "_Buffer":
        is_small = math.prod(self.shape) * self.dtype.itemsize <= backend.KEPT_BYTES
        # The file has no name, and is gone when the map is.
        self.store: np.ndarray | IO[bytes] = (
            np.empty(self.shape, self.dtype) if is_small else tempfile.TemporaryFile()
        )
        return self

    def __exit__(self, *_: object) -> None:
        if not isinstance(self.store, np.ndarray):
            self.store.close()

    def append(self, rows: np.ndarray) -> None:
        if isinstance(self.store, np.ndarray):
            self.store[self.length : self.length + len(rows)] = rows
        else:
            self.store.write(np.ascontiguousarray(rows, self.dtype).data)
        self.length += len(rows)

    def filled(self) -> np.ndarray:
        if isinstance(self.store, np.ndarray):
            return self.store[: self.length]
        self.store.flush()
        return np.memmap(self.store, self.dtype, "r+", shape=(self.length, *self.shape[1:]))


@contextlib.contextmanager
def _explained(nbytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"solver='sgd' copies the rows of make_batches, up to {nbytes / 1e6:,.0f} MB, to the "
            f"temporary folder {tempfile.tempdir!r}, which cannot take them ({error.strerror}). "
            "Free some space or set TMPDIR to a larger disk, or use solver='auto' or partial_fit, "
            "which make no copy.",
        ) from error
