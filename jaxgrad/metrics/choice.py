"""From the `metric` argument and the reference to a space."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgrad.data.frames import is_frame
from jaxgrad.metrics.arrays import Arrays
from jaxgrad.metrics.custom import Metric
from jaxgrad.metrics.dtw import DTW
from jaxgrad.metrics.euclidean import Euclidean
from jaxgrad.metrics.hamming import Hamming
from jaxgrad.metrics.manhattan import Manhattan
from jaxgrad.metrics.mixed import Mixed, MixedSpace
from jaxgrad.metrics.objects import Objects, RowObjects
from jaxgrad.metrics.space import Space
from jaxgrad.metrics.sphere import Cosine, Haversine

MetricLike = str | Callable[[Any, Any], Any] | Metric | Mixed | DTW

_NAMED: dict[str, type] = {
    "euclidean": Euclidean,
    "manhattan": Manhattan,
    "cosine": Cosine,
    "haversine": Haversine,
    "hamming": Hamming,
    "mixed": Mixed,
    "dtw": DTW,
}


def open_space(metric: object, name: str, reference: Any) -> Space:
    """Return the space of `metric`, with any levels and scales taken from `reference`."""
    if isinstance(metric, str) and metric in _NAMED:
        if metric == "hamming":
            return Hamming.of(name, reference)
        metric = _NAMED[metric]()
    if isinstance(metric, Mixed):
        return MixedSpace.of(metric, name, reference)
    if isinstance(metric, Euclidean | Manhattan | Cosine | Haversine | DTW):
        return metric
    if isinstance(metric, Metric):
        return _custom(metric, name, reference)
    if callable(metric) and metric not in (Metric, Mixed, DTW):
        return _custom(Metric(metric), name, reference)
    raise ValueError(
        f"metric is {metric!r}. Pass one of {', '.join(map(repr, _NAMED))}, a function of two "
        "points, or an instance of jg.metrics.DTW, Mixed or Metric."
    )


def _custom(metric: Metric, name: str, reference: Any) -> Space:
    is_array = isinstance(reference, np.ndarray | jax.Array) and reference.ndim > 1
    if not is_frame(reference) and not (is_array and reference.dtype.kind not in "OSUT"):
        return Objects(metric)
    rows = Arrays(metric).read(name, reference).rows[:2]
    try:
        with jax.enable_x64(rows.dtype.itemsize == 8):
            jax.eval_shape(lambda row: metric.distance(row, row), rows[0])
            if average := metric.average:
                jax.eval_shape(
                    lambda *window: average(*window), rows, np.ones(len(rows), rows.dtype)
                )
    except Exception:
        # It is written for NumPy or plain Python. A real fault in it will show when it is called.
        return RowObjects(metric)
    return Arrays(metric)
