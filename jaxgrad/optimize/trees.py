"""Look at the leaves of any pytree, and change some."""

from typing import Any

import jax


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def with_leaves(tree: Any, changes: dict[int, Any]) -> Any:
    """Return `tree` with the leaves at these places replaced."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, (dict(enumerate(leaves)) | changes).values())
