"""Predictions, on the input's own array namespace: NumPy input compiles nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgrad.data.blocks import block_rows
from jaxgrad.data.sparse import is_sparse

# A margin is summed in float32 only if its terms are this small, so that it is good to about 1e-5.
_MOST_FLOAT32_TERMS = 64


def margins(X: Any, coef: np.ndarray, intercept: np.ndarray, sizes: np.ndarray) -> Any:
    """Return (rows, outputs) in the type of `X`. `sizes` are its columns' usual magnitudes."""
    if is_sparse(X):
        return X @ coef.T + intercept
    with _namespace(X) as xp, np.errstate(invalid="ignore", over="ignore"):
        if X.dtype == np.float64 or (np.abs(coef) @ sizes).max() < _MOST_FLOAT32_TERMS:
            return X @ coef.T.astype(X.dtype) + intercept.astype(X.dtype)
        if isinstance(X, jax.Array):
            return _precise_margins(X, coef, intercept)
        size = block_rows(2 * X.shape[1])
        blocks = (X[at : at + size].astype(np.float64) for at in range(0, len(X), size))
        return xp.concatenate([(block @ coef.T + intercept).astype(X.dtype) for block in blocks])


@jax.jit
def _precise_margins(X: jax.Array, coef: jax.Array, intercept: jax.Array) -> jax.Array:
    # A sum and not a product, so that XLA widens each cell as it reads it, wherever that lies.
    return ((X[:, None, :] * coef).sum(axis=2) + intercept).astype(X.dtype)


def all_finite(margins: Any) -> bool:
    """Whether every margin is finite, as it is not for a row with NaN or infinity."""
    with _namespace(margins) as xp:
        return bool(xp.isfinite(margins).all())


def probabilities(margins: Any, *, log: bool = False) -> Any:
    """Return each class's probability or its logarithm, shaped (rows, classes)."""
    with _namespace(margins) as xp, np.errstate(over="ignore"):
        if margins.shape[1] == 1:
            against = xp.concatenate([margins, -margins], axis=1)
            return -xp.logaddexp(0, against) if log else 1 / (1 + xp.exp(against))
        shifted = margins - margins.max(axis=1, keepdims=True)
        odds = xp.exp(shifted)
        total = odds.sum(axis=1, keepdims=True)
        return shifted - xp.log(total) if log else odds / total


def choices(margins: Any, threshold: float | None) -> Any:
    """Return each row's class number: the likeliest, or 1 from a probability of `threshold` up."""
    with _namespace(margins):
        if margins.shape[1] > 1:
            return margins.argmax(axis=1)
        if threshold is None:
            return (margins[:, 0] > 0).astype(np.int8)
        return (probabilities(margins)[:, 1] >= threshold).astype(np.int8)


def labels_of(classes: np.ndarray, numbers: Any) -> Any:
    """Return the labels for class `numbers`, on their device if JAX can hold such labels."""
    if isinstance(numbers, jax.Array) and classes.dtype.kind in "biuf":
        held = jax.numpy.asarray(classes)
        if np.array_equal(held, classes):
            # Indexing would ask how its result is sharded.
            chosen = numbers[:, None] == np.arange(len(held))
            return jax.numpy.where(chosen, held, held.min()).max(axis=1)
    return classes[np.asarray(numbers)]


@contextlib.contextmanager
def _namespace(array: Any) -> Iterator[Any]:
    if isinstance(array, jax.Array):
        with jax.enable_x64(True), jax.default_matmul_precision("highest"):
            yield jax.numpy
    else:
        yield np
