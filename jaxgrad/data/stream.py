"""Read a user's batches pass after pass, and name the one at fault when anything goes wrong."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgrad import backend
from jaxgrad.data.meshes import on_host
from jaxgrad.data.pieces import Pieces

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
        """Yield `take(X, y, sample_weight)` for each batch that has rows."""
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
                if np.shape(batch[0])[:1] == (0,):
                    continue
                taken = take(*map(on_host, (*batch, None)[:3]))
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


def collected(table: Pieces) -> Any:
    """Return one process's pieces as one matrix: in memory, or if large in a temporary file."""
    count, width = table.shape
    if table.nnz is None:
        cells = _room((count, width), table.dtype)
        for start, piece in table.each():
            cells[start : start + len(piece)] = piece
        return cells
    from scipy.sparse import csr_array

    index = np.dtype(np.int32 if max(table.nnz, width) < 2**31 else np.int64)
    data, columns = _room((table.nnz,), table.dtype), _room((table.nnz,), index)
    ends = np.zeros(count + 1, index)
    for start, piece in table.each():
        low = ends[start]
        data[low : low + piece.nnz], columns[low : low + piece.nnz] = piece.data, piece.indices
        ends[start : start + len(piece.indptr)] = low + piece.indptr
    return csr_array((data[: ends[-1]], columns[: ends[-1]], ends), table.shape)


def _room(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if np.prod(shape) * dtype.itemsize <= backend.KEPT_BYTES:
        return np.empty(shape, dtype)
    # The file has no name, and is gone when the map is.
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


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
