"""Persistence-based clustering: merge basins unless the valley between them exceeds sampling noise.

Levels are those of `basins`, and rise as the density falls. Saddles are taken from the lowest, and
each joins two groups. By the elder rule the one with the lower peak density ends there, with

    persistence = the saddle's level - that group's peak level.

A saddle that parts n rows into two groups of k or more is cut if its persistence exceeds

    2.5 σ √(log(n / k) / D),    σ = irregularity / (d √max(k - 3, 1)),

where σ is the standard error of a level, d the intrinsic dimension, and D the wide dimension held
within 1 to 2. Each part is then tested in turn. `_significant` and `_typical_persistence` amend
this test. For a given number of clusters there is no test, and Ward's criterion joins the groups.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import ward
from scipy.spatial.distance import squareform

from jaxgrad.modes.clustering.basins import BasinGraph, IntrinsicDimension
from jaxgrad.modes.search.indexes import NeighbourIndex

# Measured: at this factor 1 or 2 in 100 samples from a Gaussian or a uniform cube are split.
_THRESHOLD = 2.5
# In data that has several clusters, a saddle is also cut at this share of the threshold, if it is
# this many times as persistent as the next. Noise gives many saddles of similar persistence.
_LEAST_SHARE, _STANDS_OUT = 0.6, 2.0
# Basins of fewer rows, on average, are no clusters. A cut needs this many times their persistence.
_FEW_ROWS, _UNUSUAL = 4, 1.25
# The floor on persistence when joining to a count, so that distance decides among the weakest.
_LEAST_PERSISTENCE = 1e-3


class _Split(NamedTuple):
    """A saddle that parts two groups of k rows or more, when all more persistent ones are cut."""

    saddle: int  # Its index in the graph.
    rows: int  # In both groups.
    inner: list["_Split"]  # The most persistent splits within them.


class _UnionFind:
    """Disjoint sets of basins. The root of each is its basin with the highest peak density."""

    def __init__(self, graph: BasinGraph) -> None:
        self.peak_levels = graph.peak_levels.tolist()
        self.parents = list(range(len(self.peak_levels)))
        self.sizes = np.bincount(graph.basins, minlength=len(self.peak_levels)).tolist()

    def find(self, basin: int) -> int:
        while self.parents[basin] != basin:
            self.parents[basin] = self.parents[self.parents[basin]]
            basin = self.parents[basin]
        return basin

    def join(self, first: int, second: int) -> float:
        """Join two different groups, and return the peak level of the less dense."""
        denser, other = sorted(
            (self.find(first), self.find(second)), key=self.peak_levels.__getitem__
        )
        self.parents[other] = denser
        self.sizes[denser] += self.sizes[other]
        return self.peak_levels[other]

    def roots(self) -> np.ndarray:
        return np.array([self.find(basin) for basin in range(len(self.parents))])


def merge(graph: BasinGraph, index: NeighbourIndex, k: int, count: int | None) -> np.ndarray:
    """Return for each basin the densest basin of its cluster.

    With a `count`, there are that many clusters, or fewer if there are too few basins.
    """
    groups = _UnionFind(graph)
    persistence = graph.saddle_levels - [groups.join(*pair) for pair in graph.saddles.tolist()]
    outer, components = _splits(graph, persistence, k), len(graph.modes) - len(persistence)
    if count is None:
        unusual = persistence > _UNUSUAL * _typical_persistence(graph, persistence)
        cut = _significant(outer, persistence * unusual, graph.intrinsic, k, components)
    else:
        # Every split, and the most persistent saddles of smaller groups only if they are needed.
        large = np.isin(np.arange(len(persistence)), [split.saddle for split in _all(outer)])
        ranked = np.lexsort((persistence, large))[::-1]
        cut = ranked[: max(count - components, large.sum())].tolist()
    groups = _UnionFind(graph)
    for pair in np.delete(graph.saddles, cut, axis=0).tolist():
        groups.join(*pair)
    if count is not None and components + len(cut) > count:
        floored = persistence[cut].clip(_LEAST_PERSISTENCE)
        _join_by_ward(graph, index, groups, graph.saddles[cut], floored, count)
    return groups.roots()


def _splits(graph: BasinGraph, persistence: np.ndarray, k: int) -> list[_Split]:
    """Return the most persistent split of each connected component."""
    groups, strongest = _UnionFind(graph), dict[int, list[_Split]]()
    for saddle in np.argsort(persistence, kind="stable").tolist():
        pair = [groups.find(basin) for basin in graph.saddles[saddle].tolist()]
        sizes = [groups.sizes[group] for group in pair]
        inner = strongest.pop(pair[0], []) + strongest.pop(pair[1], [])
        groups.join(*pair)
        strongest[groups.find(pair[0])] = (
            [_Split(saddle, sum(sizes), inner)] if min(sizes) >= k else inner
        )
    return [split for splits in strongest.values() for split in splits]


def _all(outer: list[_Split]) -> list[_Split]:
    splits = list(outer)
    for split in splits:
        splits.extend(split.inner)
    return splits


def _significant(
    outer: list[_Split],
    persistence: np.ndarray,
    intrinsic: IntrinsicDimension,
    k: int,
    components: int,
) -> list[int]:
    """Return the saddles to cut. Each group is tested as a sample by itself, and then its parts."""

    def significance(split: _Split) -> float:
        return persistence[split.saddle] / _noise_persistence(intrinsic, split.rows, k)

    cut, whole, waiting = [], [], list(outer)
    for split in waiting:
        if significance(split) > 1:
            cut.append(split.saddle)
            waiting.extend(split.inner)
        else:
            whole.append(split)
    if not cut and components == 1:
        return cut
    rest = np.sort(np.append(np.delete(persistence, cut), 0))
    doubtful = sorted(_all(whole), key=lambda split: -persistence[split.saddle])
    for rank, split in enumerate(doubtful):
        if significance(split) < _LEAST_SHARE:
            break
        own = persistence[split.saddle]
        if own > _STANDS_OUT * rest[rest.searchsorted(own) - 1]:
            return cut + [each.saddle for each in doubtful[: rank + 1]]
    return cut


def _typical_persistence(graph: BasinGraph, persistence: np.ndarray) -> float:
    """Return the persistence that every mode has, where basins hold only a few rows each.

    That is so in many dimensions, where a mean of rows lies nearer to them than any row does.
    """
    return max(np.median(persistence), 0) if len(persistence) * _FEW_ROWS > len(graph.basins) else 0


def _noise_persistence(intrinsic: IntrinsicDimension, rows: int, k: int) -> float:
    """Return a persistence that a sample of a single cluster seldom exceeds."""
    # Of one level. The very nearest rows add little to a window's radius, and much to its error.
    error = intrinsic.irregularity / (intrinsic.dimension * math.sqrt(max(k - 3, 1)))
    # On a line a path must cross the thinnest spot. In a plane it can go round.
    detour = min(max(intrinsic.wide_dimension, 1), 2)
    # Each window is a chance of a valley, and the largest of many errors grows as this root.
    return _THRESHOLD * error * math.sqrt(math.log(rows / k) / detour)


def _join_by_ward(
    graph: BasinGraph,
    index: NeighbourIndex,
    groups: _UnionFind,
    saddles: np.ndarray,
    persistence: np.ndarray,
    count: int,
) -> None:
    """Join groups down to `count`, by Ward's cost between their densest modes.

    First across saddles, with that cost times the persistence; then wherever it is least.
    """
    roots, member_of = np.unique(groups.roots(), return_inverse=True)
    apart, pairs = index.over(graph.modes[roots]).separations(), member_of[saddles]
    for _ in range(min(len(roots) - count, len(saddles))):
        sizes = np.array([groups.sizes[root] for root in roots.tolist()])[pairs]
        best = np.argmin(
            persistence * apart[*pairs.T] ** 2 * sizes.prod(axis=1) / sizes.sum(axis=1)
        )
        joined = pairs[best]
        groups.join(*roots[joined])
        pairs, persistence = np.delete(pairs, best, axis=0), np.delete(persistence, best)
        pairs[np.isin(pairs, joined)] = member_of[groups.find(roots[joined[0]])]
    members = np.unique(groups.roots()).tolist()  # A basin of each node in the linkage.
    if (extra := len(members) - count) > 0:
        left = member_of[members]
        for first, second, *_ in ward(squareform(apart[np.ix_(left, left)], checks=False))[:extra]:
            groups.join(members[int(first)], members[int(second)])
            members.append(members[int(first)])
