"""Textbook L-BFGS in NumPy, vectorised over a batch of starts, and a test function for it."""

from collections.abc import Callable

import numpy as np

ValueAndGrad = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_PAIRS = 10
_DECREASE = 1e-4
_MOST_HALVINGS = 30


def rosenbrock(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the gradient along the last axis."""
    head = x[..., :-1]
    valley = x[..., 1:] - head**2
    grad = np.zeros_like(x)
    grad[..., :-1] = -400 * head * valley - 2 * (1 - head)
    grad[..., 1:] += 200 * valley
    return (100 * valley**2 + (1 - head) ** 2).sum(axis=-1), grad


def lbfgs(fun: ValueAndGrad, starts: np.ndarray, tol: float, max_steps: int) -> np.ndarray:
    """Minimise from each row of `starts`, retiring a run when its gradient is within `tol`."""
    found, rows, x = starts.copy(), np.arange(len(starts)), starts
    value, grad = fun(x)
    pairs: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    size = 1 / np.abs(grad).max(axis=1, keepdims=True)
    for _ in range(max_steps):
        new_x, value, new_grad = _backtrack(fun, x, value, grad, _direction(grad, pairs, size))
        step, change = new_x - x, new_grad - grad
        curvature = _dot(step, change)
        useful = curvature > 0
        weight = np.divide(1, curvature, np.zeros_like(size), where=useful)
        size = np.divide(curvature, _dot(change, change), size, where=useful)
        pairs = [*pairs[1 - _PAIRS :], (step, change, weight)]
        x, grad, found[rows] = new_x, new_grad, new_x

        going = (np.abs(grad).max(axis=1) > tol) & step.any(axis=1)
        if not going.any():
            break
        if not going.all():
            rows, x, value, grad, size = (each[going] for each in (rows, x, value, grad, size))
            pairs = [(s[going], y[going], w[going]) for s, y, w in pairs]
    return found


def _direction(grad: np.ndarray, pairs: list, size: np.ndarray) -> np.ndarray:
    direction, shares = -grad, []
    for step, change, weight in reversed(pairs):
        shares.append(weight * _dot(step, direction))
        direction = direction - shares[-1] * change
    direction = direction * size
    for step, change, weight in pairs:
        direction = direction + (shares.pop() - weight * _dot(change, direction)) * step
    return direction


def _backtrack(
    fun: ValueAndGrad, x: np.ndarray, value: np.ndarray, grad: np.ndarray, direction: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    slope = _dot(grad, direction)[:, 0]
    x, value, grad = x.copy(), value.copy(), grad.copy()
    left = np.arange(len(x))
    for halvings in range(_MOST_HALVINGS):
        length = 0.5**halvings
        trial = x[left] + length * direction[left]
        trial_value, trial_grad = fun(trial)
        good = trial_value <= value[left] + _DECREASE * length * slope[left]
        done, left = left[good], left[~good]
        x[done], value[done], grad[done] = trial[good], trial_value[good], trial_grad[good]
        if not left.size:
            break
    return x, value, grad


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)[:, None]
