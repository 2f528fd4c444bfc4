"""A well-conditioned basis for the columns, in which a Hessian keeps its digits.

Redundant columns are left out. Those that are nearly collinear, such as a start and an end time,
are rotated by Stewart's QLP decomposition: with Z those columns of some rows,

    Z Π = Q R,    Rᵀ = P Lᵀ,    so that    Z Π P = Q L,

whose columns are nearly orthogonal, whatever their sizes. A rotation changes no ridge penalty.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from jaxgrad.data.blocks import Matrix
from jaxgrad.data.sources import Source
from jaxgrad.logistic import collinearity, working_set
from jaxgrad.logistic.problem import LogisticProblem, prepare
from jaxgrad.logistic.working_set import Rows
from jaxgrad.runtime import backend

# At a unit diagonal, the least eigenvalue of a Hessian that the solver resolves at any size.
_RESOLVED = 1e-10
# Rotating costs each row the square of this many columns, on every pass.
_MOST_ROTATED = 512


class Rotation(NamedTuple):
    """A problem with some columns rotated. Its methods keep the shape of the coefficients."""

    problem: LogisticProblem
    columns: np.ndarray = np.zeros(0, int)
    matrix: np.ndarray = np.zeros((0, 0))  # Π P.

    def inward(self, x: np.ndarray) -> np.ndarray:
        """Return the original problem's coefficients as those of this one."""
        if not len(self.columns):
            return x
        coefs = x.reshape(-1, self.problem.shape[1]).copy()
        coefs[:, self.columns] = coefs[:, self.columns] @ self.matrix
        coefs[:, -1] += coefs[:, :-1] @ self.problem.design.center
        return coefs.reshape(x.shape)

    def outward(self, x: np.ndarray) -> np.ndarray:
        """Return this problem's coefficients as those of the original."""
        if not len(self.columns):
            return x
        coefs = x.reshape(-1, self.problem.shape[1]).copy()
        coefs[:, -1] -= coefs[:, :-1] @ self.problem.design.center
        coefs[:, self.columns] = coefs[:, self.columns] @ self.matrix.T
        return coefs.reshape(x.shape)


class Basis(NamedTuple):
    """Independent and well-conditioned columns that make the same unpenalised model."""

    problem: LogisticProblem  # Its passes return zeros for the columns that are not kept.
    kept: np.ndarray  # The intercept's place is among them, if there is one.
    rows: Rows  # Of `problem`. They span all of its rows.
    rotation: Rotation
    dependence: collinearity.Dependence  # Of the original columns.
    sizes: np.ndarray  # Their typical sizes.

    @classmethod
    def of(cls, problem: LogisticProblem) -> "Basis":
        """Examine the columns of `problem`."""
        found, rows = collinearity.examine(problem)
        sizes = working_set.typical_sizes(rows.cells)
        is_kept = np.ones(len(sizes), bool)
        is_kept[found.redundant] = False
        is_faint = is_kept & (found.closeness < collinearity.FAINT)
        rotation = rotate(problem, np.flatnonzero(is_faint[:-1]), rows)
        if rotation.problem is not problem:
            problem, rows = rotation.problem, working_set.take(rotation.problem, rows.numbers)
        if not is_kept[:-1].all():
            design = problem.design._replace(free=is_kept[:-1])
            problem = dataclasses.replace(problem, design=design)
        return cls(problem, np.flatnonzero(is_kept), rows, rotation, found, sizes)

    @property
    def slots(self) -> np.ndarray:
        """The places in `x` of the free coefficients: those kept, of all classes but the first."""
        outputs, width = self.problem.shape
        return (np.arange(int(outputs > 1), outputs)[:, None] * width + self.kept).ravel()

    def against_first(self, x: np.ndarray) -> np.ndarray:
        """Return the free coefficients that give the same probabilities as `x`."""
        coefs = x.reshape(self.problem.shape)
        return (coefs - (len(coefs) > 1) * coefs[0]).ravel()[self.slots]

    def widened(self, free: np.ndarray) -> np.ndarray:
        """Return rows of free coefficients as (rows, classes after the first, width)."""
        coefs = np.zeros((len(free), self.problem.classes - 1, self.problem.shape[1]))
        coefs[..., self.kept] = free.reshape(*coefs.shape[:2], len(self.kept))
        return coefs

    def inward(self, x: np.ndarray) -> np.ndarray:
        """Return the original problem's `x` in this basis."""
        null, redundant, _ = self.dependence
        coefs = x.reshape(self.problem.shape)
        coefs = coefs - coefs[:, redundant] / null[:, redundant].diagonal() @ null
        coefs[:, redundant] = 0
        return self.rotation.inward(coefs).ravel()

    def outward(self, x: np.ndarray) -> np.ndarray:
        """Return `x` for the original problem. Collinear columns share their effect evenly."""
        coefs, null = self.rotation.outward(x.reshape(self.problem.shape)), self.dependence.null
        null = null[np.count_nonzero(null, axis=1) > 1]
        if len(null):
            null = null / abs(null * self.sizes).max(axis=1, keepdims=True)
            shared = np.linalg.lstsq((null * self.sizes)[:, :-1].T, (coefs * self.sizes)[:, :-1].T)
            coefs = coefs - shared[0].T @ null
        return coefs.ravel()


def unresolved(problem: LogisticProblem, least_size: float, ridge: float) -> np.ndarray:
    """Return the columns over `least_size`, if their Hessian with a `ridge` has too few digits.

    It costs next to nothing otherwise, as a few rows then show that they are far from collinear.
    """
    probe = problem.probe - problem.design.center.astype(float)
    large = np.flatnonzero(abs(probe).max(axis=0) > least_size)

    def is_resolved(cells: np.ndarray) -> bool:
        Z = _without_outliers(np.c_[cells, np.full(len(cells), problem.design.constant)])
        hessian = Z.T @ Z / len(Z) + ridge / problem.total_weight * np.eye(len(large))
        scale = hessian.diagonal() ** -0.5
        return np.linalg.eigvalsh(np.nan_to_num(hessian * scale * scale[:, None]))[0] > _RESOLVED

    if not 2 <= len(large) <= _MOST_ROTATED or is_resolved(probe[:, large]):
        return large[:0]
    cells = working_set.dense(working_set.sample(problem).cells[:, large])
    return large[:0] if is_resolved(cells) else large


def rotate(problem: LogisticProblem, columns: np.ndarray, rows: Rows | None = None) -> Rotation:
    """Make these columns nearly orthogonal on `rows`. A large table is rotated as it is read."""
    if len(columns) < 2:
        return Rotation(problem)
    source, design, rows = problem.source, problem.design, rows or working_set.sample(problem)
    Z = _without_outliers(working_set.dense(rows.cells[:, [*columns, -1]]))
    R, order = linalg.qr(Z, mode="r", pivoting=True)
    matrix = linalg.qr(R[: len(columns)].T)[0][np.argsort(order)]

    others = np.setdiff1d(np.arange(source.width), columns)
    places = np.argsort(np.append(columns, others))

    def read() -> Iterator[Matrix]:
        for slab in source.slabs(source.slab_rows):
            cells = working_set.centred(problem, slab)
            turned = cells[:, columns] @ matrix
            if source.is_sparse:
                yield sparse.hstack([sparse.csr_array(turned), cells[:, others]], "csr")[:, places]
            else:
                cells[:, columns] = turned
                yield cells[:, :-1]

    nnz = source.nnz and source.nnz + source.count * len(columns)
    rotated = Source(read, source.shares, source.width, np.dtype(float), nnz, source.targets)
    if rotated.nbytes <= backend.KEPT_BYTES:
        rotated = dataclasses.replace(rotated, pieces=[rotated.stacked()])
    offset = None if design.fixed is None else int(design.fixed[:-1].argmax())
    new = prepare(rotated, problem.classes, intercept=bool(design.constant), offset=offset)
    new = dataclasses.replace(new, design=new.design._replace(fixed=design.fixed))
    return Rotation(new, columns, matrix)


def _without_outliers(cells: np.ndarray) -> np.ndarray:
    """Return the columns before the constant, centred, with no row longer than the median."""
    lengths = working_set.lengths(cells, working_set.typical_sizes(cells))
    shrink, Z = np.minimum(np.median(lengths) / lengths, 1), cells[:, :-1]
    return (Z - cells[0, -1] * (shrink**2 @ Z) / (shrink @ shrink)) * shrink[:, None]
