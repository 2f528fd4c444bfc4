"""`mode_shift`: check the input, climb, and hand the result back in the caller's own type."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad import backend
from jaxgrad.data.checks import check_choice
from jaxgrad.data.tables import Table
from jaxgrad.modes.arguments import Options, check_options, check_tables, check_weights
from jaxgrad.modes.chunks import Plan, climb_all
from jaxgrad.modes.density import Units, make_kernel, make_tolerance, typical_radius
from jaxgrad.modes.kernels import Custom
from jaxgrad.modes.search.choice import gains_from_float64, prepare, spatial_order
from jaxgrad.reporting import warn_unconverged


class Shift(NamedTuple):
    """Where each point ended, and how it got there."""

    # In the type and precision of the input.
    points: Any
    # For each point: the summed length of its moves, their number, and whether it came to rest.
    total_shift: Table
    steps: Table
    converged: Table
    # With `trace=True`, shaped (steps + 1, points, columns): the start, then every step.
    trace: Table | None


def mode_shift(
    points: Any,
    reference: Any = None,
    *,
    kernel: str | Callable[[jax.Array], jax.Array] = "knn",
    k: int | None = None,
    bandwidth: float | None = None,
    metric: str = "euclidean",
    weights: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    trace: bool = False,
    progress: bool = False,
) -> Shift:
    """Move each point uphill on the density of `reference`, until it rests on a mode.

    Each step replaces a point by the kernel's average of the reference rows. Neighbours are exact.

    Args:
        points: Rows to move: an array, a data frame or a list of rows. It is not changed.
        reference: Rows whose density is climbed. They never move. The default is `points`, and
            then a point counts as its own neighbour.
        kernel: `"knn"` averages the k nearest rows; those tied at the k-th distance share the
            weight that is left. With u = distance / bandwidth, `"gaussian"` weighs a row by
            exp(-u²/2), `"flat"` by u ≤ 1 and `"sigmoid"` by sech(u). Or a JAX function of u.
        k: The default is 0.6 times the root of the reference's row count, from 3 to 50.
        bandwidth: For every kernel but `"knn"`. The default is the median distance from a
            reference row to its k-th nearest.
        metric: `"euclidean"`. Columns are never rescaled.
        weights: One for each reference row. They enter the average, not the choice of neighbours.
        tol: A point stops when it moves this far or less. The default is 1e-5 of its window's
            radius for `"knn"` and `"flat"`, and 1e-3 of the bandwidth for the other kernels.
        max_steps: 1,000 by default. Points still moving then are not `converged`, and raise a
            `ConvergenceWarning` unless `tol` is 0.
        trace: Keep every point's position after every step.
        progress: Show a bar that counts the points at rest.

    >>> mode_shift([[0.0], [1.0], [2.0], [10.0], [11.0], [12.0]], k=3).points
    [[1.0], [1.0], [1.0], [11.0], [11.0], [11.0]]
    """
    check_choice("metric", metric, ["euclidean"])
    moving, fixed = check_tables(points, reference)
    options = check_options(kernel, k, bandwidth, tol, max_steps, fixed)
    weights = check_weights(weights, len(fixed))
    with jax.default_device(_home(moving, fixed)):
        shift = _shift(moving, fixed, weights, options, bool(trace), bool(progress))
    unsettled = len(moving) - int(shift.converged.sum())
    if unsettled and options.tol != 0:
        warn_unconverged(
            f"{unsettled:,} of {len(moving):,} points were still moving after "
            f"{options.max_steps:,} steps. Raise max_steps or tol, or pass tol=0 if that many "
            "steps is what you want."
        )
    return shift._replace(points=_in_type_of(points, shift.points))


def default_bandwidth(reference: np.ndarray, k: int) -> float:
    """Return the bandwidth that `mode_shift` takes from a checked `reference` and `k`."""
    units = Units.of(reference, widen=False)
    with jax.enable_x64(units.dtype == np.float64):
        return typical_radius(_placed(units.scaled(reference)), k) * 2.0**-units.exponent


def _shift(
    points: Table,
    reference: Table,
    weights: np.ndarray | None,
    options: Options,
    trace: bool,
    progress: bool,
) -> Shift:
    given, alone = points, reference is points
    with jax.enable_x64(np.float64 in (points.dtype, reference.dtype)):
        points = _placed(points)
        reference = points if alone else _placed(reference)
        units = Units.of(points, reference, widen=gains_from_float64(options.kernel, reference))

    with jax.enable_x64(units.dtype == np.float64):
        points = units.scaled(points)
        reference = points if alone else units.scaled(reference)
        masses = None if weights is None else weights.astype(units.dtype)
        if options.kernel != "knn" and masses is not None and not masses.all():
            # Smooth kernels weigh rows against the nearest, so that one must count for something.
            reference, masses, alone = reference[masses > 0], masses[masses > 0], False
        kernel = make_kernel(options, reference, weights, units)
        search, order = prepare(reference, None if masses is None else _placed(masses), kernel)
        if order is not None and not alone:
            order = spatial_order(points)
        plan = Plan(make_tolerance(options, units), options.max_steps, trace, progress)
        climb, path = climb_all(points, order, search, kernel, plan)

        if isinstance(kernel, Custom) and np.isnan(climb.total_shift.sum()):
            raise ValueError(
                "kernel returned a weight that is negative, NaN or infinite. It must return a "
                "finite number, 0 or more, for every u from 0 upward."
            )
        # The shift from a fill value may pass float32's range.
        with np.errstate(over="ignore"):
            ends, shifts, path = jax.tree.map(
                lambda lengths: units.restored(lengths).astype(given.dtype, copy=False),
                (climb.position.value, climb.total_shift, path),
            )
        shift = Shift(ends, shifts, climb.steps, ~climb.moving, path)
        if isinstance(given, jax.Array):
            return jax.device_put(shift, _home(given))
        return jax.tree.map(np.array, shift)


def _home(*tables: Table) -> jax.Device:
    """Return the device to compute on: where the data lies, if any of it is in JAX's hands."""
    for table in tables:
        if isinstance(table, jax.Array):
            return min(table.devices(), key=lambda device: device.id)
    return backend.default_device()


def _placed(table: Table) -> Table:
    """Return `table` where it is prepared: in NumPy for a CPU, which compiles nothing."""
    device = backend.default_device()
    return np.asarray(table) if device.platform == "cpu" else jax.device_put(table, device)


def _in_type_of(given: Any, table: Table) -> Any:
    if isinstance(given, list | tuple):
        return table.tolist()
    if hasattr(given, "iloc"):  # pandas
        return type(given)(table, index=given.index, columns=given.columns)
    if hasattr(given, "iter_rows"):  # polars
        return type(given)(table, schema=given.columns, orient="row")
    return table
