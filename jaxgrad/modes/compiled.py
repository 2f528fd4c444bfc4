"""The compiled driver: mean shift of vectors, in Euclidean space or on a sphere.

The average is a weighted mean, so a search can sum m(x) without naming any neighbour, and the whole
iteration is one `lax.while_loop`. Points are independent, so they are cut into chunks of a few
fixed sizes, and each chunk runs to its end on its own thread or device.
"""

import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.blocks import pick
from jaxgrad.data.padding import padded, power_of_two, round_up
from jaxgrad.data.validation import Table
from jaxgrad.metrics.euclidean import Position
from jaxgrad.metrics.sphere import Sphere, along_sphere
from jaxgrad.modes import loop
from jaxgrad.modes.arguments import Options
from jaxgrad.modes.density import SMOOTH_TOL, WorkingUnits, make_kernel, make_tolerance
from jaxgrad.modes.kernels import GaussianKernel, Kernel, KnnKernel, SigmoidKernel, SphericalKernel
from jaxgrad.modes.search.brute_force import chunk_rows
from jaxgrad.modes.search.choice import NeighbourSearch, gains_from_float64, prepare, spatial_order
from jaxgrad.modes.search.indexes import NeighbourIndex, vector_index
from jaxgrad.modes.search.interpolation import interpolated
from jaxgrad.reporting import progress_bar
from jaxgrad.runtime import backend
from jaxgrad.runtime.pacing import paced
from jaxgrad.runtime.programs import host_or_device, jitted
from jaxgrad.runtime.threads import ahead

_Pytree = TypeVar("_Pytree")

# Chunks have few sizes, which share their compiled programs. This is the least.
_FEWEST_POINTS = 1024
# Fewer points than this are not worth a thread.
_FEWEST_REAL = 128

_advance = jitted(loop.advance, options=lambda _: backend.shift_tuning().options)


class MeanUpdate(NamedTuple):
    """x ← x + m(x), projected back onto the `sphere` if there is one."""

    search: NeighbourSearch
    sphere: Sphere | None
    unit: Array  # A length of 1 in working units.

    def step(
        self, kernel: Kernel, position: Position, radius: Array, moving: Array
    ) -> loop.ShiftStep:
        shift, radius = self.search.mean_shift(kernel, position, radius, moving)
        if self.sphere:
            shift = along_sphere(position.value, shift)
        length = span = jnp.linalg.norm(shift, axis=1)
        if self.sphere:
            length = self.sphere.distance(span / self.unit) * self.unit
        return loop.ShiftStep(position.moved(shift), length, span, radius)


class CompiledDensity(NamedTuple):
    """Rows in Euclidean space, or unit vectors on a `sphere`."""

    reference: Table
    sphere: Sphere | None
    devices: Sequence[jax.Device]

    def climb(
        self, points: Table, weights: np.ndarray | None, options: Options
    ) -> tuple[loop.ShiftState, Table | None]:
        reference, alone = self.reference, points is self.reference
        with jax.enable_x64(np.float64 in (points.dtype, reference.dtype)):
            points = _placed(points)
            reference = points if alone else _placed(reference)
            units = WorkingUnits.of(
                points, reference, widen=gains_from_float64(options.kernel, reference)
            )

        with jax.enable_x64(units.dtype == np.float64):
            points = units.scaled(points)
            reference = points if alone else units.scaled(reference)
            unit = units.dtype.type(2.0**units.exponent)
            plain = kernel = make_kernel(options, self, weights, units)
            if self.sphere and not isinstance(kernel, KnnKernel):
                kernel = SphericalKernel(kernel, self.sphere, unit)  # type: ignore[arg-type]
            masses = None if weights is None else weights.astype(units.dtype)
            search, order = prepare(reference, masses, kernel)
            if order is not None and not alone:
                order = spatial_order(points, reference)
            tolerance = make_tolerance(options, units)
            if isinstance(plain, GaussianKernel | SigmoidKernel):
                width = float(plain.bandwidth)
                if self.sphere:
                    width = float(self.sphere.chord(np.array(width / unit)) * unit)
                # A looser `tol` stops sooner, and buys no coarser steps.
                stop = max(float(tolerance.absolute), float(tolerance.relative) * width)
                stop = min(stop, SMOOTH_TOL * width)
                search = interpolated(search, kernel, width, points, stop, options.max_steps)
            search = jax.tree.map(_shared, search)
            settings = ShiftSettings(
                self.devices, tolerance, options.max_steps, options.trace, options.progress
            )
            state, path = _climb_in_chunks(
                points, order, MeanUpdate(search, self.sphere, unit), kernel, settings
            )
            lengths = state.position, state.total_shift, state.radius**0.5, path
            ends, shifts, radius, path = jax.tree.map(units.restored, lengths)
        return state._replace(position=ends, total_shift=shifts, radius=radius), path  # type: ignore

    def index_of(self, rows: np.ndarray) -> NeighbourIndex:
        return vector_index(rows)

    def radii(self, k: int) -> np.ndarray:
        state, _ = self.climb(self.reference, None, Options("knn", k, None, 0.0, 1))
        chords = np.asarray(state.radius, np.float64)
        return self.sphere.distance(chords) if self.sphere else chords

    def without_copies(self) -> "CompiledDensity":
        return self._replace(reference=np.unique(np.asarray(self.reference), axis=0))


def _shared(array: Table) -> Table:
    """Return a NumPy array in memory that a CPU's programs read in place, and need not copy."""
    return padded(array, len(array)) if isinstance(array, np.ndarray) else array


def _placed(table: Table) -> Table:
    """Return `table` where it is prepared: in NumPy for a CPU, which compiles nothing."""
    if backend.on_cpu():
        return np.asarray(table)
    return jax.device_put(table, backend.default_device())


class ShiftSettings(NamedTuple):
    """The devices, the stop rule, and what to record."""

    # They take turns at the chunks.
    devices: Sequence[jax.Device]
    tolerance: loop.ShiftTolerance
    max_steps: int
    trace: bool = False
    progress: bool = False


def _climb_in_chunks(
    points: Table,
    order: Table | None,
    update: loop.UpdateRule,
    kernel: Kernel,
    settings: ShiftSettings,
) -> tuple[loop.ShiftState, Table | None]:
    """Return where `points` end, and their trace. They are taken in `order`, if one is given."""
    xp, home = points.__array_namespace__(), backend.default_device()
    share = power_of_two(-(-len(points) // len(settings.devices)))
    size = min(max(share, _FEWEST_POINTS), chunk_rows(points))
    threads = backend.cores() if xp is np else 1
    # A chunk that is not full may start anywhere, and still reads `size` rows.
    capacity = round_up(len(points), size) + size * (threads > 1)
    kept, count, source = _distinct(points, order, capacity)
    count = int(count)
    per_chunk = _even_share(count, size, threads)
    firsts = range(0, count, per_chunk)
    updates = [jax.device_put(update, device) for device in settings.devices[: len(firsts)]]
    settled, cancelled = dict.fromkeys(firsts, 0), threading.Event()

    def fetched(arrays: _Pytree) -> _Pytree:
        return jax.device_get(arrays) if xp is np else jax.device_put(arrays, home)

    def climb_chunk(first: int) -> tuple[loop.ShiftState, list[Table]]:
        turn, real = first // per_chunk % len(updates), min(count - first, per_chunk)
        with jax.enable_x64(points.dtype == np.float64):
            state = _start(pick(points, kept[first : first + size]), real)
            path, left = [state.position.value] * settings.trace, settings.max_steps
            lengths = itertools.repeat(1) if settings.trace else paced(1)
            state = jax.device_put(state, settings.devices[turn])
            while left and settled[first] < real and not cancelled.is_set():
                iterations = min(next(lengths), left)
                state, moving = _advance(
                    state, updates[turn], kernel, settings.tolerance, np.int32(iterations)
                )
                settled[first], left = real - int(moving), left - iterations
                report(sum(settled.values()))
                if settings.trace:
                    path.append(fetched(state.position.value))
            return fetched(state._replace(position=state.position.value)), path

    with progress_bar(settings.progress, count, "point") as report:
        try:
            states, paths = zip(*ahead(climb_chunk, firsts, len(firsts)), strict=True)
        finally:
            cancelled.set()
        report(sum(settled.values()))
    source = source + source // per_chunk * (size - per_chunk) if per_chunk < size else source
    if not settings.trace:
        return _gathered(source, states), None
    steps = range(max(map(len, paths)))
    frames = [_gathered(source, [path[min(i, len(path) - 1)] for path in paths]) for i in steps]
    return _gathered(source, states), xp.stack(frames)


def _even_share(count: int, size: int, threads: int) -> int:
    """Return how many points to put in each chunk of `size`, so that no thread is left idle."""
    if threads == 1:
        return size
    return max(-(-count // round_up(-(-count // size), threads)), min(_FEWEST_REAL, size))


@host_or_device()
def _start(points: Table, count: int) -> loop.ShiftState:
    """Return the state before any step. Only the first `count` rows are real."""
    xp = points.__array_namespace__()
    position = Position(points, xp.zeros_like(points))  # type: ignore
    return loop.start(position, xp.arange(len(points)) < count, points.dtype)


@host_or_device("capacity")
def _distinct(points: Table, order: Table | None, capacity: int) -> tuple[Table, Table, Table]:
    """Put points in order and drop repeats of the row before, which would climb the same way.

    Return the places of the rest (and any others up to `capacity`), their count, and which of them
    stands for each point.
    """
    xp = points.__array_namespace__()
    rows = points if order is None else points[order[: len(points)]]
    fresh = xp.concatenate([xp.ones(1, bool), (rows[1:] != rows[:-1]).any(axis=1)])
    source = xp.cumsum(fresh) - 1
    if order is not None:
        source = source[xp.argsort(order[: len(points)])]
    kept = xp.argsort(~fresh, stable=True).take(xp.arange(capacity), mode="clip")
    return kept if order is None else order[kept], fresh.sum(), source


@host_or_device()
def _gathered(source: Table, chunks: Sequence[_Pytree]) -> _Pytree:
    """Join the chunks' arrays, and return the row `source[i]` of each for point i."""
    xp = source.__array_namespace__()
    return jax.tree.map(lambda *parts: xp.concatenate(parts)[source], *chunks)
