"""One pass over the design matrix, which reads every block of rows once.

It computes the margins z = W (x - center) + b of each row x, applies a function to them, and sums
what that returns: as it is, times x, times x² and times xxᵀ. The gradient, the Hessian, the duality
gap and held-out scores differ only in that function.

Rows on the host are read by NumPy and SciPy, which compile nothing. XLA reads those on a device,
and takes the gradient of a large table with many classes.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.blocks import Chunk, HostChunk, Matrix, Targets, Tree, block_rows
from jaxgrad.data.sources import Source
from jaxgrad.logistic.likelihood import (
    Floats,
    Terms,
    covariance_terms,
    gradient_terms,
    hessian_terms,
    pooled_terms,
    product,
)
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import outermost

# (margins, labels, weights, parameters) -> Terms. It is a static argument: define it once, on
# the namespace of its margins.
RowTerms = Callable[[Any, Any, Any, Tree], Terms]

# An outer product is bound by arithmetic, which is fast only on blocks of this many rows.
_OUTER_TERMS, _OUTER_ROWS = (hessian_terms, covariance_terms, pooled_terms), 1024
# Of a block in NumPy, with its temporaries. At a quarter of this, threads wait for the GIL and a
# pass takes 1.5 times as long.
_BLOCK_BYTES = 4 << 20
# A pass in NumPy holds about this many arrays the size of its margins.
_MARGIN_COPIES = 4
# A sparse value takes as long to read as this many dense ones, and so does each factor of a
# sparse outer product.
_SPARSE_COST = 4
# An outer product of this many columns takes as long as reading them.
_OUTER_SPEED = 16
# Up to this many vectors are multiplied one by one: a matrix product first copies the block.
_FEW_VECTORS = 4
# XLA's matrix products are the quicker ones: a pass over 200,000 × 100 with 10 classes takes 9 ms
# for 14. Its 0.4 s of compiling are spent from this many bytes times the outputs after the first.
_COMPILED_BYTES = 256 << 20


class Design(NamedTuple):
    """Rows with their labels and weights, as the model sees them: centred, and then a constant.

    Blocks are centred before they are multiplied, and in the type of `center`. Correcting the
    product afterwards would lose the digits of a column such as a timestamp.

    A pass returns zeros for a column that is not `free`, so a solver leaves its coefficient at 0.
    An offset is such a column, and a pass adds its coefficient of 1 from `fixed`.
    """

    rows: Chunk | HostChunk | Source
    center: np.ndarray
    constant: float  # 1, or 0 for a model with no intercept.
    # 1 for the offset's column, 0 for the others, and an intercept that centres the offset.
    fixed: np.ndarray | None = None
    free: np.ndarray | None = None  # For each column. None if all are.

    @property
    def on_host(self) -> bool:
        """Whether passes are driven from Python, and so cannot be traced."""
        return not isinstance(self.rows, Chunk)

    @property
    def width(self) -> int:
        """The coefficients of one output: one for each column, and the intercept."""
        return len(self.center) + 1

    def sweep(
        self, row_terms: RowTerms, coefs: Floats, parameters: Tree = None, directions: int = 0
    ) -> Terms:
        """Sum `row_terms` in float64, at the margins of `coefs`: (outputs, columns + 1).

        The last so many rows of `coefs` are `directions` and not points, so they get no offset.
        Outside a trace the sums are NumPy arrays.
        """
        if self.fixed is not None:
            is_point = np.arange(len(coefs))[:, None] < len(coefs) - directions
            coefs = coefs + is_point * self.fixed

        rows = self.rows
        rest = self.center, self.constant, self.free, row_terms, coefs, parameters
        if isinstance(rows, Chunk):
            sums = _sweep_compiled(rows, *rest)
            return sums if isinstance(coefs, jax.core.Tracer) else jax.device_get(sums)
        if isinstance(rows, Source):
            is_heavy = not rows.is_sparse and (len(coefs) - 1) * rows.nbytes > _COMPILED_BYTES
            if not rows.suits_numpy or (is_heavy and row_terms is gradient_terms):
                return rows.sum(lambda chunk: _sweep_compiled(chunk, *rest))
        return _sweep_in_numpy(rows, *rest)

    def in_float64(self) -> "Design":
        """Return the same design, computed in float64."""
        return self._replace(center=np.asarray(self.center, np.float64))


@functools.partial(outermost, static=["row_terms"])
def _sweep_compiled(
    chunk: Chunk,
    center: Array,
    constant: Array,
    free: Array | None,
    row_terms: RowTerms,
    coefs: Array,
    parameters: Tree,
) -> Terms:
    dtype = center.dtype
    slopes, intercepts = coefs[:, :-1].astype(dtype), (coefs[:, -1:] * constant).astype(dtype)
    by_column = chunk.order == "columns"
    n, d = ("dn", "en") if by_column else ("nd", "ne")

    def score(block: tuple[Array, Targets], real: Array) -> Terms:
        cells, targets = block
        X = cells.astype(dtype) - (center[:, None] if by_column else center)
        margins = product(f"ad,{n}->an", slopes, X) + intercepts
        labels, weights = targets
        weights = jnp.where(real, 1 if weights is None else weights, 0).astype(dtype)
        terms = row_terms(margins, jnp.asarray(labels), weights, parameters)

        def times(factors: Array, X: Array) -> tuple[Array, Array]:
            return product(f"an,{n}->ad", factors, X), product(
                "an,n->a", factors, real.astype(dtype)
            )

        def outer(factors: Array) -> tuple[Array, ...]:
            scaled = X * (factors if by_column else factors[:, None])
            return product(f"{n},{d}->de", scaled, X), *times(factors[None], X)

        sums = Terms(
            terms.total,
            None if terms.first is None else times(terms.first, X),
            None if terms.square is None else times(terms.square, X * X),
            None if terms.outer is None else jax.lax.map(outer, terms.outer),
        )
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float64), sums)

    size = block_rows(chunk.width * dtype.itemsize)
    size = max(size, _OUTER_ROWS if row_terms in _OUTER_TERMS else 1)
    if row_terms is gradient_terms and backend.has_unchecked_kernels():
        from jaxgrad.logistic import fused

        if fused.suits(chunk, slopes):
            head, chunk = fused.gradient_sums(chunk, center, slopes[0], intercepts[0])
            rest = chunk.sum(score, fused.TILE_ROWS)
            return _bordered(jnp, jax.tree.map(jnp.add, head, rest), constant, free)
    return _bordered(jnp, chunk.sum(score, size), constant, free)


@np.errstate(all="ignore")
def _sweep_in_numpy(
    rows: HostChunk | Source,
    center: np.ndarray,
    constant: float,
    free: np.ndarray | None,
    row_terms: RowTerms,
    coefs: Floats,
    parameters: Tree,
) -> Terms:
    dtype, width, is_outer = center.dtype, len(center), row_terms in _OUTER_TERMS
    # SciPy multiplies by the transpose, and would copy it for each block.
    slopes = np.asarray(coefs[:, :-1], dtype, order="C" if rows.nnz is None else "F")
    intercepts = (coefs[:, -1:] * constant).astype(dtype)

    @np.errstate(all="ignore")  # Each thread has its own setting.
    def score(block: HostChunk) -> Terms:
        X, (labels, weights) = _centred(block.cells, center), block.targets
        weights = np.ones(len(labels), dtype) if weights is None else weights.astype(dtype)
        margins = _times(slopes, X.T) + intercepts
        total, first, square, outer = row_terms(margins, labels, weights, parameters)

        def times(factors: np.ndarray, X: Matrix) -> tuple[np.ndarray, np.ndarray]:
            return _times(factors, X).astype(float, copy=False), factors.sum(axis=1, dtype=float)

        if outer is not None:
            edge, corner = times(outer, X)
            outer = _outer_products(outer, X), edge[:, None], corner[:, None]
        return Terms(
            np.float64(total) if isinstance(total, np.generic) else jax.tree.map(np.float64, total),
            None if first is None else times(first, X),
            None if square is None else times(square, squares(X)),
            outer,
        )

    # A block is at least as large as its sums, which are added up for each.
    stored = width if rows.nnz is None else rows.nnz / rows.count
    cells = max(_BLOCK_BYTES / dtype.itemsize, coefs.size * (width if is_outer else 1))
    size = int(cells / (stored + _MARGIN_COPIES * len(coefs))) + 1
    if isinstance(rows, HostChunk):
        return _bordered(np, rows.sum(score, size), constant, free)
    stored *= 1 if rows.nnz is None else _SPARSE_COST
    reads = len(coefs) * (1 + is_outer * stored / _OUTER_SPEED)
    cost = dtype.itemsize * (stored + _MARGIN_COPIES) * reads
    sums = rows.sum_in_numpy(lambda chunk: chunk.sum(score, size), cost)
    # The processes exchange what a compiled pass would, as one of them may be making that.
    return rows.shares.sum(_bordered(np, sums, constant, free))


def _centred(cells: Matrix, center: np.ndarray) -> Matrix:
    """Return contiguous `cells - center`. A sparse table is centred once, by `prepare`."""
    if not isinstance(cells, np.ndarray):
        return cells
    if cells.dtype == center.dtype and cells.flags.forc and not center.any():
        return cells
    if cells.dtype == center.dtype:
        return np.subtract(cells, center, subok=False)
    widened = np.array(cells, center.dtype)
    widened -= center
    return widened


def _times(vectors: np.ndarray, X: Matrix) -> np.ndarray:
    """Return `vectors @ X`. Unlike that operator, `dot` always lets other threads run."""
    if not isinstance(X, np.ndarray):
        return vectors @ X
    if 1 < len(vectors) <= _FEW_VECTORS:
        return np.array([np.dot(each, X) for each in vectors])
    return np.dot(vectors, X)


def squares(X: Matrix) -> Matrix:
    """Return the squares of the entries of a dense or compressed matrix."""
    if isinstance(X, np.ndarray):
        return X * X
    return type(X)((X.data**2, X.indices, X.indptr), shape=X.shape)


def _outer_products(factors: np.ndarray, X: Matrix) -> np.ndarray:
    """Return Xᵀ diag(f) X for each row f of `factors`."""
    count, width = X.shape
    if not isinstance(X, np.ndarray) and _SPARSE_COST**2 * X.nnz > count * width:
        X = X.toarray()
    sums = np.empty((len(factors), width, width))
    for place, f in enumerate(factors):
        if not isinstance(X, np.ndarray):
            scaled = type(X)(
                (X.data * np.repeat(f, np.diff(X.indptr)), X.indices, X.indptr), X.shape
            )
            sums[place] = (X.T @ scaled).toarray()
        elif (is_positive := f.min(initial=0) == 0) or f.max(initial=0) == 0:
            scaled = X * np.sqrt(abs(f))[:, None]  # BLAS then computes only one triangle.
            np.multiply(np.dot(scaled.T, scaled), 1 if is_positive else -1, out=sums[place])
        else:
            sums[place] = np.dot(X.T * f, X)
    return sums


def _bordered(xp: ModuleType, sums: Terms, constant: Array | float, free: Floats | None) -> Terms:
    """Join the sums over the `free` columns with those over the constant."""

    def append(columns: Floats, last: Floats) -> Floats:
        columns = columns if free is None else xp.where(free, columns, 0)
        return xp.concatenate([columns, (last * constant)[..., None]], axis=-1)

    def border(inner: Floats, edge: Floats, corner: Floats) -> Floats:
        upper = append(inner, edge[:, 0])
        upper = upper if free is None else xp.where(free[:, None], upper, 0)
        return xp.concatenate([upper, append(edge * constant, corner)], axis=1)

    return Terms(
        sums.total,
        sums.first and append(*sums.first),
        sums.square and append(*sums.square),
        sums.outer and border(*sums.outer),
    )
