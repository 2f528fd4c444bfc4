"""The stop rule of the public solvers: given tolerances or the default test, and divergence."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.status import RUNNING, Status
from jaxgrad.optimize.stepper import Point, Run, is_finite, select, status_if

# A descent has no bottom once `x` or the value has grown by eps to minus this power:
# 2e17 in float32, which is just short of where a square overflows.
_UNBOUNDED_POWER = 2.5
# An uphill run has blown up once it is this many times further out than its best point,
_RUNAWAY = 1e3
# or has swung back and forth, ever higher and above its start, for this many steps.
_MOST_SWINGS = 10


class Tolerances(NamedTuple):
    """What the user asked for. With none of them, the default test decides."""

    tol: Array | None
    step_tol: Array | None
    target: Array | None  # With the sign of what is minimised.

    @property
    def are_given(self) -> bool:
        return any(each is not None for each in self)


class Course(NamedTuple):
    """What is remembered of a run. Only one that can go uphill needs the last two."""

    first_value: Array
    first_size: Array
    best: Point | None
    swings: Array | None


class Stopping(NamedTuple):
    tolerances: Tolerances
    region: Region

    def init(self, x0: Array) -> Course:
        return Course(jnp.zeros((), x0.dtype), largest(x0), None, None)

    def keep_best(self, run: Run) -> Run:
        """Prepare a new `run` for a method that can go uphill."""
        return run._replace(rule=run.rule._replace(best=run.point, swings=jnp.int32(0)))

    def check(self, before: Run, run: Run) -> Run:
        x, value = run.point.x, run.point.evaluation.value
        first = before.evaluations == 0
        course = run.rule._replace(first_value=jnp.where(first, value, run.rule.first_value))
        vast = float(jnp.finfo(x.dtype).eps) ** -_UNBOUNDED_POWER
        diverged = (largest(x) > vast * (1 + course.first_size)) | (
            value < -vast * (1 + jnp.abs(course.first_value))
        )
        if course.best is not None:
            course, blown_up = self._follow(course, before.point, run.point)
            diverged |= blown_up
        run = run._replace(rule=course)
        if self.tolerances.tol is not None:
            # With tol=0 every step is run, so a stall counts as a step that goes nowhere.
            idle = (self.tolerances.tol == 0) & (run.status == Status.STALLED) & ~first
            steps = jnp.where(idle, before.steps + 1, run.steps)
            status = status_if(self.tolerances.tol == 0, RUNNING, run.status)
            run = run._replace(steps=steps, status=status)
        status = status_if(diverged, Status.DIVERGED, run.status)
        return run._replace(status=status_if(self._met(before, run), Status.CONVERGED, status))

    def is_level(self, point: Point) -> Array:
        """Whether `point` meets `tol`."""
        tol = 0 if self.tolerances.tol is None else self.tolerances.tol
        return (largest(self.region.steepest(point.x, point.evaluation.grad)) <= tol) & (tol > 0)

    def _met(self, before: Run, run: Run) -> Array:
        _, step_tol, target = self.tolerances
        if not self.tolerances.are_given:
            return run.method.confirmed
        met = self.is_level(run.point)
        if step_tol is not None:
            moved = largest(run.point.x - before.point.x)
            met |= run.method.accepted & (before.evaluations > 0) & (moved <= step_tol)
            # From a stationary point the next move would be nothing.
            met |= getattr(run.method, "confirmed", False)
        if target is not None:
            met |= run.point.evaluation.value <= target
        return met

    def _follow(self, course: Course, previous: Point, point: Point) -> tuple[Course, Array]:
        """Track the best point, and tell whether the run has blown up."""
        assert course.best is not None
        best, last, value = (
            self.region.penalised(each.x, each.evaluation.value)
            for each in (course.best, previous, point)
        )
        rose = (value > last) & (point.evaluation.value > course.first_value)
        swung = rose & (dot(point.evaluation.grad, previous.evaluation.grad) < 0)
        swings = jnp.where(swung, jnp.add(course.swings, 1), 0)  # type: ignore[arg-type]
        runaway = rose & (largest(point.x) > _RUNAWAY * (1 + largest(course.best.x)))
        better = (value < best) & is_finite(point.evaluation)
        course = course._replace(best=select(better, point, course.best), swings=swings)
        return course, runaway | (swings >= _MOST_SWINGS)
