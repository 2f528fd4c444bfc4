"""Turn what users pass as a table into a 2-D float array, without copying one that already is."""

from typing import Any

import jax
import numpy as np

from jaxgrad.data.masks import as_unmasked
from jaxgrad.runtime.placement import host_or_device

Table = np.ndarray | jax.Array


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
    if hasattr(type(values), "column_names"):  # Arrow, whose `columns` are the cells.
        return list(values.column_names)
    return list(values.columns) if hasattr(values, "columns") else None


def _as_numpy(name: str, values: Any) -> np.ndarray:
    if np.ma.is_masked(values) and isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        # As NaN, so that the refusal names the columns.
        return np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)
    return as_unmasked(name, values)


def _parse(name: str, cells: np.ndarray, columns: list[Any] | None) -> np.ndarray:
    table = np.empty(cells.shape)
    for j, column in enumerate(cells.T):
        try:
            table[:, j] = column
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{name} has a value that is not a number in column "
                f"{j if columns is None else columns[j]!r} ({error}). One-hot code text, "
                "convert dates to numbers, and drop or impute missing values."
            ) from None
    return table


def is_sparse(table: Any) -> bool:
    """Whether `table` is a SciPy sparse matrix or array, or is made of them. Imports nothing."""
    return hasattr(table, "tocsr") or getattr(table, "holds_sparse", False)


def as_matrix(X: Any) -> Any:
    """Return `X` as a float64 CSR matrix if it is sparse, and otherwise as a dense table."""
    if is_sparse(X) and X.ndim == 2 and 0 not in X.shape and X.dtype.kind != "c":
        from scipy.sparse import csr_array

        return csr_array(X, dtype=np.float64)
    # Any other sparse matrix is refused, in the words used for a dense one of its shape and type.
    dense = np.broadcast_to(X.dtype.type(0), X.shape) if is_sparse(X) else X
    return as_table("X", dense)


def tidied(matrix: Any) -> Any:
    """Return a CSR `matrix` with one entry a cell, and any other as it is. It is not changed."""
    if getattr(matrix, "has_canonical_format", True):
        return matrix
    matrix = matrix.copy()
    matrix.sum_duplicates()
    return matrix
