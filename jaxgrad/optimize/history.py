"""What is recorded of each step of a run, and how the user sees it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.result import Result, Trace
from jaxgrad.optimize.stepper import Point


def as_seen(problem: Problem, x: Any, value: Any, grad: Any) -> Trace:
    """Give flat vectors the user's shapes, and values the user's sign."""
    seen, unflatten = problem.objective.as_seen, problem.objective.layout.unflatten
    if x is None:
        return Trace(None, seen(value), None)
    return Trace(unflatten(x), seen(value), unflatten(seen(grad)))


def _record_all(point: Point) -> Trace:
    return Trace(point.x, point.evaluation.value, point.evaluation.grad)


def _record_value(point: Point) -> Trace:
    return Trace(None, point.evaluation.value, None)


RECORDS = {False: None, True: _record_all, "value": _record_value}


def make_trace(problem: Problem, rows: Trace, resume: Result | None, traced: bool) -> Trace:
    trace = as_seen(problem, *rows)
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
