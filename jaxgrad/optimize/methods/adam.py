"""The default method for minibatches: Adam, at rates that need no horizon.

With m and v the bias-corrected running means of the gradient and its square, step k is

    x ← x - η m / (√v + ε),    η = max(0.02 (1 + k / 300)^-0.75, √β |u|),

entry by entry. v and the displacement u, a sum of past moves, forget at the rate
β = 1 / (100 + k / 20). The second term of η is jaxgrad's own: it lets a distant optimum be reached.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

if TYPE_CHECKING:
    import optax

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


class _AdamState(NamedTuple):
    """The memory of the default method, over flat vectors."""

    steps: Array
    mean: Array  # Of the gradient.
    square: Array
    weight: Array  # The total weight of the terms of `square`.
    previous: Array
    travel: Array  # The sum of the moves, with older ones fading.


def decaying_adam(rate: Array | None) -> "optax.GradientTransformation":
    """Return the default optimiser for minibatches: Adam, at a rate that decays from `rate`.

    The decaying rates have a small sum, which is as far as Adam can go. So unless `rate` is given,
    a coordinate that keeps moving one way gets a rate in proportion to its recent travel.
    """
    import optax

    if rate is not None:
        return optax.adam(lambda steps: rate * _decay(steps))

    def init(params: Any) -> _AdamState:
        x = ravel_pytree(params)[0]
        zeros = jnp.zeros_like(x)
        return _AdamState(jnp.int32(0), zeros, zeros, jnp.zeros((), x.dtype), x, zeros)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, _AdamState]:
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
        return unravel(-rates * pull), _AdamState(state.steps + 1, mean, square, weight, x, travel)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def _decay(steps: Any) -> Array:
    return (1 + steps / _STEADY_STEPS) ** -_DECAY_POWER
