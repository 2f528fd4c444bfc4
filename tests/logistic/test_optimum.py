import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, sparse, special
from sklearn import datasets

import jaxgrad as jg
from bench import tables
from bench.baselines import logistic as baseline
from jaxgrad.logistic import passes


def awkward(kind, rows=30_011, columns=60):
    rng = np.random.default_rng(len(kind))
    X, y = tables.dense(rows, columns, "raw")
    if kind == "rare positives":
        y = y * (rng.random(rows) < 0.004)
    elif kind == "rare dummies":
        X[:, 20:] = rng.zipf(1.7, rows)[:, None] == np.arange(1, columns - 19)
    elif kind == "heavy tails":
        X *= np.abs(rng.standard_cauchy((rows, 1))).astype(np.float32)
    elif kind == "near-collinear":
        X[:, 1] = X[:, 0] * (1 + 1e-4 * (y + rng.normal(size=rows)))
    elif kind == "a wild cell":
        X[17, 3] *= 1e6
    elif kind == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    return X, y


@pytest.mark.parametrize(
    "kind",
    ["sorted", "rare positives", "rare dummies", "heavy tails", "near-collinear", "a wild cell"],
)
def test_raw_float32_columns_reach_the_optimum(kind, loop, excess):
    X, y = awkward(kind)
    model = jg.LogisticRegression().fit(X, y)
    assert model.converged_
    assert excess(model, X, y) < 1e-3


@pytest.mark.parametrize("load", [datasets.load_breast_cancer, datasets.load_wine])
def test_small_real_data_is_polished_to_rounding(load, loop, excess):
    X, y = load(return_X_y=True)
    assert abs(excess(jg.LogisticRegression().fit(X, y), X, y)) < 1e-9


@pytest.mark.parametrize("kind", ["independent", "raw"])
def test_many_classes_reach_the_optimum(kind, excess):
    X, y = tables.dense(21_000, 24, kind, classes=5)
    y[y == 4] = np.where(np.arange((y == 4).sum()) % 100, 0, 4)
    model = jg.LogisticRegression().fit(X, y)
    assert excess(model, X, y) < 1e-3
    np.testing.assert_allclose(model.intercept_.sum(), 0, atol=1e-8)


@pytest.mark.parametrize("kind", ["independent", "raw"])
def test_wide_data_reaches_the_optimum(kind, excess):
    X, y = tables.dense(150, 700, kind)
    assert excess(jg.LogisticRegression().fit(X, y), X, y) < 1e-3


def test_sparse_data_with_more_columns_than_any_hessian_reaches_the_optimum():
    X, y = tables.tfidf(2000, 20_000, words=30)
    model = jg.LogisticRegression().fit(X, y)
    # Under a ridge of 1, half the squared gradient bounds the gap, once the intercept is optimal.
    margins = X @ model.coef_[0]
    best = optimize.brentq(lambda b: (special.expit(margins + b) - y).sum(), -9, 9)
    residuals = special.expit(margins + best) - y
    gain = baseline.objective(X, y, model.coef_, model.intercept_) - baseline.objective(
        X, y, model.coef_, best
    )
    assert gain + np.square(residuals @ X + model.coef_[0]).sum() / 2 < 1e-3


def test_a_timestamp_in_wide_sparse_data_stands_in_for_a_missing_intercept():
    X, y = tables.tfidf(2000, 20_000, words=30)
    stamps = 1.7e9 + np.random.default_rng(0).random((2000, 1))
    stamped = sparse.hstack([X[:, 1:], stamps]).tocsr()
    model = jg.LogisticRegression(fit_intercept=False).fit(stamped, y)
    X.data[X.indices == 0] = 0
    plain = jg.LogisticRegression().fit(X, y)
    assert baseline.objective(stamped, y, model.coef_, 0) == pytest.approx(
        baseline.objective(X, y, plain.coef_, plain.intercept_), abs=1e-3
    )


def test_a_small_sparse_table_is_fitted_as_a_dense_one(monkeypatch):
    monkeypatch.undo()
    X, y = tables.dense(400, 3)
    dense = jg.LogisticRegression().fit(X.astype(float), y)
    np.testing.assert_array_equal(
        jg.LogisticRegression().fit(sparse.csr_array(X), y).coef_, dense.coef_
    )


def test_a_sparse_pass_in_blocks_equals_one_in_one_piece(monkeypatch):
    X, y = tables.dense(400, 3)
    whole = jg.LogisticRegression().fit(X, y)
    monkeypatch.setattr(passes, "_BLOCK_BYTES", 4 << 10)
    blocked = jg.LogisticRegression().fit(sparse.csr_array(X), y)
    np.testing.assert_allclose(blocked.coef_, whole.coef_, atol=1e-7)


@pytest.mark.parametrize(
    ("rows", "columns", "l1_ratio"), [(300, 12, 1), (40_000, 60, 1), (90, 400, 0.5)]
)
def test_l1_matches_a_bounded_smooth_solve(rows, columns, l1_ratio):
    X, y = tables.dense(rows, columns)
    X64, alpha = X.astype(np.float64), rows**0.5 / 2

    def split(z):
        w = z[:columns] - z[columns:-1]
        value, slopes, slope = baseline.value_and_gradient(X64, y, w, z[-1])
        smooth = alpha * (1 - l1_ratio) * w - slopes
        penalty = alpha * (l1_ratio * z[:-1].sum() + (1 - l1_ratio) / 2 * w @ w)
        return penalty - value, np.r_[np.r_[smooth, -smooth] + alpha * l1_ratio, -slope]

    bounds = [(0, None)] * 2 * columns + [(None, None)]
    best = optimize.minimize(split, np.zeros(len(bounds)), jac=True, bounds=bounds, tol=1e-14)
    model = jg.LogisticRegression(alpha, l1_ratio).fit(X, y)
    assert (
        baseline.objective(X, y, model.coef_, model.intercept_, alpha, l1_ratio) < best.fun + 1e-3
    )
    assert 0 < np.count_nonzero(model.coef_) < columns


def test_l1_with_many_classes_meets_the_optimality_conditions():
    X, y = datasets.load_wine(return_X_y=True)
    model = jg.LogisticRegression(2.0, 1.0).fit(X, y)
    pull, coef = (np.eye(3)[y] - model.predict_proba(X)).T @ X, model.coef_
    np.testing.assert_allclose(pull[coef != 0], 2 * np.sign(coef[coef != 0]), atol=1e-5)
    assert np.abs(pull).max() < 2 + 1e-5


@pytest.mark.parametrize("seed", range(8))
def test_convergence_is_never_claimed_short_of_the_optimum(seed, excess):
    X, y = tables.dense(100, 3, "raw", seed=seed)
    X[seed, seed % 3] = 99_999_999
    for steps in (1, 4, 9, 14, None):
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = jg.LogisticRegression(max_iter=steps).fit(X, y)
        assert bool(caught) != model.converged_
        assert not model.converged_ or excess(model, X, y) < 1e-3
    assert model.converged_


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("fill", [1e14, 1e20, 9.97e36])
def test_a_fill_value_on_the_right_side_is_as_good_as_no_row(fill, alpha):
    X, y = tables.dense(400, 3)
    clean = jg.LogisticRegression(alpha).fit(X[1:], y[1:])
    X[0, 0], y[0] = fill, clean.coef_[0, 0] > 0
    np.testing.assert_allclose(jg.LogisticRegression(alpha).fit(X, y).coef_, clean.coef_, atol=1e-5)


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("fill", [1e14, 3e38])
def test_a_fill_value_on_the_wrong_side_is_as_good_as_no_column(fill, label):
    X, y = tables.dense(400, 3)
    coef, _ = baseline.newton(X[1:, 1:], y[1:])
    X[0, 0], y[0] = fill * (1 - 2 * label) * np.sign(baseline.newton(X, y)[0][0, 0]), label
    np.testing.assert_allclose(jg.LogisticRegression().fit(X, y).coef_[0], [0, *coef[0]], atol=1e-5)


def test_warm_starts_do_not_hide_separation():
    X, _ = tables.dense(400, 3)
    model = jg.LogisticRegression(alpha=0, warm_start=True)
    for _ in range(20):
        with pytest.warns(jg.ConvergenceWarning, match="separation"):
            model.fit(X, X[:, 0] > 0)


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_array])
def test_units_and_offsets_change_no_probability(as_matrix):
    X, y = tables.dense(400, 3)
    X = X.astype(np.float64)
    raw = as_matrix(X * [1e-5, 86400, 100] + [0, 1.7e9, 1.7e9])
    plain = jg.LogisticRegression(alpha=0).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(
        jg.LogisticRegression(alpha=0).fit(raw, y).predict_proba(raw), plain, atol=1e-6
    )


def test_float32_timestamps_are_predicted_without_cancellation():
    X, y = tables.dense(400, 3)
    X[:, 0] = 1.7e9 + 86400 * X[:, 0]
    model = jg.LogisticRegression().fit(X, y)
    exact = special.expit(X.astype(np.float64) @ model.coef_[0] + model.intercept_)
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], exact, atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(jnp.asarray(X))[:, 1], exact, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([1, 2, 3, 4], [0, 0, 1, 1]),
        ([0, 0, 0, 1, 1], [0, 1, 0, 1, 1]),
        ([0, 0, 5, 5, 5], [0, 1, 1, 1, 1]),
    ],
)
def test_separation_is_named(x, y, dtype):
    with pytest.warns(jg.ConvergenceWarning, match="separation.*alpha > 0"):
        model = jg.LogisticRegression(alpha=0).fit(np.array(x, dtype)[:, None], y)
    assert not model.converged_
    assert np.isfinite(model.coef_).all()


def test_separation_by_one_rare_dummy_among_many_rows_is_named():
    X, y = awkward("sorted")
    X[:, 7] = np.arange(len(X)) >= len(X) - 2
    with pytest.warns(jg.ConvergenceWarning, match="separation"):
        jg.LogisticRegression(alpha=0).fit(X, y)


@pytest.mark.parametrize("extra", ["repeated", "constant", "a rounded sum"])
def test_a_redundant_column_changes_no_probability(extra):
    X, y = tables.dense(400, 3)
    column = {"repeated": X[:, 0], "constant": np.full(400, 7), "a rounded sum": X[:, 0] + X[:, 1]}
    more = np.column_stack([X, column[extra]]).astype(np.float32)
    model = jg.LogisticRegression(alpha=0).fit(more, y)
    assert np.isfinite(model.coef_).all()
    plain = jg.LogisticRegression(alpha=0).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(
        model.predict_proba(more), plain, atol=2e-2 if "sum" in extra else 1e-6
    )


@pytest.mark.parametrize("seconds", [1, 30])
def test_a_ridge_fits_the_difference_of_two_timestamps_or_says_that_it_may_not(seconds):
    X, y = tables.dense(400, 3)
    start = 1.7e9 + 3e7 * X[:, 2].astype(float)
    stamps = np.c_[start, start + seconds * X[:, 0], X[:, 1]]
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = jg.LogisticRegression(fit_intercept=False).fit(stamps, y)
    # The same objective in coordinates that are well conditioned.
    back = np.array([[1e-9, -1 / seconds, 0], [0, 1 / seconds, 0], [0, 0, 1]])
    plain = np.c_[start * 1e-9, (stamps[:, 1] - start) / seconds, X[:, 1]]
    best = optimize.minimize(
        lambda v: np.logaddexp(0, (1 - 2 * y) * (plain @ v)).sum() + np.square(back @ v).sum() / 2,
        np.zeros(3),
    )
    assert bool(caught) != model.converged_
    gap = baseline.objective(stamps, y, model.coef_, 0) - best.fun
    assert gap < (1e-3 if model.converged_ else 0.1)


def test_no_intercept_means_none():
    X, y = tables.dense(400, 3, "raw")
    model = jg.LogisticRegression(fit_intercept=False).fit(X, y)
    assert model.intercept_ == 0
    slopes = baseline.value_and_gradient(X.astype(np.float64), y, model.coef_[0], 0.0)[1]
    np.testing.assert_allclose(slopes, model.coef_[0], atol=1e-5)


@pytest.mark.parametrize(
    ("columns", "weighted"), [(128, False), (100, True), (37, False), (600, False)]
)
def test_a_pass_over_a_large_device_array_equals_numpy(columns, weighted):
    # On a Hopper GPU, with JAXGRAD_UNCHECKED_KERNELS=1, this is the fused kernel.
    if not weighted and jax.default_backend() == "cpu":
        pytest.skip("The other widths differ only in that kernel.")
    X, y = tables.dense(17_000_003 // columns, columns, "independent")
    weights = np.arange(len(y)) % 3 if weighted else np.ones(len(y))
    model = jg.LogisticRegression(alpha=0, solver="gd", learning_rate=1.0, max_iter=2)
    with pytest.warns(jg.ConvergenceWarning):
        model.fit(jnp.asarray(X), jnp.asarray(y), weights if weighted else None)
    X, y = (np.repeat(each, weights.astype(int), axis=0) for each in (X.astype(np.float64), y))
    coef, intercept = baseline.gradient_ascent(X, y, 1.0, 2, alpha=0)
    np.testing.assert_allclose(
        np.append(model.coef_, model.intercept_), [*coef, intercept], atol=1e-6
    )
    loss = baseline.objective(X, y, coef, intercept, 0)
    assert model.log_likelihoods_[-1] == pytest.approx(-loss / len(y), rel=1e-6)
