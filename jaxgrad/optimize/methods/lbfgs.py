"""BFGS and L-BFGS directions, d = -H g, where H stands for the inverse Hessian.

A step s that changes the gradient by y, with sᵀy > 0, updates H to

    H ← (I - ρ s yᵀ) H (I - ρ y sᵀ) + ρ s sᵀ,    ρ = 1 / sᵀy.

`DenseBfgs` keeps the matrix, and first enlarges it by sᵀy / yᵀHy if that is over 1 (self-scaling).
`LimitedMemoryBfgs` keeps the last pairs as the rows of S and Y, and applies them to a diagonal H₀
in the compact form, with R the triangle of SYᵀ and D its diagonal:

    a = R⁻¹ S g,    r = H₀ (g - Yᵀa),    H g = r + Sᵀ R⁻ᵀ (D a - Y r).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.branches import only_if
from jaxgrad.optimize.linalg import dot, largest, largest_each, times, tolerance
from jaxgrad.optimize.methods.descent import Model, Move, Restart

# More pairs save steps, and cost time and memory in proportion.
_PAIRS = 10
# Up to this size the whole matrix takes about the work of the pairs, in a third of the kernels.
_WHOLE_SIZE = 32


def bfgs(size: int) -> Model:
    """Return the model for a vector of this size."""
    return DenseBfgs() if size <= _WHOLE_SIZE else LimitedMemoryBfgs()


class DenseMemory(NamedTuple):
    inverse: Array  # Of the Hessian.
    fresh: Array  # Whether no step has set its size yet.


class DenseBfgs(NamedTuple):
    """The inverse Hessian as a matrix."""

    def init(self, x0: Array) -> DenseMemory:
        return DenseMemory(jnp.zeros((len(x0), len(x0)), x0.dtype), jnp.bool_(True))

    def forget(self, memory: DenseMemory, restart: Restart) -> DenseMemory:
        inverse = times(restart.axes.T, restart.axes)
        # A coordinate that the test left out keeps its own entry.
        kept = jnp.where(inverse.diagonal() > 0, 0, memory.inverse.diagonal())
        return DenseMemory(inverse + jnp.diag(kept), restart.sure.any())

    def propose(self, memory: DenseMemory, move: Move) -> tuple[DenseMemory, Array]:
        inverse, fresh = memory
        step, change = _in_units_of_change(move.step, move.change)
        image = dot(change, inverse)
        curvature, expected = dot(step, change), dot(image, change)
        useful = (curvature > 0) & (expected > 0) & jnp.isfinite(curvature)
        # BFGS soon mends a matrix that is too large, and only slowly one that is too small.
        growth = jnp.maximum(curvature / expected, jnp.where(fresh, 0, 1))
        growth, curvature = jnp.where(useful, growth, 1), jnp.where(useful, curvature, jnp.inf)
        half = ((1 + growth * expected / curvature) / 2 * step - growth * image) / curvature
        inverse = growth * inverse + (step[:, None] * half + half[:, None] * step)
        fresh &= ~useful

        def first() -> tuple[Array, Array]:
            diagonal, step = _first_step(move)
            return jnp.diag(diagonal), step

        inverse, step = only_if(fresh, first, (inverse, -dot(move.grad, inverse)))
        return DenseMemory(inverse, fresh), step


class Pairs(NamedTuple):
    """Steps S and changes of gradient Y, in a ring whose slot `head` is written next."""

    steps: Array
    changes: Array
    curvatures: Array  # The diagonal of SYᵀ.
    # The inverse of the part of SYᵀ that pairs a step with a change no older than itself. An
    # empty slot has a row and a column of zeros, so the order of the ring never matters.
    weights: Array
    head: Array


def no_pairs(x0: Array) -> Pairs:
    """Return an empty ring for vectors like `x0`."""
    ring, small = jnp.zeros((_PAIRS, len(x0)), x0.dtype), jnp.zeros((_PAIRS, _PAIRS), x0.dtype)
    return Pairs(ring, ring, small[0], small, jnp.int32(0))


def remember(pairs: Pairs, step: Array, change: Array) -> Pairs:
    """Add a pair if it shows positive curvature. A pair of zeros does not."""
    step, change = _in_units_of_change(step, change)
    curvature = dot(step, change)
    useful = (curvature > 0) & jnp.isfinite(curvature)
    steps = pairs.steps.at[pairs.head].set(step)
    slot = jnp.arange(_PAIRS) == pairs.head
    weights = jnp.where(slot[:, None] | slot, 0, pairs.weights)
    column = (slot - dot(weights, dot(steps, change))) / curvature
    return Pairs(
        steps=steps,
        changes=pairs.changes.at[pairs.head].set(change),
        curvatures=jnp.where(slot, curvature, pairs.curvatures),
        weights=jnp.where(slot & useful, column[:, None], weights),
        head=(pairs.head + useful) % _PAIRS,
    )


def corrected(pairs: Pairs, grad: Array, initial: Callable[[Array], Array]) -> Array:
    """Multiply `grad` by the inverse Hessian `initial`, as the pairs correct it.

    Each of the usual two loops over the pairs is two matrix products here.
    """
    steps, changes, curvatures, weights, _ = pairs
    shares = dot(weights, dot(steps, grad))
    inner = initial(grad - dot(shares, changes))
    return inner + dot(dot(curvatures * shares - dot(changes, inner), weights), steps)


class LimitedMemory(NamedTuple):
    pairs: Pairs
    diagonal: Array  # The inverse Hessian that the pairs correct.
    fresh: Array


class LimitedMemoryBfgs(NamedTuple):
    """The last few steps, and a diagonal that learns the units of the coordinates from them all."""

    def init(self, x0: Array) -> LimitedMemory:
        return LimitedMemory(no_pairs(x0), jnp.ones_like(x0), jnp.bool_(True))

    def forget(self, memory: LimitedMemory, restart: Restart) -> LimitedMemory:
        pairs = memory.pairs._replace(weights=jnp.zeros_like(memory.pairs.weights))
        diagonal = jnp.square(restart.spacing / largest(restart.spacing))
        return LimitedMemory(pairs, jnp.where(diagonal > 0, diagonal, 1), restart.sure.any())

    def propose(self, memory: LimitedMemory, move: Move) -> tuple[LimitedMemory, Array]:
        pairs, old = remember(memory.pairs, move.step, move.change), memory.diagonal
        step, change = _in_units_of_change(move.step, move.change)
        # The diagonal of a BFGS update of the diagonal Hessian, first sized to fit the step.
        curvature, pushed = dot(step, change), step / old
        kept = (1 - pushed * step / dot(pushed, step)) * (dot(old * change, change) / curvature)
        new = old / (kept + old * change * change / curvature)
        diagonal = jnp.where((curvature > 0) & (new > 0) & (new < jnp.inf), new, old)
        fresh = memory.fresh & ~(curvature > 0)
        uphill = corrected(pairs, move.grad, lambda vector: diagonal * vector)
        diagonal, step = only_if(fresh, lambda: _first_step(move), (diagonal, -uphill))
        return LimitedMemory(pairs, diagonal, fresh), step


def _in_units_of_change(step: Array, change: Array) -> tuple[Array, Array]:
    """Scale a pair, which changes no direction, so that no product of its entries overflows."""
    unit = largest(change)
    unit = jnp.where(unit > jnp.finfo(unit.dtype).tiny, unit, jnp.inf)
    # XLA stores a quotient. Anything cheaper it would work out again for each entry of a matrix.
    return step / unit, change / unit


def _first_step(move: Move) -> tuple[Array, Array]:
    """Return a diagonal inverse Hessian, up to a factor, and a step, from the point alone.

    A small coordinate is taken to have small units only as far as its slope is steep to match, so
    one that is small by chance is not held back. The step moves none by more than half a unit.
    """
    x, grad = jnp.abs(move.point.x), move.grad
    size = jnp.where(x > 0, x, 1)
    top, effect = largest_each(size, size * grad)
    units = jnp.maximum(x, jnp.fmin(effect / jnp.abs(grad), top))
    diagonal = jnp.square(units / top)
    # A large coordinate may be an offset, so its size tells nothing of how far it should move.
    most = jnp.maximum(jnp.minimum(units, 1) / 2, tolerance(x) * x)
    return diagonal, -diagonal * grad / largest(diagonal * grad / most)
