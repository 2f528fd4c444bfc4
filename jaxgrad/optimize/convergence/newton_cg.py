"""Finite-difference Newton-CG: measure how far a point is from stationary.

A small gradient proves nothing, and neither does a small step: both occur on the floor of a narrow
valley, far from its lowest point. So Newton's step, H s = -g, is worked out by conjugate gradients.
Each product is a difference of gradients over one probe v, as long as the tolerance:

    H v ≈ g(x + v) - g(x).

Probes are ordinary evaluations, so this needs no second derivative, and sees kinks too.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.convergence.scales import tolerance
from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Point

# Probing ends once it explains all but this share of the gradient. A valley can hide in the rest,
# so while that is steep for the size of the value, probing goes on toward the second share.
_UNEXPLAINED = 1e-3
_FINEST = 1e-5
# Rounding noise, in units of the last digit. More accepts noisier objectives, and flatter valleys.
_NOISE_ULPS = 4
# The factor that the scale changes by when a probe meets NaN, or is too short to feel anything.
_RESIZE = 32
# A coordinate is on a plateau unless some probe changes its slope by this share of itself.
_RESPONSE = 1 / 8
# A value is on its way to zero if one step promises to take this share of it.
_VANISHING = 1 / 4


class NewtonCgState(NamedTuple):
    """Lengths are in units of `scale`, and changes of the objective in units of `unit`."""

    scale: Array
    unit: Array
    direction: Array  # Of the next probe.
    residual: Array  # The downhill gradient that `step` leaves unexplained.
    step: Array
    inert: Array  # The sign of the way down, for each coordinate that has not yet responded.
    gain: Array  # The decrease that `step` promises.
    stiffness: Array  # The largest curvature met.
    roughness: Array  # The same in units of `x` itself, which tells what rounding `x` does.
    made: Array
    most: Array
    phase: Array
    is_final: Array  # Whether the method can do no better, or need not.

    @property
    def ended(self) -> Array:
        return self.phase >= _PASSED

    @property
    def stationary(self) -> Array:
        return self.phase == _PASSED


# While closing, the step is known to be short, and only the inert coordinates are in doubt.
_SOLVING, _CLOSING, _PASSED, _FAILED = map(np.int32, range(4))


def begin(
    region: Region, point: Point, scale: Array, most: Array, is_final: Array
) -> NewtonCgState:
    """Return the state before the first of at `most` probes."""
    grad = region.projected_gradient(point.x, point.evaluation.grad)
    unit = largest(scale * grad)
    down, step = -scale * grad / unit, jnp.zeros_like(scale)
    zero = jnp.zeros_like(unit)
    phase = jnp.where(most == 0, _FAILED, jnp.where(largest(grad) == 0, _PASSED, _SOLVING))
    inert = -jnp.sign(grad)
    return NewtonCgState(
        scale, unit, down, down, step, inert, zero, zero, zero, 0 * most, most, phase, is_final
    )


def place(region: Region, point: Point, state: NewtonCgState) -> Array:
    """Return the next probe, which lies one tolerance from `point`."""
    offset = tolerance(point.x) * state.scale * (state.direction / largest(state.direction))
    grad = region.projected_gradient(point.x, point.evaluation.grad)
    return region.confine(point.x + jnp.where(jnp.isfinite(offset), offset, 0), point.x, grad)


def advance(region: Region, point: Point, state: NewtonCgState, probe: Point) -> NewtonCgState:
    """Take in one probe."""
    scale, grad = state.scale, region.projected_gradient(point.x, point.evaluation.grad)
    change = jnp.where(region.free(point.x, grad), probe.evaluation.grad - point.evaluation.grad, 0)
    # The offset that rounding and edges left, which may not be the one that was asked for.
    offset = jnp.where(scale > 0, (probe.x - point.x) / scale, 0)
    # A coordinate that is tiny beside its scale may be very stiff, but its rounding is tiny too.
    length = largest(offset)
    roughness = largest(point.x * change) / state.unit / length
    roughness *= largest(jnp.where(scale > 0, point.x / scale, 0) * offset) / length
    after, ended, short = _conjugate(
        state._replace(roughness=jnp.fmax(state.roughness, roughness)),
        offset,
        scale * change / state.unit,
        point.evaluation.value,
    )
    spent = after.made >= state.most

    # A coordinate too weak to show in the step may still be far from its place, as on the flat
    # tail of an exponential. Those that no probe has stirred get a last one of their own.
    inert = jnp.where(jnp.abs(change) >= _RESPONSE * jnp.abs(grad), 0, state.inert)
    closed, doubted = state.phase == _CLOSING, largest(inert) > 0
    phase = jnp.where(short, jnp.where(doubted, _CLOSING, _PASSED), _FAILED)
    phase = jnp.where(ended | spent, phase, _SOLVING)
    phase = jnp.where(closed, jnp.where(doubted, _FAILED, _PASSED), phase)

    broken = ~jnp.isfinite(after.stiffness + probe.evaluation.value)
    numb = (after.stiffness == 0) & (largest(scale) * _RESIZE < 1)
    again = (broken | numb) & ~spent
    phase = jnp.where(again, _SOLVING, jnp.where(broken, _FAILED, phase))
    # A change of scale by one factor leaves the first residual as it was.
    factor = jnp.where(again, jnp.where(broken, 1 / _RESIZE, _RESIZE), 1).astype(scale.dtype)
    down = -scale * grad / state.unit
    return after._replace(
        scale=scale * factor,
        unit=state.unit * factor,
        direction=jnp.where(again, down, jnp.where(phase == _CLOSING, inert, after.direction)),
        residual=jnp.where(again, down, after.residual),
        step=jnp.where(again | broken, 0, jnp.where(closed, inert * _radius(scale), after.step)),
        inert=inert,
        gain=jnp.where(again, 0, after.gain),
        stiffness=jnp.where(again, 0, after.stiffness),
        roughness=jnp.where(again, 0, after.roughness),
        phase=phase,
    )


def _conjugate(
    state: NewtonCgState, offset: Array, change: Array, value: Array
) -> tuple[NewtonCgState, Array, Array]:
    """Make one iteration of conjugate gradients, and say if it is the last and the step short."""
    slope, curvature, length = dot(state.residual, offset), dot(change, offset), largest(offset)
    near, radius = tolerance(offset), _radius(offset)
    curved = (curvature > 0) & (largest(state.step + slope / curvature * offset) <= radius)
    multiple = jnp.where(curved, slope / curvature, jnp.where(length > 0, radius / length, 0))
    after = state._replace(
        residual=state.residual - multiple * change,
        step=state.step + multiple * offset,
        gain=state.gain + multiple * slope / 2,
        stiffness=jnp.maximum(state.stiffness, jnp.where(length > 0, largest(change) / length, 0)),
        made=state.made + 1,
    )
    direction = after.residual - dot(after.residual, change) / curvature * offset

    size, noise = jnp.abs(value) / state.unit, _NOISE_ULPS * near**2
    # What rounding `x` does to the value, which is all there is to a value at zero.
    jitter = noise**2 * after.roughness
    vanishing = after.gain + jitter >= _VANISHING * size
    # The best place may lie between two floats, so no method gains what half a last digit would.
    between = jnp.where(state.is_final, near**4 * after.roughness / 8, 0)
    blur = noise * size + jnp.where(vanishing, jitter, between)
    # A step within the tolerance is still worth taking if it would lower the value by a visible
    # share. On the way to zero every step does, but only going on shows that the way leads there.
    worthless = (vanishing & state.is_final) | (after.gain <= near * size + jitter)
    short = curved & (largest(after.step) <= near) & worthless
    # Rounding can keep any method further off than the tolerance. That is still a solution if the
    # value could not show the gain, and if the slope along a flat direction is only noise.
    # Probes that leave far more gradient than they found were too long to mean anything.
    left = largest(after.residual)
    level = (largest(state.residual) <= noise * after.stiffness) & (left * near < 1)
    short |= (after.gain <= blur) & (curved | level)

    goal = jnp.where(vanishing, _UNEXPLAINED, jnp.clip(near * size, _FINEST, _UNEXPLAINED))
    ended = ~curved | (left <= goal)
    # After a probe for every coordinate, what is left hides a valley too narrow to feel.
    short &= ended | (after.made < len(offset)) | (left * radius <= blur)
    return after._replace(direction=direction), ended, short


def _radius(x: Array) -> float:
    """Return the length beyond which a step is plainly not short, and is left to the method."""
    return tolerance(x) ** 0.5
