"""Check and convert what users pass: options, tables, and vectors with an entry for each row.

Each error names the argument, the cause and the cure. A table that is already a 2-D float array is
not copied. Masked entries are refused, as NumPy's conversions would expose the values under them.
"""

import contextlib
import contextvars
import itertools
import math
import numbers
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.data.arrow import plain_series
from jaxgrad.runtime.programs import host_or_device, jitted

Table = np.ndarray | jax.Array

# Rows searched at once for NaN, so that the search needs little memory beside the data.
_SEARCH_ROWS = 65_536
# Of a sparse matrix, this many bad columns are named.
_MOST_NAMED = 20

_dropped_rows = contextvars.ContextVar[Sequence[int] | np.ndarray]("dropped_rows", default=())


def check_number(name: str, value: object, *, positive: bool = False) -> float:
    """Return `value` as a finite float that is zero or more, or above zero if `positive`."""
    wanted = "a number above 0" if positive else "a number, 0 or more"
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} is {value!r}. Pass {wanted}.")
    if not math.isfinite(number) or number < 0 or (positive and number == 0):
        raise ValueError(f"{name} is {value!r}. Pass {wanted}.")
    return float(number)


def check_count(name: str, value: object, *, least: int = 1) -> int:
    """Return `value` as an int of at least `least`. A whole float, such as 1e4, counts."""
    message = f"{name} is {value!r}. Pass a whole number, {least} or more."
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(message)
    if not float(number).is_integer() or number < least:
        raise ValueError(message)
    return int(number)  # type: ignore[call-overload]


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value`, which must be one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, choices))}.")
    return value


def check_finite(
    name: str, table: Any, columns: Sequence[object] | None = None, first_row: int = 0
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
    """Say where a fault lies, for a message."""
    dropped = _dropped_rows.get()
    first += int(np.searchsorted(dropped - np.arange(len(dropped)), first, "right"))
    return f"row {first}" if count == 1 else f"{count:,} rows, the first is row {first}"


@contextlib.contextmanager
def counting_dropped(rows: np.ndarray) -> Iterator[None]:
    """Have messages number rows as the user does, although these ascending `rows` are gone."""
    token = _dropped_rows.set(rows)
    try:
        yield
    finally:
        _dropped_rows.reset(token)


def _scalar(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    known = is_array and not isinstance(value, jax.core.Tracer)
    return value.item() if known and value.ndim == 0 else value


def as_table(name: str, values: Any) -> Table:
    """Return `values` as a float32 or float64 array of rows: JAX if it was, else NumPy.

    Other numbers get the narrowest of the two types that loses no digit. Missing values become
    NaN, which is for `check_finite` to refuse.
    """
    if hasattr(values, "tocsr"):
        raise TypeError(f"{name} is sparse, and dense data is required. Pass {name}.toarray().")
    is_plain = type(values) is np.ndarray or isinstance(values, jax.Array)
    table = values if is_plain else _as_numpy(name, unwrapped(values))
    if table.ndim != 2:
        raise ValueError(
            f"{name} has shape {table.shape}, but a 2D array of rows and columns is needed. "
            f"Reshape your data: {name}.reshape(-1, 1) if it is one column, "
            f"{name}.reshape(1, -1) if it is one row."
        )
    if 0 in table.shape:
        missing = "feature(s)" if len(table) else "row(s)"
        raise ValueError(
            f"{name} has 0 {missing} (shape={table.shape}) while a minimum of 1 is required. "
            "Check how it was loaded or filtered."
        )
    if table.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must be real. Pass {name}.real.")
    if table.dtype.kind in "mM":
        raise TypeError(f"{name} holds dates or durations. Convert them to numbers, such as days.")
    if table.dtype.kind in "OSUT":
        return _parse(name, np.asarray(table), column_names(values))
    if table.dtype in (np.float32, np.float64):
        return table
    with jax.enable_x64(True):
        return _as_floats(table)


@host_or_device()
def _as_floats(table: Table) -> Table:
    return table.astype(np.float32 if table.dtype.itemsize <= 2 else np.float64)


def on_host_if_cpu(array: Any) -> Any:
    """Return a JAX array in a CPU's memory as a NumPy view of it, which all cores can read."""
    if isinstance(array, jax.Array) and [each.platform for each in array.devices()] == ["cpu"]:
        return np.asarray(array)
    return array


def unwrapped(values: Any) -> Any:
    """Return the frame or series behind a proxy, such as formulaic's, and all else as it is."""
    # pandas, polars and Arrow all have this method, and a proxy hands it over bound to its target.
    return getattr(getattr(values, "equals", None), "__self__", values)


def column_names(values: Any) -> list[Any] | None:
    """Return the column names of a data frame, or None for anything else."""
    values = unwrapped(values)
    if hasattr(type(values), "column_names"):  # Arrow, whose `columns` are the data.
        return list(values.column_names)
    return list(values.columns) if hasattr(values, "columns") else None


def _as_numpy(name: str, values: Any) -> np.ndarray:
    if np.ma.is_masked(values) and isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        # As NaN, so that the refusal names the columns.
        return np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)
    return as_unmasked(name, values)


def _parse(name: str, entries: np.ndarray, columns: list[Any] | None) -> np.ndarray:
    table = np.empty(entries.shape)
    for j, column in enumerate(entries.T):
        try:
            table[:, j] = column
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{name} has a value that is not a number in column "
                f"{j if columns is None else columns[j]!r} ({error}). One-hot code text, "
                "convert dates to numbers, and drop or impute missing values."
            ) from None
    return table


def is_sparse(table: object) -> bool:
    """Whether `table` is a SciPy sparse matrix or array. Imports nothing."""
    return hasattr(table, "tocsr")


def as_matrix(X: Any) -> Any:
    """Return `X` as a float64 CSR matrix if it is sparse, and otherwise as a dense table."""
    if is_sparse(X) and X.ndim == 2 and 0 not in X.shape and X.dtype.kind != "c":
        from scipy.sparse import csr_array

        return csr_array(X, dtype=np.float64)
    # Any other sparse matrix is refused, in the words used for a dense one of its shape and type.
    dense = np.broadcast_to(X.dtype.type(0), X.shape) if is_sparse(X) else X
    return as_table("X", dense)


def tidied(matrix: Any) -> Any:
    """Return a CSR `matrix` with its duplicate entries summed in a copy, or any other as is."""
    if getattr(matrix, "has_canonical_format", True):
        return matrix
    matrix = matrix.copy()
    matrix.sum_duplicates()
    return matrix


def as_vector(name: str, values: Any, count: int) -> np.ndarray | jax.Array:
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


def missing_rows(values: np.ndarray) -> np.ndarray:
    """Return the numbers of the rows that hold NaN, infinity, None or blank text."""
    if values.dtype.kind == "f":
        return np.flatnonzero(~np.isfinite(values))
    if values.dtype.kind in "OU":
        return np.flatnonzero([_is_missing(value) for value in values.tolist()])
    return np.zeros(0, int)


def refuse_missing(name: str, values: np.ndarray) -> None:
    """Refuse NaN, infinity, None and blank text."""
    if len(rows := missing_rows(values)):
        where = describe_rows(len(rows), rows[0])
        raise ValueError(f"{name} has NaN, inf or a blank ({where}). Drop those rows.") from None


def _is_missing(value: object) -> bool:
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
