"""Choose as much of the data as a picture can show, and read it as NumPy floats."""

from typing import Any

import numpy as np

from jaxgrad.data.columns import (
    Text,
    by_position,
    is_frame,
    open_frame,
    read_columns,
    speaking_of,
)
from jaxgrad.data.picking import scattered
from jaxgrad.data.tables import column_names

# More marks than this hide one another, and only make the picture slow.
MOST_POINTS = 3000


def some_rows(count: int, most: int = MOST_POINTS) -> np.ndarray:
    """Return the numbers of all the rows, or of `most` random ones, the same every time."""
    return scattered(count, min(count, most))


def some_steps(count: int, most: int = MOST_POINTS) -> np.ndarray:
    """Return at most `most` step numbers: the last, and more of the early ones, which move most."""
    if count <= most:
        return np.arange(count)
    spaced = [space(1, count, most // 2) for space in (np.linspace, np.geomspace)]
    return np.unique(np.rint(spaced).astype(int)) - 1


def share(shown: int, count: int, unit: str) -> str:
    """Return how much is shown, or nothing if all of it is."""
    return f"{shown:,} of {count:,} {unit}" if shown < count else ""


def read_rows(name: str, table: Any, rows: np.ndarray | slice) -> np.ndarray:
    """Return these rows of an array or a frame, which must hold numbers."""
    if not is_frame(table):
        return as_floats(name, np.asarray(table)[rows])
    with speaking_of(name):
        frame, labels = open_frame(table)
        columns = list(read_columns(by_position(frame)[rows], labels))
    for label, column in zip(labels, columns, strict=True):
        if isinstance(column, Text):
            raise TypeError(
                f"{name} has text or categories in column {label!r}, which no axis can measure. "
                "Plot a fit or a shift of numeric columns."
            )
    return np.array(columns, float).T


def as_floats(name: str, values: Any) -> np.ndarray:
    """Return `values` in float64."""
    try:
        return np.asarray(values, float)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} holds text or objects, which no axis can measure. Pass numbers."
        ) from None


def axis_names(table: Any, width: int) -> list[str]:
    """Return the names of a frame's columns, or their numbers for anything else."""
    return [str(name) for name in column_names(table) or (f"column {j}" for j in range(width))]
