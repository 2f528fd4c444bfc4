"""Distances from matrix products, each checked against a bound on its rounding error.

    ‖x - y‖² = ‖x‖² + ‖y‖² - 2 xᵀy,    with x and y taken about the reference's median,

runs at the speed of a matrix product, but cancels where two long vectors lie close. In d columns,
with ε the machine epsilon, and since ‖y‖ ≤ ‖x‖ + ‖x - y‖, its error is at most

    E = (d + 8) ε S,    S = (2‖x‖ + ‖x - y‖)² ≥ (‖x‖ + ‖y‖)².

`ShortlistSearch` accepts a point if every row off its shortlist has a computed squared distance
above dₖ² + E, with dₖ the exact k-th distance on it. `ProductSearch` accepts one if the typical
error at its nearest row, ε S, is at most ε^0.6 h², for a bandwidth h. Any other point is done again
by brute force.
"""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.validation import Table
from jaxgrad.metrics.euclidean import FAR, Position, mean_offset
from jaxgrad.modes.kernels import Kernel
from jaxgrad.modes.search.brute_force import (
    BruteForceSearch,
    DeviceDistances,
    block_size,
    map_chosen,
    smallest,
    weigh,
)
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import host_or_device

# Rows that place the centre. Any centre gives right answers; a poor one gives slow ones.
_SAMPLE = 255
# A smooth kernel's weights may be off by eps to this power: 7e-5 in float32, 4e-10 in float64.
_WEIGHT_DIGITS = 0.6


class Screen(Protocol):
    """A pytree that names the rows worth an exact look."""

    def shortlist(
        self, brute_force: BruteForceSearch, block: Position
    ) -> tuple[Array, Array, Array]:
        """Return three things for each point, the last two squared.

        Its `brute_force.keep` candidates; the least distance of any other row, as the products give
        it; and the length of its own vector in those products.
        """

    def scratch_bytes(self, keep: int) -> int:
        """Return the memory that its products need for one point."""


class CentredRows(NamedTuple):
    """Reference rows about their centre, ready for products."""

    centre: Array
    # (columns + 2, rows): each row, then 1, then its squared length, which is infinite for padding.
    columns: Array

    def vectors(self, block: Position) -> tuple[Array, Array]:
        """Return the points about the centre, and their squared lengths."""
        vectors = -block.to(self.centre).astype(self.columns.dtype)
        return vectors, jnp.square(vectors).sum(axis=1)

    def distances(self, vectors: Array, lengths: Array) -> Array:
        extended = jnp.column_stack([-2 * vectors, lengths, jnp.ones_like(lengths)])
        return jnp.matmul(extended, self.columns, precision=backend.tuning().precision)

    def shortlist(
        self, brute_force: BruteForceSearch, block: Position
    ) -> tuple[Array, Array, Array]:
        vectors, lengths = self.vectors(block)
        return *smallest(self.distances(vectors, lengths), brute_force.keep), lengths

    def scratch_bytes(self, keep: int) -> int:
        return self.columns.nbytes // len(self.columns)


@host_or_device("dtype")
def centred(rows: Table, dtype: np.dtype) -> CentredRows:
    """Prepare padded `rows` for products in `dtype`."""
    xp, real, centre = rows.__array_namespace__(), rows[:, 0] < FAR, sample_median(rows)
    columns = xp.where(real, (rows - centre).T, 0).astype(dtype, copy=False)
    lengths = xp.where(real, (columns * columns).sum(axis=0), xp.inf)
    return CentredRows(centre, xp.vstack([columns, xp.ones_like(lengths), lengths]))


def sample_median(rows: Table) -> Array:
    """Return a centre for padded `rows` that outliers do not move."""
    spaced = sample(rows)
    return rows.__array_namespace__().sort(spaced, axis=0)[len(spaced) // 2].copy()


def sample(rows: Table) -> Table:
    """Return evenly spaced real rows."""
    xp, count = rows.__array_namespace__(), min(_SAMPLE, len(rows))
    return rows[(xp.arange(count) / count * (rows[:, 0] < FAR).sum()).astype(xp.int32)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShortlistSearch:
    """For the k nearest: products name a few more than k candidates, and differences rank them."""

    brute_force: BruteForceSearch
    screen: Screen

    def mean_shift(
        self, kernel: Kernel, points: Position, radius: Array, moving: Array
    ) -> tuple[Array, Array]:
        def attempt(block: Position) -> tuple[Array, Array, Array]:
            candidates, rest, lengths = self.screen.shortlist(self.brute_force, block)
            shift, edge = self.brute_force.among(kernel, block, candidates)
            return shift, edge, rest > edge + product_error(lengths, edge, shift.shape[1])

        size = block_size(self.screen.scratch_bytes(self.brute_force.keep))
        start = jnp.zeros_like(points.value), radius, ~moving
        shift, radius, accurate = map_chosen(attempt, points, moving, size, start)
        return self.brute_force.recompute(kernel, points, ~accurate, (shift, radius))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProductSearch:
    """For kernels with a bandwidth: one product gives the distances, and another the mean."""

    brute_force: BruteForceSearch
    screen: CentredRows

    def mean_shift(
        self, kernel: Kernel, points: Position, radius: Array, moving: Array
    ) -> tuple[Array, Array]:
        def attempt(block: Position) -> tuple[Array, Array, Array]:
            vectors, lengths = self.screen.vectors(block)
            distances = DeviceDistances(jnp.maximum(self.screen.distances(vectors, lengths), 0), 0)
            weights, radius = weigh(kernel, distances)
            if self.brute_force.weights is not None:
                weights *= self.brute_force.weights
            sums = jnp.matmul(
                weights, self.screen.columns[:-1].T, precision=backend.tuning().precision
            )
            total = sums[:, -1:]
            shift = mean_offset(sums[:, :-1] - total * vectors, total)
            eps = jnp.finfo(shift.dtype).eps
            error = eps * _error_scale(lengths, distances.nearest()[:, 0])
            return shift, radius, error <= eps**_WEIGHT_DIGITS * radius

        start = jnp.zeros_like(points.value), radius, ~moving
        size = block_size(self.screen.scratch_bytes(0))
        shift, radius, accurate = map_chosen(attempt, points, moving, size, start)
        return self.brute_force.recompute(kernel, points, ~accurate, (shift, radius))


def product_error(lengths: Array, distances: Array, columns: int) -> Array:
    """Return E for float32, from ‖x‖² and ‖x - y‖². `tiny` allows for underflow."""
    single = jnp.finfo(jnp.float32)
    return (columns + 8) * (single.eps * _error_scale(lengths, distances) + single.tiny)


def _error_scale(lengths: Array, distances: Array) -> Array:
    """Return S, from ‖x‖² and ‖x - y‖²."""
    return jnp.square(2 * jnp.sqrt(lengths) + jnp.sqrt(distances))
