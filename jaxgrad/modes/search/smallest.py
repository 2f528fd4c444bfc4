"""Pick the least values of each row of a block, without sorting the rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad.modes.search.lanes import WIDTH

# Values that their minimum stands in for.
GROUP = 16
# An order among equal values, which nothing here needs, makes a GPU sort whole rows.
_ANY_ORDER: dict[str, Any] = {"is_stable": False} if jax.__version_info__ >= (0, 11) else {}


def smallest(values: Array, count: int) -> tuple[Array, Array]:
    """Return `count` distinct indices for each row of float32 `values`, and a bound on the rest.

    No value left out is under the bound, which is the `count`-th least.
    """
    points, width = values.shape
    if width < 2 * GROUP * count or width % (GROUP * WIDTH):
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
