"""What a column of text holds: levels, numbers that a reader left as text, or something ambiguous.

Stray spaces and the composition of accents carry no meaning, and `tidy` removes them. Three checks
refuse what is ambiguous: numbers with marks, a different text in nearly every row, and levels that
differ only by case.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from jaxgrad.data.validation import describe_rows

MISSING = ""  # How an empty or blank entry is spelled.
Count = tuple[int, int, float]  # How many rows hold a value, the first that does, and their weight.

# Text with this share of distinct values names rows, not groups. Fewer rows cannot show it.
_IDENTIFIER_SHARE = 0.9
_IDENTIFIER_ROWS = 20
# Grades, chromosomes and the days of a month are numbered levels. More numbers are measurements.
_MOST_NUMBERED_LEVELS = 31
_EXAMPLES = 3

_ZERO_WIDTH = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))
_LEADING_ZERO = re.compile(r",\s*0\d")  # Among values that each follow a comma.
_LETTER_CODE = re.compile(r"[A-Z]\d[\d.]*")
_PLAIN = r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# 1,5  1,200.5  1.200,5  1 200  1'200  1,20,000
_GROUPED = r"\d*,\d+|\d{1,3}([,. '’]\d{2,3})*[,. '’]\d{3}([.,]\d+)?"
_CURRENCY = r"([A-Z]{0,2}[$¢-¥\u0e3f\u20a0-\u20c0])"
_PLAIN_NUMBER = re.compile(rf"[-+]?{_PLAIN}")
_NUMBER = re.compile(rf"[-+−(]?({_CURRENCY} ?-?)?({_PLAIN}|{_GROUPED})( ?{_CURRENCY})?\)?")
# With any signs round it: <5  35%  12*
_MARKED_NUMBER = re.compile(rf"\W*({_PLAIN}|{_GROUPED})\W*")
# What stands for a missing number: signs alone, a spreadsheet's error, or a usual abbreviation.
_MARKER = re.compile(r"[\W_]+|#[a-z].*|\W*(n\W?a|nan|null|missing|inf)\W*|\\n", re.IGNORECASE)
_AS_CATEGORY = "If these are its levels, give the column the category type."


def tidy(value: str) -> str:
    """Return `value` with accents composed, single spaces between its words and none round them."""
    if not value.isascii():
        value = unicodedata.normalize("NFC", value.translate(_ZERO_WIDTH))
    return " ".join(value.split())


def parse_numbers(values: Collection[str]) -> np.ndarray | None:
    """Return the values in float64, with NaN for the missing, if all are plain numbers."""
    # `float` alone would also take "nan", "infinity" and "1_000".
    joined = "".join(values)
    if any(letter in joined for letter in "nN_"):
        return None
    try:
        return np.array([float(value or "nan") for value in values])
    except ValueError:
        return None


def are_padded_numbers(values: Collection[str]) -> bool:
    """Tell whether only spaces kept a reader, such as polars, from taking these as numbers."""
    return (
        any(value != value.strip() for value in values)
        and not _has_leading_zero(values)
        and parse_numbers(values) is not None
    )


def find_fault(name: str, label: object, counts: Mapping[str, Count]) -> str | None:
    """Say why the tidy values of a column should not be taken as levels, if there is a reason."""
    filled = {value: rows for value, (rows, _, _) in counts.items() if value != MISSING}
    rows = sum(filled.values())
    if not filled:
        return f"{name} has nothing in column {label!r} but NaN or blanks. Drop it."
    if _are_misread_numbers(filled):
        return (
            f"{name} has numbers written as text in column {label!r}{advise(counts)} {_AS_CATEGORY}"
        )
    if rows >= _IDENTIFIER_ROWS and len(filled) > _IDENTIFIER_SHARE * rows:
        return (
            f"{name} has different text in nearly every row of column {label!r} ({len(filled):,} "
            f"values in {rows:,} rows), such as {quote(counts, filled)}. Drop it if it is a name "
            "or an ID, and convert dates or measurements to numbers; if it holds whole lines, read "
            f"the file with its separator. {_AS_CATEGORY}"
        )
    if twins := next(case_twins(filled), None):
        return (
            f"{name} has levels that differ only by letter case in column {label!r}, such as "
            f"{quote(counts, twins)}. Spell each one way. {_AS_CATEGORY}"
        )
    return None


def case_twins(values: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield pairs of distinct `values` that differ only by letter case."""
    spellings = {value.casefold(): value for value in values}
    return ((value, twin) for value in values if (twin := spellings[value.casefold()]) != value)


def advise(counts: Mapping[str, Count]) -> str:
    """Finish a sentence on text where numbers belong, with the entries at fault and the cure."""
    odd = [value for value in counts if value and not _PLAIN_NUMBER.fullmatch(value.strip())]
    if not odd:
        return f", such as {quote(counts, counts)}. Convert it to numbers."
    return (
        f", with entries such as {quote(counts, odd)}. Convert it to numbers, or read the file "
        "with its own header line, decimal and thousands marks, and mark for missing values."
    )


def quote(counts: Mapping[str, Count], values: Iterable[str]) -> str:
    """Return the first few of `values` with their rows, for a message."""
    return ", ".join(
        f"{name_level(value)!r} ({describe_rows(*counts[value][:2])})"
        for value in list(values)[:_EXAMPLES]
    )


def name_level(level: str) -> str:
    """Return a level as users see it."""
    return "<missing>" if level == MISSING else level


def _are_misread_numbers(rows: Mapping[str, int]) -> bool:
    """Tell whether the values, each in so many `rows`, are numbers that some mark made into text.

    Most must be numbers. A decimal comma, thousands marks or a currency sign then settles it, and
    so does a marker such as "?" if the rest are all numbers. Any other text, as in K/1/2/3 or
    0/1/2/3+, is a level, unless the numbers are too many to be levels. Codes are never numbers.
    """

    def if_most(pattern: re.Pattern[str]) -> set[str]:
        found = set(filter(pattern.fullmatch, rows))
        most = 2 * len(found) > len(rows) or 2 * sum(map(rows.__getitem__, found)) > total
        return found if most else set()

    total = sum(rows.values())
    numbers = if_most(_NUMBER)
    if not all(map(_PLAIN_NUMBER.fullmatch, numbers)):
        return True
    others = rows.keys() - numbers
    has_marker = numbers and others and all(map(_MARKER.fullmatch, others))
    if not has_marker and len(if_most(_MARKED_NUMBER)) <= _MOST_NUMBERED_LEVELS:
        return False
    # One value such as V58 may be a repeated header.
    return not _has_leading_zero(numbers) and len([*filter(_LETTER_CODE.fullmatch, others)]) < 2


def _has_leading_zero(numbers: Iterable[str]) -> bool:
    return bool(_LEADING_ZERO.search("," + ",".join(numbers)))
