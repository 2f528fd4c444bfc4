"""Check what users pass to mode shift. Each error names the argument, the cause and the cure."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data.validation import (
    check_choice,
    check_count,
    check_number,
    column_names,
    refuse_masked,
    row_weights,
)
from jaxgrad.modes.kernels import Profile
from jaxgrad.runtime.capture import capture

_KERNELS = ("knn", "gaussian", "flat", "sigmoid")
_DEFAULT_STEPS = 1000


class Options(NamedTuple):
    """Checked options. `None` stands for a value that the reference will supply."""

    kernel: str | Profile
    k: int | None
    bandwidth: float | None
    tol: float | None
    max_steps: int
    trace: bool = False
    progress: bool = False


def check_concrete(name: str, values: Any) -> None:
    """Refuse an array whose values this process cannot read."""
    # A table is checked as it is read. A list or a vector may go to a user's metric unread.
    if getattr(values, "ndim", 1) == 1:
        refuse_masked(name, values, depth=2)
    if isinstance(values, jax.core.Tracer):
        raise TypeError(
            f"{name} is being traced, but mode_shift compiles and drives its own loop. "
            "Call it outside jax.jit, jax.vmap and jax.grad."
        )
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        raise ValueError(
            f"{name} is spread over several processes. Let each process shift its own rows, "
            "against a whole copy of the reference."
        )


def check_same_columns(points: Any, reference: Any) -> None:
    """Refuse two frames whose columns are not the same."""
    ours, theirs = column_names(points), column_names(reference)
    if ours and theirs and ours != theirs:
        raise ValueError(
            f"points has columns {ours} and reference has {theirs}. "
            "Give both the same columns, in the same order."
        )


def check_weights(weights: Any, rows: int) -> np.ndarray | None:
    """Return `weights` as float64, scaled so that the largest is 1."""
    if weights is None:
        return None
    if np.shape(weights) != (rows,):
        raise ValueError(
            f"weights has shape {np.shape(weights)}. Pass one number for each of the "
            f"{rows:,} reference rows."
        )
    values: Any = row_weights(weights, rows, "weights")
    if not values.any():
        raise ValueError("weights is 0 for every row. Give at least one row a weight above 0.")
    return np.asarray(values / values.max())


def check_options(
    kernel: str | Profile,
    k: int | None,
    bandwidth: float | None,
    tol: float | None,
    max_steps: int | None,
    rows: int,
) -> Options:
    """Return the options, refusing any that the kernel would have to ignore."""
    if callable(kernel):
        kernel = _check_function(kernel)
    else:
        check_choice("kernel", kernel, _KERNELS)
    if bandwidth is not None:
        bandwidth = check_number("bandwidth", bandwidth, positive=True)
        if kernel == "knn":
            raise ValueError(
                'bandwidth does not apply to kernel="knn", whose window holds k rows. '
                'Pass k, or a kernel such as "gaussian".'
            )
    if k is not None and bandwidth is not None:
        raise ValueError("k and bandwidth both set the size of the window. Pass only one.")
    tol = None if tol is None else check_number("tol", tol)
    steps = _DEFAULT_STEPS if max_steps is None else check_count("max_steps", max_steps)
    return Options(kernel, check_k(k, rows), bandwidth, tol, min(steps, np.iinfo(np.int32).max))


def check_k(k: int | None, rows: int) -> int | None:
    """Return `k`, if it is given, as a count of some of the reference's `rows`."""
    if k is not None and (k := check_count("k", k)) > rows:
        raise ValueError(
            f"k is {k:,}, but there are only {rows:,} reference rows. "
            "Pass a smaller k, or leave it out."
        )
    return k


def _check_function(function: Profile) -> Profile:
    cure = "Write it with jax.numpy, to take an array u and return a weight for each entry."
    try:
        _, returned = capture(function, jax.ShapeDtypeStruct((2, 3), np.float32))
    except (TypeError, ValueError) as error:
        raise TypeError(f"kernel cannot be traced ({type(error).__name__}). {cure}") from error
    if getattr(returned, "shape", None) != (2, 3):
        raise ValueError(f"kernel does not return an array shaped like its argument. {cure}")
    return function
