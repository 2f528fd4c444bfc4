"""Whether a minibatch run has ended far from stationary: a score test, confirmed by a step.

Let g be the gradient over all the rows, and C the covariance of the rows' gradients, from a sample.
The direction of Berndt, Hall, Hall and Hausman (BHHH) and the score statistic are

    d = -(C + g gᵀ)⁻¹ g,    S = -gᵀd.

S lies between 0, at a stationary point, and 1. No linear change of the parameters alters it, so it
sees a narrow valley that no entry of g shows. With σ the standard deviation of the rows' values, a
run is far from stationary if some step t d, tried on another sample,

    lowers the mean value by more than σ / 4,    and    max |w t d| > max |w x| / 100,

where w = √diag(C + g gᵀ) takes out the parameters' units, and |x| is at least the start's. σ does
not change when a constant is added to the function. For a squared error with normal noise it is
√2 times the value, so the step must remove 35% of that. The second condition excuses a fit with no
noise, where σ vanishes with the value.

On a parabola such a gain exists only if t = σ / 2S has it, so the search starts there and doubles.
A batched function is sampled in batches, whose variances are scaled to those of a row.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.minibatches import batch_at
from jaxgrad.optimize.carry import Arrays
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.problem import Problem
from jaxgrad.optimize.pytrees import as_numpy
from jaxgrad.optimize.result import Result
from jaxgrad.reporting import warn_unconverged
from jaxgrad.runtime.programs import outermost

_GAIN, _MOVE = 1 / 4, 1e-2
# Such a gain comes with an S of 0.15 to 0.35. Far under that, the first trial would be a wild one.
_LEAST_SCORE = 0.02
# The sample's mean is then within σ / 16, and its C good enough for a step to have 3/4 of its gain.
_LEAST_SAMPLE, _SAMPLE_EACH = 256, 4
# The test takes n³ operations for n parameters. Above this it would cost as much as a default run.
_MOST_PARAMETERS = 512
# Rows or batches in one call of the program.
_ROWS, _BATCHES = 256, 64
# Enough to go from the rounding of a float64 to its size.
_MOST_DOUBLINGS = 53


@np.errstate(all="ignore")
def warn_if_far(problem: Problem, x0: Array, result: Result) -> None:
    """Warn if a minibatch run that has taken all its steps is far from stationary.

    A run of fewer steps than the least sample is a first look, and cheaper than its test.
    """
    objective = problem.objective.with_carry(result.carry)
    size, steps = objective.layout.size, int(result.steps)
    if not problem.plan.batch_size or size > _MOST_PARAMETERS or steps < _LEAST_SAMPLE:
        return
    x, grad, value = _flat(result.x), objective.sign * _flat(result.grad), float(result.value)
    count = max(_LEAST_SAMPLE, _SAMPLE_EACH * size)
    if objective.batches:
        count = min(count, max(_LEAST_SAMPLE, steps // 8))
    gain = _gain(problem, _sampler(objective, problem.seed, count), _flat(x0), x, grad)
    if gain:
        warn_unconverged(
            f"The run ended far from stationary: after {steps:,} steps the value is {value:.4g}, "
            f"and one well-aimed step would improve it by about {gain:.2g}. Centre and scale the "
            "columns of data, raise epochs, or go on from x with no method and no batch_size."
        )


Sampler = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def _gain(
    problem: Problem, sample: Sampler, x0: np.ndarray, x: np.ndarray, grad: np.ndarray
) -> float:
    """Return the gain of a step that shows `x` to be far from stationary, or 0."""
    objective, region = problem.objective, jax.tree.map(np.asarray, problem.region)
    eps, rows = np.finfo(objective.layout.dtype).eps, 1
    values, grads = sample(x, 0)
    if objective.batches:
        rows = objective.batches.size
    if objective.carry is not None:  # The last pass saw only one carry, such as one random draw.
        grad = grads.mean(axis=0)
    if not (np.isfinite(grad).all() and np.isfinite(grads).all() and np.isfinite(values).all()):
        return 0
    grad = region.projected_gradient(x, grad)
    factor = region.free(x, grad) * np.vstack(
        [(grads - grads.mean(axis=0)) * (rows / len(grads)) ** 0.5, grad]
    )
    weights = np.linalg.norm(factor, axis=0)
    inverse = np.where(weights > 0, 1 / weights, 0)
    variances, axes = np.linalg.eigh((factor := factor * inverse).T @ factor)
    # Under this, a variance is the rounding of the gradients or of their product.
    is_firm = variances > max(16 * eps**2, np.finfo(float).eps) * len(x)
    along = np.where(is_firm, (inverse * grad) @ axes / variances, 0)
    direction = -inverse * (axes @ along)
    score, spread = -grad @ direction, values.std() * rows**0.5
    if spread <= eps**0.5 * abs(values.mean()):  # Every sample is the same function.
        spread = abs(values.mean())
    if not score > _LEAST_SCORE:
        return 0

    def mean_at(place: np.ndarray) -> float:
        return region.penalised(place, sample(place, 1)[0].mean())

    here, gain, best = mean_at(x), _GAIN * spread, x
    for length in 2 * _GAIN * spread / score * 2.0 ** np.arange(_MOST_DOUBLINGS):
        trial = region.confine(x + length * direction, x, grad)
        if not (found := here - mean_at(trial)) > gain:
            break
        gain, best = found, trial
    has_moved = (weights * abs(best - x)).max() > _MOVE * (weights * np.fmax(abs(x), abs(x0))).max()
    return float(gain) if has_moved else 0


def _sampler(objective: Objective, seed: Any, count: int) -> Sampler:
    """Return a function of a place and a sample's number, which gives its values and gradients."""
    calls = -(-count // (_BATCHES if objective.batches else _ROWS))

    def sample(x: np.ndarray, number: int) -> tuple[np.ndarray, np.ndarray]:
        parts, carry, place = [], objective.carry, x.astype(objective.layout.dtype)
        for call in range(number * calls, (number + 1) * calls):
            carry, part = _evaluate(objective.with_carry(carry), place, np.int32(call), seed)
            parts.append(jax.tree.map(as_numpy, part))
        values, grads = (np.concatenate(each, dtype=float) for each in zip(*parts, strict=True))
        return values, grads

    return sample


def _evaluate_each(
    objective: Objective, x: Array, call: Array, seed: Array
) -> tuple[Arrays | None, tuple[Array, Array]]:
    """Return the last carry, and the values and the gradients of some random rows or batches."""
    length = objective.batches.size if objective.batches else 1

    def evaluate(carry: Arrays | None, rows: Any) -> tuple[Arrays | None, tuple[Array, Array]]:
        (value, (_, carry)), grad = objective.modes.value_and_grad(
            lambda x: objective.with_carry(carry).score(x, rows, length), x
        )
        return carry, (value, grad)

    if objective.batches:
        # Each is the first batch of an epoch, so none is short.
        epochs = seed + (call * _BATCHES + jnp.arange(_BATCHES)).astype(jnp.uint32)

        def one_batch(carry: Arrays | None, epoch: Array) -> Any:
            return evaluate(carry, objective.data.at(batch_at(0, epoch, objective.rows, length)[0]))

        return jax.lax.scan(one_batch, objective.carry, epochs)
    # The golden ratio's multiples spread over the rows evenly, and fall in step with no period.
    places = (call * _ROWS + jnp.arange(_ROWS)).astype(jnp.uint32) * jnp.uint32(0x9E3779B9)
    picked = jnp.minimum((places * (objective.rows / 2**32)).astype(jnp.int32), objective.rows - 1)
    return jax.vmap(evaluate, (None, 0))(None, objective.data.at(picked))


_evaluate = outermost(_evaluate_each)


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([as_numpy(leaf).ravel() for leaf in jax.tree.leaves(tree)], dtype=float)
