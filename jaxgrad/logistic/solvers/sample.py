"""A weighted sample of the rows, whose sums estimate those over them all.

It is drawn without regard to the rows' values, except that a rare class is oversampled. Each row's
weight is multiplied by its inverse sampling weight: one over the share of its class that was drawn,
which for the common classes is taken to be the share of all rows. Each process draws its own part,
and only counts are exchanged.
"""

from typing import NamedTuple

import numpy as np

from jaxgrad.data.blocks import pick
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.problem import LogisticProblem

# As shares of an even split: a class that has under the first is drawn again, up to the second.
_RARE_SHARE, _RAISED_SHARE = 0.2, 0.5
# A larger sample saves passes. One row in `_SPARSEST` costs about a pass to fit.
_ROWS_EACH, _LEAST_ROWS, _SPARSEST = 20, 2000, 48
# Beyond this a sample saves no more passes, and only takes memory.
_MOST_CELLS = 1 << 23


class Sample(NamedTuple):
    """Rows in float64, whose weights are multiplied by the `inverse_weights` of their classes."""

    design: Design
    stands_for: int  # How many rows.
    inverse_weights: np.ndarray  # For each class.
    # For each column that is mostly one value, such as a dummy, the weight of a sampled row: the
    # sample may well have missed that much of its other values. 0 for the rest and the intercept.
    missed: np.ndarray
    log_odds: np.ndarray | float = 0.0  # The intercepts that fit the classes' shares, or 0.


def draw(problem: LogisticProblem, size: int) -> Sample:
    """Return about `size` rows, the same ones every time; or all, if there are not many more."""
    design = problem.design.in_float64()
    if is_whole(problem, size):
        return Sample(design, problem.count, np.ones(problem.classes), np.zeros(problem.shape[1]))
    shares, (all_labels, all_weights) = problem.source.shares, problem.source.targets
    indices = shares.draw(size)
    labels = np.asarray(pick(all_labels, indices))
    inverse_weights = np.full(problem.classes, problem.count / size)
    even = size / problem.classes
    drawn = shares.sum(np.bincount(labels, minlength=problem.classes))
    for label in np.flatnonzero(drawn < _RARE_SHARE * even):
        members = np.flatnonzero(np.asarray(all_labels) == label)
        among, wanted = shares.among(len(members)), int(_RAISED_SHARE * even) + 1
        chosen, others = members[among.draw(wanted)], labels != label
        indices = np.append(indices[others], chosen)
        labels = np.append(labels[others], np.full(len(chosen), label, labels.dtype))
        inverse_weights[label] = max(among.total / wanted, 1)
    order = np.argsort(indices, kind="stable")
    indices, labels = indices[order], labels[order]
    weights = inverse_weights[labels]
    if all_weights is not None:
        weights *= np.asarray(pick(all_weights, indices))
    totals = shares.sum(np.bincount(labels, weights, problem.classes))
    logs = np.log(totals + problem.total_weight / problem.count)
    design = design._replace(rows=problem.source.take(indices, (labels, weights)))
    rare = np.append((problem.probe == problem.probe[0]).all(axis=0), False)
    missed = problem.total_weight / size * rare
    log_odds = (logs - logs[0])[-problem.shape[0] :]
    return Sample(design, problem.count, inverse_weights, missed, log_odds)


def usual_size(problem: LogisticProblem, coefficients: int) -> int:
    """Return how many rows give a useful Hessian of this many coefficients."""
    cheap = min(problem.count // _SPARSEST, _MOST_CELLS // problem.shape[1])
    return max(_ROWS_EACH * coefficients, _LEAST_ROWS, cheap)


def is_whole(problem: LogisticProblem, size: int) -> bool:
    """Whether a sample of this size would save too little to be worth drawing."""
    return 2 * size >= problem.count
