"""Each kernel with each metric, against the definitions written out one point at a time."""

import pickle
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import distance as scipy_distance
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score

import jaxgrad as jg
from bench.baselines.modes import PROFILES, alignment, kernel_weights

ROWS, K = 48, 7
TRUTH = np.arange(ROWS) % 2
CATEGORICAL = np.array([False, True, False, True])


class Case(NamedTuple):
    metric: Any
    data: Any  # Two groups, as in TRUTH.
    distance: Callable[[Any, Any], float]
    average: Callable[[Any, Any, np.ndarray], Any]  # Of the point, all rows, and their weights.


def mean(point, rows, weights):
    return np.average(rows, axis=0, weights=weights)


def median(point, rows, weights):
    """Midway between the least and the greatest value that minimise the summed distance."""

    def of(values):
        sums = np.abs(values[:, None] - values) @ weights
        best = values[sums <= sums.min() + 1e-11]
        return (best.min() + best.max()) / 2

    return np.array([of(values) for values in rows.T])


def majority(point, rows, weights):
    def of(own, values):
        votes = {level: weights[values == level].sum() for level in set(values)}
        best = [level for level, vote in votes.items() if vote > max(votes.values()) - 1e-11]
        return best[0] if len(best) == 1 else own

    return np.array([of(own, values) for own, values in zip(point, rows.T, strict=True)])


def medoid(distance, data):
    table = np.array([[distance(a, b) for b in data] for a in data])

    def average(point, rows, weights):
        sums = np.where(weights > 0, table @ weights, np.inf)
        tied = np.flatnonzero(sums <= sums.min() * (1 + 1e-12))
        return min((rows[j] for j in tied), key=lambda row: distance(point, row))

    return average


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def haversine(a, b):
    half = np.sin((a - b) / 2) ** 2
    return 2 * np.arcsin(np.sqrt(half[0] + np.cos(a[0]) * np.cos(b[0]) * half[1]))


def mean_place(point, rows, weights):
    around = weights @ (np.cos(rows[:, 0]) * np.exp(1j * rows[:, 1]))
    return np.array([np.arctan2(weights @ np.sin(rows[:, 0]), abs(around)), np.angle(around)])


def edits(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a):
        above, row = row, [i + 1]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def chebyshev(a, b):
    return abs(a - b).max()


def warped(window, data):
    def barycentre(point, rows, weights):
        sums, totals = np.zeros(point.shape), np.zeros(len(point))
        for row, weight in zip(rows, weights, strict=True):
            for i, j in alignment(point, row, window)[1] if weight else []:
                sums[i] += weight * row[j]
                totals[i] += weight
        return (sums.T / totals).T

    return Case(jg.metrics.DTW(window), data, lambda a, b: alignment(a, b, window)[0], barycentre)


def make_cases():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(ROWS, 3)) + 14 * np.eye(3)[TRUTH]
    places = rng.normal(0, 0.03, (ROWS, 2)) + np.array([[1.2, 0.5], [-0.3, -2.0]])[TRUTH]
    levels = np.where(
        rng.random((ROWS, 20)) < 0.2, rng.integers(3, size=(ROWS, 20)), TRUTH[:, None]
    )
    table = np.column_stack([vectors[:, 0], TRUTH, 1e3 * vectors[:, 1], np.arange(ROWS) < 4])
    ranges = np.sort(table, axis=0)[-2] - np.sort(table, axis=0)[1]
    words = [
        "".join(c for c in ["interpolation", "thunderbursts"][t] if rng.random() > 0.12)
        for t in TRUTH
    ]
    series = rng.normal(size=(ROWS, 7)) + 9 * TRUTH[:, None]
    ragged = [rng.normal(size=(rng.integers(5, 9), 2)) + 9 * t for t in TRUTH]

    def mixed(a, b):
        return np.linalg.norm(np.where(CATEGORICAL, 0.2 * (a != b), (a - b) / ranges))

    def on_sphere(point, rows, weights):
        return unit(weights @ unit(rows))

    own_mean = jg.metrics.Metric(chebyshev, lambda rows, weights: weights @ jnp.asarray(rows))
    numbers = jg.metrics.Metric(lambda a, b: abs(a - b), np.dot)
    return {
        "manhattan": Case("manhattan", vectors, scipy_distance.cityblock, median),
        "cosine": Case("cosine", unit(vectors), scipy_distance.cosine, on_sphere),
        "haversine": Case("haversine", places, haversine, mean_place),
        "hamming": Case("hamming", levels, scipy_distance.hamming, majority),
        "mixed": Case(
            jg.metrics.Mixed(CATEGORICAL),
            table,
            mixed,
            lambda *window: np.where(CATEGORICAL, majority(*window), mean(*window)),
        ),
        "dtw": warped(None, series),
        "ragged dtw": warped(1, ragged),
        "jax function": Case(chebyshev, vectors, chebyshev, medoid(chebyshev, vectors)),
        "jax average": Case(own_mean, vectors, chebyshev, mean),
        "numpy function": Case(
            scipy_distance.chebyshev, vectors, chebyshev, medoid(chebyshev, vectors)
        ),
        "python function": Case(edits, words, edits, medoid(edits, words)),
        "python average": Case(numbers, vectors[:, 0].tolist(), numbers.distance, mean),
    }


CASES = make_cases()
# In this many columns a search takes matrix products.
WIDE_COSINE = CASES["cosine"]._replace(data=unit(np.tile(CASES["cosine"].data, 7)))


def cauchy(u):
    return 1 / (1 + u**4)


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        if isinstance(other, str):
            assert one == other
        else:
            np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "kernel"), [*product(CASES, ["knn", *PROFILES, cauchy]), ("wide cosine", "gaussian")]
)
@pytest.mark.usefixtures("quick_compiler")
def test_weighted_steps_equal_brute_force(name, kernel):
    case = CASES.get(name, WIDE_COSINE)
    masses = np.random.default_rng(1).integers(1, 4, ROWS)
    points, lengths = list(case.data[:6]), np.zeros(6)
    # Between two distances, so that no rounding decides who is inside a flat window.
    bandwidth = 1.01 * sorted(case.distance(points[0], row) for row in case.data)[ROWS // 4]
    options = {"k": K} if kernel == "knn" else {"bandwidth": bandwidth}
    for i in list(range(6)) * 2:
        distances = np.array([[case.distance(points[i], row) for row in case.data]])
        weights = kernel_weights(distances, kernel, **options)[0] * masses
        moved = case.average(points[i], case.data, weights / weights.sum())
        lengths[i], points[i] = lengths[i] + case.distance(points[i], moved), moved

    options |= {"kernel": kernel, "metric": case.metric, "weights": masses}
    result = jg.mode_shift(case.data[:6], case.data, tol=0, max_steps=2, **options)
    assert_same(result.points, points)
    np.testing.assert_allclose(result.total_shift, lengths, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("kernel", ["knn", *PROFILES])
@pytest.mark.parametrize("name", ["manhattan", "mixed"])
def test_a_tree_finds_the_windows_that_measuring_every_pair_does(name, kernel, monkeypatch):
    rng = np.random.default_rng(3)
    # Dense and sparse regions, ties, an offset, and a level that only the points have.
    amounts = rng.standard_t(2, (1530, 2)).round(1) + np.array([0, 1e9])
    table = np.column_stack(
        [amounts[:, 0], rng.integers(2, size=1530), amounts[:, 1], 0 * amounts[:, 0]]
    )
    table[:5, 3] = 7
    options = {"kernel": kernel, "metric": CASES[name].metric, "tol": 0, "max_steps": 1}
    options |= {"weights": rng.integers(1, 4, 1500)}
    if name == "mixed":
        table[:, [0, 2]] += rng.random((1530, 2)) / 10  # Scaled amounts tie only by rounding.
    found = jg.mode_shift(table[:100], table[30:], **options)
    monkeypatch.setattr(f"jaxgrad.metrics.{name}.suits_tree", lambda *_, **__: False)
    expected = jg.mode_shift(table[:100], table[30:], **options)
    assert np.count_nonzero(expected.total_shift) > 30
    np.testing.assert_allclose(found.points, expected.points, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_the_estimator_finds_two_groups(name):
    case = CASES[name]
    model = clone(jg.ModeShift(k=K, metric=case.metric))
    shifted = model.fit_transform(case.data)
    assert adjusted_rand_score(TRUTH, model.labels_) == 1
    if "average" not in name:  # Those are lambdas.
        model = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(model.predict(case.data[::-1]), model.labels_[::-1])
    np.testing.assert_array_equal(model.predict(model.cluster_centers_), [0, 1])
    assert_same(model.transform(case.data[:5]), shifted[:5])
    assert model.set_params(n_clusters=1).fit(case.data).n_clusters_ == 1


@pytest.mark.parametrize("name", ["haversine", "hamming", "mixed", "python function"])
def test_the_default_bandwidth_is_in_the_units_of_the_metric(name):
    case = CASES[name]
    kth = [sorted(case.distance(point, row) for row in case.data)[K - 1] for point in case.data]
    model = jg.ModeShift("gaussian", k=K, metric=case.metric).fit(case.data)
    assert np.median(kth) / np.log(K * ROWS) ** 0.5 <= model.bandwidth_ <= 1.001 * np.median(kth)
    assert adjusted_rand_score(TRUTH, model.labels_) == 1


@pytest.mark.parametrize("name", ["haversine", "hamming", "ragged dtw", "python function"])
def test_the_trace_leads_from_the_start_to_the_end(name):
    case = CASES[name]
    result = jg.mode_shift(case.data, k=K, metric=case.metric, trace=True)
    assert len(result.trace) == result.steps.max() + 1
    assert_same(result.trace[0], case.data)
    assert_same(result.trace[-1], result.points)
    path = [step[3] for step in result.trace]
    assert result.total_shift[3] == pytest.approx(sum(map(case.distance, path, path[1:])))


@pytest.mark.parametrize("window", [None, 3])
def test_long_unequal_series_in_float32(window):
    rng = np.random.default_rng(2)
    series = [rng.normal(size=size).cumsum().astype(np.float32) for size in (70, 66, 68, 70)]
    case = warped(window, [each.astype(float) for each in series])
    for scale in np.float32([1, 1e-25]):
        scaled = [each * scale for each in series]
        result = jg.mode_shift(scaled, k=4, metric=case.metric, tol=0, max_steps=1)
        assert result.points[1].dtype == result.total_shift.dtype == np.float32
        expected = case.average(case.data[1], case.data, np.full(4, 0.25))
        np.testing.assert_allclose(result.points[1] / scale, expected, atol=1e-5)
        length = case.distance(case.data[1], expected)
        assert result.total_shift[1] / scale == pytest.approx(length, rel=1e-4)
