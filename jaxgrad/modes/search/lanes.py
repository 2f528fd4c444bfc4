"""Thirty-two SIMD lanes working on one point: a CPU's vector registers, or a GPU's warp.

The k-d tree's traversal is written once against `Lanes`. The GPU's form is in `warp_walk`.
"""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgrad.runtime.native import at

WIDTH = 32


class Lanes(Protocol):
    """Operations across lanes. Plain arithmetic acts on each lane by itself."""

    def full(self, value: Array) -> Array:
        """Give every lane the same number."""

    def load(self, array: Any, index: Array) -> list[Array]:
        """Return the rows of `array[index]`, for an array shaped (entries, rows, WIDTH)."""

    def once(self, values: Array) -> Array:
        """Return `values`, computed once however many results depend on them."""

    def sum(self, values: Array) -> Array: ...

    def max(self, values: Array) -> Array:
        """Return the largest value. Negative values need not be told apart."""

    def min(self, values: Array) -> Array:
        """Return the least value. None is negative."""

    def ballot(self, votes: Array) -> Array:
        """Return an int32 with one bit for each lane; lane 0 has the highest."""


class SimdLanes:
    """Lanes as arrays of `WIDTH` numbers."""

    def full(self, value: Array) -> Array:
        return jnp.full(WIDTH, value)

    def load(self, array: Array, index: Array) -> list[Array]:
        entry = at(array, index)
        return [entry[row] for row in range(len(entry))]

    def once(self, values: Array) -> Array:
        if jax.__version_info__ >= (0, 12):
            return values
        # Older XLA repeats the arithmetic for each result, unless a call stands in between.
        return set_xla_metadata(jax.jit(lambda values: values * 1)(values), inlineable="false")

    def sum(self, values: Array) -> Array:
        return values.sum(dtype=values.dtype)

    def max(self, values: Array) -> Array:
        return values.max()

    def min(self, values: Array) -> Array:
        return values.min()

    def ballot(self, votes: Array) -> Array:
        bits = (1 << np.arange(WIDTH, dtype=np.uint32)[::-1]).view(np.int32)
        return self.sum(jnp.where(votes, bits, 0))
