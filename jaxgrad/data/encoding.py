"""Learn the levels of text columns, and find the entries of any rows among them.

Levels are learned from column statistics, which add up over batches and processes, so a table has
one encoding however it is cut. A category keeps its spellings, and other text is made tidy.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NotRequired, Self, TypedDict

import numpy as np

from jaxgrad.data import frames, text
from jaxgrad.data.frames import Column, Text
from jaxgrad.data.text import MISSING, Count, tidy
from jaxgrad.data.validation import as_matrix, check_finite, is_sparse

Levels = dict[str, int]  # Each level and its place among them.

# A stream's column is judged once it has this many values, lest an identifier fill the memory.
_MANY_VALUES = 1 << 19
# Fewer padded numbers are counted, as other batches may show them to be codes. More cost too much.
_MANY_NUMBERS = 1000


class Encoding(TypedDict):
    """How a frame becomes a matrix. Fitted models pickle it, so it holds plain values only."""

    labels: list[str]
    levels: dict[str, Levels]  # Of the text and category columns, by label.
    baseline: bool  # Each column's first level gets no column of the matrix.
    unnamed: NotRequired[bool]  # Present if no label was text, so that columns go by position.


@dataclasses.dataclass
class ColumnStatistics:
    """What some rows tell of a column."""

    counts: dict[str, Count] | None  # By value, as it is spelled. None for numbers.
    category: bool = False
    order: list[str] | None = None  # That of the categories, if every batch declares the same.
    boolean: bool = False  # Whether all its values are booleans, or missing.

    @classmethod
    def of(cls, column: Column, weights: np.ndarray | None = None) -> Self:
        if not isinstance(column, Text):
            # A run of empty entries is read as numbers, whatever its column holds elsewhere.
            if column.dtype != bool and not (np.isnan(column[0]) and np.isnan(column).all()):
                return cls(None)
            column = frames.as_text(column)
        elif (
            len(column.values) > _MANY_NUMBERS
            and not column.category
            and text.are_padded_numbers(column.values)
        ):
            return cls(None)
        boolean = column.boolean or column.values == [MISSING]
        return cls(column.counts(weights), column.category, column.order(), boolean)

    def add(self, other: Self, label: str, rows_before: int) -> None:
        """Count in the rows that follow these."""
        if self.counts is None or other.counts is None:
            self._refuse_text(label, "earlier")
            other._refuse_text(label, "here")
            self.counts = None
            return
        before = len(self.counts)
        for value, (rows, first, weight) in other.counts.items():
            _count_in(self.counts, value, (rows, rows_before + first, weight))
        self.category |= other.category
        self.boolean &= other.boolean
        self.order = self.order if self.order == other.order else None
        if before < _MANY_VALUES <= len(self.counts) and not choose_levels("X", {label: self}):
            self.counts = None

    def is_numeric(self) -> bool:
        """Tell whether the column is numbers. Booleans are, unless one is missing."""
        if self.counts is None:
            return True
        if self.category:
            return False
        return MISSING not in self.counts if self.boolean else text.are_padded_numbers(self.counts)

    def level_counts(self) -> dict[str, Count]:
        """Return the counts by level."""
        assert self.counts is not None
        if self.category:
            return self.counts
        counts: dict[str, Count] = {}
        for value, count in self.counts.items():
            _count_in(counts, tidy(value), count)
        return counts

    def levels(self) -> Levels:
        """Return the levels in the category's own order or else alphabetically, the missing last.

        Those without any weight come after the rest, as they cannot be a baseline.
        """
        counts = self.level_counts()
        if self.order is None:
            levels = sorted(sorted(counts), key=lambda level: level.strip().casefold())
        else:
            ranks = {level: j for j, level in enumerate(self.order)}
            levels = sorted(counts, key=lambda level: ranks.get(level, len(ranks)))
        levels.sort(key=MISSING.__eq__)
        levels.sort(
            key={level for level, (_, _, weight) in counts.items() if not weight}.__contains__
        )
        return {level: j for j, level in enumerate(levels)}

    def _refuse_text(self, label: str, where: str) -> None:
        """Refuse these rows, given that the column holds numbers in others."""
        if self.counts is None or self.is_numeric():
            return
        if self.boolean:
            raise ValueError(f"X has NaN in column {label!r} {where}. Drop or impute them.")
        raise ValueError(
            f"X has numbers in column {label!r}, but text {where}{text.advise(self.counts)} "
            "If these are its levels, read it as text throughout."
        )


@dataclasses.dataclass
class TableStatistics:
    """What some rows tell of the matrix that they and others will make."""

    rows: int
    width: int
    dtypes: list[np.dtype]  # That of a matrix, or those that a frame's columns need as numbers.
    nnz: int | None = None  # For a sparse matrix.
    columns: dict[str, ColumnStatistics] | None = None  # For a frame, by label.
    named: bool = False  # Whether the labels are names.

    @classmethod
    def of(cls, X: Any, weights: np.ndarray | None = None) -> Self:
        """Count one batch, and refuse NaN among its numbers."""
        if not frames.is_frame(X):
            matrix = as_matrix(X)
            check_finite("X", matrix)
            rows, width = matrix.shape
            return cls(rows, width, [matrix.dtype], matrix.nnz if is_sparse(matrix) else None)
        frame, labels = frames.open_frame(X)
        columns, dtypes = {}, []
        for label, column in zip(labels, frames.read_columns(frame, labels), strict=True):
            columns[label] = ColumnStatistics.of(column, weights)
            numbers = frames.as_numbers(column)
            if numbers is not None and columns[label].counts is None:
                check_finite("X", numbers[:, None], [label])
            is_empty = columns[label].boolean
            dtypes.append(frames.matrix_type([] if numbers is None or is_empty else [numbers]))
        return cls(len(frame), len(labels), dtypes, None, columns, frames.has_names(frame))

    def add(self, other: Self) -> Self:
        """Count in the rows that follow these, in place."""
        if other._form() != self._form():
            raise ValueError(
                f"X is {other._form()}, but earlier rows are {self._form()}. Give all one form."
            )
        if self.columns and other.columns:
            for label, column in self.columns.items():
                column.add(other.columns[label], label, self.rows)
        self.rows += other.rows
        self.dtypes = list(map(np.promote_types, self.dtypes, other.dtypes))
        self.nnz = None if self.nnz is None else self.nnz + (other.nnz or 0)
        return self

    def encoding(self, *, baseline: bool) -> Encoding | None:
        """Return how a frame with these columns becomes a matrix, or None if the rows are one."""
        if self.columns is None:
            return None
        return learn_encoding(self.columns, baseline=baseline, named=self.named)

    def dtype(self, encoding: Encoding | None) -> np.dtype:
        """Return the type of the dense matrix."""
        if encoding is None or self.columns is None:
            return self.dtypes[0]
        pairs = zip(self.columns, self.dtypes, strict=True)
        needed = {dtype for label, dtype in pairs if label not in encoding["levels"]}
        return np.result_type(np.float32, *needed)

    def _form(self) -> str:
        if self.columns is not None:
            return f"a frame with the columns {list(self.columns)}"
        return f"a {'dense' if self.nnz is None else 'sparse'} matrix of {self.width:,} columns"


def choose_levels(name: str, columns: Mapping[Any, ColumnStatistics]) -> list[Any]:
    """Return the labels of the columns that hold levels, and refuse every ambiguous one."""
    chosen = [label for label, column in columns.items() if not column.is_numeric()]
    texts = (label for label in chosen if not columns[label].category)
    faults = [text.find_fault(name, label, columns[label].level_counts()) for label in texts]
    if any(faults):
        raise ValueError("\n".join(filter(None, faults)))
    return chosen


def learn_encoding(
    columns: Mapping[str, ColumnStatistics], *, baseline: bool, named: bool
) -> Encoding:
    """Return the encoding of a frame with these columns."""
    levels = {label: columns[label].levels() for label in choose_levels("X", columns)}
    encoding = Encoding(labels=list(columns), levels=levels, baseline=baseline)
    if not named:
        encoding["unnamed"] = True
    return encoding


def find_levels(values: Sequence[Hashable], levels: Mapping[Any, int]) -> list[int]:
    """Return the place of each value among `levels`, or -1.

    An equal level comes first, since a category's or a stored model's levels need not be tidy.
    Failing that, tidy spellings are compared, unless spaces or accents tell the levels apart.
    """
    places = [levels.get(value, -1) for value in values]
    if -1 not in places:
        return places
    tidied = {_tidy_spelling(level): place for level, place in levels.items()}
    if len(tidied) < len(levels):
        return places
    pairs = zip(values, places, strict=True)
    return [tidied.get(_tidy_spelling(value), -1) if at < 0 else at for value, at in pairs]


def refuse_misspelled(
    name: str, label: object, column: Text, unseen: Iterable[str], levels: Iterable[Hashable]
) -> None:
    """Refuse an `unseen` value that is a level in another case, unless case tells levels apart."""
    spelled = list(map(_tidy_spelling, levels))
    folded = {level.casefold(): level for level in spelled}
    for value in unseen if len(folded) == len(spelled) else ():
        if level := folded.get(tidy(value).casefold()):
            raise ValueError(
                f"{name} has {text.quote(column.counts(), [value])} in column {label!r}, which "
                f"differs only by letter case from the level {level!r}. Spell it so."
            )


def _count_in(counts: dict[str, Count], value: str, count: Count) -> None:
    if known := counts.get(value):
        count = known[0] + count[0], min(known[1], count[1]), known[2] + count[2]
    counts[value] = count


def _tidy_spelling(value: Hashable) -> str:
    return tidy(value if isinstance(value, str) else frames.spell(value))
