"""Turn the numbers, lists and pytrees that users pass into pytrees of real arrays."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.optimize.trees import is_traced


def as_arrays(name: str, tree: Any) -> Any:
    """Return `tree` with real numbers and arrays as its leaves. A list of numbers is one array."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, int | float):
            return float(leaf)
        leaf = unmasked(name, leaf)
        try:
            traced = is_traced(leaf)
            array = leaf if isinstance(leaf, jax.Array) else (jnp if traced else np).asarray(leaf)
        except ValueError:
            raise ValueError(
                f"{name} has lists of unequal lengths. Pass a tuple of them."
            ) from None
        if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(
                f"{name} holds {type(leaf).__name__} of type {array.dtype}. "
                "Pass real numbers, arrays of them, or a pytree of those."
            )
        return unshared(array)

    return jax.tree.map(convert, tree, is_leaf=_is_number_list)


def as_start(name: str, tree: Any) -> Any:
    """Return `as_arrays`, with floats for integers that would not reach JAX whole."""
    arrays = as_arrays(name, tree)
    return jax.tree.map(lambda leaf: leaf.astype(float) if would_wrap(leaf) else leaf, arrays)


def unmasked(name: str, leaf: Any) -> Any:
    """Return `leaf` without its mask, which JAX would ignore. A masked entry is refused."""
    if not isinstance(leaf, np.ma.MaskedArray):
        return leaf
    if count := np.ma.count_masked(leaf):
        raise ValueError(
            f"{name} has masked entries ({count:,} of {leaf.size:,}), and JAX would read what lies "
            "under the mask. Drop them, as compressed() does, or fill them."
        )
    return leaf.data


def unshared(leaf: Any) -> Any:
    """Return a new view of a NumPy array.

    JAX remembers its float32 copy of each array object, and does not see a later change in place.
    """
    return leaf.view() if isinstance(leaf, np.ndarray) else leaf


def would_wrap(leaf: Any) -> bool:
    """Whether `leaf` holds NumPy integers that JAX would silently cut to 32 bits."""
    if not isinstance(leaf, np.ndarray | np.integer) or leaf.dtype.kind not in "iu":
        return False
    kept = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
    if kept.dtype == leaf.dtype or not leaf.size:
        return False
    return int(leaf.min()) < kept.min or int(leaf.max()) > kept.max


def _is_number_list(node: Any) -> bool:
    """Whether `node` is a list, or nested lists, of Python or NumPy numbers."""
    return (
        isinstance(node, list)
        and bool(node)
        and all(isinstance(each, numbers.Number) or _is_number_list(each) for each in node)
    )
