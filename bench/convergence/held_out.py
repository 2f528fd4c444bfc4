"""Families that did not shape the convergence test. One that does moves to `design.py`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from bench.convergence.families import (
    Draw,
    Family,
    Generator,
    curve,
    decades,
    linear,
    near,
    raw_columns,
)


def _growth(rng: Generator) -> Any:
    end = decades(rng, 0, 4)
    truth = np.array([decades(rng, 0, 6), rng.uniform(6, 20) / end, end * rng.uniform(0.3, 0.7)])
    return truth, truth * 1.5 ** rng.uniform(-1, 1, 3), np.linspace(0, end, 35)


def _power_law(rng: Generator) -> Any:
    truth = np.array([decades(rng, -1, 2), rng.uniform(0.3, 2.5), decades(rng, 0, 3)])
    return truth, near(rng, truth), np.logspace(0, rng.uniform(1, 3), 30)


def _doublet(rng: Generator) -> Any:
    centre, width = decades(rng, 1, 4), decades(rng, -1, 0.5)
    truth = np.array([*rng.uniform(1, 5, 2), centre, centre + rng.uniform(2, 6) * width, width])
    start = near(rng, truth)
    start[2:4] = truth[2:4] + width * rng.normal(0, 0.5, 2)
    return truth, start, centre + width * np.linspace(-6, 12, 70)


def _two_lorentzians(p: Any, t: Any, xp: Any) -> Any:
    return p[0] / (1 + ((t - p[2]) / p[4]) ** 2) + p[1] / (1 + ((t - p[3]) / p[4]) ** 2)


def _inhibition(rng: Generator) -> Any:
    half = decades(rng, -6, 1)
    truth = np.array([decades(rng, -3, 3), half, half * decades(rng, 0.5, 2)])
    return truth, near(rng, truth), half * np.logspace(-1.5, 2.5, 30)


def _ranging(rng: Generator) -> Any:
    spread = decades(rng, 0, 3)
    place = spread * decades(rng, 0, 3, 2)
    truth = np.append(place, spread * rng.uniform(0.1, 2))
    start = truth + spread * rng.normal(0, 0.3, 3)
    return truth, start, place + spread * rng.normal(size=(12, 2))


def _rank_one(rng: Generator) -> Any:
    truth = decades(rng, -0.5, 0.5, 9)
    return truth, near(rng, truth), rng.uniform(0.5, 2, 20)


def _weibull_loss(p: Array, data: Any) -> Array:
    (shape, scale), (times, is_seen) = p, data
    logs = shape * jnp.log(times / scale)
    return (jnp.exp(logs) - is_seen * (logs + jnp.log(shape))).sum()


def _weibull(rng: Generator) -> Draw:
    truth = np.array([rng.uniform(0.6, 5), decades(rng, -2, 5)])
    times = truth[1] * rng.weibull(truth[0], 120)
    end = np.quantile(times, rng.uniform(0.3, 1))
    return Draw(truth, near(rng, truth), (np.minimum(times, end), times < end))


def _counts_loss(p: Array, data: Any) -> Array:
    X, y = data
    logs, size = linear(p[:-1], X, jnp), jnp.exp(p[-1])
    total = jnp.logaddexp(logs, p[-1])
    terms = gammaln(y + size) - gammaln(size) + size * (p[-1] - total) + y * (logs - total)
    return -terms.sum()


def _counts(rng: Generator) -> Draw:
    (X, slopes), size = raw_columns(rng, 200, 3), rng.uniform(0.5, 3)
    slopes[0] += 1.5
    y = rng.negative_binomial(size, size / (size + np.exp(X @ slopes)))
    return Draw(np.append(slopes, np.log(size)), np.zeros(4), (X, y))


def _variances_loss(p: Array, data: Any) -> Array:
    variances = linear(p, data[0], jnp)
    return (jnp.log(variances) + data[1] / variances).sum() / 2


def _variances(rng: Generator) -> Draw:
    X = np.column_stack([np.ones(200), rng.exponential(size=(200, 3)) * decades(rng, -2, 2, 3)])
    typical = decades(rng, -3, 3) / X.mean(axis=0)
    truth = typical * [1, *rng.integers(2, size=3)]
    return Draw(truth, near(rng, typical), (X, X @ truth * rng.chisquare(1, 200)))


def _pipe(x: Array, data: Any) -> Array:
    (speed, friction), (head, roughness, viscosity) = x, data
    inverse = friction**-0.5
    colebrook = inverse + 2 * jnp.log10(roughness / 3.7 + 2.51 * viscosity / speed * inverse)
    return jnp.stack([friction * speed**2 - head, colebrook])


def _draw_pipe(rng: Generator) -> Draw:
    speed, roughness = decades(rng, -1, 1), decades(rng, -6, -2)
    viscosity, inverse = speed / decades(rng, 4, 7), 7.0
    for _ in range(60):
        inverse = -2 * np.log10(roughness / 3.7 + 2.51 * viscosity / speed * inverse)
    truth = np.array([speed, inverse**-2])
    return Draw(truth, near(rng, truth), np.array([truth[1] * speed**2, roughness, viscosity]))


def _binding(x: Array, data: Any) -> Array:
    (receptor, ligands), (constants, totals) = (x[0], x[1:]), data
    bound = receptor * ligands / constants
    return jnp.append(receptor + bound.sum(), ligands + bound) - totals


def _draw_binding(rng: Generator) -> Draw:
    truth = decades(rng, -9, -5, 4)
    constants = np.sqrt(truth[0] * truth[1:]) * decades(rng, -1, 1, 3)
    totals = np.asarray(_binding(truth, (constants, 0)), float)
    return Draw(truth, totals, (constants, totals))


HELD_OUT = {
    "logistic growth": curve(lambda p, t, xp: p[0] / (1 + xp.exp(p[1] * (p[2] - t))), _growth),
    "power law": curve(lambda p, t, xp: p[0] * t ** p[1] + p[2], _power_law),
    "two Lorentzians": curve(_two_lorentzians, _doublet),
    "substrate inhibition": curve(
        lambda p, t, xp: p[0] * t / (p[1] + t + t**2 / p[2]), _inhibition, np.zeros(3)
    ),
    "position from ranges": curve(
        lambda p, t, xp: xp.sqrt(((t - p[:2]) ** 2).sum(axis=1)) + p[2], _ranging
    ),
    "rank-one table": curve(lambda p, t, xp: t * xp.outer(p[:4], p[4:]).ravel(), _rank_one),
    "censored Weibull": Family("loss", _weibull_loss, _weibull, [0, 0]),
    "negative binomial": Family("loss", _counts_loss, _counts),
    "variance components": Family("loss", _variances_loss, _variances, np.zeros(4)),
    "pipe flow": Family("root", _pipe, _draw_pipe),
    "competitive binding": Family("root", _binding, _draw_binding, np.zeros(4)),
}
