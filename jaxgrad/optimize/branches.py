"""Choose between pytrees, in NumPy or in a trace, without work that `vmap` would not skip."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

Tree = TypeVar("Tree")

_NUMPY = np.ndarray, np.generic


def namespace(array: Array | np.ndarray | np.generic) -> ModuleType:
    """Return NumPy for one of its arrays or scalars, and otherwise `jax.numpy`."""
    return np if isinstance(array, _NUMPY) else jnp


def select(condition: Array, chosen: Tree | float, otherwise: Tree | float) -> Tree:
    """Return one of two pytrees of the same shape. In NumPy it costs far less than `where`."""
    if isinstance(condition, _NUMPY):
        return cast(Tree, chosen if condition else otherwise)
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, otherwise)


def only_if(condition: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Return `compute()` if `condition` holds. Under `vmap` it runs if any member needs it."""
    if isinstance(condition, _NUMPY):
        return compute() if condition else otherwise
    kept = jax.tree.map(jnp.asarray, otherwise)
    return jax.lax.cond(
        _anywhere(condition), lambda: select(condition, compute(), kept), lambda: kept
    )


@custom_vmap
def _anywhere(condition: Array) -> Array:
    return condition


@_anywhere.def_vmap
def _over_members(count: int, mapped: Any, condition: Array) -> tuple[Array, bool]:
    return _anywhere(condition.any()), False
