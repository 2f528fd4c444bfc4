"""The k-nearest-neighbour graph, the density on it, and the basins of that density's modes.

With dⱼ(x) the distance to the j-th nearest other row, the density at x in d dimensions goes as
r(x)⁻ᵈ, where the log radius is

    log r(x) = the mean of log dⱼ(x) over j = 3, ..., k.

Its level ℓ(x) is that, averaged twice over mutual neighbours. So a low level is a high density. An
edge of length e has the weight exp(-2.5 e² / r(x) r(y)), and the level

    max(ℓ(x), ℓ(y), log e + |ℓ(x) - ℓ(y)| / 2),

which passes that of its sparser end once e² > r(x) r(y). So a gap counts even between dense rows.
The saddle between two groups is their lowest edge.

Each row climbs to a denser mutual neighbour among its nearest two, as in quick shift. Such short
steps end in small basins, which seldom straddle a valley. Label propagation then tidies them.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

# A random graph needs about log n neighbours to hang together. More than the most blur thin shapes.
_PER_LOG, _MOST_NEIGHBOURS = 2.0, 15
# The very nearest rows add little to a radius, and much to its error. They make the safest steps.
NEAREST = 2
_SMOOTHINGS = 2
# How fast an edge's weight falls with its length.
_DECAY = 2.5
# Sweeps of label propagation.
_SWEEPS = 2
# So few rows are each a basin, or they could not be cut into more than a cluster or two.
FEW_ROWS = 50
# A row that is nearer than this share of the k-th counts as lying there.
_COINCIDENT = 1e-6
# No edge is lighter, so that its weight stays a float32.
_LIGHTEST = -60.0


def default_neighbours(rows: int) -> int:
    """Return the graph's k: 2 log n, at most 15, and so few that half the rows can stand apart."""
    return min(round(_PER_LOG * math.log(rows)), _MOST_NEIGHBOURS, (rows - 1) // 2)


def log_distances(distances: np.ndarray) -> np.ndarray:
    """Return finite logs of rising `distances`."""
    least = np.maximum(_COINCIDENT * distances[:, -1:], np.finfo(distances.dtype).tiny)
    return np.log(np.maximum(distances, least))


def log_radii(logs: np.ndarray) -> np.ndarray:
    """Return log r from the logs of the distances to the nearest rows."""
    return logs[:, min(NEAREST, logs.shape[1] - 1) :].mean(axis=1)


def _without_gaps(logs: np.ndarray) -> np.ndarray:
    """Return log distances that do not grow across a gap, so a small group has its own radius.

    In a random sample, j log(dⱼ₊₁ / dⱼ) passes t with a chance of exp(-t) or less. A gap is a step
    whose chance is under 1 / n².
    """
    steps = np.diff(logs, axis=1)
    is_gap = steps > 2 * math.log(len(logs)) / np.arange(1, logs.shape[1], dtype=logs.dtype)
    rows, logs = np.flatnonzero(is_gap.any(axis=1)), logs.copy()
    logs[rows, 1:] -= (steps[rows] * is_gap[rows]).cumsum(axis=1)
    return logs


class Borders(NamedTuple):
    """The pairs of groups that share edges, each once and the lesser first."""

    first: np.ndarray
    second: np.ndarray
    weights: np.ndarray  # Summed over those edges.
    saddles: np.ndarray  # Their lowest level.

    def between(self, groups: np.ndarray) -> Self:
        """Return the borders that are left when each group g becomes part of `groups[g]`."""
        first, second = groups[self.first], groups[self.second]
        kept = np.flatnonzero(first != second)
        pairs = (np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second))[kept]
        order = np.argsort(pairs)
        pairs, kept = pairs[order], kept[order]
        starts = np.flatnonzero(np.diff(pairs, prepend=-1))
        return type(self)(
            pairs[starts] >> 32,
            pairs[starts] & 0xFFFFFFFF,
            np.add.reduceat(self.weights[kept], starts, dtype=np.float64),
            np.minimum.reduceat(self.saddles[kept], starts),
        )


class NeighbourGraph:
    """The graph of rows that lie at `distances` from their `neighbours`, nearest first."""

    def __init__(self, distances: np.ndarray, neighbours: np.ndarray) -> None:
        count, k = neighbours.shape
        logs = log_distances(distances)
        # In units of a typical distance, so that float32 holds them at any scale.
        self.log_unit = float(np.median(logs[:, -1]))
        self.logs = (logs - self.log_unit).astype(np.float32)
        logs = _without_gaps(self.logs)
        self.neighbours, self.log_radii = neighbours, log_radii(logs)
        self.is_mutual = self.logs <= logs[:, -1].copy().take(neighbours)
        mutual, self.levels = self._matrix(self.is_mutual.astype(np.float32)), self.log_radii
        sizes = 1 + mutual @ np.ones(count, np.float32)
        for _ in range(_SMOOTHINGS):
            self.levels = (self.levels + mutual @ self.levels) / sizes
        stretch = 2 * self.logs - self.log_radii[:, None] - self.log_radii.take(neighbours)
        self.weights = np.exp(np.maximum(-_DECAY * np.exp(np.minimum(stretch, 9)), _LIGHTEST))
        directed = self._matrix(self.weights)
        self.affinity = directed + directed.T
        # In a random sample, the log distance grows from row k/2 to row k with the variance that
        # the k-th has by itself. So this is the error of a radius, however evenly the rows lie.
        self.error = float(np.std(logs[:, -1] - logs[:, k // 2 - 1]))
        # Levina and Bickel's estimate of the intrinsic dimension, averaged as inverses.
        growth = float(k * logs[:, -1].mean() - k * logs.mean())
        self.dimension = (k - 1) / growth if growth > 0 else 1.0

    def basins(self) -> np.ndarray:
        """Return each row's basin, numbered from 0."""
        rows, near = np.arange(len(self.levels)), self.neighbours[:, :NEAREST]
        if len(rows) <= FEW_ROWS:
            return rows
        is_up = self.is_mutual[:, :NEAREST] & (self.levels[near] < self.levels[:, None])
        steps = np.where(is_up.any(axis=1), near[rows, is_up.argmax(axis=1)], rows)
        return renumbered(propagate(self.affinity, components(rows, steps, len(rows))))

    def borders(self, basins: np.ndarray) -> Borders:
        """Return the borders between `basins`."""
        edges = np.flatnonzero(basins[:, None] != basins.take(self.neighbours))
        here, there = edges // self.neighbours.shape[1], self.neighbours.take(edges)
        ends = self.levels[here], self.levels[there]
        levels = np.maximum(np.maximum(*ends), self.logs.take(edges) + abs(ends[0] - ends[1]) / 2)
        return Borders(here, there, self.weights.take(edges), levels).between(basins)

    def _matrix(self, values: np.ndarray) -> csr_array:
        count, k = values.shape
        starts = np.arange(count + 1, dtype=self.neighbours.dtype) * k
        return csr_array((values.ravel(), self.neighbours.ravel(), starts), (count, count))


def propagate(affinity: csr_array, labels: np.ndarray) -> np.ndarray:
    """Return `labels` after each row has taken the one with most weight among its neighbours."""
    count = len(labels)
    for _ in range(_SWEEPS):
        one_hot = (
            np.ones(count, np.float32),
            labels.astype(np.int32),
            np.arange(count + 1, dtype="i"),
        )
        labels = majority(affinity @ csr_array(one_hot))
    return labels


def majority(votes: csr_array) -> np.ndarray:
    """Return the column of each row's largest entry. SciPy's `argmax` loops over them in Python."""
    starts = votes.indptr[:-1]
    most = np.maximum.reduceat(votes.data, starts).repeat(np.diff(votes.indptr))
    return np.maximum.reduceat(np.where(votes.data == most, votes.indices, -1), starts)


def components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """Return the connected component of each of `count` nodes, given the two ends of each edge."""
    edges = csr_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(edges, directed=False)[1]


def renumbered(labels: np.ndarray) -> np.ndarray:
    """Return `labels` in the same order, with no number unused."""
    return (np.cumsum(np.bincount(labels) > 0, dtype=np.int32) - 1)[labels]
