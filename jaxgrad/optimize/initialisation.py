"""Initialisation: where a run starts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize import bracketing
from jaxgrad.optimize.methods import FIXED_RATE_METHODS
from jaxgrad.optimize.packing import Packed, pack
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.stepper import Run, start
from jaxgrad.runtime.programs import jitted


def initialise(problem: Problem, x0: Any) -> tuple[Array, Run]:
    """Return the user's `x0` as a vector, and a new run from there."""
    return _packed(problem, x0).unpack()


@jitted
def _packed(problem: Problem, x0: Any) -> Packed[tuple[Array, Run]]:
    flat = problem.objective.layout.flatten(x0)
    problem, x = jax.lax.stop_gradient((problem, flat))
    x = problem.region.clip(x)
    if problem.region.bounds is not None:
        # Traced bounds could not be checked, and nothing lies between crossed ones.
        x = jnp.where(jnp.less_equal(*problem.region.bounds), x, jnp.nan)
    run = start(problem, x)
    run = bracketing.begin(problem, run) if problem.plan.is_bracketed else run
    return pack(
        (flat, problem.rule.keep_best(run) if problem.plan.method in FIXED_RATE_METHODS else run)
    )
