"""Arithmetic that is written once, and runs in NumPy on its arrays and as one program on JAX's."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxgrad.runtime.programs import jitted


def host_or_device(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function to be jitted if its first argument is a JAX array."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = jitted(function, static)

        @functools.wraps(function)
        def call(first: Any, *rest: Any) -> Any:
            return (compiled if isinstance(first, jax.Array) else function)(first, *rest)

        return call

    return decorate
