"""Join basins into clusters, unless a real dip in density separates them."""

import bisect
import math

import numpy as np
from scipy.cluster.hierarchy import ward

from jaxgrad.modes.basins import Landscape

# Sets `_noise_depth` so that about 1 in 100 samples from a Gaussian or a uniform cube is split.
_DEPTH = 1.25
# Fewer windows of k rows count as this many, or the limit would fall to nothing.
_LEAST_WINDOWS = 8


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


def merge(land: Landscape, k: int, count: int | None) -> np.ndarray:
    """Return for each basin the deepest basin of its cluster.

    With a `count`, there are that many clusters, or fewer if there are too few basins.
    """
    # A pass's dip is its height above the shallower of the two groups that it is first to join.
    groups = _Groups(land)
    dips = land.heights - [groups.join(*pair) for pair in land.passes.tolist()]
    if count is None:
        return _joined(land, dips <= _noise_depth(land, k), k).leaders()

    def clusters(depth: float, least_rows: int) -> int:
        return len(np.unique(_joined(land, dips <= depth, least_rows).leaders()))

    # Keep the fewest dips that leave enough clusters, and small clusters only if they are needed.
    least_rows = k if clusters(-np.inf, k) >= count else 0
    depths = [-np.inf, *np.unique(dips)]
    enough = bisect.bisect(depths, False, key=lambda depth: clusters(depth, least_rows) < count)
    groups = _joined(land, dips <= depths[max(enough - 1, 0)], least_rows)
    _join_nearest(land, groups, count)
    return groups.leaders()


def _noise_depth(land: Landscape, k: int) -> float:
    """Return a depth that the deepest dip in a sample of a single cluster seldom exceeds."""
    error = 1 / (land.dimension * math.sqrt(k))  # Of one height.
    # Each window is a chance of a dip. In simulations the deepest grows as the log of their number.
    windows = max(len(land.basins) / k, _LEAST_WINDOWS)
    # On a line a pass must cross the thinnest spot. In a plane it can go round.
    detour = math.sqrt(min(land.dimension, 2))
    return _DEPTH * error * math.log(windows) / detour


def _joined(land: Landscape, shallow: np.ndarray, least_rows: int) -> _Groups:
    """Join across the `shallow` passes, and then each small group across its lowest pass."""
    groups = _Groups(land)
    for pair in land.passes[shallow].tolist():
        groups.join(*pair)
    for pair in land.passes[~shallow].tolist():
        if min(groups.sizes[groups.find(basin)] for basin in pair) < least_rows:
            groups.join(*pair)
    return groups


def _join_nearest(land: Landscape, groups: _Groups, count: int) -> None:
    """Join groups that no pass connects, down to `count`, by Ward's rule on their deepest modes."""
    leaders = np.unique(groups.leaders())
    if len(leaders) > count:
        members = leaders.tolist()  # A basin of each node in the linkage.
        for first, second, *_ in ward(land.modes[leaders])[: len(leaders) - count]:
            groups.join(members[int(first)], members[int(second)])
            members.append(members[int(first)])
