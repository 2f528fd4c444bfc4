"""The user's function as the stepper sees it: a scalar of a flat vector, to be made least."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.data import minibatches
from jaxgrad.data.blocks import block_rows
from jaxgrad.data.stores import Score, row_bytes
from jaxgrad.optimize.layout import Layout
from jaxgrad.optimize.linalg import dot, dots, largest, triangulate
from jaxgrad.optimize.stepper import Evaluation
from jaxgrad.runtime.capture import Captured

Scalar = Callable[[Array], tuple[Array, Any]]

# Each block of rows adds a whole gradient to the total, so it has about a row for each parameter,
# up to the first of these. The second bounds the memory of the function's own temporaries.
_AMPLE_ROWS = 4096
_MOST_ROWS = 1 << 18


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """`function(x, row, args)` returns an output and aux; without `data` the row is None."""

    function: Captured
    args: Any
    data: Any  # A `Store`, or None.
    layout: Layout
    # Negative to maximise. It turns the objective over, so no method has to know.
    sign: int = dataclasses.field(metadata={"static": True})
    # Whether the output is residuals, whose squares are summed.
    squares: bool = dataclasses.field(metadata={"static": True})
    # How many numbers the function returns for one row.
    outputs: int = dataclasses.field(metadata={"static": True})
    # A power of two that residuals are multiplied by, lest their squares underflow or overflow.
    unit: Array | None = None

    @property
    def rows(self) -> int:
        return 1 if self.data is None else self.data.count

    def as_seen(self, measure: Any) -> Any:
        """Return a value or a gradient in the sign and the unit of the user's function."""
        return self.sign * measure if self.unit is None else measure / self.unit / self.unit

    def value(self, x: Array) -> Array:
        return self._average(lambda scalar: scalar(x)[0])

    def evaluate(self, x: Array) -> Evaluation:
        (value, aux), grad = self._average(lambda each: jax.value_and_grad(each, has_aux=True)(x))
        return Evaluation(value, grad, aux)

    def evaluate_batch(self, x: Array, step: Array, seed: Array, size: int) -> Evaluation:
        picked, real = minibatches.batch_at(step, seed, self.rows, size)
        batch = self.data.at(picked)
        (value, aux), grad = jax.value_and_grad(self._total, has_aux=True)(x, batch, real)
        value, aux = _divide((value, aux), real.sum(dtype=x.dtype))
        # Over the full size, or the rows of a short batch would count for more than the others.
        return Evaluation(value, grad / size, aux)

    def linearise(self, x: Array) -> Evaluation:
        """Evaluate a sum of squares, with R and Qᵀr of its Jacobian QR as the curvature."""

        def twice(x: Array) -> tuple[Array, Any]:
            residuals, aux = self.residuals(x)
            return residuals, (residuals, aux)

        jacobian, (residuals, aux) = self.jacobian(twice, has_aux=True)(x)
        curvature = triangulate(jacobian.T, residuals)
        products = dots(jnp.vstack([jacobian.T, residuals]), residuals)
        return Evaluation(products[-1], 2 * products[:-1], aux, curvature)

    def residuals(self, x: Array) -> tuple[Array, Any]:
        """Return the vector whose squares add up to the value, and aux."""
        if self.data is None:
            return self._output(x, None)
        rows, real = self.data.whole()
        residuals, aux = jax.vmap(self._output, (None, 0))(x, rows)
        residuals = residuals if real is None else residuals * real[:, None]
        return residuals.ravel() * self.rows**-0.5, _divide(_sum_rows(aux, real), self.rows)

    def gauge(self, x: Array) -> tuple[Array, Array]:
        """Return the largest residual, and half of the gradient over that. Nothing is squared."""
        residuals, backward = jax.vjp(lambda x: self.residuals(x)[0], x)
        size = largest(residuals)
        return size, backward(residuals / size)[0]

    @property
    def count_residuals(self) -> int:
        """How many residuals there are, padding apart."""
        return self.rows * self.outputs

    def finite_share(self, x: Array) -> Array:
        """Return the share of the rows at which the function is finite."""

        def count(rows: Any, real: Array | None) -> Array:
            values = jax.vmap(self._scalar, (None, 0))(x, rows)[0]
            return _sum_rows(jnp.isfinite(values).astype(x.dtype), real)

        return self._mean_over_rows(count)

    def hessian(self, x: Array) -> Array:
        return self._average(lambda each: self.jacobian(jax.grad(lambda x: each(x)[0]))(x))

    def hessian_product(self, x: Array) -> Callable[[Array], Array]:
        """Return the function that multiplies a vector by the Hessian at `x`."""

        def linear(scalar: Scalar) -> Callable[[Array], Array]:
            gradient = jax.grad(lambda x: scalar(x)[0])
            if not self.function.reverse_only:
                return jax.linearize(gradient, x)[1]
            backward = jax.vjp(gradient, x)[1]
            return lambda vector: backward(vector)[0]

        if self.data is None:
            return self._average(linear)
        # Worked out afresh for each block, as keeping every block's linearisation takes memory.
        return lambda vector: self._average(lambda scalar: linear(scalar)(vector))

    @property
    def jacobian(self) -> Callable[..., Any]:
        """`jax.jacfwd`, unless the function can only be differentiated in reverse."""
        return jax.jacrev if self.function.reverse_only else jax.jacfwd

    def _average(self, measure: Callable[[Scalar], Any]) -> Any:
        """Return `measure(objective)`, where `measure` is linear, a block of rows at a time."""
        if self.data is None:
            return measure(lambda x: self._scalar(x, None))
        return self._mean_over_rows(
            lambda rows, real: measure(functools.partial(self._total, rows=rows, real=real))
        )

    def _mean_over_rows(self, score: Score) -> Any:
        size = max(block_rows(row_bytes(self.data.row)), min(self.layout.size, _AMPLE_ROWS))
        return _divide(self.data.total(score, min(size, _MOST_ROWS)), self.rows)

    def _total(self, x: Array, rows: Any, real: Array | None) -> tuple[Array, Any]:
        return _sum_rows(jax.vmap(self._scalar, (None, 0))(x, rows), real)

    def _scalar(self, x: Array, row: Any) -> tuple[Array, Any]:
        output, aux = self._output(x, row)
        return dot(output, output) if self.squares else self.sign * output[0], aux

    def _output(self, x: Array, row: Any) -> tuple[Array, Any]:
        output, aux = self.function(self.layout.unflatten(x), row, self.args)
        output = self.layout.flatten(output)
        return output if self.unit is None else self.unit * output, aux


def _sum_rows(tree: Any, real: Array | None) -> Any:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1).sum(-1, where=real), tree)


def _divide(tree: Any, count: Array | int) -> Any:
    return jax.tree.map(lambda leaf: leaf / count, tree)
