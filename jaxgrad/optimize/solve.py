"""Run a checked problem, inside or outside a trace, and make its `Result`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize import drivers, implicit, rounds
from jaxgrad.optimize.covariance import covariance
from jaxgrad.optimize.layout import is_traced
from jaxgrad.optimize.linalg import largest
from jaxgrad.optimize.outset import begin
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.result import Result, Trace
from jaxgrad.optimize.resume import restore
from jaxgrad.optimize.roots import has_underflowed, root_status
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Point, Run, is_finite, select, status_if
from jaxgrad.optimize.stopping import RUNAWAY
from jaxgrad.optimize.watch import tolerance
from jaxgrad.reporting import progress_bar, warn_unconverged

# How far the true solution may lie from a converged `x`: relative to its scale when the user chose
# where to stop, and otherwise in default tolerances, as the default test is an estimate.
_USER_SLACK = 1e-2
_DEFAULT_SLACK = 2


class Schedule(NamedTuple):
    """How long to run, and what to show of it."""

    max_steps: Any
    # Whether the user gave the length, and whether running all of it is the expected end.
    is_given: bool
    is_planned: bool
    trace: bool | str
    progress: bool
    resume: Result | None


def solve(problem: Problem, x0: Any, schedule: Schedule) -> Result:
    """Return the result, and outside a trace warn of a failure."""
    record = _RECORDS[schedule.trace]
    problem, run = begin(problem, x0)
    fresh = run
    if schedule.resume is not None:
        run = restore(problem, run, schedule.resume)
    traced = is_traced((problem, run, schedule.max_steps))
    if traced:
        length = _trace_length(schedule)
        result, run, rows = _solve_traced(problem, fresh, run, schedule.max_steps, record, length)
    else:
        total = schedule.max_steps if schedule.is_given or schedule.is_planned else None
        with progress_bar(schedule.progress, total, "step") as show:
            report = functools.partial(_report, show, problem) if schedule.progress else None
            run, rows = rounds.run_eagerly(problem, run, schedule.max_steps, record, report)
        result = drivers.jit_loop(_finish)(problem, fresh.point.x, run)

    result = dataclasses.replace(
        result,
        trace=rows and _make_trace(problem, rows, schedule.resume, traced),
        state={name: (*kept, *jax.tree.leaves(run)) for name, kept in result.state.items()},
    )
    expected = (Status.CONVERGED, Status.MAX_STEPS if schedule.is_planned else None)
    if not traced and int(result.status) not in expected:
        warn_unconverged(result.message)
    return result


@functools.partial(jax.jit, static_argnames=("record", "length"))
def _solve_traced(
    problem: Problem, fresh: Run, run: Run, max_steps: Array, record: Any, length: int
) -> tuple[Result, Run, Any]:
    fixed, fresh, run = jax.lax.stop_gradient((problem, fresh, run))
    run, rows = rounds.run_traced(fixed, run, max_steps, record, length)
    return _finish(problem, fresh.point.x, run), run, rows


def _finish(problem: Problem, x0: Array, run: Run) -> Result:
    """Return the result without its trace and its run. Only `problem` is differentiated."""
    objective, region = problem.objective, problem.region
    fixed = jax.lax.stop_gradient(problem)
    status, point = run.status, run.point
    if problem.plan.batch_size:
        blown_up = (status == Status.MAX_STEPS) & _has_blown_up(fixed, x0, point.x)
        status = status_if(blown_up, Status.DIVERGED, status)
    if run.rule.best is not None:
        point = select(status == Status.DIVERGED, run.rule.best, point)
    if problem.plan.batch_size:
        point = Point(point.x, fixed.objective.evaluate(point.x))
        broken = (status == Status.MAX_STEPS) & ~is_finite(point.evaluation)
        status = status_if(broken, Status.DIVERGED, status)
    point = Point(point.x, point.evaluation._replace(curvature=None))

    if problem.tolerances.are_given:
        scale = jnp.abs(point.x) + jnp.minimum(jnp.abs(x0).max(), 1)
        slack, span = _USER_SLACK, scale
    else:
        watch = run.rule.watch
        tested = jnp.maximum(run.rule.scale, jnp.abs(point.x))
        scale = jnp.where(run.rule.stationary, tested, watch.scale(point.x, run.method.trial))
        slack, span = _DEFAULT_SLACK * tolerance(point.x), watch.span(point.x, scale)
    if problem.plan.seeks_root:
        status = root_status(fixed, run._replace(status=status), scale, slack)
    # Only these runs hold all their residuals at once; the others take rows a block at a time.
    is_whole = objective.data is None or problem.plan.method == "lm" or problem.plan.seeks_root
    if objective.squares and is_whole and not problem.tolerances.are_given:
        claimed = (status == Status.CONVERGED) | (status == Status.NO_ROOT)
        status = status_if(claimed & has_underflowed(fixed, point, scale), Status.STALLED, status)
    vouched = (status == Status.CONVERGED) & (
        fixed.rule.is_level(point) if problem.tolerances.are_given else True
    )
    failed = (
        (status == Status.DIVERGED) | (status == Status.NOT_FINITE) | (status == Status.NO_ROOT)
    )
    verdict = jnp.where(failed, jnp.nan, vouched)
    x, (value, grad, aux, _) = implicit.differentiable(
        (objective, region), point, scale, verdict, jnp.bool_(problem.plan.seeks_root)
    )

    matrix = None
    if problem.plan.covariance:
        free = region.free(x, region.steepest(x, grad))
        matrix = covariance(objective, x, free & ~failed)
    x, value, grad = _as_seen(problem, x, value, grad)
    state: Any = {problem.plan.method: (slack * span,)}
    return Result(x, value, grad, run.steps, run.evaluations, status, aux, matrix, None, state)


def _has_blown_up(problem: Problem, x0: Array, x: Array) -> Array:
    """Whether a stochastic run ended far out, and far worse than it began over all the rows."""

    def is_worse() -> Array:
        first, last = jax.lax.map(problem.objective.value, jnp.stack([x0, x]))
        return last - first > RUNAWAY * jnp.abs(first)

    is_far = largest(x) > RUNAWAY * (1 + largest(x0))
    return jax.lax.cond(is_far, is_worse, lambda: jnp.bool_(False))


def _as_seen(problem: Problem, x: Any, value: Any, grad: Any) -> Trace:
    """Give flat vectors the user's shapes, and values the user's sign."""
    as_seen, unflatten = problem.objective.as_seen, problem.objective.layout.unflatten
    if x is None:
        return Trace(None, as_seen(value), None)
    return Trace(unflatten(x), as_seen(value), unflatten(as_seen(grad)))


def _record_all(point: Point) -> Trace:
    return Trace(point.x, point.evaluation.value, point.evaluation.grad)


def _record_value(point: Point) -> Trace:
    return Trace(None, point.evaluation.value, None)


_RECORDS = {False: None, True: _record_all, "value": _record_value}


def _trace_length(schedule: Schedule) -> int:
    if schedule.progress:
        raise ValueError("progress cannot be shown inside jit, vmap or grad. Leave it out there.")
    if not schedule.trace:
        return 0
    if not (schedule.is_given or schedule.is_planned) or is_traced(schedule.max_steps):
        raise ValueError(
            "trace inside jit, vmap or grad has a fixed length. Pass max_steps as a Python number."
        )
    return schedule.max_steps + 1


def _make_trace(problem: Problem, rows: Trace, resume: Result | None, traced: bool) -> Trace:
    trace = _as_seen(problem, *rows)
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


def _report(show: Callable[..., None], problem: Problem, run: Run) -> None:
    show(int(run.steps), value=float(problem.objective.as_seen(run.point.evaluation.value)))
