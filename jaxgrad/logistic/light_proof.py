"""A proof without a Hessian: conjugate gradients on the sample find the step to nudge it by.

The penalty alone prices a gradient dearly in a column of large numbers, and not at all in an
intercept. A nudge cancels both long before a descent could.
"""

import numpy as np

from jaxgrad.logistic.certificate import Certificate, certify, hessian_times
from jaxgrad.logistic.goal import Goal
from jaxgrad.logistic.objective import Penalty, level
from jaxgrad.logistic.scales import Scales
from jaxgrad.logistic.solvers.sample import Sample
from jaxgrad.optimize.stepper import Point

# The share of the tolerance that the gradient left uncancelled may cost.
_LEFT_SHARE = 0.5
# If the products leave it this many times the tolerance, the proof needs a Hessian.
_HOPELESS = 1e5
# The intercepts of several outputs share one flat direction, which rounding curves by this share.
_SINGULAR = 1e-13


def prove(
    sample: Sample, point: Point, scales: Scales, penalty: Penalty, goal: Goal, most: int
) -> Certificate:
    """Bound the gap at `point`, with up to `most` products. `scales` are the sample's there."""
    x, grad, (l2, l1) = np.asarray(point.x), np.asarray(point.evaluation.grad), penalty
    value, moments = float(point.evaluation.value), scales.moments
    (outputs, width), tolerance = moments.edge.shape, goal.tolerance(value)
    least, means = goal.least_curvature(moments.diagonal.ravel(), penalty), moments.means()
    free = True if l1 is None else (x != 0) | (l1 == 0)
    left = -(grad + penalty.lasso_slope(x)) * free

    def charge(left: np.ndarray) -> float:
        """What `left` would cost once the intercepts had taken their step."""
        table = left.reshape(outputs, width)
        slopes = (table - means * table[:, -1:]) * moments.is_slope()
        return np.nansum(free * slopes.ravel() ** 2 / (2 * np.maximum(l2, least)))

    if (value := value + penalty.lasso(x)) <= tolerance:
        return Certificate(value, False, np.zeros_like(x))  # No objective is under zero.
    step, direction, gain, before = np.zeros_like(x), np.zeros_like(x), 0.0, np.inf
    with np.errstate(all="ignore"):
        for _ in range(most):
            if charge(left) <= _LEFT_SHARE * tolerance:
                break
            scaled = level(scales.solve(l2, level(left, outputs, l1), free), outputs, l1)
            square = left @ scaled
            direction, before = scaled + square / before * direction, square
            image = (hessian_times(sample, x, direction) + l2 * direction) * free
            if not 0 < (length := square / (direction @ image)) < np.inf:
                break
            step, left = step + length * direction, left - length * image
            # The step costs at least this much, and the cost only grows.
            gain += length * square
            if (cost := sample.boosts.max() * gain / 2) > tolerance:
                return Certificate(2 * cost, False, left)
        hopeless = charge(left) > _HOPELESS * tolerance
    if moments.edge[:, -1].any():
        step[width - 1 :: width] += np.linalg.lstsq(
            moments.corner, left[width - 1 :: width], rcond=_SINGULAR
        )[0]
    return certify(sample, x, point, step, penalty, least)._replace(hopeless=hopeless)
