"""Mode shift and clustering of twelve tilted Gaussians, in the form that each metric takes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
from sklearn.cluster import HDBSCAN

import jaxgrad as jg
from bench import modes
from bench.baselines.modes import exact_step
from bench.sweep import Pair, Row

_SIZES = (100, 3000, 30_000)
# For the metrics that must measure every pair.
_PAIRWISE_SIZES = (10, 100, 1000)
# A peer that moves points does so for this many, against all of them.
_PEER_POINTS = 40
_FORMS: dict[str, Callable[[np.ndarray], Any]] = {
    "float32": np.asarray,
    "float64": lambda X: X.astype(float),
    "JAX": jnp.asarray,
    "list": np.ndarray.tolist,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
}


def _points(rows: int, columns: int) -> np.ndarray:
    return modes.mixture(rows, columns)[:rows]


def knn(form: str, rows: int) -> Pair:
    points = _points(rows, 2)
    given, some = _FORMS[form](points), points[:3000]
    return Pair(
        lambda: jg.mode_shift(given, k=modes.K).total_shift,
        lambda: modes.looped(modes.tree_step(points), modes.KNN_TOL)(some),
        len(some) / rows,
    )


def smooth(kernel: str, rows: int) -> Pair:
    points = _points(rows, 2)
    width = jg.ModeShift(kernel, max_steps=1, tol=0).fit(points).bandwidth_
    tol = width * (modes.KNN_TOL if kernel == "flat" else modes.SMOOTH_TOL)
    peer = modes.looped(exact_step(points, kernel, bandwidth=width), tol)
    return Pair(
        lambda: jg.mode_shift(points, kernel=kernel).points,
        lambda: peer(points[:_PEER_POINTS]),
        _PEER_POINTS / rows,
    )


def apply(method: str, rows: int) -> Pair:
    points = _points(rows, 2)
    model = jg.ModeShift(k=modes.K).fit(points)
    return knn("float32", rows)._replace(ours=lambda: getattr(model, method)(points))


def largest_gap(a: Any, b: Any) -> Any:
    return abs(a - b).max()


def cluster(name: str, rows: int) -> Pair:
    metric: Any = name
    given = points = _points(rows, {"haversine": 2, "hamming": 16, "dtw": 32}.get(name, 3))
    theirs: Any = name
    if name == "haversine":
        given = points = points / 20
    elif name == "hamming":
        given = points = points > 0
    elif name == "mixed":
        given = pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "up": points[:, 2] > 0})
        points = np.c_[points[:, :2] / np.ptp(points[:, :2], axis=0), 0.2 * (points[:, 2] > 0)]
        theirs = "euclidean"
    elif name.endswith("function"):
        metric = theirs = largest_gap
        given = list(points) if name.startswith("Python") else points
    peer = None if name == "dtw" else partial(HDBSCAN(metric=theirs).fit, points)
    return Pair(partial(jg.ModeShift(metric=metric).fit, given), peer)


def rows() -> Iterator[Row]:
    for form in _FORMS:
        yield Row(f"mode_shift, {form}; a k-d tree loop", _SIZES, partial(knn, form))
    for kernel in ("flat", "gaussian", "sigmoid"):
        yield Row(f"mode_shift, {kernel}; NumPy", _SIZES, partial(smooth, kernel))
    for method in ("transform", "predict"):
        yield Row(f"ModeShift.{method}; a k-d tree loop", _SIZES, partial(apply, method))
    for name in ("euclidean", "cosine", "haversine", "manhattan", "mixed", "hamming"):
        yield Row(f"ModeShift.fit, {name}; HDBSCAN", _SIZES, partial(cluster, name))
    for name in ("JAX function", "Python function"):
        yield Row(f"ModeShift.fit, {name}; HDBSCAN", _PAIRWISE_SIZES, partial(cluster, name))
    yield Row("ModeShift.fit, dtw", _PAIRWISE_SIZES, partial(cluster, "dtw"))
