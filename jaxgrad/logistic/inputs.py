"""Turn any accepted `X` into a dense or sparse float matrix, the same way at fit and at predict.

The rows may come whole, in batches, or in shares on several devices or processes.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jaxgrad.data import distributed, frames, one_hot
from jaxgrad.data.blocks import Matrix, Tree, Vector, is_mapped
from jaxgrad.data.distributed import Shares, is_global, on_host
from jaxgrad.data.encoding import Encoding, TableStatistics
from jaxgrad.data.frames import is_frame, spell_ends
from jaxgrad.data.sources import Gapped, Source
from jaxgrad.data.stream import BatchReader, spilled
from jaxgrad.data.validation import (
    as_matrix,
    as_vector,
    check_finite,
    counting_dropped,
    is_sparse,
    missing_rows,
    row_weights,
    tidied,
)
from jaxgrad.logistic import labels
from jaxgrad.runtime import backend

Mark = tuple[tuple[int, ...], int]  # The shape of a batch, and a hash of its ends.

_NO_ROWS = np.zeros(0, int)


class Batches(NamedTuple):
    """The rows of a stream, less the empty ones."""

    source: Source
    encoding: Encoding | None
    y: labels.Numbered
    weights: np.ndarray | None
    empty: np.ndarray  # The numbers of the rows left out.


class _FirstPass(NamedTuple):
    statistics: TableStatistics
    y: labels.Numbered
    weights: np.ndarray | None
    marks: list[Mark]  # By which each batch is known again.
    empty: list[np.ndarray]  # The empty rows of each batch.


def opening(call: str, X: Any, y: Any, weights: Any) -> contextlib.AbstractContextManager[None]:
    """Return the `distributed.opening` of a call on these rows."""
    kinds = {
        "whether X is a frame, an array or batches": (is_frame(X), is_stream(X, y)),
        "which arrays are sharded over them": [*map(is_global, (X, y, weights))],
    }
    return distributed.opening(call, kinds)


def is_stream(X: Any, y: Any) -> bool:
    """Whether `X` stands for batches, where a table may be passed too."""
    return callable(X) or (y is None and isinstance(X, list | tuple))


def empty_rows(X: Any, y: Any) -> np.ndarray:
    """Return the numbers of the rows that hold nothing in `X` or `y`, as blank lines do."""
    if isinstance(y, jax.Array) or getattr(getattr(y, "dtype", None), "kind", "O") in "biu":
        return _NO_ROWS
    # Faulty input is left for the usual checks.
    with contextlib.suppress(TypeError, ValueError):
        if is_frame(X):
            frame, names = frames.open_frame(X)
            if len(rows := frames.empty_rows(frame, names)):
                return rows[missing_rows(np.asarray(as_vector("y", y, len(frame)))[rows])]
        elif isinstance(X, np.ndarray) and X.ndim == 2 and X.size and X.dtype.kind == "f":
            vector = np.asarray(as_vector("y", y, len(X)))
            # Text is slow to search, but one column of a memory map costs a read of the file.
            by_y = vector.dtype.kind == "f" or isinstance(X, np.memmap)
            rows = missing_rows(vector if by_y else X[:, 0])
            rows = rows[missing_rows(vector[rows])]
            parts = np.array_split(rows, len(rows) // Source.of(X).slab_rows + 1)
            return np.concatenate([part[np.isnan(X[part]).all(axis=1)] for part in parts])
    return _NO_ROWS


def without_rows(rows: np.ndarray, X: Any, *vectors: Any) -> tuple[Any, ...]:
    """Return the `rows` that are left out, and then `X` and each vector without them.

    A large array is not copied, and comes as a `Source`. A table with no other row is left for the
    usual checks.
    """
    if not len(rows) or len(rows) == (count := np.shape(X)[0]):
        return _NO_ROWS, X, *vectors
    most = backend.tuning().slab_bytes if is_mapped(X) else backend.resident_bytes()
    with distributed.in_float64():
        if isinstance(X, np.ndarray) and X.nbytes > most:
            return rows, Gapped.without(as_matrix(X), rows), *_without(rows, count, *vectors)
        return rows, *_without(rows, count, X, *vectors)


def _without(rows: np.ndarray, count: int, *arrays: Any) -> tuple[Any, ...]:
    """Return copies without `rows`. One that lacks `count` rows is left for the usual checks."""
    if not len(rows):
        return arrays
    kept = np.delete(np.arange(count), rows)

    def take(array: Any) -> Any:
        by_row = hasattr(array, "__len__") and getattr(array, "ndim", 1) > 0 and len(array) == count
        return frames.take_rows(array, kept) if by_row else array

    return tuple(map(take, arrays))


def learn_matrix(
    X: Any, sample_weight: Any = None, *, baseline: bool
) -> tuple[Matrix, Encoding | None]:
    """Return the matrix to fit, and the encoding of its columns if `X` is a frame."""
    if not is_frame(X):
        return distributed.agreed(lambda: X if isinstance(X, Source) else as_matrix(X)), None
    if distributed.are_joined():
        shares = distributed.together(
            lambda: TableStatistics.of(X, row_weights(sample_weight, len(X)) if baseline else None)
        )
        encoding = functools.reduce(TableStatistics.add, shares).encoding(baseline=baseline)
        return distributed.agreed(lambda: coded(X, encoding)), encoding
    weigh = functools.partial(row_weights, sample_weight)
    X, encoding = one_hot.learn_and_encode(X, baseline=baseline, weigh=weigh)
    return as_matrix(X), encoding


def known_matrix(X: Any, encoding: Encoding | None, width: int, owner: str) -> Matrix | Source:
    """Return `X` as a matrix with the `width` columns that `owner` was fitted on."""
    if is_frame(X) and encoding is not None:
        return coded(X, encoding)
    is_coded = isinstance(X, Source) and not isinstance(X, Gapped)  # By `read_batches`.
    if encoding is not None and encoding["levels"] and not is_coded:
        raise TypeError(
            f"X is not a data frame, but {owner} was fitted on one with text columns. "
            f"Pass a frame with the columns {encoding['labels']}."
        )
    matrix = X if isinstance(X, Source) else as_matrix(X)
    if (found := matrix.width if isinstance(matrix, Source) else np.shape(matrix)[1]) != width:
        raise ValueError(
            f"X has {found} features, but {owner} is expecting {width} features as "
            "input. Pass the columns that it was fitted on."
        )
    return matrix


def coded(X: Any, encoding: Encoding | None) -> Matrix:
    """Return the matrix of `X`, which is a frame if there is an `encoding`."""
    return as_matrix(X if encoding is None else one_hot.encode(X, encoding))


def coefficient_names(encoding: Encoding | None, width: int) -> list[str]:
    """Return the names of the matrix's columns."""
    return [f"x{j}" for j in range(width)] if encoding is None else one_hot.coded_names(encoding)


def offset_column(offset: object, encoding: Encoding | None, width: int) -> int | None:
    """Return the matrix's column for `offset`, the name or the place of a column of `X`."""
    if offset is None:
        return None
    if isinstance(offset, bool) or not isinstance(offset, str | int | np.integer):
        raise TypeError(
            f"offset is of type {type(offset).__name__}. Put the offsets in a column of X, and "
            "pass its name or index."
        )
    names = [] if encoding is None else encoding["labels"]
    if isinstance(offset, str):
        if offset not in names:
            known = f"the columns {names}" if names else "no column names"
            raise ValueError(
                f"offset is {offset!r}, but X has {known}. Pass the name or index of a column."
            )
        offset = names.index(offset)
    if not -(count := len(names) or width) <= offset < count:
        raise ValueError(
            f"offset is {offset}, but X has {count} columns. Pass an index from 0 to {count - 1}."
        )
    place = int(offset) % count
    if encoding is None:
        return place
    levels = encoding["levels"]
    if names[place] in levels:
        raise ValueError(
            f"offset is the column {names[place]!r}, which holds text or categories. Pass a "
            "column of numbers, in log-odds."
        )
    before = names[:place]
    return sum(len(levels[name]) - encoding["baseline"] if name in levels else 1 for name in before)


def refuse_not_finite(rows: Matrix | Source, encoding: Encoding | None) -> NoReturn:
    """Raise, after a pass came out NaN or infinite: a look for bad entries would cost another."""
    names = None if encoding is None else one_hot.coded_names(encoding)

    def search() -> None:
        for start, piece in rows.numbered():
            check_finite("X", piece, names, start)

    if isinstance(rows, Source):
        rows.shares.agreed(search)
    else:
        check_finite("X", rows, names)
    raise ValueError(f"X has values too large to compute with in {rows.dtype}. Rescale them.")


@contextlib.contextmanager
def refusing_not_finite(rows: Source, encoding: Encoding | None) -> Iterator[None]:
    """Name the bad entries, if the work within meets one and raises `FloatingPointError`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except FloatingPointError:
        pass
    else:
        return
    refuse_not_finite(rows, encoding)


def read_batches(
    stream: BatchReader,
    *,
    baseline: bool,
    at_random: bool = False,
    encoding: Encoding | None = None,
) -> Batches:
    """Read a stream once, and return a source that reads it again on each pass.

    Rows that are few, or are to be read `at_random`, are copied to where that is quick. The
    `encoding` of frames is learned unless it is given.
    """
    own, y, weights, marks, empty = distributed.agreed(lambda: _first_pass(stream, baseline))
    sizes = np.cumsum([0, *(shape[0] for shape, _ in marks)])
    dropped = np.concatenate([start + rows for start, rows in zip(sizes, empty, strict=False)])
    whole = functools.reduce(TableStatistics.add, distributed.together(lambda: own))
    with counting_dropped(dropped):
        encoding = encoding or whole.encoding(baseline=baseline)
    dtype = whole.dtype(encoding)

    def each() -> Iterator[Matrix]:
        empties = iter(empty)

        def code(X: frames.Frame) -> Matrix | None:
            if len(rows := next(empties)) == np.shape(X)[0]:
                return None
            with counting_dropped(rows):
                return coded(_without(rows, np.shape(X)[0], X)[0], encoding)

        for piece in stream.again(marks, _mark, code):
            if piece is not None:
                yield tidied(piece) if is_sparse(piece) else np.asarray(piece, dtype)

    count, width, nnz = len(y.numbers), whole.width, own.nnz
    if encoding is not None:
        width = len(one_hot.coded_names(encoding))
        nnz = count * whole.width if one_hot.is_wide(width, whole.width) else None
    source = Source(each, Shares((count,)), width, dtype if nnz is None else np.dtype(float), nnz)

    def keep() -> Source:
        if source.nbytes <= backend.KEPT_BYTES:
            return Source.of(source.stacked())
        return Source.of(spilled(source)) if at_random else source

    return Batches(distributed.agreed(keep), encoding, y, weights, dropped)


def make_source(
    matrix: Matrix | Source, y: Any, weights: Any, setting: dict[str, Tree]
) -> tuple[Source, Any, Any]:
    """Return the source of the rows, with the labels and weights of this process's share of them.

    Processes that bring different rows make one table, and must agree on the `setting`.
    """
    source = matrix if isinstance(matrix, Source) else Source.of(matrix)
    if isinstance(matrix, jax.Array) and is_global(matrix):
        y, weights = _own_targets(matrix, y, weights)
    else:
        y, weights = on_host(y), on_host(weights)
        if not distributed.are_joined():
            return source, y, weights
    own = source.count
    y, weights = distributed.agreed(
        lambda: (labels.number_share(y, own), row_weights(weights, own))
    )
    labelled = source.with_targets(y.numbers, weights)
    if not (is_global(matrix) or labelled.is_one_of_several(y.classes.astype(str))):
        return source, y, weights
    form = {"the number of columns": source.width, "being sparse": source.is_sparse}
    source = source.joined(form | setting)
    return source, *labels.among_processes(y, weights, source.shares)


def own_entries(vector: Vector, X: jax.Array) -> np.ndarray:
    """Return the entries for this process's rows of `X`, which lies on several processes."""
    shards = map(np.asarray, distributed.own_shards(vector, X))
    return np.concatenate([np.zeros(0, vector.dtype), *shards])


def own_groups(groups: Any, X: Matrix | Source, source: Source, empty: np.ndarray) -> np.ndarray:
    """Return the groups of this process's rows of `X`, less the `empty` rows."""
    if isinstance(X, jax.Array) and is_global(X):
        return own_entries(np.asarray(as_vector("groups", on_host(groups), len(X))), X)
    given = as_vector("groups", on_host(groups), source.shares.own + len(empty))
    return np.delete(np.asarray(given), empty)


def _own_targets(X: jax.Array, y: Any, weights: Any) -> tuple[Any, np.ndarray | None]:
    """Pick this process's labels and weights. Each is sharded too, or whole on every process."""
    count = len(X)

    def checked() -> tuple[Any, Any]:
        return (
            as_vector("y", y, count) if is_global(y) else labels.number_share(on_host(y), count),
            as_vector("sample_weight", weights, count)
            if is_global(weights)
            else row_weights(on_host(weights), count),
        )

    y, weights = distributed.agreed(checked)
    numbers = y if is_global(y) else y.numbers
    distributed.refuse_differences({"y": numbers, "sample_weight": weights})
    own = own_entries(numbers, X)
    y = own if is_global(y) else y._replace(numbers=own)
    return y, None if weights is None else own_entries(weights, X)


def _first_pass(stream: BatchReader, baseline: bool) -> _FirstPass:
    found: list[TableStatistics] = []
    ys, all_weights = [], []

    def take(X: Any, y: Any, weights: Any) -> tuple[Mark, np.ndarray]:
        mark, empty = _mark(X), empty_rows(X, y)
        if len(empty) == np.shape(X)[0]:
            return mark, empty
        X, y, weights = _without(empty, np.shape(X)[0], X, y, weights)
        with counting_dropped(empty):
            # The weights are copied, as the reader may fill their memory again.
            weights = copy.copy(row_weights(weights, np.shape(X)[0]))
            statistics = TableStatistics.of(X, weights if baseline else None)
            ys.append(labels.number_share(y, statistics.rows))
            all_weights.append(weights)
            found[:] = [found[0].add(statistics) if found else statistics]
        return mark, empty

    batches = list(stream.read(take))
    if not found:
        raise ValueError("make_batches gave no rows. Check how they are read or filtered.")
    marks, empty = zip(*batches, strict=True)
    return _FirstPass(found[0], *labels.joined(ys, all_weights), list(marks), list(empty))


def _mark(X: Any) -> Mark:
    """Return the shape and the ends of a batch, which a shuffle or a new file would change."""
    if is_frame(X):
        return np.shape(X), hash(spell_ends(X))
    ends = X[np.array([0, -1])]
    entries = (ends.indices, ends.data) if is_sparse(ends) else (np.asarray(ends),)
    return np.shape(X), hash(tuple(each.tobytes() for each in entries))
