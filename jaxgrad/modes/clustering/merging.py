"""Agglomerative clustering of basins, in which a valley forbids a join.

The linkage between groups A and B is that of Paris (Bonald and others), weighted by density:

    (the weight of their border) (the density at its saddle) / (vol A · vol B),

where a volume is the summed weight of a group's edges. In each round, the groups that are each
other's best partner are tested by `valleys`, and joined if none is found. A border is tested again
whenever one of its groups has grown. What is left at the end are the clusters.

The joins then go on with no test, and at last between the nearest means, so that the whole is a
dendrogram that can be cut at any count.
"""

from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from jaxgrad.modes.clustering.graph import Borders, components
from jaxgrad.modes.clustering.valleys import Basins, has_valley, strength
from jaxgrad.modes.search.indexes import vector_index

# A border with under this share of the weight of each group's heaviest is too slight to test.
_SLIGHT = 0.1


class Dendrogram(NamedTuple):
    """Joins in order: those that met no valley, the least costly first; then all the others."""

    ends: np.ndarray  # (joins, 2): a basin of each group.
    free: int  # How many met no valley.

    def cut(
        self, sizes: np.ndarray, least: int, count: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each basin's cluster, and whether it lies there only for being in a small group.

        Groups are small under a summed size of `least`. There are `count` clusters, or as many as
        can be had; by default, those that valleys part.
        """
        joins = self.free if count is None else self._joins_for(sizes, least, count)
        groups = components(self.ends[:joins, 0], self.ends[:joins, 1], len(sizes))
        is_large = np.bincount(groups, sizes) >= least
        is_small, sets = ~is_large[groups], DisjointSet(range(len(is_large)))
        for pair in groups[self.ends[joins:]].tolist():
            if not all(large := [is_large[sets[each]] for each in pair]):
                sets.merge(*pair)
                is_large[sets[pair[0]]] = any(large)
        return np.array([sets[each] for each in range(len(is_large))])[groups], is_small

    def _joins_for(self, sizes: np.ndarray, least: int, count: int) -> int:
        sets, totals = DisjointSet(range(len(sizes))), sizes.tolist()
        large = [int((sizes >= least).sum())]
        for pair in self.ends.tolist():
            first, second = (totals[sets[each]] for each in pair)
            sets.merge(*pair)
            totals[sets[pair[0]]] = first + second
            large.append(
                large[-1] + (first + second >= least) - (first >= least) - (second >= least)
            )
        choices = np.flatnonzero(np.array(large) == min(count, max(large)))
        return int(choices[abs(choices - self.free).argmin()])


def merge(basins: Basins, starts: np.ndarray | None = None) -> Dendrogram:
    """Return the dendrogram of `basins`; or of their `starts`, a numbered group for each basin."""
    groups = _Groups(basins, np.arange(basins.labels.max() + 1) if starts is None else starts)
    groups.join_all(basins.borders.between(groups.owners), tested=True)
    groups.join_all(basins.borders.between(groups.owners), tested=False)
    while np.ptp(groups.owners):
        groups.join_all(groups.nearest_means(), tested=False)
    return Dendrogram(np.concatenate(groups.stages), len(groups.stages[0]))


class _Groups:
    """Groups of basins. Each join makes a group with a new number."""

    def __init__(self, basins: Basins, owners: np.ndarray) -> None:
        self.basins, self.owners = basins, owners
        self.count = int(owners.max()) + 1
        rows, most = owners[basins.labels], 2 * self.count
        self.sizes = np.bincount(rows, minlength=most)
        self.volumes = np.bincount(owners, basins.volumes, most)
        self.peaks = np.full(most, np.inf, np.float32)
        np.minimum.at(self.peaks, rows, basins.graph.levels)
        # A leaf of each group; and for a joined one, a leaf of its other part too.
        self.members = np.arange(most).repeat(2).reshape(-1, 2)
        self.costs = np.zeros(most)
        self.stages: list[np.ndarray] = []

    def join_all(self, borders: Borders, tested: bool) -> None:
        """Join groups across `borders`, until none is left or a valley lies in each."""
        parted, start = np.empty(0, np.int64), self.count
        self.costs[:] = 0
        while True:
            first, second, weights, _ = borders
            pairs = first << 32 | second
            is_open = np.ones(len(pairs), bool)
            if tested:
                heaviest = self._greatest(first, second, weights)
                is_open = weights >= _SLIGHT * np.minimum(heaviest[first], heaviest[second])
                is_open &= ~np.isin(pairs, parted)
            if not is_open.any():
                order = np.argsort(self.costs[start : self.count], kind="stable")
                self.stages.append(self.members[start + order])
                return
            chosen = self._best_partners(borders, np.flatnonzero(is_open))
            if tested:
                is_parted = self._test(borders, chosen)
                parted, chosen = np.append(parted, pairs[chosen[is_parted]]), chosen[~is_parted]
            if len(chosen):
                borders = borders.between(
                    self._join(first[chosen], second[chosen], weights[chosen])
                )

    def nearest_means(self) -> Borders:
        """Return a border from each group to the one whose mean is nearest, weighted by 1 / d²."""
        groups, rows = np.unique(self.owners[self.basins.labels], return_inverse=True)
        sums = np.column_stack([np.bincount(rows, each) for each in self.basins.coordinates.T])
        means = sums / self.sizes[groups, None]
        distances, nearest = vector_index(means).others(1)
        weights = 1 / np.square(distances[:, 0].astype(float)).clip(np.finfo("f").tiny)
        return Borders(np.arange(len(groups)), nearest[:, 0], weights, 0 * weights).between(groups)

    def _greatest(self, first: np.ndarray, second: np.ndarray, values: np.ndarray) -> np.ndarray:
        found = np.full(self.count, -np.inf)
        np.maximum.at(found, first, values)
        np.maximum.at(found, second, values)
        return found

    def _best_partners(self, borders: Borders, chosen: np.ndarray) -> np.ndarray:
        first, second = borders.first[chosen], borders.second[chosen]
        linkage = strength(borders, chosen) - np.log(self.volumes[first] * self.volumes[second])
        best = self._greatest(first, second, linkage)
        kept = np.flatnonzero((linkage == best[first]) & (linkage == best[second]))
        # Ties are broken at random, lest an even chain of basins join one pair a round.
        first, second, lots = first[kept], second[kept], np.random.default_rng(0).random(len(kept))
        best = self._greatest(first, second, lots)
        return chosen[kept[(lots == best[first]) & (lots == best[second])]]

    def _test(self, borders: Borders, chosen: np.ndarray) -> np.ndarray:
        pairs = np.column_stack([borders.first[chosen], borders.second[chosen]])
        sides = np.full(self.count, -2)
        sides[pairs.ravel()] = np.arange(pairs.size)
        peaks, sizes = self.peaks[pairs].max(axis=1), self.sizes[pairs].min(axis=1)
        return has_valley(self.basins, sides[self.owners], borders.saddles[chosen], peaks, sizes)

    def _join(self, first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Join each group of `first` to one of `second`, and return every group's new number."""
        new, renamed = self.count + np.arange(len(first)), np.arange(self.count)
        renamed[first] = renamed[second] = new
        self.sizes[new] = self.sizes[first] + self.sizes[second]
        self.volumes[new] = self.volumes[first] + self.volumes[second]
        self.peaks[new] = np.minimum(self.peaks[first], self.peaks[second])
        self.members[new] = np.column_stack([self.members[first, 0], self.members[second, 0]])
        # A join costs no less than those within it, so that it comes after them.
        within = np.maximum(self.costs[first], self.costs[second])
        self.costs[new] = np.maximum(self.volumes[first] * self.volumes[second] / weights, within)
        self.owners, self.count = renamed[self.owners], self.count + len(new)
        return renamed
