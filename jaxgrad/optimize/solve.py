"""Run a checked problem, inside or outside a trace."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxgrad.optimize import rounds
from jaxgrad.optimize.history import RECORDS, make_trace
from jaxgrad.optimize.outset import begin
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.resume import restore, saved
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Run
from jaxgrad.optimize.trees import is_traced
from jaxgrad.optimize.verdict import calls_function, finish
from jaxgrad.programs import outermost
from jaxgrad.reporting import progress_bar, warn_unconverged

_finish = outermost(finish, is_foreign=True)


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
    record = RECORDS[schedule.trace]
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
        result = _finish(problem if calls_function(problem) else problem.bare(), fresh.point.x, run)

    result = dataclasses.replace(
        result,
        trace=rows and make_trace(problem, rows, schedule.resume, traced),
        state={name: kept | saved(problem, run) for name, kept in result.state.items()},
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
    run, rows = rounds.run_in_trace(fixed, run, max_steps, record, length)
    return finish(problem, fresh.point.x, run), run, rows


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
