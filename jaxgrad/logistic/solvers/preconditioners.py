"""Preconditioners made from the moments of the columns, and L-BFGS under them.

For one output the loss's Hessian is Σ h x xᵀ, where a row x ends in a 1 and h is its weight times
the second derivative of its loss. Let m be the mean of the columns under h. `Preconditioner` is

    P⁻¹ = T D^(-1/2) C⁻¹ D^(-1/2) Tᵀ,    T = [[I, 0], [-mᵀ, 1]],    D = diag Σ h (x - m)² + l2,

for each output apart. That is Jacobi's preconditioner on centred columns if C = I, and otherwise
C is the correlation of the columns. `SubspaceCorrection` adds a term of low rank to P⁻¹.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxgrad.logistic.likelihood import (
    Floats,
    Terms,
    covariance_terms,
    row_hessians,
    variance_terms,
)
from jaxgrad.logistic.objective import Moments, PenalisedLoss, Penalty, centre_over_classes
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.solvers.sample import Sample
from jaxgrad.optimize.branches import namespace
from jaxgrad.optimize.linalg import Vector, times
from jaxgrad.optimize.methods.descent import Move
from jaxgrad.optimize.methods.lbfgs import Pairs, corrected, no_pairs, remember
from jaxgrad.optimize.stepper import Evaluation, MethodState

# Multiplies a vector by P⁻¹.
Precondition = Callable[[Array], Array]

# Wider data has C = I: decorrelating costs the square of the width at every step.
MOST_DECORRELATED = 512
# The least variance of a column beside its mean square, and the ridge on the diagonal of C.
_LEAST_VARIANCE, _CORRELATION_RIDGE = 1e-13, 1e-7
# Of wide data, this many columns are scaled for each row.
_SCALED_SHARE = 0.25
# Stands in for the weight of rows that are all certain, so that their mean is 0 and not NaN.
_LEAST_WEIGHT = 1e-100
# Later rows were measured nearer the optimum, so they count this many times in a merge.
_RECENCY = 3

# The numbers of outputs that get the subspace correction. With one, L-BFGS learns the subspace as
# soon, and measuring it costs the fourth power of their number.
CORRECTED_OUTPUTS = range(2, 17)
# The least θ of the subspace correction: a sample cannot resolve a smaller one.
_LEAST_RATIO = 0.05
# Under this share of the largest, an eigenvalue is rounding.
_NEGLIGIBLE = 1e-9


class Preconditioner(NamedTuple):
    """P, from `moments` for each output or one set for all."""

    moments: Moments
    decorrelation: Floats | None = None  # C⁻¹.
    least_variance: Floats | float = 0.0  # A floor under D, before the ridge is added.

    def for_few_rows(self, count: int) -> "Preconditioner":
        """Return one that shrinks only the largest columns, for fewer rows than columns.

        Under a ridge the optimum lies in the span of the rows, and so does a step that treats
        columns alike. Scaling them all would leave it, for directions that only the ridge curves.
        """
        edge, diagonal, _ = self.moments
        rank = -max(int(_SCALED_SHARE * count), 1)
        variance = np.partition(diagonal - edge * self.moments.means(), rank, axis=1)
        return self._replace(least_variance=variance[:, [rank]] * self.moments.is_slope())

    def solve(self, l2: Floats, vector: Vector, free: Floats | bool = True) -> Vector:
        """Return P⁻¹ `vector` over the `free` coordinates, in NumPy or JAX."""
        xp, (edge, diagonal, _) = vector.__array_namespace__(), self.moments
        mean, shape = self.moments.means(), (-1, edge.shape[1])
        variance = xp.maximum(diagonal - edge * mean, _LEAST_VARIANCE * diagonal)
        variance = xp.maximum(variance, self.least_variance) + l2.reshape(shape)
        usable = ((variance.ravel() > 0) & free).reshape(shape)
        inverse = 1 / xp.where(usable, variance, xp.inf)
        table = vector.reshape(shape) - mean * vector.reshape(shape)[:, -1:]
        if self.decorrelation is None:
            table *= inverse
        else:
            table = (table * xp.sqrt(inverse)) @ self.decorrelation * xp.sqrt(inverse)
        intercepts = table[:, -1:] - (mean * table).sum(axis=1, keepdims=True)
        return xp.concatenate([table[:, :-1], intercepts], axis=1).ravel()


class Spread(NamedTuple):
    """The total weight of some rows, their mean, and their covariance or only its diagonal.

    A model fitted by "sgd" stores these fields by position.
    """

    weight: float
    mean: np.ndarray
    covariance: np.ndarray
    rows: int

    @property
    def variance(self) -> np.ndarray:
        """That of each column."""
        return np.diagonal(self.covariance) if self.covariance.ndim == 2 else self.covariance

    def merged(self, other: "Spread") -> "Spread":
        """Return the spread of these rows and `other`, later ones."""
        weight, apart = self.weight + other.weight, other.mean - self.mean
        share = 1 - (self.weight / weight) ** _RECENCY
        within = (1 - share) * self.covariance + share * other.covariance
        between = share * (1 - share) * _square(apart, within)
        return Spread(weight, self.mean + share * apart, within + between, self.rows + other.rows)

    def moments(self, design: Design) -> Moments:
        """Return the mean moments of the rows as `design` centres them."""
        mean = np.append(self.mean - design.center, design.constant)
        squares = np.append(self.variance, 0) + mean**2
        return Moments(mean[None] * design.constant, squares[None], None)

    def decorrelation(self, design: Design, ridge: Floats) -> np.ndarray | None:
        """Return C⁻¹, with `ridge` added to each variance, if the covariance is known."""
        if self.covariance.ndim == 1:
            return None
        # With no intercept to absorb them, the means count as correlation.
        matrix = self.covariance + (1 - design.constant) * np.outer(self.mean, self.mean)
        matrix = np.pad(matrix, (0, 1)) + np.diag(ridge[: len(matrix) + 1])
        scale = np.where(np.diagonal(matrix) > 0, np.diagonal(matrix), np.inf) ** -0.5
        # Shrinkage towards I: few rows show correlations that are not there.
        matrix *= np.outer(scale, scale) * (1 - (len(matrix) / (len(matrix) + self.rows)) ** 2)
        np.fill_diagonal(matrix, 1 + _CORRELATION_RIDGE)
        return np.linalg.inv(matrix)


def measure_spread(sample: Sample, x: np.ndarray | None = None, *, pairs: bool = True) -> Spread:
    """Return the spread of the rows that `sample` stands for, without `pairs` only the variance.

    Given coefficients `x`, each row counts by its chance of being wrong, as it roughly does in the
    Hessian there. Rows that a long-tailed column decides by itself then drop out.
    """
    width = sample.design.width
    coefs = np.zeros((1, width)) if x is None else x.reshape(-1, width)
    terms = covariance_terms if pairs and width <= MOST_DECORRELATED else variance_terms
    sums = sample.design.sweep(terms, coefs, directions=int(x is None))
    squares = sums.square[0, :-1] if sums.outer is None else sums.outer[0, :-1, :-1]
    weight = max(float(sums.total), _LEAST_WEIGHT)
    mean = sums.first[0, :-1] / weight
    missed = sample.missed[:-1] / 2
    squares = squares + (np.diag(missed) if squares.ndim == 2 else missed)
    covariance = squares / weight - _square(mean, squares)
    return Spread(weight, mean + sample.design.center, covariance, sample.stands_for)


def _square(vector: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.outer(vector, vector) if like.ndim == 2 else vector * vector


class SubspaceCorrection(NamedTuple):
    """Lengthens steps in the subspace where P overstates the curvature most.

    A row's Hessian M by its margins z depends on z alone, and is least where z is large. So a step
    that only rescales, mixes and shifts the margins meets far less curvature than P says. Such a
    step is A B, where B is the coefficients above the unit vector of the intercept and A is any
    small matrix. It changes the margins by A b, with b = (z, 1).

    The Hessian by A is Σ M ⊗ bbᵀ. Were M independent of b, as P assumes, it would be

        (Σ M) ⊗ (Σ tr(M) bbᵀ) / Σ tr(M).

    With θ and V the eigenvalues and eigenvectors of the first relative to the second, and ρ the
    ridge's curvature beside the rows', the correction adds to P⁻¹ a multiple of

        Bᵀ V diag(1 / (θ + ρ) - 1 / (1 + ρ)) Vᵀ B,    with θ clipped to [0.05, 1].
    """

    by_output: Array  # Σ M.
    by_margin: Array  # Σ tr(M) bbᵀ.
    hessian: Array  # Σ M ⊗ bbᵀ, shaped (outputs², (outputs + 1)²).

    def added_to(self, solve: Precondition, corner: Array, x: Array, l2: Floats) -> Precondition:
        """Return `solve` corrected at `x`. Its moments were measured where Σ M was `corner`."""
        outputs, total = len(self.by_output), np.trace(self.by_output)
        if not (total > 0 and np.isfinite(self.hessian).all()):
            return solve
        table = x.reshape(outputs, -1)
        whitening = np.kron(_whitening(self.by_output), _whitening(self.by_margin / total))
        hessian = self.hessian.reshape(outputs, outputs, outputs + 1, -1).transpose(0, 2, 1, 3)
        ratios, axes = np.linalg.eigh(whitening.T @ hessian.reshape(whitening.shape) @ whitening)
        # ρ is taken along `x` itself.
        ridge = (l2 * x * x).sum() / (self.by_output * self.by_margin[:-1, :-1]).sum() * total
        extra = 1 / (np.clip(ratios, _LEAST_RATIO, 1) + ridge) - 1 / (1 + ridge)
        root = whitening @ axes * np.sqrt(extra)
        basis = np.vstack([table, np.arange(table.shape[1]) == table.shape[1] - 1])
        # P takes the outputs one by one, and may be from a place with more curvature.
        root *= np.sqrt(total / np.trace(corner) * outputs / (outputs - 1))
        root = np.where(np.isfinite(root).all(), root, 0)

        def lengthened(vector: Array) -> Array:
            mixes = root @ ((vector.reshape(table.shape) @ basis.T).ravel() @ root)
            return solve(vector) + (mixes.reshape(outputs, -1) @ basis).ravel()

        return lengthened


class LossWithSubspace(NamedTuple):
    """An evaluator: `objective`, with the `SubspaceCorrection` of a sample as its curvature."""

    objective: PenalisedLoss
    sample: Design

    def __call__(self, state: MethodState, count: Array) -> Evaluation:
        coefs = state.trial.reshape(-1, self.sample.width)
        found = self.sample.sweep(_subspace_terms, coefs, self.sample.constant).total
        return self.objective(state, count)._replace(curvature=found)


def _subspace_terms(margins: Array, labels: Array, weights: Array, constant: Array) -> Terms:
    xp, outputs = namespace(margins), len(margins)
    hessians = (weights * row_hessians(margins, labels)).reshape(outputs**2, len(labels))
    b = xp.vstack([margins, xp.full_like(margins[:1], constant)])
    hessian = times(hessians, (b[:, None] * b).reshape(len(b) ** 2, len(labels)).T)
    by_margin = hessian[:: outputs + 1].sum(axis=0).reshape(len(b), -1)
    return Terms(SubspaceCorrection(hessians.sum(axis=1).reshape(outputs, -1), by_margin, hessian))


def _whitening(matrix: Array) -> Array:
    """Return W such that Wᵀ `matrix` W is I, but for zeros on the null space."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.where(values > _NEGLIGIBLE * values[-1], values**-0.5, 0)


class PreconditionedLbfgs(NamedTuple):
    """A `Model` for `Descent`: L-BFGS whose initial inverse Hessian is

        γ P⁻¹,    γ = sᵀy / yᵀP⁻¹y,

    for the last step s and the change y of the gradient over it. Under an L1 penalty `Descent`
    gives it the pseudo-gradient and keeps each step in one orthant, which makes it OWL-QN.
    """

    preconditioner: Preconditioner | None  # None to make one from each evaluation's moments.
    penalty: Penalty
    outputs: int

    def init(self, x0: Array) -> tuple[Pairs, Array]:
        return no_pairs(x0), np.float64(1)

    def propose(self, memory: tuple[Pairs, Array], move: Move) -> tuple[tuple[Pairs, Array], Array]:
        if not move.accepted:
            return memory, move.step
        x, curvature, (l2, l1) = move.point.x, move.point.evaluation.curvature, self.penalty
        preconditioner = self.preconditioner or Preconditioner(curvature)
        solve: Precondition = functools.partial(preconditioner.solve, l2, free=move.free)
        if isinstance(curvature, SubspaceCorrection):
            solve = curvature.added_to(solve, preconditioner.moments.corner, x, l2)

        def precondition(vector: Array) -> Array:
            vector = centre_over_classes(vector, self.outputs, l1) * move.free
            return centre_over_classes(solve(vector), self.outputs, l1)

        pairs = remember(memory[0], move.step, move.change)
        gamma = (move.step * move.change).sum() / (precondition(move.change) * move.change).sum()
        gamma = np.where((gamma > 0) & np.isfinite(gamma), gamma, memory[1])
        return (pairs, gamma), -corrected(pairs, move.grad, lambda v: gamma * precondition(v))
