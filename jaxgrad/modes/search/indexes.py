"""k-nearest-neighbour indexes on the host, which return the rows themselves.

The compiled searches only sum over neighbours. The host driver and the clustering must name them,
by SciPy's k-d tree, by matrix products or by brute force. Queries run in blocks on all cores, and
once for equal points.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxgrad.data.padding import power_of_two
from jaxgrad.metrics.space import EUCLIDEAN, Chart, Geometry, suits_tree
from jaxgrad.modes.search import neighbour_graph
from jaxgrad.runtime import backend
from jaxgrad.runtime.threads import ahead, serial_blas_map

# Arithmetic in one block: Ctrl-C leaves the blocks that have begun to finish.
_BLOCK_COST = 1 << 28
# A float64 distance, and its copy in a partial sort.
_PAIR_BYTES = 16
# Rows beyond the k nearest that products name, and the rows that place their centre.
_SPARE, _SAMPLED_ROWS = 4, 255
# In units of a typical row's length. A row beyond it may overflow float32's products.
_FARTHEST = 1e12


class NeighbourIndex(Protocol):
    """Some rows, ready to be searched."""

    @property
    def rows(self) -> np.ndarray: ...

    def over(self, rows: np.ndarray) -> "NeighbourIndex":
        """Return the index of other rows, under the same metric."""

    def nearest(self, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances from each place to its k nearest rows, rising, and those rows."""

    def others(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the same for each of the rows, among the other rows."""

    def around(self, row: int, radius: float) -> np.ndarray:
        """Return the rows within `radius` of one of them."""


class TreeIndex:
    """SciPy's k-d tree, over rows that a chart places."""

    def __init__(self, rows: np.ndarray, chart: Chart) -> None:
        from scipy.spatial import cKDTree

        self.rows, self.chart = rows, chart
        self.tree = cKDTree(chart.place(rows), balanced_tree=False)

    def over(self, rows: np.ndarray) -> NeighbourIndex:
        return TreeIndex(rows, self.chart)

    def nearest(
        self, places: np.ndarray, k: int, threads: int = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        ranks = np.arange(1, k + 1)
        return self.tree.query(self.chart.place(places), ranks, p=self.chart.power, workers=threads)

    def others(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        # In the tree's own order, each query finds its rows in the cache.
        order = self.tree.indices
        distances, neighbours = _without_self(order, *self.nearest(self.rows[order], k + 1))
        back = np.argsort(order)
        return distances.take(back, axis=0), neighbours.take(back, axis=0)

    def around(self, row: int, radius: float) -> np.ndarray:
        return np.array(self.tree.query_ball_point(self.tree.data[row], radius, self.chart.power))


class ProductIndex:
    """Euclidean rows in many columns. Matrix products name candidates, and differences rank them.

    The products are those of `products`, in float32 unless their error could hide a neighbour.
    """

    def __init__(self, rows: np.ndarray) -> None:
        self.rows, sample = rows, rows[:: 1 + len(rows) // _SAMPLED_ROWS].astype(np.float64)
        self.centre = np.median(sample, axis=0).astype(rows.dtype)
        self.unit = float(np.median(np.abs(sample - self.centre).max(axis=1))) or 1.0
        self._centred: dict[type, tuple[np.ndarray, np.ndarray]] = {}

    def over(self, rows: np.ndarray) -> NeighbourIndex:
        return ProductIndex(rows)

    def nearest(
        self, places: np.ndarray, k: int, threads: int = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        size = block_points(len(self.rows), 1)

        def search(first: int) -> tuple[np.ndarray, np.ndarray]:
            block = places[first : first + size]
            lengths, found, is_sure = self._search(block, k, np.float32)
            if not is_sure.all():
                lengths[~is_sure], found[~is_sure], _ = self._search(block[~is_sure], k, np.float64)
            return lengths, found

        firsts = range(0, len(places), size)
        parts = map(search, firsts) if threads == 1 else serial_blas_map(search, firsts)
        lengths, found = map(np.concatenate, zip(*parts, strict=True))
        return lengths, found

    def others(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        (centred, squares), rows = self._points(np.float32), np.arange(len(self.rows))
        if not neighbour_graph.suits(len(rows), k) or squares.max() >= _FARTHEST**2:
            return _without_self(rows, *self.nearest(self.rows, k + 1))
        squares, neighbours, is_left = neighbour_graph.nearest_others(centred, k)
        distances = np.sqrt(squares, dtype=np.float64) * self.unit
        if is_left.any():
            found = self.nearest(self.rows[is_left], k + 1)
            distances[is_left], neighbours[is_left] = _without_self(rows[is_left], *found)
        return distances, neighbours

    def around(self, row: int, radius: float) -> np.ndarray:
        return np.flatnonzero(np.linalg.norm(self.rows - self.rows[row], axis=1) <= radius)

    def _points(
        self, dtype: type, places: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `places`, or all the rows, about the centre; and their squared lengths."""
        if places is None:
            if dtype not in self._centred:
                self._centred[dtype] = self._points(dtype, self.rows)
            return self._centred[dtype]
        with np.errstate(over="ignore"):
            points = np.subtract(places, self.centre, dtype=np.result_type(places, dtype))
            points /= self.unit
        if dtype is np.float32:
            points = points.clip(-_FARTHEST, _FARTHEST, out=points).astype(dtype, copy=False)
        return points, np.einsum("ij,ij->i", points, points)

    def _search(self, places: np.ndarray, k: int, dtype: type) -> tuple[np.ndarray, ...]:
        (rows, squares), (points, own) = self._points(dtype), self._points(dtype, places)
        scores = (-2 * points) @ rows.T
        scores += squares
        scores, found = least(scores, min(k + _SPARE, len(rows)))
        offsets = np.subtract(self.rows[found], places[:, None], dtype=np.float64)
        lengths, order = least(np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets)), k)
        edge = lengths[:, -1] / self.unit
        error = (rows.shape[1] + 8) * np.finfo(dtype).eps * np.square(2 * np.sqrt(own) + edge)
        is_sure = (scores[:, -1] + own > edge * edge + error) | (edge == 0)
        return lengths, np.take_along_axis(found, order, 1), is_sure


def vector_index(rows: np.ndarray) -> NeighbourIndex:
    """Return an index of `rows` under the Euclidean distance."""
    return TreeIndex(rows, EUCLIDEAN) if suits_tree(*rows.shape) else ProductIndex(rows)


def embedded_index(
    points: np.ndarray, geometry: Geometry, devices: Sequence[jax.Device]
) -> NeighbourIndex:
    """Return an index of `points` that `geometry.embedding` has placed; of rows, if it has none."""
    if geometry.embedding and geometry.embedding.power == 2:
        return vector_index(points)
    if geometry.chart:
        return TreeIndex(points, geometry.chart)
    return PairIndex(points, geometry, devices)


class PairIndex(NamedTuple):
    """Rows under any metric, which measures every pair. The `devices` take turns at that."""

    rows: np.ndarray
    geometry: Geometry
    devices: Sequence[jax.Device]

    def over(self, rows: np.ndarray) -> NeighbourIndex:
        return self._replace(rows=rows)

    def nearest(self, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        lengths, found = self.each(lambda block, distances: least(distances, k), places)
        return lengths, found

    def others(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        return _without_self(np.arange(len(self.rows)), *self.nearest(self.rows, k + 1))

    def around(self, row: int, radius: float) -> np.ndarray:
        return np.flatnonzero(self.geometry.distances(self.rows[[row]], self.rows)[0] <= radius)

    def each(
        self, work: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]], places: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return the arrays `work(places, distances)`, given the distances to every row."""
        return in_blocks(
            lambda block: work(block, self.geometry.distances(block, self.rows)),
            places,
            block_points(len(self.rows), self.geometry.cost),
            self.devices,
            self.geometry.threads,
        )


def _without_self(
    rows: np.ndarray, distances: np.ndarray, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Drop each of `rows` from its own neighbours. It is the first, unless another is as near."""
    odd = np.flatnonzero(neighbours[:, 0] != rows)
    order = np.argsort(neighbours[odd] != rows[odd, None], axis=1, kind="stable")
    for table in distances, neighbours:
        table[odd] = np.take_along_axis(table[odd], order, axis=1)
    return distances[:, 1:], neighbours[:, 1:].astype(np.int32)


def block_points(rows: int, cost: int) -> int:
    """Return how many points to measure at once against `rows` rows, at `cost` for each pair."""
    tuning = backend.shift_tuning()
    affordable = min(_BLOCK_COST // cost, tuning.distance_bytes // _PAIR_BYTES) // rows
    return min(power_of_two(affordable + 1), tuning.block_points)


def in_blocks(
    work: Callable[[np.ndarray], tuple[np.ndarray, ...]],
    points: np.ndarray,
    size: int,
    devices: Sequence[jax.Device] = (),
    threads: int | None = None,
) -> tuple[np.ndarray, ...]:
    """Return the arrays `work(points)`. The `devices` take turns at blocks of `size` points."""
    firsts, copies = distinct(points)
    blocks = (points[firsts[first : first + size]] for first in range(0, len(firsts), size))

    def run(task: tuple[np.ndarray, jax.Device]) -> tuple[np.ndarray, ...]:
        with jax.default_device(task[1]):
            return work(task[0])

    tasks = zip(blocks, itertools.cycle(devices or [backend.default_device()]))
    threads = min(threads or backend.cores(), backend.cores(), -(-len(firsts) // size))
    parts = ahead(run, tasks, threads) if threads > 1 else map(run, tasks)
    return tuple(np.concatenate(each)[copies] for each in zip(*parts, strict=True))


def least(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the k least of each row of `values`, rising, and their places."""
    places = values.argpartition(k - 1, axis=1)[:, :k]
    places = np.take_along_axis(places, np.take_along_axis(values, places, 1).argsort(), 1)
    return np.take_along_axis(values, places, 1), places


def distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the place of one point for each value, and which of those each point equals."""
    return np.unique(keys(points), return_index=True, return_inverse=True)[1:]


def keys(points: np.ndarray) -> np.ndarray:
    """Return one sortable value for each point: its bytes, or an object's identity."""
    if points.dtype == object:
        return np.fromiter(map(id, points), np.uint64, len(points))
    # Rounding leaves both 0.0 and -0.0, which adding zero makes the same.
    flat = np.ascontiguousarray(points + points.dtype.type(0)).reshape(len(points), -1)
    return flat.view(np.dtype((np.void, flat[0].nbytes)))[:, 0]
