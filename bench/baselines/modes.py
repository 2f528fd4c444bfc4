"""Textbook mode shift in NumPy: the benchmarks' baseline, and in float64 the tests' oracle."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# From some points to the kernel's average of the reference around each.
Step = Callable[[np.ndarray], np.ndarray]

# Distances held at once: few enough to stay in cache.
_BLOCK = 1 << 19

PROFILES = {
    "gaussian": lambda u: np.exp(-0.5 * (u**2 - u.min(axis=1, keepdims=True) ** 2)),
    "flat": lambda u: 1.0 * (u <= 1),
    "sigmoid": lambda u: np.exp(u.min(axis=1, keepdims=True) - u) / (1 + np.exp(-2 * u)),
}


class Shifted(NamedTuple):
    points: np.ndarray
    total_shift: np.ndarray
    steps: np.ndarray


def shift(points: np.ndarray, step: Step, tol: float, max_steps: int = 1000) -> Shifted:
    """Repeat `step`, retiring each point once it moves by `tol` or less."""
    points, moving = points.copy(), np.arange(len(points))
    total_shift, steps = np.zeros(len(points)), np.zeros(len(points), int)
    for _ in range(max_steps):
        means = step(points[moving])
        moves = np.linalg.norm(means - points[moving], axis=1)
        points[moving] = means
        total_shift[moving] += moves
        steps[moving] += 1
        moving = moving[moves > tol]
        if not len(moving):
            break
    return Shifted(points, total_shift, steps)


def knn_step(reference: np.ndarray, k: int) -> Step:
    """The usual fast form: distances from a matrix product, then a partial sort."""
    lengths, columns = (reference**2).sum(axis=1), -2 * reference.T.copy()

    def step(block: np.ndarray) -> np.ndarray:
        nearest = np.argpartition(block @ columns + lengths, k - 1, axis=1)[:, :k]
        return reference[np.sort(nearest, axis=1)].mean(axis=1)

    return in_blocks(step, len(reference))


def gaussian_step(reference: np.ndarray, bandwidth: float) -> Step:
    """The usual fast form: a matrix product, a softmax and another product."""
    lengths, columns = (reference**2).sum(axis=1) / 2, reference.T.copy()

    def step(block: np.ndarray) -> np.ndarray:
        exponents = (block @ columns - lengths) / bandwidth**2
        # Without the floor, weights go subnormal and the product takes many times longer.
        weights = np.exp(np.maximum(exponents - exponents.max(axis=1, keepdims=True), -60))
        return weights @ reference / weights.sum(axis=1, keepdims=True)

    return in_blocks(step, len(reference))


def exact_step(
    reference: np.ndarray,
    kernel: str | Callable[[np.ndarray], np.ndarray] = "knn",
    k: int = 1,
    bandwidth: float = 1.0,
    weights: np.ndarray | None = None,
) -> Step:
    """The definition: float64 distances from differences, and ties shared equally."""
    reference = np.asarray(reference, np.float64)
    columns = reference.T.copy()

    def step(block: np.ndarray) -> np.ndarray:
        squares = sum((block[:, [j]] - column) ** 2 for j, column in enumerate(columns))
        pulls = kernel_weights(squares if kernel == "knn" else squares**0.5, kernel, k, bandwidth)
        pulls = pulls if weights is None else pulls * weights
        totals = pulls.sum(axis=1, keepdims=True)
        return np.divide(pulls @ reference, totals, out=block.astype(np.float64), where=totals > 0)

    return in_blocks(step, len(reference))


def kernel_weights(
    distances: np.ndarray,
    kernel: str | Callable[[np.ndarray], np.ndarray],
    k: int = 1,
    bandwidth: float = 1.0,
) -> np.ndarray:
    """Return the kernel's weights for distances shaped (points, rows)."""
    if kernel != "knn":
        return PROFILES.get(kernel, kernel)(distances / bandwidth)
    edge = np.partition(distances, k - 1, axis=1)[:, [k - 1]]
    inside, tied = distances < edge, distances == edge
    left = k - inside.sum(axis=1, keepdims=True)
    return inside + tied * left / tied.sum(axis=1, keepdims=True)


def alignment(
    first: np.ndarray, second: np.ndarray, window: int | None = None
) -> tuple[float, list[tuple[int, int]]]:
    """Return the DTW distance of two series, and the pairs of times on their best path."""
    gaps = first.reshape(len(first), 1, -1) - second.reshape(1, len(second), -1)
    costs, extra = np.square(gaps).sum(axis=2).tolist(), len(second) - len(first)
    best, nowhere = {(-1, -1): (0.0, [])}, (np.inf, [])
    for i, j in np.ndindex(len(first), len(second)):
        if window is None or min(extra, 0) - window <= j - i <= max(extra, 0) + window:
            before = [best.get(cell, nowhere) for cell in ((i - 1, j - 1), (i - 1, j), (i, j - 1))]
            total, path = min(before, key=lambda entry: entry[0])
            best[i, j] = total + costs[i][j], [*path, (i, j)]
    total, path = best[len(first) - 1, len(second) - 1]
    return total**0.5, path


def in_blocks(step: Step, rows: int) -> Step:
    """Return `step` applied a few points at a time, for a reference of this many rows."""
    size = max(_BLOCK // rows, 32)
    return lambda points: np.concatenate(
        [step(points[first : first + size]) for first in range(0, len(points), size)]
    )
