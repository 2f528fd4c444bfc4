"""The default solver on columns that may be collinear, nearly so, or separating."""

import numpy as np

from jaxgrad.logistic import working_set
from jaxgrad.logistic.basis import Basis, rotate
from jaxgrad.logistic.collinearity import FAINT
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.separation import find_separation
from jaxgrad.logistic.solvers.auto import AutoSolver, refuse_too_many
from jaxgrad.logistic.solvers.outcome import OnProgress, Outcome
from jaxgrad.optimize.status import Status

# Rotating costs each row the square of this many columns, on every pass.
_MOST_ROTATED = 512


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
        return found
    separated = find_separation(basis, found.x) is not None
    unbounded = found.status is Status.DIVERGED
    status = Status.DIVERGED if separated else Status.STALLED if unbounded else found.status
    return Outcome(basis.outward(found.x), found.losses, status, separated)


def confirmed(problem: LogisticProblem, outcome: Outcome, tol: float | None) -> Outcome:
    """Hold another solver's unpenalised fit to the same tests, if it claims to have converged."""
    if outcome.status is not Status.CONVERGED or not is_testable(problem):
        return outcome
    _, _, status, separated = fit_unpenalised(problem, outcome.x, None, 0)
    # A small gradient is all that `tol` asks for.
    return outcome._replace(status=status, separated=separated) if separated or not tol else outcome


def is_testable(problem: LogisticProblem) -> bool:
    """Whether the default solver would take this model without a penalty."""
    try:
        refuse_too_many(problem)
    except ValueError:
        return False
    return True


def fit_penalised(
    problem: LogisticProblem,
    alpha: float,
    l1_ratio: float,
    x: np.ndarray | None,
    tol: float | None,
    max_steps: int,
    report: OnProgress = None,
) -> Outcome:
    """Fit the columns as given. If a ridge stalls, go on with the largest of them rotated."""
    solver, penalty = AutoSolver(problem, tol), problem.penalty(alpha, l1_ratio)
    found = solver.solve(penalty, solver.unless_far(x), max_steps, report)
    if found.status is not Status.STALLED or l1_ratio:
        return found
    # The ridge itself keeps the Hessian of the other columns well conditioned.
    spreads = np.ptp(np.percentile(problem.probe, [10, 90], axis=0), axis=0)
    large = np.flatnonzero(FAINT * spreads * np.sqrt(problem.total_weight) > np.sqrt(alpha))
    if not 2 <= len(large) <= _MOST_ROTATED:
        return found
    rotation = rotate(problem, working_set.sample(problem), large)
    start, earlier = rotation.inward(found.x.reshape(problem.shape)).ravel(), found.losses[:-1]
    more = AutoSolver(rotation.problem, tol).solve(penalty, start, max_steps - len(earlier), report)
    x = rotation.outward(more.x.reshape(problem.shape)).ravel()
    return Outcome(x, np.append(earlier, more.losses), more.status)
