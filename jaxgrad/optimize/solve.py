"""Run a checked problem, inside or outside a trace.

The outer loop turns the stepper until the run ends, or pauses as a candidate for convergence. A
candidate is tested, and goes on if it fails; nearly every run has one round. The test is a loop of
its own, so that the turns of the stepper, which are many more, carry none of its state.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgrad.data.sources import Callback
from jaxgrad.optimize import bracketing, chunked_vmap, implicit, loops, packing
from jaxgrad.optimize.callback import run_with_callback
from jaxgrad.optimize.constraints import unpenalised
from jaxgrad.optimize.convergence import confirm
from jaxgrad.optimize.finish import RECORDS, calls_function, finish, is_far, make_trace
from jaxgrad.optimize.footprint import check_memory
from jaxgrad.optimize.initialisation import initialise
from jaxgrad.optimize.loops import Record, Report
from jaxgrad.optimize.problem import Problem, Schedule
from jaxgrad.optimize.pytrees import as_numpy, is_traced
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.resume import restore, saved
from jaxgrad.optimize.score_test import warn_if_far
from jaxgrad.optimize.status import CANDIDATE, RUNNING, Status
from jaxgrad.optimize.stepper import Evaluation, Run, is_running, status_if
from jaxgrad.reporting import progress_bar, warn_unconverged
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import added_options, batch_size, jitted, outermost, unshared_programs

UNKNOWN_LENGTH = "multistart returns a list of unknown length. Under jit, vmap the solver."

_finish = outermost(finish, is_foreign=True)
# One pass after many steps: its time to compile is all that counts.
_finish_near = outermost(functools.wraps(finish)(functools.partial(finish, is_near=True)))


def solve(problem: Problem, x0: Any, schedule: Schedule) -> Result:
    """Return the result, and outside a trace warn of a failure."""
    check_memory(problem, schedule, batch_size((problem, x0)), is_traced((problem, x0)))
    is_large_fit = problem.plan.is_matrix_free and not problem.plan.seeks_root
    with added_options(backend.product_options() if is_large_fit else None):
        return _solve(problem, x0, schedule)


def _solve(problem: Problem, x0: Any, schedule: Schedule) -> Result:
    x0, run = initialise(problem, x0)
    traced = is_traced((problem, x0, run, schedule.max_steps, schedule.resume))
    data = problem.objective.data
    if traced and isinstance(data, Callback) and not is_traced(data):
        # The caller's program may run long after this call, so it has to hold the rows itself.
        with unshared_programs():
            return _go_on(problem.with_data(data.kept_alive()), x0, run, schedule, traced)
    return _go_on(problem, x0, run, schedule, traced)


def _go_on(problem: Problem, x0: Array, run: Run, schedule: Schedule, traced: bool) -> Result:
    record = RECORDS[schedule.trace]
    if schedule.resume is not None:
        if traced:
            evaluate = functools.partial(_evaluate_traced, problem, run)
        else:
            evaluate = functools.partial(evaluate_eagerly, problem, run, record)
        run = restore(problem, run, schedule.resume, evaluate)
    if traced:
        length = _trace_length(schedule)
        result, run, rows = _solve_traced(problem, x0, run, schedule.max_steps, record, length)
        return _with_history(problem, schedule, result, run, rows, traced)

    def conclude(run: Run, rows: Any) -> Result:
        is_near = problem.plan.is_stochastic and not is_far(*map(as_numpy, (x0, run.point.x)))
        program = _finish_near if is_near else _finish
        result = program(problem if calls_function(problem) else problem.bare(), x0, run)
        return _with_history(problem, schedule, result, run, rows, traced)

    total = schedule.max_steps if schedule.is_given or schedule.is_planned else None
    with progress_bar(schedule.progress, total, "step") as show:
        report = functools.partial(_report, show, problem) if schedule.progress else None
        go_on = functools.partial(run_eagerly, problem, record=record, report=report)
        if schedule.callback is None:
            result = conclude(*go_on(run, schedule.max_steps))
        else:
            result = run_with_callback(
                problem, run, schedule.max_steps, schedule.callback, go_on, conclude
            )
    if int(result.status) == Status.MAX_STEPS and schedule.is_planned:
        warn_if_far(problem, x0, result)
    elif int(result.status) not in (Status.CONVERGED, Status.STOPPED):
        warn_unconverged(result.message)
    return result


def _with_history(
    problem: Problem, schedule: Schedule, result: Result, run: Run, rows: Any, traced: bool
) -> Result:
    """Return `result` with its trace, and the run that `resume` needs."""
    return dataclasses.replace(
        result,
        trace=rows and make_trace(problem, rows, schedule.resume, traced),
        state={name: kept | saved(problem, run) for name, kept in result.state.items()},
    )


def solve_each(starts: Any, problem: Problem, schedule: Schedule) -> Result:
    """Return the results from `starts`, which have a leading axis, as NumPy arrays."""
    check_memory(problem, schedule, len(jax.tree.leaves(starts)[0]), traced=True)
    max_steps = None if schedule.trace else schedule.max_steps
    fixed = schedule if schedule.trace else schedule._replace(max_steps=None)
    results = _solve_each(starts, problem, max_steps, fixed)
    if is_traced(results):
        raise TypeError(UNKNOWN_LENGTH)
    return jax.device_get(results)


@functools.partial(jitted, static=["schedule"], options=lambda _: {})
def _solve_each(starts: Any, problem: Problem, max_steps: Any, schedule: Schedule) -> Result:
    """One program, with the steps as an operand unless they are the length of a trace."""
    schedule = schedule if max_steps is None else schedule._replace(max_steps=max_steps)
    return jax.vmap(lambda x0: _solve(problem, x0, schedule))(starts)


@functools.partial(jitted, static=("record", "length"))
def _solve_traced(
    problem: Problem, x0: Array, run: Run, max_steps: Array, record: Record | None, length: int
) -> tuple[Result, Run, Any]:
    fixed, run = jax.lax.stop_gradient((problem, run))
    run, rows = run_in_trace(fixed, run, max_steps, record, length)
    return finish(problem, x0, run), run, implicit.undifferentiable(rows, (problem, x0))


@jitted
def _evaluate_traced(problem: Problem, run: Run, x: Array) -> Evaluation:
    problem, x = jax.lax.stop_gradient((problem, x))
    return problem.evaluate(run.method._replace(trial=x), run.evaluations)


def _trace_length(schedule: Schedule) -> int:
    if schedule.progress:
        raise ValueError("progress cannot be shown inside jit, vmap or grad. Leave it out there.")
    if schedule.callback:
        raise ValueError(
            "callback cannot be called inside jit, vmap or grad. Leave it out there, or call the "
            "solver outside them: it compiles its own steps."
        )
    if not schedule.trace:
        return 0
    if not (schedule.is_given or schedule.is_planned) or is_traced(schedule.max_steps):
        raise ValueError(
            "trace inside jit, vmap or grad has a fixed length. Pass max_steps as a Python number."
        )
    return schedule.max_steps + 1


def _report(show: Callable[..., None], problem: Problem, run: Run) -> None:
    show(
        int(run.steps),
        value=float(problem.objective.sign * unpenalised(run.point.evaluation).value),
    )


def run_eagerly(
    problem: Problem, run: Run, max_steps: int, record: Record | None, report: Report | None
) -> tuple[Run, Any]:
    """Run outside any trace, in chunks. The test is compiled only if it is needed."""
    pieces, work = [], _work(problem)
    if problem.plan.is_bracketed:
        stepper, stage = bracketing.first_stage(problem), bracketing.enter(run)
        stage, rows = loops.run_compiled(stepper, stage, max_steps, record, report, (work, "first"))
        run, pieces = bracketing.leave(problem, run, stage), [rows]
        if int(run.status) != RUNNING or int(stage.status) == RUNNING:
            return run, rows
    while True:
        run, rows = loops.run_compiled(problem, run, max_steps, record, report, work)
        pieces.append(rows)
        if int(run.status) != CANDIDATE:
            break
        steps = int(run.steps)
        run = confirm.confirm_eagerly(problem, run, lambda: loops.chunk_lengths(work))
        if record and int(run.steps) > steps:
            pieces.append(jax.tree.map(lambda leaf: np.asarray(leaf)[None], record(run.point)))
        if int(run.status) != RUNNING:
            break
    return run, loops.join_rows(pieces)


def evaluate_eagerly(problem: Problem, fresh: Run, record: Record | None, x: Array) -> Evaluation:
    """Evaluate `x` in the program of `run_eagerly`, which repeats a run's rounding to the bit."""
    run = fresh._replace(method=fresh.method._replace(trial=x))
    return loops.run_compiled(problem, run, 0, record, None, _work(problem))[0].point.evaluation


def _work(problem: Problem) -> Hashable:
    """Return what tells how long a turn takes."""
    return hash(problem.objective.function.program), problem.objective.rows, problem.plan


def run_in_trace(
    problem: Problem, run: Run, max_steps: Array, record: Record | None, length: int
) -> tuple[Run, Any]:
    """Run inside a trace. The record has `length` rows, with NaN in those that are not reached."""
    rounds = functools.partial(_outer_loop, record=record, length=length)
    return chunked_vmap.in_chunks(rounds, problem, run, max_steps)


def _outer_loop(
    problem: Problem, run: Run, max_steps: Array, record: Record | None, length: int
) -> tuple[Run, Any]:
    def one_round(run: Run, rows: Any) -> tuple[Run, Any]:
        run, rows = loops.run_traced(problem, run, max_steps, record, rows)
        if not problem.is_tested:
            return run, rows
        if problem.skips_test is not None:
            ends = problem.skips_test & (run.status == CANDIDATE)
            run = run._replace(status=status_if(ends, Status.STOPPED, run.status))
        run = confirm.confirm_traced(problem, run)
        return run, loops.with_row(record, rows, run.steps, run)

    rows = loops.blank_rows(record, run, length)
    if problem.plan.is_bracketed:
        stepper, stage = bracketing.first_stage(problem), bracketing.enter(run)
        stage, rows = loops.run_traced(stepper, stage, max_steps, record, rows)
        run = bracketing.leave(problem, run, stage)
    if not problem.is_tested:
        return one_round(run, rows)
    goes_on = functools.partial(is_running, max_steps=max_steps)
    packed, rows = packing.while_loop(goes_on, one_round, packing.pack(run), rows)
    return packed.unpack(), rows
