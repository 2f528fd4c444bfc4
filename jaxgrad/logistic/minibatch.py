"""One step of `solver="sgd"`: the estimate from a minibatch, and the move that it earns."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.logistic.likelihood import Terms, gradient_terms, log_probabilities, logits
from jaxgrad.logistic.objective import Penalty
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.scales import Scales
from jaxgrad.optimize.methods.gd import UpdateState
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point, Run
from jaxgrad.runtime.programs import outermost

# The rate has fallen by √2 after this many steps.
_WARM_STEPS = 32
# The average weighs iterate t as t to this power.
_RECENCY = 3
# The running mean of the batches' curvature remembers about this many of them. None counts for
# more than a few times that mean, or one outlier would slow every step after it.
_CURVATURE_STEPS, _MOST_SURPRISE = 32, 4


class SgdState(NamedTuple):
    """All that is carried from one batch to the next."""

    x: Any
    average: Any
    steps: Any
    averaged: Any  # How many of the steps are in the average.
    curvature: Any


class Landmark(NamedTuple):
    """A point where the mean gradient of the loss is known, if `known`.

    A batch then estimates only how the gradient has changed since, so its noise fades as the walk
    settles, as in SVRG.
    """

    x: Any
    slopes: Any
    known: Any


class Averaging(NamedTuple):
    """The method. It goes on from `walk`, at a `rate` that is fixed or, if 0, its own."""

    walk: SgdState
    rate: Any
    trust: Any  # The share of its own rate that it dares.

    def init(self, x0: Array) -> UpdateState:
        return UpdateState(self.walk.x, self.walk)

    def advance(self, state: UpdateState, here: Point, evaluation: Evaluation) -> UpdateState:
        x, average, steps, averaged, usual = state.memory
        direction, curvature = evaluation.curvature
        memory = jnp.where(usual > 0, jnp.minimum(steps + 1, _CURVATURE_STEPS), 1)
        counted = jnp.where(usual > 0, jnp.minimum(curvature, _MOST_SURPRISE * usual), curvature)
        usual += (counted - usual) / memory
        # A batch with an outlier or a rare column gets a step that its own loss can bear.
        stiffness = jnp.maximum(usual * jnp.sqrt(1 + steps / _WARM_STEPS), curvature)
        own = jnp.where(stiffness > 0, self.trust / stiffness, 0)
        x -= jnp.where(self.rate > 0, self.rate, own) * direction
        share = jnp.where(self.rate > 0, 1, (_RECENCY + 1) / (averaged + _RECENCY + 1))
        average += share * (x - average)
        return UpdateState(x, SgdState(x, average, steps + 1, averaged + 1, usual))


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
    landmark: Landmark
    weight: Any  # Of a batch, on average.
    size: int = dataclasses.field(metadata={"static": True})

    def __call__(self, state: Any, count: Any) -> Evaluation:
        rows: Any = self.design.rows
        x = state.trial
        if self.design.on_host:
            x, count = np.asarray(x), int(count)
        design = self.design._replace(rows=rows.window(count * self.size, self.size))
        xp, landmark = np if self.design.on_host else jnp, self.landmark

        def beside_x(other: Any) -> Any:
            return xp.concatenate([x, xp.asarray(other)]).reshape(-1, design.width)

        loss, change, *_ = design.sweep(_change_terms, beside_x(landmark.x), landmark.known)
        weight = xp.asarray(self.weight)
        slopes = change.ravel() / weight + xp.asarray(landmark.slopes)
        grad, direction = _standardise(self.penalty, self.scales, x, slopes)
        bend = design.sweep(_bend_terms, beside_x(direction)).total / weight
        return Evaluation(
            loss, grad, None, (direction, _relative(self.penalty, bend, grad, direction))
        )


@outermost
def _standardise(
    penalty: Penalty, scales: tuple[Scales, Array], x: Array, slopes: Array
) -> tuple[Array, Array]:
    grad = Region(l1=penalty.l1).steepest(x, slopes + penalty.l2 * x)
    return grad, scales[0].solve(scales[1], grad)


@outermost
def _relative(penalty: Penalty, bend: Array, grad: Array, direction: Array) -> Array:
    slope = (grad * direction).sum()
    return jnp.where(slope > 0, (bend + (penalty.l2 * direction**2).sum()) / slope, 0)


def _bend_terms(margins: Array, labels: Array, weights: Array, _: None) -> Terms:
    """The curvature along a step, overstated for a row that is far on the wrong side."""
    here, step = jnp.split(margins, 2)
    step = logits(step)
    own = jnp.where(jnp.arange(len(step))[:, None] == labels, step, 0).sum(axis=0)
    return Terms((weights * jnp.exp(log_probabilities(here)) * jnp.square(step - own)).sum())


def _change_terms(margins: Array, labels: Array, weights: Array, known: Array) -> Terms:
    """The loss at one point, and its gradient less that at a `known` landmark."""
    here, there = (gradient_terms(each, labels, weights) for each in jnp.split(margins, 2))
    return Terms(here.total, here.first - jnp.where(known, there.first, 0))
