"""Read time series as one array shaped (series, time, channel), with NaN after a series' end."""

from typing import Any

import numpy as np

from jaxgrad.data.checks import describe_rows
from jaxgrad.data.tables import as_table
from jaxgrad.metrics.containers import float_type, precision_of, read_numbers
from jaxgrad.metrics.space import Data, check_size

_FORMS = "Pass an array shaped (series, time) or (series, time, channel), or a list of series."


def read_series(name: str, given: Any) -> Data:
    """Return the series of an array or a frame, or of a list in which they may differ in length."""
    if isinstance(given, list | tuple) or getattr(given, "ndim", None) == 1:
        entries = list(given)
        if entries and all(hasattr(each, "__len__") for each in entries):
            return _read_list(name, entries)
    try:
        data = read_numbers(name, given, series=True)
    except ValueError as error:
        if "NaN" in str(error):
            error.args = (f"{error} If NaN pads shorter series, pass a list of them without it.",)
        raise
    if len(data.shape) > 2:
        raise ValueError(f"{name} has {len(data.shape) + 1} axes. {_FORMS}")
    rows = np.asarray(data.rows).reshape(len(data.rows), data.shape[0], -1)
    return data._replace(rows=rows, shape=rows.shape[2:])


def lengths(series: np.ndarray) -> np.ndarray:
    """Return the number of time steps in each series."""
    return np.count_nonzero(~np.isnan(series[:, :, 0]), axis=1).astype(np.int32)


def _read_list(name: str, entries: list[Any]) -> Data:
    flat = np.ndim(entries[0]) == 1
    tables = [
        np.asarray(
            as_table(f"{name}[{i}]", np.asanyarray(each)[:, None] if np.ndim(each) == 1 else each)
        )
        for i, each in enumerate(entries)
    ]
    if len(channels := {table.shape[1] for table in tables}) > 1:
        raise ValueError(
            f"{name} has series with {' and '.join(map(str, sorted(channels)[:2]))} channels. "
            "Shape each one (time, channel), with the same channels."
        )
    if bad := [i for i, table in enumerate(tables) if not np.isfinite(table).all()]:
        raise ValueError(
            f"{name} has NaN or inf in a series ({describe_rows(len(bad), bad[0])}). "
            "Drop or impute those values."
        )
    shape = (len(tables), max(map(len, tables)), tables[0].shape[1])
    dtype = np.result_type(*{float_type(each) for each in entries})
    check_size(
        int(np.prod(shape)) * precision_of(dtype).itemsize,
        f"{name} has a series of {shape[1]:,} steps, and padding all {shape[0]:,} to that length",
        "Cut or resample the longest series.",
    )
    rows = np.full(shape, np.nan, precision_of(dtype))
    for row, table in zip(rows, tables, strict=True):
        row[: len(table)] = table

    def as_given(ends: np.ndarray) -> list[Any]:
        values = (ends[:, :, 0] if flat else ends).astype(dtype)
        series = [each[:length] for each, length in zip(values, lengths(ends), strict=True)]
        return series if hasattr(entries[0], "shape") else [each.tolist() for each in series]

    return Data(rows, shape[2:], rows.dtype, as_given, None)
