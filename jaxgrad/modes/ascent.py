"""What `mode_shift` and `ModeShift` share: make a reference's density, and climb it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxgrad.data.meshes import without_mesh
from jaxgrad.data.tables import Table
from jaxgrad.metrics.euclidean import Euclidean
from jaxgrad.metrics.space import PairwiseSpace, Space
from jaxgrad.metrics.sphere import Sphere
from jaxgrad.modes.arguments import (
    Options,
)
from jaxgrad.modes.density import Density
from jaxgrad.modes.loop import Climb
from jaxgrad.modes.pairwise import PairwiseDensity
from jaxgrad.modes.vectors import VectorDensity
from jaxgrad.reporting import warn_unconverged
from jaxgrad.runtime import backend, memory

# Measured: how many copies of the points and the reference, and of a trace, are alive at once.
_COPIES, _TRACE_COPIES = 4, 3


def density_of(
    space: Space, reference: Table, points: np.dtype, devices: Sequence[jax.Device]
) -> Density:
    """Return the density of `reference`, for points of the given type."""
    if isinstance(space, Euclidean | Sphere):
        return VectorDensity(reference, space if isinstance(space, Sphere) else None, devices)
    rows = np.asarray(reference, np.result_type(reference.dtype, points))
    return PairwiseDensity(rows, cast(PairwiseSpace, space).geometry(rows), devices)


def climbed(
    density: Density, points: Table, weights: np.ndarray | None, options: Options
) -> tuple[Climb, Table | None]:
    """Return `density.climb(...)`, after reporting whatever went wrong in it."""
    _check_memory(density.reference, points, options)
    climb, path = density.climb(points, weights, options)
    if callable(options.kernel) and np.isnan(climb.total_shift).any():
        raise ValueError(
            "kernel returned a weight that is negative, NaN or infinite. It must return a "
            "finite number, 0 or more, for every u from 0 upward."
        )
    if options.tol != 0 and (unsettled := int(climb.moving.sum())):
        warn_unconverged(
            f"{unsettled:,} of {len(points):,} points were still moving after "
            f"{options.max_steps:,} steps. Raise max_steps or tol, or pass tol=0 if that many "
            "steps is what you want."
        )
    return climb, path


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
def on_devices_of(*tables: Any) -> Iterator[list[jax.Device]]:
    """Yield the devices to compute on: where the data lies, if any of it is in JAX's hands.

    Each works by itself, whatever mesh the caller has set.
    """
    held = (table.devices() for table in tables if isinstance(table, jax.Array))
    devices = sorted(next(held, [backend.default_device()]), key=lambda device: device.id)
    with jax.default_device(devices[0]), without_mesh():
        yield devices
