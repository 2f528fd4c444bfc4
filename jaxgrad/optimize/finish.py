"""Give a run that has ended its final status, and make its `Result` and its `Trace`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.minibatches import steps_per_epoch
from jaxgrad.optimize import implicit, kkt
from jaxgrad.optimize.branches import select
from jaxgrad.optimize.carry import Arrays, Carried
from jaxgrad.optimize.constraints import unpenalised
from jaxgrad.optimize.convergence.roots import backward_error
from jaxgrad.optimize.convergence.stopping import RUNAWAY
from jaxgrad.optimize.covariance import covariance
from jaxgrad.optimize.linalg import largest, tolerance
from jaxgrad.optimize.methods.levenberg_marquardt import Linearisation
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.result import Result, Trace
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Point, Run, is_finite, status_if

# How far the solution may lie from `x`, relative to its scale, if the user chose where to stop.
_USER_SLACK = 1e-2


def finish(problem: Problem, start: Array, run: Run, is_near: bool = False) -> Result:
    """Return the result of a run from `start`, without its trace and its run.

    One that `is_near` its start cannot have blown up, which saves compiling that test.
    """
    fixed = jax.lax.stop_gradient(problem)
    x0 = fixed.region.clip(jax.lax.stop_gradient(start))
    status, point, carry = _last_point(fixed, x0, run, is_near)
    objective, region = problem.objective.with_carry(carry), problem.region
    scale = jnp.abs(point.x) + jnp.minimum(largest(x0), 1)
    if problem.plan.seeks_root and problem.tolerances.are_given:
        is_root = backward_error(fixed.objective, fixed.region, point.x, scale) <= _USER_SLACK
        if fixed.tolerances.target is not None:
            is_root |= point.evaluation.value <= fixed.tolerances.target
        status = status_if((status == Status.CONVERGED) & ~is_root, Status.NO_ROOT, status)
    if objective.constraints and problem.tolerances.are_given:
        # The run was held to the terms as they were last measured, which may be too large.
        is_met = fixed.lagrangian.feasibility(run.method, point, fixed.region).is_feasible
        status = status_if((status == Status.CONVERGED) & ~is_met, Status.STALLED, status)
    vouched = (status == Status.CONVERGED) & (
        fixed.rule.is_level(point) if problem.tolerances.are_given else True
    )
    failed = (
        (status == Status.DIVERGED)
        | (status == Status.NOT_FINITE)
        | (status == Status.NO_ROOT)
        | (status == Status.FLAT)
        | (status == Status.INFEASIBLE)
    )
    stationary = jnp.where(failed, jnp.nan, vouched)
    route = start, problem.tolerances, problem.rate, problem.optax
    unit = _unit(run.point.evaluation.curvature)
    setting = kkt.at_active_set(objective, point.evaluation), region
    solution = setting, route, point, scale, stationary, jnp.bool_(problem.plan.seeks_root), unit
    multipliers = violation = None
    if constraints := objective.constraints:
        (x, (value, grad, aux, _)), estimate = kkt.differentiable(*solution)
        multipliers = constraints.layout.unflatten(0 - objective.sign * estimate)
        violation = jax.lax.stop_gradient(largest(constraints.excess(point.evaluation.aux.values)))
    else:
        x, (value, grad, aux, _) = implicit.differentiable(*solution)

    matrix, kept = None, {"solution_tolerance": _solution_tolerance(fixed, run, point.x, scale)}
    if problem.plan.covariance:
        free = region.free(x, region.projected_gradient(x, point.evaluation.grad))
        matrix, kept["std_err"] = covariance(setting[0], x, free & ~failed)
    x, value, grad = as_seen(problem, x, value, grad)
    state = {problem.plan.method: kept}
    counts = run.steps, run.evaluations
    return Result(
        x, value, grad, *counts, status, aux, matrix, None, state, carry, multipliers, violation
    )


def preview(problem: Problem, run: Run) -> dict[str, Any]:
    """Return those fields of a running run's `Result` that take no evaluation."""
    point, carry = _parted(run.point)
    value, grad, aux, _ = unpenalised(point.evaluation)
    x, value, grad = as_seen(problem, _answer(problem, run), value, grad)
    known = {"x": x, "carry": carry, "steps": run.steps, "evaluations": run.evaluations}
    if not _evaluates_again(problem):
        known |= {"value": value, "grad": grad, "aux": aux}
    return known | {"status": run.status}


def _unit(model: Linearisation | None) -> tuple[Array, Array] | None:
    """Return a factor for the residuals that makes their slopes about 1, and their weights."""
    if model is None:
        return None
    steepest = largest(model.lengths)
    return jnp.where(steepest > 0, 1 / steepest, 1), model.weights


def calls_function(problem: Problem) -> bool:
    """Whether `finish` evaluates the user's function, when it is not being differentiated."""
    is_unproved = problem.plan.seeks_root and problem.tolerances.are_given
    is_judged = is_unproved or problem.plan.is_stochastic or bool(problem.objective.constraints)
    return is_judged or problem.plan.covariance or _evaluates_again(problem)


def _evaluates_again(problem: Problem) -> bool:
    """Whether the run's last evaluation may be of a batch, or of another point than its answer."""
    return bool(problem.plan.batch_size or (problem.optax and problem.optax.average))


def _last_point(
    problem: Problem, x0: Array, run: Run, is_near: bool
) -> tuple[Array, Point, Arrays | None]:
    """Return the status, the point to report, evaluated on all the rows, and its carry."""
    status, objective = run.status, problem.objective
    if problem.plan.is_stochastic and not is_near:
        blown_up = _has_blown_up(objective.with_carry(_parted(run.point)[1]), x0, run.point.x)
        status = status_if((status == Status.MAX_STEPS) & blown_up, Status.DIVERGED, status)
    point = run.point
    if run.rule.best is not None:
        # A tolerance that was met vouches for the iterate itself.
        x = select(status == Status.MAX_STEPS, _answer(problem, run), point.x)
        point = select(status == Status.DIVERGED, run.rule.best, point._replace(x=x))
    point, carry = _parted(point)
    if _evaluates_again(problem):
        point = Point(point.x, objective.with_carry(carry).evaluate(point.x))
        broken = (status == Status.MAX_STEPS) & ~is_finite(point.evaluation)
        if problem.plan.batch_size and problem.optax:
            # Bad rows that the method passes over spoil this mean too, which is no failure.
            epoch = steps_per_epoch(objective.rows, problem.plan.batch_size)
            broken &= ~problem.optax.bears_bad_rows(run.method, epoch)
        status = status_if(broken, Status.DIVERGED, status)
    return status, Point(point.x, point.evaluation._replace(curvature=None)), carry


def _answer(problem: Problem, run: Run) -> Array:
    """Return the point that a run which is cut short reports."""
    x = run.point.x
    return problem.optax.answer(x, run.method) if problem.optax else x


def _parted(point: Point) -> tuple[Point, Arrays | None]:
    """Return `point` with the user's own aux, and the carry that it was evaluated with."""
    if not isinstance(carried := point.evaluation.aux, Carried):
        return point, None
    return Point(point.x, point.evaluation._replace(aux=carried.aux)), carried.given


def _solution_tolerance(problem: Problem, run: Run, x: Array, scale: Array) -> Array:
    """Return how far from `x` the solution may lie. A date is scaled by its travel."""
    travel, tight = 1 + jnp.abs(x - run.rule.origin), tolerance(x)
    if problem.tolerances.are_given:
        return jnp.maximum(_USER_SLACK * jnp.minimum(travel, scale), 512 * tight**2 * jnp.abs(x))
    spacing = run.rule.spacing
    if problem.plan.method == "lm":
        lengths = run.point.evaluation.curvature.lengths
        balanced = tight / 16 * jnp.fmin(largest(lengths * x) / lengths, scale)
        spacing = jnp.where(spacing > 0, spacing, balanced)
    span = jnp.minimum(jnp.abs(x), jnp.maximum(travel, 256 * tight * jnp.abs(x)))
    return 2 * jnp.maximum(tight * span, spacing)


def _has_blown_up(objective: Objective, x0: Array, x: Array) -> Array:
    """Whether a stochastic run ended far out, and far worse than it began over all the rows."""

    def is_worse() -> Array:
        first, last = jax.lax.map(objective.value, jnp.stack([x0, x]))
        return last - first > RUNAWAY * jnp.abs(first)

    return jax.lax.cond(is_far(x0, x), is_worse, lambda: jnp.bool_(False))


def is_far(x0: Any, x: Any) -> Any:
    """Whether `x` lies far out from `x0`, both in NumPy or both in JAX."""
    return abs(x).max() > RUNAWAY * (1 + abs(x0).max())


def as_seen(problem: Problem, x: Any, value: Any, grad: Any) -> Trace:
    """Give flat vectors the user's shapes, and values the user's sign."""
    sign, unflatten = problem.objective.sign, problem.objective.layout.unflatten
    if x is None:
        return Trace(None, sign * value, None)
    return Trace(unflatten(x), sign * value, unflatten(sign * grad))


def _record_all(point: Point) -> Trace:
    return Trace(point.x, *unpenalised(point.evaluation)[:2])


def _record_value(point: Point) -> Trace:
    return Trace(None, unpenalised(point.evaluation).value, None)


RECORDS = {False: None, True: _record_all, "value": _record_value}


def make_trace(problem: Problem, rows: Trace, resume: Result | None, traced: bool) -> Trace:
    trace = as_seen(problem, *rows)
    if resume is None or resume.trace is None:
        return trace
    if (resume.trace.x is None) != (trace.x is None):
        raise ValueError("resume has another kind of trace. Pass the same trace= as before.")

    def join(old: Any, new: Any) -> Any:
        if not traced:
            return np.concatenate([np.asarray(old)[: int(resume.steps) + 1], new])
        head = new[: len(old)]
        return new.at[: len(old)].set(jnp.where(jnp.isnan(head), old[: len(new)], head))

    return jax.tree.map(join, resume.trace, trace)
