"""Derivatives of a solution, by the implicit function theorem.

The gradient g(x, θ) stays zero as θ moves, so over the free coordinates, with H the Hessian,

    dx = -H⁻¹ (∂g/∂θ) dθ.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxgrad.optimize import root_derivative
from jaxgrad.optimize.derivatives import Modes
from jaxgrad.optimize.linalg import (
    FLAT_ULPS,
    balanced_eigh,
    balanced_svd,
    conjugate_gradient,
    dot,
    largest,
    times,
    triangulate,
)
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.pytrees import is_float_array, with_leaves
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point
from jaxgrad.runtime import memory
from jaxgrad.runtime.programs import standard_jax

# Up to this size the Hessian is factored, which no conditioning slows and no saddle stops.
_DENSE_SIZE = 256
# A point that no stop rule vouches for is stationary if Newton's step is this share of its scale.
_NEAR = 1e-3
# Rounding makes conjugate gradients take more iterations than there are coordinates.
_ITERATIONS_EACH = 10


@jax.custom_jvp
def differentiable(
    setting: tuple[Objective, Region],
    route: Any,
    point: Point,
    scale: Array,
    known: Array,
    is_root: Array,
    unit: tuple[Array, Array] | None,
) -> Point:
    """Return `point`, with derivatives by whatever the objective and the region depend on.

    `known` is 1 if the point is known to be stationary, 0 if it is to be tested against the
    `scale` of its coordinates, and NaN if it is no solution. Unless it is stationary, they are NaN.
    So are those by the `route`, such as the start and the rate, which otherwise are zero.
    `unit` is a factor and weights for the residuals, under which their squares can be formed.
    """
    return point


@functools.partial(differentiable.defjvp, symbolic_zeros=True)
@standard_jax()
def _derivative(primals: Any, tangents: Any) -> tuple[Point, Point]:
    (objective, region), _, _, scale, known, is_root, unit = primals
    given = differentiable(*primals)

    def scaled(objective: Objective) -> Objective:
        return objective if unit is None else dataclasses.replace(objective, unit=unit[0] * unit[1])

    def rescaled(evaluation: Evaluation, power: int) -> Evaluation:
        factor = 1 if unit is None else unit[0] ** power
        value, grad = (each * factor * factor for each in evaluation[:2])
        return evaluation._replace(value=value, grad=grad)

    objective, point = scaled(objective), Point(given.x, rescaled(given.evaluation, 1))
    x, grad = point.x, region.projected_gradient(point.x, point.evaluation.grad)
    free = region.free(x, grad)

    leaves = jax.tree.leaves(primals[0])
    rates = dict(enumerate(jax.tree.leaves(tangents[0])))
    rates = {index: rate for index, rate in rates.items() if not isinstance(rate, SymbolicZero)}
    moving = {index: leaves[index] for index in rates}

    evaluate, product = _near(lambda at: scaled(with_leaves(primals[0], at)[0]), point, moving)

    def at(x: Array, moving: dict[int, Array]) -> tuple[Evaluation, Array, Array]:
        evaluation, (_, region) = evaluate(x, moving), with_leaves(primals[0], moving)
        return evaluation, region.projected_gradient(x, evaluation.grad), _edges(region, x)

    # A pinned coordinate goes where its bound goes, and the free ones answer to both.
    _, (direct, pushed, carried) = jax.jvp(functools.partial(at, x), (moving,), (rates,))
    carried = jnp.where(free, 0, carried)
    if region.bounds is not None:
        pushed += jax.jvp(lambda x: evaluate(x, moving).grad, (x,), (carried,))[1]
    solve = _solver(objective, product, x, free, is_root)

    step = jax.lax.stop_gradient(solve(jnp.where(known == 0, grad, 0)))
    explained = largest(jnp.where(free, product(step), 0) - grad) <= largest(grad) / 2
    stationary = (known == 1) | ((known == 0) & explained & (abs(step) <= _NEAR * scale).all())

    if len(x) > _DENSE_SIZE and unit is not None and root_derivative.applies(objective, unit[1]):
        _, pushed = jax.jvp(
            lambda at: scaled(with_leaves(primals[0], at)[0]).residuals(x)[0], (moving,), (rates,)
        )
        dx = root_derivative.root_rate(objective, x, pushed)
    else:
        dx = carried - solve(jnp.where(free, pushed, 0))
    _, (total, *_) = jax.jvp(at, (x, moving), (dx, rates))
    if region.l1 is None:
        # The free coordinates do not move the value, so it has a slope where `x` is not unique.
        total = total._replace(value=direct.value + dot(point.evaluation.grad, carried))
    unknown = jnp.where(stationary, 0, _nan_if_moved(tangents[:2]))

    def if_stationary(rate: Array) -> Array:
        if rate.dtype == jax.dtypes.float0:
            return rate
        return jnp.where(stationary, rate, 0) + _nan_unless_zero(jnp.full_like(rate, unknown))

    return given, jax.tree.map(if_stationary, Point(dx, rescaled(total, -1)))


def _near(
    objective_at: Callable[[dict[int, Array]], Objective], point: Point, moving: dict[int, Array]
) -> tuple[Callable[[Array, dict[int, Array]], Evaluation], Callable[[Array], Array]]:
    """Return the evaluation as a function of x and θ near `point`, and the product with H.

    Where the gradient has no derivative in reverse, it is a linear model with dense matrices.
    """
    objective, n = objective_at(moving), len(point.x)
    here, unravel = ravel_pytree((point.x, moving))

    def value(z: Array) -> Array:
        x, moving = unravel(z)
        return objective_at(moving).value(x)

    modes = Modes(lambda z, _: value(z), here, None, {})
    if modes.reverse_twice:
        return lambda x, at: objective_at(at).evaluate(x), objective.hessian_product(point.x)

    extras = dict(enumerate(jax.tree.leaves(point.evaluation.aux)))
    extras = {index: leaf for index, leaf in extras.items() if is_float_array(leaf)}
    memory.check_fits(
        (n + sum(leaf.size for leaf in extras.values())) * here.nbytes,
        f"fun has no second derivative in reverse mode, so the solution's derivative by "
        f"{len(here) - n:,} numbers is a dense matrix, which",
        "Put what needs no derivative in jax.lax.stop_gradient.",
    )

    def extra(index: int, z: Array) -> Array:
        x, moving = unravel(z)
        return jax.tree.leaves(objective_at(moving).value_and_aux(x)[1])[index]

    gradient = modes.gradient(value)
    slope = gradient(here)
    bends = modes.jacobian_of_gradient(
        lambda x: gradient(here.at[:n].set(x)), point.x, objective.bounds
    )
    slopes = {index: modes.jacobian(functools.partial(extra, index))(here) for index in extras}

    def evaluate(x: Array, moving: dict[int, Array]) -> Evaluation:
        move = ravel_pytree((x, moving))[0] - here

        def moved(leaf: Array, slopes: Array) -> Array:
            return leaf + (slopes * move).sum(axis=-1).astype(leaf.dtype)

        value, grad, aux, _ = point.evaluation
        aux = with_leaves(aux, {index: moved(extras[index], slopes[index]) for index in extras})
        return Evaluation(moved(value, slope), moved(grad, bends.T), aux)

    hessian = ((bends[:n] + bends[:n].T) / 2).astype(point.x.dtype)
    return evaluate, functools.partial(dot, hessian)


@jax.custom_jvp
def undifferentiable(tree: Any, inputs: Any) -> Any:
    """Return `tree`, of floats that depend on `inputs` through the steps: by NaN, and not by 0."""
    return tree


@functools.partial(undifferentiable.defjvp, symbolic_zeros=True)
@standard_jax()
def _no_derivative(primals: Any, tangents: Any) -> tuple[Any, Any]:
    unknown = _nan_if_moved(tangents[1])
    rates = jax.tree.map(lambda leaf: _nan_unless_zero(jnp.full_like(leaf, unknown)), primals[0])
    return undifferentiable(*primals), rates


def _nan_if_moved(tangents: Any) -> Any:
    rates = [each for each in jax.tree.leaves(tangents) if not isinstance(each, SymbolicZero)]
    return sum(_nan_unless_zero(each).sum() for each in rates if each.dtype != jax.dtypes.float0)


def _nan_unless_zero(rate: Array) -> Array:
    """Return ∞ - ∞ wherever `rate` is not zero, by linear operations that JAX can transpose.

    A product with NaN would also spoil a zero, and so derivatives that do not depend on this one.
    """
    # Behind a barrier, or XLA would multiply the constants first.
    vast = jax.lax.optimization_barrier(jnp.array(jnp.finfo(rate.dtype).max, rate.dtype))
    return rate * vast * vast * vast - rate * vast * vast * vast


def _edges(region: Region, x: Array) -> Array:
    if region.bounds is None:
        return jnp.zeros_like(x)
    return jnp.where(x <= region.bounds[0], *region.bounds)


def by_conjugate_gradients(product: Callable[[Array], Array], target: Array) -> Array:
    """Solve `product(x) = target`, or return NaN."""
    reduction = float(jnp.finfo(target.dtype).eps) ** (2 / 3)
    answer, solved = conjugate_gradient(product, target, reduction, _ITERATIONS_EACH * len(target))
    return jnp.where(solved, answer, jnp.nan)


def _solver(
    objective: Objective, product: Callable[[Array], Array], x: Array, free: Array, is_root: Array
) -> Callable[[Array], Array]:
    """Return the inverse of the Hessian over the free coordinates, as a linear function."""
    eps = float(jnp.finfo(x.dtype).eps)

    def restricted(vector: Array) -> Array:
        return jnp.where(free, product(jnp.where(free, vector, 0)), vector)

    invert = by_conjugate_gradients
    if len(x) <= _DENSE_SIZE:
        if objective.squares:
            values, vectors = _factor_squares(*jax.lax.stop_gradient((objective, x)), free, is_root)
        else:
            values, vectors = balanced_eigh(jax.lax.stop_gradient(objective.hessian(x)), free)
        # Along a flat direction any solution serves, and this takes the one that stays.
        inverses = jnp.where(jnp.abs(values) > eps * largest(values), 1 / values, 0)

        def invert(product: Callable[[Array], Array], target: Array) -> Array:
            return jnp.where(free, dot(vectors, dot(target, vectors) * inverses), target)

    return lambda target: jax.lax.custom_linear_solve(restricted, target, invert, symmetric=True)


def _factor_squares(
    objective: Objective, x: Array, free: Array, is_root: Array
) -> tuple[Array, Array]:
    """Return `balanced_eigh` of the Hessian 2(JᵀJ + Σ r∇²r), without forming JᵀJ.

    That would lose half of the digits. Along the singular vectors of J it is diagonal.
    """
    flat = FLAT_ULPS * jnp.finfo(x.dtype).eps
    residuals, columns, _ = objective.linearise(x)
    triangle = jnp.where(free, triangulate(columns, residuals)[0], 0)
    # Rounding left in the residuals would bend a weak direction more than J does.
    is_zero = is_root | (largest(residuals) <= flat * dot(jnp.abs(triangle), jnp.abs(x)).min())
    bend = objective.hessian_of(lambda x: dot(residuals, objective.residuals(x)[0]), x)
    bend = jnp.where(free[:, None] & free & ~is_zero, bend, 0)

    singular, basis = balanced_svd(triangle, jnp.abs(jnp.diag(bend)))
    basis = jnp.where(free[:, None], basis, 0)
    bend = times(basis.T, times(bend, basis))
    firm = singular > flat * largest(singular)
    hessian = 2 * (jnp.diag(jnp.where(firm, singular**2, 0)) + bend)
    values, vectors = balanced_eigh(hessian, firm | (jnp.abs(bend).max(axis=1) > flat))
    return values, times(basis, vectors)
