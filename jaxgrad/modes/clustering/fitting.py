"""The steps of a fit that measure rows: from a table to its hierarchy, and to clusters' centres."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad.metrics.space import Geometry, Space
from jaxgrad.metrics.sphere import Sphere
from jaxgrad.modes.arguments import Options
from jaxgrad.modes.clustering.copies import are_patterns, near_copies, without_copies
from jaxgrad.modes.clustering.graph import NEAREST, default_neighbours
from jaxgrad.modes.clustering.hierarchy import (
    Hierarchy,
    Labelling,
    build_hierarchy,
    few_values,
    same_modes,
)
from jaxgrad.modes.clustering.sample import draw_sample
from jaxgrad.modes.density import default_k
from jaxgrad.modes.host import HostDensity
from jaxgrad.modes.search.indexes import NeighbourIndex, TreeIndex, embedded_index
from jaxgrad.modes.shift import density_of, run_shift

# With fewer neighbours, the graph of a single cluster falls apart by chance.
_LEAST_NEIGHBOURS = 8
# The graph of this many rows stays in the cache in any order, and a second tree would not pay.
_CACHED_ROWS = 1 << 14


class Fit(NamedTuple):
    """What is known of a table before any number of clusters is chosen."""

    distinct: np.ndarray
    copies: np.ndarray  # Which distinct row each row is.
    search: NeighbourIndex  # Of the distinct rows.
    hierarchy: Hierarchy
    ends: np.ndarray | None  # Where the distinct rows climb to, under a kernel with a bandwidth.


def fit_hierarchy(
    space: Space,
    rows: np.ndarray,
    weights: np.ndarray | None,
    options: Options,
    k: int | None,
    devices: Sequence[jax.Device],
) -> Fit:
    """Cluster `rows`, on a graph of degree `k` if that is given."""
    geometry = space.geometry(rows)
    distinct, copies = without_copies(rows, geometry, devices)
    index = _index(distinct, geometry, devices)
    groups = near_copies(index) if geometry.embedding else None
    if groups is None and isinstance(index, TreeIndex) and len(distinct) > _CACHED_ROWS:
        # In the tree's order a row's neighbours lie near it in memory, and so in the cache.
        groups = np.empty(len(distinct), int)
        groups[index.tree.indices] = np.arange(len(distinct))
    if groups is not None:
        members = np.empty(groups.max() + 1, int)
        members[groups] = np.arange(len(groups))
        distinct, copies = distinct.take(members, axis=0), groups[copies]
        index = _index(distinct, geometry, devices)
    counts, masses = np.bincount(copies), np.bincount(copies, weights).astype(float)
    ends = modes = None
    if width := options.bandwidth:
        density = density_of(space, distinct, rows.dtype, devices)
        shares = masses / masses.max() if np.ptp(masses) else None
        ends = np.asarray(run_shift(density, density.reference, shares, options)[0].position)
        # On a sphere, an index measures chords.
        width = float(space.chord(np.array(width))) if isinstance(space, Sphere) else width
        modes = same_modes(density.index_of(ends), width)

    def degree(points: int) -> int:
        return min(max(k, _LEAST_NEIGHBOURS), points - 1) if k else default_neighbours(points)

    if len(distinct) <= NEAREST or are_patterns(index, counts, geometry):
        hierarchy = few_values(*index.nearest(index.rows, len(distinct)), counts, masses, modes)
    else:
        sample = draw_sample(index, counts, degree(len(distinct)), geometry.embedding)
        hierarchy = build_hierarchy(sample, degree(len(sample.sources)), counts, masses, modes)
    return Fit(distinct, copies, index, hierarchy, ends)


def knn_centres(
    space: Space,
    rows: np.ndarray,
    weights: np.ndarray | None,
    options: Options,
    fit: Fit,
    labelling: Labelling,
    devices: Sequence[jax.Device],
) -> np.ndarray:
    """Return where the clusters' densest rows climb to, unless other clusters draw them away."""
    peaks, labels = fit.distinct[labelling.peaks], labelling.labels
    # So few points climb sooner on the host than a program compiles.
    density = HostDensity(rows, space.geometry(rows), devices)
    ends = np.array(run_shift(density, peaks, weights, options)[0].position)
    if len(peaks) == 1 and labels.min() == 0:
        return ends
    k, places = options.k or default_k(len(rows)), np.concatenate([peaks, ends])
    geometry = space.geometry(fit.distinct)
    _, found = fit.search.nearest(_placed(places, geometry), min(k, len(labels)))
    (windows, arrivals), own = np.split(found, 2), np.arange(len(peaks))
    is_small = np.bincount(labels + 1, fit.hierarchy.counts)[1:] < k
    if len(lost := np.flatnonzero(is_small | (labels[arrivals[:, 0]] != own))):
        windows = windows[lost]
        # A distance of 0 between different rows could crowd a peak out of its own window.
        windows[:, 0] = labelling.peaks[lost]
        shares = fit.hierarchy.masses[windows] * (labels[windows] == lost[:, None])
        shares /= shares.sum(axis=1, keepdims=True)
        ends[lost] = geometry.average(peaks[lost], windows, shares)
    return ends


def nearest_distinct(
    space: Space, distinct: np.ndarray, rows: np.ndarray, k: int, devices: Sequence[jax.Device]
) -> tuple[np.ndarray, np.ndarray]:
    """Search the `distinct` rows, under the distance that their graph was built with."""
    dtype = np.result_type(distinct, rows)
    distinct, rows = distinct.astype(dtype, copy=False), rows.astype(dtype, copy=False)
    geometry = space.geometry(distinct)
    return _index(distinct, geometry, devices).nearest(_placed(rows, geometry), k)


def _index(rows: np.ndarray, geometry: Geometry, devices: Sequence[jax.Device]) -> NeighbourIndex:
    return embedded_index(_placed(rows, geometry), geometry, devices)


def _placed(rows: np.ndarray, geometry: Geometry) -> np.ndarray:
    return geometry.embedding.place(rows) if geometry.embedding else rows
