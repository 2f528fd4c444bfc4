"""Preconditioners made from the moments of the columns, and L-BFGS under them.

For one output the loss's Hessian is Σ h x xᵀ, where a row x ends in a 1 and h is its weight times
the second derivative of its loss. Let m be the mean of the columns under h. `Preconditioner` is

    P⁻¹ = T D^(-1/2) C⁻¹ D^(-1/2) Tᵀ,    T = [[I, 0], [-mᵀ, 1]],    D = diag Σ h (x - m)² + l2,

for each output apart. That is Jacobi's preconditioner on centred columns if C = I, and otherwise
C is the correlation of the columns. `SubspaceCorrection` adds a term of low rank to P⁻¹.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgrad.logistic.likelihood import (
    Floats,
    Terms,
    covariance_terms,
    moment_terms,
    pooled_terms,
    row_hessians,
    variance_terms,
)
from jaxgrad.logistic.objective import Moments, Penalty, centre_over_classes, moments_of
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.solvers.sample import Sample
from jaxgrad.optimize.branches import namespace
from jaxgrad.optimize.linalg import Vector, times
from jaxgrad.optimize.methods.descent import Move
from jaxgrad.optimize.methods.lbfgs import PAIRS, Pairs, corrected, no_pairs, remember
from jaxgrad.optimize.stepper import Point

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

# L-BFGS measures P anew after this many steps, and then whenever they have tripled. As the rows
# grow certain their curvature falls: scikit-learn's digits take 239 steps without, and 46 with.
FIRST_RENEWAL, _RENEWAL_GROWTH = 4, 3

# A model of millions of coefficients keeps fewer pairs, which would be a third of its memory.
_PAIR_CELLS, _LEAST_PAIRS = 1 << 23, 4

# The numbers of outputs that get the subspace correction. With one, L-BFGS learns the subspace as
# soon, and measuring it costs the fourth power of their number.
CORRECTED_OUTPUTS = range(2, 17)
# The least θ of the subspace correction: a sample cannot resolve a smaller one.
_LEAST_RATIO = 0.05
# Under this share of the largest, an eigenvalue is rounding.
_NEGLIGIBLE = 1e-9


class Preconditioner(NamedTuple):
    """P, for each output or the same for all. The last column is the intercept's."""

    means: Floats  # m.
    scales: Floats  # The diagonal of D^(-1/2).
    decorrelation: Floats | None  # C⁻¹.

    @classmethod
    def of(
        cls,
        moments: Moments,
        l2: np.ndarray,
        decorrelation: np.ndarray | None = None,
        few_rows: int | None = None,
    ) -> "Preconditioner":
        """Return P under the ridge `l2`. Given the count of `few_rows`, it scales few columns.

        Under a ridge the optimum lies in the span of the rows, and so does a step that treats
        columns alike. Scaling them all would leave it, for directions that only the ridge curves.
        """
        means, (edge, diagonal, _) = moments.means(), moments
        variance = np.maximum(diagonal - edge * means, _LEAST_VARIANCE * diagonal)
        if few_rows:
            rank = -max(int(_SCALED_SHARE * few_rows), 1)
            slopes = variance[:, :-1]
            np.maximum(slopes, np.partition(slopes, rank, axis=1)[:, [rank]], out=slopes)
        variance = variance + l2.reshape(-1, edge.shape[1])
        variance[~(variance > 0)] = np.inf
        return cls(
            means, np.reciprocal(np.sqrt(variance, out=variance), out=variance), decorrelation
        )

    def solve(self, vector: Vector, free: Floats | None = None) -> Vector:
        """Return P⁻¹ `vector` over the `free` coordinates, in NumPy or JAX."""
        table = vector.reshape(self.scales.shape)
        scales = self.scales if free is None else self.scales * free.reshape(table.shape)
        table = table - self.means * table[:, -1:]
        table *= scales
        if self.decorrelation is not None:
            table = table @ self.decorrelation
        table *= scales
        intercepts = table[:, -1] - namespace(vector).vecdot(self.means, table)
        return namespace(vector).column_stack([table[:, :-1], intercepts]).ravel()


def measure_moments(design: Design, x: Floats) -> Moments:
    """Return the moments of the columns at the coefficients `x`."""
    return moments_of(design.sweep(moment_terms, x.reshape(-1, design.width)))


def measure_correlation(sample: Sample, x: Floats, l2: np.ndarray) -> tuple[Moments, np.ndarray]:
    """Return those moments and C⁻¹, for the correlation within each output, pooled over them."""
    sums = sample.design.sweep(pooled_terms, x.reshape(-1, sample.design.width))
    moments = moments_of(sums)
    means, weights = moments.means()[:, :-1], moments.edge[:, -1:]
    within = sums.outer[0, :-1, :-1] - means.T @ (weights * means)
    ridge = l2[: len(within)] * len(means) + sample.missed[:-1] / 2
    return moments, _inverse_correlation(within + np.diag(ridge), sample.stands_for)


def _inverse_correlation(covariance: np.ndarray, rows: int) -> np.ndarray:
    """Return C⁻¹ from the covariance of so many rows, with a last row for the intercept."""
    matrix = np.pad(covariance, (0, 1))
    scale = np.where(np.diagonal(matrix) > 0, np.diagonal(matrix), np.inf) ** -0.5
    # Shrinkage towards I: few rows show correlations that are not there.
    matrix *= np.outer(scale, scale) * (1 - (len(matrix) / (len(matrix) + rows)) ** 2)
    np.fill_diagonal(matrix, 1 + _CORRELATION_RIDGE)
    return np.linalg.inv(matrix)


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
        return _inverse_correlation(matrix + np.diag(ridge[: len(matrix)]), self.rows)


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

    def added_to(self, solve: Precondition, trace: float, x: Array, l2: Floats) -> Precondition:
        """Return `solve` corrected at `x`. It was measured where Σ M had this `trace`."""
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
        root *= np.sqrt(total / trace * outputs / max(outputs - 1, 1))
        root = np.where(np.isfinite(root).all(), root, 0)

        def lengthened(vector: Array) -> Array:
            mixes = root @ ((vector.reshape(table.shape) @ basis.T).ravel() @ root)
            return solve(vector) + (mixes.reshape(outputs, -1) @ basis).ravel()

        return lengthened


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


class LbfgsMemory(NamedTuple):
    pairs: Pairs
    gamma: float
    preconditioner: Any
    trace: float  # Of the Hessian by the intercepts, where P was measured.
    steps: int
    renewal: int  # The step at which P is next measured.


class PreconditionedLbfgs(NamedTuple):
    """A `Model` for `Descent`: L-BFGS whose initial inverse Hessian is

        γ P⁻¹,    γ = sᵀy / yᵀP⁻¹y,

    for the last step s and the change y of the gradient over it. P is measured on `sample`, unless
    each evaluation brings its moments. Under an L1 penalty `Descent` gives it the pseudo-gradient
    and keeps each step in one orthant, which makes it OWL-QN.
    """

    sample: Sample
    penalty: Penalty
    outputs: int
    decorrelates: bool
    corrects: bool  # Whether to add the `SubspaceCorrection`, which reads the sample at every step.
    few_rows: int | None
    first_renewal: int
    dtype: type  # In which the pairs and P are kept.

    def init(self, x0: Array) -> LbfgsMemory:
        count = min(max(_PAIR_CELLS // len(x0), _LEAST_PAIRS), PAIRS)
        return LbfgsMemory(no_pairs(x0.astype(self.dtype), count), 1.0, None, 0.0, 0, 0)

    def propose(self, memory: LbfgsMemory, move: Move) -> tuple[LbfgsMemory, Array]:
        if not move.accepted:
            return memory, move.step
        pairs, gamma, preconditioner, trace, steps, renewal = memory
        x, (l2, l1), design = move.point.x, self.penalty, self.sample.design
        if steps == renewal or move.point.evaluation.curvature is not None:
            moments, preconditioner = self.measure(move.point)
            trace = np.trace(moments.corner)
            renewal = max(_RENEWAL_GROWTH * steps, self.first_renewal)
            del moments
        free = None if l1 is None else move.free
        solve: Precondition = functools.partial(preconditioner.solve, free=free)
        if self.corrects:
            sums = design.sweep(_subspace_terms, x.reshape(self.outputs, -1), design.constant)
            solve = sums.total.added_to(solve, trace, x, l2)

        def precondition(vector: Array) -> Array:
            vector = centre_over_classes(vector, self.outputs, l1)
            solved = solve(vector if free is None else vector * free)
            return centre_over_classes(solved, self.outputs, l1)

        pairs = remember(pairs, *(v.astype(self.dtype) for v in (move.step, move.change)))
        ratio = (move.step @ move.change) / (precondition(move.change) @ move.change)
        gamma = float(ratio) if 0 < ratio < np.inf else gamma
        uphill = corrected(
            pairs, move.grad.astype(self.dtype), lambda v: (gamma * precondition(v)).astype(v.dtype)
        )
        memory = LbfgsMemory(pairs, gamma, preconditioner, trace, steps + 1, renewal)
        return memory, -uphill.astype(float)

    def measure(
        self, point: Point, known: np.ndarray | None = None
    ) -> tuple[Moments, Preconditioner]:
        """Return the moments at `point` and P there, which keeps a `known` C⁻¹."""
        moments, l2 = point.evaluation.curvature, self.penalty.l2
        if self.decorrelates and known is None:
            moments, known = measure_correlation(self.sample, point.x, l2)
        elif moments is None:
            moments = measure_moments(self.sample.design, point.x)
        means, scales, _ = Preconditioner.of(moments, l2, known, self.few_rows)
        return moments, Preconditioner(means.astype(self.dtype), scales.astype(self.dtype), known)
