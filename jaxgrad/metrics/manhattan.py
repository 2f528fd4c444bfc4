"""The Manhattan distance Σⱼ |xⱼ - yⱼ|, whose average is the weighted median of each column.

With weights that sum to 1, that is the least value at which the cumulative weight reaches 1/2. It
minimises Σ wᵢ |m - yᵢ|. At exactly 1/2, every m up to the next value with any weight is a minimum
too, and the midpoint is taken.
"""

from typing import Any

import numpy as np
from jax.tree_util import Partial

from jaxgrad.metrics.containers import read_numbers
from jaxgrad.metrics.space import TIED, Chart, Data, Geometry, check_magnitude, suits_tree
from jaxgrad.metrics.tiles import Tiled


class Manhattan:
    """Vectors, or series of one length."""

    def read(self, name: str, given: Any) -> Data:
        data = read_numbers(name, given, series=True)
        # Sums of float32 differences would round, and so break ties between neighbours.
        rows = np.asarray(data.rows, np.float64)
        check_magnitude(name, np.abs(rows).max())
        return data._replace(rows=rows)

    def geometry(self, reference: np.ndarray) -> Geometry:
        def average(points: np.ndarray, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return np.column_stack(
                [weighted_median(column[members], weights) for column in reference.T]
            )

        tiled, columns = Tiled(Partial(_distance)), reference.shape[1]
        embedding = Chart(np.asarray, 1)
        chart = embedding if suits_tree(*reference.shape, has_products=False) else None
        return Geometry(
            tiled.distances, _distance, average, columns, chart=chart, embedding=embedding
        )


def weighted_median(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's weighted median: midway, where two values halve the weight exactly."""
    order = values.argsort(axis=1)
    shares = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)
    middle = np.column_stack([(shares < 0.5 + slack).sum(axis=1) for slack in (-TIED, TIED)])
    return np.take_along_axis(values, np.take_along_axis(order, middle, axis=1), axis=1).mean(1)


def _distance(first: Any, second: Any) -> Any:
    return abs(first - second).sum(axis=-1)
