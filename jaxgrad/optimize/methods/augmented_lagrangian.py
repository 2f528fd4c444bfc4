"""The method of multipliers: another method minimises the L of `constraints.py`, and λ ← ρ e.

The inner solves are inexact. λ is updated once the next step promises little beside the update,

    |gᵀd| <= η Σ ρ r²,

and the inner method keeps what it has learned. A penalty is multiplied by 10 if its residual has not
fallen by 4 since the last update, or if a step that lowers L runs far out of the feasible set.
Penalties start at ρ = κ ‖∇f‖ / ‖∇c‖², in units of the start, so no function's scale matters.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.branches import select
from jaxgrad.optimize.constraints import Constraints, Multipliers, Penalised
from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.methods.descent import Restart
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point

_FIRST_PENALTY = 10  # κ.
_INEXACTNESS = 1e-2  # η.
_GROWTH = 10
_FALL = 4
_LAST_DIGITS = 16
# After so many raises of a penalty in a row, the point is tested: it may be a saddle, or infeasible.
_MOST_RAISES = 4
# Coordinates are moved in this many groups, which is exact for as many and near enough for more.
_GROUPS = 8


class LagrangianState(NamedTuple):
    trial: Array
    is_fresh: Array  # Whether the trial is the current point, under new multipliers.
    is_settled: Array  # Whether the residuals are small enough for the point to be a solution.
    stalled: Array
    inner: Any
    multipliers: Multipliers
    residual: Array  # At the last update.
    raises: Array
    turns: Array  # Since the multipliers or the penalties changed.
    patience: Array
    first_slopes: Array  # ‖∇c‖ at the start.
    terms: Array  # Of each constraint, when they were last measured.
    tested_residual: Array  # The largest at the last test, over `first_slopes`.
    reach: Array  # The largest size that each coordinate has had.
    is_unused: Array  # Which coordinates f had no slope by, at the start.

    @property
    def accepted(self) -> Array:
        return self.inner.accepted


class Feasibility(NamedTuple):
    """The constraints at a candidate, each on the scale of its own terms."""

    error: Array  # The largest residual.
    violation: Array  # The largest.
    is_hopeless: Array  # Whether no move nearby can halve the violation, to first order.
    has_fallen: Array  # Whether the residuals have halved since the last test.
    state: LagrangianState  # With the terms measured anew.


def feasible_within(x: Array) -> float:
    """Return the share of its terms that a residual should be under."""
    return float(np.finfo(x.dtype).eps) ** (2 / 3)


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
        distance = jnp.minimum(abs(c - self._constraints.lower), abs(c - self._constraints.upper))
        slopes = _first_of(self._slopes(x0, scale), distance)
        weight = self._constraints.tune[0] * _first_of(_norm(grad * scale), abs(value))
        zeros, no = jnp.zeros_like(c), jnp.bool_(False)
        return LagrangianState(
            trial=x0,
            is_fresh=no,
            is_settled=no,
            stalled=no,
            inner=self.inner(self.objective).init(x0),
            multipliers=Multipliers(zeros, weight / slopes / slopes),
            residual=zeros + jnp.inf,
            raises=jnp.int32(0),
            turns=jnp.int32(0),
            patience=(self._constraints.tune[5] + 2 * len(x0)).astype(jnp.int32),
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
        inner = method.advance(_aimed(state), here, evaluation)

        # Under too weak a penalty, L may have no bottom.
        room = abs(constraints.excess(here.evaluation.aux.values)) + state.first_slopes
        runs_out = abs(constraints.excess(evaluation.aux.values)) > constraints.tune[4] * room
        runs_out &= (evaluation.value < here.evaluation.value) & ~state.is_fresh
        runs_out &= jnp.isfinite(here.evaluation.value) & (not self.objective.squares)
        inner = select(runs_out.any(), state.inner._replace(accepted=jnp.bool_(False)), inner)

        x, (_, grad, (_, c, _), _) = select(inner.accepted, Point(state.trial, evaluation), here)
        residual = constraints.residual(c, state.multipliers)
        is_open = residual > feasible_within(x) * state.terms
        is_slow = constraints.tune[3] * residual > state.residual
        # Past what is asked, updates go on for as long as they gain digits.
        is_wanted = (
            is_open | (~is_slow & (residual > _LAST_DIGITS * jnp.finfo(x.dtype).eps * state.terms))
        ).any()
        gain, dual_gain = abs(dot(grad, inner.trial - x)), dot(penalty * residual, residual)
        is_last = state.raises >= _MOST_RAISES
        share = jnp.where(is_last, jnp.finfo(x.dtype).eps, constraints.tune[1])
        is_done = inner.accepted & (gain <= share * dual_gain)
        is_due = is_wanted & (is_done | inner.stalled)
        pauses, updates = is_due & is_last, is_due & ~is_last
        is_slow &= updates & is_open
        # Under too strong a penalty, steps only crawl along a curved constraint.
        crawls = inner.accepted & ~is_due & (state.turns >= state.patience) & (dual_gain > 0)
        crawls &= state.raises == 0
        is_fresh = updates | runs_out.any() | crawls
        penalty = jnp.where(crawls, penalty / constraints.tune[2], penalty)
        return state._replace(
            trial=jnp.where(is_fresh, x, inner.trial),
            is_fresh=is_fresh,
            is_settled=~is_wanted & ~is_fresh,
            stalled=pauses | (inner.stalled & ~is_fresh),
            inner=inner,
            multipliers=Multipliers(
                jnp.where(updates, constraints.updated(c, state.multipliers), estimate),
                jnp.where(is_slow | runs_out, constraints.tune[2] * penalty, penalty),
            ),
            residual=jnp.where(updates, residual, state.residual),
            raises=jnp.where(updates, is_slow.any() * (state.raises + 1), state.raises),
            turns=jnp.where(is_fresh, 0, state.turns + 1),
            patience=jnp.where(crawls, 3 * state.patience // 2, state.patience),
            reach=jnp.maximum(state.reach, abs(x)),
        )

    def feasibility(self, state: LagrangianState, point: Point, region: Region) -> Feasibility:
        """Judge `point`, by terms Σ |∂c/∂x| |x| + |c|. Only a zero is judged by where x has been."""
        x, (plain, c, multipliers) = point.x, point.evaluation.aux
        scale = abs(x) + feasible_within(x) ** 0.5 * jnp.minimum(state.reach, 1)
        terms = jnp.nan_to_num(self._slopes(x, scale), posinf=0) + abs(c)
        residual = self._constraints.residual(c, multipliers)
        error, violation = (
            largest(jnp.where(each == 0, 0, each / terms))
            for each in (residual, self._constraints.excess(c))
        )
        worst = largest(residual / state.first_slopes)
        state, before = state._replace(terms=terms, tested_residual=worst), state.tested_residual
        # Farkas's certificate: the gradients of the violated constraints cancel.
        pull = region.projected_gradient(x, point.evaluation.grad - plain.grad)
        owed = dot(self._constraints.updated(c, multipliers), self._constraints.excess(c))
        is_hopeless = 2 * dot(abs(pull), abs(x) + state.reach) < owed
        return Feasibility(error, violation, is_hopeless, 2 * worst < before, state)

    def restart(self, state: LagrangianState, here: Point, restart: Restart) -> LagrangianState:
        inner = self.inner(self.objective).restart(state.inner, here, restart)
        return state._replace(trial=inner.trial, inner=inner, raises=jnp.int32(0))

    def bears(self, x: Array, evaluation: Evaluation, state: LagrangianState) -> Array:
        return self.inner(self.objective).bears(x, evaluation, state.inner)

    def _slopes(self, x: Array, scale: Array) -> Array:
        """Return about the norm of each constraint's gradient, in these units of `x`."""
        rng = np.random.default_rng(0)
        moves = scale * (rng.choice([-1, 1], len(x)) * rng.uniform(0.7, 1.3, len(x))).astype(
            x.dtype
        )

        def moved(shares: Array) -> Array:
            return self.objective.constrained(x + jnp.resize(shares, x.shape) * moves)

        return _norm(self.objective.jacobian(moved)(jnp.zeros(min(len(x), _GROUPS), x.dtype)))


RO = 10


def _aimed(state: LagrangianState) -> Any:
    """Return the inner state, which takes a fresh trial as it is."""
    name = "is_fresh" if hasattr(state.inner, "is_fresh") else "is_sure"
    is_taken = getattr(state.inner, name) | state.is_fresh
    return state.inner._replace(trial=state.trial, **{name: is_taken})


def _norm(rows: Array) -> Array:
    sizes = abs(rows).max(axis=-1)
    return sizes * jnp.linalg.norm(rows / jnp.where(sizes > 0, sizes, 1)[..., None], axis=-1)


def _first_of(size: Array, otherwise: Array) -> Array:
    """Return the first that is a size: `size`, `otherwise` or 1."""
    otherwise = jnp.where(jnp.isfinite(otherwise) & (otherwise > 0), otherwise, 1)
    return jnp.where(jnp.isfinite(size) & (size > 0), size, otherwise)
