"""Error bars of a solution.

The covariance is the inverse of the observed information, (n H)⁻¹ for a mean over n rows. For m
residuals r with the Jacobian J of rank p it is s² (JᵀJ)⁻¹, where

    s² = ‖r‖² / (m - p)                          by default,
    s² = 1                                       for residuals in units of known errors,
    s² = K² Σ ψ(r)² / (m - p) / mean(ψ')²        under a robust loss with the influence ψ.

The last is Huber's, with his correction K = 1 + (p / m) var(ψ') / mean(ψ')². A residual that is
zero whatever x is, such as one with no weight, does not count in m.

Under constraints C is that of the augmented Lagrangian, and with A the Jacobian of those that are
active, the covariance within them is C - C Aᵀ (A C Aᵀ)⁺ A C. Each independent one is taken from p.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.implicit import undifferentiable
from jaxgrad.optimize.linalg import (
    FLAT_ULPS,
    balanced_eigh,
    balanced_svd,
    largest,
    times,
    tolerance,
    triangulate,
)
from jaxgrad.optimize.objective import Objective


def covariance(objective: Objective, x: Array, free: Array) -> tuple[Array, Array]:
    """Return the covariance of `x` and its standard errors, whose squares may underflow.

    They are NaN for what is pinned, or what the data leave open.
    """
    if objective.modes.reverse_twice:
        return _covariance(objective, x, free)
    # Its own derivative would take one that the function lacks.
    return undifferentiable(
        _covariance(*jax.lax.stop_gradient((objective, x)), free), (objective, x)
    )


def _covariance(objective: Objective, x: Array, free: Array) -> tuple[Array, Array]:
    eps, units = jnp.finfo(x.dtype).eps, jnp.ones_like(x)
    if objective.squares:
        # From the Jacobian itself: forming JᵀJ would lose half of the digits.
        residuals, columns, _ = dataclasses.replace(objective, loss=None).linearise(x)
        sizes = _size(columns)
        units, triangle = 1 / sizes, triangulate(columns / sizes[:, None], 0 * residuals)[0]
        triangle = jnp.where(free, triangle, 0)
        curvature, power = times(triangle.T, triangle), 2
        values, vectors = balanced_svd(jax.lax.stop_gradient(triangle))
    else:
        curvature, power = objective.rows * objective.hessian(x), 1
        values, vectors = balanced_eigh(jax.lax.stop_gradient(curvature), free)
    firm = values > FLAT_ULPS * eps * largest(values)
    weights = jnp.where(firm, 1 / jnp.where(firm, values, 1) ** power, 0)
    matrix = _inverse_of(curvature, times(vectors * weights, vectors.T))
    rank = firm.sum(dtype=x.dtype)
    if objective.constraints:
        matrix, active = _within(matrix, _active_normals(objective, x) * units)
        rank -= active
    if objective.squares:
        own = slice(
            len(residuals) - (objective.constraints.layout.size if objective.constraints else 0)
        )
        counts = (residuals != 0) | columns.any(axis=0)
        unit, variance = _variance(objective, residuals[own], counts[own], rank)
        units, matrix = unit * units, variance * matrix
    shares = jnp.square(vectors)
    known = free & (shares.sum(axis=1, where=~firm) <= eps**0.5 * shares.sum(axis=1))
    errors = units * jnp.sqrt(jnp.where(known, matrix.diagonal().clip(min=0), 1))
    matrix = jnp.where(known[:, None] & known, units[:, None] * matrix * units, jnp.nan)
    return matrix, jnp.where(known, errors, jnp.nan)


def _active_normals(objective: Objective, x: Array) -> Array:
    assert objective.constraints
    is_active = objective.constraints.lower == objective.constraints.upper
    return jnp.where(is_active[:, None], objective.jacobian(objective.constrained)(x), 0)


def _within(matrix: Array, normals: Array) -> tuple[Array, Array]:
    """Return the covariance on condition that these products are zero, and how many count."""
    moves = times(normals, matrix)
    gram = times(moves, normals.T)
    values, vectors = balanced_eigh(jax.lax.stop_gradient(gram), gram.diagonal() > 0)
    firm = (values > tolerance(values) * largest(values)) & vectors.any(axis=0)
    inverse = _inverse_of(gram, times(vectors * jnp.where(firm, 1 / values, 0), vectors.T))
    return matrix - times(moves.T, times(inverse, moves)), firm.sum(dtype=matrix.dtype)


def _size(rows: Array) -> Array:
    """Return a unit for each row in which its squares can be summed."""
    sizes = jax.lax.stop_gradient(jnp.abs(rows).max(axis=-1))
    return jnp.where(sizes > 0, sizes, 1)


def _variance(
    objective: Objective, residuals: Array, counts: Array, rank: Array
) -> tuple[Array | float, Array | float]:
    """Return a unit for s, and s² in its square. The `residuals` are those of a mean over rows."""
    share, count = objective.rows**-0.5, counts.sum(dtype=rank.dtype)
    factor: Array | float = 1.0
    if objective.loss:
        psi, slopes = objective.loss.influence(residuals / share)
        mean, spread = slopes.mean(where=counts), slopes.var(where=counts)
        residuals, factor = share * psi, (1 + rank / count * spread / mean**2) / mean
        # The fit itself makes p residuals small, so those say nothing of the curvature.
        factor *= count * mean - rank >= jnp.minimum(rank + 1, (count - rank) / 2)
    elif objective.has_known_errors:
        return share, factor
    unit = _size(residuals)
    variance = factor**2 * jnp.square(residuals / unit).sum() / (count - rank)
    return unit, jnp.where((count > rank) & (factor > 0), variance, jnp.nan)


@jax.custom_jvp
def _inverse_of(matrix: Array, inverse: Array) -> Array:
    """Give `inverse` its derivative. That of a factorisation is NaN where two values are equal."""
    return inverse


@_inverse_of.defjvp
def _inverse_derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = _inverse_of(*primals)
    return inverse, -times(inverse, times(tangents[0], inverse))
