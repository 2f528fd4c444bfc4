"""Time series under dynamic time warping, whose average is the barycentre (DBA)."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgrad.data.checks import check_count
from jaxgrad.data.padding import power_of_two, round_up
from jaxgrad.metrics import warping
from jaxgrad.metrics.series import lengths, read_series
from jaxgrad.metrics.space import MOST_BYTES, Data, Geometry, check_size
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import jitted

# Lengths are padded to a multiple of this, so that similar ones share their programs.
_TIME_UNIT = 32
# A barycentre creeps on for dozens of steps after its neighbours are settled.
_TOLERANCE = 1e-2
# Smaller data is not scaled all the way up, as the factor would overflow float32.
_LEAST_EXPONENT = -120
# The fewest pairs that are aligned side by side, and the most such groups in one call.
_LEAST_LANES, _MOST_GROUPS = 32, 8

_in_groups = jitted(warping.in_groups, ["job"], lambda _: backend.shift_tuning().options)


@dataclasses.dataclass(frozen=True)
class DTW:
    """The metric for series that may run at different speeds, and may differ in length.

    The distance is the root of the summed squared distances along the best alignment. A step
    aligns each neighbour with the point, and averages the values that meet each of the point's
    times. So a series keeps its length.

    Args:
        window: The most time steps by which an alignment may stray from the diagonal, beyond the
            difference in length (a Sakoe-Chiba band). By default there is no limit.
    """

    window: int | None = None

    def __post_init__(self) -> None:
        if self.window is not None:
            object.__setattr__(self, "window", check_count("window", self.window, least=0))

    def read(self, name: str, given: Any) -> Data:
        data = read_series(name, given)
        self._path_bytes(name, data.rows)  # type: ignore[arg-type]
        return data

    def geometry(self, reference: np.ndarray) -> Geometry:
        # Exact, and keeps the squares of float32 data within its range.
        scale = 2.0 ** -max(math.frexp(np.nanmax(np.abs(reference)))[1], _LEAST_EXPONENT)

        def measure(points: np.ndarray, rows: np.ndarray, i: Any, j: Any) -> np.ndarray:
            batches = self._align(warping.costs, scale, points, rows, i, j)
            found = np.concatenate([costs.ravel() for _, costs in batches])[: len(i)]
            return np.sqrt(found, dtype=np.float64) / scale

        def distances(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
            i, j = np.divmod(np.arange(len(points) * len(rows)), len(rows))
            return measure(points, rows, i, j).reshape(len(points), len(rows))

        def paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return measure(first, second, np.arange(len(first)), np.arange(len(first)))

        def average(points: np.ndarray, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
            i, slot = np.nonzero(weights)
            j, shares, own = members[i, slot], weights[i, slot], points.reshape(-1, points.shape[2])
            sums, totals = np.zeros(own.shape), np.zeros(len(own))
            for first, (here, there) in self._align(warping.paths, scale, points, reference, i, j):
                group, _, lane = cells = np.nonzero(here >= 0)
                pair = first + group * here.shape[2] + lane
                times = i[pair] * points.shape[1] + here[cells]
                pulls = shares[pair, None] * (reference[j[pair], there[cells]] - own[times])
                totals += np.bincount(times, shares[pair], len(own))
                for channel, values in enumerate(pulls.T):
                    sums[:, channel] += np.bincount(times, values, len(own))
            moves = sums / np.where(totals > 0, totals, 1)[:, None]
            return (own + moves).astype(points.dtype).reshape(points.shape)

        size = self._path_bytes("reference", reference)
        cost = size // _LEAST_LANES * reference.shape[2]
        return Geometry(distances, paired, average, cost, MOST_BYTES // size, _TOLERANCE)

    def _band(self, first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
        """Return a padded length and a band's width that serve all pairs of these lengths."""
        time = round_up(int(max(first.max(), second.max())), _TIME_UNIT)
        if self.window is None:
            return time, time
        spread = max(first.max() - second.min(), 0) + max(second.max() - first.min(), 0)
        return time, min(power_of_two(int(2 * self.window + 1 + spread)), time)

    def _path_bytes(self, name: str, series: np.ndarray) -> int:
        time, width = self._band(*[lengths(series)] * 2)
        check_size(
            size := time * width * _LEAST_LANES,
            f"{name} has series of {series.shape[1]:,} steps, whose alignments",
            "Resample them, or pass metric=jg.metrics.DTW(window=...) with a narrow window.",
        )
        return size

    def _align(
        self,
        function: Callable[..., Any],
        scale: float,
        points: np.ndarray,
        rows: np.ndarray,
        i: np.ndarray,
        j: np.ndarray,
    ) -> Iterator[tuple[int, Any]]:
        """Yield `function` of the pairs `points[i]`, `rows[j]` in batches, and their starts."""
        sizes, tuning = (lengths(points), lengths(rows)), backend.shift_tuning()
        time, width = self._band(*sizes)
        fitting = power_of_two(tuning.distance_bytes // (2 * time * width) + 1)
        lanes = max(min(tuning.series_lanes, fitting), _LEAST_LANES)
        shape = (min(max(tuning.series_steps // time, 1), _MOST_GROUPS), lanes)
        series = [_scaled(each, scale, time) for each in (points, rows)]
        window = None if self.window is None else np.int32(min(self.window, time))
        for first in range(0, len(i), math.prod(shape)):
            places = first + np.arange(math.prod(shape)).reshape(shape)
            chosen = i.take(places, mode="clip"), j.take(places, mode="clip")
            pairs = warping.Pairs(
                *(each[which] for each, which in zip(series, chosen, strict=True)),
                *(
                    each[which] * (places < len(i))
                    for each, which in zip(sizes, chosen, strict=True)
                ),
            )
            with jax.enable_x64(points.dtype == np.float64):
                found = jax.device_get(_in_groups(pairs, window, (function, width)))
            yield first, found


def _scaled(series: np.ndarray, scale: float, time: int) -> np.ndarray:
    """Return `series` times `scale`, with zeros from each one's end up to `time`."""
    result = np.zeros((len(series), time, series.shape[2]), series.dtype)
    np.multiply(
        series[:, :time], scale, result[:, : series.shape[1]], where=~np.isnan(series[:, :time])
    )
    return result
