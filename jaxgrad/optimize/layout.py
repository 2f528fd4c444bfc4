"""Between the user's pytree and the flat vector that the stepper works on."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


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
    typed = [leaf.dtype for leaf in leaves if _has_precision(leaf)]
    dtype = np.float64 if not typed or np.dtype(np.float64) in typed else np.float32
    shapes = tuple(np.shape(leaf) for leaf in leaves)
    return Layout(structure, shapes, jax.dtypes.canonicalize_dtype(dtype))


def _has_precision(leaf: Any) -> bool:
    is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
    return is_float and not getattr(leaf, "weak_type", False)
