import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.model_selection import GridSearchCV

import jaxgrad as jg
from bench import tables

X, y = tables.dense(300, 4, "independent")
X = X.astype(float)


@pytest.mark.parametrize(("l1_ratio", "power"), [(0, 2), (1, 1)])
def test_the_range_follows_the_units_of_the_columns(l1_ratio, power):
    plain, small = (jg.LogisticRegressionCV(6, 2, l1_ratio).fit(X * unit, y) for unit in (1, 1e-4))
    np.testing.assert_allclose(small.alphas_, plain.alphas_ * 1e-4**power)
    np.testing.assert_allclose(small.scores_, plain.scores_, rtol=1e-6)
    assert small.score(X * 1e-4, y) == plain.score(X, y)


def test_the_range_reaches_a_small_column_and_is_not_stretched_by_an_outlier():
    raw = X * [1e-6, 1, 1, 1]
    raw[0, 1] = 1e12
    tuned = jg.LogisticRegressionCV(cv=2).fit(raw, y)
    free = jg.LogisticRegression(alpha=0).fit(raw, y)
    np.testing.assert_allclose(tuned.coef_path_[-1, 0, 0], free.coef_[0, 0], rtol=0.02)
    assert tuned.alphas_[0] < 1e5


@pytest.mark.parametrize(
    ("classes", "options"), [(3, {}), (2, {"offset": 0}), (2, {"fit_intercept": False})]
)
def test_a_lassos_path_starts_where_the_first_coefficient_leaves_zero(classes, options):
    X, y = tables.dense(300, 4, classes=classes)
    tuned = jg.LogisticRegressionCV(3, 2, l1_ratio=0.5, **options).fit(X, y)
    assert np.abs(tuned.coef_path_[0, :, "offset" in options :]).max() < 1e-6
    below = jg.LogisticRegression(0.99 * tuned.alphas_[0], 0.5, **options).fit(X, y)
    assert np.abs(below.coef_[:, "offset" in options :]).max() > 1e-4


def test_the_path_holds_the_fit_of_all_the_rows_at_each_penalty():
    tuned = jg.LogisticRegressionCV(4, 2).fit(sparse.csr_array(X), y)
    expected = [jg.LogisticRegression(alpha).fit(X, y).coef_ for alpha in tuned.alphas_]
    np.testing.assert_allclose(tuned.coef_path_, expected, atol=1e-7)
    np.testing.assert_array_equal(tuned.coef_path_[tuned.alphas_ == tuned.alpha_], [tuned.coef_])


@pytest.mark.parametrize(("unit", "end"), [(1e-4, "smallest"), (1e4, "largest")])
def test_a_grid_that_ends_at_its_best_warns(unit, end):
    labels = y if unit < 1 else np.arange(300) % 2
    with pytest.warns(UserWarning, match=f"best of alphas is its {end}"):
        jg.LogisticRegressionCV([1e-4, 1, 1e8], 3).fit(X * unit, labels)


@pytest.mark.parametrize("scoring", ["roc_auc", "accuracy", "neg_log_loss"])
def test_scores_are_those_of_a_grid_search(scoring):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(town=list("PQR") * 100)
    labels, weights = np.array(["no", "yes"])[y], 1 + np.arange(300) % 4
    tuned = jg.LogisticRegressionCV([1000, 1], 3, scoring=scoring).fit(frame, labels, weights)
    search = GridSearchCV(jg.LogisticRegression(), {"alpha": [1000, 1]}, scoring=scoring, cv=3)
    search.fit(frame, labels, sample_weight=weights)
    np.testing.assert_allclose(tuned.scores_.mean(axis=0), search.cv_results_["mean_test_score"])
    assert tuned.alpha_ == search.best_params_["alpha"]


def test_a_function_scores_the_frames_own_rows():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(town=list("PQR") * 100)

    def in_one_town(model, rows, labels):
        return (model.predict(rows) == labels)[rows["town"] == "P"].mean()

    train, test = np.arange(200), np.arange(200, 300)
    tuned = jg.LogisticRegressionCV([1], [(train, test)], scoring=in_one_town).fit(frame, y)
    fold = jg.LogisticRegression().fit(frame[:200], y[:200])
    assert tuned.scores_ == in_one_town(fold, frame[200:], y[200:])


@pytest.mark.parametrize(
    ("scoring", "message"), [("auc", "scoring is 'auc'"), (lambda *_: np.nan, "NaN on fold 0")]
)
def test_a_bad_score_is_refused_and_leaves_the_earlier_fit(scoring, message):
    tuned = jg.LogisticRegressionCV([1], 2).fit(X, y)
    before = tuned.coef_
    with pytest.raises(ValueError, match=message):
        tuned.set_params(scoring=scoring).fit(X[:100], y[:100])
    assert tuned.coef_ is before


def test_constant_columns_fit_and_nan_is_named():
    tuned = jg.LogisticRegressionCV(3, 2, l1_ratio=1).fit(np.ones((300, 2)), y)
    assert not tuned.coef_path_.any()
    with pytest.raises(ValueError, match=r"NaN.* in column 2"):
        tuned.fit(X * [1, 1, np.nan, 1], y)
