"""Take up the run that an earlier `Result` saved."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.status import RUNNING, Status
from jaxgrad.optimize.stepper import Run, select, status_if
from jaxgrad.optimize.trees import is_traced
from jaxgrad.optimize.watch import tolerance

# What a saved run holds to, in the order of `_setting`.
_SETTING = ("lower", "upper", "l1", "batch_size", "seed", "number of rows in data")
_START_ANEW = "To go on from where it ended, pass x0=resume.x and leave resume out."


def saved(problem: Problem, run: Run) -> dict[str, Any]:
    """Return what `restore` needs, as plain containers of arrays."""
    return {"run": jax.tree.leaves(run), "setting": _setting(problem)}


def restore(problem: Problem, fresh: Run, result: Result) -> Run:
    """Return the saved run, which must have the form of the `fresh` one."""
    blanks, structure = jax.tree.flatten(fresh)
    state = result.state.get(problem.plan.method, {"run": []})
    if [(each.shape, each.dtype) for each in state["run"]] != [(b.shape, b.dtype) for b in blanks]:
        raise ValueError(
            "resume comes from a run with another method, shape or precision, or from another "
            "release. Pass the same options as before, or start anew from x0=resume.x."
        )
    run = jax.tree.unflatten(structure, state["run"])
    # The old verdict would otherwise be returned for the new problem.
    changes = {
        f"with another {name}": (jnp if is_traced((old, new)) else np).not_equal(old, new).any()
        for name, old, new in zip(_SETTING, state["setting"], _setting(problem), strict=True)
    }
    if not problem.plan.batch_size:
        operands = jax.lax.stop_gradient((problem, run)) if is_traced(problem) else (problem, run)
        changes["on another function, or other args or data"] = _differs(*operands)
    run = _reopen(run, fresh.rule.asked)
    for cause, changed in changes.items():
        if is_traced(changed):
            # Nothing can be refused on a traced value, so the new problem is solved from its start.
            run = select(changed, fresh, run)
        elif changed:
            raise ValueError(f"resume comes from a run {cause}. {_START_ANEW}")
    return run


def _setting(problem: Problem) -> tuple[Any, ...]:
    dtype, (bounds, l1) = problem.objective.layout.dtype, problem.region
    region = (*(bounds or (-np.inf, np.inf)), 0 if l1 is None else l1)
    seed = 0 if problem.seed is None else problem.seed
    counts = (problem.plan.batch_size or 0, seed, problem.objective.rows)

    def keep(value: Any, dtype: Any) -> Any:
        if is_traced(value):
            return jax.lax.stop_gradient(value).astype(dtype)
        return np.asarray(value, dtype)

    return (*(keep(each, dtype) for each in region), *(keep(each, np.uint32) for each in counts))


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
