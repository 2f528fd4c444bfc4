"""Modified Newton directions, which go downhill where the Hessian H is indefinite too.

With few parameters, H is scaled to about a unit diagonal and factored as V Λ Vᵀ, and

    d = -V |Λ|⁻¹ Vᵀ g        (saddle-free Newton).

With many, H d = -g is solved by truncated conjugate gradients on Hessian-vector products, until the
residual has fallen by the forcing term min(0.1, √(‖g‖∞ / the largest ‖g‖∞ so far)) (Newton-CG).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.linalg import FLAT_ULPS, balanced_eigh, conjugate_gradient, dot, largest
from jaxgrad.optimize.methods.descent import Move, Restart
from jaxgrad.optimize.objective import Objective

# Above this size, forming and factoring the Hessian costs more than solving by products with it.
_DENSE_SIZE = 128
# The least that a solve by products must shrink the gradient by. It asks for more near the end.
_LOOSEST = 0.1


class Newton(NamedTuple):
    """Its memory is the largest gradient so far, by which it tells how near the end it is."""

    objective: Objective

    def init(self, x0: Array) -> Array:
        return jnp.zeros((), x0.dtype)

    def forget(self, peak: Array, restart: Restart) -> Array:
        return peak

    def propose(self, peak: Array, move: Move) -> tuple[Array, Array]:
        size = largest(move.grad)
        peak = jnp.maximum(peak, size)
        solve = self._factored if len(move.grad) <= _DENSE_SIZE else self._iterated
        step = jax.lax.cond(move.accepted, lambda: solve(move, size / peak), lambda: move.step)
        usable = (dot(step, move.grad) < 0) & jnp.isfinite(step).all()
        return peak, jnp.where(usable, step, -move.grad / size)

    def _factored(self, move: Move, progress: Array) -> Array:
        values, vectors = balanced_eigh(self.objective.hessian(move.point.x), move.free)
        # Negative curvature is turned round, so the step leaves a saddle and does not seek it.
        values, slopes = jnp.abs(values), dot(move.grad, vectors)
        # Along a direction with no curvature, such as a softmax's, the slope may be only noise.
        is_firm = values > FLAT_ULPS * jnp.finfo(values.dtype).eps * largest(values)
        return -dot(vectors, jnp.where(is_firm, slopes / values, 0))

    def _iterated(self, move: Move, progress: Array) -> Array:
        product = self.objective.hessian_product(move.point.x)
        reduction = jnp.minimum(_LOOSEST, jnp.sqrt(progress))
        return conjugate_gradient(
            lambda vector: jnp.where(move.free, product(vector), 0),
            -move.grad,
            reduction,
            jnp.int32(move.accepted * len(move.grad)),
        )[0]
