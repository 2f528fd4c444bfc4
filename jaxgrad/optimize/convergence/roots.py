"""Tell a root from a place where a sum of squares is least but not zero."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.methods.descent import rounding
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Point, Run, status_if

# Coordinates are nudged in this many groups, which is exact for as many and near enough for more.
_GROUPS = 8
# A residual is zero, with no other proof, if moving `x` by this many ulps would change it as much.
_ZERO_ULPS = 4
# A slope is steady if it changes by this share over Newton's step. Up to a half, a root exists.
_STEADY = 1 / 4
# A root of multiplicity m lies m Newton steps away.
_MULTIPLES = (2, 3, 4)


def root_status(problem: Problem, run: Run, scale: Array, slack: float) -> Array:
    """Return the status of a run that sought a root, which may lie `slack * scale` away."""
    x, (value, grad, _, curvature) = run.point
    given = problem.tolerances.are_given
    # Each equation is judged by its own sensitivity, or a steep one would excuse a shallow one.
    residuals = problem.objective.residuals(x)[0]
    sizes = jnp.abs(residuals)
    sensitivity = _sensitivity(problem, x, scale)
    blur = _ZERO_ULPS * run.rule.path.grain(x, scale)
    zero = sizes <= _sensitivity(problem, x, blur)
    # More than that may be the function's own rounding, but only if there is a zero to be had.
    exists = _leads_to_zero(problem, x, jnp.where(zero, 0, residuals), blur, scale)
    if curvature is not None and not given:
        exists &= 2 * dot(curvature[1], curvature[1]) >= value
    rounded = zero.all() | (exists & (sizes <= rounding(sensitivity)).all())
    # What is left must also be removable by one move for all the equations.
    steepness = dot(jnp.abs(problem.region.projected_gradient(x, grad)), scale)
    near = (sizes <= slack * sensitivity).all() & (value <= slack * steepness)
    is_root = rounded | (exists & near)
    if problem.tolerances.target is not None:
        is_root |= value <= problem.tolerances.target

    is_stationary = (run.status == Status.CONVERGED) | (
        (run.status == Status.STALLED) & run.rule.stationary
    )
    status = status_if(is_stationary & ~is_root, Status.NO_ROOT, run.status)
    # A zero needs no other proof.
    return status_if((status == Status.STALLED) & rounded & (not given), Status.CONVERGED, status)


def has_underflowed(problem: Problem, point: Point, scale: Array) -> Array:
    """Whether the run ended only because the residuals are too small to be squared."""
    x, info = point.x, jnp.finfo(point.x.dtype)
    size, slopes = problem.objective.gauge(x)
    slopes, least = jnp.abs(problem.region.projected_gradient(x, slopes)), info.tiny / info.eps
    is_flat = largest(problem.region.projected_gradient(x, point.evaluation.grad)) == 0
    lost = (is_flat & (size * largest(slopes) < least)) | (size * size < info.tiny)
    unit = problem.objective.unit
    if unit is not None and not problem.plan.seeks_root:
        # What is as good as zero in a unit chosen for vast residuals may be much in the user's.
        is_doubtful = (size <= info.eps**2) & (size > info.eps**2 * unit)
        lost, scale = lost | is_doubtful, jnp.where(is_doubtful, jnp.abs(x), scale)
    is_zero = size / dot(slopes, scale) <= _ZERO_ULPS * info.eps
    return (largest(slopes) > 0) & lost & ~is_zero


def _leads_to_zero(problem: Problem, x: Array, left: Array, blur: Array, scale: Array) -> Array:
    """Whether the residuals that are `left` fall to zero along Newton's step, or level off."""
    weights = left / largest(left)

    def level(x: Array) -> tuple[Array, None]:
        return dot(weights, problem.objective.residuals(problem.region.clip(x))[0]), None

    def height(x: Array) -> tuple[Array, Array]:
        (value, _), grad = problem.objective.modes.value_and_grad(level, x)
        return value, grad

    start, grad = height(x)
    down = -scale * problem.region.projected_gradient(x, grad)
    down = scale * (down / largest(down))
    step = -start / dot(grad, down) * down
    step = jnp.where(jnp.isfinite(step), step, 0)
    heights, grads = jax.vmap(height)(x + jnp.array((1, *_MULTIPLES), x.dtype)[:, None] * step)
    kept = dot(grads[0], down) / dot(grad, down)
    steady = (jnp.abs(kept - 1) <= _STEADY) & (largest(step) > 0)
    # Where the user chose to stop, it is enough that the residuals are still falling.
    reached = (heights <= dot(jnp.abs(grads), blur)).any() | problem.tolerances.are_given
    return steady | ((kept > 0) & (kept < 1) & reached)


def _sensitivity(problem: Problem, x: Array, scale: Array) -> Array:
    """Return how much each residual changes, to first order, when `x` moves by its scale."""
    groups = min(len(x), _GROUPS)
    # Random signs keep the coordinates of a group from cancelling.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], x.dtype), len(x))

    def nudged(nudges: Array) -> Array:
        return problem.objective.residuals(x + jnp.resize(nudges, x.shape) * signs * scale)[0]

    return jnp.abs(problem.objective.jacobian(nudged)(jnp.zeros(groups, x.dtype))).sum(axis=1)
