"""What `mode_shift` promises beyond the arithmetic: defaults, stops, types and refusals."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial import cKDTree

import jaxgrad as jg
from jaxgrad.modes import shift

KERNELS = ["knn", "gaussian", "flat", "sigmoid"]


@pytest.fixture
def points():
    rng = np.random.default_rng(0)
    return (rng.normal(size=(400, 3)) + 8 * rng.integers(2, size=(400, 1))).astype(np.float32)


def column(values):
    """One column of interest, in a table as wide as the others so as to share their programs."""
    return np.pad(np.array(values, np.float32)[:, None], ((0, 0), (0, 2)))


def test_docstring_example():
    assert doctest.testmod(shift) == (0, 1)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("values", "modes"),
    [
        ([0, 0.1, 0.2, 10, 10.1, 10.2], [0.1] * 3 + [10.1] * 3),
        ([0] * 100 + [1] * 100, [0] * 100 + [1] * 100),
        ([7] * 50, [7] * 50),
        ([0] * 50, [0] * 50),
        ([3], [3]),
    ],
)
def test_defaults_find_the_plain_modes(values, modes, kernel):
    result = jg.mode_shift(column(values), kernel=kernel)
    np.testing.assert_allclose(result.points, column(modes), atol=2e-3)
    assert result.converged.all()


@pytest.mark.parametrize("kernel", ["gaussian", "sigmoid"])
def test_a_far_point_moves_toward_the_data(kernel, points):
    result = jg.mode_shift(column([-500]), points, kernel=kernel, bandwidth=1)
    assert np.abs(result.points).max() < 1


def test_an_empty_window_stays(points):
    result = jg.mode_shift(column([-50]), points, kernel="flat", bandwidth=1)
    assert result.points.tolist() == [[-50, 0, 0]]
    assert result.total_shift.tolist() == [0]
    assert result.converged.all()


@pytest.mark.parametrize("kernel", ["knn", "gaussian"])
def test_a_point_depends_only_on_itself_and_the_reference(kernel, points):
    whole = jg.mode_shift(points, kernel=kernel)
    part = jg.mode_shift(points[:7], points[::-1], kernel=kernel)
    np.testing.assert_allclose(part.points, whole.points[:7], atol=1e-5)
    np.testing.assert_array_equal(part.steps, whole.steps[:7])


def test_the_default_stop_follows_each_clump(points):
    tight = points * np.float32(1e-7)
    alone = jg.mode_shift(tight, k=20)
    beside = jg.mode_shift(np.concatenate([tight, points + 100]), k=20)
    np.testing.assert_allclose(beside.points[:400], alone.points, atol=1e-12)


def test_unfinished_points_are_reported(points):
    with pytest.warns(jg.ConvergenceWarning, match="still moving after 3 steps") as caught:
        result = jg.mode_shift(points, max_steps=3)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(result.converged, jg.mode_shift(points).steps <= 3)
    assert result.steps.max() == 3


def test_knn_comes_to_rest_with_no_tolerance(points):
    assert jg.mode_shift(points, tol=0).converged.all()


def test_trace_holds_the_start_and_every_step(points):
    many = np.concatenate([points + 0.01 * i for i in range(4)] + [points[:1]] * 3)
    result = jg.mode_shift(many, points, trace=True)
    assert result.trace.shape == (result.steps.max() + 1, *many.shape)
    np.testing.assert_array_equal(result.trace[0], many)
    np.testing.assert_array_equal(result.trace[-1], jg.mode_shift(many, points).points)
    lengths = np.linalg.norm(np.diff(result.trace, axis=0), axis=2).sum(axis=0)
    np.testing.assert_allclose(lengths, result.total_shift, atol=1e-4)


def test_progress_counts_the_points_at_rest(points, capsys):
    jg.mode_shift(points)
    assert not capsys.readouterr().err
    jg.mode_shift(points, progress=True)
    assert "400/400" in capsys.readouterr().err


def test_the_result_has_the_type_of_the_input(points):
    expected = jg.mode_shift(points)
    assert type(expected.points) is np.ndarray
    assert expected.points.dtype == np.float32
    on_device = jg.mode_shift(jnp.asarray(points))
    assert on_device.points.devices() == on_device.total_shift.devices() == {jax.devices()[0]}
    np.testing.assert_array_equal(on_device.points, expected.points)
    assert jg.mode_shift(points, points.astype(np.float64)).points.dtype == np.float32
    assert jg.mode_shift([[0, 0, 0], [1, 1, 1]], k=2).points == [[0.5] * 3] * 2


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_comes_back_as_a_frame(library, points):
    frame = pytest.importorskip(library).DataFrame(dict(zip("xyz", points.T, strict=True)))[5:]
    result = jg.mode_shift(frame).points
    assert type(result) is type(frame)
    assert list(result.columns) == ["x", "y", "z"]
    assert list(getattr(result, "index", [])) == list(getattr(frame, "index", []))
    np.testing.assert_array_equal(result, jg.mode_shift(points[5:]).points)
    with pytest.raises(ValueError, match="same order"):
        jg.mode_shift(frame, frame[["y", "x", "z"]])


def test_any_layout_is_read_and_never_written(points):
    strided = np.asfortranarray(np.repeat(points, 2, axis=0))[::2]
    strided.flags.writeable = False
    np.testing.assert_array_equal(jg.mode_shift(strided).points, jg.mode_shift(points).points)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("columns", [3, 21])
def test_float32_stays_float32_under_x64(points, columns):
    result = jg.mode_shift(jnp.tile(points, columns // 3))
    assert result.points.dtype == result.total_shift.dtype == np.float32


def test_new_options_and_a_similar_size_compile_nothing(points, compiled):
    jg.mode_shift(points)
    compiled.clear()
    jg.mode_shift(points[:377] * 3, k=31, tol=0.01, max_steps=99)
    # A GPU compiles its padding for each exact size, but never the loop.
    on_cpu = jax.default_backend() == "cpu"
    assert [name for name in compiled if on_cpu or "advance" in name] == []


def test_a_kernel_function_is_compiled_once_and_never_stale(points, compiled):
    power = [4.0]

    def run():
        return jg.mode_shift(points, kernel=lambda u: 1 / (1 + u ** power[0]), bandwidth=1).points

    first = run()
    compiled.clear()
    np.testing.assert_array_equal(run(), first)
    assert compiled == []
    power[0] = 6.0
    assert np.abs(run() - first).max() > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 401}, "k is 401, but there are only 400"),
        ({"k": 0}, "k is 0"),
        ({"k": 2.5}, "k is 2.5"),
        ({"kernel": "gaussian", "bandwidth": 0}, "bandwidth is 0"),
        ({"kernel": "flat", "bandwidth": float("nan")}, "bandwidth is nan"),
        ({"bandwidth": 1}, "bandwidth does not apply"),
        ({"kernel": "flat", "k": 5, "bandwidth": 1}, "only one"),
        ({"kernel": "cubic"}, "kernel is 'cubic'"),
        ({"kernel": lambda u: np.exp(-u)}, "kernel cannot be traced"),
        ({"kernel": lambda u: u.sum()}, "shaped like its argument"),
        ({"kernel": lambda u: 1 - u, "bandwidth": 1}, "negative, NaN or infinite"),
        ({"kernel": lambda u: 1 / u, "bandwidth": 1}, "negative, NaN or infinite"),
        ({"metric": "taxicab"}, "metric is 'taxicab'"),
        ({"tol": -1}, "tol is -1"),
        ({"max_steps": 0}, "max_steps is 0"),
        ({"weights": np.ones(3)}, "each of the 400 reference rows"),
        ({"weights": np.arange(400) - 1}, r"weights is negative \(row 0\)"),
        ({"weights": np.zeros(400)}, "weights is 0 for every row"),
        ({"reference": np.ones((5, 2))}, "3 columns and reference has 2"),
        ({"reference": [[0, np.inf, 0]]}, "reference has NaN or inf in column 1"),
        ({"points": [[0, 0], [0, np.nan]]}, r"points has NaN or inf in column 1 \(row 1\)"),
        ({"points": [["a", "b"]]}, "points has a value that is not a number"),
        ({"points": [1.0, 2.0]}, "reshape"),
        ({"points": np.ones((0, 3))}, "points has 0 row"),
    ],
)
def test_bad_input_is_refused(options, message, points):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.mode_shift(**{"points": points} | options)


def test_tracing_is_refused(points):
    with pytest.raises(TypeError, match="outside jax"):
        jax.jit(jg.mode_shift)(points)


def test_a_kernel_sees_a_table_that_changed_in_place():
    X = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32)
    table = np.array([1, 0.5, 0.0])

    def shift(table):
        def kernel(u):
            return jnp.interp(u, np.arange(3.0), table)

        return jg.mode_shift(X, kernel=kernel, bandwidth=0.5, max_steps=3, tol=0).points

    before = shift(table)
    table[1] = 0
    assert np.abs(shift(table) - before).max() > 0.1
    np.testing.assert_array_equal(shift(table), shift(table.copy()))


def test_rows_of_no_weight_do_not_set_the_bandwidth():
    rng = np.random.default_rng(0)
    X, far = rng.normal(size=(200, 2)), 50 + 1e-4 * rng.normal(size=(300, 2))
    weighted = jg.mode_shift(
        X, np.vstack([X, far]), kernel="gaussian", weights=np.arange(500) < 200
    )
    np.testing.assert_allclose(
        weighted.points, jg.mode_shift(X, kernel="gaussian").points, atol=1e-2
    )


def test_an_outlier_does_not_set_the_bandwidth_of_repeated_rows():
    X = np.array([0.0] * 100 + [1.0] * 100 + [50.0])[:, None]
    ends = jg.mode_shift(X, kernel="gaussian").points
    np.testing.assert_allclose(ends, X, atol=1e-2)


def test_a_fill_value_that_would_erase_distances_and_a_traced_bandwidth_are_refused():
    with pytest.raises(ValueError, match="fill values"):
        jg.mode_shift([[0.0], [1.0], [1e300]])
    with pytest.raises(TypeError, match="bandwidth is"):
        jax.grad(lambda h: jg.mode_shift(np.eye(3), kernel="flat", bandwidth=h).points.sum())(1.0)


def test_arrow_tables_are_matched_by_the_names_of_their_columns():
    reference = pa.table({"a": [0.0, 1, 2, 9], "b": [0.0, 0, 0, 0]})
    assert jg.mode_shift(reference[:1], reference, k=3).points["a"].to_pylist() == [1]
    with pytest.raises(ValueError, match=r"points has columns \['b', 'a'\]"):
        jg.mode_shift(reference.select(["b", "a"]), reference)


def test_a_shift_prints_as_a_short_table():
    assert repr(jg.mode_shift([[0.0], [1.0], [5.0]], k=3)).splitlines() == [
        "Shift of 3 points, 3 at rest",
        "                   least    median      most",
        "  total_shift          1         2         3",
        "  steps                2         2         2",
    ]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "mixed"])
def test_an_amount_whose_square_would_overflow_is_refused(metric):
    with pytest.raises(ValueError, match=r"a value of size 1e\+300"):
        jg.mode_shift(pa.table({"a": [0.0, 1, 2, 1e300]}), metric=metric)


@pytest.mark.parametrize(("kernel", "share"), [("flat", 1), ("gaussian", 1), ("sigmoid", 0.5)])
def test_the_default_bandwidth_follows_the_kth_distance(points, kernel, share):
    kth = cKDTree(points).query(points, [12])[0]
    assert jg.ModeShift(kernel).fit(points).bandwidth_ == pytest.approx(share * np.median(kth))
