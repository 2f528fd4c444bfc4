"""Krylov solvers that need only products with a matrix, and a few vectors of memory.

BiCGStab(2) solves a square system A x = b. A cycle takes two steps of biconjugate gradients, and
then minimises the residual over r, A r and A²r. Its polynomial may so have complex roots, where
that of plain BiCGStab stalls, as it does under strong convection.

CGLS minimises ‖A x - b‖² + λ ‖x‖². It is conjugate gradients on (AᵀA + λ) x = Aᵀb, but updates
b - A x in place of that system's residual, and so keeps the digits that AᵀA would lose.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.differences import Function
from jaxgrad.optimize.linalg import FLAT_ULPS, dot

# BiCGStab has failed after this many products for each unknown.
_PRODUCTS_EACH = 8
# A grid of a million unknowns takes about a quarter of this.
_MOST_PRODUCTS = 20_000


def _share(part: Array, whole: Array) -> Array:
    """Return the quotient, or 0 where a solve has ended exactly or broken down."""
    quotient = part / whole
    return jnp.where(jnp.isfinite(quotient), quotient, 0)


class _Cycle(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    rho: Array
    alpha: Array
    best: Array
    least: Array  # The squared residual of `best`.
    products: Array


def bicgstab(product: Function, target: Array, goal: Array | float) -> tuple[Array, Array]:
    """Return the best x found for a `target` of length 1, and if its residual is within `goal`."""
    eps, most = jnp.finfo(target.dtype).eps, min(_PRODUCTS_EACH * len(target), _MOST_PRODUCTS)

    def cycle(now: _Cycle) -> _Cycle:
        rho = dot(target, now.residual)
        u0 = now.residual - now.alpha * _share(rho, now.rho) * now.direction
        u1 = product(u0)
        first = _share(rho, dot(target, u1))
        r0 = now.residual - first * u1
        r1 = product(r0)

        following = dot(target, r1)
        beta = first * _share(following, rho)
        x, u0, u1 = now.x + first * u0, r0 - beta * u0, r1 - beta * u1
        u2 = product(u1)
        alpha = _share(following, dot(target, u2))
        r0, r1 = r0 - alpha * u1, r1 - alpha * u2
        r2 = product(r1)

        square, across, along = dot(r1, r1), dot(r1, r2), dot(r0, r1)
        slant = _share(across, square)
        rest = r2 - slant * r1
        omega = _share(dot(r0, rest), dot(rest, rest))
        gamma = _share(along, square) - slant * omega
        x, residual = x + alpha * u0 + gamma * r0 + omega * r1, r0 - gamma * r1 - omega * r2
        size = dot(residual, residual)
        best, least = jnp.where(size < now.least, x, now.best), jnp.fmin(size, now.least)
        # A residual that has grown by 1 / eps has lost every digit of the target.
        is_alive = (size < eps**-2) & (omega * following != 0)
        products = jnp.where(is_alive, now.products + 4, _MOST_PRODUCTS)
        direction = u0 - gamma * u1 - omega * u2
        return _Cycle(x, residual, direction, -omega * following, alpha, best, least, products)

    zeros, one = jnp.zeros_like(target), jnp.ones((), target.dtype)
    last = jax.lax.while_loop(
        lambda now: (now.least > goal**2) & (now.products < most),
        cycle,
        _Cycle(zeros, target, zeros, one, 0 * one, zeros, one, jnp.int32(0)),
    )
    return last.best, last.least <= goal**2


class CglsState(NamedTuple):
    """An iterate of CGLS."""

    x: Array
    residual: Array
    direction: Array
    slope: Array  # The squared length of the gradient.
    gain: Array  # How far the objective has fallen from 1,
    last_gain: Array  # and how far in the last of the
    steps: Array


def cgls(
    forward: Function,
    backward: Function,
    target: Array,
    damping: Array,
    reduction: float,
    is_enough: Callable[[CglsState], Array],
    gradient: Array,
) -> tuple[Array, Array]:
    """Return x for a `target` of length 1, and whether it also solves the undamped problem.

    That takes the `gradient`, Aᵀ`target`, falling by `reduction` or to its rounding. The solve also
    ends at an iterate that `is_enough`.
    """
    slope = dot(gradient, gradient)
    goal = jnp.maximum(reduction**2 * slope, (FLAT_ULPS * jnp.finfo(slope.dtype).eps) ** 2)

    def step(now: CglsState) -> CglsState:
        image = forward(now.direction)
        length = _share(now.slope, dot(image, image) + damping * dot(now.direction, now.direction))
        x, residual = now.x + length * now.direction, now.residual - length * image
        gradient = backward(residual) - damping * x
        slope, gain = dot(gradient, gradient), length * now.slope
        # The gradient is normal to the last direction until it is all rounding. Then CGLS diverges.
        is_rounding = 2 * jnp.abs(dot(gradient, now.direction)) > now.slope
        direction, slope = (
            gradient + slope / now.slope * now.direction,
            jnp.where(is_rounding, 0, slope),
        )
        return CglsState(x, residual, direction, slope, now.gain + gain, gain, now.steps + 1)

    def goes_on(now: CglsState) -> Array:
        return (now.slope > goal) & (2 * now.steps < _MOST_PRODUCTS) & ~is_enough(now)

    zero = jnp.zeros_like(slope)
    first = CglsState(jnp.zeros_like(gradient), target, gradient, slope, zero, zero, jnp.int32(0))
    last = jax.lax.while_loop(goes_on, step, first)
    return last.x, (last.slope <= goal) & (damping**2 * dot(last.x, last.x) <= goal)
