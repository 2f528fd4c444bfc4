"""The method of multipliers: another method minimises the L of `constraints.py`, and λ ← ρ e.

The inner solves are inexact. λ is updated once the next step d promises little beside the update,

    |gᵀd| <= η Σ ρ r²,

and the inner method keeps what it has learned. Penalties start at ρ = κ ‖∇f‖ / (√n ‖∇c‖²), in units
of the start, so no function's scale matters. One is multiplied by 10 if its residual is over a
quarter of the largest at the last update, or if a step that lowers L leaves it far behind. All are
divided by 10 if an inner solve takes long, as a strong penalty on a curved constraint makes it do.
One whose rounding would blur its multiplier at the solution is set afresh from the terms there.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.branches import select
from jaxgrad.optimize.constraints import Constraints, Multipliers, Penalised
from jaxgrad.optimize.convergence.passes import LOOSE
from jaxgrad.optimize.jacobian_products import length
from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.methods.descent import Restart, rounding
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, MethodState, Point

_FIRST_PENALTY = 12  # κ.
_INEXACTNESS = 1e-2  # η.
_GROWTH = 10
_FALL = 4
# After so many raises in a row the point is tested, as it may be a saddle or infeasible.
_MOST_RAISES = 4
# An inner solve takes long after one to three times so many turns, and next time half more.
_PATIENCE = 40
# Coordinates are moved in this many groups, which is exact for as many and near enough for more.
_GROUPS = 8


class LagrangianState(NamedTuple):
    trial: Array
    is_fresh: Array  # Whether the trial is the current point, under new multipliers.
    is_settled: Array  # Whether the residuals are small enough for the point to be a solution.
    stalled: Array
    inner: Any
    multipliers: Multipliers
    residual: Array  # The largest at the last update, over `first_slopes`.
    raises: Array
    turns: Array  # Since the multipliers or the penalties changed.
    patience: Array  # How many turns are long.
    was_softened: Array  # Whether a test has lowered penalties.
    first_pressure: Array  # ‖∇f‖ at the start.
    first_slopes: Array  # ‖∇c‖ there.
    terms: Array  # Of each constraint, when they were last measured.
    tested_residual: Array  # The same at the last test.
    reach: Array  # The largest size that each coordinate has had.
    is_unused: Array  # Which coordinates f had no slope by, at the start.

    @property
    def accepted(self) -> Array:
        return self.inner.accepted


class Feasibility(NamedTuple):
    """The constraints at a candidate, each on the scale of its own terms."""

    is_feasible: Array
    holds: Array  # Whether the multipliers can be trusted too.
    is_hopeless: Array  # Whether no move nearby can halve the violation, to first order.
    is_stuck: Array  # Whether the last change of the penalties has not helped.
    state: LagrangianState  # With the terms measured anew.


@dataclasses.dataclass(frozen=True)
class AugmentedLagrangian:
    objective: Objective
    inner: Callable[[Objective], Any]  # Makes the method for one set of multipliers.

    @property
    def _constraints(self) -> Constraints:
        assert self.objective.constraints
        return self.objective.constraints

    def init(self, x0: Array) -> LagrangianState:
        (value, grad, *_), c = self.objective.evaluate(x0), self.objective.constrained(x0)
        scale = jnp.where(x0 != 0, abs(x0), 1)
        slopes = _first_of(self._slopes(x0, scale), self._constraints.distance(c))
        pressure = _first_of(length(grad * scale), abs(value))
        zeros, no = jnp.zeros_like(c), jnp.bool_(False)
        return LagrangianState(
            trial=x0,
            is_fresh=no,
            is_settled=no,
            stalled=no,
            inner=self.inner(self.objective).init(x0),
            multipliers=Multipliers(zeros, _fair_penalty(pressure, slopes, x0)),
            residual=jnp.full_like(value, jnp.inf),
            raises=jnp.int32(0),
            turns=jnp.int32(0),
            patience=jnp.int32(_PATIENCE + 2 * min(len(x0), _PATIENCE)),
            was_softened=no,
            first_pressure=pressure,
            first_slopes=slopes,
            terms=slopes,
            tested_residual=jnp.full_like(value, jnp.inf),
            reach=abs(x0),
            is_unused=grad == 0,
        )

    def evaluate(
        self, evaluate: Callable[[Objective, Any], Evaluation], state: LagrangianState
    ) -> Evaluation:
        """Return L at the trial, as `evaluate` gives it for the inner method."""
        objective = self.objective.with_multipliers(state.multipliers)
        plain, c = self.objective.evaluate(state.trial), objective.constrained(state.trial)
        evaluation = evaluate(objective, _aimed(state))
        return evaluation._replace(aux=Penalised(plain, c, state.multipliers))

    def advance(
        self, state: LagrangianState, here: Point, evaluation: Evaluation
    ) -> LagrangianState:
        constraints, (estimate, penalty) = self._constraints, state.multipliers
        method = self.inner(self.objective.with_multipliers(state.multipliers))
        aimed = _aimed(state)
        inner = method.advance(aimed, here, evaluation)

        # Under too weak a penalty, L may have no bottom.
        room = abs(constraints.excess(here.evaluation.aux.values))
        room += len(here.x) ** 0.5 / 2 * state.first_slopes
        runs_out = abs(constraints.excess(evaluation.aux.values)) > room
        runs_out &= (evaluation.value < here.evaluation.value) & ~state.is_fresh
        runs_out &= jnp.isfinite(here.evaluation.value) & (not self.objective.squares)
        inner = select(runs_out.any(), state.inner._replace(accepted=jnp.bool_(False)), inner)

        x, (_, grad, (_, c, _), _) = select(inner.accepted, Point(state.trial, evaluation), here)
        residual = constraints.residual(c, state.multipliers)
        eps = float(jnp.finfo(x.dtype).eps)
        is_open = residual > _last_digits(x) * state.terms
        gain, dual_gain = abs(dot(grad, inner.trial - x)), dot(penalty * residual, residual)
        is_last = state.raises >= _MOST_RAISES
        share = jnp.where(is_last, eps, _INEXACTNESS)
        # The promise of a method that is only gathering speed says nothing.
        gained = here.evaluation.value - evaluation.value + rounding(evaluation.value)
        is_done = inner.accepted & ~getattr(aimed, _taken(aimed)) & jnp.isfinite(gained)
        is_done &= gain <= jnp.minimum(share * dual_gain, gained)
        is_due = is_open.any() & (is_done | inner.stalled)
        pauses, updates = is_due & is_last, is_due & ~is_last
        scaled = residual / state.first_slopes
        is_slow = updates & is_open & (_FALL * scaled > state.residual)
        crawls = inner.accepted & ~is_due & (state.turns >= state.patience) & (dual_gain > 0)
        crawls &= state.raises == 0
        is_fresh = updates | runs_out.any() | crawls
        penalty = jnp.where(crawls, penalty / _GROWTH, penalty)
        return state._replace(
            trial=jnp.where(is_fresh, x, inner.trial),
            is_fresh=is_fresh,
            is_settled=~is_open.any() & ~is_fresh,
            stalled=pauses | (inner.stalled & ~is_fresh),
            inner=inner,
            multipliers=Multipliers(
                jnp.where(updates, constraints.updated(c, state.multipliers), estimate),
                jnp.where(is_slow | runs_out, _GROWTH * penalty, penalty),
            ),
            residual=jnp.where(updates, scaled.max(), state.residual),
            raises=jnp.where(updates, is_slow.any() * (state.raises + 1), state.raises),
            turns=jnp.where(is_fresh, 0, state.turns + 1),
            patience=jnp.where(crawls, 3 * state.patience // 2, state.patience),
            reach=jnp.maximum(state.reach, abs(x)),
        )

    def feasibility(self, state: LagrangianState, point: Point, region: Region) -> Feasibility:
        """Judge `point` by the terms |∂c/∂x| |x| + |c|, and an x of zero by where it has been."""
        x, (plain, c, multipliers) = point.x, point.evaluation.aux
        constraints, eps = self._constraints, float(jnp.finfo(x.dtype).eps)
        scale = abs(x) + eps ** (1 / 3) * jnp.minimum(state.reach, 1)
        terms = jnp.nan_to_num(self._slopes(x, scale), posinf=0) + abs(c)
        residual, found = constraints.residual(c, multipliers), constraints.updated(c, multipliers)
        worst = largest(residual / state.first_slopes)
        is_level = 2 * worst >= state.tested_residual
        # More than the last digits is the function's noise once it and its multiplier stay put.
        is_noise = is_level & (multipliers.penalty * residual <= LOOSE * abs(found))
        is_feasible = (
            residual <= jnp.where(is_noise, eps ** (2 / 3), 2 * _last_digits(x)) * terms
        ).all()

        # The rounding of c moves a multiplier by ρ ε terms, which must be small beside it.
        pressure = jnp.maximum(length(plain.grad * scale), state.first_pressure)
        size = jnp.maximum(pressure / terms, abs(multipliers.estimate))
        is_stiff = eps * multipliers.penalty * terms > LOOSE * size
        is_stiff &= is_feasible & (constraints.distance(c) <= eps**0.5 * terms)
        penalty = jnp.where(is_stiff, _fair_penalty(pressure, terms, x), multipliers.penalty)

        # Farkas's certificate: the gradients of the violated constraints cancel.
        pull = region.projected_gradient(x, point.evaluation.grad - plain.grad)
        is_hopeless = 2 * dot(abs(pull), abs(x) + state.reach) < dot(found, constraints.excess(c))
        is_weak = LOOSE * dot(abs(found), terms) < pressure
        is_stuck = jnp.where(is_feasible, state.was_softened, ~is_weak & is_level)
        state = state._replace(
            is_fresh=is_stiff.any(),
            multipliers=state.multipliers._replace(penalty=penalty),
            residual=jnp.where(is_stiff.any(), jnp.inf, state.residual),
            first_slopes=jnp.where(is_stiff, terms, state.first_slopes),
            terms=terms,
            tested_residual=worst,
            was_softened=state.was_softened | is_stiff.any(),
        )
        return Feasibility(
            is_feasible, is_feasible & ~is_stiff.any(), ~is_feasible & is_hopeless, is_stuck, state
        )

    def restart(self, state: LagrangianState, here: Point, restart: Restart) -> LagrangianState:
        inner = self.inner(self.objective).restart(state.inner, here, restart)
        # What the method has learned under a far stronger penalty would hold it back.
        inner = select(state.is_fresh, self.inner(self.objective).init(here.x), inner)
        # Penalties that were raised at a saddle of L were raised in vain.
        is_undone = restart.sure.any() & (state.raises >= _MOST_RAISES)
        share = jnp.where(is_undone, float(_GROWTH) ** -_MOST_RAISES, 1).astype(state.trial.dtype)
        return state._replace(
            trial=inner.trial,
            inner=inner,
            multipliers=Multipliers(*(share * each for each in state.multipliers)),
            residual=jnp.where(is_undone, jnp.inf, state.residual),
            raises=jnp.int32(0),
        )

    def bears(self, x: Array, evaluation: Evaluation, state: LagrangianState) -> Array:
        return self.inner(self.objective).bears(x, evaluation, state.inner)

    def _slopes(self, x: Array, scale: Array) -> Array:
        """Return about the norm of each constraint's gradient, in these units of `x`."""
        rng = np.random.default_rng(0)
        signed = rng.choice([-1, 1], len(x)) * rng.uniform(0.7, 1.3, len(x))
        moves = scale * signed.astype(x.dtype)

        def moved(shares: Array) -> Array:
            return self.objective.constrained(x + jnp.resize(shares, x.shape) * moves)

        return length(self.objective.jacobian(moved)(jnp.zeros(min(len(x), _GROUPS), x.dtype)).T)


def _fair_penalty(pressure: Array, slopes: Array, x: Array) -> Array:
    """Return κ times the curvature that would undo the gradient over a unit move of each entry."""
    return _FIRST_PENALTY * pressure / len(x) ** 0.5 / slopes / slopes


def _last_digits(x: Array) -> float:
    """Return the share of its terms that a residual is brought under."""
    return float(np.finfo(x.dtype).eps) ** (5 / 6)


def _taken(inner: MethodState) -> str:
    """Return the name of the flag under which a method accepts its trial as it is."""
    return "is_fresh" if hasattr(inner, "is_fresh") else "is_sure"


def _aimed(state: LagrangianState) -> Any:
    """Return the inner state, for the trial of `state`."""
    name = _taken(state.inner)
    is_taken = getattr(state.inner, name) | state.is_fresh
    return state.inner._replace(trial=state.trial, **{name: is_taken})


def _first_of(size: Array, otherwise: Array) -> Array:
    """Return the first that is a size: `size`, `otherwise` or 1."""
    otherwise = jnp.where(jnp.isfinite(otherwise) & (otherwise > 0), otherwise, 1)
    return jnp.where(jnp.isfinite(size) & (size > 0), size, otherwise)
