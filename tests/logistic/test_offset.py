import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse, special
from sklearn.feature_selection import RFE

import jaxgrad as jg
from jaxgrad.logistic.solvers import auto

pytestmark = pytest.mark.usefixtures("quick_compiler")


def table(rows=400, columns=3):
    """The first column is an offset far from zero, which the second partly explains."""
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, columns))
    X[:, 0] += 9 + X[:, 1] / 2
    return X, (random.random(rows) < special.expit(X[:, 0] - 9.5 - X[:, 2])).astype(int)


def glm(X, y, intercept=True):
    columns = sm.add_constant(X[:, 1:]) if intercept else X[:, 1:]
    return sm.GLM(y, columns, sm.families.Binomial(), offset=X[:, 0]).fit(tol=1e-13)


def estimates(model):
    assert model.coef_[0, 0] == 1
    return np.append(model.intercept_, model.coef_[0, 1:])


def residual(model, X, y, alpha, l1_ratio=0):
    """The largest violation of the optimality conditions, in which the offset has no part."""
    errors = special.expit(X @ model.coef_[0] + model.intercept_) - y
    w, l1 = estimates(model)[1:], alpha * l1_ratio
    grad = errors @ X[:, 1:] + alpha * (1 - l1_ratio) * w
    least = np.where(w == 0, grad - grad.clip(-l1, l1), grad + l1 * np.sign(w))
    return np.abs(np.append(least, errors.sum())).max()


X, y = table()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_fit_and_its_predictions_equal_statsmodels(form, intercept):
    X = table()[0] - [0 if intercept else 9, 0, 0]
    model = jg.LogisticRegression(alpha=0, fit_intercept=intercept, offset=0).fit(form(X), y)
    truth = glm(X, y, intercept)
    np.testing.assert_allclose(estimates(model)[not intercept :], truth.params, rtol=1e-7)
    np.testing.assert_allclose(model.predict_proba(form(X))[:, 1], truth.fittedvalues, rtol=1e-7)


@pytest.mark.parametrize(
    "options", [{"solver": "gd"}, {"solver": "sgd", "max_iter": 30, "random_state": 0}]
)
def test_the_other_solvers_reach_the_same_fit(options):
    model = jg.LogisticRegression(alpha=0, offset=0, **options).fit(X, y)
    np.testing.assert_allclose(estimates(model), glm(X, y).params, atol=1e-3)


@pytest.mark.parametrize(("dense", "l1_ratio"), [(True, 0), (False, 0), (True, 1), (False, 1)])
def test_no_stage_penalises_or_moves_it(dense, l1_ratio, monkeypatch):
    X, y = table(8000)
    stage = auto.Stage(dense=dense, rows=1000, steps=200, in_float64=True)
    monkeypatch.setattr(auto, "stages", lambda *_: [stage])
    model = jg.LogisticRegression(alpha=300, l1_ratio=l1_ratio, offset=0, tol=1e-12).fit(X, y)
    assert residual(model, X, y, 300, l1_ratio) < 0.01


def test_partial_fit_keeps_it_at_one():
    X, y = table(4000)
    model = jg.LogisticRegression(alpha=0, offset=0, random_state=0)
    for rows in np.split(np.arange(4000), 10):
        model.partial_fit(X[rows], y[rows], [0, 1])
    np.testing.assert_allclose(estimates(model), glm(X, y).params, atol=0.1)


@pytest.mark.parametrize("offset", ["exposure", 1, -3])
def test_a_frames_column_is_found_after_levels_whole_or_in_batches(offset):
    frame = pd.DataFrame({"town": list("PQRR") * 100, "exposure": X[:, 0], "a": X[:, 1]})
    frame["b"] = X[:, 2]
    levels = [frame["town"] == "Q", frame["town"] == "R"]
    truth = glm(np.column_stack([X[:, 0], *levels, X[:, 1:]]), y).params
    model = jg.LogisticRegression(alpha=0, offset=offset)
    for fit in (
        lambda: model.fit(frame, y),
        lambda: model.fit_batches(lambda: [(frame[:150], y[:150]), (frame[150:], y[150:])]),
    ):
        np.testing.assert_allclose(fit().coef_[0], np.insert(truth[1:], 2, 1), rtol=1e-7)


def test_folds_are_fitted_and_scored_with_it():
    train, test = np.arange(300), np.arange(300, 400)
    tuned = jg.LogisticRegressionCV([5.0], [(train, test)], offset=0).fit(X, y)
    fold = jg.LogisticRegression(alpha=5, offset=0).fit(X[train], y[train])
    held_out = fold.predict_log_proba(X[test])[np.arange(100), y[test]].mean()
    np.testing.assert_allclose(tuned.scores_, held_out, rtol=1e-7)
    assert residual(tuned, X, y, 5) < 1e-6


def test_an_offset_alone_leaves_only_the_intercept_to_fit():
    model = jg.LogisticRegression(offset=0).fit(X[:, :1], y)
    assert residual(model, X[:, :1], y, 1) < 1e-6


def test_an_offset_that_makes_every_row_certain_at_the_start_is_undone():
    steep = X + 300 * X[:, [1]] * [1, 0, 0]
    model = jg.LogisticRegression(alpha=0, offset=0).fit(steep, y)
    np.testing.assert_allclose(estimates(model), glm(X, y).params - [0, 300, 0], rtol=1e-7)


@pytest.mark.parametrize(
    ("offset", "rows", "labels", "message"),
    [
        (X[:, 0], X, y, "Put the offsets in a column of X"),
        (3, X, y, "index from 0 to 2"),
        ("a", X, y, "no column names"),
        ("a", pd.DataFrame({"b": X[:, 0]}), y, r"the columns \['b'\]"),
        ("a", pd.DataFrame({"a": list("PQ") * 200}), y, "holds text"),
        (0, X, np.arange(400) % 3, "needs two classes"),
    ],
)
def test_a_wrong_offset_is_refused(offset, rows, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jg.LogisticRegression(offset=offset).fit(rows, labels)


def test_a_selector_that_would_renumber_it_is_refused():
    with pytest.raises(ValueError, match="drop or renumber"):
        RFE(jg.LogisticRegression(offset=1), n_features_to_select=1).fit(X, y)
