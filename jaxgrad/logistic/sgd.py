"""`solver="sgd"` and `partial_fit`: minibatch steps in standardised coordinates.

With no rate given, the coordinates are also decorrelated, each step is sized by the curvature of
the batches, the rate falls as one over the root of the steps taken, and the answer is an average
of the later iterates. None of that needs to know when the run will end.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.chunks import power_of_two
from jaxgrad.data.minibatches import steps_per_epoch
from jaxgrad.data.shuffling import shuffled_slabs
from jaxgrad.logistic.design import Design
from jaxgrad.logistic.likelihood import (
    Terms,
    gradient_terms,
    log_probabilities,
    logits,
)
from jaxgrad.logistic.objective import Objective, Penalty, evaluate
from jaxgrad.logistic.outcome import Ending, Outcome, Report
from jaxgrad.logistic.problem import Problem
from jaxgrad.logistic.sample import draw, usual_size
from jaxgrad.logistic.scales import MOST_DECORRELATED, Scales, Spread, measure
from jaxgrad.optimize.drivers import run_compiled, run_on_host
from jaxgrad.optimize.gd import UpdateState
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point, Run, Stepper

# The rate has fallen by √2 after this many steps.
_WARM_STEPS = 32
# The coordinates are renewed after this many steps, and each time the steps taken have doubled.
_FIRST_RENEWAL = 8
_TRUSTED_ROWS = 32
# The average weighs iterate t as t to this power.
_RECENCY = 3
# The running mean of the batches' curvature remembers about this many of them.
_CURVATURE_STEPS = 32
# The default batch makes about this many steps an epoch, within these sizes.
_EPOCH_STEPS, _LEAST_BATCH, _MOST_BATCH = 512, 16, 4096


class Schedule(NamedTuple):
    rate: float | None
    batch_size: int | None
    seed: int
    epochs: int


class Walk(NamedTuple):
    """All that is carried from one batch to the next."""

    x: Any
    average: Any
    steps: Any
    curvature: Any


class Averaging(NamedTuple):
    """The method. It goes on from `walk`, at a `rate` that is fixed or, if 0, its own."""

    walk: Walk
    rate: Any
    trust: Any  # Under 1 while so few rows have been seen that their spread may mislead.

    def init(self, x0: Array) -> UpdateState:
        return UpdateState(self.walk.x, self.walk)

    def advance(self, state: UpdateState, here: Point, evaluation: Evaluation) -> UpdateState:
        x, average, steps, usual = state.memory
        direction, curvature = evaluation.curvature
        memory = jnp.where(usual > 0, jnp.minimum(steps + 1, _CURVATURE_STEPS), 1)
        usual += (curvature - usual) / memory
        # A batch with an outlier or a rare column gets a step that its own loss can bear.
        stiffness = jnp.maximum(usual * jnp.sqrt(1 + steps / _WARM_STEPS), curvature)
        own = jnp.where(stiffness > 0, self.trust / stiffness, 0)
        x -= jnp.where(self.rate > 0, self.rate, own) * direction
        share = jnp.where(self.rate > 0, 1, (_RECENCY + 1) / (steps + _RECENCY + 1))
        return UpdateState(x, Walk(x, average + share * (x - average), steps + 1, usual))


class Unending(NamedTuple):
    """The stop rule: only the steps end a run."""

    def init(self, x0: Array) -> None:
        return None

    def check(self, before: Run, run: Run) -> Run:
        return run


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batches:
    """The evaluator: consecutive batches of shuffled rows, as estimates of the mean objective.

    An evaluation's `curvature` is the standardised gradient, and a bound on the curvature along it.
    """

    design: Design
    penalty: Penalty  # Over the total weight.
    scales: tuple[Scales, Array]
    weight: Any  # Of a batch, on average.
    size: int = dataclasses.field(metadata={"static": True})

    def __call__(self, state: Any, count: Any) -> Evaluation:
        rows: Any = self.design.rows
        x = state.trial
        if self.design.on_host:
            x, count = np.asarray(x), int(count)
        design = self.design._replace(rows=rows.window(count * self.size, self.size))
        coefs = x.reshape(-1, len(design.center) + 1)
        loss, slopes, *_ = design.sweep(gradient_terms, coefs)
        grad, direction = _standardise(self.penalty, self.scales, x, slopes.ravel() / self.weight)
        xp = np if self.design.on_host else jnp
        both = xp.concatenate([coefs, xp.asarray(direction).reshape(coefs.shape)])
        bend = design.sweep(_bend_terms, both).total / self.weight
        return Evaluation(
            loss, grad, None, (direction, _relative(self.penalty, bend, grad, direction))
        )


def descend(
    problem: Problem,
    penalty: Penalty,
    x: np.ndarray | None,
    history: dict[str, Any],
    schedule: Schedule,
    tol: float | None,
    report: Report,
) -> tuple[Outcome, dict[str, Any]]:
    """Run the epochs from `x`, with a pass over all the rows after each.

    `history` is what earlier rows left, in plain values and the user's coordinates, or empty.
    """
    x = np.zeros_like(penalty.l2) if x is None else x
    objective, region = Objective(problem.design, penalty.l2), Region(l1=penalty.l1)
    value, grad, loss, _ = evaluate(objective, x)
    if not (np.isfinite(value) and np.isfinite(grad).all()):
        return Outcome(x, np.array([loss]), Ending.NOT_FINITE), history

    rows = usual_size(problem, min(problem.shape[1], MOST_DECORRELATED))
    sample = draw(problem, rows)
    earlier = Spread(*history["spread"]) if "spread" in history else None

    def spread_at(x: np.ndarray) -> Spread:
        spread = measure(sample, None if schedule.rate else x)
        return earlier.merged(spread) if earlier else spread

    ahead = problem.centred(*history["ahead"]) if "ahead" in history else x
    counts = [np.float64(history.get(name, 0)) for name in ("steps", "curvature")]
    walk = Walk(ahead, x, *counts)
    seen = problem.total_weight + history.get("seen", 0)

    losses, ending = [loss], Ending.MAX_STEPS
    for walk in _walks(problem, penalty, walk, spread_at, seen, schedule):  # noqa: B020
        value, grad, loss, _ = evaluate(objective, walk.average)
        losses.append(loss)
        if report:
            report(len(losses) - 1, loss)
        if not np.isfinite(value):
            ending = Ending.DIVERGED
        elif tol and np.abs(region.steepest(walk.average, grad)).max() < tol * problem.total_weight:
            ending = Ending.CONVERGED
        if ending is not Ending.MAX_STEPS:
            break
    history = {
        "spread": tuple(spread_at(walk.average)),
        "seen": seen,
        "ahead": problem.uncentred(walk.x),
        "steps": float(walk.steps),
        "curvature": float(walk.curvature),
    }
    return Outcome(walk.average, np.array(losses), ending), history


def history_of_fit(problem: Problem) -> dict[str, Any]:
    """Return the history that makes later steps take another solver's fit for an epoch's work."""
    steps = steps_per_epoch(problem.count, _default_batch(problem.count))
    return {"seen": problem.total_weight, "steps": float(steps)}


def _default_batch(count: int) -> int:
    return min(max(power_of_two(count // _EPOCH_STEPS), _LEAST_BATCH), _MOST_BATCH)


def _walks(
    problem: Problem,
    penalty: Penalty,
    walk: Walk,
    spread_at: Callable[[np.ndarray], Spread],
    seen: float,
    schedule: Schedule,
) -> Iterator[Walk]:
    """Yield the walk after each epoch. The penalty is shared out over the weight `seen`."""
    rate, batch_size, seed, epochs = schedule
    size = min(batch_size or _default_batch(problem.count), problem.count)
    weight = np.float64(size * problem.total_weight / problem.count)
    shared, weight = jax.device_put((jax.tree.map(lambda each: each / seen, penalty), weight))
    extras, due = (problem.labels, problem.weights), 0
    for rows, count, ends_epoch in shuffled_slabs(problem.X, extras, size, seed, epochs):
        design = problem.design._replace(rows=rows)
        drive = run_on_host if design.on_host else run_compiled
        run: Any = walk.x
        taken, left = 0, steps_per_epoch(count, size)
        while left:
            if due == 0:
                spread = spread_at(np.asarray(walk.average))
                ridge = penalty.l2 / spread.weight
                decorrelation = None if rate else spread.decorrelation(design, ridge)
                scales = jax.device_put((Scales(spread.moments(design), decorrelation), ridge))
                due = int(walk.steps) + _FIRST_RENEWAL
            steps = min(left, due)
            taken, left, due = taken + steps, left - steps, due - steps
            method = Averaging(
                walk, np.float64(rate or 0), min(spread.rows / _TRUSTED_ROWS, 1.0) ** 2
            )
            stepper = Stepper(Batches(design, shared, scales, weight, size), method, Unending())
            # The stepper counts a step when it evaluates the next point, so the last is uncounted.
            run, _ = drive(stepper, run, taken - 1)
            walk = run.method.memory
        if ends_epoch:
            yield jax.device_get(walk)


@jax.jit
def _standardise(
    penalty: Penalty, scales: tuple[Scales, Array], x: Array, slopes: Array
) -> tuple[Array, Array]:
    grad = Region(l1=penalty.l1).steepest(x, slopes + penalty.l2 * x)
    return grad, scales[0].solve(scales[1], grad)


@jax.jit
def _relative(penalty: Penalty, bend: Array, grad: Array, direction: Array) -> Array:
    slope = (grad * direction).sum()
    return jnp.where(slope > 0, (bend + (penalty.l2 * direction**2).sum()) / slope, 0)


def _bend_terms(margins: Array, labels: Array, weights: Array, _: None) -> Terms:
    """The curvature along a step, overstated for a row that is far on the wrong side."""
    here, step = jnp.split(margins, 2)
    step = logits(step)
    own = jnp.where(jnp.arange(len(step))[:, None] == labels, step, 0).sum(axis=0)
    return Terms((weights * jnp.exp(log_probabilities(here)) * jnp.square(step - own)).sum())
