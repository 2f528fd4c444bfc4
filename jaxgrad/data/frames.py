"""Code a data frame as a matrix: numbers as they are, text and categories one-hot."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np

from jaxgrad.data.columns import (
    Column,
    Text,
    fits_float32,
    has_names,
    is_missing,
    is_pandas,
    open_frame,
    read_columns,
    read_values,
)
from jaxgrad.data.levels import (
    Levels,
    advise,
    find_fault,
    is_padded,
    learn_levels,
    match_levels,
    name_level,
    parse_numbers,
)
from jaxgrad.data.one_hot import Order, build_dense, build_sparse
from jaxgrad.data.totals import Ending, refuse_totals
from jaxgrad.data.validation import check_finite, describe_rows
from jaxgrad.reporting import warn

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A matrix is sparse when it is wider than both of these: below them, dense maths is faster.
_DENSE_WIDTH = 64
_DENSE_WIDTH_PER_COLUMN = 10
_LISTED_NAMES = 5


class Coding(TypedDict):
    """How a frame becomes a matrix. Fitted models pickle it, so it holds plain values only."""

    labels: list[str]
    levels: dict[str, Levels]  # Of the text and category columns, by label.
    baseline: bool  # Each column's first level gets no column of the matrix.
    unnamed: NotRequired[bool]  # Present if no label was text, so that columns go by position.


def learn_and_encode(
    X: Any, *, baseline: bool, weigh: Callable[[int], Any]
) -> tuple[np.ndarray | csr_array, Coding]:
    """Return the matrix of a frame to fit, and the coding that `encode` needs for later ones.

    A frame that already stores a float matrix gives that matrix, which may hold NaN.
    `weigh(count)` gives the rows' weights, if any: a level that has none cannot be a baseline.
    """
    frame, labels = open_frame(X)
    stored = _stored_matrix(frame)
    columns = columns_to_fit(frame, labels) if stored is None else list(stored.T)
    named = list(zip(labels, columns, strict=True))
    has_text = any(isinstance(column, Text) for column in columns)
    weights = weigh(len(frame)) if baseline and has_text else None
    texts = {label: (column, weights) for label, column in named if isinstance(column, Text)}
    endings = ((label, Ending.of(each)) for label, each in named if not isinstance(each, Text))
    coding = learn_coding(
        labels, texts, endings, len(frame), baseline=baseline, named=has_names(frame)
    )
    return _assemble(columns, coding, "C") if stored is None else stored, coding


def learn_coding(
    labels: list[str],
    texts: Mapping[str, tuple[Text, np.ndarray | None]],
    endings: Iterable[tuple[str, Ending]],
    rows: int,
    *,
    baseline: bool,
    named: bool,
) -> Coding:
    """Return the coding of text columns with their rows' weights, beside numbers that end so."""
    refuse_faults({label: column for label, (column, _) in texts.items()})
    refuse_totals(endings, rows)
    levels = {label: learn_levels(*weighed) for label, weighed in texts.items()}
    coding = Coding(labels=labels, levels=levels, baseline=baseline)
    if not named:
        coding["unnamed"] = True
    return coding


def columns_to_fit(frame: Any, labels: list[str]) -> list[Column]:
    """Return the columns of an open frame, with numbers that spaces made into text restored."""
    return [
        parse_numbers(column) if isinstance(column, Text) and is_padded(column) else column
        for column in read_columns(frame, labels)
    ]


def refuse_faults(texts: dict[str, Text]) -> None:
    """Refuse the text columns that should not be taken as levels."""
    if faults := [fault for item in texts.items() if (fault := find_fault(*item))]:
        raise ValueError("\n".join(faults))


def coded_type(numbers: Iterable[np.ndarray]) -> np.dtype:
    """Return the type of the matrix of a frame with these numeric columns."""
    exact = all(v.dtype != np.float64 and fits_float32(v) for v in numbers)
    return np.dtype(np.float32 if exact else np.float64)


def is_wide(width: int, columns: int) -> bool:
    """Whether a frame of so many columns makes a sparse matrix, if it is coded to this width."""
    return width > max(_DENSE_WIDTH, _DENSE_WIDTH_PER_COLUMN * columns)


def encode(X: Any, coding: Coding) -> np.ndarray | csr_array:
    """Return the matrix of a frame with the columns that `coding` was learned from."""
    frame, labels = open_frame(X)
    if labels != coding["labels"]:
        _check_labels(labels, has_names(frame), coding)
    if not coding["levels"] and (stored := _stored_matrix(frame)) is not None:
        return stored
    # Columns are quickest to write whole, and a prediction reads them only once.
    return _assemble(list(read_values(frame, labels)), coding, "F")


def coded_names(coding: Coding) -> list[str]:
    """Return the names of the matrix's columns, such as `Age` and `Gender[Male]`."""
    names = []
    for label in coding["labels"]:
        if label in coding["levels"]:
            kept = list(coding["levels"][label])[coding["baseline"] :]
            names += [f"{label}[{name_level(level)}]" for level in kept]
        else:
            names.append(label)
    return names


def spread_columns(coding: Coding) -> list[str]:
    """Return the labels of the columns that do not make exactly one column of the matrix."""
    levels = coding["levels"]
    return [label for label in levels if len(levels[label]) - coding["baseline"] != 1]


def _check_labels(labels: list[str], named: bool, coding: Coding) -> None:
    """Judge labels that are not those of the fit, in the words that scikit-learn expects.

    Where either side has no names the columns go by position, unless they are plainly the fit's
    own in another order.
    """
    fitted, was_named = coding["labels"], "unnamed" not in coding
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


def _stored_matrix(frame: Any) -> np.ndarray | None:
    """Return the float array that a pandas frame is a view of, if there is one."""
    if not is_pandas(frame) or set(frame.dtypes) not in ({np.dtype("f4")}, {np.dtype("f8")}):
        return None
    row = frame.iloc[:1]
    # Two conversions share memory only if the frame is one block, which neither had to copy.
    return frame.to_numpy() if np.may_share_memory(row.to_numpy(), row.to_numpy()) else None


def _assemble(columns: list[Column], coding: Coding, order: Order) -> np.ndarray | csr_array:
    numbers: dict[int, np.ndarray] = {}
    places: dict[int, np.ndarray] = {}
    width, baseline = 0, coding["baseline"]
    for label, column in zip(coding["labels"], columns, strict=True):
        if (levels := coding["levels"].get(label)) is None:
            numbers[width] = _as_numbers(label, column)
            width += 1
            continue
        found = match_levels(label, column, levels, baseline=baseline)
        if len(levels) > baseline:
            places[width] = found - baseline
            width += len(levels) - baseline
    if not width:
        raise ValueError("X has a single level in every column. Add a column that varies.")
    wide = is_wide(width, len(columns))
    rows = len(next(iter((numbers | places).values())))
    build = build_sparse if wide else functools.partial(build_dense, order=order)
    matrix = build(numbers, places, (rows, width), coded_type(numbers.values()).type)
    with np.errstate(all="ignore"):
        suspect = not np.isfinite(np.sum(matrix.data if wide else matrix))
    if suspect:
        _refuse_empty_rows(columns)
        names = [label for label in coding["labels"] if label not in coding["levels"]]
        check_finite("X", np.column_stack(list(numbers.values())), names)
    return matrix


def _refuse_empty_rows(columns: list[Column]) -> None:
    empty = np.flatnonzero(np.logical_and.reduce([is_missing(column) for column in columns]))
    if len(empty) and len(columns) > 1:
        raise ValueError(
            f"X is empty in every column ({describe_rows(len(empty), empty[0])}), as when a file "
            "has blank lines. Drop such rows from X and y."
        )


def _as_numbers(label: str, column: Column) -> np.ndarray:
    parsed = parse_numbers(column) if isinstance(column, Text) else column
    if isinstance(parsed, Text):
        raise TypeError(f"X had numbers in fit but has text in column {label!r}{advise(parsed)}")
    return parsed
