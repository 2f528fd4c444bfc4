"""Where the objective is smooth: everywhere, within bounds, or in an orthant of an L1 penalty.

The projected gradient is the least subgradient, and is zero exactly where the KKT conditions hold.
For bounds it is the gradient g, less the entries that push x outward at a bound. For L1 weights w
it is OWL-QN's pseudo-gradient: g + w sign(x), or where x = 0, g soft-thresholded by w.
"""

from typing import NamedTuple

from jax import Array

from jaxgrad.optimize.branches import namespace


class Region(NamedTuple):
    """Lower and upper bounds, or L1 weights, or neither; each is shaped like `x`.

    Around any point either is a box that a step may not leave, so methods treat them alike.
    """

    bounds: tuple[Array, Array] | None = None
    l1: Array | None = None

    def penalised(self, x: Array, value: Array) -> Array:
        """Return `value` with the penalty at `x`."""
        return value if self.l1 is None else value + (self.l1 * abs(x)).sum(axis=-1)

    def on_edge(self, x: Array) -> Array:
        """Return which coordinates are at a bound, or at the corner of their penalty."""
        if self.l1 is not None:
            return (x == 0) & (self.l1 > 0)
        if self.bounds is not None:
            return (x <= self.bounds[0]) | (x >= self.bounds[1])
        return namespace(x).zeros(x.shape, bool)

    def projected_gradient(self, x: Array, grad: Array) -> Array:
        """Return the gradient that a step can act on, which is zero at a solution."""
        if self.l1 is None:
            return grad if self.bounds is None else -self.usable(-grad, x, grad)
        at_zero = grad - namespace(x).clip(grad, -self.l1, self.l1)
        return namespace(x).where(x == 0, at_zero, grad + self.l1 * namespace(x).sign(x))

    def free(self, x: Array, projected: Array) -> Array:
        """Return which coordinates are not pinned to an edge."""
        return ~self.on_edge(x) | (projected != 0)

    def movable(self, x: Array, grad: Array) -> Array:
        """Return the free coordinates, and those on a bound that `grad` does not press them to."""
        free = self.free(x, self.projected_gradient(x, grad))
        return free if self.bounds is None else free | (grad == 0)

    def usable(self, direction: Array, x: Array, projected: Array) -> Array:
        """Return `direction` without the entries that an edge at `x` blocks."""
        if self.l1 is not None:
            blocked = self.on_edge(x) & (
                namespace(x).sign(direction) != -namespace(x).sign(projected)
            )
        elif self.bounds is not None:
            blocked = namespace(x).where(direction < 0, x <= self.bounds[0], x >= self.bounds[1])
        else:
            return direction
        return namespace(x).where(blocked, 0, direction)

    def confine(self, target: Array, x: Array, projected: Array) -> Array:
        """Return the nearest place to `target` that a step from `x` may reach."""
        if self.l1 is None:
            return self.clip(target)
        return namespace(x).where((target * orthant(x, projected) > 0) | (self.l1 == 0), target, 0)

    def proximal(self, target: Array, rate: Array) -> Array:
        """Return where a gradient step to `target` at this rate ends."""
        if self.l1 is None:
            return self.clip(target)
        return target - namespace(target).clip(target, -rate * self.l1, rate * self.l1)

    def clip(self, x: Array) -> Array:
        """Return the nearest place within the bounds."""
        return x if self.bounds is None else namespace(x).clip(x, *self.bounds)


def orthant(x: Array, projected: Array) -> Array:
    """Return the sign that each coordinate keeps, or takes on leaving zero, under an L1 penalty."""
    return namespace(x).where(x == 0, -namespace(x).sign(projected), namespace(x).sign(x))
