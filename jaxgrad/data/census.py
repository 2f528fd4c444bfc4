"""Learn one coding from the batches of a table, or the shares of several processes."""

import dataclasses
from typing import Any

import numpy as np

from jaxgrad.data import frames
from jaxgrad.data.checks import check_finite
from jaxgrad.data.columns import MISSING, Text, open_frame
from jaxgrad.data.levels import learn_levels
from jaxgrad.data.sparse import as_matrix, is_sparse

# A column with this many levels is checked before the end, lest an identifier fill the memory.
_MANY_LEVELS = 1 << 19


@dataclasses.dataclass
class Tally:
    """The values of a text column, each with its count and its first row."""

    values: dict[str, tuple[int, int]]
    category: bool = False
    ordered: bool = False  # Whether they have an order of their own, which is not alphabetical.

    @classmethod
    def of(cls, text: Text) -> "Tally":
        counts, firsts = text.tally()
        values = dict(
            zip(text.values, zip(counts.tolist(), firsts.tolist(), strict=True), strict=True)
        )
        plain = learn_levels(text._replace(ordered=False))
        return cls(values, text.category, text.ordered and learn_levels(text) != plain)

    def add(self, other: "Tally", rows_before: int) -> None:
        for value, (count, first) in other.values.items():
            known, earliest = self.values.get(value, (0, rows_before + first))
            self.values[value] = known + count, earliest
        self.category |= other.category
        self.ordered |= other.ordered

    def as_text(self) -> Text:
        counted = np.array(list(self.values.values())).T
        return Text(list(self.values), np.zeros(0, int), self.category, self.ordered, counted)


@dataclasses.dataclass
class Census:
    """What some rows tell of the matrix that they and others will make."""

    rows: int
    width: int
    dtype: np.dtype
    nnz: int | None = None  # For a sparse matrix.
    labels: list[str] | None = None  # For a frame.
    texts: dict[str, Tally] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, X: Any) -> "Census":
        """Count one batch, and refuse NaN among its numbers."""
        if not frames.is_frame(X):
            matrix = as_matrix(X)
            check_finite("X", matrix)
            rows, width = matrix.shape
            return cls(rows, width, matrix.dtype, matrix.nnz if is_sparse(matrix) else None)
        frame, labels = open_frame(X)
        texts, numbers = {}, []
        for label, column in zip(labels, frames.columns_to_fit(frame, labels), strict=True):
            if isinstance(column, Text):
                texts[label] = Tally.of(column)
            elif np.isnan(column).all():
                # A run of empty cells is read as numbers, whatever its column holds elsewhere.
                texts[label] = Tally({MISSING: (len(column), 0)})
            else:
                check_finite("X", column[:, None], [label])
                numbers.append(column)
        return cls(len(frame), len(labels), frames.coded_type(numbers), None, labels, texts)

    def add(self, other: "Census") -> None:
        """Count in the rows that follow these."""
        if other._form() != self._form():
            raise ValueError(
                f"X is {other._form()}, but earlier rows are {self._form()}. Give all one form."
            )
        for label in self.texts.keys() ^ other.texts.keys():
            raise ValueError(
                f"X has numbers in some rows of column {label!r}, and text or nothing in others. "
                "Read it with one type throughout, and drop or impute missing numbers."
            )
        for label, tally in self.texts.items():
            before = len(tally.values)
            tally.add(other.texts[label], self.rows)
            if before < _MANY_LEVELS <= len(tally.values):
                frames.refuse_faults({label: tally.as_text()})
        self.rows += other.rows
        self.dtype = np.promote_types(self.dtype, other.dtype)
        self.nnz = None if self.nnz is None else self.nnz + (other.nnz or 0)

    def coding(self, *, baseline: bool) -> frames.Coding | None:
        """Return how a frame with these columns becomes a matrix, or None if the rows are one."""
        if self.labels is None:
            return None
        texts = {label: tally.as_text() for label, tally in self.texts.items()}
        frames.refuse_faults(texts)
        levels = {label: learn_levels(text) for label, text in texts.items()}
        return frames.Coding(labels=self.labels, levels=levels, baseline=baseline)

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
