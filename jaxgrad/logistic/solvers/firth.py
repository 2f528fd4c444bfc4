"""Firth's bias reduction: the likelihood of two classes, penalised by Jeffreys' prior.

With H = Σ s p (1 - p) xxᵀ the Fisher information, and h = s p (1 - p) xᵀH⁻¹x a row's leverage,

    F(w) = Σ s ℓ - log det H / 2,    ∇F = Σ (s (p - y) + h (p - 1/2)) x.

That is the gradient of a table with h / 2 more rows of each class beside each row, so the optimum
is finite even under separation. That table's information, B = Σ (s + h) p (1 - p) xxᵀ, gives the
standard errors. It is not quite the Hessian of F, so the steps are those of L-BFGS from B⁻¹.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from scipy import linalg

from jaxgrad.logistic.basis import Basis
from jaxgrad.logistic.likelihood import Terms, hessian_terms
from jaxgrad.logistic.objective import PenalisedLoss, evaluate
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.duality_gap import SmallDecrement
from jaxgrad.logistic.solvers.outcome import OnProgress, Outcome, drive
from jaxgrad.optimize.branches import namespace
from jaxgrad.optimize.loops import run_in_numpy
from jaxgrad.optimize.methods.descent import Descent, Move
from jaxgrad.optimize.methods.lbfgs import Pairs, corrected, no_pairs, remember
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Evaluation, MethodState, Stepper

# The squared Newton decrement at which to stop: every coefficient is then within 10⁻⁸ of its
# standard error. Where rounding stalls the search first, 10⁻⁴ of it will do.
_DECREMENT_SQ, _STALLED_DECREMENT_SQ = 1e-16, 1e-8
# The relative rounding of F, whose determinant has only the digits that `Basis` promises.
_NOISE = 1e-9


@dataclasses.dataclass(frozen=True)
class FirthLoss:
    """F, less `base`, over the `kept` coefficients. `aux` is the loss, and the curvature is B."""

    design: Design
    kept: np.ndarray
    base: float = 0.0

    def __call__(self, state: MethodState, count: Array) -> Evaluation:
        return self.at(np.asarray(state.trial))

    def at(self, x: np.ndarray) -> Evaluation:
        """Evaluate at `x`, with one pass for H and one for the leverages."""
        _, grad, loss, information = evaluate(PenalisedLoss(self.design, 0 * x, hessian_terms), x)
        factor, fault = linalg.lapack.dpotrf(information[np.ix_(self.kept, self.kept)])
        if fault or not np.isfinite(factor).all():
            return Evaluation(loss + np.inf, grad * np.nan, loss, information * np.nan)
        whitening = np.zeros((len(self.kept), len(x)))
        whitening[:, self.kept] = linalg.lapack.dtrtri(factor)[0].T
        more = self.design.sweep(_leverage_terms, np.vstack([x, whitening]), None, len(whitening))
        value = loss - np.log(factor.diagonal()).sum() - self.base
        return Evaluation(value, grad + more.first[0], loss, information + more.outer[0])


class ScoringLbfgs(NamedTuple):
    """A `Model` for `Descent`: L-BFGS whose initial matrix is each evaluation's curvature."""

    kept: np.ndarray

    def init(self, x0: Array) -> Pairs:
        return no_pairs(x0)

    def propose(self, memory: Pairs, move: Move) -> tuple[Pairs, Any]:
        if not move.accepted:
            return memory, move.step
        block = move.point.evaluation.curvature[np.ix_(self.kept, self.kept)]
        factor = linalg.lapack.dpotrf(block)[0]

        def solve(vector: Any) -> Any:
            solution = np.zeros_like(vector)
            solution[self.kept] = linalg.lapack.dpotrs(factor, vector[self.kept])[0]
            return solution

        pairs = remember(memory, move.step, move.change)
        return pairs, -corrected(pairs, move.grad, solve)


def fit(problem: LogisticProblem, tol: float | None, max_steps: int, report: OnProgress) -> Outcome:
    """Descend until the Newton decrement vanishes. F need not be convex, so there is no gap."""
    basis = Basis.of(problem)
    x, objective = (
        np.zeros(problem.shape[1]),
        FirthLoss(basis.problem.design.in_float64(), basis.kept),
    )
    start = objective.at(x)
    # The determinant has units. Measured from the start, F is about the loss.
    objective = dataclasses.replace(objective, base=start.value - start.aux)
    rule = SmallDecrement(np.array([_DECREMENT_SQ, tol or 0, 0]))
    stepper = Stepper(objective, Descent(ScoringLbfgs(basis.kept), noise=_NOISE), rule)
    run, losses = drive(run_in_numpy, stepper, x, max_steps, report)
    status = Status(int(run.status))
    if status is Status.STALLED and run.rule <= _STALLED_DECREMENT_SQ:
        status = Status.CONVERGED
    return Outcome(basis.outward(np.asarray(run.point.x)), losses, status)


def _leverage_terms(margins: Array, labels: Array, weights: Array, _: None) -> Terms:
    """The added rows' terms of ∇F and B. The margins after the first are those of x, whitened."""
    xp, z = namespace(margins), margins[:1]
    tail = xp.exp(-abs(z))
    variance = tail / (1 + tail) ** 2
    leverage = weights * variance * (margins[1:] ** 2).sum(axis=0)
    return Terms(None, leverage * xp.tanh(z / 2) / 2, outer=leverage * variance)
