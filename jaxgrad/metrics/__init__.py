"""Metrics for mode shift. Each is a distance and the average that belongs to it."""

from jaxgrad.metrics.custom import Metric
from jaxgrad.metrics.dtw import DTW
from jaxgrad.metrics.mixed import Mixed

__all__ = ["DTW", "Metric", "Mixed"]
