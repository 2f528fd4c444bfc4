"""Error bars from the curvature at a solution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.linalg import FLAT_ULPS, balanced_eigh, balanced_svd, dot, largest, times
from jaxgrad.optimize.objective import Objective


def covariance(objective: Objective, x: Array, free: Array) -> Array:
    """Return the covariance of `x`, with NaN for what is pinned or what the data leave open."""
    eps = jnp.finfo(x.dtype).eps
    if objective.squares:
        # From the Jacobian itself: forming JᵀJ would lose half of the digits.
        residuals = objective.residuals(x)[0]
        triangle = jnp.where(free, objective.linearise(x).curvature[0], 0)
        curvature, power = times(triangle.T, triangle), 2
        values, vectors = balanced_svd(jax.lax.stop_gradient(triangle))
    else:
        curvature, power = objective.rows * objective.hessian(x), 1
        values, vectors = balanced_eigh(jax.lax.stop_gradient(curvature), free)
    firm = values > FLAT_ULPS * eps * largest(values)
    weights = jnp.where(firm, 1 / jnp.where(firm, values, 1) ** power, 0)
    matrix = _inverse_of(curvature, times(vectors * weights, vectors.T))
    if objective.squares:
        spare = objective.count_residuals - firm.sum(dtype=x.dtype)
        matrix *= jnp.where(spare > 0, dot(residuals, residuals) / spare, jnp.nan)
    shares = jnp.square(vectors)
    known = free & (shares.sum(axis=1, where=~firm) <= eps**0.5 * shares.sum(axis=1))
    return jnp.where(known[:, None] & known, matrix, jnp.nan)


@jax.custom_jvp
def _inverse_of(matrix: Array, inverse: Array) -> Array:
    """Give `inverse` its derivative. That of a factorisation is NaN where two values are equal."""
    return inverse


@_inverse_of.defjvp
def _inverse_derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = _inverse_of(*primals)
    return inverse, -times(inverse, times(tangents[0], inverse))
