"""Predictions, on the input's own array namespace: NumPy input compiles nothing."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxgrad.data.blocks import Matrix
from jaxgrad.data.validation import is_sparse
from jaxgrad.logistic.likelihood import Floats
from jaxgrad.runtime.programs import host_or_device, jitted

# A margin is summed in float32 only if its terms are this small, so that it is good to about 1e-5.
_MOST_FLOAT32_TERMS = 64
# A turn of a Python loop widens this many cells: enough to be worth its cost, and still in cache.
_WIDENED_CELLS = 1 << 17


@contextlib.contextmanager
def arithmetic(X: Matrix) -> Iterator[None]:
    """Set the library of `X` up for the functions here: every digit, and no warnings."""
    if isinstance(X, jax.Array):
        with jax.enable_x64(True), jax.default_matmul_precision("highest"):
            yield
    else:
        with np.errstate(invalid="ignore", over="ignore"):
            yield


def margins(X: Matrix, coef: np.ndarray, intercept: np.ndarray, sizes: np.ndarray) -> Floats:
    """Return (rows, outputs) in the type of `X`. `sizes` are its columns' usual magnitudes."""
    if is_sparse(X) or X.dtype == np.float64 or (np.abs(coef) @ sizes).max() < _MOST_FLOAT32_TERMS:
        return _product(X, coef.astype(X.dtype), intercept.astype(X.dtype))
    if isinstance(X, jax.Array):
        return _precise_margins(X, coef, intercept)
    size = _WIDENED_CELLS // X.shape[1] + 1
    blocks = (X[at : at + size].astype(np.float64) for at in range(0, len(X), size))
    return np.concatenate([_product(block, coef, intercept).astype(X.dtype) for block in blocks])


@host_or_device()
def _product(X: Matrix, coef: Floats, intercept: Floats) -> Floats:
    return X @ coef.T + intercept


@jitted
def _precise_margins(X: jax.Array, coef: jax.Array, intercept: jax.Array) -> jax.Array:
    # A sum and not a product, so that XLA widens each cell as it reads it, wherever that lies.
    return ((X[:, None, :] * coef).sum(axis=2) + intercept).astype(X.dtype)


@host_or_device()
def all_finite(margins: Floats) -> Floats:
    """Whether every margin is finite, as it is not for a row with NaN or infinity."""
    return margins.__array_namespace__().isfinite(margins).all()


@host_or_device()
def scores(margins: Floats) -> Floats:
    """Return the margins as scikit-learn shapes them: for two classes, as a vector."""
    return margins[:, 0] if margins.shape[1] == 1 else margins


@host_or_device("log")
def probabilities(margins: Floats, log: bool) -> Floats:
    """Return each class's probability or its logarithm, shaped (rows, classes)."""
    xp = margins.__array_namespace__()
    if margins.shape[1] == 1:
        # Class by class, since NumPy is slow along an axis of two.
        against = xp.stack([margins[:, 0], -margins[:, 0]])
        if log:
            return (xp.minimum(-against, 0) - xp.log1p(xp.exp(-xp.abs(margins[:, 0])))).T
        return (1 / (1 + xp.exp(against))).T
    shifted = margins - margins.max(axis=1, keepdims=True)
    odds = xp.exp(shifted)
    total = odds.sum(axis=1, keepdims=True)
    return shifted - xp.log(total) if log else odds / total


@host_or_device()
def choices(margins: Floats, threshold: float | None) -> np.ndarray | jax.Array:
    """Return each row's class number: the likeliest, or 1 from a probability of `threshold` up."""
    if margins.shape[1] > 1:
        return margins.argmax(axis=1).astype(np.int32)
    if threshold is None:
        return (margins[:, 0] > 0).astype(np.int8)
    return (probabilities(margins, False)[:, 1] >= threshold).astype(np.int8)


def labels_of(classes: np.ndarray, numbers: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
    """Return the labels for class `numbers`, on their device if JAX can hold such labels."""
    if isinstance(numbers, jax.Array) and classes.dtype.kind in "biuf":
        held = classes.astype(jax.dtypes.canonicalize_dtype(classes.dtype))
        if np.array_equal(held, classes):
            return _labels_on_device(held, numbers)
    return classes[np.asarray(numbers)]


@jitted
def _labels_on_device(classes: jax.Array, numbers: jax.Array) -> jax.Array:
    # Indexing would ask how its result is sharded.
    chosen = numbers[:, None] == np.arange(len(classes))
    return jax.numpy.where(chosen, classes, classes.min()).max(axis=1)
