"""The likelihood of one row, and what a pass over the rows needs of it.

A row x has the margins z = W x + b, the probabilities p = softmax(z), and for its label y the loss

    ℓ = -log p[y],    ∂ℓ/∂z = p - onehot(y),    ∂²ℓ/∂z² = diag(p) - p pᵀ.

Margins are shaped (outputs, rows). Two classes have one output, the log-odds of the second; more
classes have one each. The terms are computed in the namespace of the margins, NumPy's or JAX's.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgrad.optimize.branches import namespace
from jaxgrad.optimize.linalg import times
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import standard_jax

# NumPy's on the host, and JAX's in a compiled pass.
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
    if len(coef) == 1:
        logs = jax.nn.log_sigmoid(jnp.concatenate([-margins, margins]))
    else:
        logs = jax.nn.log_softmax(margins, axis=0)
    is_own = jnp.arange(len(logs))[:, None] == y
    return jnp.where(is_own.any(axis=0), jnp.where(is_own, logs, 0).sum(axis=0), jnp.nan).mean()


class _Rows(NamedTuple):
    """What the terms share, so that one exponential serves them all."""

    loss: Array  # ℓ.
    slopes: Array  # ∂ℓ/∂z, times the weight.
    odds: Array
    total: Array

    @property
    def p(self) -> Array:
        return self.odds / self.total


def gradient_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return the terms of the summed log-loss and its gradient."""
    return _gradient_terms(_rows(margins, labels, weights), weights)


def hessian_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return those and the Hessian's: a block for each pair of outputs in the upper triangle."""
    rows = _rows(margins, labels, weights)
    loss, slopes, *_unused = _gradient_terms(rows, weights)
    return Terms(loss, slopes, outer=weights * _curvature(rows.p, *upper_pairs(len(margins))))


def moment_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return those of the columns' moments under each output's curvature.

    The totals are the loss and the Hessian by the intercepts.
    """
    return _moment_terms(_rows(margins, labels, weights), weights)


def diagonal_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return the same, after those of the gradient."""
    terms = _moment_terms(rows := _rows(margins, labels, weights), weights)
    return terms._replace(first=namespace(margins).concatenate([rows.slopes, terms.first]))


def pooled_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return `moment_terms`, and every pair of columns under all the outputs' curvature."""
    terms = moment_terms(margins, labels, weights)
    return terms._replace(outer=terms.square.sum(axis=0, keepdims=True))


def hessian_product_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return the terms of the Hessian times a direction, whose margins follow the point's."""
    here, along = margins.reshape(2, len(margins) // 2, len(labels))
    return Terms(first=weights * curvature_times(probabilities(here, labels), along))


def variance_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return the terms of the columns' moments, with each row counted by its chance of error."""
    # At zero coefficients with two classes this is the weight itself.
    errors = -2 * weights * namespace(margins).expm1(rows_log_likelihood(margins, labels))
    return Terms(errors.sum(), errors[None], errors[None])


def covariance_terms(margins: Array, labels: Array, weights: Array, _: None = None) -> Terms:
    """Return the same, for every pair of columns."""
    total, errors, *_rest = variance_terms(margins, labels, weights)
    return Terms(total, errors, outer=errors)


def product(subscripts: str, first: ArrayLike, second: ArrayLike) -> Array:
    """Return JAX's `einsum` at full precision."""
    return jnp.einsum(subscripts, first, second, precision=backend.tuning().precision)


def probabilities(margins: Array, labels: Array) -> Array:
    """Return p. With one output it is that of the less likely class, which has all its digits."""
    return _rows(margins, labels).p


def curvature_times(p: Array, along: Array) -> Array:
    """Return each row's Hessian by its margins, at `probabilities`, times its part of `along`."""
    return p * (along * (1 - p) if len(p) == 1 else along - _over_classes(p * along))


def rows_log_likelihood(margins: Array, labels: Array) -> Array:
    """Return -ℓ for each row."""
    return -_rows(margins, labels).loss


def log_probabilities(margins: Array) -> Array:
    """Return the logarithm of each class's probability, shaped (classes, rows)."""
    xp, shifted = namespace(margins), _shifted(logits(margins))
    return shifted - xp.log(_over_classes(xp.exp(shifted)))


def logits(margins: Array) -> Array:
    """Return a margin for every class: with one output, the first class has 0."""
    xp = namespace(margins)
    return xp.concatenate([xp.zeros_like(margins), margins]) if len(margins) == 1 else margins


def row_hessians(margins: Array, labels: Array) -> Array:
    """Return the Hessian of each row's loss by its margins, shaped (outputs, outputs, rows)."""
    outputs = len(margins)
    pairs = np.indices((outputs, outputs)).reshape(2, -1)
    return _curvature(probabilities(margins, labels), *pairs).reshape(outputs, outputs, len(labels))


@functools.lru_cache(16)
def upper_pairs(outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of outputs in the order of `hessian_terms`."""
    return np.triu_indices(outputs)


def _rows(margins: Array, labels: Array, weights: Array | float = 1.0) -> _Rows:
    xp = namespace(margins)
    if len(margins) == 1:
        signs = (1 - 2 * labels).astype(margins.dtype)
        against, tail = signs * margins, xp.exp(-abs(margins))
        loss, total = xp.maximum(against, 0) + xp.log1p(tail), 1 + tail
        return _Rows(loss[0], signs * weights * xp.maximum(tail, against > 0) / total, tail, total)
    shifted = _shifted(margins)
    total = _over_classes(odds := xp.exp(shifted))
    slopes = odds * (weights / total)
    if xp is np:
        places = labels, np.arange(len(labels))
        own = shifted[places]
        slopes[places] -= weights
    else:
        own = jnp.take_along_axis(shifted, labels[None].astype(jnp.int32), 0, mode="clip")[0]
        slopes -= jnp.where(jnp.arange(len(odds), dtype=jnp.int32)[:, None] == labels, weights, 0)
    return _Rows(xp.log(total) - own, slopes, odds, total)


def _gradient_terms(rows: _Rows, weights: Array) -> Terms:
    return Terms(times(rows.loss[None], weights)[0], rows.slopes)


def _moment_terms(rows: _Rows, weights: Array) -> Terms:
    weighted = weights * (p := rows.p)
    own, is_diagonal = weighted * (1 - p), np.eye(len(p), dtype=bool)
    corner = namespace(p).where(is_diagonal, own.sum(axis=1), -times(weighted, p.T))
    return Terms((_gradient_terms(rows, weights).total, corner), own, own)


def _curvature(p: Array, first: np.ndarray, second: np.ndarray) -> Array:
    """Return the second derivative of each row's loss by these pairs of outputs."""
    if len(p) == 1:
        return p * (1 - p)
    return p[first] * ((first == second)[:, None] - p[second])


def _shifted(margins: Array) -> Array:
    # No reduction: on a CPU, XLA's cost as much as the rest of a pass.
    top = margins
    while len(top) > 1:
        half = -(-len(top) // 2)
        top = namespace(top).maximum(top[:half], top[-half:])
    return margins - top


def _over_classes(terms: Array) -> Array:
    if namespace(terms) is np:
        return terms.sum(axis=0)
    return product("a,an->n", jnp.ones(len(terms), terms.dtype), terms)
