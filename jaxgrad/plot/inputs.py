"""Read the runs and tables that a picture shows as NumPy floats, and subsample them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxgrad.data.blocks import scattered
from jaxgrad.data.frames import (
    Text,
    by_position,
    is_frame,
    open_frame,
    read_columns,
    speaking_of,
)
from jaxgrad.data.validation import column_names
from jaxgrad.optimize.result import Result, Trace

# More marks than this hide one another, and only make the picture slow.
MOST_POINTS = 3000
# Matplotlib's own arithmetic overflows on the last values of a float64 run that diverges.
_LARGEST = 1e100


def sample_rows(count: int, most: int = MOST_POINTS) -> np.ndarray:
    """Return the numbers of all the rows, or of `most` random ones, the same every time."""
    return scattered(count, min(count, most))


def sample_steps(count: int, most: int = MOST_POINTS) -> np.ndarray:
    """Return at most `most` step numbers: the last, and more of the early ones, which move most."""
    if count <= most:
        return np.arange(count)
    spaced = [space(1, count, most // 2) for space in (np.linspace, np.geomspace)]
    return np.unique(np.rint(spaced).astype(int)) - 1


def sample_note(shown: int, count: int, unit: str) -> str:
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


def named_runs(name: str, given: Any) -> dict[str, Any]:
    """Return one run, a list or a dict of them by their names in the legend. One alone has none."""
    if isinstance(given, Mapping):
        runs = {str(key): run for key, run in given.items()}
    elif type(given) in (list, tuple):
        runs = {f"run {number}": run for number, run in enumerate(given)}
    else:
        runs = {"": given}
    if not runs:
        raise ValueError(f"{name} is empty. Pass at least one run.")
    return runs


def trace_of(name: str, result: Result) -> Trace:
    """Return the trace of a single run in NumPy, without the padding that `jit` leaves."""
    if shape := np.shape(result.status):
        raise ValueError(
            f"{name} is a batch of {np.prod(shape):,} runs. "
            "Pick one with jax.tree.map(lambda leaf: leaf[0], result), or pass a list of such."
        )
    if result.trace is None:
        raise ValueError(f"{name} has no trace. Pass trace=True to the solver.")
    return jax.tree.map(lambda leaf: np.asarray(leaf)[: int(result.steps) + 1], result.trace)


def drawable(values: ArrayLike) -> np.ndarray:
    """Return `values` in float64, with NaN for those that no axis can reach."""
    values = np.asarray(values, float)
    return np.where(np.abs(values) < _LARGEST, values, np.nan)


def marker_for(count: int) -> str:
    """Return a dot for the steps of a run, unless they are too many to tell apart."""
    return "." if count <= 100 else ""
