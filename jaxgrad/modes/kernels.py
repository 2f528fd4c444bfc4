"""Kernels: how hard each reference row pulls a point. Distances here are all squared."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array


class Neighbours(Protocol):
    """What a kernel may ask a search about the reference rows around a point."""

    def nearest(self) -> Array:
        """Return the distance to the nearest row."""

    def kth(self, k: Array) -> tuple[Array, Array]:
        """Return the distance to the k-th nearest row, and the weight of each row tied there."""


class Window(NamedTuple):
    """A kernel placed on a point."""

    # From distances to weights.
    weigh: Callable[[Array], Array]
    # Rows beyond this have no weight to speak of, so a search may skip them.
    reach: Array
    # The k-th distance or the bandwidth: the size that the point's moves are judged against.
    radius: Array


class Knn(NamedTuple):
    """The k nearest rows pull equally; rows tied at the k-th distance share what is left."""

    k: Array

    def window(self, neighbours: Neighbours) -> Window:
        edge, share = neighbours.kth(self.k)

        def weigh(distances: Array) -> Array:
            return jnp.where(distances < edge, 1, jnp.where(distances == edge, share, 0))

        return Window(weigh, edge, edge)


class Flat(NamedTuple):
    """The rows within one bandwidth pull equally."""

    bandwidth: Array

    def window(self, neighbours: Neighbours) -> Window:
        radius = self.bandwidth * self.bandwidth
        return Window(lambda distances: (distances <= radius).astype(radius.dtype), radius, radius)


class Gaussian(NamedTuple):
    """exp(-u²/2), where u is distance over bandwidth."""

    bandwidth: Array
    # A row whose weight is exp(cutoff) times less than the nearest row's is left out.
    cutoff: Array

    def window(self, neighbours: Neighbours) -> Window:
        nearest, radius = neighbours.nearest(), self.bandwidth * self.bandwidth
        rate = 0.5 * math.log2(math.e) / radius

        # Relative to the nearest, or a point 15 bandwidths out underflows to 0/0 in float32.
        def weigh(distances: Array) -> Array:
            return jnp.exp2((nearest - distances) * rate)

        return Window(weigh, nearest + 2 * self.cutoff * radius, radius)


class Sigmoid(NamedTuple):
    """sech(u): a Gaussian's round top, with exponential tails."""

    bandwidth: Array
    cutoff: Array

    def window(self, neighbours: Neighbours) -> Window:
        nearest, rate = neighbours.nearest(), 1 / self.bandwidth
        root = jnp.sqrt(nearest)
        scale = jnp.exp(-2 * root * rate)

        def weigh(distances: Array) -> Array:
            decay = jnp.exp((root - jnp.sqrt(distances)) * rate)
            return decay / (1 + scale * decay * decay)

        margin = (self.cutoff + math.log(2)) * self.bandwidth
        reach = nearest + margin * (margin + 2 * root)
        return Window(weigh, reach, self.bandwidth * self.bandwidth)


# A user's function of u, entry by entry.
Profile = Callable[[Array], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Custom:
    """A user's function of u. Nothing is known of its tails, so every row is weighed."""

    bandwidth: Array
    profile: Profile  # Captured for one number, so that the values it closes over are operands.

    def window(self, neighbours: Neighbours) -> Window:
        # Beyond all data, and short of the padding rows.
        everything = jnp.full_like(self.bandwidth, jnp.finfo(jnp.float32).max)

        def weigh(distances: Array) -> Array:
            weights = jnp.vectorize(self.profile)(jnp.sqrt(distances) / self.bandwidth)
            # NaN reaches the result, where it is reported.
            weights = jnp.where(weights < 0, jnp.nan, weights).astype(distances.dtype)
            return jnp.where(distances <= everything, weights, 0)

        return Window(weigh, everything, self.bandwidth * self.bandwidth)


Kernel = Knn | Flat | Gaussian | Sigmoid | Custom
