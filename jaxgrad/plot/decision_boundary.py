"""`decision_boundary`: where a classifier on two columns chooses each class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgrad.data.frames import is_frame, is_pandas
from jaxgrad.data.validation import as_vector, check_finite, describe_rows, is_sparse
from jaxgrad.plot.canvas import INK, add_legend, frame_around, name_axes, open_axes
from jaxgrad.plot.inputs import as_floats, axis_names, read_rows, sample_note, sample_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID_SIDE = 200
# Rows of every class that are drawn beside the sample, which could miss a rare one.
_LEAST_ROWS = 10
# The opacity of a region where the model is certain.
_SHADE = 0.35


def decision_boundary(model: Any, X: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the rows on the region of each class, shaded more deeply where the model is surer.

    Args:
        model: A fitted `LogisticRegression`, or any classifier or pipeline with `predict_proba`.
        X: The two numeric columns that it was fitted on, as an array or a data frame.
        y: The label of each row.
        ax: The axes to draw on. By default, those of a new figure.
    """
    if not hasattr(model, "predict_proba") or not hasattr(model, "classes_"):
        raise TypeError(
            f"model is a {type(model).__name__}, and not a fitted classifier. "
            "Pass a LogisticRegression after its fit."
        )
    table, names = _read_table(X)
    classes = np.asarray(model.classes_).tolist()
    members = _members(np.asarray(as_vector("y", y, len(table))), classes)
    rows = np.union1d(sample_rows(len(table)), np.hstack([each[:_LEAST_ROWS] for each in members]))
    low, high = frame_around(table[rows], 0.06)
    grid = np.meshgrid(*np.linspace(low, high, _GRID_SIDE).T)
    probabilities = model.predict_proba(_like(X, np.stack(grid, axis=-1).reshape(-1, 2)))
    probabilities = np.asarray(probabilities, float).reshape(_GRID_SIDE, _GRID_SIDE, -1)

    axes = open_axes(ax)
    colours = _colours(len(classes))
    _draw_regions(axes, grid, probabilities, colours)
    size = np.clip(8000 / len(rows), 7, 26)
    dots = {}
    for label, own, colour in zip(classes, members, colours, strict=True):
        shown = np.intersect1d(own, rows, assume_unique=True)
        dots[str(label)] = axes.scatter(
            *table[shown].T, s=size, color=colour, edgecolor="white", linewidth=size / 60
        )
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    name_axes(axes, names)
    add_legend(axes, dots, sample_note(len(rows), len(table), "rows"))
    return axes


def _read_table(X: Any) -> tuple[np.ndarray, list[str]]:
    table = X if hasattr(X, "shape") or is_frame(X) else as_floats("X", X)
    shape: tuple[int, ...] = getattr(table, "shape", ())
    if shape[1:] != (2,) or 0 in shape:
        raise ValueError(
            f"X has shape {shape}, and decision_boundary draws rows of two columns. "
            "Fit a model on the two that you want to see, and pass those."
        )
    table = read_rows("X", X.toarray() if is_sparse(X) else table, slice(None))
    names = axis_names(X, 2)
    check_finite("X", table, names if is_frame(X) else None)
    return table, names


def _members(y: np.ndarray, classes: list[Any]) -> list[np.ndarray]:
    """Return the rows of each class."""
    try:
        members = [np.flatnonzero(y == label) for label in classes]
    except TypeError:  # The missing value of pandas is neither equal nor unequal.
        raise ValueError("y has missing labels. Drop those rows from X and y.") from None
    known = np.bincount(np.hstack(members), minlength=len(y))
    if len(unknown := np.flatnonzero(known == 0)):
        raise ValueError(
            f"y has labels that the model does not know, such as {y[unknown].tolist()[0]!r} "
            f"({describe_rows(len(unknown), unknown[0])}). Pass labels from {classes}."
        )
    return members


def _like(X: Any, table: np.ndarray) -> Any:
    """Return `table` as the kind of frame that `X` is, if any, for a model that checks names."""
    if not is_frame(X):
        return table
    if is_pandas(X):
        return type(X)(table, columns=X.columns)
    import narwhals.stable.v2 as nw

    frame = nw.from_native(X, eager_only=True)
    columns = dict(zip(frame.columns, table.T, strict=True))
    return nw.from_dict(columns, backend=frame.implementation).to_native()


def _colours(count: int) -> np.ndarray:
    from matplotlib import colormaps

    if count <= 10:
        return colormaps["tab10"](np.arange(count))
    return colormaps["turbo"](np.linspace(0.05, 0.95, count))


def _draw_regions(
    ax: Axes, grid: Sequence[np.ndarray], probabilities: np.ndarray, colours: np.ndarray
) -> None:
    """`probabilities` is shaped (grid rows, grid columns, classes)."""
    (x, y), winners = grid, probabilities.argmax(axis=-1)
    second, first = np.moveaxis(np.sort(probabilities, axis=-1)[..., -2:], -1, 0)
    pixels = colours[winners]
    pixels[..., 3] = _SHADE * (first - second)
    extent = (x.min(), x.max(), y.min(), y.max())
    ax.imshow(pixels, extent=extent, origin="lower", aspect="auto", interpolation="bilinear")
    # The last region's edges are all edges of the others.
    for number in np.unique(winners)[:-1]:
        rival = np.where(winners == number, second, first)
        own, other = np.log(
            np.maximum(np.stack([probabilities[..., number], rival]), np.finfo(float).tiny)
        )
        # Log-odds are linear, so a line placed between grid points by them is straight.
        ax.contour(x, y, own - other, [0], colors=INK, linewidths=1)
