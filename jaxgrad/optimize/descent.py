"""The method that searches along a direction, whichever model of the objective supplies it."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize import linesearch
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point, select

# The rounding noise of a value, in units of its last digit. Too few, and a search fails on noise.
_NOISE_ULPS = 64


class Move(NamedTuple):
    """What a turn taught. Unless a step was just taken, `step` and `change` are zero."""

    accepted: Array  # Whether `point` is new, and so needs a direction.
    point: Point
    grad: Array  # At `point`, less what bounds or a penalty hold back.
    step: Array  # From the previous point.
    change: Array  # Of the gradient over `step`.
    length: Array  # Of `step`, in units of the direction that was proposed.


class Model(Protocol):
    """A source of directions."""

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
    direction: Array  # From the current point.
    search: linesearch.Search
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
        zero, no = jnp.zeros((), x0.dtype), jnp.bool_(False)
        search = linesearch.begin(zero, zero)
        return DescentState(x0, no, no, jnp.zeros_like(x0), search, self.model.init(x0))

    def advance(self, state: DescentState, here: Point, evaluation: Evaluation) -> DescentState:
        region = self.region
        first = jnp.isinf(here.evaluation.value)
        trial = Point(state.trial, evaluation)
        search, stepped, failed = self._judge(state, here, trial)
        accepted = stepped | first

        point = select(accepted, trial, here)
        grad = region.steepest(point.x, point.evaluation.grad)
        step = jnp.where(stepped, trial.x - here.x, 0)
        change = jnp.where(stepped, evaluation.grad - here.evaluation.grad, 0)
        move = Move(accepted, point, grad, step, change, state.search.length)
        memory, direction = self.model.propose(state.memory, move)

        direction = jnp.where(accepted, direction, state.direction)
        value = region.penalised(point.x, point.evaluation.value)
        search = select(accepted, linesearch.begin(value, (grad * direction).sum(axis=0)), search)
        following = region.confine(point.x + search.length * direction, point.x, grad)
        return DescentState(following, accepted, failed & ~first, direction, search, memory)

    def _judge(
        self, state: DescentState, here: Point, trial: Point
    ) -> tuple[linesearch.Search, Array, Array]:
        value0 = self.region.penalised(here.x, here.evaluation.value)
        value = self.region.penalised(trial.x, trial.evaluation.value)
        slope0 = (here.evaluation.grad * state.direction).sum(axis=0)
        slope = (trial.evaluation.grad * state.direction).sum(axis=0)
        noise = _NOISE_ULPS * jnp.finfo(value.dtype).eps if self.noise is None else self.noise
        return linesearch.advance(state.search, value0, slope0, value, slope, noise * abs(value0))
