"""Which groups `ModeShift` parts, and what it does with copies, weights, noise and counts."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal
from sklearn.datasets import load_breast_cancer, load_digits, make_moons
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

import jaxgrad as jg
from bench import families
from jaxgrad.modes.search.indexes import ProductIndex
from tests.stored.test_format_1 import stored

pytestmark = pytest.mark.usefixtures("quick_compiler")
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])
TOWNS = np.array([[51.5, -0.1], [52.5, -1.9], [53.5, -2.2], [55.9, -3.2], [51.4, -2.6]])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def blobs(rng, rows=600, columns=2, count=3, gap=10):
    truth = np.arange(rows) % count
    X = rng.normal(size=(rows, columns))
    X[:, 0] += gap * truth
    return X, truth


def fixes(rng, rows=3000):
    """Places in five towns, a third of them on 25 spots."""
    towns = np.arange(rows) % 5
    places = TOWNS[towns] + rng.normal(0, 0.03, (rows, 2))
    places[: rows // 3] = places[np.arange(rows // 3) % 25]
    return np.radians(places), towns


@both_types
def test_copies_give_the_clusters_of_the_distinct_rows(rng, dtype):
    X = rng.normal(size=(100, 2)).astype(dtype)
    assert jg.ModeShift().fit(np.repeat(X, 5, 0)).n_clusters_ == 1
    X = blobs(rng, gap=4)[0].astype(dtype)
    for _ in range(5):
        drawn, copies = np.unique(rng.integers(len(X), size=len(X)), return_inverse=True)
        once = jg.ModeShift().fit_predict(X[drawn])
        assert adjusted_rand_score(once[copies], jg.ModeShift().fit_predict(X[drawn][copies])) == 1


def test_copies_of_objects_are_no_evidence_either(rng):
    numbers = [[each] for each in rng.normal(size=40).tolist() * 5]
    assert jg.ModeShift(metric=lambda a, b: abs(a[0] - b[0])).fit(numbers).n_clusters_ == 1


@both_types
def test_favourite_spots_make_no_clusters_and_another_continent_is_noise(rng, dtype):
    places, towns = fixes(rng)
    model = jg.ModeShift(metric="haversine").fit(places.astype(dtype))
    assert adjusted_rand_score(towns, model.labels_) == 1
    new = np.radians([[-33.9, 151.2], TOWNS[0]]).astype(dtype)
    assert model.predict(new).min() >= 0
    model.set_params(noise=True).fit(places.astype(dtype))
    assert model.n_clusters_ == 5
    assert model.predict(new).tolist() == [-1, np.median(model.labels_[towns == 0])]


def test_rounding_keeps_a_valley_that_only_the_counts_show(rng):
    truth = np.arange(3000) % 2
    ages = (rng.normal(30, 5, 3000) + 25 * truth).round()[:, None]
    labels = jg.ModeShift().fit_predict(ages)
    assert adjusted_rand_score(truth, labels) > 0.95
    assert (jg.ModeShift().fit_predict(ages.repeat(3, axis=0))[::3] == labels).all()


@both_types
@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize("far", [6, 15, 45])
def test_a_far_handful_is_a_cluster(rng, far, count, dtype):
    X, truth = blobs(rng, 10_000, count=2)
    X = np.vstack([X, rng.normal(1000, 1, (far, 2))]).astype(dtype)
    model = jg.ModeShift(n_clusters=count).fit(X)
    assert model.n_clusters_ == 3
    assert model.labels_[10_000:].tolist() == [2] * far
    assert adjusted_rand_score(truth, model.labels_[:10_000]) > 0.999


@both_types
@pytest.mark.parametrize("kernel", ["knn", "gaussian", "sigmoid"])
def test_three_blobs_in_fifty_columns_are_three_modes(rng, kernel, dtype):
    X, truth = blobs(rng, 300, 50)
    model = jg.ModeShift(kernel).fit(X.astype(dtype))
    assert adjusted_rand_score(truth, model.labels_) == 1
    np.testing.assert_allclose(np.sort(model.cluster_centers_[:, 0]), [0, 10, 20], atol=2)
    assert np.median(model.total_shift_) > 5


@both_types
@pytest.mark.parametrize(
    "prepare",
    [
        scale,
        pytest.param(np.asarray, marks=pytest.mark.xfail(reason="A dip within noise", strict=True)),
    ],
)
def test_breast_cancer_has_two_clusters(prepare, dtype):
    X, truth = load_breast_cancer(return_X_y=True)
    labels = jg.ModeShift().fit_predict(prepare(X).astype(dtype))
    assert labels.max() == 1
    assert truth[labels == 1].mean() < 0.05  # The smaller is malignant.


@pytest.mark.parametrize("columns", [2, 20])
@pytest.mark.parametrize("fill", [np.float32(1e37), np.float64(1e140)])
def test_a_fill_value_leaves_the_other_rows_their_clusters(rng, fill, columns):
    X, truth = blobs(rng, columns=columns, gap=15)
    X = X.astype(fill.dtype)
    X[0] = fill
    assert adjusted_rand_score(truth[1:], jg.ModeShift().fit_predict(X)[1:]) == 1


def test_digits_are_told_apart():
    X, truth = load_digits(return_X_y=True)
    assert adjusted_rand_score(truth, jg.ModeShift().fit_predict(X)) > 0.8


@pytest.mark.parametrize("family", ["thin", "thin_in_noise", "pens"])
def test_generated_shapes_are_found(family):
    draws = families.draws(family, 12, seed=7)
    scores = [
        adjusted_rand_score(y[y >= 0], jg.ModeShift().fit_predict(X)[y >= 0]) for X, y in draws
    ]
    assert np.mean(scores) > 0.8


@pytest.mark.parametrize(("rows", "levels"), [(300, 2), (300, 6), (2000, 3)])
def test_a_category_that_says_nothing_parts_nothing(rng, rows, levels):
    X, truth = blobs(rng, rows)
    frame = pd.DataFrame(X + 10 * truth[:, None], columns=["a", "b"])
    frame["shop"] = rng.choice(list("uvwxyz")[:levels], rows)
    assert adjusted_rand_score(truth, jg.ModeShift(metric="mixed").fit_predict(frame)) == 1


@both_types
def test_one_cluster_stays_one_in_any_number_of_columns(rng, dtype):
    counts = [
        jg.ModeShift().fit(draw(size=(rows, columns)).astype(dtype)).n_clusters_
        for draw in (rng.normal, rng.uniform)
        for rows in (100, 200, 500, 1200)
        for columns in (1, 2, 3, 4, 6, 10, 20, 50, 100, 200)
    ]
    assert counts.count(1) >= 0.95 * len(counts)


@pytest.mark.parametrize("columns", [2, 10])
def test_the_thin_background_is_noise(rng, columns):
    X, truth = blobs(rng, 1500, columns)
    X = np.vstack([X, rng.uniform(-15, 35, (400, columns))])
    model = jg.ModeShift(noise=True).fit(X)
    inner, outer = np.split(model.labels_, [1500])
    assert model.n_clusters_ == 3
    assert np.mean(inner < 0) < 0.08
    assert np.mean(outer[cdist(X[1500:], X[:1500]).min(axis=1) > 3] < 0) > 0.8
    assert adjusted_rand_score(truth[inner >= 0], inner[inner >= 0]) > 0.99
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    finer = model.cut(6)
    assert finer.max() == 5
    np.testing.assert_array_equal(finer < 0, model.labels_ < 0)


def test_a_group_under_the_least_size_joins_its_neighbour_or_is_noise(rng):
    X, _ = blobs(rng, 400, count=2, gap=100)
    X = np.vstack([X, rng.normal([120, 0], 1, (30, 2))])
    assert jg.ModeShift(min_cluster_size=30).fit(X).n_clusters_ == 3
    joined = jg.ModeShift(min_cluster_size=31).fit_predict(X)
    assert joined.tolist() == [1, 0] * 200 + [0] * 30
    model = jg.ModeShift(min_cluster_size=31, noise=True).fit(X)
    assert (model.n_clusters_, model.labels_[400:].max(), model.predict([[120, 0]])) == (2, -1, -1)
    model.set_params(min_cluster_size=300).fit(X)
    assert (model.labels_.max(), model.predict(X).max(), len(model.cluster_centers_)) == (-1, -1, 0)


def test_weights_move_the_centres_and_part_nothing(rng):
    X = rng.normal(size=(500, 2))
    weights = np.exp(1.5 * X[:, 0] * (X[:, 0] < 2.5))
    model = jg.ModeShift().fit(X, sample_weight=weights)
    assert model.n_clusters_ == 1
    assert model.cluster_centers_[0, 0] > 0.8
    np.testing.assert_allclose(model.transform(X), jg.mode_shift(X, weights=weights).points)


def test_whole_weights_equal_repeated_rows_under_a_bandwidth(rng):
    X, weights = blobs(rng, 300)[0], rng.integers(4, size=300)
    weighted = jg.ModeShift("gaussian", bandwidth=1).fit(X, sample_weight=weights)
    repeated = jg.ModeShift("gaussian", bandwidth=1).fit(X.repeat(weights, axis=0))
    np.testing.assert_array_equal(weighted.labels_, repeated.predict(X))
    np.testing.assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, atol=1e-6)


def test_zero_weight_equals_dropping_the_row(rng):
    X, truth = blobs(rng)
    model = jg.ModeShift().fit(X, sample_weight=truth < 2)
    dropped = jg.ModeShift().fit(X[truth < 2])
    np.testing.assert_array_equal(model.labels_, dropped.predict(X))
    np.testing.assert_array_equal(model.cluster_centers_, dropped.cluster_centers_)
    np.testing.assert_array_equal(model.cut(1), 0)


@pytest.mark.parametrize("columns", [1, 2, 4])
def test_scores_follow_the_log_density(rng, columns):
    X, new = rng.normal(size=(4000, columns)), rng.normal(size=(300, columns))
    model, truth = jg.ModeShift().fit(X), multivariate_normal(np.zeros(columns)).logpdf(new)
    scores = model.score_samples(new)
    assert np.corrcoef(truth, scores)[0, 1] > 0.9
    assert np.polyfit(truth, scores, 1)[0] == pytest.approx(1, abs=0.25)
    assert np.isfinite(model.score_samples(X)).all()


@pytest.mark.parametrize("options", [{}, {"noise": True, "min_cluster_size": 20}])
def test_a_cut_equals_a_fit_with_that_count(rng, options):
    X, _ = blobs(rng, count=4)
    model = pickle.loads(pickle.dumps(jg.ModeShift(**options).fit(X)))
    for count in (1, 2, 4, 7):
        fitted = jg.ModeShift(n_clusters=count, **options).fit(X)
        assert fitted.n_clusters_ == count
        np.testing.assert_array_equal(model.set_params(noise=False).cut(count), fitted.labels_)
    np.testing.assert_array_equal(model.cut(4), model.labels_)


def test_the_total_shift_is_that_of_the_options_at_the_fit(rng):
    X, _ = blobs(rng, 200)
    model, expected = jg.ModeShift(k=20).fit(X), jg.mode_shift(X, k=20).total_shift
    X += 5
    np.testing.assert_allclose(model.set_params(k=9).total_shift_, expected)
    assert len(model.fit(X[:100]).total_shift_) == 100


@pytest.mark.parametrize("metric", ["euclidean", "mixed"])
def test_blank_rows_are_left_out_and_labelled_minus_one(rng, metric):
    X, truth = blobs(rng, 90)
    tidy = pd.DataFrame(X, columns=["a", "b"])
    if metric == "mixed":
        tidy["c"] = np.array(list("xyz"))[truth]
    blank = tidy.reindex([0, -1, *range(1, 90), -2]).reset_index(drop=True)
    expected = jg.ModeShift(metric=metric).fit(tidy)
    for given in [blank] + [blank.to_numpy()] * (metric == "euclidean"):
        model = jg.ModeShift(metric=metric).fit(given, sample_weight=np.ones(92))
        np.testing.assert_array_equal(model.labels_, np.insert(expected.labels_, [1, 90], -1))
        assert np.isnan(model.total_shift_).nonzero()[0].tolist() == [1, 91]
        with pytest.raises(ValueError, match="NaN"):
            model.predict(given)
    blank.loc[7, "a"] = np.nan
    with pytest.raises(ValueError, match="row 7"):
        model.fit(blank)


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({"min_cluster_size": 0}, None, "min_cluster_size is 0"),
        ({"min_cluster_size": 61}, None, "only 60 rows"),
        ({"noise": "yes"}, None, "noise is 'yes'"),
        ({}, np.zeros(60), "sample_weight is zero"),
        ({}, -np.ones(60), "sample_weight is negative"),
        ({}, np.ones(59), "sample_weight"),
    ],
)
def test_bad_options_are_refused(rng, options, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.ModeShift(**options).fit(blobs(rng, 60)[0], sample_weight=weights)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_new_methods_ask_for_a_fit():
    with pytest.raises(NotFittedError):
        jg.ModeShift().cut(2)
    model, _ = stored("modes_euclidean")
    for call in (lambda: model.cut(2), lambda: model.score_samples(model.cluster_centers_)):
        with pytest.raises(ValueError, match="Fit the model again"):
            call()
    assert model.fit(np.eye(9)).cut(1).max() == 0


@both_types
@pytest.mark.parametrize("kind", ["plain", "far apart", "tied", "tiny", "fill value"])
def test_the_graph_in_many_columns_is_exact(rng, kind, dtype):
    X = rng.normal(size=(1100, 20)) * np.exp(rng.normal(0, 0.3, (1100, 1)))
    X = {"far apart": X + 1e4 * (X[:, :1] > 0), "tied": X > 0, "tiny": X * 1e-30}.get(kind, X)
    X = X.astype(dtype)
    X[0] += 1e37 * (kind == "fill value")
    table = cdist(X, X)
    np.fill_diagonal(table, np.inf)
    distances, neighbours = ProductIndex(X).others(12)
    np.testing.assert_allclose(distances, np.sort(table)[:, :12], rtol=1e-3)
    np.testing.assert_allclose(np.take_along_axis(table, neighbours, 1), distances, rtol=1e-3)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("far", [6, 14])
def test_a_small_far_cluster_has_its_centre_among_its_own_rows(rng, far, metric):
    group = rng.normal(1000, 1, (far, 2))
    model = jg.ModeShift(metric=metric).fit(np.vstack([blobs(rng, 1000, count=2)[0], group]))
    assert far < model.k_
    np.testing.assert_allclose(model.cluster_centers_[2], np.median(group, axis=0), atol=0.7)


def test_the_centres_of_a_fine_cut_lie_in_their_own_clusters():
    model = jg.ModeShift(n_clusters=20).fit(make_moons(1000, noise=0.06, random_state=0)[0])
    assert model.predict(model.cluster_centers_).tolist() == list(range(20))


@pytest.mark.parametrize("noise", [False, True])
@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("metric", ["euclidean", "hamming"])
def test_a_few_repeated_values_are_each_a_cluster(metric, count, noise):
    values = np.eye(4, dtype=int).repeat(3, axis=1) if metric == "hamming" else np.c_[[0, 1, 5, 20]]
    truth = np.arange(count).repeat([60, 50, 40, 30][:count])
    model = jg.ModeShift(metric=metric, noise=noise).fit(values[truth])
    np.testing.assert_array_equal(model.labels_, truth)
    np.testing.assert_array_equal(model.cluster_centers_, values[:count])


def test_a_few_values_are_joined_by_their_gaps_and_by_the_bandwidth():
    X = np.repeat([0.0, 1, 10, 12], [60, 50, 40, 2])[:, None]
    firsts = [0, 60, 110, 150]
    model = jg.ModeShift().fit(X)
    assert model.labels_[firsts].tolist() == [0, 1, 2, 2]
    assert model.cut(2)[firsts].tolist() == [0, 0, 1, 1]
    assert jg.ModeShift(noise=True).fit_predict(X)[firsts].tolist() == [0, 1, 2, -1]
    assert jg.ModeShift("flat", bandwidth=3).fit_predict(X)[firsts].tolist() == [0, 0, 1, 1]
    assert jg.ModeShift(noise=True).fit_predict([[0], [1]]).tolist() == [0, 0]


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_the_background_of_two_values_follows_their_scale(unit):
    model = jg.ModeShift(noise=True).fit(unit * np.repeat([[0], [1]], [30, 20], axis=0))
    assert model.predict(unit * np.c_[[0.1, 0.9, 3]]).tolist() == [0, 1, -1]


def test_scores_show_the_valley_of_a_rounded_column(rng):
    ages = (rng.normal(20, 3, 6000) + 20 * (np.arange(6000) % 2)).round()[:, None]
    new = np.c_[[15, 20, 25, 30, 35, 40, 45]]
    truth = np.logaddexp(*(-0.5 * np.square((new[:, 0] - mean) / 3) for mean in (20, 40)))
    scores = jg.ModeShift().fit(ages).score_samples(new)
    np.testing.assert_allclose(scores - scores[1], truth, atol=0.8)


def test_a_fitted_row_scores_as_its_surroundings_do_at_the_least_k(rng):
    X = rng.normal(size=(60, 2))
    model = jg.ModeShift(k=1).fit(X)
    np.testing.assert_allclose(model.score_samples(X), model.score_samples(X + 1e-5), atol=0.01)


def test_a_weight_that_rounds_to_zero_beside_the_largest_is_zero(rng):
    X, truth = blobs(rng, 90)
    model = jg.ModeShift().fit(X, sample_weight=np.where(truth < 2, 1e300, 1e-300))
    np.testing.assert_array_equal(model.labels_, jg.ModeShift().fit(X[truth < 2]).predict(X))


@pytest.mark.parametrize("method", ["predict", "score_samples"])
def test_a_new_row_too_large_to_measure_is_refused(rng, method):
    with pytest.raises(ValueError, match="X has a value of size 1e"):
        getattr(jg.ModeShift().fit(blobs(rng, 60)[0]), method)([[1e300, 0]])


def test_showing_a_model_shifts_nothing(rng):
    model = jg.ModeShift().fit(blobs(rng, 60)[0])
    assert "labels_" in dir(model)
    assert "ModeShift" in model._repr_html_()
    assert "total_shift_" not in vars(model)


def test_too_few_modes_under_knn_do_not_ask_for_a_bandwidth():
    with pytest.warns(UserWarning, match="Pass a smaller n_clusters"):
        jg.ModeShift(n_clusters=3).fit([[0], [1]])


@pytest.mark.parametrize("columns", [1, 2, 5])
@pytest.mark.parametrize(("count", "size"), [(3, 3), (3, 5), (6, 5), (8, 4), (20, 5)])
def test_several_small_far_groups_are_told_apart(rng, count, size, columns):
    X, truth = blobs(rng, count * size, columns, count, gap=1000)
    assert adjusted_rand_score(truth, jg.ModeShift().fit_predict(X)) == 1


@pytest.mark.parametrize("columns", [2, 20])
@pytest.mark.parametrize(("copies", "jitter"), [(2, 1e-4), (5, 1e-4), (10, 1e-8)])
def test_near_copies_give_the_clusters_of_the_distinct_rows(rng, copies, jitter, columns):
    X, truth = blobs(rng, 200, columns, count=2)
    X = X.repeat(copies, axis=0) + rng.normal(0, jitter, (200 * copies, columns))
    model = jg.ModeShift().fit(X)
    assert adjusted_rand_score(truth.repeat(copies), model.labels_) == 1
    np.testing.assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize("metric", ["euclidean", "hamming"])
@pytest.mark.parametrize(("count", "columns"), [(5, 3), (8, 10), (30, 20)])
def test_repeated_binary_patterns_are_each_a_cluster(rng, count, columns, metric):
    patterns = rng.choice(2**columns, count, replace=False)[:, None] >> np.arange(columns) & 1
    truth = rng.integers(count, size=40 * count)
    assert adjusted_rand_score(truth, jg.ModeShift(metric=metric).fit_predict(patterns[truth])) == 1


def test_frequent_misspellings_of_a_pattern_stay_with_it(rng):
    truth = np.arange(3000) % 2
    X = truth[:, None] ^ (rng.random((3000, 6)) < 0.1)
    assert adjusted_rand_score(truth, jg.ModeShift(metric="hamming").fit_predict(X)) > 0.9


def test_a_sparse_group_on_the_flank_of_a_dense_one_is_found():
    draws = families.draws("flanks", 12, seed=7)
    assert np.mean([adjusted_rand_score(y, jg.ModeShift().fit_predict(X)) for X, y in draws]) > 0.6
