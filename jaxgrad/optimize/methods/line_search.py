"""Line search under the weak Wolfe conditions, as a state machine that takes one trial at a time.

With φ(t) = f(x + t d) along the direction d, a length t is accepted when

    φ(t) <= φ(0) + c₁ t φ'(0),    c₁ = 1e-4    (Armijo: sufficient decrease),
    φ'(t) >= c₂ φ'(0),            c₂ = 0.9     (curvature).

Where φ(t) and φ(0) differ only by rounding, the first becomes the approximate Wolfe condition
φ'(t) <= -0.8 φ'(0). A trial that is too short is extended by the secant of the slopes. One that is
too long closes a bracket, which shrinks by safeguarded cubic interpolation, or by bisection.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace, select

# The share of the first-order decrease that a step must deliver.
_ARMIJO = 1e-4
# A step is long enough once the slope has flattened to this share of the starting one.
_CURVATURE = 0.9
# On a parabola, a step that ends this steeply uphill has still lowered the value.
_OVERSHOOT = 0.8
# One trial changes the length at most tenfold, so this many cross any range of scales in use.
_MOST_TRIALS = 40
# A bracket this narrow, relative to its far end, holds a kink or only rounding noise.
_NARROWEST = 1e-2


class LineSearch(NamedTuple):
    """A search along one direction. Slopes are derivatives by the length."""

    length: Array  # Of the trial being evaluated.
    short: Array  # The longest trial known to be too short, or 0.
    short_value: Array
    short_slope: Array
    long: Array  # The shortest trial known to be too long, or infinity.
    trials: Array


def begin(value: Array, slope: Array) -> LineSearch:
    """Start from a point with this value and slope. The first trial has length 1."""
    xp = namespace(slope)
    zero = xp.zeros_like(slope)[()]  # In NumPy a scalar, which is quicker than an array.
    return LineSearch(zero + 1, zero, value.astype(slope.dtype), slope, zero + xp.inf, zero)


def advance(
    search: LineSearch,
    value0: Array,
    slope0: Array,
    value: Array,
    slope: Array,
    noise: Array,
    at_limit: Array,
) -> tuple[LineSearch, Array, Array]:
    """Judge the trial at `search.length`: return the next search, `accepted` and `failed`.

    `value0` and `slope0` are those at length 0. Values that differ by `noise` or less cannot be
    told apart, and then the slopes decide. A trial `at_limit` is never too short.
    """
    xp, length = namespace(slope), search.length
    finite = xp.isfinite(value) & xp.isfinite(slope)
    rise = value - value0
    blurred = abs(rise) <= noise
    lower = select(blurred, slope <= -_OVERSHOOT * slope0, rise <= _ARMIJO * length * slope0)
    lower &= finite & (slope0 < 0)
    # A return to the short end is the search's last resort.
    last_trial = (search.trials >= _MOST_TRIALS) | (length == search.short)
    accepted = lower & ((slope >= _CURVATURE * slope0) | at_limit | last_trial)
    if xp is np and accepted:  # An accepted trial needs no next one.
        return search, accepted, ~accepted

    short = select(lower, length, search.short)
    short_value = select(lower, value, search.short_value).astype(length.dtype)
    short_slope = select(lower, slope, search.short_slope)
    long = select(lower, search.long, length)

    share = _least_point(length - short, short_value, short_slope, value, slope, blurred)
    share = select(lower, 0.5, select(finite, share, 0.1))
    # Where the slope, taken as linear, would reach zero.
    growth = select(slope > slope0, _clip(slope0 / (slope0 - slope), 2, 10), 10)
    following = select(xp.isinf(long), length * growth, short + share * (long - short))

    exhausted = (search.trials + 1 >= _MOST_TRIALS) | (short > (1 - _NARROWEST) * long)
    gained = short_value < value0 - noise
    failed = ~accepted & (last_trial | (exhausted & ~gained) | ~(search.short_slope < 0))
    following = select(exhausted, short, following).astype(length.dtype)
    return (
        LineSearch(following, short, short_value, short_slope, long, search.trials + 1),
        accepted,
        failed,
    )


def _least_point(
    width: Array, value0: Array, slope0: Array, value: Array, slope: Array, blurred: Array
) -> Array:
    """Return where a cubic through both ends of a bracket is least, as a share of its width."""
    # In units of the starting slope, so that no square overflows.
    xp, end = namespace(slope), slope / -slope0
    mean = select(blurred, (end - 1) / 2, (value - value0) / (width * -slope0))
    bend = end - 1 - 3 * mean
    root = xp.sqrt(bend * bend + end)
    share = 1 - (end + root - bend) / (end + 1 + 2 * root)
    return select(xp.isfinite(share), _clip(share, 0.1, 0.7), 0.1)


def _clip(number: Array, low: float, high: float) -> Array:
    # NumPy's own takes ten times as long on a scalar.
    return select(number < low, low, select(number > high, high, number))
