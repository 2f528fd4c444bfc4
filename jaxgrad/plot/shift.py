"""`shift`: points or series before and after a mode shift."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgrad.data.frames import is_frame
from jaxgrad.modes import Shift
from jaxgrad.plot.canvas import INK, LITERAL, add_legend, name_axes, open_axes
from jaxgrad.plot.inputs import (
    as_floats,
    axis_names,
    read_rows,
    sample_note,
    sample_rows,
    sample_steps,
)

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_MOST_TRAILS, _TRAIL_STEPS = 1500, 60
_MOST_SERIES, _MOST_TIMES, _MOST_CHANNELS = 150, 2000, 12
_NAMED_TIMES = 20
# The share of its lane that a channel fills.
_LANE = 0.85


def shift(shift: Shift, points: Any, *, ax: Axes | None = None) -> Axes:
    """Draw where each point started and ended, with a trail between; or series before and after.

    Rows of up to three numbers are points, and longer ones are series. Each channel of a series
    has a lane of its own. Trails follow the steps if the shift has a trace, and are otherwise
    straight.

    Args:
        shift: What `mode_shift` returned.
        points: What it was given to move.
        ax: The axes to draw on, 3-D for three columns. By default, those of a new figure.
    """
    if not isinstance(shift, Shift):
        raise TypeError(f"shift is {type(shift).__name__}. Pass what mode_shift returned.")
    count = len(shift.steps)
    if not hasattr(points, "__len__") or len(points) != count:
        raise ValueError(
            f"points does not have the {count:,} entries of shift. "
            "Pass the points that mode_shift was given."
        )
    is_flat = _read("points", points, np.arange(1))[0].shape in ((1,), (2,), (3,))
    rows = sample_rows(count, _MOST_TRAILS if is_flat else _MOST_SERIES)
    starts, ends = _read("points", points, rows), _read("shift", shift.points, rows)
    for start, end in zip(starts, ends, strict=True):
        if start.shape != end.shape:
            raise ValueError(
                f"points has an entry of shape {start.shape} where shift has {end.shape}. "
                "Pass the points that mode_shift was given."
            )
    if not is_flat or len({start.shape for start in starts}) > 1:
        names = axis_names(points, 0) if len(starts[0]) <= _NAMED_TIMES else []
        return _draw_series(ax, starts, ends, names, sample_note(len(rows), count, "series"))
    stages = [starts, ends]
    if shift.trace is not None:
        steps = sample_steps(len(shift.trace), _TRAIL_STEPS).tolist()
        stages = [_read("shift", shift.trace[step], rows) for step in steps]
    names = axis_names(points, len(starts[0]))
    return _draw_points(
        ax, np.stack(stages, axis=1), names, sample_note(len(rows), count, "points")
    )


def _read(name: str, given: Any, rows: np.ndarray) -> list[np.ndarray]:
    """Return these entries, each as an array of its own, since series may differ in length."""
    if is_frame(given) or getattr(given, "ndim", 1) > 1:
        return list(read_rows(name, given, rows))
    entries = given.iloc if hasattr(given, "iloc") else given
    return [np.atleast_1d(as_floats(name, entries[row])) for row in rows.tolist()]


def _draw_points(ax: Axes | None, trails: np.ndarray, names: list[str], note: str) -> Axes:
    """`trails` is shaped (points, stages, columns)."""
    is_line = trails.shape[2] == 1
    axes = open_axes(ax, max(trails.shape[2], 2))
    from matplotlib.collections import LineCollection
    from mpl_toolkits.mplot3d.art3d import Line3DCollection

    colours = _colours(trails[:, -1])
    if is_line:
        trails = np.dstack([trails, np.tile(np.linspace(1, 0, trails.shape[1]), (len(trails), 1))])
        axes.set_yticks([1, 0], ["start", "end"])
    style: dict[str, Any] = {"colors": colours, "linewidths": 0.6, "alpha": 0.35, "zorder": 1}
    if trails.shape[2] == 3:
        axes.computed_zorder = False  # Or the cloud would hide its own modes.
        axes.add_collection(Line3DCollection(list(trails), **style), autolim=False)
        axes.set_box_aspect(None, zoom=0.88)  # Leaves room for the label of z.
    else:
        axes.add_collection(LineCollection(list(trails), **style))
    starts = axes.scatter(*trails[:, 0].T, s=9, c=colours, alpha=0.8, linewidth=0, zorder=2)
    ends = axes.scatter(*trails[:, -1].T, s=14, color=INK, alpha=1, linewidth=0, zorder=3)
    name_axes(axes, names)
    add_legend(axes, {"start": starts, "end": ends}, note)
    return axes


def _colours(ends: np.ndarray) -> np.ndarray:
    """Colour points by where they end along the widest direction, so that a basin has one hue."""
    from matplotlib import colormaps

    centred = ends - ends.mean(axis=0)
    along = centred @ np.linalg.svd(centred, full_matrices=False).Vh[0]
    hues = colormaps["turbo"](0.1 + 0.8 * (along - along.min()) / (np.ptp(along) or 1))
    return 0.85 * hues[:, :3]  # Darker, or yellow and green would fade into the page.


def _draw_series(
    ax: Axes | None, starts: list[np.ndarray], ends: list[np.ndarray], names: list[str], note: str
) -> Axes:
    if starts[0].ndim > 2 or np.prod(starts[0].shape[1:]) > _MOST_CHANNELS:
        raise ValueError(
            f"points has entries of shape {starts[0].shape}, and shift can draw (time,) or (time, "
            f"up to {_MOST_CHANNELS} channels). Pick some: shift._replace(points=...), and the "
            "same of points."
        )
    axes = open_axes(ax)
    from matplotlib.collections import LineCollection

    before, after = ([each.reshape(len(each), -1) for each in part] for part in (starts, ends))
    low, high = (extreme(np.vstack(before + after), axis=0) for extreme in (np.min, np.max))
    scale, offset = np.ones(1), np.zeros(1)
    if len(low) > 1:
        lanes = -np.arange(len(low))
        scale = _LANE / np.where(high > low, high - low, 1)
        offset = lanes - scale * (low + high) / 2
        axes.set_yticks(lanes, [f"channel {-j}\n{low[-j]:z.3g} to {high[-j]:z.3g}" for j in lanes])

    def draw(series: list[np.ndarray], **style: Any) -> Artist:
        lines = []
        for each in series:
            times = np.linspace(0, len(each) - 1, min(len(each), _MOST_TIMES)).round().astype(int)
            lines += [np.c_[times, channel] for channel in (each[times] * scale + offset).T]
        return axes.add_collection(LineCollection(lines, **style))

    drawn = {
        "before": draw(before, color="0.65", linewidth=0.6, alpha=0.5),
        "after": draw(after, color="C0", linewidth=1.2, alpha=0.6),
    }
    axes.autoscale_view()
    if names:
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right", **LITERAL)
    else:
        axes.locator_params("x", integer=True)
    name_axes(axes, ["" if names else "time", "value" if len(low) == 1 else ""])
    add_legend(axes, drawn, note)
    return axes
