"""Preparation that is written once, and runs in NumPy for a CPU and as one program on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgrad.data.tables import Table


def host_or_device(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function to be jitted unless its first argument is a NumPy array."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def call(first: Table, *rest: Any) -> Any:
            return (function if isinstance(first, np.ndarray) else jitted)(first, *rest)

        return call

    return decorate


def round_up(count: int, unit: int) -> int:
    """Return the least multiple of `unit` that is `count` or more."""
    return -(-count // unit) * unit
