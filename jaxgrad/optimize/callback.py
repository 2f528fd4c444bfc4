"""Run in stretches of a step or an epoch, and show the user's callback the result of each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgrad.data import distributed
from jaxgrad.data.minibatches import steps_per_epoch
from jaxgrad.optimize import loops
from jaxgrad.optimize.finish import preview
from jaxgrad.optimize.problem import Observer, Problem
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.status import RUNNING, Status
from jaxgrad.optimize.stepper import Run
from jaxgrad.runtime.programs import outermost, under_present_settings

_preview = outermost(preview)


def run_with_callback(
    problem: Problem,
    run: Run,
    max_steps: int,
    callback: Observer,
    go_on: Callable[[Run, int], tuple[Run, Any]],
    conclude: Callable[[Run, Any], Result],
) -> Result:
    """Return the result of `run`, at its end or where `callback` stops it.

    `go_on(run, steps)` returns the run at so many steps in all, and the new rows of its trace.
    `conclude(run, rows)` makes a whole result, which may take a pass over the data.
    """
    rows, bare = problem.objective.rows, problem.bare()
    stretch = steps_per_epoch(rows, problem.plan.batch_size or rows)
    is_joint = problem.objective.data is not None and problem.objective.data.is_joint
    pieces: list[Any] = []

    def later(run: Run, count: int) -> Callable[[], Result]:
        made = under_present_settings(lambda: conclude(run, loops.join_rows(pieces[:count])))
        return functools.cache(made)

    steps = int(run.steps)
    while True:
        goal = (steps // stretch + 1) * stretch
        run, piece = go_on(run, min(goal, max_steps))
        pieces.append(piece)
        steps, status, whole = int(run.steps), int(run.status), later(run, len(pieces))
        if steps < goal or status == Status.DIVERGED:
            return whole()
        ask = functools.partial(callback, _preview(bare, run) if status == RUNNING else {}, whole)
        if is_joint:
            whole()  # No process can make the pass alone, if only its callback reads the value.
        stops = any(distributed.together(ask)) if is_joint else ask()
        if stops or status != RUNNING or steps >= max_steps:
            return _stopped(whole()) if stops else whole()


def _stopped(result: Result) -> Result:
    """Mark a result as stopped, unless it has ended by itself. Its saved run is still running."""
    if int(result.status) != RUNNING:
        return result
    return dataclasses.replace(result, status=jax.device_put(np.int32(Status.STOPPED)))
