"""Directions for many coefficients: L-BFGS in standardised coordinates."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.logistic.flattening import Flattening, Solve
from jaxgrad.logistic.objective import Penalty, level
from jaxgrad.logistic.scales import Scales
from jaxgrad.optimize.methods.descent import Move
from jaxgrad.optimize.methods.lbfgs import Pairs, corrected, no_pairs, remember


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
        x, curvature, (l2, l1) = move.point.x, move.point.evaluation.curvature, self.penalty
        scales = self.scales or Scales(curvature)
        solve: Solve = functools.partial(scales.solve, l2, free=move.free)
        if isinstance(curvature, Flattening):
            solve = curvature.corrected(solve, scales.moments.corner, x, l2)

        def standardise(vector: Array) -> Array:
            return level(solve(level(vector, self.outputs, l1) * move.free), self.outputs, l1)

        pairs = remember(memory[0], move.step, move.change)
        size = (move.step * move.change).sum() / (standardise(move.change) * move.change).sum()
        size = jnp.where((size > 0) & jnp.isfinite(size), size, memory[1])
        return (pairs, size), -corrected(pairs, move.grad, lambda v: size * standardise(v))
