"""Work through items on a pool of threads, a few ahead of the caller."""

import collections
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from threadpoolctl import ThreadpoolController

from jaxgrad.runtime import backend

# The limit is the whole process's, so two callers at once could leave it in place.
_BLAS_LOCK = threading.Lock()


def ahead(work: Callable[[Any], Any], items: Iterable[Any], depth: int) -> Iterator[Any]:
    """Return each `work(item)` in order. Threads start at once, and keep `depth` items ahead.

    They have x64 enabled.
    """
    device = backend.default_device()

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
    with _BLAS_LOCK, _blas().limit(limits=1):
        return list(ahead(work, items, 2 * backend.cores()))


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process: a forked child inherits no threads."""
    return ThreadPoolExecutor(backend.cores(), thread_name_prefix="jaxgrad")
