"""Separation, complete or quasi-complete: whether the unpenalised likelihood has a maximum.

A row x of class y makes a constraint a = (e_y - e_k) ⊗ x for each rival class k. With these as the
rows of A, the classes are separated exactly if the linear programme

    A d >= 0,    A d ≠ 0

has a solution d, for the likelihood rises for ever along it. By Stiemke's lemma it has none exactly
if Aᵀλ = 0 for some λ > 0. Every verdict rests on such a d or such a λ.

A fit nearly gives λ: for its weighted probabilities λ of the rivals, Aᵀλ is the score g. So let the
constraints of a working set take λ (1 - aᵀδ), where (Σ λ aaᵀ) δ = g. If these are positive and
have full rank, that is the proof, for one pass. Otherwise d is sought in their null space, and
failing that everywhere, by facial reduction. A pass then checks it on all the rows, and those
that break it join the working set.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from jaxgrad.data.blocks import Matrix
from jaxgrad.logistic import working_set
from jaxgrad.logistic.basis import Basis
from jaxgrad.logistic.collinearity import FAINT, PivotedCholesky, dependence
from jaxgrad.logistic.objective import PenalisedLoss, evaluate
from jaxgrad.logistic.working_set import Rows, dense, scaled

# aᵀd counts as 0 under this, for typical entries of 1, and a and d of length 1.
TIE = 1e-10
_EPS = float(np.finfo(float).eps)
# A λ under this share of the mean weight could be lost in the rounding of g.
_LEAST_MULTIPLIER = 1e-6
# Under separation some aᵀδ is 1 or more, so this leaves room for rounding.
_LARGEST_CHANGE = 0.5
# The constraints that fail a shortcut are dropped, and the others tried again, so many times.
_ATTEMPTS = 6
# From this many classes, most entries of A are zeros. They are stored up to this many cells.
_SPARSE_CLASSES, _DENSE_CELLS = 9, 1 << 24


class Separation(NamedTuple):
    """The solutions of the programme, over the free coefficients of a `Basis`."""

    direction: np.ndarray  # A d that makes every aᵀd positive that any d can.
    span: np.ndarray  # Rows that span all of them, scaled so that a margin under 1 is a tie.
    numbers: np.ndarray  # Of the rows that decide them.
    strict: np.ndarray  # Whether each constraint of those rows has aᵀd > 0.


def find_separation(basis: Basis, x: np.ndarray) -> Separation | None:
    """Return the separation, if there is any. The nearer `x` is to the fit, the less this costs."""
    problem, rows, kept, classes = basis.problem, basis.rows, basis.kept, basis.problem.classes
    if not len(kept):
        return None
    sizes = np.full(problem.shape[1], np.inf)
    sizes[kept] = working_set.typical_sizes(rows.cells)[kept]
    units, tie = np.tile(sizes[kept], classes - 1), _tie(basis, sizes)
    objective = PenalisedLoss(problem.design.in_float64(), np.zeros_like(x))
    score = -np.asarray(evaluate(objective, x).grad)[basis.slots] / units
    least = _LEAST_MULTIPLIER * problem.total_weight / problem.count
    random = np.random.default_rng(0)
    while True:
        lengths = working_set.lengths(rows.cells, sizes)
        A = constraints(rows.cells[:, kept], rows.labels, classes, sizes[kept])
        rivals = _of_rivals(rows.probabilities(problem, x), rows.labels) * rows.weights[:, None]
        multipliers = (np.where(rivals > least, rivals, 0) * lengths[:, None]).ravel()
        span = _undecided(A, multipliers, score, tie)
        if span is None:
            return None
        found = _along_fit(A, span, basis.against_first(x) * units, tie) or widest(A, tie, span)
        if found is None and len(span) < len(units):
            found = widest(A, tie)
        if found is None:
            return None
        direction, span = found
        mix = random.normal(size=len(span)) @ span / np.sqrt(len(span))
        both = np.pad(basis.widened(np.array([direction, mix]) / units), [(0, 0), (1, 0), (0, 0)])

        def urgency(slab: Rows, both: np.ndarray = both) -> np.ndarray:
            lengths = working_set.lengths(slab.cells, sizes)[:, None]
            along, across = (_leads(slab, coefs) / lengths for coefs in both)
            # A tie does no harm if it holds for every d. Chance spreads the choice over levels.
            short = np.where((abs(across) > tie) | (along < -tie), tie - along, -np.inf).max(axis=1)
            return short * np.where(short > 0, 1 - random.random(len(short)), 1)

        rows, is_broken = working_set.extended(problem, rows, urgency)
        if not is_broken:
            A = constraints(rows.cells[:, kept], rows.labels, classes, sizes[kept])
            strict = A @ direction > tie / 2
            return Separation(direction / units, span / units / tie, rows.numbers, strict)


def constraints(cells: Matrix, labels: np.ndarray, classes: int, sizes: np.ndarray) -> Matrix:
    """Return A without the first class's part, in units of `sizes`, from rows of length 1."""
    if sparse.issparse(cells) or (
        classes >= _SPARSE_CLASSES and cells.size * (classes - 1) ** 2 > _DENSE_CELLS
    ):
        cells = sparse.csr_array(sparse.csr_array(cells) * (1 / sizes))
    else:
        cells = cells / sizes
    owners, ones = np.arange(len(labels)).repeat(classes - 1), np.eye(classes)[:, 1:]
    signs = ones[labels[owners]] - ones[_rivals(labels, classes).ravel()]
    lengths = working_set.lengths(cells, np.ones(len(sizes)))
    return working_set.row_kronecker(signs / lengths[owners, None], cells[owners])


def widest(
    A: Matrix, tie: float, span: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Solve the programme within an orthonormal `span`. Return d and the span of all solutions.

    This is facial reduction. Non-negative least squares finds the point Aᵀμ of the constraints'
    convex hull that is nearest to 0. If it is not 0, it is the d of the widest margin. If it is,
    the constraints with μ > 0 are ties for every d, so the search goes on in their null space.
    """
    B = dense(A) if span is None else A @ span.T
    B = B[np.linalg.norm(B, axis=1) > tie]
    tied = _balanced(B, tie)
    while not tied.all():
        # From all the ties so far, so that the errors of the rounds do not multiply.
        face = _null_space(B[tied], tie)
        projected = B @ face.T
        tied |= np.linalg.norm(projected, axis=1) <= tie
        if not len(rest := projected[~tied]):
            break
        mu = _nnls(np.c_[rest, np.ones(len(rest))], np.append(np.zeros(len(face)), 1))
        distance = np.linalg.norm(mu @ rest) / mu.sum()
        if distance > tie:
            face = face if span is None else face @ span
            # The same d, without the cancellation in Aᵀμ.
            direction = np.linalg.lstsq(rest[mu > 0], np.ones(np.count_nonzero(mu)))[0] @ face
            return direction / np.linalg.norm(direction), face
        # Since Σ μ aᵀd <= distance, a constraint with a large enough μ is a tie.
        tied[~tied] = mu >= min(mu.max(), max(distance / tie, FAINT))
    return None


def _balanced(A: np.ndarray, tie: float) -> np.ndarray:
    """Return constraints that have Aᵀλ = 0 for some λ >= 1: as a rule all the ties, at once.

    The shortest Aᵀλ is 0 or else a solution d, whose strict constraints are then left out.
    """
    chosen = np.ones(len(A), bool)
    for _ in range(_ATTEMPTS):
        if not len(rest := A[chosen]):
            break
        shortest = (1 + _nnls(rest, -rest.sum(axis=0))) @ rest
        if np.linalg.norm(shortest) <= tie:
            return chosen
        chosen &= A @ shortest <= tie * np.linalg.norm(shortest)
    return np.zeros(len(A), bool)


def _nnls(rows: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the μ >= 0 whose sum of `rows` is nearest to `target`."""
    return optimize.nnls(rows.T, target, maxiter=100 * sum(rows.shape))[0]


def _null_space(A: Matrix, tie: float) -> np.ndarray:
    """Return orthonormal rows d for which every aᵀd is a tie."""
    null = dependence(A, np.full(A.shape[1], tie), norm=2).null
    return np.linalg.qr(null.T)[0].T


def _undecided(
    A: Matrix, multipliers: np.ndarray, score: np.ndarray, tie: float
) -> np.ndarray | None:
    """Return an orthonormal span in which the fit leaves room for d, or None if it proves none."""
    for _ in range(_ATTEMPTS):
        weighted = scaled(A, np.sqrt(multipliers))
        gram = dense(weighted.T @ weighted)
        diagonal = gram.diagonal()
        cholesky = PivotedCholesky.of(gram, FAINT * np.sqrt(diagonal + (diagonal == 0)))
        fails = (multipliers > 0) & ~(abs(A @ cholesky.solve(score)) < _LARGEST_CHANGE)
        if not fails.any():
            if len(cholesky.firm) == len(score):
                return None
            return _null_space(A[multipliers > 0], tie)
        multipliers = np.where(fails, 0, multipliers)
    return np.eye(len(score))


def _along_fit(
    A: Matrix, span: np.ndarray, coefs: np.ndarray, tie: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return what `widest` would, if the fit has itself gone far along a d that leaves no tie."""
    direction = span @ coefs @ span
    direction /= np.linalg.norm(direction) or 1
    mix = np.random.default_rng(0).normal(size=len(span)) @ span
    margins = A @ direction
    margins = margins[np.maximum(abs(A @ mix) / np.sqrt(len(span) or 1), abs(margins)) > tie]
    return (direction, span) if len(margins) and (margins > tie).all() else None


def _tie(basis: Basis, sizes: np.ndarray) -> float:
    """Return `TIE`, or the rounding of the rotated columns over the working set if that is more."""
    _, columns, matrix = basis.rotation
    magnified = (basis.sizes[columns] @ abs(matrix) / sizes[columns]).max(initial=0)
    return float(np.clip(_EPS * magnified * np.sqrt(len(basis.rows.labels)), TIE, FAINT))


def _rivals(labels: np.ndarray, classes: int) -> np.ndarray:
    return (labels[:, None] + np.arange(1, classes)) % classes


def _of_rivals(table: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.take_along_axis(table, _rivals(labels, table.shape[1]), axis=1)


def _leads(rows: Rows, coefs: np.ndarray) -> np.ndarray:
    """Return each row's own margin less each rival's, for `coefs` with a row for every class."""
    margins = rows.cells @ coefs.T
    return np.take_along_axis(margins, rows.labels[:, None], 1) - _of_rivals(margins, rows.labels)
