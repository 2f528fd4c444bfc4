"""Pick the least values of each row of a block, without sorting the rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad import backend
from jaxgrad.modes.search.lanes import WIDTH
from jaxgrad.native import call_natively

# Values that their minimum stands in for.
GROUP = 16
# How many of its places a CPU's selection may fill with any values, so as to stop sooner.
_SLACK = 3
# An order among equal values, which nothing here needs, makes a GPU sort whole rows.
_ANY_ORDER: dict[str, Any] = {"is_stable": False} if jax.__version_info__ >= (0, 11) else {}

_State = tuple[Array, Array, Array]


def smallest(values: Array, count: int) -> tuple[Array, Array]:
    """Return `count` distinct indices for each row of float32 `values`, and a bound on the rest.

    No value left out is under the bound, which is about the `count`-th least.
    """
    points, width = values.shape
    if width < 2 * GROUP * count or width % (GROUP * WIDTH):
        if backend.default_device().platform == "cpu":
            return call_natively(partial(lax.map, partial(_by_halving, count=count)), values)
        least, indices = ranked(values, count)
        return indices, least[:, -1]
    # They all lie in the groups with the least minima, and minima cost less than selection.
    stride = width // GROUP
    groups, outside = smallest(values.reshape(points, GROUP, stride).min(axis=1), count)
    members = (groups[:, None] + stride * jnp.arange(GROUP)[:, None]).reshape(points, -1)
    places, inside = smallest(take(values, members), count)
    return take(members, places), jnp.minimum(outside, inside)


def ranked(values: Array, count: int) -> tuple[Array, Array]:
    """Return exactly the `count` least of each row in rising order, and their indices."""
    negated, indices = lax.top_k(-values, count, **_ANY_ORDER)
    return -negated, indices


def take(values: Array, indices: Array) -> Array:
    """Return `values[i, indices[i, j]]`."""
    return jnp.take_along_axis(values, indices, axis=1, mode="promise_in_bounds")


def _by_halving(row: Array, count: int) -> tuple[Array, Array]:
    """Bisect for a bound, then partition. A CPU's `top_k` keeps a heap, and takes far longer."""
    # Floats that are not negative order as their bits do.
    bits = lax.bitcast_convert_type(jnp.maximum(row, 0), jnp.int32)
    strips, zero = bits.reshape(-1, WIDTH), jnp.int32(0)

    def halve(state: _State) -> _State:
        low, under_low, high = state
        middle, start = high - (high - low >> 1), jnp.zeros(WIDTH, jnp.int32)
        counts, _ = lax.scan(lambda counts, strip: (counts + (strip < middle), None), start, strips)
        under = counts.sum(dtype=jnp.int32)
        return lax.cond(
            under <= count, lambda: (middle, under, high), lambda: (low, under_low, middle - 1)
        )

    def wanting(state: _State) -> Array:
        return (state[1] < count - _SLACK) & (state[0] < state[2])

    # The first strips alone hold `count` values, so the bound is no higher than their largest.
    high = strips[: count // WIDTH + 1].max()
    bound, _, _ = lax.while_loop(wanting, halve, (strips.min(), zero, high))

    # Values under the bound fill the order from its front, and the others from its back.
    def place(state: _State, value: Array) -> tuple[_State, None]:
        order, index, taken = state
        slot = jnp.where(value < bound, taken, len(row) - 1 - index + taken)
        order = lax.dynamic_update_index_in_dim(order, index, slot, 0, allow_negative_indices=False)
        return (order, index + 1, taken + (value < bound)), None

    (order, _, _), _ = lax.scan(place, (jnp.zeros_like(bits), zero, zero), bits, unroll=4)
    return order[:count], lax.bitcast_convert_type(bound, jnp.float32)
