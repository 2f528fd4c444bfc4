"""Measure how far a point is from stationary, by probing the gradient around it.

A small gradient proves nothing, and neither does a small step: both occur on the floor of a narrow
valley, far from its lowest point. So the Newton step is worked out by conjugate gradients, and each
product with the Hessian is the change of gradient over one probe, as long as the tolerance. Probes
are ordinary evaluations, so this compiles nothing more and needs no second derivative.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Point, select

# Probing ends once it explains all but this share of the gradient. A valley can hide in the rest.
_UNEXPLAINED = 1e-3
# Rounding noise, in units of the last digit. More accepts noisier objectives, and flatter valleys.
_NOISE_ULPS = 4
# The factor that the scale changes by when a probe meets NaN, or is too short to feel anything.
_RESIZE = 32
# A coordinate is on a plateau unless some probe changes its slope by this share of itself.
_RESPONSE = 1 / 8


class Probing(NamedTuple):
    """Lengths are in units of `scale`, and changes of the objective in units of `unit`."""

    scale: Array
    unit: Array
    residual: Array  # The downhill gradient that `step` leaves unexplained.
    step: Array
    inert: Array  # The sign of the way down, for each coordinate that has not yet responded.
    gain: Array  # The decrease that `step` promises.
    stiffness: Array  # The largest curvature met.
    made: Array
    closing: Array  # Whether the step was short, and only the inert coordinates are in doubt.


class Verdict(NamedTuple):
    reached: Array
    stationary: Array


def tolerance(x: Array) -> float:
    """Return the distance from a stationary point that counts as none, relative to the scale."""
    return float(jnp.finfo(x.dtype).eps) ** 0.5


def begin(region: Region, point: Point, scale: Array) -> Probing:
    """Return the state before any probe. The first goes along its `residual`."""
    grad = region.steepest(point.x, point.evaluation.grad)
    unit = largest(scale * grad)
    zero, none, no = jnp.zeros_like(unit), jnp.int32(0), jnp.bool_(False)
    residual, step = -scale * grad / unit, jnp.zeros_like(scale)
    return Probing(scale, unit, residual, step, -jnp.sign(grad), zero, zero, none, no)


def place(region: Region, point: Point, scale: Array, direction: Array) -> Array:
    """Return the probe that lies one tolerance from `point` along `direction`."""
    offset = tolerance(point.x) * scale * (direction / largest(direction))
    grad = region.steepest(point.x, point.evaluation.grad)
    return region.confine(point.x + jnp.where(jnp.isfinite(offset), offset, 0), point.x, grad)


def advance(
    region: Region, point: Point, state: Probing, probe: Point, most: Array
) -> tuple[Probing, Array, Verdict]:
    """Take in one of at `most` probes; return the state, the next direction and the verdict."""
    scale, grad = state.scale, region.steepest(point.x, point.evaluation.grad)
    change = jnp.where(region.free(point.x, grad), probe.evaluation.grad - point.evaluation.grad, 0)
    # The offset that rounding and edges left, which may not be the one that was asked for.
    offset = jnp.where(scale > 0, (probe.x - point.x) / scale, 0)
    after, direction, (ended, short) = _conjugate(
        state, offset, scale * change / state.unit, point.evaluation.value
    )
    ended |= after.made >= most

    # A coordinate too weak to show in the step may still be far from its place, as on the flat
    # tail of an exponential. Those that no probe has stirred get a last one of their own.
    inert = jnp.where(jnp.abs(change) >= _RESPONSE * jnp.abs(grad), 0, state.inert)
    short = jnp.where(state.closing, True, short)
    closing = ended & short & inert.any() & ~state.closing
    after = after._replace(
        step=jnp.where(state.closing, inert * _radius(scale), after.step),
        inert=inert,
        closing=closing,
    )
    direction = jnp.where(closing, inert, direction)

    broken = ~(jnp.isfinite(change).all() & jnp.isfinite(probe.evaluation.value))
    grown = jnp.maximum(scale, jnp.minimum(scale * _RESIZE, 1))
    numb = (after.stiffness == 0) & (grown > scale).any()
    again = (broken | numb) & (after.made < most)
    fresh = begin(region, point, jnp.where(broken, scale / _RESIZE, grown))
    after, direction = select(
        again, (fresh._replace(made=after.made), fresh.residual), (after, direction)
    )
    reached = (ended | state.closing) & ~closing & ~again
    return after, direction, Verdict(reached, short & ~inert.any() & ~broken)


def _conjugate(
    state: Probing, offset: Array, change: Array, value: Array
) -> tuple[Probing, Array, Verdict]:
    """Make one iteration of conjugate gradients, which ends at the radius or with no curvature."""
    slope, curvature, length = dot(state.residual, offset), dot(change, offset), largest(offset)
    near, radius = tolerance(offset), _radius(offset)
    curved = (curvature > 0) & (largest(state.step + slope / curvature * offset) <= radius)
    multiple = jnp.where(curved, slope / curvature, jnp.where(length > 0, radius / length, 0))
    after = state._replace(
        residual=state.residual - multiple * change,
        step=state.step + multiple * offset,
        gain=state.gain + multiple * slope / 2,
        stiffness=jnp.fmax(state.stiffness, largest(change) / length),
        made=state.made + 1,
    )
    direction = after.residual - dot(after.residual, change) / curvature * offset

    # Rounding can keep any method further off than the tolerance. That is still a solution if the
    # value could not show the gain, and if the slope along a flat direction is only noise.
    noise = _NOISE_ULPS * near**2
    unseen = after.gain <= noise * (jnp.abs(value) / state.unit + near**2 * after.stiffness)
    level = largest(state.residual) <= noise * after.stiffness
    short = (curved & (largest(after.step) <= near)) | (unseen & (curved | level))
    return after, direction, Verdict(~curved | (largest(after.residual) <= _UNEXPLAINED), short)


def _radius(x: Array) -> float:
    """Return the length beyond which a step is plainly not short, and is left to the method."""
    return tolerance(x) ** 0.5
