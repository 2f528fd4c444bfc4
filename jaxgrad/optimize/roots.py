"""Tell a root from a place where a sum of squares is least but not zero."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.descent import rounding
from jaxgrad.optimize.linalg import dot
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Run, status_if

# Coordinates are nudged in this many groups, which is exact for as many and near enough for more.
_GROUPS = 8


def root_status(problem: Problem, run: Run, scale: Array, slack: float) -> Array:
    """Return the status of a run that sought a root, which may lie `slack * scale` away."""
    x, (value, grad, *_) = run.point
    given = problem.tolerances.are_given
    # Each equation is judged by its own sensitivity, or a steep one would excuse a shallow one.
    sizes = jnp.abs(problem.objective.residuals(x)[0])
    sensitivity = _sensitivity(problem, x, scale)
    rounded = (sizes <= rounding(sensitivity)).all()
    # What is left must also be removable by one move for all the equations.
    steepness = dot(jnp.abs(problem.region.steepest(x, grad)), scale)
    is_root = rounded | ((sizes <= slack * sensitivity).all() & (value <= slack * steepness))
    if problem.tolerances.target is not None:
        is_root |= value <= problem.tolerances.target

    at_rest = (run.status == Status.CONVERGED) | (
        (run.status == Status.STALLED) & run.rule.stationary
    )
    status = status_if(at_rest & ~is_root, Status.NO_ROOT, run.status)
    # A zero needs no other proof.
    return status_if((status == Status.STALLED) & rounded & (not given), Status.CONVERGED, status)


def _sensitivity(problem: Problem, x: Array, scale: Array) -> Array:
    """Return how much each residual changes, to first order, when `x` moves by its scale."""
    groups = min(len(x), _GROUPS)
    # Random signs keep the coordinates of a group from cancelling.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], x.dtype), len(x))

    def nudged(nudges: Array) -> Array:
        return problem.objective.residuals(x + jnp.resize(nudges, x.shape) * signs * scale)[0]

    return jnp.abs(problem.objective.jacobian(nudged)(jnp.zeros(groups, x.dtype))).sum(axis=1)
