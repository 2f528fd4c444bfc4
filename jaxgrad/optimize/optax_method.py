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

# The default rate of minibatch runs starts here and falls as a power of the steps taken, so it
# needs no horizon. A higher or a longer start leaves more noise.
_FIRST_RATE = 0.02
_STEADY_STEPS = 300
_DECAY_POWER = 0.75
# The default method remembers this many steps, and this share of those taken.
_LEAST_MEMORY = 100
_MEMORY_SHARE = 0.05
# Noise alone carries a coordinate √n steps in n. A rate of this share of its recent travel over √n
# therefore dies away under noise, and grows geometrically under a steady pull.
_TRAVEL_SHARE = 1.0
_MOMENTUM = 0.9
# Added to the size of the gradient, as in Adam.
_EPSILON = 1e-8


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
    unflatten: Callable[[Array], Any] = lambda x: x,
    value_fn: Callable[[Any], Array] | None = None,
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


class _Travel(NamedTuple):
    """The memory of the default method, over flat vectors."""

    steps: Array
    mean: Array  # Of the gradient.
    square: Array
    weight: Array  # The total weight of the terms of `square`.
    previous: Array
    travel: Array  # The sum of the moves, with older ones fading.


def decaying_adam(rate: Array | None) -> Any:
    """Return the default optimiser for minibatches: Adam, at a rate that decays from `rate`.

    The decaying rates have a small sum, which is as far as Adam can go. So unless `rate` is given,
    a coordinate that keeps moving one way gets a rate in proportion to its recent travel.
    """
    import optax

    if rate is not None:
        return optax.adam(lambda steps: rate * _decay(steps))

    def init(params: Any) -> _Travel:
        x = ravel_pytree(params)[0]
        zeros = jnp.zeros_like(x)
        return _Travel(jnp.int32(0), zeros, zeros, jnp.zeros((), x.dtype), x, zeros)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, _Travel]:
        (grad, unravel), x = ravel_pytree(grads), ravel_pytree(params)[0]
        steps = state.steps.astype(x.dtype)
        # Short at first, or the gradients of a distant start would damp the steps long after.
        fading = 1 / (_LEAST_MEMORY + _MEMORY_SHARE * steps)
        mean = _MOMENTUM * state.mean + (1 - _MOMENTUM) * grad
        square = state.square + fading * (grad * grad - state.square)
        weight = state.weight + fading * (1 - state.weight)
        travel = (1 - fading) * state.travel + (x - state.previous)
        rates = jnp.maximum(
            _FIRST_RATE * _decay(steps), _TRAVEL_SHARE * jnp.sqrt(fading) * jnp.abs(travel)
        )
        pull = mean / (1 - _MOMENTUM ** (steps + 1)) / (jnp.sqrt(square / weight) + _EPSILON)
        return unravel(-rates * pull), _Travel(state.steps + 1, mean, square, weight, x, travel)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def _decay(steps: Any) -> Array:
    return (1 + steps / _STEADY_STEPS) ** -_DECAY_POWER


def _strongly_typed(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)
