"""Save a run in a `Result`, and take it up again.

A saved run is plain containers of arrays, with a format number:

    format 2: {"format": 2, "run": {field: {field: ... [arrays]}}, "setting": {name: array}}
    format 1: {"run": [the arrays in order], "setting": (the arrays in order)}, from 0.1.0.

Of format 1, the point, the counts and a fixed rate's state are kept. The rest starts afresh.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.branches import select
from jaxgrad.optimize.constraints import unpenalised
from jaxgrad.optimize.linalg import tolerance
from jaxgrad.optimize.methods import FIXED_RATE_METHODS
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.pytrees import is_traced
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.status import RUNNING, Status
from jaxgrad.optimize.stepper import Evaluation, Point, Run, status_if
from jaxgrad.runtime.programs import jitted

_FORMAT = 2
_SETTING = ("lower", "upper", "l1", "batch_size", "seed", "number of rows in data")
# How many arrays its stop rule had. The first two are the tolerances and the first value.
_FORMAT_1_RULE = 17
_START_ANEW = "To go on from where it ended, pass x0=resume.x and leave resume out."


def saved(problem: Problem, run: Run) -> dict[str, Any]:
    """Return what `restore` needs."""
    return {"format": np.int32(_FORMAT), "run": _by_name(run), "setting": _setting(problem)}


def restore(
    problem: Problem, fresh: Run, result: Result, evaluate: Callable[[Array], Evaluation]
) -> Run:
    """Return the saved run, which must have the form of the `fresh` one.

    `evaluate` gives the objective at a point, rounded as the run itself would round it.
    """
    try:
        state = result.state[problem.plan.method]
        is_old = "format" not in state
        if is_old:
            run = _from_format_1(problem, fresh, result, state["run"])
            state = {"setting": dict(zip(_SETTING, state["setting"], strict=True))}
        elif is_traced(state["format"]) or np.all(state["format"] == _FORMAT):
            run = _filled(fresh, state["run"])
        else:
            raise ValueError
    except (LookupError, ValueError):
        raise ValueError(
            "resume comes from a run with another method, shape or precision, or from a later "
            "release. Pass the same options as before, or start anew from x0=resume.x."
        ) from None
    # The old verdict would otherwise be returned for the new problem.
    changes = {}
    for name, new in _setting(problem).items():
        pair = state["setting"][name], new
        changes[f"with another {name}"] = (jnp if is_traced(pair) else np).not_equal(*pair).any()
    if not problem.plan.is_stochastic:
        is_old &= problem.plan.method not in FIXED_RATE_METHODS
        run, changes["on another function, or other args or data"] = _updated(
            problem, run, evaluate(run.point.x), fresh.rule.asked, np.bool_(is_old)
        )
    for cause, changed in changes.items():
        if is_traced(changed):
            # Nothing can be refused on a traced value, so the new problem is solved from its start.
            run = _select(changed, fresh, run)
        elif changed:
            raise ValueError(f"resume comes from a run {cause}. {_START_ANEW}")
    return run


_select = jitted(select)


@jitted
def _updated(
    problem: Problem, run: Run, now: Evaluation, asked: Array, is_old: Array
) -> tuple[Run, Array]:
    """Return `run` for the objective and the tolerances as they are `now`, and if it is another.

    A change that barely shows in the value may be rounding on another machine, or may have moved
    the solution. So a run goes on from any such change, and has to reach its verdict again.
    """
    problem, run, now = jax.lax.stop_gradient((problem, run, now))
    (x, whole), stopping, state = run.point, run.rule, run.method
    # The multipliers are the run's own, so a constrained one is known by its plain function.
    is_constrained = bool(problem.objective.constraints)
    old, now, values = unpenalised(whole), unpenalised(now), is_constrained and now.aux.values
    first = stopping.first_value ** (2 if problem.plan.method == "lm" else 1)
    allowed = tolerance(x) * jnp.abs(old.value) + tolerance(x) ** 2 * jnp.abs(first)
    is_same = ~is_old & jnp.array_equal(now.value, old.value, equal_nan=True)
    is_same &= jnp.array_equal(now.grad, old.grad, equal_nan=True)
    is_other = jnp.abs(now.value - old.value) > allowed
    if is_constrained:
        is_same &= jnp.array_equal(values, whole.aux.values, equal_nan=True)
    is_other |= jnp.isfinite(now.value) != jnp.isfinite(old.value)
    is_other |= (run.status == Status.NOT_FINITE) & jnp.isfinite(now.value + now.grad).all()
    if is_constrained:
        state = state._replace(trial=x, is_fresh=jnp.bool_(True))
    elif not getattr(problem.method, "counts_steps", False):
        if problem.plan.method == "lm":
            state = state._replace(is_fresh=jnp.bool_(True))
        unvisited = Point(x, now._replace(value=jnp.full_like(old.value, jnp.inf)))
        state = problem.method.advance(state._replace(trial=x), unvisited, now)
    new = problem.rule.init(x)
    stopping = stopping._replace(failures=new.failures, failed_at=new.failed_at)
    if is_constrained:
        now = whole
    elif problem.plan.method == "lm":
        # Its evaluation has new weights, so a run that is the same keeps its own.
        now = now._replace(curvature=select(is_same, old.curvature, now.curvature))
    run = select(is_same, run, run._replace(method=state, rule=stopping))
    run = run._replace(point=Point(x, now))  # Its `aux` may have changed alone.
    ended = (run.status == Status.CONVERGED) | (run.status == Status.STALLED)
    reopened = ended & (~is_same | (stopping.asked != asked).any())
    status = status_if(reopened, RUNNING, run.status)
    return run._replace(status=status, rule=run.rule._replace(asked=asked)), is_other


def _setting(problem: Problem) -> dict[str, Any]:
    """Return what a saved run holds to."""
    dtype, (bounds, l1) = problem.objective.layout.dtype, problem.region
    region = (*(bounds or (-np.inf, np.inf)), 0 if l1 is None else l1)
    seed = 0 if problem.seed is None else problem.seed
    counts = (problem.plan.batch_size or 0, seed, problem.objective.rows)

    def keep(value: Any, dtype: Any) -> Any:
        if is_traced(value):
            return jax.lax.stop_gradient(value).astype(dtype)
        return np.asarray(value, dtype)

    kept = *(keep(each, dtype) for each in region), *(keep(each, np.uint32) for each in counts)
    setting = dict(zip(_SETTING, kept, strict=True))
    if constraints := problem.objective.constraints:
        setting["lower end of a constraint"] = keep(constraints.lower, dtype)
        setting["upper end of a constraint"] = keep(constraints.upper, dtype)
    return setting


def _is_record(node: Any) -> bool:
    """Whether `node` is a named tuple of jaxgrad's. The user's `aux` and Optax's state are not."""
    return hasattr(node, "_fields") and type(node).__module__.startswith("jaxgrad.")


def _by_name(node: Any) -> Any:
    if _is_record(node):
        return {name: _by_name(field) for name, field in zip(node._fields, node, strict=True)}
    return jax.tree.leaves(node)


def _filled(blank: Any, stored: Any) -> Any:
    """Return `blank` with the arrays that `_by_name` stored of one like it."""
    if _is_record(blank):
        return type(blank)(*(_filled(getattr(blank, name), stored[name]) for name in blank._fields))
    return _from_leaves(blank, stored)


def _from_leaves(blank: Any, stored: list[Any]) -> Any:
    leaves, structure = jax.tree.flatten(blank)
    if [(each.shape, each.dtype) for each in stored] != [(b.shape, b.dtype) for b in leaves]:
        raise ValueError
    return jax.tree.unflatten(structure, stored)


def _from_format_1(problem: Problem, fresh: Run, result: Result, arrays: list[Any]) -> Run:
    """Return the run whose `arrays` were: the point, the method, the rule, and three counters."""
    blank = fresh.point._replace(evaluation=fresh.point.evaluation._replace(curvature=None))
    count = len(jax.tree.leaves(blank))
    x, evaluation = _from_leaves(blank, arrays[:count])
    # Residuals were scaled, so the value is taken from the result itself.
    value = problem.objective.sign * result.value
    point = Point(x, evaluation._replace(value=value, curvature=fresh.point.evaluation.curvature))
    method, end = fresh.method, len(arrays) - 3
    rule = fresh.rule._replace(best=fresh.rule.best and point)
    if problem.plan.method in FIXED_RATE_METHODS:
        kept, end = (method.trial, method.memory), end - count - 1  # Less the best point.
        trial, memory = _from_leaves(kept, arrays[count:][: len(jax.tree.leaves(kept))])
        method = method._replace(trial=trial, memory=memory)
    asked, first = arrays[end - _FORMAT_1_RULE :][:2]
    first = first ** (0.5 if problem.plan.method == "lm" else 1)
    return Run(point, method, rule._replace(asked=asked, first_value=first), *arrays[-3:])
