"""What a fit learns about its distinct rows, and the labels that follow for any number of clusters.

A row is background if it lies farther out than an outlier's fence in its own cluster:

    log r > median + 2 (median - the 5th percentile),

with r as in `graph`. The fence is taken from the dense side, which the background does not touch.
A whole group is background if even its core lies past a cluster's fence, and borders on it.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import csr_array

from jaxgrad.modes.clustering.graph import NEAREST, NeighbourGraph, majority, propagate, renumbered
from jaxgrad.modes.clustering.merging import Dendrogram, merge
from jaxgrad.modes.clustering.sample import Sample
from jaxgrad.modes.clustering.valleys import Basins
from jaxgrad.modes.search.indexes import NeighbourIndex, distinct

# Distinct rows that a cluster needs by default. In a tiny table, a tenth of them will do.
_HANDFUL = 5
_CORE, _FENCE = 0.05, 2.0
# Ends within this share of the bandwidth are one mode.
_SAME_MODE = 0.2


class Labelling(NamedTuple):
    """Clusters of the distinct rows, the heaviest first."""

    labels: np.ndarray
    peaks: np.ndarray  # Each cluster's densest row.
    reaches: np.ndarray  # How far from each row the background starts.


class Hierarchy(NamedTuple):
    """The first three fields have an entry for each point of a `Sample`."""

    sources: np.ndarray
    basins: np.ndarray
    log_radii: np.ndarray
    affinity: csr_array
    dendrogram: Dendrogram
    dimension: float
    # For each distinct row: its number of copies, their weight, and the weighted log density.
    counts: np.ndarray
    masses: np.ndarray
    densities: np.ndarray
    handful: int

    def label(self, count: int | None, least: int | None, noise: bool) -> Labelling:
        """Return `count` clusters, or those that valleys part, of at least `least` rows each."""
        shares = np.ones(len(self.sources))
        if least:
            shares = (self.counts / np.bincount(self.sources))[self.sources]
        fences, is_noise = np.full(len(shares), np.inf), np.zeros(len(shares), bool)
        labels, is_small = self._cut(None if noise else count, least, shares)
        if noise:
            # The valleys decide what is background, whatever the count.
            fences = self._fences(labels)[labels]
            is_noise = is_small | (self.log_radii > fences)
            if count:
                labels, _ = self._cut(count, least, shares * ~is_noise)
        clusters, labels = labels.max() + 1, np.where(is_noise, -1, labels)
        if len(self.sources) > len(self.counts):  # The copies of a row go with most of them.
            labels = majority(csr_array((np.ones(len(labels)), (self.sources, labels + 1)))) - 1
        labels = labels.astype(np.int64)
        if noise and least:
            labels[(np.bincount(labels + 1, self.counts) < least)[labels + 1]] = -1
        masses = np.bincount(labels + 1, self.masses, clusters + 1)[1:]
        order = np.argsort(-masses, kind="stable")[: np.count_nonzero(masses)]
        ranks = np.full(clusters + 1, -1)
        ranks[order] = np.arange(len(order))
        peaks = ndimage.maximum_position(self.densities, labels, order) if len(order) else []
        reaches = np.exp(fences[np.diff(self.sources, prepend=-1) > 0])
        return Labelling(ranks[labels], np.array(peaks, int).ravel(), reaches)

    def log_density(self, logs: np.ndarray, nearest: np.ndarray) -> np.ndarray:
        """Return the log density at places whose k `nearest` distinct rows lie at exp(`logs`).

        It is the mean of log(mⱼ / dⱼᵈ), with mⱼ the weight of the nearest j. That j runs from 3
        until the rows, with their copies, number k.
        """
        k, counts = nearest.shape[1], self.counts[nearest]
        first = min(NEAREST, k - 1)
        is_used = (counts.cumsum(axis=1) - counts < k)[:, first:]
        is_used[:, 0] = True
        each = np.log(self.masses[nearest].cumsum(axis=1)) - self.dimension * logs
        return each[:, first:].mean(axis=1, where=is_used)

    def _cut(
        self, count: int | None, least: int | None, shares: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's cluster, and whether its own group was too small by `shares`."""
        sizes = np.bincount(self.basins, shares).round(6)
        groups, is_small = self.dendrogram.cut(sizes, least or self.handful, count)
        if count and not least and len(np.unique(groups)) < count:
            groups, is_small = self.dendrogram.cut(sizes, 1, count)
        labels = renumbered(groups)[self.basins]
        # Votes tidy the borders, but may not bring a cluster under its size.
        voted = propagate(self.affinity, labels)
        is_short = np.bincount(voted, shares, labels.max() + 1).round(6) < (least or self.handful)
        return np.where(is_short[labels], labels, voted), is_small[self.basins]

    def _fences(self, labels: np.ndarray) -> np.ndarray:
        ordered, sizes = self.log_radii[np.lexsort((self.log_radii, labels))], np.bincount(labels)
        starts = np.cumsum(sizes) - sizes
        core, median = (ordered[starts + (share * sizes).astype(int)] for share in (_CORE, 0.5))
        fences, (here, there) = median + _FENCE * (median - core), self.affinity.tocoo().coords
        own = labels[here]
        is_around = (core[own] > fences[labels[there]]) & (self.log_radii[here] <= core[own])
        fences[own[is_around]] = -np.inf
        return fences


def build_hierarchy(
    sample: Sample, k: int, counts: np.ndarray, masses: np.ndarray, modes: np.ndarray | None
) -> Hierarchy:
    """Return the hierarchy of `sample`. Rows that a kernel shifted to one mode stay as one."""
    graph = NeighbourGraph(*sample.search.others(k))
    labels, starts = graph.basins(), None
    if modes is not None:
        modes = modes[sample.sources]
        _, firsts, labels = np.unique(modes * len(labels) + labels, True, True)
        starts = modes[firsts]
    dendrogram = merge(Basins.of(sample.coordinates, graph, labels), starts)
    dimension = min(graph.dimension, sample.coordinates.shape[1])
    shares = (masses / np.bincount(sample.sources))[sample.sources]
    held = shares + shares.take(graph.neighbours).sum(axis=1)
    densities = np.log(held) - dimension * graph.levels
    return Hierarchy(
        sample.sources,
        labels if modes is None else modes,
        graph.log_radii + np.float64(graph.log_unit),
        graph.affinity,
        dendrogram,
        dimension,
        counts,
        masses,
        np.maximum.reduceat(densities, np.flatnonzero(np.diff(sample.sources, prepend=-1))),
        int(np.clip(len(labels) // 10, NEAREST + 1, _HANDFUL)),
    )


def few_values(
    distances: np.ndarray,
    nearest: np.ndarray,
    counts: np.ndarray,
    masses: np.ndarray,
    modes: np.ndarray | None,
) -> Hierarchy:
    """Return the single linkage of a few distinct rows, given each one's distances to them all.

    Every gap is real, so a mode with a handful of copies is a cluster. The background starts at
    half the least gap.
    """
    rows, handful = np.arange(len(counts)), min(_HANDFUL, int(counts.sum()))
    modes = rows if modes is None else modes
    sets, order = DisjointSet(modes.tolist()), np.argsort(distances, axis=None, kind="stable")
    pairs = modes[np.column_stack([order // len(rows), nearest.take(order)])].tolist()
    ends = np.array([pair for pair in pairs if sets.merge(*pair)], int).reshape(-1, 2)
    dendrogram = Dendrogram(ends, 0 if counts.max() >= handful else len(ends))
    sources = rows.repeat(np.minimum(counts, handful))
    gap = distances[:, 1:].min() if len(rows) > 1 else 0.0
    log_radii = np.full(len(sources), np.log(max(gap / 2, np.finfo(float).tiny)))
    affinity = csr_array(np.eye(len(sources), dtype=np.float32))
    return Hierarchy(
        sources,
        modes[sources],
        log_radii,
        affinity,
        dendrogram,
        1.0,
        counts,
        masses,
        masses,
        handful,
    )


def same_modes(ends: NeighbourIndex, bandwidth: float) -> np.ndarray:
    """Number the modes at which the rows of `ends` lie, by covering them greedily with balls."""
    firsts, copies = distinct(ends.rows)
    ends, radius = ends.over(ends.rows[firsts]), _SAME_MODE * bandwidth
    modes = np.arange(len(firsts))
    is_done = ends.others(1)[0][:, 0] > radius if len(modes) > 1 else np.ones(1, bool)
    for row in np.flatnonzero(~is_done).tolist():
        if not is_done[row]:
            near = ends.around(row, radius)
            near = near[~is_done[near]]
            modes[near], is_done[near] = row, True
    # In the order of their first rows.
    return np.unique(firsts[modes], return_inverse=True)[1][copies]
