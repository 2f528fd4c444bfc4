"""Refuse a table whose last row is the sum of the others, as spreadsheets often end."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# A last row may be the sum of fewer rows than this by chance.
_LEAST_TERMS = 10


class Ending(NamedTuple):
    """The last number of a column, and what those above it come to."""

    last: float
    total: float
    largest: float
    terms: int  # How many are not zero.

    @classmethod
    def of(cls, values: np.ndarray) -> "Ending":
        above = values[:-1]
        with np.errstate(all="ignore"):
            total = above.sum(dtype=np.float64)
        return cls(float(values[-1]), total, above.max(initial=0), int(np.count_nonzero(above)))

    def before(self, other: "Ending") -> "Ending":
        """Return the ending of this column with `other` below it."""
        return Ending(
            other.last,
            self.total + self.last + other.total,
            max(self.largest, self.last, other.largest),
            self.terms + (self.last != 0) + other.terms,
        )


def refuse_totals(endings: Iterable[tuple[str, Ending]], rows: int) -> None:
    """Raise if every labelled column ends in its total. The first that does not ends the search."""
    telling = []
    for label, (last, total, largest, terms) in endings:
        if not (np.isfinite(total) and np.isclose(last, total, atol=0)):
            return
        if terms >= _LEAST_TERMS and last > largest:
            telling.append(label)
    if telling:
        raise ValueError(
            f"X ends in a row of totals: in row {rows - 1}, column {telling[0]!r} and all other "
            "numbers are the sums of the rows above. Drop it from X and y."
        )
