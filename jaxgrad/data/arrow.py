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
    """Return a pandas series that Arrow backs in a plain layout, and all else as it is."""
    layout = getattr(getattr(series, "dtype", None), "pyarrow_dtype", None)
    if layout is None or not hasattr(series, "iloc"):
        return series
    import pandas as pd
    import pyarrow as pa

    # pandas numbers a dictionary's missing cells wrongly, so that is decoded too.
    is_dictionary = pa.types.is_dictionary(layout)
    if not (is_dictionary or _is_encoded(layout)):
        return series
    cells = _decoded(pa.array(series.array))
    cells = cells.cast(cells.type.value_type) if is_dictionary else cells
    return pd.Series(pd.arrays.ArrowExtensionArray(cells), series.index, name=series.name)


def _is_encoded(layout: Any) -> bool:
    types = sys.modules["pyarrow"].types
    values = layout.value_type if types.is_dictionary(layout) else layout
    return types.is_string_view(values) or types.is_run_end_encoded(layout)


def _decoded(cells: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not _is_encoded(cells.type):
        return cells
    if pa.types.is_run_end_encoded(cells.type):
        return pc.run_end_decode(cells)
    if pa.types.is_dictionary(cells.type):
        return cells.cast(pa.dictionary(cells.type.index_type, pa.large_string()))
    return cells.cast(pa.large_string())
