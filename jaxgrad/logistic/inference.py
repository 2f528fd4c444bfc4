"""Wald standard errors, tests and intervals for an unpenalised fit.

The covariance of the coefficients is the inverse of the observed information, the Hessian of the
summed loss. It is inverted by eigenvalues, so that collinear columns spoil only their own errors.
"""

import dataclasses
import math

import numpy as np

from jaxgrad.logistic.likelihood import hessian_terms
from jaxgrad.logistic.objective import PenalisedLoss, evaluate
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.auto import AutoSolver

_Z_95 = 1.959963984540054
# A coefficient is named if it has this share of a flat direction, or of one to infinity.
_COLLINEAR_SHARE, _SEPARATING_SHARE = 1e-6, 0.03
# Coefficients this far from the optimum, in nats and as a share, were not fitted to these rows.
_STALE_NATS, _STALE_SHARE = 0.5, 1e-7
# An error bar needs this many times the least curvature that a fit can see: two good digits.
_FIRM = 100
# A fit that is at its optimum needs no steps, and a separated one shows it within these.
_SEPARATION_STEPS = 100


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table of coefficients, the intercept first. It prints as one.

    With more than two classes each class after the first has its rows, as log-odds against the
    first. A coefficient that the data cannot determine has NaN for all that follows from its error.
    """

    names: list[str]
    coef: np.ndarray
    std_err: np.ndarray
    log_likelihood: float  # Summed over the rows.
    rows: int

    @property
    def z(self) -> np.ndarray:
        """Each coefficient over its standard error."""
        return self.coef / self.std_err

    @property
    def p_value(self) -> np.ndarray:
        """Two-sided, from the normal distribution."""
        return np.array([math.erfc(abs(z) / math.sqrt(2)) for z in self.z])

    @property
    def ci(self) -> np.ndarray:
        """The 95% confidence intervals, shaped (coefficients, 2)."""
        return self.coef[:, None] + np.outer(self.std_err, [-_Z_95, _Z_95])

    def __repr__(self) -> str:
        width = max(map(len, self.names))
        titles = ["coef", "std err", "z", "p", "2.5%", "97.5%"]
        columns = np.column_stack([self.coef, self.std_err, self.z, self.p_value, self.ci])
        lines = [" " * width + "".join(f"{title:>12}" for title in titles)]
        for name, row in zip(self.names, columns, strict=True):
            lines.append(f"{name:<{width}}" + "".join(f"{value:>12.4g}" for value in row))
        return "\n".join([*lines, f"{self.rows:,} rows, log-likelihood {self.log_likelihood:.4f}"])


def summarise(
    problem: LogisticProblem, x: np.ndarray, columns: list[str], classes: np.ndarray
) -> tuple[Summary, list[str]]:
    """Return the table for the coefficients `x`, and what the user must be warned of."""
    outputs, width = problem.shape
    objective = PenalisedLoss(problem.design.in_float64(), np.zeros(len(x)), hessian_terms)
    _, grad, loss, hessian = evaluate(objective, x)
    if not np.isfinite(hessian).all():
        raise FloatingPointError

    # The first of several classes is held at zero. `to_user` undoes the centring.
    first, slots = int(outputs > 1), np.arange(len(x)).reshape(outputs, width)
    order = np.roll(np.arange(width), 1)[0 if problem.design.constant else 1 :]
    kept = slots[first:, order].ravel()
    uncentre = np.eye(width)
    uncentre[-1, :-1] = -problem.design.center
    to_user = np.kron(np.eye(outputs - first), uncentre[np.ix_(order, order)])
    coef = to_user @ (x[kept] - first * x[kept % width])
    names = [[*columns, "intercept"][j] for j in order]
    if first:
        names = [f"{label}: {name}" for label in classes[1:] for name in names]

    solver, hessian = AutoSolver(problem), hessian[np.ix_(kept, kept)]
    scale = np.where(np.diagonal(hessian) > 0, np.diagonal(hessian), 1) ** -0.5
    values, vectors = np.linalg.eigh(hessian * np.outer(scale, scale))
    firm = values > _FIRM * solver.test.floor
    directions = to_user @ (scale[:, None] * vectors)
    root = directions[:, firm] / np.sqrt(values[firm])
    std_err = np.linalg.norm(root, axis=1)
    whitened = (scale * grad[kept]) @ vectors[:, firm] / np.sqrt(values[firm])
    lengths = np.linalg.norm(directions, axis=1)
    loose = np.linalg.norm(directions[:, ~firm], axis=1) > _COLLINEAR_SHARE * lengths

    notes = []
    if loose.any():
        notes.append(
            f"The columns {_listed(names, loose)} are collinear or constant, so they have no "
            "standard errors. Drop or merge some of them."
        )
    if whitened @ whitened / 2 > max(_STALE_NATS, _STALE_SHARE * loss):
        raise ValueError(
            "The coefficients are not at the optimum for X and y, so their errors would be wrong. "
            "Pass the rows and weights that were fitted, and fit with solver='auto'."
        )
    if solver.solve(problem.penalty(0, 0), x, _SEPARATION_STEPS).separated:
        # Newton's step stays long along the way to infinity, and is nothing elsewhere.
        step = np.abs(root @ whitened) / std_err.clip(min=1e-300)
        apart = step > _SEPARATING_SHARE * step.max()
        loose |= apart
        notes.append(
            f"There is separation: {_listed(names, apart)} predict some rows perfectly, so they "
            "have no finite estimates. Drop or merge those columns, or fit with alpha > 0."
        )
    std_err = np.where(loose, np.nan, std_err)
    return Summary(names, coef, std_err, -float(loss), problem.weighted_rows), notes


def _listed(names: list[str], chosen: np.ndarray) -> str:
    return ", ".join(repr(name) for name, is_in in zip(names, chosen, strict=True) if is_in)
