"""Other libraries' solvers, each as a function from a start and arguments to a solution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

Solver = Callable[..., Any]

# No peer needs as many on these problems, and one stuck run cannot hold up its batch for long.
MAX_STEPS = 500


def optax_lbfgs(fun: Callable[..., jax.Array], tol: float) -> Solver:
    """Stop when no entry of the gradient is above `tol`, or when `x` no longer moves."""

    def solve(x0: jax.Array, *args: Any) -> jax.Array:
        def objective(x: jax.Array) -> jax.Array:
            return fun(x, *args)

        solver, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(objective)

        def step(carry: Any) -> Any:
            x, state, _ = carry
            value, grad = evaluate(x, state=state)
            move, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=objective)
            steep = jnp.abs(optax.tree.get(state, "grad")).max() > tol
            going = steep & (x + move != x).any() & (optax.tree.get(state, "count") < MAX_STEPS)
            return x + move, state, going

        return jax.lax.while_loop(lambda carry: carry[2], step, (x0, solver.init(x0), True))[0]

    return solve


def optimistix_lbfgs(fun: Callable[..., jax.Array], tol: float) -> Solver:
    """Stop when `x` and the value change by less than `tol`."""
    import optimistix

    return _optimistix(optimistix.minimise, optimistix.LBFGS(tol, tol), fun)


def optimistix_lm(residuals: Callable[..., jax.Array], tol: float) -> Solver:
    """Stop when `x` and the residuals change by less than `tol`."""
    import optimistix

    return _optimistix(optimistix.least_squares, optimistix.LevenbergMarquardt(tol, tol), residuals)


def scipy_lbfgs(value_and_grad: Callable[..., Any], tol: float) -> Solver:
    """Stop when no entry of the gradient is above `tol`."""
    options = {"gtol": tol, "ftol": 0}
    return lambda x0, *args: (
        scipy.optimize.minimize(value_and_grad, x0, args, "L-BFGS-B", True, options=options).x
    )


def scipy_lm(residuals: Callable[..., jax.Array], tol: float) -> Solver:
    """MINPACK, with the residuals and their Jacobian compiled."""
    fun, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))
    return lambda x0, *args: (
        scipy.optimize.least_squares(
            fun, x0, jacobian, method="lm", ftol=tol, xtol=tol, gtol=tol, args=args
        ).x
    )


def looped(solve: Solver) -> Solver:
    """Solve for each row of the arguments in turn."""
    return lambda *batch: np.array([solve(*row) for row in zip(*batch, strict=True)])


def _optimistix(driver: Solver, solver: Any, fun: Callable[..., jax.Array]) -> Solver:
    def unpacked(x: jax.Array, args: tuple[Any, ...]) -> jax.Array:
        return fun(x, *args)

    return lambda x0, *args: (
        driver(unpacked, solver, x0, args, max_steps=MAX_STEPS, throw=False).value
    )
