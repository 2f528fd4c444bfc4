"""Enable x64 for one call of a user's function, and leave the user's own float32 code working.

JAX remembers the copy that it made of a NumPy array for as long as some trace holds that copy,
whichever precision it was made in. So a function that closes over an array would be traced in
float64 with rounded numbers, and after that trace the user's `jnp.ones(3) * array` would crash.
The first use of `local_x64` gives JAX the same cache, with an entry for each precision.
"""

import contextlib
import functools
import weakref
from typing import Any

import jax
import numpy as np
from jax._src import dtypes, literals

_copies: dict[tuple[int, np.dtype], tuple[weakref.ref[Any], weakref.ref[Any]]] = {}


def local_x64() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which this thread has x64 enabled."""
    if jax.enable_x64.value:
        return contextlib.nullcontext()
    _cache_by_precision()
    return jax.enable_x64(True)


@functools.cache
def _cache_by_precision() -> None:
    dtypes.register_canonicalize_value_handler(np.ndarray, _canonical)


def _canonical(array: np.ndarray) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    key = id(array), dtype
    if (entry := _copies.get(key)) and entry[0]() is array and (copy := entry[1]()) is not None:
        return copy
    copy = literals.TypedNdArray(np.asarray(array, dtype))
    forget = functools.partial(_copies.pop, key)  # The dead reference serves as `pop`'s default.
    _copies[key] = weakref.ref(array, forget), weakref.ref(copy, forget)
    return copy
