"""The stop rule of the public solvers: given tolerances, divergence, and when to test a point.

With no tolerance, a run pauses for the test of `stationarity.py` when its next step d could change
the value by no more than rounding does,

    Σ |gᵢ dᵢ| <= ε V / (256 n) + ε Σ |gᵢ| scaleᵢ,    V = min(|f|, the decrease since the start),

or when it has made no progress for some steps. The scale of a coordinate is its size, plus the
largest size that it has had, up to 1. Pausing proves nothing: it only decides when to look.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.branches import select
from jaxgrad.optimize.constraints import Penalised, unpenalised
from jaxgrad.optimize.convergence.passes import LOOSE
from jaxgrad.optimize.convergence.roots import ROOT_ULPS
from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.status import CANDIDATE, RUNNING, Status
from jaxgrad.optimize.stepper import Point, Run, is_finite, status_if

# A run pauses at a gain this many times under the value's last digit, as its guess is rough.
_MARGIN = 256
# It also pauses after so many steps with no new low, of the value or of the next gain.
IDLE_STEPS = 10
# x runs off if it has grown this many times over since the value last fell by a visible share.
RUN_OFF = 8
# A descent has no bottom once `x` or the value has grown by eps to minus this power:
# 2e17 in float32, which is just short of where a square overflows.
_UNBOUNDED_POWER = 2.5
# An uphill run has blown up once it is this many times further out than its best point,
RUNAWAY = 1e3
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

    @property
    def run_every_step(self) -> bool:
        """Whether nothing but the count of steps is known to end the run."""
        is_zero = isinstance(self.tol, np.generic) and self.tol == 0
        return bool(is_zero) and self.step_tol is None and self.target is None


class StoppingState(NamedTuple):
    """What is remembered of a run. Its values are those of `Stopping.merit`."""

    asked: Array  # The tolerances, with minus infinity for none.
    origin: Array
    first_value: Array
    first_size: Array
    reach: Array  # The largest size of each coordinate, since the last restart.
    lowest_value: Array
    lowest_gain: Array
    idle: Array
    # The value and 1 + the size of x, when the value last fell by a visible share.
    settled_value: Array
    settled_size: Array
    # Of the tests: the first step that may have one, and how the last ones came out.
    next_test: Array
    failures: Array
    failed_at: Array
    spacing: Array
    # Only for a method that can go uphill.
    best: Point | None = None
    swings: Array | None = None
    # Only for a root of one unknown between bounds: the point and the state of `bracketing.py`.
    bracket: Any = None


class Stopping(NamedTuple):
    """It pauses a run as `CANDIDATE` when the method stalls, and by default when it all but stops.

    With `is_stochastic` each value is that of another batch.
    """

    tolerances: Tolerances
    region: Region
    is_stochastic: bool

    def init(self, x0: Array) -> StoppingState:
        high, none, zeros = jnp.array(jnp.inf, x0.dtype), jnp.int32(0), jnp.zeros_like(x0)
        asked = jnp.stack([-high if each is None else each for each in self.tolerances])
        size = largest(x0)
        return StoppingState(
            asked, x0, high, size, zeros, high, high, none, high, 1 + size, none, none, high, zeros
        )

    def keep_best(self, run: Run) -> Run:
        """Prepare a new `run` for a method that can go uphill."""
        return run._replace(rule=run.rule._replace(best=run.point, swings=jnp.int32(0)))

    def merit(self, point: Point) -> Array:
        """Return what the method lowers. For Levenberg-Marquardt it is the residuals' norm."""
        value, _, _, model = point.evaluation
        return self.region.penalised(point.x, value) if model is None else model.norm

    def check(self, before: Run, run: Run) -> Run:
        (x, (_, grad, _, model)), value = run.point, self.merit(run.point)
        is_first, eps = before.evaluations == 0, float(jnp.finfo(x.dtype).eps)
        stopping = run.rule._replace(first_value=jnp.where(is_first, value, run.rule.first_value))
        if model is not None:
            # A solution may be as far out as the first step says it is.
            aimed = jnp.where(is_first, largest(run.method.trial), 0)
            stopping = stopping._replace(first_size=jnp.maximum(stopping.first_size, aimed))
        candidate, is_settled = (
            run.status == Status.STALLED,
            getattr(run.method, "is_settled", True),
        )
        if self.tolerances.are_given:
            size, met = largest(x), self._is_met(before, run) & is_settled
        else:
            slope = self.region.projected_gradient(x, grad if model is None else model.slopes)
            if isinstance(run.point.evaluation.aux, Penalised):
                # With new multipliers, earlier values no longer compare.
                high = jnp.full_like(value, jnp.inf)
                renewed = stopping._replace(lowest_value=high, settled_value=high)
                stopping = select(before.method.is_fresh, renewed, stopping)
            elif model is not None and model.error is not None:
                # Nor do they with new weights for the equations.
                low = jnp.where(before.method.is_fresh, jnp.inf, stopping.lowest_value)
                stopping = stopping._replace(lowest_value=low)
            stopping, size, rests = _after(stopping, run, value, slope)
            candidate |= rests & is_settled & (run.steps >= stopping.next_test)
            met = jnp.bool_(False)
            if model is not None and model.error is not None:
                candidate &= ~run.method.is_fresh
                # A badly conditioned system has a small backward error well short of its root.
                is_short = largest(run.method.trial - x) <= eps**0.5 / 64 * size
                met = model.error <= eps * jnp.where(candidate, ROOT_ULPS, is_short)
                if run.method.krylov is not None:
                    met = run.method.krylov.root.is_root

        vast = eps**-_UNBOUNDED_POWER
        diverged = (size > vast * (1 + stopping.first_size)) | (
            value < -vast * (1 + jnp.abs(stopping.first_value))
        )
        if stopping.best is not None:
            stopping, blown_up = self._follow(stopping, before.point, run.point)
            # One batch may be worse than another anywhere, so a rise between them proves nothing.
            diverged |= blown_up & (not self.is_stochastic)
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
            is_step = (before.evaluations > 0) & ~jnp.bool_(
                getattr(before.method, "is_fresh", False)
            )
            met |= state.accepted & is_step & is_short
        if target is not None:
            met |= unpenalised(run.point.evaluation).value <= target
        return met

    def _follow(
        self, stopping: StoppingState, previous: Point, point: Point
    ) -> tuple[StoppingState, Array]:
        """Track the best point, and tell whether the run has blown up."""
        assert stopping.best is not None
        best, last, value = map(self.merit, (stopping.best, previous, point))
        rose = (value > last) & (value > stopping.first_value)
        swung = rose & (dot(point.evaluation.grad, previous.evaluation.grad) < 0)
        swings = jnp.where(swung, jnp.add(stopping.swings, 1), 0)  # type: ignore[arg-type]
        runaway = rose & (largest(point.x) > RUNAWAY * (1 + largest(stopping.best.x)))
        better = (value < best) & is_finite(point.evaluation)
        stopping = stopping._replace(best=select(better, point, stopping.best), swings=swings)
        return stopping, runaway | (swings >= _MOST_SWINGS)


def _after(
    stopping: StoppingState, run: Run, value: Array, slope: Array
) -> tuple[StoppingState, Array, Array]:
    """Take in a turn. Also return the size of x, and whether the run has all but stopped."""
    x, eps = run.point.x, float(jnp.finfo(slope.dtype).eps)
    reach, zero = jnp.maximum(stopping.reach, jnp.abs(x)), np.zeros((), x.dtype)
    # One reduction, as each is a kernel to launch on every turn.
    size, gain, grain = jax.lax.reduce(
        [*map(jnp.abs, (x, slope * (run.method.trial - x), slope * (abs(x) + reach.clip(max=1))))],
        [zero] * 3,
        lambda a, b: [jnp.maximum(a[0], b[0]), a[1] + b[1], a[2] + b[2]],
        (0,),
    )
    worth = jnp.minimum(jnp.abs(value), jnp.abs(stopping.first_value - value))
    has_gained = (value < stopping.lowest_value) | (gain < stopping.lowest_gain)
    has_fallen = stopping.settled_value - value > LOOSE * worth
    stopping = stopping._replace(
        reach=reach,
        lowest_value=jnp.minimum(stopping.lowest_value, value),
        lowest_gain=jnp.minimum(stopping.lowest_gain, gain),
        idle=jnp.where(has_gained, 0, stopping.idle + run.method.accepted),
        settled_value=jnp.where(has_fallen, value, stopping.settled_value),
        settled_size=jnp.where(
            has_fallen, 1 + jnp.maximum(size, stopping.first_size), stopping.settled_size
        ),
    )
    rests = gain <= eps * (worth / (_MARGIN * len(x)) + grain)
    # A solution at zero is found by the test, which tries it.
    has_vanished = size < eps ** (1 / 3) * jnp.minimum(stopping.first_size, 1)
    rests |= has_vanished & (stopping.failures == 0) & (run.steps > 0)
    return stopping, size, rests | (stopping.idle >= IDLE_STEPS)
