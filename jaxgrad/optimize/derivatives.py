"""Derivatives in whichever mode a function allows.

A `while_loop` has only a forward derivative, a `custom_vjp` only a reverse one, and a callback's
rule often no second. Whether a mode works is found by tracing it, when that is first asked.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize import differences
from jaxgrad.optimize.differences import Bounds, Function
from jaxgrad.runtime.capture import jaxpr_of

# A gradient in forward mode carries this many tangents at once, which bounds its memory.
_TANGENTS = 256


@dataclasses.dataclass(frozen=True)
class Modes:
    """How `function(x, given)` can be differentiated by a vector shaped like `x`.

    Its methods take any function that is made of that one and of ordinary operations.
    """

    function: Callable[[Array, Any], Array]
    x: Any
    given: Any
    answers: dict[Hashable, Any]  # Those found so far.

    @property
    def reverse(self) -> bool:
        """Whether `jax.grad` works."""
        return self._traces("reverse", jax.grad)

    @property
    def forward(self) -> bool:
        """Whether `jax.jacfwd` works."""
        return self._traces("forward", jax.jacfwd)

    @property
    def forward_twice(self) -> bool:
        """Whether `jax.jacfwd` of the gradient works."""
        return self._traces("forward twice", lambda scalar: jax.jacfwd(self.gradient(scalar)))

    @property
    def reverse_twice(self) -> bool:
        """Whether `jax.jacrev` of the gradient works."""
        return self.reverse and self._traces("reverse twice", lambda f: jax.jacrev(jax.grad(f)))

    @property
    def twice(self) -> bool:
        """Whether second derivatives are exact. If not, they are differences of gradients."""
        return self.forward_twice or self.reverse_twice

    @property
    def needs_pass_per_output(self) -> bool:
        """Whether `jacobian` costs a backward pass for each output, and not one for each input."""
        return not self.forward and self.reverse and not self.reverse_twice

    def value_and_grad(
        self, scalar: Callable[[Array], tuple[Array, Any]], x: Array
    ) -> tuple[tuple[Array, Any], Array]:
        """Return the value and the aux of `scalar`, and its gradient."""

        def twice(x: Array) -> tuple[Array, tuple[Array, Any]]:
            value, aux = scalar(x)
            return value, (value, aux)

        if self.reverse:
            return jax.value_and_grad(scalar, has_aux=True)(x)
        if len(x) > _TANGENTS and self.forward:
            return scalar(x), _by_columns(lambda x: scalar(x)[0], x, _TANGENTS)
        grad, returned = self.jacobian(twice, has_aux=True)(x)
        return returned, grad

    def gradient(self, scalar: Function) -> Function:
        """Return what `jax.grad` would."""
        return lambda x: self.value_and_grad(lambda x: (scalar(x), None), x)[1]

    def jacobian(self, function: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
        """Return what `jax.jacfwd` would, for a function from a vector to an array."""

        def paired(x: Array) -> tuple[Array, Any]:
            return function(x) if has_aux else (function(x), None)

        def without_forward(x: Array) -> Any:
            if self.reverse:
                output, backward, aux = jax.vjp(paired, x, has_aux=True)
                matrix = self._from_backward(lambda weights: backward(weights)[0], output, x)
            else:  # One tangent at a time may work still. If not, JAX says why.
                matrix, aux = _by_columns(lambda x: paired(x)[0], x, None), paired(x)[1]
            return (matrix, aux) if has_aux else matrix

        return jax.jacfwd(function, has_aux=has_aux) if self.forward else without_forward

    def hessian(self, scalar: Function, x: Array, bounds: Bounds) -> Array:
        """Return the Hessian of `scalar`."""
        if not self.forward_twice and self.reverse_twice:
            return jax.jacrev(jax.grad(scalar))(x)
        matrix = self.jacobian_of_gradient(self.gradient(scalar), x, bounds)
        return matrix if self.twice else (matrix + matrix.T) / 2

    def jacobian_of_gradient(self, gradient: Function, x: Array, bounds: Bounds) -> Array:
        """Return it a column at a time: in forward mode, or else by differences."""
        if self.forward_twice:
            return jax.jacfwd(gradient)(x)
        return differences.jacobian(gradient, x, bounds)

    def hessian_product(self, scalar: Function, x: Array, bounds: Bounds) -> Function:
        """Return the function that multiplies a vector by the Hessian of `scalar`."""
        gradient = self.gradient(scalar)
        if self.forward_twice and self.reverse:
            return jax.linearize(gradient, x)[1]
        if self.forward_twice:
            return lambda vector: jax.jvp(gradient, (x,), (vector,))[1]
        if self.reverse_twice:
            backward = jax.vjp(gradient, x)[1]
            return lambda vector: backward(vector)[0]
        return lambda vector: differences.along(gradient, x, vector, bounds)

    def _from_backward(self, backward: Function, output: Array, x: Array) -> Array:
        """Return J, given the product u -> Jᵀu."""
        if self.reverse_twice:
            forward = jax.vjp(backward, jnp.ones_like(output))[1]
            return jax.vmap(forward, out_axes=-1)(jnp.eye(len(x), dtype=x.dtype))[0]

        def row(index: Array) -> Array:
            weights = jax.nn.one_hot(index, output.size, dtype=output.dtype)
            return backward(weights.reshape(output.shape))

        return jax.lax.map(row, jnp.arange(output.size)).reshape(*output.shape, len(x))

    def _traces(self, name: str, transform: Callable[[Function], Function]) -> bool:
        def derivative(x: Array, given: Any) -> Array:
            return transform(lambda x: jnp.square(self.function(x, given)).sum())(x)

        if name not in self.answers:
            try:
                jaxpr_of(derivative, self.x, self.given)
            except Exception:  # Each rule and each library has its own way to refuse.
                self.answers[name] = False
            else:
                self.answers[name] = True
        return self.answers[name]


def _by_columns(function: Function, x: Array, at_once: int | None) -> Array:
    def column(index: Array) -> Array:
        return jax.jvp(function, (x,), (jax.nn.one_hot(index, len(x), dtype=x.dtype),))[1]

    return jnp.moveaxis(jax.lax.map(column, jnp.arange(len(x)), batch_size=at_once), 0, -1)
