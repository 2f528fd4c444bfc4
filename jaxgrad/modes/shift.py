"""Mean shift: move each point uphill on the kernel density estimate of fixed reference rows.

With reference rows yᵢ, their weights wᵢ, a kernel K and a bandwidth h, one step is

    x ← x + m(x),    m(x) = Σ wᵢ K(uᵢ) (yᵢ - x) / Σ wᵢ K(uᵢ),    uᵢ = ‖x - yᵢ‖ / h.

The mean shift vector m is a scaled gradient of the density that the shadow kernel G gives:

    f(x) = Σ wᵢ G(uᵢ),    G'(u) = -u K(u),    m(x) = h² ∇f(x) / Σ wᵢ K(uᵢ).

So the fixed points are the stationary points of f, and there is no step length to choose. The rows
never move (the shift is non-blurring), so points are independent of each other. Another metric
replaces the norm by its distance, and the mean by its own average under the same weights.

This file checks the input, chooses the driver (`compiled` for a mean, `host` for any other
average), and returns the result in the caller's own type.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgrad.data.distributed import without_mesh
from jaxgrad.data.validation import Table
from jaxgrad.metrics.choice import MetricLike, open_space
from jaxgrad.metrics.euclidean import Euclidean
from jaxgrad.metrics.space import Data, Space, check_shape
from jaxgrad.metrics.sphere import Sphere
from jaxgrad.modes.arguments import (
    Options,
    check_concrete,
    check_options,
    check_same_columns,
    check_weights,
)
from jaxgrad.modes.compiled import CompiledDensity
from jaxgrad.modes.density import Density
from jaxgrad.modes.host import HostDensity
from jaxgrad.modes.loop import ShiftState
from jaxgrad.reporting import warn_unconverged
from jaxgrad.runtime import backend, memory

# Measured: how many copies of the points and the reference, and of a trace, are alive at once.
_COPIES, _TRACE_COPIES = 4, 3


class Shift(NamedTuple):
    """Where each point ended, and how it got there."""

    # In the type and precision of the input.
    points: Any
    # For each point: the summed length of its moves, their number, and whether it came to rest.
    total_shift: Table
    steps: Table
    converged: Table
    # With `trace=True`, the start and then every step: an array shaped (steps + 1, points, ...)
    # for numbers of one shape, and otherwise a list whose entries are like `points`.
    trace: Any

    def __repr__(self) -> str:
        lines = [f"Shift of {len(self.steps):,} points, {int(self.converged.sum()):,} at rest"]
        lines.append(f"  {'':<12}{'least':>10}{'median':>10}{'most':>10}")
        for name in ("total_shift", "steps"):
            values = np.asarray(getattr(self, name))
            figures = "".join(f"{each(values):>10.4g}" for each in (np.min, np.median, np.max))
            lines.append(f"  {name:<12}{figures}")
        return "\n".join(lines)


def mode_shift(
    points: Any,
    reference: Any = None,
    *,
    kernel: str | Callable[[jax.Array], jax.Array] = "knn",
    k: int | None = None,
    bandwidth: float | None = None,
    metric: MetricLike = "euclidean",
    weights: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    trace: bool = False,
    progress: bool = False,
) -> Shift:
    """Move each point uphill on the density of `reference`, until it rests on a mode.

    Each step replaces a point by the kernel's average of the reference rows. Neighbours are exact.
    In few columns, a smooth kernel's steps may be interpolated, to within half of `tol`.

    Args:
        points: Rows to move: an array, a data frame, or a list of rows, series or objects. It
            is not changed.
        reference: Rows whose density is climbed. They never move. The default is `points`, and
            then a point counts as its own neighbour.
        kernel: `"knn"` averages the k nearest rows; those tied at the k-th distance share the
            weight that is left. With u = distance / bandwidth, `"gaussian"` weighs a row by
            exp(-u²/2), `"flat"` by u ≤ 1 and `"sigmoid"` by sech(u). Or a JAX function of u.
        k: The default is 0.6 times the root of the reference's row count, from 3 to 50.
        bandwidth: For every kernel but `"knn"`. The default is the median distance from a
            reference row to its k-th nearest, or half of that for `"sigmoid"`. That and
            `"gaussian"` are up to three times narrower in many dimensions.
        metric: A distance and its average: `"euclidean"` (mean; columns are never rescaled),
            `"manhattan"` (median), `"cosine"` or `"haversine"` (mean on the sphere), `"hamming"`
            (majority), `"mixed"` or `metrics.Mixed`, `"dtw"` or `metrics.DTW`, a function of two
            points (medoid), or a `metrics.Metric`.
        weights: One for each reference row. They enter the average, not the choice of neighbours.
        tol: A point stops when it moves this far or less. The default is 1e-5 of its window's
            radius for `"knn"` and `"flat"`, and 1e-3 of the bandwidth for the other kernels;
            under DTW, 1e-2.
        max_steps: 1,000 by default. Points still moving then are not `converged`, and raise a
            `ConvergenceWarning` unless `tol` is 0.
        trace: Keep every point's position after every step.
        progress: Show a bar that counts the points at rest.

    >>> mode_shift([[0.0], [1.0], [2.0], [10.0], [11.0], [12.0]], k=3).points
    [[1.0], [1.0], [1.0], [11.0], [11.0], [11.0]]
    """
    check_concrete("points", points)
    check_concrete("reference", reference)
    if reference is None or reference is points:
        space = open_space(metric, "points", points)
        moving = fixed = space.read("points", points)
    else:
        check_same_columns(points, reference)
        space = open_space(metric, "reference", reference)
        moving, fixed = space.read("points", points), space.read("reference", reference)
        check_shape("points", moving.shape, fixed.shape)
    options = check_options(kernel, k, bandwidth, tol, max_steps, len(fixed.rows))
    options = options._replace(trace=bool(trace), progress=bool(progress))
    weights, rows = check_weights(weights, len(fixed.rows)), fixed.rows
    if options.kernel != "knn" and weights is not None and not weights.all():
        # Smooth kernels weigh rows against the nearest, so that one must count for something.
        rows, weights = np.asarray(rows)[weights > 0], weights[weights > 0]

    with on_devices_of(points, reference) as devices:
        density = density_of(space, rows, moving.rows.dtype, devices)
        shift = _as_given(moving, *run_shift(density, moving.rows, weights, options))
    if isinstance(points, jax.Array):
        return _beside(points, shift)
    arrays = {
        name: value for name, value in shift._asdict().items() if isinstance(value, jax.Array)
    }
    return shift._replace(**jax.tree.map(np.array, arrays))


def _as_given(data: Data, state: ShiftState, path: Table | None) -> Shift:
    # The shift from a fill value may pass float32's range.
    with jax.enable_x64(True), np.errstate(over="ignore"):
        trace: Table | list[Any] | None = path
        if path is not None and data.as_array:
            steps = [data.as_array(rows) for rows in path]
            trace = steps[0].__array_namespace__().stack(steps)
        elif path is not None:
            trace = [data.as_given(rows) for rows in path]
        shifts = state.total_shift.astype(data.precision, copy=False)
        return Shift(data.as_given(state.position), shifts, state.steps, ~state.moving, trace)


def _beside(points: jax.Array, shift: Shift) -> Shift:
    """Return `shift` on the devices of `points`, with its rows split as theirs are."""
    whole = each = steps = points.sharding
    if isinstance(whole, NamedSharding):
        each = whole.update(spec=PartitionSpec(*whole.spec[:1]))
        steps = whole.update(spec=PartitionSpec(None, *whole.spec))
    with jax.enable_x64(True):
        return Shift(*map(jax.device_put, shift, (whole, each, each, each, steps)))


def density_of(
    space: Space, reference: Table, points: np.dtype, devices: Sequence[jax.Device]
) -> Density:
    """Return the density of `reference`, for points of the given type."""
    if isinstance(space, Euclidean | Sphere):
        return CompiledDensity(reference, space if isinstance(space, Sphere) else None, devices)
    rows = np.asarray(reference, np.result_type(reference.dtype, points))
    return HostDensity(rows, space.geometry(rows), devices)


def run_shift(
    density: Density, points: Table, weights: np.ndarray | None, options: Options
) -> tuple[ShiftState, Table | None]:
    """Return `density.climb(...)`, after reporting whatever went wrong in it."""
    _check_memory(density.reference, points, options)
    state, path = density.climb(points, weights, options)
    if callable(options.kernel) and np.isnan(state.total_shift).any():
        raise ValueError(
            "kernel returned a weight that is negative, NaN or infinite. It must return a "
            "finite number, 0 or more, for every u from 0 upward."
        )
    if options.tol != 0 and (unsettled := int(state.moving.sum())):
        warn_unconverged(
            f"{unsettled:,} of {len(points):,} points were still moving after "
            f"{options.max_steps:,} steps. Raise max_steps or tol, or pass tol=0 if that many "
            "steps is what you want."
        )
    return state, path


def _check_memory(reference: Table, points: Table, options: Options) -> None:
    needed = _COPIES * (reference.nbytes + points.nbytes)
    work = f"A shift of {len(points):,} points on {len(reference):,} reference rows"
    memory.check_fits(needed, work, "Shift a sample, or the points in parts, or fewer columns.")
    if options.trace and options.tol == 0:  # Otherwise the points may well rest after a few steps.
        memory.check_fits(
            needed + _TRACE_COPIES * options.max_steps * points.nbytes,
            f"A trace of {options.max_steps:,} steps of {len(points):,} points",
            "Lower max_steps, or trace fewer points on the same reference.",
        )


@contextlib.contextmanager
def on_devices_of(*tables: object) -> Iterator[list[jax.Device]]:
    """Yield the devices to compute on: where the data lies, if any of it is in JAX's hands.

    Each works by itself, whatever mesh the caller has set.
    """
    held = (table.devices() for table in tables if isinstance(table, jax.Array))
    devices = sorted(next(held, [backend.default_device()]), key=lambda device: device.id)
    with jax.default_device(devices[0]), without_mesh():
        yield devices
