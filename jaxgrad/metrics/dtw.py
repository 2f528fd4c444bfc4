"""Dynamic time warping (DTW), whose average is DTW barycentre averaging (DBA).

For series a and b of lengths n and m, the distance is √D(n - 1, m - 1), where

    D(i, j) = ‖aᵢ - bⱼ‖² + min(D(i - 1, j - 1), D(i - 1, j), D(i, j - 1)),    D(-1, -1) = 0,

and D is infinite elsewhere off the table. A Sakoe-Chiba band of w steps allows only the cells with

    min(m - n, 0) - w ≤ j - i ≤ max(m - n, 0) + w.

A shift makes one DBA iteration a step. With P(b) the best warping path from the point a to its
neighbour b, and v(b) that neighbour's weight,

    aᵢ ← Σ v(b) bⱼ / Σ v(b),    both summed over the neighbours b and the cells (i, j) of P(b).

Many pairs are aligned at once, one in each SIMD lane, and only the band of a row of D is stored.
Series are held as one array shaped (series, time, channel), with NaN after a series' end.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad.data.padding import power_of_two, round_up
from jaxgrad.data.validation import as_table, check_count, describe_rows
from jaxgrad.metrics.containers import float_type, precision_of, read_numbers
from jaxgrad.metrics.space import MOST_BYTES, Data, Geometry, check_size
from jaxgrad.runtime import backend
from jaxgrad.runtime.native import at, call_natively, put
from jaxgrad.runtime.programs import jitted

# Lengths are padded to a multiple of this, so that similar ones share their programs.
_TIME_UNIT = 32
# DBA converges slowly, for dozens of steps after the neighbours are settled.
_TOLERANCE = 1e-2
# Smaller data is not scaled all the way up, as the factor would overflow float32.
_LEAST_EXPONENT = -120
# The fewest pairs that are aligned side by side, and the most such groups in one call.
_LEAST_LANES, _MOST_GROUPS = 32, 8

# The step by which the best path enters a cell. The first wins a tie.
_DIAGONAL, _DOWN, _RIGHT = 0, 1, 2
_FORMS = "Pass an array shaped (series, time) or (series, time, channel), or a list of series."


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
        data = _read_series(name, given)
        self._path_bytes(name, data.rows)  # type: ignore[arg-type]
        return data

    def geometry(self, reference: np.ndarray) -> Geometry:
        # Exact, and keeps the squares of float32 data within its range.
        scale = 2.0 ** -max(math.frexp(np.nanmax(np.abs(reference)))[1], _LEAST_EXPONENT)

        def measure(
            points: np.ndarray, rows: np.ndarray, i: np.ndarray, j: np.ndarray
        ) -> np.ndarray:
            batches = self._align(_squared_distances, scale, points, rows, i, j)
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
            for first, (here, there) in self._align(_warping_paths, scale, points, reference, i, j):
                group, _, lane = cells = np.nonzero(here >= 0)
                pair = first + group * here.shape[2] + lane
                times = i[pair] * points.shape[1] + here[cells]
                offsets = shares[pair, None] * (reference[j[pair], there[cells]] - own[times])
                totals += np.bincount(times, shares[pair], len(own))
                for channel, values in enumerate(offsets.T):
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
        time, width = self._band(*[_lengths(series)] * 2)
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
        sizes, tuning = (_lengths(points), _lengths(rows)), backend.shift_tuning()
        time, width = self._band(*sizes)
        fitting = power_of_two(tuning.distance_bytes // (2 * time * width) + 1)
        lanes = max(min(tuning.series_lanes, fitting), _LEAST_LANES)
        shape = (min(max(tuning.series_steps // time, 1), _MOST_GROUPS), lanes)
        series = [_scaled(each, scale, time) for each in (points, rows)]
        window = None if self.window is None else np.int32(min(self.window, time))
        for first in range(0, len(i), math.prod(shape)):
            places = first + np.arange(math.prod(shape)).reshape(shape)
            chosen = i.take(places, mode="clip"), j.take(places, mode="clip")
            pairs = _SeriesPairs(
                *(each[which] for each, which in zip(series, chosen, strict=True)),
                *(
                    each[which] * (places < len(i))
                    for each, which in zip(sizes, chosen, strict=True)
                ),
            )
            with jax.enable_x64(points.dtype == np.float64):
                found = jax.device_get(_align_groups(pairs, window, (function, width)))
            yield first, found


def _scaled(series: np.ndarray, scale: float, time: int) -> np.ndarray:
    """Return `series` times `scale`, with zeros from each one's end up to `time`."""
    result = np.zeros((len(series), time, series.shape[2]), series.dtype)
    np.multiply(
        series[:, :time], scale, result[:, : series.shape[1]], where=~np.isnan(series[:, :time])
    )
    return result


class _SeriesPairs(NamedTuple):
    """Series shaped (time, channel, lane), and their lengths. An idle lane has lengths of 0."""

    first: Array
    second: Array
    first_length: Array
    second_length: Array


def _squared_distances(pairs: _SeriesPairs, window: Array | None, width: int) -> Array:
    """Return each lane's squared distance. `width` covers every lane's band."""
    return _fill(pairs, window, width, None)[0]


def _warping_paths(pairs: _SeriesPairs, window: Array | None, width: int) -> tuple[Array, Array]:
    """Return the cells (i, j) of each lane's best path, shaped (steps, lane); then i is -1."""
    time, _, lanes = pairs.first.shape
    _, entries = _fill(pairs, window, width, jnp.zeros((time, width, lanes), jnp.int8))
    lane, start = jnp.arange(lanes, dtype=jnp.int32), _band_start(pairs, window, width)

    def back(cell: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        i, j = cell
        entry = entries.at[jnp.maximum(i, 0), j - start(i), lane].get(mode="clip")
        return (jnp.maximum(i - (entry != _RIGHT), -1), j - (entry != _DOWN)), cell

    last = pairs.first_length - 1, pairs.second_length - 1
    return lax.scan(back, last, length=2 * time - 1)[1]


def _in_groups(
    groups: _SeriesPairs, window: Array | None, job: tuple[Callable[..., Any], int]
) -> Any:
    """Align groups of pairs, with series shaped (group, lane, time, channel).

    The `job` is `_squared_distances` or `_warping_paths`, and the width of the band.
    """
    function, width = job

    def each(groups: _SeriesPairs, window: Array | None) -> Any:
        return lax.map(lambda pairs: function(pairs, window, width), groups)

    first, second = (jnp.moveaxis(series, 1, -1) for series in groups[:2])
    groups = groups._replace(first=first, second=second)
    return call_natively(each, groups, window) if backend.on_cpu() else each(groups, window)


_align_groups = jitted(_in_groups, ["job"], lambda _: backend.shift_tuning().options)


def _band_start(pairs: _SeriesPairs, window: Array | None, width: int) -> Callable[[Array], Array]:
    """Return the function from a row to the first column that is stored of it."""
    if window is None:
        return jnp.zeros_like
    lag = window + jnp.maximum(pairs.first_length - pairs.second_length, 0).max()
    return lambda i: jnp.clip(i - lag, 0, len(pairs.second) - width)


def _fill(pairs: _SeriesPairs, window: Array | None, width: int, entries: Any) -> tuple[Array, Any]:
    """Return D(n - 1, m - 1) of each lane, and the back-pointers if `entries` is given."""
    first, second, first_length, second_length = pairs
    start, longest = _band_start(pairs, window, width), second_length.max()
    # One column of infinity on either side of the band.
    blank = jnp.full((width + 2, first.shape[-1]), jnp.inf, first.dtype)

    def fill_row(i: Array, state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        above, last, entries = state
        here, offset, shift = at(first, i), start(i), start(i) - start(i - 1)

        def fill_cell(t: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            row, left = state
            cost = _squared_length(here - at(second, offset + t))
            if window is not None:
                lead, extra = offset + t - i, second_length - first_length
                inside = (lead >= jnp.minimum(extra, 0) - window) & (
                    lead <= jnp.maximum(extra, 0) + window
                )
                cost = jnp.where(inside, cost, jnp.inf)
            before = jnp.minimum(at(above, t + shift), at(above, t + shift + 1))
            cell = cost + jnp.minimum(before, left)
            return put(row, t + 1, cell), cell

        count = jnp.minimum(longest - offset, width)
        row, _ = lax.fori_loop(jnp.int32(0), count, fill_cell, (blank, blank[0]))
        ends = jnp.take_along_axis(row, (second_length - offset)[None], axis=0, mode="clip")[0]
        if entries is not None:
            diagonal, up = (lax.dynamic_slice_in_dim(above, shift + s, width) for s in (0, 1))
            sideways = jnp.where(up <= row[:width], jnp.int8(_DOWN), jnp.int8(_RIGHT))
            entry = jnp.where(diagonal <= jnp.minimum(up, row[:width]), _DIAGONAL, sideways)
            entries = put(entries, i, entry)
        return row, jnp.where(i == first_length - 1, ends, last), entries

    begun = blank.at[0].set(0), blank[0], entries
    return lax.fori_loop(jnp.int32(0), first_length.max(), fill_row, begun)[1:]


def _squared_length(gaps: Array) -> Array:
    # A reduction would be a loop of its own; a few terms join the cell's other arithmetic.
    if len(gaps) > 8:
        return jnp.square(gaps).sum(axis=0)
    return functools.reduce(jnp.add, (gap * gap for gap in gaps))


def _read_series(name: str, given: Any) -> Data:
    """Return the series of an array or a frame, or of a list in which they may differ in length."""
    if isinstance(given, list | tuple) or getattr(given, "ndim", None) == 1:
        entries = list(given)
        if entries and all(hasattr(each, "__len__") for each in entries):
            return _read_list(name, entries)
    try:
        data = read_numbers(name, given, series=True)
    except ValueError as error:
        if "NaN" in str(error):
            error.args = (f"{error} If NaN pads shorter series, pass a list of them without it.",)
        raise
    if len(data.shape) > 2:
        raise ValueError(f"{name} has {len(data.shape) + 1} axes. {_FORMS}")
    rows = np.asarray(data.rows).reshape(len(data.rows), data.shape[0], -1)
    return data._replace(rows=rows, shape=rows.shape[2:])


def _lengths(series: np.ndarray) -> np.ndarray:
    """Return the number of time steps in each series."""
    return np.count_nonzero(~np.isnan(series[:, :, 0]), axis=1).astype(np.int32)


def _read_list(name: str, entries: list[Any]) -> Data:
    flat = np.ndim(entries[0]) == 1
    tables = [
        np.asarray(
            as_table(f"{name}[{i}]", np.asanyarray(each)[:, None] if np.ndim(each) == 1 else each)
        )
        for i, each in enumerate(entries)
    ]
    if len(channels := {table.shape[1] for table in tables}) > 1:
        raise ValueError(
            f"{name} has series with {' and '.join(map(str, sorted(channels)[:2]))} channels. "
            "Shape each one (time, channel), with the same channels."
        )
    if bad := [i for i, table in enumerate(tables) if not np.isfinite(table).all()]:
        raise ValueError(
            f"{name} has NaN or inf in a series ({describe_rows(len(bad), bad[0])}). "
            "Drop or impute those values."
        )
    shape = (len(tables), max(map(len, tables)), tables[0].shape[1])
    dtype = np.result_type(*{float_type(each) for each in entries})
    check_size(
        int(np.prod(shape)) * precision_of(dtype).itemsize,
        f"{name} has a series of {shape[1]:,} steps, and padding all {shape[0]:,} to that length",
        "Cut or resample the longest series.",
    )
    rows = np.full(shape, np.nan, precision_of(dtype))
    for row, table in zip(rows, tables, strict=True):
        row[: len(table)] = table

    def as_given(ends: np.ndarray) -> list[Any]:
        values = (ends[:, :, 0] if flat else ends).astype(dtype)
        series = [each[:length] for each, length in zip(values, _lengths(ends), strict=True)]
        return series if hasattr(entries[0], "shape") else [each.tolist() for each in series]

    return Data(rows, shape[2:], rows.dtype, as_given, None)
