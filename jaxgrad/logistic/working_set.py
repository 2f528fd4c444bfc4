"""Row generation: settle a question on a few rows, and let a pass find those that disagree.

The rows are on the host in float64, dense or CSR, and every process holds the same ones.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from jaxgrad.data.blocks import Matrix
from jaxgrad.data.distributed import Shares
from jaxgrad.logistic.problem import LogisticProblem

# A first set has this many pairs of a row and a rival class, or this many rows for each column. A
# sample's rank is full soon after one for each, but `separation.py` needs a margin over that.
_LEAST_PAIRS, _ROWS_EACH = 2000, 4


class Rows(NamedTuple):
    """Rows that have weight, as a `Design` sees them: centred, and then the constant."""

    cells: Matrix
    labels: np.ndarray
    weights: np.ndarray
    numbers: np.ndarray  # Among the rows of all the processes, ascending.

    def probabilities(self, problem: LogisticProblem, x: np.ndarray) -> np.ndarray:
        """Return those of the classes under the coefficients `x`, shaped (rows, classes)."""
        fixed = problem.design.fixed
        margins = self.cells @ (x.reshape(problem.shape) + (0 if fixed is None else fixed)).T
        if problem.classes == 2:
            return special.expit(margins * [-1, 1])
        return special.softmax(margins, axis=1)


def sample(problem: LogisticProblem) -> Rows:
    """Return a first working set, with the classes in equal shares as far as they have rows."""
    shares, (labels, weights), size = problem.source.shares, problem.source.targets, _size(problem)
    usable = np.ones(shares.own, bool) if weights is None else weights > 0
    if problem.count <= 2 * size:
        return _read(problem, np.flatnonzero(usable))
    chosen = []
    for label in range(problem.classes):
        members = np.flatnonzero(usable & (np.asarray(labels) == label))
        chosen.append(members[shares.among(len(members)).draw(size // problem.classes + 1)])
    return _read(problem, np.sort(np.concatenate(chosen)))


def take(problem: LogisticProblem, numbers: np.ndarray) -> Rows:
    """Return the rows with these ascending numbers."""
    own = numbers - problem.source.shares.before
    return _read(problem, own[(own >= 0) & (own < problem.source.shares.own)])


def extended(
    problem: LogisticProblem, rows: Rows, urgency: Callable[[Rows], np.ndarray]
) -> tuple[Rows, bool]:
    """Add the most urgent of the other rows, and say whether any had an urgency above 0.

    A row whose urgency is -inf is never added.
    """
    if len(rows.numbers) == problem.weighted_rows:
        return rows, False

    def most_urgent(*parts: np.ndarray) -> np.ndarray:
        table = np.concatenate(parts)
        return table[np.argsort(-table[:, 0], kind="stable")[: _size(problem)]]

    def search() -> np.ndarray:
        best, bar = np.zeros((0, 2)), -np.inf
        for slab in slabs(problem):
            found = urgency(slab)
            fresh = np.flatnonzero(found > bar)
            fresh = fresh[~np.isin(slab.numbers[fresh], rows.numbers)]
            best = most_urgent(best, np.column_stack([found[fresh], slab.numbers[fresh]]))
            bar = best[-1, 0] if len(best) == _size(problem) else bar
        return best

    shares = problem.source.shares
    urgencies, numbers = most_urgent(*shares.gather(shares.agreed(search))).T
    if len(numbers):
        rows = take(problem, np.union1d(rows.numbers, numbers.astype(int)))
    return rows, bool((urgencies > 0).any())


def slabs(problem: LogisticProblem) -> Iterator[Rows]:
    """Yield this process's rows, a slab at a time."""
    source, start = problem.source, 0
    for slab in source.slabs(source.slab_rows // problem.classes + 1):
        rows = _rows(problem, slab, np.arange(start, start := start + slab.shape[0]))
        yield rows if (kept := rows.weights > 0).all() else Rows(*(each[kept] for each in rows))


def centred(problem: LogisticProblem, X: Matrix) -> Matrix:
    """Return a copy of some of the source's rows, centred and with the constant."""
    count, design = X.shape[0], problem.design
    if sparse.issparse(X):
        constant = sparse.csr_array(np.full((count, 1), design.constant))
        return sparse.hstack([sparse.csr_array(X), constant], "csr", float)
    cells = np.full((count, design.width), design.constant)
    np.subtract(np.asarray(X), design.center, out=cells[:, :-1], dtype=float)
    return cells


def dense(matrix: Matrix) -> np.ndarray:
    """Return a dense or sparse matrix as an array."""
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def scaled(matrix: Matrix, factors: np.ndarray) -> Matrix:
    """Return `matrix` with each row times its factor."""
    if sparse.issparse(matrix):
        return sparse.diags_array(factors) @ matrix
    return matrix * factors[:, None]


def row_kronecker(factors: np.ndarray, cells: Matrix) -> Matrix:
    """Return f ⊗ x for each row f of `factors` and x of `cells`."""
    if sparse.issparse(cells):
        return sparse.hstack([scaled(cells, column) for column in factors.T], "csr")
    return (factors[:, :, None] * cells[:, None]).reshape(-1, factors.shape[1] * cells.shape[1])


def column_means(cells: Matrix, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the mean `measure` of each column's entries that are not zero, or 0 if it has none."""
    if sparse.issparse(cells):
        stored, width = cells.data != 0, cells.shape[1]
        sums = np.bincount(cells.indices[stored], measure(cells.data[stored]), width)
        return sums / np.bincount(cells.indices[stored], minlength=width).clip(min=1)
    is_set = cells != 0
    sums = np.einsum("nd,nd->d", measure(cells + ~is_set), is_set, dtype=float)
    return sums / np.count_nonzero(is_set, axis=0).clip(min=1)


def typical_sizes(cells: Matrix) -> np.ndarray:
    """Return the geometric mean size of each column's entries, on which outliers have no hold."""
    return np.exp(column_means(cells, lambda entries: np.log(abs(entries))))


def lengths(cells: Matrix, sizes: np.ndarray) -> np.ndarray:
    """Return the 1-norm of each row in units of `sizes`, or 1 for a row of zeros."""
    found = abs(cells) @ (1 / sizes)
    return found + (found == 0)


def _size(problem: LogisticProblem) -> int:
    return max(_LEAST_PAIRS // (problem.classes - 1), _ROWS_EACH * problem.shape[1])


def _rows(problem: LogisticProblem, X: Matrix, own: np.ndarray) -> Rows:
    labels, weights = problem.source.targets
    return Rows(
        centred(problem, X),
        np.asarray(labels)[own].astype(int),
        np.ones(len(own)) if weights is None else np.asarray(weights)[own],
        own + problem.source.shares.before,
    )


def _read(problem: LogisticProblem, own: np.ndarray) -> Rows:
    source = problem.source
    rows = source.shares.agreed(lambda: _rows(problem, source.at(own), own))
    if source.shares.is_joint:
        among = source.shares.among(len(own))
        rows = Rows(*(_of_all(each, among) for each in rows))
    if not np.isfinite(rows.cells.data if source.is_sparse else rows.cells).all():
        raise FloatingPointError
    return rows


def _of_all(own: Matrix, shares: Shares) -> Matrix:
    """Return every process's rows. A sum costs the same however they are shared out."""
    if sparse.issparse(own):
        return sparse.vstack(shares.gather(own), "csr")
    table = np.zeros((shares.total, *own.shape[1:]))
    table[shares.before :][: shares.own] = own
    return shares.sum(table).astype(own.dtype)
