"""The default solver on columns that may be collinear, nearly so, or separating."""

from collections.abc import Sequence

import numpy as np

from jaxgrad.logistic import collinearity
from jaxgrad.logistic.basis import Basis, Rotation, rotate, unresolved
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.separation import find_separation
from jaxgrad.logistic.solvers.auto import AutoSolver, refuse_too_many
from jaxgrad.logistic.solvers.outcome import OnProgress, Outcome
from jaxgrad.optimize.status import Status

# A margin whose terms cancel from this size has a rounding error of 0.01 in float64.
_LARGEST_TERMS = 0.01 / np.finfo(float).eps
# A difference must exceed the solver's floor by this factor for its gap to be trusted.
_FLOOR_MARGIN = 3
# The rank of more columns could cost more than their penalised fit.
_MOST_EXAMINED = 1024


def fit_unpenalised(
    problem: LogisticProblem,
    x: np.ndarray | None,
    tol: float | None,
    max_steps: int,
    report: OnProgress = None,
) -> Outcome:
    """Fit in a well-conditioned basis, and test for separation."""
    basis = Basis.of(problem)
    solver = AutoSolver(basis.problem, tol)
    start = None if x is None else basis.inward(x)
    start = solver.unless_far(start) if max_steps else start
    found = solver.solve(problem.penalty(0, 0), start, max_steps, report)
    if found.status is Status.NOT_FINITE:
        raise FloatingPointError
    separated = find_separation(basis, found.x) is not None
    unbounded = found.status is Status.DIVERGED
    status = Status.DIVERGED if separated else Status.STALLED if unbounded else found.status
    return _as_stored(problem, Outcome(basis.outward(found.x), found.losses, status, separated))


def confirmed(problem: LogisticProblem, outcome: Outcome, tol: float | None) -> Outcome:
    """Hold another solver's unpenalised fit to the same tests, if it claims to have converged."""
    if outcome.status is not Status.CONVERGED or not _is_testable(problem):
        return outcome
    _, _, status, separated = fit_unpenalised(problem, outcome.x, None, 0)
    # A small gradient is all that `tol` asks for.
    return outcome._replace(status=status, separated=separated) if separated or not tol else outcome


def _is_testable(problem: LogisticProblem) -> bool:
    """Whether the default solver would take this model without a penalty."""
    try:
        refuse_too_many(problem)
    except ValueError:
        return False
    return True


def fit_penalised(
    problem: LogisticProblem,
    alphas: Sequence[float],
    l1_ratio: float,
    x: np.ndarray | None,
    tol: float | None,
    max_steps: int,
    report: OnProgress = None,
) -> list[Outcome]:
    """Fit each of the descending `alphas` in turn, from `x` and then from the last fit.

    Under a ridge, nearly collinear columns are rotated. An L1 penalty belongs to the columns as
    they are, and its duality gap cannot see a difference under the floor: that fit is not proved.
    """
    rotation, weakest = Rotation(problem), alphas[-1]
    if not l1_ratio:
        # The ridge itself conditions the smaller columns.
        least_size = np.sqrt(weakest / problem.total_weight) / collinearity.FAINT
        rotation = rotate(problem, unresolved(problem, least_size, weakest))
    solver, outcomes = AutoSolver(rotation.problem, tol), []
    unseen = _FLOOR_MARGIN * np.sqrt(solver.test.floor)
    # Along such a difference of smaller columns, no gradient could overcome the penalty.
    is_blind = (
        l1_ratio == 1
        and len(unresolved(problem, weakest / problem.total_weight / unseen, 0))
        and len(nearly_collinear(problem, unseen))
    )
    x = solver.unless_far(None if x is None else rotation.inward(x))
    for alpha in alphas:
        x, losses, status, _ = solver.solve(problem.penalty(alpha, l1_ratio), x, max_steps, report)
        if status is Status.NOT_FINITE:
            raise FloatingPointError
        status = Status.STALLED if is_blind and status is Status.CONVERGED else status
        outcomes.append(_as_stored(problem, Outcome(rotation.outward(x), losses, status)))
    return outcomes


def nearly_collinear(problem: LogisticProblem, share: float = collinearity.FAINT) -> np.ndarray:
    """Return the columns with a real difference under this share of them, unless X is too wide."""
    if problem.shape[1] > _MOST_EXAMINED:
        return np.zeros(0, int)
    with np.errstate(all="ignore"):
        return np.flatnonzero(collinearity.examine(problem)[0].closeness[:-1] < share)


def _as_stored(problem: LogisticProblem, outcome: Outcome) -> Outcome:
    """Withdraw the claim of convergence if the uncentred coefficients cannot hold the fit."""
    terms = abs(outcome.x.reshape(problem.shape)[:, :-1]) @ abs(problem.design.center)
    is_lost = outcome.status is Status.CONVERGED and terms.max() > _LARGEST_TERMS
    return outcome._replace(status=Status.STALLED) if is_lost else outcome
