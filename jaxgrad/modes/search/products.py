"""Distances from matrix products, checked against their rounding error.

|x|² + |y|² - 2x·y runs at the speed of a matrix product, but loses the digits of a short distance
between two long vectors. A point for which that could matter is done again from differences.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.tables import Table
from jaxgrad.metrics.euclidean import FAR, Position, mean_pull
from jaxgrad.modes.arrays import host_or_device
from jaxgrad.modes.kernels import Kernel
from jaxgrad.modes.search.dense import (
    DenseSearch,
    Distances,
    block_size,
    map_chosen,
    smallest,
    weigh,
)

# Rows that place the centre. Any centre gives right answers; a poor one gives slow ones.
_SAMPLE = 255
# A smooth kernel's weights may be off by eps to this power: 7e-5 in float32, 4e-10 in float64.
_WEIGHT_DIGITS = 0.6


class Centred(NamedTuple):
    """Reference rows about their centre, ready for products."""

    centre: Array
    columns: Array  # (columns, rows)
    lengths: Array  # Squared; infinite for padding.

    def vectors(self, block: Position) -> Array:
        return -block.to(self.centre).astype(self.columns.dtype)

    def scores(self, vectors: Array) -> Array:
        """Return the squared distances, less each vector's own squared length."""
        return self.lengths + jnp.matmul(-2 * vectors, self.columns, precision="highest")

    def shortlist(self, dense: DenseSearch, block: Position) -> tuple[Array, Array, Array]:
        """Return each point's candidates, a bound on the rest's distance, and its own length."""
        vectors = self.vectors(block)
        least, candidates = smallest(self.scores(vectors), dense.keep)
        lengths = jnp.square(vectors).sum(axis=1)
        return candidates, least[:, -1] + lengths, lengths

    def scratch_bytes(self, keep: int) -> int:
        return max(self.lengths.nbytes, keep * self.centre.nbytes)


@host_or_device("dtype")
def centred(rows: Table, dtype: np.dtype) -> Centred:
    """Prepare padded `rows` for products in `dtype`."""
    xp, real = rows.__array_namespace__(), rows[:, 0] < FAR
    centre = xp.sort(sample(rows), axis=0)[_SAMPLE // 2]
    columns = xp.where(real, (rows - centre).T, 0).astype(dtype)
    return Centred(centre, columns, xp.where(real, (columns * columns).sum(axis=0), xp.inf))


def sample(rows: Table) -> Table:
    """Return evenly spaced real rows."""
    xp = rows.__array_namespace__()
    return rows[(xp.arange(_SAMPLE) / _SAMPLE * (rows[:, 0] < FAR).sum()).astype(xp.int32)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShortlistSearch:
    """For the k nearest: products name a few more than k candidates, and differences rank them."""

    dense: DenseSearch
    screen: Centred

    def pull(
        self, kernel: Kernel, points: Position, radius: Array, moving: Array
    ) -> tuple[Array, Array]:
        def attempt(block: Position) -> tuple[Array, Array, Array]:
            candidates, rest, lengths = self.screen.shortlist(self.dense, block)
            pull, edge = self.dense.among(kernel, block, candidates)
            # The worst case for a row inside the window: a rounding for each term and then some.
            single = jnp.finfo(jnp.float32)
            error = (pull.shape[1] + 8) * (single.eps * _span(lengths, edge) + single.tiny)
            return pull, edge, rest > edge + error

        size = block_size(self.screen.scratch_bytes(self.dense.keep))
        start = jnp.zeros_like(points.value), radius, ~moving
        pull, radius, sure = map_chosen(attempt, points, moving, size, start)
        return self.dense.mend(kernel, points, ~sure, (pull, radius))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProductSearch:
    """For smooth kernels: one product gives the distances, and another the weighted mean."""

    dense: DenseSearch
    screen: Centred

    def pull(
        self, kernel: Kernel, points: Position, radius: Array, moving: Array
    ) -> tuple[Array, Array]:
        def attempt(block: Position) -> tuple[Array, Array, Array]:
            vectors = self.screen.vectors(block)
            lengths = jnp.square(vectors).sum(axis=1)
            distances = Distances(jnp.maximum(self.screen.scores(vectors) + lengths[:, None], 0), 0)
            weights, radius = weigh(kernel, distances)
            if self.dense.weights is not None:
                weights *= self.dense.weights
            weighted = jnp.matmul(weights, self.screen.columns.T, precision="highest")
            pull = mean_pull(weighted, weights.sum(axis=1, keepdims=True)) - vectors
            eps = jnp.finfo(pull.dtype).eps
            error = eps * _span(lengths, distances.nearest()[:, 0])
            return pull, radius, error <= eps**_WEIGHT_DIGITS * radius

        start = jnp.zeros_like(points.value), radius, ~moving
        size = block_size(self.screen.lengths.nbytes)
        pull, radius, sure = map_chosen(attempt, points, moving, size, start)
        return self.dense.mend(kernel, points, ~sure, (pull, radius))


def _span(lengths: Array, distances: Array) -> Array:
    """Return the most that (|x| + |y|)² can be, from |x|² and |x - y|²."""
    return jnp.square(2 * jnp.sqrt(lengths) + jnp.sqrt(distances))
