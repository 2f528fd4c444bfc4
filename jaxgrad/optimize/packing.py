"""A `while_loop` that carries its scalars in a few vectors.

XLA gives each carried array a kernel and often a copy, and launching them is most of the time of a
turn on a small problem.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Carry = TypeVar("Carry")

# XLA fuses a stack of at most this many scalars with the arithmetic that makes them.
_GROUP = 8


def while_loop(
    goes_on: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """Do what `jax.lax.while_loop` does."""
    leaves, structure = jax.tree.flatten(carry)
    kinds: dict[str, list[int]] = {}
    for index, leaf in enumerate(leaves):
        if not leaf.ndim and leaf.dtype.name in ("bool", "int32", "float32", "float64"):
            kinds.setdefault(leaf.dtype.name.replace("bool", "int32"), []).append(index)
    groups = [
        kind[at : at + _GROUP] for kind in kinds.values() for at in range(0, len(kind), _GROUP)
    ]

    def pack(carry: Carry) -> tuple[list[Array], dict[int, Array]]:
        loose = dict(enumerate(jax.tree.leaves(carry)))
        return [jnp.stack([loose.pop(index) for index in group]) for group in groups], loose

    def unpack(packed: tuple[list[Array], dict[int, Array]]) -> Carry:
        found = dict(packed[1])
        for group, vector in zip(groups, packed[0], strict=True):
            for index, scalar in zip(group, jnp.unstack(vector), strict=True):
                found[index] = scalar.astype(leaves[index].dtype)
        return jax.tree.unflatten(structure, [found[index] for index in range(len(leaves))])

    return unpack(
        jax.lax.while_loop(
            lambda packed: goes_on(unpack(packed)),
            lambda packed: pack(body(unpack(packed))),
            pack(carry),
        )
    )
