"""The sample that the valley test sees: the distinct rows, as points in Euclidean space.

Copies of a row are no evidence of a valley, so each row counts once. But rounding makes equal rows
out of different ones, and its steps would pass for gaps. So where a column's step is as wide as the
rows' spacing, the rows are dequantised: each copy is drawn evenly from its own cell, with a fixed
seed. A number's cell reaches half a step either way. The levels of a category are the corners of a
simplex, and a level's cell is the part that lies nearest to it. A category that the other columns
do not predict is also shrunk to the rows' spacing, or it would draw each cluster out into a line.

A metric with no `Geometry.embedding` gets its coordinates from landmark multidimensional scaling.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from jaxgrad.data.blocks import scattered
from jaxgrad.metrics.space import Chart
from jaxgrad.modes.search.indexes import NeighbourIndex, PairIndex, vector_index

# Rows that measure the spacing and the steps, and those that serve as landmarks.
SAMPLED_ROWS, _LANDMARKS = 256, 128
# A column with fewer values holds groups, and the gaps between them are real.
LEAST_VALUES = 5
# Lengths this close differ only by the rounding of floats.
_SAME = 1.01
# The densest rows, by whose spacing a step is judged; and the entries that may lie off the steps,
# as imputed ones do.
_SHARE = 0.25
# A category's cells are blurred by this share of its step. At a sharp edge between a common level
# and a rare one, a mean shift would dig a valley.
_BLUR = 0.15
# Standard errors by which a prediction must beat chance.
_ERRORS = 2.0
# A fill value is brought in this far, where sums of squares still fit float32.
_FARTHEST = 1e12


class Sample(NamedTuple):
    """Points that stand for some distinct rows."""

    search: NeighbourIndex
    sources: np.ndarray  # The row that each stands for, rising.
    coordinates: np.ndarray  # Of about unit size.


def draw_sample(
    index: NeighbourIndex, counts: np.ndarray, k: int, embedding: Chart | None
) -> Sample:
    """Return the sample of distinct rows that occur `counts` times, for a graph of degree `k`."""
    sources = np.arange(len(counts))
    if embedding is None:
        return Sample(index, sources, _normalised(_landmark_scaling(cast(PairIndex, index))))
    # A table that is repeated whole says no more than it did once.
    repeats = -(-counts // counts.min())
    steps, categories = coarse_axes(index, repeats, k, embedding.categories)
    if steps.any() or categories:
        rng, sources = np.random.default_rng(0), sources.repeat(repeats)
        points = index.rows[sources] + steps * rng.uniform(-0.5, 0.5, (len(sources), len(steps)))
        for axes, scale in categories:
            points[:, axes] = scale * _within_cells(index.rows[sources, axes], rng)
        index = index.over(points)
    return Sample(index, sources, _normalised(index.rows))


def probe(index: NeighbourIndex, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return some scattered rows, and the distances to each one's k + 1 nearest, and those."""
    chosen = scattered(len(index.rows), min(len(index.rows), SAMPLED_ROWS))
    return chosen, *index.nearest(index.rows[chosen], k + 1)


def coarse_axes(
    index: NeighbourIndex, repeats: np.ndarray, k: int, categories: Sequence[slice]
) -> tuple[np.ndarray, list[tuple[slice, float]]]:
    """Return the step of each coarse number, or 0; and each coarse category's scale."""
    chosen, distances, neighbours = probe(index, k)
    points, steps = index.rows[chosen], np.zeros(index.rows.shape[1])
    spacing = np.quantile(distances[:, 1], _SHARE) / _SAME
    for axis in np.flatnonzero(np.ptp(points, axis=0) >= (LEAST_VALUES - 1) * spacing):
        steps[axis] = _step(points[:, axis])
    # Noise hides what a category says. So a step that is no wider than the spacing, as in a table
    # of categories alone, is coarse only if copies fill the windows.
    filled = (np.cumsum(repeats[neighbours], axis=1) > k).argmax(axis=1)
    radii = distances[np.arange(len(chosen)), filled]
    radius = np.quantile(radii, _SHARE, method="inverted_cdf", weights=repeats[chosen])
    finest = np.clip(radius * _SAME, spacing, spacing * _SAME**2)
    coarse = [
        (axes, 1.0 if _is_predicted(points, axes) else spacing / gap)
        for axes in categories
        if (gap := 2**0.5 * points[0, axes].max()) > finest and len(index.rows) >= LEAST_VALUES
    ]
    return steps * (steps >= spacing), coarse


def _is_predicted(points: np.ndarray, axes: slice) -> bool:
    """Whether rows that are near in the other axes share a level more often than by chance."""
    levels, others = points[:, axes].argmax(axis=1), np.delete(points, axes, axis=1)
    shared = np.mean(levels[vector_index(others).others(LEAST_VALUES - 1)[1]] == levels[:, None])
    chance = np.square(np.bincount(levels) / len(levels)).sum()
    return shared > chance + _ERRORS * np.sqrt(chance * (1 - chance) / len(levels))


def _step(column: np.ndarray) -> float:
    """Return the distance from most entries to the next value, or 0 if they do not agree on one."""
    values, counts = np.unique(column, return_counts=True)
    gaps = np.diff(values.astype(float), prepend=-np.inf, append=np.inf)
    nearest = np.minimum(gaps[:-1], gaps[1:]).repeat(counts)
    if len(values) < LEAST_VALUES:
        return 0.0
    low, high = np.quantile(nearest, [_SHARE, 1 - _SHARE]).tolist()
    return low if high <= low * _SAME else 0.0


def _within_cells(corners: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw points evenly from the simplex, and reflect each into the cell of its own corner."""
    points, rows = rng.dirichlet(np.ones(corners.shape[1]), len(corners)), np.arange(len(corners))
    own, nearest = corners.argmax(axis=1), points.argmax(axis=1)
    points[rows, own], points[rows, nearest] = points[rows, nearest], points[rows, own]
    blur = rng.normal(0, _BLUR * 2**0.5, points.shape)
    return (points + blur - blur.mean(axis=1, keepdims=True)) * corners.max()


def _landmark_scaling(index: PairIndex) -> np.ndarray:
    """Return classical scaling's coordinates for some landmarks, extended to all the rows."""
    chosen = scattered(len(index.rows), min(len(index.rows), _LANDMARKS))
    landmarks = index._replace(rows=index.rows[chosen])
    (distances,) = landmarks.each(lambda _, distances: (distances,), index.rows)
    squares = np.square(distances / (distances.max() or 1))
    squares -= squares[chosen].mean(axis=0)
    products = (squares.mean(axis=1, keepdims=True) - squares) / 2
    values, vectors = np.linalg.eigh((products[chosen] + products[chosen].T) / 2)
    # An axis no longer than the most negative one is the metric's departure from Euclid's.
    kept = values >= min(max(-values[0], 1e-9 * values[-1]), values[-1])
    return products @ (vectors[:, kept] / np.sqrt(values[kept].clip(np.finfo(float).tiny)))


def _normalised(points: np.ndarray) -> np.ndarray:
    """Return `points` about one of them, scaled to a typical size of 1."""
    points = points - points[len(points) // 2]
    unit = np.median(np.abs(points[:: 1 + len(points) // SAMPLED_ROWS]).max(axis=1)) or 1
    with np.errstate(over="ignore"):
        return (points / unit).clip(-_FARTHEST, _FARTHEST)
