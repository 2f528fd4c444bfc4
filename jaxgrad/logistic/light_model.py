"""Directions for many coefficients: L-BFGS in standardised coordinates."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.logistic.objective import Moments, Penalty, level
from jaxgrad.logistic.scales import Scales
from jaxgrad.optimize.descent import Move
from jaxgrad.optimize.lbfgs import Pairs, corrected, no_pairs, remember
from jaxgrad.optimize.stepper import Point


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LightModel:
    """A `Model` for `Descent`. `scales` are fixed, or None to take each evaluation's moments."""

    scales: Scales | None
    penalty: Penalty
    outputs: int = dataclasses.field(metadata={"static": True})

    def init(self, x0: Array) -> tuple[Pairs, Array]:
        return no_pairs(x0), jnp.float64(1)

    def propose(self, memory: tuple[Pairs, Array], move: Move) -> tuple[tuple[Pairs, Array], Array]:
        scales, (l2, l1) = self.scales or Scales(move.point.evaluation.curvature), self.penalty

        def standardise(vector: Array) -> Array:
            vector = level(vector, self.outputs, l1) * move.free
            return level(scales.solve(l2, vector, move.free), self.outputs, l1)

        pairs = remember(memory[0], move.step, move.change)
        size = (move.step * move.change).sum() / (standardise(move.change) * move.change).sum()
        size = jnp.where((size > 0) & jnp.isfinite(size), size, memory[1])
        return (pairs, size), -corrected(pairs, move.grad, lambda v: size * standardise(v))


def intercept_step(moments: Moments, point: Point) -> np.ndarray:
    """Return Newton's step in the intercepts alone, whose gradient no penalty can price."""
    step = np.zeros(moments.edge.shape)
    if moments.edge[:, -1].any():
        pull = point.evaluation.grad.reshape(step.shape)[:, -1]
        step[:, -1] = -np.linalg.lstsq(moments.corner, pull, rcond=1e-13)[0]
    return step.ravel()
