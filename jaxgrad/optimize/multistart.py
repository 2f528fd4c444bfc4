"""Solve from many starts at once, and keep each solution once."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgrad.optimize.api import GOALS, find_root, maximize, run_solver
from jaxgrad.optimize.linalg import tolerance
from jaxgrad.optimize.problem import Problem, Schedule
from jaxgrad.optimize.pytrees import is_number_list, is_traced
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.solve import UNKNOWN_LENGTH, solve_each
from jaxgrad.optimize.start import Start, read_start
from jaxgrad.optimize.status import Status
from jaxgrad.reporting import warn_unconverged


def multistart(
    solver: Callable[..., Result], fun: Callable[..., Any], starts: Any, **options: Any
) -> list[Result]:
    """Run `solver` from every start, and return the distinct solutions, best first.

    `solver` is `minimize`, `maximize`, `least_squares` or `find_root`, and `options` are its own.
    `starts` is a list of them, or one `x0` with a new leading axis. Runs that did not converge are
    left out, with a warning if that leaves none or if one of them reached a better value. Roots are
    equally good, and come in order of `x`.

    >>> roots = multistart(find_root, lambda x: 3 + 14 * x - 5 * x**2, np.linspace(-10, 10, 21))
    >>> [round(float(root.x), 4) for root in roots]
    [-0.2, 3.0]
    """
    if solver not in [*GOALS]:
        raise TypeError(
            f"solver is {solver!r}. Pass minimize, maximize, least_squares or find_root."
        )
    for name in "resume", "batch_size", "carry", "callback":
        if options.get(name) is not None:
            raise ValueError(f"multistart needs whole runs that converge. Leave out {name}.")
    stacked = _stacked(starts)

    def solve_all(problem: Problem, _: Any, schedule: Schedule) -> Result:
        return solve_each(stacked.x, problem, schedule)

    first = dataclasses.replace(stacked, x=jax.tree.map(lambda leaf: leaf[0], stacked.x))
    batch = run_solver(solver, fun, first, options, solve_all)
    solved = np.flatnonzero(batch.converged)
    if not solved.size:
        warn_unconverged(batch.message)
        return []

    (state,) = batch.state.values()
    places, solution_tolerance = _rows(batch.x), state["solution_tolerance"]
    with np.errstate(all="ignore"):
        penalties = (state["setting"]["l1"].reshape(len(places), -1) * np.abs(places)).sum(axis=1)
    losses = (-batch.value if solver is maximize else batch.value) + penalties
    kept = _distinct(places, solution_tolerance, solved[np.argsort(losses[solved], kind="stable")])
    if solver is find_root:
        kept.sort(key=lambda index: tuple(places[index]))
    else:
        best = kept[0]
        better = losses < losses[best] - tolerance(losses) * abs(losses[best])
        better &= (np.abs(places - places[best]) > 2 * solution_tolerance[best]).any(axis=1)
        if better.any():
            _warn_of_better(batch, best, np.flatnonzero(better)[losses[better].argmin()], better)
    return [first.complete(jax.tree.map(lambda leaf, at=at: leaf[at], batch)) for at in kept]


def _stacked(starts: Any) -> Start:
    """Return the starts as one, whose `x` has NumPy arrays with a leading axis."""
    if isinstance(starts, range | Iterator):
        starts = list(starts)
    if is_traced(starts):
        raise TypeError(UNKNOWN_LENGTH)
    if isinstance(starts, list) and starts and not is_number_list(starts):
        return _joined([read_start("starts", each) for each in starts])
    stacked = read_start("starts", starts)
    if any(np.ndim(leaf) for leaf in stacked.rest.values() if hasattr(leaf, "dtype")):
        raise ValueError(
            "starts holds arrays that are not fitted, which may or may not have a leading axis. "
            "Pass a list with one model for each start."
        )
    counts = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(stacked.x)}
    if len(counts) != 1 or counts & {(), (0,)}:
        raise ValueError(
            "starts needs a leading axis with one entry for each start, the same in every leaf. "
            "Stack the starts, as np.stack does, or pass a list of them."
        )
    return dataclasses.replace(stacked, x=jax.device_get(stacked.x))


def _joined(starts: list[Start]) -> Start:
    try:
        x = jax.tree.map(lambda *leaves: np.stack(leaves), *(each.x for each in starts))
    except ValueError:
        raise ValueError(
            "starts is a list, so each entry is one start, but they differ in form. Give them "
            "all the form of x0; for an x0 with a leading axis, pass a tuple or a dict."
        ) from None
    for each in starts:
        for place, leaf in starts[0].rest.items():
            if leaf is not each.rest[place] and not np.array_equal(leaf, each.rest[place]):
                raise ValueError(
                    f"starts differ in a leaf that is not fitted ({leaf!r} and "
                    f"{each.rest[place]!r}), yet share one function. Solve them one at a time."
                )
    return dataclasses.replace(starts[0], x=x, is_double=all(each.is_double for each in starts))


def _warn_of_better(batch: Result, best: int, rival: int, better: np.ndarray) -> None:
    warn_unconverged(
        f"The best solution has the value {batch.value[best]:.6g}, but {better.sum():,} of "
        f"{len(better):,} runs did better without converging: start {rival} reached "
        f"{batch.value[rival]:.6g} and ended {Status(int(batch.status[rival])).name}. Run the "
        "solver from that start to see why."
    )


def _rows(tree: Any) -> np.ndarray:
    return np.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)])


def _distinct(places: np.ndarray, solution_tolerance: np.ndarray, order: np.ndarray) -> list[int]:
    kept = []
    while order.size:
        kept.append(order[0])
        apart = (
            np.abs(places[order] - places[order[0]])
            > solution_tolerance[order] + solution_tolerance[order[0]]
        )
        order = order[apart.any(axis=1)]
    return kept
