"""`solver="auto"`: descend under the cheapest curvature that works, until the gap is proved."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.logistic.certificate import Certificate, certify
from jaxgrad.logistic.dense_model import DenseModel
from jaxgrad.logistic.light_model import LightModel, intercept_step
from jaxgrad.logistic.likelihood import diagonal_terms, gradient_terms, hessian_terms
from jaxgrad.logistic.objective import Moments, Objective, Penalty, drive, evaluate, level, noise
from jaxgrad.logistic.outcome import Ending, Outcome, Report
from jaxgrad.logistic.plans import Plan, plans
from jaxgrad.logistic.problem import Problem
from jaxgrad.logistic.sample import Sample, draw, usual_size
from jaxgrad.logistic.scales import MOST_DECORRELATED, Scales, measure
from jaxgrad.optimize.descent import Descent
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.status import RUNNING, Status
from jaxgrad.optimize.stepper import Point, Run, Stepper, status_if

MAX_STEPS = 10_000

# The optimum is reached within the larger of these: nats, and a share of the objective.
_NATS, _SHARE = 1e-3, 1e-8
_SAMPLE_STEPS = 20
# The curvature credited to a row that a sample may have missed.
_MISSED_CURVATURE = 0.05
# A light attempt whose proof is this far short once little is promised needs a Hessian's proof.
_HOPELESS = 1e7
# Separated rows pull this faintly, in usual cells. A wild cell that only looks so pulls hard.
_FAINT = 1e-3


class Aim(NamedTuple):
    """Stop when the next step promises little: `limits` are in nats, and as a share of the value.

    If the third is 1, go on for as long as the promise falls quadratically.
    """

    limits: Any

    def init(self, x0: Array) -> Array:
        return jnp.float64(jnp.inf)

    def check(self, before: Run, run: Run) -> Run:
        nats, share, polish = self.limits
        value, promise = run.point.evaluation.value, jnp.abs(run.method.search.short_slope)
        improving = (polish == 1) & (promise > 1e-22 * value) & (promise < run.rule / 4)
        done = run.method.accepted & (promise <= jnp.maximum(nats, share * value)) & ~improving
        rule = jnp.where(run.method.accepted, promise, run.rule)
        return run._replace(rule=rule, status=status_if(done, Status.CONVERGED, run.status))


class Attempt(NamedTuple):
    """A plan, set up at `anchor`. `hessian` is the sample's there, if the plan keeps one."""

    plan: Plan
    sample: Sample
    anchor: Any
    hessian: Any
    objective: Objective
    model: Any


class Solver:
    """Fits one problem, under one penalty after another. `tol` is a share of the objective."""

    def __init__(self, problem: Problem, tol: float | None = None) -> None:
        self.problem = problem
        self.outputs, width = problem.shape
        self.size = self.outputs * width
        # Small weights shrink every nat.
        self.unit = min(problem.total_weight / problem.count, 1)
        self.nats, self.share = (
            (_NATS * self.unit, _SHARE) if tol is None else (0.0, max(tol, 1e-14))
        )
        # Columns that agree more closely than this differ by rounding alone.
        self.floor = max(1e-12 if problem.X.dtype == np.float32 else 1e-14, 1e-15 * self.size)
        # Each column's usual distance from its centre, or 1 if that is less. No outlier moves it.
        usual = np.sort(np.abs(problem.probe - problem.design.center), axis=0)
        usual = np.append(usual[len(usual) * 3 // 4 - 1].astype(np.float64), 1)
        self.sizes = np.tile(np.maximum(usual, 1), self.outputs)
        self.samples: dict[int, Sample] = {}

    def solve(
        self, penalty: Penalty, x: np.ndarray | None, max_steps: int, report: Report = None
    ) -> Outcome:
        """Descend from `x`, or from a start of the solver's own."""
        losses: list[float] = []
        for plan in plans(self.problem, bool(penalty.l2[0])):
            # An attempt starts where the last one ended, and records that point again.
            losses = losses[:-1]
            attempt = self._set_up(plan, penalty, x)
            steps = int(min(plan.steps, max_steps - len(losses)))
            x, more, ending = self._descend(attempt, steps, report)
            losses.extend(more)
            if ending not in (Ending.MAX_STEPS, Ending.STALLED) or len(losses) > max_steps:
                break
        return Outcome(x, np.array(losses), ending)

    def unless_far(self, x: np.ndarray | None) -> np.ndarray | None:
        """Return the start `x`, unless it fits worse than zero: there rows lose their curvature."""
        if x is None:
            return None
        design = self._sample(usual_size(self.problem, self.size)).design
        loss = evaluate(Objective(design, np.zeros_like(x)), x).value
        return x if loss < self.problem.total_weight * np.log(self.problem.classes) else None

    def _sample(self, rows: int) -> Sample:
        if rows not in self.samples:
            self.samples[rows] = draw(self.problem, rows)
        return self.samples[rows]

    def _set_up(self, plan: Plan, penalty: Penalty, start: np.ndarray | None) -> Attempt:
        sample, design = self._sample(plan.rows), self.problem.design
        design = design.in_float64() if plan.precise else design
        if start is None:
            x = np.zeros(self.problem.shape)
            x[:, -1] = sample.log_odds * design.constant
        x = level(x.ravel() if start is None else start, self.outputs, penalty.l1)
        terms, hessian = gradient_terms, None
        guess: Any = None
        if plan.renewed:
            terms = hessian_terms if plan.dense else diagonal_terms
        elif plan.dense:
            steps = _SAMPLE_STEPS if start is None else 0
            x, hessian, guess = self._fit_sample(sample, penalty, x, steps)
        else:
            guess = self._scales(sample, penalty, x)
        if plan.dense:
            model: Any = DenseModel(guess, penalty, self.floor, self.outputs)
        else:
            model = LightModel(guess, penalty, self.outputs)
        return Attempt(plan, sample, x, hessian, Objective(design, penalty.l2, terms), model)

    def _scales(self, sample: Sample, penalty: Penalty, x: np.ndarray) -> Any:
        moments = _moments(sample, x)
        # The correlation of the columns is all of a two-class Hessian's cost, but little of more's.
        if self.outputs == 1 or self.problem.shape[1] > MOST_DECORRELATED:
            return Scales(moments)
        spread = measure(sample)
        ridge = penalty.l2 * self.outputs / spread.weight
        return Scales(moments, spread.decorrelation(sample.design, ridge))

    def _fit_sample(
        self, sample: Sample, penalty: Penalty, x: np.ndarray, steps: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a rough fit, the sample's Hessian there, and a guess at that of all the rows."""
        boost = sample.boosts.max() * self.unit
        ridge = np.tile(_MISSED_CURVATURE * sample.missed, self.outputs)
        penalty = penalty._replace(l2=penalty.l2 + ridge)
        objective = Objective(sample.design, penalty.l2, hessian_terms)
        model = DenseModel(None, penalty, self.floor, self.outputs)
        # The sample's own optimum misses by about half a sampled nat for each coefficient.
        aim = Aim(np.array([boost * self.size / 4, 0, 0]))
        run, _ = drive(_stepper(objective, model, aim), x, steps)
        x, hessian = jax.device_get((run.point.x, run.point.evaluation.curvature))
        return x, hessian, hessian + np.diag(ridge)

    def _descend(self, attempt: Attempt, max_steps: int, report: Report) -> Outcome:
        """Step until little is promised, then ask for proof, and go on if there is none yet."""
        penalty = attempt.model.penalty
        losses: list[float] = []
        penalised = penalty.l1 is not None or penalty.l2[0] > 0
        # Under this promise the curvature of separated rows would sink below the floor.
        least = 0 if penalised else 10 * self.floor * self.problem.total_weight
        # The proof from a sample is looser by its boost.
        boost = attempt.sample.boosts.max()
        limits = [self.nats / boost, self.share / boost, attempt.plan.polish]
        stepper = _stepper(attempt.objective, attempt.model, Aim(np.array(limits)))
        origin: Any = attempt.anchor
        while True:
            run, more = drive(stepper, origin, max_steps, report)
            losses.extend(more)
            point, status, promise = jax.device_get((run.point, run.status, run.rule))
            if status == Status.NOT_FINITE:
                return Outcome(point.x, np.array(losses), Ending.NOT_FINITE)
            gap, finite, left = self._certify(attempt, point, run.method.direction)
            tolerance = max(self.nats, self.share * point.evaluation.value)
            if gap <= tolerance and (finite or penalised):
                ending = Ending.CONVERGED
            elif promise <= least and (promise == 0 or (abs(left) < _FAINT * self.sizes).all()):
                exact = attempt.plan.dense and attempt.plan.renewed
                ending = Ending.SEPARATED if exact and not (finite or penalised) else Ending.STALLED
            elif (
                gap > _HOPELESS * tolerance and not attempt.plan.precise and not attempt.plan.dense
            ):
                ending = Ending.STALLED
            elif status != Status.CONVERGED:
                ending = Ending.MAX_STEPS if status == Status.MAX_STEPS else Ending.STALLED
            else:
                wanted = promise * np.clip(tolerance / max(gap, tolerance) / 2, 1e-4, 0.1)
                wanted = max(wanted, least) if promise > least else wanted
                stepper = stepper._replace(rule=Aim(np.array([wanted, 0, limits[2]])))
                origin = run._replace(status=jnp.int32(RUNNING))
                continue
            return Outcome(point.x, np.array(losses), ending)

    def _certify(self, attempt: Attempt, point: Point, direction: Array) -> Certificate:
        plan, sample, anchor, hessian, _, model = attempt
        curvature = point.evaluation.curvature
        if hessian is not None:
            step, diagonal = _sample_step(model, hessian, point), np.diagonal(hessian)
        elif plan.dense:
            anchor, step, diagonal = point.x, direction, np.diagonal(curvature)
        else:
            moments = curvature or _moments(sample, point.x)
            anchor, step, diagonal = (
                point.x,
                intercept_step(moments, point),
                moments.diagonal.ravel(),
            )
        # One wild cell can make up all of its column's curvature, and must not raise the floor.
        least = self.floor * np.minimum(diagonal, self.problem.total_weight * self.sizes**2)
        return certify(sample, anchor, point, step, model.penalty, least)


def _moments(sample: Sample, x: Any) -> Moments:
    return evaluate(Objective(sample.design, np.zeros_like(x), diagonal_terms), x).curvature


def _stepper(objective: Objective, model: Any, aim: Aim) -> Stepper:
    method = Descent(model, Region(l1=model.penalty.l1), noise(objective.design))
    return Stepper(objective, method, aim)


@jax.jit
def _sample_step(model: DenseModel, hessian: Array, point: Point) -> Array:
    steepest = Region(l1=model.penalty.l1).steepest(point.x, point.evaluation.grad)
    return model.step(hessian + jnp.diag(model.penalty.l2), point.x, steepest)
