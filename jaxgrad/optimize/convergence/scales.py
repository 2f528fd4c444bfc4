"""What the path of a run tells: the scale of each coordinate, and when it has all but stopped."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.linalg import largest_each

# A run is a candidate when it means to move by this share of the tolerance,
_AT_REST = 1 / 256
# or when neither the value nor the gradient has had a new low for this many steps.
IDLE_STEPS = 10
# However little a coordinate has moved, its tolerance is this many units of its last digit.
LEAST_ULPS = 256
# A step that would gain a visible share of the value counts as none only within this many ulps.
STEP_ULPS = 2


def tolerance(x: Array) -> float:
    """Return the distance from a stationary point that counts as none, relative to the scale."""
    return float(jnp.finfo(x.dtype).eps) ** 0.5


class PathStatistics(NamedTuple):
    origin: Array
    reach: Array  # The largest size of each coordinate.
    pull: Array  # The recent size of each entry of the gradient.
    # The largest entries of `x`, of the gradient, and of `pull * x`.
    size: Array
    slope: Array
    effect: Array
    lowest_value: Array
    lowest_slope: Array
    idle: Array

    def after(self, accepted: Array, x: Array, value: Array, grad: Array) -> "PathStatistics":
        """Take in the current point, which is new if `accepted`."""
        pull = jnp.maximum(self.pull / 2, jnp.abs(grad))
        size, slope, effect = largest_each(x, grad, pull * x)
        gained = (value < self.lowest_value) | (slope < self.lowest_slope)
        return PathStatistics(
            origin=self.origin,
            reach=jnp.maximum(self.reach, jnp.abs(x)),
            pull=pull,
            size=size,
            slope=slope,
            effect=effect,
            lowest_value=jnp.minimum(self.lowest_value, value),
            lowest_slope=jnp.minimum(self.lowest_slope, slope),
            idle=jnp.where(gained, 0, self.idle + accepted),
        )

    def has_slowed(self, x: Array, trial: Array, would_gain: Array | bool) -> Array:
        """Whether a run at `x` that would try `trial` next has all but stopped."""
        scale, near = self.scale(x, trial), tolerance(x)
        least = jnp.where(would_gain, STEP_ULPS * near * scale, _AT_REST * self.span(x, scale))
        small = jnp.abs(trial - x) <= near * least
        return small.all() | (self.idle >= IDLE_STEPS)

    def scale(self, x: Array, trial: Array) -> Array:
        """Return the size of each coordinate that its tolerance is relative to.

        The usual 1 + |x| is far too coarse for the coefficient of a column in the millions, and
        |x| alone too fine for a zero. So what is added is the distance over which the coordinate
        would matter as much as the one that matters most.
        """
        balanced = jnp.where(self.pull > 0, self.effect / self.pull, 1)
        # On the way to zero a coordinate never settles, and only its past gives it a size.
        unsettled = jnp.abs(trial - x) >= tolerance(x) * jnp.abs(x)
        vanishing = jnp.where(unsettled, tolerance(x) * self.reach, 0)
        return jnp.abs(x) + jnp.minimum(jnp.maximum(balanced, vanishing), 1)

    def span(self, x: Array, scale: Array, ulps: Array | float = LEAST_ULPS) -> Array:
        """Return `scale` without the offset of a coordinate, such as a date, that moved little."""
        travel = 1 + jnp.abs(x - self.origin)
        return jnp.minimum(jnp.fmax(travel, ulps * tolerance(x) * scale), scale)

    def grain(self, x: Array, scale: Array) -> Array:
        """Return the last digit of each coordinate; for one that has vanished, of its past."""
        past = jnp.minimum(self.reach, 1)
        vanished = jnp.abs(x) <= tolerance(x) ** 2 * past
        return tolerance(x) ** 2 * (scale + jnp.where(vanished, past, 0))


def new_statistics(x0: Array) -> PathStatistics:
    """Return the statistics of a run that has seen nothing."""
    zeros, high = jnp.zeros_like(x0), jnp.array(jnp.inf, x0.dtype)
    return PathStatistics(x0, zeros, zeros, high, high, high, high, high, jnp.int32(0))
