"""Checked data, laid out for passes, and the way between its coordinates and the user's."""

import dataclasses
from typing import Any

import numpy as np

from jaxgrad.data.picking import pick, scattered
from jaxgrad.data.pieces import Pieces
from jaxgrad.data.rows import lay_out, with_extras
from jaxgrad.data.validation import is_sparse
from jaxgrad.logistic.likelihood import Floats
from jaxgrad.logistic.objective import Penalty
from jaxgrad.logistic.passes import Design
from jaxgrad.runtime import memory

# The median of this many rows is well within a column's spread, which is all that centring needs.
# The rows are held dense, so of a very wide table there are fewer.
_PROBE_ROWS, _LEAST_PROBE_ROWS, _PROBE_CELLS = 31, 5, 1 << 18
# Centring fills a sparse column, so only one that lies this far from zero is centred.
_FAR_SPREADS = 100
# A sparse table of so few cells is made dense, and its whole fit is then one compiled loop.
_DENSE_CELLS = 1 << 20
# A table of so few is laid out in one way whatever its type and weights, to share its programs.
_TINY_CELLS = 1 << 15
# Measured on wide, sparse data. Most are the pairs of L-BFGS, which "gd" sets up for its gap.
_COEFFICIENT_COPIES = {"auto": 100, "gd": 100, "sgd": 60}


@dataclasses.dataclass(frozen=True)
class LogisticProblem:
    """The rows to fit. `X`, `labels` and `weights` are as given, to draw samples from."""

    X: Any
    labels: Any  # Class numbers.
    weights: Any  # None for all ones.
    classes: int
    total_weight: float
    design: Design
    probe: np.ndarray  # A few rows, as a dense array.

    @property
    def count(self) -> int:
        return self.X.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        """That of the coefficients: outputs, and columns with the intercept."""
        return 1 if self.classes == 2 else self.classes, self.X.shape[1] + 1

    @property
    def free_coefficients(self) -> int:
        """How many the probabilities depend on."""
        return (self.classes - 1) * (self.X.shape[1] + int(self.design.constant))

    @property
    def weighted_rows(self) -> int:
        """How many rows have any weight."""
        return self.count if self.weights is None else int(np.count_nonzero(self.weights))

    def penalty(self, alpha: float, l1_ratio: float) -> Penalty:
        """Return the elastic net. It spares the intercept, or holds an unwanted one at zero."""
        l1, l2 = np.full(self.shape, alpha * l1_ratio), np.full(self.shape, alpha * (1 - l1_ratio))
        l1[:, -1], l2[:, -1] = 0, 1 - self.design.constant
        return Penalty(l2.ravel(), l1.ravel() if alpha * l1_ratio else None)

    def reweighted(self, weights: np.ndarray) -> "LogisticProblem":
        """Return the same rows under other weights."""
        rows = with_extras(self.design.rows, self.X, (self.labels, weights))  # type: ignore[arg-type]
        design = self.design._replace(rows=rows)
        return dataclasses.replace(
            self, weights=weights, total_weight=float(weights.sum()), design=design
        )

    def centred(self, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        """Return the user's coefficients as the stepper's vector."""
        shifted = (intercept + coef @ self.design.center) * self.design.constant
        return np.column_stack([coef, shifted]).ravel()

    def uncentred(self, x: Floats) -> tuple[np.ndarray, np.ndarray]:
        """Return the stepper's vector as the user's coefficients and intercepts."""
        coefs = np.array(x).reshape(self.shape)
        return coefs[:, :-1].copy(), coefs[:, -1] - coefs[:, :-1] @ self.design.center


def check_memory(columns: int, classes: int, solver: str, kept_fits: int = 0) -> None:
    """Refuse a model whose coefficients cannot be held as often as `solver` holds them."""
    size = (1 if classes == 2 else classes) * (columns + 1)
    memory.check_fits(
        8 * size * (_COEFFICIENT_COPIES[solver] + kept_fits),
        f"X has {columns:,} columns and y has {classes:,} classes, whose fit",
        "Drop rare columns, levels or classes.",
    )


def prepare(
    X: Any, labels: Any, weights: Any, classes: int, *, intercept: bool, centre: bool = True
) -> LogisticProblem:
    """Lay out the rows. They are centred, unless no intercept could make up for that."""
    count = X.shape[0]
    if hasattr(X, "toarray") and count * X.shape[1] <= _DENSE_CELLS:
        X = X.toarray()
    total = count if weights is None else weights.sum()
    size = min(_PROBE_ROWS, max(_PROBE_CELLS // X.shape[1], _LEAST_PROBE_ROWS))
    probed = scattered(count, min(count, size))
    if weights is not None and total and not weights[probed].all():
        kept = np.flatnonzero(weights)
        probed = kept[scattered(len(kept), min(len(kept), size))]
    probe = X[probed].toarray() if is_sparse(X) else np.asarray(pick(X, probed))
    center = np.zeros(X.shape[1], X.dtype)
    if intercept and centre:
        if is_sparse(X):
            X, center = _centre_sparse(X, probe)
        else:
            center = np.sort(probe, axis=0)[len(probe) // 2]
    if isinstance(X, np.ndarray) and X.size <= _TINY_CELLS:
        rows = lay_out(X.astype(float), (labels, np.ones(count) if weights is None else weights))
    else:
        rows = lay_out(X, (labels, weights))
    design = Design(rows, center, np.float64(intercept))
    return LogisticProblem(X, labels, weights, classes, float(total), design, probe)


def _centre_sparse(X: Any, probe: np.ndarray) -> tuple[Any, np.ndarray]:
    low, high = probe.min(axis=0), probe.max(axis=0)
    far = np.abs(low) > _FAR_SPREADS * (high - low)
    if not far.any():
        return X, np.zeros(len(far))
    from scipy.sparse import csr_array

    center = np.where(far, low, 0)

    def centre(rows: Any) -> Any:
        return rows - csr_array(np.ones((rows.shape[0], 1))) @ csr_array(center[None])

    return X.mapped(centre) if isinstance(X, Pieces) else centre(X), center
