"""The numerical rank of the columns: which are redundant, and which are only nearly so.

Columns are collinear along v if the rounding of their own entries explains X v:

    ‖X v‖ <= Σ |v_j| e_j,    e_j = ε_j ‖x_j‖ / 2 + 32 ε ‖x_j - center‖.

ε_j is the precision of column j, and ε that of this arithmetic. Rows are first scaled to one
length, so that an outlier decides nothing. A Gram matrix resolves X v only to √ε of the columns.
So its pivoted Cholesky factor just proposes each v, and X v is computed from the rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array
from scipy import linalg, sparse

from jaxgrad.data.blocks import Matrix
from jaxgrad.logistic import working_set
from jaxgrad.logistic.likelihood import Terms
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.working_set import Rows, column_means, dense, scaled

# A difference under this share of its columns leaves a Hessian under half of its digits.
FAINT = 1e-4
_EPS32, _EPS64 = float(np.finfo(np.float32).eps), float(np.finfo(np.float64).eps)
# In units of ε: the most error of a stored entry, and that of X v. Errors seldom add up, which
# leaves room for the few operations that an entry may come from.
_STORED_ULPS, _COMPUTED_ULPS = 0.5, 32
# A column is in doubt within this many times its own error, as those of the others add to it.
_DOUBT = 100
# Each step of iterative refinement gains the digits that `FAINT` leaves.
_REFINEMENTS = 3
# Stands in for the error of a column of zeros. Its square is still a normal number.
_LEAST_ERROR = 1e-100


class Dependence(NamedTuple):
    """How the columns of a matrix depend on each other."""

    null: np.ndarray  # A row for each v that passes the test, scaled so that its bound is about 1.
    redundant: np.ndarray  # For each, a column that no other v has. The rest are independent.
    # For each column, the least real difference that it is part of, beside the largest part. Those
    # over `FAINT` may be given as 1.
    closeness: np.ndarray


def examine(problem: LogisticProblem) -> tuple[Dependence, Rows]:
    """Return the dependence of the design's columns, and some rows that span all the others.

    The offset and an absent intercept count as columns of zeros. Each v is scaled so that
    rounding moves a typical row's margin by about 1.
    """
    rows, random = working_set.sample(problem), np.random.default_rng(0)
    design = problem.design.in_float64()
    free = np.ones(problem.source.width) if design.free is None else design.free
    modelled = np.append(free, design.constant)
    nullity = len(modelled) + 1
    while True:
        sizes = working_set.typical_sizes(rows.cells)
        shrink = 1 / working_set.lengths(rows.cells, sizes)
        cells = scaled(rows.cells, shrink) * (modelled / sizes)
        errors = _errors(problem, rows, cells, np.linalg.norm(shrink) / sizes)
        found = dependence(cells, errors, norm=1, intercept=True)
        found = found._replace(null=found.null / sizes)
        # Other rows can only lower the nullity, and a random mix of the v shows those that would.
        mix = random.normal(size=len(found.null)) @ found.null * modelled
        is_settled, nullity = len(found.null) >= nullity, len(found.null)
        # The pass on the rows' own device costs far less than the search.
        if mix.any() and not is_settled and design.sweep(_breaks, mix[None], None, 1).total:

            def urgency(slab: Rows, mix: np.ndarray = mix, sizes: np.ndarray = sizes) -> np.ndarray:
                breaks = abs(slab.cells @ mix) > working_set.lengths(slab.cells, sizes)
                return np.where(breaks, 1 + random.random(len(breaks)), -np.inf)

            rows, has_grown = working_set.extended(problem, rows, urgency)
            if has_grown:
                continue
        return found._replace(null=found.null * np.linalg.norm(shrink)), rows


def dependence(A: Matrix, errors: np.ndarray, *, norm: int, intercept: bool = False) -> Dependence:
    """Test ‖A v‖ against this `norm` of v_j e_j. An `intercept`, the last column, is kept."""
    gram = dense(A.T @ A)
    norms, errors = np.sqrt(gram.diagonal()), errors.clip(min=_LEAST_ERROR)
    units = np.maximum(FAINT * norms, _DOUBT * errors)
    units[-1] /= 1 + intercept
    cholesky = PivotedCholesky.of(gram, units)
    doubtful = np.setdiff1d(np.arange(len(gram)), cholesky.firm, assume_unique=True)
    V = np.zeros((len(gram), len(doubtful)))
    V[doubtful, np.arange(len(doubtful))] = 1
    filled = norms[doubtful] > 0
    for _ in range(_REFINEMENTS * filled.any()):
        V[:, filled] -= cholesky.solve(A.T @ (A @ V[:, filled]))
    V /= np.linalg.norm(errors[:, None] * V, norm, axis=0)
    U = A @ V[:, filled]
    is_large = np.linalg.norm(U, axis=0) > 1
    if not is_large.any():
        return Dependence(V.T, doubtful, np.ones(len(gram)))
    # The large residuals may still depend on each other.
    R, order = linalg.qr(U[:, is_large], mode="r", pivoting=True)
    rank, order = np.count_nonzero(abs(R.diagonal()) > 1), np.flatnonzero(filled)[is_large][order]
    real = linalg.solve_triangular(R[:rank, :rank], V[:, order[:rank]].T, trans="T").T
    V[:, order[rank:]] -= real @ R[:rank, rank:]
    parts = abs(real) * norms[:, None]  # Of each column, in a difference of length 1.
    closeness = 1 / np.where(parts > 1, parts.max(axis=0), 1).max(axis=1)
    return Dependence(np.delete(V, order[:rank], 1).T, np.delete(doubtful, order[:rank]), closeness)


class PivotedCholesky(NamedTuple):
    """The factor of a Gram matrix, over the columns that it resolves."""

    factor: np.ndarray
    firm: np.ndarray  # Those columns, in the factor's order.

    @classmethod
    def of(cls, gram: np.ndarray, units: np.ndarray) -> "PivotedCholesky":
        """Take columns for as long as one has a residual over its unit."""
        factor, order, rank, _ = linalg.lapack.dpstrf(gram / units / units[:, None], tol=1)
        rank = np.count_nonzero(factor.diagonal()[:rank] > 1)  # LAPACK always takes the first.
        firm = order[:rank] - 1
        return cls(factor[:rank, :rank] * units[firm], firm)

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """Solve over the firm columns, and return zeros for the others."""
        solution = np.zeros_like(vectors)
        if len(self.firm):
            solution[self.firm] = linalg.lapack.dpotrs(self.factor, vectors[self.firm])[0]
        return solution


def _breaks(margins: Array, labels: Array, weights: Array, _: None) -> Terms:
    return Terms((weights * (abs(margins[0]) > 1)).sum())


def _errors(problem: LogisticProblem, rows: Rows, cells: Matrix, ones: np.ndarray) -> np.ndarray:
    """Return the e_j of `cells`, in whose scale a column of ones has the norm `ones`.

    The precision is read from the entries, since a frame or a sparse matrix widens float32. Whole
    numbers are exact, up to where their type holds nothing else.
    """
    center = np.append(problem.design.center.astype(float), 0)
    if sparse.issparse(raw := rows.cells):
        raw = sparse.csr_array((raw.data + center[raw.indices], raw.indices, raw.indptr), raw.shape)
    else:
        raw = raw + center

    def all_keep(rounded: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        # A sparse column does not store the entries that equal its centre.
        changed = column_means(raw, lambda entries: rounded(entries) != entries)
        return (changed == 0) & (rounded(center) == center)

    precision = np.where(all_keep(lambda entries: entries.astype(np.float32)), _EPS32, _EPS64)
    is_exact = all_keep(np.rint) & (dense(abs(raw).max(axis=0)).ravel() * precision <= 2)
    norms = np.sqrt((cells * cells).sum(axis=0))
    stored = np.where(is_exact, 0, _STORED_ULPS * precision) * (norms + abs(center) * ones)
    # A column that hardly varies in these rows has shown no more rounding than that.
    return np.minimum(stored, 2 * norms) + _COMPUTED_ULPS * _EPS64 * norms
