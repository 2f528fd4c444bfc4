"""Newton-Krylov: inexact Newton steps for a large system r(x) = 0, from products with J.

A step solves J s = -r by BiCGStab(2) until ‖r + J s‖ <= η ‖r‖, with Eisenstat and Walker's forcing
term η = (‖r‖ / ‖r before‖)², at most 0.01. The preconditioner is the user's, or else diagonal. A
step that is rejected is shortened, three times at most. If that or the solve fails, or the system
is not square, the damped steps of `gauss_newton_krylov.py` take over, for twice as long each time.

A small residual says little of a badly conditioned system: on a fine grid in float32, any smooth
function solves the equations to their last digits. So a root needs both

    |rᵢ| <= 16 ε ‖row i of J diag(scale)‖    and    |sⱼ| <= √ε (|xⱼ| + unitⱼ),

for a step s that was solved to η = 0.001. That solve is spared if ‖r‖, times the largest ‖s‖ / ‖r‖
of the earlier ones, is far shorter. The unit of an unknown is its start, or the largest unknown if
that is less or the start is 0. The scale is |x| + η unit, as a solve resolves no finer.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize import krylov
from jaxgrad.optimize.branches import select
from jaxgrad.optimize.convergence.solves import loose, tight
from jaxgrad.optimize.jacobian_products import PROBES, Products, length, probe, products_at
from jaxgrad.optimize.linalg import largest, tolerance
from jaxgrad.optimize.methods.gauss_newton_krylov import GaussNewtonKrylov, Sketch
from jaxgrad.optimize.methods.levenberg_marquardt import (
    FIRST_DAMPING,
    MOST_REJECTIONS,
    OUTGROWN,
    DampedState,
    judge,
)
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.stepper import Evaluation, Point
from jaxgrad.runtime.capture import Captured

# Each solve starts its Krylov space anew, so a looser one saves less than the steps that it adds.
_MOST_FORCING = 1e-2
_LAST_FORCING = 1e-3
# A row's length is only estimated, and is less than the sum of its terms.
_ROOT_ULPS = 16
_MOST_BACKTRACKS = 3
# The share of ‖r‖² that an unfinished solve must remove to be of use.
_LEAST_GAIN = 0.1
# A start under this share of the largest unknown is the tail of a bump, and not a unit.
_LEAST_UNIT = 1e-13
# Eight probes of a row that has no diagonal show this cosine once in some 7,000 rows.
_DIAGONAL = 0.95


class Equations(NamedTuple):
    signs: Array  # Of the diagonal of J.
    scale: Array
    noise: Array  # What rounding x does to ‖r‖.
    is_outgrown: Array
    is_uneven: Array  # Whether some equation weighs too little for its own terms.


class RootState(NamedTuple):
    origin: Array
    # At first all unknowns count as large. A small start may be no unit, but only a poor guess.
    is_fine: Array
    step: Array
    is_newton: Array  # Whether a rejection shortens `step`.
    wait: Array  # Damped steps before Newton's are tried again.
    next_wait: Array
    amplification: Array  # The largest ‖D s‖ / ‖r‖ so far.
    distance: Array  # The largest |sⱼ| / (|xⱼ| + unitⱼ), or infinity if it is not known.
    is_root: Array


@dataclasses.dataclass(frozen=True)
class NewtonKrylov(GaussNewtonKrylov):
    preconditioner: Captured | None

    def init(self, x0: Array) -> DampedState:
        state, no = super().init(x0), jnp.bool_(False)
        zero, counts = 0 * state.damping, (jnp.int32(0), jnp.int32(1))
        root = RootState(x0, no, jnp.zeros_like(x0), no, *counts, zero, zero + jnp.inf, no)
        return state._replace(krylov=state.krylov._replace(root=root))

    def evaluate(self, objective: Objective, state: DampedState) -> Evaluation:
        x, root, info = state.trial, state.krylov.root, jnp.finfo(state.trial.dtype)
        products, is_coarse = products_at(objective, x), state.is_fresh & ~root.is_fine
        scale = jnp.abs(x) + jnp.where(is_coarse, largest(x), _LAST_FORCING * _units(x, root))
        probed = jnp.where(x.any(), scale, 1)
        numbers = jnp.arange(PROBES)
        images = jax.lax.map(lambda each: products.forward(probe(each, x) * probed), numbers)
        terms, sizes = length(images) / PROBES**0.5, jnp.abs(products.residuals)
        error = largest(jnp.where(sizes == 0, 0, sizes / (terms * x.any())))
        # A zero with no slope may be an underflow, so it has to be tested.
        error = jnp.where(terms.any() & ~(is_coarse & sizes.any()), error, jnp.inf)
        fresh = jnp.where(terms + sizes > info.tiny, 1 / (terms + sizes), 1)
        weights = jnp.where(state.is_fresh, fresh, state.weights)
        shares, signs = weights * (terms + sizes), jnp.ones_like(x)
        if self._is_square(x):
            probes = jax.vmap(probe, (0, None))(numbers, x)
            cosines = (probes * images).sum(axis=0) / length(probes) / length(images)
            usual = jnp.where(jnp.nansum(cosines) < 0, -1, 1)
            signs = usual * jnp.where(usual * cosines < -_DIAGONAL, -signs, signs)
        is_uneven = OUTGROWN * shares.min(where=sizes > 0, initial=jnp.inf) < shares.max()
        noise = info.eps * length(weights * terms) * x.any()
        equations = Equations(signs, scale, noise, largest(shares) > OUTGROWN, is_uneven)
        evaluation = self._sketch(products, weights)
        return evaluation._replace(
            curvature=evaluation.curvature._replace(error=error, equations=equations)
        )

    def advance(self, state: DampedState, here: Point, evaluation: Evaluation) -> DampedState:
        root: RootState = state.krylov.root
        after, model = judge(state, here, evaluation, state.krylov.predicted)
        x, accepted, eps = after.trial, after.accepted, jnp.finfo(state.trial.dtype).eps
        products, known = products_at(self.objective, x), model.equations
        amplification = jnp.where(state.is_fresh, 0, root.amplification)
        is_small = model.error <= _ROOT_ULPS * eps
        is_sure = is_small & (amplification > 0)
        is_sure &= amplification * model.norm <= tight(x) * model.effect(x)
        is_sure |= model.error == 0
        refines = ~is_small & known.is_uneven & (model.norm <= _ROOT_ULPS * known.noise)
        reweighs = accepted & ~state.is_fresh & (known.is_outgrown | refines)

        # Only noise rejects so short a step, and damping is no cure for that.
        backtracks = (root.is_newton & (after.rejections <= _MOST_BACKTRACKS)) | (
            root.distance <= loose(x)
        )
        backtracks &= ~accepted
        solves = ~(is_sure | reweighs | backtracks)
        wait = jnp.where(state.is_fresh, 0, jnp.maximum(root.wait - accepted, 0))
        tries = solves & accepted & (wait == 0)
        fall = jnp.where(state.is_fresh, 1, model.norm / here.evaluation.curvature.norm)
        forcing = jnp.fmax(fall**2, known.noise / model.norm / 8).clip(tolerance(x), _MOST_FORCING)
        forcing = jnp.where(is_small, _LAST_FORCING, forcing)
        newton, is_newton, is_solved = self._newton_step(products, x, model, forcing, tries)
        has_failed = solves & ~is_newton & (tries | (root.is_newton & ~accepted))

        damping = jnp.where(root.is_newton & ~state.is_fresh, FIRST_DAMPING, after.damping)
        after = after._replace(damping=jnp.where(is_small & accepted, eps**2, damping))
        damped, is_whole = self._damped_step(
            products, after, model, state.damping == 0, 0, solves & ~is_newton
        )
        step = jnp.where(is_newton, newton, damped)
        distance = largest(jnp.where(step == 0, 0, step / (jnp.abs(x) + _units(x, root))))
        distance = jnp.where(is_solved | is_whole, distance, jnp.inf)
        distance = jnp.where(is_sure, 0, jnp.where(backtracks, root.distance, distance))
        seen = jnp.where(is_solved | is_whole, model.effect(step) / model.norm, 0)
        step = jnp.where(backtracks, root.step / (1 << after.rejections), step)
        # Steps only crawl once they no longer halve ‖r‖ for noise, or no solve can tell how far off
        # the root is. The test decides.
        stalls = (
            solves
            & ~state.is_fresh
            & (fall > 0.5)
            & (jnp.fmax(distance, root.distance) <= tight(x))
        )
        stalls |= solves & is_small & ~is_newton & ~is_whole
        after = after._replace(rejections=jnp.where(stalls, MOST_REJECTIONS, after.rejections))
        root = RootState(
            root.origin,
            root.is_fine | (reweighs & refines) | (state.damping == 0),
            step,
            is_newton | backtracks,
            jnp.where(has_failed, root.next_wait, wait),
            jnp.where(has_failed, jnp.minimum(2 * root.next_wait, 1 << 20), root.next_wait),
            jnp.fmax(amplification, seen),
            distance,
            is_small & (distance <= tolerance(x)),
        )
        after = self._aimed(products, after, model, step, is_whole)
        after = select(reweighs, self.init(x)._replace(accepted=accepted), after)
        return after._replace(krylov=after.krylov._replace(root=root))

    def _is_square(self, x: Array) -> bool:
        return self.equations == len(x)

    def _newton_step(
        self, products: Products, x: Array, model: Sketch, forcing: Array, tries: Array
    ) -> tuple[Array, Array, Array]:
        """Return the step, whether it is of use, and whether it was solved for."""
        if not self._is_square(x):
            return jnp.zeros_like(x), jnp.bool_(False), jnp.bool_(False)
        precondition = functools.partial(self.precondition, model)
        found, is_solved = krylov.bicgstab(
            lambda v: model.weights * products.forward(precondition(v)),
            -model.weights * products.residuals / model.norm,
            jnp.where(tries, forcing, 1),
        )
        step = precondition(found) * model.norm
        if self.region.bounds is not None:
            step = jnp.clip(step, *(bound - x for bound in self.region.bounds))
        # The solver's own residual drifts from the true one, and knows nothing of bounds.
        gain = self._predicted(products, model, step)
        is_solved &= gain >= 1 - _MOST_FORCING
        return step, tries & (gain >= _LEAST_GAIN), tries & is_solved

    def precondition(self, model: Sketch, vector: Array) -> Array:
        """Multiply by about the inverse of the weighted Jacobian."""
        if self.preconditioner is not None:
            return self.preconditioner(vector / model.weights)
        return jnp.where(model.lengths > 0, model.equations.signs / model.lengths, 0) * vector


def _units(x: Array, root: RootState) -> Array:
    size = largest(x)
    return jnp.where(root.origin == 0, size, jnp.abs(root.origin).clip(_LEAST_UNIT * size, size))
