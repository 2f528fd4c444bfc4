"""The k nearest other rows of every row in many columns, from half of all the matrix products.

A random eighth of the rows gives each row x a threshold t(x) within which about 3k rows should lie.
With the rows sorted by falling threshold, a pair (x, y) with x first can matter to either only if

    ‖x‖² - t(x) + ‖y‖² - 2 xᵀy < 0.

That is one product in float32 and one comparison for each pair, with no selection. The pairs that
pass are sorted. A row with fewer than k of them, or whose products have lost too many digits, is
left to the caller.
"""

import numpy as np

from jaxgrad.data.blocks import scattered
from jaxgrad.runtime.threads import serial_blas_map

# One row in this many sets the thresholds.
_THINNING = 8
# A tile of products stays in a core's cache.
_HEIGHT, _WIDTH = 256, 1024
# Minima of this many groups of sampled rows stand in for all of them, when the least are picked.
_GROUPS = 64
# The rounding of a squared distance may be this share of the k-th.
_ROUNDING = 1e-4
# With so many pairs for each that is wanted, a block has ties and no threshold can serve it.
_FLOOD = 64


def nearest_others(centred: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's squared distances and neighbours, and which rows are left."""
    count, lengths = len(centred), np.einsum("ij,ij->i", centred, centred)
    left = np.column_stack([centred, lengths, np.ones_like(lengths)])
    right = np.column_stack([-2 * centred, np.ones_like(lengths), lengths])
    thresholds = _thresholds(left, right, k)
    order = np.argsort(-thresholds, kind="stable")
    left, right, thresholds = left[order], right[order], thresholds[order]
    left[:, -2] -= thresholds

    def block(top: int) -> tuple[np.ndarray, np.ndarray]:
        rows, found = left[top : top + _HEIGHT], []
        room = _FLOOD * k * _HEIGHT
        for first in range(top, count, _WIDTH):
            tile = rows @ right[first : first + _WIDTH].T
            places = np.flatnonzero(tile < 0)
            if (room := room - len(places)) < 0:
                raise OverflowError
            here, there = np.divmod(places, tile.shape[1])
            found.append((here + top, there + first, tile.take(places)))
        here, there, values = map(np.concatenate, zip(*found, strict=True))
        squares = np.maximum(values + thresholds[here], 0)
        ahead = here < there
        back = ahead & (squares < thresholds[there])
        # A float that is not negative orders as its bits do, so one key sorts by row and distance.
        keys = np.append(here[ahead], there[back]) << 32
        keys |= np.append(squares[ahead], squares[back]).view(np.int32) & 0x7FFFFFFF
        return keys, np.append(there[ahead], here[back]).astype(np.int32)

    try:
        blocks = serial_blas_map(block, range(0, count, _HEIGHT))
    except OverflowError:
        return np.zeros((count, k), "f"), np.zeros((count, k), "i"), np.ones(count, bool)
    keys, others = map(np.concatenate, zip(*blocks, ([count << 32], [0]), strict=True))
    ranked = np.argsort(keys)
    starts = np.append(0, np.cumsum(np.bincount(keys >> 32)))
    chosen = ranked.take(starts[:count, None] + np.arange(k), mode="clip")[np.argsort(order)]
    squares = keys[chosen].astype(np.int32).view(np.float32)
    is_left = np.finfo(np.float32).eps * 4 * lengths > _ROUNDING * squares[:, -1]
    is_left[order] |= np.diff(starts)[:count] < k
    return squares, order.astype(np.int32)[others[chosen]], is_left


def _thresholds(left: np.ndarray, right: np.ndarray, k: int) -> np.ndarray:
    rank = 1 + (3 * k) // _THINNING
    groups = max(_GROUPS, 4 * rank)
    size = max(len(right) // _THINNING // groups, 1) * groups
    sample = right[scattered(len(right), size)]
    step = max(_WIDTH // groups, 1) * groups

    def block(top: int) -> np.ndarray:
        rows = left[top : top + _HEIGHT].T
        tiles = (sample[first : first + step] @ rows for first in range(0, size, step))
        minima = np.min([tile.reshape(-1, groups, rows.shape[1]).min(axis=0) for tile in tiles], 0)
        return np.partition(minima, rank, axis=0)[rank]

    return np.concatenate(serial_blas_map(block, range(0, len(left), _HEIGHT)))


def suits(rows: int, k: int) -> bool:
    """Whether there are rows enough for a sample to set the thresholds."""
    return rows >= _THINNING * max(_GROUPS, 4 + 2 * k)
