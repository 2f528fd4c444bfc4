"""Read a user's batches pass after pass, and spill a long stream of them to disk."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxgrad.data.blocks import Matrix, Tree
from jaxgrad.data.distributed import on_host
from jaxgrad.data.frames import Frame, is_frame, native
from jaxgrad.data.sources import Source
from jaxgrad.data.validation import as_matrix

Found = TypeVar("Found")
Take = Callable[[Frame, ArrayLike, ArrayLike | None], Found]

_FRESH = (
    "The fit reads the batches several times. Pass a function that returns a new iterator over "
    "the same batches, in the same order, each time it is called."
)
_END = object()


class BatchReader:
    """The batches of `make_batches`: each is `(X, y)` or `(X, y, sample_weight)`."""

    def __init__(self, make_batches: object) -> None:
        if isinstance(make_batches, Iterator):
            raise TypeError(f"make_batches is an iterator, which can be read only once. {_FRESH}")
        if not callable(make_batches) and not isinstance(make_batches, Iterable):
            raise TypeError(f"make_batches is {type(make_batches).__name__}. {_FRESH}")
        self._open = make_batches if callable(make_batches) else lambda: make_batches
        # The user's code runs under the user's setting.
        self._x64 = bool(jax.enable_x64.value)

    def read(self, take: Take[Found]) -> Iterator[Found]:
        """Yield `take(X, y, sample_weight)` for each batch that has rows: a frame, or a matrix."""
        with jax.enable_x64(self._x64):
            batches = iter(self._open())
        for number in itertools.count():
            with _blaming(number):
                with jax.enable_x64(self._x64):
                    batch: object = next(batches, _END)
                if batch is _END:
                    return
                if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                    raise TypeError("Yield a tuple (X, y) or (X, y, sample_weight).")
                X, y, weights = map(on_host, (native(batch[0]), *batch[1:], None)[:3])
                if np.shape(X)[:1] == (0,):
                    continue
                taken = take(X if is_frame(X) else as_matrix(X), y, weights)
            yield taken

    def again(
        self, marks: list[Tree], mark: Callable[[Frame], Tree], code: Callable[[Frame], Found]
    ) -> Iterator[Found]:
        """Yield `code(X)` for each batch, if `mark(X)` is what the first pass found."""
        expected = iter(marks)

        def take(X: Frame, *_: object) -> Found:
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


def spilled(source: Source) -> Matrix:
    """Return the rows of a stream as one matrix in temporary files, where any is quick to reach.

    A file is mapped only once it is written. On a full disk a write raises, where a store to a map
    would kill the process with SIGBUS. It has no name, and is gone when the map is.
    """
    index = np.dtype(np.int32 if max(source.nnz or 0, source.width) < 2**31 else np.int64)
    nbytes, shape = source.nbytes + (source.nnz or 0) * index.itemsize, (source.count, source.width)
    with _explained(nbytes), tempfile.TemporaryFile() as data, tempfile.TemporaryFile() as columns:
        if not source.is_sparse:
            data.writelines(np.ascontiguousarray(each, source.dtype).data for each in source.read())
            return _mapped(data, source.dtype).reshape(shape)
        from scipy.sparse import csr_array

        ends = np.zeros(source.count + 1, index)
        for start, piece in source.numbered():
            data.write(np.ascontiguousarray(piece.data, source.dtype).data)
            columns.write(np.ascontiguousarray(piece.indices, index).data)
            ends[start : start + len(piece.indptr)] = ends[start] + piece.indptr
        return csr_array((_mapped(data, source.dtype), _mapped(columns, index), ends), shape)


def _mapped(file: IO[bytes], dtype: np.dtype) -> np.ndarray:
    file.flush()
    return np.memmap(file, dtype, "r+") if file.tell() else np.zeros(0, dtype)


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
