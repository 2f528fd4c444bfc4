"""The user's function as the stepper sees it: a scalar f of a flat vector, to be made least.

    f(x) = ± fun(x, *args)                 for `minimize` and `maximize`,
    f(x) = ‖fun(x, *args)‖²                for `least_squares` and `find_root`,

and with `data` the mean of either over the rows. A batched function's means are weighted by the
rows of their batches. `make_objective` checks and traces the function.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data import minibatches
from jaxgrad.data.blocks import block_rows, is_mapped, row_bytes
from jaxgrad.data.sources import as_operand
from jaxgrad.optimize import differences, precision
from jaxgrad.optimize.batches import Batches, all_rows, batch_of
from jaxgrad.optimize.carry import Arrays, Carry
from jaxgrad.optimize.derivatives import Modes
from jaxgrad.optimize.linalg import dot, largest
from jaxgrad.optimize.pytrees import (
    Layout,
    as_arrays,
    is_key,
    key_bits,
    unmasked,
    unshared,
    with_leaves,
)
from jaxgrad.optimize.start import Start
from jaxgrad.optimize.stepper import Evaluation
from jaxgrad.runtime import backend, memory
from jaxgrad.runtime.capture import Captured, capture

Scalar = Callable[[Array], tuple[Array, Any]]

# Each block of rows adds a whole gradient to the total, so it has about a row for each parameter,
# up to the first of these. The second bounds the memory of the function's own temporaries.
_AMPLE_ROWS = 4096
_MOST_ROWS = 1 << 18
# A NumPy array this large is moved to the device once, not on each entry to the compiled loop.
_UPLOAD_BYTES = 1 << 14
# A Jacobian that takes a backward pass for each residual is exact up to this many of them.
_MOST_PASSES = 256

_NOT_TRACEABLE = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
)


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

    @property
    def modes(self) -> Modes:
        """How the function can be differentiated by `x`."""

        def output(x: Array, given: Any) -> Array:
            function, *rest = given
            return self.layout.flatten(function(self.layout.unflatten(x), *rest)[0])

        x = jax.ShapeDtypeStruct((self.layout.size,), self.layout.dtype)
        row = None if self.data is None else self.data.row
        row = batch_of(row, self.batches.size) if self.batches else row
        given = self.function, row, self.args, self.carry
        return Modes(output, x, given, self.function.notes)

    @property
    def rows(self) -> int:
        return 1 if self.data is None else self.data.count

    def with_carry(self, carry: Arrays | None) -> "Objective":
        """Return the function as it is under this carry."""
        return self if carry is None else dataclasses.replace(self, carry=carry)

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
        return self.layout.flatten(output), extras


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


def make_objective(
    fun: Callable[..., Any],
    start: Start,
    layout: Layout,
    args: Any,
    data: Any,
    *,
    has_aux: bool,
    sign: int,
    squares: bool,
    exact: bool,
    batched: bool = False,
    batch_size: int | None = None,
    seed: Any = None,
    carry: Carry | None = None,
) -> Objective:
    """Trace `fun`, once for each length of batch. If `exact`, a GPU's products keep every digit."""
    if not callable(fun):
        raise TypeError(f"fun is {type(fun).__name__}, not a function. Pass it before x0.")
    if not isinstance(args, tuple):
        raise TypeError(f"args is {type(args).__name__}. Pass a tuple, as in args=(value,).")
    hint = _pandas_hint(args, data)
    given = data = None if data is None else _check_data(data)
    # Rows are laid out as plain numbers, so keys travel as their bits.
    leaves = dict(enumerate(jax.tree.leaves(data)))
    kinds = {index: jax.random.key_impl(leaf) for index, leaf in leaves.items() if is_key(leaf)}
    if data is not None:
        data, is_one_batch = jax.tree.map(key_bits, data), batched and batch_size is None
        if is_one_batch:
            _check_one_batch(data)
        # Least squares needs all the residuals at once.
        data = as_operand(data, may_stream=not (squares or is_one_batch))
    args = jax.tree.map(functools.partial(unmasked, "args"), args)
    row, length = None if data is None else data.row, 1
    if batched:
        length = min(batch_size or data.count, data.count)
        row = batch_of(row, length)
    arrays = carry.arrays if carry else None
    # Floats and arrays are traced. Anything else may be a size, a name or a switch, and stays.
    operands = {
        index: unshared(leaf)
        for index, leaf in enumerate(jax.tree.leaves(args))
        if _is_operand(leaf)
    }

    # A GPU's default keeps three digits, and no solver can tell such noise from a slope.
    products = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    products = products or (backend.tuning().precision if exact else None)

    def call(x: Any, row: Any, operands: dict[int, Any], arrays: Any) -> tuple[Any, Any]:
        x, rest, bits = start.completed(x), with_leaves(args, operands), jax.tree.leaves(row)
        keys = {at: jax.random.wrap_key_data(bits[at], impl=kind) for at, kind in kinds.items()}
        rest = (carry.holding(arrays), *rest) if carry else rest
        with jax.default_matmul_precision(products):
            returned = fun(x, *rest) if row is None else fun(x, with_leaves(row, keys), *rest)
        return _parted(returned, has_aux, carry)

    try:
        with jax.default_matmul_precision(products):  # For custom rules, which are traced apart.
            function, (output, (aux, _)) = capture(call, layout.abstract(), row, operands, arrays)
            short = None
            if batched and (left := data.count % length):
                last = batch_of(data.row, left)
                short, (_, extras) = capture(call, layout.abstract(), last, operands, arrays)
                _check_same_aux(aux, extras[0])
    except _NOT_TRACEABLE as error:
        raise TypeError(
            "fun calls NumPy or math on its argument, or branches on it, so JAX cannot "
            "differentiate it. Use jax.numpy, with jnp.where in place of if. To index a NumPy "
            f"array by x or by a row, wrap the array in jnp.asarray. {hint}".strip()
        ) from error
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        if not hint:
            raise
        raise TypeError(f"fun raised {type(error).__name__}: {error}\n{hint}") from error
    _check_output(output, squares)
    if not jax.enable_x64.value:
        precision.refuse_lost_differences("data", given)
        precision.refuse_lost_differences("args", args)
        precision.refuse_lost_constants(function, call, layout, row, operands, arrays)
    outputs = sum(leaf.size for leaf in jax.tree.leaves(output))
    if squares and outputs % length:
        raise ValueError(
            f"fun returns {outputs:,} residuals for a batch of {length:,} rows. With batched=True, "
            "return the residuals of every row, and not their mean."
        )
    objective = Objective(
        function,
        operands,
        data,
        layout,
        sign,
        squares,
        outputs // length if squares else 1,
        batches=Batches(length, seed, short) if batched else None,
        carry=arrays,
    )
    return jax.tree.map(_upload, objective)


def _parted(returned: Any, has_aux: bool, carry: Carry | None) -> tuple[Any, tuple[Any, Any]]:
    """Return the output of `fun`, with its aux and the arrays of its carry."""

    def pair(both: Any) -> Any:
        if isinstance(both, tuple | list) and len(both) == 2:
            return both
        if not carry:
            raise TypeError("has_aux is True, so fun must return a pair: return value, aux.")
        second = "(carry, aux)" if has_aux else "carry"
        raise TypeError(f"carry is given, so fun must return the next one: return value, {second}.")

    output, second = pair(returned) if has_aux or carry else (returned, None)
    if not carry:
        return output, (second, None)
    following, aux = pair(second) if has_aux else (second, None)
    return output, (aux, carry.arrays_of(following))


def _check_one_batch(data: Any) -> None:
    """Refuse a file that cannot be one batch. In blocks, the function would be another."""
    memory.check_fits(
        sum(leaf.nbytes for leaf in jax.tree.leaves(data) if is_mapped(leaf)),
        "With batched=True and no batch_size, fun gets all of data at once, which",
        "Pass batch_size, or write fun for one row and leave batched out.",
    )


def _check_same_aux(whole: Any, short: Any) -> None:
    if jax.tree.map(jnp.shape, whole) != jax.tree.map(jnp.shape, short):
        raise ValueError(
            "aux changes its shape with the number of rows, so it cannot be averaged over batches. "
            "Return its mean over the batch."
        )


def _pandas_hint(args: Any, data: Any) -> str:
    """Return what to say of any pandas objects, should `fun` fail."""
    hints = {
        f"args holds a {type(leaf).__name__}, which JAX cannot compute with. "
        "Wrap it in jnp.asarray."
        for leaf in jax.tree.leaves(args)
        if hasattr(leaf, "to_numpy")
    }
    if any(hasattr(leaf, "columns") for leaf in jax.tree.leaves(data)):
        hints.add(
            "A DataFrame in data is read as a matrix, so its rows have no names. "
            "To pick columns by name, pass dict(frame)."
        )
    return " ".join(sorted(hints))


def _check_output(output: Any, squares: bool) -> None:
    leaves = jax.tree.leaves(output)
    if not sum(leaf.size for leaf in leaves):
        raise TypeError("fun returns nothing. End it with a return of its value.")
    if not squares and not isinstance(output, jax.ShapeDtypeStruct):
        raise TypeError(
            f"fun returns a {type(output).__name__}, not one number. "
            "If it is a value and extras, pass has_aux=True."
        )
    if not squares and output.shape:
        raise ValueError(
            f"fun returns an array of shape {output.shape}, not one number. "
            "Sum it, or pass residuals to least_squares."
        )
    for leaf in leaves:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise TypeError(f"fun returns {leaf.dtype}, which has no slope. Return real floats.")


def _check_data(data: Any) -> Any:
    data = as_arrays("data", data)
    counts = [np.shape(leaf)[:1] for leaf in jax.tree.leaves(data)]
    if not counts or not all(count and count[0] for count in counts):
        raise ValueError("data has an entry with no rows. Pass arrays; constants go in args.")
    if len(set(counts)) > 1:
        listed = ", ".join(f"{count:,}" for (count,) in counts)
        raise ValueError(f"data has arrays of {listed} rows. Give them all the same number.")
    return data


def _is_operand(leaf: Any) -> bool:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
    return is_numeric or isinstance(leaf, float | complex | np.inexact | jax.Array)


def _upload(leaf: Any) -> Any:
    is_large = not isinstance(leaf, jax.Array) and np.asarray(leaf).nbytes > _UPLOAD_BYTES
    return jax.device_put(leaf) if is_large else leaf
