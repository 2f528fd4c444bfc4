"""Check and trace the preconditioner that a user gives to `find_root`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.start import Start
from jaxgrad.runtime.capture import Captured, capture


def trace_preconditioner(
    given: Any, start: Start, objective: Objective, method: str
) -> Captured | None:
    """Return it as a function of flat vectors."""
    if given is None:
        return None
    layout = objective.layout
    if not callable(given):
        raise TypeError(
            f"preconditioner is {type(given).__name__}. Pass a function of a vector: "
            "for a matrix M that is about J⁻¹, lambda v: M @ v."
        )
    if method != "lm":
        raise ValueError("preconditioner has no use in this method. Leave one of them out.")
    if objective.count_residuals != layout.size:
        raise ValueError(
            f"preconditioner is for a square system, but there are {objective.count_residuals:,} "
            f"equations in {layout.size:,} unknowns. Leave it out."
        )

    def flat(vector: Array) -> Array:
        returned = given(start.completed(layout.unflatten(vector)))
        leaves = [each for each in jax.tree.leaves(returned) if isinstance(each, jax.Array)]
        if (size := sum(map(jnp.size, leaves))) != layout.size:
            raise ValueError(
                f"preconditioner returns {size:,} numbers that JAX has computed, for "
                f"{layout.size:,} unknowns. Return about J⁻¹v, in the form of x0."
            )
        return layout.flatten(leaves)

    try:
        vector = jax.ShapeDtypeStruct((layout.size,), layout.dtype)
        return capture(flat, vector, is_differentiated=False)[0]
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "preconditioner calls NumPy or SciPy on its argument, or branches on it. Use jax.numpy."
        ) from error
