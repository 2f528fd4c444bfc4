"""Selection by counting: the exact k-th distance of one point, with no sort and no neighbour list.

With N(t) the number of rows within the squared distance t, the answer is the least t with N(t) ≥ k.
Each scan counts N at one trial, and narrows a bracket [low, high] around that root:

    N(t) < k:   low rises to a bound on the nearest row beyond t.
    N(t) ≥ k:   each lane has kept the three largest distances that it counted. They are removed
                from the top down, which ends on the answer unless a lane runs out. Then high falls.

In d columns N grows about as t^(d/2), so the next trial is t ((k + 5) / N(t))ᵖ, with p = 2 / d at
first and doubled after each miss. A trial outside the bracket gives way to geometric bisection.
The first comes from the last step's radius, so one scan is often enough.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgrad.modes.search.lanes import Lanes

# Distances that each lane keeps. Three allow an excess of about twenty rows; more slow a scan.
_KEPT = 3
# Rows beyond k that a trial aims to hold: falling short costs a scan, and an excess only a peel.
_EXCESS = 5
# The most that a trial grows at once, lest it leap from a sparse region over a whole dense one.
_GROWTH = 4.0


class RangeCount(NamedTuple):
    """What each lane has seen of the distances up to a trial one."""

    counts: Array
    # The largest, in falling order; -1 where there are too few.
    kept: tuple[Array, ...]

    @classmethod
    def empty(cls, lanes: Lanes, trial: Array) -> "RangeCount":
        return cls(lanes.full(jnp.int32(0)), (lanes.full(jnp.full_like(trial, -1)),) * _KEPT)

    def add(self, distances: Array, trial: Array) -> "RangeCount":
        within = distances <= trial
        entering, kept = jnp.where(within, distances, -1), []
        for held in self.kept:
            kept.append(jnp.maximum(held, entering))
            entering = jnp.minimum(held, entering)
        return RangeCount(self.counts + within.astype(jnp.int32), tuple(kept))


class _Bracket(NamedTuple):
    """The k-th distance lies in [low, high]."""

    low: Array
    under_low: Array  # Rows nearer than `low`: fewer than k.
    high: Array
    up_to_high: Array  # Rows no farther than `high`: k or more.
    trial: Array
    power: Array  # How the trial is assumed to grow with the count.


def kth_distance(
    scan: Callable[[Array], tuple[RangeCount, Array]],
    lanes: Lanes,
    k: Array,
    known: tuple[Array, Array],
    columns: int,
) -> tuple[Array, Array]:
    """Return the k-th squared distance, and the share of weight for each row that lies at it.

    `scan(trial)` returns the count, and a bound past `trial` under which no further row lies.
    `known` is a guess: a squared distance, and about how many rows lie within it.
    """
    dtype = known[0].dtype

    def extrapolate(distance: Array, count: Array, power: Array) -> Array:
        ratio = (k + _EXCESS).astype(dtype) / jnp.maximum(count, 1).astype(dtype)
        return distance * jnp.exp2(power * jnp.log2(ratio))

    def narrow(bracket: _Bracket) -> _Bracket:
        counted, beyond = scan(bracket.trial)
        count = lanes.sum(counted.counts)
        bracket = lax.cond(
            count < k,
            lambda: bracket._replace(low=lanes.min(beyond), under_low=count),
            lambda: _peel(lanes, k, counted.kept, count, bracket),
        )
        low, high = bracket.low, bracket.high
        trial = jnp.maximum(extrapolate(bracket.trial, count, bracket.power), low)
        trial = jnp.where(count < k, jnp.minimum(trial, _GROWTH * low), trial)
        middle = jnp.maximum(jnp.sqrt(low) * jnp.sqrt(high), low)
        trial = jnp.where((low < trial) & (trial < high), trial, jnp.minimum(middle, _GROWTH * low))
        # Each miss doubles the power, so extrapolation soon gives way to bisection.
        return bracket._replace(trial=jnp.where(trial < high, trial, low), power=2 * bracket.power)

    zero, power = jnp.zeros((), dtype), jnp.full((), 2 / columns, dtype)
    start = _Bracket(zero, jnp.int32(0), zero + jnp.inf, k, extrapolate(*known, power), power)
    found = lax.while_loop(lambda bracket: bracket.low < bracket.high, narrow, start)
    tied = found.up_to_high - found.under_low
    return found.high, (k - found.under_low).astype(dtype) / tied.astype(dtype)


def _peel(
    lanes: Lanes, k: Array, kept: tuple[Array, ...], count: Array, bracket: _Bracket
) -> _Bracket:
    """Lower the bracket's top from a trial that held `count` rows, k or more."""
    # Above this, every distance that was counted was also kept.
    floor = lanes.max(kept[-1])

    def under(edge: Array, count: Array) -> Array:
        return count - lanes.sum(sum((held == edge).astype(jnp.int32) for held in kept))  # type: ignore

    def lower(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        edge, _, count = state
        below = kept[-1]
        for held in kept[-2::-1]:
            below = jnp.where(held < edge, held, below)
        edge = lanes.max(below)
        return edge, count, under(edge, count)

    top = lanes.max(kept[0])
    edge, up_to, nearer = lax.while_loop(
        lambda state: (state[0] > floor) & (state[2] >= k), lower, (top, count, under(top, count))
    )
    # With exactly k rows up to the edge, it does not matter how many of them lie on it.
    found = (edge > floor) | (up_to == k)
    return bracket._replace(
        low=jnp.where(found, edge, bracket.low),
        under_low=jnp.where(found, nearer, bracket.under_low),
        high=edge,
        up_to_high=up_to,
    )
