"""Check the user's function and its data, and make them an `Objective`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.data.stores import store
from jaxgrad.optimize.inputs import as_arrays, unmasked, unshared, would_wrap
from jaxgrad.optimize.layout import Layout
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.trees import with_leaves
from jaxgrad.runtime import backend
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
    layout: Layout,
    args: Any,
    data: Any,
    *,
    has_aux: bool,
    sign: int,
    squares: bool,
    exact: bool,
    may_stream: bool,
) -> Objective:
    """Trace `fun` once. If `exact`, its matrix products keep every digit on a GPU too."""
    if not callable(fun):
        raise TypeError(f"fun is {type(fun).__name__}, not a function. Pass it before x0.")
    if not isinstance(args, tuple):
        raise TypeError(f"args is {type(args).__name__}. Pass a tuple, as in args=(value,).")
    hint = _pandas_hint(args, data)
    data = None if data is None else store(_check_data(data), may_stream=may_stream)
    args = jax.tree.map(functools.partial(unmasked, "args"), args)
    _check_integers("args", args)
    row = None if data is None else data.row
    # Floats and arrays are traced. Anything else may be a size, a name or a switch, and stays.
    operands = {
        index: unshared(leaf)
        for index, leaf in enumerate(jax.tree.leaves(args))
        if _is_operand(leaf)
    }

    def call(x: Any, row: Any, operands: dict[int, Any]) -> tuple[Any, Any]:
        rest = with_leaves(args, operands)
        returned = fun(x, *rest) if data is None else fun(x, row, *rest)
        if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise TypeError("has_aux is True, so fun must return a pair: return value, aux.")
        return tuple(returned) if has_aux else (returned, None)

    # A GPU's default keeps three digits, and no solver can tell such noise from a slope.
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    try:
        with jax.default_matmul_precision(
            precision or (backend.tuning().precision if exact else None)
        ):
            function, (output, _) = capture(call, layout.abstract(), row, operands)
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
    outputs = sum(leaf.size for leaf in jax.tree.leaves(output))
    objective = Objective(function, operands, data, layout, sign, squares, outputs)
    return jax.tree.map(_upload, objective)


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


def _check_integers(name: str, tree: Any) -> None:
    for leaf in jax.tree.leaves(tree):
        if would_wrap(leaf):
            raise ValueError(
                f"{name} holds integers from {leaf.min():,} to {leaf.max():,}, which would wrap "
                "around in JAX's 32 bits. Subtract an offset, convert them with astype(float), "
                "or use 64 bits (jax.enable_x64)."
            )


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
    _check_integers("data", data)
    return data


def _is_operand(leaf: Any) -> bool:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
    return is_numeric or isinstance(leaf, float | complex | np.inexact | jax.Array)


def _upload(leaf: Any) -> Any:
    is_large = not isinstance(leaf, jax.Array) and np.asarray(leaf).nbytes > _UPLOAD_BYTES
    return jax.device_put(leaf) if is_large else leaf
