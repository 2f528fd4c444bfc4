"""The stop test of `solver="auto"`: a Fenchel duality gap, which bounds F(w) - min F.

Row i has the weight s, the cells x, the one-hot label y and the model's probabilities p. Any other
probabilities q for the rows are a dual point. With v = -Σ s (q - y) ⊗ x,

    F(w) - min F <= Σ s (q - p)² / p  +  Σ r² / (2 l2)  +  Σ (l1 |w| - h w),

    h = clip(v, -l1, l1),    r = v - h - l2 w.

The first sum, over rows and classes, bounds the gap's KL(q ‖ p) by χ². The others are over the
coefficients, and r is the residual of their optimality condition. At q = p it is minus the
gradient g, and the bound ‖g‖² / 2α is loose for large columns and infinite for the intercept. So
the sampled rows take the first-order change that a Newton step d would make:

    q - p = b a (u - aᵀu),

where u is the row's margins under d, a its probabilities where the Hessian was taken, and b its
inverse sampling weight. That takes Ĥd from v, for the sample's Hessian Ĥ, and so cancels r. The
bound holds for any d and any sample: a poor choice makes it loose, never wrong.

One thing is assumed. An l2 under `GapTest.least_curvature`, such as the intercept's 0, is replaced
by it. So the bound leaves out what could be gained along directions that are flat to rounding.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgrad.logistic.likelihood import (
    Floats,
    Terms,
    hessian_product_terms,
    log_probabilities,
    logits,
)
from jaxgrad.logistic.objective import Penalty, centre_over_classes
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.lasso import ProximalNewton, WorkingSet
from jaxgrad.logistic.solvers.preconditioners import PreconditionedLbfgs, measure_moments
from jaxgrad.logistic.solvers.sample import Sample
from jaxgrad.optimize.branches import namespace
from jaxgrad.optimize.linalg import cg_start, cg_step
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Point, Run

# The default tolerance is the larger of these: nats, and a share of the objective.
_ABSOLUTE_TOL, _RELATIVE_TOL = 1e-3, 1e-8
# What float64 sums can resolve, and what a factorisation can for each coefficient.
_FINEST, _FINEST_EACH = 1e-14, 1e-15
# The curvature, beside the columns', of a difference that is all float32's rounding.
_FLOAT32_FLOOR = 1e-12
# A ridge determines every coefficient, so under one the floor need only exceed rounding.
_RIDGED_SHARE = 1e-10
# A squared decrement under this share of the objective is the rounding of the gradient.
_ROUNDING = 1e-22
# From one test to the next, the squared decrement must fall by a factor between these. A smaller
# fall spends more tests, and a larger one more passes.
_FALLS = 1e-4, 0.1
# Separation is called while the rows' curvature is still this many times the floor.
_ABOVE_FLOOR = 10
# Separated rows leave a residual under this, in typical cells. An extreme value leaves a large one.
_SEPARATED_RESIDUAL = 1e-3

# A row keeps q = p if a probability would change by this share. Under separation, Newton's step
# changes some by all of their size, however far it has gone.
_LARGEST_CHANGE = 0.5
# A change below rounding says nothing about separation.
_LEAST_CHANGE = 1e-16

# Conjugate gradients stop once the residual's term of the gap is this share of the tolerance.
_RESIDUAL_SHARE = 0.5
# If they leave it this many times the tolerance, the test needs a Hessian.
_HOPELESS = 1e5
# The intercepts of several outputs share one flat direction, which rounding curves by this share.
_SINGULAR = 1e-13


class Gap(NamedTuple):
    """A bound on F(w) - min F."""

    bound: float  # One that misses the tolerance may be only an estimate.
    # Whether every row took its change. With q > 0 and no residual, the optimum is finite.
    finite: bool
    residual: np.ndarray  # r.
    hopeless: bool = False  # Whether no bound of this kind will hold, however near the optimum.


class SmallDecrement(NamedTuple):
    """The `StopRule` that pauses a descent for a test of its gap.

    It watches the squared Newton decrement gᵀB⁻¹g, for the method's own matrix B. That is minus
    the slope along the next direction, and about twice what is left to gain.
    """

    # In nats, and as a share of the value. Then 1 to go on while it falls fourfold a step, or 0.
    limits: Floats

    def init(self, x0: Array) -> float:
        return np.inf

    def check(self, before: Run, run: Run) -> Run:
        if not run.method.accepted:
            return run
        absolute, relative, polish = self.limits
        value, decrement_sq = run.point.evaluation.value, abs(run.method.search.short_slope)
        falling = polish and _ROUNDING * value < decrement_sq < run.rule / 4
        done = decrement_sq <= max(absolute, relative * value) and not falling
        status: Any = np.int32(Status.CONVERGED) if done else run.status
        return run._replace(rule=decrement_sq, status=status)


class Candidate(NamedTuple):
    """A candidate for convergence: where a descent has paused."""

    status: int  # The stepper's.
    value: float
    decrement_sq: float
    gap: Gap


class GapTest:
    """The tolerances of one problem, and what they decide. `tol` is a share of the objective."""

    def __init__(self, problem: LogisticProblem, tol: float | None = None) -> None:
        outputs, width = problem.shape
        self.weight = problem.total_weight
        # Small weights shrink every nat.
        self.unit = min(self.weight / problem.count, 1)
        self.absolute = _ABSOLUTE_TOL * self.unit if tol is None else 0.0
        self.relative = _RELATIVE_TOL if tol is None else max(tol, _FINEST)
        # A factorisation cannot see a flatter direction than this, relative to its columns.
        self.resolution = max(_FINEST, _FINEST_EACH * outputs * width)
        # Columns that agree more closely than this differ by rounding alone.
        self.floor = max(_FLOAT32_FLOOR * (problem.source.dtype == np.float32), self.resolution)
        # For each coefficient, about the upper quartile of its column's distance from the centre,
        # or 1 if that is less. No outlier moves it.
        distances = np.sort(np.abs(problem.probe - problem.design.center), axis=0)
        quartile = np.append(distances[len(distances) * 3 // 4 - 1].astype(np.float64), 1)
        self.typical = np.tile(np.maximum(quartile, 1), outputs)

    def tolerance(self, value: float) -> float:
        """Return the nats by which an objective of this value may miss."""
        return max(self.absolute, self.relative * value)

    def least_curvature(self, diagonal: Floats, penalty: Penalty) -> np.ndarray:
        """Return the curvature under which each coefficient is undetermined by the data."""
        # One extreme value can make up all of its column's curvature, and must not raise the floor.
        least = self.floor * np.minimum(diagonal, self.weight * self.typical**2)
        return least * np.where(penalty.l2 > 0, _RIDGED_SHARE, 1)

    def first_rule(self, penalty: Penalty, slack: float, polish: bool) -> SmallDecrement:
        """Return where to pause first. The gap may be `slack` times the decrement."""
        absolute, relative = self.absolute, self.relative
        if penalty.l1 is not None and relative > _RELATIVE_TOL:
            # No bound holds until the zeros are known, so earlier tests would only cost time.
            absolute, relative = _ABSOLUTE_TOL * self.unit, _RELATIVE_TOL
        return SmallDecrement(np.array([absolute / slack, relative / slack, polish]))

    def next_rule(self, penalty: Penalty, last: Candidate, polish: bool) -> SmallDecrement:
        """Return where to pause again: about where the gap should meet the tolerance."""
        tolerance, least = self.tolerance(last.value), self._least_decrement(penalty)
        fall = np.clip(tolerance / max(last.gap.bound, tolerance) / 2, *_FALLS)
        wanted = last.decrement_sq * fall
        wanted = max(wanted, least) if last.decrement_sq > least else wanted
        return SmallDecrement(np.array([wanted, _ROUNDING, polish]))

    def final_status(
        self, penalty: Penalty, candidate: Candidate, *, in_float64: bool, is_newton: bool
    ) -> Status | None:
        """Return how a descent ends here, or None if it should go on.

        `DIVERGED` means that Newton's steps stay long and gain nothing. `separation.py` says why.
        """
        status, value, decrement_sq, gap = candidate
        bounded = gap.finite or penalty.bounds_the_fit
        if gap.bound <= self.tolerance(value) and bounded:
            return Status.CONVERGED
        faint = (np.abs(gap.residual) < _SEPARATED_RESIDUAL * self.typical).all()
        if decrement_sq <= self._least_decrement(penalty) and (faint or decrement_sq == 0):
            return Status.DIVERGED if is_newton and not bounded else Status.STALLED
        if gap.hopeless and not in_float64:
            return Status.STALLED
        if status == Status.CONVERGED and decrement_sq > _ROUNDING * value:
            return None
        return Status.MAX_STEPS if status == Status.MAX_STEPS else Status.STALLED

    def _least_decrement(self, penalty: Penalty) -> float:
        """Under this squared decrement the curvature of separated rows would sink below `floor`."""
        return 0 if penalty.bounds_the_fit else _ABOVE_FLOOR * self.floor * self.weight


def gap_from_step(
    sample: Sample, anchor: Floats, point: Point, step: Floats, penalty: Penalty, least: np.ndarray
) -> Gap:
    """Bound the gap at `point`, for d = `step` and the probabilities a at `anchor`.

    `least` is the curvature that stands in for a weaker ridge, or for none.
    """
    x, grad = np.asarray(point.x), np.asarray(point.evaluation.grad)
    chi_square, refused, cancelled = _perturb(sample, x, anchor, step)
    v = penalty.l2 * x - grad - cancelled
    l1 = 0 if penalty.l1 is None else penalty.l1
    h = np.clip(v, -l1, l1)
    r = v - h - penalty.l2 * x
    with np.errstate(all="ignore"):
        ridge_term = np.where(r == 0, 0, r * r / (2 * np.maximum(penalty.l2, least)))
        bound = float(chi_square + ridge_term.sum() + (l1 * np.abs(x) - h * x).sum())
    return Gap(np.inf if np.isnan(bound) else bound, bool(refused == 0), r)


def matrix_free_gap(
    model: PreconditionedLbfgs,
    point: Point,
    decorrelation: np.ndarray | None,
    test: GapTest,
    most_products: int,
) -> Gap:
    """Bound the gap at `point` with no Hessian, on the sample of `model`.

    Preconditioned conjugate gradients solve (Ĥ + l2) d = -g, over the coefficients that no L1
    penalty holds at zero. Then the intercepts take an exact Newton step on what is left.
    """
    sample, penalty, value = model.sample, model.penalty, float(point.evaluation.value)
    x, grad, (l2, l1) = np.asarray(point.x), np.asarray(point.evaluation.grad), penalty
    moments, preconditioner = model.measure(point, decorrelation)
    (outputs, width), tolerance = moments.edge.shape, test.tolerance(value)
    least, corner = test.least_curvature(moments.diagonal.ravel(), penalty), moments.corner
    del moments  # With millions of coefficients, this is where a fit's memory peaks.
    free: Any = True if l1 is None else (x != 0) | (l1 == 0)

    def ridge_term(residual: np.ndarray) -> float:
        """Σ r² / (2 l2), once the intercepts have taken their step."""
        table = residual.reshape(outputs, width)
        slopes = table - preconditioner.means * table[:, -1:]
        slopes[:, -1] = 0
        return np.nansum(free * slopes.ravel() ** 2 / (2 * np.maximum(l2, least)))

    def precondition(vector: np.ndarray) -> np.ndarray:
        solved = preconditioner.solve(
            centre_over_classes(vector, outputs, l1), None if l1 is None else free
        )
        return centre_over_classes(solved, outputs, l1)

    def hessian_product(vector: np.ndarray) -> np.ndarray:
        coefs = np.concatenate([x, vector]).reshape(-1, width)
        image = sample.design.sweep(hessian_product_terms, coefs, directions=outputs).first.ravel()
        return (centre_over_classes(image, outputs, None) + l2 * vector) * free

    if (value := value + penalty.lasso(x)) <= tolerance:
        return Gap(value, False, np.zeros_like(x))  # No objective is under zero.
    with np.errstate(all="ignore"):
        cg, decrement_sq = cg_start(-(grad + penalty.lasso_slope(x)) * free, precondition), 0.0
        for _ in range(most_products):
            if ridge_term(cg.residual) <= _RESIDUAL_SHARE * tolerance:
                break
            following, curvature = cg_step(cg, hessian_product, precondition)
            if not 0 < (length := cg.square / curvature) < np.inf:
                break
            cg, decrement_sq = following, decrement_sq + float(length * cg.square)
            # This estimates the χ² term, and further iterations only raise it.
            if (estimate := sample.inverse_weights.max() * decrement_sq) / 2 > tolerance:
                return Gap(estimate, False, cg.residual)
        hopeless = ridge_term(cg.residual) > _HOPELESS * tolerance
    step, intercepts = cg.x, slice(width - 1, None, width)
    if sample.design.constant and corner.any():
        step[intercepts] += np.linalg.lstsq(corner, cg.residual[intercepts], _SINGULAR)[0]
    del cg
    return gap_from_step(sample, x, point, step, penalty, least)._replace(hopeless=hopeless)


def working_set_gap(
    sample: Sample, point: Point, model: ProximalNewton, held: WorkingSet, test: GapTest
) -> Gap:
    """Bound the gap at `point` by the step of `model`, solved until its residual does not count."""
    least = test.least_curvature(
        measure_moments(sample.design, point.x).diagonal.ravel(), model.penalty
    )
    # The residual's term weighs r² by this many times 1 / diag H, at most.
    weight = np.nanmax(held.diagonal / np.maximum(held.l2, least[held.places]), initial=1) / 2
    value = float(point.evaluation.value) + model.penalty.lasso(np.asarray(point.x))
    step = model.step(held, point, least=_RESIDUAL_SHARE * test.tolerance(value) / weight)
    return gap_from_step(sample, point.x, point, step, model.penalty, least)


def _perturb(
    sample: Sample, x: np.ndarray, anchor: Floats, step: Floats
) -> tuple[float, int, np.ndarray]:
    """Return the χ² term, how many rows refused their change, and Σ s (q - p) ⊗ x."""
    width = sample.design.width
    coefs = np.concatenate([x, step] if anchor is x else [x, anchor, step]).reshape(-1, width)
    sums = sample.design.sweep(_dual_terms, coefs, sample.inverse_weights, len(x) // width)
    return *sums.total, centre_over_classes(sums.first.ravel(), len(sums.first), None)


def _dual_terms(margins: Array, labels: Array, weights: Array, inverse_weights: Array) -> Terms:
    """The margins are those of x, of the anchor unless that is x, and of the step."""
    xp, outputs = namespace(margins), 1 if len(inverse_weights) == 2 else len(inverse_weights)
    here, *anchor, step = margins.reshape(len(margins) // outputs, outputs, len(labels))
    log_p, u = log_probabilities(here), logits(step)
    log_a = log_probabilities(anchor[0]) if anchor else log_p
    a = xp.exp(log_a)
    # Measured from the likeliest class, whose own slight change would otherwise round to nothing.
    u = u - xp.where(a > 0.5, u, 0).sum(axis=0)
    # A sampled row stands for b rows, but has only its own probabilities to give.
    b = inverse_weights.astype(margins.dtype)[labels]
    tilt = b * (u - (a * u).sum(axis=0))
    change = a * tilt  # q - p.
    relative = xp.exp(log_a - log_p) * tilt if anchor else tilt  # The same over p.
    fits = (xp.abs(relative) < _LARGEST_CHANGE).all(axis=0)
    refused = ~fits & (weights > 0) & ~(xp.abs(change).max(axis=0) < _LEAST_CHANGE)
    change = xp.where(fits, weights / b * change, 0)
    chi_square = xp.where(fits, change * relative, 0).sum()
    return Terms((chi_square, refused.sum()), change[-len(here) :])
