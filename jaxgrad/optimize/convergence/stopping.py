"""The stop rule of the public solvers: given tolerances or the default test, and divergence."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.convergence.scales import (
    IDLE_STEPS,
    STEP_ULPS,
    PathStatistics,
    new_statistics,
    tolerance,
)
from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.methods.levenberg_marquardt import LevenbergMarquardt
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.status import CANDIDATE, RUNNING, Status
from jaxgrad.optimize.stepper import Point, Run, is_finite, select, status_if

# A descent has no bottom once `x` or the value has grown by eps to minus this power:
# 2e17 in float32, which is just short of where a square overflows.
_UNBOUNDED_POWER = 2.5
# An uphill run has blown up once it is this many times further out than its best point,
RUNAWAY = 1e3
# or has swung back and forth, ever higher and above its start, for this many steps.
_MOST_SWINGS = 10
# A method's own exact step is trusted, with no further test, at this share of the tolerance.
_CERTAIN = 1 / 32
# A value is as good as zero at the tolerance to this power: a square of errors of eps squared.
_NOTHING_POWER = 8


class Tolerances(NamedTuple):
    """What the user asked for. With none of them, the default test decides."""

    tol: Array | None
    step_tol: Array | None
    target: Array | None  # With the sign of what is minimised.

    @property
    def are_given(self) -> bool:
        return any(each is not None for each in self)

    @property
    def run_every_step(self) -> bool:
        """Whether nothing but the count of steps is known to end the run."""
        is_zero = isinstance(self.tol, np.generic) and self.tol == 0
        return bool(is_zero) and self.step_tol is None and self.target is None

    def times(self, unit: Array) -> "Tolerances":
        """Return the tolerances for residuals that are multiplied by `unit`."""
        tol, step_tol, target = self
        if tol is not None:
            tol = jnp.maximum(tol * unit * unit, (tol > 0) * jnp.finfo(unit.dtype).tiny)
        return Tolerances(tol, step_tol, None if target is None else target * unit * unit)


class StoppingState(NamedTuple):
    """What is remembered of a run."""

    asked: Array  # The tolerances, with minus infinity for none.
    first_value: Array
    first_size: Array
    path: PathStatistics
    # Of the stationarity tests: the first step that may have one, and how the last ones came out.
    next_test: Array
    failures: Array
    failed_at: Array
    stationary: Array
    scale: Array
    # Only for a method that can go uphill.
    best: Point | None = None
    swings: Array | None = None

    def is_nothing(self, value: Array) -> Array:
        """Whether `value` is as good as zero. One merely far below the first may level off."""
        share = tolerance(value) ** _NOTHING_POWER
        return jnp.abs(value) <= share * jnp.minimum(jnp.abs(self.first_value), 1)


class Stopping(NamedTuple):
    """It pauses a run as `CANDIDATE` when the method stalls, and by default when it all but stops.

    `model` is the method, if it knows its own exact step to the solution. With `is_stochastic`
    each value is that of another batch.
    """

    tolerances: Tolerances
    region: Region
    model: LevenbergMarquardt | None
    is_stochastic: bool

    def init(self, x0: Array) -> StoppingState:
        high, none = jnp.array(jnp.inf, x0.dtype), jnp.int32(0)
        asked = jnp.stack([-high if each is None else each for each in self.tolerances])
        return StoppingState(
            asked, high, largest(x0), new_statistics(x0), none, none, high, jnp.bool_(False), 0 * x0
        )

    def keep_best(self, run: Run) -> Run:
        """Prepare a new `run` for a method that can go uphill."""
        return run._replace(rule=run.rule._replace(best=run.point, swings=jnp.int32(0)))

    def check(self, before: Run, run: Run) -> Run:
        x, value = run.point.x, run.point.evaluation.value
        grad = self.region.projected_gradient(x, run.point.evaluation.grad)
        stopping = run.rule._replace(
            first_value=jnp.where(before.evaluations == 0, value, run.rule.first_value),
        )
        if self.model:
            # A solution may be as far out as the first step says it is.
            aimed = jnp.where(before.evaluations == 0, largest(run.method.trial), 0)
            stopping = stopping._replace(first_size=jnp.maximum(stopping.first_size, aimed))
        if self.tolerances.are_given and stopping.best is not None:
            size = largest(x)  # Such a run is never tested, and needs no statistics.
        else:
            path = stopping.path.after(
                run.method.accepted, x, self.region.penalised(x, value), grad
            )
            stopping, size = stopping._replace(path=path), path.size
        vast = float(jnp.finfo(x.dtype).eps) ** -_UNBOUNDED_POWER
        diverged = (size > vast * (1 + stopping.first_size)) | (
            value < -vast * (1 + jnp.abs(stopping.first_value))
        )
        if stopping.best is not None:
            stopping, blown_up = self._follow(stopping, before.point, run.point)
            # One batch may be worse than another anywhere, so a rise between them proves nothing.
            diverged |= blown_up & (not self.is_stochastic)

        candidate = run.status == Status.STALLED
        if self.tolerances.are_given:
            met = self._is_met(before, run)
        else:
            would_gain = getattr(run.method, "expected_decrease", 0) > tolerance(x) * jnp.abs(value)
            slowed = stopping.path.has_slowed(
                x, run.method.trial, would_gain & ~stopping.is_nothing(value)
            )
            met = stopping.path.slope == 0
            faded = met & _has_faded(before.rule.path, size)
            diverged, met = diverged | faded, met & ~faded
            if self.model:
                arrived, spent = _consult(self.model, stopping, run.point, run.method.trial)
                met, slowed = met | arrived, slowed & spent
            candidate |= slowed & (run.steps >= stopping.next_test)
        status = status_if(diverged, Status.DIVERGED, status_if(candidate, CANDIDATE, RUNNING))
        return run._replace(rule=stopping, status=status_if(met, Status.CONVERGED, status))

    def is_level(self, point: Point) -> Array:
        """Whether `point` meets `tol`."""
        tol = 0 if self.tolerances.tol is None else self.tolerances.tol
        return (largest(self.region.projected_gradient(point.x, point.evaluation.grad)) <= tol) & (
            tol > 0
        )

    def _is_met(self, before: Run, run: Run) -> Array:
        _, step_tol, target = self.tolerances
        met = self.is_level(run.point)
        if step_tol is not None:
            x, state = run.point.x, run.method
            is_short = largest(x - before.point.x) <= step_tol
            if hasattr(state, "is_slowing"):
                # A schedule makes short steps anywhere, so the next one is judged too.
                is_flat = largest(self.region.projected_gradient(x, run.point.evaluation.grad)) == 0
                is_short &= (largest(state.trial - x) <= step_tol) & (state.is_slowing | is_flat)
            met |= state.accepted & (before.evaluations > 0) & is_short
        if target is not None:
            met |= run.point.evaluation.value <= target
        return met

    def _follow(
        self, stopping: StoppingState, previous: Point, point: Point
    ) -> tuple[StoppingState, Array]:
        """Track the best point, and tell whether the run has blown up."""
        assert stopping.best is not None
        best, last, value = (
            self.region.penalised(each.x, each.evaluation.value)
            for each in (stopping.best, previous, point)
        )
        rose = (value > last) & (point.evaluation.value > stopping.first_value)
        swung = rose & (dot(point.evaluation.grad, previous.evaluation.grad) < 0)
        swings = jnp.where(swung, jnp.add(stopping.swings, 1), 0)  # type: ignore[arg-type]
        runaway = rose & (largest(point.x) > RUNAWAY * (1 + largest(stopping.best.x)))
        better = (value < best) & is_finite(point.evaluation)
        stopping = stopping._replace(best=select(better, point, stopping.best), swings=swings)
        return stopping, runaway | (swings >= _MOST_SWINGS)


def _consult(
    model: LevenbergMarquardt, stopping: StoppingState, point: Point, trial: Array
) -> tuple[Array, Array]:
    """Return whether the exact step is as good as none, and whether the run has no better one.

    Far from zero a step can be tiny beside `x` and still remove most of the value.
    """
    x, value, path = point.x, point.evaluation.value, stopping.path
    scale = path.scale(x, trial)

    def is_futile(step: Array) -> Array:
        predicted, noise = model.predicted_decrease(point, step), STEP_ULPS * model.noise(point)
        is_rounding = (predicted <= dot(noise, noise)) | stopping.is_nothing(value)
        is_short = (jnp.abs(step) <= STEP_ULPS * path.grain(x, scale)).all()
        return (predicted < tolerance(x) * value) | (is_short & is_rounding)

    step = model.remaining(point)
    arrived = (jnp.abs(step) <= _CERTAIN * tolerance(x) * scale).all() & is_futile(step)
    return arrived, is_futile(trial - x) | (path.idle >= IDLE_STEPS)


def _has_faded(before: PathStatistics, size: Array) -> Array:
    """Whether a zero gradient is an underflow on the way out, as exp(-x) has."""
    info, slope = jnp.finfo(size.dtype), before.slope
    return (slope > 0) & (slope < info.tiny / info.eps) & (size > before.size)
