"""Range search in a k-d tree, with 32 children to a node so that one node fills the lanes.

The rows are split at the median of their widest column, again and again, down to strips of 32. A
leaf is one or more strips, and a node holds the bounding boxes of 32 consecutive children. No row
in the box [low, high] is nearer to x than

    b(x)² = Σⱼ max(lowⱼ - xⱼ, xⱼ - highⱼ, 0)²,

so a depth-first traversal with radius r enters only the children with b(x) ≤ r. It folds a function
over the rows that it meets, and lists none. A step makes such a traversal for the nearest distance,
or a few for the k-th (see `selection`), and then one that sums the mean shift vector.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad.data.padding import round_up
from jaxgrad.data.validation import Table
from jaxgrad.metrics.euclidean import FAR, Position, mean_offset, squared_length
from jaxgrad.modes.kernels import Kernel
from jaxgrad.modes.search.lanes import WIDTH, Lanes, SimdLanes
from jaxgrad.modes.search.selection import RangeCount, kth_distance
from jaxgrad.runtime.native import call_natively
from jaxgrad.runtime.programs import host_or_device, jitted

State = TypeVar("State")

# With this few columns, a distance costs no more to compute again than to store and read back.
_CHEAP_COLUMNS = 3


class KdTree(NamedTuple):
    """The last axis of every array runs over lanes."""

    # From the root down: (nodes, low corner then high corner, WIDTH children).
    boxes: tuple[Array, ...]
    # (leaves, strips * columns, WIDTH): a leaf is one or more strips of WIDTH rows.
    leaves: Array
    # (leaves, strips, WIDTH), or None if all rows weigh the same.
    weights: Array | None


def spatial_order(rows: Table) -> Table:
    """Return the permutation that halves `rows` again and again along their widest column.

    The row count is a power of two. Padding rows, which are `FAR`, end up last.
    """
    return _order_on_host(rows) if isinstance(rows, np.ndarray) else _order_on_device(rows)


@host_or_device("strips")
def build(rows: Table, weights: Table | None, order: Table, strips: int) -> KdTree:
    """Return the tree over padded `rows`, given their spatial order."""
    xp, columns = rows.__array_namespace__(), rows.shape[1]
    leaves = _by_lane(rows[order])
    low, high = _bounds(leaves.reshape(-1, strips, columns, WIDTH), axis=(1, 3))
    boxes: list[Table] = []
    while not boxes or len(low) > 1:
        spare = ((0, -len(low) % WIDTH), (0, 0))
        low = _by_lane(xp.pad(low, spare, constant_values=FAR))
        high = _by_lane(xp.pad(high, spare, constant_values=-FAR))
        boxes.insert(0, xp.concatenate([low, high], axis=1))
        low, high = low.min(axis=2), high.max(axis=2)
    tiled = None if weights is None else weights[order].reshape(-1, strips, WIDTH)
    return KdTree(tuple(boxes), leaves.reshape(-1, strips * columns, WIDTH), tiled)  # type: ignore


def _by_lane(rows: Table) -> Table:
    return rows.reshape(-1, WIDTH, rows.shape[1]).transpose(0, 2, 1).copy()


def _bounds(values: Table, axis: int | tuple[int, ...]) -> tuple[Table, Table]:
    """Return the corners of the boxes around real rows; with none, low lies above high."""
    xp = values.__array_namespace__()
    return values.min(axis=axis), xp.where(values < FAR, values, -FAR).max(axis=axis)


def _order_on_host(rows: np.ndarray) -> np.ndarray:
    order, columns = np.arange(len(rows)), np.ascontiguousarray(rows.T)
    size, real = len(rows), int(np.count_nonzero(rows[:, 0] < FAR))
    while size > WIDTH:
        used = round_up(real, size)
        cells = columns[:, :used].reshape(len(columns), -1, size)
        low, high = _bounds(cells, axis=2)
        widest = cells[(high - low).argmax(axis=0), np.arange(used // size)]
        halves = np.argpartition(widest, size // 2, axis=1)
        moves = (halves + np.arange(0, used, size)[:, None]).ravel()
        order[:used], columns = order[moves], columns.take(moves, axis=1)
        size //= 2
    return order


@jitted
def _order_on_device(rows: Array) -> Array:
    """The same with shapes that never change, so that one level's program serves them all."""
    count, strips = len(rows), len(rows) // WIDTH
    argsort = partial(jnp.argsort, stable=True)

    def halve(level: Array, order: Array) -> Array:
        cells, size = rows[order].reshape(strips, WIDTH, -1), count >> level
        low, high = _bounds(cells, axis=1)
        cell = jnp.arange(strips) * WIDTH // size
        extent = jax.ops.segment_max(high, cell, strips) - jax.ops.segment_min(low, cell, strips)
        widest = jnp.take_along_axis(cells, extent.argmax(axis=1)[cell, None, None], axis=2)
        # Two sorts on one key each are radix sorts; one sort on two keys is ten times slower.
        by_value = argsort(widest.ravel())
        return order[by_value[argsort(by_value // size)]]

    return lax.fori_loop(0, strips.bit_length() - 1, halve, jnp.arange(count))


class Strip(NamedTuple):
    """One reference row for each lane, as the point sees it."""

    offsets: list[Array]
    distances: Array
    weights: Array | None


class TreeQuery(NamedTuple):
    """The traversals of one point, which are a `NeighbourQuery`. Distances are squared."""

    tree: KdTree
    lanes: Lanes
    point: list[Position]  # A scalar for each column.
    last_radius: Array  # Negative before the first step.

    def mean_shift(self, kernel: Kernel) -> tuple[list[Array], Array]:
        """Return the mean shift vector, by column, and the window's radius."""
        window = kernel.window(self)

        def add(sums: list[Array], strip: Strip) -> list[Array]:
            weights = self._once(window.weigh(strip.distances))
            if strip.weights is not None:
                weights *= strip.weights
            terms = [weights, *(weights * offset for offset in strip.offsets)]
            return [old + term for old, term in zip(sums, terms, strict=True)]

        sums, _ = self._fold(add, [self._full(0)] * (1 + len(self.point)), window.reach)
        total, *weighted = map(self.lanes.sum, sums)
        return [mean_offset(each, total) for each in weighted], window.radius

    def nearest(self) -> Array:
        def least(best: Array, strip: Strip) -> Array:
            return jnp.minimum(best, strip.distances)

        best, _ = self._fold(least, self._full(jnp.inf), self.lanes.min(self._close_distances()))
        return self.lanes.min(best)

    def kth(self, k: Array) -> tuple[Array, Array]:
        def scan(trial: Array) -> tuple[RangeCount, Array]:
            def add(state: tuple[RangeCount, Array], strip: Strip) -> tuple[RangeCount, Array]:
                distances = self._once(strip.distances)
                return state[0].add(distances, trial), _past(trial, distances, state[1])

            start = RangeCount.empty(self.lanes, trial), self._full(jnp.inf)
            (counted, beyond), skipped = self._fold(add, start, trial)
            return counted, jnp.minimum(beyond, skipped)

        def from_leaf() -> tuple[Array, Array]:
            distances = self._close_distances()
            real = distances < jnp.finfo(jnp.float32).max
            return self.lanes.sum(jnp.where(real, distances, 0)) / WIDTH, jnp.int32(WIDTH)

        known = lax.cond(self.last_radius < 0, from_leaf, lambda: (self.last_radius, k))
        return kth_distance(scan, self.lanes, k, known, len(self.point))

    def _fold(
        self, add: Callable[[State, Strip], State], start: State, reach: Array
    ) -> tuple[State, Array]:
        """Add every strip that may hold a row within `reach`. Also return how near the rest is."""

        def visit(level: int, node: Array, state: State, skipped: Array) -> tuple[State, Array]:
            if level == len(self.tree.boxes):
                for strip in self._strips(node):
                    state = add(state, strip)
                return state, skipped

            def next_child(carry: tuple[Any, ...]) -> tuple[Any, ...]:
                waiting, *rest = carry
                child = lax.clz(waiting)
                bit = jnp.int32(1) << (WIDTH - 1 - child)
                return waiting ^ bit, *visit(level + 1, node * WIDTH + child, *rest)

            gaps = self._box_distances(level, node)
            first = self.lanes.ballot(gaps <= reach), state, _past(reach, gaps, skipped)
            return lax.while_loop(lambda carry: carry[0] != 0, next_child, first)[1:]

        return visit(0, jnp.int32(0), start, self._full(jnp.inf))

    def _close_distances(self) -> Array:
        """Return the distances to a strip near the point: in the closest child at every level."""
        node = jnp.int32(0)
        for level in range(len(self.tree.boxes)):
            gaps = self._box_distances(level, node)
            node = node * WIDTH + lax.clz(self.lanes.ballot(gaps <= self.lanes.min(gaps)))
        return self._strips(node)[0].distances

    def _box_distances(self, level: int, node: Array) -> Array:
        """Return b(x)² for each child. It rounds as a row's distance does, so is never above."""
        corners = self.lanes.load(self.tree.boxes[level], node)
        sides = zip(self.point, corners, corners[len(self.point) :], strict=False)
        gaps = [jnp.maximum(jnp.maximum(x.to(low), -x.to(high)), 0) for x, low, high in sides]
        return self._once(squared_length(gaps))

    def _strips(self, leaf: Array) -> list[Strip]:
        values, columns = self.lanes.load(self.tree.leaves, leaf), len(self.point)
        weights = None if self.tree.weights is None else self.lanes.load(self.tree.weights, leaf)
        strips = []
        for index in range(len(values) // columns):
            offsets = [x.to(values[index * columns + j]) for j, x in enumerate(self.point)]
            strips.append(Strip(offsets, squared_length(offsets), weights and weights[index]))  # type: ignore
        return strips

    def _once(self, values: Array) -> Array:
        return self.lanes.once(values) if len(self.point) > _CHEAP_COLUMNS else values

    def _full(self, value: float) -> Array:
        return self.lanes.full(jnp.full_like(self.last_radius, value))


def _past(reach: Array, distances: Array, least: Array) -> Array:
    """Lower `least` to any of `distances` that lies beyond `reach`."""
    return jnp.where(distances <= reach, least, jnp.minimum(distances, least))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TreeSearch:
    """On a CPU: a native loop that walks the moving points one after another."""

    tree: KdTree

    def mean_shift(
        self, kernel: Kernel, points: Position, radius: Array, moving: Array
    ) -> tuple[Array, Array]:
        def walk_all(tree: KdTree, kernel: Kernel, *rows: Any) -> tuple[Array, Array]:
            def walk(point: Position, radius: Array) -> tuple[Array, Array]:
                columns = [Position(*parts) for parts in zip(*point, strict=True)]
                shift, radius = TreeQuery(tree, SimdLanes(), columns, radius).mean_shift(kernel)
                return jnp.stack(shift), radius

            def stay(point: Position, radius: Array) -> tuple[Array, Array]:
                return jnp.zeros_like(point.value), radius

            return lax.map(lambda row: lax.cond(row[0], walk, stay, *row[1:]), rows)

        return call_natively(walk_all, self.tree, kernel, moving, points, radius)
