"""Set up a shift: the working units, and the kernel and tolerance that the reference implies."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxgrad.data.tables import Table
from jaxgrad.metrics.euclidean import scale_exponent
from jaxgrad.modes import kernels
from jaxgrad.modes.arguments import Options
from jaxgrad.modes.arrays import host_or_device
from jaxgrad.modes.chunks import Plan, climb_all
from jaxgrad.modes.loop import Tolerance
from jaxgrad.modes.search.choice import prepare

# The automatic k grows as the root of the row count: more smooths noise, less keeps thin shapes.
_K_PER_ROOT, _LEAST_K = 0.6, 3
# It stops here, so that a group of a few dozen rows keeps its mode in large data.
_LARGEST_K = 50
# Default tolerances, as shares of the window's radius. Under a sharp window a point arrives
# exactly, and the tolerance only has to exceed rounding; under a smooth one it creeps for ever.
_SHARP_TOL, _SMOOTH_TOL = 1e-5, 1e-3
# A move of this many roundings of the radius cannot be told from none.
_NOISE = 16
# All that a smooth kernel leaves out weighs less than this many roundings of the total.
_LEFT_OUT = 100
# float32 data beyond this may hold a fill value, such as 1e37, that dwarfs the other distances.
_LARGEST_SINGLE = 2.0**60


class Units(NamedTuple):
    """The type that a shift computes in, and the power of two that its data is scaled by."""

    dtype: np.dtype
    exponent: int

    @classmethod
    def of(cls, *tables: Table, widen: bool) -> "Units":
        largest = max(float(_largest(table)) for table in tables)
        narrow = largest < _LARGEST_SINGLE and all(table.dtype == np.float32 for table in tables)
        dtype: np.dtype[Any] = np.dtype(np.float32 if narrow and not widen else np.float64)
        return cls(dtype, min(scale_exponent(largest), np.finfo(dtype).maxexp - 4))

    def scaled(self, table: Table) -> Table:
        return table.astype(self.dtype, copy=False) * self.dtype.type(2.0**self.exponent)

    def restored(self, table: Table) -> Table:
        return table * self.dtype.type(2.0**-self.exponent)

    def length(self, value: float) -> Any:
        """Return a length in working units, held to where its square is a float32."""
        return self.dtype.type(min(value * 2.0**self.exponent, 2.0**60))


@host_or_device()
def _largest(table: Table) -> Any:
    return table.__array_namespace__().maximum(table.max(), -table.min())


def default_k(rows: int) -> int:
    """Return the k used when none is given."""
    return min(max(math.ceil(_K_PER_ROOT * math.sqrt(rows)), _LEAST_K), _LARGEST_K, rows)


def make_kernel(
    options: Options, reference: Table, weights: np.ndarray | None, units: Units
) -> kernels.Kernel:
    """Return the kernel for a scaled `reference`."""
    k = options.k or default_k(len(reference))
    if options.kernel == "knn":
        return kernels.Knn(np.int32(k))  # type: ignore
    given = options.bandwidth
    length = typical_radius(reference, k) if given is None else units.length(given)
    bandwidth = units.dtype.type(max(length, 4 * math.sqrt(np.finfo(units.dtype).tiny)))
    if isinstance(options.kernel, kernels.Profile):
        return kernels.Custom(bandwidth, options.kernel)
    if options.kernel == "flat":
        return kernels.Flat(bandwidth)
    # At worst the nearest row is the lightest, and all the others lie just past the cutoff.
    mass = math.log(len(reference))
    if weights is not None:
        mass -= math.log(weights[weights > 0].min())
    cutoff = units.dtype.type(mass - math.log(_LEFT_OUT * np.finfo(units.dtype).eps))
    return (kernels.Gaussian if options.kernel == "gaussian" else kernels.Sigmoid)(
        bandwidth, cutoff
    )


def make_tolerance(options: Options, units: Units) -> Tolerance:
    """Return the stop rule. The default follows each point's own window, dense or sparse."""
    if options.tol is None:
        relative = _SHARP_TOL if options.kernel in ("knn", "flat") else _SMOOTH_TOL
    else:
        relative = _NOISE * float(np.finfo(units.dtype).eps)
    return Tolerance(units.length(options.tol or 0), units.dtype.type(relative))


def typical_radius(reference: Table, k: int) -> float:
    """Return the median distance from a reference row to its k-th nearest, leaving out zeros."""
    zero, tried = reference.dtype.type(0), k
    while True:
        kernel = kernels.Knn(np.int32(tried))  # type: ignore
        search, order = prepare(reference, None, kernel)
        climb, _ = climb_all(reference, order, search, kernel, Plan(Tolerance(zero, zero), 1))
        radii = np.sqrt(np.asarray(climb.radius))
        if radii.any():
            return float(np.median(radii[radii > 0])) * k / tried
        if tried == len(reference):
            return 2.0**60  # All rows are equal, and any bandwidth gives the same mean.
        # Every row has k copies. Look further, and take a share of that distance.
        tried = min(8 * tried, len(reference))
