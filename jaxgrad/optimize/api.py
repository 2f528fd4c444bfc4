"""The four public solvers. They take the same options, which `minimize` describes."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxgrad.data.distributed import on_automatic_axes
from jaxgrad.optimize.options import prepare
from jaxgrad.optimize.problem import Problem, Schedule
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.solve import solve
from jaxgrad.runtime.programs import standard_jax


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
) -> Result:
    """Find a local minimum of `fun(x, *args)`. It works under `jit`, `vmap` and `grad`.

    >>> round(float(minimize(lambda x: x**2 + x + 1, 3.0).x), 4)
    -0.5

    Args:
        fun: A JAX function that returns one number.
        x0: The start: a number, an array or a pytree.
        args: More arguments for `fun`.
        method: "lbfgs" (the default), "newton", "gd" or an Optax optimiser.
        learning_rate: The fixed rate of "gd", which otherwise searches for its steps; or the
            first rate of the default method for minibatches.
        lower: A number, or a pytree like `x0` with None for no bound. `fun` is never called
            outside the bounds.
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

    Returns:
        A `Result`. Outside `jit`, one that has not converged comes with a `ConvergenceWarning`.
    """
    options = dict(locals())
    return run_solver(minimize, options.pop("fun"), options.pop("x0"), options)


def _like_minimize(solver: Callable[..., Result]) -> Callable[..., Result]:
    """Show the options of `minimize` in the signature of `solver`."""
    own, shared = inspect.signature(solver), inspect.signature(minimize)
    parameters = [*own.parameters.values()][:2] + [*shared.parameters.values()][2:]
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
    return run_solver(maximize, fun, x0, options)


@_like_minimize
def least_squares(residuals: Callable[..., Any], x0: Any, **options: Any) -> Result:
    """Minimise the sum of squares of `residuals(x, *args)`, with the options of `minimize`.

    The residuals are a number, an array or a pytree. The default method is "lm"
    (Levenberg-Marquardt). Values, gradients and `target` refer to the sum of squares, which with
    `data` is averaged over the rows. `covariance` gives s²(JᵀJ)⁻¹.

    >>> round(float(least_squares(lambda x: (x - 1, x - 2), 0.0).x), 4)
    1.5
    """
    return run_solver(least_squares, residuals, x0, options)


@_like_minimize
def find_root(fun: Callable[..., Any], x0: Any, **options: Any) -> Result:
    """Solve `fun(x, *args) = 0`: `least_squares` that converges only where `fun` is zero.

    >>> round(float(find_root(lambda x: x**2 - 2, 1.0).x), 4)
    1.4142
    """
    return run_solver(find_root, fun, x0, options)


# What each solver makes of the function's output.
GOALS: dict[Callable[..., Result], dict[str, Any]] = {
    minimize: {},
    maximize: {"sign": -1},
    least_squares: {"squares": True},
    find_root: {"squares": True, "seeks_root": True},
}


def run_solver(
    solver: Callable[..., Result],
    fun: Callable[..., Any],
    x0: Any,
    options: dict[str, Any],
    solve: Callable[[Problem, Any, Schedule], Result] = solve,
) -> Result:
    """Check a call to `solver`, and `solve` the problem that it poses."""
    options = _completed(options) | GOALS[solver]

    def run(data: Any, rest: Any) -> Result:
        problem, x0, schedule = prepare(fun, rest[0], **options | {"data": data, "args": rest[1]})
        with standard_jax():
            return solve(problem, x0, schedule)

    return on_automatic_axes(run, options["data"], (x0, options["args"]))


def _completed(options: dict[str, Any]) -> dict[str, Any]:
    defaults = minimize.__kwdefaults__ or {}
    if unknown := options.keys() - defaults.keys():
        raise TypeError(f"{unknown.pop()!r} is not an option. Choose from {', '.join(defaults)}.")
    return defaults | options
