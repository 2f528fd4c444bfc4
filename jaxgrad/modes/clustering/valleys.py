"""The test for a valley of density between two groups of rows.

A valley is real if the density in it is under 0.75 of that around it, by

    z > 2 + log(n / m) / 2

standard errors. Here m of all n rows take part, so n / m counts the chances of a dip by accident.
The density is measured through two kinds of window, and either may show the valley.

Balls see a gap of any shape in few dimensions. Their density is 1 / r, and with `graph`'s levels

    z = (saddle - the lower peak's level) / the error of a level,    m = k.

Slabs see across many dimensions, where all radii are alike, and they pool the rows of a wide
border. As in ISO-SPLIT (Magland and Barnett), the m rows around the saddle are projected on a line
that tells the two groups apart, scaled so that the groups' means lie at 0 and 1. Each row takes one
mean shift step along it. Let v be the count in a Gaussian window between the means, and a and b the
counts equally far to either side. Any projection of a log-concave density, such as a Gaussian or a
uniform convex body, has v ≥ √(a b). So a sparse group on the flank of a dense one shows too, by

    z = (√g - √v) / (1.3 √(1/4 + g (1/a + 1/b) / 16)),    g = 0.75 √(a b).

That is the Poisson test, widened because rows that share neighbours move together.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from jaxgrad.modes.clustering.graph import Borders, NeighbourGraph
from jaxgrad.runtime.threads import ahead

# These were set on generated data, where a few in 100 samples of a single cluster are then split.
_DEPTH = 0.75
_THRESHOLD, _PER_LOG = 2.0, 0.5
# The error of a shifted count, as a multiple of Poisson's.
_SLAB_ERROR = 1.3
# On a line a path must cross the thinnest spot, and in a plane it can go round. So in d dimensions,
# from 1 to 2, a level's error is larger by this power of 2 / d.
_DETOUR = 0.7
# The window's standard deviation, as a share of the distance between the means.
_WINDOW = 0.15
# How much of the spread within the groups is taken off the line. All of it would fit the noise.
_WHITENING = 0.6
# The rows around a saddle lie within this many basins of it, or half the border's basins if that is
# more, so a curved shape is about straight there.
_REACH = 4
# One side gives at most this many times the other's rows, or a mixture of many clusters would hide
# the valley between one of them and the next.
_BALANCE = 2.0
# A border's weight is multiplied by the density at its saddle, as if in this many dimensions. So a
# shape is whole before it meets the background.
_DIMENSIONS = 3.0

# The line is counted in bins, and read from well before one mean to well past the other.
_BINS = np.linspace(-1, 2, 61)
_READ = _BINS[10:51]
# The places in `_READ` of every valley between the means, with those equally far to either side.
_BEFORE, _VALLEY, _AFTER = np.transpose(
    [(v - t, v, v + t) for v in range(10, 31) for t in range(1, min(v, 40 - v) + 1)]
)
# Rows whose neighbours stay in a core's cache.
_BLOCK = 4096
_TINY, _EMPTY = np.finfo(np.float64).tiny, np.finfo(np.float32).eps


class Basins(NamedTuple):
    """The rows as points in Euclidean space, with their graph and basins."""

    coordinates: np.ndarray
    graph: NeighbourGraph
    labels: np.ndarray
    borders: Borders
    sizes: np.ndarray
    volumes: np.ndarray  # The summed weight of each basin's edges.

    @classmethod
    def of(cls, coordinates: np.ndarray, graph: NeighbourGraph, labels: np.ndarray) -> "Basins":
        volumes = np.bincount(labels, graph.affinity.sum(axis=1))
        return cls(coordinates, graph, labels, graph.borders(labels), np.bincount(labels), volumes)


def has_valley(
    basins: Basins, sides: np.ndarray, saddles: np.ndarray, peaks: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Return whether a valley parts each of some pairs of groups.

    Args:
        sides: For each basin, 2i or 2i + 1 if it lies in a group of pair i, and otherwise -2.
        saddles, peaks, sizes: For each pair the saddle, the lower peak's level, and the number of
            rows in the smaller group.
    """
    count, k = basins.graph.neighbours.shape
    error = basins.graph.error * np.clip(2 / basins.graph.dimension, 1, 2) ** _DETOUR
    found = saddles - peaks > max(-np.log(_DEPTH), error * _threshold(count / k))
    # A slab is not tried if the verdict would hang on one row in it, beside all the smaller group.
    utmost = _dip(sizes**0.5, 1, sizes**0.5) - _threshold(count / ((1 + _BALANCE) * sizes))
    if (is_open := ~found & (utmost > 0)).any():
        # The last entry serves the basins of no pair.
        renamed = np.append(np.where(is_open, np.cumsum(is_open) - 1, -1), -1)
        sides = 2 * renamed[sides // 2] + sides % 2
        line = _Lines(basins, *_rows_around(basins, sides))
        found[is_open] = line.significance() > _threshold(count / line.sizes)
    return found


def _dip(before: np.ndarray, valley: np.ndarray | float, after: np.ndarray) -> np.ndarray:
    """Return the slabs' z, from √a, √v and √b."""
    variance = 1 / 4 + _DEPTH * (before / after + after / before) / 16
    return (np.sqrt(_DEPTH * before * after) - valley) / (_SLAB_ERROR * np.sqrt(variance))


def _threshold(chances: float | np.ndarray) -> np.ndarray:
    return _THRESHOLD + _PER_LOG * np.log(chances)


def _rows_around(basins: Basins, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows around the saddle of each pair, in the order of their sides, and those."""
    borders, pairs = basins.borders, sides // 2
    pair = pairs[borders.first]
    inside = np.flatnonzero((pair >= 0) & (pair == pairs[borders.second]))
    ends = borders.first[inside], borders.second[inside]
    crossing = inside[sides[ends[0]] != sides[ends[1]]]
    touching = np.union1d(borders.first[crossing], borders.second[crossing])
    reach = np.maximum(np.bincount(pairs[touching]) / 2, _REACH)
    crossing = crossing[np.lexsort((-strength(borders, crossing), pair[crossing]))]
    strongest = crossing[np.diff(pair[crossing], prepend=-1) > 0]
    steps = dijkstra(
        csr_array((np.ones(len(inside)), ends), (len(sides),) * 2),
        directed=False,
        indices=np.append(borders.first[strongest], borders.second[strongest]),
        limit=reach.max(),
        min_only=True,
    )
    is_near = _balanced(basins, sides, inside, np.where(steps <= reach[pairs], steps, np.inf))
    rows = np.flatnonzero(is_near[basins.labels])
    own = sides[basins.labels[rows]]
    order = np.argsort(own.astype(np.min_scalar_type(own.max())), kind="stable")
    return rows[order], own[order]


def _balanced(
    basins: Basins, sides: np.ndarray, inside: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Return which basins to keep of those in reach: first, those most tied to the other side."""
    first, second, weights, _ = (each[inside] for each in basins.borders)
    is_own = sides[first] == sides[second]

    def spread(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        sums = np.bincount(first, weights * values[second], len(sides))
        return (sums + np.bincount(second, weights * values[first], len(sides))) / basins.volumes

    # The chance that a short random walk crosses the border.
    heat = spread(weights * ~is_own, np.ones(len(sides)))
    for _ in range(2):
        heat += spread(weights * is_own, heat)
    chosen = np.flatnonzero(np.isfinite(steps))
    chosen = chosen[np.lexsort((steps[chosen], -heat[chosen], sides[chosen]))]
    totals = np.bincount(sides[chosen], basins.sizes[chosen])
    before = np.cumsum(basins.sizes[chosen]) - basins.sizes[chosen]
    before = before - (np.cumsum(totals) - totals)[sides[chosen]]
    is_kept = np.zeros(len(sides), bool)
    is_kept[chosen] = before <= _BALANCE * totals[sides[chosen] ^ 1]
    return is_kept


def strength(borders: Borders, chosen: np.ndarray) -> np.ndarray:
    """Return the log of the weight of the `chosen` borders, times the density at their saddles."""
    return np.log(borders.weights[chosen]) - _DIMENSIONS * borders.saddles[chosen]


class _Lines:
    """Many projections at once: the `rows` of pair i are those whose side is 2i or 2i + 1."""

    def __init__(self, basins: Basins, rows: np.ndarray, sides: np.ndarray) -> None:
        self.basins, self.rows, self.counts = basins, rows, np.bincount(sides)
        self.starts = np.append(0, np.cumsum(self.counts))
        self.sizes, self.is_second = np.diff(self.starts[::2]), sides % 2

    def significance(self) -> np.ndarray:
        """Return the z of each pair's deepest valley."""
        places = self._scaled(self._shifted(self._scaled(self._projected())))
        bins = np.rint((places.clip(_BINS[0], _BINS[-1]) - _BINS[0]) / (_BINS[1] - _BINS[0]))
        slots = bins.astype(int) + len(_BINS) * np.arange(len(self.sizes)).repeat(self.sizes)
        histograms = np.bincount(slots, minlength=len(self.sizes) * len(_BINS)).reshape(
            len(self.sizes), -1
        )
        # At this height, the variance of a windowed count equals its mean.
        window = 2**0.5 * np.exp(-0.5 * np.square((_BINS[:, None] - _READ) / _WINDOW))
        roots = np.sqrt(window.T @ histograms.T + _EMPTY, dtype=np.float32)
        return _dip(roots[_BEFORE], roots[_VALLEY], roots[_AFTER]).max(axis=0)

    def _projected(self) -> np.ndarray:
        """Project on u - β S u, which is one conjugate-gradient step toward Fisher's discriminant.

        u joins the means, and S is the scatter within the groups. Each row is left out of the sums
        that it is projected on, or in many columns any two groups would lie apart.
        """
        points = self.basins.coordinates.take(self.rows, axis=0)
        means = self._sums(np.ones(len(points)), points, self.starts) / self.counts[:, None]
        points -= means.astype(points.dtype).repeat(self.counts, axis=0)
        u, squares = means[1::2] - means[::2], np.einsum("ij,ij->i", points, points)

        def along(vectors: np.ndarray, own_share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            each = vectors.astype(points.dtype).repeat(self.sizes, axis=0)
            offsets = self.is_second * (u * vectors).sum(axis=1).repeat(self.sizes)
            places = np.einsum("ij,ij->i", points, each) + offsets - own_share * squares
            return places, places - self._means(places).repeat(self.counts)

        shares = np.resize([-1, 1], len(self.counts)) / np.maximum(self.counts - 1, 1)
        places, spread = along(u, shares.repeat(self.counts))
        spread /= (np.sqrt(self._totals(spread * spread)) + _TINY).repeat(self.sizes)
        turned, other = along(self._sums(spread, points, self.starts[::2]), spread)
        slope = self._totals(places * other).clip(0) / (self._totals(other * other) + _TINY)
        return places - (_WHITENING * slope).repeat(self.sizes) * turned

    def _shifted(self, places: np.ndarray) -> np.ndarray:
        """Move each row to the mean of itself and its neighbours on the same line."""
        graph, pair = self.basins.graph, np.arange(len(self.sizes), dtype="i").repeat(self.sizes)
        pairs, values = np.full(len(graph.levels), -1, "i"), np.zeros(len(graph.levels), "f")
        pairs[self.rows], values[self.rows] = pair, places

        def shifted(block: slice) -> np.ndarray:
            neighbours = graph.neighbours.take(self.rows[block], axis=0).astype(np.intp)
            is_there = (pairs.take(neighbours) == pair[block, None]).astype("f")
            sums = np.einsum("ij,ij->i", values.take(neighbours), is_there)
            return (places[block] + sums) / (1 + np.einsum("ij->i", is_there))

        blocks = [slice(first, first + _BLOCK) for first in range(0, len(pair), _BLOCK)]
        return np.concatenate(
            [*(ahead(shifted, blocks, len(blocks)) if blocks[1:] else map(shifted, blocks))]
        )

    def _scaled(self, places: np.ndarray) -> np.ndarray:
        """Put each pair's means at 0 and 1; or all its rows at 0, if the line has failed."""
        first, second = self._means(places).reshape(-1, 2).T
        span = np.where(second > first, second - first, np.inf)
        return (places - first.repeat(self.sizes)) / span.repeat(self.sizes)

    def _means(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts[:-1]) / self.counts

    def _totals(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts[:-1:2])

    @staticmethod
    def _sums(weights: np.ndarray, points: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return csr_array((weights.astype(points.dtype), np.arange(len(points)), starts)) @ points
