"""Chunked `vmap`: run a vmapped loop on a few hundred members of the batch at a time.

A vmapped loop turns every member until the slowest has ended, and on a CPU a large batch leaves the
cache on each turn. A small chunk stays in cache, and waits only for its own slowest member.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxgrad.optimize.pytrees import with_leaves
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import standard_jax


def in_chunks(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, which may not be differentiated."""
    most = backend.tuning().vmap_chunk
    # A batch that is spread over devices would have to be gathered to be cut into chunks.
    if not most or jax.device_count() > 1:
        return function(*args)
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda leaves: function(*jax.tree.unflatten(structure, leaves)))
    # A function that prints, or asks which member it is in, must see the caller's own batch.
    if flat.trace(leaves).jaxpr.effects:
        return flat(leaves)
    chunked = custom_vmap(flat)

    @chunked.def_vmap
    @standard_jax()
    def batched(count: int, mapped: list[list[bool]], leaves: list[Any]) -> tuple[Any, Any]:
        chunks = -(-count // most)
        own = {index: leaf for index, leaf in enumerate(leaves) if mapped[0][index]}
        solve = jax.vmap(lambda own: flat(with_leaves(leaves, own)))
        if chunks < 2:
            results = solve(own)
        else:
            # The last member is repeated to fill the last chunk.
            members = jnp.arange(chunks * -(-count // chunks), dtype=jnp.int32).reshape(chunks, -1)
            results = jax.lax.map(
                lambda picked: solve(jax.tree.map(lambda leaf: leaf[picked], own)),
                jnp.minimum(members, count - 1),
            )
            results = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:count], results)
        return results, jax.tree.map(lambda _: True, results)

    return chunked(leaves)
