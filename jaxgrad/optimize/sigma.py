"""Known errors of the residuals: check `sigma`, and divide by it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.optimize.pytrees import as_arrays, is_traced

_MATRIX = "For a covariance matrix, have fun solve by its Cholesky factor, and pass sigma=1."


def check_sigma(sigma: Any) -> Any:
    """Return `sigma` as a pytree of arrays. A traced one is taken on trust."""
    sigma = as_arrays("sigma", sigma)
    for leaf in jax.tree.leaves(sigma):
        if not is_traced(leaf) and (bad := np.flatnonzero(~(np.asarray(leaf) > 0))).size:
            raise ValueError(
                f"sigma is {np.ravel(leaf)[bad[0]]} in entry {bad[0]}. Pass each residual's "
                "standard deviation, above 0, or np.inf to leave a point out. "
                f"{_MATRIX if np.ndim(leaf) == 2 else ''}".strip()
            )
    return sigma


def has_rows(sigma: Any, rows: int) -> bool:
    """Whether `sigma` has an entry for each of so many rows of data."""
    return all(np.shape(leaf)[:1] == (rows,) for leaf in jax.tree.leaves(sigma))


def divided(residuals: Any, sigma: Any, is_by_rows: bool) -> Any:
    """Return `residuals` over `sigma`, which covers their pytree or its branches.

    With `is_by_rows` the first axes of the two are matched, and otherwise the last.
    """

    def divide(error: Any, residual: Any) -> Any:
        if is_by_rows:
            error = jnp.expand_dims(error, range(jnp.ndim(error), jnp.ndim(residual)))
        # A dropped point may be NaN.
        return jnp.where(jnp.isinf(error), 0, residual) / jnp.broadcast_to(error, residual.shape)

    try:
        return jax.tree.map(
            lambda error, branch: jax.tree.map(lambda each: divide(error, each), branch),
            sigma,
            jax.tree.map(jnp.asarray, residuals),
        )
    except ValueError:
        raise ValueError(
            f"sigma has the shape {jax.tree.map(jnp.shape, sigma)}, but the residuals have "
            f"{jax.tree.map(jnp.shape, residuals)}. Pass one standard deviation, or one for each. "
            + _MATRIX
        ) from None
