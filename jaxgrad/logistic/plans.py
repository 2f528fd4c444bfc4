"""Which curvature `solver="auto"` tries, in what order and for how long.

An attempt may spend about as long as the next one takes to set up, so a wrong guess costs a small
multiple of the right one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad.data.tables import is_sparse
from jaxgrad.logistic.objective import Penalty
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.sample import is_whole, usual_size
from jaxgrad.runtime import backend

# The Hessian of this many coefficients takes 512 MB, and a factorisation several seconds.
MOST_DENSE = 8192

# A Hessian of all the rows that takes so few operations is worth having at every step.
_SMALL_FLOPS = 1e8
# But a start from a sample is quicker once the rows would fill this many. Without a penalty the
# time is spent all the same, as every digit of such a fit is printed and compared.
_SMALL_SAMPLES = 3
# Any pass costs as much as reading this many bytes more.
_PASS_OVERHEAD = 4e6
# A stored cell of a sparse matrix costs as much as this many dense bytes in a pass, or dense cells
# in each factor of an outer product.
_SPARSE_BYTES, _SPARSE_CELLS = 40, 7
# No attempt gets fewer steps, and the diagonal is tried only if a Hessian costs more passes.
# With no ridge it takes many more.
_LEAST_STEPS, _DIAGONAL_PASSES, _LASSO_PASSES = 14, 6, 200
# Newton's method takes about this many Hessians, and a sample's rough fit half as many.
_HESSIANS = 6
# Each further sample has this many times the rows: few attempts, none much larger than it need be.
_GROWTH = 8
# The last attempt follows a stall, so it seldom succeeds late.
_LAST_STEPS = 200
# Each output after the first adds this share to the cost of a pass.
_OUTPUT_SHARE = 0.25


class Stage(NamedTuple):
    dense: bool  # The whole Hessian, or the columns' moments.
    rows: int  # Of the sample that it comes from.
    steps: float
    precise: bool  # Whether passes are in float64, whatever the type of the data.
    renewed: bool = False  # Whether every pass measures the curvature anew.
    polish: bool = False
    afresh: bool = False  # Whether it starts from zero, and not where the last attempt ended.


def refuse_too_many(problem: LogisticProblem) -> None:
    """Refuse more coefficients than an unpenalised fit can prove, or than the rows determine."""
    if (size := problem.shape[0] * problem.shape[1]) > MOST_DENSE:
        raise ValueError(
            f"alpha is 0, but the model has {size:,} coefficients, and without a penalty the limit "
            f"is {MOST_DENSE:,}. Use alpha > 0, or fewer columns."
        )
    if is_underdetermined(problem):
        raise ValueError(
            f"alpha is 0, but the model has more coefficients ({_free(problem):,}) than rows "
            f"({_rows(problem):,}), so the rows cannot determine them. Use alpha > 0, or fewer "
            "columns."
        )


def is_underdetermined(problem: LogisticProblem) -> bool:
    """Whether there are more free coefficients than rows: separation, unless they are redundant."""
    # Weights count as rows, as a table of counts may be coded with redundant columns. Heavy weights
    # add no rank, though, so they get that benefit of the doubt only while the Hessian is cheap.
    counted = problem.total_weight if _free(problem) ** 3 <= _SMALL_FLOPS else 0
    return _free(problem) > counted and _free(problem) > _rows(problem)


def _free(problem: LogisticProblem) -> int:
    return (problem.classes - 1) * (problem.X.shape[1] + int(problem.design.constant))


def _rows(problem: LogisticProblem) -> int:
    return problem.count if problem.weights is None else int(np.count_nonzero(problem.weights))


def plans(problem: LogisticProblem, penalty: Penalty) -> Iterator[Stage]:
    """Yield ever costlier and surer attempts."""
    for plan in _by_cost(problem, penalty):
        yield plan
    # From elsewhere, a wild cell is a kink that no search can cross.
    yield plan._replace(afresh=True)
    if plan.dense and penalty.l2[0]:
        # Products with the rows resolve flatter directions than any matrix made of them.
        yield plan._replace(dense=False, polish=False, steps=_LAST_STEPS)


def _by_cost(problem: LogisticProblem, penalty: Penalty) -> Iterator[Stage]:
    X, count, (outputs, width) = problem.X, problem.count, problem.shape
    size, nbytes = outputs * width, _SPARSE_BYTES * X.nnz if is_sparse(X) else X.nbytes
    nbytes *= 1 + _OUTPUT_SHARE * (outputs - 1)
    one_pass = (nbytes + _PASS_OVERHEAD) * backend.tuning().flops_per_byte
    filled = min(_SPARSE_CELLS * X.nnz / count + 1, width) if is_sparse(X) else width

    def flops(rows: int) -> float:
        rows = count if is_whole(problem, rows) else rows
        return rows * outputs * (outputs + 1) * filled**2 + size**3

    rows = usual_size(problem, size)
    is_small = count <= _SMALL_SAMPLES * rows or not penalty.bounds_the_fit
    if is_small and flops(count) <= _SMALL_FLOPS:
        yield Stage(True, count, np.inf, precise=True, renewed=True, polish=True)
        return
    setup = flops(rows) * _HESSIANS / (1 if is_whole(problem, rows) else 2) / one_pass
    worth = _DIAGONAL_PASSES if penalty.l2[0] else _LASSO_PASSES
    if size > MOST_DENSE or (penalty.bounds_the_fit and setup > worth):
        # Most columns of a sparse matrix are missing from any small sample.
        few = count if is_sparse(X) else usual_size(problem, width if outputs > 1 else 0)
        yield Stage(False, few, max(setup / 2, _LEAST_STEPS), False, renewed=is_sparse(X))
    if size > MOST_DENSE:
        yield Stage(False, count, np.inf, precise=True, renewed=True)
        return
    precise = False
    while not is_whole(problem, rows):
        yield Stage(True, rows, max(2 * flops(_GROWTH * rows) / one_pass, _LEAST_STEPS), precise)
        rows, precise = _GROWTH * rows, True
    yield Stage(True, count, np.inf, precise=True, renewed=True)
