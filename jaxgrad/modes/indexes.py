"""Name a place's nearest rows. A shift never needs them by name, but finding its basins does."""

import math
from typing import Any, Protocol

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.distance import pdist, squareform

from jaxgrad import backend
from jaxgrad.metrics.space import Geometry
from jaxgrad.modes.density import Density
from jaxgrad.modes.pairwise import PairwiseDensity

# In more columns than this, a tree finds many neighbours more slowly than products do.
_TREE_COLUMNS = 12


class Index(Protocol):
    """Some rows, ready to be searched."""

    rows: np.ndarray
    # The most dimensions that they can have.
    columns: float

    def over(self, rows: np.ndarray) -> "Index":
        """Return the index of other rows, under the same metric."""

    def nearest(self, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances from each place to its k nearest rows, rising, and those rows."""

    def around(self, row: int, radius: float) -> Any:
        """Return the rows within `radius` of one of them."""

    def separations(self) -> np.ndarray:
        """Return the distances between all pairs of rows, in SciPy's condensed form."""


def index_of(density: Density, rows: np.ndarray) -> Index:
    """Return the index of `rows` under a density's metric. On a sphere it measures chords."""
    if isinstance(density, PairwiseDensity):
        return _PairIndex(density._replace(reference=rows))
    return _VectorIndex(rows)


class _VectorIndex:
    def __init__(self, rows: np.ndarray) -> None:
        self.rows = np.asarray(rows, np.float64)
        self.columns: float = rows.shape[1]
        self.tree = cKDTree(self.rows)

    def over(self, rows: np.ndarray) -> Index:
        return _VectorIndex(rows)

    def nearest(self, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        # One nearest row is only asked for where it is very near, and then a tree skips the rest.
        if k == 1 or self.columns <= _TREE_COLUMNS:
            return self.tree.query(places, range(1, k + 1), workers=-1)
        centre = np.median(self.rows[:: 1 + len(self.rows) // 1000], axis=0)
        centred = self.rows - centre
        extended = np.column_stack([-2 * centred, np.square(centred).sum(axis=1)]).T.copy()

        def scores(block: np.ndarray, _: np.ndarray) -> np.ndarray:
            return np.column_stack([block - centre, np.ones(len(block))]) @ extended

        ranking = Geometry(scores, None, None, 1)  # type: ignore[arg-type]
        _, found = PairwiseDensity(self.rows, ranking, [backend.default_device()]).nearest(
            places, k
        )
        # Products rank well, but lose the digits of a short distance.
        lengths = [np.linalg.norm(self.rows[each] - places, axis=1) for each in found.T]
        return np.sort(np.column_stack(lengths), axis=1), found

    def around(self, row: int, radius: float) -> Any:
        return self.tree.query_ball_point(self.rows[row], radius)

    def separations(self) -> np.ndarray:
        return pdist(self.rows)


class _PairIndex:
    columns = math.inf

    def __init__(self, density: PairwiseDensity) -> None:
        self.density, self.rows = density, density.reference

    def over(self, rows: np.ndarray) -> Index:
        return _PairIndex(self.density._replace(reference=rows))

    def nearest(self, places: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        return self.density.nearest(places, k)

    def around(self, row: int, radius: float) -> Any:
        return self.density.geometry.distances(self.rows[[row]], self.rows)[0] <= radius

    def separations(self) -> np.ndarray:
        return squareform(self.density.geometry.distances(self.rows, self.rows), checks=False)
