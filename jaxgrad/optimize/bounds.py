"""Read bounds and L1 weights, which may be numbers or partial pytrees, as flat vectors."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.optimize.pytrees import Layout, is_traced, unmasked
from jaxgrad.optimize.region import Region


def make_region(lower: Any, upper: Any, l1: Any, layout: Layout, method: str) -> Region:
    """Return the bounds or the L1 weights, as flat vectors."""
    weights = None
    if not (l1 is None or (isinstance(l1, numbers.Real) and l1 == 0)):
        weights = _spread("l1", l1, 0.0, layout, "x0")
        if not is_traced(weights) and not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError("l1 is negative or infinite somewhere. Pass weights of 0 or more.")
    if weights is not None and (is_traced(weights) or weights.any()):
        if method not in ("lbfgs", "gd", "fixed_gd"):
            raise ValueError("l1 is not honoured by this method. Pass method='lbfgs' or 'gd'.")
        if lower is not None or upper is not None:
            raise ValueError(
                "l1 cannot be combined with lower or upper. With lower=0 the penalty is smooth: "
                "add l1 * x.sum() to the function."
            )
        return Region(l1=weights)
    if lower is None and upper is None:
        return Region()
    return Region(bounds=make_ends(lower, upper, layout, "x0"))


def make_ends(lower: Any, upper: Any, layout: Layout, of: str) -> tuple[Any, Any]:
    """Return the lower and the upper ends for what has this `layout`, and is called `of`."""
    low = _spread("lower", lower, -np.inf, layout, of)
    high = _spread("upper", upper, np.inf, layout, of)
    if not is_traced((low, high)):
        empty = np.flatnonzero((low > high) | (low == np.inf) | (high == -np.inf))
        if empty.size:
            raise ValueError(
                f"lower is {low[empty[0]]} and upper is {high[empty[0]]} for entry {empty[0]} of "
                f"{of}, so nothing lies between them. Pass lower <= upper."
            )
    return low, high


def _spread(name: str, given: Any, default: float, layout: Layout, of: str) -> Any:
    """Return a flat vector from a number, or from a pytree that covers `layout` or its branches."""
    xp: Any = jnp if is_traced(given) else np
    given = jax.tree.map(lambda leaf: unmasked(name, leaf), given)

    def filled(entry: Any) -> Any:
        if isinstance(entry, list | tuple):
            return [filled(each) for each in entry]
        return default if entry is None else entry

    def over(entry: Any, part: Any) -> list[Any]:
        # One level at a time, as a list is a branch or an array according to what `x0` has.
        structure: Any
        if part is None:  # A leaf of a model that is not fitted.
            return []
        if isinstance(entry, Mapping) and not isinstance(part, jax.ShapeDtypeStruct):
            named = _by_name(part)
            if unknown := [key for key in entry if key not in named]:
                raise ValueError(f"{of} has no {unknown[0]!r}, only {', '.join(map(repr, named))}")
            return [piece for key, each in named.items() for piece in over(entry.get(key), each)]
        entries, structure = jax.tree.flatten(entry, lambda node: node is not entry)
        if entries and entries[0] is not entry and not isinstance(part, jax.ShapeDtypeStruct):
            pairs = zip(entries, structure.flatten_up_to(part), strict=True)
            return [piece for pair in pairs for piece in over(*pair)]
        values = xp.asarray(filled(entry), layout.dtype)
        return [xp.broadcast_to(values, leaf.shape).ravel() for leaf in jax.tree.leaves(part)]

    try:
        flat = xp.concatenate(over(given, layout.abstract()))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} does not fit {of} ({error}). Pass a number, or a pytree like it with None "
            "where there is none."
        ) from None
    if xp is np and np.isnan(flat).any():
        raise ValueError(f"{name} has NaN. Pass None where there is none.")
    return flat


def _by_name(branch: Any) -> dict[Any, Any]:
    """Return the children of a pytree under their keys, attribute names or indices."""
    children = jax.tree.leaves_with_path(branch, lambda node: node is not branch)
    return {
        getattr(key, "key", getattr(key, "name", getattr(key, "idx", key))): child
        for (key,), child in children
    }
