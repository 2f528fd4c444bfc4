"""Learn one coding from the batches of a table, or the shares of several processes."""

import dataclasses
from typing import Any

import numpy as np

from jaxgrad.data import frames
from jaxgrad.data.columns import MISSING, Text, has_names, is_frame, open_frame
from jaxgrad.data.levels import advise
from jaxgrad.data.totals import Ending
from jaxgrad.data.validation import as_matrix, check_finite, is_sparse

# A column with this many levels is checked before the end, lest an identifier fill the memory.
_MANY_LEVELS = 1 << 19


@dataclasses.dataclass
class Tally:
    """The values of a text column, each with its count, its first row and its weight."""

    values: dict[str, tuple[int, int, float]]
    category: bool = False
    order: list[str] | None = None  # That of the categories, if every batch declares the same.

    @classmethod
    def of(cls, text: Text, weights: np.ndarray | None) -> "Tally":
        weighed = np.bincount(text.codes, weights, len(text.values))
        entries = zip(*text.tally().tolist(), weighed.tolist(), strict=True)
        return cls(dict(zip(text.values, entries, strict=True)), text.category, text.order())

    def add(self, other: "Tally", rows_before: int) -> None:
        for value, (count, first, weight) in other.values.items():
            known, earliest, weighed = self.values.get(value, (0, rows_before + first, 0))
            self.values[value] = known + count, earliest, weighed + weight
        self.category |= other.category
        self.order = self.order if self.order == other.order else None

    def as_text(self) -> Text:
        """Return a column with one row for each value, which speaks for all that hold it."""
        counted = np.array([entry[:2] for entry in self.values.values()]).T
        return Text([*self.values], np.arange(len(self.values)), self.category, self.order, counted)

    def weights(self) -> np.ndarray:
        """Return those of the rows of `as_text`."""
        return np.array([weight for *_, weight in self.values.values()], float)


@dataclasses.dataclass
class Census:
    """What some rows tell of the matrix that they and others will make."""

    rows: int
    width: int
    dtype: np.dtype
    nnz: int | None = None  # For a sparse matrix.
    labels: list[str] | None = None  # For a frame.
    texts: dict[str, Tally] = dataclasses.field(default_factory=dict)
    endings: dict[str, Ending] = dataclasses.field(default_factory=dict)
    named: bool = False  # Whether the labels are names.

    @classmethod
    def of(cls, X: Any, weights: np.ndarray | None = None) -> "Census":
        """Count one batch, and refuse NaN among its numbers."""
        if not is_frame(X):
            matrix = as_matrix(X)
            check_finite("X", matrix)
            rows, width = matrix.shape
            return cls(rows, width, matrix.dtype, matrix.nnz if is_sparse(matrix) else None)
        frame, labels = open_frame(X)
        texts, numbers = {}, {}
        for label, column in zip(labels, frames.columns_to_fit(frame, labels), strict=True):
            if isinstance(column, Text):
                texts[label] = Tally.of(column, weights)
            elif np.isnan(column).all():
                # A run of empty cells is read as numbers, whatever its column holds elsewhere.
                texts[label] = Tally({MISSING: (len(column), 0, len(column))})
            else:
                check_finite("X", column[:, None], [label])
                numbers[label] = column
        endings = {label: Ending.of(column) for label, column in numbers.items()}
        dtype = frames.coded_type(numbers.values())
        return cls(len(frame), len(labels), dtype, None, labels, texts, endings, has_names(frame))

    def add(self, other: "Census") -> None:
        """Count in the rows that follow these."""
        if other._form() != self._form():
            raise ValueError(
                f"X is {other._form()}, but earlier rows are {self._form()}. Give all one form."
            )
        for label in self.texts.keys() ^ other.texts.keys():
            where, text = ("here", other) if label in other.texts else ("earlier", self)
            tally = text.texts[label]
            if [*tally.values] == [MISSING]:
                raise ValueError(f"X has NaN in column {label!r} {where}. Drop or impute them.")
            raise ValueError(
                f"X has numbers in column {label!r}, but text {where}{advise(tally.as_text())} "
                "If these are its levels, read it as text throughout."
            )
        for label, tally in self.texts.items():
            before = len(tally.values)
            tally.add(other.texts[label], self.rows)
            if before < _MANY_LEVELS <= len(tally.values):
                frames.refuse_faults({label: tally.as_text()})
        self.endings = {k: each.before(other.endings[k]) for k, each in self.endings.items()}
        self.rows += other.rows
        self.dtype = np.promote_types(self.dtype, other.dtype)
        self.nnz = None if self.nnz is None else self.nnz + (other.nnz or 0)

    def coding(self, *, baseline: bool) -> frames.Coding | None:
        """Return how a frame with these columns becomes a matrix, or None if the rows are one."""
        if self.labels is None:
            return None
        texts = {label: (tally.as_text(), tally.weights()) for label, tally in self.texts.items()}
        return frames.learn_coding(
            self.labels, texts, self.endings.items(), self.rows, baseline=baseline, named=self.named
        )

    def _form(self) -> str:
        if self.labels is not None:
            return f"a frame with the columns {self.labels}"
        return f"a {'dense' if self.nnz is None else 'sparse'} matrix of {self.width:,} columns"


def merged(censuses: Any) -> Census:
    """Return the census of all the rows. The first of `censuses` is changed."""
    first, *rest = censuses
    for other in rest:
        first.add(other)
    return first
