"""Initialisation: where a run starts, and the power of two that its residuals are scaled by."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.convergence.scales import tolerance
from jaxgrad.optimize.convergence.stopping import Tolerances
from jaxgrad.optimize.linalg import largest
from jaxgrad.optimize.methods import FIXED_RATE_METHODS
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.stepper import Run, start
from jaxgrad.runtime.programs import jitted

# Residuals and their slopes are scaled up to 2 to this power, which leaves them room to fall,
_LEAST_EXPONENT = -10
# and down to this share of the largest exponent, so that sums of their squares stay finite.
_MOST_SHARE = 0.4
# The unit may pass that share by this many powers of two, and its own square is still finite.
_SPARE_BITS = 8


def initialise(problem: Problem, x0: Any) -> tuple[Problem, Array, Run]:
    """Return the problem in its unit, the user's `x0` as a vector, and a new run from there."""
    unit, tolerances, flat, run = _initialise(problem, x0)
    objective = dataclasses.replace(problem.objective, unit=unit)
    return problem._replace(objective=objective, tolerances=tolerances), flat, run


def nudge(x: Any) -> Any:
    """Return a short move from `x`, in a direction that no symmetry is likely to share."""
    xp = x.__array_namespace__()
    return (3 + xp.cos(xp.arange(x.shape[-1], dtype=x.dtype))) * tolerance(x) * (1 + abs(x))


@jitted
def _initialise(problem: Problem, x0: Any) -> tuple[Array | None, Tolerances, Array, Run]:
    flat, tolerances = problem.objective.layout.flatten(x0), problem.tolerances
    problem, x = jax.lax.stop_gradient((problem, flat))
    objective, region = problem.objective, problem.region
    x, unit = region.clip(x), None
    if region.bounds is not None:
        # Traced bounds could not be checked, and nothing lies between crossed ones.
        x = jnp.where(jnp.less_equal(*region.bounds), x, jnp.nan)
    has_rate = problem.plan.method in FIXED_RATE_METHODS
    # A rate or a penalty is in the user's unit.
    if problem.holds_residuals and not has_rate and region.l1 is None:
        size, slopes = objective.gauge(x)
        unit = _unit(size, largest(slopes * (1 + jnp.abs(x))))
        tolerances = tolerances.times(unit)
        problem = problem._replace(tolerances=jax.lax.stop_gradient(tolerances))
        if problem.plan.seeks_root:
            x = _freed(problem, x, slopes == 0)
    run = start(problem, x)
    return unit, tolerances, flat, problem.rule.keep_best(run) if has_rate else run


def _freed(problem: Problem, x: Array, stuck: Array) -> Array:
    """Move the coordinates that have no slope, such as 0 for x² - 2: no method would."""
    move, clip = jnp.where(stuck, nudge(x), 0), problem.region.clip
    moved = clip(jnp.where(clip(x + move) == x, x - move, x + move))
    return jnp.where(jnp.isfinite(problem.objective.residuals(moved)[0]).all(), moved, x)


def _unit(size: Array, slope: Array) -> Array:
    """Return the power of two nearest to 1 at which residuals like these can be squared."""
    exponents = jnp.log2(jnp.stack([size, jnp.fmax(slope, tolerance(size) * size)]))
    up = jnp.maximum(_LEAST_EXPONENT - exponents.mean(), 0)
    most = _MOST_SHARE * jnp.finfo(size.dtype).maxexp
    exponent = jnp.minimum(up, most - exponents.max())
    exponent = jnp.clip(exponent, -most - _SPARE_BITS, most + _SPARE_BITS)
    whole = jnp.where(jnp.isfinite(exponents.sum()), exponent, 0).astype(jnp.int32)
    return jnp.ldexp(jnp.ones_like(size), whole)
