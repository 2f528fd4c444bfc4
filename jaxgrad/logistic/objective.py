"""The penalised log-loss that every solver minimises, as an evaluator for the stepper:

    F(w) = Σ s ℓ(z, y)  +  Σ (l2 w² / 2 + l1 |w|),

over rows of weight s, and over coefficients. The L1 term is left to the stepper's `Region`.

Coefficients are shaped (outputs, columns + 1), the intercept last, and the stepper sees them flat.
The arithmetic here is the same on NumPy arrays, in the host loop, as in a compiled one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgrad.logistic.likelihood import (
    Floats,
    Terms,
    diagonal_terms,
    gradient_terms,
    hessian_terms,
    upper_pairs,
)
from jaxgrad.logistic.passes import Design
from jaxgrad.optimize.linalg import Vector
from jaxgrad.optimize.methods.descent import NOISE_ULPS
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, MethodState


class Penalty(NamedTuple):
    """Each coefficient's weight in `l2 / 2 * w**2 + l1 * abs(w)`, flat. No L1 term is None."""

    l2: np.ndarray
    l1: np.ndarray | None = None

    @property
    def bounds_the_fit(self) -> bool:
        """Whether there is any, so that the optimum is finite whatever the rows."""
        return self.l1 is not None or bool(self.l2[0] > 0)

    @property
    def region(self) -> Region:
        """The L1 term, as the stepper's methods take it."""
        return Region(l1=self.l1)  # type: ignore[arg-type]

    def lasso(self, x: np.ndarray) -> float:
        """Return the L1 term at `x`, which no evaluation includes."""
        return 0.0 if self.l1 is None else float(self.l1 @ np.abs(x))

    def lasso_slope(self, x: np.ndarray) -> np.ndarray | int:
        """Return its gradient, taken as 0 at a corner."""
        return 0 if self.l1 is None else self.l1 * np.sign(x)


class Moments(NamedTuple):
    """The part of the loss's Hessian that costs no more than a gradient.

    With h the weight of a row x times its curvature, `edge` is Σ h x and `diagonal` is Σ h x².
    """

    edge: Floats  # (outputs, columns + 1): by each coefficient and its output's intercept.
    diagonal: Floats  # The same shape.
    corner: Any  # (outputs, outputs): by the intercepts.

    def means(self) -> Floats:
        """Return the columns' means under each output's curvature, or 0 if no intercept is free."""
        weight = self.edge[:, -1:]
        return self.edge / np.where(weight > 0, weight, np.inf) * self.is_slope()

    def is_slope(self) -> np.ndarray:
        """Return true for each column, and false for the intercept."""
        return np.arange(self.edge.shape[1]) < self.edge.shape[1] - 1


def moments_of(sums: Terms) -> Moments:
    """Return the moments among the sums of `moment_terms`, or of terms that include them."""
    return Moments(sums.first[-len(sums.square) :], sums.square, sums.total[1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PenalisedLoss:
    """The summed loss plus the L2 penalty. An evaluation's `aux` is the loss alone.

    Its `curvature` is that of the loss: None, `Moments` or the Hessian, as `terms` decides.
    """

    design: Design
    l2: Floats
    terms: Callable[..., Terms] = dataclasses.field(
        default=gradient_terms, metadata={"static": True}
    )

    def __call__(self, state: MethodState, count: Array) -> Evaluation:
        return self.at(np.asarray(state.trial) if self.design.on_host else state.trial)

    def at(self, x: Floats) -> Evaluation:
        """Evaluate at `x`, with one pass over the rows."""
        coefs = x.reshape(-1, self.design.width)
        sums = self.design.sweep(self.terms, coefs)
        loss, grad = sums.total, sums.first[: len(coefs)]
        curvature: Moments | Floats | None = None
        if self.terms is diagonal_terms:
            loss, curvature = sums.total[0], moments_of(sums)
        elif self.terms is hessian_terms:
            curvature = _assemble(sums.outer, len(coefs))
        if len(coefs) > 1:
            grad = grad - grad.mean(axis=0)  # Zero but for rounding, which no step could remove.
        pull = self.l2 * x
        return Evaluation(loss + (pull * x).sum() / 2, grad.ravel() + pull, loss, curvature)


def evaluate(objective: PenalisedLoss, x: Floats) -> Evaluation:
    """Return one evaluation as NumPy arrays."""
    with np.errstate(all="ignore"):
        return objective.at(x)


def noise(design: Design) -> float:
    """Return the relative rounding error of a loss, which is that of the type of its terms."""
    return NOISE_ULPS * float(np.finfo(design.center.dtype).eps)


def centre_over_classes(vector: Vector, outputs: int, l1: Floats | None) -> Vector:
    """Subtract each coefficient's mean over the outputs, which changes no probability.

    Those under an L1 penalty are left alone, as their optimum is not centred.
    """
    if outputs == 1:
        return vector
    table = vector.reshape(outputs, -1)
    shared = table.mean(axis=0)
    return (table - (shared if l1 is None else shared * (l1[: len(shared)] == 0))).ravel()


def _assemble(blocks: Floats, outputs: int) -> Floats:
    """Return the matrix whose upper triangle is made of these symmetric blocks."""
    if outputs == 1:
        return blocks[0]
    which = np.zeros((outputs, outputs), int)
    which[upper_pairs(outputs)] = np.arange(len(blocks))
    size = outputs * blocks.shape[1]
    return blocks[np.maximum(which, which.T)].transpose(0, 2, 1, 3).reshape(size, size)
