"""BFGS directions: from the last few steps, or from all of them when that is the cheaper."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.descent import Model, Move
from jaxgrad.optimize.linalg import dot, largest

# More pairs save steps, and cost time and memory in proportion.
_PAIRS = 10
# Up to this size the whole matrix takes about the work of the pairs, in a third of the kernels.
_WHOLE_SIZE = 32


def bfgs(size: int) -> Model:
    """Return the model for a vector of this size."""
    return WholeMemory() if size <= _WHOLE_SIZE else LimitedMemory()


class Matrix(NamedTuple):
    inverse: Array  # Of the Hessian.
    fresh: Array  # Whether no step has set its size yet.


class WholeMemory(NamedTuple):
    """The inverse Hessian as a matrix."""

    def init(self, x0: Array) -> Matrix:
        return self.forget(None, jnp.ones_like(x0))

    def forget(self, memory: Matrix | None, scale: Array) -> Matrix:
        return Matrix(jnp.diag(jnp.square(scale / largest(scale))), jnp.bool_(True))

    def propose(self, memory: Matrix, move: Move) -> tuple[Matrix, Array]:
        inverse, fresh = memory
        # In units of the change, so that no scale of the objective overflows a product.
        unit = largest(move.change)
        step, change = move.step / unit, move.change / unit
        image = dot(change, inverse)
        curvature, expected = dot(step, change), dot(image, change)
        useful = (curvature > 0) & (expected > 0) & jnp.isfinite(curvature)
        # BFGS soon mends a matrix that is too large, and only slowly one that is too small.
        growth = jnp.maximum(curvature / expected, jnp.where(fresh, 0, 1))
        half = (1 + growth * expected / curvature) / 2 * step - growth * image
        half, step = jnp.where(useful, half, 0), jnp.where(useful, step / curvature, 0)
        inverse = jnp.where(useful, growth, 1) * inverse + (
            step[:, None] * half + half[:, None] * step
        )
        fresh &= ~useful
        return Matrix(inverse, fresh), _downhill(dot(move.grad, inverse), fresh)


class Pairs(NamedTuple):
    """Steps S and changes of gradient Y, in a ring whose slot `head` is written next."""

    steps: Array
    changes: Array
    curvatures: Array  # The diagonal of SYᵀ.
    # The inverse of the part of SYᵀ that pairs a step with a change no older than itself. An
    # empty slot has a row and a column of zeros, so the order of the ring never matters.
    weights: Array
    head: Array
    diagonal: Array  # The inverse Hessian that the pairs correct, up to the factor `size`.
    size: Array  # 0 until a step has set it.


class LimitedMemory(NamedTuple):
    """The last few steps. Each of the usual two loops over them is two matrix products here."""

    def init(self, x0: Array) -> Pairs:
        ring, small = jnp.zeros((_PAIRS, len(x0)), x0.dtype), jnp.zeros((_PAIRS, _PAIRS), x0.dtype)
        return Pairs(ring, ring, small[0], small, jnp.int32(0), jnp.ones_like(x0), small[0, 0])

    def forget(self, memory: Pairs, scale: Array) -> Pairs:
        return memory._replace(
            weights=jnp.zeros_like(memory.weights),
            diagonal=jnp.square(scale / largest(scale)),
            size=jnp.zeros_like(memory.size),
        )

    def propose(self, memory: Pairs, move: Move) -> tuple[Pairs, Array]:
        memory = _remember(memory, move.step, move.change)
        steps, changes, curvatures, weights, _, diagonal, size = memory
        shares = dot(weights, dot(steps, move.grad))
        inner = jnp.where(size > 0, size, 1) * diagonal * (move.grad - dot(shares, changes))
        mends = dot(curvatures * shares - dot(changes, inner), weights)
        return memory, _downhill(inner + dot(mends, steps), size == 0)


def _remember(memory: Pairs, step: Array, change: Array) -> Pairs:
    """Write a pair at the head, and keep it only if it shows positive curvature."""
    unit = largest(change)
    change = jnp.where(unit > 0, change / unit, 0)
    step = jnp.where(unit > 0, step / unit, 0)
    curvature = dot(step, change)
    useful = (curvature > 0) & jnp.isfinite(curvature)
    steps = memory.steps.at[memory.head].set(step)
    slot = jnp.arange(_PAIRS) == memory.head
    weights = jnp.where(slot[:, None] | slot, 0, memory.weights)
    column = (slot - dot(weights, dot(steps, change))) / curvature
    return memory._replace(
        steps=steps,
        changes=memory.changes.at[memory.head].set(change),
        curvatures=jnp.where(slot, curvature, memory.curvatures),
        weights=jnp.where(slot & useful, column[:, None], weights),
        head=(memory.head + useful) % _PAIRS,
        size=jnp.where(useful, curvature / dot(memory.diagonal * change, change), memory.size),
    )


def _downhill(uphill: Array, fresh: Array) -> Array:
    """With no step to go by, the first trial moves no coordinate by more than 1."""
    return -uphill / jnp.where(fresh, largest(uphill), 1)
