"""The four pictures, each drawn to pixels. The peer draws all the marks with matplotlib."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from sklearn.inspection import DecisionBoundaryDisplay

import jaxgrad as jg
from bench import modes, optimize, tables
from bench.sweep import Pair, Row


def _drawn(*draws: Callable[[Any], Any]) -> Pair:
    def render(draw: Callable[[Any], Any]) -> None:
        canvas = FigureCanvasAgg(Figure())
        draw(canvas.figure.add_subplot())
        canvas.draw()

    return Pair(*(lambda draw=draw: render(draw) for draw in draws))


def _crawl(steps: int) -> jg.Result:
    options = {"method": "gd", "learning_rate": 1e-3, "tol": 0, "max_steps": steps, "trace": True}
    return jg.minimize(optimize.rosenbrock, jnp.array([-1.2, 1.0]), **options)


def convergence(steps: int) -> Pair:
    result = _crawl(steps)
    return _drawn(
        lambda ax: jg.plot.convergence(result, ax=ax), lambda ax: ax.semilogy(result.trace.value)
    )


def descent(steps: int) -> Pair:
    result = _crawl(steps)

    def by_hand(ax: Any) -> None:
        x, y = np.meshgrid(np.linspace(-1.5, 1.5, 200), np.linspace(-0.5, 1.5, 200))
        ax.figure.colorbar(ax.contourf(x, y, 100 * (y - x**2) ** 2 + (1 - x) ** 2, 18))
        ax.plot(*result.trace.x.T)

    return _drawn(lambda ax: jg.plot.descent(optimize.rosenbrock, result, ax=ax), by_hand)


def shift(rows: int) -> Pair:
    points = modes.mixture(rows, 2)
    found = jg.mode_shift(points)

    def by_hand(ax: Any) -> None:
        ax.add_collection(LineCollection(np.stack([points, found.points], axis=1)))
        ax.scatter(*points.T, c=found.points[:, 0])
        ax.scatter(*found.points.T)

    return _drawn(lambda ax: jg.plot.shift(found, points, ax=ax), by_hand)


def decision_boundary(rows: int) -> Pair:
    X, y = tables.dense(rows, 2)
    model = jg.LogisticRegression().fit(X, y)

    def display(ax: Any) -> None:
        DecisionBoundaryDisplay.from_estimator(model, X, ax=ax)
        ax.scatter(*X.T, c=y)

    return _drawn(lambda ax: jg.plot.decision_boundary(model, X, y, ax=ax), display)


def rows() -> Iterator[Row]:
    steps = (10, 1000, 10_000)
    yield Row("plot.convergence; matplotlib", steps, convergence)
    yield Row("plot.descent; matplotlib", steps, descent)
    yield Row("plot.shift; matplotlib", (200, 3000, 30_000), shift)
    yield Row("plot.decision_boundary; scikit-learn", (200, 20_000, 200_000), decision_boundary)
