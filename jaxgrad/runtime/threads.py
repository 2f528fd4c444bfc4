"""Work through items on a pool of threads, a few ahead of the caller."""

import collections
import contextlib
import functools
import importlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from threadpoolctl import ThreadpoolController

from jaxgrad.runtime import backend


def ahead(work: Callable[[Any], Any], items: Iterable[Any], depth: int) -> Iterator[Any]:
    """Return each `work(item)` in order. Threads start at once, and keep `depth` items ahead.

    They have x64 enabled.
    """
    device = jax.default_device.value

    def run(item: Any) -> Any:
        with jax.enable_x64(True), jax.default_device(device):
            return work(item)

    futures = (_threads(os.getpid()).submit(run, item) for item in items)
    pending = collections.deque(itertools.islice(futures, depth))

    def results() -> Iterator[Any]:
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()

    return results()


def serial_blas_map(work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Return each `work(item)`, from all cores. Meanwhile BLAS starts no threads of its own."""
    with serial_blas():
        return list(ahead(work, items, 2 * backend.cores()))


@functools.cache
def find_blas() -> ThreadpoolController:
    """Return the BLAS libraries of NumPy and SciPy. The search takes longer than a small fit."""
    importlib.import_module("scipy.linalg")
    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """The limit is the whole process's, so the first caller sets it and the last one lifts it."""

    def __init__(self) -> None:
        self._lock, self._callers, self._lift = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._lift.enter_context(find_blas().limit(limits=1))
            self._callers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._lift.close()


_blas_limit = _BlasLimit()


def serial_blas() -> contextlib.AbstractContextManager[None]:
    """Return a context in which BLAS uses no threads, whose idle spinning would slow the pool's."""
    return _blas_limit


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process: a forked child inherits no threads."""
    return ThreadPoolExecutor(backend.cores(), thread_name_prefix="jaxgrad")
