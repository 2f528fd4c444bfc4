"""Compile a loop of small operations into one machine-code routine for a CPU."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata


def call_natively(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` inside a CPU program, compiled whole into one machine-code routine.

    XLA's runtime otherwise schedules each operation of a loop by itself, which costs far more
    than an operation on 32 numbers. These attributes are how XLA marks its own small loops.
    """
    return set_xla_metadata(jax.jit(function)(*args), xla_cpu_small_call="true", inlineable="false")


def at(array: Array, index: Array) -> Array:
    """Return `array[index]`, without the work of allowing a negative index."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def put(array: Array, index: Array, value: Array) -> Array:
    """Return `array.at[index].set(value)` in the same way."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)
