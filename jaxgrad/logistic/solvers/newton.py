"""Newton's method and dense BFGS: directions from a whole matrix of curvature.

With g the gradient and B the matrix, ridge included, the direction d solves

    (B + μ diag B) d = -g,    for a small damping μ,

by Cholesky's factorisation. In Newton's method B is the Hessian, which each pass brings. In BFGS
it starts as the Hessian of a sample, and a step s that changes the gradient by y updates it:

    B' = B + y yᵀ / yᵀs - Bs (Bs)ᵀ / sᵀBs.

Under an L1 penalty g is the pseudo-gradient of OWL-QN, and `lasso.orthant_step` minimises
gᵀd + dᵀBd / 2 within the orthant of the current point.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from jaxgrad.logistic.objective import PenalisedLoss, Penalty, centre_over_classes
from jaxgrad.logistic.solvers.duality_gap import SmallDecrement
from jaxgrad.logistic.solvers.lasso import orthant_step, sides
from jaxgrad.optimize.loops import run_in_numpy
from jaxgrad.optimize.methods.descent import Descent, Move
from jaxgrad.optimize.stepper import Stepper

# BFGS skips a step whose yᵀs is under this share of sᵀBs: it has measured only rounding.
_LEAST_CURVATURE = 1e-8
# The factor by which the damping rises until a factorisation succeeds.
_DAMPING_GROWTH = 100


class NewtonOrBfgs(NamedTuple):
    """A `Model` for `Descent`. BFGS starts from `hessian`, the loss's; None is Newton's method."""

    hessian: np.ndarray | None
    penalty: Penalty
    damping: float  # μ.
    outputs: int

    def init(self, x0: Any) -> np.ndarray | None:
        return None if self.hessian is None else self.with_ridge(self.hessian)

    def propose(self, memory: np.ndarray | None, move: Move) -> tuple[np.ndarray | None, Any]:
        if not move.accepted:
            return memory, move.step
        if memory is None:
            matrix = self.with_ridge(move.point.evaluation.curvature)
        else:
            matrix = memory = _bfgs_update(memory, move.step, move.change)
        return memory, self.step(matrix, move.point.x, move.grad)

    def with_ridge(self, hessian: np.ndarray) -> np.ndarray:
        """Return B for the loss's `hessian`."""
        matrix = hessian.copy()
        matrix.flat[:: len(matrix) + 1] += self.penalty.l2
        return matrix

    def step(self, matrix: np.ndarray, x: Any, pseudo_grad: Any) -> np.ndarray:
        """Return the step to the minimum of the quadratic model, in the orthant of `x`."""
        l1 = self.penalty.l1
        if l1 is None:
            step = -_solve(matrix, pseudo_grad, self.damping)
        else:
            solve = functools.partial(_solve_face, matrix, self.damping)
            step = orthant_step(matrix.dot, solve, x, pseudo_grad, *sides(x, pseudo_grad, l1))
        return centre_over_classes(step, self.outputs, l1)


def newton_step(
    model: NewtonOrBfgs, hessian: np.ndarray, x: Any, grad: Any
) -> tuple[np.ndarray, float]:
    """Return the step d under the loss's `hessian`, and the squared Newton decrement, -gᵀd."""
    pseudo_grad = model.penalty.region.projected_gradient(x, grad)
    with np.errstate(all="ignore"):
        step = model.step(model.with_ridge(hessian), x, pseudo_grad)
        return step, float(-pseudo_grad @ step)


def fit_roughly(
    objective: PenalisedLoss, model: NewtonOrBfgs, x: np.ndarray, steps: int, enough: float
) -> tuple[np.ndarray, np.ndarray]:
    """Take Newton steps until the squared decrement is `enough`. Return the point and Hessian."""
    method, rule = Descent(model, model.penalty.region), SmallDecrement(np.array([enough, 0, 0]))
    run, _ = run_in_numpy(Stepper(objective, method, rule), x, steps)
    return np.asarray(run.point.x), run.point.evaluation.curvature


def _bfgs_update(matrix: np.ndarray, step: Any, change: Any) -> np.ndarray:
    expected = matrix @ step
    seen, modelled = change @ step, expected @ step
    if not seen > _LEAST_CURVATURE * modelled > 0:
        return matrix
    both = np.array([change / np.sqrt(seen), expected / np.sqrt(modelled)])
    return matrix + both.T * [1, -1] @ both


def _solve(matrix: np.ndarray, vector: np.ndarray, damping: float) -> np.ndarray:
    """Solve at a unit diagonal, so that units do not matter. Where there is none, return 0."""
    diagonal = matrix.diagonal()
    scale = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    while damping < 1:
        scaled = matrix * scale
        scaled *= scale[:, None]
        scaled.flat[:: len(scale) + 1] = 1 + damping
        _, solution, fault = lapack.dposv(scaled.T, scale * vector, lower=True, overwrite_a=True)
        if not fault:
            return scale * solution
        damping *= _DAMPING_GROWTH  # Rounding can leave a singular matrix slightly indefinite.
    return np.full_like(vector, np.nan)


def _solve_face(
    matrix: np.ndarray, damping: float, residual: np.ndarray, free: np.ndarray, _: object
) -> tuple[np.ndarray, bool]:
    step = np.zeros_like(residual)
    step[free] = _solve(matrix[free][:, free], residual[free], damping)
    return step, True
