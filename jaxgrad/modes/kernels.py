"""Kernels: the weight K of a reference row at distance d from a point, with u = d / bandwidth.

    kernel     K                      a Euclidean shift climbs the density of
    gaussian   exp(-u²/2)             the same Gaussian
    flat       1 if u ≤ 1             Epanechnikov's kernel, max(1 - u², 0)
    sigmoid    sech(u)                the kernel ∫ t sech(t) dt, from u to ∞
    knn        1 for the k nearest    (none)

Under knn with equal weights, m(x) = -∇r²(x) / 2, where r² is the mean squared distance to the k
nearest rows. So it descends r, which is the distance to the empirical measure.

A constant factor in K cancels in the average. Distances in the code are all squared, and a kernel
computes in the library of the arrays that it is given, JAX or NumPy.
"""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgrad.metrics.sphere import Sphere
from jaxgrad.metrics.tiles import map_rows

# Entries of a NumPy array that a user's function is given at once.
_BATCH = 1 << 15


class NearestQuery(Protocol):
    """What a kernel with a bandwidth may ask a search about the reference rows around a point."""

    def nearest(self) -> Array:
        """Return the distance to the nearest row."""


class NeighbourQuery(NearestQuery, Protocol):
    """What any kernel may ask."""

    def kth(self, k: Array) -> tuple[Array, Array]:
        """Return the distance to the k-th nearest row, and the weight of each row tied there."""


class Window(NamedTuple):
    """A kernel placed on a point."""

    # From distances to weights.
    weigh: Callable[[Array], Array]
    # The radius of its support, or of its truncation: a search may skip the rows beyond.
    reach: Array
    # The k-th distance or the bandwidth: the size that the point's moves are judged against.
    radius: Array


class KnnKernel(NamedTuple):
    """K = 1 if d < dₖ, and (k - #{d < dₖ}) / #{d = dₖ} if d = dₖ, the k-th least distance.

    So the weights sum to k whatever the ties, and do not depend on the order of the rows.
    """

    k: Array

    def window(self, neighbours: NeighbourQuery) -> Window:
        edge, share = neighbours.kth(self.k)

        def weigh(distances: Array) -> Array:
            xp = _library(distances)
            return xp.where(distances < edge, 1, xp.where(distances == edge, share, 0))

        return Window(weigh, edge, edge)


class FlatKernel(NamedTuple):
    """K = 1 if d ≤ h, the bandwidth."""

    bandwidth: Array

    def window(self, neighbours: NearestQuery) -> Window:
        radius = self.bandwidth * self.bandwidth
        return Window(lambda distances: (distances <= radius).astype(radius.dtype), radius, radius)


class GaussianKernel(NamedTuple):
    """K = exp(-(u² - u₁²) / 2), where u₁ is the nearest row's, for u² ≤ u₁² + 2 cutoff."""

    bandwidth: Array
    # A row whose weight is exp(cutoff) times less than the nearest row's is left out.
    cutoff: Array

    def window(self, neighbours: NearestQuery) -> Window:
        nearest, radius = neighbours.nearest(), self.bandwidth * self.bandwidth
        rate = 0.5 * math.log2(math.e) / radius

        # Relative to the nearest, or a point 15 bandwidths out underflows to 0/0 in float32.
        def weigh(distances: Array) -> Array:
            return _library(distances).exp2((nearest - distances) * rate)

        return Window(weigh, nearest + 2 * self.cutoff * radius, radius)


class SigmoidKernel(NamedTuple):
    """K = exp(u₁ - u) / (1 + exp(-2u)) ∝ sech(u), where u₁ is the nearest row's.

    It has a Gaussian's round top and exponential tails. Since sech(u) / sech(u₁) ≤ 2 exp(u₁ - u),
    a search may stop at u = u₁ + cutoff + log 2.
    """

    bandwidth: Array
    cutoff: Array

    def window(self, neighbours: NearestQuery) -> Window:
        nearest, rate = neighbours.nearest(), 1 / self.bandwidth
        xp = _library(nearest)
        root = xp.sqrt(nearest)
        scale = xp.exp(-2 * root * rate)

        def weigh(distances: Array) -> Array:
            decay = xp.exp((root - xp.sqrt(distances)) * rate)
            return decay / (1 + scale * decay * decay)

        margin = (self.cutoff + math.log(2)) * self.bandwidth
        reach = nearest + margin * (margin + 2 * root)
        return Window(weigh, reach, self.bandwidth * self.bandwidth)


# A user's function of u, entry by entry.
Profile = Callable[[Array], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CustomKernel:
    """A user's function of u. Nothing is known of its tails, so every row is weighed."""

    bandwidth: Array
    profile: Profile  # Captured for one number, so that the values it closes over are operands.

    def window(self, neighbours: NearestQuery) -> Window:
        # Beyond all data, and short of the padding rows.
        everything = _library(self.bandwidth).full_like(self.bandwidth, np.finfo(np.float32).max)

        def weigh(distances: Array) -> Array:
            xp = _library(distances)
            u = xp.sqrt(distances) / self.bandwidth
            if xp is np:
                weights = map_rows(self.profile, _BATCH, u.ravel()).reshape(u.shape)
            else:
                weights = jnp.vectorize(self.profile)(u)
            # NaN reaches the result, where it is reported.
            weights = xp.where(weights < 0, xp.nan, weights).astype(distances.dtype)
            return xp.where(distances <= everything, weights, 0)

        return Window(weigh, everything, self.bandwidth * self.bandwidth)


class SphericalKernel(NamedTuple):
    """A kernel with a bandwidth in a sphere's own distance, for a search that measures chords."""

    kernel: FlatKernel | GaussianKernel | SigmoidKernel | CustomKernel
    sphere: Sphere
    unit: Array  # The sphere's radius, in working units.

    def window(self, neighbours: NearestQuery) -> Window:
        inner = self.kernel.window(_ArcQuery(neighbours, self._arcs))
        # A little beyond, so that it is the kernel that decides on a row at the edge.
        reach = self._chords(inner.reach) * (1 + 2.0**-10)
        return Window(
            lambda chords: inner.weigh(self._arcs(chords)), reach, self._chords(inner.radius)
        )

    def _arcs(self, chords: Array) -> Array:
        lengths = jnp.sqrt(chords) / self.unit
        # Padding rows lie far off the sphere, and must stay out of every window.
        return jnp.where(
            lengths < 4, jnp.square(self.sphere.distance(lengths) * self.unit), jnp.inf
        )

    def _chords(self, arcs: Array) -> Array:
        return jnp.square(self.sphere.chord(jnp.sqrt(arcs) / self.unit) * self.unit)


class _ArcQuery(NamedTuple):
    """Neighbours whose chords are converted by a function that keeps their order."""

    chords: NearestQuery
    convert: Callable[[Array], Array]

    def nearest(self) -> Array:
        return self.convert(self.chords.nearest())


Kernel = KnnKernel | FlatKernel | GaussianKernel | SigmoidKernel | CustomKernel | SphericalKernel


def _library(array: ArrayLike) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else jnp
