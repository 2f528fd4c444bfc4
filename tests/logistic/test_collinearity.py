import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, sparse, special

import jaxgrad as jg
from jaxgrad.runtime import backend

RANDOM = np.random.default_rng(0)
START = 1_700_000_000_000 + RANDOM.integers(0, 31_536_000_000, 2000)
LASTED = RANDOM.integers(0, 5, 2000)
AGE = RANDOM.normal(size=2000) + LASTED / 3
TIMES = np.c_[START, START + LASTED, AGE]
y = (RANDOM.random(2000) < special.expit(LASTED - 2 + AGE / 2)).astype(int)
# The same model in coordinates that are well conditioned, and the way back to the slopes.
PLAIN = np.c_[np.ones(2000), (START - START.mean()) / 1e10, LASTED, AGE]
BACK = np.array([[0, 1e-10, -1, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@pytest.fixture(params=["dense", "sparse", "read on each pass"])
def form(request, monkeypatch):
    if request.param == "read on each pass":
        monkeypatch.setattr(backend, "KEPT_BYTES", 0)
    return sparse.csr_array if request.param == "sparse" else np.asarray


def test_times_that_are_milliseconds_apart_get_the_fit_and_errors_of_their_difference(form):
    model, truth = (
        jg.LogisticRegression(alpha=0).fit(form(TIMES), y),
        sm.Logit(y, PLAIN).fit(disp=0),
    )
    assert model.converged_
    np.testing.assert_allclose(model.coef_[0], BACK @ truth.params, rtol=1e-4)
    np.testing.assert_allclose(model.predict_proba(TIMES)[:, 1], truth.predict(), atol=1e-3)
    cov = model.summary(form(TIMES), y).cov
    np.testing.assert_allclose(cov[1:, 1:], BACK @ truth.cov_params() @ BACK.T, rtol=1e-3)


def test_a_ridge_fits_them_with_no_warning(form):
    best = optimize.minimize(
        lambda v: np.logaddexp(0, (1 - 2 * y) * (PLAIN @ v)).sum() + np.square(BACK @ v).sum() / 2,
        np.zeros(4),
    )
    for model in jg.LogisticRegression(), jg.LogisticRegressionCV([1], 2):
        assert model.fit(form(TIMES), y).converged_
        np.testing.assert_allclose(model.coef_[0], BACK @ best.x, rtol=1e-4)


def test_a_lasso_that_cannot_resolve_them_names_them():
    frame = pd.DataFrame(TIMES, columns=["start", "end", "age"])
    with pytest.warns(jg.ConvergenceWarning, match=r"\['start', 'end'\] are nearly collinear"):
        assert not jg.LogisticRegression(l1_ratio=1).fit(frame, y).converged_


def test_a_difference_that_float64_coefficients_cannot_hold_is_named():
    start = 1000 * START + np.arange(2000) % 1000
    with pytest.warns(jg.ConvergenceWarning, match=r"\['x0', 'x1'\] are nearly collinear"):
        jg.LogisticRegression(alpha=0).fit(np.c_[start, start + LASTED, AGE], y)


def test_their_difference_as_a_third_column_is_redundant():
    X, truth = np.c_[TIMES, LASTED], sm.Logit(y, PLAIN).fit(disp=0)
    model = jg.LogisticRegression(alpha=0).fit(X, y)
    with pytest.warns(UserWarning, match="columns 'x0', 'x1', 'x3' are collinear"):
        table = model.summary(X, y)
    expected = truth.bse[3], truth.llf, truth.aic
    np.testing.assert_allclose([table.std_err[3], table.log_likelihood, table.aic], expected, 1e-6)


def test_separation_along_their_difference_is_found():
    with pytest.warns(jg.ConvergenceWarning, match="separation"):
        jg.LogisticRegression(alpha=0).fit(TIMES, y | (LASTED > 0))


@pytest.mark.parametrize("beside", [np.float32, np.float64])
@pytest.mark.parametrize(("mean", "spread"), [(37, 0.5), (15, 8)])
def test_celsius_beside_fahrenheit_in_float32_is_collinear(mean, spread, beside, form):
    celsius = (mean + spread * (AGE - AGE.mean())).astype(np.float32)
    X = np.c_[celsius, celsius * np.float32(1.8) + 32, PLAIN[:, 1].astype(beside)]
    model = jg.LogisticRegression(alpha=0).fit(form(X), y)
    truth = sm.Logit(y, sm.add_constant(X[:, ::2].astype(float))).fit(disp=0)
    assert 0 < model.coef_[0, :2].min() < model.coef_[0, :2].max() < truth.params[1]
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], truth.predict(), atol=1e-4)
    with pytest.warns(UserWarning, match="columns 'intercept', 'x0', 'x1' are collinear"):
        np.testing.assert_allclose(model.summary(form(X), y).std_err[3], truth.bse[2], rtol=1e-5)


def test_a_difference_of_a_few_last_places_in_float32_is_fitted():
    start = 1.7e9 + 1e6 * PLAIN[:, 1]
    X = np.c_[start, start + 400 * AGE].astype(np.float32)
    truth = sm.Logit(y, sm.add_constant(np.c_[X[:, 0] - 1.7e9, X[:, 1] - X[:, 0]].astype(float)))
    table = jg.LogisticRegression(alpha=0).fit(X, y).summary(X, y)
    assert table.log_likelihood == pytest.approx(truth.fit(disp=0).llf, abs=1e-3)


@pytest.mark.parametrize("parts", [3, 12])
def test_shares_that_sum_to_one_in_float32_are_collinear(parts):
    X = np.random.default_rng(parts).lognormal(0, 0.5, (len(y), parts)).astype(np.float32)
    X /= X.sum(axis=1, keepdims=True)
    with pytest.warns(UserWarning, match="are collinear"):
        jg.LogisticRegression(alpha=0).fit(X, y).summary(X, y)


def test_columns_that_differ_in_a_few_of_many_rows_are_not_collinear():
    random = np.random.default_rng(1)
    x, labels = random.normal(size=30_000), random.integers(0, 2, 30_000)
    X = np.c_[x, x]
    X[[11, 12_345, 29_000], 1] += 1
    labels[[11, 12_345, 29_000]] = 0, 1, 1
    table = jg.LogisticRegression(alpha=0).fit(X, labels).summary(X, labels)
    truth = sm.Logit(labels, sm.add_constant(X)).fit(disp=0)
    np.testing.assert_allclose(table.std_err, truth.bse, rtol=1e-6)


@pytest.mark.parametrize("rare", [-1, 1])
def test_a_rare_value_on_top_of_a_round_one_is_not_rounding(rare, form):
    x, labels = np.zeros(9000), np.arange(9000) % 2
    x[[10, 11, 13]] = 1
    X = (1.7e9 + (rare < 0) + rare * x)[:, None]
    model = jg.LogisticRegression(alpha=0).fit(form(X), labels)
    assert model.coef_[0, 0] == pytest.approx(rare * np.log(2), abs=1e-3)


def test_a_row_of_outliers_makes_no_columns_collinear():
    X = PLAIN[:, 1:].copy()
    clean = jg.LogisticRegression(alpha=0).fit(X, y)
    more = np.vstack([X, np.full(3, 1e9)]), np.append(y, 1)
    model = jg.LogisticRegression(alpha=0).fit(*more)
    np.testing.assert_allclose(model.coef_, clean.coef_, atol=1e-4)
