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


_blas_owner = threading.Lock()


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread, as the idle spinning of more would slow the pool's.

    Only the thread that set a limit can lift it, so one caller at a time does both.
    """
    with contextlib.ExitStack() as stack:
        if _blas_owner.acquire(blocking=False):
            stack.callback(_blas_owner.release)
            stack.enter_context(find_blas().limit(limits=1))
        yield


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process: a forked child inherits no threads."""
    return ThreadPoolExecutor(backend.cores(), thread_name_prefix="jaxgrad")
