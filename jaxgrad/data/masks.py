"""Refuse masked entries. NumPy's conversions drop a mask, and expose the values under it."""

import itertools
from typing import Any

import numpy as np


def as_unmasked(name: str, values: Any) -> np.ndarray:
    """Return `np.asarray(values)`, unless that is ragged or would read through a mask."""
    try:
        array = np.asarray(values)
    except UserWarning:  # NumPy's own on a masked number, where warnings are errors.
        refuse_masked(name, values, depth=2)
        raise
    except ValueError as error:
        message = f"{name} has rows of different lengths. Give every row the same columns."
        raise ValueError(message) from error
    # Among numbers a masked one becomes NaN, which spares a search of every entry.
    refuse_masked(name, values, depth=array.ndim - (array.dtype.kind in "biuf"))
    return array


def refuse_masked(name: str, values: Any, depth: int = 1) -> None:
    """Refuse an array with masked entries, or lists that hold one at most `depth` levels down."""
    if _has_masked(values, depth):
        rows = values if isinstance(values, list | tuple) else np.atleast_1d(values)
        first = next(i for i, row in enumerate(rows) if _has_masked(row, depth - 1))
        raise ValueError(
            f"{name} has masked entries (the first is in row {first}). Drop or impute them."
        )


def _has_masked(values: Any, depth: int) -> bool:
    if not isinstance(values, list | tuple):
        return isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)
    if depth < 1:
        return False
    kinds = set(map(type, values))
    if depth > 1 and kinds <= {list, tuple}:
        return _has_masked(list(itertools.chain.from_iterable(values)), depth - 1)
    suspects = (np.ma.MaskedArray, list, tuple) if depth > 1 else np.ma.MaskedArray
    return any(issubclass(kind, suspects) for kind in kinds) and any(
        _has_masked(each, depth - 1) for each in values
    )
