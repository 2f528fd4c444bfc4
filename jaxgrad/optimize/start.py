"""Read a start: which of its leaves are fitted, and whether it asks for float64.

In dicts, lists and tuples every number is fitted. An object that holds float arrays is a model, and
of a model only floats are: its integers are sizes, indices and counters. Switches, functions and
text pass through, as do a layer that has a switch and no arrays, such as Equinox's `Dropout`, and
Flax's variables other than `Param`.
"""

import dataclasses
import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxgrad.optimize.pytrees import (
    as_arrays,
    has_precision,
    is_float_array,
    is_key,
    is_number_list,
    is_traced,
    would_wrap,
)
from jaxgrad.optimize.result import Result


@dataclasses.dataclass(frozen=True)
class Start:
    """A start, parted into what is fitted and what passes through."""

    x: Any  # Real numbers and arrays, with None for each leaf that is not fitted.
    rest: dict[int, Any]  # Those leaves, by their places in `structure`.
    structure: Any
    is_double: bool  # Whether `x` is Python numbers or float64 NumPy.

    def completed(self, x: Any) -> Any:
        """Return a pytree like `self.x` with the rest put back."""
        if not self.rest:
            return x
        fitted, places = iter(jax.tree.leaves(x)), range(self.structure.num_leaves)
        leaves = [self.rest[at] if at in self.rest else next(fitted) for at in places]
        return jax.tree.unflatten(self.structure, leaves)

    def complete(self, result: Result) -> Result:
        """Return `result` with the rest put back in its `x`."""
        return dataclasses.replace(result, x=self.completed(result.x)) if self.rest else result


def read_start(name: str, tree: Any) -> Start:
    """Check a start, and part it."""
    named, structure = jax.tree.flatten_with_path(tree, is_number_list)
    for path, leaf in named:
        if is_key(leaf) or _is_raw_key(leaf):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} is a PRNG key, which cannot be fitted and "
                "would draw the same numbers on every step. Take it out, and pass it as carry, "
                "or in args or data."
            )
    leaves, is_fitted = [leaf for _, leaf in named], [*_fitted(tree, False, False)]
    rest = {at: leaf for at, leaf in enumerate(leaves) if not is_fitted[at]}
    arrays = [None if at in rest else _as_array(name, leaf) for at, leaf in enumerate(leaves)]
    if not any(np.size(leaf) for leaf in arrays if leaf is not None):
        held = f"{type(leaves[min(rest)]).__name__} and no numbers to fit" if rest else "no numbers"
        raise ValueError(f"{name} holds {held}. Pass a number, an array or a pytree of them.")
    typed = {leaf.dtype for leaf in jax.tree.leaves(arrays) if has_precision(leaf)}
    is_double = not any(isinstance(leaf, jax.Array) for leaf in arrays) and (
        not typed or np.dtype(np.float64) in typed
    )
    return Start(jax.tree.unflatten(structure, arrays), rest, structure, is_double)


def _as_array(name: str, leaf: Any) -> Any:
    array = as_arrays(name, leaf)
    return array.astype(float) if would_wrap(array) else array


def _is_raw_key(leaf: Any) -> bool:
    """Whether `leaf` looks like what `jax.random.PRNGKey` returns."""
    return isinstance(leaf, jax.Array) and leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,)


def _fitted(node: Any, in_object: bool, in_model: bool) -> Iterator[bool]:
    """Yield whether each leaf of `node` is fitted."""
    children = jax.tree.leaves(node, lambda each: each is not node or is_number_list(each))
    if len(children) == 1 and children[0] is node:
        is_number = isinstance(node, numbers.Number) or hasattr(node, "__array__")
        is_number |= isinstance(node, list | range)
        is_fixed = (in_object and _kind(node) == "b") or (in_model and _kind(node) in "iu")
        yield is_number and not is_fixed and not isinstance(node, str)
        return
    if node is not None and not isinstance(node, Mapping | list | tuple):
        leaves = jax.tree.leaves(node, is_number_list)
        has_arrays = _has_arrays(leaves)
        is_setting = in_model and not has_arrays and any(_kind(leaf) == "b" for leaf in leaves)
        if is_setting or _is_flax_state(node):
            yield from [False] * len(leaves)
            return
        in_object, in_model = True, in_model or has_arrays
    for child in children:
        yield from _fitted(child, in_object, in_model)


def _kind(leaf: Any) -> str:
    """Return NumPy's letter for the type of `leaf`."""
    if isinstance(leaf, int | list) and not is_traced(leaf):
        leaf = np.asarray(jax.tree.leaves(leaf))
    return getattr(getattr(leaf, "dtype", None), "kind", "O")


def _has_arrays(leaves: list[Any]) -> bool:
    floats = [leaf for leaf in leaves if is_float_array(leaf)]
    # Where `jit` has made arrays of Python's integers, it has made them of its floats too.
    were_numbers = is_traced([leaf for leaf in leaves if _kind(leaf) == "i"])
    return any(map(has_precision, floats)) if were_numbers else bool(floats)


def _is_flax_state(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Whoever holds such a variable has imported it.
    return nnx is not None and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
