"""Checked data, laid out for passes, and the way between its coordinates and the user's."""

import dataclasses

import numpy as np

from jaxgrad.data.blocks import Chunk, Matrix, Vector
from jaxgrad.data.sources import Source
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
# A sparse table of so few cells is made dense, as SciPy's overhead would outweigh the zeros.
_DENSE_CELLS = 1 << 20
# Measured on wide, sparse data. "gd" ends with the default solver's gap.
_COEFFICIENT_COPIES = {"auto": 40, "gd": 40, "sgd": 60}


@dataclasses.dataclass(frozen=True)
class LogisticProblem:
    """The rows to fit. All but `source.targets` is the same on every process."""

    source: Source  # The rows as given, with class numbers and weights, to draw samples from.
    classes: int
    total_weight: float
    design: Design
    probe: np.ndarray  # A few rows, as a dense array.

    @property
    def count(self) -> int:
        return self.source.count

    @property
    def shape(self) -> tuple[int, int]:
        """That of the coefficients: outputs, and columns with the intercept."""
        return 1 if self.classes == 2 else self.classes, self.source.width + 1

    @property
    def free_coefficients(self) -> int:
        """How many the probabilities depend on."""
        columns = self.source.width - (self.design.fixed is not None)
        return (self.classes - 1) * (columns + int(self.design.constant))

    @property
    def weighted_rows(self) -> int:
        """How many rows have any weight. Every process must ask."""
        shares, (_, weights) = self.source.shares, self.source.targets
        return self.count if weights is None else int(shares.sum(np.count_nonzero(weights)))

    def penalty(self, alpha: float, l1_ratio: float) -> Penalty:
        """Return the elastic net. It spares the intercept, or holds an unwanted one at zero."""
        l1, l2 = np.full(self.shape, alpha * l1_ratio), np.full(self.shape, alpha * (1 - l1_ratio))
        l1[:, -1], l2[:, -1] = 0, 1 - self.design.constant
        return Penalty(l2.ravel(), l1.ravel() if alpha * l1_ratio else None)

    def reweighted(self, weights: np.ndarray) -> "LogisticProblem":
        """Return the same rows under other weights."""
        source, rows = self.source.with_targets(self.source.targets[0], weights), self.design.rows
        design = self.design._replace(
            rows=rows.reweighted(weights) if isinstance(rows, Chunk) else source
        )
        total = float(source.shares.sum(weights.sum()))
        return dataclasses.replace(self, source=source, total_weight=total, design=design)

    def centred(self, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        """Return the user's coefficients as the stepper's vector."""
        shifted = (intercept + coef @ self.design.center) * self.design.constant
        x, fixed = np.column_stack([coef, shifted]).ravel(), self.design.fixed
        return x if fixed is None else np.append(x[:-1] * (1 - fixed[:-1]), x[-1] - fixed[-1])

    def uncentred(self, x: Floats) -> tuple[np.ndarray, np.ndarray]:
        """Return the stepper's vector as the user's coefficients and intercepts."""
        fixed = self.design.fixed
        coefs = np.array(x).reshape(self.shape) + (0 if fixed is None else fixed)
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
    source: Source, classes: int, *, intercept: bool, centre: bool = True, offset: int | None = None
) -> LogisticProblem:
    """Lay out the rows. They are centred, unless no intercept could make up for that.

    `offset` is the column whose coefficient is 1, in a model of two classes.
    """
    weights, cells = source.targets[1], source.count * source.width
    if is_sparse(source.whole) and cells <= _DENSE_CELLS:
        source = source.map(lambda matrix: matrix.toarray())
    total = source.count if weights is None else float(source.shares.sum(weights.sum()))
    probe, center = _probe(source, weights if total else None), np.zeros(source.width, source.dtype)
    fixed = None
    if offset is not None:
        fixed = np.zeros(source.width + 1)
        fixed[offset], fixed[-1] = 1, -np.median(probe[:, offset]) if intercept and centre else 0
        probe[:, offset] = 0
    if intercept and centre:
        if source.is_sparse:
            source, center = _centre_sparse(source, probe)
        else:
            center = _centre_dense(probe)
    rows = source if source.suits_numpy else source.laid_out()
    free = None if fixed is None else fixed[:-1] == 0
    design = Design(rows, center, np.float64(intercept), fixed, free)
    return LogisticProblem(source, classes, float(total), design, probe)


def _probe(source: Source, weights: Vector | None) -> np.ndarray:
    """Return a few scattered rows that have weight. Each process gives its share of them."""
    shares, size = (
        source.shares,
        min(_PROBE_ROWS, max(_PROBE_CELLS // source.width, _LEAST_PROBE_ROWS)),
    )
    indices = shares.draw(size)
    if weights is not None and shares.sum(not weights[indices].all()):
        kept = np.flatnonzero(weights)
        indices = kept[shares.among(len(kept)).draw(size)]
    own = source.at(indices)
    own = own.toarray() if source.is_sparse else np.asarray(own)
    return np.concatenate(shares.gather(own), dtype=source.dtype)


def _centre_dense(probe: np.ndarray) -> np.ndarray:
    """Return the medians, or zeros if all are within their columns' spread: that spares a copy."""
    ordered = np.sort(probe, axis=0)
    low, median, high = ordered[[len(probe) // 8, len(probe) // 2, -1 - len(probe) // 8]]
    return median * (abs(median) / 2 > high / 2 - low / 2).any()


def _centre_sparse(source: Source, probe: np.ndarray) -> tuple[Source, np.ndarray]:
    low, high = probe.min(axis=0), probe.max(axis=0)
    far = np.abs(low) > _FAR_SPREADS * (high - low)
    if not far.any():
        return source, np.zeros(len(far))
    from scipy.sparse import csr_array

    center = np.where(far, low, 0)

    def centre(rows: Matrix) -> Matrix:
        return rows - csr_array(np.ones((rows.shape[0], 1))) @ csr_array(center[None])

    return source.map(centre), center
