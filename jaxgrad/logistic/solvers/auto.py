"""`solver="auto"`: descend under the cheapest curvature that works, until the gap is proved."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data.tables import is_sparse
from jaxgrad.logistic import flattening, light_proof, wild_cells
from jaxgrad.logistic.certificate import Certificate, certify
from jaxgrad.logistic.dense_model import DenseModel, newton_step
from jaxgrad.logistic.goal import Aim, Goal, Pause
from jaxgrad.logistic.light_model import LightModel
from jaxgrad.logistic.likelihood import diagonal_terms, gradient_terms, hessian_terms
from jaxgrad.logistic.objective import (
    Moments,
    PenalisedLoss,
    Penalty,
    drive,
    evaluate,
    level,
    noise,
)
from jaxgrad.logistic.plans import Stage, plans
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.rough_fit import rough_fit
from jaxgrad.logistic.scales import MOST_DECORRELATED, Scales, measure
from jaxgrad.logistic.solvers.outcome import Ending, OnProgress, Outcome
from jaxgrad.logistic.solvers.sample import Sample, draw, is_whole, usual_size
from jaxgrad.optimize.methods.descent import Descent
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.status import RUNNING, Status
from jaxgrad.optimize.stepper import Point, Stepper

MAX_STEPS = 10_000

# The most steps of a sample's fit. It is only a start, so more would buy little.
_SAMPLE_STEPS = 20
# The curvature credited to a row that a sample may have missed.
_MISSED_CURVATURE = 0.05
# A proof may make as many products as its attempt may take steps, or on a small sample this many
# times more; and never more than the second.
_CHEAP_PRODUCTS, _MOST_PRODUCTS = 8, 500


class Attempt(NamedTuple):
    """A plan, set up at `anchor`. `hessian` is the sample's there, if the plan keeps one."""

    plan: Stage
    sample: Sample
    anchor: Any
    hessian: Any
    objective: Any
    model: Any


class AutoSolver:
    """Fits one problem, under one penalty after another. `tol` is a share of the objective."""

    def __init__(self, problem: LogisticProblem, tol: float | None = None) -> None:
        self.problem = problem
        self.outputs, width = problem.shape
        self.size = self.outputs * width
        self.goal = Goal(problem, tol)
        self.samples: dict[int, Sample] = {}

    def solve(
        self, penalty: Penalty, x: np.ndarray | None, max_steps: int, report: OnProgress = None
    ) -> Outcome:
        """Descend from `x`, or from a start of the solver's own."""
        best = Outcome(x, np.zeros(0), Ending.STALLED)
        for plan in plans(self.problem, penalty):
            # An attempt records its start in the place of the last one's end.
            earlier, start = best.losses[:-1], np.zeros(self.size) if plan.afresh else best.x
            steps = int(min(plan.steps, max_steps - len(earlier)))
            x, more, ending = self._descend(self._set_up(plan, penalty, start), steps, report)
            short = ending in (Ending.MAX_STEPS, Ending.STALLED)
            if not (plan.afresh and short and more[-1] > best.losses[-1]):
                best = Outcome(x, np.append(earlier, more), ending)
            overflowed = ending is Ending.NOT_FINITE and not plan.precise and self._is_finite()
            if not (short or overflowed) or len(best.losses) > max_steps:
                break
        return best

    def unless_far(self, x: np.ndarray | None) -> np.ndarray | None:
        """Return the start `x`, unless it fits worse than zero: there rows lose their curvature."""
        if x is None:
            return None
        design = self._sample(usual_size(self.problem, self.size)).design
        loss = evaluate(PenalisedLoss(design, np.zeros_like(x)), x).value
        return x if loss < self.problem.total_weight * np.log(self.problem.classes) else None

    def _is_finite(self) -> bool:
        """Whether every cell is: at zero coefficients nothing else can spoil the loss."""
        zero = np.zeros(self.size)
        return bool(np.isfinite(evaluate(PenalisedLoss(self.problem.design, zero), zero).value))

    def _sample(self, rows: int) -> Sample:
        if rows not in self.samples:
            self.samples[rows] = draw(self.problem, rows)
        return self.samples[rows]

    def _set_up(self, plan: Stage, penalty: Penalty, start: np.ndarray | None) -> Attempt:
        sample = self._sample(plan.rows)
        if start is None:
            x = np.zeros(self.problem.shape)
            x[:, -1] = sample.log_odds * self.problem.design.constant
        x = level(x.ravel() if start is None else start, self.outputs, penalty.l1)
        if plan.renewed:
            return self._attempt(plan, penalty, x)
        if plan.dense:
            steps = _SAMPLE_STEPS if start is None else 0
            return self._attempt(plan, penalty, *self._fit_sample(sample, penalty, x, steps))
        scales = self._scales(_moments(sample, x), penalty, self._decorrelation(sample, penalty))
        return self._attempt(plan, penalty, x, guess=scales)

    def _attempt(
        self, plan: Stage, penalty: Penalty, x: np.ndarray, hessian: Any = None, guess: Any = None
    ) -> Attempt:
        """Return the attempt from `x`, whose model begins with the curvature `guess`."""
        sample, design = self._sample(plan.rows), self.problem.design
        design = design.in_float64() if plan.precise else design
        if plan.dense:
            model: Any = DenseModel(guess, penalty, self.goal.damping(plan, penalty), self.outputs)
        else:
            model = LightModel(guess, penalty, self.outputs)
        renewing = hessian_terms if plan.dense else diagonal_terms
        objective: Any = PenalisedLoss(
            design, penalty.l2, renewing if plan.renewed else gradient_terms
        )
        if self._flattens(plan, penalty):
            objective = flattening.Sampled(objective, sample.design)
        return Attempt(plan, sample, x, hessian, objective, model)

    def _flattens(self, plan: Stage, penalty: Penalty) -> bool:
        """Whether a light attempt has a sample small enough to consult at every step."""
        if plan.dense or penalty.l1 is not None or self.outputs not in flattening.OUTPUTS:
            return False
        return not (is_whole(self.problem, plan.rows) or self._sample(plan.rows).design.on_host)

    def _scales(self, moments: Moments, penalty: Penalty, decorrelation: Any) -> Scales:
        problem, scales = self.problem, Scales(moments, decorrelation)
        wide = problem.count < problem.shape[1] and not is_sparse(problem.X)
        return scales.for_few_rows(problem.count) if wide and penalty.l1 is None else scales

    def _decorrelation(self, sample: Sample, penalty: Penalty) -> np.ndarray | None:
        # The correlation of the columns is all of a two-class Hessian's cost, but little of more's.
        if self.outputs == 1 or self.problem.shape[1] > min(MOST_DECORRELATED, self.problem.count):
            return None
        spread = measure(sample)
        return spread.decorrelation(sample.design, penalty.l2 * self.outputs / spread.weight)

    def _fit_sample(
        self, sample: Sample, penalty: Penalty, x: np.ndarray, steps: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a rough fit, the sample's Hessian there, and a guess at that of all the rows."""
        boost = sample.boosts.max() * self.goal.unit
        ridge = np.tile(_MISSED_CURVATURE * sample.missed, self.outputs)
        penalty = penalty._replace(l2=penalty.l2 + ridge)
        objective = PenalisedLoss(sample.design, penalty.l2, hessian_terms)
        model = DenseModel(None, penalty, self.goal.floor, self.outputs)
        # The sample's own optimum misses by about half a sampled nat for each coefficient.
        x, hessian = rough_fit(objective, model, x, steps, boost * self.size / 4)
        return x, hessian, hessian + np.diag(ridge)

    def _descend(self, attempt: Attempt, max_steps: int, report: OnProgress) -> Outcome:
        """Step until little is promised, then ask for proof, and go on if there is none yet."""
        plan, penalty, goal = attempt.plan, attempt.model.penalty, self.goal
        aim = goal.first_aim(plan, attempt.sample.boosts.max())
        origin: Any = attempt.anchor
        losses: list[float] = []
        while True:
            stepper = _stepper(attempt.objective, attempt.model, aim)
            run, more = drive(stepper, origin, max_steps, report)
            losses.extend(more)
            point, status, promise = jax.device_get((run.point, run.status, run.rule))
            if status == Status.NOT_FINITE:
                return Outcome(point.x, np.array(losses), Ending.NOT_FINITE)
            proof = self._certify(attempt, point, run.method.direction)
            spare = max_steps - int(np.asarray(run.steps))
            if plan.renewed and spare and wild_cells.pull(goal, proof):
                x = wild_cells.step_past(self.problem.design, penalty, goal, point.x)
                if x is not None:
                    origin, max_steps = x, spare - 1
                    continue
            pause = Pause(status, point.evaluation.value, promise, proof)
            if ending := goal.verdict(plan, penalty, pause):
                return Outcome(point.x, np.array(losses), ending)
            aim = goal.next_aim(plan, penalty, pause)
            origin = run._replace(status=np.int32(RUNNING))  # type: ignore[arg-type]

    def _certify(self, attempt: Attempt, point: Point, direction: Any) -> Certificate:
        plan, sample, anchor, hessian, _, model = attempt
        curvature = point.evaluation.curvature
        if not plan.dense:
            moments = curvature if plan.renewed else _moments(sample, point.x)
            scales = self._scales(
                moments, model.penalty, model.scales and model.scales.decorrelation
            )
            most = min(plan.steps * min(sample.boosts.max(), _CHEAP_PRODUCTS), _MOST_PRODUCTS)
            return light_proof.prove(sample, point, scales, model.penalty, self.goal, int(most))
        if hessian is None:
            anchor, step, hessian = point.x, direction, curvature
        else:
            step, _ = newton_step(model, hessian, point.x, point.evaluation.grad)
        least = self.goal.least_curvature(np.diagonal(hessian), model.penalty)
        return certify(sample, anchor, point, step, model.penalty, least)


def _moments(sample: Sample, x: Any) -> Moments:
    return evaluate(PenalisedLoss(sample.design, np.zeros_like(x), diagonal_terms), x).curvature


def _stepper(objective: PenalisedLoss, model: Any, aim: Aim) -> Stepper:
    method = Descent(model, Region(l1=model.penalty.l1), noise(objective.design))
    return Stepper(objective, method, aim)
