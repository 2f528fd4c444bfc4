"""The likelihood of one row, and what a pass over the rows needs of it.

A row x has the margins z = W x + b, the probabilities p = softmax(z), and for its label y the loss

    ℓ = -log p[y],    ∂ℓ/∂z = p - onehot(y),    ∂²ℓ/∂z² = diag(p) - p pᵀ.

Margins are shaped (outputs, rows). Two classes have one output, the log-odds of the second; more
classes have one each.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import standard_jax

# NumPy's on the host, and JAX's in a compiled loop.
Floats = np.ndarray | Array


class Terms(NamedTuple):
    """What rows contribute to a pass, and once summed, the outcome of the pass.

    A row x, with a 1 appended for the intercept, is multiplied by its entries of the last three,
    which are shaped (any, rows).
    """

    total: Any = None  # Already summed over the rows.
    first: Any = None  # Times x.
    square: Any = None  # Times x², entry by entry.
    outer: Any = None  # Times xxᵀ.


@standard_jax()
def log_likelihood(coef: ArrayLike, intercept: ArrayLike, X: ArrayLike, y: ArrayLike) -> Array:
    """Return the mean log-likelihood of the rows of `X`, or that of one row. Plain JAX.

    For two classes `coef` is shaped (columns,) or (1, columns) and `y` is 0 or 1. For more, `coef`
    is (classes, columns) and `y` counts from 0. Any other label gives NaN.
    """
    coef, X, y = jnp.atleast_2d(coef), jnp.atleast_2d(X), jnp.ravel(y)
    if coef.shape[1] != X.shape[1] or len(y) != len(X):
        raise ValueError(
            f"coef has shape {coef.shape}, X {X.shape} and y {y.shape}. "
            "Pass one coefficient for each column of X, and one label for each row."
        )
    margins = product("ad,nd->an", coef, X) + jnp.reshape(intercept, (-1, 1))
    known = (y[:, None] == jnp.arange(max(len(coef), 2))).any(axis=1)
    return jnp.where(known, rows_log_likelihood(margins, y), jnp.nan).mean()


def gradient_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return the terms of the summed log-loss and its gradient."""
    rows, pull_back = jax.vjp(lambda z: rows_log_likelihood(z, labels), margins)
    return Terms(-product("an,n->a", rows[None], weights)[0], *pull_back(-weights))


def hessian_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return those and the Hessian's: a block for each pair of outputs in the upper triangle."""
    curvature = _row_curvature(margins, *np.triu_indices(len(margins)))
    return gradient_terms(margins, labels, weights)._replace(outer=weights * curvature)


def diagonal_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return those of the gradient, and the moments of the columns under each output's curvature.

    The totals are the loss and the Hessian by the intercepts.
    """
    loss, slopes, *_unused = gradient_terms(margins, labels, weights)
    outputs = np.arange(len(margins))
    own, p = weights * _row_curvature(margins, outputs, outputs), jax.nn.softmax(margins, axis=0)
    across = -product("an,bn->ab", weights * p, p)
    corner = jnp.where(outputs[:, None] == outputs, own.sum(axis=1), across)
    return Terms((loss, corner), jnp.concatenate([slopes, own]), own)


def variance_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return the terms of the columns' moments, with each row counted by its chance of error."""
    # At zero coefficients with two classes this is the weight itself.
    errors = -2 * weights * jnp.expm1(rows_log_likelihood(margins, labels))
    return Terms(errors.sum(), errors[None], errors[None])


def covariance_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return the same, for every pair of columns."""
    total, errors, *_rest = variance_terms(margins, labels, weights)
    return Terms(total, errors, outer=errors)


def product(subscripts: str, first: ArrayLike, second: ArrayLike) -> Array:
    """Return an `einsum` at full precision. On a CPU it is also the cheapest way to sum."""
    return jnp.einsum(subscripts, first, second, precision=backend.tuning().precision)


def log_probabilities(margins: Array) -> Array:
    """Return the logarithm of each class's probability, shaped (classes, rows)."""
    return jax.nn.log_softmax(logits(margins), axis=0)


def logits(margins: Array) -> Array:
    """Return a margin for every class: with one output, the first class has 0."""
    return jnp.concatenate([jnp.zeros_like(margins), margins]) if len(margins) == 1 else margins


def row_hessians(margins: Array) -> Array:
    """Return the Hessian of each row's loss by its margins, shaped (outputs, outputs, rows)."""
    outputs = len(margins)
    pairs = np.indices((outputs, outputs)).reshape(2, -1)
    return _row_curvature(margins, *pairs).reshape(outputs, outputs, -1)


def _row_curvature(margins: Array, first: np.ndarray, second: np.ndarray) -> Array:
    """Return the second derivative of each row's loss by these pairs of outputs."""
    if len(margins) == 1:
        tail = jnp.exp(-jnp.abs(margins))
        return tail / jnp.square(1 + tail)
    p = jax.nn.softmax(margins, axis=0)
    return p[first] * ((first == second)[:, None] - p[second])


def _row_log_likelihood(margins: Array, label: Array) -> Array:
    if len(margins) == 1:
        return _log_sigmoid(jnp.where(label == 1, margins[0], -margins[0]))
    # No reduction: on a CPU, those of `log_softmax` cost as much as the rest of a pass.
    top = jax.lax.stop_gradient(margins)
    while len(top) > 1:
        half = -(-len(top) // 2)
        top = jnp.maximum(top[:half], top[-half:])
    shifted, ones = margins - top, jnp.ones_like(margins)
    own = jnp.where(jnp.arange(len(margins), dtype=jnp.int32) == label, shifted, 0)
    return product("a,a", own, ones) - jnp.log(product("a,a", jnp.exp(shifted), ones))


rows_log_likelihood = jax.vmap(_row_log_likelihood, in_axes=(1, 0))


@jax.custom_jvp
def _log_sigmoid(margin: Array) -> Array:
    return _log_sigmoid_jvp((margin,), (margin,))[0]


@_log_sigmoid.defjvp
@standard_jax()
def _log_sigmoid_jvp(margins: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # One exponential serves the value and the slope. Each branch is smooth through 0, where the
    # second derivative by way of `abs` and `minimum` would be wrong.
    right = margins[0] > 0
    tail = jnp.exp(jnp.where(right, -margins[0], margins[0]))
    slope = jnp.where(right, tail, 1) / (1 + tail)
    return jnp.where(right, 0, margins[0]) - jnp.log1p(tail), slope * tangents[0]
