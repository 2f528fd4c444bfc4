"""Choose some rows of a table, and read them from wherever it lies."""

import functools
from typing import Any

import jax
import numpy as np

from jaxgrad.runtime.programs import jitted


@functools.lru_cache(maxsize=16)
def scattered(count: int, size: int) -> np.ndarray:
    """Return a random row from each of `size` equal runs of rows, the same ones every time."""
    edges = np.arange(size + 1) * count // max(size, 1)
    rows = edges[:-1] + (np.random.default_rng(0).random(size) * np.diff(edges)).astype(int)
    rows.flags.writeable = False  # Every caller gets this very array.
    return rows


def pick(array: Any, indices: np.ndarray) -> Any:
    """Return `array[indices]`, for a JAX array as one compiled step."""
    if isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned:
        return array.take(indices, axis=0)  # Quicker, but it would copy any other array whole.
    return _pick(array, indices) if isinstance(array, jax.Array) else array[indices]


@jitted
def _pick(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array[indices]
