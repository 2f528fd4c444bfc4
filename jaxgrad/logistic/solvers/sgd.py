"""`solver="sgd"` and `partial_fit`: preconditioned SGD, with SVRG and Polyak averaging.

Let f be the mean loss of all the rows, and f_B that of a batch. Step t is

    g = ∇f_B(w) - ∇f_B(w̃) + ∇f(w̃) + the penalty's pseudo-gradient,
    w' = w - η d,    d = P⁻¹g,    η = 1 / max(κ̄ √(1 + t / 32), κ).

P is the `Preconditioner`. κ bounds dᵀHd / gᵀd for the batch's Hessian H, and κ̄ is its running
mean, so η needs no tuning and no knowledge of when the run will end. The SVRG snapshot w̃ is the
answer of the epoch before; the first epoch has none, and leaves its two terms out. The answer is
a Polyak average that favours later iterates: after k of the steps that it covers,

    w̄' = w̄ + 4 / (k + 4) (w' - w̄).

A given rate is η itself. Then P only standardises, and there is no snapshot and no averaging.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.minibatches import Slab, shuffled_slabs, steps_per_epoch
from jaxgrad.data.padding import power_of_two
from jaxgrad.logistic.likelihood import Floats, Terms, gradient_terms, log_probabilities, logits
from jaxgrad.logistic.objective import PenalisedLoss, Penalty, evaluate
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.outcome import OnProgress, Outcome
from jaxgrad.logistic.solvers.preconditioners import (
    MOST_DECORRELATED,
    Preconditioner,
    Spread,
    measure_spread,
)
from jaxgrad.logistic.solvers.sample import Sample, draw, is_whole, usual_size
from jaxgrad.optimize.branches import namespace
from jaxgrad.optimize.loops import run_compiled, run_on_host
from jaxgrad.optimize.methods.gd import UpdateState
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Evaluation, MethodState, Point, Run, Stepper
from jaxgrad.runtime.programs import outermost

# η has fallen by √2 after this many steps.
_WARM_STEPS = 32
# The average weighs iterate k about as k to this power.
_RECENCY = 3
# κ̄ remembers about this many batches. None counts for more than a few times κ̄, or one outlier
# would slow every step after it.
_CURVATURE_STEPS, _MOST_SURPRISE = 32, 4
# P is renewed after this many steps, and then each time the steps taken have about doubled.
_FIRST_RENEWAL = 8
# The spread of fewer rows may mislead, so their η is shortened.
_TRUSTED_ROWS = 32
# An SVRG epoch that ends higher than it began is undone, and η is divided by this.
_RETREAT = 4
# A sample that understates a column's variance by this factor has missed its long tail.
_MISSED_TAIL = 2
# The default batch makes about this many steps an epoch, within these sizes.
_EPOCH_STEPS, _LEAST_BATCH, _MOST_BATCH = 512, 16, 4096


class SgdOptions(NamedTuple):
    rate: float | None
    batch_size: int | None
    seed: int
    epochs: int
    tol: float | None


class SgdHistory(TypedDict, total=False):
    """What earlier rows leave for `partial_fit`. Models store it, so its keys never change."""

    spread: tuple[Any, ...]  # The fields of their `Spread`.
    seen: float  # Their weight.
    ahead: tuple[np.ndarray, np.ndarray]  # w, as the user's coefficients and intercepts.
    steps: float  # t.
    curvature: float  # κ̄.


class SgdState(NamedTuple):
    """All that is carried from one batch to the next."""

    x: Floats  # w.
    average: Floats  # w̄.
    steps: Array | float  # t.
    averaged: Array | float  # k.
    curvature: Array | float  # κ̄.


class Snapshot(NamedTuple):
    """The SVRG snapshot w̃ and ∇f(w̃), if `known`."""

    x: Floats
    grad: Floats
    known: Array | np.bool_


class EpochSetup(NamedTuple):
    """What every epoch of a run shares."""

    problem: LogisticProblem
    penalty: Penalty
    seen: float  # The weight that the penalty is shared out over.
    rate: float | None
    batch_size: int
    spread_at: Callable[[np.ndarray], Spread]
    slabs: Iterator[Slab]


def descend(
    problem: LogisticProblem,
    penalty: Penalty,
    x: np.ndarray | None,
    history: SgdHistory,
    options: SgdOptions,
    report: OnProgress,
) -> tuple[Outcome, SgdHistory]:
    """Run the epochs from `x`, with a pass over all the rows after each."""
    x = np.zeros_like(penalty.l2) if x is None else x
    objective = PenalisedLoss(problem.design, penalty.l2)
    value, grad, loss, _ = evaluate(objective, x)
    if not (np.isfinite(value) and np.isfinite(grad).all()):
        return Outcome(x, np.array([loss]), Status.NOT_FINITE), history
    if not problem.total_weight:
        return Outcome(x, np.array([loss]), Status.MAX_STEPS), history

    setup, tol = _set_up(problem, penalty, history, options), options.tol
    ahead = problem.centred(*history["ahead"]) if "ahead" in history else x
    steps = np.float64(history.get("steps", 0))
    state = SgdState(ahead, x, steps, steps, np.float64(history.get("curvature", 0)))
    snapshot = Snapshot(x, np.zeros_like(x), np.False_)
    losses, status, trust, least = [loss], Status.MAX_STEPS, 1.0, np.inf
    while len(losses) <= options.epochs and status is Status.MAX_STEPS:
        if len(losses) > 1 and not options.rate:
            snapshot = Snapshot(x, (grad - penalty.l2 * x) / problem.total_weight, np.True_)
            state = state._replace(x=x, average=x, averaged=np.float64(0))
        state = _epoch(setup, state, snapshot, trust)
        average = np.asarray(state.average)
        found = evaluate(objective, average)
        reached = float(found.value) + penalty.lasso(average)
        if snapshot.known and not reached <= least:
            state, trust = state._replace(x=x, average=x), trust / _RETREAT
        else:
            x, grad, loss, least = average, found.grad, found.aux, reached
        losses.append(loss)
        if report:
            report(len(losses) - 1, loss)
        if not np.isfinite(least):
            status = Status.DIVERGED
        elif tol and _largest_slope(penalty, x, grad) < tol * problem.total_weight:
            status = Status.CONVERGED
    history = {
        "spread": tuple(setup.spread_at(x)),
        "seen": setup.seen,
        "ahead": problem.uncentred(state.x),
        "steps": float(state.steps),
        "curvature": float(state.curvature),
    }
    return Outcome(x, np.array(losses), status), history


def history_of_fit(problem: LogisticProblem) -> SgdHistory:
    """Return the history that makes later steps take another solver's fit for an epoch's work."""
    steps = steps_per_epoch(problem.count, _default_batch(problem.count))
    return {"seen": problem.total_weight, "steps": float(steps)}


def _largest_slope(penalty: Penalty, x: Floats, grad: Floats) -> float:
    return np.abs(penalty.region.projected_gradient(x, grad)).max()  # type: ignore[arg-type]


def _default_batch(count: int) -> int:
    return min(max(power_of_two(count // _EPOCH_STEPS), _LEAST_BATCH), _MOST_BATCH)


def _set_up(
    problem: LogisticProblem, penalty: Penalty, history: SgdHistory, options: SgdOptions
) -> EpochSetup:
    size = min(options.batch_size or _default_batch(problem.count), problem.count)
    seen = problem.total_weight + history.get("seen", 0)
    # First, so that another thread shuffles while the columns are measured.
    slabs = shuffled_slabs(problem.source, size, options.seed, options.epochs)
    sample = _sample_with_tails(problem)
    earlier = Spread(*history["spread"]) if "spread" in history else None

    def spread_at(x: np.ndarray) -> Spread:
        spread = measure_spread(sample, None if options.rate else x)
        return earlier.merged(spread) if earlier else spread

    return EpochSetup(problem, penalty, seen, options.rate, size, spread_at, slabs)


def _sample_with_tails(problem: LogisticProblem) -> Sample:
    """Return the rows to measure the columns on: a sample, unless it misses a long tail."""
    rows = usual_size(problem, min(problem.shape[1], MOST_DECORRELATED))
    sample, whole = draw(problem, rows), draw(problem, problem.count)
    if is_whole(problem, rows):
        return whole
    variance = measure_spread(whole, pairs=False).variance
    understated = variance > _MISSED_TAIL * measure_spread(sample).variance
    return whole if (understated & (sample.missed[:-1] == 0)).any() else sample


def _epoch(setup: EpochSetup, state: SgdState, snapshot: Snapshot, trust: float) -> SgdState:
    """Return the state after one more epoch. `trust` multiplies the method's own η."""
    problem, penalty, seen, rate, size, spread_at, slabs = setup
    shared = jax.tree.map(lambda each: each / seen, penalty)
    weight = np.float64(size * problem.total_weight / problem.count)
    # A loop on the host hands these to a program at every step.
    keep = jax.device_put if problem.source.is_sparse else lambda tree: tree
    shared, weight, snapshot = keep((shared, weight, snapshot))
    until_renewal, ends_epoch = 0, False
    while not ends_epoch:
        rows, count, ends_epoch = next(slabs)
        design = problem.design._replace(rows=rows)
        drive = run_on_host if design.on_host else run_compiled
        origin: Floats | Run = state.x
        taken, left = 0, steps_per_epoch(count, size)
        while left:
            if until_renewal == 0:
                spread = spread_at(np.asarray(state.average))
                ridge = penalty.l2 / spread.weight
                decorrelation = None if rate else spread.decorrelation(design, ridge)
                scaling = keep(Preconditioner.of(spread.moments(design), ridge, decorrelation))
                until_renewal = int(state.steps) + _FIRST_RENEWAL
            steps = min(left, until_renewal)
            taken, left, until_renewal = taken + steps, left - steps, until_renewal - steps
            shortened = trust * min(spread.rows / _TRUSTED_ROWS, 1.0) ** 2
            gradient = MinibatchGradient(design, shared, scaling, snapshot, weight, size)
            method = AveragedSgd(state, np.float64(rate or 0), shortened)
            # The stepper counts a step when it evaluates the next point, so the last is uncounted.
            origin, _ = drive(Stepper(gradient, method, NeverStop()), origin, taken - 1)
            state = origin.method.memory
    return jax.device_get(state)


class AveragedSgd(NamedTuple):
    """The method. It goes on from `start`, at a `rate` that is fixed or, if 0, its own η."""

    start: SgdState
    rate: float
    trust: float  # Multiplies its own η.

    def init(self, x0: Array) -> UpdateState:
        return UpdateState(jnp.asarray(self.start.x), self.start)

    def advance(self, state: UpdateState, here: Point, evaluation: Evaluation) -> UpdateState:
        x, average, steps, averaged, mean = state.memory
        direction, curvature = evaluation.curvature
        memory = jnp.where(mean > 0, jnp.minimum(steps + 1, _CURVATURE_STEPS), 1)
        counted = jnp.where(mean > 0, jnp.minimum(curvature, _MOST_SURPRISE * mean), curvature)
        mean += (counted - mean) / memory
        # A batch with an outlier or a rare column gets a step that its own loss can bear.
        stiffness = jnp.maximum(mean * jnp.sqrt(1 + steps / _WARM_STEPS), curvature)
        own = jnp.where(stiffness > 0, self.trust / stiffness, 0)
        x -= jnp.where(self.rate > 0, self.rate, own) * direction
        share = jnp.where(self.rate > 0, 1, (_RECENCY + 1) / (averaged + _RECENCY + 1))
        average += share * (x - average)
        return UpdateState(x, SgdState(x, average, steps + 1, averaged + 1, mean))


class NeverStop(NamedTuple):
    """The stop rule: only the steps end a run."""

    def init(self, x0: Array) -> None:
        return None

    def check(self, before: Run, run: Run) -> Run:
        return run


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MinibatchGradient:
    """The evaluator: g from consecutive batches of shuffled rows. Its `curvature` is d and κ."""

    design: Design
    penalty: Penalty  # Over the total weight.
    scaling: Preconditioner
    snapshot: Snapshot
    weight: float  # Of a batch, on average.
    size: int = dataclasses.field(metadata={"static": True})

    def __call__(self, state: MethodState, count: Array) -> Evaluation:
        rows: Any = self.design.rows
        on_host, snapshot = self.design.on_host, self.snapshot
        xp, index = (np, int(count)) if on_host else (jnp, count)
        x, weight = xp.asarray(state.trial), xp.asarray(self.weight)
        design = self.design._replace(rows=rows.window(index * self.size, self.size))

        def beside_x(other: Floats) -> Floats:
            return xp.concatenate([x, xp.asarray(other)]).reshape(-1, design.width)

        loss, change, *_ = design.sweep(_svrg_terms, beside_x(snapshot.x), snapshot.known)
        loss_grad = change.ravel() / weight + xp.asarray(snapshot.grad)
        grad, direction = _precondition(self.penalty, self.scaling, x, loss_grad)
        both = beside_x(direction)
        along = design.sweep(_curvature_terms, both, directions=len(both) // 2).total / weight
        curvature = _relative_curvature(self.penalty, along, grad, direction)
        return Evaluation(loss, grad, None, (direction, curvature))


@outermost
def _precondition(
    penalty: Penalty, scaling: Preconditioner, x: Array, loss_grad: Array
) -> tuple[Array, Array]:
    grad = penalty.region.projected_gradient(x, loss_grad + penalty.l2 * x)
    return grad, scaling.solve(grad)


@outermost
def _relative_curvature(penalty: Penalty, along: Array, grad: Array, direction: Array) -> Array:
    slope = (grad * direction).sum()
    return jnp.where(slope > 0, (along + (penalty.l2 * direction**2).sum()) / slope, 0)


def _curvature_terms(margins: Array, labels: Array, weights: Array, _: None) -> Terms:
    """Σ p (u - u[y])² for the margins u of d: dᵀHd, overstated for a row that is far wrong."""
    xp, (here, step) = namespace(margins), margins.reshape(2, -1, len(labels))
    step = logits(step)
    own = xp.where(xp.arange(len(step))[:, None] == labels, step, 0).sum(axis=0)
    return Terms((weights * xp.exp(log_probabilities(here)) * xp.square(step - own)).sum())


def _svrg_terms(margins: Array, labels: Array, weights: Array, known: Array) -> Terms:
    """The loss at one point, and its gradient less that at a `known` snapshot."""
    xp = namespace(margins)
    here, there = (gradient_terms(each, labels, weights) for each in xp.split(margins, 2))
    return Terms(here.total, here.first - xp.where(known, there.first, 0))
