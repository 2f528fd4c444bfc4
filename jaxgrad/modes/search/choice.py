"""Choose the compiled driver's search from the data, the kernel and the device, and build it.

few columns for the rows    `kd_tree` on a CPU; `warp_walk` on a Hopper GPU
otherwise, knn              a shortlist from `pivots` (CPU), `tensor_screen` (Hopper) or
                            plain `products`, ranked by `brute_force`
otherwise, a bandwidth      `products`; `brute_force` for a float32 kernel that may jump
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeGuard

import numpy as np
from jax import Array

from jaxgrad.data.padding import padded, power_of_two, round_up
from jaxgrad.data.validation import Table
from jaxgrad.metrics.euclidean import FAR, Position
from jaxgrad.metrics.space import suits_tree
from jaxgrad.modes.kernels import (
    CustomKernel,
    FlatKernel,
    Kernel,
    KnnKernel,
    Profile,
    SphericalKernel,
)
from jaxgrad.modes.search import kd_tree, pivots
from jaxgrad.modes.search.brute_force import GROUP, BruteForceSearch, chunk_rows
from jaxgrad.modes.search.products import ProductSearch, ShortlistSearch, centred
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import host_or_device

# Row counts are padded to a few sizes, which share their compiled programs. This is the least.
_FEWEST_ROWS = 512
# Padding costs a brute-force search time, so it has this many sizes between two powers of two.
_PADDED_SIZES = 8
# A shortlist has a quarter more rows than k, and at least these: room for ties and for rounding.
_LEAST_SPARE = 12
# The widest data on which a card has confirmed the Pallas kernels.
_CHECKED_COLUMNS = 64


class NeighbourSearch(Protocol):
    """A pytree that holds the reference."""

    def mean_shift(
        self, kernel: Kernel, points: Position, radius: Array, moving: Array
    ) -> tuple[Array, Array]:
        """Return the mean shift vector m(x) of each point, and its window's radius.

        Radii are squared; `radius` is the last step's, or negative. Points that are not `moving`
        cost nothing, and get a vector of zero.
        """


def prepare(
    reference: Table, weights: np.ndarray | None, kernel: Kernel
) -> tuple[NeighbourSearch, Table | None]:
    """Return a search of `reference`, and the rows' spatial order if the search gains from one."""
    tuning, tree_search = backend.shift_tuning(), _tree_search(reference, weights, kernel)
    if tree_search is None or not suits_tree(*reference.shape):
        if tree_search is kd_tree.TreeSearch and _suits_pivots(kernel, reference):
            return _pivot_search(np.asarray(reference), weights, kernel)
        return _all_pairs_search(reference, weights, kernel), None
    order = spatial_order(reference, reference)
    strips = 1 if isinstance(kernel, KnnKernel) else tuning.wide_strips
    built = kd_tree.build(*_padded(reference, weights, len(order)), order, strips)
    return tree_search(built), order


def gains_from_float64(kernel: str | Profile, reference: Table) -> bool:
    """Whether to widen float32: at a sharp edge, float64 products beat float32 differences."""
    return kernel not in ("knn", "gaussian", "sigmoid") and not suits_tree(*reference.shape)


def spatial_order(rows: Table, reference: Table) -> Table:
    """Return a permutation that puts near rows together. It may end with indices of padding."""
    if not suits_tree(*reference.shape):
        return pivots.voronoi_cells(np.asarray(rows)).order
    return kd_tree.spatial_order(_with_far_rows(rows, max(power_of_two(len(rows)), _FEWEST_ROWS)))


def _suits_pivots(kernel: Kernel, reference: Table) -> TypeGuard[KnnKernel]:
    return isinstance(kernel, KnnKernel) and _least_rows(reference) == pivots.TILE


def _tree_search(
    reference: Table, weights: np.ndarray | None, kernel: Kernel
) -> Callable[[kd_tree.KdTree], NeighbourSearch] | None:
    """Return the search that walks a tree on this device, if there is one."""
    if backend.on_cpu():
        return kd_tree.TreeSearch
    # Pallas lowers only some operations, so a user's function stays with XLA.
    is_lowered = not isinstance(kernel, CustomKernel | SphericalKernel)
    if _may_fuse(reference, weights, kernel) and is_lowered:
        from jaxgrad.modes.search.warp_walk import WarpSearch

        return WarpSearch
    return None


def _all_pairs_search(
    reference: Table, weights: np.ndarray | None, kernel: Kernel
) -> NeighbourSearch:
    count, columns = reference.shape
    rows, weights = _padded(reference, weights, _padded_size(count, _least_rows(reference)))
    plain = kernel.kernel if isinstance(kernel, SphericalKernel) else kernel
    if isinstance(plain, FlatKernel | CustomKernel) and rows.dtype == np.float32:
        # Rounded products would move rows across a sharp edge.
        return BruteForceSearch(rows, weights, 0)
    if not isinstance(kernel, KnnKernel):
        return ProductSearch(BruteForceSearch(rows, weights, 0), centred(rows, rows.dtype))
    keep = min(_candidates(kernel), len(rows))
    brute_force = BruteForceSearch(rows, weights, keep)
    if _may_fuse(reference, weights, kernel):
        from jaxgrad.modes.search import tensor_screen

        if tensor_screen.suits(len(rows), columns, keep):
            return ShortlistSearch(brute_force, tensor_screen.split_rows(rows))
    return ShortlistSearch(brute_force, centred(rows, np.dtype(np.float32)))


def _pivot_search(
    reference: np.ndarray, weights: np.ndarray | None, kernel: KnnKernel
) -> tuple[NeighbourSearch, Table]:
    cells, keep = pivots.voronoi_cells(reference), _candidates(kernel) + pivots.SPARE
    masses = None if weights is None else weights[cells.order]
    # A shortlist ends in padding, so there must be some.
    rows, masses = _padded(
        reference[cells.order], masses, _padded_size(max(len(reference) + 1, keep), pivots.TILE)
    )
    screen = pivots.pivot_screen(rows, cells)
    return ShortlistSearch(BruteForceSearch(rows, masses, keep), screen), cells.order


def _padded_size(rows: int, unit: int) -> int:
    return round_up(rows, max(power_of_two(rows) // (2 * _PADDED_SIZES), unit))


def _least_rows(reference: Table) -> int:
    """Return the unit to pad to: a tile, unless the rows are few and wide."""
    share = power_of_two(len(reference)) // _PADDED_SIZES
    return min(max(chunk_rows(reference), share), pivots.TILE)


def _candidates(kernel: KnnKernel) -> int:
    return round_up(int(kernel.k) + max(int(kernel.k) // 4, _LEAST_SPARE), GROUP)


def _may_fuse(reference: Table, weights: np.ndarray | None, kernel: Kernel) -> bool:
    """Whether to use a Pallas kernel. By default only in the form that a card has confirmed."""
    plain = reference.dtype == np.float32 and weights is None
    checked = plain and isinstance(kernel, KnnKernel) and reference.shape[1] <= _CHECKED_COLUMNS
    return backend.has_fused_kernels() if checked else backend.has_unchecked_kernels()


def _padded(rows: Table, weights: np.ndarray | None, count: int) -> tuple[Any, Any]:
    return _with_far_rows(rows, count), None if weights is None else padded(weights, count)


@host_or_device("count")
def _with_far_rows(rows: Table, count: int) -> Table:
    widths = (0, count - len(rows)), (0, 0)
    return rows.__array_namespace__().pad(rows, widths, constant_values=FAR)
