"""Work through items on a pool of threads, a few ahead of the caller."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxgrad.runtime import backend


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


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process: a forked child inherits no threads."""
    return ThreadPoolExecutor(backend.cores(), thread_name_prefix="jaxgrad")
