"""Gradient descent: the textbook update at a fixed rate."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point


class UpdateState(NamedTuple):
    """The state of a method that accepts every trial."""

    trial: Array
    memory: Any = None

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
