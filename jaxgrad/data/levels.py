"""The levels of a text column: learn them, match new rows to them, and refuse what is misread."""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxgrad.data.columns import MISSING, Column, Text, as_text, narrow
from jaxgrad.data.validation import describe_rows
from jaxgrad.reporting import warn

Levels = dict[str, int]  # Each level and its place among them.

# Text with this share of distinct values names rows, not groups. Fewer rows cannot show it.
_IDENTIFIER_SHARE = 0.9
_IDENTIFIER_ROWS = 20
# Up to this many amounts in one unit may well be levels, as "36 months" and "60 months" are.
_AMOUNT_LEVELS = 10
_EXAMPLES = 3

_PLAIN_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
# As people and spreadsheets write them: 1,5  1 200  $4.50  (12)  35%  '19  19 €.
_NUMBER = re.compile(r"[-+−–(\s'$€£¥₹]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[-%)\s$€£¥₹]*")
_AMOUNT = re.compile(r"\s*(?:[-+]?\d[\d.,\s]*([^\d.,\s]\D*)|([A-Z]{3}) [-+]?\d[\d.,\s]*)")
# Characters with no width, a terminal's colour codes, and line breaks as HTML and Excel spell them.
_INVISIBLE = re.compile(r"[\0\u00ad\u200b-\u200f\u2060\ufeff]|\x1b\[[\d;]*m|<br ?/?>|_x000d_")
# Text inside a pair of HTML or BBCode tags, inside Markdown's emphasis, or as its link.
_MARKUP = re.compile(
    r"[<\[](\w+)[^<>\[\]]*[>\]](?P<a>.*?)[<\[]/\1[>\]]"
    r"|^([*_~`]+)(?P<b>[^*_~`].*?)\3$|^\[(?P<c>.+)\]\(.+\)$"
)
_STRAY_MARKS = " .,;'\"‘’“”"
_DATE = re.compile(
    r"\s*(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])(\d\d?|[A-Za-z]{3})\3(\d\d){1,2})([T\s].*)?"
)
_AS_CATEGORY = "If these are its levels, give the column the category type."


def parse_numbers(column: Text) -> Column:
    """Return the column as numbers if every cell that is filled is plainly one, else as it is."""
    if not all(value == MISSING or _PLAIN_NUMBER.fullmatch(value) for value in column.values):
        return column
    return narrow(np.array([float(value or "nan") for value in column.values]))[column.codes]


def is_padded(column: Text) -> bool:
    """Tell whether spaces surround some cell, which makes polars read numbers as text."""
    return not column.category and any(value != value.strip() for value in column.values)


def find_fault(label: str, column: Text) -> str | None:
    """Say why a text column should not be taken as levels, if there is a reason."""
    if column.category:
        return None
    counts = column.tally()[0]
    filled = [j for j, value in enumerate(column.values) if value != MISSING]
    if not filled:
        return f"X has nothing in column {label!r}. Drop it."
    rows = counts[filled].sum()

    def mostly(pattern: re.Pattern[str]) -> list[int]:
        found = [j for j in filled if pattern.fullmatch(column.values[j])]
        return found if 2 * len(found) > len(filled) or 2 * counts[found].sum() > rows else []

    if dates := mostly(_DATE):
        return (
            f"X has dates written as text in column {label!r}, such as {_quote(column, dates)}. "
            f"Convert them to numbers, such as days since a start. {_AS_CATEGORY}"
        )
    units = Counter(m.groups() for m in map(_AMOUNT.fullmatch, column.values) if m)
    if mostly(_NUMBER) or max(units.values(), default=0) > max(_AMOUNT_LEVELS, len(filled) / 2):
        return f"X has numbers written as text in column {label!r}{advise(column)} {_AS_CATEGORY}"
    if rows >= _IDENTIFIER_ROWS and len(filled) > _IDENTIFIER_SHARE * rows:
        return (
            f"X has different text in nearly every row of column {label!r} ({len(filled):,} values "
            f"in {rows:,} rows), such as {_quote(column, filled)}. Drop it if it is a name or an "
            f"ID; if it holds whole lines, read the file with its separator. {_AS_CATEGORY}"
        )
    if twins := [*map(column.values.index, next(find_twins(column.values), ()))]:
        return (
            f"X has levels that differ only by letter case, spaces or stray marks in column "
            f"{label!r}, such as {_quote(column, twins)}. Spell each one way. {_AS_CATEGORY}"
        )
    return None


def advise(column: Text) -> str:
    """Finish a sentence on text where numbers belong, with the cells at fault and the cure."""
    values = enumerate(column.values)
    odd = [j for j, value in values if value != MISSING and not _PLAIN_NUMBER.fullmatch(value)]
    if not odd:
        return f", such as {_quote(column, range(len(column.values)))}. Convert it to numbers."
    return (
        f", with cells such as {_quote(column, odd)}. Convert it to numbers, or read the file with "
        "its own header line, decimal and thousands marks, and mark for missing values."
    )


def learn_levels(column: Text, weights: np.ndarray | None = None) -> Levels:
    """Return the levels in the category's own order or else alphabetically, the missing last.

    Those whose rows all have `weights` of zero come after the rest.
    """
    if (order := column.order()) is None:
        values = sorted(sorted(column.values), key=_fold)
    else:
        ranks = {value: j for j, value in enumerate(order)}
        values = sorted(column.values, key=lambda value: ranks.get(value, len(ranks)))
    values = sorted(values, key=MISSING.__eq__)
    if weights is not None:
        totals = np.bincount(column.codes, weights, len(column.values))
        values.sort(key={column.values[j] for j in np.flatnonzero(totals == 0)}.__contains__)
    return {value: j for j, value in enumerate(values)}


def match_levels(label: str, column: Column, levels: Levels, *, baseline: bool) -> np.ndarray:
    """Return each row's place among `levels`, or -1 for an unseen level that may be ignored."""
    text = column if isinstance(column, Text) else as_text(column)
    places = [levels.get(value, -1) for value in text.values]
    unseen = [j for j, place in enumerate(places) if place < 0]
    if unseen:
        if pair := find_misspelled((text.values[j] for j in unseen), levels):
            raise ValueError(
                f"X has {_quote(text, [text.values.index(pair[0])])} in column {label!r}, which "
                "differs only by letter case, spaces or stray marks from the level "
                f"{pair[1]!r} of the fit. Spell it so."
            )
        found = f"column {label!r}, such as {_quote(text, unseen)}"
        numeric = text is not column and any(text.values[j] != MISSING for j in unseen)
        if numeric and not any(map(_PLAIN_NUMBER.fullmatch, levels)):
            raise TypeError(
                f"X has numbers in {found}, but it had text in fit, such as "
                f"{next(iter(levels))!r}. Pass the column as it was in fit."
            )
        if baseline:
            raise ValueError(
                f"X has levels that were not seen in fit in {found}, and they would pass for the "
                "baseline. Drop those rows, or fit with alpha above 0."
            )
        message = f"X has levels that were not seen in fit in {found}. They have no effect."
        warn(message)
    return np.array(places, np.int32)[text.codes]


def name_level(level: str) -> str:
    """Return a level as users see it."""
    return "<missing>" if level == MISSING else level


def find_misspelled(cells: Iterable[Any], levels: Collection[Any]) -> tuple[Any, Any] | None:
    """Return one of the unseen `cells` that is a level spelled another way, and that level."""
    spellings = {_fold(str(level)): level for level in levels}
    if len(spellings) < len(levels):
        return None  # Case or spaces tell the levels apart, so a new spelling is a new level.
    return next(
        ((cell, spellings[key]) for cell in cells if (key := _fold(str(cell))) in spellings), None
    )


def find_twins(values: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield pairs of distinct `values` that differ only by letter case, spaces or stray marks."""
    spellings = {_fold(value): value for value in values}
    return ((value, twin) for value in values if (twin := spellings[_fold(value)]) != value)


def _fold(value: str) -> str:
    """Return what is left of a level without its letter case, markup, and stray spaces or marks."""
    text = unicodedata.normalize("NFKC", html.unescape(value)).casefold().removeprefix('="')
    text, found = " ".join(_INVISIBLE.sub("", text).split()), 1
    while found:
        text, found = _MARKUP.subn(r"\g<a>\g<b>\g<c>", text.strip(_STRAY_MARKS))
    return text or value


def _quote(column: Text, which: Sequence[int]) -> str:
    quotes, tally = [], column.tally()
    for j in which[:_EXAMPLES]:
        quotes.append(f"{name_level(column.values[j])!r} ({describe_rows(*tally[:, j])})")
    return ", ".join(quotes)
