"""Pivot-based pruning: the CPU's knn shortlist in many columns, from the tiles that can matter.

Each row belongs to the Voronoi cell of its nearest pivot p. The rows are sorted by cell and cut
into tiles. If those of one cell in one tile lie within R of p, the triangle inequality gives

    ‖x - y‖ ≥ max(‖x - p‖ - R, 0)    for each such row y,

in any number of columns; ‖x - p‖² is first lowered by its `product_error`. A tile's bound is the
least over its cells. A block of points multiplies the tiles with the least bounds, estimates from
them a threshold that holds a shortlist, and then multiplies every tile whose bound is under that.
This skips other clusters, though never the point's own.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad.metrics.euclidean import Position
from jaxgrad.modes.search.brute_force import BruteForceSearch
from jaxgrad.modes.search.products import CentredRows, centred, product_error
from jaxgrad.runtime.native import at, call_natively, put

_State = TypeVar("_State")

# Rows that are skipped or multiplied together. Fewer skip more, and multiply more slowly.
TILE = 512
# Places in a shortlist beyond those that it must fill. With more, a bound is found in fewer tries.
SPARE = 16
# Rows for each pivot, and the most pivots: more bound tiles better, and cost rows more products.
_CELL_ROWS, _MOST_PIVOTS = 128, 1024
# Rows that choose their pivots at once.
_BATCH = 4096
# The bisection's first step: about 2%, in the bits of a float32.
_STRIDE = 1 << 18
_BITS = 32
_INFINITY = np.float32(np.inf).view(np.int32)


class VoronoiCells(NamedTuple):
    """Rows grouped by pivot. Pivots that follow each other lie near each other."""

    order: np.ndarray
    pivots: np.ndarray  # Each row's, as the place of a row, in that order.


def voronoi_cells(rows: np.ndarray) -> VoronoiCells:
    """Return the cells of `rows`. Any choice of pivots gives right answers."""
    chosen = np.arange(0, len(rows), max(_CELL_ROWS, -(-len(rows) // _MOST_PIVOTS)))
    centre = np.median(rows[chosen], axis=0)
    pivots = rows[chosen] - centre
    halves = np.square(pivots).sum(axis=1) / 2
    # A greedy nearest-neighbour tour orders the pivots, so that a tile's cells lie together.
    scores, tour = halves - pivots @ pivots.T, [0]
    for _ in chosen[1:]:
        scores[:, tour[-1]] = np.inf
        tour.append(int(scores[tour[-1]].argmin()))
    pivots, halves = pivots[tour], halves[tour]
    batches = np.array_split(rows, 1 + len(rows) // _BATCH)
    nearest = np.concatenate([(halves - (each - centre) @ pivots.T).argmin(1) for each in batches])
    order = np.argsort(nearest, kind="stable")
    return VoronoiCells(order, chosen[tour][nearest[order]])


class PivotScreen(NamedTuple):
    """Rows in the order of their cells. A piece is the part of a cell that lies in one tile."""

    tiles: CentredRows  # With columns shaped (tiles, columns + 2, TILE).
    # For each piece: its pivot, the distance from that to its farthest row, and its tile.
    pivots: CentredRows
    radii: Array
    piece_tiles: Array

    def shortlist(
        self, brute_force: BruteForceSearch, block: Position
    ) -> tuple[Array, Array, Array]:
        vectors, lengths = self.pivots.vectors(block)
        bounds, wanted = self._lower_bounds(vectors, lengths), brute_force.keep - SPARE

        def score(scores: Array, tiles: _TileSet) -> Array:
            def add(tile: Array, scores: Array) -> Array:
                rows = self.tiles._replace(columns=at(self.tiles.columns, tile))
                return put(scores, tile, rows.distances(vectors, lengths))

            return tiles.fold(add, scores)

        # The nearest tiles bound the window, and that bound says which others could reach into it.
        first = (bounds <= bounds.min(axis=0)).any(axis=1)
        scores = score(lax.empty((len(bounds), len(vectors), TILE), "float32"), _TileSet.of(first))
        guesses = _each_point(partial(_estimate_threshold, wanted), scores, _TileSet.of(first))
        seen = first | (bounds < guesses).any(axis=1)
        scores = score(scores, _TileSet.of(seen & ~first))
        pick = partial(_select, wanted, brute_force.keep)
        candidates, edges = _each_point(pick, scores, _TileSet.of(seen), guesses)
        skipped = jnp.where(seen[:, None], jnp.inf, bounds).min(axis=0)
        return candidates, jnp.minimum(edges, skipped), lengths

    def scratch_bytes(self, keep: int) -> int:
        return 4 * TILE * len(self.tiles.columns)

    def _lower_bounds(self, vectors: Array, lengths: Array) -> Array:
        """Return squared distances that no row is nearer than, shaped (tiles, points)."""
        squares = jnp.maximum(self.pivots.distances(vectors, lengths), 0)
        squares -= product_error(lengths[:, None], squares, vectors.shape[1])
        gaps = jnp.maximum(jnp.sqrt(jnp.maximum(squares, 0)) - self.radii, 0).T
        return jax.ops.segment_min(gaps * gaps, self.piece_tiles, len(self.tiles.columns))


def pivot_screen(rows: np.ndarray, grouped: VoronoiCells) -> PivotScreen:
    """Return the screen of padded `rows`, which stand in the order of `grouped`."""
    whole, count = centred(rows, np.dtype(np.float32)), len(grouped.order)
    pivots = np.argsort(grouped.order)[grouped.pivots]
    firsts = np.flatnonzero((np.diff(pivots, prepend=-1) != 0) | (np.arange(count) % TILE == 0))
    pivot_distances = np.linalg.norm(rows[:count] - rows[pivots], axis=1)
    # A little more, for the rounding of each distance.
    radii = (np.maximum.reduceat(pivot_distances, firsts) * (1 + 2.0**-12)).astype(np.float32)
    # As many pieces as so many rows can have, so that they share a program. The last repeats.
    pieces = np.arange(min(len(rows) // _CELL_ROWS, _MOST_PIVOTS) + len(rows) // TILE)
    firsts, radii = firsts.take(pieces, mode="clip"), radii.take(pieces, mode="clip")
    tiles = whole.columns.reshape(len(whole.columns), -1, TILE).transpose(1, 0, 2)
    return PivotScreen(
        whole._replace(columns=tiles),
        whole._replace(columns=whole.columns[:, pivots[firsts]]),
        radii,  # type: ignore[arg-type]
        (firsts // TILE).astype(np.int32),  # type: ignore[arg-type]
    )


class _TileSet(NamedTuple):
    """Some of the tiles: the first `size` of `places`."""

    places: Array
    size: Array

    @classmethod
    def of(cls, chosen: Array) -> "_TileSet":
        return cls(jnp.argsort(~chosen).astype(jnp.int32), chosen.sum(dtype=jnp.int32))

    def fold(self, add: Callable[[Array, _State], _State], start: _State) -> _State:
        return lax.fori_loop(
            jnp.int32(0), self.size, lambda turn, state: add(at(self.places, turn), state), start
        )


def _each_point(
    function: Callable[..., _State], scores: Array, tiles: _TileSet, *rest: Array
) -> _State:
    """Map `function(read, tiles, *rest)` over points. `read(tile)` returns the point's scores."""

    def loop(scores: Array, tiles: _TileSet, *rest: Array) -> _State:
        points, strips = scores.shape[1], scores.reshape(-1, TILE)

        def one(point: Array, *rest: Array) -> _State:
            return function(lambda tile: at(strips, tile * points + point), tiles, *rest)

        return lax.map(lambda each: one(*each), (jnp.arange(points, dtype=jnp.int32), *rest))

    return call_natively(loop, scores, tiles, *rest)


def _estimate_threshold(wanted: int, read: Callable[[Array], Array], tiles: _TileSet) -> Array:
    """Return a bound with about `wanted` scores under it, from the least at each place in a tile.

    Few of the nearest rows share a place, so few are missed.
    """
    start = jnp.full(TILE, jnp.inf, jnp.float32)
    minima = tiles.fold(lambda tile, least: jnp.minimum(least, read(tile)), start)
    return _bisect(lambda bound: minima < bound, jnp.maximum(minima[0], 0), wanted - 3, wanted)


def _select(
    wanted: int, keep: int, read: Callable[[Array], Array], tiles: _TileSet, guess: Array
) -> tuple[Array, Array]:
    """Return the rows under a bound near `guess`, and that bound. Spare places name padding."""

    def count(bound: Array) -> Array:
        start = jnp.zeros(TILE, jnp.int32)
        return tiles.fold(lambda tile, counts: counts + (read(tile) < bound), start)

    bound = _bisect(count, guess, wanted - 3, keep)

    def list_tile(tile: Array, listed: tuple[Array, ...]) -> tuple[Array, ...]:
        words = _under(read(tile), bound)

        def list_word(lane: Array, listed: tuple[Array, ...]) -> tuple[Array, ...]:
            def list_row(state: tuple[Array, ...]) -> tuple[Array, ...]:
                word, rows, taken = state
                row = tile * TILE + lax.population_count((word & -word) - 1) * len(words) + lane
                return word & (word - 1), put(rows, taken, row), taken + 1

            start = at(words, lane), *listed
            return lax.while_loop(lambda state: state[0] != 0, list_row, start)[1:]

        return lax.fori_loop(jnp.int32(0), jnp.int32(len(words)), list_word, listed)

    blank = jnp.full(keep, len(tiles.places) * TILE - 1, jnp.int32)
    empty: tuple[Array, ...] = blank, jnp.int32(0)
    return tiles.fold(list_tile, empty)[0], bound


def _under(scores: Array, bound: Array) -> Array:
    """Return words with a bit for each score under `bound`."""
    strips = (scores < bound).reshape(_BITS, -1)
    bits = (1 << np.arange(_BITS, dtype=np.uint32)).view(np.int32)
    return sum(jnp.where(strips[j], bit, 0) for j, bit in enumerate(bits))  # type: ignore


def _bisect(counts: Callable[[Array], Array], trial: Array, least: int, most: int) -> Array:
    """Return a bound whose `counts` sum to `most` or less, and if possible to `least` or more."""

    # Floats that are not negative order as their bits do.
    def narrow(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, trial, stride = state
        found = counts(lax.bitcast_convert_type(trial, jnp.float32)).sum(dtype=jnp.int32)
        low = jnp.where(found <= most, trial, low)
        high = jnp.where(found > most, trial - 1, jnp.where(found >= least, trial, high))
        # Halve the range, but take strides that grow from the first trial, which is often close.
        step = jnp.clip(high - (high - low >> 1) - trial, -stride, stride)
        return low, high, trial + step, jnp.minimum(stride, 1 << 28) * 4

    start = (
        *jnp.int32([0, _INFINITY]),
        lax.bitcast_convert_type(trial, jnp.int32),
        jnp.int32(_STRIDE),
    )
    low, *_ = lax.while_loop(lambda state: state[0] < state[1], narrow, start)
    return lax.bitcast_convert_type(low, jnp.float32)
