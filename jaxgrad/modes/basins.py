"""From shifted points to basins, and the saddles of density between them.

A place's height is the log of its root-mean-square distance to the k nearest rows. So modes are
the lowest places, and a pass between two basins is as high as the density there is thin.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial import cKDTree

# Neighbours held at once in float64 and int64.
_CELLS = 1 << 21
# Ends this close are one mode: a share of the bandwidth, or of the narrowest KNN window.
_SAME_SMOOTH, _SAME_KNN = 0.2, 1e-3
# Chance alone can leave a gap that no row's k nearest cross, but hardly one that this many do not.
_REACH = 20


class Landscape(NamedTuple):
    """The basins of a set of rows."""

    modes: np.ndarray  # (basins, columns)
    basins: np.ndarray  # Each row's.
    floors: np.ndarray  # The least height in each basin.
    # The lowest passes that connect whatever can be connected, lowest first: (passes, 2) basins.
    passes: np.ndarray
    heights: np.ndarray  # Of those passes.
    dimension: float  # Of the data at the scale of k rows; at most its column count.


class _Survey(NamedTuple):
    neighbours: np.ndarray
    spreads: np.ndarray
    # Log of the distance to the k-th neighbour over that to the (k / 2)-th; NaN if that is 0.
    growths: np.ndarray


def landscape(rows: np.ndarray, ends: np.ndarray, k: int, bandwidth: float | None) -> Landscape:
    """Return the basins of `rows`, which were shifted to `ends`."""
    tree = cKDTree(rows)
    around_rows = _survey(tree, rows, k)
    spreads = around_rows.spreads
    narrowest = spreads[spreads > 0].min() if spreads.any() else np.finfo(float).tiny
    modes = _distinct(
        ends, _SAME_KNN * narrowest if bandwidth is None else _SAME_SMOOTH * bandwidth
    )
    basins = nearest_mode(modes, ends)

    # Modes are places too. A lone row in the tail can climb to a mode of its own deep in a
    # cluster, and only that mode's neighbours show that no dip surrounds it.
    around_modes = _survey(tree, modes, k)
    heights = np.log(np.maximum(np.concatenate([spreads, around_modes.spreads]), narrowest))
    owners = np.concatenate([basins, np.arange(len(modes))])
    floors = np.full(len(modes), np.inf)
    np.minimum.at(floors, owners, heights)
    neighbours = np.concatenate([around_rows.neighbours, around_modes.neighbours])
    passes, levels = _lowest_passes(neighbours, owners, heights)

    # The middle of a gap is a place too, with the far side as its only neighbour.
    near, far = _gaps(tree, basins, passes, k)
    if len(near):
        middles = _survey(tree, (rows[near] + rows[far]) / 2, k).spreads
        passes, levels = _lowest_passes(
            np.concatenate([neighbours, np.repeat(far[:, None], k, axis=1)]),
            np.concatenate([owners, basins[near]]),
            np.concatenate([heights, np.log(np.maximum(middles, np.exp(heights[near])))]),
        )

    growths = around_rows.growths[around_rows.growths > 0]
    dimension = min(np.log(2) / growths.mean(), rows.shape[1]) if len(growths) else 1.0
    return Landscape(modes, basins, floors, passes, levels, dimension)


def nearest_mode(modes: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the basin of each shifted point."""
    return cKDTree(modes).query(ends, workers=-1)[1]


def _survey(tree: cKDTree, places: np.ndarray, k: int) -> _Survey:
    """Look at the k nearest rows of each place, once for each run of equal places."""
    fresh = np.concatenate([[True], (places[1:] != places[:-1]).any(axis=1)])
    parts = []
    for block in np.array_split(places[fresh], 1 + fresh.sum() * k // _CELLS):
        distances, neighbours = tree.query(block, range(1, k + 1), workers=-1)
        halfway = distances[:, k // 2 - 1]
        growths = np.log(distances[:, -1] / np.where(halfway > 0, halfway, np.nan))
        parts.append((neighbours.astype(np.int32), np.sqrt((distances**2).mean(axis=1)), growths))
    return _Survey(*(np.concatenate(each)[fresh.cumsum() - 1] for each in zip(*parts, strict=True)))


def _gaps(
    tree: cKDTree, basins: np.ndarray, passes: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of rows that are within reach of each other, but that no passes connect."""
    count = basins.max() + 1
    if k >= _REACH or len(passes) == count - 1:
        return np.empty(0, int), np.empty(0, int)
    links = coo_array((np.ones(len(passes)), tuple(passes.T)), (count, count))
    islands = connected_components(links, directed=False)[1][basins]
    around = tree.query(tree.data, range(1, min(_REACH, tree.n) + 1), workers=-1)[1]
    across = islands[around] != islands[:, None]
    near = np.flatnonzero(across.any(axis=1))
    return near, around[near, across[near].argmax(axis=1)]


def _distinct(ends: np.ndarray, radius: float) -> np.ndarray:
    """Return some of `ends`, so that each of the rest lies within `radius` of one."""
    ends = np.unique(ends, axis=0)
    tree, covered, chosen = cKDTree(ends), np.zeros(len(ends), bool), []
    for index, end in enumerate(ends):
        if not covered[index]:
            covered[tree.query_ball_point(end, radius)] = True
            chosen.append(index)
    return ends[chosen]


def _lowest_passes(
    neighbours: np.ndarray, owners: np.ndarray, heights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a minimum spanning forest of the basins, joined wherever neighbours cross."""
    count, places = owners.max() + 1, np.arange(len(owners))
    pairs, levels = np.empty(0, np.int64), np.empty(0)
    for block in np.array_split(places, 1 + neighbours.size // _CELLS):
        row, column = np.nonzero(owners[block, None] != owners[neighbours[block]])
        here, there = block[row], neighbours[block[row], column]
        crossed, which = np.unique(owners[here] * count + owners[there], return_inverse=True)
        lowest = np.full(len(crossed), np.inf)
        np.minimum.at(lowest, which, np.maximum(heights[here], heights[there]))
        pairs, levels = np.concatenate([pairs, crossed]), np.concatenate([levels, lowest])
    order = np.argsort(levels, kind="stable")
    # Ranks stand in for heights, since SciPy reads a weight of 0 as no edge.
    pairs, ranks = np.unique(pairs[order], return_index=True)
    ends = tuple(np.array(np.divmod(pairs, count), np.int32))
    forest = minimum_spanning_tree(coo_array((ranks + 1.0, ends), (count, count))).tocoo()
    rising = np.argsort(forest.data)
    passes = np.column_stack([forest.row, forest.col])[rising]
    return passes, levels[order][forest.data[rising].astype(int) - 1]
