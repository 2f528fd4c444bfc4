"""Have a candidate for convergence tested, and end its run or send it on."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize import kkt
from jaxgrad.optimize.branches import namespace, only_if, select
from jaxgrad.optimize.constraints import unpenalised
from jaxgrad.optimize.convergence import newton_cg, passes, quadratic, roots, solves, stationarity
from jaxgrad.optimize.convergence.newton_cg import Search
from jaxgrad.optimize.convergence.passes import (
    NOISY,
    OPEN,
    PASSED,
    PLATEAU,
    Candidate,
    Scalar,
    Test,
)
from jaxgrad.optimize.convergence.stopping import IDLE_STEPS, RUN_OFF
from jaxgrad.optimize.linalg import tolerance
from jaxgrad.optimize.methods import FIXED_RATE_METHODS
from jaxgrad.optimize.methods.augmented_lagrangian import Feasibility
from jaxgrad.optimize.methods.descent import NOISE_ULPS, Restart, rounding
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.status import CANDIDATE, RUNNING, Status
from jaxgrad.optimize.stepper import MethodState, Point, Run, status_if
from jaxgrad.runtime.programs import outermost

# Up to this many parameters, every coordinate is probed.
_DENSE_SIZE = 32
# A run has stalled once this many tests in a row have failed with no gain between them.
_MOST_FAILURES = 3
# Conjugate gradients get this many products, and one for every two steps of the run.
_LEAST_PRODUCTS = 20


def confirm_traced(problem: Problem, run: Run) -> Run:
    """Return `run` after its test, or as it is if it is no candidate."""
    is_candidate = run.status == CANDIDATE

    def search(candidate: Candidate) -> Search:
        begun = _begin_search(problem, run, candidate)
        begun = begun._replace(left=is_candidate * begun.left)
        return _go_on_searching(problem, run.point, candidate, begun, None)

    met = _feasibility(problem, run) if problem.objective.constraints else None
    candidate = _candidate(problem, run, met)
    test, made = _first_probes(candidate, search)
    test = jax.lax.while_loop(
        lambda test: is_candidate & (test.outcome == OPEN),
        lambda test: _pass(_evaluate_all, problem, run.point, candidate, test),
        test,
    )
    error = _root_error(problem, run.point) if problem.plan.seeks_root else None
    test, error = solves.review(run, test, error)
    after = select(is_candidate, _conclude(problem, run, candidate, test, made, error, met), run)
    run = run._replace(method=select(is_candidate, met.state, run.method)) if met else run
    return after._replace(method=_restarted(_restart, problem, run, after, test))


@np.errstate(all="ignore")
def confirm_eagerly(problem: Problem, run: Run, chunks: Callable[[], Iterator[int]]) -> Run:
    """Return a candidate `run` after its test, which is made in NumPy.

    `chunks()` yields how many evaluations to make before Ctrl-C is heard again.
    """
    met = _feasibility_eagerly(problem, run) if problem.objective.constraints else None
    region, host, met = jax.tree.map(np.asarray, (problem.region, run._replace(method=None), met))
    problem = problem._replace(region=region)

    def search(candidate: Candidate) -> Search:
        found, lengths = _begin_search_eagerly(problem, host, candidate), chunks()
        while True:
            found = _search_eagerly(problem, run.point, candidate, found, np.int32(next(lengths)))
            found = jax.tree.map(np.asarray, found)
            if not found.goes_on:
                return found

    candidate = _candidate(problem, host, met)
    test, made = _first_probes(candidate, search)
    while test.outcome == OPEN:
        test = _pass(_evaluate_on_host, problem, host.point, candidate, test)
    error = np.asarray(_root_error_eagerly(problem, run.point)) if problem.plan.seeks_root else None
    test, error = solves.review(host._replace(method=run.method), test, error)
    after = _conclude(problem, host, candidate, test, made, error, met)
    host = host._replace(method=met.state if met else run.method)
    method = _restarted(_restart_eagerly, problem.bare(), host, after, test)
    return after._replace(point=run.point, method=method)


def _feasibility(problem: Problem, run: Run) -> Feasibility:
    return problem.lagrangian.feasibility(run.method, run.point, problem.region)


def _candidate(problem: Problem, run: Run, met: Feasibility | None) -> Candidate:
    x, stopping, xp = run.point.x, run.rule, namespace(run.point.x)
    merit, model = problem.rule.merit(run.point), run.point.evaluation.curvature
    scale = abs(x) + xp.minimum(stopping.reach, 1)
    can_improve = problem.plan.method not in FIXED_RATE_METHODS
    origin = stopping.origin
    if met:  # Constraints alone may have moved a coordinate, which then has lost no effect.
        is_unused = met.state.is_unused & (unpenalised(run.point.evaluation).grad == 0)
        origin = xp.where(is_unused, x, origin)
    return Candidate(
        region=problem.region,
        x=x,
        scale=xp.where(scale > np.finfo(x.dtype).tiny / tolerance(x) ** 2, scale, 1),
        origin=origin,
        progress=abs(stopping.first_value - merit) / abs(merit),
        is_stuck=(merit + rounding(merit) >= stopping.failed_at) & can_improve,
        is_fitted=np.False_ if model is None else model.is_least(x),
        can_improve=np.bool_(can_improve),
    )


def _first_probes(
    candidate: Candidate, search: Callable[[Candidate], Search]
) -> tuple[Test, Scalar]:
    """Return a new test, and how many evaluations it took to choose its probes."""
    scale, xp = candidate.scale, namespace(candidate.x)
    if len(scale) > _DENSE_SIZE:
        found = search(candidate)
        return newton_cg.first_pass(candidate, found), found.made
    probes = xp.diag(tolerance(scale) * scale)
    return passes.begin(probes, scale, xp.zeros((), scale.dtype), np.False_), 0


def _tested(problem: Problem, point: Point) -> tuple[Objective, Array]:
    """Return the function that the method minimises, and its gradient at `point`."""
    objective = kkt.at_active_set(problem.objective, point.evaluation)
    if problem.plan.method != "lm":
        return objective, point.evaluation.grad
    # In this unit no square overflows.
    model = point.evaluation.curvature
    unit = model.unit(point.x)
    objective = dataclasses.replace(objective, unit=unit * model.weights)
    return objective, 2 * unit * model.norm * (unit * model.slopes)


def _evaluate_all(objective: Objective, places: Array) -> tuple[Array, Array]:
    return jax.lax.map(lambda x: tuple(objective.evaluate(x)[:2]), places)


def _evaluate_on_host(objective: Objective, places: Array) -> tuple[Array, Array]:
    return jax.tree.map(np.asarray, _evaluate_eagerly(objective, places))


def _pass(
    evaluate: Callable[[Objective, Array], tuple[Array, Array]],
    problem: Problem,
    point: Point,
    candidate: Candidate,
    test: Test,
) -> Test:
    objective, grad = _tested(problem, point)
    places = quadratic.places(problem.region, point.x, grad, test.probes, candidate.to_zero)
    return stationarity.advance(candidate, grad, test, places, *evaluate(objective, places))


def _begin_search(problem: Problem, run: Run, candidate: Candidate) -> Search:
    objective, grad = _tested(problem, run.point)
    most = _LEAST_PRODUCTS + run.steps // 2
    return newton_cg.begin(
        lambda x: objective.evaluate(x).grad, candidate, grad, most, run.rule.failures > 0
    )


def _go_on_searching(
    problem: Problem, point: Point, candidate: Candidate, search: Search, turns: Array | None
) -> Search:
    objective, grad = _tested(problem, point)
    return newton_cg.go_on(lambda x: objective.evaluate(x).grad, candidate, grad, search, turns)


def _root_error(problem: Problem, point: Point) -> Array:
    is_large = problem.plan.is_matrix_free
    scale = point.evaluation.curvature.equations.scale if is_large else jnp.abs(point.x)
    return roots.backward_error(problem.objective, problem.region, point.x, scale)


def _conclude(
    problem: Problem,
    run: Run,
    candidate: Candidate,
    test: Test,
    made: Scalar,
    error: Scalar,
    met: Feasibility | None,
) -> Run:
    """Return `run` with its status and its rule's state. `error` is that of a root."""
    x, stopping, steps, xp = run.point.x, run.rule, run.steps, namespace(run.point.x)
    is_stuck = candidate.is_stuck
    is_stationary = (test.outcome == PASSED) | (test.outcome == NOISY)
    failed_at = xp.minimum(problem.rule.merit(run.point), stopping.failed_at)
    if met:
        # Until the constraints hold, progress is in their residuals and not in the value.
        is_stuck = xp.where(met.holds, is_stuck, met.is_stuck)
        failed_at = xp.where(met.holds, failed_at, np.inf)
        is_stationary &= met.holds
    failures = is_stuck * stopping.failures + np.int32(1)
    is_over = (failures >= _MOST_FAILURES) | (test.outcome == PLATEAU)
    if problem.plan.method in FIXED_RATE_METHODS:
        # No step will ever take a fixed rate off a point with no slope.
        is_over |= ~problem.region.projected_gradient(x, run.point.evaluation.grad).any()
    is_flat = (test.outcome == PLATEAU) | test.coordinates.on_plateau
    status = status_if(is_over, status_if(is_flat, Status.FLAT, Status.STALLED), RUNNING)
    tol, step_tol, _ = problem.tolerances
    # A stationary point that misses the user's mark is as far as the run can get.
    is_enough = step_tol is not None or not problem.tolerances.are_given
    solved = Status.CONVERGED if is_enough else Status.STALLED
    if met:
        status = status_if(is_over & met.is_hopeless, Status.INFEASIBLE, status)
    if error is None:
        status = status_if(is_stationary, solved, status)
    else:
        # A restart weighs the equations anew, so one is tried before a root is given up.
        eps = float(np.finfo(x.dtype).eps)
        is_last = candidate.is_stuck | ~candidate.can_improve
        status = status_if(is_stationary & is_last, Status.NO_ROOT, status)
        is_root = is_stationary & (error <= xp.where(is_last, solves.loose(x), NOISE_ULPS * eps))
        is_root |= is_over & ~is_flat & (error <= roots.ROOT_ULPS * eps)
        status = status_if(is_root, solved, status)
    # A point that has not plainly passed is not the end of a run that was still on its way out.
    size = abs(x).max()
    has_run_off = size > RUN_OFF * xp.where(is_flat, 1 + stopping.first_size, stopping.settled_size)
    status = status_if(
        has_run_off & (status != RUNNING) & (test.outcome != PASSED), Status.DIVERGED, status
    )
    if tol is not None:
        # With tol=0 every step is run, so a stall counts as a step that goes nowhere.
        idle = (tol == 0) & (status != RUNNING) & (status != Status.CONVERGED)
        steps, status = steps + idle, status_if(idle, RUNNING, status)
    stopping = stopping._replace(
        reach=xp.where((status == RUNNING) & candidate.can_improve, abs(x), stopping.reach),
        idle=np.int32(0),
        # A fixed rate may crawl for a long time, so its tests are spaced ever wider.
        next_test=steps + ~candidate.can_improve * (IDLE_STEPS + steps // 8),
        failures=failures,
        failed_at=failed_at,
        spacing=test.coordinates.spacing,
    )
    evaluations = run.evaluations + made + test.passes * (2 * len(test.probes) + 2)
    return run._replace(rule=stopping, steps=steps, evaluations=evaluations, status=status)


def _restarted(
    restart: Callable[[Problem, Run, Test], MethodState],
    problem: Problem,
    run: Run,
    after: Run,
    test: Test,
) -> MethodState:
    """Return the state of the method of `run`, for what it is `after` its test."""
    if problem.plan.method in FIXED_RATE_METHODS:
        return run.method
    goes_on = (run.status == CANDIDATE) & (after.status == int(RUNNING))
    return only_if(goes_on, lambda: restart(problem, run, test), run.method)


def _restart(problem: Problem, run: Run, test: Test) -> MethodState:
    """Return the state of the method, aimed along the step of a `test` that failed."""
    method: Any = problem.method
    step, escapes, axes = test.way_down
    step = jnp.where(jnp.isfinite(step), step, 0)
    sure = jnp.where(escapes, step, 0)
    return method.restart(
        run.method, run.point, Restart(step, sure, axes, test.coordinates.spacing)
    )


_evaluate_eagerly = outermost(_evaluate_all, is_foreign=True)
_begin_search_eagerly = outermost(_begin_search, is_foreign=True)
_search_eagerly = outermost(_go_on_searching, is_foreign=True)
_root_error_eagerly = outermost(_root_error, is_foreign=True)
_feasibility_eagerly = outermost(_feasibility, is_foreign=True)
_restart_eagerly = outermost(_restart)
