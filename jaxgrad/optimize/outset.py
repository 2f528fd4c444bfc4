"""Where a run starts, and the unit that it measures residuals in."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.data.rows import scattered
from jaxgrad.data.stores import Resident
from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.result import FIXED_RATE_METHODS
from jaxgrad.optimize.stepper import Run, start

# How far a start is moved off a stationary point, relative to its size.
_NUDGE = 1e-2
# The rows of data that tell the size of the residuals.
_SAMPLE_ROWS = 1024
# Residuals and their slopes are scaled up to 2 to this power, which leaves them room to fall,
_LEAST_EXPONENT = -10
# and down to this share of the largest exponent, so that sums of their squares stay finite.
_MOST_SHARE = 0.4


def begin(problem: Problem, x0: object) -> tuple[Problem, Run]:
    """Return the problem in its unit, and a new run from the user's `x0`."""
    unit, run = _begin(problem, x0)
    return problem._replace(objective=dataclasses.replace(problem.objective, unit=unit)), run


def nudged(x: Array) -> Array:
    """Return a place near `x`, in a direction that no symmetry of a function is likely to share."""
    return x + _NUDGE * _aside(x)


@jax.jit
def _begin(problem: Problem, x0: object) -> tuple[Array | None, Run]:
    problem, x0 = jax.lax.stop_gradient((problem, x0))
    objective, region = problem.objective, problem.region
    x, unit = region.clip(objective.layout.flatten(x0)), None
    if region.bounds is not None:
        # Traced bounds could not be checked, and nothing lies between crossed ones.
        x = jnp.where(jnp.less_equal(*region.bounds), x, jnp.nan)
    has_rate = problem.plan.method in FIXED_RATE_METHODS
    if objective.squares and not has_rate:
        residuals, slopes = _survey(objective, x)
        # A tolerance or a penalty is in the user's unit.
        if not problem.tolerances.are_given and region.l1 is None:
            unit = _unit(largest(residuals), largest(slopes))
        if problem.plan.seeks_root:
            # No method leaves a start with no slope, such as 0 for x² - 2.
            is_stuck = dot(residuals / largest(residuals), slopes) == 0
            x = jnp.where(is_stuck, region.clip(nudged(x)), x)
    run = start(problem, x)
    return unit, problem.rule.keep_best(run) if has_rate else run


def _survey(objective: Objective, x: Array) -> tuple[Array, Array]:
    """Return some of the residuals, and their slopes along one direction."""
    sample = objective
    if objective.rows > _SAMPLE_ROWS:
        rows = objective.data.at(jnp.asarray(scattered(objective.rows, _SAMPLE_ROWS)))
        sample = dataclasses.replace(objective, data=Resident(rows, (_SAMPLE_ROWS,)))

    def twice(length: Array) -> tuple[Array, Array]:
        residuals = sample.residuals(x + length * _aside(x))[0]
        return residuals, residuals

    if objective.function.reverse_only:
        # A Jacobian in reverse would take a pass for each residual. Only the pull of all is known.
        residuals, backward = jax.vjp(lambda length: twice(length)[0], jnp.zeros((), x.dtype))
        weights = residuals / largest(residuals)
        return residuals, backward(weights)[0] * weights
    slopes, residuals = jax.jacfwd(twice, has_aux=True)(jnp.zeros((), x.dtype))
    return residuals, slopes


def _unit(size: Array, slope: Array) -> Array:
    """Return the power of two nearest to 1 at which residuals like these can be squared."""
    exponents = jnp.log2(jnp.stack([size, jnp.where(slope > 0, slope, size)]))
    up = jnp.maximum(_LEAST_EXPONENT - exponents.mean(), 0)
    exponent = jnp.minimum(up, _MOST_SHARE * jnp.finfo(size.dtype).maxexp - exponents.max())
    whole = jnp.where(jnp.isfinite(exponents.sum()), exponent, 0).astype(jnp.int32)
    return jnp.ldexp(jnp.ones_like(size), whole)


def _aside(x: Array) -> Array:
    return (3 + jnp.cos(jnp.arange(x.shape[-1], dtype=x.dtype))) / 4 * (1 + jnp.abs(x))
