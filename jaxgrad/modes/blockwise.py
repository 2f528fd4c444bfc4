"""Work through points on the host: a block at a time, on all cores, and once for equal points."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgrad.data.padding import power_of_two
from jaxgrad.runtime import backend
from jaxgrad.runtime.threads import ahead

# Arithmetic in one block: Ctrl-C leaves the blocks that have begun to finish.
_BLOCK_COST = 1 << 28
# A float64 distance, and its copy in a partial sort.
_PAIR_BYTES = 16


def block_points(rows: int, cost: int) -> int:
    """Return how many points to measure at once against `rows` rows, at `cost` for each pair."""
    tuning = backend.shift_tuning()
    affordable = min(_BLOCK_COST // cost, tuning.distance_bytes // _PAIR_BYTES) // rows
    return min(power_of_two(affordable + 1), tuning.block_points)


def in_blocks(
    work: Callable[[np.ndarray], tuple[Any, ...]],
    points: np.ndarray,
    size: int,
    devices: Sequence[jax.Device] = (),
    threads: int | None = None,
) -> Any:
    """Return the arrays `work(points)`. The `devices` take turns at blocks of `size` points."""
    firsts, copies = distinct(points)
    blocks = (points[firsts[first : first + size]] for first in range(0, len(firsts), size))

    def run(task: tuple[np.ndarray, jax.Device]) -> Any:
        with jax.default_device(task[1]):
            return work(task[0])

    tasks = zip(blocks, itertools.cycle(devices or [backend.default_device()]))
    threads = min(threads or backend.cores(), backend.cores(), -(-len(firsts) // size))
    parts = ahead(run, tasks, threads) if threads > 1 else map(run, tasks)
    return tuple(np.concatenate(each)[copies] for each in zip(*parts, strict=True))


def least(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the k least of each row of `values`, rising, and their places."""
    places = values.argpartition(k - 1, axis=1)[:, :k]
    places = np.take_along_axis(places, np.take_along_axis(values, places, 1).argsort(), 1)
    return np.take_along_axis(values, places, 1), places


def distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the place of one point for each value, and which of those each point equals."""
    return np.unique(keys(points), return_index=True, return_inverse=True)[1:]


def keys(points: np.ndarray) -> np.ndarray:
    """Return one sortable value for each point: its bytes, or an object's identity."""
    if points.dtype == object:
        return np.fromiter(map(id, points), np.uint64, len(points))
    # Rounding leaves both 0.0 and -0.0, which adding zero makes the same.
    flat = np.ascontiguousarray(points + points.dtype.type(0)).reshape(len(points), -1)
    return flat.view(np.dtype((np.void, flat[0].nbytes)))[:, 0]
