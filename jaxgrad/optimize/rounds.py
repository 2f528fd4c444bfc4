"""A whole run: rounds of the stepper, each followed by a test if it ended at rest.

Nearly every run has one round. The test is a loop of its own, so that the turns of the stepper,
which are many more, carry none of its state.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgrad.optimize import lanes, loops, packing
from jaxgrad.optimize.convergence import confirm
from jaxgrad.optimize.loops import Record, Report
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.status import RESTING, RUNNING
from jaxgrad.optimize.stepper import Evaluation, Run, is_running, select
from jaxgrad.runtime.programs import outermost

_begin = outermost(confirm.begin)
_probe = outermost(confirm.probe, is_foreign=True)
_conclude = outermost(confirm.conclude)


def run_eagerly(
    problem: Problem, run: Run, max_steps: int, record: Record | None, report: Report | None
) -> tuple[Run, Any]:
    """Run outside any trace, in chunks. The test is compiled only if it is needed."""
    pieces, work = [], _work(problem)
    while True:
        run, rows = loops.run_compiled(problem, run, max_steps, record, report, work)
        pieces.append(rows)
        if int(run.status) != RESTING:
            break
        bare = problem.bare()
        test, steps = _begin(bare, run), int(run.steps)
        for turns in loops.chunk_lengths(work):
            test = _probe(problem, run.point, test, np.int32(turns))
            if test._replace(phase=np.asarray(test.phase)).ended:  # type: ignore[arg-type]
                break
        run = _conclude(bare, run, test)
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
    rounds = functools.partial(_rounds, record=record, length=length)
    return lanes.in_groups(rounds, problem, run, max_steps)


def _rounds(
    problem: Problem, run: Run, max_steps: Array, record: Record | None, length: int
) -> tuple[Run, Any]:
    def one_round(carry: tuple[Run, Any]) -> tuple[Run, Any]:
        run, rows = loops.run_traced(problem, carry[0], max_steps, record, carry[1])
        if not problem.can_rest:
            return run, rows
        test = confirm.probe(problem, run.point, confirm.begin(problem, run))
        run = select(run.status == RESTING, confirm.conclude(problem, run, test), run)
        return run, loops.with_row(record, rows, run.steps, run)

    carry = run, loops.blank_rows(record, run, length)
    if not problem.can_rest:
        return one_round(carry)
    return packing.while_loop(lambda carry: is_running(carry[0], max_steps), one_round, carry)
