"""`solver="gd"`: textbook gradient descent on the objective F, on the columns as given.

With a rate η, and rows of total weight n, it is the proximal gradient method:

    w' = soft_threshold(w - (η / n) g, (η / n) l1),

where g is the gradient of all but the L1 term. With no rate, a Wolfe line search along -g starts
from the Barzilai-Borwein step sᵀs / sᵀy, for the last step s and the change y of g over it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.logistic.objective import PenalisedLoss, Penalty, noise
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.auto import AutoSolver, is_underdetermined
from jaxgrad.logistic.solvers.outcome import OnProgress, Outcome, drive
from jaxgrad.optimize.loops import run_compiled, run_on_host
from jaxgrad.optimize.methods.descent import Descent
from jaxgrad.optimize.methods.gd import GradientDescent, SteepestDescent
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Method, Run, Stepper, status_if


class SmallGradient(NamedTuple):
    """Stop when no entry of the gradient is over `tol`."""

    tol: float
    region: Region

    def init(self, x0: Array) -> None:
        return None

    def check(self, before: Run, run: Run) -> Run:
        grad = self.region.projected_gradient(run.point.x, run.point.evaluation.grad)
        flat = jnp.abs(grad).max() < self.tol
        return run._replace(status=status_if(flat, Status.CONVERGED, run.status))


def descend(
    problem: LogisticProblem,
    penalty: Penalty,
    x: np.ndarray | None,
    rate: float | None,
    tol: float | None,
    max_steps: int,
    report: OnProgress,
) -> Outcome:
    """Step by `rate` times the mean gradient, or search for each step if there is no rate."""
    region, weight = penalty.region, problem.total_weight
    method: Method = Descent(SteepestDescent(), region, noise(problem.design))
    if rate is not None:
        method = GradientDescent(np.float64(rate / weight), region)
    x = np.zeros_like(penalty.l2) if x is None else x
    rule = SmallGradient(np.float64((tol or 0) * weight), region)
    design = problem.design
    if design.on_host:
        design = design._replace(rows=problem.source.laid_out())
    stepper = Stepper(PenalisedLoss(design, penalty.l2), method, rule)
    run, losses = drive(
        run_on_host if design.on_host else run_compiled, stepper, x, max_steps, report
    )
    x, number = jax.device_get((run.point.x, run.status))
    status = Status(number.item())
    # A small gradient proves nothing on raw columns, so by default the duality gap decides.
    undecided = tol is None and status in (Status.MAX_STEPS, Status.STALLED)
    testable = penalty.bounds_the_fit or not is_underdetermined(problem)
    if (
        undecided
        and testable
        and AutoSolver(problem).solve(penalty, x, 0).status is Status.CONVERGED
    ):
        status = Status.CONVERGED
    return Outcome(x, losses, status)
