"""Line-search descent: x ← P(x + t d), for any model that proposes the direction d.

The length t comes from `line_search.py`. P projects on the bounds, or under an L1 penalty on the
orthant of x, so with a BFGS model this is projected quasi-Newton descent or OWL-QN. Coordinates
that the projected gradient holds on an edge stay out of the direction and of the secant pairs.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace, select
from jaxgrad.optimize.linalg import dot
from jaxgrad.optimize.methods import line_search
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point, is_finite

# The rounding noise of a value, in units of its last digit. Too few, and a search fails on noise.
NOISE_ULPS = 64


class Move(NamedTuple):
    """What a turn taught. Unless a step was just taken, `step` and `change` are zero."""

    accepted: Array  # Whether `point` is new, and so needs a direction.
    point: Point
    grad: Array  # At `point`, less what bounds or a penalty hold back.
    step: Array  # From the previous point.
    change: Array  # Of the gradient over `step`.
    length: Array  # Of `step`, in units of the direction that was proposed.
    free: Array  # Which coordinates no edge pins. The others stay, whatever is proposed.


class Restart(NamedTuple):
    """What the convergence test found at a point that failed it."""

    step: Array  # Newton's, or another way down.
    sure: Array  # The part of it that can be taken with no search.
    axes: Array  # P, for the inverse Hessian PᵀP. With many parameters it has only a few rows.
    spacing: Array  # For each coordinate, a move that changes the value as much as the others do.


class Model(Protocol):
    """A source of directions. For `Descent.restart` it also needs `forget(memory, restart)`."""

    def init(self, x0: Array) -> Any:
        """Return the model's memory, any pytree."""

    def propose(self, memory: Any, move: Move) -> tuple[Any, Array]:
        """Return the new memory and a downhill step from `move.point`, to be tried first in full.

        It is called on every turn, and the step is ignored unless `move.accepted`.
        """


class DescentState(NamedTuple):
    trial: Array
    accepted: Array
    stalled: Array
    is_sure: Array  # Whether the trial needs no search.
    direction: Array  # From the current point.
    search: line_search.LineSearch
    memory: Any


class Descent(NamedTuple):
    """Line searches along the directions of `model`.

    `noise` is the relative error of a value, by default that of rounding in its own type. Pass it
    where values are summed in a narrower type.
    """

    model: Model
    region: Region = Region()
    noise: Array | float | None = None

    def init(self, x0: Array) -> DescentState:
        xp = namespace(x0)
        zero, no = xp.zeros((), x0.dtype), xp.bool_(False)
        search = line_search.begin(zero, zero)
        return DescentState(x0, no, no, no, xp.zeros_like(x0), search, self.model.init(x0))

    def advance(self, state: DescentState, here: Point, evaluation: Evaluation) -> DescentState:
        xp = namespace(state.trial)
        first = xp.isinf(here.evaluation.value)
        here = Point(here.x, self._tame(here.x, here.evaluation))
        evaluation = self._tame(state.trial, evaluation)
        trial = Point(state.trial, evaluation)
        search, stepped, failed = self._judge(state, here, trial)
        # A jump starts the method anew, so it is no step to learn from.
        accepted = stepped | first | (state.is_sure & is_finite(evaluation))
        stepped &= ~state.is_sure

        point = select(accepted, trial, here)
        grad = self.region.projected_gradient(point.x, point.evaluation.grad)
        free = self.region.free(point.x, grad)
        step = xp.where(stepped, trial.x - here.x, 0)
        # A coordinate that stayed on an edge is no part of the curvature that the step saw.
        stayed = self.region.on_edge(point.x) & (step == 0)
        change = xp.where(stepped & ~stayed, evaluation.grad - here.evaluation.grad, 0)
        move = Move(accepted, point, grad, step, change, state.search.length, free)
        memory, direction = self.model.propose(state.memory, move)

        direction, search = select(accepted, self._aim(point, direction), (state.direction, search))
        following = self.region.confine(point.x + search.length * direction, point.x, grad)
        return DescentState(
            following, accepted, failed & ~accepted, xp.bool_(False), direction, search, memory
        )

    def restart(self, state: DescentState, here: Point, restart: Restart) -> DescentState:
        """Search along the step of `restart`, with a model that knows only what it tells."""
        direction, search = self._aim(here, restart.step)
        grad = self.region.projected_gradient(here.x, here.evaluation.grad)
        is_sure = restart.sure.any()
        return state._replace(
            trial=self.region.confine(
                here.x + select(is_sure, restart.sure, direction), here.x, grad
            ),
            is_sure=is_sure,
            direction=direction,
            search=search,
            memory=self.model.forget(state.memory, restart),  # type: ignore[attr-defined]
        )

    def bears(self, x: Array, evaluation: Evaluation, state: DescentState) -> Array:
        """Whether the run can go on from `evaluation`."""
        return is_finite(self._tame(x, evaluation))

    def _tame(self, x: Array, evaluation: Evaluation) -> Evaluation:
        """Drop infinite slopes that only press `x` against a bound, as that of √x does at 0."""
        if self.region.bounds is None:
            return evaluation
        xp, grad = namespace(evaluation.grad), evaluation.grad
        held = xp.isinf(grad) & (self.region.projected_gradient(x, grad) == 0)
        return evaluation._replace(grad=xp.where(held, 0, grad))

    def _aim(self, point: Point, direction: Array) -> tuple[Array, line_search.LineSearch]:
        xp = namespace(direction)
        grad = self.region.projected_gradient(point.x, point.evaluation.grad)
        wanted = self.region.free(point.x, grad) & xp.isfinite(direction)
        direction = self.region.usable(xp.where(wanted, direction, 0), point.x, grad)
        value = self.region.penalised(point.x, point.evaluation.value)
        return direction, line_search.begin(value, dot(grad, direction))

    def _judge(
        self, state: DescentState, here: Point, trial: Point
    ) -> tuple[line_search.LineSearch, Array, Array]:
        xp, region = namespace(trial.x), self.region
        value0 = region.penalised(here.x, here.evaluation.value)
        value = region.penalised(trial.x, trial.evaluation.value)
        grad0 = region.projected_gradient(here.x, here.evaluation.grad)
        # The penalty's share of the gradient is the same over the whole step.
        grad = trial.evaluation.grad + (0 if region.l1 is None else grad0 - here.evaluation.grad)
        # A path that an edge has bent is judged along its chord.
        bent = region.on_edge(trial.x) & (state.direction != 0)
        chord = xp.where(bent, (trial.x - here.x) / state.search.length, state.direction)
        noise = rounding(value0) if self.noise is None else self.noise * abs(value0)
        return line_search.advance(
            state.search, value0, dot(grad0, chord), value, dot(grad, chord), noise, bent.any()
        )


def rounding(value: Array) -> Array:
    """Return how far rounding may have moved `value`."""
    return NOISE_ULPS * np.finfo(value.dtype).eps * abs(value)
