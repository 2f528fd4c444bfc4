"""The user's function as the stepper sees it: a scalar f of a flat vector, to be made least.

    f(x) = ± fun(x, *args)                 for `minimize` and `maximize`,
    f(x) = ‖fun(x, *args)‖²                for `least_squares` and `find_root`,

and with `data` the mean of either over the rows. A batched function's means are weighted by the
rows of their batches.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.data import minibatches
from jaxgrad.data.blocks import block_rows, row_bytes
from jaxgrad.optimize import differences
from jaxgrad.optimize.batches import Batches, all_rows, batch_of
from jaxgrad.optimize.carry import Arrays
from jaxgrad.optimize.constraints import Constraints, Multipliers
from jaxgrad.optimize.derivatives import Modes
from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.losses import Loss
from jaxgrad.optimize.pytrees import (
    Layout,
)
from jaxgrad.optimize.stepper import Evaluation
from jaxgrad.runtime.capture import Captured

Scalar = Callable[[Array], tuple[Array, Any]]

# Each block of rows adds a whole gradient to the total, so it has about a row for each parameter,
# up to the first of these. The second bounds the memory of the function's own temporaries.
_AMPLE_ROWS = 4096
_MOST_ROWS = 1 << 18
# A Jacobian that takes a backward pass for each residual is exact up to this many of them.
_MOST_PASSES = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """`function(x, row, args, carry)` returns an output, and a pair of aux and the next carry.

    Without `data` the row is None, and with `batches` it is a batch.
    """

    function: Captured
    args: Any
    data: Any  # An `Operand`, or None.
    layout: Layout
    # Negative to maximise. It turns the objective over, so no method has to know.
    sign: int = dataclasses.field(metadata={"static": True})
    # Whether the output is residuals, whose squares are summed.
    squares: bool = dataclasses.field(metadata={"static": True})
    # How many numbers the function returns for one row.
    outputs: int = dataclasses.field(metadata={"static": True})
    # What the residuals are multiplied by, lest their squares underflow or overflow.
    unit: Array | None = None
    # The lower and the upper bounds, which finite differences stay within.
    bounds: tuple[Array, Array] | None = None
    batches: Batches | None = None
    carry: Arrays | None = None  # Every evaluation gets this one.
    # Whether the residuals are in units of their standard deviations.
    has_known_errors: bool = dataclasses.field(default=False, metadata={"static": True})
    loss: Loss | None = None
    constraints: Constraints | None = None
    # With these it is the augmented Lagrangian, whose penalties are more residuals.
    multipliers: Multipliers | None = None

    @property
    def modes(self) -> Modes:
        """How the function can be differentiated by `x`."""

        def output(x: Array, given: Any) -> Array:
            function, row, args, carry, constraints = given
            tree = self.layout.unflatten(x)
            constrained = constraints and constraints.function(tree, args)
            return self.layout.flatten((function(tree, row, args, carry)[0], constrained))

        x = jax.ShapeDtypeStruct((self.layout.size,), self.layout.dtype)
        row = None if self.data is None else self.data.row
        row = batch_of(row, self.batches.size) if self.batches else row
        given = self.function, row, self.args, self.carry, self.constraints
        notes = self.function.notes
        notes = (
            notes.setdefault(self.constraints.function.program, {}) if self.constraints else notes
        )
        return Modes(output, x, given, notes)

    @property
    def rows(self) -> int:
        return 1 if self.data is None else self.data.count

    def with_carry(self, carry: Arrays | None) -> "Objective":
        """Return the function as it is under this carry."""
        return self if carry is None else dataclasses.replace(self, carry=carry)

    def with_multipliers(self, multipliers: Multipliers | None) -> "Objective":
        """Return the augmented Lagrangian for these, or with None the function itself."""
        return dataclasses.replace(self, multipliers=multipliers)

    def constrained(self, x: Array) -> Array:
        """Return the values of the constraints."""
        assert self.constraints
        return self.layout.flatten(self.constraints.function(self.layout.unflatten(x), self.args))

    def penalty(self, x: Array) -> Array:
        """Return what the constraints add to the value."""
        return jnp.square(self._penalties(x)).sum()

    def value(self, x: Array) -> Array:
        return self._average(lambda scalar: scalar(x)[0])

    def value_and_aux(self, x: Array) -> tuple[Array, Any]:
        return self._average(lambda scalar: scalar(x))

    def reversible_value(self, x: Array) -> Array:
        """Return `value`, in a form that `jax.grad` can take whichever modes the function has."""

        def slope(rate: Array, value: Array, x: Array) -> Array:
            return dot(self.evaluate(x).grad, rate)

        if self.modes.reverse:
            return self.value(x)
        value = jax.custom_jvp(self.value)
        value.defjvps(slope)
        return value(x)

    def evaluate(self, x: Array) -> Evaluation:
        (value, aux), grad = self._average(lambda each: self.modes.value_and_grad(each, x))
        return Evaluation(value, grad, aux)

    def evaluate_step(
        self, x: Array, step: Array, seed: Any, size: int | None
    ) -> tuple[Evaluation, Arrays | None]:
        """Evaluate a step of a stochastic run, on `size` rows or all; return the next carry too."""

        def score(rows: Any, length: int) -> tuple[Evaluation, Arrays | None]:
            mean = functools.partial(self.score, rows=rows, length=length)
            (value, (aux, carry)), grad = self.modes.value_and_grad(mean, x)
            # A short batch counts for less, so that each row counts the same.
            return Evaluation(value, length / (size or length) * grad, aux), carry

        if not size:
            return score(None if self.data is None else all_rows(self.data), self.rows)
        if self.batches:
            return self.batches.score_step(self.data, step, score)
        picked, real = minibatches.batch_at(step, seed, self.rows, size)
        batch = self.data.at(picked)
        (value, aux), grad = self.modes.value_and_grad(lambda x: self._total(x, batch, real), x)
        value, aux = _divide((value, aux), real.sum(dtype=x.dtype))
        return Evaluation(value, grad / size, aux), None

    def score(self, x: Array, rows: Any, length: int = 1) -> tuple[Array, Any]:
        """Return f of one row, or of a batch of `length`, with aux and the next carry."""
        output, extras = self._output(x, rows, length)
        if not self.squares:
            return self.sign * output[0], extras
        return dot(output, output) / length if self.batches else dot(output, output), extras

    def linearise(self, x: Array) -> tuple[Array, Array, Any]:
        """Return the residuals, the columns of their Jacobian, and aux."""

        def twice(x: Array) -> tuple[Array, Any]:
            residuals, aux = self.residuals(x)
            return residuals, (residuals, aux)

        is_tall = self.count_residuals > max(_MOST_PASSES, differences.LEAST_CALLS * len(x))
        if not (is_tall and self.modes.needs_pass_per_output):
            jacobian, (residuals, aux) = self.jacobian(twice, has_aux=True)(x)
            return residuals, jacobian.T, aux
        jacobian = differences.jacobian(lambda x: self.residuals(x)[0], x, self.bounds)
        # The least change that makes Jᵀr exact, so that the differences cannot move the solution.
        residuals, backward, aux = jax.vjp(self.residuals, x, has_aux=True)
        along = _scaled(residuals)
        change = jnp.outer(along / dot(along, along), backward(along)[0] - dot(along, jacobian))
        return residuals, (jacobian + jnp.where(along.any(), change, 0)).T, aux

    def residuals(self, x: Array) -> tuple[Array, Any]:
        """Return the vector whose squares add up to the value, and aux."""
        if self.data is None:
            residuals, (aux, _) = self._output(x, None)
        elif self.batches:
            residuals, aux = self._batched_residuals(x, self.batches)
            residuals *= self.rows**-0.5
        else:
            rows, real = self.data.whole()
            residuals, (aux, _) = jax.vmap(self._output, (None, 0))(x, rows)
            residuals = residuals if real is None else residuals * real[:, None]
            residuals = residuals.ravel() * self.rows**-0.5
            aux = _divide(_sum_rows(aux, real), self.rows)
        if self.multipliers:
            residuals = jnp.concatenate([residuals, self._penalties(x)])
        return residuals if self.unit is None else self.unit * residuals, aux

    @property
    def count_residuals(self) -> int:
        """How many residuals there are, padding apart."""
        return self.rows * self.outputs

    def hessian(self, x: Array) -> Array:
        """Return the Hessian, from differences of gradients if the function has no other."""
        if not self.modes.twice:
            return self.hessian_of(self.value, x)
        return self._average(lambda each: self.hessian_of(lambda x: each(x)[0], x))

    def hessian_of(self, scalar: Callable[[Array], Array], x: Array) -> Array:
        """Return the Hessian of any `scalar` that is made of the function's outputs."""
        return self.modes.hessian(scalar, x, self.bounds)

    def hessian_product(self, x: Array) -> Callable[[Array], Array]:
        """Return the function that multiplies a vector by the Hessian at `x`."""

        def linear(scalar: Scalar) -> Callable[[Array], Array]:
            return self.modes.hessian_product(lambda x: scalar(x)[0], x, self.bounds)

        if self.data is None or not self.modes.twice:
            return self.modes.hessian_product(self.value, x, self.bounds)
        # Worked out afresh for each block, as keeping every block's linearisation takes memory.
        return lambda vector: self._average(lambda scalar: linear(scalar)(vector))

    @property
    def jacobian(self) -> Callable[..., Any]:
        """Like `jax.jacfwd`, for a vector made of the function's outputs. It is always exact."""
        return self.modes.jacobian

    def _average(self, measure: Callable[[Scalar], Any]) -> Any:
        """Return `measure(objective)`, where `measure` is linear, a block of rows at a time."""
        if self.unit is not None:
            return measure(self._squares)
        if self.multipliers:
            return jax.tree.map(
                lambda penalty, own: own if penalty is None else own + penalty,
                measure(lambda x: (self.penalty(x), None)),
                self.with_multipliers(None)._average(measure),
                is_leaf=lambda node: node is None,
            )
        if self.data is None:
            return measure(lambda x: self._scalar(x, None))
        if self.batches and self.batches.seed is None:
            return measure(lambda x: self._scalar(x, all_rows(self.data), self.rows))
        if self.batches:

            def weighted(rows: Any, length: int) -> Any:
                mean = measure(lambda x: self._scalar(x, rows, length))
                return _weighted(mean, length / self.rows)

            return self.batches.sum(self.data, weighted)
        size = max(block_rows(row_bytes(self.data.row)), min(self.layout.size, _AMPLE_ROWS))
        total = self.data.sum(
            lambda rows, real: measure(functools.partial(self._total, rows=rows, real=real)),
            min(size, _MOST_ROWS),
        )
        return _divide(total, self.rows)

    def _penalties(self, x: Array) -> Array:
        assert self.constraints
        assert self.multipliers
        return self.constraints.penalties(self.constrained(x), self.multipliers)

    def _squares(self, x: Array) -> tuple[Array, Any]:
        residuals, aux = self.residuals(x)
        return dot(residuals, residuals), aux

    def _total(self, x: Array, rows: Any, real: Array | None) -> tuple[Array, Any]:
        return _sum_rows(jax.vmap(self._scalar, (None, 0))(x, rows), real)

    def _batched_residuals(self, x: Array, batches: Batches) -> tuple[Array, Any]:
        def score(rows: Any, length: int) -> tuple[Array, Any]:
            residuals, (aux, _) = self._output(x, rows, length)
            return residuals, aux if batches.seed is None else _weighted(aux, length / self.rows)

        if batches.seed is None:
            return score(all_rows(self.data), self.rows)
        residuals, aux = zip(*batches.each(self.data, score), strict=True)
        aux = jax.tree.map(lambda *stacks: jnp.concatenate(stacks).sum(axis=0), *aux)
        return jnp.concatenate([each.ravel() for each in residuals]), aux

    def _scalar(self, x: Array, rows: Any, length: int = 1) -> tuple[Array, Any]:
        value, (aux, _) = self.score(x, rows, length)
        return value, aux

    def _output(self, x: Array, rows: Any, length: int = 1) -> tuple[Array, Any]:
        function: Any = self.function
        if self.batches and length < self.batches.size:
            function = self.batches.short
        output, extras = function(self.layout.unflatten(x), rows, self.args, self.carry)
        flat = self.layout.flatten(output)
        return self.loss(flat) if self.loss else flat, extras


def _scaled(residuals: Array) -> Array:
    """Return them over the largest, or zeros: a reverse rule may raise an error at NaN."""
    scaled = residuals / largest(residuals)
    return jnp.where(jnp.isfinite(scaled), scaled, 0)


def _sum_rows(tree: Any, real: Array | None) -> Any:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1).sum(-1, where=real), tree)


def _divide(tree: Any, count: Array | int) -> Any:
    return jax.tree.map(lambda leaf: leaf / count, tree)


def _weighted(tree: Any, share: float) -> Any:
    return jax.tree.map(lambda leaf: leaf * share, tree)
