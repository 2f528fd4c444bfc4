"""Read numbers from an array, a frame or a list, and give results back in the same kind."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.data.arrow import plain_series
from jaxgrad.data.frames import is_frame, is_pandas, native
from jaxgrad.data.validation import as_table, check_finite, column_names
from jaxgrad.metrics.space import Data

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class Taken(NamedTuple):
    """A new column that is made of these rows of the old one."""

    rows: np.ndarray


def read_numbers(name: str, given: Any, *, series: bool = False) -> Data:
    """Return finite float rows. With `series`, a point may have more axes, which are flattened."""
    given = native(given)
    values = _stacked(given) if isinstance(given, list | tuple) else given
    dtype = float_type(values)
    if isinstance(given, jax.Array) and len(given.devices()) > 1:
        values = np.asarray(given)
    shape = tuple(getattr(values, "shape", ())[1:])
    if series and len(shape) > 1:
        values = values.reshape(len(values), math.prod(shape))
    table = as_table(name, values)
    if is_frame(given):
        table = table.astype(np.promote_types(dtype, _SINGLE), copy=False)
    with jax.enable_x64(table.dtype == np.float64):
        check_finite(name, table, column_names(given))
    shape = shape or table.shape[1:]

    def as_array(rows: Any) -> Any:
        return rows.astype(dtype, copy=False).reshape(-1, *shape)

    def as_given(rows: Any) -> Any:
        if is_frame(given):
            return frame_like(given, rows.reshape(len(rows), -1).T)
        return like(given, as_array(rows))

    return Data(table, shape, precision_of(dtype), as_given, as_array)


def float_type(given: Any) -> np.dtype:
    """Return the type for averages of `given`: its own, or for integers its library's default."""
    if is_frame(given):
        return _SINGLE if all(map(_is_single, _column_types(native(given)))) else _DOUBLE
    dtype = getattr(given, "dtype", None)
    if isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating):
        return dtype.newbyteorder("=") if dtype.kind == "f" else dtype
    return jnp.result_type(float) if isinstance(given, jax.Array) else _DOUBLE


def precision_of(dtype: np.dtype) -> np.dtype:
    """Return the type for lengths between floats of `dtype`."""
    return _SINGLE if dtype.itemsize <= 4 else _DOUBLE


def like(given: Any, array: Any) -> Any:
    """Return `array` as a list if `given` is one, whose entries are arrays if those were."""
    if not isinstance(given, list | tuple):
        return array
    return list(array) if hasattr(given[0], "ndim") else array.tolist()


def frame_like(given: Any, columns: Sequence[np.ndarray | Taken | list[Any]]) -> Any:
    """Return a frame with the labels of `given`, and with its column types where they can serve.

    A column is an array of averages, some rows of the old column, or a list of any other entries.
    """
    if is_pandas(given):
        parts = map(_pandas_column, (plain_series(old) for _, old in given.items()), columns)
        # The constructor of a subclass may take other arguments. This is pandas' hook for that.
        frame = given._constructor(dict(enumerate(parts))).set_axis(given.columns, axis=1)
        return frame.set_axis(given.index) if len(frame) == len(given) else frame
    import narwhals.stable.v2 as nw

    old = nw.from_native(given, eager_only=True)
    named = dict(zip(old.columns, map(_narwhals_column, old.iter_columns(), columns), strict=True))
    return nw.from_dict(named, backend=old.implementation).to_native()


def _stacked(rows: Sequence[Any]) -> Any:
    try:
        return np.asarray(rows)
    except ValueError:
        return rows  # Rows of different lengths, which `as_table` refuses by name.


def _column_types(frame: Any) -> list[Any]:
    if is_pandas(frame):
        return list(frame.dtypes)
    import narwhals.stable.v2 as nw

    return nw.from_native(frame).collect_schema().dtypes()


def _is_single(dtype: Any) -> bool:
    return str(getattr(dtype, "numpy_dtype", dtype)).lower() in ("float16", "float32")


def _pandas_column(old: Any, new: np.ndarray | Taken | list[Any]) -> Any:
    if isinstance(new, Taken):
        return old.iloc[new.rows].reset_index(drop=True)
    if isinstance(new, list):
        return type(old)(new, dtype="category" if old.dtype.name == "category" else None)
    return type(old)(new).astype(old.dtype if old.dtype.kind == "f" else _DOUBLE)


def _narwhals_column(old: Any, new: np.ndarray | Taken | list[Any]) -> Any:
    import narwhals.stable.v2 as nw

    if isinstance(new, Taken):
        return old[new.rows]
    column = nw.new_series(old.name, new, backend=old.implementation)
    if isinstance(new, list):
        return column.cast(nw.Categorical) if old.dtype in (nw.Categorical, nw.Enum) else column
    return column.cast(old.dtype if old.dtype.is_float() else nw.Float64)
