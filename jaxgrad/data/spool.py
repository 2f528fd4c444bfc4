"""Copy a table that is read piece by piece to where any row is quick to reach."""

import tempfile
from typing import Any

import numpy as np

from jaxgrad import backend
from jaxgrad.data.pieces import Pieces


def collected(table: Pieces) -> Any:
    """Return one process's pieces as one matrix: in memory, or if large in a temporary file."""
    count, width = table.shape
    if table.nnz is None:
        cells = _room((count, width), table.dtype)
        for start, piece in table.each():
            cells[start : start + len(piece)] = piece
        return cells
    from scipy.sparse import csr_array

    index = np.dtype(np.int32 if max(table.nnz, width) < 2**31 else np.int64)
    data, columns = _room((table.nnz,), table.dtype), _room((table.nnz,), index)
    ends = np.zeros(count + 1, index)
    for start, piece in table.each():
        low = ends[start]
        data[low : low + piece.nnz], columns[low : low + piece.nnz] = piece.data, piece.indices
        ends[start : start + len(piece.indptr)] = low + piece.indptr
    return csr_array((data[: ends[-1]], columns[: ends[-1]], ends), table.shape)


def _room(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if np.prod(shape) * dtype.itemsize <= backend.KEPT_BYTES:
        return np.empty(shape, dtype)
    # The file has no name, and is gone when the map is.
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)
