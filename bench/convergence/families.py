"""A family of problems has a function of its natural parameters, and draws data for it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

Generator = np.random.Generator


class Draw(NamedTuple):
    """One problem. Its solution is at `truth`, or for noisy data near it."""

    truth: np.ndarray
    start: np.ndarray
    data: Any


class Family(NamedTuple):
    # A "fit" or a "root" returns residuals, and a "loss" one number.
    kind: Literal["fit", "loss", "root"]
    function: Callable[[Array, Any], Array]
    draw: Callable[[Generator], Draw]
    lower: Any = None


def decades(rng: Generator, low: float, high: float, size: int | None = None) -> Any:
    return 10 ** rng.uniform(low, high, size)


def near(rng: Generator, truth: np.ndarray) -> np.ndarray:
    """Return a guess within a factor of two."""
    return truth * 2 ** rng.uniform(-1, 1, len(truth))


def curve(
    model: Callable[..., Any], design: Callable[[Generator], Any], lower: Any = None
) -> Family:
    """Return the family that fits `model(p, t, xp)` to its own values, most often with noise."""

    def draw(rng: Generator) -> Draw:
        truth, start, t = design(rng)
        y = model(truth, t, np)
        noise = y.std() * decades(rng, -3, -1) * (rng.random() < 0.8)
        return Draw(truth, start, (t, y + rng.normal(0, noise, len(y))))

    return Family("fit", lambda p, data: model(p, data[0], jnp) - data[1], draw, lower)


def linear(p: Any, X: Any, xp: Any) -> Any:
    return (X * p).sum(axis=1)


def raw_columns(rng: Generator, rows: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a constant and correlated columns in their own units, and coefficients that suit."""
    shared = rng.uniform(0, 3) * rng.normal(size=(rows, 1))
    plain = (rng.normal(size=(rows, count - 1)) + shared) / np.hypot(1, shared.std())
    offsets = decades(rng, -1, 1.5, count - 1) * (rng.random(count - 1) < 0.5)
    units, slopes = decades(rng, -2, 4, count - 1), rng.normal(size=count - 1) / count**0.5
    X = np.column_stack([np.ones(rows), (plain + offsets) * units])
    return X, np.append(rng.normal(0, 0.5) - offsets @ slopes, slopes / units)
