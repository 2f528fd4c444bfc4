"""Every search and kernel against the definition, computed in float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxgrad as jg
from bench.baselines.modes import exact_step, shift
from jaxgrad.metrics.euclidean import Position
from jaxgrad.modes.kernels import KnnKernel
from jaxgrad.modes.search.choice import prepare
from jaxgrad.modes.search.products import centred

# Few columns take the tree; many take matrix products.
few_and_many = pytest.mark.parametrize("columns", [3, 20])


def blobs(rows, columns, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, 3, (4, columns))
    noise = rng.normal(size=(rows, columns)) * rng.uniform(0.5, 1.5, columns)
    return (centres[rng.integers(4, size=rows)] + noise).astype(dtype)


def assert_one_step(points, reference, rtol=2e-6, **options):
    """Each point's error is judged against its own move and its own rounding."""
    result = jg.mode_shift(points, reference, tol=0, max_steps=1, **options)
    start = points.astype(np.float64)
    expected = exact_step(reference, **options)(start)
    moves = np.linalg.norm(expected - start, axis=1)
    rounding = np.finfo(points.dtype).eps * (np.abs(expected) + np.abs(start)).max(axis=1)
    errors = np.abs(result.points - expected).max(axis=1)
    assert np.all(errors <= rtol * (moves + np.median(moves)) + 4 * rounding)


def hard_table(kind, rows, columns, rng):
    table = rng.normal(size=(rows, columns))
    if kind == "lattice":
        table = rng.integers(0, 4, table.shape).astype(float)
    elif kind == "copies":
        table = table[rng.integers(0, 12, rows) ** 2 // 20]
    elif kind == "heap":
        table[rng.random(rows) < 0.6] = 0
    elif kind == "outliers":
        table[:3] *= [[1e3], [1e5], [-1e4]]
    elif kind == "clumps":
        clump = rng.integers(0, 3, (rows, 1))
        table = table * 100.0**-clump + 20 * (clump == 0) - 3 * (clump == 1)
    elif kind == "line":
        table = table[:, :1] * np.arange(columns)
    elif kind == "heavy tails":
        table = rng.standard_t(1.5, table.shape)
    return table.astype(np.float32)


HARD = ["lattice", "copies", "heap", "outliers", "clumps", "line", "heavy tails"]


@few_and_many
@pytest.mark.parametrize("rows", [1, 2, 31, 33, 257, 511])
def test_whole_knn_shift_equals_brute_force(rows, columns):
    points, k = blobs(rows, columns, seed=rows), min(rows, 17)
    result = jg.mode_shift(points, k=k, tol=1e-5)
    expected = shift(points.astype(np.float64), exact_step(points, k=k), 1e-5)
    np.testing.assert_allclose(result.points, expected.points, atol=2e-6)
    np.testing.assert_allclose(result.total_shift, expected.total_shift, atol=1e-5)
    np.testing.assert_array_equal(result.steps, expected.steps)
    assert result.converged.all()


@few_and_many
@pytest.mark.parametrize("kernel", ["knn", "gaussian"])
def test_float64_data_keeps_its_digits(kernel, columns):
    points = blobs(301, columns, dtype=np.float64)
    options = {"k": 17} if kernel == "knn" else {"kernel": kernel, "bandwidth": columns**0.5 / 2}
    result = jg.mode_shift(points, tol=1e-6, **options)
    expected = shift(points, exact_step(points, **options), 1e-6)
    assert result.points.dtype == np.float64
    np.testing.assert_allclose(result.points, expected.points, rtol=0, atol=1e-11)


@few_and_many
def test_float64_rows_that_float32_cannot_tell_apart(columns):
    reference = np.zeros((200, columns))
    reference[:, 0] = np.tile([1, -1], 100) * (1 + 1e-12 * np.arange(200))
    result = jg.mode_shift(np.zeros((1, columns)), reference, k=17, tol=0, max_steps=1)
    assert result.points[0, 0] == pytest.approx(1 / 17)


@few_and_many
@pytest.mark.parametrize("kernel", ["gaussian", "flat", "sigmoid"])
def test_whole_weighted_shift_equals_brute_force(kernel, columns):
    points = blobs(403, columns)
    weights = np.random.default_rng(1).integers(0, 4, 403)
    bandwidth = columns**0.5 * (1.2 if kernel == "flat" else 0.4)
    options = {"kernel": kernel, "bandwidth": bandwidth, "weights": weights}
    result = jg.mode_shift(points, tol=1e-4, **options)
    expected = shift(points.astype(np.float64), exact_step(points, **options), 1e-4)
    # A move that rounds to the other side of `tol` is worth one more step of that length.
    np.testing.assert_allclose(result.points, expected.points, atol=2e-4)
    assert np.mean(result.steps == expected.steps) > 0.95


@few_and_many
def test_weights_enter_the_knn_average_but_not_the_choice(columns):
    points = blobs(403, columns)
    weights = np.random.default_rng(1).exponential(size=403) * (points[:, 0] > points[0, 0])
    assert_one_step(points, points, k=17, weights=weights)


@few_and_many
def test_a_function_of_u_is_a_kernel(columns):
    points = blobs(403, columns)
    assert_one_step(points, points, kernel=lambda u: 1 / (1 + u**4), bandwidth=2.0)


@few_and_many
@pytest.mark.parametrize("kind", HARD)
def test_knn_step_on_hard_data(kind, columns):
    rng = np.random.default_rng(HARD.index(kind))
    reference = hard_table(kind, 501, columns, rng)
    points = np.concatenate([reference[:300], reference[:100] + np.float32(0.5)])
    for k in [1, 17, 300]:
        assert_one_step(points, reference, k=k, rtol=1e-5)


@few_and_many
@pytest.mark.parametrize("kind", HARD)
def test_gaussian_step_on_hard_data(kind, columns):
    reference = hard_table(kind, 500, columns, np.random.default_rng(HARD.index(kind)))
    for bandwidth in [0.05, 0.4 * columns**0.5]:
        options = {"kernel": "gaussian", "bandwidth": bandwidth}
        result = jg.mode_shift(reference, tol=0, max_steps=1, **options)
        expected = exact_step(reference, **options)(reference.astype(np.float64))
        np.testing.assert_allclose(result.points, expected, rtol=2e-7, atol=1e-4 * bandwidth)


@pytest.mark.parametrize(("rows", "columns"), [(40_001, 2), (4_097, 5), (9_001, 33)])
def test_large_reference(rows, columns):
    """Enough rows for three levels of tree, a tree on five columns, or tiles to skip."""
    reference = blobs(rows, columns)
    assert_one_step(blobs(200, columns), reference, k=9, rtol=1e-5)


@pytest.mark.parametrize("kind", HARD)
def test_large_hard_reference_with_many_columns(kind):
    reference = hard_table(kind, 9_001, 33, np.random.default_rng(HARD.index(kind)))
    assert_one_step(reference[:200], reference, k=9, rtol=1e-5)


def test_skipped_tiles_hold_no_neighbour():
    """Clusters touch, and some are smaller than a window, so the bounds are all put to use."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(60, 33)) * rng.uniform(0.2, 6, (60, 1))
    reference = centres[rng.zipf(1.3, 9_001) % 60] + rng.normal(size=(9_001, 33))
    assert_one_step(reference[::9].astype(np.float32), reference.astype(np.float32), k=17)


@pytest.mark.parametrize("plain", [False, True], ids=["this device's", "a GPU's without Pallas"])
def test_the_shortlist_suffices_for_ordinary_data(plain):
    """A useless shortlist would not show in the results, which are mended, but only in the time."""
    search, _ = prepare(jnp.asarray(blobs(9_001, 33)), None, KnnKernel(np.int32(9)))
    brute_force, points = search.brute_force, jnp.asarray(search.brute_force.rows[:128])
    screen = centred(brute_force.rows, np.dtype(np.float32)) if plain else search.screen
    block = Position(points, jnp.zeros_like(points))
    candidates, rest, _ = jax.jit(type(screen).shortlist)(screen, brute_force, block)
    distances = cdist(points, brute_force.rows, "sqeuclidean")
    listed = np.sort(np.take_along_axis(distances, np.asarray(candidates), axis=1))
    ranked = np.sort(distances)
    np.testing.assert_array_equal(listed[:, :9], ranked[:, :9])
    assert np.all(rest > ranked[:, 20])
    assert np.all(rest < ranked[:, brute_force.keep] * 1.001)


@few_and_many
@pytest.mark.parametrize(("scale", "offset"), [(1, 1e4), (1e-6, 0), (1e-30, 0), (1e15, 0)])
def test_float32_far_or_tiny_finds_the_neighbours_of_float64(scale, offset, columns):
    points = blobs(500, columns) * np.float32(scale) + np.float32(offset)
    result = jg.mode_shift(points, k=17)
    expected = shift(points.astype(np.float64), exact_step(points, k=17), 1e-6 * scale)
    np.testing.assert_allclose(result.points, expected.points, rtol=1e-7, atol=1e-6 * scale)
    np.testing.assert_allclose(result.total_shift, expected.total_shift, atol=1e-4 * scale)


@few_and_many
def test_a_fill_value_leaves_the_other_rows_alone(columns):
    points = blobs(300, columns) / 1000
    filled = np.concatenate([points, np.full((1, columns), 3e38, np.float32)])
    result = jg.mode_shift(filled, k=17, tol=0, max_steps=3)
    assert result.points.dtype == np.float32
    expected = jg.mode_shift(points, k=17, tol=0, max_steps=3)
    np.testing.assert_allclose(result.points[:-1], expected.points, atol=1e-8)


def test_rows_tied_at_the_edge_share_the_weight_left():
    reference = jnp.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [5, 5, 5]])
    result = jg.mode_shift(reference[:1], reference, k=2, tol=0, max_steps=1)
    np.testing.assert_allclose(result.points, [[1 / 6] * 3], rtol=1e-6)
