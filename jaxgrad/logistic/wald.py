"""Wald standard errors, tests and intervals for an unpenalised fit.

The covariance of the coefficients is the inverse of the observed information H, the Hessian of the
summed loss, or a sandwich around it. H is inverted over the directions that the data determine,
so that collinear or separating columns spoil only their own errors.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxgrad.data.encoding import Encoding
from jaxgrad.logistic import sandwich
from jaxgrad.logistic.basis import Basis
from jaxgrad.logistic.culprits import find_culprits
from jaxgrad.logistic.inference import FitRecord, Summary
from jaxgrad.logistic.inputs import coefficient_names
from jaxgrad.logistic.likelihood import hessian_terms
from jaxgrad.logistic.objective import PenalisedLoss, evaluate
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.separation import find_separation
from jaxgrad.logistic.solvers.firth import FirthLoss
from jaxgrad.logistic.working_set import typical_sizes

# Coefficients this far from the optimum, in nats and as a share, were not fitted to these rows.
_STALE_NATS, _STALE_SHARE = 0.5, 1e-7
# At a unit diagonal, an eigenvalue of H needs this much for each coefficient to have two digits.
_FIRM = 1e-13
# A coefficient has no error if it has this share of a direction that is flatter than that.
_FLAT_SHARE = 1e-6
_MOST_NAMED = 20


class Request(NamedTuple):
    """The checked options of `summary`."""

    cov_type: str
    groups: np.ndarray | None  # From `sandwich.number_groups`.
    level: float
    firth: bool


def summarise(
    problem: LogisticProblem,
    coefs: np.ndarray,
    encoding: Encoding | None,
    classes: np.ndarray,
    request: Request,
) -> tuple[Summary, list[str]]:
    """Return the table, and what to warn of. `coefs` are the user's, with the intercepts last."""
    basis = Basis.of(problem)
    x, slots = basis.inward(problem.centred(coefs[:, :-1], coefs[:, -1])), basis.slots
    design = basis.problem.design.in_float64()
    if request.firth:
        _, grad, loss, hessian = FirthLoss(design, basis.kept).at(x)
    else:
        _, grad, loss, hessian = evaluate(PenalisedLoss(design, np.zeros_like(x), hessian_terms), x)
    if not np.isfinite(hessian).all():
        raise FloatingPointError
    hessian = hessian[np.ix_(slots, slots)]
    separation = None if request.firth else find_separation(basis, x)
    finite = np.arange(len(slots))
    if separation:
        # Hold one coefficient for each direction to infinity. No finite estimate depends on which.
        span = separation.span * np.tile(_sizes(basis), len(classes) - 1)
        finite = linalg.qr(span, mode="r", pivoting=True)[1][len(span) :]
    root, flat = _inverse_root(hessian, finite)
    if not np.square(root @ grad[slots]).sum() / 2 <= max(_STALE_NATS, _STALE_SHARE * loss):
        raise ValueError(
            "The coefficients are not at the optimum for X and y, so their errors would be wrong. "
            "Pass the rows and weights that were fitted, and fit with solver='auto'."
        )

    width, columns = design.width, coefficient_names(encoding, design.width - 1)
    free = np.ones(width - 1) if problem.design.free is None else problem.design.free
    shown = (np.flatnonzero(np.append(design.constant, free)) - 1) % width
    names = [[*columns, "intercept"][j] for j in shown]
    if len(classes) > 2:
        names = [f"{label}: {name}" for label in classes[1:] for name in names]

    def uncentred(directions: np.ndarray) -> np.ndarray:
        """Return (any, classes after the first, width) with a column for each name."""
        directions[..., -1] -= directions[..., :-1] @ problem.design.center
        return directions[..., shown].reshape(len(directions), len(names))

    def for_user(directions: np.ndarray) -> np.ndarray:
        return uncentred(basis.rotation.outward(basis.widened(directions)))

    spread = for_user(root)
    cov = spread.T @ spread
    # A unit of margin in every row, or in the rounding of a direction, can move it by this much.
    reach = np.sqrt(cov.diagonal() * problem.total_weight)
    if request.cov_type != "nonrobust":
        middle = sandwich.middle(basis, x, request.cov_type, request.groups)
        cov = spread.T @ (root @ middle @ root.T) @ spread

    null = np.kron(np.eye(len(classes) - 1), basis.dependence.null)
    null = uncentred(null.reshape(len(null), len(classes) - 1, width))
    flat = for_user(flat) * np.sqrt(problem.total_weight) / _FLAT_SHARE
    loose, notes = (abs(np.vstack([null, flat])) > reach).any(axis=0), []
    if loose.any():
        notes.append(
            f"The columns {_listed(np.array(names, object)[loose].tolist())} are collinear or "
            "constant, so they have no standard errors. Drop or merge some of them."
        )
    if separation:
        loose |= (abs(for_user(separation.span)) > reach).any(axis=0)
        suspects = shown[loose.reshape(-1, len(shown)).any(axis=0) & (shown < width - 1)]
        culprits = find_culprits(problem, basis, separation, suspects, columns, encoding)
        notes.append(
            f"There is separation: {_listed(culprits)} predict some rows perfectly, so the "
            "coefficients whose errors are NaN have no finite estimates. Drop or merge those "
            f"columns or levels, or fit with {'firth=True or ' * (len(classes) == 2)}alpha > 0."
        )
    cov = np.where(loose | loose[:, None], np.nan, (cov + cov.T) / 2)
    coef = (coefs if len(coefs) == 1 else coefs[1:] - coefs[0])[:, shown].ravel()
    fit = FitRecord(
        cov=cov,
        rank=len(slots),
        weight=problem.total_weight,
        classes=classes.tolist(),
        firth=request.firth,
    )
    std_err, rows = np.sqrt(cov.diagonal().clip(min=0)), problem.weighted_rows
    table = Summary(names, coef, std_err, -float(loss), rows, request.level, request.cov_type, fit)
    return table, notes


def _inverse_root(hessian: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return R, where RᵀR inverts `hessian` over the `chosen`, and the flat directions."""
    block = hessian[np.ix_(chosen, chosen)]
    scale = np.where(block.diagonal() > 0, block.diagonal(), 1) ** -0.5
    values, vectors = np.linalg.eigh(block * scale * scale[:, None])
    directions, firm = np.zeros((len(chosen), len(hessian))), values > _FIRM * len(chosen)
    directions[:, chosen] = vectors.T * scale
    return directions[firm] / np.sqrt(values[firm, None]), directions[~firm]


def _sizes(basis: Basis) -> np.ndarray:
    return typical_sizes(basis.rows.cells)[basis.kept]


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(map(repr, names[:_MOST_NAMED])) + f" and {more:,} more" * (more > 0)
