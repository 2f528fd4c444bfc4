"""`ModeShift`: the clusters it finds, and its manners as a scikit-learn estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score, homogeneity_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import jaxgrad as jg


@pytest.fixture
def blobs():
    centres = [[0, 0], [7, 0], [0, 20], [7, 20]]
    X, y = make_blobs([150, 120, 100, 80], centers=centres, random_state=0)
    return X.astype(np.float32), y


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.usefixtures("quick_compiler")
def test_scikit_learn_accepts_it():
    excused = {"check_sample_weight_equivalence_on_dense_data": "A KNN window counts rows."}
    results = check_estimator(jg.ModeShift(), on_fail=None, expected_failed_checks=excused)
    assert [each for each in results if each["status"] == "failed"] == []


@pytest.mark.parametrize("kernel", ["knn", "gaussian", "flat"])
@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0, 0.1, 0.2, 10, 10.1, 10.2], [0, 0, 0, 1, 1, 1]),
        ([0] * 100 + [1] * 100, [0] * 100 + [1] * 100),
        ([5] * 40, [0] * 40),
        ([5], [0]),
    ],
)
def test_plain_cases(values, labels, kernel):
    model = jg.ModeShift(kernel).fit(np.array(values, float)[:, None])
    assert model.labels_.tolist() == labels
    assert np.isfinite(model.cluster_centers_).all()


@pytest.mark.parametrize("kernel", ["knn", "gaussian", "flat"])
def test_blobs_are_found_largest_first(kernel, blobs):
    X, y = blobs
    model = jg.ModeShift(kernel).fit(X)
    assert np.mean(model.labels_ == y) > 0.97
    np.testing.assert_allclose(model.cluster_centers_[:2], [[0, 0], [7, 0]], atol=1)
    np.testing.assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize(
    "data",
    [
        make_moons(1000, noise=0.06, random_state=0),
        make_circles(1000, noise=0.04, factor=0.5, random_state=0),
    ],
)
def test_curved_shapes_stay_whole(data):
    assert adjusted_rand_score(data[1], jg.ModeShift().fit_predict(data[0])) > 0.98


@pytest.mark.parametrize("shape", [(100, 1), (1000, 1), (400, 2)])
@pytest.mark.parametrize("draw", ["normal", "uniform"])
def test_noise_is_one_cluster(draw, shape):
    samples = [getattr(np.random.default_rng(seed), draw)(size=shape) for seed in range(30)]
    counts = [jg.ModeShift().fit(X.astype(np.float32)).n_clusters_ for X in samples]
    assert counts.count(1) >= 28


@pytest.mark.parametrize(("gap", "clusters"), [(3, 1), (40, 2)])
def test_a_gap_that_no_window_crosses_is_judged_by_its_width(gap, clusters):
    run = np.arange(50.0)
    X = np.concatenate([run, run + 49.5 + gap])[:, None]
    assert jg.ModeShift(k=4).fit(X).n_clusters_ == clusters


def test_thin_shapes_side_by_side_stay_apart():
    rng, line = np.random.default_rng(0), np.arange(480) % 3
    X = np.column_stack([rng.uniform(0, 8, 480), line + rng.normal(0, 0.03, 480)])
    labels = jg.ModeShift().fit_predict(X.astype(np.float32))
    assert homogeneity_score(line, labels) == pytest.approx(1)
    assert labels.max() < 4


def test_an_even_sample_shows_a_dip_that_chance_would_hide():
    bell = norm.ppf(np.linspace(0.005, 0.995, 100))
    X = np.concatenate([bell[bell < 1.5] - 1.5, 1.55 - bell[bell < 1.5]])[:, None]
    assert adjusted_rand_score(X[:, 0] > 0, jg.ModeShift().fit_predict(X)) > 0.9


@pytest.mark.parametrize("jitter", [0, 0.1, 0.3])
def test_a_grid_is_one_cluster(jitter):
    X = np.mgrid[:20, :20].reshape(2, -1).T + np.random.default_rng(0).normal(0, jitter, (400, 2))
    assert jg.ModeShift().fit(X.astype(np.float32)).n_clusters_ == 1


def test_rounding_does_not_split_a_blob():
    X = np.random.default_rng(0).normal(0, 3, (400, 2)).round().astype(np.float32)
    assert jg.ModeShift().fit(X).n_clusters_ == 1


def test_a_small_group_survives_in_many_columns():
    X = np.random.default_rng(0).normal(size=(500, 20)).astype(np.float32)
    X[:20] += 4
    assert jg.ModeShift(k=17).fit_predict(X).tolist() == [1] * 20 + [0] * 480


def test_order_offset_and_scale_change_nothing(blobs):
    X, _ = blobs
    labels = jg.ModeShift().fit_predict(X)
    order = np.random.default_rng(0).permutation(len(X))
    np.testing.assert_array_equal(jg.ModeShift().fit_predict(X[order]), labels[order])
    np.testing.assert_array_equal(jg.ModeShift().fit_predict(X + np.float32(1e4)), labels)
    np.testing.assert_array_equal(jg.ModeShift().fit_predict(X * np.float32(1e-6)), labels)


def test_n_clusters_merges_the_closest_first(blobs):
    X, y = blobs
    assert adjusted_rand_score(y // 2, jg.ModeShift(n_clusters=2).fit_predict(X)) == 1
    for count in [1, 3, 4, 9, 40]:
        model = jg.ModeShift(n_clusters=count).fit(X)
        assert len(set(model.labels_)) == len(model.cluster_centers_) == count


def test_too_few_modes_are_reported(blobs):
    with pytest.warns(UserWarning, match="only 4 mode"):
        model = jg.ModeShift("gaussian", bandwidth=1.5, n_clusters=6).fit(blobs[0])
    assert model.n_clusters_ == 4


def test_it_shifts_for_a_pipeline_and_seeds_k_means(blobs):
    X, y = blobs
    model = pickle.loads(pickle.dumps(jg.ModeShift().fit(X)))
    np.testing.assert_allclose(model.transform(X), jg.mode_shift(X).points, atol=1e-5)
    seeded = KMeans(4, init=model.cluster_centers_)
    assert np.mean(make_pipeline(jg.ModeShift(), seeded).fit_predict(X) == y) > 0.97


@pytest.mark.parametrize(
    "options", [{"n_clusters": 0}, {"k": 10**4}, {"bandwidth": 1.0}, {"metric": "taxicab"}]
)
def test_a_refused_fit_leaves_the_model_whole(options, blobs):
    X, _ = blobs
    model = jg.ModeShift().fit(X)
    with pytest.raises(ValueError, match=next(iter(options))):
        model.set_params(**options).fit(X[:, :1])
    np.testing.assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize("rows", [300, 3000])
def test_noisy_copies_of_two_binary_patterns_make_two_clusters(rows):
    rng = np.random.default_rng(1)
    y = rng.integers(2, size=rows)
    X = np.array([[0] * 10, [1] * 4 + [0] * 6], bool)[y] ^ (rng.random((rows, 10)) < 0.08)
    model = jg.ModeShift(metric="hamming").fit(X)
    assert model.n_clusters_ == 2
    assert max(np.mean(model.labels_ == y), np.mean(model.labels_ == 1 - y)) > 0.9


def test_a_uniform_square_of_whole_numbers_is_one_cluster():
    X = np.random.default_rng(0).integers(6, size=(2000, 2))
    assert jg.ModeShift().fit(X).n_clusters_ == 1


def test_a_users_distance_sees_bytes_as_numbers_and_predicts_for_floats():
    rng = np.random.default_rng(0)
    X = (rng.integers(20, size=(120, 3)) + np.repeat([20, 148], 60)[:, None]).astype(np.uint8)
    model = jg.ModeShift(metric=lambda a, b: abs(a - b).sum(), k=20).fit(X)
    assert model.transform(X).dtype == np.uint8
    assert np.bincount(model.labels_).tolist() == [60, 60]
    np.testing.assert_array_equal(model.predict(X + 0.25), model.labels_)


def test_a_missing_category_is_a_level_however_it_is_typed():
    votes = pd.DataFrame(np.repeat([[1, 1, np.nan], [0, 0, 0]], 10, axis=0))
    model = jg.ModeShift(metric="hamming").fit(votes)
    assert model.n_clusters_ == 2
    np.testing.assert_array_equal(model.transform(votes), votes)
    assert model.predict(votes[:1].astype(object).replace(np.nan, None)) == model.labels_[0]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "mixed"])
@pytest.mark.parametrize("step", [0.3, 1])
def test_the_steps_of_a_rounded_column_part_no_clusters(metric, step):
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=2000)
    X = rng.normal(size=(2000, 2)) + 8 * truth[:, None]
    X[:, 0] = (X[:, 0] / step).round() * step
    labels = jg.ModeShift(metric=metric).fit_predict(pd.DataFrame(X))
    assert adjusted_rand_score(truth, labels) > 0.99


def test_a_column_of_unevenly_spaced_values_is_not_taken_for_a_rounded_one():
    rng = np.random.default_rng(0)
    sites = rng.integers(6, size=2000)
    X = np.column_stack([np.array([0, 2, 5, 9, 14, 20])[sites], rng.normal(size=2000)])
    assert adjusted_rand_score(sites, jg.ModeShift().fit_predict(X)) > 0.99
