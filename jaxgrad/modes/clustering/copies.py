"""Copies of a row, which count once in the search for valleys; and tables of nothing but copies.

Near copies count once too. They are the rows before a tenfold jump in a row's distances to its k
nearest, if they lie within a hundredth of the typical k-th distance.
"""

from collections.abc import Sequence

import jax
import numpy as np

from jaxgrad.metrics.space import Geometry
from jaxgrad.modes.clustering.graph import FEW_ROWS, components, default_neighbours
from jaxgrad.modes.clustering.sample import LEAST_VALUES, SAMPLED_ROWS, coarse_axes, probe
from jaxgrad.modes.search.indexes import NeighbourIndex, PairIndex, distinct

_JUMP, _NEAR = 10, 0.01
# Chance brings fewer of the rows so near another, even on a line.
_BY_CHANCE = 0.1


def without_copies(
    rows: np.ndarray, geometry: Geometry, devices: Sequence[jax.Device]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows in an order that no shuffle changes, and which each row equals."""
    if rows.dtype != object:
        # Rows are sorted by their first entry, and compared whole only where that is tied.
        _, keys, counts = np.unique(rows.reshape(len(rows), -1)[:, 0], False, True, True)
        keys, is_tied = keys * len(rows), counts[keys] > 1
        if is_tied.any():
            keys[is_tied] += distinct(rows[is_tied])[1]
        firsts = np.empty(len(rows), int)
        keys, copies = np.unique(keys, return_inverse=True)
        firsts[copies] = np.arange(len(rows))
        return rows.take(firsts[: len(keys)], axis=0), copies
    try:
        order = np.argsort(rows, kind="stable")
    except (TypeError, ValueError):
        order = np.arange(len(rows))
    # Only the metric can tell which objects are equal.
    nearest = PairIndex(rows[order], geometry, devices).nearest(rows, 1)[1][:, 0]
    firsts, copies = np.unique(nearest, return_inverse=True)
    return rows[order[firsts]], copies


def near_copies(index: NeighbourIndex) -> np.ndarray | None:
    """Number the rows of `index` so that near copies agree; or return None, if they are rare.

    A few tight groups are no sample of anything, and stay as they are.
    """
    if (count := len(index.rows)) <= FEW_ROWS:
        return None
    k = default_neighbours(count)
    distances = probe(index, k)[1][:, 1:]
    reach = _NEAR * np.median(distances[:, -1])

    def is_copy(distances: np.ndarray) -> np.ndarray:
        ends = distances[:, :-1] < np.minimum(distances[:, 1:] / _JUMP, reach)
        return np.logical_or.accumulate(ends[:, ::-1], axis=1)[:, ::-1]

    if is_copy(distances)[:, 0].mean() < _BY_CHANCE:
        return None
    distances, neighbours = index.others(k)
    rows, ranks = np.nonzero(is_copy(distances))
    groups = components(rows, neighbours[rows, ranks], count)
    return groups if groups.max() >= FEW_ROWS else None


def are_patterns(index: NeighbourIndex, counts: np.ndarray, geometry: Geometry) -> bool:
    """Whether distinct rows that occur `counts` times are all the values there are, not a sample.

    Most must have a handful of copies, and not through rounding. They must also be too few to hold
    two clusters, or else be discrete in every column and mostly more than one level apart.
    """
    if len(counts) < LEAST_VALUES and counts.max() >= LEAST_VALUES:
        return True
    if np.median(counts) < LEAST_VALUES or len(counts) > SAMPLED_ROWS:
        return False
    is_few = len(counts) < 2 * LEAST_VALUES
    if geometry.embedding is None:
        return is_few
    k, categories = default_neighbours(len(counts)), geometry.embedding.categories
    steps, touching = coarse_axes(index, counts, k, categories)
    values = 1 + np.count_nonzero(np.diff(np.sort(index.rows, axis=0), axis=0), axis=0)
    return not steps.any() and (is_few or (values.max() < LEAST_VALUES and not touching))
