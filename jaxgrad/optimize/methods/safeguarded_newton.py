"""Safeguarded Newton: a root of one unknown, kept in a bracket.

A few Newton steps are taken while each halves |f|, so a root near the start is the one found. Then
the bounds are tried, until f is known on both sides of zero. With x at one end of that bracket,

    x' = x - f(x) / f'(x)    if that lies inside, and is under half of the step before last,
    x' = its middle          otherwise, or 0 if that lies inside.

It ends at a zero, after two Newton steps of a few last digits, or when the bracket has closed. That
is a root unless f's rise across it has stopped shrinking, as at a jump or a pole. If no change of
sign is found, the run ends `STALLED`. It is its own evaluator, method and stop rule.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.branches import select
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.status import RUNNING, Status
from jaxgrad.optimize.stepper import Evaluation, Point, Run, status_if

# The turn by which the lower bound is tried. The upper one follows.
_LOWER = 6
# In a bracket, the phase after a trial at which f is NaN. A second in a row ends the search.
_GAP = -1
# Newton's method may near a root from one side only. A longer step crosses it.
_OVERSHOOT = 1.1
# Over this factor in the bracket's width, the rise of a continuous function at least halves.
_SHRINKAGE = 1000


class Bracket(NamedTuple):
    """Its ends are the current point and `other`.

    Its fields are shaped like x. As scalars they would be packed, which slows a large `vmap`.
    """

    trial: Array
    moves: Array  # Whether the last trial became the current point.
    status: Array
    phase: Array  # Without a bracket: which Newton step the trial is, or which bound.
    other: Array  # NaN while there is none.
    other_value: Array
    last_step: Array
    older_step: Array
    wide_rise: Array  # Of f across the bracket, when that was last far from closed.
    near_rise: Array  # The same, when it first was no wider than x is large; or 0.

    @property
    def accepted(self) -> Array:
        return self.moves[0]

    @property
    def stalled(self) -> Array:
        return jnp.bool_(False)


class SafeguardedNewton(NamedTuple):
    """The curvature of its evaluations is f and f'."""

    objective: Objective

    @property
    def method(self) -> "SafeguardedNewton":
        return self

    @property
    def rule(self) -> "SafeguardedNewton":
        return self

    def init(self, x0: Array) -> Bracket:
        zero, count = jnp.zeros_like(x0), jnp.zeros_like(x0, jnp.int32)
        unknown, far, status = zero + jnp.nan, zero + jnp.inf, count + int(RUNNING)
        return Bracket(x0, count > 0, status, count, unknown, zero, far, far, zero, zero)

    def evaluate(self, state: Bracket, count: Array) -> Evaluation:
        f, (slope,), aux = self.objective.linearise(state.trial)
        return Evaluation(f[0] ** 2, 2 * f * slope, aux, (f, slope))

    def advance(self, state: Bracket, here: Point, evaluation: Evaluation) -> Bracket:
        old, new = (here.x, *here.evaluation.curvature), (state.trial, *evaluation.curvature)
        had_bracket, eps = ~jnp.isnan(state.other), float(jnp.finfo(here.x.dtype).eps)
        is_lower, crosses = abs(new[1]) < abs(old[1]), jnp.sign(new[1]) * jnp.sign(old[1]) < 0
        is_gap = had_bracket & jnp.isnan(new[1])
        # Outside a bracket, a zero with no slope may be an underflow.
        is_zero = (new[1] == 0) & (had_bracket | (new[2] != 0))
        follows = (had_bracket & ~is_gap) | ((state.phase < _LOWER) & is_lower) | is_zero
        # XLA may compute f twice with different rounding, so an x at the root can lose its sign.
        is_spent = had_bracket & ~(jnp.sign(old[1]) * jnp.sign(state.other_value) < 0)
        moves = (state.phase == 0) | (jnp.where(crosses, is_lower, follows) & ~is_spent)
        (x, f, slope), left = select(moves, (new, old), (old, new))
        other, other_value = select(crosses, left[:2], (state.other, state.other_value))
        has_bracket, step = ~jnp.isnan(other), -f / slope

        is_inside = (jnp.sign(step) == jnp.sign(other - x)) & (abs(step) < abs(other - x))
        is_tiny = is_inside & (abs(step) <= eps ** (2 / 3) * abs(x))
        is_quick = is_tiny | (is_inside & (2 * abs(step) < state.older_step))
        middle = jnp.where(jnp.sign(x) * jnp.sign(other) < 0, 0, x / 2 + other / 2)
        within = jnp.where(is_gap, (2 * x + other) / 3, jnp.where(is_quick, x + step, middle))
        has_halved = (state.phase == 0) | (2 * abs(new[1]) < abs(old[1]))
        phase, beyond = self._without_bracket(state.phase + 1, x + _OVERSHOOT * step, has_halved)
        phase, trial = select(has_bracket, (jnp.where(is_gap, _GAP, 1), within), (phase, beyond))

        rise = abs(other_value - f)
        near_rise = jnp.where(abs(other - x) <= abs(x), jnp.fmax(rise, abs(slope * x)), 0)
        near_rise = jnp.where(state.near_rise > 0, state.near_rise, near_rise)
        is_wide = abs(other - x) > _SHRINKAGE * eps * abs(x) + jnp.finfo(x.dtype).tiny / eps
        wide_rise = jnp.where(is_wide, rise, state.wide_rise)
        # Rounding makes small jumps in any function.
        is_continuous = (2 * rise < wide_rise) | (rise < eps**0.5 * near_rise)
        is_closed = (middle == x) | (middle == other)
        is_root = is_tiny & (state.last_step <= 2 * eps ** (2 / 3) * abs(x))
        is_root |= (is_zero & ~is_spent) | (is_spent & (old[1] == 0))
        is_lost = is_spent | (is_gap & (state.phase == _GAP))
        is_lost |= ~has_bracket & (~(abs(f) > 0) | (phase > _LOWER + 1) | jnp.isinf(trial))
        status = status_if(is_lost, Status.STALLED, status_if(is_closed, Status.NO_ROOT, RUNNING))
        status = status_if(
            is_root | (is_closed & is_continuous & ~is_spent), Status.CONVERGED, status
        )
        steps = jnp.where(has_bracket, abs(trial - x), jnp.inf), state.last_step
        return Bracket(
            trial, moves, status, phase, other, other_value, *steps, wide_rise, near_rise
        )

    def bears(self, x: Array, evaluation: Evaluation, state: Bracket) -> Array:
        return jnp.bool_(True)

    def check(self, before: Run, run: Run) -> Run:
        return run._replace(status=run.method.status[0])

    def _without_bracket(self, phase: Array, newton: Array, is_well: Array) -> tuple[Array, Array]:
        """Return the next phase and its trial."""
        assert self.objective.bounds
        lower, upper = self.objective.bounds
        is_well &= (lower < newton) & (newton < upper)
        phase = jnp.maximum(phase, jnp.where(is_well, 0, _LOWER))
        return phase, jnp.where(phase < _LOWER, newton, jnp.where(phase == _LOWER, lower, upper))
