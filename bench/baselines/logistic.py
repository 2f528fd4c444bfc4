"""Textbook logistic regression in NumPy: the baseline of the benchmarks, and the tests' oracle."""

from typing import Any

import numpy as np
from scipy import sparse, special

_BLOCK = 20_000


def objective(
    X: Any,
    y: np.ndarray,
    coef: np.ndarray,
    intercept: Any,
    alpha: float = 1.0,
    l1_ratio: float = 0.0,
) -> float:
    """Return the summed log-loss plus the penalty, in float64. `y` counts classes from 0."""
    coef, total = np.atleast_2d(np.asarray(coef, np.float64)), 0.0
    for at in range(0, len(y), _BLOCK):
        margins, labels = X[at : at + _BLOCK] @ coef.T + intercept, y[at : at + _BLOCK]
        if len(coef) == 1:
            total += np.logaddexp(0, np.where(labels, -1, 1) * margins[:, 0]).sum()
        else:
            total -= special.log_softmax(margins, axis=1)[np.arange(len(labels)), labels].sum()
    return total + alpha * (l1_ratio * np.abs(coef).sum() + (1 - l1_ratio) / 2 * (coef**2).sum())


def value_and_gradient(X: np.ndarray, y: np.ndarray, coef: np.ndarray, intercept: float) -> Any:
    """Return the summed log-likelihood of two classes, and its gradient by both parameters."""
    margins = X @ coef + intercept
    residuals = y - special.expit(margins)
    value = (y * margins - np.logaddexp(0, margins)).sum(dtype=np.float64)
    return value, residuals @ X, residuals.sum()


def gradient_ascent(
    X: np.ndarray, y: np.ndarray, rate: float, steps: int, alpha: float = 1.0, goal: float = 0.0
) -> tuple[np.ndarray, float]:
    """Climb the mean penalised log-likelihood from zero, until the objective is down to `goal`."""
    y, coef, intercept = y.astype(X.dtype), np.zeros(X.shape[1], X.dtype), 0.0
    for _ in range(steps):
        value, slopes, slope = value_and_gradient(X, y, coef, intercept)
        if alpha / 2 * coef @ coef - value <= goal:
            break
        coef += rate / len(X) * (slopes - alpha * coef)
        intercept += rate / len(X) * float(slope)
    return coef, intercept


def newton(X: Any, y: np.ndarray, alpha: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Return the optimum under an L2 penalty, by damped Newton steps on standardised columns."""
    X = X.toarray() if sparse.issparse(X) else X.astype(np.float64)
    mean, scale = X.mean(axis=0), np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
    rows = np.column_stack([(X - mean) / scale, np.ones(len(X))])
    outputs = 1 if y.max() == 1 else y.max() + 1
    targets = np.eye(y.max() + 1)[y.astype(int)][:, -outputs:]
    ridge = np.tile(np.append(alpha / scale**2, 0), outputs)

    def value(flat: np.ndarray) -> float:
        return objective(rows, y, flat.reshape(outputs, -1), 0, 0) + ridge @ flat**2 / 2

    flat = np.zeros(len(ridge))
    for _ in range(100):
        margins = rows @ flat.reshape(outputs, -1).T
        p = special.expit(margins) if outputs == 1 else special.softmax(margins, axis=1)
        grad = ((p - targets).T @ rows).ravel() + ridge * flat
        pairs = [[p[:, i] * ((i == j) - p[:, j]) for j in range(outputs)] for i in range(outputs)]
        hessian = np.block([[rows.T * each @ rows for each in line] for line in pairs])
        step = -np.linalg.lstsq(hessian + np.diag(ridge), grad, rcond=1e-14)[0]
        while value(flat + step) > value(flat) + 1e-9:
            step /= 2
        flat += step
        if -grad @ step < 1e-12:
            break
    table = flat.reshape(outputs, -1)
    return table[:, :-1] / scale, table[:, -1] - table[:, :-1] / scale @ mean
