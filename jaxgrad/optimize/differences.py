"""Central differences, with a step that is checked and that stays within the bounds.

    D(h) = (g(x + h v) - g(x - h v)) / 2h

has an error of about (h / L)² + eps L / h, where L is the length over which g bends. That length is
unknown, so steps are tried in turn: powers of eps times |x|, and times 1. The first for which D(h)
and D(h / 4) agree to eps^⅓ is taken, or else the one for which they agree best.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.linalg import largest

Function = Callable[[Array], Array]
Bounds = tuple[Array, Array] | None

# The first is best if L is the scale that it multiplies. In float32 the rest reach from 1/3,000 of
# that to 1,000 times it, and in float64 from 1e-8 to 1e7.
_POWERS = (1 / 3, 1 / 2, 2 / 3, 1 / 6)
_STENCIL = (1, -1, 1 / 4, -1 / 4)
LEAST_CALLS = len(_STENCIL)


def jacobian(function: Function, x: Array, bounds: Bounds) -> Array:
    """Return the Jacobian of a function from a vector to a vector."""

    def column(index: Array) -> Array:
        return along(function, x, jax.nn.one_hot(index, len(x), dtype=x.dtype), bounds)

    return jax.lax.map(column, jnp.arange(len(x))).T


def along(function: Function, x: Array, vector: Array, bounds: Bounds) -> Array:
    """Return the product of that Jacobian with `vector`."""
    eps, size = float(jnp.finfo(x.dtype).eps), largest(vector)
    direction = jnp.where(size > 0, vector / size, 0)
    leading = jnp.argmax(jnp.abs(direction))
    low, high = bounds or (-np.inf, np.inf)

    def reach(lengths: Array) -> Array:
        """Return the step that moves no coordinate by more than its length."""
        return jnp.where(
            (direction != 0) & (lengths > 0), lengths / jnp.abs(direction), np.inf
        ).min()

    relative = reach(jnp.abs(x))
    scales = jnp.stack([jnp.where(jnp.isfinite(relative), relative, 1), jnp.ones_like(relative)])
    steps = jnp.outer(jnp.array([eps**power for power in _POWERS], x.dtype), scales).ravel()
    steps = jnp.minimum(steps, reach(jnp.broadcast_to((high - low) / 2, x.shape)))

    def estimate(step: Array) -> tuple[Array, Array]:
        # Beside a bound the stencil moves inward.
        room = step * jnp.abs(direction)
        offsets = jnp.outer(jnp.array(_STENCIL, x.dtype), step * direction)
        points = jnp.clip(jnp.clip(x, low + room, high - room) + offsets, low, high)
        values = jax.lax.map(function, points)
        # The steps as they were rounded.
        spans = (points[::2, leading] - points[1::2, leading]) / direction[leading]
        wide, narrow = (values[::2] - values[1::2]) / spans[:, None]
        # Two coarsely rounded differences may agree by chance.
        rounding = eps * largest(values[0]) / jnp.abs(spans[0])
        gap = (largest(wide - narrow) + rounding) / largest(wide)
        # Where nothing changed the step may be too short, but no other may do better.
        gap = jnp.where((wide == 0).all(), 1, gap)
        return wide, jnp.where(jnp.isfinite(wide - narrow).all(), gap, np.inf).astype(x.dtype)

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        index, best, least = carry
        found, gap = estimate(steps[index])
        return index + 1, jnp.where(gap < least, found, best), jnp.minimum(gap, least)

    shape = jax.eval_shape(function, x)
    moves = (size != 0) & jnp.broadcast_to(low != high, x.shape)[leading]
    _, best, _ = jax.lax.while_loop(
        lambda carry: moves & (carry[0] < len(steps)) & (carry[2] > eps ** (1 / 3)),
        attempt,
        (jnp.int32(0), jnp.full(shape.shape, np.nan, shape.dtype), jnp.array(np.inf, x.dtype)),
    )
    return jnp.where(moves, size * best, 0)
