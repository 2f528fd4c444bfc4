"""Run the loop on chunks of points. Points never interact, so each chunk runs alone to its end."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data.padding import power_of_two, round_up
from jaxgrad.data.picking import pick
from jaxgrad.data.tables import Table
from jaxgrad.metrics.euclidean import Position
from jaxgrad.modes import loop
from jaxgrad.modes.kernels import Kernel
from jaxgrad.modes.search.dense import chunk_rows
from jaxgrad.reporting import progress_bar
from jaxgrad.runtime import backend
from jaxgrad.runtime.pacing import paced
from jaxgrad.runtime.placement import host_or_device
from jaxgrad.runtime.programs import jitted
from jaxgrad.runtime.threads import ahead

# Chunks have few sizes, which share their compiled programs. This is the least.
_FEWEST_POINTS = 1024
# Fewer points than this are not worth a thread.
_FEWEST_REAL = 128

_advance = jitted(loop.advance, options=lambda _: backend.shift_tuning().options)


class Plan(NamedTuple):
    """Where and how long to climb, and what to show of it."""

    # They take turns at the chunks.
    devices: Sequence[jax.Device]
    tolerance: loop.Tolerance
    max_steps: int
    trace: bool = False
    progress: bool = False


def climb_all(
    points: Table, order: Table | None, mover: loop.Mover, kernel: Kernel, plan: Plan
) -> tuple[loop.Climb, Table | None]:
    """Return where `points` end, and their trace. They are taken in `order`, if one is given."""
    xp, home = points.__array_namespace__(), backend.default_device()
    share = power_of_two(-(-len(points) // len(plan.devices)))
    size = min(max(share, _FEWEST_POINTS), chunk_rows(points))
    threads = backend.cores() if xp is np else 1
    # A chunk that is not full may start anywhere, and still reads `size` rows.
    capacity = round_up(len(points), size) + size * (threads > 1)
    kept, count, source = _distinct(points, order, capacity)
    count = int(count)
    each = _even_share(count, size, threads)
    firsts = range(0, count, each)
    movers = [jax.device_put(mover, device) for device in plan.devices[: len(firsts)]]
    settled, abandoned = dict.fromkeys(firsts, 0), threading.Event()

    def fetched(arrays: Any) -> Any:
        return jax.device_get(arrays) if xp is np else jax.device_put(arrays, home)

    def climb_chunk(first: int) -> tuple[loop.Climb, list[Table]]:
        turn, real = first // each % len(movers), min(count - first, each)
        with jax.enable_x64(points.dtype == np.float64):
            climb = _start(pick(points, kept[first : first + size]), real)
            path, left = [climb.position.value] * plan.trace, plan.max_steps
            lengths = itertools.repeat(1) if plan.trace else paced(1)
            climb = jax.device_put(climb, plan.devices[turn])
            while left and settled[first] < real and not abandoned.is_set():
                sweeps = min(next(lengths), left)
                climb, moving = _advance(
                    climb, movers[turn], kernel, plan.tolerance, np.int32(sweeps)
                )
                settled[first], left = real - int(moving), left - sweeps
                report(sum(settled.values()))
                if plan.trace:
                    path.append(fetched(climb.position.value))
            return fetched(climb._replace(position=climb.position.value)), path

    with progress_bar(plan.progress, count, "point") as report:
        try:
            climbs, paths = zip(*ahead(climb_chunk, firsts, len(firsts)), strict=True)
        finally:
            abandoned.set()
        report(sum(settled.values()))
    source = source + source // each * (size - each) if each < size else source
    if not plan.trace:
        return _gathered(source, climbs), None
    steps = range(max(map(len, paths)))
    frames = [_gathered(source, [path[min(i, len(path) - 1)] for path in paths]) for i in steps]
    return _gathered(source, climbs), xp.stack(frames)


def _even_share(count: int, size: int, threads: int) -> int:
    """Return how many points to put in each chunk of `size`, so that no thread is left idle."""
    if threads == 1:
        return size
    return max(-(-count // round_up(-(-count // size), threads)), min(_FEWEST_REAL, size))


@host_or_device()
def _start(points: Table, count: int) -> loop.Climb:
    """Return the state before any step. Only the first `count` rows are real."""
    xp = points.__array_namespace__()
    position = Position(points, xp.zeros_like(points))  # type: ignore
    return loop.start(position, xp.arange(len(points)) < count, points.dtype)


@host_or_device("capacity")
def _distinct(points: Table, order: Table | None, capacity: int) -> tuple[Table, Any, Table]:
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
def _gathered(source: Table, chunks: list[Any]) -> Any:
    xp = source.__array_namespace__()
    return jax.tree.map(lambda *parts: xp.concatenate(parts)[source], *chunks)
