"""Brute-force search: the distance from each point of a block to every reference row.

Distances come from differences, ‖y - x‖², which keep their relative accuracy wherever the data
lies. So the faster searches use this one to rank their shortlists, and fall back on it for any
point that they cannot vouch for. `smallest` is the partial selection that they share.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad.data.blocks import accumulate
from jaxgrad.data.padding import power_of_two
from jaxgrad.data.validation import Table
from jaxgrad.metrics.euclidean import Position, mean_offset
from jaxgrad.modes.kernels import Kernel
from jaxgrad.modes.search.lanes import WIDTH
from jaxgrad.runtime import backend

_Results = TypeVar("_Results", bound=tuple[Array, ...])

# Among this many rows, comparing all pairs finds the k-th sooner than sorting does.
_FEW_ROWS = 192
# `smallest` compares groups of this many values by their minima.
GROUP = 16
# An order among equal values, which nothing here needs, makes a GPU sort whole rows.
_ANY_ORDER: dict[str, Any] = {"is_stable": False} if jax.__version_info__ >= (0, 11) else {}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BruteForceSearch:
    """Distances from differences, to all rows."""

    rows: Array
    weights: Array | None
    # At least k; few values of it serve every k.
    keep: int = dataclasses.field(metadata={"static": True})

    def mean_shift(
        self, kernel: Kernel, points: Position, radius: Array, moving: Array
    ) -> tuple[Array, Array]:
        return self.recompute(kernel, points, moving, (jnp.zeros_like(points.value), radius))

    def recompute(
        self, kernel: Kernel, points: Position, chosen: Array, results: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        """Return `results` with the shift and radius of the `chosen` points replaced."""
        size = block_size(self.rows.nbytes)
        return map_chosen(lambda block: self.among(kernel, block), points, chosen, size, results)

    def among(
        self, kernel: Kernel, block: Position, candidates: Array | None = None
    ) -> tuple[Array, Array]:
        """Return each point's shift and radius, from its own `candidates` or from all rows."""
        chosen = slice(None) if candidates is None else candidates
        # XLA stores the offsets, so too many are worked out a run of rows at a time, and twice.
        shape = (len(block.value), len(self.rows) if candidates is None else self.keep)
        fitting = _fitting(shape[0] * self.rows.nbytes // len(self.rows))
        runs = None
        if 2 * fitting < shape[1]:
            every = jnp.arange(shape[1])[None] if candidates is None else candidates
            runs = _runs(every, math.gcd(fitting, shape[1]))

        def lengths(rows: Array | slice) -> Array:
            return jnp.square(self.offsets(block, rows)).sum(axis=-1)

        def weighted_sum(rows: Array | slice, weights: Array) -> Array:
            return (weights[..., None] * self.offsets(block, rows)).sum(axis=1)

        distances = (
            lengths(chosen)
            if runs is None
            else lax.map(lengths, runs).swapaxes(0, 1).reshape(shape)
        )
        weights, radius = weigh(kernel, DeviceDistances(distances, self.keep))
        if self.weights is not None:
            weights *= self.weights[chosen]
        if runs is None:
            weighted = weighted_sum(chosen, weights)
        else:
            shares = _runs(weights, runs.shape[2])
            weighted = accumulate(lambda run: weighted_sum(runs[run], shares[run]), len(runs))
        return mean_offset(weighted, weights.sum(axis=1, keepdims=True)), radius

    def offsets(self, block: Position, chosen: Array | slice) -> Array:
        """Return the vectors to the `chosen` rows, shaped (points, rows, columns)."""
        return Position(block.value[:, None], block.residue[:, None]).to(self.rows[chosen])


class DeviceDistances(NamedTuple):
    """A `NeighbourQuery` on a block of squared distances, shaped (points, rows)."""

    values: Array
    keep: int

    def nearest(self) -> Array:
        return self.values.min(axis=1, keepdims=True)

    def kth(self, k: Array) -> tuple[Array, Array]:
        values = self.values
        if values.shape[1] <= _FEW_ROWS:
            nearer = _count(values[:, None, :] < values[:, :, None])[..., 0]
            edge = jnp.where(nearer < k, values, 0).max(axis=1, keepdims=True)
        else:
            edge = self._kth_of_many(k)
        left, tied = k - _count(values < edge), _count(values == edge)
        return edge, left.astype(edge.dtype) / tied.astype(edge.dtype)

    def _kth_of_many(self, k: Array) -> Array:
        def least(eligible: Array) -> Array:
            return jnp.where(eligible, self.values, jnp.inf).min(axis=1, keepdims=True)

        def short(edge: Array) -> Array:
            return _count(self.values <= edge) < k

        # Only float32 has a fast `top_k`. Wider values then climb past those that round alike.
        rounded = self.values.astype(jnp.float32)
        edge = lax.dynamic_slice_in_dim(ranked(rounded, self.keep)[0], k - 1, 1, axis=1)
        return lax.while_loop(
            lambda edge: short(edge).any(),
            lambda edge: jnp.where(short(edge), least(self.values > edge), edge),
            least(rounded >= edge),
        )


def _runs(table: Array, length: int) -> Array:
    """Cut the rows of `table` into runs, shaped (runs, rows, length)."""
    return table.reshape(len(table), -1, length).swapaxes(0, 1)


def _count(held: Array) -> Array:
    return held.sum(axis=-1, keepdims=True, dtype=jnp.int32)


def weigh(kernel: Kernel, distances: DeviceDistances) -> tuple[Array, Array]:
    """Return the kernel's weights for a block, and each point's radius."""
    window = kernel.window(distances)
    radius = jnp.broadcast_to(window.radius, (len(distances.values), 1))
    return window.weigh(distances.values), radius[:, 0]


def chunk_rows(table: Table) -> int:
    """Return how many rows of `table` make a chunk: a power of two, and few if they are wide."""
    tuning = backend.shift_tuning()
    fitting = power_of_two(tuning.chunk_bytes // (2 * table.nbytes // len(table)) + 1)
    return min(fitting, tuning.chunk_points)


def block_size(bytes_each: int) -> int:
    """Return how many points make a block, when each needs this much scratch memory."""
    return min(_fitting(bytes_each), backend.shift_tuning().block_points)


def _fitting(bytes_each: int) -> int:
    return power_of_two(backend.shift_tuning().distance_bytes // (2 * bytes_each) + 1)


def map_chosen(
    function: Callable[[Position], _Results],
    points: Position,
    chosen: Array,
    size: int,
    results: _Results,
) -> _Results:
    """Write `function(block)` into `results` for the `chosen` points, `size` of them at a time.

    The number of blocks is a value, not a shape, so points retire without a new compilation.
    """
    size = min(size, len(chosen))
    (queue,) = jnp.nonzero(chosen, size=len(chosen), fill_value=len(chosen))

    def do_block(index: Array, results: _Results) -> _Results:
        places = lax.dynamic_slice_in_dim(queue, index * size, size)
        # Spare places repeat the block's first point, so that they need no further rows.
        sources = jnp.where(places < len(chosen), places, places[0])
        found = function(jax.tree.map(lambda part: part[sources], points))
        return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), results, found)

    return lax.fori_loop(0, (chosen.sum() + size - 1) // size, do_block, results)


def smallest(values: Array, count: int) -> tuple[Array, Array]:
    """Return `count` distinct indices for each row of float32 `values`, and a bound on the rest.

    No value left out is under the bound, which is the `count`-th least.
    """
    points, width = values.shape
    if width < 2 * GROUP * count or width % (GROUP * WIDTH):
        least, indices = ranked(values, count)
        return indices, least[:, -1]
    # They all lie in the groups with the least minima, and minima cost less than selection.
    stride = width // GROUP
    groups, outside = smallest(values.reshape(points, GROUP, stride).min(axis=1), count)
    members = (groups[:, None] + stride * jnp.arange(GROUP)[:, None]).reshape(points, -1)
    places, inside = smallest(take(values, members), count)
    return take(members, places), jnp.minimum(outside, inside)


def ranked(values: Array, count: int) -> tuple[Array, Array]:
    """Return exactly the `count` least of each row in rising order, and their indices."""
    negated, indices = lax.top_k(-values, count, **_ANY_ORDER)
    return -negated, indices


def take(values: Array, indices: Array) -> Array:
    """Return `values[i, indices[i, j]]`."""
    return jnp.take_along_axis(values, indices, axis=1, mode="promise_in_bounds")
