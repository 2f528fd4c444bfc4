"""`descent`: the path of a run, on the curve or the contours of its function."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgrad.data.blocks import Shards
from jaxgrad.data.sources import Operand
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.pytrees import layout_of
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.start import read_start
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.tracing import make_objective
from jaxgrad.plot.canvas import INK, add_legend, frame_around, name_axes, open_axes
from jaxgrad.plot.inputs import (
    drawable,
    marker_for,
    named_runs,
    sample_note,
    sample_rows,
    sample_steps,
    trace_of,
)
from jaxgrad.runtime.programs import jitted
from jaxgrad.runtime.x64 import local_x64

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

# A grid has as many points as can be evaluated by reading this many numbers, within these limits.
_GRID_NUMBERS = 1 << 27
_LEAST_SIDE, _MOST_SIDE = 20, 200
_CURVE_POINTS = 400
# A run that diverges is followed to this many times the distance of its best point or first step.
_FOLLOWED = 2.5
# The share of the picture below each contour. Bands thin toward both ends, where an optimum lies.
_SHARES = (1 - np.cos(np.linspace(0, np.pi, 19))) / 2
# The mean over this many rows of data is within about 1% of a row's spread from that over all.
_MOST_ROWS = 10_000
# Numbers read by one compiled call, which bounds its memory, and the most points that it takes.
_CALL_NUMBERS, _CALL_POINTS = 1 << 21, 2048
# How closely the function must give a result's value again, as a share of it and of the first one.
_RELATIVE, _OF_START = 1e-2, 1e-5
# The first steps are enough to tell a function from its square.
_PROBED_STEPS = 4


class _DescentPath(NamedTuple):
    """The steps to draw, shaped (steps, entries of x), and how many of them the frame must hold."""

    points: np.ndarray
    values: np.ndarray
    framed: int
    diverged: bool


def descent(
    fun: Callable[..., Any],
    result: Any,
    *,
    args: tuple[Any, ...] = (),
    data: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a run's path, from a ring to a star, on the curve or the contours of `fun`.

    Residuals are drawn as their sum of squares, or with its sign if there is only one. A run that
    diverges leaves the frame.

    Args:
        fun, args, data: As the solver was given them.
        result: A `Result` of any solver, with `trace=True` and one or two numbers in `x`. A list
            or a dict of them gives a path each, and a legend.
        ax: The axes to draw on. By default, those of a new figure.
    """
    runs = named_runs("result", result)
    paths = {name: _path(run) for name, run in runs.items()}
    first, path = next(zip(runs.values(), paths.values(), strict=True))
    names = _entry_names(first.grad)
    if any(_entry_names(run.grad) != names for run in runs.values()):
        raise ValueError("result holds runs whose x differ in shape. Pass runs of one function.")
    framed = np.vstack([each.points[: each.framed] for each in paths.values()])
    low, high = frame_around(framed, 0.2)
    with local_x64() if first.value.dtype == np.float64 else contextlib.nullcontext():
        surface = _surface_of(fun, args, data, first, path.points, path.values)
        axes = open_axes(ax)
        if len(names) == 1:
            _draw_curve(axes, surface, low[0], high[0])
            places = [np.c_[each.points, surface(each.points)] for each in paths.values()]
        else:
            _draw_contours(axes, surface, low, high)
            places = [each.points for each in paths.values()]
    lines = {
        name: _draw_path(axes, place, has_end=not path.diverged)
        for (name, path), place in zip(paths.items(), places, strict=True)
    }
    name_axes(axes, [*names, surface.label][:2])
    add_legend(axes, {name: line for name, line in lines.items() if name})
    return axes


def _path(result: object) -> _DescentPath:
    if not isinstance(result, Result):
        raise TypeError(f"result is {type(result).__name__}. Pass the Result of a solver.")
    trace = trace_of("result", result)
    if (size := sum(map(np.size, jax.tree.leaves(result.grad)))) > 2:
        raise ValueError(
            f"result.x has {size:,} numbers, and descent can draw 1 or 2. "
            "Use convergence(result), which takes any number."
        )
    if trace.x is None:
        raise ValueError("result has a trace of values only. Pass trace=True to the solver.")
    steps = sample_steps(len(trace.value))
    leaves = [leaf[steps].reshape(len(steps), -1) for leaf in jax.tree.leaves(trace.x)]
    points, values = drawable(np.hstack(leaves)), drawable(trace.value[steps])
    distances = np.abs(points - points[0]).max(axis=1)
    if np.isnan(distances[0]):
        raise ValueError("result starts at NaN or inf, so it has no path. Pass a finite x0.")
    reach, diverged = np.inf, int(result.status) == Status.DIVERGED
    if diverged:
        best = np.argmin(np.nan_to_num(np.abs(values - float(result.value)), nan=np.inf))
        reach = _FOLLOWED * np.nanmax(distances[: max(int(best), 1) + 1])
    framed = int(np.logical_and.accumulate(distances <= reach).sum())
    return _DescentPath(points[: framed + 1], values[: framed + 1], framed, diverged)


def _entry_names(x: Any) -> list[str]:
    names = []
    for keys, leaf in jax.tree.leaves_with_path(x):
        is_named = len(keys) == 1 and not isinstance(keys[0], jax.tree_util.SequenceKey)
        stem = "x" * (not is_named) + jax.tree_util.keystr(keys, simple=is_named)
        names += [f"{stem}{list(index) or ''}" for index in np.ndindex(np.shape(leaf))]
    return names


def _draw_curve(ax: Axes, surface: _Surface, low: float, high: float) -> None:
    grid = np.linspace(low, high, _CURVE_POINTS)
    ax.plot(grid, surface(grid[:, None]), color="0.6", linewidth=2)
    if surface.is_residual:
        ax.axhline(0, color=INK, linewidth=0.6)
    # Fixed now, so that a path which leaves the frame does not widen it.
    ax.set(xlim=(low, high), ylim=ax.get_ylim())


def _draw_contours(ax: Axes, surface: _Surface, low: np.ndarray, high: np.ndarray) -> None:
    from matplotlib import colormaps

    side = int(np.clip((_GRID_NUMBERS / surface.cost) ** 0.5, _LEAST_SIDE, _MOST_SIDE))
    x, y = np.meshgrid(*np.linspace(low, high, side).T)
    values = np.ma.masked_invalid(surface(np.c_[x.ravel(), y.ravel()]).reshape(x.shape))
    # Bands by share of the area show a narrow valley and a steep wall alike.
    levels: Any = np.unique(np.quantile(values.compressed(), _SHARES)) if values.count() else []
    if len(levels) > 1:
        shades = colormaps["bone"](np.linspace(0.99, 0.55, len(levels) - 1))
        bands = ax.contourf(x, y, values, levels, colors=shades)
        ax.contour(x, y, values, levels, colors="white", linewidths=0.4, linestyles="solid")
        digits = 3 + int(np.log10(max(np.abs(levels).max() / np.ptp(levels), 1)))
        # As a child of the axes, so that the rest of the caller's figure stays as it is.
        beside = ax.inset_axes((1.02, 0, 0.03, 1))
        ax.figure.colorbar(bands, cax=beside, format=lambda level, _: f"{level:.{digits}g}")
        beside.set_ylabel(surface.label)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))


def _draw_path(ax: Any, places: np.ndarray, *, has_end: bool) -> Line2D:
    (line,) = ax.plot(*places.T, marker=marker_for(len(places)), linewidth=1.2)
    colour = line.get_color()
    ax.scatter(*places[0], s=50, facecolor="white", edgecolor=colour, linewidth=1.5, zorder=3)
    if has_end:
        ax.scatter(*places[-1], s=160, marker="*", color=colour, edgecolor=INK, lw=0.6, zorder=4)
    return line


class _Surface(NamedTuple):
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
        return _evaluate(self.objective, points)[int(self.objective.squares)]


def _surface_of(
    fun: Callable[..., Any],
    args: tuple[Any, ...],
    data: Any,
    result: Result,
    path: np.ndarray,
    values: np.ndarray,
) -> _Surface:
    """Return `fun` as the solver read it, given the flat `path` of `result` and its `values`."""
    start = read_start("result.x", result.x)
    reading: dict[str, Any] = {"has_aux": result.aux is not None, "exact": True}
    objective = make_objective(
        fun, start, layout_of(start.x), args, data, sign=1, squares=True, **reading
    )
    is_single = objective.outputs == 1
    probed = path[:_PROBED_STEPS], values[:_PROBED_STEPS]
    squares = _was_squared(objective, result, *probed) or not is_single
    is_residual = squares and is_single and data is None
    label = "residual" if is_residual else "sum of squares" if squares else "value"
    if data is not None:
        rows = sample_rows(objective.rows, _MOST_ROWS)
        label = f"mean {label}\n{sample_note(len(rows), objective.rows, 'rows')}".strip()
        sample = Shards(_rows_at(objective.data, rows), (len(rows),))
        objective = dataclasses.replace(objective, data=sample)
    objective = dataclasses.replace(objective, squares=squares and not is_residual)
    return _Surface(objective, label, is_residual)


def _was_squared(
    objective: Objective, result: Result, path: np.ndarray, values: np.ndarray
) -> bool:
    """A result does not name its solver, so see which reading of the function gives its values."""
    end = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(read_start("x", result.x).x)])
    eps, value = np.finfo(objective.layout.dtype).eps, float(result.value)
    evaluated = _evaluate(objective, np.vstack([path, end, end * (1 + eps**0.5)]))
    along, at_end, nearby = evaluated[:, :-2], evaluated[:, -2], evaluated[:, -1]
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
    def numbers(tree: object) -> int:
        return sum(map(np.size, jax.tree.leaves(tree)))

    in_rows = 0 if objective.data is None else objective.rows * numbers(objective.data.row)
    return max(numbers((objective.function, objective.args)) + in_rows, 1)


def _evaluate(objective: Objective, points: np.ndarray) -> np.ndarray:
    """Return the function's output and its sum of squares, shaped (2, points)."""
    size = int(np.clip(_CALL_NUMBERS // _cost(objective), 1, _CALL_POINTS))
    # Calls of one size, and one setting of `squares`, share a compiled program.
    objective = dataclasses.replace(objective, squares=True)
    with np.errstate(over="ignore"):
        padded = np.pad(points, [(0, -len(points) % size), (0, 0)], "edge")
        calls = padded.astype(objective.layout.dtype).reshape(-1, size, points.shape[1])
    return drawable(np.hstack([_read(objective, call) for call in calls])[:, : len(points)])


@jitted
def _rows_at(data: Operand, rows: Array) -> Any:
    return data.at(rows)


@jitted
def _read(objective: Objective, points: Array) -> tuple[Array, Array]:
    plain = dataclasses.replace(objective, squares=False)
    return jax.vmap(plain.value)(points), jax.vmap(objective.value)(points)
