"""The one loop of mode shift: move the points that are still moving, and retire the rest."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgrad.data.tables import Table
from jaxgrad.metrics.euclidean import Position
from jaxgrad.modes.arrays import host_or_device
from jaxgrad.modes.kernels import Kernel
from jaxgrad.modes.search.choice import Search


class Tolerance(NamedTuple):
    """A point stops at a move of `absolute` or less, or `relative` times its window's radius."""

    absolute: Array
    relative: Array


class Climb(NamedTuple):
    """The state of some points, one row for each."""

    position: Position
    radius: Array  # Squared, at the start of the last step; negative before the first.
    total_shift: Array
    steps: Array
    moving: Array


@host_or_device()
def start(points: Table, count: int) -> Climb:
    """Return the state before any step. Only the first `count` rows are real."""
    xp = points.__array_namespace__()
    zeros = xp.zeros(len(points), points.dtype)
    position = Position(points, xp.zeros_like(points))  # type: ignore
    return Climb(position, zeros - 1, zeros, zeros.astype(xp.int32), xp.arange(len(points)) < count)


def advance(
    climb: Climb, search: Search, kernel: Kernel, tolerance: Tolerance, sweeps: Array
) -> tuple[Climb, Array]:
    """Take up to `sweeps` steps. Return the new state, and how many points still move."""

    def sweep(carry: tuple[Climb, Array]) -> tuple[Climb, Array]:
        climb, left = carry
        pull, radius = search.pull(kernel, climb.position, climb.radius, climb.moving)
        move = jnp.linalg.norm(pull, axis=1)
        far = move > jnp.maximum(tolerance.absolute, tolerance.relative * jnp.sqrt(radius))
        steps = climb.steps + climb.moving.astype(jnp.int32)
        return Climb(
            climb.position.moved(pull), radius, climb.total_shift + move, steps, far
        ), left - 1

    def unfinished(carry: tuple[Climb, Array]) -> Array:
        return carry[0].moving.any() & (carry[1] > 0)

    climb, _ = lax.while_loop(unfinished, sweep, (climb, sweeps))
    return climb, climb.moving.sum()
