"""The Jacobian of many residuals by many unknowns, known only by its products with vectors.

For z with independent entries of variance 1, the mean of (J z)ᵢ² is the squared length of row i,
and that of (Jᵀz)ⱼ² the squared length of column j. A few such probes give each to about a quarter,
which is all that a scaling needs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.data.minibatches import hashed
from jaxgrad.optimize import differences
from jaxgrad.optimize.differences import Function
from jaxgrad.optimize.linalg import dot
from jaxgrad.optimize.objective import Objective

PROBES = 8
# Up to this many unknowns a factorisation takes a fraction of a second, whatever the conditioning.
_DENSE_UNKNOWNS = 500
# A Jacobian of more entries than this takes gigabytes to factor,
_DENSE_ENTRIES = 1 << 26
# unless it has so few columns that products would need about as much.
_FEW_UNKNOWNS = 32


def is_matrix_free(objective: Objective, seeks_root: bool) -> bool:
    """Whether the Jacobian is too large to form."""
    n, m = objective.layout.size, objective.count_residuals
    if n > _FEW_UNKNOWNS and max(m, n) * n > _DENSE_ENTRIES:
        return True
    # In forward mode alone, each product with Jᵀ costs as much as all of J.
    return n > _DENSE_UNKNOWNS and ((seeks_root and m == n) or objective.modes.reverse)


class Products(NamedTuple):
    residuals: Array
    aux: Any
    forward: Function  # v -> J v.
    backward: Function  # u -> Jᵀu.


def products_at(objective: Objective, x: Array) -> Products:
    """Linearise the residuals, in whichever modes the function has."""
    modes = objective.modes

    def plain(x: Array) -> Array:
        return objective.residuals(x)[0]

    if not modes.reverse:
        return Products(
            *objective.residuals(x),
            lambda v: jax.jvp(plain, (x,), (v,))[1],
            lambda u: modes.gradient(lambda x: dot(u, plain(x)))(x),
        )
    if modes.forward:
        residuals, forward, aux = jax.linearize(objective.residuals, x, has_aux=True)
        transposed = jax.linear_transpose(forward, x)
        return Products(residuals, aux, forward, lambda u: transposed(u)[0])
    residuals, pull, aux = jax.vjp(objective.residuals, x, has_aux=True)

    def push(v: Array) -> Array:
        if modes.reverse_twice:
            return jax.vjp(pull, jnp.ones_like(residuals))[1]((v,))[0]
        return differences.along(plain, x, v, objective.bounds)

    return Products(residuals, aux, push, lambda u: pull(u)[0])


def probe(number: Array, like: Array) -> Array:
    """Return uniform entries of variance 1. Mere signs would cancel between equal terms."""
    places = jnp.arange(len(like), dtype=jnp.uint32) * PROBES + number.astype(jnp.uint32)
    return ((hashed(places) >> 8).astype(like.dtype) * 2.0**-23 - 1) * 3**0.5


def length(vectors: Array) -> Array:
    """Return the Euclidean length along the first axis, squaring only ratios."""
    size = jnp.abs(vectors).max(axis=0)
    unit = jnp.where(size > jnp.finfo(size.dtype).tiny, size, 1)
    return size * jnp.sqrt(jnp.square(vectors / unit).sum(axis=0))
