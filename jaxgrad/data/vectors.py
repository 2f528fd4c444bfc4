"""Read an argument that has one entry for each row, such as labels or weights."""

from typing import Any

import jax
import numpy as np

from jaxgrad.data.arrow import plain_series
from jaxgrad.data.checks import describe_rows
from jaxgrad.data.masks import as_unmasked
from jaxgrad.data.tables import on_host_if_cpu, unwrapped


def as_vector(name: str, values: Any, count: int) -> Any:
    """Return `values` as a NumPy or JAX vector with an entry for each of `count` rows."""
    values = plain_series(unwrapped(values))
    if isinstance(values, np.ndarray) and np.ma.is_masked(values):
        refuse_missing(name, np.where(np.ma.getmask(values), np.nan, 0).ravel())
    vector = on_host_if_cpu(values) if isinstance(values, jax.Array) else as_unmasked(name, values)
    if vector.dtype.kind == "U" and isinstance(values, list | tuple):
        # NumPy would spell a NaN among texts as "nan".
        refuse_missing(name, np.asarray(values, object).ravel())
    if vector.ndim == 2 and vector.shape[1] == 1 and name == "y":
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise ValueError(
            f"{name} has shape {vector.shape}, but {name} should be a 1d array. "
            "Pass one entry for each row of X."
        )
    if len(vector) != count:
        raise ValueError(
            f"X and {name} have inconsistent numbers of samples: {count:,} and {len(vector):,}. "
            "Pass one entry for each row of X."
        )
    return vector


def refuse_missing(name: str, values: np.ndarray) -> None:
    """Refuse NaN, infinity, None and blank text."""
    if values.dtype.kind == "f":
        rows = np.flatnonzero(~np.isfinite(values))
    elif values.dtype.kind in "OU":
        rows = np.flatnonzero([_is_missing(value) for value in values.tolist()])
    else:
        return
    if len(rows):
        where = describe_rows(len(rows), rows[0])
        raise ValueError(f"{name} has NaN, inf or a blank ({where}). Drop those rows.") from None


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float | np.floating):
        return not np.isfinite(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def are_numbers(values: np.ndarray) -> bool:
    """Whether an array of objects holds only numbers."""
    return all(isinstance(value, int | float | np.number | np.bool_) for value in values.tolist())


def row_weights(given: Any, count: int, name: str = "sample_weight") -> np.ndarray | None:
    """Return the weights of `count` rows, checked and in float64, or None if there are none."""
    if given is None:
        return None
    weights = np.asarray(
        as_vector(name, np.full(count, given) if np.isscalar(given) else given, count)
    )
    refuse_missing(name, weights)
    if weights.dtype.kind not in "biuf" and not are_numbers(weights):
        raise TypeError(f"{name} holds text or dates. Pass numbers, 0 or more.")
    weights = weights.astype(np.float64, copy=False)
    if len(negative := np.flatnonzero(weights < 0)):
        where = describe_rows(len(negative), negative[0])
        raise ValueError(f"{name} is negative ({where}). Pass weights of 0 or more.")
    return weights
