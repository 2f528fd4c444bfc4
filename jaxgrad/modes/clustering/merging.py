"""Join basins into clusters, unless a real dip in density separates them."""

import math
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import ward
from scipy.spatial.distance import squareform

from jaxgrad.modes.clustering.basins import BasinGraph, IntrinsicDimension
from jaxgrad.modes.search.indexes import NeighbourIndex

# Measured: at this factor 1 or 2 in 100 samples from a Gaussian or a uniform cube are split.
_THRESHOLD = 2.5
# In data that has several clusters, a dip also counts at this share of that depth, if it is this
# many times deeper than the next. Dips that chance digs come in crowds.
_LEAST_SHARE, _STANDS_OUT = 0.6, 2.0
# Basins of fewer rows, on average, are no clusters. A real dip is this many times theirs.
_FEW_ROWS, _UNUSUAL = 4, 1.25
# Shallower dips count as this deep when joining to a count, so that nearness decides among them.
_LEAST_PERSISTENCE = 1e-3


class _Split(NamedTuple):
    """A pass that parts two groups of k rows or more, when all deeper ones are cut too."""

    saddle: int  # Among the landscape's passes.
    rows: int  # In both groups.
    inner: list["_Split"]  # The deepest splits within them.


class _UnionFind:
    """Basins being joined. Each group goes by its basin with the lowest floor."""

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
        """Join two different groups, and return the floor of the shallower."""
        denser, other = sorted(
            (self.find(first), self.find(second)), key=self.peak_levels.__getitem__
        )
        self.parents[other] = denser
        self.sizes[denser] += self.sizes[other]
        return self.peak_levels[other]

    def roots(self) -> np.ndarray:
        return np.array([self.find(basin) for basin in range(len(self.parents))])


def merge(graph: BasinGraph, index: NeighbourIndex, k: int, count: int | None) -> np.ndarray:
    """Return for each basin the deepest basin of its cluster.

    With a `count`, there are that many clusters, or fewer if there are too few basins.
    """
    # A pass's dip is its height above the shallower of the two groups that it is first to join.
    groups = _UnionFind(graph)
    persistence = graph.saddle_levels - [groups.join(*pair) for pair in graph.saddles.tolist()]
    outer, islands = _splits(graph, persistence, k), len(graph.modes) - len(persistence)
    if count is None:
        cut = _significant(
            outer,
            persistence * (persistence > _UNUSUAL * _typical_persistence(graph, persistence)),
            graph.intrinsic,
            k,
            islands,
        )
    else:
        # Every split, and the deepest dips that part smaller groups only if they are needed.
        large = np.isin(np.arange(len(persistence)), [split.saddle for split in _all(outer)])
        cut = np.lexsort((persistence, large))[::-1][: max(count - islands, large.sum())].tolist()
    groups = _UnionFind(graph)
    for pair in np.delete(graph.saddles, cut, axis=0).tolist():
        groups.join(*pair)
    if count is not None and islands + len(cut) > count:
        _join_by_ward(
            graph,
            index,
            groups,
            graph.saddles[cut],
            persistence[cut].clip(_LEAST_PERSISTENCE),
            count,
        )
    return groups.roots()


def _splits(graph: BasinGraph, persistence: np.ndarray, k: int) -> list[_Split]:
    """Return the deepest split of each part that passes connect."""
    groups, deepest = _UnionFind(graph), dict[int, list[_Split]]()
    for saddle in np.argsort(persistence, kind="stable").tolist():
        pair = [groups.find(basin) for basin in graph.saddles[saddle].tolist()]
        sizes = [groups.sizes[group] for group in pair]
        inner = deepest.pop(pair[0], []) + deepest.pop(pair[1], [])
        groups.join(*pair)
        deepest[groups.find(pair[0])] = (
            [_Split(saddle, sum(sizes), inner)] if min(sizes) >= k else inner
        )
    return [split for splits in deepest.values() for split in splits]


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
    islands: int,
) -> list[int]:
    """Return the passes to cut. Each group is tested as a sample by itself, and then its parts."""

    def significance(split: _Split) -> float:
        return persistence[split.saddle] / _noise_persistence(intrinsic, split.rows, k)

    cut, whole, waiting = [], [], list(outer)
    for split in waiting:
        if significance(split) > 1:
            cut.append(split.saddle)
            waiting.extend(split.inner)
        else:
            whole.append(split)
    if not cut and islands == 1:
        return cut
    rest = np.sort(np.append(np.delete(persistence, cut), 0))
    doubtful = sorted(_all(whole), key=lambda split: -persistence[split.saddle])
    for rank, split in enumerate(doubtful):
        if significance(split) < _LEAST_SHARE:
            break
        if (
            persistence[split.saddle]
            > _STANDS_OUT * rest[rest.searchsorted(persistence[split.saddle]) - 1]
        ):
            return cut + [each.saddle for each in doubtful[: rank + 1]]
    return cut


def _typical_persistence(graph: BasinGraph, persistence: np.ndarray) -> float:
    """Return the depth that every mode has, where basins hold only a few rows each.

    That is so in many dimensions, where a mean of rows lies nearer to them than any row does.
    """
    return max(np.median(persistence), 0) if len(persistence) * _FEW_ROWS > len(graph.basins) else 0


def _noise_persistence(intrinsic: IntrinsicDimension, rows: int, k: int) -> float:
    """Return a depth that the deepest dip in a sample of a single cluster seldom exceeds."""
    # Of one height. The very nearest rows add little to a window's spread, and much to its error.
    error = intrinsic.irregularity / (intrinsic.dimension * math.sqrt(max(k - 3, 1)))
    # On a line a pass must cross the thinnest spot. In a plane it can go round.
    detour = min(max(intrinsic.wide_dimension, 1), 2)
    # Each window is a chance of a dip, and the largest of many errors grows as this root.
    return _THRESHOLD * error * math.sqrt(math.log(rows / k) / detour)


def _join_by_ward(
    graph: BasinGraph,
    index: NeighbourIndex,
    groups: _UnionFind,
    saddles: np.ndarray,
    persistence: np.ndarray,
    count: int,
) -> None:
    """Join groups down to `count`, by Ward's cost between their deepest modes.

    First across passes, with that cost times the dip; then wherever it is least.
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
