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

import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace, only_if, select
from jaxgrad.optimize.linalg import dot, largest, largest_each, times, tolerance
from jaxgrad.optimize.methods.descent import Model, Move, Restart

# More pairs save steps, and cost time and memory in proportion.
PAIRS = 10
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
        xp = namespace(x0)
        return DenseMemory(xp.zeros((len(x0), len(x0)), x0.dtype), xp.bool_(True))

    def forget(self, memory: DenseMemory, restart: Restart) -> DenseMemory:
        xp, inverse = namespace(memory.inverse), times(restart.axes.T, restart.axes)
        # A coordinate that the test left out keeps its own entry.
        kept = xp.where(inverse.diagonal() > 0, 0, memory.inverse.diagonal())
        return DenseMemory(inverse + xp.diag(kept), restart.sure.any())

    def propose(self, memory: DenseMemory, move: Move) -> tuple[DenseMemory, Array]:
        xp, (inverse, fresh) = namespace(move.grad), memory
        step, change = _in_units_of_change(move.step, move.change)
        image = dot(change, inverse)
        curvature, expected = dot(step, change), dot(image, change)
        useful = (curvature > 0) & (expected > 0) & xp.isfinite(curvature)
        # BFGS soon mends a matrix that is too large, and only slowly one that is too small.
        growth = xp.maximum(curvature / expected, select(fresh, 0, 1))
        growth, curvature = xp.where(useful, growth, 1), xp.where(useful, curvature, xp.inf)
        half = ((1 + growth * expected / curvature) / 2 * step - growth * image) / curvature
        inverse = growth * inverse + (step[:, None] * half + half[:, None] * step)
        fresh &= ~useful

        def first() -> tuple[Array, Array]:
            # Chance makes one of n coordinates about n times too small. A whole matrix soon learns
            # a unit that is larger still, while one that is too large can throw x onto a plateau.
            diagonal, step = _first_step(move, 4 * len(inverse))
            return xp.diag(diagonal), step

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


def no_pairs(x0: Array, count: int = PAIRS) -> Pairs:
    """Return an empty ring for vectors like `x0`."""
    xp = namespace(x0)
    steps, changes, small = (xp.zeros((count, n), x0.dtype) for n in (len(x0), len(x0), count))
    return Pairs(steps, changes, small[0], small, xp.int32(0))


def remember(pairs: Pairs, step: Array, change: Array) -> Pairs:
    """Add a pair if it shows positive curvature. A pair of zeros does not.

    In NumPy the rings are written in place, so the `pairs` given must not be used again.
    """
    xp = namespace(step)
    step, change = _in_units_of_change(step, change)
    curvature = dot(step, change)
    useful = (curvature > 0) & xp.isfinite(curvature)
    steps = _with_row(pairs.steps, pairs.head, step)
    slot = xp.arange(len(steps)) == pairs.head
    weights = xp.where(slot[:, None] | slot, 0, pairs.weights)
    column = (slot - dot(weights, dot(steps, change))) / curvature
    return Pairs(
        steps=steps,
        changes=_with_row(pairs.changes, pairs.head, change),
        curvatures=xp.where(slot, curvature, pairs.curvatures),
        weights=xp.where(slot & useful, column[:, None], weights),
        head=(pairs.head + useful) % len(steps),
    )


def _with_row(ring: Array, slot: Array, row: Array) -> Array:
    if namespace(row) is not np:
        return ring.at[slot].set(row)
    ring[slot] = row
    return ring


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
        xp = namespace(x0)
        return LimitedMemory(no_pairs(x0), xp.ones_like(x0), xp.bool_(True))

    def forget(self, memory: LimitedMemory, restart: Restart) -> LimitedMemory:
        xp = namespace(memory.diagonal)
        pairs = memory.pairs._replace(weights=xp.zeros_like(memory.pairs.weights))
        diagonal = xp.square(restart.spacing / largest(restart.spacing))
        return LimitedMemory(pairs, xp.where(diagonal > 0, diagonal, 1), restart.sure.any())

    def propose(self, memory: LimitedMemory, move: Move) -> tuple[LimitedMemory, Array]:
        xp = namespace(move.grad)
        pairs, old = remember(memory.pairs, move.step, move.change), memory.diagonal
        step, change = _in_units_of_change(move.step, move.change)
        # The diagonal of a BFGS update of the diagonal Hessian, first sized to fit the step.
        curvature, pushed = dot(step, change), step / old
        kept = (1 - pushed * step / dot(pushed, step)) * (dot(old * change, change) / curvature)
        new = old / (kept + old * change * change / curvature)
        diagonal = xp.where((curvature > 0) & (new > 0) & (new < xp.inf), new, old)
        fresh = memory.fresh & ~(curvature > 0)
        uphill = corrected(pairs, move.grad, lambda vector: diagonal * vector)
        diagonal, step = only_if(fresh, lambda: _first_step(move), (diagonal, -uphill))
        return LimitedMemory(pairs, diagonal, fresh), step


def _in_units_of_change(step: Array, change: Array) -> tuple[Array, Array]:
    """Scale a pair, which changes no direction, so that no product of its entries overflows."""
    unit = largest(change)
    unit = select(unit > np.finfo(unit.dtype).tiny, unit, np.inf)
    # XLA stores a quotient. Anything cheaper it would work out again for each entry of a matrix.
    return step / unit, change / unit


def _first_step(move: Move, trust: float = np.inf) -> tuple[Array, Array]:
    """Return a diagonal inverse Hessian, up to a factor, and a step, from the point alone.

    A small coordinate is taken to have small units only as far as its slope is steep to match, so
    one that is small by chance is not held back. No unit is over `trust` times its coordinate,
    unless that is zero. The step moves none by more than half a unit.
    """
    xp, x, grad = namespace(move.grad), abs(move.point.x), move.grad
    size = xp.where(x > 0, x, 1)
    top, effect = largest_each(size, size * grad)
    units = xp.maximum(x, xp.fmin(effect / xp.abs(grad), top))
    units = xp.where(x > 0, xp.minimum(units, trust * x), units)
    diagonal = xp.square(units / top)
    # A large coordinate may be an offset, so its size tells nothing of how far it should move.
    most = xp.maximum(xp.minimum(units, 1) / 2, tolerance(x) * x)
    return diagonal, -diagonal * grad / largest(diagonal * grad / most)
