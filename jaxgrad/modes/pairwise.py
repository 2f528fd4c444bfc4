"""The density under any metric: blocks of points are measured against every reference row.

The metric's own programs measure. Kernels then weigh on the host, where a window may have any size,
so an average reads only the rows inside it and no pairing of kernel and metric is compiled.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad import backend
from jaxgrad.data.chunks import power_of_two
from jaxgrad.data.rows import ahead
from jaxgrad.metrics.space import Geometry
from jaxgrad.modes import loop
from jaxgrad.modes.arguments import Options
from jaxgrad.modes.density import Units, make_kernel, make_tolerance
from jaxgrad.modes.kernels import Kernel
from jaxgrad.reporting import progress_bar

# Arithmetic in one block: Ctrl-C leaves the blocks that have begun to finish.
_BLOCK_COST = 1 << 28
_UNSCALED = Units(np.dtype(np.float64), 0)


class PairwiseDensity(NamedTuple):
    """Reference rows on the host, and the metric's operations on them."""

    reference: np.ndarray
    geometry: Geometry
    # They take turns at the blocks.
    devices: Sequence[jax.Device]

    def climb(
        self, points: np.ndarray, weights: np.ndarray | None, options: Options
    ) -> tuple[loop.Climb, np.ndarray | None]:
        with jax.enable_x64(True):
            kernel = make_kernel(options, self, weights, _UNSCALED)
        tolerance = make_tolerance(options, _UNSCALED, self.geometry.tolerance)
        points = np.asarray(points, self.reference.dtype)
        climb, path = loop.start(points, np.ones(len(points), bool), np.float64), [points]
        with progress_bar(options.progress, len(points), "point") as report:
            while climb.moving.any() and climb.steps.max() < options.max_steps:
                climb = loop.sweep(climb, _Average(self, weights), kernel, tolerance)
                path += [climb.position] * options.trace
                report(int((~climb.moving).sum()))
        return climb._replace(radius=climb.radius**0.5), np.stack(path) if options.trace else None

    def radii(self, k: int) -> np.ndarray:
        return self.nearest(self.reference, k)[0][:, -1]

    def without_copies(self) -> "PairwiseDensity":
        def first_copy(block: np.ndarray) -> tuple[np.ndarray]:
            return (self.geometry.distances(block, self.reference).argmin(axis=1),)

        (firsts,) = self.in_blocks(first_copy, self.reference)
        return self._replace(reference=self.reference[np.unique(firsts)])

    def nearest(self, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances from each point to its k nearest rows, rising, and those rows."""

        def find(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            distances = self.geometry.distances(block, self.reference)
            rows = distances.argpartition(k - 1, axis=1)[:, :k]
            rows = np.take_along_axis(rows, np.take_along_axis(distances, rows, 1).argsort(), 1)
            return np.take_along_axis(distances, rows, 1), rows

        return self.in_blocks(find, points)

    def in_blocks(self, work: Callable[[np.ndarray], tuple[Any, ...]], points: np.ndarray) -> Any:
        """Return the arrays `work(points)`, found a block at a time and once for equal points."""
        tuning, rows = backend.shift_tuning(), len(self.reference)
        affordable = min(_BLOCK_COST // self.geometry.cost, tuning.distance_bytes // 16) // rows
        size = min(power_of_two(affordable + 1), tuning.block_points)
        firsts, copies = distinct(points)
        blocks = (points[firsts[first : first + size]] for first in range(0, len(firsts), size))

        def run(task: tuple[np.ndarray, jax.Device]) -> Any:
            with jax.default_device(task[1]):
                return work(task[0])

        tasks = zip(blocks, itertools.cycle(self.devices))
        threads = min(self.geometry.threads or backend.cores(), backend.cores())
        parts = ahead(run, tasks, threads) if threads > 1 else map(run, tasks)
        return tuple(np.concatenate(each)[copies] for each in zip(*parts, strict=True))


def distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the place of one point for each value, and which of those each point equals."""
    return np.unique(_keys(points), return_index=True, return_inverse=True)[1:]


def _keys(points: np.ndarray) -> np.ndarray:
    """Return one sortable value for each point: its bytes, or an object's identity."""
    if points.dtype == object:
        return np.fromiter(map(id, points), np.uint64, len(points))
    # Rounding leaves both 0.0 and -0.0, which adding zero makes the same.
    flat = np.ascontiguousarray(points + points.dtype.type(0)).reshape(len(points), -1)
    return flat.view(np.dtype((np.void, flat[0].nbytes)))[:, 0]


class _Distances(NamedTuple):
    """A kernel's view of a block of squared distances, shaped (points, rows)."""

    values: np.ndarray

    def nearest(self) -> Any:
        return self.values.min(axis=1, keepdims=True)

    def kth(self, k: Any) -> tuple[Any, Any]:
        least = np.partition(self.values, k - 1, axis=1)[:, :k]
        edge = least[:, -1:]
        tied = np.count_nonzero(self.values == edge, axis=1, keepdims=True)
        return edge, (least == edge).sum(axis=1, keepdims=True) / tied


class _Average(NamedTuple):
    """The mover to the metric's own average."""

    density: PairwiseDensity
    weights: np.ndarray | None

    def step(self, kernel: Kernel, position: Any, radius: Any, moving: Any) -> loop.Step:
        ends, radius, lengths = position.copy(), radius.copy(), np.zeros(len(moving))
        ends[moving], lengths[moving], radius[moving] = self.density.in_blocks(
            lambda block: self._move(kernel, block), position[moving]
        )
        return loop.Step(ends, lengths, lengths, radius)  # type: ignore[arg-type]

    def _move(self, kernel: Kernel, points: np.ndarray) -> tuple[np.ndarray, ...]:
        geometry = self.density.geometry
        distances = np.square(geometry.distances(points, self.density.reference))
        window = kernel.window(_Distances(distances))
        members, real = _listed(distances <= window.reach)
        with jax.enable_x64(True):
            pulls = np.where(real, window.weigh(np.take_along_axis(distances, members, 1)), 0)  # type: ignore
        if self.weights is not None:
            pulls *= self.weights[members]
        totals = pulls.sum(axis=1)
        # A point whose window holds no weight stays. A bad weight is reported through its length.
        ends, lengths = points.copy(), np.where(np.isfinite(totals), 0, np.nan)
        if (pulled := np.isfinite(totals) & (totals > 0)).any():
            shares = pulls[pulled] / totals[pulled, None]
            ends[pulled] = geometry.average(points[pulled], members[pulled], shares)
        if (moved := _keys(ends) != _keys(points)).any():
            lengths[moved] = geometry.paired(points[moved], ends[moved])
        return ends, lengths, np.broadcast_to(window.radius, (len(points), 1))[:, 0]


def _listed(inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns that hold in each row of `inside`, padded; and which are not padding."""
    counts = np.count_nonzero(inside, axis=1)
    real = np.arange(max(counts.max(), 1)) < counts[:, None]
    members = np.zeros(real.shape, int)
    members[real] = np.flatnonzero(inside) % inside.shape[1]
    return members, real
