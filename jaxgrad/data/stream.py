"""Read a user's batches pass after pass, and name the one at fault when anything goes wrong."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgrad.data.columns import is_frame, native
from jaxgrad.data.meshes import on_host
from jaxgrad.data.tables import as_matrix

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
