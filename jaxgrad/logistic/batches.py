"""Turn a stream of batches into a matrix that is read on each pass, with its labels and weights."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgrad.data import frames, processes
from jaxgrad.data.census import Census, merged
from jaxgrad.data.columns import is_frame, spell_ends
from jaxgrad.data.pieces import Piece, Pieces
from jaxgrad.data.stream import Stream, collected
from jaxgrad.data.validation import is_sparse, row_weights, tidied
from jaxgrad.logistic import inputs, labels
from jaxgrad.runtime import backend


class Survey(NamedTuple):
    """What the first pass finds."""

    census: Census
    y: labels.Numbered
    weights: np.ndarray | None
    marks: list[Any]  # By which each batch is known again.


def read(
    make_batches: Any, *, baseline: bool, at_random: bool = False, coding: Any = None
) -> tuple[Any, Any, Any, Any]:
    """Return the matrix, its coding, the labels and the weights.

    Rows that are few, or are to be read `at_random`, are copied to where that is quick. The
    `coding` of frames is learned unless it is given.
    """
    stream = Stream(make_batches)
    own, y, weights, marks = processes.agreed(lambda: _survey(stream, baseline))
    whole = merged(processes.together(lambda: own))
    coding = coding or whole.coding(baseline=baseline)

    def each() -> Iterator[Piece]:
        start = 0
        for piece in stream.again(marks, _mark, lambda X: inputs.coded(X, coding)):
            yield start, tidied(piece) if is_sparse(piece) else np.asarray(piece, whole.dtype)
            start += piece.shape[0]

    count, width, nnz = len(y.numbers), whole.width, own.nnz
    if coding is not None:
        width = len(frames.coded_names(coding))
        nnz = count * whole.width if frames.is_wide(width, whole.width) else None
    matrix = Pieces(each, (count, width), whole.dtype if nnz is None else np.dtype(float), nnz)
    if at_random or matrix.nbytes <= backend.KEPT_BYTES:
        matrix = processes.agreed(functools.partial(collected, matrix))
    return matrix, coding, y, weights


def _survey(stream: Stream, baseline: bool) -> Survey:
    censuses: list[Census] = []

    def take(X: Any, y: Any, weights: Any) -> tuple[Any, ...]:
        # The weights are copied, as the reader may fill their memory again.
        weights = copy.copy(row_weights(weights, np.shape(X)[0]))
        census = Census.of(X, weights if baseline else None)
        censuses[:] = [merged([*censuses, census])]
        return labels.number_share(y, census.rows), weights, _mark(X)

    if not (batches := list(stream.read(take))):
        raise ValueError("make_batches gave no rows. Check how they are read or filtered.")
    ys, weights, marks = zip(*batches, strict=True)
    return Survey(censuses[0], *labels.joined(ys, weights), list(marks))


def _mark(X: Any) -> tuple[Any, ...]:
    """Return the shape and the ends of a batch, which a shuffle or a new file would change."""
    if is_frame(X):
        return np.shape(X), hash(spell_ends(X))
    ends = X[np.array([0, -1])]
    cells = (ends.indices, ends.data) if is_sparse(ends) else (np.asarray(ends),)
    return np.shape(X), hash(tuple(each.tobytes() for each in cells))
