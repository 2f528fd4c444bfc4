"""A pytree with its scalars in a few vectors, and a `while_loop` that carries it so.

XLA gives each array a kernel and often a copy. Launching them is most of the time of a turn on a
small problem, and compiling them much of the first call.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxgrad.optimize.pytrees import is_traced

Tree = TypeVar("Tree")

# XLA fuses a stack of at most this many scalars with the arithmetic that makes them.
_GROUP = 8
# The type of the vector that holds a scalar of each type.
_HOLDERS = {np.dtype(each): np.dtype(each) for each in ("int32", "float32", "float64")}
_HOLDERS[np.dtype(bool)] = np.dtype("int32")

# For each leaf, its type if it is packed.
_Kinds = tuple[np.dtype | None, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed(Generic[Tree]):
    vectors: list[Array]
    others: list[Array]
    structure: PyTreeDef = dataclasses.field(metadata={"static": True})
    kinds: _Kinds = dataclasses.field(metadata={"static": True})

    def unpack(self) -> Tree:
        """Return the pytree. Outside a trace its scalars are NumPy's."""
        split = jnp.unstack if is_traced(self.vectors) else np.asarray
        scalars: dict[int, Any] = {}
        for group, vector in zip(_groups(self.kinds), self.vectors, strict=True):
            scalars.update(zip(group, split(vector), strict=True))
        others = iter(self.others)
        leaves = [
            next(others) if kind is None else scalars[index].astype(kind)
            for index, kind in enumerate(self.kinds)
        ]
        return jax.tree.unflatten(self.structure, leaves)


def pack(tree: Tree, stack: Callable[[list[Any]], Any] = jnp.stack) -> Packed[Tree]:
    """Return `tree` with its scalars joined by `stack`."""
    leaves, structure = jax.tree.flatten(tree)
    kinds = tuple(
        leaf.dtype if not leaf.ndim and leaf.dtype in _HOLDERS else None for leaf in leaves
    )
    vectors = [
        stack([leaves[index] for index in group]).astype(_HOLDERS[leaves[group[0]].dtype])
        for group in _groups(kinds)
    ]
    others = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind is None]
    return Packed(vectors, others, structure, kinds)


@functools.lru_cache(maxsize=256)
def _groups(kinds: _Kinds) -> list[list[int]]:
    """Return the places of the leaves in each vector."""
    alike: dict[np.dtype, list[int]] = {}
    for index, kind in enumerate(kinds):
        if kind is not None:
            alike.setdefault(_HOLDERS[kind], []).append(index)
    return [each[at : at + _GROUP] for each in alike.values() for at in range(0, len(each), _GROUP)]


def while_loop(
    goes_on: Callable[[Tree], Any],
    body: Callable[[Tree, Any], tuple[Tree, Any]],
    packed: Packed[Tree],
    extras: Any,
) -> tuple[Packed[Tree], Any]:
    """Repeat `tree, extras = body(tree, extras)` for as long as `goes_on(tree)`."""

    def turn(carry: tuple[Packed[Tree], Any]) -> tuple[Packed[Tree], Any]:
        tree, extras = body(carry[0].unpack(), carry[1])
        return pack(tree), extras

    return jax.lax.while_loop(lambda carry: goes_on(carry[0].unpack()), turn, (packed, extras))
