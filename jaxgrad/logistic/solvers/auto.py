"""`solver="auto"`: quasi-Newton and Newton descents, cheapest first, to a small duality gap.

Every stage takes the steps w' = w - t B⁻¹g, with g the gradient over all the rows and t from a
Wolfe line search. They differ in B:

    preconditioned L-BFGS    the columns' moments, and the last few steps    preconditioners.py
    proximal Newton          the Hessian by a working set, under L1          lasso.py
    dense BFGS               the Hessian of a sample, and every step since   newton.py
    Newton's method          the Hessian of all the rows                     newton.py

A descent pauses when its squared Newton decrement gᵀB⁻¹g is small, and `duality_gap.py` decides
whether it has converged, should go on, or has stalled. A stage may spend about as long as the next
takes to set up, so a wrong guess costs a small multiple of the right one.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgrad.logistic.likelihood import diagonal_terms, gradient_terms, hessian_terms
from jaxgrad.logistic.objective import (
    PenalisedLoss,
    Penalty,
    centre_over_classes,
    evaluate,
    noise,
)
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.duality_gap import (
    Candidate,
    Gap,
    GapTest,
    gap_from_step,
    matrix_free_gap,
    working_set_gap,
)
from jaxgrad.logistic.solvers.lasso import Columns, ProximalNewton
from jaxgrad.logistic.solvers.newton import NewtonOrBfgs, fit_roughly, newton_step
from jaxgrad.logistic.solvers.outcome import OnProgress, Outcome, drive
from jaxgrad.logistic.solvers.preconditioners import (
    CORRECTED_OUTPUTS,
    FIRST_RENEWAL,
    MOST_DECORRELATED,
    PreconditionedLbfgs,
)
from jaxgrad.logistic.solvers.sample import Sample, draw, is_whole, usual_size
from jaxgrad.optimize.loops import run_in_numpy
from jaxgrad.optimize.methods.descent import Descent, DescentState
from jaxgrad.optimize.status import RUNNING, Status
from jaxgrad.optimize.stepper import Evaluation, MethodState, Point, Run, Stepper
from jaxgrad.runtime import backend
from jaxgrad.runtime.threads import find_blas, serial_blas

find_blas()  # Now, with the libraries' own loading, and not in the first fit.

MAX_STEPS = 10_000
# The float64 Hessian of this many coefficients takes 512 MB, and a factorisation several seconds.
_MOST_DENSE = 8192
# A larger matrix is factored by the threads of BLAS. For less, they only get in the passes' way.
_THREADED_SIZE = 1000
# A working set may grow to a copy of the table, so a larger one is read in passes only.
_MOST_COPIED_BYTES = 1 << 30

# The cost model of `_stages_by_cost`. It chooses the stages, and has no say in the stop test.
# Each constant was halved and doubled on two AVX-512 cores, on tables of `bench/tables.py` whose
# stages that changes. In brackets is such a table, and how much longer its warm fit then took.
# A Hessian of all the rows that takes so few operations costs about as much as the rest of a step
# (3,000 × 50, doubled: 2.1 times). Without a penalty more are spent, as every digit of such a fit
# is printed and compared.
_TINY_FLOPS, _SMALL_FLOPS = 8e6, 1e8
# Any pass costs as much as reading this many bytes more (10,000 × 100, doubled: 0.7 times).
_PASS_OVERHEAD = 4e6
# Each output after the first adds this share to the cost of a pass (500,000 × 100 of 4 classes,
# doubled: 1.4 times).
_OUTPUT_SHARE = 0.25
# A stored entry of a sparse matrix costs as much as this many dense bytes in a pass (30,000 × 200,
# doubled: 1.5 times), or dense entries in each factor of an outer product.
_SPARSE_BYTES, _SPARSE_CELLS = 40, 7
# L-BFGS is tried only if the Hessians cost more passes than this, with a ridge (30,000 × 100,
# halved: 2.3 times) and with none.
_RIDGE_PASSES, _LASSO_PASSES = 6, 200
# Newton's method takes about this many Hessians, and a sample's rough fit half as many. Doubling it
# chooses as halving those two does.
_HESSIANS = 6
# Each further sample has this many times the rows (60,000 × 20 with long tails, doubled: 17 steps
# for 14).
_GROWTH = 8
# The fewest steps that a stage may take, and the most of a sample's fit (60,000 × 300, doubled: 33
# steps for 20).
_LEAST_STEPS = 14

# L-BFGS pauses this many times later: its decrement understates the gap, and a test that fails
# costs about five steps.
_LBFGS_SLACK = 8

# Along a path, a sample's Hessian serves until the loss has changed by this share.
_STALE_SHARE = 0.01

# Limits on work that seldom succeeds late: the steps of proximal Newton, those after Newton's
# method has stalled, and the products of the matrix-free gap.
_WORKING_SET_STEPS, _LAST_STEPS, _MOST_PRODUCTS = 100, 200, 500
# The curvature credited to a row that a sample may have missed. Measured on one-hot columns with
# rare levels, where none costs a step more.
_MISSED_CURVATURE = 0.05


class Stage(NamedTuple):
    """One descent to try. Newton's method is `dense` and `renewed`."""

    dense: bool  # Whether B is a whole matrix, or preconditioned L-BFGS.
    rows: int  # Of the sample that gives the first B, and the duality gap.
    steps: float  # The most that it may take.
    in_float64: bool  # Whether passes are, whatever the type of the data.
    renewed: bool = False  # Whether every pass measures the Hessian, or the moments, anew.
    polish: bool = False  # Whether it goes past the tolerance while it converges quadratically.
    from_zero: bool = False  # Or from where the last stage ended.
    working_set: bool = False  # Whether it is proximal Newton, and not L-BFGS.


def stages(problem: LogisticProblem, penalty: Penalty) -> Iterator[Stage]:
    """Yield ever costlier and surer descents."""
    for stage in _stages_by_cost(problem, penalty):
        yield stage
    # An extreme value makes the loss nearly nonsmooth and stalls the search, so restart from zero.
    yield stage._replace(from_zero=True)
    if stage.dense and penalty.l2[0]:
        # Products with the rows resolve flatter directions than any matrix made of them.
        yield stage._replace(dense=False, polish=False, steps=_LAST_STEPS)


def _stages_by_cost(problem: LogisticProblem, penalty: Penalty) -> Iterator[Stage]:
    X, count, (outputs, width) = problem.source, problem.count, problem.shape
    size, nbytes = outputs * width, X.nbytes if X.nnz is None else _SPARSE_BYTES * X.nnz
    read = nbytes * (1 + _OUTPUT_SHARE * (outputs - 1))
    tuning = backend.host_tuning() if X.suits_numpy else backend.tuning()
    pass_flops = (read + _PASS_OVERHEAD) * tuning.flops_per_byte
    filled = width if X.nnz is None else min(_SPARSE_CELLS * X.nnz / count + 1, width)

    def hessian_flops(rows: int) -> float:
        rows = count if is_whole(problem, rows) else rows
        return rows * outputs * (outputs + 1) * filled**2 + size**3

    newton = Stage(dense=True, rows=count, steps=np.inf, in_float64=True, renewed=True)
    rows = usual_size(problem, size)
    if hessian_flops(count) <= (_TINY_FLOPS if penalty.bounds_the_fit else _SMALL_FLOPS):
        yield newton._replace(polish=True)
        return
    setup = hessian_flops(rows) * _HESSIANS / (1 if is_whole(problem, rows) else 2) / pass_flops
    worth = _RIDGE_PASSES if penalty.l2[0] else _LASSO_PASSES
    is_held = X.whole is not None and X.suits_numpy and X.nbytes <= _MOST_COPIED_BYTES
    is_costly = size > _MOST_DENSE or (penalty.bounds_the_fit and setup > worth)
    # Under L1 a whole matrix is factored many times a step, which is cheap only if it is tiny.
    is_large_lasso = penalty.l1 is not None and size**3 > _TINY_FLOPS
    lacks_sample = X.is_sparse or is_costly or is_whole(problem, rows)
    if is_large_lasso and is_held and lacks_sample:
        yield Stage(False, count, _WORKING_SET_STEPS, in_float64=False, working_set=True)
    elif is_costly:
        # Most columns of a sparse matrix are missing from any small sample.
        few = count if X.is_sparse else usual_size(problem, width if outputs > 1 else 0)
        steps = max(setup / 2, _LEAST_STEPS)
        yield Stage(dense=False, rows=few, steps=steps, in_float64=False)
    if size > _MOST_DENSE:
        yield newton._replace(dense=False)
        return
    in_float64 = False
    while not is_whole(problem, rows):
        steps = max(2 * hessian_flops(_GROWTH * rows) / pass_flops, _LEAST_STEPS)
        yield Stage(dense=True, rows=rows, steps=steps, in_float64=in_float64)
        rows, in_float64 = _GROWTH * rows, True
    yield newton


class Anchor(NamedTuple):
    """A sample's Hessian, and where it was measured."""

    x: np.ndarray
    hessian: np.ndarray


class Attempt(NamedTuple):
    """A stage, set up at `start`."""

    stage: Stage
    sample: Sample
    start: np.ndarray
    objective: PenalisedLoss
    model: NewtonOrBfgs | PreconditionedLbfgs | ProximalNewton
    anchor: Anchor | None = None  # For dense BFGS.


class Ending(NamedTuple):
    """Where a fit converged. Along a path the next one starts there, and need not measure again."""

    attempt: Attempt
    point: Point
    anchored_loss: float  # The loss of the fit that first used the attempt's anchor.

    def under(self, l2: np.ndarray) -> Evaluation:
        """Return the evaluation at its point under another ridge."""
        x, evaluation = self.point
        pull = (l2 - self.attempt.objective.l2) * x
        return evaluation._replace(
            value=evaluation.aux + l2 * x @ x / 2, grad=evaluation.grad + pull
        )


class AutoSolver:
    """Fits one problem, under one penalty after another. `tol` is a share of the objective."""

    def __init__(self, problem: LogisticProblem, tol: float | None = None) -> None:
        self.problem = problem
        self.outputs, width = problem.shape
        self.size = self.outputs * width
        self.test = GapTest(problem, tol)
        self.samples: dict[int, Sample] = {}
        self.columns = Columns(problem)
        self.last: Ending | None = None

    @np.errstate(all="ignore")
    def solve(
        self, penalty: Penalty, x: np.ndarray | None, max_steps: int, report: OnProgress = None
    ) -> Outcome:
        """Descend from `x`, or from a start of the solver's own."""
        best = Outcome(np.zeros(self.size), np.zeros(0), Status.STALLED)
        for stage in stages(self.problem, penalty):
            # A stage records its start in the place of the last one's end.
            earlier, start = best.losses[:-1], np.zeros(self.size) if stage.from_zero else x
            steps = int(min(stage.steps, max_steps - len(earlier)))
            with blas_for(self.problem) if stage.dense else serial_blas():
                last = self._ending_at(start, stage)
                found = self._descend(
                    self._set_up(stage, penalty, start, last), last, steps, report
                )
            unfinished = found.status in (Status.MAX_STEPS, Status.STALLED)
            if not (stage.from_zero and unfinished and found.losses[-1] > best.losses[-1]):
                x, best = found.x, found._replace(losses=np.append(earlier, found.losses))
            overflowed = (
                found.status is Status.NOT_FINITE and not stage.in_float64 and self._is_finite()
            )
            if not (unfinished or overflowed) or len(best.losses) > max_steps:
                break
        return best

    def unless_far(self, x: np.ndarray | None) -> np.ndarray | None:
        """Return the start `x`, unless it fits worse than zero: there rows lose their curvature."""
        if x is None:
            return None
        design = self._sample(usual_size(self.problem, self.size)).design
        loss = evaluate(PenalisedLoss(design, np.zeros_like(x)), x).value
        return x if loss < self.problem.total_weight * np.log(self.problem.classes) else None

    def _ending_at(self, start: np.ndarray | None, stage: Stage) -> Ending | None:
        """Return the last fit's end, if `stage` would make the same pass there."""
        last, self.last = self.last, None
        return last if last and last.point.x is start and last.attempt.stage == stage else None

    def _descend(
        self, attempt: Attempt, last: Ending | None, max_steps: int, report: OnProgress
    ) -> Outcome:
        """Step until the decrement is small, then test the gap, and go on if it is too wide."""
        stage, penalty, test = attempt.stage, attempt.model.penalty, self.test
        method = Descent(attempt.model, penalty.region, noise(self._design(stage)))
        is_lbfgs = isinstance(attempt.model, PreconditionedLbfgs)
        slack = max(attempt.sample.inverse_weights.max(), _LBFGS_SLACK if is_lbfgs else 1)
        rule = test.first_rule(penalty, slack, stage.polish)
        origin: np.ndarray | Run = attempt.start
        losses: list[float] = []

        def evaluator(state: MethodState, count: Any) -> Evaluation:
            if last and state.trial is attempt.start:
                return last.under(penalty.l2)
            return attempt.objective(state, count)

        while True:
            stepper = Stepper(evaluator, method, rule)
            run, more = drive(run_in_numpy, stepper, origin, max_steps, report)
            losses.extend(more)
            point: Any = run.point  # Of NumPy arrays.
            status, decrement_sq = int(run.status), run.rule
            if status == Status.NOT_FINITE:
                return Outcome(point.x, np.array(losses), Status.NOT_FINITE)
            gap = self._gap(attempt, point, run.method)
            spare = max_steps - int(run.steps)
            # Typical entries could not leave so large a residual, even if every row were wrong.
            if stage.renewed and spare and (abs(gap.residual) > test.weight * test.typical).any():
                x = self._step_past_extreme_values(penalty, point.x)
                if x is not None:
                    origin, max_steps = x, spare - 1
                    continue
            candidate = Candidate(status, point.evaluation.value, decrement_sq, gap)
            is_newton = stage.dense and stage.renewed
            final = test.final_status(
                penalty, candidate, in_float64=stage.in_float64, is_newton=is_newton
            )
            if final is Status.CONVERGED:
                is_kept = last and last.attempt.anchor is attempt.anchor
                self.last = Ending(
                    attempt, point, last.anchored_loss if last and is_kept else losses[0]
                )
            if final is not None:
                return Outcome(point.x, np.array(losses), final)
            rule = test.next_rule(penalty, candidate, stage.polish)
            origin = run._replace(status=np.int32(RUNNING))  # type: ignore[arg-type]

    def _gap(self, attempt: Attempt, point: Point, state: DescentState) -> Gap:
        """Bound the gap at `point`, by whatever curvature the stage has at hand."""
        stage, sample, _, _, model, anchor = attempt
        curvature, penalty = point.evaluation.curvature, model.penalty
        if isinstance(model, ProximalNewton):
            return working_set_gap(sample, point, model, state.memory, self.test)
        if isinstance(model, PreconditionedLbfgs):
            decorrelation = state.memory.preconditioner.decorrelation
            # The products, which read only the sample, may cost as much as the stage's passes.
            most = int(min(stage.steps * sample.inverse_weights.max(), _MOST_PRODUCTS))
            return matrix_free_gap(model, point, decorrelation, self.test, most)
        if anchor is None:
            least = self.test.least_curvature(np.diagonal(curvature), penalty)
            return gap_from_step(sample, point.x, point, state.direction, penalty, least)
        step, _ = newton_step(model, anchor.hessian, point.x, point.evaluation.grad)
        least = self.test.least_curvature(np.diagonal(anchor.hessian), penalty)
        return gap_from_step(sample, anchor.x, point, step, penalty, least)

    def _set_up(
        self, stage: Stage, penalty: Penalty, start: np.ndarray | None, last: Ending | None
    ) -> Attempt:
        """Return the attempt from `start`, or else from the classes' shares or a sample's fit."""
        sample, design = self._sample(stage.rows), self._design(stage)
        if start is None:
            x = np.zeros(self.problem.shape)
            x[:, -1] = sample.log_odds * design.constant
        x = centre_over_classes(x.ravel() if start is None else start, self.outputs, penalty.l1)
        renewing = hessian_terms if stage.dense else diagonal_terms
        loss = PenalisedLoss(design, penalty.l2, renewing if stage.renewed else gradient_terms)
        if stage.working_set:
            newton = ProximalNewton(self.columns, design, penalty, self.outputs)
            return Attempt(stage, sample, x, loss, newton)
        if not stage.dense:
            return Attempt(stage, sample, x, loss, self._lbfgs(stage, penalty, start is None))
        anchor = guess = None
        if not stage.renewed:
            missed = np.tile(_MISSED_CURVATURE * sample.missed, self.outputs)
            if last and abs(last.point.evaluation.aux / last.anchored_loss - 1) < _STALE_SHARE:
                anchor = last.attempt.anchor
            if anchor is None:
                firmer = penalty._replace(l2=penalty.l2 + missed)
                anchor = self._fit_sample(sample, firmer, x, _LEAST_STEPS if start is None else 0)
                x = anchor.x
            guess = anchor.hessian + np.diag(missed)
        # Along a direction flatter than `floor`, steps would follow the rounding of float32.
        is_sharp = stage.in_float64 and penalty.l2[0]
        damping = self.test.resolution if is_sharp else self.test.floor
        model = NewtonOrBfgs(guess, penalty, damping, self.outputs)
        return Attempt(stage, sample, x, loss, model, anchor)

    def _lbfgs(self, stage: Stage, penalty: Penalty, is_cold: bool) -> PreconditionedLbfgs:
        sample, (outputs, width), count = (
            self._sample(stage.rows),
            self.problem.shape,
            self.problem.count,
        )
        is_dense, is_smooth = not self.problem.source.is_sparse, penalty.l1 is None
        # The correlation is all of a two-class Hessian's cost, but little of more's.
        is_narrow = outputs > 1 and width <= min(MOST_DECORRELATED, count)
        # The subspace correction reads the sample at every step, so that must be small.
        is_sampled = not is_whole(self.problem, stage.rows)
        # With one output, a sample's moments change by less than their noise.
        is_changing = is_cold and (outputs > 1 or not is_sampled)
        return PreconditionedLbfgs(
            sample._replace(design=self._design(stage)._replace(rows=sample.design.rows)),
            penalty,
            outputs,
            decorrelates=is_dense and is_narrow and not stage.renewed,
            corrects=is_smooth and is_sampled and outputs in CORRECTED_OUTPUTS,
            few_rows=count if is_dense and is_smooth and count < width else None,
            first_renewal=FIRST_RENEWAL if is_changing else _LEAST_STEPS,
            dtype=np.float64 if stage.in_float64 else np.float32,
        )

    def _design(self, stage: Stage) -> Design:
        return self.problem.design.in_float64() if stage.in_float64 else self.problem.design

    def _sample(self, rows: int) -> Sample:
        if rows not in self.samples:
            self.samples[rows] = draw(self.problem, rows)
        return self.samples[rows]

    def _fit_sample(self, sample: Sample, penalty: Penalty, x: np.ndarray, steps: int) -> Anchor:
        """Return a rough fit, and the sample's Hessian there."""
        sampled_nat = sample.inverse_weights.max() * self.test.unit
        objective = PenalisedLoss(sample.design, penalty.l2, hessian_terms)
        model = NewtonOrBfgs(None, penalty, self.test.floor, self.outputs)
        # The sample's own optimum misses by about half a sampled nat for each coefficient.
        return Anchor(*fit_roughly(objective, model, x, steps, sampled_nat * self.size / 4))

    def _is_finite(self) -> bool:
        """Whether every entry is: at zero coefficients nothing else can spoil the loss."""
        zero = np.zeros(self.size)
        return bool(np.isfinite(evaluate(PenalisedLoss(self.problem.design, zero), zero).value))

    def _step_past_extreme_values(self, penalty: Penalty, x: np.ndarray) -> np.ndarray | None:
        """Take long diagonal Newton steps on columns with a value such as 1e37. None if none helps.

        Such a row makes up all of its column's curvature until its margin is in the hundreds.
        Newton's step adds 1 to that margin, and from about 70 on, what it gains is lost in the
        rounding of the rest. So these steps need only keep the loss level and halve the curvature.
        """
        objective = PenalisedLoss(self.problem.design.in_float64(), penalty.l2, diagonal_terms)
        typical_slope = self.test.weight * self.test.typical
        typical_curvature = typical_slope * self.test.typical
        here, passed, fading = evaluate(objective, x), None, np.True_
        with np.errstate(all="ignore"):
            while (extreme := fading & (here.curvature.diagonal.ravel() > typical_curvature)).any():
                diagonal = here.curvature.diagonal.ravel()
                slope = here.grad + penalty.lasso_slope(x)
                # The slope falls as e to the minus margin, so this many steps leave it typical.
                steps = np.maximum(np.log(np.abs(slope) / typical_slope) / extreme.sum(), 1)
                step = np.where(extreme, -steps * slope / diagonal, 0)
                x = x + centre_over_classes(step, self.outputs, penalty.l1)
                ceiling, here = here.value * (1 + noise(objective.design)), evaluate(objective, x)
                if not here.value <= ceiling:
                    break
                fading = extreme & (here.curvature.diagonal.ravel() < diagonal / 2)
                passed = x if passed is not None or fading.any() else None
        return passed


def blas_for(problem: LogisticProblem) -> contextlib.AbstractContextManager[None]:
    """Return the context in which to work on matrices the size of the Hessian."""
    is_threaded = problem.shape[0] * problem.shape[1] > _THREADED_SIZE
    return contextlib.nullcontext() if is_threaded else serial_blas()


def refuse_too_many(problem: LogisticProblem) -> None:
    """Refuse more coefficients than an unpenalised fit can test, or than the rows determine."""
    if (size := problem.shape[0] * problem.shape[1]) > _MOST_DENSE:
        raise ValueError(
            f"alpha is 0, but the model has {size:,} coefficients, and without a penalty the limit "
            f"is {_MOST_DENSE:,}. Use alpha > 0, or fewer columns."
        )
    if is_underdetermined(problem):
        raise ValueError(
            f"alpha is 0, but the model has more coefficients ({problem.free_coefficients:,}) than "
            f"rows ({problem.weighted_rows:,}), so the rows cannot determine them. Use alpha > 0, "
            "or fewer columns."
        )


def is_underdetermined(problem: LogisticProblem) -> bool:
    """Whether there are more free coefficients than rows: separation, unless they are redundant."""
    # Weights count as rows, as a table of counts may be coded with redundant columns. Heavy weights
    # add no rank, though, so they get that benefit of the doubt only while the Hessian is cheap.
    free = problem.free_coefficients
    counted = problem.total_weight if free**3 <= _SMALL_FLOPS else 0
    return free > counted and free > problem.weighted_rows
