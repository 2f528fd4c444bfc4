"""The basins of attraction of the modes, and the saddles of density between them.

The k-nearest-neighbour density at x goes as r(x)⁻ᵈ, where r is the root-mean-square distance to the
k nearest rows and d the intrinsic dimension. The code works with the smoothed level

    ℓ(x) = 0.3 log r(x) + 0.7 (the mean of log r over those rows) ≈ -log(density) / d + constant,

so a low level is a high density, and a basin's peak density is its least level. An edge (a, b) of
the neighbour graph that joins two basins has the level

    max(ℓ(a), ℓ(b), log distance(a, b)),

whose last term makes a gap count even between dense rows. The saddle between two basins is their
lowest edge, and a minimum spanning forest keeps the saddles that single linkage would use.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.special import digamma, polygamma

from jaxgrad.metrics.space import check_size
from jaxgrad.modes.clustering.rounding import dequantised
from jaxgrad.modes.search.indexes import NeighbourIndex, distinct

# Neighbours held at once in float64 and int64.
_BLOCK_ENTRIES = 1 << 21
# Ends this close are one mode: a share of the bandwidth, or of the narrowest KNN window.
_SAME_SMOOTH, _SAME_KNN = 0.2, 1e-3
# Chance alone can leave a gap that no row's k nearest cross, but hardly one that this many do not.
_GRAPH_NEIGHBOURS = 20
# A column's rounding matters once its step is wider than this share of the windows.
_DENSEST = 0.05
# The neighbours' share in a level. More lowers the variance, and fills in narrow valleys.
_SMOOTHING = 0.7
# The wide dimension is estimated around this many rows, out to this multiple of k.
_SAMPLED_ROWS, _WIDE = 200, 4
# Of two saddles at one level, the shorter is lower by this share of the logs of their lengths;
# on a grid, the one that leads farther down.
_TIE_BREAK = 1e-9
# What stands in for a distance of 0, and a bound that only its log lies under.
_TINY, _LOG_OF_ZERO = 1e-300, -690


class IntrinsicDimension(NamedTuple):
    """The dimension that the growth of the j-th neighbour's distance with j implies."""

    # At the scale of k rows, and at a few times that. A thin shape has less of the second.
    dimension: float
    wide_dimension: float
    # How unevenly the rows are spaced: 1 for a random sample, and less toward a grid.
    irregularity: float


class BasinGraph(NamedTuple):
    """The basins of a set of rows as nodes, and the saddles between them as edges."""

    modes: np.ndarray  # One for each basin.
    basins: np.ndarray  # Each row's.
    peak_levels: np.ndarray  # The level of each basin's peak density.
    # The edges of the minimum spanning forest, lowest first: (saddles, 2) basins.
    saddles: np.ndarray
    saddle_levels: np.ndarray
    intrinsic: IntrinsicDimension


class _Neighbourhoods(NamedTuple):
    """For each of some places: its nearest rows, the logs of their distances, and r."""

    neighbours: np.ndarray
    logs: np.ndarray
    rms_radii: np.ndarray


def check_graph_size(rows: int, k: int) -> None:
    """Refuse a `k` at which the neighbours of all rows cannot be held."""
    need = f"k is {k:,}, and that many neighbours for each of {rows:,} rows"
    check_size(4 * rows * k, need, "Pass a smaller k, or fit a sample and predict the rest.")


def basin_graph(
    index: NeighbourIndex,
    ends: np.ndarray,
    k: int,
    bandwidth: float | None,
    units: np.ndarray | None,
) -> BasinGraph:
    """Return the basins of the rows of `index`, which were shifted to `ends`.

    `units` are those of `Density.units`.
    """
    around_rows = _neighbourhoods(index, index.rows, k)
    narrowest = _narrowest(around_rows)
    radius = _SAME_KNN * narrowest if bandwidth is None else _SAME_SMOOTH * bandwidth
    modes = _radius_net(index.over(ends[np.sort(distinct(ends)[0])]), radius)
    basins = nearest_mode(index.over(modes), ends)

    if units is not None:
        rows = dequantised(index.rows, units, np.quantile(around_rows.rms_radii, _DENSEST))
        if rows is not None and len(distinct(index.rows)[0]) > _GRAPH_NEIGHBOURS:
            index = index.over(rows)
            around_rows = _neighbourhoods(index, rows, k)
            narrowest = _narrowest(around_rows)

    # Modes are places too. A lone row in the tail can climb to a mode of its own deep in a
    # cluster, and only that mode's neighbours show that no valley surrounds it.
    around_modes = _neighbourhoods(index, modes, k)
    places = _Neighbourhoods(*map(np.concatenate, zip(around_rows, around_modes, strict=True)))
    intrinsic = _intrinsic_dimension(index, around_rows.logs, k)
    links, multiplicities = places, np.ones(1)
    firsts, copies = distinct(index.rows)
    counts = np.bincount(copies)[copies]
    if len(firsts) > _GRAPH_NEIGHBOURS and 2 * counts.max() > k:
        # On a grid, it is copies that tell of density, and they must not hide the next rows.
        links, narrowest = _grid_links(index, firsts, np.concatenate([index.rows, modes]))
        is_row = places.logs[:, 0] < _LOG_OF_ZERO
        multiplicities = 2 / k * counts[places.neighbours[:, 0]] * is_row
        intrinsic = intrinsic._replace(irregularity=1)
    raw = np.log(np.maximum(places.rms_radii, narrowest))
    raw -= np.log(np.maximum(multiplicities, 1)) / intrinsic.dimension
    levels = raw + _SMOOTHING * (sum(raw[each] for each in places.neighbours.T[:k]) / k - raw)
    owners = np.concatenate([basins, np.arange(len(modes))])
    peak_levels = np.full(len(modes), np.inf)
    np.minimum.at(peak_levels, owners, levels)
    saddles, saddle_levels = _saddle_forest(links, owners, levels)
    return BasinGraph(modes, basins, peak_levels, saddles, saddle_levels, intrinsic)


def nearest_mode(modes: NeighbourIndex, ends: np.ndarray) -> np.ndarray:
    """Return the basin of each shifted point."""
    return modes.nearest(ends, 1)[1][:, 0]


def _neighbourhoods(index: NeighbourIndex, places: np.ndarray, k: int) -> _Neighbourhoods:
    """Find the nearest rows of each place, once for equal places."""
    (firsts, copies), count = distinct(places), min(max(k, _GRAPH_NEIGHBOURS), len(index.rows))
    # In the order given, in which near places tend to follow each other.
    order, parts = np.argsort(firsts), []
    for block in np.array_split(places[firsts[order]], 1 + len(firsts) * count // _BLOCK_ENTRIES):
        distances, neighbours = index.nearest(block, count)
        logs = np.log(np.maximum(distances, _TINY)).astype(np.float32)
        rms_radii = np.sqrt(np.square(distances[:, :k]).mean(axis=1))
        parts.append((neighbours.astype(np.int32), logs, rms_radii))
    source = np.argsort(order)[copies]
    return _Neighbourhoods(*(np.concatenate(each)[source] for each in zip(*parts, strict=True)))


def _grid_links(
    index: NeighbourIndex, firsts: np.ndarray, places: np.ndarray
) -> tuple[_Neighbourhoods, float]:
    """Return the neighbourhoods among distinct rows, and the grid's step, which is no gap."""
    links = _neighbourhoods(index.over(index.rows[firsts]), places, _GRAPH_NEIGHBOURS)
    step = links.logs[firsts].min(where=links.logs[firsts] > _LOG_OF_ZERO, initial=np.inf)
    logs = np.where(links.logs < step + _SAME_KNN, _LOG_OF_ZERO, links.logs)
    return links._replace(neighbours=firsts[links.neighbours], logs=logs), math.exp(step)


def _narrowest(around: _Neighbourhoods) -> float:
    """Return the least r that means anything. In rounded data, one step of the grid."""
    if not around.rms_radii.any():
        return _TINY
    step = math.exp(around.logs.min(where=around.logs > _LOG_OF_ZERO, initial=np.inf))
    return max(around.rms_radii[around.rms_radii > 0].min(), step)


def _intrinsic_dimension(index: NeighbourIndex, logs: np.ndarray, k: int) -> IntrinsicDimension:
    """In d dimensions, d times the log distance to the j-th other row has mean ψ(j) + constant."""
    rows, far, near = len(logs), k - 1, (k - 1) // 2
    growths = (logs[:, far] - logs[:, near])[logs[:, near] > _LOG_OF_ZERO]
    if not near or not growths.any():
        return IntrinsicDimension(1.0, 1.0, 1.0)
    expected = digamma(far) - digamma(near)
    dimension = min(expected / growths.mean(), index.columns)
    random = math.sqrt(polygamma(1, near) - polygamma(1, far)) / expected
    # With a margin for its own error, so that a random sample seldom passes for an even one.
    irregularity = min(growths.std() / growths.mean() / random + rows**-0.5, 1)

    distances, _ = index.nearest(index.rows[:: max(rows // _SAMPLED_ROWS, 1)], min(_WIDE * k, rows))
    distances = distances[distances[:, far] > 0]
    wide = np.median(np.log(distances[:, -1] / distances[:, far])) if len(distances) else 0
    expected = digamma(distances.shape[1] - 1) - digamma(far)
    return IntrinsicDimension(
        dimension, min(expected / wide, dimension) if wide else dimension, irregularity
    )


def _radius_net(ends: NeighbourIndex, radius: float) -> np.ndarray:
    """Return some of the rows of `ends`, so that each of the rest lies within `radius` of one."""
    chosen = ends.nearest(ends.rows, min(len(ends.rows), 2))[0][:, -1] > radius
    covered = chosen.copy()
    for row in np.flatnonzero(~chosen).tolist():
        if not covered[row]:
            covered[ends.around(row, radius)] = chosen[row] = True
    return ends.rows[chosen]


def _saddle_forest(
    around: _Neighbourhoods, owners: np.ndarray, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a minimum spanning forest of the basins, as pairs and their levels."""
    count, places, neighbours = owners.max() + 1, np.arange(len(owners)), around.neighbours
    pairs, saddle_levels = np.empty(0, np.int64), np.empty(0)
    for block in np.array_split(places, 1 + neighbours.size // _BLOCK_ENTRIES):
        row, column = np.nonzero(owners[block, None] != owners[neighbours[block]])
        here = block[row]
        there, logs = neighbours[here, column], around.logs[here, column].astype(np.float64)
        crossings = np.maximum(np.maximum(levels[here], levels[there]), logs)
        crossed, which = np.unique(owners[here] * count + owners[there], return_inverse=True)
        lowest = np.full(len(crossed), np.inf)
        feet = logs + np.minimum(levels[here], levels[there]) * (logs == _LOG_OF_ZERO)
        np.minimum.at(lowest, which, crossings * (1 - _TIE_BREAK) + feet * _TIE_BREAK)
        pairs = np.concatenate([pairs, crossed])
        saddle_levels = np.concatenate([saddle_levels, lowest])
    order = np.argsort(saddle_levels, kind="stable")
    # Ranks stand in for levels, since SciPy reads a weight of 0 as no edge.
    pairs, ranks = np.unique(pairs[order], return_index=True)
    ends = tuple(np.array(np.divmod(pairs, count), np.int32))
    forest = minimum_spanning_tree(coo_array((ranks + 1.0, ends), (count, count))).tocoo()
    rising = np.argsort(forest.data)
    saddles = np.column_stack([forest.row, forest.col])[rising]
    return saddles, saddle_levels[order][forest.data[rising].astype(int) - 1]
