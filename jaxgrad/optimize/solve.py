"""Run a checked problem, inside or outside a trace."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxgrad.optimize import implicit, rounds
from jaxgrad.optimize.footprint import check_memory
from jaxgrad.optimize.history import RECORDS, make_trace
from jaxgrad.optimize.outset import begin
from jaxgrad.optimize.plan import Schedule
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.resume import restore, saved
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Evaluation, Run
from jaxgrad.optimize.trees import is_traced
from jaxgrad.optimize.verdict import calls_function, finish
from jaxgrad.reporting import progress_bar, warn_unconverged
from jaxgrad.runtime.programs import batch_size, jitted, outermost

UNKNOWN_LENGTH = "multistart returns a list of unknown length. Under jit, vmap the solver."

_finish = outermost(finish, is_foreign=True)


def solve(problem: Problem, x0: Any, schedule: Schedule) -> Result:
    """Return the result, and outside a trace warn of a failure."""
    check_memory(problem, schedule, batch_size((problem, x0)))
    return _solve(problem, x0, schedule)


def _solve(problem: Problem, x0: Any, schedule: Schedule) -> Result:
    record = RECORDS[schedule.trace]
    problem, x0, run = begin(problem, x0)
    traced = is_traced((problem, x0, run, schedule.max_steps, schedule.resume))
    if traced and problem.objective.data is not None:
        problem = problem.with_data(problem.objective.data.kept_alive())
    if schedule.resume is not None:
        if traced:
            evaluate = functools.partial(_evaluate_traced, problem, run)
        else:
            evaluate = functools.partial(rounds.evaluate_eagerly, problem, run, record)
        run = restore(problem, run, schedule.resume, evaluate)
    if traced:
        length = _trace_length(schedule)
        result, run, rows = _solve_traced(problem, x0, run, schedule.max_steps, record, length)
    else:
        total = schedule.max_steps if schedule.is_given or schedule.is_planned else None
        with progress_bar(schedule.progress, total, "step") as show:
            report = functools.partial(_report, show, problem) if schedule.progress else None
            run, rows = rounds.run_eagerly(problem, run, schedule.max_steps, record, report)
        result = _finish(problem if calls_function(problem) else problem.bare(), x0, run)

    result = dataclasses.replace(
        result,
        trace=rows and make_trace(problem, rows, schedule.resume, traced),
        state={name: kept | saved(problem, run) for name, kept in result.state.items()},
    )
    expected = (Status.CONVERGED, Status.MAX_STEPS if schedule.is_planned else None)
    if not traced and int(result.status) not in expected:
        warn_unconverged(result.message)
    return result


def solve_each(starts: Any, problem: Problem, schedule: Schedule) -> Result:
    """Return the results from `starts`, which have a leading axis, as NumPy arrays."""
    check_memory(problem, schedule, len(jax.tree.leaves(starts)[0]))
    _trace_length(schedule)
    max_steps = None if schedule.trace else schedule.max_steps
    fixed = schedule if schedule.trace else schedule._replace(max_steps=None)
    results = _solve_each(starts, problem, max_steps, fixed)
    if is_traced(results):
        raise TypeError(UNKNOWN_LENGTH)
    return jax.device_get(results)


@functools.partial(jitted, static=["schedule"])
def _solve_each(starts: Any, problem: Problem, max_steps: Any, schedule: Schedule) -> Result:
    """One program, with the steps as an operand unless they are the length of a trace."""
    schedule = schedule if max_steps is None else schedule._replace(max_steps=max_steps)
    return jax.vmap(lambda x0: _solve(problem, x0, schedule))(starts)


@functools.partial(jitted, static=("record", "length"))
def _solve_traced(
    problem: Problem, x0: Array, run: Run, max_steps: Array, record: Any, length: int
) -> tuple[Result, Run, Any]:
    fixed, run = jax.lax.stop_gradient((problem, run))
    run, rows = rounds.run_in_trace(fixed, run, max_steps, record, length)
    return finish(problem, x0, run), run, implicit.undifferentiable(rows, (problem, x0))


@jitted
def _evaluate_traced(problem: Problem, run: Run, x: Array) -> Evaluation:
    problem, x = jax.lax.stop_gradient((problem, x))
    return problem.evaluate(run.method._replace(trial=x), run.evaluations)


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


def _report(show: Callable[..., None], problem: Problem, run: Run) -> None:
    show(int(run.steps), value=float(problem.objective.as_seen(run.point.evaluation.value)))
