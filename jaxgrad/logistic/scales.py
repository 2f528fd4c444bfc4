"""Standardised coordinates: a stand-in for the Hessian, made from the moments of the columns."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.logistic.design import Design
from jaxgrad.logistic.likelihood import diagonal_terms, hessian_terms
from jaxgrad.logistic.objective import Moments, Objective, evaluate

# Wider data is only standardised: decorrelating costs the square of the width at every step.
MOST_DECORRELATED = 512
# The least variance of a column beside its mean square, and of a direction beside its columns'.
_LEAST_VARIANCE, _LEAST_DIRECTION = 1e-13, 1e-7


class Scales(NamedTuple):
    """Each column's mean and variance, for one output or each, and their inverse correlation."""

    moments: Moments
    decorrelation: Any = None

    def solve(self, l2: Array, vector: Array, free: Array | bool = True) -> Array:
        """Multiply `vector` by the inverse of the Hessian that these stand for."""
        edge, diagonal, _ = self.moments
        table = vector.reshape(-1, edge.shape[1])
        mean = (edge / jnp.where(edge[:, -1:] > 0, edge[:, -1:], 1)).at[:, -1].set(0)
        variance = jnp.maximum(diagonal - edge * mean, _LEAST_VARIANCE * diagonal)
        variance += l2.reshape(table.shape)
        usable = ((variance.ravel() > 0) & free).reshape(table.shape)
        inverse = jnp.where(usable, 1 / variance, 0)
        table -= mean * table[:, -1:]
        if self.decorrelation is None:
            table *= inverse
        else:
            table = (table * jnp.sqrt(inverse)) @ self.decorrelation * jnp.sqrt(inverse)
        return table.at[:, -1].add(-(mean * table).sum(axis=1)).ravel()


class Spread(NamedTuple):
    """The total weight of some rows, their mean, and their covariance or only its diagonal."""

    weight: float
    mean: np.ndarray
    covariance: np.ndarray

    def merged(self, other: "Spread") -> "Spread":
        """Return the spread of both sets of rows."""
        weight, apart = self.weight + other.weight, other.mean - self.mean
        share = other.weight / weight
        within = (1 - share) * self.covariance + share * other.covariance
        between = share * (1 - share) * _square(apart, within)
        return Spread(weight, self.mean + share * apart, within + between)

    def moments(self, design: Design) -> Moments:
        """Return the mean moments of the rows as `design` centres them."""
        mean = np.append(self.mean - design.center, design.constant)
        variance = np.diagonal(self.covariance) if self.covariance.ndim == 2 else self.covariance
        return Moments(mean[None] * design.constant, (np.append(variance, 0) + mean**2)[None], None)

    def decorrelation(self, design: Design, ridge: float) -> np.ndarray | None:
        """Return the inverse correlation, with `ridge` added to each variance, if it is known."""
        if self.covariance.ndim == 1:
            return None
        # With no intercept to absorb them, the means count as correlation.
        matrix = self.covariance + (1 - design.constant) * np.outer(self.mean, self.mean)
        matrix = np.pad(matrix + ridge * np.eye(len(matrix)), (0, 1))
        scale = np.where(np.diagonal(matrix) > 0, np.diagonal(matrix), np.inf) ** -0.5
        matrix *= np.outer(scale, scale)
        np.fill_diagonal(matrix, 1 + _LEAST_DIRECTION)
        return np.linalg.inv(matrix)


def measure(sample: Design, weight: float) -> Spread:
    """Return the spread of rows of this total `weight`, as a `sample` of them shows it."""
    zeros = np.zeros(len(sample.center) + 1)
    whole = len(zeros) <= MOST_DECORRELATED
    # The two-class Hessian at zero is in proportion to the second moments.
    terms = hessian_terms if whole else diagonal_terms
    objective = Objective(sample._replace(constant=np.float64(1)), zeros, terms)
    curvature = evaluate(objective, zeros).curvature
    edge = curvature[-1] if whole else curvature.edge[0]
    squares = curvature[:-1, :-1] if whole else curvature.diagonal[0, :-1]
    if not edge[-1]:
        return Spread(weight, sample.center, squares)  # No sampled row has any weight.
    mean = edge[:-1] / edge[-1]
    return Spread(weight, mean + sample.center, squares / edge[-1] - _square(mean, squares))


def _square(vector: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.outer(vector, vector) if like.ndim == 2 else vector * vector
