"""The user's pytrees: read them as real arrays, and flatten them to the stepper's vector."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.distributed import on_host
from jaxgrad.data.validation import refuse_masked


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The structure of `x`. Its leaves lie end to end, in the order of `jax.tree.leaves`."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def flatten(self, tree: Any) -> Array:
        leaves = jax.tree.leaves(tree)
        return jnp.concatenate([jnp.ravel(jnp.asarray(leaf, self.dtype)) for leaf in leaves])

    def unflatten(self, flat: Any) -> Any:
        """Split the last axis of a JAX or NumPy array into the leaves."""
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(flat[..., start:stop].reshape((*flat.shape[:-1], *shape)))
            start = stop
        return jax.tree.unflatten(self.structure, leaves)

    def abstract(self) -> Any:
        """Return a stand-in for `x` to trace with."""
        return jax.tree.unflatten(
            self.structure, [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]
        )


def layout_of(tree: Any) -> Layout:
    """Return the layout of a pytree of arrays, in one float type of at least 32 bits."""
    leaves, structure = jax.tree.flatten(tree)
    # Integers and Python's numbers have no precision of their own.
    typed = [leaf.dtype for leaf in leaves if has_precision(leaf)]
    dtype = np.float64 if not typed or np.dtype(np.float64) in typed else np.float32
    shapes = tuple(np.shape(leaf) for leaf in leaves)
    return Layout(structure, shapes, jax.dtypes.canonicalize_dtype(dtype))


def has_precision(leaf: Any) -> bool:
    """Whether `leaf` is a float whose type was chosen, unlike that of a Python number."""
    return is_float_array(leaf) and not getattr(leaf, "weak_type", False)


def is_float_array(leaf: Any) -> bool:
    """Whether `leaf` is a NumPy or JAX float, of any shape."""
    is_array = isinstance(leaf, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.floating)


def as_arrays(name: str, tree: Any) -> Any:
    """Return `tree` with real numbers and arrays as its leaves. A list of numbers is one array."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, int | float):
            return float(leaf)
        if is_key(leaf):
            return leaf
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

    return jax.tree.map(convert, tree, is_leaf=is_number_list)


def as_numpy(array: Any) -> np.ndarray:
    """Return an array in NumPy, wherever it lies."""
    return np.asarray(on_host(array))


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is an array of typed PRNG keys."""
    is_extended = isinstance(leaf, jax.Array) and not isinstance(leaf.dtype, np.dtype)
    return is_extended and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_bits(leaf: Any) -> Any:
    """Return the integers of a typed key, and any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def unmasked(name: str, leaf: Any) -> Any:
    """Return `leaf` without its mask, which JAX would ignore. A masked entry is refused."""
    refuse_masked(name, leaf)
    return leaf.data if isinstance(leaf, np.ma.MaskedArray) else leaf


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


def is_number_list(node: Any) -> bool:
    """Whether `node` is a list, or nested lists, of Python or NumPy numbers."""
    return (
        isinstance(node, list)
        and bool(node)
        and all(isinstance(each, numbers.Number) or is_number_list(each) for each in node)
    )


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def with_leaves(tree: Any, changes: dict[int, Any]) -> Any:
    """Return `tree` with the leaves at these places replaced."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, (dict(enumerate(leaves)) | changes).values())
