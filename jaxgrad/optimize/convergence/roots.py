"""Tell a root from a place where a sum of squares is least but not zero.

Each equation is judged on the scale of its own terms, by the componentwise backward error

    max over i of |rᵢ| / Σⱼ |Jᵢⱼ| scaleⱼ,

which is the share of its scale that x would have to move by to make up for the residual. More than
a few last digits may be the function's own rounding, but only if there is a zero to be had: a short
Newton step for rᵀr(x) along the gradient must take half of it away.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.region import Region

# Coordinates are moved in this many groups, which is exact for as many and near enough for more.
_GROUPS = 8
# A backward error of this many last digits is a root with no other proof.
ROOT_ULPS = 4
# Newton's step is tried at these multiples. The longer one reaches through the function's rounding.
_MULTIPLES = (1, 8)


def backward_error(objective: Objective, region: Region, x: Array, scale: Array) -> Array:
    """Return the backward error at `x`, or infinity if the residuals level off short of zero."""
    groups = min(len(x), _GROUPS)
    # Random signs keep the coordinates of a group from cancelling.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], x.dtype), len(x))

    def moved(shares: Array) -> tuple[Array, Array]:
        residuals = objective.residuals(x + jnp.resize(shares, x.shape) * signs * scale)[0]
        return residuals, residuals

    slopes, residuals = objective.jacobian(moved, has_aux=True)(jnp.zeros(groups, x.dtype))
    terms = jnp.abs(slopes).sum(axis=1)
    errors = jnp.where(residuals == 0, 0, residuals / terms)
    left = jnp.where(jnp.abs(errors) > ROOT_ULPS * jnp.finfo(x.dtype).eps, errors, 0)
    weights = left / largest(left) / terms
    weights = jnp.where(jnp.isfinite(weights), weights, 0)

    def height(x: Array) -> Array:
        return dot(weights, objective.residuals(region.clip(x))[0])

    (start, _), grad = objective.modes.value_and_grad(lambda x: (height(x), None), x)
    down = -scale * region.projected_gradient(x, grad)
    length = start / dot(down, down / largest(down))
    step = scale * down / largest(down) * length
    step = jnp.where(jnp.isfinite(step), step, 0)
    heights = jax.lax.map(lambda each: height(x + each * step), np.array(_MULTIPLES, x.dtype))
    error = jnp.where((heights < start / 2).any(), jnp.maximum(largest(errors), length), jnp.inf)
    return jnp.where(largest(left) == 0, largest(errors), error)
