"""One pass over the design matrix, which reads every block of rows once.

It computes the margins z = W (x - center) + b of each row x, applies a function to them, and sums
what that returns: as it is, times x, times x² and times xxᵀ. The gradient, the Hessian, the duality
gap and held-out scores differ only in that function.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.blocks import Chunk, Matrix, SparseChunk, Targets, Tree, block_rows
from jaxgrad.data.padding import padded
from jaxgrad.data.sources import Source
from jaxgrad.logistic.likelihood import (
    Floats,
    Terms,
    covariance_terms,
    gradient_terms,
    hessian_terms,
    product,
)
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import outermost

# (margins, labels, weights, parameters) -> Terms. It is a static argument: define it once.
RowTerms = Callable[[Array, Array, Array, Tree], Terms]

# An outer product is bound by arithmetic, which is fast only on blocks of this many rows.
_OUTER_TERMS, _OUTER_ROWS = (hessian_terms, covariance_terms), 1024
# A sparse pass holds about this many arrays the size of its margins.
_SPARSE_COPIES = 4


class Design(NamedTuple):
    """Rows with their labels and weights, as the model sees them: centred, and then a constant.

    Blocks are centred before they are multiplied, and in the type of `center`. Correcting the
    product afterwards would lose the digits of a column such as a timestamp.

    An offset is a column whose coefficient is 1. A pass adds `fixed` to the coefficients, and
    returns zeros for that column. So a solver sees a column of zeros, and leaves it at 0.
    """

    rows: Chunk | SparseChunk | Source
    center: np.ndarray
    constant: float  # 1, or 0 for a model with no intercept.
    # 1 for the offset's column, 0 for the others, and an intercept that centres the offset.
    fixed: np.ndarray | None = None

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
        """
        free = None
        if self.fixed is not None:
            is_point = np.arange(len(coefs))[:, None] < len(coefs) - directions
            coefs, free = coefs + is_point * self.fixed, self.fixed[:-1] == 0

        def score(chunk: Chunk | SparseChunk) -> Terms:
            sweep: Callable[..., Terms] = (
                _sweep_sparse if isinstance(chunk, SparseChunk) else _sweep_dense
            )
            return sweep(chunk, self.center, self.constant, free, row_terms, coefs, parameters)

        return self.rows.sum(score) if isinstance(self.rows, Source) else score(self.rows)

    def in_float64(self) -> "Design":
        """Return the same design, computed in float64."""
        return self._replace(center=np.asarray(self.center, np.float64))


@functools.partial(outermost, static=["row_terms"])
def _sweep_dense(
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
        terms = _weighted(row_terms, margins, targets, real, parameters)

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


def _sweep_sparse(
    chunk: SparseChunk,
    _: np.ndarray,
    constant: float,
    free: np.ndarray | None,
    row_terms: RowTerms,
    coefs: Floats,
    parameters: Tree,
) -> Terms:
    slopes, intercepts = np.ascontiguousarray(coefs[:, :-1].T), coefs[:, -1] * constant

    def score(block: SparseChunk) -> Terms:
        X, count = block.cells, block.cells.shape[0]
        margins = padded(X @ slopes + intercepts, len(block.targets[0]))
        terms = jax.device_get(_sparse_terms(row_terms, margins, block.targets, count, parameters))

        def times(factors: np.ndarray, X: Matrix) -> tuple[np.ndarray, np.ndarray]:
            return factors[:, :count] @ X, factors.sum(axis=1)

        def outer(factors: np.ndarray) -> tuple[np.ndarray, ...]:
            scaled = X.copy()
            scaled.data *= np.repeat(factors[:count], np.diff(X.indptr))
            return (X.T @ scaled).toarray(), *times(factors[None], X)

        return Terms(
            terms.total,
            None if terms.first is None else times(terms.first, X),
            None if terms.square is None else times(terms.square, block.squares()),
            None
            if terms.outer is None
            else tuple(map(np.stack, zip(*map(outer, terms.outer), strict=True))),
        )

    # A block's temporaries are about as large as a slab, or as its sums if those are larger.
    count, width = chunk.cells.shape
    sums = coefs.size * (width if row_terms in _OUTER_TERMS else 1)
    each = chunk.cells.nnz / count + _SPARSE_COPIES * len(coefs)
    size = int(max(backend.tuning().slab_bytes / coefs.itemsize, sums) / each) + 1
    return _bordered(np, chunk.sum(score, size), constant, free)


@functools.partial(outermost, static=["row_terms"])
def _sparse_terms(
    row_terms: RowTerms, margins: Array, targets: Targets, count: Array, parameters: Tree
) -> Terms:
    return _weighted(row_terms, margins.T, targets, jnp.arange(len(margins)) < count, parameters)


def _weighted(
    row_terms: RowTerms, margins: Array, targets: Targets, real: Array, parameters: Tree
) -> Terms:
    labels, weights = targets
    weights = jnp.where(real, 1 if weights is None else weights, 0).astype(margins.dtype)
    return row_terms(margins, jnp.asarray(labels), weights, parameters)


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
