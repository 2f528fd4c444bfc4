"""Levenberg-Marquardt: damped Gauss-Newton steps for a sum of squares ‖r(x)‖².

With J the Jacobian and D a fading maximum of its columns' norms, the step is

    s = argmin ‖J s + r‖² + λ ‖D s‖²,

solved by QR of [R; √λ D] for J = QR, so that JᵀJ is never formed. The gain ratio ρ is the actual
decrease over the one that the linear model predicts. A step with ρ > 1e-4 is accepted, and then
λ ← λ max(1/10, 1 - (2ρ - 1)³). The k-th rejection in a row multiplies λ by 2ᵏ (Nielsen's rule).

Only ratios are squared, so residuals and parameters may have any size. The equations of a root are
equilibrated: each is divided by the size of its terms, |rᵢ| + Σⱼ |Jᵢⱼ xⱼ|, at the start, and
again when those have far outgrown it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace, select
from jaxgrad.optimize.linalg import (
    back_substitute,
    diagonal,
    dot,
    dots,
    is_few,
    largest,
    largest_each,
    triangulate,
)
from jaxgrad.optimize.methods.descent import NOISE_ULPS, Restart
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point

# Relative to the squared length of each column of the Jacobian.
FIRST_DAMPING = 1e-3
# The most that one good step divides the damping by.
_MOST_FALL = 10
# The share of the predicted decrease that a step must deliver.
_DECREASE = 1e-4
# Each rejection doubles the factor that damping rises by, so this many span every useful size.
MOST_REJECTIONS = 16
# No step may shrink a column of the Jacobian to this share of its length.
_COLLAPSE = 1e-3
# How fast damping forgets a column's length. Faster frees weak parameters to run away.
_MEMORY = 0.7
# An equation whose terms have grown by this factor outweighs the others, and steps only crawl.
OUTGROWN = 1e3


class Linearisation(NamedTuple):
    """The weighted residuals r at one point, whose Jacobian is Q R diag(`lengths`)."""

    triangle: Array  # R, whose columns have the length 1.
    lengths: Array
    target: Array  # Qᵀr / ‖r‖.
    norm: Array
    slopes: Array  # The gradient of ‖r‖.
    weights: Array  # For a fit, the number 1.
    error: Array | None  # For a root, the backward error of `convergence/roots.py`.
    is_outgrown: Array | None = None

    def is_least(self, x: Array) -> Array:
        """Whether J has full rank, and all that a step could remove of ‖r‖² is rounding."""
        eps = np.finfo(x.dtype).eps
        blur = eps + ((eps * self.lengths * x / self.norm) ** 2).sum()
        return (abs(diagonal(self.triangle)).min() > 16 * eps) & ((self.target**2).sum() <= blur)

    def effect(self, move: Array) -> Array:
        """Return the most that the residuals shift when x moves by this, with any signs."""
        return dot(self.lengths, jnp.abs(move))

    def unit(self, x: Array) -> Array:
        """Return a factor under which the residuals near `x` can be squared."""
        xp = namespace(x)
        size = self.norm + np.finfo(x.dtype).eps * (self.lengths * abs(x)).max()
        return xp.where(size > np.finfo(x.dtype).tiny, 1 / size, 1)


class DampedState(NamedTuple):
    trial: Array
    accepted: Array
    is_fresh: Array  # Whether the trial is a start, which is accepted as it is.
    rejections: Array  # In a row.
    damping: Array
    lengths: Array  # D, with which damping ignores the units of `x`.
    weights: Array
    krylov: Any = None  # What a matrix-free method adds.

    @property
    def stalled(self) -> Array:
        return self.rejections >= MOST_REJECTIONS


class LevenbergMarquardt(NamedTuple):
    """Its evaluations have a `Linearisation` as their curvature. A fit has no `equations`."""

    region: Region
    equations: int | None

    def init(self, x0: Array) -> DampedState:
        damping = jnp.asarray(FIRST_DAMPING, x0.dtype)
        weights = jnp.ones(self.equations or (), x0.dtype)
        no, yes = jnp.bool_(False), jnp.bool_(True)
        return DampedState(x0, no, yes, jnp.int32(0), damping, jnp.zeros_like(x0), weights)

    def evaluate(self, objective: Objective, state: DampedState) -> Evaluation:
        x, weights = state.trial, state.weights
        residuals, columns, aux = objective.linearise(x)
        rows = [*columns, residuals] if is_few(columns) else jnp.vstack([columns, residuals])
        if not self.equations:
            model = _factor(rows, weights, None)
            return Evaluation(dot(residuals, residuals), 2 * model.norm * model.slopes, aux, model)
        terms, sizes = dot(jnp.abs(x), jnp.abs(columns)), jnp.abs(residuals)
        # A zero with no slope may be an underflow, so it has to be tested.
        error = largest(jnp.where(sizes == 0, 0, sizes / terms))
        error = jnp.where(largest(columns) > 0, error, jnp.inf)
        terms = jnp.where(terms + sizes > 0, terms + sizes, jnp.abs(columns).sum(axis=0))
        fresh = jnp.where(terms > jnp.finfo(x.dtype).tiny, 1 / terms, 1)
        weights = jnp.where(state.is_fresh, fresh, weights)
        model = _factor(jax.tree.map(lambda each: each * weights, rows), weights, error)
        model = model._replace(is_outgrown=largest(weights * terms) > OUTGROWN)
        products = dots(rows, residuals)
        return Evaluation(products[-1], 2 * products[:-1], aux, model)

    def advance(self, state: DampedState, here: Point, evaluation: Evaluation) -> DampedState:
        old, step = here.evaluation.curvature, state.trial - here.x
        shift = dot(old.triangle, step * (old.lengths / old.norm))
        after, model = judge(state, here, evaluation, -dot(shift, 2 * old.target + shift))
        x, accepted, lengths = after.trial, after.accepted, after.lengths
        step = self._step(x, model, jnp.where(lengths > 0, lengths, 1), after.damping)
        after = after._replace(trial=self.region.clip(x + jnp.where(jnp.isfinite(step), step, 0)))
        if not self.equations:
            return after
        is_outgrown = accepted & evaluation.curvature.is_outgrown
        return select(is_outgrown, self.init(x)._replace(accepted=accepted), after)

    def restart(self, state: DampedState, here: Point, restart: Restart) -> DampedState:
        """Start again with next to no damping, which may have been all that held the run."""
        fresh = self.init(self.region.clip(here.x + restart.sure))
        damping = jnp.where(restart.sure.any(), fresh.damping, 0)
        return fresh._replace(damping=damping, weights=state.weights)

    def bears(self, x: Array, evaluation: Evaluation, state: DampedState) -> Array:
        """Whether the run can go on from `evaluation`, whose squares may have overflowed."""
        return is_finite(evaluation.curvature)

    def _step(self, x: Array, model: Linearisation, lengths: Array, damping: Array) -> Array:
        free = self.region.free(x, self.region.projected_gradient(x, model.slopes))
        columns = jnp.where(free, model.triangle * (model.lengths / lengths), 0).T
        columns = jnp.hstack([columns, jnp.sqrt(damping) * np.eye(len(x), dtype=x.dtype)])
        triangle, target = triangulate(columns, jnp.pad(model.target, (0, len(x))))
        return back_substitute(triangle, -target) * (model.norm / lengths)


def _factor(rows: list[Array] | Array, weights: Array, error: Array | None) -> Linearisation:
    """Return the linearisation from the Jacobian's columns and then the residuals."""
    if isinstance(rows, list):
        sizes = jnp.stack(largest_each(*rows))
        inverses = 1 / jnp.maximum(sizes, jnp.finfo(sizes.dtype).tiny)
        rows = [row * inverse for row, inverse in zip(rows, inverses, strict=True)]
    else:
        sizes = jnp.abs(rows).max(axis=1)
        rows = rows / jnp.maximum(sizes, jnp.finfo(sizes.dtype).tiny)[:, None]
    triangle, target = triangulate(rows[:-1], rows[-1])
    lengths, norm = jnp.sqrt(jnp.square(triangle).sum(axis=0)), jnp.sqrt(dot(rows[-1], rows[-1]))
    triangle, target = (
        triangle / jnp.where(lengths > 0, lengths, 1),
        target / jnp.where(norm > 0, norm, 1),
    )
    lengths, norm = lengths * sizes[:-1], norm * sizes[-1]
    slopes = dot(target, triangle) * lengths
    return Linearisation(triangle, lengths, target, norm, slopes, weights, error)


def is_finite(model: Linearisation) -> Array:
    return jnp.isfinite(model.norm + model.lengths.max())


def judge(
    state: DampedState, here: Point, evaluation: Evaluation, predicted: Array
) -> tuple[DampedState, Any]:
    """Accept or reject a trial that should have removed the share `predicted` of ‖r‖².

    Return the state, with its new damping and the current point as its trial, and the model there.
    """
    old, new, fresh = here.evaluation.curvature, evaluation.curvature, state.is_fresh
    decrease = _decrease(here.x, state.trial - here.x, old, new)
    ratio = jnp.where(predicted > 0, decrease / predicted, 0)
    # A parameter thrown onto a plateau, such as the tail of an exponential, never comes back.
    lost = (new.lengths < _COLLAPSE * old.lengths) & (old.lengths > _COLLAPSE * state.lengths)
    accepted = (fresh | ((ratio > _DECREASE) & ~lost.any())) & is_finite(new)
    accepted |= fresh & jnp.isinf(here.evaluation.value) & (old.norm == 0)
    x, model = select(accepted, (state.trial, new), (here.x, old))

    rejections = jnp.where(accepted, 0, state.rejections + 1)
    fall = jnp.maximum(1 / _MOST_FALL, 1 - (2 * ratio - 1) ** 3)
    factor = jnp.where(accepted, fall, (1 << rejections).astype(fall.dtype))
    least = jnp.finfo(factor.dtype).eps ** 2
    damping = jnp.maximum(state.damping * jnp.where(fresh, 1, factor), least)
    lengths = jnp.maximum(model.lengths, jnp.where(accepted, _MEMORY, 1) * state.lengths)
    after = DampedState(
        x, accepted, jnp.bool_(False), rejections, damping, lengths, model.weights, state.krylov
    )
    return after, model


def _decrease(x: Array, step: Array, before: Linearisation, after: Linearisation) -> Array:
    """Return the share of ‖r‖² that `step` removed."""
    left = after.norm / before.norm
    decrease = (1 - left) * (1 + left)
    # Where the values differ by rounding only, the slopes at both ends still tell. In a close
    # fit that is mostly the residuals' own rounding, which is that of the far larger model.
    blur = jnp.finfo(x.dtype).eps * (NOISE_ULPS + before.effect(x) / before.norm)
    by_slopes = -dot(step, before.slopes + left * after.slopes) / before.norm
    # They have rounding too, which would lead a run far along a direction that has no effect.
    by_slopes -= jnp.finfo(x.dtype).eps * before.effect(step) / before.norm / 4
    return jnp.where(jnp.abs(decrease) <= blur, by_slopes, decrease)
