"""`solver="sgd"` and `partial_fit`: minibatch steps in standardised coordinates.

With no rate given, the coordinates are also decorrelated, each step is sized by the curvature of
the batches, the rate falls as one over the root of the steps taken, and the answer is an average
of the later iterates. None of that needs to know when the run will end. From the second epoch on,
the gradient of the pass before it takes most of the noise out of each batch.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data.minibatches import steps_per_epoch
from jaxgrad.data.padding import power_of_two
from jaxgrad.data.rows import Part
from jaxgrad.data.shuffling import shuffled_slabs
from jaxgrad.data.tables import is_sparse
from jaxgrad.logistic.minibatch import Averaging, Batches, Landmark, SgdState, Unending
from jaxgrad.logistic.objective import PenalisedLoss, Penalty, evaluate
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.scales import MOST_DECORRELATED, Scales, Spread, measure
from jaxgrad.logistic.solvers.outcome import Ending, OnProgress, Outcome
from jaxgrad.logistic.solvers.sample import Sample, draw, is_whole, usual_size
from jaxgrad.optimize.loops import run_compiled, run_on_host
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Stepper

# The coordinates are renewed after this many steps, and each time the steps taken have doubled.
_FIRST_RENEWAL = 8
# The spread of fewer rows may mislead, so their steps are shortened.
_TRUSTED_ROWS = 32
# An epoch that ends higher than it began is undone, and the rate is divided by this.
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


class EpochSetup(NamedTuple):
    """What every epoch of a run shares."""

    problem: LogisticProblem
    penalty: Penalty
    seen: float  # The weight that the penalty is shared out over.
    rate: float | None
    batch_size: int
    spread_at: Callable[[np.ndarray], Spread]
    slabs: Iterator[tuple[Part, int, bool]]


def descend(
    problem: LogisticProblem,
    penalty: Penalty,
    x: np.ndarray | None,
    history: dict[str, Any],
    schedule: SgdOptions,
    tol: float | None,
    report: OnProgress,
) -> tuple[Outcome, dict[str, Any]]:
    """Run the epochs from `x`, with a pass over all the rows after each.

    `history` is what earlier rows left, in plain values and the user's coordinates, or empty.
    """
    x = np.zeros_like(penalty.l2) if x is None else x
    objective, region = PenalisedLoss(problem.design, penalty.l2), Region(l1=penalty.l1)
    value, grad, loss, _ = evaluate(objective, x)
    if not (np.isfinite(value) and np.isfinite(grad).all()):
        return Outcome(x, np.array([loss]), Ending.NOT_FINITE), history
    if not problem.total_weight:
        return Outcome(x, np.array([loss]), Ending.MAX_STEPS), history

    course = _course(problem, penalty, history, schedule)
    ahead = problem.centred(*history["ahead"]) if "ahead" in history else x
    steps, curvature = (np.float64(history.get(name, 0)) for name in ("steps", "curvature"))
    walk = SgdState(ahead, x, steps, steps, curvature)
    landmark = Landmark(x, np.zeros_like(x), np.False_)
    losses, ending, trust, least = [loss], Ending.MAX_STEPS, 1.0, np.inf
    while len(losses) <= schedule.epochs and ending is Ending.MAX_STEPS:
        if len(losses) > 1 and not schedule.rate:
            landmark = Landmark(x, (grad - penalty.l2 * x) / problem.total_weight, np.True_)
            walk = walk._replace(x=x, average=x, averaged=np.float64(0))
        walk = _epoch(course, walk, landmark, trust)
        found = evaluate(objective, walk.average)
        reached = float(found.value) + penalty.lasso(walk.average)
        if landmark.known and not reached <= least:
            walk, trust = walk._replace(x=x, average=x), trust / _RETREAT
        else:
            x, grad, loss, least = walk.average, found.grad, found.aux, reached
        losses.append(loss)
        if report:
            report(len(losses) - 1, loss)
        if not np.isfinite(least):
            ending = Ending.DIVERGED
        elif tol and np.abs(region.steepest(walk.average, grad)).max() < tol * problem.total_weight:
            ending = Ending.CONVERGED
    history = {
        "spread": tuple(course.spread_at(x)),
        "seen": course.seen,
        "ahead": problem.uncentred(walk.x),
        "steps": float(walk.steps),
        "curvature": float(walk.curvature),
    }
    return Outcome(x, np.array(losses), ending), history


def history_of_fit(problem: LogisticProblem) -> dict[str, Any]:
    """Return the history that makes later steps take another solver's fit for an epoch's work."""
    steps = steps_per_epoch(problem.count, _default_batch(problem.count))
    return {"seen": problem.total_weight, "steps": float(steps)}


def _default_batch(count: int) -> int:
    return min(max(power_of_two(count // _EPOCH_STEPS), _LEAST_BATCH), _MOST_BATCH)


def _course(
    problem: LogisticProblem, penalty: Penalty, history: dict[str, Any], schedule: SgdOptions
) -> EpochSetup:
    size = min(schedule.batch_size or _default_batch(problem.count), problem.count)
    extras, seen = (problem.labels, problem.weights), problem.total_weight + history.get("seen", 0)
    # First, so that another thread shuffles while the columns are measured.
    slabs = shuffled_slabs(problem.X, extras, size, schedule.seed, schedule.epochs)
    sample = _sample_with_tails(problem)
    earlier = Spread(*history["spread"]) if "spread" in history else None

    def spread_at(x: np.ndarray) -> Spread:
        spread = measure(sample, None if schedule.rate else x)
        return earlier.merged(spread) if earlier else spread

    return EpochSetup(problem, penalty, seen, schedule.rate, size, spread_at, slabs)


def _sample_with_tails(problem: LogisticProblem) -> Sample:
    """Return the rows to measure the columns on: a sample, unless it misses a long tail."""
    rows = usual_size(problem, min(problem.shape[1], MOST_DECORRELATED))
    sample, whole = draw(problem, rows), draw(problem, problem.count)
    if is_whole(problem, rows):
        return whole
    understated = measure(whole, pairs=False).variance > _MISSED_TAIL * measure(sample).variance
    return whole if (understated & (sample.missed[:-1] == 0)).any() else sample


def _epoch(course: EpochSetup, walk: SgdState, landmark: Landmark, trust: float) -> SgdState:
    """Return the walk after one more epoch."""
    problem, penalty, seen, rate, size, spread_at, slabs = course
    shared = jax.tree.map(lambda each: each / seen, penalty)
    weight = np.float64(size * problem.total_weight / problem.count)
    # A loop on the host hands these to a program at every step.
    keep = jax.device_put if is_sparse(problem.X) else lambda tree: tree
    shared, weight, landmark = keep((shared, weight, landmark))
    due, ends_epoch = 0, False
    while not ends_epoch:
        rows, count, ends_epoch = next(slabs)
        design = problem.design._replace(rows=rows)
        drive = run_on_host if design.on_host else run_compiled
        run: Any = walk.x
        taken, left = 0, steps_per_epoch(count, size)
        while left:
            if due == 0:
                spread = spread_at(np.asarray(walk.average))
                ridge = penalty.l2 / spread.weight
                decorrelation = None if rate else spread.decorrelation(design, ridge)
                scales = keep((Scales(spread.moments(design), decorrelation), ridge))
                due = int(walk.steps) + _FIRST_RENEWAL
            steps = min(left, due)
            taken, left, due = taken + steps, left - steps, due - steps
            dared = trust * min(spread.rows / _TRUSTED_ROWS, 1.0) ** 2
            batches = Batches(design, shared, scales, landmark, weight, size)
            stepper = Stepper(batches, Averaging(walk, np.float64(rate or 0), dared), Unending())
            # The stepper counts a step when it evaluates the next point, so the last is uncounted.
            run, _ = drive(stepper, run, taken - 1)
            walk = run.method.memory
    return jax.device_get(walk)
