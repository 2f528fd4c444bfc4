"""The directions that the columns' moments misjudge most: those that remix the margins.

A row's curvature depends on it through its margins alone, and is least where they are large. So a
change of coefficients that only rescales and mixes the margins meets far less curvature than the
moments say. There are few such directions, and a sample measures them well.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.logistic.likelihood import Terms, product, row_hessians
from jaxgrad.logistic.objective import PenalisedLoss
from jaxgrad.logistic.passes import Design
from jaxgrad.optimize.stepper import Evaluation

Solve = Callable[[Array], Array]

# With one output L-BFGS learns them as soon, and measuring them costs the fourth power of more.
OUTPUTS = range(2, 17)
# No direction is taken to be flatter than this share of the usual: a sample cannot tell.
_FLATTEST = 0.05
# Under this share of the largest, a variance is rounding.
_NEGLIGIBLE = 1e-9


class Flattening(NamedTuple):
    """Sums over rows of the Hessian M by their margins, and of b: those margins, and a 1."""

    usual: Any  # M.
    spread: Any  # bbᵀ, weighted by the trace of M.
    hessian: Any  # M ⊗ bbᵀ, shaped (outputs², (outputs + 1)²).

    def corrected(self, solve: Solve, corner: Array, x: Array, l2: Array) -> Solve:
        """Return `solve` with longer steps along those directions at `x`.

        `solve` comes from moments, measured where the sum of M was `corner`.
        """
        outputs = len(self.usual)
        table = x.reshape(outputs, -1)
        by_output = _whitening(self.usual)
        by_margin = _whitening(self.spread / jnp.trace(self.usual))
        whitening = jnp.kron(by_output, by_margin)
        hessian = self.hessian.reshape(outputs, outputs, outputs + 1, -1).transpose(0, 2, 1, 3)
        shares, turns = jnp.linalg.eigh(whitening.T @ hessian.reshape(whitening.shape) @ whitening)
        # The ridge's curvature beside the rows', as it is along `x` itself.
        ridge = (l2 * x * x).sum() / (self.usual * self.spread[:-1, :-1]).sum()
        ridge *= jnp.trace(self.usual)
        extra = 1 / (jnp.clip(shares, _FLATTEST, 1) + ridge) - 1 / (1 + ridge)
        root = whitening @ turns * jnp.sqrt(extra)
        basis = jnp.vstack([table, jnp.arange(table.shape[1]) == table.shape[1] - 1])
        # The moments take the outputs one by one, and may be from a place with more curvature.
        root *= jnp.sqrt(jnp.trace(self.usual) / jnp.trace(corner) * outputs / (outputs - 1))
        root = jnp.where(jnp.isfinite(root).all(), root, 0)

        def lengthened(vector: Array) -> Array:
            mixes = root @ ((vector.reshape(table.shape) @ basis.T).ravel() @ root)
            return solve(vector) + (mixes.reshape(outputs, -1) @ basis).ravel()

        return lengthened


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampled:
    """An evaluator: `objective`, with the `Flattening` of a sample as its curvature."""

    objective: PenalisedLoss
    sample: Design

    @property
    def design(self) -> Design:
        """The rows that decide which loop can run it."""
        return self.objective.design

    def __call__(self, state: Any, count: Any) -> Evaluation:
        trial = np.asarray(state.trial) if self.design.on_host else state.trial
        coefs = trial.reshape(-1, self.sample.width)
        found = self.sample.sweep(_terms, coefs, self.sample.constant).total
        return self.objective(state, count)._replace(curvature=found)


def _terms(margins: Array, _: Array, weights: Array, constant: Array) -> Terms:
    bends = weights * row_hessians(margins)
    b = jnp.vstack([margins, jnp.full_like(margins[:1], constant)])
    pairs, flat = (b[:, None] * b).reshape(-1, len(weights)), bends.reshape(-1, len(weights))
    hessian = product("an,bn->ab", flat, pairs)
    usual = product("an,n->a", flat, jnp.ones_like(weights)).reshape(bends.shape[:2])
    spread = hessian[:: len(margins) + 1].sum(axis=0).reshape(len(b), -1)
    return Terms(Flattening(usual, spread, hessian))


def _whitening(matrix: Array) -> Array:
    values, vectors = jnp.linalg.eigh(matrix)
    return vectors * jnp.where(values > _NEGLIGIBLE * values[-1], jax.lax.rsqrt(values), 0)
