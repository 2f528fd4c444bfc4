"""Name a place's nearest rows. A mean never needs them by name; other averages and basins do."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxgrad.metrics.space import Chart, Geometry
from jaxgrad.modes.blockwise import block_points, in_blocks, least

# In more columns than this, a tree finds many neighbours more slowly than products do.
_TREE_COLUMNS = 12
_EUCLIDEAN = Chart(np.asarray, 2)


class Index(Protocol):
    """Some rows, ready to be searched."""

    @property
    def rows(self) -> np.ndarray: ...

    @property
    def columns(self) -> float:
        """The most dimensions that they can have."""

    def over(self, rows: np.ndarray) -> "Index":
        """Return the index of other rows, under the same metric."""

    def nearest(self, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances from each place to its k nearest rows, rising, and those rows."""

    def around(self, row: int, radius: float) -> Any:
        """Return the rows within `radius` of one of them."""

    def separations(self) -> np.ndarray:
        """Return the distances between all pairs of rows, as a square matrix."""


class TreeIndex:
    """SciPy's k-d tree, over rows that a chart places."""

    columns = math.inf

    def __init__(self, rows: np.ndarray, chart: Chart) -> None:
        from scipy.spatial import cKDTree

        self.rows, self.chart, self.tree = rows, chart, cKDTree(chart.place(rows))

    def over(self, rows: np.ndarray) -> Index:
        return TreeIndex(rows, self.chart)

    def nearest(
        self, places: np.ndarray, k: int, threads: int = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        ranks = np.arange(1, k + 1)
        return self.tree.query(self.chart.place(places), ranks, p=self.chart.power, workers=threads)

    def around(self, row: int, radius: float) -> Any:
        return self.tree.query_ball_point(self.tree.data[row], radius, self.chart.power)

    def separations(self) -> np.ndarray:
        from scipy.spatial.distance import cdist

        return cdist(self.tree.data, self.tree.data, "minkowski", p=self.chart.power)


class VectorIndex(TreeIndex):
    """Rows under the Euclidean distance. In many columns, matrix products rank them."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__(np.asarray(rows, np.float64), _EUCLIDEAN)
        self.columns = rows.shape[1]

    def over(self, rows: np.ndarray) -> Index:
        return VectorIndex(rows)

    def nearest(
        self, places: np.ndarray, k: int, threads: int = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        # One nearest row is only asked for where it is very near, and then a tree skips the rest.
        if k == 1 or self.columns <= _TREE_COLUMNS:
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

    def over(self, rows: np.ndarray) -> Index:
        return self._replace(rows=rows)

    def nearest(self, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        return self.each(lambda block, distances: least(distances, k), places)

    def around(self, row: int, radius: float) -> Any:
        return self.geometry.distances(self.rows[[row]], self.rows)[0] <= radius

    def separations(self) -> np.ndarray:
        return self.geometry.distances(self.rows, self.rows)

    def each(self, work: Any, places: np.ndarray) -> Any:
        """Return the arrays `work(places, distances)`, given the distances to every row."""
        return in_blocks(
            lambda block: work(block, self.geometry.distances(block, self.rows)),
            places,
            block_points(len(self.rows), self.geometry.cost),
            self.devices,
            self.geometry.threads,
        )
