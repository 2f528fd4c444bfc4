"""The one loop of mode shift: move the points that are still moving, and retire the rest.

A sweep runs on JAX's arrays inside a compiled loop, or on NumPy's for a mover that the host drives.
"""

from typing import Any, NamedTuple, Protocol

from jax import Array, lax

from jaxgrad.modes.kernels import Kernel


class Tolerance(NamedTuple):
    """A point stops at a move of `absolute` or less, or `relative` times its window's radius."""

    absolute: Array
    relative: Array


class Climb(NamedTuple):
    """The state of some points, one row for each."""

    position: Any
    radius: Array  # Squared, at the start of the last step; negative before the first.
    total_shift: Array
    steps: Array
    moving: Array


class Step(NamedTuple):
    """Where some points went. Those that were not moving went nowhere."""

    position: Any
    # The move by the metric, and as the search measures it. They differ only on a sphere.
    length: Array
    span: Array
    radius: Array  # Of the window, squared, as the search measures it.


class Mover(Protocol):
    """A reference, with a way to find neighbours in it and a way to average them."""

    def step(self, kernel: Kernel, position: Any, radius: Array, moving: Array) -> Step:
        """Replace each moving point by the kernel's average of the reference."""


def start(position: Any, moving: Any, dtype: Any) -> Climb:
    """Return the state before any step, with lengths in `dtype`."""
    zeros = moving.__array_namespace__().zeros(len(moving), dtype)
    return Climb(position, zeros - 1, zeros, zeros.astype("int32"), moving)


def sweep(climb: Climb, mover: Mover, kernel: Kernel, tolerance: Tolerance) -> Climb:
    """Take one step."""
    step = mover.step(kernel, climb.position, climb.radius, climb.moving)
    far = (step.length > tolerance.absolute) & (
        step.span > tolerance.relative * abs(step.radius) ** 0.5
    )
    steps = climb.steps + climb.moving.astype("int32")
    return Climb(step.position, step.radius, climb.total_shift + step.length, steps, far)


def advance(
    climb: Climb, mover: Mover, kernel: Kernel, tolerance: Tolerance, sweeps: Array
) -> tuple[Climb, Array]:
    """Take up to `sweeps` steps in JAX. Return the new state, and how many points still move."""
    climb, _ = lax.while_loop(
        lambda carry: carry[0].moving.any() & (carry[1] > 0),
        lambda carry: (sweep(carry[0], mover, kernel, tolerance), carry[1] - 1),
        (climb, sweeps),
    )
    return climb, climb.moving.sum()
