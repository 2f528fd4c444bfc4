"""Any Optax optimiser as a method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgrad.capture import Captured, capture
from jaxgrad.optimize.gd import UpdateState
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point


class OptaxMethod(NamedTuple):
    """An optimiser's two functions, over flat vectors. Make one with `optax_method`."""

    begin: Captured
    update: Captured
    region: Region = Region()

    def init(self, x0: Array) -> UpdateState:
        return UpdateState(x0, self.begin(x0))

    def advance(self, state: UpdateState, here: Point, evaluation: Evaluation) -> UpdateState:
        move, memory = self.update(state.trial, evaluation.value, evaluation.grad, state.memory)
        return UpdateState(self.region.clip(state.trial + move), memory)


def optax_method(
    optimiser: Any,
    x0: Array,
    unflatten: Callable[[Array], Any],
    value_fn: Callable[[Any], Array],
) -> OptaxMethod:
    """Wrap `optimiser` for vectors like `x0`. A new one of the same kind compiles nothing.

    It sees parameters as `unflatten` shapes them, so masks and per-layer rules work. `value_fn` is
    the objective of those, which only optimisers with a line search of their own call.
    """
    import optax

    optimiser = optax.with_extra_args_support(optimiser)

    def begin(x: Array) -> Any:
        return _strongly_typed(optimiser.init(unflatten(x)))

    def update(x: Array, value: Array, grad: Array, memory: Any) -> tuple[Array, Any]:
        grads = unflatten(grad)
        extras = {"value": value, "grad": grads, "value_fn": value_fn}
        updates, following = optimiser.update(grads, memory, unflatten(x), **extras)
        following = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), following, memory)
        return ravel_pytree(updates)[0].astype(x.dtype), following

    vector = jax.ShapeDtypeStruct(x0.shape, x0.dtype)
    captured_begin, memory = capture(begin, vector)
    captured_update, _ = capture(update, vector, jax.ShapeDtypeStruct((), x0.dtype), vector, memory)
    return OptaxMethod(captured_begin, captured_update)


def _strongly_typed(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)
