"""Directions for many coefficients: L-BFGS around the Hessian's diagonal, with columns centred."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad.logistic.objective import Moments, Penalty, level
from jaxgrad.optimize.descent import Move
from jaxgrad.optimize.stepper import Point

_PAIRS = 10


class History(NamedTuple):
    steps: Array
    changes: Array
    count: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DiagonalModel:
    """A `Model` for `Descent`. `moments` are fixed, or None to take each evaluation's."""

    moments: Moments | None
    penalty: Penalty
    floor: float
    outputs: int = dataclasses.field(metadata={"static": True})

    def init(self, x0: Array) -> History:
        return History(jnp.zeros((_PAIRS, len(x0))), jnp.zeros((_PAIRS, len(x0))), jnp.int32(0))

    def propose(self, memory: History, move: Move) -> tuple[History, Array]:
        moments = self.moments or move.point.evaluation.curvature
        l1 = self.penalty.l1
        free = True if l1 is None else (l1 == 0) | (move.point.x != 0) | (move.grad != 0)
        useful = move.step @ move.change > 0
        slot = jnp.where(useful, memory.count % _PAIRS, _PAIRS)
        memory = History(
            memory.steps.at[slot].set(move.step, mode="drop"),
            memory.changes.at[slot].set(move.change, mode="drop"),
            memory.count + useful,
        )
        held = jnp.minimum(memory.count, _PAIRS)

        def pair(age):
            at = (memory.count - 1 - age) % _PAIRS
            s, y = memory.steps[at] * free, memory.changes[at] * free
            sy = s @ y
            return s, y, jnp.where(sy > 0, 1 / sy, 0)

        def down(age, carry):
            q, alphas = carry
            s, y, rho = pair(age)
            alpha = rho * (s @ q)
            return q - alpha * y, alphas.at[age].set(alpha)

        def up(i, r):
            s, y, rho = pair(held - 1 - i)
            return r + s * (alphas[held - 1 - i] - rho * (y @ r))

        q, alphas = lax.fori_loop(0, held, down, (move.grad, jnp.zeros(_PAIRS)))
        _, y, rho = pair(0)
        gamma = jnp.where(rho > 0, 1 / (rho * (y @ self.solve(moments, y, free))), 1)
        return memory, -lax.fori_loop(0, held, up, gamma * self.solve(moments, q, free))

    def solve(self, moments: Moments, vector: Array, free: Array | bool) -> Array:
        l2, l1 = self.penalty
        solved = solve_unrelated(moments, l2, self.floor, level(vector, self.outputs, l1), free)
        return level(solved, self.outputs, l1)


def solve_unrelated(
    moments: Moments, l2: Array, floor: float, vector: Array, free: Array | bool = True
) -> Array:
    """Apply the inverse of the Hessian that the columns would have if they were uncorrelated."""
    edge, diagonal, _ = moments
    table = vector.reshape(-1, edge.shape[1])
    mean = (edge / jnp.where(edge[:, -1:] > 0, edge[:, -1:], 1)).at[:, -1].set(0)
    spread = jnp.maximum(diagonal - edge * mean, floor * diagonal) + l2.reshape(table.shape)
    usable = ((spread.ravel() > 0) & free).reshape(table.shape)
    scaled = jnp.where(usable, (table - mean * table[:, -1:]) / spread, 0)
    return scaled.at[:, -1].add(-(mean * scaled).sum(axis=1)).ravel()


def intercept_step(moments: Moments, point: Point) -> np.ndarray:
    """Return Newton's step in the intercepts alone, whose gradient no penalty can price."""
    step = np.zeros(moments.edge.shape)
    if moments.edge[:, -1].any():
        pull = point.evaluation.grad.reshape(step.shape)[:, -1]
        step[:, -1] = -np.linalg.lstsq(moments.corner, pull, rcond=1e-13)[0]
    return step.ravel()
