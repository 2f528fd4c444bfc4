"""A carry: state that the function threads through the steps, such as a key or running statistics.

Step k evaluates `fun` at xₖ with the carry cₖ, and gets cₖ₊₁ beside the value. Inside a run a carry
is a list of plain arrays, with each typed key as its bits.
"""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.methods.gd import UpdateState
from jaxgrad.optimize.pytrees import is_float_array, is_key, key_bits, unmasked
from jaxgrad.optimize.stepper import Evaluation, Method, Point, is_finite

Arrays = list[Any]


@dataclasses.dataclass(frozen=True)
class Carry:
    """The user's carry. Its leaves other than numbers and arrays pass through."""

    tree: Any

    @property
    def arrays(self) -> Arrays:
        """What is threaded, in the types that JAX computes in."""
        return [_as_array(leaf) for leaf in jax.tree.leaves(self.tree) if _is_threaded(leaf)]

    def holding(self, arrays: Arrays) -> Any:
        """Return a pytree like the user's, of these `arrays`."""
        each = iter(arrays)

        def filled(leaf: Any) -> Any:
            if is_key(leaf):
                return jax.random.wrap_key_data(next(each), impl=jax.random.key_impl(leaf))
            return next(each) if _is_threaded(leaf) else leaf

        return jax.tree.map(filled, self.tree)

    def arrays_of(self, returned: Any) -> Arrays:
        """Return the arrays of the carry that `fun` returned, which must be like the one it got."""
        named, structure = jax.tree.flatten_with_path(self.tree)
        leaves = jax.tree.leaves(returned)
        found: Any = jax.tree.structure(returned)
        if found != structure:
            raise TypeError(
                f"carry is {structure}, but fun returns {found} in its place. Return a carry of "
                "the same form: value, carry; or with has_aux=True: value, (carry, aux)."
            )
        arrays = []
        for (path, old), new in zip(named, leaves, strict=True):
            if not _is_threaded(old):
                continue
            before, after = _as_array(old), jnp.asarray(key_bits(new))
            fits = is_key(old) == is_key(new) and before.shape == after.shape
            if not fits or not (is_float_array(before) or _keeps_kind(after.dtype, before.dtype)):
                raise TypeError(
                    f"carry{jax.tree_util.keystr(path)} is {jax.typeof(old).str_short()}, but fun "
                    f"returns {jax.typeof(new).str_short()} for it. Start it in the shape and type "
                    "that fun returns, such as 0.0 for a float."
                )
            arrays.append(after.astype(before.dtype))
        return arrays


def _is_threaded(leaf: Any) -> bool:
    return isinstance(leaf, numbers.Number | np.ndarray | np.generic | jax.Array)


def _as_array(leaf: Any) -> Any:
    leaf = key_bits(unmasked("carry", leaf))
    if isinstance(leaf, jax.Array):
        return leaf
    return np.array(leaf, jax.dtypes.canonicalize_dtype(np.result_type(leaf)))


def _keeps_kind(found: np.dtype, wanted: np.dtype) -> bool:
    return np.can_cast(found, wanted, "same_kind")


class Carried(NamedTuple):
    """The `aux` of an evaluation in a run with a carry."""

    given: Arrays
    returned: Any
    aux: Any


@dataclasses.dataclass(frozen=True)
class Carrying:
    """A method that accepts every trial, with the carry for its trial in its state."""

    method: Method
    first: Arrays

    def init(self, x0: Array) -> UpdateState:
        return self.method.init(x0)._replace(carry=self.first)

    def advance(self, state: UpdateState, here: Point, evaluation: Evaluation) -> UpdateState:
        # An optimiser may pass over a bad batch, which must then spoil no statistics. Keys and
        # counters go on, or the same draw would fail for ever.
        is_good = is_finite(evaluation)
        carry = [
            jnp.where(is_good, new, old) if is_float_array(old) else new
            for old, new in zip(state.carry, evaluation.aux.returned, strict=True)
        ]
        return self.method.advance(state, here, evaluation)._replace(carry=carry)

    def __getattr__(self, hook: str) -> Any:
        return getattr(self.method, hook)
