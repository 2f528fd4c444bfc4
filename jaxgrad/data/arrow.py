"""Recode Arrow's view and run-end layouts, for which it has few kernels, as plain ones."""

import sys
from typing import Any


def plain_table(table: Any) -> Any:
    """Return an Arrow table or record batch as a table of plain columns, and all else as it is."""
    arrow = sys.modules.get("pyarrow")
    if arrow is None or not isinstance(table, arrow.Table | arrow.RecordBatch):
        return table
    table = table if isinstance(table, arrow.Table) else arrow.table(table)
    for j, field in enumerate(table.schema):
        if _is_encoded(field.type):
            table = table.set_column(j, field.name, _decoded(table.column(j)))
    return table


def plain_series(series: Any) -> Any:
    """Return an Arrow column, or a series that one backs, in a plain layout; all else as it is."""
    arrow = sys.modules.get("pyarrow")
    if arrow is not None and isinstance(series, arrow.ChunkedArray) and series.null_count:
        # NumPy would be given some value of a dictionary in place of a missing entry.
        series = _decoded(series)
        return (
            series.cast(series.type.value_type)
            if arrow.types.is_dictionary(series.type)
            else series
        )
    layout = getattr(getattr(series, "dtype", None), "pyarrow_dtype", None)
    if layout is None or not hasattr(series, "iloc"):
        return series
    import pandas as pd
    import pyarrow as pa

    # pandas numbers a dictionary's missing entries wrongly, so that is decoded too.
    is_dictionary = pa.types.is_dictionary(layout)
    if not (is_dictionary or _is_encoded(layout)):
        return series
    entries = _decoded(pa.array(series.array))
    entries = entries.cast(entries.type.value_type) if is_dictionary else entries
    return pd.Series(pd.arrays.ArrowExtensionArray(entries), series.index, name=series.name)


def takeable(values: Any) -> Any:
    """Return a column or a pandas frame in layouts from which Arrow can pick rows."""
    arrow = sys.modules.get("pyarrow")
    if arrow is not None and isinstance(values, arrow.Array | arrow.ChunkedArray):
        return _decoded(values)
    if arrow is None or not hasattr(values, "iloc"):
        return values
    import pandas as pd

    if values.ndim == 1:
        layout = getattr(values.dtype, "pyarrow_dtype", None)
        if layout is None or not _is_encoded(layout):
            return values
        entries = pd.arrays.ArrowExtensionArray(_decoded(arrow.array(values.array)))
        return pd.Series(entries, values.index, name=values.name)
    if not any(hasattr(dtype, "pyarrow_dtype") for dtype in values.dtypes):
        return values
    columns = [takeable(series) for _, series in values.items()]
    return pd.concat(columns, axis=1).set_axis(values.columns, axis=1)


def _is_encoded(layout: Any) -> bool:
    types = sys.modules["pyarrow"].types
    values = layout.value_type if types.is_dictionary(layout) else layout
    return types.is_string_view(values) or types.is_run_end_encoded(layout)


def _decoded(entries: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not _is_encoded(entries.type):
        return entries
    if pa.types.is_run_end_encoded(entries.type):
        return pc.run_end_decode(entries)
    if pa.types.is_dictionary(entries.type):
        return entries.cast(pa.dictionary(entries.type.index_type, pa.large_string()))
    return entries.cast(pa.large_string())
