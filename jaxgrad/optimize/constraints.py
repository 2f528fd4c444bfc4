"""Constraints lower <= c(x) <= upper, and their Powell-Hestenes-Rockafellar penalty.

With multipliers λ and penalties ρ, the augmented Lagrangian is

    L(x) = f(x) + Σ ρ e² / 2,    e = u - clip(u, lower, upper),    u = c(x) + λ / ρ.

Its gradient is that of the Lagrangian with the multipliers ρ e. They differ from λ by ρ r, where
the residual r = e - λ / ρ is zero exactly when x is feasible and λ is complementary to it. A
minimum of L with r = 0 is therefore a constrained minimum of f.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace
from jaxgrad.optimize.pytrees import Layout
from jaxgrad.optimize.stepper import Evaluation
from jaxgrad.runtime.capture import Captured


@dataclasses.dataclass(frozen=True)
class Constraint:
    """`lower <= fun(x, *args) <= upper`, for the `constraints` of a solver.

    `fun` returns a number, an array or a pytree. Each end is a number, or like that output with
    None for no end. Equal ends make an equality.

    >>> import jaxgrad as jg
    >>> unit_sum = Constraint(lambda x: x.sum(), 1, 1)
    >>> jg.minimize(lambda x: x @ x, [1.0, 0.0], constraints=unit_sum).x.round(4).tolist()
    [0.5, 0.5]
    """

    fun: Callable[..., Any]
    lower: Any = None
    upper: Any = None


class Multipliers(NamedTuple):
    estimate: Array  # λ, which is positive at an upper end.
    penalty: Array  # ρ.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constraints:
    """All the constraints of a call. Its methods take the vector c of their values."""

    function: Captured  # Of `x` and `args`.
    layout: Layout  # Of its output.
    lower: Array
    upper: Array

    def excess(self, c: Array, shift: Array | float = 0) -> Array:
        """Return how far `c + shift` lies beyond its ends."""
        xp = namespace(c)
        return xp.maximum(c - self.upper + shift, 0) + xp.minimum(c - self.lower + shift, 0)

    def distance(self, c: Array) -> Array:
        """Return how far `c` is from its nearer end."""
        return namespace(c).minimum(abs(c - self.lower), abs(c - self.upper))

    def updated(self, c: Array, multipliers: Multipliers) -> Array:
        """Return the first-order estimate of the multipliers, ρ e."""
        return multipliers.penalty * self.excess(c, multipliers.estimate / multipliers.penalty)

    def residual(self, c: Array, multipliers: Multipliers) -> Array:
        """Return |r|."""
        slack = -multipliers.estimate / multipliers.penalty
        return abs(namespace(c).clip(slack, c - self.upper, c - self.lower))

    def penalties(self, c: Array, multipliers: Multipliers) -> Array:
        """Return the vector whose squares add up to the penalty."""
        return self.updated(c, multipliers) / namespace(c).sqrt(2 * multipliers.penalty)

    def active(self, estimate: Array) -> "Constraints":
        """Return those that have a multiplier as equalities, and the other inequalities as none.

        Their penalty is the same near x, and has no kink.
        """
        xp = namespace(estimate)
        is_active = (estimate != 0) | (self.lower == self.upper)
        end = xp.where(estimate > 0, self.upper, self.lower)
        lower, upper = xp.where(is_active, end, -np.inf), xp.where(is_active, end, np.inf)
        return dataclasses.replace(self, lower=lower, upper=upper)


class Penalised(NamedTuple):
    """The `aux` of an evaluation of the augmented Lagrangian."""

    plain: Evaluation  # Of f alone.
    values: Array  # c.
    multipliers: Multipliers


def unpenalised(evaluation: Evaluation) -> Evaluation:
    """Return the evaluation of the user's own function."""
    return evaluation.aux.plain if isinstance(evaluation.aux, Penalised) else evaluation
