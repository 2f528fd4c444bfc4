"""The regularisation path: a range of penalties from the data, and the score of each fit.

With S_j = Σ s (x_j - mean)² for each column, a ridge α shrinks coefficient j by about α / (α + S_j)
or more. So its range runs from Σ S_j, which shrinks them all, down to 10⁻⁸ of that, or further if
the smallest column needs it. A lasso's runs from max |g_j|, the gradient at which the first
coefficient leaves zero, down to 10⁻⁴ of that, or to well under the least noise √S_j of a gradient.
Either range follows the units of the columns.
"""

import jax
import numpy as np
from jax import Array

from jaxgrad.logistic.likelihood import Terms, diagonal_terms, gradient_terms
from jaxgrad.logistic.objective import PenalisedLoss, evaluate
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.outcome import Outcome
from jaxgrad.logistic.solvers.preconditioners import measure_spread
from jaxgrad.logistic.solvers.sample import draw

# The bottom of a range, beside its top and beside the smallest column's S_j or √S_j.
_RIDGE_RANGE, _RIDGE_UNDER_LEAST = 1e-8, 1e-3
_LASSO_RANGE, _LASSO_UNDER_LEAST = 1e-4, 1e-2
# No column counts in Σ S_j for more than this many median ones, or an outlier would thin the grid.
_MOST_MEDIANS = 100
# Under this l1_ratio, the penalty that zeroes every coefficient is far beyond any that matters.
_LEAST_L1_RATIO = 1e-3
# A variance under this share of the mean square about the centre is rounding.
_CONSTANT = 1e-12
# Newton's steps on the intercept of an offset are at most 1 long, and end under this.
_INTERCEPT_STEPS, _INTERCEPT_TOL = 100, 1e-9


def spread_alphas(problem: LogisticProblem, count: int, l1_ratio: float) -> np.ndarray:
    """Return `count` penalties, largest first and evenly spaced on a log scale."""
    design = problem.design
    with np.errstate(all="ignore"):
        spread = measure_spread(draw(problem, problem.count), pairs=False)
        squares = spread.variance + (spread.mean - design.center) ** 2
    if not np.isfinite(squares).all():
        raise FloatingPointError
    sums = spread.variance if design.constant else squares
    sums = problem.total_weight * sums[sums > _CONSTANT * squares]
    if not len(sums):
        sums = np.ones(1)  # No column varies, so no penalty changes the fit.
    top = sums.clip(max=_MOST_MEDIANS * np.quantile(sums, 0.5, method="lower")).sum()
    bottom = min(_RIDGE_RANGE * top, _RIDGE_UNDER_LEAST * sums.min())
    if l1_ratio >= _LEAST_L1_RATIO:
        noise = np.sqrt(sums.min())
        top = max(_steepest_slope(problem), 2 * _LASSO_UNDER_LEAST * noise) / l1_ratio
        lasso = min(_LASSO_RANGE * top, _LASSO_UNDER_LEAST * noise / l1_ratio)
        # The ridge's part must not shrink the smallest column either.
        bottom = 1 / max(1 / lasso, (1 - l1_ratio) / (_RIDGE_UNDER_LEAST * sums.min()))
    return np.geomspace(top, bottom, count)


def log_likelihoods(held_out: LogisticProblem, path: list[Outcome]) -> np.ndarray:
    """Return the mean log-likelihood under each fit, from one pass."""
    coefs = np.concatenate([outcome.x.reshape(held_out.shape) for outcome in path])
    losses = held_out.design.sweep(_path_terms, coefs, np.zeros(len(path))).total
    return -np.asarray(losses) / held_out.total_weight


def _steepest_slope(problem: LogisticProblem) -> float:
    """Return max |g_j| over the columns, where only the intercepts are fitted."""
    (labels, weights), design = problem.source.targets, problem.design.in_float64()
    totals = problem.source.shares.sum(np.bincount(np.asarray(labels), weights, problem.classes))
    coefs = np.zeros(problem.shape)
    coefs[:, -1] = np.log(totals / totals[0])[-len(coefs) :] * design.constant
    objective = PenalisedLoss(design, np.zeros(coefs.size), diagonal_terms)
    for _ in range(_INTERCEPT_STEPS):
        _, grad, _, moments = evaluate(objective, coefs.ravel())
        slopes, curvature = grad.reshape(coefs.shape), moments.diagonal[:, -1]
        step = slopes[:, -1] / np.maximum(curvature, abs(slopes[:, -1])).clip(min=1e-300)
        if abs(step).max() < _INTERCEPT_TOL:
            break
        coefs[:, -1] -= step
    return float(abs(slopes[:, :-1]).max())


def _path_terms(margins: Array, labels: Array, weights: Array, zeros: Array) -> Terms:
    fits = margins.reshape(len(zeros), -1, margins.shape[1])
    if isinstance(fits, np.ndarray):
        return Terms(np.array([gradient_terms(fit, labels, weights).total for fit in fits]))
    return Terms(jax.vmap(lambda fit: gradient_terms(fit, labels, weights).total)(fits))
