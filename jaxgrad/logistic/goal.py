"""What counts as the optimum: when to pause a descent for a proof, and what the proof decides."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.logistic.certificate import Certificate
from jaxgrad.logistic.objective import Penalty
from jaxgrad.logistic.plans import Stage
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.outcome import Ending
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Run, status_if

# The optimum is reached within the larger of these: nats, and a share of the objective.
_NATS, _SHARE = 1e-3, 1e-8
# Separated rows pull this faintly, in usual cells. A wild cell that only looks so pulls hard.
_FAINT = 1e-3
# A promise under this share of the objective is the rounding of the gradient.
_ROUNDING = 1e-22
# A ridge determines every coefficient, so under one the floor need only exceed rounding.
_RIDGED_SHARE = 1e-10
# What float64 sums can resolve, and what a factorisation can for each coefficient.
_FINEST, _FINEST_EACH = 1e-14, 1e-15
# The curvature, beside the columns', of a difference that is all float32's rounding.
_FLOAT32_FLOOR = 1e-12
# From one proof to the next, the promise must fall by a factor between these. A smaller fall
# spends more proofs, and a larger one more passes.
_FALLS = 1e-4, 0.1
# Separation is called while the rows' curvature is still this many times the floor.
_ABOVE_FLOOR = 10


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
        improving = (polish == 1) & (promise > _ROUNDING * value) & (promise < run.rule / 4)
        done = run.method.accepted & (promise <= jnp.maximum(nats, share * value)) & ~improving
        rule = jnp.where(run.method.accepted, promise, run.rule)
        return run._replace(rule=rule, status=status_if(done, Status.CONVERGED, run.status))


class Pause(NamedTuple):
    """Where a descent has stopped."""

    status: Any
    value: Any
    promise: Any  # Of the next step.
    proof: Certificate


class Goal:
    """The tolerances of one problem. `tol` is a share of the objective."""

    def __init__(self, problem: LogisticProblem, tol: float | None = None) -> None:
        outputs, width = problem.shape
        self.weight = problem.total_weight
        # Small weights shrink every nat.
        self.unit = min(self.weight / problem.count, 1)
        self.nats = _NATS * self.unit if tol is None else 0.0
        self.share = _SHARE if tol is None else max(tol, _FINEST)
        # A factorisation cannot see a flatter direction than this.
        self.resolution = max(_FINEST, _FINEST_EACH * outputs * width)
        # Columns that agree more closely than this differ by rounding alone.
        self.floor = max(_FLOAT32_FLOOR * (problem.X.dtype == np.float32), self.resolution)
        # Each column's usual distance from its centre, or 1 if that is less. No outlier moves it.
        usual = np.sort(np.abs(problem.probe - problem.design.center), axis=0)
        usual = np.append(usual[len(usual) * 3 // 4 - 1].astype(np.float64), 1)
        self.sizes = np.tile(np.maximum(usual, 1), outputs)

    def tolerance(self, value: float) -> float:
        """Return the nats by which an objective of this value may miss."""
        return max(self.nats, self.share * value)

    def least_curvature(self, diagonal: np.ndarray, penalty: Penalty) -> np.ndarray:
        """Return the curvature under which each coefficient is undetermined by the data."""
        # One wild cell can make up all of its column's curvature, and must not raise the floor.
        least = self.floor * np.minimum(diagonal, self.weight * self.sizes**2)
        return least * np.where(penalty.l2 > 0, _RIDGED_SHARE, 1)

    def damping(self, plan: Stage, penalty: Penalty) -> float:
        """Return the least curvature, beside its columns', that a step may take a direction for."""
        # Along a flatter one, steps would follow the rounding of float32 passes.
        return self.resolution if plan.precise and penalty.l2[0] else self.floor

    def first_aim(self, plan: Stage, boost: float) -> Aim:
        """Return where to pause first. The proof from a sample is looser by its `boost`."""
        return Aim(np.array([self.nats / boost, self.share / boost, plan.polish]))

    def next_aim(self, plan: Stage, penalty: Penalty, pause: Pause) -> Aim:
        """Return where to pause again: about where the proof should hold."""
        tolerance, least = self.tolerance(pause.value), self._least_promise(penalty)
        wanted = pause.promise * np.clip(tolerance / max(pause.proof.gap, tolerance) / 2, *_FALLS)
        wanted = max(wanted, least) if pause.promise > least else wanted
        return Aim(np.array([wanted, _ROUNDING, plan.polish]))

    def verdict(self, plan: Stage, penalty: Penalty, pause: Pause) -> Ending | None:
        """Return how the attempt ends here, or None if it should go on."""
        status, value, promise, (gap, finite, left, hopeless) = pause
        tolerance, bounded = self.tolerance(value), finite or penalty.bounds_the_fit
        if gap <= tolerance and bounded:
            return Ending.CONVERGED
        faint = promise == 0 or (np.abs(left) < _FAINT * self.sizes).all()
        if promise <= self._least_promise(penalty) and faint:
            exact = plan.dense and plan.renewed
            return Ending.SEPARATED if exact and not bounded else Ending.STALLED
        if hopeless and not plan.precise:
            return Ending.STALLED
        if status == Status.CONVERGED and promise > _ROUNDING * value:
            return None
        return Ending.MAX_STEPS if status == Status.MAX_STEPS else Ending.STALLED

    def _least_promise(self, penalty: Penalty) -> float:
        """Under this promise the curvature of separated rows would sink below the floor."""
        return 0 if penalty.bounds_the_fit else _ABOVE_FLOOR * self.floor * self.weight
