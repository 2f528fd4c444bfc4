"""`clusters`: rows coloured by the cluster that a fitted `ModeShift` gives them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgrad.data.frames import take_rows
from jaxgrad.plot.canvas import INK, add_legend, name_axes, open_axes
from jaxgrad.plot.inputs import axis_names, read_rows, sample_note, sample_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxgrad.modes.estimator import ModeShift

# A colour comes round again after this many clusters, so the legend names no more.
_COLOURS = 18
_NOISE = "0.75"


def clusters(model: ModeShift, X: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the rows of `X` in the colours of their clusters, with the centres, and noise in grey.

    More than two columns are drawn on their first two principal components. Places under
    `metric="haversine"` are drawn in degrees, with longitude across, and rows under `"cosine"` at
    unit length. Rows that are empty in every column are left out.

    Args:
        model: A fitted `ModeShift`.
        X: Rows of numbers, or series of one length: the fitted ones or new ones.
        ax: The axes to draw on. By default, those of a new figure.
    """
    from jaxgrad.modes.estimator import ModeShift, blank_rows

    if not isinstance(model, ModeShift):
        raise TypeError(f"model is {type(model).__name__}. Pass a fitted jg.ModeShift.")
    if not hasattr(X, "__len__"):
        raise TypeError(f"X is {type(X).__name__}. Pass rows like those that were fitted.")
    filled = np.delete(np.arange(X.shape[0] if hasattr(X, "shape") else len(X)), blank_rows(X))
    shown = take_rows(X, filled[sample_rows(len(filled))])
    labels = model.predict(shown)
    points = read_rows("X", shown, slice(None)).reshape(len(labels), -1)
    centres = read_rows("model", model.cluster_centers_, slice(None)).reshape(-1, points.shape[1])
    both, names = np.vstack([points, centres]), axis_names(X, points.shape[1])
    if model._metric == "cosine":
        both /= np.linalg.norm(both, axis=1, keepdims=True)
    if model._metric == "haversine":
        both, names = _on_a_map(both), ["longitude (degrees)", "latitude (degrees)"]
    elif points.shape[1] == 1:
        both = np.column_stack([both, np.append(labels, np.arange(len(centres)))])
        names = [*names, "cluster"]
    elif points.shape[1] > 2:
        both, names = _principal(both, len(points)), ["component 1", "component 2"]
    points, centres = both[: len(points)], both[len(points) :]

    axes = open_axes(ax)
    from matplotlib import colormaps

    # The strong colours first, and no grey.
    palette = np.delete(colormaps["tab20"](np.r_[0:20:2, 1:20:2]), [7, 17], axis=0)
    entries = {}
    for label in np.unique(labels).tolist():
        colour = _NOISE if label < 0 else palette[label % _COLOURS]
        drawn = axes.scatter(*points[labels == label].T, s=9, color=colour, linewidth=0)
        if label < _COLOURS:
            entries["noise" if label < 0 else f"cluster {label}"] = drawn
    entries["centre"] = axes.scatter(*centres.T, s=40, color=INK, marker="x")
    name_axes(axes, names)
    add_legend(axes, entries, sample_note(len(points), len(filled), "rows"))
    return axes


def _on_a_map(places: np.ndarray) -> np.ndarray:
    """Return longitude and latitude in degrees, in one piece even across the date line."""
    latitudes, longitudes = np.degrees(places).T
    choices = (longitudes + 180) % 360 - 180, longitudes % 360
    return np.column_stack([min(choices, key=lambda each: np.ptp(each).round(6)), latitudes])


def _principal(points: np.ndarray, count: int) -> np.ndarray:
    """Return `points` on the first two principal components of the first `count` of them."""
    centred = points - points[:count].mean(axis=0)
    axes = np.linalg.svd(centred[:count], full_matrices=False).Vh
    return centred @ np.resize(axes, (2, points.shape[1])).T
