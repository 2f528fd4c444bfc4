"""The choices of a call that pick its compiled program."""

import dataclasses

import jax

FIXED_RATE_METHODS = ("fixed_gd", "optax")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that change the compiled program."""

    # "lbfgs", "newton", "lm", "gd" (which searches), "fixed_gd" or "optax".
    method: str
    batch_size: int | None
    seeks_root: bool
    covariance: bool
