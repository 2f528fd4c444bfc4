"""Standardised coordinates: a stand-in for the Hessian, made from the moments of the columns."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.logistic.likelihood import covariance_terms, variance_terms
from jaxgrad.logistic.objective import Moments
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.solvers.sample import Sample

# Wider data is only standardised: decorrelating costs the square of the width at every step.
MOST_DECORRELATED = 512
# The least variance of a column beside its mean square, and of a direction beside its columns'.
_LEAST_VARIANCE, _LEAST_DIRECTION = 1e-13, 1e-7
# Of wide data, this many columns are scaled for each row.
_SCALED_SHARE = 0.25
# Stands in for the weight of rows that are all certain, so that their mean is 0 and not NaN.
_LEAST_WEIGHT = 1e-100
# Later rows were measured nearer the optimum, so they count this many times in a merge.
_RECENCY = 3


class Scales(NamedTuple):
    """Each column's mean and variance, for one output or each, and their inverse correlation."""

    moments: Moments
    decorrelation: Any = None
    least_variance: Any = 0.0

    def for_few_rows(self, count: int) -> "Scales":
        """Return scales that shrink only the largest columns, for fewer rows than columns.

        Under a ridge the optimum is a sum of rows, and so is a step that treats columns alike.
        Scaling them all would lead it astray, into directions that only the ridge curves.
        """
        edge, diagonal, _ = self.moments
        rank = -max(int(_SCALED_SHARE * count), 1)
        variance = np.partition(diagonal - edge * self.moments.means(), rank, axis=1)
        return self._replace(least_variance=variance[:, [rank]] * self.moments.is_slope())

    def solve(self, l2: Any, vector: Any, free: Any = True) -> Any:
        """Multiply `vector` by the inverse of the Hessian that these stand for, in NumPy or JAX."""
        xp, (edge, diagonal, _) = vector.__array_namespace__(), self.moments
        mean, table = self.moments.means(), vector.reshape(-1, edge.shape[1])
        variance = xp.maximum(diagonal - edge * mean, _LEAST_VARIANCE * diagonal)
        variance = xp.maximum(variance, self.least_variance) + l2.reshape(table.shape)
        usable = ((variance.ravel() > 0) & free).reshape(table.shape)
        inverse = 1 / xp.where(usable, variance, xp.inf)
        table = table - mean * table[:, -1:]
        if self.decorrelation is None:
            table *= inverse
        else:
            table = (table * xp.sqrt(inverse)) @ self.decorrelation * xp.sqrt(inverse)
        intercepts = table[:, -1:] - (mean * table).sum(axis=1, keepdims=True)
        return xp.concatenate([table[:, :-1], intercepts], axis=1).ravel()


class Spread(NamedTuple):
    """The total weight of some rows, their mean, and their covariance or only its diagonal."""

    weight: float
    mean: np.ndarray
    covariance: np.ndarray
    rows: int

    @property
    def variance(self) -> np.ndarray:
        """That of each column."""
        return np.diagonal(self.covariance) if self.covariance.ndim == 2 else self.covariance

    def merged(self, other: "Spread") -> "Spread":
        """Return the spread of these rows and `other`, later ones."""
        weight, apart = self.weight + other.weight, other.mean - self.mean
        share = 1 - (self.weight / weight) ** _RECENCY
        within = (1 - share) * self.covariance + share * other.covariance
        between = share * (1 - share) * _square(apart, within)
        return Spread(weight, self.mean + share * apart, within + between, self.rows + other.rows)

    def moments(self, design: Design) -> Moments:
        """Return the mean moments of the rows as `design` centres them."""
        mean = np.append(self.mean - design.center, design.constant)
        squares = np.append(self.variance, 0) + mean**2
        return Moments(mean[None] * design.constant, squares[None], None)

    def decorrelation(self, design: Design, ridge: np.ndarray) -> np.ndarray | None:
        """Return the inverse correlation, with `ridge` added to each variance, if it is known."""
        if self.covariance.ndim == 1:
            return None
        # With no intercept to absorb them, the means count as correlation.
        matrix = self.covariance + (1 - design.constant) * np.outer(self.mean, self.mean)
        matrix = np.pad(matrix, (0, 1)) + np.diag(ridge[: len(matrix) + 1])
        scale = np.where(np.diagonal(matrix) > 0, np.diagonal(matrix), np.inf) ** -0.5
        # Few rows show correlations that are not there.
        matrix *= np.outer(scale, scale) * (1 - (len(matrix) / (len(matrix) + self.rows)) ** 2)
        np.fill_diagonal(matrix, 1 + _LEAST_DIRECTION)
        return np.linalg.inv(matrix)


def measure(sample: Sample, x: np.ndarray | None = None, *, pairs: bool = True) -> Spread:
    """Return the spread of the rows that `sample` stands for, without `pairs` only the variance.

    Given coefficients `x`, each row counts by its chance of being wrong, as it roughly does in the
    Hessian there. Rows that a long-tailed column decides by itself then drop out.
    """
    width = sample.design.width
    coefs = np.zeros((1, width)) if x is None else x.reshape(-1, width)
    terms = covariance_terms if pairs and width <= MOST_DECORRELATED else variance_terms
    sums = jax.device_get(sample.design.sweep(terms, coefs))
    squares = sums.square[0, :-1] if sums.outer is None else sums.outer[0, :-1, :-1]
    weight = max(float(sums.total), _LEAST_WEIGHT)
    mean = sums.first[0, :-1] / weight
    missed = sample.missed[:-1] / 2
    squares = squares + (np.diag(missed) if squares.ndim == 2 else missed)
    covariance = squares / weight - _square(mean, squares)
    return Spread(weight, mean + sample.design.center, covariance, sample.stands_for)


def _square(vector: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.outer(vector, vector) if like.ndim == 2 else vector * vector
