"""Solve from many starts at once, and keep each solution once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.optimize.inputs import as_start
from jaxgrad.optimize.layout import layout_of
from jaxgrad.optimize.outset import nudge
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.solvers import find_root, least_squares, maximize, minimize
from jaxgrad.optimize.trees import is_traced
from jaxgrad.reporting import warn_unconverged


def multistart(
    solver: Callable[..., Result], fun: Callable[..., Any], starts: Any, **options: Any
) -> list[Result]:
    """Run `solver` from every start, and return the distinct solutions, best first.

    `solver` is `minimize`, `maximize`, `least_squares` or `find_root`, and `options` are its own.
    `starts` is an `x0` with a new leading axis. Runs that did not converge are left out; if none
    did, the list is empty and a warning says why. Roots are equally good, and come in order of `x`.

    >>> roots = multistart(find_root, lambda x: 3 + 14 * x - 5 * x**2, np.linspace(-10, 10, 21))
    >>> [round(float(root.x), 4) for root in roots]
    [-0.2, 3.0]
    """
    if solver not in (minimize, maximize, least_squares, find_root):
        raise TypeError(
            f"solver is {solver!r}. Pass minimize, maximize, least_squares or find_root."
        )
    if options.get("resume") is not None or options.get("batch_size") is not None:
        raise ValueError(
            "multistart needs whole runs that converge. Leave out resume and batch_size."
        )
    starts = as_start("starts", list(starts) if isinstance(starts, range) else starts)
    counts = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(starts)}
    if len(counts) != 1 or counts & {(), (0,)}:
        raise ValueError(
            "starts needs a leading axis with one entry for each start, the same in every leaf. "
            "Stack the starts, as np.stack does."
        )
    solve_all = jax.vmap(lambda x0: solver(fun, x0, **options))
    batch = solve_all(starts)
    if is_traced(batch):
        raise TypeError("multistart returns a list of unknown length. Under jit, vmap the solver.")
    batch = jax.device_get(batch)
    # A stationary start may be a peak or a saddle, which a run from beside it leaves.
    unmoved = batch.converged & (batch.steps == 0)
    if unmoved.any() and solver is not find_root:
        batch = jax.device_get(solve_all(_moved(starts, unmoved)))
    solved = np.flatnonzero(batch.converged)
    if not solved.size:
        warn_unconverged(batch.message)
        return []

    places, values = _rows(batch.x)[solved], batch.value[solved]
    order = np.argsort(-values if solver is maximize else values, kind="stable")
    (state,) = batch.state.values()
    kept = _distinct(places, np.asarray(state["vagueness"])[solved], order)
    if solver is find_root:
        kept.sort(key=lambda index: tuple(places[index]))
    return [jax.tree.map(lambda leaf, run=solved[index]: leaf[run], batch) for index in kept]


def _moved(starts: Any, which: np.ndarray) -> Any:
    layout, flat = layout_of(jax.tree.map(lambda leaf: leaf[0], starts)), _rows(starts)
    x = jnp.asarray(flat, layout.dtype)
    return layout.unflatten(x + which[:, None] * nudge(x))


def _rows(tree: Any) -> np.ndarray:
    return np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(tree)])


def _distinct(places: np.ndarray, vagueness: np.ndarray, order: np.ndarray) -> list[int]:
    kept = []
    while order.size:
        kept.append(order[0])
        apart = np.abs(places[order] - places[order[0]]) > vagueness[order] + vagueness[order[0]]
        order = order[apart.any(axis=1)]
    return kept
