"""Solve for one unknown between bounds in two stages: in a bracket, and failing that as usual.

The first stage has a stepper of its own, whose state waits in that of the usual stop rule. When it
pauses or ends, one turn of the usual stepper at its point makes that a `Run` like any other.
"""

from jaxgrad.optimize.branches import select
from jaxgrad.optimize.methods.safeguarded_newton import SafeguardedNewton
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.status import CANDIDATE, RUNNING, Status
from jaxgrad.optimize.stepper import Run, start, status_if, turn
from jaxgrad.runtime.programs import jitted, outermost


def first_stage(problem: Problem) -> SafeguardedNewton:
    return SafeguardedNewton(problem.objective)


@jitted
def enter(run: Run) -> Run:
    """Return the first stage's part of `run`."""
    point, bracket = run.rule.bracket
    status = status_if(run.status == RUNNING, bracket.status[0], run.status)
    return run._replace(point=point, method=bracket, rule=None, status=status)


def begin(problem: Problem, run: Run) -> Run:
    """Return a new `run` with its first stage."""
    stage = start(first_stage(problem), run.point.x)
    return run._replace(rule=run.rule._replace(bracket=(stage.point, stage.method)))


def _leave(problem: Problem, run: Run, stage: Run) -> Run:
    """Return `run` where its first `stage` has got to."""
    fresh = start(problem, stage.point.x)
    after = turn(problem, fresh._replace(rule=run.rule._replace(bracket=None)))
    goes_on = status_if(after.status == CANDIDATE, RUNNING, after.status)
    after = after._replace(
        rule=after.rule._replace(bracket=(stage.point, stage.method)),
        steps=stage.steps,
        evaluations=stage.evaluations,
        status=status_if(stage.status == Status.STALLED, goes_on, stage.status),
    )
    return select(stage.evaluations > run.evaluations, after, run)


leave = outermost(_leave, is_foreign=True)
