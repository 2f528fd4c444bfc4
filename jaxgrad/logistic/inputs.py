"""Turn any accepted `X` into a dense or sparse float matrix, the same way at fit and at predict."""

import functools
from typing import Any, NoReturn

import numpy as np

from jaxgrad.data import frames
from jaxgrad.data.checks import check_finite
from jaxgrad.data.sparse import as_csr, is_sparse
from jaxgrad.data.tables import as_table
from jaxgrad.logistic.labels import row_weights


def learn_matrix(X: Any, sample_weight: Any = None, *, baseline: bool) -> tuple[Any, Any]:
    """Return the matrix to fit, and the coding of its columns if `X` is a frame."""
    if not frames.is_frame(X):
        return _as_matrix(X), None
    weigh = functools.partial(row_weights, sample_weight)
    X, coding = frames.learn_and_encode(X, baseline=baseline, weigh=weigh)
    return _as_matrix(X), coding


def known_matrix(X: Any, coding: Any, width: int, owner: str) -> Any:
    """Return `X` as a matrix with the `width` columns that `owner` was fitted on."""
    if frames.is_frame(X) and coding is not None:
        return _as_matrix(frames.encode(X, coding))
    if coding is not None and coding["levels"]:
        raise TypeError(
            f"X is not a data frame, but {owner} was fitted on one with text columns. "
            f"Pass a frame with the columns {frames.column_labels(coding)}."
        )
    matrix = _as_matrix(X)
    if matrix.shape[1] != width:
        raise ValueError(
            f"X has {matrix.shape[1]} features, but {owner} is expecting {width} features as "
            "input. Pass the columns that it was fitted on."
        )
    return matrix


def column_names(coding: Any, width: int) -> list[str]:
    """Return the names of the matrix's columns."""
    return [f"x{j}" for j in range(width)] if coding is None else frames.coded_names(coding)


def refuse_not_finite(matrix: Any, coding: Any) -> NoReturn:
    """Raise, after a pass came out NaN or infinite: a look for bad cells would cost another."""
    names = None if coding is None else frames.coded_names(coding)
    if is_sparse(matrix):
        columns = np.unique(matrix.indices[~np.isfinite(matrix.data)])[:20].tolist()
        matrix, names = matrix[:, columns].toarray(), [names[j] if names else j for j in columns]
    check_finite("X", matrix, names)
    raise ValueError(f"X has values too large to compute with in {matrix.dtype}. Rescale them.")


def _as_matrix(X: Any) -> Any:
    if is_sparse(X) and X.ndim == 2 and 0 not in X.shape and X.dtype.kind != "c":
        return as_csr(X)
    # Any other sparse matrix is refused, in the words used for a dense one of its shape and type.
    dense = np.broadcast_to(X.dtype.type(0), X.shape) if is_sparse(X) else X
    return as_table("X", dense)
