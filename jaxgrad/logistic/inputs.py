"""Turn any accepted `X` into a dense or sparse float matrix, the same way at fit and at predict."""

import functools
from typing import Any, NoReturn

from jaxgrad.data import frames, processes
from jaxgrad.data.census import Census, merged
from jaxgrad.data.columns import is_frame
from jaxgrad.data.pieces import Pieces, as_pieces
from jaxgrad.data.validation import as_matrix, check_finite, row_weights


def learn_matrix(X: Any, sample_weight: Any = None, *, baseline: bool) -> tuple[Any, Any]:
    """Return the matrix to fit, and the coding of its columns if `X` is a frame."""
    if not is_frame(X):
        return processes.agreed(lambda: as_matrix(X)), None
    if processes.are_joined():
        censuses = processes.together(
            lambda: Census.of(X, row_weights(sample_weight, len(X)) if baseline else None)
        )
        coding: Any = merged(censuses).coding(baseline=baseline)
        return coded(X, coding), coding
    weigh = functools.partial(row_weights, sample_weight)
    X, coding = frames.learn_and_encode(X, baseline=baseline, weigh=weigh)
    return as_matrix(X), coding


def known_matrix(X: Any, coding: Any, width: int, owner: str) -> Any:
    """Return `X` as a matrix with the `width` columns that `owner` was fitted on."""
    if is_frame(X) and coding is not None:
        return coded(X, coding)
    if coding is not None and coding["levels"]:
        raise TypeError(
            f"X is not a data frame, but {owner} was fitted on one with text columns. "
            f"Pass a frame with the columns {coding['labels']}."
        )
    matrix = X if isinstance(X, Pieces) else as_matrix(X)
    if matrix.shape[1] != width:
        raise ValueError(
            f"X has {matrix.shape[1]} features, but {owner} is expecting {width} features as "
            "input. Pass the columns that it was fitted on."
        )
    return matrix


def coded(X: Any, coding: Any) -> Any:
    """Return the matrix of `X`, which is a frame if there is a `coding`."""
    return as_matrix(X if coding is None else frames.encode(X, coding))


def coefficient_names(coding: Any, width: int) -> list[str]:
    """Return the names of the matrix's columns."""
    return [f"x{j}" for j in range(width)] if coding is None else frames.coded_names(coding)


def refuse_not_finite(matrix: Any, coding: Any) -> NoReturn:
    """Raise, after a pass came out NaN or infinite: a look for bad cells would cost another."""
    names = None if coding is None else frames.coded_names(coding)

    def search() -> None:
        for start, piece in as_pieces(matrix).each():
            check_finite("X", piece, names, start)

    processes.agreed(search)
    raise ValueError(f"X has values too large to compute with in {matrix.dtype}. Rescale them.")
