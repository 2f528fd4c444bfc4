"""A bound on how far the objective lies above its optimum: a duality gap.

Any probabilities p' for the rows give a lower bound on the optimum. Take the model's own, p, and
nudge those of some rows as a step would. The gap is then at most Σ (p' - p)² / p, plus a charge
for the gradient that the nudges leave uncancelled, which the penalty prices. This holds for any
step and any subset of the rows, so a poor Hessian or an unlucky sample can only make it loose.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.logistic.likelihood import Terms, log_probabilities, logits
from jaxgrad.logistic.objective import Penalty, level
from jaxgrad.logistic.solvers.sample import Sample
from jaxgrad.optimize.stepper import Point

# A row is left alone if the nudge would change a probability by this share. Under separation,
# Newton's step changes some by all of their size, however far it has gone.
_LARGEST_NUDGE = 0.5
# A nudge below rounding says nothing about separation.
_LEAST_NUDGE = 1e-16
_SLIGHT = 2.0**-100


class Certificate(NamedTuple):
    gap: float  # One that misses the tolerance may be only an estimate.
    # Whether every row could take its nudge, which proves that the optimum is finite.
    finite: bool
    left: np.ndarray  # The gradient that the nudges leave uncancelled.
    hopeless: bool = False  # Whether no proof of this kind will hold, however near the optimum.


def certify(
    sample: Sample, anchor: np.ndarray, point: Point, step: Any, penalty: Penalty, least: np.ndarray
) -> Certificate:
    """Bound the gap at `point`, nudging `sample` by `step` under its curvature at `anchor`.

    `least` is the curvature under which a coefficient counts as undetermined by the data. It
    stands in for a weaker penalty, or for none.
    """
    x = point.x
    cost, refused, cancelled = _nudge(sample, x, anchor, step)
    # At the optimum, the loss's pull on each coefficient equals the penalty's.
    pull = penalty.l2 * x - point.evaluation.grad - cancelled
    l1 = 0 if penalty.l1 is None else penalty.l1
    held = np.clip(pull, -l1, l1)
    left = pull - held - penalty.l2 * x
    with np.errstate(all="ignore"):
        charge = np.where(left == 0, 0, left * left / (2 * np.maximum(penalty.l2, least)))
        gap = float(cost + charge.sum() + (l1 * np.abs(x) - held * x).sum())
    return Certificate(np.inf if np.isnan(gap) else gap, bool(refused == 0), left)


def hessian_times(sample: Sample, x: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return the product of the sample's Hessian at `x` with `vector`."""
    # That is what a nudge cancels, if it is so slight that every row can take it.
    return _nudge(sample, x, x, _SLIGHT * vector)[2] / _SLIGHT


def _nudge(sample: Sample, x: Any, anchor: np.ndarray, step: Any) -> tuple[Any, ...]:
    """Return the nudges' cost, how many rows refused theirs, and the gradient that they cancel."""
    coefs = np.stack([x, anchor, step]).reshape(-1, sample.design.width)
    sums = jax.device_get(sample.design.sweep(_nudge_terms, coefs, sample.boosts))
    return *sums.total, level(sums.first.ravel(), len(sums.first), None)


def _nudge_terms(margins: Array, labels: Array, weights: Array, boosts: Array) -> Terms:
    here, anchor, step = jnp.split(margins, 3)
    log_p, log_anchor, step = log_probabilities(here), log_probabilities(anchor), logits(step)
    # Measured from the likeliest class, whose own slight change would otherwise round to nothing.
    step -= jnp.where(log_anchor > np.log(0.5), step, 0).sum(axis=0)
    # A sampled row stands for `boost` rows, but has only its own probabilities to give.
    boost = boosts[labels]
    tilt = boost * (step - (jnp.exp(log_anchor) * step).sum(axis=0))
    nudge, share = jnp.exp(log_anchor) * tilt, jnp.exp(log_anchor - log_p) * tilt
    fits = (jnp.abs(share) < _LARGEST_NUDGE).all(axis=0)
    refused = ~fits & (weights > 0) & ~(jnp.abs(nudge).max(axis=0) < _LEAST_NUDGE)
    nudge = jnp.where(fits, weights / boost * nudge, 0)
    cost = jnp.where(fits, nudge * share, 0).sum()
    return Terms((cost, refused.sum()), nudge[-len(here) :])
