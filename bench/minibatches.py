"""`python -m bench.minibatches`: how often the warning of a minibatch run is right.

Each family draws problems whose least value is known, from NumPy or SciPy in float64. A run is
*far* if its excess over that is more than both the standard deviation of the rows' values at the
optimum and 1e-4 of the start's excess. It is *close* under a tenth of the first or a hundredth of
the second. Networks and factors have no known optimum, and count as close.
"""

import argparse
import collections
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

import jaxgrad as jg

ROWS = 1000


class Trial(NamedTuple):
    loss: Callable[..., jax.Array]  # Of one row.
    start: Any
    data: tuple[np.ndarray, np.ndarray]
    truth: np.ndarray | None  # Near the optimum.


def columns(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a table that may be raw, with ones in front, and slopes that each matter alike."""
    width = rng.choice([1, 4, 20])
    X = rng.normal(size=(ROWS, width)) + rng.choice([0, 3]) * rng.normal(size=(ROWS, 1))
    X /= X.std(axis=0)
    is_raw = rng.random(width) < rng.choice([0, 0.3, 1])
    scales = np.where(is_raw, 10 ** rng.uniform(-1, 2, width), 1)
    offsets = is_raw * scales * 10 ** rng.uniform(0, 2.5, width)
    slopes = rng.normal(size=width) / scales / width**0.5
    return np.c_[np.ones(ROWS), X * scales + offsets], np.r_[-slopes @ offsets, slopes]


def linear(
    loss: Callable[[jax.Array, jax.Array], jax.Array],
    draw: Callable[[np.random.Generator, np.ndarray], np.ndarray],
    size: float = 1,
) -> Callable[[np.random.Generator], Trial]:
    """Return a family with this `loss(prediction, y)`, whose y are `draw(rng, prediction)`."""

    def family(rng: np.random.Generator) -> Trial:
        X, truth = columns(rng)
        data = X, draw(rng, size * X @ truth).astype(float)
        return Trial(lambda w, row: loss(row[0] @ w, row[1]), 0 * truth, data, size * truth)

    return family


def noisy(rng: np.random.Generator, mean: np.ndarray) -> np.ndarray:
    return rng.normal(mean, 10 ** rng.uniform(-1.5, 0.5))


def normal_likelihood(rng: np.random.Generator) -> Trial:
    """Its least value is about zero."""
    X, truth = columns(rng)

    def loss(w: jax.Array, row: tuple[jax.Array, jax.Array]) -> jax.Array:
        return -jax.scipy.stats.norm.logpdf(row[1], row[0] @ w[1:], jnp.exp(w[0]))

    sigma = (2 * np.pi * np.e) ** -0.5
    data = X, rng.normal(X @ truth, sigma)
    return Trial(loss, np.zeros(len(truth) + 1), data, np.r_[np.log(sigma), truth])


def decay(rng: np.random.Generator) -> Trial:
    span = 10 ** rng.uniform(0, 3)
    t, truth = rng.uniform(0, span, ROWS), np.array([rng.uniform(5, 50), 3 / span, 20])

    def loss(p: jax.Array, row: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (p[0] * jnp.exp(-jnp.abs(p[1]) * row[0]) + p[2] - row[1]) ** 2

    y = noisy(rng, truth[0] * np.exp(-truth[1] * t) + truth[2])
    return Trial(loss, truth * rng.uniform(0.5, 2, 3), (t, y), truth)


def network(rng: np.random.Generator) -> Trial:
    hidden, is_class = rng.choice([8, 64]), rng.random() < 0.5
    act = [jnp.tanh, jax.nn.relu][rng.integers(2)]
    X = rng.normal(size=(ROWS, 3))
    y = np.sin(X @ rng.normal(size=3)) + X[:, 0] * X[:, 1] * rng.choice([0, 0.5])
    y += rng.choice([0, 0.1]) * rng.normal(size=ROWS)

    def loss(p: tuple[jax.Array, ...], row: tuple[jax.Array, jax.Array]) -> jax.Array:
        out = act(row[0] @ p[0] + p[1]) @ p[2] + p[3]
        return jax.nn.softplus(-jnp.sign(row[1]) * out) if is_class else (out - row[1]) ** 2

    first, last = rng.normal(0, 3**-0.5, (3, hidden)), rng.normal(0, hidden**-0.5, hidden)
    return Trial(loss, (first, np.zeros(hidden), last, 0.0), (X, y), None)


def factors(rng: np.random.Generator) -> Trial:
    """Some entries of a matrix of low rank."""
    rank, cells = rng.choice([2, 5]), rng.integers(20, size=(ROWS, 2))
    matrix = rng.normal(size=(20, 2)) @ rng.normal(size=(2, 20))

    def loss(p: jax.Array, row: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (p[0, row[0][0]] @ p[1, row[0][1]] - row[1]) ** 2

    y = noisy(rng, matrix[*cells.T])
    return Trial(loss, rng.normal(0, 0.3, (2, 20, rank)), (cells, y), None)


FAMILIES = {
    "squares": linear(lambda out, y: (out - y) ** 2, noisy, 10),
    "no noise": linear(lambda out, y: (out - y) ** 2, lambda rng, mean: mean),
    "normal likelihood": normal_likelihood,
    "network": network,
    "logistic": linear(
        lambda out, y: jax.nn.softplus(out) - y * out, lambda rng, mean: rng.logistic(mean) > 0, 4
    ),
    "Poisson": linear(
        lambda out, y: jax.nn.softplus(out) - y * jnp.log(jax.nn.softplus(out) + 1e-9),
        lambda rng, mean: rng.poisson(np.logaddexp(0, mean)),
        10,
    ),
    "Huber": linear(optax.huber_loss, lambda rng, mean: mean + rng.standard_t(3, ROWS), 10),
    "absolute": linear(lambda out, y: jnp.abs(out - y), noisy, 3),
    "decay": decay,
    "counts": linear(
        lambda out, y: jnp.exp(out / 10) - y * out / 10 + jax.scipy.special.gammaln(y + 1),
        lambda rng, mean: rng.poisson(np.exp(3 + mean / 10)),
        5,
    ),
    "quantile": linear(lambda out, y: jnp.maximum(0.9 * (y - out), 0.1 * (out - y)), noisy, 3),
    "Cauchy": linear(
        lambda out, y: jnp.log1p((out - y) ** 2),
        lambda rng, mean: mean + rng.standard_cauchy(ROWS),
        5,
    ),
    "factors": factors,
}


def distance(trial: Trial, x: jax.Array) -> str:
    """Return "far", "close" or "between"."""
    if trial.truth is None:
        return "close"
    with jax.enable_x64(True):
        data = tuple(np.float32(each).astype(float) for each in trial.data)
        each = jax.jit(lambda w: jax.vmap(trial.loss, (None, 0))(w, data))
        mean = jax.jit(jax.value_and_grad(lambda w: each(w).mean()))
        best = np.asarray(each(scipy.optimize.minimize(mean, trial.truth, jac=True).x))
        excess, first = (float(mean(np.array(w, float))[0]) - best.mean() for w in (x, trial.start))
    if excess < max(best.std() / 10, first * 1e-6):
        return "close"
    return "far" if excess > max(best.std(), first * 1e-4) else "between"


def judge(name: str, seed: int) -> tuple[str, bool]:
    """Run one problem; return how far it ended, and whether it warned."""
    rng = np.random.default_rng([seed, *name.encode()])
    trial = FAMILIES[name](rng)
    options = {"batched": rng.random() < 0.3}

    def of_row(x: Any, row: Any) -> jax.Array:
        return trial.loss(x, row) + seed % 2 * 30 * row[1]  # As if a normaliser were left out.

    def of_batch(x: Any, batch: Any) -> jax.Array:
        return jax.vmap(of_row, (None, 0))(x, batch).mean()

    loss = of_batch if options["batched"] else of_row
    if rng.random() < 0.3:
        options["method"] = optax.adam(3e-3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jg.ConvergenceWarning)
        result = jg.minimize(loss, trial.start, data=trial.data, batch_size=40, **options)
    return distance(trial, result.x), any(each.category is jg.ConvergenceWarning for each in caught)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.minibatches", description=__doc__)
    parser.add_argument("families", nargs="*", default=[*FAMILIES])
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1000)
    options = parser.parse_args()
    print("| warned, of those that ended | far | between | close |\n|---|---|---|---|")
    for name in options.families:
        seeds = range(options.seed, options.seed + options.runs)
        counts = collections.Counter(judge(name, seed) for seed in seeds)
        cells = [
            f"{counts[kind, True]} of {counts[kind, True] + counts[kind, False]}"
            for kind in ("far", "between", "close")
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
