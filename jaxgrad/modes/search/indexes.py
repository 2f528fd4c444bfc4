"""k-nearest-neighbour indexes on the host, which return the rows themselves.

The compiled searches only sum over neighbours. The host driver and the clustering must name them,
by SciPy's k-d tree, by matrix products or by brute force. Queries run in blocks on all cores, and
once for equal points.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxgrad.data.padding import power_of_two
from jaxgrad.metrics.space import GRAPH_TREE_COLUMNS, Chart, Geometry
from jaxgrad.runtime import backend
from jaxgrad.runtime.threads import ahead

_EUCLIDEAN = Chart(np.asarray, 2)
# Arithmetic in one block: Ctrl-C leaves the blocks that have begun to finish.
_BLOCK_COST = 1 << 28
# A float64 distance, and its copy in a partial sort.
_PAIR_BYTES = 16


class NeighbourIndex(Protocol):
    """Some rows, ready to be searched."""

    @property
    def rows(self) -> np.ndarray: ...

    @property
    def columns(self) -> float:
        """The most dimensions that they can have."""

    def over(self, rows: np.ndarray) -> "NeighbourIndex":
        """Return the index of other rows, under the same metric."""

    def nearest(self, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances from each place to its k nearest rows, rising, and those rows."""

    def around(self, row: int, radius: float) -> list[int] | np.ndarray:
        """Return the rows within `radius` of one of them, as indices or as a mask."""

    def separations(self) -> np.ndarray:
        """Return the distances between all pairs of rows, as a square matrix."""


class TreeIndex:
    """SciPy's k-d tree, over rows that a chart places."""

    columns = math.inf

    def __init__(self, rows: np.ndarray, chart: Chart) -> None:
        from scipy.spatial import cKDTree

        self.rows, self.chart, self.tree = rows, chart, cKDTree(chart.place(rows))

    def over(self, rows: np.ndarray) -> NeighbourIndex:
        return TreeIndex(rows, self.chart)

    def nearest(
        self, places: np.ndarray, k: int, threads: int = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        ranks = np.arange(1, k + 1)
        return self.tree.query(self.chart.place(places), ranks, p=self.chart.power, workers=threads)

    def around(self, row: int, radius: float) -> list[int] | np.ndarray:
        return self.tree.query_ball_point(self.tree.data[row], radius, self.chart.power)

    def separations(self) -> np.ndarray:
        from scipy.spatial.distance import cdist

        return cdist(self.tree.data, self.tree.data, "minkowski", p=self.chart.power)


class VectorIndex(TreeIndex):
    """Rows under the Euclidean distance. In many columns, matrix products rank them."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__(np.asarray(rows, np.float64), _EUCLIDEAN)
        self.columns = rows.shape[1]

    def over(self, rows: np.ndarray) -> NeighbourIndex:
        return VectorIndex(rows)

    def nearest(
        self, places: np.ndarray, k: int, threads: int = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        # One nearest row is only asked for where it is very near, and then a tree skips the rest.
        if k == 1 or self.columns <= GRAPH_TREE_COLUMNS:
            return super().nearest(places, k, threads)
        centre = np.median(self.rows[:: 1 + len(self.rows) // 1000], axis=0)
        centred = self.rows - centre
        extended = np.column_stack([-2 * centred, np.square(centred).sum(axis=1)]).T.copy()

        def rank(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return least(np.column_stack([block - centre, np.ones(len(block))]) @ extended, k)

        _, found = in_blocks(rank, places, block_points(len(self.rows), 1))
        # Products rank well, but lose the digits of a short distance.
        lengths = [np.linalg.norm(self.rows[each] - places, axis=1) for each in found.T]
        return np.sort(np.column_stack(lengths), axis=1), found


class PairIndex(NamedTuple):
    """Rows under any metric, which measures every pair. The `devices` take turns at that."""

    rows: np.ndarray
    geometry: Geometry
    devices: Sequence[jax.Device]
    columns: float = math.inf

    def over(self, rows: np.ndarray) -> NeighbourIndex:
        return self._replace(rows=rows)

    def nearest(self, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        lengths, found = self.each(lambda block, distances: least(distances, k), places)
        return lengths, found

    def around(self, row: int, radius: float) -> list[int] | np.ndarray:
        return self.geometry.distances(self.rows[[row]], self.rows)[0] <= radius

    def separations(self) -> np.ndarray:
        return self.geometry.distances(self.rows, self.rows)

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
