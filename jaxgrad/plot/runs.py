"""Read the runs that a picture compares, and the trace of each."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxgrad.optimize.result import Result, Trace

# Matplotlib's own arithmetic overflows on the last values of a float64 run that diverges.
_LARGEST = 1e100


def named(name: str, given: Any) -> dict[str, Any]:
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


def drawable(values: Any) -> np.ndarray:
    """Return `values` in float64, with NaN for those that no axis can reach."""
    values = np.asarray(values, float)
    return np.where(np.abs(values) < _LARGEST, values, np.nan)


def marker_for(count: int) -> str:
    """Return a dot for the steps of a run, unless they are too many to tell apart."""
    return "." if count <= 100 else ""
