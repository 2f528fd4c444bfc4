"""Apply a JAX function of two rows to many pairs, in tiles of a few shapes that compile once."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgrad.data.padding import filled, power_of_two
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import jitted

# A tile's side is the least of these, times a power of the second.
_LEAST_SIDE, _GROWTH = 64, 8
# A tile has at most this many times more rows than a block has points.
_ROWS_PER_POINT = 64

_tile_program = functools.partial(jitted, options=lambda _: backend.shift_tuning().tile_options)


class Tiled(NamedTuple):
    """A distance between two rows. It is a pytree, so the values that it uses are operands."""

    distance: Callable[[Array, Array], Array]
    x64: bool = True

    def distances(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the distance from each of `points` to each of `rows`."""
        tuning = backend.shift_tuning()
        width = _side(len(rows), _ROWS_PER_POINT * tuning.block_points)
        # XLA may hold every pair's differences at once.
        fitting = power_of_two(tuning.distance_bytes // (width * rows[0].nbytes) + 1)
        height = 1 if len(points) == 1 else min(_side(len(points), tuning.block_points), fitting)
        found = np.empty((len(points), len(rows)))
        with jax.enable_x64(self.x64):
            for left in range(0, len(rows), width):
                columns = filled(rows[left : left + width], width)
                for top in range(0, len(points), height):
                    tile = _all_pairs(
                        self.distance, filled(points[top : top + height], height), columns
                    )
                    part = found[top : top + height, left : left + width]
                    part[:] = np.asarray(tile)[: part.shape[0], : part.shape[1]]
        return found

    def paired(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the distance from each row of `first` to the same row of `second`."""
        with jax.enable_x64(self.x64):
            return map_rows(self.distance, _LEAST_SIDE, first, second).astype(np.float64)


def map_rows(function: Callable[..., Array], size: int, *arrays: np.ndarray) -> np.ndarray:
    """Return `function`, a pytree, of each row of the `arrays`, taking `size` rows at a time."""
    count = len(arrays[0])
    parts = [
        _each(function, *(filled(array[first : first + size], size) for array in arrays))
        for first in range(0, count, size)
    ]
    return np.concatenate(parts)[:count]


def _side(count: int, most: int) -> int:
    side = _LEAST_SIDE
    while side * _GROWTH <= min(2 * count, most):
        side *= _GROWTH
    return side


@_tile_program
def _all_pairs(distance: Callable[[Array, Array], Array], points: Array, rows: Array) -> Array:
    return jax.vmap(lambda point: jax.vmap(lambda row: distance(point, row))(rows))(points)


@_tile_program
def _each(function: Callable[..., Array], *arrays: Array) -> Array:
    return jax.vmap(lambda *rows: function(*rows))(*arrays)
