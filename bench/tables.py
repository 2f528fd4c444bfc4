"""Generated tables for logistic regression, from the peers' best case to raw columns."""

from typing import Any

import numpy as np
from scipy import sparse


def mixing(columns: int) -> np.ndarray:
    """Return the matrix that gives neighbouring unit columns a correlation of 0.9."""
    lags = np.abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
    return np.linalg.cholesky(0.9**lags).T.astype(np.float32)


def dense(
    rows: int, columns: int, kind: str = "correlated", classes: int = 2, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 rows and their labels.

    `kind` is "independent", "correlated", or "raw": correlated, in units from 0.01 to 10,000, and
    away from zero.
    """
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, columns), np.float32)
    if kind != "independent":
        X = X @ mixing(columns)
    coef = rng.standard_normal((columns, classes), np.float32) * 1.5 / columns**0.5
    y = (X @ coef + rng.gumbel(size=(rows, classes)) + np.linspace(0.5, 0, classes)).argmax(axis=1)
    if kind == "raw":
        X += rng.uniform(0, 5, columns).astype(np.float32)
        X *= (10 ** rng.uniform(-2, 4, columns)).astype(np.float32)
    return X, y


def tfidf(rows: int, columns: int, words: int = 120, seed: int = 0) -> tuple[Any, np.ndarray]:
    """Return unit-length tf-idf rows of words with Zipf's frequencies, and their labels."""
    rng = np.random.default_rng(seed)
    frequencies = 1 / (np.arange(columns) + 10)
    drawn = rng.choice(columns, rows * words, p=frequencies / frequencies.sum()).astype(np.int32)
    starts = np.arange(rows + 1, dtype=np.int32) * words
    X = sparse.csr_array((np.ones(len(drawn)), drawn, starts), shape=(rows, columns))
    X.sum_duplicates()
    X.data *= 1 + np.log((1 + rows) / (1 + np.bincount(X.indices, minlength=columns)))[X.indices]
    X.data /= np.repeat(sparse.linalg.norm(X, axis=1), np.diff(X.indptr))
    return X, (X @ rng.normal(0, 4, columns) > rng.logistic(size=rows)).astype(int)


def blurred(size: int, sigma: int = 5, seed: int = 0) -> tuple[Any, np.ndarray]:
    """Return the banded matrix of a Gaussian blur, and labels from a few blurred spikes."""
    rng, offsets = np.random.default_rng(seed), np.arange(-4 * sigma, 4 * sigma + 1)
    bands = np.exp(-((offsets / sigma) ** 2) / 2)
    X = sparse.diags_array(list(bands), offsets=list(offsets), shape=(size, size), format="csr")
    spikes = rng.normal(0, 3, size) * (rng.random(size) < 0.02)
    return X, (X @ spikes > rng.logistic(size=size)).astype(int)


def near_copies(rows: int, groups: int, seed: int = 0) -> tuple[Any, np.ndarray]:
    """Return ten copies of each of some rare indicators, each less a tenth of its entries."""
    rng = np.random.default_rng(seed)
    indicators = sparse.csc_array(rng.random((rows, groups), np.float32) < 0.01, dtype=float)
    X = indicators[:, np.repeat(np.arange(groups), 10)].tocsr()
    X.data *= rng.random(X.nnz) > 0.1
    X.eliminate_zeros()
    coef = rng.normal(0, 1.5, groups) * (rng.random(groups) < 0.2)
    return X, (indicators @ coef > rng.logistic(size=rows)).astype(int)
