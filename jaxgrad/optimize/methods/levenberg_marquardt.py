"""Levenberg-Marquardt: damped Gauss-Newton steps for a sum of squares ‖r(x)‖².

With J the Jacobian and D a fading maximum of its columns' norms, the step is

    s = argmin ‖J s + r‖² + λ ‖D s‖²,

solved by QR of [R; √λ D] for J = QR, so that JᵀJ is never formed. The gain ratio ρ is the actual
decrease over the one that the linear model predicts. A step with ρ > 1e-4 is accepted, and then
λ ← λ max(1/10, 1 - (2ρ - 1)³). The k-th rejection in a row multiplies λ by 2ᵏ (Nielsen's rule).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.linalg import back_substitute, dot, largest, triangulate
from jaxgrad.optimize.methods.descent import rounding
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point, is_finite, select

# Relative to the squared length of each column of the Jacobian.
_FIRST_DAMPING = 1e-3
# The most that one good step divides the damping by.
_MOST_FALL = 10
# The share of the predicted decrease that a step must deliver.
_DECREASE = 1e-4
# Each rejection doubles the factor that damping rises by, so this many span every useful size.
_MOST_REJECTIONS = 16
# No step may shrink a column of the Jacobian to this share of its length.
_COLLAPSE = 1e-3
# How fast damping forgets a column's length. Faster frees weak parameters to run away.
_MEMORY = 0.7


class DampedState(NamedTuple):
    trial: Array
    accepted: Array
    rejections: Array  # In a row.
    damping: Array
    lengths: Array  # Of the Jacobian's columns: damping by them ignores the units of `x`.

    @property
    def stalled(self) -> Array:
        return self.rejections >= _MOST_REJECTIONS


class LevenbergMarquardt(NamedTuple):
    """It reads an evaluation's curvature as R and Qᵀr, for residuals r with the Jacobian QR."""

    region: Region

    def init(self, x0: Array) -> DampedState:
        damping = jnp.asarray(_FIRST_DAMPING, x0.dtype)
        return DampedState(x0, jnp.bool_(False), jnp.int32(0), damping, jnp.zeros_like(x0))

    def advance(self, state: DampedState, here: Point, evaluation: Evaluation) -> DampedState:
        first = jnp.isinf(here.evaluation.value)
        ratio = _gain_ratio(state.trial - here.x, here.evaluation, evaluation, self.noise(here))
        old, new = (
            jnp.linalg.norm(each.curvature[0], axis=0) for each in (here.evaluation, evaluation)
        )
        # A parameter thrown onto a plateau, such as the tail of an exponential, never comes back.
        lost = (new < _COLLAPSE * old) & (old > _COLLAPSE * state.lengths)
        accepted = first | ((ratio > _DECREASE) & is_finite(evaluation) & ~lost.any())
        point = select(accepted, Point(state.trial, evaluation), here)

        rejections = jnp.where(accepted, 0, state.rejections + 1)
        fall = jnp.maximum(1 / _MOST_FALL, 1 - (2 * ratio - 1) ** 3)
        factor = jnp.where(accepted, fall, (1 << rejections).astype(fall.dtype))
        least = jnp.finfo(factor.dtype).eps ** 2
        damping = jnp.maximum(state.damping * jnp.where(first, 1, factor), least)
        lengths = jnp.where(accepted, jnp.maximum(new, _MEMORY * state.lengths), state.lengths)
        step = self._step(point, jnp.sqrt(damping) * jnp.where(lengths > 0, lengths, 1))
        trial = self.region.clip(point.x + jnp.where(jnp.isfinite(step), step, 0))
        return DampedState(trial, accepted, rejections, damping, lengths)

    def restart(self, state: DampedState, here: Point, step: Array, scale: Array) -> DampedState:
        """Try `step`, and go on from there as from a new start."""
        return self.init(self.region.clip(here.x + jnp.where(jnp.isfinite(step), step, 0)))

    def remaining(self, point: Point) -> Array:
        """Return the undamped step. It is small only near a solution; it may be NaN anywhere."""
        triangle, target = point.evaluation.curvature
        return back_substitute(triangle, -target)

    def predicted_decrease(self, point: Point, step: Array) -> Array:
        """Return the decrease over `step` that the linear model predicts."""
        return _predicted_decrease(step, point.evaluation)

    def noise(self, point: Point) -> Array:
        """Return how far rounding `x` moves the residuals, along each column of Q."""
        grain = jnp.finfo(point.x.dtype).eps * jnp.abs(point.x)
        return dot(jnp.abs(point.evaluation.curvature[0]), grain)

    def is_blurred(self, point: Point) -> Array:
        """Whether all that a step could remove of the residuals is their own rounding."""
        triangle, target = point.evaluation.curvature
        noise = self.noise(point)
        # Each slope is judged too, or a steep coordinate would excuse a shallow one.
        slopes = 2 * dot(noise, jnp.abs(triangle))
        return (dot(target, target) < dot(noise, noise)) & (
            jnp.abs(point.evaluation.grad) <= slopes
        ).all()

    def _step(self, point: Point, diagonal: Array) -> Array:
        triangle, target = point.evaluation.curvature
        free = self.region.free(
            point.x, self.region.projected_gradient(point.x, point.evaluation.grad)
        )
        columns = jnp.hstack([jnp.where(free[:, None], triangle.T, 0), jnp.diag(diagonal)])
        triangle, target = triangulate(columns, jnp.concatenate([target, jnp.zeros_like(target)]))
        return back_substitute(triangle, -target)


def _predicted_decrease(step: Array, before: Evaluation) -> Array:
    triangle, target = before.curvature
    shift = dot(triangle, step)
    return -dot(shift, 2 * target + shift)


def _gain_ratio(step: Array, before: Evaluation, after: Evaluation, noise: Array) -> Array:
    """Return the decrease over `step` as a share of what the linear model predicted."""
    predicted = _predicted_decrease(step, before)
    decrease = before.value - after.value
    # Where the values differ by rounding only, the slopes at both ends still tell. In a close
    # fit that is mostly the residuals' own rounding, which is that of the far larger model.
    blur = rounding(before.value) + jnp.sqrt(before.value) * largest(noise)
    blurred = jnp.abs(decrease) <= blur
    decrease = jnp.where(blurred, -dot(step, before.grad + after.grad) / 2, decrease)
    return jnp.where(predicted > 0, decrease / predicted, 0)
