"""Write a data frame as a matrix: numbers as they are, and levels one-hot."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxgrad.data.encoding import (
    ColumnStatistics,
    Encoding,
    Levels,
    find_levels,
    learn_encoding,
    refuse_misspelled,
)
from jaxgrad.data.frames import (
    Column,
    Frame,
    Text,
    as_numbers,
    as_text,
    empty_rows,
    has_names,
    is_pandas,
    matrix_type,
    open_frame,
    read_columns,
    read_values,
)
from jaxgrad.data.text import MISSING, advise, name_level, parse_numbers, quote
from jaxgrad.data.validation import check_finite, describe_rows
from jaxgrad.reporting import warn

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Shape = tuple[int, int]
Order = Literal["C", "F"]

# A matrix is sparse when it is wider than both of these: below them, dense maths is faster.
_DENSE_WIDTH = 64
_DENSE_WIDTH_PER_COLUMN = 10
# Rows written at once, so that a column's scattered writes land in cache.
_WRITE_ROWS = 4096
_LISTED_NAMES = 5


def learn_and_encode(
    X: Any, *, baseline: bool, weigh: Callable[[int], np.ndarray | None]
) -> tuple[np.ndarray | csr_array, Encoding]:
    """Return the matrix of a frame to fit, and the encoding that `encode` needs for later ones.

    A frame that already stores a float matrix gives that matrix, which may hold NaN.
    `weigh(count)` gives the rows' weights, if any: a level that has none cannot be a baseline.
    """
    frame, labels = open_frame(X)
    stored = _stored_matrix(frame)
    columns = list(read_columns(frame, labels) if stored is None else stored.T)
    has_text = any(isinstance(column, Text) for column in columns)
    weights = weigh(len(frame)) if baseline and has_text else None
    numeric = ColumnStatistics(None)  # No other rows will follow, so booleans need no counts.
    statistics = {
        label: ColumnStatistics.of(column, weights) if isinstance(column, Text) else numeric
        for label, column in zip(labels, columns, strict=True)
    }
    encoding = learn_encoding(statistics, baseline=baseline, named=has_names(frame))
    return _assemble(columns, encoding, "C") if stored is None else stored, encoding


def encode(X: Any, encoding: Encoding) -> np.ndarray | csr_array:
    """Return the matrix of a frame with the columns that `encoding` was learned from."""
    frame, labels = open_frame(X)
    if labels != encoding["labels"]:
        _check_labels(labels, has_names(frame), encoding)
    if not encoding["levels"] and (stored := _stored_matrix(frame)) is not None:
        return stored
    columns = list(read_values(frame, labels))
    if all(map(_has_missing, columns)):
        _refuse_empty_rows(frame, labels, encoding)
    # Columns are quickest to write whole, and a prediction reads them only once.
    return _assemble(columns, encoding, "F")


def coded_names(encoding: Encoding) -> list[str]:
    """Return the names of the matrix's columns, such as `Age` and `Gender[Male]`."""
    names = []
    for label in encoding["labels"]:
        if label in encoding["levels"]:
            kept = list(encoding["levels"][label])[encoding["baseline"] :]
            names += [f"{label}[{name_level(level)}]" for level in kept]
        else:
            names.append(label)
    return names


def spread_columns(encoding: Encoding) -> list[str]:
    """Return the labels of the columns that do not make exactly one column of the matrix."""
    levels = encoding["levels"]
    return [label for label in levels if len(levels[label]) - encoding["baseline"] != 1]


def is_wide(width: int, columns: int) -> bool:
    """Whether a frame of so many columns makes a sparse matrix, if it is coded to this width."""
    return width > max(_DENSE_WIDTH, _DENSE_WIDTH_PER_COLUMN * columns)


def _check_labels(labels: list[str], named: bool, encoding: Encoding) -> None:
    """Judge labels that are not those of the fit, in the words that scikit-learn expects.

    Where either side has no names the columns go by position, unless they are plainly the fit's
    own in another order.
    """
    fitted, was_named = encoding["labels"], "unnamed" not in encoding
    if not (named and was_named) and len(labels) == len(fitted) and set(labels) != set(fitted):
        if named:
            warn("X has feature names, but the model was fitted without feature names.")
        elif was_named:
            warn(
                "X does not have valid feature names, but the model was fitted with feature names."
            )
        return
    if not (named and was_named) and len(labels) != len(fitted):
        raise ValueError(
            f"X has {len(labels)} features, but the model is expecting {len(fitted)} features as "
            "input. Pass the columns that it was fitted on."
        )
    lines = ["The feature names should match those that were passed during fit."]
    for heading, names in (
        ("unseen at fit time", sorted(set(labels) - set(fitted))),
        ("seen at fit time, yet now missing", sorted(set(fitted) - set(labels))),
    ):
        if names:
            lines += [f"Feature names {heading}:", *(f"- {n}" for n in names[:_LISTED_NAMES])]
            lines += ["- ..."] * (len(names) > _LISTED_NAMES)
    if len(lines) == 1:
        found, wanted = next((a, b) for a, b in zip(labels, fitted, strict=True) if a != b)
        lines.append("Feature names must be in the same order as they were in fit.")
        lines.append(f"X has {found!r} where {wanted!r} was.")
    cure = "X[list(model.feature_names_in_)]" if named and was_named else "them in that order"
    raise ValueError("\n".join([*lines, f"Pass {cure}."]))


def _stored_matrix(frame: Frame) -> np.ndarray | None:
    """Return the float array that a pandas frame is a view of, if there is one."""
    if not is_pandas(frame) or set(frame.dtypes) not in ({np.dtype("f4")}, {np.dtype("f8")}):
        return None
    row = frame.iloc[:1]
    # Two conversions share memory only if the frame is one block, which neither had to copy.
    return frame.to_numpy() if np.may_share_memory(row.to_numpy(), row.to_numpy()) else None


def _assemble(columns: list[Column], encoding: Encoding, order: Order) -> np.ndarray | csr_array:
    numbers: dict[int, np.ndarray] = {}
    places: dict[int, np.ndarray] = {}
    width, baseline = 0, encoding["baseline"]
    for label, column in zip(encoding["labels"], columns, strict=True):
        if (levels := encoding["levels"].get(label)) is None:
            numbers[width] = _numbers(label, column)
            width += 1
            continue
        found = _places(label, column, levels, baseline=baseline)
        if len(levels) > baseline:
            places[width] = found - baseline
            width += len(levels) - baseline
    if not width:
        raise ValueError("X has a single level in every column. Add a column that varies.")
    wide = is_wide(width, len(columns))
    rows = len(next(iter((numbers | places).values())))
    build = _sparse if wide else functools.partial(_dense, order=order)
    matrix = build(numbers, places, (rows, width), matrix_type(numbers.values()).type)
    with np.errstate(all="ignore"):
        suspect = not np.isfinite(np.sum(matrix.data if wide else matrix))
    if suspect:
        names = [label for label in encoding["labels"] if label not in encoding["levels"]]
        check_finite("X", np.column_stack(list(numbers.values())), names)
    return matrix


def _has_missing(column: Column) -> bool:
    return MISSING in column.values if isinstance(column, Text) else bool(np.isnan(column).any())


def _refuse_empty_rows(frame: Frame, labels: list[str], encoding: Encoding) -> None:
    """Refuse rows with no entry, unless the fit had a missing level in every column."""
    is_known = all(MISSING in encoding["levels"].get(label, ()) for label in encoding["labels"])
    if not is_known and len(empty := empty_rows(frame, labels)):
        raise ValueError(
            f"X is empty in every column ({describe_rows(len(empty), empty[0])}), as when a file "
            "has blank lines. Drop such rows."
        )


def _numbers(label: str, column: Column) -> np.ndarray:
    if (numbers := as_numbers(column)) is None:
        advice = advise(as_text(column).counts())
        raise TypeError(f"X had numbers in fit but has text in column {label!r}{advice}")
    return numbers


def _places(label: str, column: Column, levels: Levels, *, baseline: bool) -> np.ndarray:
    """Return each row's place among `levels`, or -1 for an unseen level that may be ignored."""
    text = as_text(column)
    places = find_levels(text.values, levels)
    if unseen := [value for value, place in zip(text.values, places, strict=True) if place < 0]:
        refuse_misspelled("X", label, text, unseen, levels)
        found = f"column {label!r}, such as {quote(text.counts(), unseen)}"
        if text is not column and _were_text(unseen, levels):
            raise TypeError(
                f"X has numbers in {found}, but it had text in fit, such as "
                f"{next(iter(levels))!r}. Pass the column as it was in fit."
            )
        if baseline:
            raise ValueError(
                f"X has levels that were not seen in fit in {found}, and they would pass for the "
                "baseline. Drop those rows, or fit with alpha above 0."
            )
        warn(f"X has levels that were not seen in fit in {found}. They have no effect.")
    return np.array(places, np.int32)[text.codes]


def _were_text(numbers: list[str], levels: Levels) -> bool:
    """Tell whether unseen numbers cannot be new levels: no level is one, or 2134 was "02134"."""
    parsed = (parse_numbers([level]) for level in levels if level != MISSING)
    known = {each[0] for each in parsed if each is not None}
    given = parse_numbers(numbers)
    return numbers != [MISSING] and (
        not known or not known.isdisjoint([] if given is None else given)
    )


def _dense(
    numbers: dict[int, np.ndarray],
    places: dict[int, np.ndarray],
    shape: Shape,
    dtype: type,
    order: Order = "C",
) -> np.ndarray:
    """Return the matrix as an array.

    Both kinds of column go by the matrix column at which they start. A place below 0 sets no 1.
    """
    matrix: np.ndarray = np.zeros(shape, dtype, order)
    for first in range(0, shape[0], _WRITE_ROWS):
        rows = slice(first, first + _WRITE_ROWS)
        block = matrix[rows]
        for start, values in numbers.items():
            block[:, start] = values[rows]
        for start, found in places.items():
            block[np.arange(len(block)), start + np.maximum(found[rows], 0)] = found[rows] >= 0
    return matrix


def _sparse(
    numbers: dict[int, np.ndarray], places: dict[int, np.ndarray], shape: Shape, dtype: type
) -> csr_array:
    """Return the matrix as CSR."""
    from scipy.sparse import csr_array

    # Each row stores one entry for each column of the frame, until the zeros are dropped.
    starts = sorted(numbers | places)
    slots = (shape[0], len(starts))
    index = np.int32 if slots[0] * slots[1] < 2**31 else np.int64
    values = [numbers[j] if j in numbers else places[j] >= 0 for j in starts]
    data = _dense(dict(enumerate(values)), {}, slots, dtype)
    offsets = {k: np.maximum(places[j], 0) for k, j in enumerate(starts) if j in places}
    indices = _dense(offsets, {}, slots, index)
    indices += np.array(starts, index)
    ends = np.arange(0, data.size + 1, len(starts), dtype=index)
    matrix = csr_array((data.ravel(), indices.ravel(), ends), shape)
    matrix.eliminate_zeros()
    return matrix
