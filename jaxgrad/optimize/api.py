"""The four public solvers. They take the same options, which `minimize` describes."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgrad.data import distributed
from jaxgrad.optimize import precision
from jaxgrad.optimize.carry import Carry
from jaxgrad.optimize.constraints import Constraint
from jaxgrad.optimize.options import prepare
from jaxgrad.optimize.problem import Observer, Problem, Schedule
from jaxgrad.optimize.pytrees import is_traced
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.solve import solve
from jaxgrad.optimize.start import Start, read_start
from jaxgrad.runtime.programs import standard_jax, under_present_settings
from jaxgrad.runtime.x64 import local_x64


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    method: Any = None,
    learning_rate: float | None = None,
    lower: Any = None,
    upper: Any = None,
    l1: Any = 0.0,
    tol: float | None = None,
    step_tol: float | None = None,
    target: float | None = None,
    max_steps: int | None = None,
    data: Any = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    has_aux: bool = False,
    covariance: bool = False,
    trace: bool | str = False,
    progress: bool = False,
    resume: Result | None = None,
    batched: bool = False,
    carry: Any = None,
    callback: Callable[[Result], Any] | None = None,
    constraints: Constraint | Sequence[Constraint] = (),
) -> Result:
    """Find a local minimum of `fun(x, *args)`. It works under `jit`, `vmap` and `grad`.

    >>> round(float(minimize(lambda x: x**2 + x + 1, 3.0).x), 4)
    -0.5

    Args:
        fun: A JAX function that returns one number.
        x0: The start: a number, an array, or a pytree such as a model. Python numbers and float64
            NumPy are solved in float64 and give NumPy results; JAX arrays keep their precision.
        args: More arguments for `fun`.
        method: "lbfgs" (the default), "newton", "gd" or an Optax optimiser.
        learning_rate: The fixed rate of "gd", which otherwise searches for its steps; or the
            first rate of the default method for minibatches.
        lower: A number, or a pytree like `x0` with None for no bound; a dict may name only
            some keys. `fun` is never called outside the bounds.
        upper: Likewise.
        l1: The weight of a penalty on `abs(x)`, shaped like a bound. For "lbfgs" and "gd".
        tol: Stop when no entry of the gradient is larger; 0 runs every step. This and the next two
            replace the default rule, which needs no tuning. The first that holds stops the run.
        step_tol: Stop when a step moves no entry further.
        target: Stop when the value reaches this.
        max_steps: The most steps in all, by default 10,000.
        data: Arrays with equal row counts. `fun(x, row, *args)` then scores one row, and the
            objective is the mean.
        batch_size: Take each step on this many shuffled rows, by default with Adam.
        epochs: How many times to go through `data` in all.
        seed: Picks the shuffle.
        has_aux: Whether `fun` returns a pair: its value, and extras for `Result.aux`.
        covariance: Read `fun` as a negative log-likelihood, and return error bars.
        trace: Keep `x`, the value and the gradient of every step; "value" keeps only values.
        progress: Show a progress bar.
        resume: An earlier result of the same call, to go on from.
        batched: Whether `fun(x, batch, *args)` scores a whole batch, and returns its mean.
        carry: A pytree that each step hands to the next, such as a PRNG key or BatchNorm's
            statistics. `fun(x, [batch,] carry, *args)` then returns `value, carry`, or with
            `has_aux`, `value, (carry, aux)`. The run is stochastic, like one of minibatches.
        callback: Called with the result so far after each step, or each epoch of minibatches.
            A true value ends the run as `STOPPED`.
        constraints: A `Constraint` or a list of them. They hold at the solution, and need not
            at the start or on the way. `Result.multipliers` and `violation` report on them.

    Returns:
        A `Result`. Outside `jit`, one that has not converged comes with a `ConvergenceWarning`.
    """
    options = dict(locals())
    return _run(minimize, options.pop("fun"), options.pop("x0"), options)


def _like_minimize(solver: Callable[..., Result]) -> Callable[..., Result]:
    """Show the options of `minimize` in the signature of `solver`, after its own."""
    own, shared = inspect.signature(solver), inspect.signature(minimize)
    parameters = [*own.parameters.values()][:-1] + [*shared.parameters.values()][2:]
    solver.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    return solver


@_like_minimize
def maximize(fun: Callable[..., Any], x0: Any, **options: Any) -> Result:
    """Find a local maximum of `fun(x, *args)`, with the options of `minimize`.

    Values, gradients and `target` are those of `fun`. The `l1` penalty is subtracted, and
    `covariance` reads `fun` as a log-likelihood.

    >>> round(float(maximize(lambda x: 3 + 14 * x - 5 * x**2, 0.0).x), 4)
    1.4
    """
    return _run(maximize, fun, x0, options)


@_like_minimize
def least_squares(
    residuals: Callable[..., Any],
    x0: Any,
    *,
    sigma: Any = None,
    loss: str | None = None,
    loss_scale: float = 1.0,
    **options: Any,
) -> Result:
    """Minimise the sum of squares of `residuals(x, *args)`, with the options of `minimize`.

    The residuals are a number, an array or a pytree. The default method is "lm"
    (Levenberg-Marquardt). Values, gradients and `target` refer to the sum of squares, which with
    `data` is averaged over the rows. `covariance` gives s²(JᵀJ)⁻¹.

    >>> round(float(least_squares(lambda x: (x - 1, x - 2), 0.0).x), 4)
    1.5

    Args:
        sigma: The residuals' standard deviations, which divide them: a number, or one for each
            residual or each row of `data`. The covariance is then absolute, (JᵀJ)⁻¹. An infinite
            one drops its point.
        loss: "huber", "soft_l1" or "cauchy", which give outliers less weight. The covariance is
            then Huber's estimate, from the residuals as they are.
        loss_scale: The size of residual, after division by `sigma`, at which an outlier begins.
    """
    options |= {"sigma": sigma, "loss": loss, "loss_scale": loss_scale}
    return _run(least_squares, residuals, x0, options)


@_like_minimize
def find_root(
    fun: Callable[..., Any],
    x0: Any,
    *,
    preconditioner: Callable[[Any], Any] | None = None,
    **options: Any,
) -> Result:
    """Solve `fun(x, *args) = 0`: `least_squares` that converges only where `fun` is zero.

    >>> round(float(find_root(lambda x: x**2 - 2, 1.0).x), 4)
    1.4142

    Args:
        preconditioner: For a large square system with the Jacobian J, a linear JAX function that
            takes `v` in the form of `x0` and returns about J⁻¹v. It changes only the speed.
    """
    return _run(find_root, fun, x0, options | {"preconditioner": preconditioner})


# What each solver makes of the function's output.
GOALS: dict[Callable[..., Result], dict[str, Any]] = {
    minimize: {},
    maximize: {"sign": -1},
    least_squares: {"squares": True},
    find_root: {"squares": True, "seeks_root": True},
}


def _run(
    solver: Callable[..., Result], fun: Callable[..., Any], x0: Any, options: dict[str, Any]
) -> Result:
    with _opening(solver, options):
        start = read_start("x0", x0)
    return _as_given(start, options.get("carry"), run_solver(solver, fun, start, options))


def _is_shared(options: dict[str, Any]) -> bool:
    """Whether other processes make this call too, with rows of their own."""
    data = options.get("data")
    return data is not None and distributed.are_joined() and not is_traced(data)


def _opening(
    solver: Callable[..., Result], options: dict[str, Any], kinds: dict[str, Any] | None = None
) -> contextlib.AbstractContextManager[None]:
    if not _is_shared(options):
        return contextlib.nullcontext()
    return distributed.opening(solver.__name__, kinds)


def _as_given(start: Start, carry: Any, result: Result) -> Result:
    """Return `result` with its `x` and its carry in the forms that the user gave them."""
    if carry is not None:
        result = dataclasses.replace(result, carry=Carry(carry).holding(result.carry))
    return start.complete(result)


def _shown_to(
    callback: Callable[[Result], Any], start: Start, carry: Any, convert: Callable[[Any], Any]
) -> Observer:
    """Have `callback` see results as the call will return them."""

    def show(known: dict[str, Any], whole: Callable[[], Result]) -> bool:
        if known := convert(known):
            known["x"] = start.completed(known["x"])
            known["carry"] = None if carry is None else Carry(carry).holding(known["carry"])
        result = Result.deferred(known, lambda: _as_given(start, carry, convert(whole())))
        return bool(callback(result))

    return show


def run_solver(
    solver: Callable[..., Result],
    fun: Callable[..., Any],
    start: Start,
    options: dict[str, Any],
    solve: Callable[[Problem, Any, Schedule], Result] = solve,
) -> Result:
    """Check a call to `solver`, and `solve` the problem that it poses, in the start's precision."""
    resume, carry, callback = map(options.get, ("resume", "carry", "callback"))
    # With x64 on, or a float64 run to resume, there is no other precision to fall back on.
    is_settled = jax.enable_x64.value or resume is not None
    is_stochastic = options.get("batch_size") is not None or carry is not None
    in_float64 = precision.asks_for_float64(start, resume, is_stochastic)
    kinds = {"the precision that x0 and their options ask for": (in_float64, is_settled)}
    with _opening(solver, options, kinds):
        options = _completed(solver, options) | GOALS[solver]
        if options.pop("callback") is not None:
            if not callable(callback):
                kind = type(callback).__name__
                raise TypeError(f"callback is {kind}. Pass a function of a Result.")
            callback = under_present_settings(callback)

    def solved(posed: tuple[Problem, Any, Schedule], convert: Callable[[Any], Any]) -> Result:
        problem, x0, schedule = posed
        if options["data"] is not None and problem.objective.data.is_joint:
            distributed.refuse_differences({"having a callback": callback is None})
        shown = callback and _shown_to(callback, start, carry, convert)
        with standard_jax():
            return convert(solve(problem, x0, schedule._replace(callback=shown)))

    def run(data: Any, rest: Any) -> Result:
        x, args, held = rest
        given: dict[str, Any] = options | {
            "data": data,
            "args": args,
            "carry": None if held is None else Carry(held),
        }
        pose = functools.partial(prepare, fun, dataclasses.replace(start, x=x), **given)
        if _is_shared(options):
            pose = functools.partial(distributed.agreed, pose)
        if in_float64:
            with local_x64():
                if posed := pose() if is_settled else _unless_changed_by_x64(pose):
                    return solved(posed, precision.in_numpy)
        return solved(pose(), lambda result: result)

    return distributed.on_automatic_axes(run, options["data"], (start.x, options["args"], carry))


def _unless_changed_by_x64(
    pose: Callable[[], tuple[Problem, Any, Schedule]],
) -> tuple[Problem, Any, Schedule] | None:
    try:
        posed = pose()
    except Exception:  # Unless x64 was the cause, it is raised again without.
        return None
    objective = posed[0].objective
    functions = [each.function for each in (objective, objective.constraints) if each]
    return posed if all(precision.suits_x64(each, objective.modes) for each in functions) else None


def _completed(solver: Callable[..., Result], options: dict[str, Any]) -> dict[str, Any]:
    defaults = (minimize.__kwdefaults__ or {}) | (solver.__kwdefaults__ or {})
    if unknown := options.keys() - defaults.keys():
        raise TypeError(f"{unknown.pop()!r} is not an option. Choose from {', '.join(defaults)}.")
    return defaults | options
