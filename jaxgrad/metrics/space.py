"""What mode shift asks of a metric, and the limits on size that all metrics share.

A `Space` reads a user's data as rows. Its `Geometry` measures distances and takes averages.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxgrad.data.validation import Table

# No one table that a shift builds may be larger. It is fixed, so a call that works is portable.
MOST_BYTES = 4 << 30
# Its square, summed over columns, stays within float64.
_LARGEST_VALUE = 1e150
# Shares of a window's weight that differ by less than this are equal but for rounding.
TIED = 1e-12

# Measured: a k-d tree pays in this many columns. In j more, it pays from 4ʲ times these rows.
_TREE_COLUMNS, _TREE_ROWS = 4, 1024


class Data(NamedTuple):
    """A user's points as an array of rows, and the ways back from such rows."""

    rows: Table
    # Of one point, as far as all points must agree on it.
    shape: tuple[int, ...]
    # The float type in which to report lengths.
    precision: np.dtype
    as_given: Callable[[Any], Any]
    # None unless the points are numbers of one shape.
    as_array: Callable[[Any], Any] | None


class Chart(NamedTuple):
    """Rows as points under Minkowski's distance of this `power`."""

    place: Callable[[np.ndarray], np.ndarray]
    power: int
    # The axes of each category. Its levels lie on one each, equally far from the origin.
    categories: tuple[slice, ...] = ()


EUCLIDEAN = Chart(np.asarray, 2)


class Geometry(NamedTuple):
    """A metric at work on one reference. Arrays are NumPy's, and lengths float64."""

    # From each of some points to each of some rows.
    distances: Callable[[np.ndarray, np.ndarray], np.ndarray]
    # From each of some points to the one at the same place in a second array.
    paired: Callable[[np.ndarray, np.ndarray], np.ndarray]
    # `average(points, members, weights)` moves each point to the average of its own reference rows.
    # `members` and `weights` are shaped (points, window). Weights sum to 1, and some may be 0.
    average: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    # About how many arithmetic operations one distance takes.
    cost: int
    # The most threads that may use it at once, if there is a limit.
    threads: int | None = None
    # The least default tolerance, as a share of the window's radius, for an average that is slow.
    tolerance: float = 0.0
    # An isometric one, if a search through it beats measuring every pair. `paired` must broadcast.
    chart: Chart | None = None
    # One that keeps the order of the distances, in which `ModeShift` looks for valleys.
    embedding: Chart | None = None


class Space(Protocol):
    """A metric with what it learnt from the reference. A fitted model pickles it."""

    def read(self, name: str, given: Any) -> Data:
        """Check the argument `name`, and return its points."""

    def geometry(self, reference: np.ndarray) -> Geometry:
        """Return the metric's operations on the host."""


def suits_tree(rows: int, columns: int, *, has_products: bool = True) -> bool:
    """Whether a k-d tree finds neighbours sooner than a look at every pair.

    Without matrix products that look is slower, and a tree pays in twice the columns.
    """
    extra = (columns if has_products else -(-columns // 2)) - _TREE_COLUMNS
    return extra <= 0 or rows >= _TREE_ROWS * 4**extra


def check_size(size: int, need: str, cure: str) -> None:
    """Refuse work that needs a table of `size` bytes, if that is too large."""
    if size > MOST_BYTES:
        raise ValueError(
            f"{need} would take {size / 2**30:,.1f} GiB, and the limit is {MOST_BYTES >> 30} GiB. "
            f"{cure}"
        )


def check_magnitude(name: str, largest: float) -> None:
    """Refuse values so large that their squares would overflow."""
    if largest > _LARGEST_VALUE:
        raise ValueError(
            f"{name} has a value of size {largest:.3g}, beside which other distances would "
            "vanish. Drop the rows with such fill values, or rescale the data."
        )


def check_shape(name: str, shape: tuple[int, ...], reference: tuple[int, ...]) -> None:
    """Refuse points that are shaped otherwise than the reference's."""
    if shape != reference:
        ours, theirs = (" × ".join(map(str, each)) or "no" for each in (shape, reference))
        raise ValueError(
            f"{name} has {ours} columns and reference has {theirs}. Give both the same columns."
        )
