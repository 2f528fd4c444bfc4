"""Directions from a whole matrix of curvature: Newton's if each pass brings one, else BFGS."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad.logistic.objective import Penalty, level
from jaxgrad.optimize.methods.descent import Move
from jaxgrad.optimize.region import Region, orthant
from jaxgrad.runtime.programs import outermost

# With an L1 penalty, each round of a step's search costs one factorisation and no pass.
_MOST_ROUNDS = 64
# The shares of Newton's step that a round compares. More pin more coordinates at once.
_LENGTHS = 0.5 ** np.arange(7)
# A step that meets less than this share of the modelled curvature has measured only rounding.
_LEAST_SEEN = 1e-8
# The factor by which the floor rises until a factorisation succeeds.
_FLOOR_GROWTH = 100


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseModel:
    """A `Model` for `Descent`. `hessian` is a first guess at the loss's, or None for Newton."""

    hessian: Array | None
    penalty: Penalty
    floor: float  # The least curvature of any direction, relative to that of its columns.
    outputs: int = dataclasses.field(metadata={"static": True})

    def init(self, x0: Array) -> Array | None:
        return None if self.hessian is None else self.hessian + jnp.diag(self.penalty.l2)

    def propose(self, memory: Array | None, move: Move) -> tuple[Array | None, Array]:
        if memory is None:
            matrix = move.point.evaluation.curvature + jnp.diag(self.penalty.l2)
        else:
            matrix = memory = _bfgs(memory, move.step, move.change)
        return memory, self.step(matrix, move.point.x, move.grad)

    def step(self, matrix: Array, x: Array, steepest: Array) -> Array:
        """Return the step to the least point of the quadratic model, in the orthant of `x`."""
        l1 = self.penalty.l1
        if l1 is None:
            step = -_solve(matrix, steepest, self.floor)
        else:
            step = _orthant_step(matrix, x, steepest, l1 > 0, self.floor)
        return level(step, self.outputs, l1)


def newton_step(model: DenseModel, hessian: Any, x: Any, grad: Any) -> tuple[np.ndarray, float]:
    """Return the step under the loss's `hessian`, and the decrease that its slope promises."""
    found = np.asarray(_newton_step(dataclasses.replace(model, hessian=hessian), x, grad))
    return found[:-1], found[-1]


@outermost
def _newton_step(model: DenseModel, x: Array, grad: Array) -> Array:
    steepest = Region(l1=model.penalty.l1).steepest(x, grad)
    step = model.step(model.init(x), x, steepest)  # type: ignore[arg-type]
    return jnp.append(step, -steepest @ step)


def _bfgs(matrix: Array, step: Array, change: Array) -> Array:
    expected = matrix @ step
    seen, modelled = change @ step, expected @ step
    updated = matrix + jnp.outer(change, change / seen) - jnp.outer(expected, expected / modelled)
    return jnp.where((seen > _LEAST_SEEN * modelled) & (modelled > 0), updated, matrix)


def _solve(matrix: Array, vector: Array, floor: float, free: Array | bool = True) -> Array:
    """Solve for the `free` coordinates, scaled so that the units of the columns do not matter."""
    diagonal = jnp.diagonal(matrix)
    free &= diagonal > 0
    scale = jnp.where(free, lax.rsqrt(diagonal), 0)

    def factorise(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        scaled = matrix * jnp.outer(scale, scale) + jnp.diag(jnp.where(free, carry[1], 1))
        return lax.linalg.cholesky(scaled, symmetrize_input=False), carry[1] * _FLOOR_GROWTH

    # Rounding can leave a singular matrix slightly indefinite, and then the floor is raised.
    start = jnp.full_like(matrix, jnp.nan), jnp.float64(floor)
    factor, _ = lax.while_loop(lambda c: jnp.isnan(c[0][-1, -1]) & (c[1] < 1), factorise, start)
    return scale * jax.scipy.linalg.cho_solve((factor, True), scale * vector)


def _orthant_step(matrix: Array, x: Array, steepest: Array, bounded: Array, floor: float) -> Array:
    """An active-set search: solve for the free coordinates, and pin those that reach zero."""
    side = orthant(x, steepest)

    def search(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        step, free, _, rounds = carry
        newton = -_solve(matrix, steepest + matrix @ step, floor, free)
        room = jnp.where(bounded & (newton * side < 0), -(x + step) / newton, jnp.inf)
        # The length that pins one coordinate always gains. A longer one may pin many at once.
        lengths = jnp.maximum(jnp.append(_LENGTHS, 0), jnp.minimum(room.min(), 1))[:, None]
        pinned = room <= lengths
        steps = jnp.where(pinned, -x, step + lengths * newton)
        best = jnp.argmin(((steepest + steps @ matrix / 2) * steps).sum(axis=1))
        step, pinned = steps[best], pinned[best]
        released = ~pinned.any() & ~free & ((steepest + matrix @ step) * side < 0)
        return step, (free & ~pinned) | released, (pinned | released).any(), rounds + 1

    start: tuple[Array, ...] = (
        jnp.zeros_like(x),
        ~bounded | (side != 0),
        jnp.bool_(True),
        jnp.int32(0),
    )
    return lax.while_loop(lambda carry: carry[2] & (carry[3] < _MOST_ROUNDS), search, start)[0]
