"""`descent`: the path of a run, on the curve or the contours of its function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxgrad.optimize.result import Result
from jaxgrad.optimize.status import Status
from jaxgrad.plot.canvas import INK, add_legend, frame_around, name_axes, open_axes
from jaxgrad.plot.runs import drawable, marker_for, named, trace_of
from jaxgrad.plot.samples import some_steps
from jaxgrad.plot.surface import Surface, surface_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A grid has as many points as can be evaluated by reading this many numbers, within these limits.
_GRID_NUMBERS = 1 << 27
_LEAST_SIDE, _MOST_SIDE = 20, 200
_CURVE_POINTS = 400
# A run that diverges is followed to this many times the distance of its best point or first step.
_FOLLOWED = 2.5
# The share of the picture below each contour. Bands thin toward both ends, where an optimum lies.
_SHARES = (1 - np.cos(np.linspace(0, np.pi, 19))) / 2


class Path(NamedTuple):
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
    runs = named("result", result)
    paths = {name: _path(run) for name, run in runs.items()}
    first, path = next(zip(runs.values(), paths.values(), strict=True))
    names = _entry_names(first.x)
    if any(_entry_names(run.x) != names for run in runs.values()):
        raise ValueError("result holds runs whose x differ in shape. Pass runs of one function.")
    framed = np.vstack([each.points[: each.framed] for each in paths.values()])
    low, high = frame_around(framed, 0.2)
    # The run may have been made under `enable_x64`, and be drawn outside it.
    is_double = np.float64 in (first.value.dtype, jax.dtypes.canonicalize_dtype(float))
    with jax.enable_x64(is_double):
        surface = surface_of(fun, args, data, first, path.points, path.values)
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


def _path(result: Any) -> Path:
    if not isinstance(result, Result):
        raise TypeError(f"result is {type(result).__name__}. Pass the Result of a solver.")
    trace = trace_of("result", result)
    if (size := sum(map(np.size, jax.tree.leaves(result.x)))) > 2:
        raise ValueError(
            f"result.x has {size:,} numbers, and descent can draw 1 or 2. "
            "Use convergence(result), which takes any number."
        )
    if trace.x is None:
        raise ValueError("result has a trace of values only. Pass trace=True to the solver.")
    steps = some_steps(len(trace.value))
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
    return Path(points[: framed + 1], values[: framed + 1], framed, diverged)


def _entry_names(x: Any) -> list[str]:
    names = []
    for keys, leaf in jax.tree.leaves_with_path(x):
        is_named = len(keys) == 1 and not isinstance(keys[0], jax.tree_util.SequenceKey)
        stem = "x" * (not is_named) + jax.tree_util.keystr(keys, simple=is_named)
        names += [f"{stem}{list(index) or ''}" for index in np.ndindex(np.shape(leaf))]
    return names


def _draw_curve(ax: Axes, surface: Surface, low: float, high: float) -> None:
    grid = np.linspace(low, high, _CURVE_POINTS)
    ax.plot(grid, surface(grid[:, None]), color="0.6", linewidth=2)
    if surface.is_residual:
        ax.axhline(0, color=INK, linewidth=0.6)
    # Fixed now, so that a path which leaves the frame does not widen it.
    ax.set(xlim=(low, high), ylim=ax.get_ylim())


def _draw_contours(ax: Axes, surface: Surface, low: np.ndarray, high: np.ndarray) -> None:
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


def _draw_path(ax: Any, places: np.ndarray, *, has_end: bool) -> Any:
    (line,) = ax.plot(*places.T, marker=marker_for(len(places)), linewidth=1.2)
    colour = line.get_color()
    ax.scatter(*places[0], s=50, facecolor="white", edgecolor=colour, linewidth=1.5, zorder=3)
    if has_end:
        ax.scatter(*places[-1], s=160, marker="*", color=colour, edgecolor=INK, lw=0.6, zorder=4)
    return line
