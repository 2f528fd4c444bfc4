"""Compile a function with the options that suit an outermost program on the current device."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxgrad import backend

# On so little data, the time to compile is all that counts.
_FEW_CELLS = 8192


def outermost(
    function: Callable[..., Any], static: str | None = None, *, is_foreign: bool = False
) -> Any:
    """Return `function` jitted. Inside another trace, which refuses options, it has none.

    A function `is_foreign` if it calls the user's code, which the quickest compiler may not suit.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        leaves, options = jax.tree.leaves(args), {}
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            options = backend.tuning().loop_options
            cells = (math.prod(getattr(each, "shape", ())) for each in leaves)
            if not is_foreign or sum(cells) <= _FEW_CELLS:
                options = options | backend.quick_options()
        return jitted(function, options, static)(*args)

    return call


def jitted(
    function: Callable[..., Any], options: dict[str, Any], static: str | None = None
) -> Callable[..., Any]:
    """Return `function` jitted with these compiler `options`, the same object every time."""
    return _jitted(function, static, tuple(options.items()))


@functools.cache
def _jitted(function: Any, static: str | None, options: Any) -> Callable[..., Any]:
    return jax.jit(function, static_argnames=static, compiler_options=dict(options) or None)
