"""The host driver: mean shift under any metric, in NumPy, a block of points at a time.

    x ← the metric's average of the rows yᵢ, under weights ∝ wᵢ K(d(x, yᵢ))

If the metric has a `Chart`, a k-d tree shortlists the c nearest rows. The shortlist is complete if
the window ends before the c-th of them, and otherwise is tried again with 4c. The last resort, and
the only one without a chart, is brute force. Kernels weigh on the host, where a window may have any
size, so an average reads only the rows inside it and no pairing of kernel and metric is compiled.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data.validation import Table
from jaxgrad.metrics.space import EUCLIDEAN, Geometry
from jaxgrad.modes import loop
from jaxgrad.modes.arguments import Options
from jaxgrad.modes.density import WorkingUnits, default_k, make_kernel, make_tolerance
from jaxgrad.modes.kernels import Kernel
from jaxgrad.modes.search.indexes import (
    NeighbourIndex,
    PairIndex,
    TreeIndex,
    in_blocks,
    keys,
    vector_index,
)
from jaxgrad.reporting import progress_bar

# A shortlist has k rows and these, and grows by this factor for the points that it fails.
_SPARE_ROWS, _GROWTH = 4, 4
# A size of shortlist that is complete for under this share of the points, if they are more than
# a few, is not tried on later steps.
_LEAST_SERVED, _FEW_POINTS = 0.25, 16
# Naming a row through a tree costs as much as measuring this many.
_TREE_COST = 8
# Shortlisted rows in one block: enough that Python's own time does not count.
_LISTED_ROWS = 1 << 14
# A chart's distances may differ from the metric's own by this share.
_CHART_ERROR = 1e-9
_UNSCALED = WorkingUnits(np.dtype(np.float64), 0)


class HostDensity(NamedTuple):
    """Reference rows on the host, and the metric's operations on them."""

    reference: np.ndarray
    geometry: Geometry
    # They take turns at the blocks.
    devices: Sequence[jax.Device]

    def climb(
        self, points: Table, weights: np.ndarray | None, options: Options
    ) -> tuple[loop.ShiftState, np.ndarray | None]:
        with jax.enable_x64(True):
            kernel = make_kernel(options, self, weights, _UNSCALED)
        tolerance = make_tolerance(options, _UNSCALED, self.geometry.tolerance)
        points = np.asarray(points, self.reference.dtype)
        state, path = loop.start(points, np.ones(len(points), bool), np.float64), [points]
        update = _MetricUpdate(self, weights, options.k or default_k(len(self.reference)))
        with progress_bar(options.progress, len(points), "point") as report:
            while state.moving.any() and state.steps.max() < options.max_steps:
                state = loop.iterate(state, update, kernel, tolerance)
                path += [state.position] * options.trace
                report(int((~state.moving).sum()))
        return state._replace(radius=state.radius**0.5), np.stack(path) if options.trace else None

    def index_of(self, rows: np.ndarray) -> NeighbourIndex:
        if self.geometry.chart is EUCLIDEAN:
            return vector_index(rows)
        if self.geometry.chart:
            return TreeIndex(rows, self.geometry.chart)
        return PairIndex(rows, self.geometry, self.devices)

    def radii(self, k: int) -> np.ndarray:
        return self.index_of(self.reference).nearest(self.reference, k)[0][:, -1]

    def without_copies(self) -> "HostDensity":
        _, firsts = self.index_of(self.reference).nearest(self.reference, 1)
        return self._replace(reference=self.reference[np.unique(firsts)])


class _HostDistances(NamedTuple):
    """A `NeighbourQuery` in NumPy, on a block of squared distances shaped (points, rows)."""

    values: np.ndarray

    def nearest(self) -> Any:
        return self.values.min(axis=1, keepdims=True)

    def kth(self, k: Any) -> tuple[Any, Any]:
        least = np.partition(self.values, k - 1, axis=1)[:, :k]
        edge = least[:, -1:]
        tied = np.count_nonzero(self.values == edge, axis=1, keepdims=True)
        return edge, (least == edge).sum(axis=1, keepdims=True) / tied


class _MetricUpdate:
    """The step to the metric's own average. A window is expected to hold about `k` rows."""

    def __init__(self, density: HostDensity, weights: np.ndarray | None, k: int) -> None:
        self.pairs, self.weights = PairIndex(*density), weights
        self.tree, self.counts = density.index_of(density.reference), []
        count = k + _SPARE_ROWS
        while density.geometry.chart and count * _TREE_COST <= len(density.reference):
            self.counts.append(count)
            count *= _GROWTH

    def step(self, kernel: Kernel, position: Any, radius: Any, moving: Any) -> loop.ShiftStep:
        ends, radius, lengths = position.copy(), radius.copy(), np.zeros(len(moving))
        waiting = np.flatnonzero(moving)
        for count in [*self.counts, None]:
            if count:
                move = functools.partial(self._move_by_shortlist, kernel, count)
                found = in_blocks(move, position[waiting], max(_LISTED_ROWS // count, 1))
            else:
                found = self.pairs.each(functools.partial(self._move, kernel), position[waiting])
            ends[waiting], lengths[waiting], radius[waiting], is_complete = found
            if is_complete.all():
                break
            if len(waiting) > _FEW_POINTS and is_complete.mean() < _LEAST_SERVED:
                self.counts.remove(count)  # type: ignore[arg-type]
            waiting = waiting[~is_complete]
        return loop.ShiftStep(ends, lengths, lengths, radius)  # type: ignore[arg-type]

    def _move_by_shortlist(
        self, kernel: Kernel, count: int, points: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        charted, rows = self.tree.nearest(points, count, threads=1)  # type: ignore[call-arg]
        distances = self.pairs.geometry.paired(points[:, None], self.pairs.rows[rows])
        return self._move(kernel, points, distances, rows, charted[:, -1:] * (1 - _CHART_ERROR))

    def _move(
        self,
        kernel: Kernel,
        points: np.ndarray,
        distances: np.ndarray,
        rows: np.ndarray | None = None,
        rest: Any = np.inf,
    ) -> tuple[np.ndarray, ...]:
        """Return the ends, the lengths, the radii, and which windows lay wholly among `rows`.

        Those are all the rows by default. No other row is nearer than `rest`.
        """
        geometry, distances = self.pairs.geometry, np.square(distances)
        window = kernel.window(_HostDistances(distances))
        is_complete = (window.reach < np.square(rest)) | np.full((len(points), 1), rows is None)
        members, real = _listed(distances <= np.where(is_complete, window.reach, -1))
        with jax.enable_x64(True):
            weights = np.where(real, window.weigh(np.take_along_axis(distances, members, 1)), 0)  # type: ignore
        if rows is not None:
            members = np.take_along_axis(rows, members, 1)
        if self.weights is not None:
            weights *= self.weights[members]
        totals = weights.sum(axis=1)
        # A point whose window holds no weight stays. A bad weight is reported through its length.
        ends, lengths = points.copy(), np.where(np.isfinite(totals), 0, np.nan)
        if (has_weight := np.isfinite(totals) & (totals > 0)).any():
            shares = weights[has_weight] / totals[has_weight, None]
            ends[has_weight] = geometry.average(points[has_weight], members[has_weight], shares)
        if (moved := keys(ends) != keys(points)).any():
            lengths[moved] = geometry.paired(points[moved], ends[moved])
        return (
            ends,
            lengths,
            np.broadcast_to(window.radius, is_complete.shape)[:, 0],
            is_complete[:, 0],
        )


def _listed(inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns that hold in each row of `inside`, padded; and which are not padding."""
    counts = np.count_nonzero(inside, axis=1)
    real = np.arange(max(counts.max(), 1)) < counts[:, None]
    members = np.zeros(real.shape, int)
    members[real] = np.flatnonzero(inside) % inside.shape[1]
    return members, real
