"""Robust losses for least squares: M-estimation, posed as a sum of squares.

With C the scale and z = (r / C)², each squared residual r² is replaced by C² ρ(z):

    "huber"      ρ = z up to z = 1, and 2√z - 1 beyond
    "soft_l1"    ρ = 2 (√(1 + z) - 1)
    "cauchy"     ρ = log(1 + z)

That is the square of the smooth residual sign(r) C √ρ, so every method minimises it as it is.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def _huber(u: Array) -> Array:
    return jnp.where(abs(u) > 1, jnp.sign(u) * jnp.sqrt(2 * jnp.maximum(abs(u), 1) - 1), u)


def _soft_l1(u: Array) -> Array:
    return u * jnp.sqrt(2 / (1 + jnp.hypot(1, u)))


def _cauchy(u: Array) -> Array:
    # Near zero the root has no derivative, and its series is exact to rounding.
    is_small = u**4 < jnp.finfo(u.dtype).eps
    size = jnp.where(is_small, 1, abs(u))
    large = jnp.maximum(size, 1)
    log = 2 * jnp.log(large) + jnp.log1p((size / large / large) ** 2)
    return jnp.where(is_small, u - u**3 / 4, jnp.sign(u) * jnp.sqrt(log))


# Each gives sign(u) √ρ(u²).
LOSSES: dict[str, Callable[[Array], Array]] = {
    "huber": _huber,
    "soft_l1": _soft_l1,
    "cauchy": _cauchy,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    name: str = dataclasses.field(metadata={"static": True})
    scale: Array

    def __call__(self, residuals: Array) -> Array:
        """Return the residuals whose squares are the losses of these."""
        return self.scale * LOSSES[self.name](residuals / self.scale)

    def influence(self, residuals: Array) -> tuple[Array, Array]:
        """Return ψ, the derivative of half of each loss, and ψ's own derivative."""
        psi = jax.grad(lambda residuals: jnp.square(self(residuals)).sum() / 2)
        return jax.jvp(psi, (residuals,), (jnp.ones_like(residuals),))
