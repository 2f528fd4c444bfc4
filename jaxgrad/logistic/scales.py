"""The standardised coordinates of minibatch steps, from the columns' moments so far."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgrad.logistic.diagonal_model import solve_unrelated
from jaxgrad.logistic.likelihood import diagonal_terms, hessian_terms
from jaxgrad.logistic.objective import Moments, Objective, evaluate
from jaxgrad.logistic.problem import Problem
from jaxgrad.logistic.sample import draw, usual_size

# Wider data is only standardised: decorrelating costs the square of the width at every step.
_MOST_DECORRELATED = 512
# The least variance of any direction, relative to that of its columns.
_FLOOR = 1e-7


class Spread(NamedTuple):
    """The total weight of some rows, their mean, and their summed squares about it.

    `scatter` is a matrix, or only its diagonal.
    """

    weight: float
    mean: np.ndarray
    scatter: np.ndarray

    def merged(self, other: "Spread") -> "Spread":
        """Return the spread of both sets of rows."""
        weight, apart = self.weight + other.weight, other.mean - self.mean
        between = _square(apart, self.scatter) * self.weight * other.weight / weight
        mean = self.mean + apart * other.weight / weight
        return Spread(weight, mean, self.scatter + other.scatter + between)


def measure(problem: Problem) -> Spread:
    """Return the spread of the rows, as a sample shows it."""
    width = problem.shape[1]
    whole = width <= _MOST_DECORRELATED
    design = draw(problem, usual_size(problem, width if whole else 0)).design
    objective = Objective(
        design._replace(constant=np.float64(1)),
        np.zeros(width),
        hessian_terms if whole else diagonal_terms,
    )
    # The two-class Hessian at zero is a quarter of the second moments.
    curvature = evaluate(objective, np.zeros(width)).curvature
    edge = curvature[-1] if whole else curvature.edge[0]
    squares = curvature[:-1, :-1] if whole else curvature.diagonal[0, :-1]
    mean = edge[:-1] / edge[-1]
    scatter = (squares / edge[-1] - _square(mean, squares)) * problem.total_weight
    return Spread(problem.total_weight, mean + design.center, scatter)


def scales_for(problem: Problem, spread: Spread, l2: np.ndarray, decorrelate: bool) -> Any:
    """Return what `standardise` needs. `l2` is the penalty of the mean objective."""
    constant, variance = problem.design.constant, spread.scatter / spread.weight
    mean = np.append(spread.mean - problem.design.center, constant)
    if variance.ndim == 1 or not decorrelate:
        variance = np.diagonal(variance) if variance.ndim == 2 else variance
        return Moments(mean[None] * constant, (np.append(variance, 0) + mean**2)[None], None)
    matrix = np.pad(variance, (0, 1)) + np.outer(mean, mean) + np.diag(l2[: len(mean)])
    scale = np.where(np.diagonal(matrix) > 0, np.diagonal(matrix), np.inf) ** -0.5
    outer = np.outer(scale, scale)
    return np.linalg.inv(matrix * outer + _FLOOR * np.eye(len(mean))) * outer


def standardise(scales: Any, l2: Array, grad: Array) -> Array:
    """Return the step that `grad` would be, were the columns standardised."""
    if isinstance(scales, Moments):
        return solve_unrelated(scales, l2, _FLOOR, grad)
    return (grad.reshape(-1, len(scales))[:, :, None] * scales).sum(axis=1).ravel()


def _square(vector: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.outer(vector, vector) if like.ndim == 2 else vector * vector
