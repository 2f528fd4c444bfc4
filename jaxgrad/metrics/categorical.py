"""Tables with categories, as rows of numbers and level codes, and the way back to the entries."""

import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data.arrow import plain_series
from jaxgrad.data.encoding import ColumnStatistics, find_levels, refuse_misspelled
from jaxgrad.data.frames import (
    Column,
    Frame,
    Text,
    as_numbers,
    as_text,
    by_position,
    factorise,
    is_frame,
    native,
    open_frame,
    read_columns,
    speaking_of,
    spell,
)
from jaxgrad.data.text import MISSING, advise, tidy
from jaxgrad.data.validation import as_table, check_finite
from jaxgrad.metrics.containers import Taken, float_type, frame_like, like, precision_of
from jaxgrad.metrics.space import Chart, Data, check_shape

# For each column, the entry that each code stands for, with None for the missing level; or None,
# for a numeric column.
Codebook = list[list[Hashable] | None]
# A chart has at most this many axes for each column, on average.
_AXES_EACH = 64


class Sheet(NamedTuple):
    """A frame, an array or a list of rows, column by column."""

    name: str
    given: Any
    source: Frame | np.ndarray
    labels: list[str] | list[int]
    columns: list[Column]

    def distinct(self, j: int) -> tuple[Text, list[Hashable], np.ndarray]:
        """Return a column as text, and for each of its values the entry and a row that has it."""
        column = self.columns[j]
        text = as_text(column)
        firsts = text.firsts()
        if isinstance(column, Text):
            found = by_position(plain_series(by_position(self.source)[:, j]))[firsts]
        else:
            found = column[firsts]
            if not is_frame(self.given) and not np.isfinite(found).all():
                self.numbers(j)  # Refuses NaN, which only in a frame stands for a missing level.
        entries = found.tolist() if isinstance(found, np.ndarray) else found.to_list()
        spelled = zip(entries, text.values, strict=True)
        return text, [None if value == MISSING else entry for entry, value in spelled], firsts

    def numbers(self, j: int) -> np.ndarray:
        """Return a column as finite float64 numbers."""
        if (parsed := as_numbers(self.columns[j])) is None:
            advice = advise(as_text(self.columns[j]).counts())
            raise TypeError(f"{self.name} has text in column {self.labels[j]!r}{advice}")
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
    columns = [
        _from_entries(entries) if entries.dtype.kind in "OSUT" else entries for entries in table.T
    ]
    return Sheet(name, given, table, list(range(len(columns))), columns)


def learn_codebook(sheet: Sheet, categorical: list[bool]) -> Codebook:
    """Return the levels of the `categorical` columns, in an order that no shuffle changes."""

    def learn(j: int) -> list[Hashable]:
        text, entries, _ = sheet.distinct(j)
        levels = ColumnStatistics.of(text).levels()
        by_code = dict(zip(find_levels(text.values, levels), entries, strict=True))
        return [_as_level(by_code[code], text) for code in levels.values()]

    return [learn(j) if chosen else None for j, chosen in enumerate(categorical)]


def encode(sheet: Sheet, codebook: Codebook) -> Data:
    """Return float64 rows of numbers and codes. A level that the reference lacks gets a new one."""
    check_shape(sheet.name, (len(sheet.columns),), (len(codebook),))
    rows = np.empty((len(sheet.source), len(codebook)))
    # For each column of categories: the entry of each code, and a row of the sheet that holds it.
    keys: dict[int, tuple[list[Hashable], np.ndarray]] = {}
    for j, levels in enumerate(codebook):
        if levels is None:
            rows[:, j] = sheet.numbers(j)
            continue
        text, entries, firsts = sheet.distinct(j)
        known = {level: code for code, level in enumerate(levels)}
        codes = find_levels(entries, known)
        if unseen := [i for i, code in enumerate(codes) if code < 0]:
            values = [text.values[i] for i in unseen]
            refuse_misspelled(sheet.name, sheet.labels[j], text, values, levels)
            for i in unseen:
                codes[i] = known.setdefault(_as_level(entries[i], text), len(known))
        levels, homes = list(known), np.full(len(known), -1)
        for code, entry, first in zip(codes, entries, firsts, strict=True):
            if entry == levels[code]:
                homes[code] = first
        rows[:, j], keys[j] = np.array(codes)[text.codes], (levels, homes)
    given, floats = sheet.given, float_type(sheet.given)
    numeric = not any(isinstance(column, Text) for column in sheet.columns)

    def column(j: int, values: np.ndarray) -> np.ndarray | Taken | list[Hashable]:
        if j not in keys:
            return values
        (entries, homes), codes = keys[j], values.astype(int)
        return Taken(homes[codes]) if homes[codes].min() >= 0 else [entries[code] for code in codes]

    def as_objects(ends: np.ndarray) -> np.ndarray:
        table = ends.astype(object)
        for j, (entries, _) in keys.items():
            table[:, j] = np.array(entries, object)[ends[:, j].astype(int)]
        return table

    def as_array(ends: np.ndarray) -> np.ndarray:
        table = as_objects(ends)
        own: Any = getattr(given, "dtype", None)
        if not numeric:
            return table.astype(own.kind) if len(keys) == len(codebook) and _is_text(own) else table
        if len(keys) < len(codebook):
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


def one_hot_chart(
    codebook: Codebook, gap: float, centres: np.ndarray, scales: np.ndarray
) -> Chart | None:
    """Return a chart in which two levels lie `gap` apart, unless there are too many levels.

    Each level has an axis, and those that the reference lacks share one more.
    """
    widths = [1 if levels is None else len(levels) + 1 for levels in codebook]
    if sum(widths) > _AXES_EACH * len(widths):
        return None
    starts, is_number = np.cumsum([0, *widths]), np.array([each is None for each in codebook])

    def place(rows: np.ndarray) -> np.ndarray:
        points = np.zeros((len(rows), starts[-1]))
        axes = starts[:-1] + np.where(is_number, 0, rows).clip(max=np.diff(starts) - 1).astype(int)
        values = np.where(is_number, (rows - centres) / scales, gap / 2**0.5)
        np.put_along_axis(points, axes, values, axis=1)
        return points

    levels = (slice(starts[j], starts[j + 1] - 1) for j in np.flatnonzero(~is_number))
    return Chart(place, 2, tuple(levels))


def _is_text(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "SU"


def _from_entries(column: np.ndarray) -> Column:
    entries = [np.nan if entry is None else entry for entry in column.tolist()]
    if all(isinstance(entry, numbers.Real | np.bool_) for entry in entries):
        filled = [entry for entry in entries if entry == entry]
        if 0 < len(filled) < len(entries) and all(
            isinstance(entry, bool | np.bool_) for entry in filled
        ):
            return Text(*factorise(list(map(spell, entries))), boolean=True)
        return np.array(entries)
    # An array of text has no other way to hold a missing entry than to spell it.
    spelled = [
        MISSING if str(entry).strip() in ("", "nan", "<NA>") else str(entry) for entry in entries
    ]
    values, codes = np.unique(spelled, return_inverse=True)
    return Text(values.tolist(), codes)


def _as_level(entry: Hashable, column: Text) -> Hashable:
    return (tidy(entry) or None) if isinstance(entry, str) and not column.category else entry
