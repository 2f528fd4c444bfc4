"""From the arguments of a public solver to a `Problem` and its `Schedule`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgrad.data.agreement import refuse_differences
from jaxgrad.data.checks import check_count
from jaxgrad.optimize import options
from jaxgrad.optimize.function import make_objective
from jaxgrad.optimize.inputs import as_start
from jaxgrad.optimize.layout import layout_of
from jaxgrad.optimize.methods.adam import decaying_adam
from jaxgrad.optimize.methods.optax import optax_method
from jaxgrad.optimize.plan import Plan, Schedule
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.trees import is_traced

# A covariance of more parameters than this takes minutes to factor.
_COVARIANCE_SIZE = 10_000


def prepare(
    fun: Callable[..., Any],
    x0: Any,
    *,
    sign: int = 1,
    squares: bool = False,
    seeks_root: bool = False,
    args: tuple[Any, ...],
    method: Any,
    learning_rate: Any,
    lower: Any,
    upper: Any,
    l1: Any,
    tol: Any,
    step_tol: Any,
    target: Any,
    max_steps: Any,
    data: Any,
    batch_size: Any,
    epochs: Any,
    seed: Any,
    has_aux: bool,
    covariance: bool,
    trace: bool | str,
    progress: bool,
    resume: Result | None,
) -> tuple[Problem, Any, Schedule]:
    """Check everything before any work is done; return the problem, the start and the schedule."""
    x0 = as_start("x0", x0)
    layout = layout_of(x0)
    if not layout.size:
        raise ValueError("x0 holds no numbers. Pass a number, an array or a pytree of them.")
    stochastic = batch_size is not None
    if data is None and (stochastic or epochs is not None):
        raise ValueError("batch_size and epochs count rows of data. Pass data=, or leave them out.")
    if not isinstance(trace, bool | np.bool_) and trace != "value":
        raise ValueError(f"trace is {trace!r}. Pass True, False or 'value'.")
    if resume is not None and not isinstance(resume, Result):
        raise TypeError(f"resume is {type(resume).__name__}. Pass the Result of an earlier run.")
    if covariance and seeks_root:
        raise ValueError("covariance has no meaning for a root. Use least_squares for a fit.")
    if covariance and layout.size > _COVARIANCE_SIZE:
        raise ValueError(
            f"covariance is a dense matrix, and x0 has {layout.size:,} entries. "
            f"Leave it out above {_COVARIANCE_SIZE:,}."
        )

    name = options.choose_method(method, learning_rate, squares, stochastic)
    rate = options.number("learning_rate", learning_rate, layout.dtype, positive=True)
    region = options.make_region(lower, upper, l1, layout, name)
    if covariance and region.l1 is not None:
        raise ValueError(
            "covariance does not hold for an estimate that l1 has shrunk. Leave one of them out, "
            "or fit the entries that are not zero again without l1."
        )
    tolerances = options.make_tolerances(tol, step_tol, target, sign, layout.dtype, stochastic)
    seed = options.count("seed", seed, 0)
    if not stochastic and (is_traced(seed) or seed):
        raise ValueError(
            "seed only shuffles minibatches. Pass batch_size, or leave seed out; "
            "for several starts use multistart."
        )
    seed = (seed if is_traced(seed) else np.uint32(seed % 2**32)) if stochastic else None
    objective = make_objective(
        fun,
        layout,
        args,
        data,
        has_aux=has_aux,
        sign=sign,
        squares=squares,
        exact=not stochastic,
        may_stream=not squares,  # Least squares needs all the residuals at once.
    )
    if stochastic:
        batch_size = min(check_count("batch_size", batch_size), objective.rows)
    limit, is_planned = options.step_limit(max_steps, epochs, objective.rows, batch_size)

    optax = None
    if name == "optax":
        optimiser = decaying_adam(rate) if method is None else method
        is_bounded = region.bounds is not None
        optax = optax_method(
            optimiser, layout, objective.value, is_bounded=is_bounded, is_stochastic=stochastic
        )
    plan = Plan(name, batch_size, seeks_root, bool(covariance))
    is_given = max_steps is not None or epochs is not None
    schedule = Schedule(limit, is_given, is_planned, trace, bool(progress), resume)
    if data is not None and objective.data.is_joint:
        refuse_differences(
            {
                "x0": x0,
                "args, or the values that fun uses": (objective.args, objective.function),
                "resume": resume and resume.x,
                "their options": (str(plan), region, tolerances, rate, optax, seed, limit, trace),
            }
        )
    return Problem(plan, objective, region, tolerances, rate, optax, seed), x0, schedule
