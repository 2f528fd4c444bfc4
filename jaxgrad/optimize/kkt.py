"""A constrained solution: its multipliers, and its derivatives by the KKT conditions.

With the active constraints as equalities, `implicit.py` differentiates the minimum x(λ, θ) of the
augmented Lagrangian. The multipliers move so that those constraints stay met,

    S dλ = -∂c(x(λ, θ), θ)/∂θ dθ,    S = ∂c(x(λ, θ), θ)/∂λ = -J H⁻¹ Jᵀ,

which conjugate gradients solve in a few products, as -ρ S is near the identity.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxgrad.optimize import implicit
from jaxgrad.optimize.constraints import Multipliers
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.pytrees import with_leaves
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point
from jaxgrad.runtime.programs import standard_jax

Setting = tuple[Objective, Region]


def at_active_set(objective: Objective, evaluation: Evaluation) -> Objective:
    """Return the function that `evaluation` is of, with the constraints that are active there."""
    if not objective.constraints:
        return objective
    _, c, multipliers = evaluation.aux
    active = objective.constraints.active(objective.constraints.updated(c, multipliers))
    return dataclasses.replace(objective, constraints=active, multipliers=multipliers)


def differentiable(setting: Setting, route: Any, point: Point, *rest: Any) -> tuple[Point, Array]:
    """Do what `implicit.differentiable` does, for f itself. Also return the multipliers."""
    objective, (plain, c, (_, penalty)) = setting[0], point.evaluation.aux
    assert objective.constraints
    assert objective.multipliers
    point = Point(point.x, point.evaluation._replace(aux=plain.aux))
    estimate = _estimate(setting, (route, point, *rest))
    objective = objective.with_multipliers(Multipliers(estimate, penalty))
    x, (total, _, aux, _) = implicit.differentiable((objective, setting[1]), route, point, *rest)
    value = plain.value + _change(total - objective.penalty(x))
    grad = implicit.undifferentiable(plain.grad, x)
    found = setting[0].constraints.updated(c, setting[0].multipliers)  # type: ignore
    return Point(x, Evaluation(value, grad, aux)), jax.lax.stop_gradient(found) + _change(estimate)


@jax.custom_jvp
def _change(array: Array) -> Array:
    """Return zeros with the derivative of `array`."""
    return jnp.zeros_like(array)


_change.defjvps(lambda rate, zeros, array: rate)


@jax.custom_jvp
def _estimate(setting: Setting, rest: tuple[Any, ...]) -> Array:
    return setting[0].multipliers.estimate  # type: ignore[union-attr]


@functools.partial(_estimate.defjvp, symbolic_zeros=True)
@standard_jax()
def _estimate_derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    estimate, leaves = _estimate(*primals), jax.tree.leaves(primals)
    penalty = primals[0][0].multipliers.penalty
    rates = dict(enumerate(jax.tree.leaves(tangents)))
    rates = {index: rate for index, rate in rates.items() if not isinstance(rate, SymbolicZero)}
    moving, root = {index: leaves[index] for index in rates}, jnp.sqrt(penalty)

    def unmet(moving: dict[int, Array], shift: Array) -> Array:
        """Return √ρ (c - its end) at the minimum for the multipliers λ - √ρ shift."""
        (objective, region), rest = with_leaves(primals, moving)
        objective = objective.with_multipliers(Multipliers(estimate - root * shift, penalty))
        x, active = implicit.differentiable((objective, region), *rest).x, objective.constraints
        is_active = active.lower == active.upper
        return jnp.where(is_active, root * (objective.constrained(x) - active.lower), 0)

    zeros = jnp.zeros_like(estimate)
    pushed = jax.jvp(lambda moving: unmet(moving, zeros), (moving,), (rates,))[1]
    product = jax.linearize(functools.partial(unmet, moving), zeros)[1]
    return estimate, root * jax.lax.custom_linear_solve(
        product, pushed, implicit.by_conjugate_gradients, symmetric=True
    )
