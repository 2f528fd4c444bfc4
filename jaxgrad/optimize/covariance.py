"""Error bars from the curvature at a solution."""

import jax.numpy as jnp
from jax import Array

from jaxgrad import backend
from jaxgrad.optimize.linalg import FLAT_ULPS, balanced_eigh, dot, largest
from jaxgrad.optimize.objective import Objective


def covariance(objective: Objective, x: Array, free: Array) -> Array:
    """Return the covariance of `x`, with NaN for what is pinned or what the data leave open."""
    eps = jnp.finfo(x.dtype).eps
    if objective.squares:
        # From the Jacobian itself: forming JᵀJ would lose half of the digits.
        residuals = objective.residuals(x)[0]
        triangle = jnp.where(free, objective.linearise(x).curvature[0], 0)
        lengths = jnp.linalg.norm(triangle, axis=0)
        lengths = jnp.where(lengths > 0, lengths, 1)
        _, values, rows = jnp.linalg.svd(triangle / lengths, full_matrices=False)
        vectors, power = rows.T / lengths[:, None], 2
    else:
        values, vectors = balanced_eigh(objective.rows * objective.hessian(x), free)
        power = 1
    firm = values > FLAT_ULPS * eps * largest(values)
    weights = jnp.where(firm, 1 / jnp.where(firm, values, 1) ** power, 0)
    matrix = jnp.dot(vectors * weights, vectors.T, precision=backend.tuning().precision)
    if objective.squares:
        spare = objective.count_residuals(x) - firm.sum(dtype=x.dtype)
        matrix *= jnp.where(spare > 0, dot(residuals, residuals) / spare, jnp.nan)
    shares = jnp.square(vectors)
    known = free & (shares.sum(axis=1, where=~firm) <= eps**0.5 * shares.sum(axis=1))
    return jnp.where(known[:, None] & known, matrix, jnp.nan)
