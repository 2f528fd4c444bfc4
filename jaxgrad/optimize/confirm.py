"""The default test of convergence: when a method comes to rest, probe whether it has arrived.

The test needs evaluations of its own, so it wraps the method. If the point is not stationary, a
method that can restart is sent along the step that the probes found.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize import probes
from jaxgrad.optimize.descent import rounding
from jaxgrad.optimize.linalg import largest
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point, select

# A method is at rest when it means to move by this share of the tolerance,
_AT_REST = 1 / 256
# or when neither the value nor the gradient has had a new low for this many steps.
_IDLE_STEPS = 10
# A method's own exact step is trusted, with no probes, at this share of the tolerance.
_CERTAIN = 1 / 32
# A run has stalled once this many tests in a row have failed with no gain between them.
_MOST_FAILURES = 4
# A test gets this many probes, and one more for every two steps of the run.
_LEAST_PROBES = 20


class Watch(NamedTuple):
    """What the path so far tells of the problem."""

    reach: Array  # The largest size of each coordinate.
    pull: Array  # The recent size of each entry of the gradient.
    lowest: Array  # Value and gradient.
    steps: Array
    idle: Array


class Confirming(NamedTuple):
    trial: Array
    accepted: Array
    confirmed: Array
    inner: Any
    watch: Watch
    testing: Array
    probing: probes.Probing
    next_test: Array  # The step before which only a stall starts a test.
    failures: Array
    failed_at: Array  # The value at the last failure.

    @property
    def stalled(self) -> Array:
        return self.confirmed | (self.failures >= _MOST_FAILURES)


class Confirmed(NamedTuple):
    """`method`, which stalls once it is confirmed at a stationary point or can get no nearer.

    Unless `eager`, it is only tested when it stalls, which leaves the stop to another rule.
    """

    method: Any
    region: Region
    eager: bool

    def init(self, x0: Array) -> Confirming:
        no, none, zeros = jnp.bool_(False), jnp.int32(0), jnp.zeros_like(x0)
        zero, high = zeros[0], jnp.full(2, jnp.inf, x0.dtype)
        watch = Watch(zeros, zeros, high, none, none)
        probing = probes.Probing(zeros, zero, zeros, zeros, zeros, zero, zero, none, no)
        return Confirming(x0, no, no, self.method.init(x0), watch, no, probing, none, none, high[0])

    def advance(self, state: Confirming, here: Point, evaluation: Evaluation) -> Confirming:
        return jax.lax.cond(state.testing, self._test, self._move, state, here, evaluation)

    def _move(self, state: Confirming, here: Point, evaluation: Evaluation) -> Confirming:
        inner = self.method.advance(state.inner, here, evaluation)
        point = select(inner.accepted, Point(state.trial, evaluation), here)
        grad = jnp.abs(self.region.steepest(point.x, point.evaluation.grad))
        levels = jnp.stack([self.region.penalised(point.x, point.evaluation.value), grad.max()])
        old = state.watch
        new = Watch(
            reach=jnp.maximum(old.reach, jnp.abs(point.x)),
            pull=jnp.maximum(old.pull / 2, grad),
            lowest=jnp.minimum(old.lowest, levels),
            steps=old.steps + 1,
            idle=jnp.where((levels < old.lowest).any(), 0, old.idle + 1),
        )
        watch = select(inner.accepted, new, old)

        move = jnp.abs(inner.trial - point.x)
        scale = _scale(watch, point.x, move)
        near = probes.tolerance(point.x) * scale
        resting = (move <= _AT_REST * near).all()
        resting |= watch.idle >= _IDLE_STEPS
        testing = inner.stalled | (self.eager & resting & (watch.steps >= state.next_test))
        confirmed = levels[1] == 0
        if hasattr(self.method, "remaining"):
            confirmed |= (jnp.abs(self.method.remaining(point)) <= _CERTAIN * near).all()
        probing = probes.begin(self.region, point, scale)
        probe = probes.place(self.region, point, scale, probing.residual)
        return state._replace(
            trial=jnp.where(testing, probe, inner.trial),
            accepted=inner.accepted,
            confirmed=confirmed & (self.eager | testing),
            inner=inner,
            watch=watch,
            testing=testing,
            probing=probing,
        )

    def _test(self, state: Confirming, here: Point, evaluation: Evaluation) -> Confirming:
        steps = state.watch.steps
        most = jnp.minimum(_LEAST_PROBES + steps // 2, 2 * len(here.x) + _LEAST_PROBES // 4)
        probe = Point(state.trial, evaluation)
        probing, direction, verdict = probes.advance(self.region, here, state.probing, probe, most)
        state = state._replace(
            trial=probes.place(self.region, here, probing.scale, direction),
            accepted=jnp.bool_(False),
            confirmed=verdict.reached & verdict.stationary,
            probing=probing,
        )
        return select(verdict.reached, self._go_on(state, here), state)

    def _go_on(self, state: Confirming, here: Point) -> Confirming:
        steps = state.watch.steps
        state = state._replace(testing=jnp.bool_(False), watch=state.watch._replace(idle=0 * steps))
        if not hasattr(self.method, "restart"):
            # Such a method may crawl for a long time, so its tests are spaced ever wider.
            return state._replace(
                trial=state.inner.trial, next_test=steps + _IDLE_STEPS + steps // 8
            )
        step = state.probing.step * state.probing.scale
        step = jnp.where(jnp.isfinite(step), step, 0)
        inner = self.method.restart(state.inner, here, step, state.probing.scale)
        value = self.region.penalised(here.x, here.evaluation.value)
        gained = value + rounding(value) < state.failed_at
        return state._replace(
            trial=inner.trial,
            inner=inner,
            next_test=steps + 1,
            failures=jnp.where(gained, 1, state.failures + 1),
            failed_at=jnp.minimum(value, state.failed_at),
        )


def _scale(watch: Watch, x: Array, move: Array) -> Array:
    """Return the size of each coordinate that its tolerance is relative to.

    The usual 1 + |x| is far too coarse for the coefficient of a column in the millions, and |x|
    alone too fine for a zero. So what is added is the distance over which the coordinate would
    matter as much as the one that matters most.
    """
    balanced = jnp.where(watch.pull > 0, largest(watch.pull * x) / watch.pull, 1)
    # On the way to zero a coordinate never settles, and only its past gives it a size.
    near = probes.tolerance(x)
    vanishing = jnp.where(move >= near * jnp.abs(x), near * watch.reach, 0)
    return jnp.abs(x) + jnp.minimum(jnp.maximum(balanced, vanishing), 1)
