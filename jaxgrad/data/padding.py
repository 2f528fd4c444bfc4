"""Lengthen arrays to a few sizes, so that they share their compiled programs."""

import math
from typing import Any

import numpy as np

# JAX shares a NumPy buffer, and does not copy it, if it starts at a multiple of this many bytes.
ALIGNMENT = 64


def power_of_two(rows: int) -> int:
    """Return the power of two that holds `rows`."""
    return 1 << max(rows - 1, 0).bit_length()


def padded(array: Any, rows: int) -> np.ndarray:
    """Return a copy of `array` with zeros after it, up to this many rows. JAX can share it."""
    size = rows * math.prod(array.shape[1:]) * array.dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    longer = memory[-memory.ctypes.data % ALIGNMENT :][:size].view(array.dtype)
    longer = longer.reshape(rows, *array.shape[1:])
    longer[: len(array)], longer[len(array) :] = array, 0
    return longer


def round_up(count: int, unit: int) -> int:
    """Return the least multiple of `unit` that is `count` or more."""
    return -(-count // unit) * unit


def filled(rows: np.ndarray, count: int) -> np.ndarray:
    """Return `rows` and copies of the last, `count` in all: values that any function accepts."""
    return rows if len(rows) == count else rows.take(np.arange(count), axis=0, mode="clip")
