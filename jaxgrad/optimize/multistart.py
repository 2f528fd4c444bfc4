"""Solve from many starts at once, over generations, and keep each solution once."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data.validation import check_count
from jaxgrad.optimize import breeding
from jaxgrad.optimize.api import GOALS, find_root, run_solver
from jaxgrad.optimize.breeding import Box
from jaxgrad.optimize.linalg import tolerance
from jaxgrad.optimize.problem import Problem, Schedule
from jaxgrad.optimize.pytrees import is_number_list, is_traced, layout_of
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.solve import UNKNOWN_LENGTH, solve_each
from jaxgrad.optimize.start import Start, read_start
from jaxgrad.optimize.status import Status
from jaxgrad.reporting import warn_unconverged

# Bred solutions are the same within this share of the box, or one would fill the population.
_RESOLUTION = 1e-5
# A bred run has twice the steps that nine in ten of the first took, and at least these.
_LEAST_STEPS = 20
_UNBOUNDED = (
    "starts is a count, so they are drawn between the bounds. Pass a finite lower and upper for "
    "every entry, at least one of them in the form of x; or pass the starts themselves."
)


class _Runs(NamedTuple):
    """Where runs ended, one in each row."""

    starts: np.ndarray
    places: np.ndarray
    tolerances: np.ndarray
    values: np.ndarray
    losses: np.ndarray  # What the solver lowers, or infinity outside the constraints.
    statuses: np.ndarray

    def distinct(self, are_wanted: np.ndarray) -> np.ndarray:
        """Return the wanted runs, best first, less those that ended where a better one did."""
        order = np.flatnonzero(are_wanted)
        order = order[np.argsort(self.losses[order], kind="stable")]
        return order[_distinct(self.places[order], self.tolerances[order])]


def multistart(
    solver: Callable[..., Result],
    fun: Callable[..., Any],
    starts: Any,
    *,
    generations: int = 1,
    **options: Any,
) -> list[Result]:
    """Run `solver` from every start, and return the distinct solutions, best first.

    Runs that did not converge are left out, with a warning if that leaves none or if one of them
    reached a better value. Where starts were drawn or bred, and so cannot be run again, a best run
    that ended `STALLED` comes first, with that warning. Roots come in order of `x`.

    >>> roots = multistart(find_root, lambda x: 3 + 14 * x - 5 * x**2, np.linspace(-10, 10, 21))
    >>> [round(float(root.x), 4) for root in roots]
    [-0.2, 3.0]

    Args:
        solver: `minimize`, `maximize`, `least_squares` or `find_root`.
        fun: Its function.
        starts: A list of them, one `x0` with a new leading axis, or a count. So many are then
            drawn evenly between `lower` and `upper`, which give the form of `x`.
        generations: How many times to solve so many starts. After the first, they are bred from
            the best solutions so far. At most so many of the best are returned.
        **options: The solver's own. `seed` picks the starts that are drawn or bred.
    """
    if solver not in [*GOALS]:
        raise TypeError(
            f"solver is {solver!r}. Pass minimize, maximize, least_squares or find_root."
        )
    for name in "resume", "batch_size", "carry", "callback":
        if options.get(name) is not None:
            raise ValueError(f"multistart needs whole runs that converge. Leave out {name}.")
    generations = check_count("generations", generations)
    if isinstance(starts, numbers.Integral):
        given, count, first = None, check_count("starts", starts), _form_of_bounds(options)
    else:
        stacked = _stacked(starts)
        given = _rows(stacked.x)
        count = len(given)
        first = dataclasses.replace(stacked, x=jax.tree.map(lambda leaf: leaf[0], stacked.x))
    is_random = given is None or generations > 1
    seed = check_count("seed", options.pop("seed", 0), least=0) if is_random else 0

    def solve_all(problem: Problem, _: Any, schedule: Schedule) -> Any:
        if is_traced(problem):
            raise TypeError(UNKNOWN_LENGTH)
        problem, rng = problem._replace(skips_test=np.False_), np.random.default_rng(seed)
        rows = _drawn(problem, count, rng) if given is None else given
        if generations == 1:
            return _solve_from(rows, problem, schedule)
        box = _box(problem, rows)
        rows, distinct = _evolve(rows, problem, schedule, generations, box, rng)
        batch, runs = _solve_from(rows, problem, schedule, box)
        return batch, _Runs(*(each[:distinct] for each in runs))

    solved: Any = run_solver(solver, fun, first, options, solve_all)
    batch, runs = solved
    kept = [*runs.distinct(runs.statuses == Status.CONVERGED)]
    if solver is find_root:
        kept.sort(key=lambda index: tuple(runs.places[index]))
    elif is_random and (stalled := _stalled_best(runs, kept)) is not None:
        kept.insert(0, stalled)
    elif kept:
        _warn_of_better(runs, kept[0], is_random)
    if not kept:
        warn_unconverged(dataclasses.replace(batch, status=runs.statuses).message)
    leaves, structure = jax.tree.flatten(batch)
    return [
        first.complete(jax.tree.unflatten(structure, [leaf[at] for leaf in leaves])) for at in kept
    ]


def _solve_from(
    starts: np.ndarray, problem: Problem, schedule: Schedule, box: Box | None = None
) -> tuple[Result, _Runs]:
    """Solve from each row. Ends are told apart no more finely than suits a `box`."""
    layout = problem.objective.layout
    batch: Any = solve_each(layout.unflatten(starts.astype(layout.dtype)), problem, schedule)
    (state,), places = batch.state.values(), _rows(batch.x)
    with np.errstate(all="ignore"):
        losses = problem.region.penalised(places, problem.objective.sign * batch.value)  # type: ignore[arg-type]
    if batch.violation is not None:
        is_feasible = batch.converged | (batch.violation <= tolerance(batch.violation))
        losses = np.where(is_feasible, losses, np.inf)  # type: ignore[assignment]
    tolerances = state["solution_tolerance"]
    if box is not None:
        tolerances = np.maximum(tolerances, _RESOLUTION * (box[1] - box[0]))
    return batch, _Runs(starts, places, tolerances, batch.value, np.asarray(losses), batch.status)


def _evolve(
    starts: np.ndarray,
    problem: Problem,
    schedule: Schedule,
    generations: int,
    box: Box,
    rng: np.random.Generator,
) -> tuple[np.ndarray, int]:
    """Return the starts of the best distinct solutions, repeated to as many, and their number.

    A parent need not be exact. So runs skip the convergence test, which is most of their cost, and
    the slowest are cut short. Under constraints the test is part of the method, and stays.
    """
    count, is_rough = len(starts), not problem.objective.constraints
    problem, elite = problem._replace(skips_test=np.bool_(is_rough)), None
    low, high = _bounds(problem)
    for _ in range(generations):
        batch, pool = _solve_from(starts, problem, schedule, box)
        if elite is not None:
            pool = _Runs(*map(np.concatenate, zip(elite, pool, strict=True)))
        elif is_rough and not schedule.trace:  # The length of a trace is part of the program.
            most = max(2 * int(np.quantile(batch.steps, 0.9)), _LEAST_STEPS)
            schedule = schedule._replace(max_steps=min(most, schedule.max_steps))
        best = pool.distinct(np.isfinite(pool.losses) & (pool.statuses != Status.DIVERGED))[:count]
        elite = _Runs(*(each[best] for each in pool))
        starts = breeding.breed(elite.places, count, box, rng)
        starts = np.where(
            (low <= starts) & (starts <= high), starts, rng.uniform(*box, starts.shape)
        )
    if elite is None or not len(elite.starts):
        return starts, count
    return np.resize(elite.starts, starts.shape), len(elite.starts)


def _bounds(problem: Problem) -> Box:
    far = np.full(problem.objective.layout.size, np.inf)
    low, high = problem.region.bounds or (-far, far)
    return np.asarray(low), np.asarray(high)


def _drawn(problem: Problem, count: int, rng: np.random.Generator) -> np.ndarray:
    if not np.isfinite(_bounds(problem)).all():
        raise ValueError(_UNBOUNDED)
    return breeding.draw(count, _bounds(problem), rng)


def _box(problem: Problem, starts: np.ndarray) -> Box:
    """Return where to look: between the bounds, and where there are none, among the starts."""
    low, high = _bounds(problem)
    inside = np.nan_to_num(starts.clip(low, high), posinf=0, neginf=0)
    return (
        np.where(np.isfinite(low), low, inside.min(axis=0)),
        np.where(np.isfinite(high), high, inside.max(axis=0)),
    )


def _form_of_bounds(options: dict[str, Any]) -> Start:
    """Return a start in the form of the fuller bound."""
    if options.get("lower") is None or options.get("upper") is None:
        raise ValueError(_UNBOUNDED)
    ends = [read_start(name, options[name]) for name in ("lower", "upper")]
    fuller = max(
        ends,
        key=lambda end: (
            layout_of(end.x).size,
            end.structure.num_nodes,
            np.ndim(jax.tree.leaves(end.x)[0]),
        ),
    )
    return dataclasses.replace(fuller, is_double=all(end.is_double for end in ends))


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


def _better(runs: _Runs, best: int) -> np.ndarray:
    """Return which runs reached a clearly better value than the `best` solution, elsewhere."""
    tight = np.finfo(runs.losses.dtype).eps ** 0.5
    is_lower = runs.losses < runs.losses[best] - tight * abs(runs.losses[best])
    is_apart = np.abs(runs.places - runs.places[best]) > 2 * runs.tolerances[best]
    return is_lower & is_apart.any(axis=1)


def _stalled_best(runs: _Runs, kept: list[int]) -> int | None:
    """Return the best run of all, with a warning, if it stalled."""
    rivals = np.flatnonzero(_better(runs, kept[0]) if kept else runs.losses < np.inf)
    if not rivals.size:
        return None
    if runs.statuses[best := rivals[runs.losses[rivals].argmin()]] != Status.STALLED:
        return None
    warn_unconverged(
        f"The first result has the best value, {runs.values[best]:.6g}, but it ended STALLED: no "
        "better point could be found, yet it is no smooth optimum, as at the tip of a cone. "
        f"The {len(kept):,} after it converged."
    )
    return best


def _warn_of_better(runs: _Runs, best: int, is_random: bool) -> None:
    if not (rivals := np.flatnonzero(_better(runs, best))).size:
        return
    rival = rivals[runs.losses[rivals].argmin()]
    with np.printoptions(threshold=32):
        name = f"one at {runs.places[rival]}" if is_random else f"start {rival}"
    warn_unconverged(
        f"The best solution has the value {runs.values[best]:.6g}, but {len(rivals):,} of "
        f"{len(runs.values):,} runs did better without converging: {name} reached "
        f"{runs.values[rival]:.6g} and ended {Status(int(runs.statuses[rival])).name}. Run the "
        "solver from there to see why."
    )


def _rows(tree: Any) -> np.ndarray:
    return np.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)])


def _distinct(places: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Return which rows are not within the tolerances of an earlier one that is kept."""
    # Only neighbours along one slanted line can be the same, so most rows need no comparison.
    slant = np.random.default_rng(0).random(places.shape[1])
    keys, reach = places @ slant, tolerances @ slant
    order, reach = np.argsort(keys), reach + reach.max(initial=0)
    begins = np.searchsorted(keys[order], keys - reach)
    ends = np.searchsorted(keys[order], keys + reach, side="right")
    is_kept = np.ones(len(places), bool)
    for row in np.flatnonzero(ends - begins > 1):
        if is_kept[row]:
            near = order[begins[row] : ends[row]]
            is_apart = np.abs(places[near] - places[row]) > tolerances[near] + tolerances[row]
            is_kept[near[(near > row) & ~is_apart.any(axis=1)]] = False
    return is_kept
