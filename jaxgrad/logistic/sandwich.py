"""The middle of the sandwich covariance H⁻¹ M H⁻¹, for robust and clustered standard errors.

A row x of weight s has the score u = (onehot(y) - p) ⊗ x, and counts as s rows. With n = Σ s,
k free coefficients and G groups,

    HC0        M = Σ s uuᵀ
    HC1        M = Σ s uuᵀ  n / (n - k)
    cluster    M = Σ UUᵀ  G / (G - 1)  (n - 1) / (n - k),    U = Σ s u over a group.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from jaxgrad.data.blocks import Matrix, add_up
from jaxgrad.data.sources import Source
from jaxgrad.data.validation import refuse_missing
from jaxgrad.logistic import working_set
from jaxgrad.logistic.basis import Basis
from jaxgrad.logistic.working_set import Rows, dense
from jaxgrad.runtime import memory

COV_TYPES = "nonrobust", "HC0", "HC1", "cluster"


def middle(basis: Basis, x: np.ndarray, cov_type: str, groups: np.ndarray | None) -> np.ndarray:
    """Return M over the free coefficients. `groups` come from `number_groups`."""
    problem, size = basis.problem, len(basis.slots)
    shares, weight = problem.source.shares, problem.total_weight
    if cov_type != "HC0" and weight <= size:
        raise ValueError(
            f"cov_type={cov_type!r} needs more rows than the {size} coefficients, but there are "
            f"{weight:g}, as sample_weight counts them. Scale the weights up, or use 'HC0'."
        )

    def scores(power: float) -> Iterator[tuple[Rows, Matrix]]:
        for rows in working_set.slabs(problem):
            errors = -rows.probabilities(problem, x)
            errors[np.arange(len(errors)), rows.labels] += 1
            factors = errors[:, 1:] * rows.weights[:, None] ** power
            yield rows, working_set.row_kronecker(factors, rows.cells[:, basis.kept])

    if groups is None:
        own = shares.agreed(
            lambda: sum((dense(u.T @ u) for _, u in scores(0.5)), np.zeros((size, size)))
        )
        return shares.sum(own) * (weight / (weight - size) if cov_type == "HC1" else 1)

    count, is_sparse = max(shares.gather(int(groups.max(initial=0)))) + 1, problem.source.is_sparse

    def by_group() -> Matrix:
        if not is_sparse:
            memory.check_fits(
                8 * count * size,
                f"groups has {count:,} values, whose scores",
                "Merge some groups, or use fewer columns.",
            )
        totals = (sparse.csr_array if is_sparse else np.zeros)((count, size))
        for rows, u in scores(1):
            own, columns = groups[rows.numbers - shares.before], np.arange(u.shape[0])
            present, places = (np.arange(count), own) if is_sparse else np.unique_inverse(own)
            members = sparse.csr_array(
                (np.ones(len(own)), (places, columns)), (len(present), len(own))
            )
            if is_sparse:
                totals += members @ u
            else:
                totals[present] += members @ u
        return totals

    totals = shares.agreed(by_group)
    totals = add_up(shares.gather(totals)) if is_sparse else shares.sum(totals)
    return dense(totals.T @ totals) * (count / (count - 1) * (weight - 1) / (weight - size))


def number_groups(groups: np.ndarray, source: Source) -> np.ndarray:
    """Return each row's group as a number from 0, alike on every process. Weightless rows get 0."""
    shares, weights = source.shares, source.targets[1]
    used = np.ones(len(groups), bool) if weights is None else weights > 0

    def distinct() -> tuple[np.ndarray, np.ndarray]:
        refuse_missing("groups", groups)
        try:
            return np.unique(groups[used], return_inverse=True)
        except TypeError:
            raise TypeError(
                "groups mixes text with other values. Convert it to one type."
            ) from None

    own, places = shares.agreed(distinct)
    every = np.unique(np.concatenate(shares.gather(own))) if shares.is_joint else own
    if len(every) < 2:
        raise ValueError("groups has only one value. Pass two or more groups, and better dozens.")
    numbers = np.zeros(len(groups), int)
    numbers[used] = np.searchsorted(every, own)[places] if shares.is_joint else places
    return numbers
