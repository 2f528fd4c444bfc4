"""What the plots draw, and what they refuse."""

import dataclasses
import sys
import warnings

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.contour import ContourSet
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import jaxgrad as jg
from jaxgrad.optimize.result import Trace
from jaxgrad.runtime import backend

pytestmark = pytest.mark.usefixtures("quick_compiler")

AWKWARD = ["$5 - $10", "_a", "<b>", r"$\nonsense$"]


@pytest.fixture(autouse=True)
def _off_screen(monkeypatch):
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("A plot called show."))
    yield
    plt.close("all")


def parabola(x):
    return x**2 + x + 1


def descend(fun, x0, rate, solver=jg.minimize, **options):
    with warnings.catch_warnings(action="ignore", category=jg.ConvergenceWarning):
        options = {"max_steps": 40, "tol": 0, "trace": True} | options
        return solver(fun, x0, method="gd", learning_rate=rate, **options)


def run_through(xs, values, **fields):
    """Return the result of a run that took these steps, without compiling one."""
    x, values = jax.tree.map(lambda leaf: leaf[-1], xs), np.asarray(values)
    steps, trace = np.int32(len(values) - 1), Trace(xs, values, xs)
    status = np.int32(jg.Status.CONVERGED)
    result = jg.Result(x, values[-1], x, steps, steps, status, None, None, trace, {"gd": ()})
    return dataclasses.replace(result, **fields)


def shift_to(ends, trace=None):
    ones = np.ones(len(ends))
    return jg.Shift(ends, ones, ones.astype(int), ones > 0, trace)


def drawn(ax, kind):
    return [each for each in ax.collections if isinstance(each, kind)]


def dots(ax):
    return [np.asarray(each.get_offsets()) for each in drawn(ax, PathCollection)]


def strokes(ax):
    return [each.get_segments() for each in drawn(ax, LineCollection)]


def vertices(contours):
    return np.vstack([path.vertices for path in contours.get_paths()])


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def assert_literal(ax, *texts):
    ax.figure.canvas.draw()
    assert not any(text.get_parse_math() for text in texts)


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ImportError, match=r"jaxgrad\[plot\]"):
        jg.plot.shift(shift_to([[0, 1]]), [[0, 1]])


def test_convergence_draws_each_value_on_the_given_axes():
    result, (_, ax) = descend(parabola, 3.0, 0.1), plt.subplots()
    assert jg.plot.convergence(result, ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), np.c_[:41, result.trace.value])
    assert (ax.get_legend(), len(plt.get_fignums())) == (None, 1)


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([3, 2, 1], "linear"),
        ([0, 0], "linear"),
        ([5, 1e-9, -3], "linear"),
        ([1, 1e-9, 0], "log"),
        ([-1, -1e-9], "symlog"),
        ([1, -1e9, -1e300, -np.inf, np.nan], "symlog"),
    ],
)
def test_convergence_picks_a_scale_that_hides_no_value(values, scale):
    ax = jg.plot.convergence(run_through(np.zeros(len(values)), values))
    ax.figure.draw_without_rendering()
    assert ax.get_yscale() == scale


def test_a_long_history_is_thinned_and_keeps_its_ends():
    values = np.linspace(2, 1, 1_000_000)
    steps, shown = jg.plot.convergence(run_through(values, values)).lines[0].get_data()
    assert len(steps) <= 3000
    assert [*steps[:3], steps[-1]] == [0, 1, 2, 999_999]
    np.testing.assert_array_equal(shown, values[steps])


def test_the_names_of_runs_stay_text_and_add_up_over_calls():
    run = run_through(np.zeros(2), [2.0, 1.0])
    ax = jg.plot.convergence(dict.fromkeys(AWKWARD[:2], run))
    jg.plot.convergence(dict.fromkeys(AWKWARD[2:], run), ax=ax)
    assert legend(ax) == AWKWARD
    assert_literal(ax, *ax.get_legend().get_texts())


def test_descent_draws_the_path_on_the_curve():
    result = descend(parabola, 3.0, 0.1)
    ax = jg.plot.descent(parabola, result)
    (x, curve), path = ax.lines[0].get_data(), ax.lines[1].get_xydata()
    np.testing.assert_allclose(curve, parabola(x), rtol=1e-5)
    np.testing.assert_allclose(path, np.c_[result.trace.x, result.trace.value], rtol=1e-5)
    np.testing.assert_array_equal(np.vstack(dots(ax)), path[[0, -1]])
    assert x[0] < -0.5 < 3 < x[-1]


def test_the_padding_of_a_jitted_trace_is_not_drawn():
    result = jax.jit(lambda x0: descend(parabola, x0, 0.4, tol=1e-3))(3.0)
    assert np.isnan(result.trace.value[-1])
    for ax in (jg.plot.convergence(result), jg.plot.descent(parabola, result)):
        assert np.isfinite(ax.lines[-1].get_ydata()).tolist() == [True] * (int(result.steps) + 1)


@pytest.mark.parametrize("rate", [1.1, 1e4])
def test_a_diverging_run_is_framed_by_its_first_steps_and_has_no_end(rate):
    result = descend(parabola, 3.0, rate)
    ax = jg.plot.descent(parabola, result)
    ax.figure.draw_without_rendering()
    low, high = ax.get_xlim()
    assert result.status == jg.Status.DIVERGED
    assert low < result.trace.x[1] < 3 < high < low + 7 * (7 * rate)
    assert len(dots(ax)) == 1


def test_contours_are_those_of_a_maximised_function_of_a_pytree_with_args_and_aux():
    def hill(p, top):
        return -((p["$a$"] - top) ** 2) - 3 * p["b"][0] ** 2, {"unused": top}

    start = {"$a$": 0.0, "b": [1.0]}
    result = descend(hill, start, 0.1, jg.maximize, args=(2.0,), has_aux=True)
    ax = jg.plot.descent(hill, result, args=(2.0,))
    path = np.c_[result.trace.x["$a$"], result.trace.x["b"]]
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), path)
    contours = drawn(ax, ContourSet)[1]
    a, b = contours.get_paths()[8].vertices.T
    np.testing.assert_allclose(-((a - 2) ** 2) - 3 * b**2, contours.levels[8], rtol=1e-2)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("$a$", "b[0]")
    assert_literal(ax, ax.xaxis.label)


@pytest.mark.parametrize(
    ("fun", "value", "curve", "label"),
    [
        (lambda x: x - 1, lambda x: (x - 1) ** 2, lambda x: x - 1, "residual"),
        (lambda x: (x, x - 2), *[lambda x: x**2 + (x - 2) ** 2] * 2, "sum of squares"),
        (*[lambda x: (x - 1) ** 2] * 3, "value"),
    ],
)
def test_residuals_are_told_from_values(fun, value, curve, label):
    xs = np.float32([4, 2, 1])
    ax = jg.plot.descent(fun, run_through(xs, value(xs)))
    x, heights = ax.lines[0].get_data()
    np.testing.assert_allclose(heights, curve(x), atol=1e-5)
    assert ax.get_ylabel() == label


@pytest.mark.parametrize(("power", "label"), [(1, "mean value"), (2, "mean sum of squares")])
def test_the_curve_of_much_data_is_the_mean_over_a_sample(power, label):
    data, xs = np.linspace(0, 2, 20_000, dtype=np.float32), np.float32([4, 2, 1])
    # The values of a minibatch run are its batches', and say nothing of the function.
    result = run_through(xs, np.float32([20, 0, 5]), value=np.mean(abs(1 - data) ** power))
    ax = jg.plot.descent(lambda x, row: jnp.abs(x - row), result, data=data)
    x, heights = (each[::40] for each in ax.lines[0].get_data())
    np.testing.assert_allclose(heights, np.mean(abs(x[:, None] - data) ** power, 1), rtol=1e-3)
    assert ax.get_ylabel() == f"{label}\n10,000 of 20,000 rows"


def test_a_list_of_roots_is_starred_on_the_zero_line():
    def quadratic(x):
        return 3 + 14 * x - 5 * x**2

    roots = [run_through(xs, quadratic(xs) ** 2) for xs in np.float32([[-2, -0.2], [4, 3]])]
    ax = jg.plot.descent(quadratic, roots)
    np.testing.assert_allclose(np.vstack(dots(ax)[1::2]), [[-0.2, 0], [3, 0]], atol=1e-4)
    assert (legend(ax), ax.get_ylabel()) == (["run 0", "run 1"], "residual")


def test_a_float64_run_is_drawn_in_float64():
    xs = 1e9 + np.array([3.0, 1.0, 0.0])
    ax = jg.plot.descent(lambda x: (x - 1e9) ** 2, run_through(xs, (xs - 1e9) ** 2))
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [9, 1, 0])


def test_a_run_that_never_moved_on_a_plateau_is_a_point_in_a_frame():
    ax = jg.plot.descent(lambda x: 0 * x.sum(), run_through(np.float32([[0, 5]]), np.float32([0])))
    assert (ax.get_xlim(), ax.get_ylim()) == ((-0.2, 0.2), (4, 6))
    np.testing.assert_array_equal(np.vstack(dots(ax)), [[0, 5], [0, 5]])


def test_a_run_that_cannot_be_drawn_is_refused_with_the_cure():
    good = descend(parabola, 3.0, 0.1)
    for result, cure in [
        (dataclasses.replace(good, trace=None), "no trace. Pass trace=True"),
        (jax.tree.map(lambda leaf: np.stack([leaf] * 3), good), "batch of 3 runs. Pick one"),
        ([], "is empty"),
        (jg.LogisticRegression(), "Pass the Result of a solver"),
    ]:
        for draw in (jg.plot.convergence, lambda run: jg.plot.descent(parabola, run)):
            with pytest.raises((TypeError, ValueError), match=cure):
                draw(result)
    for result, cure in [
        (run_through(np.zeros((2, 3)), [1.0, 0.0]), "3 numbers.* Use convergence"),
        (dataclasses.replace(good, trace=Trace(None, good.trace.value, None)), "values only"),
        (dataclasses.replace(good, value=good.value + 1), "Pass the fun, args and data"),
        ([good, run_through(np.zeros((1, 2)), [0.0])], "differ in shape"),
    ]:
        with pytest.raises(ValueError, match=cure):
            jg.plot.descent(parabola, result)
    assert not plt.get_fignums()


def test_trails_follow_the_trace_of_a_shift():
    points = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
    shift = jg.mode_shift(points, k=10, trace=True)
    ax = jg.plot.shift(shift, points)
    np.testing.assert_array_equal(strokes(ax)[0], shift.trace.swapaxes(0, 1))
    np.testing.assert_array_equal(dots(ax), [points, shift.points])
    colours = drawn(ax, PathCollection)[0].get_facecolors()
    assert len(np.unique(colours, axis=0)) <= len(np.unique(shift.points, axis=0))


@pytest.mark.parametrize("kind", [np.array, jnp.array, list, pd.DataFrame])
def test_without_a_trace_trails_are_straight(kind):
    starts, ends = [[0.0, 1.0], [2.0, 3.0]], [[1.0, 2.0]] * 2
    ax = jg.plot.shift(shift_to(kind(ends)), kind(starts))
    np.testing.assert_array_equal(strokes(ax)[0], np.stack([starts, ends], axis=1))


def test_points_on_a_line_fall_from_start_to_end():
    ax = jg.plot.shift(shift_to([[1.0], [1.0]]), [[0.0], [2.0]])
    np.testing.assert_array_equal(strokes(ax)[0], [[[0, 1], [1, 0]], [[2, 1], [1, 0]]])


@pytest.mark.parametrize("library", [pd, pl])
def test_three_columns_are_drawn_in_three_dimensions_under_their_names(library):
    frame = library.DataFrame({name: [0.0, 10.0**j] for j, name in enumerate(AWKWARD[:3])})
    ax = jg.plot.shift(shift_to(frame), frame)
    labels = [axis.label for axis in (ax.xaxis, ax.yaxis, ax.zaxis)]
    assert [label.get_text() for label in labels] == AWKWARD[:3]
    assert 100 <= ax.get_zlim()[1] < 120
    assert_literal(ax, *labels)


def test_a_million_points_are_sampled_with_their_own_ends():
    points = np.arange(2_000_000.0).reshape(-1, 2)
    ax = jg.plot.shift(shift_to(points + 0.5), points)
    starts, ends = dots(ax)
    np.testing.assert_array_equal(ends, starts + 0.5)
    assert starts.max() > 0.99 * points.max()
    assert ax.get_legend().get_title().get_text() == "1,500 of 1,000,000 points"


@pytest.mark.parametrize("series", [np.eye(2, 5), [np.ones(2), np.arange(7.0)], [[1.0], [2, 3]]])
def test_series_are_drawn_before_and_after_at_their_own_lengths(series):
    ends = [np.add(each, 1) for each in series]
    for lines, values in zip(
        strokes(jg.plot.shift(shift_to(ends), series)), (series, ends), strict=True
    ):
        assert [line.tolist() for line in lines] == [np.c_[: len(v), v].tolist() for v in values]


def test_each_channel_has_a_lane_of_its_own():
    series = np.linspace(0, 1, 10).reshape(2, 5, 1) * [1, 1000]
    ax = jg.plot.shift(shift_to(series), series)
    lines = np.array(strokes(ax)[1])[..., 1]
    np.testing.assert_allclose(lines[0::2] - 1, lines[1::2])
    assert np.abs(lines[0::2]).max() < 0.5
    assert ax.get_yticklabels()[1].get_text() == "channel 1\n0 to 1e+03"


def test_a_wide_frame_names_its_columns_along_the_axis():
    frame = pd.DataFrame(np.eye(4), columns=AWKWARD)
    ax = jg.plot.shift(shift_to(frame), frame)
    assert_literal(ax, *ax.get_xticklabels())
    assert [label.get_text() for label in ax.get_xticklabels()] == AWKWARD


def test_a_shift_that_cannot_be_drawn_is_refused_with_the_cure():
    flat, text = np.eye(2), pd.DataFrame({"age": [1, 2], "town": ["Ayr", "Ely"]})
    for shift, points, cure in [
        (flat, flat, "Pass what mode_shift returned"),
        (shift_to(flat), flat[:1], "the 2 entries of shift"),
        (shift_to(flat), np.eye(2, 3), r"shape \(3,\) where shift has \(2,\)"),
        (shift_to(np.zeros((2, 4, 4, 3))), np.zeros((2, 4, 4, 3)), "up to 12 channels"),
        (shift_to(text), text, "column 'town'"),
        (shift_to(["cat", "cot"]), ["cat", "cot"], "text or objects"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cure):
            jg.plot.shift(shift, points)
    assert not plt.get_fignums()
    with pytest.raises(ValueError, match="projection='3d'"):
        jg.plot.shift(shift_to(np.eye(3)), np.eye(3), ax=plt.subplot())
    with pytest.raises(TypeError, match="Pass one matplotlib Axes"):
        jg.plot.shift(shift_to(flat), flat, ax=plt.figure())


@pytest.fixture(scope="module")
def irises():
    X, species = load_iris(return_X_y=True)
    X, y = pd.DataFrame(X[:, 2:], columns=AWKWARD[::3]), np.array(AWKWARD)[species]
    return jg.LogisticRegression().fit(X, y), X, y


def test_convergence_draws_the_log_likelihoods_of_a_model(irises):
    ax = jg.plot.convergence(irises[0])
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), irises[0].log_likelihoods_)
    assert ax.get_ylabel() == "mean log-likelihood"


@pytest.mark.parametrize("library", [pd, pl])
def test_boundaries_lie_where_the_two_likeliest_classes_tie(irises, library):
    model, X, y = irises
    ax = jg.plot.decision_boundary(model, library.DataFrame(X.to_dict("list")), library.Series(y))
    lines = np.vstack([vertices(each) for each in drawn(ax, ContourSet)])
    chances = model.predict_proba(lines)
    np.testing.assert_allclose(*np.sort(chances)[:, 1:].T, atol=1e-6)
    assert set(chances.argmin(axis=1)) == {0, 1}
    assert legend(ax) == list(model.classes_)
    for label, shown in zip(model.classes_, dots(ax), strict=True):
        np.testing.assert_array_equal(shown, X[y == label])
    assert [ax.get_xlabel(), ax.get_ylabel()] == list(X.columns)
    assert_literal(ax, ax.xaxis.label, ax.yaxis.label, *ax.get_legend().get_texts())
    # The corner of the smallest petals has the colour of their dots.
    corner = ax.images[0].get_array()[0, 0, :3]
    np.testing.assert_allclose(corner, drawn(ax, PathCollection)[0].get_facecolor()[0, :3])


def test_a_million_rows_are_sampled_and_a_rare_class_is_kept():
    X = np.random.default_rng(0).normal(size=(1_000_000, 2))
    model = LogisticRegression().fit(X[:100], X[:100, 0] > 0)
    ax = jg.plot.decision_boundary(model, X, np.arange(len(X)) == 777_777)
    common, rare = dots(ax)
    assert 3000 <= len(common) <= 3010
    np.testing.assert_array_equal(rare, X[[777_777]])
    assert legend(ax) == ["False", "True"]
    assert ax.get_legend().get_title().get_text() == f"{len(common) + 1:,} of 1,000,000 rows"
    (line,) = drawn(ax, ContourSet)
    np.testing.assert_allclose(model.decision_function(vertices(line)), 0, atol=1e-9)


def test_a_boundary_that_cannot_be_drawn_is_refused_with_the_cure(irises):
    model, X, y = irises
    for arguments, cure in [
        ((jg.LogisticRegression(), X, y), "after its fit"),
        ((model, X.assign(third=1), y), r"shape \(150, 3\).* two columns"),
        ((model, X.astype({X.columns[0]: "category"}), y), "text or categories in column"),
        ((model, X.mask(X > 6.8), y), "NaN or inf in column .*row 118"),
        ((model, X, y[1:]), "one entry for each row"),
        ((model, X, np.where(y == "_a", "other", y)), "such as 'other'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cure):
            jg.plot.decision_boundary(*arguments)
    assert not plt.get_fignums()


def test_descent_streams_rows_that_the_device_cannot_hold(monkeypatch, tmp_path):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(3, size=20_000))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    monkeypatch.setattr(backend, "resident_bytes", lambda: 0)
    monkeypatch.setattr(backend, "_CPU", backend._CPU._replace(slab_bytes=1 << 14))

    def loss(x, row):
        return (x - row) ** 2

    result = jg.minimize(loss, 0.0, data=rows, trace=True, tol=1e-4)
    x, y = jg.plot.descent(loss, result, data=rows).lines[0].get_data()
    np.testing.assert_allclose(y, (x - 3) ** 2 + 1, rtol=0.05)


def scatters(ax):
    return [each.get_offsets().data for each in ax.collections]


def test_clusters_are_drawn_with_their_noise_and_centres():
    X = np.random.default_rng(0).normal(size=(300, 2)) + 10 * (np.arange(300)[:, None] % 3 == 0)
    frame = pd.DataFrame(np.vstack([X, [99, 0]]), columns=AWKWARD[:2])
    model = jg.ModeShift(noise=True).fit(frame)
    ax = jg.plot.clusters(model, frame)
    expected = [*(frame[model.labels_ == label] for label in (-1, 0, 1)), model.cluster_centers_]
    for drawn, rows in zip(scatters(ax), expected, strict=True):
        np.testing.assert_array_equal(drawn, rows)
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == ["noise", "cluster 0", "cluster 1", "centre"]
    assert [ax.get_xlabel(), ax.get_ylabel()] == AWKWARD[:2]


def test_clusters_are_drawn_without_the_empty_rows_of_the_fit():
    X = np.random.default_rng(0).normal(size=(60, 2))
    blank = np.insert(X, 7, np.nan, axis=0)
    np.testing.assert_array_equal(
        scatters(jg.plot.clusters(jg.ModeShift().fit(blank), blank))[0], X
    )


def test_directions_in_a_plane_are_drawn_on_the_circle_of_their_centres():
    X = np.random.default_rng(0).normal(500, 50, (60, 2))
    drawn = scatters(jg.plot.clusters(jg.ModeShift(metric="cosine").fit(X), X))
    np.testing.assert_allclose(np.linalg.norm(np.vstack(drawn), axis=1), 1)


@pytest.mark.parametrize("longitude", [-40, 180])
def test_places_are_drawn_in_degrees_with_longitude_across(longitude):
    degrees = np.random.default_rng(0).normal([50, longitude], 1, (100, 2))
    places = np.radians((degrees + 180) % 360 - 180)
    model = jg.ModeShift(metric="haversine").fit(places)
    ax = jg.plot.clusters(model.set_params(metric="euclidean"), places)
    np.testing.assert_allclose(scatters(ax)[0], degrees[:, ::-1])


@pytest.mark.parametrize("columns", [1, 20])
def test_clusters_in_other_widths_lie_apart_across(columns):
    X = np.random.default_rng(0).normal(size=(200, columns)) + 20 * (np.arange(200)[:, None] % 2)
    model = jg.ModeShift().fit(X)
    first, second, centres = scatters(jg.plot.clusters(model, X))
    assert abs(first[:, 0].mean() - second[:, 0].mean()) == pytest.approx(20 * columns**0.5, 0.05)
    np.testing.assert_allclose(centres[:, 0], [first[:, 0].mean(), second[:, 0].mean()], atol=1.5)
    with pytest.raises(TypeError, match="Pass a fitted"):
        jg.plot.clusters(model.labels_, X)


def test_path_draws_every_coefficient_and_names_the_largest():
    X, y = load_iris(return_X_y=True)
    cv = jg.LogisticRegressionCV(4, 2).fit(pd.DataFrame(X, columns=AWKWARD), y)
    ax = jg.plot.path(cv)
    ax.figure.canvas.draw()
    *curves, chosen = ax.lines
    drawn = sorted(tuple(line.get_ydata()) for line in curves)
    assert drawn == sorted(map(tuple, cv.coef_path_.reshape(4, -1).T))
    assert (chosen.get_xdata()[0], ax.get_xscale()) == (cv.alpha_, "log")
    label, column = divmod(np.abs(cv.coef_).argmax(), 4)
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert len(names) == 11
    assert f"{label}: {AWKWARD[column]}" in names
    with pytest.raises(TypeError, match="Pass a LogisticRegressionCV"):
        jg.plot.path(jg.LogisticRegression().fit(X, y))
