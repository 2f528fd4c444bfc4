"""Fast paths under the compiler options that users get, against NumPy, SciPy and closed forms.

These are the paths that other files reach only under `quick_compiler`. A program is reused whatever
the options that it was compiled with, so every test here has shapes that no other file has.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special
from scipy.spatial.distance import cdist
from sklearn.model_selection import KFold

import jaxgrad as jg
from bench import tables
from bench.baselines import logistic as baseline
from bench.baselines.modes import kernel_weights
from jaxgrad.data.sources import Source
from jaxgrad.runtime import backend


@pytest.fixture(autouse=True)
def _compile_with_every_optimisation(compiled):
    assert not jax.config.read("jax_disable_most_optimizations")
    yield
    assert compiled, "An earlier test compiled these programs. Give this one other shapes."


def test_a_batch_of_curve_fits_and_its_derivatives_equal_scipys():
    t = np.linspace(0, 4, 23)
    rng = np.random.default_rng(0)
    sizes, rates = rng.uniform(0.5, 2, (2, 301, 1))
    curves = np.float32(sizes * np.exp(-rates * t) + rng.normal(0, 0.01, (301, 23)))

    def misfit(p, y, xp=jnp):
        return p[0] * xp.exp(-p[1] * t) - y

    def rate(y):
        return jg.least_squares(misfit, jnp.ones(2), args=(y,)).x[1]

    def exact(y):
        return optimize.leastsq(misfit, [1, 1], (y, np), xtol=1e-14, ftol=1e-14)[0][1]

    found, slopes = jax.jit(jax.vmap(jax.value_and_grad(rate)))(curves)
    np.testing.assert_allclose(found, [exact(y) for y in curves], rtol=3e-4)
    y, nudge = curves[-1].astype(float), 1e-3 * np.cos(t)
    change = (exact(y + nudge) - exact(y - nudge)) / 2
    np.testing.assert_allclose(slopes[-1] @ nudge, change, rtol=2e-3)


def chain(size):
    """Return a matrix that couples neighbours, and a convex function that is least at cos(i)."""
    matrix = np.float32(2.5 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1))
    best = np.cos(np.arange(size, dtype=np.float32))
    return matrix, lambda x: jnp.cosh(matrix @ (x - best)).sum()


def test_a_system_of_equations_is_solved_as_scipy_solves_it():
    matrix, _ = chain(37)

    def equations(x):
        return matrix @ x + x**3 - np.arange(37, dtype=np.float32)

    result = jg.find_root(equations, jnp.zeros(37))
    assert result.converged
    np.testing.assert_allclose(result.x, optimize.fsolve(equations, np.zeros(37)), rtol=1e-4)


@pytest.mark.parametrize("size", [11, 131], ids=["factored", "by products"])
def test_newton_reaches_a_known_minimum(size):
    result = jg.minimize(chain(size)[1], jnp.zeros(size), method="newton", tol=1e-4)
    assert result.converged
    np.testing.assert_allclose(result.x, np.cos(np.arange(size)), atol=1e-3)


def test_a_bounded_fit_to_many_rows_equals_scipys():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40_009, 13), np.float32)
    y = np.float32(X @ np.cos(np.arange(13)) + rng.normal(size=len(X)))
    result = jg.minimize(
        lambda w, row: (row[0] @ w - row[1]) ** 2, jnp.ones(13), data=(X, y), lower=0.0
    )
    assert result.converged
    np.testing.assert_allclose(result.x, optimize.nnls(X, y)[0], atol=1e-4)


def test_an_epoch_of_minibatches_adds_up_every_row_once():
    rows = np.random.default_rng(0).random((1013, 7), np.float32)
    options = {"method": "gd", "learning_rate": 32.0, "batch_size": 32, "epochs": 3}
    result = jg.maximize(jnp.dot, jnp.zeros(7), data=rows, **options)
    np.testing.assert_allclose(result.x, 3 * rows.sum(axis=0, dtype=float), rtol=1e-5)


def relative_excess(model, X, y):
    best = baseline.objective(X, y, *baseline.newton(X, y))
    return baseline.objective(X, y, model.coef_, model.intercept_) / best - 1


def test_logistic_sgd_comes_close_to_the_optimum():
    X, y = tables.dense(10_007, 17, "raw")
    model = jg.LogisticRegression(solver="sgd", max_iter=5, random_state=0).fit(X, y)
    assert relative_excess(model, X, y) < 1e-4


@pytest.fixture
def compiled_passes(monkeypatch):
    """Read a small table as one on a device is read."""
    monkeypatch.setattr(Source, "suits_numpy", False)


@pytest.mark.usefixtures("compiled_passes")
def test_a_column_major_table_that_is_read_in_place_reaches_the_optimum(monkeypatch):
    monkeypatch.setattr(backend, "resident_bytes", lambda: 1 << 20)
    X, y = tables.dense(20_011, 19, "raw")
    assert relative_excess(jg.LogisticRegression().fit(np.asfortranarray(X), y), X, y) < 1e-7


@pytest.mark.usefixtures("compiled_passes")
def test_held_out_scores_along_a_path_equal_numpys():
    X, y = tables.dense(307, 11)
    X, folds = X.astype(float), list(KFold(2).split(X))
    model = jg.LogisticRegressionCV([30, 0.3], folds).fit(X, y)

    def score(train, test, alpha):
        fit = baseline.newton(X[train], y[train], alpha)
        return -baseline.objective(X[test], y[test], *fit, 0) / len(test)

    scores = [[score(*fold, alpha) for alpha in (30, 0.3)] for fold in folds]
    np.testing.assert_allclose(model.scores_, scores, rtol=1e-3)


@pytest.mark.usefixtures("compiled_passes")
def test_standard_errors_equal_those_of_numpys_hessian():
    X, y = tables.dense(307, 11)
    X = X.astype(float)
    coef, intercept = baseline.newton(X, y, 0)
    p, rows = special.expit(X @ coef[0] + intercept), np.column_stack([np.ones(len(X)), X])
    errors = np.diagonal(np.linalg.inv(rows.T * p * (1 - p) @ rows)) ** 0.5
    summary = jg.LogisticRegression(alpha=0).fit(X, y).summary(X, y)
    np.testing.assert_allclose(summary.std_err, errors, rtol=1e-6)


def one_step(rows, metric, **options):
    return jg.mode_shift(rows, metric=metric, tol=0, max_steps=1, **options).points


def test_cosine_steps_to_the_mean_direction_of_the_nearest_rows():
    rows = np.random.default_rng(0).normal(size=(307, 29))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    sums = kernel_weights(cdist(rows, rows, "cosine"), "knn", k=9) @ rows
    expected = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    np.testing.assert_allclose(one_step(rows, "cosine", k=9), expected, atol=1e-12)


def test_manhattan_in_many_columns_steps_to_the_median_of_the_nearest_rows():
    rows = np.random.default_rng(0).normal(size=(307, 29))
    nearest = cdist(rows, rows, "cityblock").argsort(axis=1)[:, :9]
    np.testing.assert_allclose(one_step(rows, "manhattan", k=9), np.median(rows[nearest], axis=1))


def test_hamming_steps_to_the_majority_of_the_window():
    rows = np.random.default_rng(0).integers(2, size=(307, 29))
    votes = (cdist(rows, rows, "hamming") <= 0.4) @ (2 * rows - 1)
    expected = np.where(votes == 0, rows, votes > 0)
    np.testing.assert_array_equal(one_step(rows, "hamming", kernel="flat", bandwidth=0.4), expected)


def test_a_jax_distance_steps_to_the_medoid_of_the_nearest_rows():
    rows = np.random.default_rng(0).normal(size=(307, 29))
    distances = cdist(rows, rows, "chebyshev")
    nearest = distances.argsort(axis=1)[:, :9]
    medoids = [each[distances[np.ix_(each, each)].sum(axis=1).argmin()] for each in nearest]
    found = one_step(rows, lambda a, b: jnp.abs(a - b).max(), k=9)
    np.testing.assert_array_equal(found, rows[medoids])
