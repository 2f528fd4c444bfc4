"""The stationarity test of a candidate for convergence, and the restart of one that fails it."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize import packing
from jaxgrad.optimize.convergence import newton_cg
from jaxgrad.optimize.convergence.newton_cg import NewtonCgState
from jaxgrad.optimize.convergence.scales import IDLE_STEPS, LEAST_ULPS
from jaxgrad.optimize.methods.descent import rounding
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.status import CANDIDATE, RUNNING, Status
from jaxgrad.optimize.stepper import Point, Run, status_if

# A run has stalled once this many tests in a row have failed with no gain between them.
_MOST_FAILURES = 4
# A test gets this many probes and one for every two steps of the run, but with few coordinates
# only two for each and the spare ones.
_LEAST_PROBES = 20
_SPARE_PROBES = 5
# The shortest probe, in units of the last digit of a coordinate.
_FEWEST_ULPS = 8


def begin(problem: Problem, run: Run) -> NewtonCgState:
    """Return the test of `run`, which is over at once unless the run is a candidate."""
    x = run.point.x
    most = jnp.minimum(_LEAST_PROBES + run.steps // 2, 2 * len(x) + _SPARE_PROBES)
    stopping = run.rule
    # A large coordinate may be the offset of a narrow peak, which needs short probes, or so wide
    # that they feel only noise. Both are tried once the method has failed to improve on the point.
    is_stuck = stopping.failures >= _MOST_FAILURES - 2
    other = jnp.where(stopping.failures == _MOST_FAILURES - 2, _FEWEST_ULPS, jnp.inf)
    scale = stopping.path.scale(x, run.method.trial)
    scale = stopping.path.span(x, scale, jnp.where(is_stuck, other, LEAST_ULPS).astype(x.dtype))
    is_final = is_stuck | stopping.is_nothing(run.point.evaluation.value)
    return newton_cg.begin(
        problem.region,
        run.point,
        scale,
        jnp.where(run.status == CANDIDATE, most, 0),
        is_final | (not hasattr(problem.method, "restart")),
    )


def probe(
    problem: Problem, point: Point, test: NewtonCgState, turns: Array | None = None
) -> NewtonCgState:
    """Go on with `test` to its end, or for so many `turns`."""
    first = test.made

    def goes_on(test: NewtonCgState) -> Array:
        return ~test.ended if turns is None else ~test.ended & (test.made - first < turns)

    def turn(test: NewtonCgState) -> NewtonCgState:
        place = newton_cg.place(problem.region, point, test)
        return newton_cg.advance(
            problem.region, point, test, Point(place, problem.objective.evaluate(place))
        )

    return packing.while_loop(goes_on, turn, test)


def conclude(problem: Problem, run: Run, test: NewtonCgState) -> Run:
    """Return the candidate `run` with the outcome of its `test`."""
    method: Any = problem.method
    stopping, state, steps = run.rule, run.method, run.steps
    # A method that cannot restart may crawl for a long time, so its tests are spaced ever wider.
    wait, failures = IDLE_STEPS + steps // 8, stopping.failures
    value = problem.region.penalised(run.point.x, run.point.evaluation.value)
    if hasattr(method, "restart"):
        state = method.restart(state, run.point, test.step * test.scale, test.scale)
        wait = jnp.int32(1)
        failures = jnp.where(value + rounding(value) < stopping.failed_at, 1, failures + 1)

    status = status_if(failures >= _MOST_FAILURES, Status.STALLED, RUNNING)
    if problem.plan.method == "lm" and not problem.tolerances.are_given:
        # Probes see the squares, whose conditioning is the square of the Jacobian's.
        solved = (status == Status.STALLED) & method.is_blurred(run.point)
        status = status_if(solved, Status.CONVERGED, status)
    tol, step_tol, _ = problem.tolerances
    # A stationary point that misses the user's mark is as far as the run can get.
    is_enough = step_tol is not None or not problem.tolerances.are_given
    status = status_if(test.stationary, Status.CONVERGED if is_enough else Status.STALLED, status)
    if tol is not None:
        # With tol=0 every step is run, so a stall counts as a step that goes nowhere.
        idle = (tol == 0) & (status == Status.STALLED)
        steps, status = steps + idle, status_if(idle, RUNNING, status)
    stopping = stopping._replace(
        path=stopping.path._replace(idle=jnp.int32(0)),
        next_test=steps + wait,
        failures=failures,
        failed_at=jnp.minimum(value, stopping.failed_at),
        stationary=test.stationary,
        scale=test.scale,
    )
    return Run(run.point, state, stopping, steps, run.evaluations + test.made, status)
