"""Join basins into clusters, unless a real dip in density separates them."""

import math
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import ward
from scipy.spatial.distance import squareform

from jaxgrad.modes.clustering.basins import Landscape, Texture
from jaxgrad.modes.search.indexes import Index

# Sets `_noise_depth` so that 1 or 2 in 100 samples from a Gaussian or a uniform cube are split.
_DEPTH = 2.5
# In data that has several clusters, a dip also counts at this share of that depth, if it is this
# many times deeper than the next. Dips that chance digs come in crowds.
_LEAST_SHARE, _STANDS_OUT = 0.6, 2.0
# Basins of fewer rows, on average, are no clusters. A real dip is this many times theirs.
_FEW_ROWS, _UNUSUAL = 4, 1.25
# Shallower dips count as this deep when joining to a count, so that nearness decides among them.
_LEAST_DIP = 1e-3


class _Split(NamedTuple):
    """A pass that parts two groups of k rows or more, when all deeper ones are cut too."""

    place: int  # Among the landscape's passes.
    rows: int  # In both groups.
    inner: list["_Split"]  # The deepest splits within them.


class _Groups:
    """Basins being joined. Each group goes by its basin with the lowest floor."""

    def __init__(self, land: Landscape) -> None:
        self.floors = land.floors.tolist()
        self.parents = list(range(len(self.floors)))
        self.sizes = np.bincount(land.basins, minlength=len(self.floors)).tolist()

    def find(self, basin: int) -> int:
        while self.parents[basin] != basin:
            self.parents[basin] = self.parents[self.parents[basin]]
            basin = self.parents[basin]
        return basin

    def join(self, first: int, second: int) -> float:
        """Join two different groups, and return the floor of the shallower."""
        deeper, other = sorted((self.find(first), self.find(second)), key=self.floors.__getitem__)
        self.parents[other] = deeper
        self.sizes[deeper] += self.sizes[other]
        return self.floors[other]

    def leaders(self) -> np.ndarray:
        return np.array([self.find(basin) for basin in range(len(self.parents))])


def merge(land: Landscape, index: Index, k: int, count: int | None) -> np.ndarray:
    """Return for each basin the deepest basin of its cluster.

    With a `count`, there are that many clusters, or fewer if there are too few basins.
    """
    # A pass's dip is its height above the shallower of the two groups that it is first to join.
    groups = _Groups(land)
    dips = land.heights - [groups.join(*pair) for pair in land.passes.tolist()]
    outer, islands = _splits(land, dips, k), len(land.modes) - len(dips)
    if count is None:
        cut = _real(
            outer, dips * (dips > _UNUSUAL * _usual_dip(land, dips)), land.texture, k, islands
        )
    else:
        # Every split, and the deepest dips that part smaller groups only if they are needed.
        large = np.isin(np.arange(len(dips)), [split.place for split in _all(outer)])
        cut = np.lexsort((dips, large))[::-1][: max(count - islands, large.sum())].tolist()
    groups = _Groups(land)
    for pair in np.delete(land.passes, cut, axis=0).tolist():
        groups.join(*pair)
    if count is not None and islands + len(cut) > count:
        _join_cheapest(land, index, groups, land.passes[cut], dips[cut].clip(_LEAST_DIP), count)
    return groups.leaders()


def _splits(land: Landscape, dips: np.ndarray, k: int) -> list[_Split]:
    """Return the deepest split of each part that passes connect."""
    groups, deepest = _Groups(land), dict[int, list[_Split]]()
    for place in np.argsort(dips, kind="stable").tolist():
        pair = [groups.find(basin) for basin in land.passes[place].tolist()]
        sizes = [groups.sizes[group] for group in pair]
        inner = deepest.pop(pair[0], []) + deepest.pop(pair[1], [])
        groups.join(*pair)
        deepest[groups.find(pair[0])] = (
            [_Split(place, sum(sizes), inner)] if min(sizes) >= k else inner
        )
    return [split for splits in deepest.values() for split in splits]


def _all(outer: list[_Split]) -> list[_Split]:
    splits = list(outer)
    for split in splits:
        splits.extend(split.inner)
    return splits


def _real(
    outer: list[_Split], dips: np.ndarray, texture: Texture, k: int, islands: int
) -> list[int]:
    """Return the passes to cut. Each group is tested as a sample by itself, and then its parts."""

    def depth(split: _Split) -> float:
        return dips[split.place] / _noise_depth(texture, split.rows, k)

    cut, whole, waiting = [], [], list(outer)
    for split in waiting:
        if depth(split) > 1:
            cut.append(split.place)
            waiting.extend(split.inner)
        else:
            whole.append(split)
    if not cut and islands == 1:
        return cut
    rest = np.sort(np.append(np.delete(dips, cut), 0))
    doubtful = sorted(_all(whole), key=lambda split: -dips[split.place])
    for rank, split in enumerate(doubtful):
        if depth(split) < _LEAST_SHARE:
            break
        if dips[split.place] > _STANDS_OUT * rest[rest.searchsorted(dips[split.place]) - 1]:
            return cut + [each.place for each in doubtful[: rank + 1]]
    return cut


def _usual_dip(land: Landscape, dips: np.ndarray) -> float:
    """Return the depth that every mode has, where basins hold only a few rows each.

    That is so in many dimensions, where a mean of rows lies nearer to them than any row does.
    """
    return max(np.median(dips), 0) if len(dips) * _FEW_ROWS > len(land.basins) else 0


def _noise_depth(texture: Texture, rows: int, k: int) -> float:
    """Return a depth that the deepest dip in a sample of a single cluster seldom exceeds."""
    # Of one height. The very nearest rows add little to a window's spread, and much to its error.
    error = texture.roughness / (texture.dimension * math.sqrt(max(k - 3, 1)))
    # On a line a pass must cross the thinnest spot. In a plane it can go round.
    detour = min(max(texture.wide_dimension, 1), 2)
    # Each window is a chance of a dip, and the largest of many errors grows as this root.
    return _DEPTH * error * math.sqrt(math.log(rows / k) / detour)


def _join_cheapest(
    land: Landscape, index: Index, groups: _Groups, passes: np.ndarray, dips: np.ndarray, count: int
) -> None:
    """Join groups down to `count`, by Ward's cost between their deepest modes.

    First across passes, with that cost times the dip; then wherever it is least.
    """
    leaders, member_of = np.unique(groups.leaders(), return_inverse=True)
    apart, pairs = index.over(land.modes[leaders]).separations(), member_of[passes]
    for _ in range(min(len(leaders) - count, len(passes))):
        sizes = np.array([groups.sizes[leader] for leader in leaders.tolist()])[pairs]
        best = np.argmin(dips * apart[*pairs.T] ** 2 * sizes.prod(axis=1) / sizes.sum(axis=1))
        joined = pairs[best]
        groups.join(*leaders[joined])
        pairs, dips = np.delete(pairs, best, axis=0), np.delete(dips, best)
        pairs[np.isin(pairs, joined)] = member_of[groups.find(leaders[joined[0]])]
    members = np.unique(groups.leaders()).tolist()  # A basin of each node in the linkage.
    if (extra := len(members) - count) > 0:
        left = member_of[members]
        for first, second, *_ in ward(squareform(apart[np.ix_(left, left)], checks=False))[:extra]:
            groups.join(members[int(first)], members[int(second)])
            members.append(members[int(first)])
