"""Write columns of numbers and of levels into one dense or sparse matrix.

Both kinds go by the matrix column at which they start. A level is given by its place, and a place
below 0 puts a 1 nowhere.
"""

from typing import Any, Literal

import numpy as np

# Rows written at once, so that a column's scattered writes land in cache.
_WRITE_ROWS = 4096

Shape = tuple[int, int]
Order = Literal["C", "F"]


def build_dense(
    numbers: dict[int, np.ndarray],
    places: dict[int, np.ndarray],
    shape: Shape,
    dtype: type,
    order: Order = "C",
) -> np.ndarray:
    """Return the matrix as an array."""
    matrix: np.ndarray = np.zeros(shape, dtype, order)
    for first in range(0, shape[0], _WRITE_ROWS):
        rows = slice(first, first + _WRITE_ROWS)
        block = matrix[rows]
        for start, values in numbers.items():
            block[:, start] = values[rows]
        for start, found in places.items():
            block[np.arange(len(block)), start + np.maximum(found[rows], 0)] = found[rows] >= 0
    return matrix


def build_sparse(
    numbers: dict[int, np.ndarray], places: dict[int, np.ndarray], shape: Shape, dtype: type
) -> Any:
    """Return the matrix as CSR."""
    from scipy.sparse import csr_array

    # Each row stores one entry for each column of the frame, until the zeros are dropped.
    starts = sorted(numbers | places)
    slots = (shape[0], len(starts))
    index = np.int32 if slots[0] * slots[1] < 2**31 else np.int64
    values = [numbers[j] if j in numbers else places[j] >= 0 for j in starts]
    data = build_dense(dict(enumerate(values)), {}, slots, dtype)
    offsets = {k: np.maximum(places[j], 0) for k, j in enumerate(starts) if j in places}
    indices = build_dense(offsets, {}, slots, index)
    indices += np.array(starts, index)
    ends = np.arange(0, data.size + 1, len(starts), dtype=index)
    matrix = csr_array((data.ravel(), indices.ravel(), ends), shape)
    matrix.eliminate_zeros()
    return matrix
