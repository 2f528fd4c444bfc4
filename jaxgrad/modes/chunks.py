"""Run the loop on chunks of points. Points never interact, so each chunk runs alone to its end."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad import backend
from jaxgrad.data.chunks import power_of_two
from jaxgrad.data.tables import Table
from jaxgrad.modes import loop
from jaxgrad.modes.arrays import host_or_device, padded, round_up
from jaxgrad.modes.kernels import Kernel
from jaxgrad.modes.search.choice import Search
from jaxgrad.reporting import progress_bar

# A chunk returns to Python about this often, so that Ctrl-C works and the bar moves.
_SLICE_SECONDS = 0.1
# Chunks have few sizes, which share their compiled programs. This is the least.
_FEWEST_POINTS = 1024


class Plan(NamedTuple):
    """How long to climb, and what to show of it."""

    tolerance: loop.Tolerance
    max_steps: int
    trace: bool = False
    progress: bool = False


def climb_all(
    points: Table, order: Table | None, search: Search, kernel: Kernel, plan: Plan
) -> tuple[loop.Climb, Table | None]:
    """Return where `points` end, and their trace. They are taken in `order`, if one is given."""
    xp, device = points.__array_namespace__(), backend.default_device()
    size = min(max(power_of_two(len(points)), _FEWEST_POINTS), backend.shift_tuning().chunk_points)
    starts, count, source = _distinct(points, order, round_up(len(points), size))
    count, advance = int(count), _compiled(device.platform)
    firsts = range(0, count, size)
    settled, abandoned = dict.fromkeys(firsts, 0), threading.Event()

    def climb_chunk(first: int) -> tuple[loop.Climb, list[Table]]:
        # JAX's settings belong to a thread.
        with jax.default_device(device), jax.enable_x64(points.dtype == np.float64):
            real = min(count - first, size)
            climb = loop.start(starts[first : first + size], real)
            path, left, sweeps = [climb.position.value], plan.max_steps, 1
            while left and settled[first] < real and not abandoned.is_set():
                began = time.perf_counter()
                climb, moving = advance(climb, search, kernel, plan.tolerance, np.int32(sweeps))
                settled[first], left = real - int(moving), left - sweeps
                if plan.trace:
                    path.append(xp.asarray(climb.position.value))
                else:
                    affordable = sweeps * _SLICE_SECONDS / (time.perf_counter() - began)
                    sweeps = min(max(int(affordable), 1), left)
            return jax.tree.map(xp.asarray, climb), path

    workers = backend.cores() if device.platform == "cpu" else 1
    with progress_bar(plan.progress, count, "point") as report, ThreadPoolExecutor(workers) as pool:
        try:
            futures = [pool.submit(climb_chunk, first) for first in firsts]
            for future in futures:
                while wait([future], _SLICE_SECONDS).not_done:
                    report(sum(settled.values()))
                future.result()
            report(sum(settled.values()))
        finally:
            abandoned.set()
    climbs, paths = zip(*(future.result() for future in futures), strict=True)
    if not plan.trace:
        return _gathered(source, climbs), None
    steps = range(max(map(len, paths)))
    frames = [_gathered(source, [path[min(i, len(path) - 1)] for path in paths]) for i in steps]
    return _gathered(source, climbs), xp.stack(frames)


@functools.cache
def _compiled(platform: str) -> Callable[..., Any]:
    return jax.jit(loop.advance, compiler_options=backend.shift_tuning().options)


@host_or_device("capacity")
def _distinct(points: Table, order: Table | None, capacity: int) -> tuple[Table, Any, Table]:
    """Put points in order and drop repeats of the row before, which would climb the same way.

    Return the rest (padded), their count, and which of them stands for each point.
    """
    xp = points.__array_namespace__()
    rows = points if order is None else points[order[: len(points)]]
    fresh = xp.concatenate([xp.ones(1, bool), (rows[1:] != rows[:-1]).any(axis=1)])
    source = xp.cumsum(fresh) - 1
    if order is not None:
        source = source[xp.argsort(order[: len(points)])]
    return padded(rows[xp.argsort(~fresh, stable=True)], capacity, 0), fresh.sum(), source


@host_or_device()
def _gathered(source: Table, chunks: list[Any]) -> Any:
    xp = source.__array_namespace__()
    return jax.tree.map(lambda *parts: xp.concatenate(parts)[source], *chunks)
