"""Dynamic time warping of many pairs of series at once, one pair in each lane.

A cell (i, j) holds the least summed squared distance of a path that aligns the first series up to
step i with the second up to step j. Only a band of each row is stored.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgrad.runtime import backend
from jaxgrad.runtime.native import at, call_natively, put

# The step by which the best path enters a cell. The first wins a tie.
_DIAGONAL, _DOWN, _RIGHT = 0, 1, 2


class Pairs(NamedTuple):
    """Series shaped (time, channel, lane), and their lengths. An idle lane has lengths of 0."""

    first: Array
    second: Array
    first_length: Array
    second_length: Array


def costs(pairs: Pairs, window: Array | None, width: int) -> Array:
    """Return each lane's squared distance. `width` covers every lane's band."""
    return _fill(pairs, window, width, None)[0]


def paths(pairs: Pairs, window: Array | None, width: int) -> tuple[Array, Array]:
    """Return the cells (i, j) of each lane's best path, shaped (steps, lane); then i is -1."""
    time, _, lanes = pairs.first.shape
    _, entries = _fill(pairs, window, width, jnp.zeros((time, width, lanes), jnp.int8))
    lane, start = jnp.arange(lanes, dtype=jnp.int32), _band_start(pairs, window, width)

    def back(cell: tuple[Array, Array], _: None) -> tuple[Any, Any]:
        i, j = cell
        entry = entries.at[jnp.maximum(i, 0), j - start(i), lane].get(mode="clip")
        return (jnp.maximum(i - (entry != _RIGHT), -1), j - (entry != _DOWN)), cell

    last = pairs.first_length - 1, pairs.second_length - 1
    return lax.scan(back, last, length=2 * time - 1)[1]


def in_groups(groups: Pairs, window: Array | None, job: tuple[Callable[..., Any], int]) -> Any:
    """Return `costs` or `paths` for groups of pairs, with series shaped (group, lane, time, ·).

    The `job` is that function and its width.
    """
    function, width = job

    def each(groups: Pairs, window: Array | None) -> Any:
        return lax.map(lambda pairs: function(pairs, window, width), groups)

    first, second = (jnp.moveaxis(series, 1, -1) for series in groups[:2])
    groups = groups._replace(first=first, second=second)
    return call_natively(each, groups, window) if backend.on_cpu() else each(groups, window)


def _band_start(pairs: Pairs, window: Array | None, width: int) -> Callable[[Array], Array]:
    """Return the function from a row to the first column that is stored of it."""
    if window is None:
        return jnp.zeros_like
    lag = window + jnp.maximum(pairs.first_length - pairs.second_length, 0).max()
    return lambda i: jnp.clip(i - lag, 0, len(pairs.second) - width)


def _fill(pairs: Pairs, window: Array | None, width: int, entries: Any) -> tuple[Array, Any]:
    """Return the last cell of each lane, and if `entries` is given how each cell was entered."""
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
