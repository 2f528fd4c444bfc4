"""What each metric accepts, what it gives back, and what it refuses."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import adjusted_rand_score

import jaxgrad as jg
from jaxgrad.metrics import DTW, Metric, Mixed

pytestmark = pytest.mark.usefixtures("quick_compiler")

LIBRARIES = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


@pytest.fixture
def people():
    rng, group = np.random.default_rng(0), np.arange(60) % 2
    return {
        "height": (rng.normal(150, 3, 60) + 30 * group).astype(np.float32),
        "town": [["Ayr", "Bath"][each] if i != 4 else None for i, each in enumerate(group)],
        "income": rng.integers(900, 1100, 60) + 2000 * group,
        "owner": (group == 1) != (np.arange(60) == 7),
    }


def test_places_across_the_date_line_share_a_mode():
    places = np.radians([[10, 179], [10, -179], [-10, 179], [-10, -179]])
    ends = np.degrees(jg.mode_shift(places, k=4, metric="haversine").points)
    np.testing.assert_allclose(np.abs(ends), [[0, 180]] * 4, atol=1e-9)
    assert jg.ModeShift(k=4, metric="haversine").fit(places).n_clusters_ == 1


def test_longitudes_up_to_a_full_turn_stay_so():
    ends = jg.mode_shift([[0, 4.0], [0, 4.2]], k=2, metric="haversine").points
    np.testing.assert_allclose(ends, [[0, 4.1]] * 2, atol=1e-12)


def test_cosine_sees_only_directions():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 3))
    ends = jg.mode_shift(X, metric="cosine").points
    stretched = jg.mode_shift(X * 10.0 ** rng.integers(-200, 200, (100, 1)), metric="cosine")
    np.testing.assert_allclose(stretched.points, ends, atol=1e-12)
    opposed = jg.mode_shift([[1.0, 0, 0], [-1, 0, 0]], k=2, metric="cosine")
    assert opposed.points == [[1, 0, 0], [-1, 0, 0]]


def test_a_tight_float32_cluster_of_directions_comes_to_rest():
    X = (1 + 1e-4 * np.random.default_rng(0).normal(size=(300, 3))).astype(np.float32)
    assert jg.mode_shift(X, metric="cosine").steps.max() < 50


@pytest.mark.parametrize("metric", ["manhattan", "haversine", "hamming", "dtw"])
def test_an_empty_window_stays(metric):
    reference, point = np.array([[0, 0], [0, 0.125]]), np.array([[1, 1.5]])
    result = jg.mode_shift(point, reference, kernel="flat", bandwidth=0.2, metric=metric)
    np.testing.assert_array_equal(result.points, point)
    assert result.total_shift == 0


@pytest.mark.parametrize("kernel", ["knn", "gaussian", "flat"])
@pytest.mark.parametrize("metric", ["manhattan", "hamming", "dtw", lambda a, b: abs(a - b).sum()])
@pytest.mark.parametrize("labels", [[0] * 30 + [1] * 30, [0] * 30, [0]])
def test_copies_are_their_own_modes(labels, metric, kernel):
    X = np.array(labels, float)[:, None]
    model = jg.ModeShift(kernel, metric=metric).fit(X)
    assert model.labels_.tolist() == labels
    assert model.total_shift_.max() < 1e-6


def test_a_tied_vote_keeps_the_own_value():
    rows = [["a", "x"], ["a", "y"], ["b", "x"], ["a", "y"]]
    assert jg.mode_shift([*rows, ["c", "z"]], rows, k=4, metric="hamming").points == [
        ["a", second] for second in "xyxyz"
    ]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32, str, object])
def test_hamming_keeps_the_type(dtype):
    X = np.array([[1, 0], [1, 1], [0, 0]]).astype(dtype)
    ends = jg.mode_shift(X, k=3, metric="hamming").points
    assert ends.dtype.kind == X.dtype.kind
    np.testing.assert_array_equal(ends, X[[0, 0, 0]])


def test_a_level_that_the_points_cannot_hold_is_not_cut_to_fit():
    wider = jg.mode_shift(np.array([[True]]), np.array([[300]]), metric="hamming")
    longer = jg.mode_shift(np.array([["a"]]), np.array([["abc"]]), metric="hamming")
    assert (wider.points.tolist(), longer.points.tolist()) == ([[300]], [["abc"]])


@LIBRARIES
def test_a_mixed_frame_keeps_its_columns(library, people):
    frame = library.DataFrame(people)[2:]
    ends = jg.mode_shift(frame, k=9, metric="mixed").points
    assert type(ends) is type(frame)
    assert list(getattr(ends, "index", [])) == list(getattr(frame, "index", []))
    for label in ("height", "town", "owner"):
        assert ends[label].dtype == frame[label].dtype
    assert list(ends["town"]) == ["Ayr", "Bath"] * 29
    assert list(ends["owner"]) == [False, True] * 29
    np.testing.assert_allclose(ends["income"], [1000, 3000] * 29, atol=100)


@LIBRARIES
def test_new_rows_take_levels_from_the_reference(library, people):
    def categorised(frame):
        if library is pd:
            return frame.astype({"town": "category"})
        return frame.with_columns(pl.col("town").cast(pl.Categorical))

    model = jg.ModeShift(metric="mixed").fit(categorised(library.DataFrame(people)))
    assert sorted(model.cluster_centers_["town"]) == ["Ayr", "Bath"]
    row = {"height": [181.0], "town": ["Cork"], "income": [3000], "owner": [True]}
    new = categorised(library.DataFrame(row))
    assert list(model.transform(new)["town"]) == ["Bath"]
    assert model.predict(new) == model.labels_[1]
    with pytest.raises(ValueError, match=r"'bath ' \(row 0\) in column 'town', which differs only"):
        model.predict(library.DataFrame(row | {"town": ["bath "]}))
    with pytest.raises(ValueError, match="same order"):
        model.predict(new[["town", "height", "income", "owner"]])


def test_every_form_of_a_table_gives_one_result(people):
    frame = pd.DataFrame(people)
    coded = frame.assign(town=frame["town"].factorize()[0])
    expected = jg.mode_shift(frame, metric="mixed").total_shift
    for table, metric in [
        (frame.convert_dtypes(), "mixed"),
        (frame.assign(income=frame["income"].map(" {} ".format)), "mixed"),
        (coded, Mixed(["town", "owner"])),
        (coded.to_numpy(float), Mixed([False, True, False, True])),
        (frame.to_numpy(object), "mixed"),
        (frame.to_numpy(object).tolist(), "mixed"),
    ]:
        np.testing.assert_allclose(jg.mode_shift(table, metric=metric).total_shift, expected)


def test_one_wild_cell_leaves_the_other_rows_their_clusters(people):
    frame = pd.DataFrame(people).drop(columns=["income", "owner"]).assign(town="Ayr")
    frame.loc[0, "height"] = 9999
    labels = jg.ModeShift(metric="mixed").fit_predict(frame)
    assert adjusted_rand_score(np.arange(1, 60) % 2, labels[1:]) == 1


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "haversine", "dtw"])
def test_the_precision_is_kept(metric):
    X = np.random.default_rng(0).uniform(0.1, 1.5, (40, 2)).astype(np.float32)
    for given, dtype in [
        (X, np.float32),
        (X.astype(np.float16), np.float16),
        (jnp.asarray(X), np.float32),
        (jnp.ones((5, 2), jnp.int32), np.float32),
        (np.ones((5, 2), np.int8), np.float64),
    ]:
        result = jg.mode_shift(given, metric=metric)
        assert (type(result.points), result.points.dtype) == (type(given), dtype)
        assert result.total_shift.dtype == np.promote_types(dtype, np.float32)
    for frame in [
        pd.DataFrame(X).astype("Float32"),
        pd.DataFrame(X).astype({1: float}),
        pl.DataFrame(X, schema={"a": pl.Float32, "b": pl.Float64}),
    ]:
        assert list(jg.mode_shift(frame, metric=metric).points.dtypes) == list(frame.dtypes)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_series_of_one_length_are_vectors(metric):
    X = np.random.default_rng(0).normal(size=(40, 2, 1))
    flat = jg.mode_shift(X.reshape(40, 2), metric=metric).points
    np.testing.assert_array_equal(jg.mode_shift(X, metric=metric).points, flat.reshape(X.shape))


def test_warping_finds_shapes_wherever_they_lie():
    rng, time = np.random.default_rng(0), np.arange(30)
    pulses = np.exp(-0.5 * (time - rng.uniform(4, 26, (40, 1))) ** 2)
    X = pulses * np.tile([[1], [-1]], (20, 1)) + rng.normal(0, 0.02, pulses.shape)
    model = jg.ModeShift(metric="dtw", n_clusters=2).fit(X)
    assert adjusted_rand_score(np.arange(40) % 2, model.labels_) == 1
    assert model.predict([[0, 0.6, 1, 0.6, 0], [0, -1, 0]]).tolist() == model.labels_[:2].tolist()


def test_objects_come_back_themselves_and_no_pair_is_measured_twice():
    sets, pairs = [{1, 2}, {1, 2, 3}, {2, 3}, {7}, {7, 8}, {8}], []

    def jaccard(a, b):
        pairs.append((id(a), id(b)))
        return 1 - len(a & b) / len(a | b)

    ends = jg.mode_shift(sets, k=3, metric=jaccard).points
    assert list(map(id, ends)) == [id(sets[1])] * 3 + [id(sets[4])] * 3
    assert len(pairs) == len(set(pairs))


def test_a_jax_distance_gets_integers_and_is_never_stale():
    X, values = np.array([[0], [1], [2]], np.int32), np.array([0.0, 1, 5])

    def distance(a, b):
        return jnp.abs(jnp.asarray(values)[a[0]] - jnp.asarray(values)[b[0]])

    assert jg.mode_shift(X, k=3, metric=distance).points.tolist() == [[1]] * 3
    values[1] = 9
    assert jg.mode_shift(X, k=3, metric=distance).points.tolist() == [[2]] * 3


def test_an_error_in_a_python_distance_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        jg.mode_shift([1, 0], metric=lambda a, b: a / b)


def gap(a, b):
    return jnp.abs(a - b).sum()


PAIRS = np.array([[0.0, 1], [1, 1], [1, 3]])


@pytest.mark.parametrize(
    ("points", "metric", "message"),
    [
        ([[48.9, 2.4]], "haversine", r"latitude of 48.9 \(row 0\).*np.radians"),
        ([[0.5, 100.0]], "haversine", "longitude of 100"),
        ([[0.5, 1, 1]], "haversine", "takes two"),
        ([[1, 1], [0, 0]], "cosine", r"zero in every column \(row 1\)"),
        ([[1, np.nan]], "manhattan", "NaN or inf in column 1"),
        ([[1, np.nan]], "hamming", "NaN or inf in column 1"),
        ([[1, 0], [1]], "hamming", "different lengths"),
        (np.linspace(0, 1, 50)[:, None], "hamming", "measurements in column 0"),
        (PAIRS, "mixed", r"Mixed\(categorical=mask\)"),
        (PAIRS, Mixed([1]), "True or False for each of the 2 columns"),
        (pd.DataFrame({"a": [1.0, None], "b": ["x", "y"]}), "mixed", "NaN or inf in column 'a'"),
        (pd.DataFrame({"a": ["1", "2", "?"]}), "mixed", "points has numbers written as text"),
        (pd.DataFrame({"a": ["x", "y"]}), Mixed([False]), "text in column 'a'"),
        (pd.DataFrame({"a": pd.to_datetime(["2020"])}), "mixed", "points has dates"),
        (pl.LazyFrame({"a": [1]}), "mixed", "collect"),
        (np.array([[1, np.nan]]), "dtw", "pass a list"),
        ([[1, 2], [1, np.inf, 3]], "dtw", r"NaN or inf in a series \(row 1\)"),
        ([np.ones((3, 2)), np.ones((3, 1))], "dtw", "1 and 2 channels"),
        ([[1.0], []], "dtw", r"points\[1\] has 0 row"),
        (np.ones((2, 2, 2, 2)), "dtw", "4 axes"),
        (np.ones((2, 20_000)), "dtw", "limit is 4 GiB.*window"),
        ([None] * 1_000_000, gap, "1,000,000 reference objects.*limit is 4 GiB"),
        ([], gap, "points is empty"),
        ("text", gap, "Pass a list"),
        (PAIRS, lambda a, b: a - b, r"metric returned an array of shape \(2,\)"),
        ([1, 2], lambda a, b: None, "metric returned a NoneType"),
        (PAIRS, lambda a, b: (a - b).sum(), "negative, NaN or infinite"),
        ([1, 2], lambda a, b: np.nan, "negative, NaN or infinite"),
        (PAIRS, Metric(gap, lambda rows, weights: rows.mean(axis=0)), "weight is 0"),
        (PAIRS, Metric(gap, lambda rows, weights: rows.mean()), "one point, shaped"),
        (PAIRS, DTW, "an instance of"),
    ],
)
def test_bad_input_is_refused(points, metric, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.mode_shift(points, metric=metric)


def test_bad_settings_are_refused_at_once():
    with pytest.raises(ValueError, match="window is -1"):
        DTW(window=-1)
    with pytest.raises(TypeError, match="distance is 'cosine'"):
        Metric("cosine")
    with pytest.raises(ValueError, match=r"k is 40,000.*limit is 4 GiB"):
        jg.ModeShift(k=40_000).fit(np.zeros((40_000, 1)))


def test_a_narrow_window_admits_long_series():
    X = np.sin(np.arange(12_000) / 50) + np.array([[0.0], [1e-4]])
    result = jg.mode_shift(X, k=2, metric=DTW(window=2))
    np.testing.assert_allclose(result.points, [X.mean(axis=0)] * 2, atol=1e-4)
