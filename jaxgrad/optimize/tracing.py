"""Check and trace the user's function, and make its `Objective`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.data.blocks import is_mapped
from jaxgrad.data.sources import as_operand
from jaxgrad.optimize import precision
from jaxgrad.optimize.batches import Batches, batch_of
from jaxgrad.optimize.bounds import make_ends
from jaxgrad.optimize.carry import Carry
from jaxgrad.optimize.constraints import Constraint, Constraints
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.pytrees import (
    Layout,
    as_arrays,
    is_key,
    is_traced,
    key_bits,
    layout_of,
    unmasked,
    unshared,
    with_leaves,
)
from jaxgrad.optimize.sigma import check_sigma, divided, has_rows
from jaxgrad.optimize.start import Start
from jaxgrad.runtime import backend, memory
from jaxgrad.runtime.capture import capture

# A NumPy array this large is moved to the device once, not on each entry to the compiled loop.
_UPLOAD_BYTES = 1 << 14

_NOT_TRACEABLE = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
)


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
    sigma: Any = None,
    constraints: Any = (),
) -> Objective:
    """Trace `fun`, once for each length of batch. If `exact`, a GPU's products keep every digit."""
    if not callable(fun):
        raise TypeError(f"fun is {type(fun).__name__}, not a function. Pass it before x0.")
    if not isinstance(args, tuple):
        raise TypeError(f"args is {type(args).__name__}. Pass a tuple, as in args=(value,).")
    hint = _pandas_hint(args, data)
    given = data = None if data is None else _check_data(data)
    sigma = None if sigma is None else check_sigma(sigma)
    # Errors that differ by row are shuffled and sharded with the rows.
    travels = all(each is not None for each in (data, sigma)) and has_rows(
        sigma, len(jax.tree.leaves(data)[0])
    )
    data = (data, sigma) if travels else data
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
        row, errors = with_leaves(row, keys) if travels else (with_leaves(row, keys), sigma)
        with jax.default_matmul_precision(products):
            returned = fun(x, *rest) if row is None else fun(x, row, *rest)
        output, extras = _parted(returned, has_aux, carry)
        return output if errors is None else divided(output, errors, travels), extras

    try:
        with jax.default_matmul_precision(products):  # For custom rules, which are traced apart.
            function, (output, (aux, _)) = capture(call, layout.abstract(), row, operands, arrays)
            short = None
            if batched and (left := data.count % length):
                last = batch_of(data.row, left)
                short, (_, extras) = capture(call, layout.abstract(), last, operands, arrays)
                _check_same_aux(aux, extras[0])
    except _NOT_TRACEABLE as error:
        raise TypeError(f"{_untraceable('fun')} {hint}".strip()) from error
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        if not hint:
            raise
        raise TypeError(f"fun raised {type(error).__name__}: {error}\n{hint}") from error
    _check_output("fun", output, may_be_many=squares)
    if not jax.enable_x64.value:
        precision.refuse_lost_differences("data", given)
        precision.refuse_lost_differences("args", args)
        precision.refuse_lost_constants(function, call, layout, row, operands, arrays)

    def call_constraint(constraint: Constraint, x: Any, operands: dict[int, Any]) -> Any:
        with jax.default_matmul_precision(products):
            return constraint.fun(start.completed(x), *with_leaves(args, operands))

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
        has_known_errors=sigma is not None,
        constraints=_traced_constraints(constraints, call_constraint, layout, operands),
    )
    return jax.tree.map(_upload, objective)


def _traced_constraints(
    given: Any, call: Callable[..., Any], layout: Layout, operands: dict[int, Any]
) -> Constraints | None:
    """Trace a pytree of `Constraint` as one function, whose output is a pytree like it."""
    structure: Any
    named, structure = jax.tree.flatten_with_path(given)
    if not named:
        return None
    names = [f"constraints{jax.tree_util.keystr(path)}" for path, _ in named]
    for name, (_, each) in zip(names, named, strict=True):
        if not isinstance(each, Constraint) or not callable(each.fun):
            raise TypeError(
                f"{name} is no Constraint of a function. Pass Constraint(fun, lower, upper), "
                "with equal ends for an equality, or a list of them."
            )
        if each.lower is None and each.upper is None:
            raise ValueError(f"{name} has no end. Give it lower or upper, or both to be equal to.")

    def call_all(x: Any, operands: dict[int, Any]) -> Any:
        return jax.tree.map(lambda each: call(each, x, operands), given)

    try:
        function, outputs = capture(call_all, layout.abstract(), operands)
    except (TypeError, *_NOT_TRACEABLE) as error:
        cause = f"A constraint raised TypeError: {error}"
        cause = _untraceable("A constraint") if isinstance(error, _NOT_TRACEABLE) else cause
        raise TypeError(f"{cause}\nIt is called with x and all of args, as fun is.") from error
    if not jax.enable_x64.value:
        precision.refuse_lost_constants(function, call_all, layout, operands)
    ends = []
    for name, (_, each), output in zip(names, named, structure.flatten_up_to(outputs), strict=True):
        _check_output(name, output, may_be_many=True)
        own = dataclasses.replace(layout_of(output), dtype=layout.dtype)
        ends.append(make_ends(each.lower, each.upper, own, f"the output of {name}"))
    lower, upper = map((jnp if is_traced(ends) else np).concatenate, zip(*ends, strict=True))
    flat = dataclasses.replace(layout_of(outputs), dtype=layout.dtype)
    return Constraints(function, flat, lower, upper)


def _untraceable(name: str) -> str:
    return (
        f"{name} calls NumPy or math on its argument, or branches on it, so JAX cannot "
        "differentiate it. Use jax.numpy, with jnp.where in place of if. To index a NumPy "
        "array by x or by a row, wrap the array in jnp.asarray."
    )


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


def _check_output(name: str, output: Any, *, may_be_many: bool) -> None:
    leaves = jax.tree.leaves(output)
    if not sum(leaf.size for leaf in leaves):
        raise TypeError(f"{name} returns nothing. End it with a return of its value.")
    if not may_be_many and not isinstance(output, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{name} returns a {type(output).__name__}, not one number. "
            "If it is a value and extras, pass has_aux=True."
        )
    if not may_be_many and output.shape:
        raise ValueError(
            f"{name} returns an array of shape {output.shape}, not one number. "
            "Sum it, or pass residuals to least_squares."
        )
    for leaf in leaves:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise TypeError(f"{name} returns {leaf.dtype}, which has no slope. Return real floats.")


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
