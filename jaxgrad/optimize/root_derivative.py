"""The derivative of the root of a large square system, dx = -J⁻¹ (∂r/∂θ) dθ.

It is solved on J itself, as the Hessian of ‖r‖² would square the condition number. BiCGStab(2) is
tried first, and CGLS, which also serves a singular J, takes what that leaves.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize import krylov
from jaxgrad.optimize.differences import Function
from jaxgrad.optimize.jacobian_products import PROBES, length, probe, products_at
from jaxgrad.optimize.linalg import tolerance
from jaxgrad.optimize.objective import Objective

# The solver's residual drifts from the true one, so it starts again from that.
_REFINEMENTS = 3


def applies(objective: Objective, weights: Array) -> bool:
    """Whether a run with these `weights` of its equations has such a root."""
    is_square = weights.shape == (objective.layout.size,)
    return is_square and objective.bounds is None and objective.modes.reverse_twice


def root_rate(objective: Objective, x: Array, pushed: Array) -> Array:
    """Return -J⁻¹ `pushed`, as a linear function of it, or NaN if no solve succeeds."""
    _, _, forward, backward = products_at(objective, x)
    pulls = jax.lax.map(lambda each: backward(probe(each, x)), jnp.arange(PROBES))
    lengths = jax.lax.stop_gradient(length(pulls)) / PROBES**0.5
    units = jnp.where(lengths > 0, 1 / lengths, 1)

    def scaled(vector: Array) -> Array:
        return forward(units * vector)

    def transposed(vector: Array) -> Array:
        return units * backward(vector)

    return units * jax.lax.custom_linear_solve(
        scaled,
        -pushed,
        lambda _, target: _solve(scaled, transposed, target),
        lambda _, target: _solve(transposed, scaled, target),
    )


def _solve(forward: Function, backward: Function, target: Array) -> Array:
    eps, size = jnp.finfo(target.dtype).eps, length(target)

    def wanted(x: Array) -> Array:
        """Return the residual that is enough, for a matrix whose columns have the length 1."""
        return eps ** (2 / 3) * size + 4 * eps * length(x)

    def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, count = carry
        norm = length(residual)
        along, goal = residual / norm, wanted(x) / norm / 2
        step, is_solved = krylov.bicgstab(forward, along, goal)
        other, _ = krylov.cgls(
            forward,
            backward,
            along,
            jnp.zeros_like(norm),
            0,
            lambda now: is_solved | (length(now.residual) <= goal),
            backward(along),
        )
        x += norm * jnp.where(is_solved, step, other)
        return x, target - forward(x), count + 1

    x, residual, _ = jax.lax.while_loop(
        lambda carry: (length(carry[1]) > wanted(carry[0])) & (carry[2] < _REFINEMENTS),
        refine,
        (jnp.zeros_like(target), target, jnp.int32(0)),
    )
    return jnp.where(length(residual) <= jnp.maximum(wanted(x), tolerance(x) * size), x, jnp.nan)
