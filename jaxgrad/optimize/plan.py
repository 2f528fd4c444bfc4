"""The choices of a call: those that pick its compiled program, and how long to run it."""

import dataclasses
from typing import Any, NamedTuple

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


class Schedule(NamedTuple):
    """How long to run, and what to show of it."""

    max_steps: Any
    # Whether the user gave the length, and whether running all of it is the expected end.
    is_given: bool
    is_planned: bool
    trace: bool | str
    progress: bool
    resume: Any  # A `Result`, or None.
