"""Proximal Newton on a working set, for an L1 penalty.

With g the pseudo-gradient and H the Hessian, ridge included, a step d minimises

    q(d) = gᵀd + dᵀHd / 2

within the orthant of the current point, where the L1 term is linear. `orthant_step` does that by
an active-set method. `ProximalNewton` moves only a working set: the coefficients that are not zero,
and as many again of those whose optimality condition fails most. It copies their columns, and
solves by conjugate gradients, so a step costs in proportion to the entries of those columns.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxgrad.data.blocks import Matrix
from jaxgrad.logistic.likelihood import curvature_times, probabilities
from jaxgrad.logistic.objective import Penalty, centre_over_classes
from jaxgrad.logistic.passes import Design, squares
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.optimize.linalg import cg_start, cg_step
from jaxgrad.optimize.methods.descent import Move
from jaxgrad.optimize.region import orthant
from jaxgrad.optimize.stepper import Point

Product = Callable[[np.ndarray], np.ndarray]
# (residual, free, leaves) -> a step that lowers q over the `free` coordinates, and whether it is
# their minimum. It may end early, once `leaves(step)` says that it has left the orthant.
SolveFace = Callable[
    [np.ndarray, np.ndarray, Callable[[np.ndarray], bool]], tuple[np.ndarray, bool]
]

# A step that is cut short after so many rounds is still downhill.
_MOST_ROUNDS = 64
# A round halves its step up to this many times. A longer step pins more coordinates at once.
_HALVINGS = 6
# The working set takes at least this many new coefficients, if so many fail their condition.
_LEAST_NEW = 512
# The forcing term: a step reduces its squared residual to this share.
_FORCING = 0.01
# Conjugate gradients look for an edge after each so many products. Beyond one they would go on to
# fit nearly equal columns against each other, with steps that the projection ruins.
_BURST, _MOST_PRODUCTS = 5, 500
# H is formed if that takes at most this many operations for each entry of its columns. With three
# times as many, a sparse fit of tf-idf rows takes three times as long.
_SPARSE_GRAM, _DENSE_GRAM = 10, 1000
# A dense H is summed over blocks of this many rows.
_GRAM_ROWS = 1024


def sides(x: Any, pseudo_grad: Any, l1: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sign that each coordinate must keep, or 0, and whether it may move."""
    side = np.where(l1 > 0, orthant(x, pseudo_grad), 0)
    return side, (l1 == 0) | (side != 0)


def orthant_step(
    times: Product,
    solve: SolveFace,
    x: np.ndarray,
    grad: np.ndarray,
    side: np.ndarray,
    free: np.ndarray,
) -> np.ndarray:
    """The active-set method: solve for the free coordinates, and pin those that reach zero.

    At the minimum over the free ones, it releases those whose multiplier has the wrong sign.
    `side` and `free` are those of `sides`.
    """
    step, slope = np.zeros_like(x), grad

    def leaves(move: np.ndarray) -> bool:
        return bool(((x + step + move) * side).min() < 0)

    for _ in range(_MOST_ROUNDS):
        newton, is_least = solve(-slope, free, leaves)
        room = np.where(newton * side < 0, -(x + step) / newton, np.inf)
        # Up to the first edge, any length gains.
        shortest = min(room.min(), 1)
        for halvings in range(_HALVINGS + 1):
            length = max(0.5**halvings, shortest) if halvings < _HALVINGS else shortest
            pinned = room <= length
            following = np.where(pinned, -x, step + length * newton)
            change = times(following - step)
            if length == shortest or (slope + change / 2) @ (following - step) < 0:
                break
        step, slope = following, slope + change
        if pinned.any():
            free = free & ~pinned
        elif is_least and (released := ~free & (slope * side < 0)).any():
            free = free | released
        else:
            break
    return step


class Columns:
    """A table in the host's memory, from which a few columns are quick to take."""

    def __init__(self, problem: LogisticProblem) -> None:
        self.source = problem.source

    @functools.cached_property
    def _table(self) -> Matrix:
        return self.source.whole.tocsc() if self.source.is_sparse else self.source.whole

    def take(self, chosen: np.ndarray, center: np.ndarray) -> Matrix:
        """Return the `chosen` columns as a pass sees them: centred, in the type of `center`."""
        if self.source.is_sparse:
            return self._table[:, chosen]
        table = self._table
        # `take` is the quicker, but it would first copy a table in any other order.
        cells = table.take(chosen, axis=1) if table.flags.c_contiguous else table[:, chosen]
        cells = np.asarray(cells, center.dtype)
        cells -= center[chosen]
        return cells


class WorkingSet:
    """The Hessian at `x` by the coefficients in `mask`, which is shaped (outputs, columns + 1).

    Its coordinates are those of `Preconditioner`: each output's columns are centred on their means
    under its curvature. So its diagonal is a good preconditioner, whatever the columns' means.
    """

    def __init__(
        self, columns: Columns, design: Design, l2: np.ndarray, x: np.ndarray, mask: np.ndarray
    ) -> None:
        coefs = x.reshape(mask.shape) + (0 if design.fixed is None else design.fixed)
        chosen = np.flatnonzero((mask | (coefs != 0))[:, :-1].any(axis=0))
        self.constant, dtype = design.constant, design.center.dtype
        self.cells = cells = columns.take(chosen, design.center)
        self.transposed = cells.T
        self.places, self.mask = np.flatnonzero(mask), mask[:, np.append(chosen, -1)]
        labels: Any = columns.source.targets[0]
        weights = columns.source.targets[1]
        self.weights = np.asarray(1 if weights is None else weights, dtype)
        margins: Any = self._margins(coefs[:, np.append(chosen, -1)])
        self.p: Any = probabilities(margins, labels)
        own = self.weights * self.p * (1 - self.p)
        edge = self._sums(own)
        total = edge[:, -1:] * self.constant
        self.means = edge / np.where(total > 0, total, np.inf)
        self.means[:, -1] = 0
        self.l2, self.edge = l2[self.places], edge * (self.means != 0)
        self.gram = self._sparse_gram(own, total) if sparse.issparse(cells) else self._gram(own)
        if isinstance(self.gram, np.ndarray):
            self.diagonal = self.gram.diagonal()
        elif self.gram is None:
            diagonal = np.column_stack([own @ squares(cells), total]) - self.edge * self.means
            self.diagonal = diagonal[self.mask] + self.l2
        else:
            self.diagonal = self.gram.diagonal() - self.edge[0] * self.means[0]
        if self.gram is not None:
            self.cells = self.transposed = None

    def times(self, vector: np.ndarray) -> np.ndarray:
        """Return H `vector`."""
        if isinstance(self.gram, np.ndarray):
            return self.gram @ vector
        if self.gram is not None:
            return self.gram @ vector - self.edge[0] * (self.means[0] @ vector)
        along: Any = self._margins(self.uncentred(vector))
        sums = self._sums(np.asarray(curvature_times(self.p, along)) * self.weights)
        return (sums - self.means * sums[:, -1:])[self.mask] + self.l2 * vector

    def centred(self, grad: np.ndarray) -> np.ndarray:
        """Return the entries of a whole gradient in these coordinates."""
        table = np.zeros(self.mask.shape)
        table[self.mask] = grad[self.places]
        return (table - self.means * table[:, -1:])[self.mask]

    def uncentred(self, step: np.ndarray) -> np.ndarray:
        """Return a step in these coordinates as coefficients of the chosen columns."""
        table = np.zeros(self.mask.shape)
        table[self.mask] = step
        table[:, -1] -= np.vecdot(self.means, table)
        return table

    def _margins(self, coefs: np.ndarray) -> np.ndarray:
        coefs = coefs.astype(self.weights.dtype)
        return (self.cells @ coefs[:, :-1].T).T + coefs[:, -1:] * float(self.constant)

    def _sums(self, factors: np.ndarray) -> np.ndarray:
        sums = (self.transposed @ factors.T).T, factors.sum(axis=1, dtype=float) * self.constant
        return np.column_stack(sums)

    def _gram(self, own: np.ndarray) -> np.ndarray | None:
        """Return H of dense cells, unless they multiply quicker. `own` is s p (1 - p)."""
        if len(self.places) > _DENSE_GRAM:
            return None
        (outputs, columns), gram = np.nonzero(self.mask), np.diag(self.l2)
        spans = [slice(*pair) for pair in itertools.pairwise([0, *self.mask.sum(axis=1).cumsum()])]
        means = (self.means[self.mask] * self.constant).astype(own.dtype)[:, None]
        roots, shared = np.sqrt(own), self.p * np.sqrt(self.weights)
        for start in range(0, own.shape[1], _GRAM_ROWS):
            rows = slice(start, start + _GRAM_ROWS)
            cells = self.transposed[:, rows]
            Z = np.vstack([cells, np.full(cells.shape[1], self.constant, own.dtype)])[columns]
            Z -= means
            # Two outputs meet with the curvature -p p', and each meets itself with p (1 - p).
            part = -_outer(Z * shared[outputs, rows]) if len(own) > 1 else np.empty_like(gram)
            for span, root in zip(spans, roots[:, rows], strict=True):
                part[span, span] = _outer(Z[span] * root)
            gram += part
        return gram

    def _sparse_gram(self, own: np.ndarray, total: np.ndarray) -> Matrix | None:
        """Return H of one output before its centring, unless the cells multiply quicker."""
        cells, (count, width) = self.cells, self.cells.shape
        if len(own) > 1 or not self.mask.all():
            return None
        if np.square(np.bincount(cells.indices)).sum() > _SPARSE_GRAM * cells.nnz:
            return None
        diagonal = self.l2 + np.append(np.zeros(width), total)
        entries = cells.data * np.sqrt(own[0])[cells.indices]
        starts = np.append(cells.indptr, cells.indptr[-1:])  # With an empty column at the end.
        scaled = sparse.csc_array((entries, cells.indices, starts), (count, width + 1))
        return scaled.T @ scaled + sparse.diags_array(diagonal)


def _outer(factor: np.ndarray) -> np.ndarray:
    return factor @ factor.T


class ProximalNewton(NamedTuple):
    """A `Model` for `Descent`. Its memory is the `WorkingSet` at the current point."""

    columns: Columns
    design: Design
    penalty: Penalty
    outputs: int

    def init(self, x0: Any) -> None:
        return None

    def propose(self, memory: WorkingSet | None, move: Move) -> tuple[WorkingSet | None, Any]:
        if not move.accepted:
            return memory, move.step
        x, grad = np.asarray(move.point.x), np.asarray(move.grad)
        mask = (x != 0) | (self.penalty.l1 == 0)
        failing = np.flatnonzero(~mask & (grad != 0))
        if len(failing) > (most := max(int(mask.sum()), _LEAST_NEW)):
            failing = failing[np.argpartition(-abs(grad[failing]), most)[:most]]
        mask[failing] = True
        held = WorkingSet(
            self.columns, self.design, self.penalty.l2, x, mask.reshape(self.outputs, -1)
        )
        return held, self.step(held, move.point, share=_FORCING)

    def step(
        self, held: WorkingSet, point: Point, share: float = 0.0, least: float = 0.0
    ) -> np.ndarray:
        """Return d, with Σ r² / diag H of its residual r down by this `share`, or to `least`."""
        x, l1 = np.asarray(point.x), self.penalty.l1
        whole = np.asarray(self.penalty.region.projected_gradient(point.x, point.evaluation.grad))
        inverse, grad = np.where(held.diagonal > 0, 1 / held.diagonal, 0), held.centred(whole)
        assert l1 is not None
        own = x[held.places]
        side, movable = sides(own, whole[held.places], l1[held.places])
        # Centring can turn a zero's gradient against its side. It starts pinned, and sets no goal.
        movable &= (own != 0) | (grad * side <= 0)
        goal = max(share * (movable * inverse * grad) @ grad, least)

        def solve(
            residual: np.ndarray, free: np.ndarray, leaves: Callable[[np.ndarray], bool]
        ) -> tuple[np.ndarray, bool]:
            precondition = functools.partial(np.multiply, inverse * free)
            cg = cg_start(residual, precondition)
            for done in range(_MOST_PRODUCTS):
                if not cg.square > goal or (done and not done % _BURST and leaves(cg.x)):
                    break
                following, curvature = cg_step(cg, held.times, precondition)
                if not curvature > 0:
                    break
                cg = following
            return cg.x, bool(cg.x.any() and cg.square <= goal)

        found = orthant_step(held.times, solve, own, grad, side, movable)
        step = np.zeros_like(x)
        step[held.places] = held.uncentred(found)[held.mask]
        return centre_over_classes(step, self.outputs, l1)
