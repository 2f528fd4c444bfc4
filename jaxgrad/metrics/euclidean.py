"""The Euclidean distance ‖x - y‖, whose average is the weighted mean Σ wᵢ yᵢ / Σ wᵢ.

The mean is computed as an offset from the point, Σ wᵢ (yᵢ - x) / Σ wᵢ, and added by compensated
summation, so data far from the origin keeps its digits.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.metrics.containers import read_numbers
from jaxgrad.metrics.space import EUCLIDEAN, Data, Geometry

# Data is scaled by a power of two, which is exact, to put its largest value near 2 ** 50. Squared
# distances then neither overflow float32 nor underflow it for thirty orders of magnitude.
_LARGEST_EXPONENT = 50
# The coordinate of a padding row: finite, and infinitely far from any data once squared in float32.
FAR = 2.0**70


class Euclidean:
    """Vectors, or series of one length."""

    def read(self, name: str, given: Any) -> Data:
        return read_numbers(name, given, series=True)

    def geometry(self, reference: np.ndarray) -> Geometry:
        def distances(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
            from scipy.spatial.distance import cdist

            return cdist(points, rows)

        def paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            offsets = np.subtract(first, second, dtype=np.float64)
            return np.sqrt(np.einsum("...j,...j", offsets, offsets))

        def average(points: np.ndarray, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
            offsets = np.subtract(reference[members], points[:, None], dtype=np.float64)
            return points + (weights[:, None] @ offsets)[:, 0]

        return Geometry(
            distances, paired, average, reference.shape[1], chart=EUCLIDEAN, embedding=EUCLIDEAN
        )


class Position(NamedTuple):
    """A point in double-word arithmetic: twice the precision of its type, as `value + residue`.

    A float32 point near 1e4 can only stand on multiples of 0.001. Rounding each mean to that
    grid would change which neighbours the next step finds.
    """

    value: Array
    residue: Array

    def to(self, rows: Array) -> Array:
        """Return the vectors that lead from here to `rows`."""
        return (rows - self.value) - self.residue

    def moved(self, shift: Array) -> "Position":
        """Return this position plus `shift`, keeping what the sum rounds off (Knuth's two-sum)."""
        change = self.residue + shift
        value = self.value + change
        applied = value - self.value
        return Position(value, (self.value - (value - applied)) + (change - applied))


def squared_length(components: Sequence[Array]) -> Array:
    """Return the sum of squares, with the same rounding wherever a program repeats it."""
    # A compiler may fuse either product of `a * a + b * b` with the addition, and choose
    # differently in two places. Starting from a zero that it cannot fold leaves it no choice.
    return sum((each * each for each in components), start=components[0] * 0)


def mean_offset(weighted_sum: Array, total: Array) -> Array:
    """Return the vector to a weighted mean; a point with an empty window stays where it is."""
    return weighted_sum / jnp.where(total == 0, 1, total)


def scale_exponent(largest: float) -> int:
    """Return the power of two by which to scale data whose largest magnitude is `largest`."""
    return _LARGEST_EXPONENT - math.frexp(largest)[1]
