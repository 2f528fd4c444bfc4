"""Levenberg-Marquardt without the matrix: damped Gauss-Newton steps by CGLS.

The step s = argmin ‖J s + r‖² + λ ‖D s‖² and the rule for λ are those of `levenberg_marquardt.py`,
with the columns' lengths D estimated by probes. A solve is truncated by Nash and Sofer's rule: at
the iteration k that adds ΔQ to a decrease Q of ‖r‖² = 1, once

    k ΔQ <= min(0.1, √Q) min(Q, 1 - Q).

Truncation and damping both hide weak directions, along which the minimum may still be far off. So
a solve that finds next to nothing is not truncated, and a point passes the convergence test only if
a whole, undamped solve has been tried since ‖r‖ last fell visibly.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize import krylov
from jaxgrad.optimize.jacobian_products import PROBES, Products, length, probe, products_at
from jaxgrad.optimize.linalg import dot, tolerance
from jaxgrad.optimize.methods.descent import Restart
from jaxgrad.optimize.methods.levenberg_marquardt import (
    MOST_REJECTIONS,
    DampedState,
    LevenbergMarquardt,
    Linearisation,
    is_finite,
    judge,
)
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point

_TRUNCATION = 0.1
# The share of the gradient that a whole solve may leave.
_UNEXPLAINED = 1e-4


class Sketch(NamedTuple):
    """What stands for a `Linearisation` where there is no matrix to factor."""

    lengths: Array
    norm: Array
    slopes: Array
    weights: Array
    error: Array | None = None
    equations: Any = None  # For a root, what `newton_krylov.py` knows of each.

    def unit(self, x: Array) -> Array:
        return Linearisation.unit(self, x)  # type: ignore[arg-type]

    def is_least(self, x: Array) -> np.bool_:
        """Never: no rank is known without the matrix."""
        return np.False_

    def effect(self, move: Array) -> Array:
        """Return about how far the residuals shift when x moves by this, with random signs."""
        return length(self.lengths * move)


class KrylovState(NamedTuple):
    predicted: Array  # The share of ‖r‖² that the trial should remove.
    # A point with a lower ‖r‖ than this has had no whole solve.
    solved_above: Array
    root: Any = None


@dataclasses.dataclass(frozen=True)
class GaussNewtonKrylov:
    """Its evaluations have a `Sketch` as their curvature. A fit has no `equations`."""

    objective: Objective
    region: Region
    equations: int | None

    def init(self, x0: Array) -> DampedState:
        state = LevenbergMarquardt(self.region, self.equations).init(x0)
        return state._replace(krylov=KrylovState(0 * state.damping, jnp.inf + state.damping))

    def evaluate(self, objective: Objective, state: DampedState) -> Evaluation:
        return self._sketch(products_at(objective, state.trial), state.weights)

    def advance(self, state: DampedState, here: Point, evaluation: Evaluation) -> DampedState:
        after, model = judge(state, here, evaluation, state.krylov.predicted)
        products = products_at(self.objective, after.trial)
        step, is_whole = self._damped_step(products, after, model, state.damping == 0, _UNEXPLAINED)
        after = self._aimed(products, after, model, step, is_whole)
        # Whole steps that gain nothing visible and no longer shrink are rounding. The test decides.
        gain, eps = after.krylov.predicted, jnp.finfo(step.dtype).eps
        stalls = is_whole & ~state.is_fresh & (gain <= eps) & (2 * gain > state.krylov.predicted)
        return after._replace(rejections=jnp.where(stalls, MOST_REJECTIONS, after.rejections))

    def restart(self, state: DampedState, here: Point, restart: Restart) -> DampedState:
        """Start again with a whole solve and no damping."""
        fresh = LevenbergMarquardt(self.region, self.equations).restart(state, here, restart)
        return fresh._replace(krylov=state.krylov)

    def bears(self, x: Array, evaluation: Evaluation, state: DampedState) -> Array:
        """Whether the run can go on from `evaluation`, whose squares may have overflowed."""
        return is_finite(evaluation.curvature)

    def _sketch(self, products: Products, weights: Array) -> Evaluation:
        residuals, aux, _, backward = products
        norm = length(weights * residuals)
        along = weights * residuals / jnp.where(norm > 0, norm, 1)

        def pulled(number: Array) -> Array:
            vector = weights * jnp.where(number < PROBES, probe(number, residuals), along)
            return backward(jnp.where(number <= PROBES, vector, residuals))

        # The last two are the gradients with and without the weights, which a fit does not have.
        numbers = jnp.arange(PROBES + 1 + bool(self.equations))
        # In forward mode the products share all their work.
        at_once = None if self.objective.modes.reverse else len(numbers)
        pulls = jax.lax.map(pulled, numbers, batch_size=at_once)
        model = Sketch(length(pulls[:PROBES]) / PROBES**0.5, norm, pulls[PROBES], weights)
        grad = 2 * pulls[-1] * (1 if self.equations else norm)
        return Evaluation(dot(residuals, residuals), grad, aux, model)

    def _damped_step(
        self,
        products: Products,
        state: DampedState,
        model: Sketch,
        is_thorough: Array,
        reduction: float,
        is_needed: Array | bool = True,
    ) -> tuple[Array, Array]:
        """Return the step from `state.trial`, and whether it is whole and as good as undamped."""
        x, weights, eps = state.trial, model.weights, jnp.finfo(model.norm.dtype).eps
        free = self.region.free(x, self.region.projected_gradient(x, model.slopes))
        units = jnp.where(free & (state.lengths > 0), 1 / state.lengths, 0)
        norm = jnp.where(model.norm > 0, model.norm, 1)
        rounding = eps + (4 * eps * model.effect(x) / norm) ** 2

        def is_enough(now: krylov.CglsState) -> Array:
            worth = jnp.minimum(now.gain, 1 - now.gain)
            has_slowed = (
                now.steps * now.last_gain <= jnp.minimum(_TRUNCATION, now.gain**0.5) * worth
            )
            return jnp.logical_not(is_needed) | (has_slowed & (now.gain > rounding) & ~is_thorough)

        step, is_whole = krylov.cgls(
            lambda v: weights * products.forward(units * v),
            lambda u: units * products.backward(weights * u),
            -weights * products.residuals / norm,
            state.damping,
            reduction,
            is_enough,
            -units * model.slopes,
        )
        return step * (units * norm), is_whole & is_needed

    def _aimed(
        self, products: Products, state: DampedState, model: Sketch, step: Array, is_whole: Array
    ) -> DampedState:
        """Return `state` with its trial moved by `step`."""
        x, eps = state.trial, jnp.finfo(step.dtype).eps
        trial = self.region.clip(x + jnp.where(jnp.isfinite(step), step, 0))
        visible = tolerance(x) * model.norm + 4 * eps * model.effect(x)
        known = state.krylov._replace(
            predicted=self._predicted(products, model, trial - x),
            solved_above=jnp.where(is_whole, model.norm - visible, state.krylov.solved_above),
        )
        return state._replace(trial=trial, krylov=known)

    def _predicted(self, products: Products, model: Sketch, step: Array) -> Array:
        shift = model.weights * products.forward(step) / model.norm
        return -dot(shift, 2 * (model.weights * products.residuals / model.norm) + shift)
