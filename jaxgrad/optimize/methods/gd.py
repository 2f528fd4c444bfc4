"""Gradient descent, at a fixed rate or with a line search.

At a fixed rate η it is the proximal gradient method, x ← prox(x - η g), where prox clips to the
bounds, or soft-thresholds by η times the L1 weights (ISTA). With a line search, the first trial
has the Barzilai-Borwein rate sᵀs / sᵀy, for the last step s and its change of gradient y.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.methods.descent import Move, Restart
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point


class UpdateState(NamedTuple):
    """The state of a method that accepts every trial."""

    trial: Array
    memory: Any = None
    history: Any = None  # What the method notes of its updates. It does not steer them.
    carry: Any = None  # The user's, with which the trial is to be evaluated.

    @property
    def accepted(self) -> Array:
        return jnp.bool_(True)

    @property
    def stalled(self) -> Array:
        return jnp.bool_(False)


class GradientDescent(NamedTuple):
    """`x -= rate * grad`."""

    rate: Array | float
    region: Region = Region()

    def init(self, x0: Array) -> UpdateState:
        return UpdateState(x0)

    def advance(self, state: UpdateState, here: Point, evaluation: Evaluation) -> UpdateState:
        rate = jnp.asarray(self.rate, state.trial.dtype)
        return UpdateState(self.region.proximal(state.trial - rate * evaluation.grad, rate))


class SteepestDescent(NamedTuple):
    """Straight downhill, first at the rate that would have suited the last step."""

    def init(self, x0: Array) -> Array:
        return jnp.zeros((), x0.dtype)

    def propose(self, rate: Array, move: Move) -> tuple[Array, Array]:
        suited = dot(move.step, move.step) / dot(move.step, move.change)
        rate = jnp.where(rate > 0, rate, 1 / largest(move.grad))
        rate = jnp.where((suited > 0) & jnp.isfinite(suited), suited, rate)
        return rate, -rate * move.grad

    def forget(self, rate: Array, restart: Restart) -> Array:
        return rate
