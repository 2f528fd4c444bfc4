import pickle

import jax
import numpy as np
import optax
import pytest
from scipy import sparse

import jaxgrad as jg
from bench import tables
from bench.baselines import logistic as baseline

pytestmark = pytest.mark.usefixtures("quick_compiler")


def relative_excess(model, X, y):
    best = baseline.objective(X, y, *baseline.newton(X, y))
    return baseline.objective(X, y, model.coef_, model.intercept_) / best - 1


def test_gd_is_the_textbook_ascent(loop):
    X, y = tables.dense(400, 3)
    X = X.astype(np.float64)
    with pytest.warns(jg.ConvergenceWarning, match="max_iter"):
        model = jg.LogisticRegression(solver="gd", learning_rate=0.01, max_iter=500).fit(X, y)
    coef, intercept = baseline.gradient_ascent(X, y, 0.01, 500)
    np.testing.assert_allclose(
        np.append(model.coef_, model.intercept_), [*coef, intercept], rtol=1e-12
    )
    assert (model.n_iter_, model.converged_) == (500, False)
    ends = -np.log(2), -baseline.objective(X, y, coef, intercept, 0) / 400
    np.testing.assert_allclose(model.log_likelihoods_[[0, 500]], ends, rtol=1e-12)


@pytest.mark.parametrize("rate", [None, 1.0])
def test_gd_converges_where_it_can(rate, excess):
    X, y = tables.dense(400, 3, "independent")
    model = jg.LogisticRegression(solver="gd", learning_rate=rate).fit(X, y)
    assert model.converged_
    assert excess(model, X, y) < 1e-3


def test_gd_stops_at_a_given_tolerance():
    X, y = tables.dense(400, 3, "independent")
    model = jg.LogisticRegression(alpha=0, solver="gd", learning_rate=1.0, tol=1e-3).fit(X, y)
    slopes = baseline.value_and_gradient(X, y, model.coef_[0], model.intercept_[0])[1] / 400
    assert 1e-4 < np.abs(slopes).max() < 1e-3


@pytest.mark.parametrize(("classes", "batch_size"), [(2, None), (2, 7), (4, None)])
def test_sgd_needs_no_tuning_on_raw_sorted_rows(classes, batch_size):
    X, y = tables.dense(20_003, 12, "raw", classes)
    X, y = X[np.argsort(y)], np.sort(y)
    model = jg.LogisticRegression(solver="sgd", batch_size=batch_size, max_iter=5, random_state=0)
    assert relative_excess(model.fit(X, y), X, y) < 1e-3
    assert len(model.log_likelihoods_) == 6
    assert not model.converged_


def test_sgd_learns_a_long_tailed_column_beside_rare_dummies():
    rng = np.random.default_rng(0)
    delay, level = rng.lognormal(1, 1.5, 60_000), np.minimum(rng.zipf(1.8, 60_000), 80)
    X = np.column_stack([delay, level[:, None] == np.arange(1, 81)]).astype(np.float32)
    y = (delay / 5 - 2 + np.sin(level) > rng.logistic(size=len(X))).astype(int)
    model = jg.LogisticRegression(solver="sgd", max_iter=5, random_state=0).fit(X, y)
    assert relative_excess(model, X, y) < 1e-3


def test_sgd_is_not_held_back_by_rows_of_wildly_different_sizes():
    X, y = tables.dense(20_003, 12, "raw")
    X *= np.abs(np.random.default_rng(0).standard_cauchy((len(X), 1))).astype(np.float32)
    model = jg.LogisticRegression(solver="sgd", max_iter=5, random_state=0).fit(X, y)
    assert relative_excess(model, X, y) < 5e-3


def test_a_batch_with_no_weight_changes_nothing():
    X, y = tables.dense(1000, 12, "raw")
    model, plain = (jg.LogisticRegression(random_state=0) for _ in range(2))
    model.partial_fit(X, y, [0, 1], np.zeros(1000))
    for _ in range(2):
        model.partial_fit(X, y).partial_fit(X, y, sample_weight=np.zeros(1000))
        plain.partial_fit(X, y, [0, 1])
    np.testing.assert_allclose(model.coef_, plain.coef_, rtol=1e-9)


def test_sgd_takes_the_same_steps_on_sparse_rows_and_repeats_with_its_seed():
    X, y = tables.dense(400, 3)
    X = np.maximum(X, 0).astype(np.float64)
    fits = [
        jg.LogisticRegression(solver="sgd", max_iter=2, random_state=seed).fit(rows, y).coef_
        for rows, seed in [(X, 0), (sparse.csr_array(X), 0), (X, 1)]
    ]
    np.testing.assert_allclose(fits[0], fits[1], rtol=1e-4)
    assert not np.allclose(fits[0], fits[2], rtol=1e-4)


def test_sgd_at_a_given_rate_on_one_batch_is_ascent_on_standardised_columns():
    X, y = tables.dense(400, 3, "raw")
    X = X.astype(np.float64)
    model = jg.LogisticRegression(0, solver="sgd", learning_rate=0.3, batch_size=400, max_iter=7)
    coef, _ = baseline.gradient_ascent((X - X.mean(axis=0)) / X.std(axis=0), y, 0.3, 7, alpha=0)
    np.testing.assert_allclose(model.fit(X, y).coef_[0] * X.std(axis=0), coef, rtol=1e-9)


@pytest.mark.parametrize("rows", [1, 1000])
def test_partial_fit_approaches_the_optimum_across_pickles(rows):
    X, y = tables.dense(20_000 if rows > 1 else 300, 12 if rows > 1 else 3, "raw")
    model = jg.LogisticRegression(random_state=0)
    for at in range(0, len(X), rows):
        model.partial_fit(X[at : at + rows], y[at : at + rows], classes=[0, 1])
        model = pickle.loads(pickle.dumps(model))
    assert relative_excess(model, X, y) < (2e-3 if rows > 1 else 0.05)


def test_partial_fit_goes_on_gently_from_an_exact_fit():
    X, y = tables.dense(20_003, 12, "raw")
    model = jg.LogisticRegression(random_state=0).fit(X, y).partial_fit(X[:200], y[:200])
    assert 0 < relative_excess(model, X, y) < 1e-3


@pytest.mark.parametrize("classes", [2, 3])
def test_the_plain_likelihood_matches_numpy_and_can_be_maximised(classes):
    X, y = tables.dense(400, 3, "independent", classes)
    coef, intercept = baseline.newton(X, y, 0)
    best = -baseline.objective(X, y, coef, intercept, 0) / 400
    assert jg.logistic.log_likelihood(coef, intercept, X, y) == pytest.approx(best, rel=1e-5)
    start = jax.tree.map(np.zeros_like, (coef, intercept))
    result = jg.maximize(
        lambda p: jg.logistic.log_likelihood(*p, X, y), start, method=optax.adam(0.1), tol=1e-4
    )
    assert result.value == pytest.approx(best, rel=1e-5)


def test_the_plain_likelihood_has_the_right_curvature_at_zero_and_flags_stray_labels():
    X, y = tables.dense(400, 3)
    hessian = jax.hessian(jg.logistic.log_likelihood)(np.zeros(3), 0.0, X, y)
    np.testing.assert_allclose(hessian, -X.T @ X / 1600, rtol=1e-4)
    assert np.isnan(jg.logistic.log_likelihood(np.zeros(3), 0.0, X, 2 * y - 1))
