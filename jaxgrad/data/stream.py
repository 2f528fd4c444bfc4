"""Read a user's batches pass after pass, or copy them to where any row is quick to reach."""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import jax
import numpy as np

from jaxgrad.data.frames import is_frame, native
from jaxgrad.data.meshes import on_host
from jaxgrad.data.pieces import Pieces
from jaxgrad.data.validation import as_matrix
from jaxgrad.runtime import backend

_FRESH = (
    "The fit reads the batches several times. Pass a function that returns a new iterator over "
    "the same batches, in the same order, each time it is called."
)
_END = object()


class Stream:
    """The batches of `make_batches`: each is `(X, y)` or `(X, y, sample_weight)`."""

    def __init__(self, make_batches: Any) -> None:
        if isinstance(make_batches, Iterator):
            raise TypeError(f"make_batches is an iterator, which can be read only once. {_FRESH}")
        if not callable(make_batches) and not isinstance(make_batches, Iterable):
            raise TypeError(f"make_batches is {type(make_batches).__name__}. {_FRESH}")
        self._open = make_batches if callable(make_batches) else lambda: make_batches
        # The user's code runs under the user's setting.
        self._x64 = bool(jax.enable_x64.value)

    def read(self, take: Callable[[Any, Any, Any], Any]) -> Iterator[Any]:
        """Yield `take(X, y, sample_weight)` for each batch that has rows: a frame, or a matrix."""
        with jax.enable_x64(self._x64):
            batches = iter(self._open())
        for number in itertools.count():
            with _blaming(number):
                with jax.enable_x64(self._x64):
                    batch: Any = next(batches, _END)
                if batch is _END:
                    return
                if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                    raise TypeError("Yield a tuple (X, y) or (X, y, sample_weight).")
                X, y, weights = map(on_host, (native(batch[0]), *batch[1:], None)[:3])
                if np.shape(X)[:1] == (0,):
                    continue
                taken = take(X if is_frame(X) else as_matrix(X), y, weights)
            yield taken

    def again(self, marks: list[Any], mark: Callable[[Any], Any], code: Any) -> Iterator[Any]:
        """Yield `code(X)` for each batch, if `mark(X)` is what the first pass found."""
        expected = iter(marks)

        def take(X: Any, *_: Any) -> Any:
            if mark(X) != next(expected, _END):
                raise ValueError(f"It differs from the first pass. {_FRESH}")
            return code(X)

        yield from self.read(take)
        if missing := len(list(expected)):
            raise ValueError(
                f"make_batches gave {len(marks):,} batches at first, and then "
                f"{len(marks) - missing:,}. {_FRESH}"
            )


@contextlib.contextmanager
def _blaming(number: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        where = f"In batch {number} of make_batches, counting from 0"
        for kind in (TypeError, ValueError):
            if isinstance(error, kind):
                raise kind(f"{where}: {error}") from error
        raise RuntimeError(f"{where}: {error!r}") from error


def collected(table: Pieces) -> Any:
    """Return one process's pieces as one matrix: in memory, or if large spilled to disk."""
    count, width = table.shape
    if table.nnz is None:
        with _explained(table.nbytes), _Buffer(table.shape, table.dtype) as entries:
            for _, piece in table.each():
                entries.append(piece)
            return entries.filled()
    from scipy.sparse import csr_array

    index = np.dtype(np.int32 if max(table.nnz, width) < 2**31 else np.int64)
    ends = np.zeros(count + 1, index)
    with (
        _explained(table.nbytes + table.nnz * index.itemsize),
        _Buffer((table.nnz,), table.dtype) as data,
        _Buffer((table.nnz,), index) as columns,
    ):
        for start, piece in table.each():
            data.append(piece.data)
            columns.append(piece.indices)
            ends[start : start + len(piece.indptr)] = ends[start] + piece.indptr
        return csr_array((data.filled(), columns.filled(), ends), table.shape)


class _Buffer:
    """An array of at most this shape, filled from the top.

    A file is mapped only once it is written. On a full disk a write raises, where a store to a map
    would kill the process with SIGBUS.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype, self.length = shape, dtype, 0

    def __enter__(self) -> "_Buffer":
        is_small = math.prod(self.shape) * self.dtype.itemsize <= backend.KEPT_BYTES
        # The file has no name, and is gone when the map is.
        self.store: np.ndarray | IO[bytes] = (
            np.empty(self.shape, self.dtype) if is_small else tempfile.TemporaryFile()
        )
        return self

    def __exit__(self, *_: object) -> None:
        if not isinstance(self.store, np.ndarray):
            self.store.close()

    def append(self, rows: np.ndarray) -> None:
        if isinstance(self.store, np.ndarray):
            self.store[self.length : self.length + len(rows)] = rows
        else:
            self.store.write(np.ascontiguousarray(rows, self.dtype).data)
        self.length += len(rows)

    def filled(self) -> np.ndarray:
        if isinstance(self.store, np.ndarray):
            return self.store[: self.length]
        self.store.flush()
        return np.memmap(self.store, self.dtype, "r+", shape=(self.length, *self.shape[1:]))


@contextlib.contextmanager
def _explained(nbytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"solver='sgd' copies the rows of make_batches, up to {nbytes / 1e6:,.0f} MB, to the "
            f"temporary folder {tempfile.tempdir!r}, which cannot take them ({error.strerror}). "
            "Free some space or set TMPDIR to a larger disk, or use solver='auto' or partial_fit, "
            "which make no copy.",
        ) from error
