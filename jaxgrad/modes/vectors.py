"""The density of vectors whose average is a mean. Its whole loop is compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.padding import padded
from jaxgrad.data.tables import Table
from jaxgrad.metrics.euclidean import Position
from jaxgrad.metrics.sphere import Sphere, along_sphere
from jaxgrad.modes.arguments import Options
from jaxgrad.modes.chunks import Plan, climb_all
from jaxgrad.modes.density import Units, make_kernel, make_tolerance
from jaxgrad.modes.indexes import Index, VectorIndex
from jaxgrad.modes.kernels import Kernel, Knn, OnSphere
from jaxgrad.modes.loop import Climb, Step
from jaxgrad.modes.search.choice import Search, gains_from_float64, prepare, spatial_order
from jaxgrad.runtime import backend


class Mean(NamedTuple):
    """The mover to a weighted mean, which it puts back on the `sphere` if there is one."""

    search: Search
    sphere: Sphere | None
    unit: Array  # A length of 1 in working units.

    def step(self, kernel: Kernel, position: Position, radius: Array, moving: Array) -> Step:
        pull, radius = self.search.pull(kernel, position, radius, moving)
        if self.sphere:
            pull = along_sphere(position.value, pull)
        length = span = jnp.linalg.norm(pull, axis=1)
        if self.sphere:
            length = self.sphere.distance(span / self.unit) * self.unit
        return Step(position.moved(pull), length, span, radius)


class VectorDensity(NamedTuple):
    """Rows in Euclidean space, or unit vectors on a `sphere`."""

    reference: Table
    sphere: Sphere | None
    devices: Sequence[jax.Device]

    @property
    def units(self) -> np.ndarray | None:
        return None if self.sphere else np.ones(self.reference.shape[1])

    def climb(
        self, points: Table, weights: np.ndarray | None, options: Options
    ) -> tuple[Climb, Table | None]:
        reference, alone = self.reference, points is self.reference
        with jax.enable_x64(np.float64 in (points.dtype, reference.dtype)):
            points = _placed(points)
            reference = points if alone else _placed(reference)
            units = Units.of(points, reference, widen=gains_from_float64(options.kernel, reference))

        with jax.enable_x64(units.dtype == np.float64):
            points = units.scaled(points)
            reference = points if alone else units.scaled(reference)
            unit = units.dtype.type(2.0**units.exponent)
            kernel = make_kernel(options, self, weights, units)
            if self.sphere and not isinstance(kernel, Knn):
                kernel = OnSphere(kernel, self.sphere, unit)  # type: ignore[arg-type]
            masses = None if weights is None else weights.astype(units.dtype)
            search, order = prepare(reference, masses, kernel)
            search = jax.tree.map(_shared, search)
            if order is not None and not alone:
                order = spatial_order(points, reference)
            tolerance = make_tolerance(options, units)
            plan = Plan(self.devices, tolerance, options.max_steps, options.trace, options.progress)
            climb, path = climb_all(points, order, Mean(search, self.sphere, unit), kernel, plan)
            lengths = climb.position, climb.total_shift, climb.radius**0.5, path
            ends, shifts, radius, path = jax.tree.map(units.restored, lengths)
        return climb._replace(position=ends, total_shift=shifts, radius=radius), path  # type: ignore

    def index_of(self, rows: np.ndarray) -> Index:
        return VectorIndex(rows)

    def radii(self, k: int) -> np.ndarray:
        climb, _ = self.climb(self.reference, None, Options("knn", k, None, 0.0, 1))
        chords = np.asarray(climb.radius, np.float64)
        return self.sphere.distance(chords) if self.sphere else chords

    def without_copies(self) -> "VectorDensity":
        return self._replace(reference=np.unique(np.asarray(self.reference), axis=0))


def _shared(array: Any) -> Any:
    """Return a NumPy array in memory that a CPU's programs read in place, and need not copy."""
    return padded(array, len(array)) if isinstance(array, np.ndarray) else array


def _placed(table: Table) -> Any:
    """Return `table` where it is prepared: in NumPy for a CPU, which compiles nothing."""
    if backend.on_cpu():
        return np.asarray(table)
    return jax.device_put(table, backend.default_device())
