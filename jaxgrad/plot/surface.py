"""The function that a run was made on, evaluated at many points at once."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgrad.data.stores import Resident, Store
from jaxgrad.optimize.objective import Objective, make_objective
from jaxgrad.optimize.pytrees import layout_of
from jaxgrad.optimize.result import Result
from jaxgrad.plot.runs import drawable
from jaxgrad.plot.samples import share, some_rows
from jaxgrad.runtime.programs import jitted

# The mean over this many rows of data is within about 1% of a row's spread from that over all.
_MOST_ROWS = 10_000
# Numbers read by one compiled call, which bounds its memory, and the most points that it takes.
_CALL_NUMBERS, _CALL_POINTS = 1 << 21, 2048
# How closely the function must give a result's value again, as a share of it and of the first one.
_RELATIVE, _OF_START = 1e-2, 1e-5
# The first steps are enough to tell a function from its square.
_PROBED_STEPS = 4


class Surface(NamedTuple):
    """What to draw under a path."""

    objective: Objective
    label: str
    # Whether this is a single residual, drawn with its sign so that its roots show.
    is_residual: bool

    @property
    def cost(self) -> int:
        """How many numbers one evaluation reads."""
        return _cost(self.objective)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return _readings(self.objective, points)[int(self.objective.squares)]


def surface_of(
    fun: Callable[..., Any],
    args: Any,
    data: Any,
    result: Result,
    path: np.ndarray,
    values: np.ndarray,
) -> Surface:
    """Return `fun` as the solver read it, given the flat `path` of `result` and its `values`."""
    layout, has_aux = layout_of(result.x), result.aux is not None
    objective = make_objective(
        fun, layout, args, data, has_aux=has_aux, sign=1, squares=True, exact=True, may_stream=True
    )
    is_single = objective.outputs == 1
    probed = path[:_PROBED_STEPS], values[:_PROBED_STEPS]
    squares = _was_squared(objective, result, *probed) or not is_single
    is_residual = squares and is_single and data is None
    label = "residual" if is_residual else "sum of squares" if squares else "value"
    if data is not None:
        rows = some_rows(objective.rows, _MOST_ROWS)
        label = f"mean {label}\n{share(len(rows), objective.rows, 'rows')}".strip()
        sample = Resident(_rows_at(objective.data, rows), (len(rows),))
        objective = dataclasses.replace(objective, data=sample)
    objective = dataclasses.replace(objective, squares=squares and not is_residual)
    return Surface(objective, label, is_residual)


def _was_squared(
    objective: Objective, result: Result, path: np.ndarray, values: np.ndarray
) -> bool:
    """A result does not name its solver, so see which reading of the function gives its values."""
    end = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result.x)])
    eps, value = np.finfo(objective.layout.dtype).eps, float(result.value)
    readings = _readings(objective, np.vstack([path, end, end * (1 + eps**0.5)]))
    along, at_end, nearby = readings[:, :-2], readings[:, -2], readings[:, -1]
    # Only the last value is sure to be over all the rows: a minibatch run's others are not.
    # A value near zero may be all rounding, which is less than a small move changes it by.
    noise = np.nan_to_num(np.abs(nearby - at_end)) + _OF_START * np.nan_to_num(abs(values[0]))
    fits = np.abs(at_end - value) <= _RELATIVE * abs(value) + noise + eps
    if not fits.any() and np.isfinite(drawable(value)):
        raise ValueError(
            f"fun does not give result.value ({value:.6g}) at result.x. "
            "Pass the fun, args and data that the solver was given."
        )
    if fits[0] != fits[1]:
        return bool(fits[1])
    plain, squared = np.nansum(np.abs(along - values), axis=1)
    # In a tie every value was 0 or 1, and only the method is left to go by.
    return bool(squared < plain or "lm" in result.state)


def _cost(objective: Objective) -> int:
    rows = objective.data and objective.data.arrays
    leaves = jax.tree.leaves((objective.function, objective.args, rows))
    return max(sum(map(np.size, leaves)), 1)


def _readings(objective: Objective, points: np.ndarray) -> np.ndarray:
    """Return the function's output and its sum of squares, shaped (2, points)."""
    size = int(np.clip(_CALL_NUMBERS // _cost(objective), 1, _CALL_POINTS))
    # Calls of one size, and one setting of `squares`, share a compiled program.
    objective = dataclasses.replace(objective, squares=True)
    with np.errstate(over="ignore"):
        padded = np.pad(points, [(0, -len(points) % size), (0, 0)], "edge")
        calls = padded.astype(objective.layout.dtype).reshape(-1, size, points.shape[1])
    return drawable(np.hstack([_read(objective, call) for call in calls])[:, : len(points)])


@jitted
def _rows_at(data: Store, rows: Array) -> Any:
    return data.at(rows)


@jitted
def _read(objective: Objective, points: Array) -> tuple[Array, Array]:
    plain = dataclasses.replace(objective, squares=False)
    return jax.vmap(plain.value)(points), jax.vmap(objective.value)(points)
