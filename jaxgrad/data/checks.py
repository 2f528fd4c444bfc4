"""Checks on what users pass. Each error names the argument, the cause and the cure."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.data.tables import is_sparse
from jaxgrad.runtime.programs import jitted

# Rows searched at once for NaN, so that the search needs little memory beside the data.
_SEARCH_ROWS = 65_536
# Of a sparse matrix, this many bad columns are named.
_MOST_NAMED = 20


def check_number(name: str, value: Any, *, positive: bool = False) -> float:
    """Return `value` as a finite float that is zero or more, or above zero if `positive`."""
    wanted = "a number above 0" if positive else "a number, 0 or more"
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} is {value!r}. Pass {wanted}.")
    if not math.isfinite(number) or number < 0 or (positive and number == 0):
        raise ValueError(f"{name} is {value!r}. Pass {wanted}.")
    return float(number)


def check_count(name: str, value: Any, *, least: int = 1) -> int:
    """Return `value` as an int of at least `least`. A whole float, such as 1e4, counts."""
    message = f"{name} is {value!r}. Pass a whole number, {least} or more."
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(message)
    if not float(number).is_integer() or number < least:
        raise ValueError(message)
    return int(number)  # type: ignore[call-overload]


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`, which must be one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, choices))}.")
    return value


def check_finite(
    name: str, table: Any, columns: Sequence[Any] | None = None, first_row: int = 0
) -> None:
    """Refuse NaN and infinity in a 2-D `table`, naming each bad column and its first bad row."""
    if is_sparse(table):
        bad = np.unique(table.indices[~np.isfinite(table.data)])[:_MOST_NAMED].tolist()
        if bad:
            check_finite(
                name,
                table[:, bad].toarray(),
                [columns[j] if columns else j for j in bad],
                first_row,
            )
        return
    if isinstance(table, jax.Array) and _all_finite(table):
        return
    counts = np.zeros(table.shape[1], int)
    firsts = np.zeros(table.shape[1], int)
    for start in range(0, len(table), _SEARCH_ROWS):
        finite = np.isfinite(np.asarray(table[start : start + _SEARCH_ROWS]))
        if not finite.all():
            bad = ~finite
            firsts = np.where(counts > 0, firsts, start + bad.argmax(axis=0))
            counts += bad.sum(axis=0)
    names = range(len(counts)) if columns is None else columns
    faults = [
        f"column {names[j]!r} ({describe_rows(counts[j], first_row + firsts[j])})"
        for j in np.flatnonzero(counts).tolist()
    ]
    if faults:
        raise ValueError(f"{name} has NaN or inf in {', '.join(faults)}. Drop or impute them.")


@jitted
def _all_finite(table: jax.Array) -> jax.Array:
    return jnp.isfinite(table).all()


def describe_rows(count: int, first: int) -> str:
    """Say where a fault lies, for an error message."""
    return f"row {first}" if count == 1 else f"{count:,} rows, the first is row {first}"


def _scalar(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    known = is_array and not isinstance(value, jax.core.Tracer)
    return value.item() if known and value.ndim == 0 else value
