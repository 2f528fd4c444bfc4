"""Newton's method and dense BFGS: directions from a whole matrix of curvature.

With g the gradient and B the matrix, ridge included, the direction d solves

    (B + μ diag B) d = -g,    for a small damping μ,

by Cholesky's factorisation. In Newton's method B is the Hessian, which each pass brings. In BFGS
it starts as the Hessian of a sample, and a step s that changes the gradient by y updates it:

    B' = B + y yᵀ / yᵀs - Bs (Bs)ᵀ / sᵀBs.

Under an L1 penalty g is the pseudo-gradient of OWL-QN, and an active-set method minimises
gᵀd + dᵀBd / 2 within the orthant of the current point.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad.logistic.likelihood import Floats
from jaxgrad.logistic.objective import PenalisedLoss, Penalty, centre_over_classes, evaluate
from jaxgrad.optimize.methods import line_search
from jaxgrad.optimize.methods.descent import Move, rounding
from jaxgrad.optimize.region import orthant
from jaxgrad.runtime.programs import outermost

# Each round of the active-set method costs one factorisation and no pass.
_MOST_ROUNDS = 64
# The step lengths that a round compares. Longer ones pin more coordinates at once.
_ROUND_LENGTHS = 0.5 ** np.arange(7)
# BFGS skips a step whose yᵀs is under this share of sᵀBs: it has measured only rounding.
_LEAST_CURVATURE = 1e-8
# The factor by which the damping rises until a factorisation succeeds.
_DAMPING_GROWTH = 100


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NewtonOrBfgs:
    """A `Model` for `Descent`. BFGS starts from `hessian`, the loss's; None is Newton's method."""

    hessian: Floats | None
    penalty: Penalty
    damping: float  # μ.
    outputs: int = dataclasses.field(metadata={"static": True})

    def init(self, x0: Array) -> Floats | None:
        return None if self.hessian is None else self.hessian + jnp.diag(self.penalty.l2)

    def propose(self, memory: Array | None, move: Move) -> tuple[Array | None, Array]:
        if memory is None:
            matrix = move.point.evaluation.curvature + jnp.diag(self.penalty.l2)
        else:
            matrix = memory = _bfgs_update(memory, move.step, move.change)
        return memory, self.step(matrix, move.point.x, move.grad)

    def step(self, matrix: Array, x: Array, pseudo_grad: Array) -> Array:
        """Return the step to the minimum of the quadratic model, in the orthant of `x`."""
        l1 = self.penalty.l1
        if l1 is None:
            step = -_solve(matrix, pseudo_grad, self.damping)
        else:
            step = _orthant_step(matrix, x, pseudo_grad, jnp.asarray(l1 > 0), self.damping)
        return centre_over_classes(step, self.outputs, l1)


def newton_step(
    model: NewtonOrBfgs, hessian: Floats, x: Floats, grad: Floats
) -> tuple[np.ndarray, float]:
    """Return the step d under the loss's `hessian`, and the squared Newton decrement, -gᵀd."""
    found = np.asarray(_newton_step(dataclasses.replace(model, hessian=hessian), x, grad))
    return found[:-1], found[-1]


def fit_roughly(
    objective: PenalisedLoss, model: NewtonOrBfgs, x: np.ndarray, steps: int, enough: float
) -> tuple[np.ndarray, np.ndarray]:
    """Take Newton steps until the squared decrement is `enough`. Return the point and its Hessian.

    They are taken on the host: so few would not earn back the compilation of a stepper. For that
    reason too, the line search is called only if the whole step is uphill, as in a long tail.
    """
    here, penalty = evaluate(objective, x), model.penalty
    for _ in range(steps):
        step, decrement_sq = newton_step(model, here.curvature, x, here.grad)
        if not decrement_sq > enough:
            break
        start, length, search = here.value + penalty.lasso(x), 1.0, None
        while True:
            there = evaluate(objective, trial := x + length * step)
            value = there.value + penalty.lasso(trial)
            if search is None and value < start:
                break
            # The step stays in one orthant, so the penalty's slope is the same all along it.
            slope = (there.grad - here.grad) @ step - decrement_sq
            ends = np.array([start, -decrement_sq, value, slope])
            search, accepted, failed = jax.device_get(_judge(search, ends))
            if failed:
                return x, here.curvature
            if accepted:
                break
            length = search.length
        x, here = trial, there
    return x, here.curvature


@outermost
def _judge(
    search: line_search.LineSearch | None, ends: Array
) -> tuple[line_search.LineSearch, Array, Array]:
    """Judge a trial by the value and the slope at each of its `ends`. It is never lengthened."""
    value0, slope0, value, slope = ends
    search = search or line_search.begin(value0, slope0)
    return line_search.advance(
        search, value0, slope0, value, slope, rounding(value0), jnp.bool_(True)
    )


@outermost
def _newton_step(model: NewtonOrBfgs, x: Array, grad: Array) -> Array:
    pseudo_grad = model.penalty.region.projected_gradient(x, grad)
    step = model.step(model.init(x), x, pseudo_grad)  # type: ignore[arg-type]
    return jnp.append(step, -pseudo_grad @ step)


def _bfgs_update(matrix: Array, step: Array, change: Array) -> Array:
    expected = matrix @ step
    seen, modelled = change @ step, expected @ step
    updated = matrix + jnp.outer(change, change / seen) - jnp.outer(expected, expected / modelled)
    return jnp.where((seen > _LEAST_CURVATURE * modelled) & (modelled > 0), updated, matrix)


def _solve(matrix: Array, vector: Array, damping: float, free: Array | bool = True) -> Array:
    """Solve for the `free` coordinates, scaled to a unit diagonal so that units do not matter."""
    diagonal = jnp.diagonal(matrix)
    free &= diagonal > 0
    scale = jnp.where(free, lax.rsqrt(diagonal), 0)

    def factorise(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        scaled = matrix * jnp.outer(scale, scale) + jnp.diag(jnp.where(free, carry[1], 1))
        return lax.linalg.cholesky(scaled, symmetrize_input=False), carry[1] * _DAMPING_GROWTH

    # Rounding can leave a singular matrix slightly indefinite, and then the damping is raised.
    start = jnp.full_like(matrix, jnp.nan), jnp.float64(damping)
    factor, _ = lax.while_loop(lambda c: jnp.isnan(c[0][-1, -1]) & (c[1] < 1), factorise, start)
    return scale * jax.scipy.linalg.cho_solve((factor, True), scale * vector)


def _orthant_step(matrix: Array, x: Array, grad: Array, bounded: Array, damping: float) -> Array:
    """The active-set method: solve for the free coordinates, and pin those that reach zero.

    A round that pins none releases those whose multiplier has the wrong sign.
    """
    side = orthant(x, grad)

    def search(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        step, free, _, rounds = carry
        newton = -_solve(matrix, grad + matrix @ step, damping, free)
        room = jnp.where(bounded & (newton * side < 0), -(x + step) / newton, jnp.inf)
        # The length that pins one coordinate always gains. A longer one may pin many at once.
        lengths = jnp.maximum(jnp.append(_ROUND_LENGTHS, 0), jnp.minimum(room.min(), 1))[:, None]
        pinned = room <= lengths
        steps = jnp.where(pinned, -x, step + lengths * newton)
        best = jnp.argmin(((grad + steps @ matrix / 2) * steps).sum(axis=1))
        step, pinned = steps[best], pinned[best]
        released = ~pinned.any() & ~free & ((grad + matrix @ step) * side < 0)
        return step, (free & ~pinned) | released, (pinned | released).any(), rounds + 1

    start: tuple[Array, ...] = (
        jnp.zeros_like(x),
        ~bounded | (side != 0),
        jnp.bool_(True),
        jnp.int32(0),
    )
    return lax.while_loop(lambda carry: carry[2] & (carry[3] < _MOST_ROUNDS), search, start)[0]
