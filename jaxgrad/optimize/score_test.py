"""Whether a minibatch run has ended far from stationary: a score test, confirmed by a step.

Let g be the gradient over all the rows, and C the covariance of the rows' gradients, from a sample.
The direction of Berndt, Hall, Hall and Hausman (BHHH) and the score statistic are

    d = -(C + g gᵀ)⁻¹ g,    S = -gᵀd.

S lies between 0, at a stationary point, and 1. No linear change of the parameters alters it, so it
sees a narrow valley that no entry of g shows. It is large too where the valley bends at once, as in
a network, and in a fit with no noise however close. So the step is tried, on another sample. It
starts at 1% of the size of x, and doubles while the mean value falls. With δ the fall in each row's
value at the best step, the run is far from stationary if

    mean(δ) > std(δ) / 3.

Neither a factor on the function nor a constant in each row changes that. For a squared error with
normal noise, it means that the step removes over 35% of the value.

The size of x is max |w x|, or the start's if that is larger, where w = √diag(C + g gᵀ) takes out
the parameters' units. A batched function is sampled in batches, whose variances are scaled to
those of a row.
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

_GAIN, _MOVE = 1 / 3, 1e-2
# Such a gain takes an S of at least 0.1, so under half of that no step is tried.
_LEAST_SCORE = 0.05
# mean(δ) is then known to std(δ) / 16, and C well enough for a step to have 3/4 of its gain.
_LEAST_SAMPLE, _SAMPLE_EACH = 256, 4
# The test takes n³ operations for n parameters. Above this it would cost as much as a default run.
_MOST_PARAMETERS = 512
# Rows or batches in one call of the program.
_ROWS, _BATCHES = 256, 64
# By then the step is ten million times the size of x.
_MOST_DOUBLINGS = 30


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
        if objective.batches.size == objective.rows:  # There is no other batch to compare with.
            return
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
    eps, rows = float(np.finfo(objective.layout.dtype).eps), 1.0
    grads = sample(x, 0)[1]
    mean = grads.mean(axis=0)
    if objective.batches:  # A batch is drawn without replacement.
        rows = 1 / (1 / objective.batches.size - 1 / objective.rows)
    if objective.carry is not None:  # The last pass saw only one carry, such as one random draw.
        grad = mean
    if not np.isfinite(grad + mean).all():
        return 0
    grad = region.projected_gradient(x, grad)
    moments = rows * (grads.T @ grads / len(grads) - np.outer(mean, mean)) + np.outer(grad, grad)
    weights = region.free(x, grad) * np.sqrt(moments.diagonal().clip(0))
    inverse = np.where(weights > 0, 1 / weights, 0)
    # A variance under this is the rounding of the gradients, or of their product.
    ridge = 16 * max(eps**2, rows * np.finfo(float).eps) * len(x) * np.eye(len(x))
    balanced = inverse[:, None] * moments * inverse
    direction = -inverse * np.linalg.solve(balanced + ridge, inverse * grad)
    if not -grad @ direction > _LEAST_SCORE:
        return 0

    def values_at(place: np.ndarray) -> np.ndarray:
        return region.penalised(place, sample(place, 1)[0])

    step = (
        direction * _MOVE * max(weights * np.fmax(abs(x), abs(x0))) / max(weights * abs(direction))
    )
    here, falls = values_at(x), np.zeros(1)
    for doublings in range(_MOST_DOUBLINGS):
        found = here - values_at(region.confine(x + 2**doublings * step, x, grad))
        if not found.mean() > falls.mean():
            break
        falls = found
    return float(falls.mean()) if falls.mean() > _GAIN * falls.std() * rows**0.5 else 0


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
