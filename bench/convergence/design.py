"""The families on which the convergence test was designed."""

from typing import Any

import jax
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


def _cooling(rng: Generator) -> Any:
    end = decades(rng, 0, 5)
    truth = np.array([rng.uniform(20, 100), rng.uniform(1, 8) / end, decades(rng, 0, 3)])
    return truth, near(rng, truth), np.linspace(0, end, 40)


def _peak(rng: Generator) -> Any:
    width = decades(rng, -2, 2)
    truth = np.array([rng.uniform(1, 9), width * decades(rng, 0, 4), width, rng.normal()])
    start = near(rng, truth)
    start[1] = truth[1] + width * rng.normal(0, 1.5)
    return truth, start, truth[1] + width * np.linspace(-5, 5, 50)


def _trend(rng: Generator) -> Any:
    t = decades(rng, 0, 7) + np.arange(50) * decades(rng, 0, 1)
    slope = rng.choice([-1, 1]) * decades(rng, 0, 1) / np.ptp(t)
    X = np.column_stack([np.ones(50), t])
    return np.array([25 - slope * t.mean(), slope]), np.full(2, rng.integers(2)), X


def _polynomial(rng: Generator) -> Any:
    t = decades(rng, -1, 2) * (np.linspace(0, 1, 40) + rng.choice([-0.5, 0, 0.5, 2]))
    X = np.vander(t, 5)
    truth = np.linalg.lstsq(X / np.abs(X).max(0), rng.normal(size=40))[0] / np.abs(X).max(0)
    return truth, np.full(5, rng.integers(2)), X


def _logistic(count: int) -> Family:
    def loss(w: Array, data: Any) -> Array:
        margins = linear(w, data[0], jnp)
        return (jnp.logaddexp(0, margins) - data[1] * margins).sum()

    def draw(rng: Generator) -> Draw:
        X, truth = raw_columns(rng, 100 + 8 * count, count)
        return Draw(truth, np.zeros(count), (X, rng.logistic(size=len(X)) < X @ truth))

    return Family("loss", loss, draw)


def _random_effect_loss(p: Array, y: Array) -> Array:
    mean, between, within = p
    groups, size = y.shape
    variance, means = within**2 + size * between**2, y.mean(axis=1)
    spread = jnp.square(y - means[:, None]).sum() / within**2 + groups * (size - 1) * jnp.log(
        within**2
    )
    return (
        spread + size * jnp.square(means - mean).sum() / variance + groups * jnp.log(variance)
    ) / 2


def _random_effect(rng: Generator) -> Draw:
    truth = np.array([rng.normal(0, 10), rng.uniform(0.1, 1.5), 1])
    y = truth[0] + rng.normal(0, truth[1], (12, 1)) + rng.normal(size=(12, 6))
    return Draw(truth, np.array([y.mean(), *decades(rng, -0.5, 1, 2)]), y)


def _solubility(x: Array, data: Any) -> Array:
    product, excess, ratio = data
    return jnp.stack([x[0] * x[1] - product, x[0] - x[1] - excess, x[2] - ratio * x[1] * x[0] ** 2])


def _draw_solubility(rng: Generator) -> Draw:
    large, small, ratio = decades(rng, -3, 0), decades(rng, -10, -4), decades(rng, -2, 2)
    truth = np.array([large, small, ratio * small * large**2])
    start = near(rng, truth) if rng.random() < 0.5 else np.full(3, (large * small) ** 0.5)
    return Draw(truth, start, np.array([large * small, large - small, ratio]))


def _valley(x: Array, data: Any) -> Array:
    steepness, centre = data
    z = x - centre + 1
    return jnp.concatenate([steepness * (z[1:] - z[:-1] ** 2), 1 - z[:-1]])


def _draw_valley(rng: Generator) -> Draw:
    centre = decades(rng, -1, 3, 3) * rng.integers(2, size=3)
    return Draw(centre, centre + rng.uniform(-2, 1, 3), (decades(rng, 0, 2.5), centre))


def _hill(rng: Generator) -> Any:
    half = decades(rng, -6, 3)
    truth = np.array([rng.uniform(0.1, 20), rng.uniform(50, 150), half, rng.uniform(0.7, 3)])
    return truth, near(rng, truth), half * np.logspace(-2, 2, 30) * decades(rng, -0.5, 0.5)


def _ringing(rng: Generator) -> Any:
    end = decades(rng, -4, 4)
    truth = np.array([rng.uniform(1, 5), rng.uniform(1, 4) / end, rng.uniform(10, 30) / end, 1, 0])
    truth[4] = decades(rng, -1, 3)
    start = near(rng, truth)
    start[2] = truth[2] + rng.normal() / end
    return truth, start, np.linspace(0, end, 60)


def _two_decays(rng: Generator) -> Any:
    slow = decades(rng, -4, 2)
    truth = np.array([rng.uniform(1, 5), slow, rng.uniform(1, 5), slow * rng.uniform(3, 10)])
    return truth, near(rng, truth), np.linspace(0, 4 / slow, 60)


def _arrhenius(rng: Generator) -> Any:
    truth = np.array([decades(rng, 3, 9), rng.uniform(2000, 8000)])
    start = truth * [2 ** rng.uniform(-1, 1), rng.uniform(0.9, 1.1)]
    return truth, start, np.linspace(300, 300 + rng.uniform(20, 200), 25)


def _mixture(rng: Generator) -> Any:
    grid, centres = np.linspace(0, 1, 60)[:, None], np.linspace(0.1, 0.9, 8)
    units = decades(rng, -2, 2, 8)
    X = units * np.exp(-(((grid - centres) / rng.uniform(0.05, 0.2)) ** 2))
    truth = rng.exponential(size=8) * (np.arange(8) % 2 == rng.integers(2)) / units
    return truth, np.full(8, rng.integers(2)), X


def _regression(rng: Generator) -> Any:
    X, truth = raw_columns(rng, 150, 48)
    return truth, np.zeros(48), X


def _gamma_loss(p: Array, y: Array) -> Array:
    shape, scale = p
    return (gammaln(shape) + shape * jnp.log(scale) - (shape - 1) * jnp.log(y) + y / scale).sum()


def _gamma(rng: Generator) -> Draw:
    truth = np.array([decades(rng, -0.3, 2), decades(rng, -4, 4)])
    return Draw(truth, near(rng, truth), rng.gamma(*truth, 100))


def _student_loss(p: Array, y: Array) -> Array:
    return (2.5 * jnp.log1p(jnp.square((y - p[0]) * jnp.exp(-p[1])) / 4) + p[1]).sum()


def _student(rng: Generator) -> Draw:
    spread = decades(rng, -4, 4)
    y = spread * (decades(rng, 0, 4) + rng.standard_t(4, 100))
    truth = np.array([np.median(y), np.log(spread)])
    return Draw(truth, truth + rng.normal(0, 2, 2) * [spread, 1], y)


def _poisson_loss(w: Array, data: Any) -> Array:
    rates = linear(w, data[0], jnp)
    return (jnp.exp(rates) - data[1] * rates).sum()


def _poisson(rng: Generator) -> Draw:
    X, truth = raw_columns(rng, 120, 5)
    return Draw(truth, np.zeros(5), (X, rng.poisson(np.exp(X @ truth))))


def _buffer(x: Array, data: Any) -> Array:
    (proton, hydroxide, anion, acid), (constant, total, salt) = x, data
    balances = [acid + anion - total, proton + salt - hydroxide - anion]
    return jnp.stack([proton * hydroxide - 1e-14, proton * anion - constant * acid, *balances])


def _draw_buffer(rng: Generator) -> Draw:
    proton, anion, acid = decades(rng, -9, -4), *decades(rng, -2.5, -1, 2)
    truth = np.array([proton, 1e-14 / proton, anion, acid])
    data = np.array([proton * anion / acid, acid + anion, anion + truth[1] - proton])
    return Draw(truth, truth * decades(rng, -1, 1, 4), data)


def _diode(x: Array, data: Any) -> Array:
    (voltage, current), (supply, resistance, leak) = x, data
    return jnp.stack(
        [current - leak * jnp.expm1(voltage / 0.026), supply - voltage - resistance * current]
    )


def _draw_diode(rng: Generator) -> Draw:
    voltage, leak, resistance = rng.uniform(0.4, 0.7), decades(rng, -15, -12), decades(rng, 1, 5)
    current = leak * np.expm1(voltage / 0.026)
    data = np.array([voltage + resistance * current, resistance, leak])
    return Draw(np.array([voltage, current]), np.array([rng.uniform(0, 1), 0]), data)


def _redundant_decay(rng: Generator) -> Any:
    end = decades(rng, -2, 3)
    truth = np.append(decades(rng, -1, 1, 2), rng.uniform(0.5, 2, 2) / end)
    return truth, near(rng, truth), np.linspace(0, end, 40)


def _ratio(rng: Generator) -> Any:
    truth = decades(rng, -0.5, 0.5, 4) * [1, 10, 1, 1]
    return truth, near(rng, truth), np.linspace(0, decades(rng, 0, 1), 40)


def _softmax_loss(w: Array, data: Any) -> Array:
    return -(jax.nn.log_softmax(data[0] @ w.reshape(3, 3)) * data[1]).sum()


def _softmax(rng: Generator) -> Draw:
    X, truth = np.column_stack([np.ones(150), rng.normal(size=(150, 2))]), rng.normal(size=9)
    labels = (X @ truth.reshape(3, 3) + rng.gumbel(size=(150, 3))).argmax(axis=1)
    return Draw(truth, rng.normal(size=9) * rng.integers(2), (X, np.eye(3)[labels]))


DESIGN = {
    "cooling curve": curve(lambda p, t, xp: p[0] * xp.exp(-p[1] * t) + p[2], _cooling),
    "peak far from zero": curve(
        lambda p, t, xp: p[0] * xp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3], _peak
    ),
    "line through dates": curve(linear, _trend),
    "quartic": curve(linear, _polynomial),
    "curved valley": Family("fit", _valley, _draw_valley),
    "logistic, 6 raw columns": _logistic(6),
    "logistic, 40 raw columns": _logistic(40),
    "random effect": Family("loss", _random_effect_loss, _random_effect, [-np.inf, 0, 1e-3]),
    "solubility": Family("root", _solubility, _draw_solubility),
    "dose and response": curve(
        lambda p, t, xp: p[0] + (p[1] - p[0]) / (1 + (p[2] / t) ** p[3]), _hill
    ),
    "damped sine": curve(
        lambda p, t, xp: p[0] * xp.exp(-p[1] * t) * xp.sin(p[2] * t + p[3]) + p[4], _ringing
    ),
    "two decays": curve(
        lambda p, t, xp: p[0] * xp.exp(-p[1] * t) + p[2] * xp.exp(-p[3] * t), _two_decays
    ),
    "Arrhenius": curve(lambda p, t, xp: p[0] * xp.exp(-p[1] / t), _arrhenius),
    "non-negative mixture": curve(linear, _mixture, np.zeros(8)),
    "regression, 48 raw columns": curve(linear, _regression),
    "gamma likelihood": Family("loss", _gamma_loss, _gamma, [0, 0]),
    "Student likelihood": Family("loss", _student_loss, _student),
    "Poisson, 5 raw columns": Family("loss", _poisson_loss, _poisson),
    "buffer solution": Family("root", _buffer, _draw_buffer),
    "diode": Family("root", _diode, _draw_diode),
    "redundant decay": curve(
        lambda p, t, xp: p[0] * p[1] * xp.exp(-(p[2] + p[3]) * t), _redundant_decay
    ),
    "redundant ratio": curve(lambda p, t, xp: (p[0] + p[1] * t) / (p[2] + p[3] * t), _ratio),
    "redundant softmax": Family("loss", _softmax_loss, _softmax),
}
