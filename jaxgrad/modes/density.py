"""The density to climb: what a driver offers, its working units, and the defaults that rows imply.

For n reference rows,

    k = ⌈0.6 √n⌉, held within 3 to 50 and to at most n,
    bandwidth = rₖ, the median over rows of the distance to the k-th nearest.

In d dimensions a smooth kernel's weight lies about √d bandwidths out, and would reach across to
other clusters. So for the Gaussian, and at half the width for sech,

    bandwidth = rₖ / √(d / 4),    with d / 4 held within 1 to log(k n),

where d is the intrinsic dimension that the growth from the (k/2)-th distance to the k-th implies.
At any less, a row would outweigh the √(k n) or so rows of its cluster, and not move.

A smooth kernel is truncated where it has fallen to exp(-cutoff) of the nearest row's value, with

    cutoff = log(n / w) - log(100 ε),

where w is the least positive weight (the largest is 1) and ε the machine epsilon. All the rows
that are left out then weigh under 100 ε of the total.
"""

import math
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxgrad.data.validation import Table
from jaxgrad.metrics.euclidean import scale_exponent
from jaxgrad.metrics.space import check_magnitude
from jaxgrad.modes import kernels
from jaxgrad.modes.arguments import Options
from jaxgrad.modes.loop import ShiftState, ShiftTolerance
from jaxgrad.modes.search.indexes import NeighbourIndex
from jaxgrad.runtime.capture import capture
from jaxgrad.runtime.programs import host_or_device

# The automatic k grows as the root of the row count: more smooths noise, less keeps thin shapes.
_K_PER_ROOT, _LEAST_K = 0.6, 3
# It stops here, so that a group of a few dozen rows keeps its mode in large data.
_LARGEST_K = 50
# Up to this many dimensions, the k-th distance is itself a good bandwidth.
_FEW_DIMENSIONS = 4
# Default tolerances, as shares of the window's radius. Under knn and flat a point arrives in
# finitely many steps, so the tolerance need only exceed rounding. The others converge linearly.
_SHARP_TOL, SMOOTH_TOL = 1e-5, 1e-3
# A move of this many roundings of the radius cannot be told from none.
_NOISE = 16
# All that a smooth kernel leaves out weighs less than this many roundings of the total.
_TRUNCATION = 100
# float32 data beyond this may hold a fill value, such as 1e37, that dwarfs the other distances.
_LARGEST_SINGLE = 2.0**60


class Density(Protocol):
    """A reference under a metric. Rows are as its space reads them, and lengths are the user's."""

    @property
    def reference(self) -> Table: ...

    def climb(
        self, points: Table, weights: np.ndarray | None, options: Options
    ) -> tuple[ShiftState, Table | None]:
        """Return where `points` end, with radii no longer squared; and their trace, if wanted."""

    def index_of(self, rows: np.ndarray) -> NeighbourIndex:
        """Return an index of `rows` under the same metric. On a sphere it measures chords."""

    def radii(self, k: int) -> np.ndarray:
        """Return the distance from each reference row to its k-th nearest."""

    def without_copies(self) -> "Density":
        """Return the density of rows that all lie some distance apart."""


class WorkingUnits(NamedTuple):
    """The type that a shift computes in, and the power of two that its data is scaled by."""

    dtype: np.dtype
    exponent: int

    @classmethod
    def of(cls, *tables: Table, widen: bool) -> "WorkingUnits":
        largest = max(float(_largest(table)) for table in tables)
        check_magnitude("points or reference", largest)
        narrow = largest < _LARGEST_SINGLE and all(table.dtype == np.float32 for table in tables)
        dtype: np.dtype[np.floating] = np.dtype(np.float32 if narrow and not widen else np.float64)
        return cls(dtype, min(scale_exponent(largest), np.finfo(dtype).maxexp - 4))

    def scaled(self, table: Table) -> Table:
        return table.astype(self.dtype, copy=False) * self.dtype.type(2.0**self.exponent)

    def restored(self, table: Table) -> Table:
        return table * self.dtype.type(2.0**-self.exponent)

    def length(self, value: float) -> Any:
        """Return a length in working units, held to where its square is a float32."""
        return self.dtype.type(min(value * 2.0**self.exponent, _LARGEST_SINGLE))


@host_or_device()
def _largest(table: Table) -> Table:
    return table.__array_namespace__().maximum(table.max(), -table.min())


def default_k(rows: int) -> int:
    """Return the k used when none is given."""
    return min(max(math.ceil(_K_PER_ROOT * math.sqrt(rows)), _LEAST_K), _LARGEST_K, rows)


def make_kernel(
    options: Options, density: Density, weights: np.ndarray | None, units: WorkingUnits
) -> kernels.Kernel:
    """Return the kernel, with its lengths in working units."""
    rows = len(density.reference)
    k = min(options.k or default_k(rows), rows)
    if options.kernel == "knn":
        return kernels.KnnKernel(np.int32(k))  # type: ignore
    length = units.length(options.bandwidth or default_bandwidth(options.kernel, density, k))
    bandwidth = units.dtype.type(max(length, 4 * math.sqrt(np.finfo(units.dtype).tiny)))
    if callable(options.kernel):
        profile, _ = capture(options.kernel, jax.ShapeDtypeStruct((), units.dtype))
        return kernels.CustomKernel(bandwidth, profile)
    if options.kernel == "flat":
        return kernels.FlatKernel(bandwidth)
    # At worst the nearest row is the lightest, and all the others lie just past the cutoff.
    mass = math.log(rows)
    if weights is not None:
        mass -= math.log(weights[weights > 0].min())
    cutoff = units.dtype.type(mass - math.log(_TRUNCATION * np.finfo(units.dtype).eps))
    return (kernels.GaussianKernel if options.kernel == "gaussian" else kernels.SigmoidKernel)(
        bandwidth, cutoff
    )


def make_tolerance(options: Options, units: WorkingUnits, least: float = 0) -> ShiftTolerance:
    """Return the stop rule. The default follows each point's own window, dense or sparse."""
    if options.tol is None:
        relative = max(_SHARP_TOL if options.kernel in ("knn", "flat") else SMOOTH_TOL, least)
    else:
        relative = _NOISE * float(np.finfo(units.dtype).eps)
    return ShiftTolerance(units.length(options.tol or 0), units.dtype.type(relative))


def default_bandwidth(kernel: str | kernels.Profile, density: Density, k: int) -> float:
    """Return the bandwidth that spans about `k` rows."""
    radius = _typical_radius(density, k)
    if kernel not in ("gaussian", "sigmoid"):
        return radius
    # A row is its own nearest, so these are the distances to the (k - 1)-th and `half`-th others.
    if (half := (k - 1) // 2) and (inner := float(np.median(density.radii(half + 1)))):
        growth = math.log(radius / inner) / math.log((k - 1) / half)
        least = 1 / math.log(k * len(density.reference))
        radius *= math.sqrt(min(max(_FEW_DIMENSIONS * growth, least), 1))
    # sech is about twice as wide as a Gaussian of the same bandwidth.
    return radius / (2 if kernel == "sigmoid" else 1)


def _typical_radius(density: Density, k: int) -> float:
    """Return the median distance from a reference row to its k-th nearest, if that is not zero."""
    if radius := float(np.median(density.radii(k))):
        return radius
    # Most rows have k copies. Among the distinct rows, k of the original ones are far fewer.
    distinct = density.without_copies()
    count = len(distinct.reference)
    rows = k * count / len(density.reference)
    radius = float(np.median(distinct.radii(min(math.ceil(rows) + 1, count))))
    return radius * min(rows, 1) or 1.0  # If all rows are equal, any bandwidth will do.
