"""Tables with categories: code each level as a number, and turn such codes back into cells."""

import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data.arrow import plain_series
from jaxgrad.data.columns import (
    MISSING,
    Column,
    Text,
    by_position,
    is_frame,
    native,
    open_frame,
    read_columns,
    speaking_of,
)
from jaxgrad.data.levels import advise, find_misspelled, parse_numbers
from jaxgrad.data.validation import as_table, check_finite
from jaxgrad.metrics.containers import Taken, float_type, frame_like, like, precision_of
from jaxgrad.metrics.space import Data, check_shape

# For each column its levels, of which None is the missing one; or None, if it holds amounts.
Coding = list[list[Any] | None]


class Sheet(NamedTuple):
    """A frame, an array or a list of rows, column by column."""

    name: str
    given: Any
    source: Any  # An array, or what `open_frame` returns.
    labels: list[Any]
    columns: list[Column]

    def levels(self, j: int) -> tuple[list[Any], np.ndarray, np.ndarray]:
        """Return the distinct cells of a column, a row that holds each, and which each row has."""
        column = self.columns[j]
        if not isinstance(column, Text):
            if not is_frame(self.given):
                self.amounts(j)  # Refuses NaN, which only in a frame stands for a missing level.
            distinct, firsts, codes = np.unique(column, return_index=True, return_inverse=True)
            return [None if cell != cell else cell for cell in distinct.tolist()], firsts, codes
        firsts = np.unique(column.codes, return_index=True)[1]
        found = by_position(plain_series(by_position(self.source)[:, j]))[firsts]
        cells = found.tolist() if isinstance(found, np.ndarray) else found.to_list()
        spelled = zip(cells, column.values, strict=True)
        return [None if text == MISSING else cell for cell, text in spelled], firsts, column.codes

    def amounts(self, j: int) -> np.ndarray:
        """Return a column as finite float64 numbers."""
        column = self.columns[j]
        parsed = parse_numbers(column) if isinstance(column, Text) else column
        if isinstance(parsed, Text):
            raise TypeError(f"{self.name} has text in column {self.labels[j]!r}{advise(parsed)}")
        values = parsed.astype(np.float64)
        check_finite(self.name, values[:, None], [self.labels[j]])
        return values


def open_sheet(name: str, given: Any) -> Sheet:
    """Return the columns of the argument `name`."""
    if is_frame(given := native(given)):
        with speaking_of(name):
            frame, labels = open_frame(given)
            return Sheet(name, given, frame, labels, list(read_columns(frame, labels)))
    # NumPy would turn the numbers of a list into text, if there is any text beside them.
    table = np.array(given, object) if isinstance(given, list | tuple) else np.asarray(given)
    if table.ndim == 1 and table.size and isinstance(table[0], str):
        raise ValueError(
            f"{name} is one text for each row, and columns are needed. To compare letters, pass "
            f"[list(text) for text in {name}]."
        )
    if table.ndim != 2 or not table.size or table.dtype.kind in "cmM" or np.ma.is_masked(given):
        check_finite(name, as_table(name, given))  # Refuses each of these by its cause.
    columns = [_from_cells(cells) if cells.dtype.kind in "OSUT" else cells for cells in table.T]
    return Sheet(name, given, table, list(range(len(columns))), columns)


def learn_coding(sheet: Sheet, categorical: list[bool]) -> Coding:
    """Return the levels of the `categorical` columns, in an order that no shuffle changes."""
    return [
        sorted(sheet.levels(j)[0], key=repr) if chosen else None
        for j, chosen in enumerate(categorical)
    ]


def encode(sheet: Sheet, coding: Coding) -> Data:
    """Return float64 rows of amounts and codes. A level that the reference lacks gets a new one."""
    check_shape(sheet.name, (len(sheet.columns),), (len(coding),))
    rows = np.empty((len(sheet.source), len(coding)))
    # For each column of categories: the cell of each code, and a row of the sheet that holds it.
    keys: dict[int, tuple[list[Any], np.ndarray]] = {}
    for j, levels in enumerate(coding):
        if levels is None:
            rows[:, j] = sheet.amounts(j)
            continue
        cells, firsts, which = sheet.levels(j)
        _refuse_misspelled(sheet, j, cells, levels)
        known = {level: code for code, level in enumerate(levels)}
        codes = np.array([known.setdefault(cell, len(known)) for cell in cells])
        homes = np.full(len(known), -1)
        rows[:, j], homes[codes], keys[j] = codes[which], firsts, (list(known), homes)
    given, floats = sheet.given, float_type(sheet.given)
    numeric = not any(isinstance(column, Text) for column in sheet.columns)

    def column(j: int, values: np.ndarray) -> np.ndarray | Taken | list[Any]:
        if j not in keys:
            return values
        (cells, homes), codes = keys[j], values.astype(int)
        return Taken(homes[codes]) if homes[codes].min() >= 0 else [cells[code] for code in codes]

    def as_objects(ends: np.ndarray) -> np.ndarray:
        table = ends.astype(object)
        for j, (cells, _) in keys.items():
            table[:, j] = np.array(cells, object)[ends[:, j].astype(int)]
        return table

    def as_array(ends: np.ndarray) -> np.ndarray:
        table = as_objects(ends)
        own: Any = getattr(given, "dtype", None)
        if not numeric:
            return table.astype(own.kind) if len(keys) == len(coding) and _is_text(own) else table
        if len(keys) < len(coding):
            return table.astype(floats)
        # The reference may have levels that the type of the points cannot hold.
        natural = np.array(table.tolist(), float if None in table else None)
        return natural.astype(own) if own and (natural.astype(own) == natural).all() else natural

    def as_given(ends: np.ndarray) -> Any:
        if is_frame(given):
            return frame_like(given, [column(j, values) for j, values in enumerate(ends.T)])
        if isinstance(given, np.ndarray | jax.Array):
            return as_array(ends)
        return like(given, as_objects(ends))

    return Data(rows, rows.shape[1:], precision_of(floats), as_given, as_array if numeric else None)


def _is_text(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "SU"


def _from_cells(column: np.ndarray) -> Column:
    cells = [np.nan if cell is None else cell for cell in column.tolist()]
    if all(isinstance(cell, numbers.Real | np.bool_) for cell in cells):
        return np.array(cells)
    # An array of text has no other way to hold a missing cell than to spell it.
    spelled = [MISSING if str(cell).strip() in ("", "nan", "<NA>") else str(cell) for cell in cells]
    values, codes = np.unique(spelled, return_inverse=True)
    return Text(values.tolist(), codes)


def _refuse_misspelled(sheet: Sheet, j: int, cells: list[Any], levels: list[Any]) -> None:
    unseen = sorted(set(cells) - {None, *levels}, key=repr)
    if unseen and (pair := find_misspelled(unseen, set(levels) - {None})):
        raise ValueError(
            f"{sheet.name} has {pair[0]!r} in column {sheet.labels[j]!r}, which differs only by "
            f"letter case, spaces or type from the reference's {pair[1]!r}. Write it the same way."
        )
