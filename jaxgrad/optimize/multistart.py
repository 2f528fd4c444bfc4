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
from jaxgrad.optimize.footprint import check_memory
from jaxgrad.optimize.linalg import tolerance
from jaxgrad.optimize.problem import Problem, Schedule
from jaxgrad.optimize.pytrees import is_number_list, is_traced, layout_of
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.solve import UNKNOWN_LENGTH, solve_each
from jaxgrad.optimize.start import Start, read_start
from jaxgrad.optimize.status import Status
from jaxgrad.reporting import warn_unconverged

_UNBOUNDED = (
    "starts is a count, so they are drawn between the bounds. Pass a finite lower and upper for "
    "every entry, at least one of them in the form of x; or pass the starts themselves."
)


class _Runs(NamedTuple):
    """Where runs ended, one in each row."""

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
            the best solutions so far.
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
        check_memory(problem, schedule, count * generations, traced=True)
        return [*_generations(problem, schedule, given, count, generations, seed)]

    solved: Any = run_solver(solver, fun, first, options, solve_all)
    batches, runs = [batch for batch, _ in solved], _joined_runs([ends for _, ends in solved])
    kept = [*runs.distinct(runs.statuses == Status.CONVERGED)]
    if solver is find_root:
        kept.sort(key=lambda index: tuple(runs.places[index]))
    elif is_random and (stalled := _stalled_best(runs, kept)) is not None:
        kept.insert(0, stalled)
    elif kept:
        _warn_of_better(runs, kept[0], is_random)
    if not kept:
        warn_unconverged(dataclasses.replace(batches[0], status=runs.statuses).message)
    flat = [jax.tree.leaves(batch) for batch in batches]
    structure = jax.tree.structure(batches[0])
    rows = ([leaf[at % count] for leaf in flat[at // count]] for at in kept)
    return [first.complete(jax.tree.unflatten(structure, row)) for row in rows]


def _generations(
    problem: Problem,
    schedule: Schedule,
    given: np.ndarray | None,
    count: int,
    generations: int,
    seed: int,
) -> Iterator[tuple[Result, _Runs]]:
    """Yield the results of each generation, all of which one program solves."""
    layout, rng = problem.objective.layout, np.random.default_rng(seed)
    if is_traced(problem):
        raise TypeError(UNKNOWN_LENGTH)
    low, high = problem.region.bounds or np.full((2, layout.size), [[-np.inf], [np.inf]])
    if given is None:
        if not np.isfinite([low, high]).all():
            raise ValueError(_UNBOUNDED)
        given = breeding.draw(count, (np.asarray(low), np.asarray(high)), rng)
    # Where there is no bound, the starts tell how far to look.
    inside = np.nan_to_num(given.clip(low, high), posinf=0, neginf=0)
    box = (
        np.where(np.isfinite(low), low, inside.min(axis=0)),
        np.where(np.isfinite(high), high, inside.max(axis=0)),
    )
    starts, elite = given, []
    for left in reversed(range(generations)):
        batch = solve_each(layout.unflatten(starts.astype(layout.dtype)), problem, schedule)
        ends = _ends(problem, batch)
        yield batch, ends
        if left:
            pool = _joined_runs([*elite, ends])
            best = pool.distinct(np.isfinite(pool.losses) & (pool.statuses != Status.DIVERGED))
            elite = [_Runs(*(each[best[:count]] for each in pool))]
            starts = breeding.breed(elite[0].places, count, box, rng)
            starts = np.where(
                (low <= starts) & (starts <= high), starts, rng.uniform(*box, starts.shape)
            )


def _ends(problem: Problem, batch: Result) -> _Runs:
    (state,), places = batch.state.values(), _rows(batch.x)
    with np.errstate(all="ignore"):
        losses = problem.region.penalised(places, problem.objective.sign * batch.value)
    if batch.violation is not None:
        losses = np.where(batch.converged | (batch.violation <= tolerance(places)), losses, np.inf)
    return _Runs(places, state["solution_tolerance"], batch.value, losses, batch.status)  # type: ignore[arg-type]


def _joined_runs(parts: list[_Runs]) -> _Runs:
    return _Runs(*map(np.concatenate, zip(*parts, strict=True)))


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
    is_lower = runs.losses < runs.losses[best] - tolerance(runs.losses) * abs(runs.losses[best])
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
