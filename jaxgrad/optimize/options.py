"""From the arguments of a public solver to a `Problem` and its `Schedule`.

Everything is checked here, once. An option that the chosen method cannot honour is refused.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.data.distributed import refuse_differences
from jaxgrad.data.minibatches import steps_per_epoch
from jaxgrad.data.validation import check_count, check_number
from jaxgrad.optimize.bounds import make_region
from jaxgrad.optimize.carry import Carry
from jaxgrad.optimize.convergence.stopping import Tolerances
from jaxgrad.optimize.jacobian_products import is_matrix_free
from jaxgrad.optimize.losses import LOSSES, Loss
from jaxgrad.optimize.methods import FIXED_RATE_METHODS
from jaxgrad.optimize.methods.adam import decaying_adam
from jaxgrad.optimize.methods.optax import optax_method
from jaxgrad.optimize.preconditioner import trace_preconditioner
from jaxgrad.optimize.problem import Plan, Problem, Schedule
from jaxgrad.optimize.pytrees import is_traced, key_bits, layout_of
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.start import Start
from jaxgrad.optimize.tracing import make_objective

# A covariance of more parameters than this takes minutes to factor.
_COVARIANCE_SIZE = 10_000
_DEFAULT_STEPS = 10_000
# A stochastic run has no stop rule. Left alone it makes the default steps, and at least these.
_LEAST_EPOCHS = 10
# Steps are counted in 32 bits, with room for the turns of one chunk.
_MOST_STEPS = 2_000_000_000


def prepare(
    fun: Callable[..., Any],
    start: Start,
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
    batched: Any,
    carry: Carry | None,
    has_aux: bool,
    covariance: bool,
    trace: bool | str,
    progress: bool,
    resume: Result | None,
    constraints: Any,
    sigma: Any = None,
    loss: Any = None,
    loss_scale: Any = 1.0,
    preconditioner: Any = None,
) -> tuple[Problem, Any, Schedule]:
    """Check everything before any work is done; return the problem, the start and the schedule."""
    x0, layout = start.x, layout_of(start.x)
    if isinstance(resume, Result):
        dtype = jax.dtypes.canonicalize_dtype(resume.value.dtype)
        layout = dataclasses.replace(layout, dtype=dtype)
        if dtype != resume.value.dtype:  # A traced call cannot enable x64.
            resume = jax.tree.map(_as_jax_would, resume)
    shuffles = batch_size is not None
    # The option that gives each step another function, if any.
    stochastic = "batch_size" if shuffles else "carry" if carry else None
    if data is None and (shuffles or epochs is not None):
        raise ValueError("batch_size and epochs count rows of data. Pass data=, or leave them out.")
    batch_size = check_count("batch_size", batch_size) if shuffles else None
    _check_training(data, batched, carry, covariance)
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

    name = choose_method(method, learning_rate, squares, stochastic)
    rate = number("learning_rate", learning_rate, layout.dtype, positive=True)
    region = make_region(lower, upper, l1, layout, name)
    if covariance and region.l1 is not None:
        raise ValueError(
            "covariance does not hold for an estimate that l1 has shrunk. Leave one of them out, "
            "or fit the entries that are not zero again without l1."
        )
    if jax.tree.leaves(constraints):
        _check_constrained(name, stochastic, seeks_root, region)
    robust = make_loss(loss, loss_scale, layout.dtype)
    tolerances = make_tolerances(tol, step_tol, target, sign, layout.dtype, stochastic)
    seed = count("seed", seed, 0)
    if not shuffles and (is_traced(seed) or seed):
        raise ValueError(
            "seed only shuffles minibatches. Pass batch_size, or leave seed out; "
            "for several starts use multistart."
        )
    seed = (seed if is_traced(seed) else np.uint32(seed % 2**32)) if shuffles else None
    objective = make_objective(
        fun,
        start,
        layout,
        args,
        data,
        has_aux=has_aux,
        sign=sign,
        squares=squares,
        exact=not stochastic,
        batched=bool(batched),
        batch_size=batch_size,
        seed=seed,
        carry=carry,
        sigma=sigma,
        constraints=constraints,
    )
    objective = dataclasses.replace(objective, bounds=region.bounds, loss=robust)
    batch_size = batch_size and min(batch_size, objective.rows)
    step_rows = batch_size or (objective.rows if stochastic else None)
    limit, is_planned = step_limit(max_steps, epochs, objective.rows, step_rows)

    optax = None
    if name == "optax":
        optimiser = decaying_adam(rate) if method is None else method
        is_bounded = region.bounds is not None
        optax = optax_method(
            optimiser,
            layout,
            objective.reversible_value,
            is_bounded=is_bounded,
            is_stochastic=bool(stochastic),
        )
    is_bracketed = seeks_root and layout.size == objective.count_residuals == 1 and name == "lm"
    is_bracketed &= lower is not None and upper is not None and not tolerances.run_every_step
    is_large = name == "lm" and not objective.constraints and is_matrix_free(objective, seeks_root)
    plan = Plan(
        name, batch_size, seeks_root, bool(covariance), bool(stochastic), is_bracketed, is_large
    )
    inverse = trace_preconditioner(preconditioner, start, objective, name)
    is_given = max_steps is not None or epochs is not None
    schedule = Schedule(limit, is_given, is_planned, trace, bool(progress), resume)
    if data is not None and objective.data.is_joint:
        used = jax.tree.map(key_bits, (objective.args, objective.function, objective.constraints))
        refuse_differences(
            {
                "x0": x0,
                "args, or the values that fun uses": used,
                "carry": objective.carry,
                "resume": resume and resume.x,
                "their options": (str(plan), region, tolerances, rate, optax, seed, limit, trace),
            }
        )
    return Problem(plan, objective, region, tolerances, rate, optax, seed, inverse), x0, schedule


def _check_training(data: Any, batched: Any, carry: Carry | None, covariance: bool) -> None:
    if not isinstance(batched, bool | np.bool_):
        raise TypeError(f"batched is {batched!r}. Pass True or False; a size is batch_size.")
    if batched and data is None:
        raise ValueError("batched says how fun gets its data. Pass data=, or leave batched out.")
    if carry and data is not None and not batched:
        raise ValueError(
            "carry advances once a step, but fun is called for each row. Pass batched=True, with "
            "a fun that returns the mean over a batch."
        )
    if carry and covariance:
        raise ValueError(
            "covariance needs one function, and carry changes it on every step. Leave one of them "
            "out, or go on from the result's x with its carry fixed in args."
        )


def _check_constrained(
    method: str, stochastic: str | None, seeks_root: bool, region: Region
) -> None:
    if seeks_root:
        raise ValueError(
            "find_root takes no constraints. Add equalities to its equations, or pass the "
            "equations and the constraints to least_squares."
        )
    if stochastic:
        raise ValueError(f"constraints cannot be judged on noisy steps. Leave {stochastic} out.")
    if method in FIXED_RATE_METHODS:
        raise ValueError(
            "constraints need a method that finds its own steps. Leave out method, and any "
            "learning_rate."
        )
    if region.l1 is not None:
        raise ValueError(
            "l1 cannot be combined with constraints. Write x as the difference of two parts with "
            "lower=0, and add l1 times their sum to the function."
        )


def _as_jax_would(leaf: Any) -> Any:
    is_numpy = isinstance(leaf, np.ndarray | np.generic)
    return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) if is_numpy else leaf


def number(name: str, value: Any, dtype: np.dtype, *, positive: bool = False) -> Any:
    """Return an optional number, 0 or more, as an operand. A traced one is taken on trust."""
    if value is None or is_traced(value):
        return value if value is None else jnp.asarray(value, dtype)
    return dtype.type(check_number(name, value, positive=positive))


def count(name: str, value: Any, least: int) -> Any:
    """Return an optional whole number. A traced one is taken on trust."""
    return value if value is None or is_traced(value) else check_count(name, value, least=least)


def choose_method(method: Any, rate: Any, squares: bool, stochastic: str | None) -> str:
    """Return the name that a `Plan` knows the method by."""
    if method is None:
        method = "optax" if stochastic else "lm" if squares else "lbfgs"
        if stochastic:
            return method
    elif callable(getattr(method, "init", None)) and callable(getattr(method, "update", None)):
        if rate is not None:
            raise ValueError("learning_rate is the Optax optimiser's own. Pass it there, not here.")
        return "optax"
    names = ["lm"] * squares + ["lbfgs", "newton", "gd"]
    if not isinstance(method, str) or method not in names:
        raise ValueError(
            f"method is {method!r}. Pass one of {', '.join(map(repr, names))}, "
            "or an Optax optimiser such as optax.adam(1e-3)."
        )
    if rate is not None and method != "gd":
        raise ValueError(
            f"learning_rate has no use in method={method!r}, which finds its own steps. "
            "Leave it out, or pass method='gd'."
        )
    if stochastic and rate is None:
        raise ValueError(
            f"{stochastic} is too noisy for method={method!r} to search on. Leave method out, or "
            "pass an Optax optimiser, or method='gd' with a learning_rate."
        )
    return method if rate is None else "fixed_gd"


def make_loss(name: Any, scale: Any, dtype: np.dtype) -> Loss | None:
    """Return the robust loss, if one is named."""
    scale = number("loss_scale", scale, dtype, positive=True)
    if name is None and (is_traced(scale) or scale != 1):
        raise ValueError("loss_scale has no use in plain least squares. Pass loss='huber' too.")
    if name is not None and (not isinstance(name, str) or name not in LOSSES):
        raise ValueError(f"loss is {name!r}. Pass one of {', '.join(map(repr, LOSSES))}, or None.")
    return None if name is None else Loss(name, scale)


def make_tolerances(
    tol: Any, step_tol: Any, target: Any, sign: int, dtype: np.dtype, stochastic: str | None
) -> Tolerances:
    """Return the stop options, with `target` turned to the sign of what is minimised."""
    tol, step_tol = number("tol", tol, dtype), number("step_tol", step_tol, dtype)
    if is_traced(target):
        target = jnp.asarray(sign * target, dtype)
    elif target is not None:
        is_real = np.ndim(target) == 0 and np.asarray(target).dtype.kind in "iuf"
        if not is_real or not math.isfinite(target):
            raise ValueError(f"target is {target!r}. Pass the finite value to stop at.")
        target = dtype.type(sign * float(target))
    if not stochastic:
        return Tolerances(tol, step_tol, target)
    if step_tol is not None or target is not None or is_traced(tol) or tol:
        raise ValueError(
            f"tol, step_tol and target cannot be judged on noisy steps. With {stochastic} pass "
            "epochs, max_steps or a callback; to finish exactly, go on from the result's x "
            f"without {stochastic}."
        )
    return Tolerances(dtype.type(0), None, None)


def step_limit(max_steps: Any, epochs: Any, rows: int, batch_size: int | None) -> tuple[Any, bool]:
    """Return the most steps, and whether taking them all is the end that was asked for."""
    max_steps, epochs = count("max_steps", max_steps, 0), count("epochs", epochs, 1)
    each = steps_per_epoch(rows, batch_size or rows)
    if epochs is None and max_steps is None and batch_size:
        epochs = max(_LEAST_EPOCHS, steps_per_epoch(_DEFAULT_STEPS, each))
    limits = [
        steps
        for steps in (max_steps, None if epochs is None else epochs * each)
        if steps is not None
    ]
    if is_traced(limits):
        return jnp.min(jnp.array(limits)), False
    limit = min(*(limits or [_DEFAULT_STEPS]), _MOST_STEPS)
    return limit, bool(batch_size) or (epochs is not None and limit == epochs * each)
