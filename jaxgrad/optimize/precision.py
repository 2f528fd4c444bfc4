"""Precision follows the start: when to solve in float64, and which data 32 bits would spoil."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgrad.optimize.derivatives import Modes
from jaxgrad.optimize.pytrees import Layout, is_key, would_wrap
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.start import Start
from jaxgrad.runtime.capture import Captured, capture, equations
from jaxgrad.runtime.x64 import local_x64

Tree = TypeVar("Tree")

# A column is refused if float32 moves an entry by more than this share of its range. That takes an
# offset of some 17,000 times the range.
_LOST_SHARE = 1e-3
# Fewer numbers may be that close by chance. More are not needed to see a range.
_LEAST_ROWS, _SAMPLED_ROWS = 5, 64
# A range of this many units in float64's last place is the rounding of a constant.
_NOISE_ULPS = 64

_CURE = (
    "Subtract an offset first, or solve in float64: enable x64, or start from Python numbers or "
    "float64 NumPy outside jit, with no batch_size or carry, and with a function that draws no "
    "random numbers, makes no callback and casts nothing to float32."
)


def asks_for_float64(start: Start, resume: Any, is_stochastic: bool) -> bool:
    """Whether a call is to be solved in float64 and answered in NumPy, if its function allows."""
    with jax.core.eval_context():
        outside = core.get_opaque_trace_state()
    if core.get_opaque_trace_state() != outside:
        return False
    asks = start.is_double and not is_stochastic
    if isinstance(resume, Result):
        return resume.value.dtype == np.float64 and (asks or not jax.enable_x64.value)
    return asks


def suits_x64(function: Captured, modes: Modes) -> bool:
    """Whether a function that was traced under x64 is the same function as without, but finer."""
    notes = function.notes
    if "suits x64" not in notes:
        notes["suits x64"] = (
            not any(_draws(each) or _calls_back(each) for each in equations(function.jaxpr))
            and not _narrows(function.jaxpr, {*function.first_inputs})
            and (modes.reverse or modes.forward)
        )
    return notes["suits x64"]


def in_numpy(result: Tree) -> Tree:
    """Return `result` in NumPy, as JAX would round its own float64 arrays once x64 is off."""
    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.array(leaf)[()], result)


def _draws(equation: core.JaxprEqn) -> bool:
    """Whether it uses a PRNG key, from which float64 draws other numbers."""
    return any(jnp.issubdtype(dtype, jax.dtypes.prng_key) for dtype in _dtypes(equation.invars))


def _calls_back(equation: core.JaxprEqn) -> bool:
    """Whether it gets results from Python, on a thread that may not have x64 enabled."""
    function = getattr(equation.params.get("callback"), "callback_func", None)
    # Equinox calls back only to raise an error.
    return function is not None and not str(getattr(function, "__module__", "")).startswith(
        "equinox."
    )


def _narrows(jaxpr: core.Jaxpr, varied: set[Any]) -> bool:
    """Whether a float64 that follows from `varied` is made a narrower float."""
    for equation in jaxpr.eqns:
        inputs = [isinstance(atom, core.Var) and atom in varied for atom in equation.invars]
        if not any(inputs):
            continue
        called = [*core.jaxprs_in_params(equation.params)]
        for inner in called:
            # A loop or a branch may hand its inputs to any of its variables.
            reached = inputs if equation.primitive.name == "jit" else [True] * len(inner.invars)
            pairs = zip(inner.invars, reached, strict=True)
            if _narrows(inner, {var for var, is_reached in pairs if is_reached and _is_wide(var)}):
                return True
        floats = [
            dtype for dtype in _dtypes(equation.outvars) if jnp.issubdtype(dtype, jnp.inexact)
        ]
        if not called and any(jnp.finfo(dtype).bits < 64 for dtype in floats):
            return True
        varied.update(filter(_is_wide, equation.outvars))
    return False


def _is_wide(var: Any) -> bool:
    return _dtypes([var]) in ([np.float64], [np.complex128]) and not var.aval.weak_type


def _dtypes(atoms: Any) -> list[Any]:
    return [atom.aval.dtype for atom in atoms if hasattr(atom.aval, "dtype")]


def refuse_lost_differences(name: str, tree: Any) -> None:
    """Refuse NumPy arrays that would wrap around in int32, or run together in float32."""
    for leaf in jax.tree.leaves(tree):
        if would_wrap(leaf):
            raise ValueError(
                f"{name} holds integers from {leaf.min():,} to {leaf.max():,}, which would wrap "
                f"around in JAX's 32 bits. {_CURE}"
            )
        if not isinstance(leaf, np.ndarray) or leaf.dtype != np.float64:
            continue
        for column in _offset_columns(leaf).T:
            low, high = np.nanmin(column), np.nanmax(column)
            with np.errstate(over="ignore"):
                error = np.nanmax(np.abs(column - column.astype(np.float32)))
            is_constant = high - low <= _NOISE_ULPS * np.spacing(abs(high))
            if error > _LOST_SHARE * (high - low) and not is_constant:
                raise ValueError(
                    f"{name} holds numbers from {low:.15g} to {high:.15g}, whose differences "
                    f"float32 would round away: it moves them by up to {error:.2g}. {_CURE}"
                )


def refuse_lost_constants(
    captured: Captured, function: Callable[..., Any], layout: Layout, *rest: Any
) -> None:
    """Refuse the same of the arrays that `function(x, *rest)` closes over.

    Its trace holds them only as they were rounded. If that leaves a doubt, it is traced under x64,
    once for each doubt.
    """
    doubts = tuple(map(_doubt, captured.constants()))
    if not any(doubts) or ("cleared", doubts) in captured.notes:
        return
    constants, x = [], dataclasses.replace(layout, dtype=np.dtype(np.float64)).abstract()
    with local_x64(), contextlib.suppress(Exception):  # It may trace only in float32.
        constants = capture(function, x, *rest, is_differentiated=False)[0].constants()
    arrays = [np.asarray(each) for each in constants if isinstance(each, np.ndarray)]
    refuse_lost_differences("An array that fun closes over", arrays)
    captured.notes["cleared", doubts] = True


def _doubt(array: Any) -> Hashable:
    """Return the magnitudes of what may have been spoiled in `array`, or something false."""
    if not isinstance(array, np.ndarray) or not array.size:
        return None
    array = np.asarray(array)
    if array.dtype in (np.int32, np.uint32):
        return 1 + max(int(array.max()), -int(array.min())).bit_length()
    return array.dtype == np.float32 and frozenset(np.frexp(_offset_columns(array)[:1])[1].flat)


def _offset_columns(array: np.ndarray) -> np.ndarray:
    """Return a sample of the columns that lie so far from zero that float32 may blur them."""
    if array.ndim and len(array) < _LEAST_ROWS and array.size >= _LEAST_ROWS:
        array = np.moveaxis(array, np.argmax(array.shape), 0)  # Its series lie in rows.
    if not array.size or not array.ndim or len(array) < _LEAST_ROWS:
        return np.empty((0, 0), array.dtype)
    if len(array) > _SAMPLED_ROWS:
        # Unevenly spaced, so as not to fall in step with a period.
        array = array[(np.linspace(0, 1, _SAMPLED_ROWS) ** 1.5 * (len(array) - 1)).astype(int)]
    table = np.asarray(array).reshape(len(array), -1)
    low, high = np.fmin.reduce(table), np.fmax.reduce(table)
    with np.errstate(all="ignore"):
        return table[:, _LOST_SHARE * (high - low) < np.finfo(np.float32).eps * np.abs(high)]
