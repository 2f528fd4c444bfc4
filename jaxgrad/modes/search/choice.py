"""Choose the search that suits the data, the kernel and the device, and build it."""

from typing import Protocol

import jax
import numpy as np
from jax import Array

from jaxgrad import backend
from jaxgrad.data.tables import Table
from jaxgrad.metrics.euclidean import FAR, Position
from jaxgrad.modes.arrays import padded, power_of_two, round_up
from jaxgrad.modes.kernels import Custom, Flat, Kernel, Knn
from jaxgrad.modes.search import tree
from jaxgrad.modes.search.dense import GROUP, DenseSearch
from jaxgrad.modes.search.products import ProductSearch, ShortlistSearch, centred
from jaxgrad.modes.search.walk import TreeSearch

# Row counts are padded to a few sizes, which share their compiled programs. This is the least.
_FEWEST_ROWS = 512
# Padding costs a dense search time, so it has this many sizes between two powers of two.
_DENSE_SIZES = 8


class Search(Protocol):
    """A pytree that holds the reference."""

    def pull(
        self, kernel: Kernel, points: Position, radius: Array, moving: Array
    ) -> tuple[Array, Array]:
        """Return the vector from each point to the kernel's average, and its window's radius.

        Radii are squared; `radius` is the last step's, or negative. Points that are not `moving`
        cost nothing, and get a vector of zero.
        """


def prepare(reference: Table, weights: Table | None, kernel: Kernel) -> tuple[Search, Table | None]:
    """Return a search of `reference`, and the rows' spatial order if the search gains from one."""
    on_cpu = backend.default_device().platform == "cpu"
    if reference.shape[1] <= backend.shift_tuning().tree_columns and on_cpu:
        order = spatial_order(reference)
        rows, weights = _padded(reference, weights, len(order))
        built = tree.build(rows[order], None if weights is None else weights[order], 1)
        return jax.device_put(TreeSearch(built)), order
    return jax.device_put(_dense_search(reference, weights, kernel)), None


def spatial_order(rows: Table) -> Table:
    """Return a permutation that puts near rows together. It ends with indices of padding."""
    return tree.spatial_order(padded(rows, max(power_of_two(len(rows)), _FEWEST_ROWS), FAR))


def _dense_search(reference: Table, weights: Table | None, kernel: Kernel) -> Search:
    unit = max(power_of_two(len(reference)) // (2 * _DENSE_SIZES), _FEWEST_ROWS)
    rows, weights = _padded(reference, weights, round_up(len(reference), unit))
    if isinstance(kernel, Flat | Custom):
        # A sharp or unknown edge needs every distance to full precision.
        return DenseSearch(rows, weights, 0)
    if not isinstance(kernel, Knn):
        return ProductSearch(DenseSearch(rows, weights, 0), centred(rows, rows.dtype))
    # The spare candidates leave room for ties, and for the rounding of the products.
    keep = min(round_up(int(kernel.k) + max(int(kernel.k) // 4, 12), GROUP), len(rows))
    return ShortlistSearch(DenseSearch(rows, weights, keep), centred(rows, np.dtype(np.float32)))


def _padded(rows: Table, weights: Table | None, count: int) -> tuple[Array, Array | None]:
    return padded(rows, count, FAR), None if weights is None else padded(weights, count, 0)
