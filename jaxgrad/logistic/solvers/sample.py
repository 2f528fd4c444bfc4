"""A sample of the rows that stands for them all, and that no rare class is missing from."""

from typing import Any, NamedTuple

import numpy as np

from jaxgrad.data.picking import pick, scattered
from jaxgrad.data.rows import take
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.problem import LogisticProblem

# As shares of an even split: a class that has under the first is drawn again, up to the second.
_RARE_SHARE, _RAISED_SHARE = 0.2, 0.5
# A larger sample saves passes. One row in `_MOST_BOOST` costs well under a pass to fit.
_ROWS_EACH, _LEAST_ROWS, _MOST_BOOST = 20, 2000, 128
# Beyond this a sample saves no more passes, and only takes memory.
_MOST_CELLS = 1 << 23


class Sample(NamedTuple):
    """Rows in float64, whose weights are multiplied by the `boosts` of their classes."""

    design: Design
    stands_for: int  # How many rows.
    boosts: Any
    # For each column that is mostly one value, such as a dummy, the weight of a sampled row: the
    # sample may well have missed that much of its other values. 0 for the rest and the intercept.
    missed: np.ndarray
    log_odds: Any = 0.0  # The intercepts that fit the classes' shares, where they come free.


def draw(problem: LogisticProblem, size: int) -> Sample:
    """Return about `size` rows, the same ones every time; or all, if there are not many more."""
    design = problem.design.in_float64()
    if is_whole(problem, size):
        return Sample(design, problem.count, np.ones(problem.classes), np.zeros(problem.shape[1]))
    indices = scattered(problem.count, size)
    labels = np.asarray(pick(problem.labels, indices))
    boosts = np.full(problem.classes, problem.count / size)
    even = size / problem.classes
    for label in np.flatnonzero(np.bincount(labels, minlength=len(boosts)) < _RARE_SHARE * even):
        members = np.flatnonzero(np.asarray(problem.labels) == label)
        chosen = members[scattered(len(members), min(len(members), int(_RAISED_SHARE * even) + 1))]
        others = labels != label
        indices = np.append(indices[others], chosen)
        labels = np.append(labels[others], np.full(len(chosen), label, labels.dtype))
        boosts[label] = max(len(members), 1) / max(len(chosen), 1)
    order = np.argsort(indices, kind="stable")
    indices, labels = indices[order], labels[order]
    weights = boosts[labels]
    if problem.weights is not None:
        weights *= np.asarray(pick(problem.weights, indices))
    logs = np.log(np.bincount(labels, weights, len(boosts)) + problem.total_weight / problem.count)
    design = design._replace(rows=take(problem.X, (labels, weights), indices))
    rare = np.append((problem.probe == problem.probe[0]).all(axis=0), False)
    missed = problem.total_weight / size * rare
    return Sample(design, problem.count, boosts, missed, (logs - logs[0])[-problem.shape[0] :])


def usual_size(problem: LogisticProblem, coefficients: int) -> int:
    """Return how many rows give a useful Hessian of this many coefficients."""
    cheap = min(problem.count // _MOST_BOOST, _MOST_CELLS // problem.shape[1])
    return max(_ROWS_EACH * coefficients, _LEAST_ROWS, cheap)


def is_whole(problem: LogisticProblem, size: int) -> bool:
    """Whether a sample of this size would save too little to be worth drawing."""
    return 2 * size >= problem.count
