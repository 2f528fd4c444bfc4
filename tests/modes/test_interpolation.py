"""Smooth kernels in few columns, whose steps come from polynomials, against float64 NumPy."""

import numpy as np
import pytest

import jaxgrad as jg
from bench.baselines.modes import exact_step, shift
from jaxgrad.modes.search import interpolation

ROWS, CHECKED = 4500, 40


@pytest.fixture
def tables(monkeypatch):
    """The tables of polynomials that the shifts of a test have built."""
    built, cubes = [], interpolation.Cubes
    monkeypatch.setattr(
        interpolation, "Cubes", lambda *parts: built.append(cubes(*parts)) or built[-1]
    )
    return built


def hard_rows(columns, dtype):
    """Stretched blobs far from the origin, with two outliers first."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, columns)) * [1, 0.3, 0.05][:columns]
    X += 4 * rng.integers(2, size=(ROWS, 1)) + 1000
    X[:2] += [[30], [-1e7]]
    return X.astype(dtype)


@pytest.mark.parametrize(
    ("kernel", "columns", "dtype"), [("gaussian", 2, np.float32), ("sigmoid", 3, np.float64)]
)
def test_steps_and_ends_are_near_the_exact_ones(tables, kernel, columns, dtype):
    X, weights = hard_rows(columns, dtype), np.random.default_rng(1).exponential(size=ROWS)
    options = {"kernel": kernel, "bandwidth": 0.3, "weights": weights}
    result, step = jg.mode_shift(X, trace=True, **options), exact_step(X, **options)
    assert len(tables) == 1
    start = X[:CHECKED].astype(float)
    np.testing.assert_allclose(result.trace[1, :CHECKED], step(start), rtol=0, atol=0.3e-3)
    expected = shift(start, step, 0.3e-3)
    np.testing.assert_allclose(result.points[:CHECKED], expected.points, rtol=0, atol=0.3e-2)
    jg.mode_shift(X, tol=0, max_steps=1, **options)
    assert len(tables) == 1


def test_a_bandwidth_far_wider_than_the_data_gives_its_mean(tables):
    X, weights = np.random.default_rng(0).normal(size=(ROWS, 2)).astype("f"), np.ones(ROWS)
    ends = jg.mode_shift(X, kernel="gaussian", bandwidth=1e5, weights=weights).points
    assert tables
    assert abs(ends - X.mean(axis=0)).max() < 1e-4


def test_places_end_where_exact_steps_take_them(tables):
    places = np.random.default_rng(0).normal([0.9, np.pi - 0.05], 0.01, (ROWS, 2))
    options = {"kernel": "gaussian", "bandwidth": 0.003, "metric": "haversine"}
    exact = jg.mode_shift(places[:CHECKED], places, **options).points
    assert not tables
    ends = jg.mode_shift(places, **options).points
    assert tables
    np.testing.assert_allclose(ends[:CHECKED], exact, rtol=0, atol=0.003e-2)
