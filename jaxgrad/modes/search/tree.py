"""A k-d tree with tiles of reference rows as its leaves, and 32 children to each node."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgrad.data.padding import round_up
from jaxgrad.data.tables import Table
from jaxgrad.metrics.euclidean import FAR
from jaxgrad.modes.search.lanes import WIDTH
from jaxgrad.runtime.placement import host_or_device
from jaxgrad.runtime.programs import jitted


class Tree(NamedTuple):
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
def build(rows: Table, weights: Table | None, order: Table, strips: int) -> Tree:
    """Return the tree over padded `rows`, given their spatial order."""
    xp, columns = rows.__array_namespace__(), rows.shape[1]
    leaves = _by_lane(rows[order])
    low, high = _bounds(leaves.reshape(-1, strips, columns, WIDTH), axis=(1, 3))
    boxes: list[Any] = []
    while not boxes or len(low) > 1:
        spare = ((0, -len(low) % WIDTH), (0, 0))
        low = _by_lane(xp.pad(low, spare, constant_values=FAR))
        high = _by_lane(xp.pad(high, spare, constant_values=-FAR))
        boxes.insert(0, xp.concatenate([low, high], axis=1))
        low, high = low.min(axis=2), high.max(axis=2)
    tiled = None if weights is None else weights[order].reshape(-1, strips, WIDTH)
    return Tree(tuple(boxes), leaves.reshape(-1, strips * columns, WIDTH), tiled)  # type: ignore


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
