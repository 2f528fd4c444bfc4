"""Where the objective is smooth: everywhere, within bounds, or in an orthant of an L1 penalty."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Region(NamedTuple):
    """Both bounds, or L1 weights, or neither; each is shaped like `x`.

    Around any point either is a box that a step may not leave, so methods treat them alike.
    """

    lower: Array | None = None
    upper: Array | None = None
    l1: Array | None = None

    @property
    def is_open(self) -> bool:
        """Whether nothing limits a step."""
        return self.lower is None and self.l1 is None

    def penalised(self, x: Array, value: Array) -> Array:
        """Return `value` with the penalty at `x`."""
        return value if self.l1 is None else value + (self.l1 * jnp.abs(x)).sum(axis=0)

    def steepest(self, x: Array, grad: Array) -> Array:
        """Return the gradient that a step can act on, which is zero at a solution."""
        if self.l1 is not None:
            at_zero = grad - jnp.clip(grad, -self.l1, self.l1)
            return jnp.where(x == 0, at_zero, grad + self.l1 * jnp.sign(x))
        return grad if self.is_open else jnp.where(self.pinned(x, grad), 0, grad)

    def pinned(self, x: Array, grad: Array) -> Array:
        """Return which coordinates the gradient holds against a bound, or the penalty at zero."""
        if self.l1 is not None:
            return (x == 0) & (jnp.abs(grad) <= self.l1) & (self.l1 > 0)
        if self.is_open:
            return jnp.zeros_like(x, bool)
        return ((x <= self.lower) & (grad >= 0)) | ((x >= self.upper) & (grad <= 0))

    def confine(self, target: Array, x: Array, steepest: Array) -> Array:
        """Return the nearest place to `target` that a step from `x` may reach."""
        if self.l1 is None:
            return target if self.is_open else jnp.clip(target, self.lower, self.upper)
        side = jnp.where(x == 0, -jnp.sign(steepest), jnp.sign(x))
        return jnp.where((target * side > 0) | (self.l1 == 0), target, 0)

    def proximal(self, target: Array, rate: Array) -> Array:
        """Return where a gradient step to `target` at this rate ends."""
        if self.l1 is None:
            return target if self.is_open else jnp.clip(target, self.lower, self.upper)
        return target - jnp.clip(target, -rate * self.l1, rate * self.l1)
