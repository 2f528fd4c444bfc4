"""`solver="gd"`: textbook gradient ascent, on the columns as given."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.logistic.objective import PenalisedLoss, Penalty, drive, noise
from jaxgrad.logistic.plans import is_underdetermined
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.auto import AutoSolver
from jaxgrad.logistic.solvers.outcome import Ending, OnProgress, Outcome
from jaxgrad.optimize.methods.descent import Descent
from jaxgrad.optimize.methods.gd import GradientDescent, SteepestDescent
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Run, Stepper, status_if

_ENDINGS = {
    Status.CONVERGED: Ending.CONVERGED,
    Status.MAX_STEPS: Ending.MAX_STEPS,
    Status.STALLED: Ending.STALLED,
    Status.DIVERGED: Ending.DIVERGED,
    Status.NOT_FINITE: Ending.NOT_FINITE,
}


class SmallGradient(NamedTuple):
    """Stop when no entry of the gradient is over `tol`."""

    tol: Any
    region: Region

    def init(self, x0: Array) -> None:
        return None

    def check(self, before: Run, run: Run) -> Run:
        grad = self.region.steepest(run.point.x, run.point.evaluation.grad)
        flat = jnp.abs(grad).max() < self.tol
        return run._replace(status=status_if(flat, Status.CONVERGED, run.status))


def ascend(
    problem: LogisticProblem,
    penalty: Penalty,
    x: np.ndarray | None,
    rate: float | None,
    tol: float | None,
    max_steps: int,
    report: OnProgress,
) -> Outcome:
    """Step by `rate` times the mean gradient, or search for each step if there is no rate."""
    region, weight = Region(l1=penalty.l1), problem.total_weight
    method: Any = Descent(SteepestDescent(), region, noise(problem.design))
    if rate is not None:
        method = GradientDescent(np.float64(rate / weight), region)
    x = np.zeros_like(penalty.l2) if x is None else x
    rule = SmallGradient(np.float64((tol or 0) * weight), region)
    run, losses = drive(
        Stepper(PenalisedLoss(problem.design, penalty.l2), method, rule), x, max_steps, report
    )
    x, status = jax.device_get((run.point.x, run.status))
    ending = _ENDINGS[status.item()]
    # A small gradient proves nothing on raw columns, so by default the claim is left to the proof.
    undecided = tol is None and ending in (Ending.MAX_STEPS, Ending.STALLED)
    provable = penalty.bounds_the_fit or not is_underdetermined(problem)
    if (
        undecided
        and provable
        and AutoSolver(problem).solve(penalty, x, 0).ending is Ending.CONVERGED
    ):
        ending = Ending.CONVERGED
    return Outcome(x, losses, ending)
