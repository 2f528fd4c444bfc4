"""The fixed-point iteration of mean shift, which every kernel, metric and search shares.

A step x ← x⁺ moves the points that are still moving. A point has converged, and is left alone, once

    d(x, x⁺) ≤ absolute    or    d(x, x⁺) ≤ relative · r,

where r is the radius of its window: the k-th distance, or the bandwidth. On a sphere the second
test compares chords. `iterate` runs on JAX's arrays in a compiled loop, or on NumPy's on the host.
"""

from typing import Any, NamedTuple, Protocol

from jax import Array, lax
from jax.typing import DTypeLike

from jaxgrad.modes.kernels import Kernel


class ShiftTolerance(NamedTuple):
    """A point stops at a move of `absolute` or less, or `relative` times its window's radius."""

    absolute: Array
    relative: Array


class ShiftState(NamedTuple):
    """The state of some points, one row for each."""

    position: Any  # Rows; or a `Position` of them, inside the compiled driver.
    radius: Array  # Squared, at the start of the last step; negative before the first.
    total_shift: Array
    steps: Array
    moving: Array


class ShiftStep(NamedTuple):
    """Where some points went. Those that were not moving went nowhere."""

    position: Any
    # The move by the metric, and as the search measures it. They differ only on a sphere.
    length: Array
    span: Array
    radius: Array  # Of the window, squared, as the search measures it.


class UpdateRule(Protocol):
    """A reference, with a way to find neighbours in it and a way to average them."""

    def step(self, kernel: Kernel, position: Any, radius: Array, moving: Array) -> ShiftStep:
        """Replace each moving point by the kernel's average of the reference."""


def start(position: Any, moving: Any, dtype: DTypeLike) -> ShiftState:
    """Return the state before any step, with lengths in `dtype`."""
    zeros = moving.__array_namespace__().zeros(len(moving), dtype)
    return ShiftState(position, zeros - 1, zeros, zeros.astype("int32"), moving)


def iterate(
    state: ShiftState, update: UpdateRule, kernel: Kernel, tolerance: ShiftTolerance
) -> ShiftState:
    """Take one step."""
    step = update.step(kernel, state.position, state.radius, state.moving)
    far = (step.length > tolerance.absolute) & (
        step.span > tolerance.relative * abs(step.radius) ** 0.5
    )
    steps = state.steps + state.moving.astype("int32")
    return ShiftState(step.position, step.radius, state.total_shift + step.length, steps, far)


def advance(
    state: ShiftState,
    update: UpdateRule,
    kernel: Kernel,
    tolerance: ShiftTolerance,
    iterations: Array,
) -> tuple[ShiftState, Array]:
    """Take up to `iterations` steps in JAX. Return the state, and how many points still move."""
    state, _ = lax.while_loop(
        lambda carry: carry[0].moving.any() & (carry[1] > 0),
        lambda carry: (iterate(carry[0], update, kernel, tolerance), carry[1] - 1),
        (state, iterations),
    )
    return state, state.moving.sum()
