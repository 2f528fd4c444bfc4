"""Take up the run that an earlier `Result` saved."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.layout import is_traced
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.status import RUNNING, Status
from jaxgrad.optimize.stepper import Run, status_if
from jaxgrad.optimize.watch import tolerance


def restore(problem: Problem, fresh: Run, result: Result) -> Run:
    """Return the saved run, which must have the form of the `fresh` one."""
    blanks, structure = jax.tree.flatten(fresh)
    saved = result.state.get(problem.plan.method, ())[1:]
    if [(each.shape, each.dtype) for each in saved] != [(b.shape, b.dtype) for b in blanks]:
        raise ValueError(
            "resume comes from a run with another method, shape or precision, or from another "
            "release. Pass the same options as before, or start anew from x0=resume.x."
        )
    run = jax.tree.unflatten(structure, saved)
    # The old verdict would otherwise be returned for the new function.
    if not (problem.plan.batch_size or is_traced((problem, run, fresh))) and _differs(problem, run):
        raise ValueError(
            "resume comes from a run on another function, or other args or data. "
            "To go on from where it ended, pass x0=resume.x and leave resume out."
        )
    return _reopen(run, fresh.rule.asked)


@jax.jit
def _differs(problem: Problem, run: Run) -> Array:
    x, old = run.point.x, run.point.evaluation.value
    allowed = tolerance(x) * jnp.abs(old) + tolerance(x) ** 2 * jnp.abs(run.rule.first_value)
    return jnp.abs(problem.objective.value(x) - old) > allowed


@jax.jit
def _reopen(run: Run, asked: Array) -> Run:
    """Let a run that ended under other tolerances go on."""
    ended = (run.status == Status.CONVERGED) | (run.status == Status.STALLED)
    status = status_if(ended & (run.rule.asked != asked).any(), RUNNING, run.status)
    return run._replace(status=status, rule=run.rule._replace(asked=asked))
