"""The stepper: an evaluator, a method and a stop rule, joined by one `turn`.

Everything here minimises, over one flat vector. The parts are pytrees (a `NamedTuple` with
methods, or a `jax.tree_util.Partial`), so their numbers and arrays are operands of the compiled
loop, and new ones of the same shape compile nothing. `start_like` and `absorb` also run in NumPy,
for a method and a rule that do.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace, select
from jaxgrad.optimize.status import RUNNING, Status
from jaxgrad.runtime.programs import jitted


class Evaluation(NamedTuple):
    """The objective at one point. `aux` and `curvature` are any pytrees of arrays."""

    value: Array
    grad: Array
    aux: Any = None
    curvature: Any = None


class Point(NamedTuple):
    """A place and the objective there."""

    x: Array
    evaluation: Evaluation


class MethodState(Protocol):
    """What the stepper reads of a method's state."""

    @property
    def trial(self) -> Array:
        """Where to evaluate next."""

    @property
    def accepted(self) -> Array:
        """Whether the trial just evaluated became the current point."""

    @property
    def stalled(self) -> Array:
        """Whether the method can find no better point."""


class Method(Protocol):
    """A state machine that chooses where to evaluate.

    One that can go on from some evaluations that are not finite also has
    `bears(x, evaluation, state)`, which says whether it can from this one.
    """

    def init(self, x0: Array) -> Any:
        """Return a `MethodState` whose trial is `x0`."""

    def advance(self, state: Any, here: Point, evaluation: Evaluation) -> Any:
        """Take in the `evaluation` of `state.trial`, and choose the next trial.

        `here` is the current point. On the first turn its value is infinite, and the trial must
        be accepted.
        """


class StopRule(Protocol):
    """Decides when a run has ended."""

    def init(self, x0: Array) -> Any:
        """Return the rule's own state, any pytree."""

    def check(self, before: "Run", run: "Run") -> "Run":
        """Return `run`, the outcome of a turn from `before`, with its `status` and `rule` set.

        It is called on every turn; `run.method.accepted` tells whether `run.point` is new. The
        status comes in as `RUNNING`, or as `STALLED` if the method has stalled. A point that is
        not finite ends the run whatever the rule says.
        """


class Run(NamedTuple):
    """The whole state of a run."""

    point: Point  # The last accepted.
    method: Any
    rule: Any
    steps: Array
    evaluations: Array
    status: Array


class Stepper(NamedTuple):
    """The three parts of a run.

    `evaluate(state, count)` returns the `Evaluation` at `state.trial`, where `state` is the
    method's and `count` is the number of evaluations made before. For a method that accepts every
    trial that is the step's number, which picks a minibatch.
    """

    evaluate: Callable[[Any, Array], Evaluation]
    method: Method
    rule: StopRule


class StepperLike(Protocol):
    """A `Stepper`, or any pytree that can be read like one."""

    @property
    def evaluate(self) -> Callable[[Any, Array], Evaluation]: ...

    @property
    def method(self) -> Method: ...

    @property
    def rule(self) -> StopRule: ...


def start(stepper: StepperLike, x0: Array) -> Run:
    """Return a run that has yet to evaluate `x0`."""
    # Through a new function, as JAX keeps each trace for as long as the function it was given.
    shapes = jax.eval_shape(lambda: _evaluate(stepper, stepper.method.init(x0), jnp.int32(0)))
    return start_like(stepper.method, stepper.rule, x0, shapes)


def start_like(method: Method, rule: StopRule, x0: Array, evaluation: Evaluation) -> Run:
    """Return a run that has yet to evaluate `x0`, for evaluations shaped like the one given."""
    xp = namespace(x0)
    blank = jax.tree.map(lambda leaf: xp.zeros(leaf.shape, leaf.dtype), evaluation)
    point = Point(x0, blank._replace(value=xp.full_like(blank.value, np.inf)))
    zero = xp.int32(0)
    return Run(point, method.init(x0), rule.init(x0), zero, zero, xp.int32(RUNNING))


def turn(stepper: StepperLike, run: Run) -> Run:
    """Make one evaluation, and act on it."""
    evaluation = _evaluate(stepper, run.method, run.evaluations)
    return absorb(stepper.method, stepper.rule, run, evaluation)


def absorb(method: Method, rule: StopRule, run: Run, evaluation: Evaluation) -> Run:
    """Finish the turn that made `evaluation`."""
    first = run.evaluations == 0
    state = method.advance(run.method, run.point, evaluation)
    after = Run(
        point=select(state.accepted, Point(run.method.trial, evaluation), run.point),
        method=state,
        rule=run.rule,
        steps=run.steps + (state.accepted & ~first),
        evaluations=run.evaluations + 1,
        status=status_if(state.stalled, Status.STALLED, RUNNING),
    )
    after = rule.check(run, after)
    failure = status_if(first, Status.NOT_FINITE, Status.DIVERGED)
    if hasattr(method, "bears"):
        broken = state.accepted & ~method.bears(run.method.trial, evaluation, state)
    else:
        broken = state.accepted & ~is_finite(evaluation)
    return after._replace(status=status_if(broken, failure, after.status))


def is_running(run: Run, max_steps: Array | int) -> Array:
    """Whether `run` needs another turn."""
    return (run.status == int(RUNNING)) & ((run.steps < max_steps) | (run.evaluations == 0))


def is_finite(evaluation: Evaluation) -> Array:
    """Whether the value and the whole gradient are finite."""
    xp = namespace(evaluation.grad)
    return xp.isfinite(evaluation.value) & xp.isfinite(evaluation.grad).all()


def status_if(condition: Array, status: Array | int, otherwise: Array | int) -> Array:
    """Return `status` where `condition` holds, in the type of `Run.status`."""
    xp = namespace(condition)
    return select(condition, xp.int32(status), xp.int32(otherwise))


# Jitted only so that `start` and `turn` share one trace of the objective.
@functools.partial(jitted, inline=True)
def _evaluate(stepper: StepperLike, state: Any, count: Array) -> Evaluation:
    return stepper.evaluate(state, count)
