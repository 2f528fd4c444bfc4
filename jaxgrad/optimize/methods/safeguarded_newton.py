"""Safeguarded Newton: a root of one unknown, kept in a bracket.

Plain Newton steps are taken while each halves |f|, so a root near the start is the one found. Then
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
_LOWER = 4
# Over this factor in the bracket's width, the rise of a continuous function at least halves.
_SHRINKAGE = 1000


class Bracket(NamedTuple):
    """Its ends are the current point and `other`."""

    trial: Array
    accepted: Array
    status: Array
    phase: Array  # Without a bracket: which Newton step the trial is, or which bound.
    other: Array  # NaN while there is none.
    other_value: Array
    last_step: Array
    older_step: Array
    wide_rise: Array  # Of f across the bracket, when that was last far from closed.
    most_rise: Array

    @property
    def stalled(self) -> Array:
        return jnp.bool_(False)


class SafeguardedNewton(NamedTuple):
    """The curvature of its evaluations is f and f'."""

    objective: Objective

    @property
    def method(self) -> "SafeguardedNewton":
        return self

    rule = method

    def init(self, x0: Array) -> Bracket:
        zero = jnp.zeros((), x0.dtype)
        counters = jnp.bool_(False), jnp.int32(RUNNING), jnp.int32(0)
        return Bracket(
            x0, *counters, zero + jnp.nan, zero, zero + jnp.inf, zero + jnp.inf, zero, zero
        )

    def evaluate(self, state: Bracket, count: Array) -> Evaluation:
        (f,), (slopes,), aux = self.objective.linearise(state.trial)
        return Evaluation(f * f, 2 * f * slopes, aux, (f, slopes[0]))

    def advance(self, state: Bracket, here: Point, evaluation: Evaluation) -> Bracket:
        assert self.objective.bounds
        (lower,), (upper,) = self.objective.bounds
        old, new = (here.x[0], *here.evaluation.curvature), (state.trial[0], *evaluation.curvature)
        had_bracket, eps = ~jnp.isnan(state.other), float(jnp.finfo(lower.dtype).eps)
        is_lower, crosses = abs(new[1]) < abs(old[1]), jnp.sign(new[1]) * jnp.sign(old[1]) < 0
        may_follow = had_bracket | ((state.phase < _LOWER) & is_lower) | (new[1] == 0)
        accepted = (state.phase == 0) | jnp.where(
            crosses, is_lower, may_follow & ~jnp.isnan(new[1])
        )
        (x, f, slope), left = select(accepted, (new, old), (old, new))
        other, other_value = select(crosses, left[:2], (state.other, state.other_value))
        has_bracket, step = ~jnp.isnan(other), -f / slope

        is_inside = (jnp.sign(step) == jnp.sign(other - x)) & (abs(step) < abs(other - x))
        is_tiny = is_inside & (abs(step) <= eps ** (2 / 3) * abs(x))
        middle = jnp.where(jnp.sign(x) * jnp.sign(other) < 0, 0, x / 2 + other / 2)
        within = jnp.where(
            is_tiny | (is_inside & (2 * abs(step) < state.older_step)), x + step, middle
        )
        goes_well = (state.phase == 0) | (2 * abs(new[1]) < abs(old[1]))
        goes_well &= (lower < x + step) & (x + step < upper)
        phase = jnp.maximum(state.phase + 1, jnp.where(goes_well, 0, _LOWER))
        beyond = jnp.where(phase < _LOWER, x + step, jnp.where(phase == _LOWER, lower, upper))
        trial = jnp.where(has_bracket, within, beyond)

        rise = abs(other_value - f)
        most_rise = jnp.where(
            jnp.isfinite(rise), jnp.maximum(state.most_rise, rise), state.most_rise
        )
        is_wide = abs(other - x) > _SHRINKAGE * eps * abs(x) + jnp.finfo(x.dtype).tiny / eps
        wide_rise = jnp.where(is_wide, rise, state.wide_rise)
        # Rounding makes small jumps in any function.
        is_continuous = (2 * rise < wide_rise) | (rise <= eps**0.5 * most_rise)
        is_closed = (middle == x) | (middle == other)
        is_root = (f == 0) | (is_tiny & (state.last_step <= 2 * eps ** (2 / 3) * abs(x)))
        status = status_if(is_closed, Status.NO_ROOT, RUNNING)
        status = status_if(
            has_bracket & (is_root | (is_closed & is_continuous)), Status.CONVERGED, status
        )
        gives_up = jnp.where(
            has_bracket,
            had_bracket & jnp.isnan(new[1]),
            (f == 0) | jnp.isnan(f) | (phase > _LOWER + 1),
        )
        status = status_if(gives_up, Status.STALLED, status)
        steps = jnp.where(has_bracket, abs(trial - x), jnp.inf), state.last_step
        return Bracket(
            trial[None], accepted, status, phase, other, other_value, *steps, wide_rise, most_rise
        )

    def bears(self, x: Array, evaluation: Evaluation, state: Bracket) -> Array:
        return jnp.bool_(True)

    def check(self, before: Run, run: Run) -> Run:
        return run._replace(status=run.method.status)
