"""Proximal Newton on a working set: its answers, and its work on correlated columns."""

import collections

import numpy as np
import pytest
from scipy import sparse, special

import jaxgrad as jg
from bench import tables
from jaxgrad.data.sources import Source
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.problem import prepare
from jaxgrad.logistic.solvers import auto, lasso


@pytest.fixture
def work(monkeypatch):
    """Counts of the passes over the rows, and of the products with a working set's Hessian."""
    counts = collections.Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*args, **options):
            counts[name] += 1
            return original(*args, **options)

        monkeypatch.setattr(owner, name, counted)

    count(Design, "sweep")
    count(lasso.WorkingSet, "times")
    return counts


def assert_optimal(model, X, y, weights=1.0):
    """Check the optimality conditions in float64, to a share of the L1 weight."""
    X, l1 = X.astype(float), model.alpha * model.l1_ratio
    margins = X @ model.coef_.T + model.intercept_
    p = special.expit(margins) if margins.shape[1] == 1 else special.softmax(margins, axis=1)
    residuals = (np.eye(len(model.classes_))[y][:, -p.shape[1] :] - p).T * weights
    pull = (residuals @ X - (model.alpha - l1) * model.coef_) / l1
    miss = np.where(model.coef_ == 0, np.maximum(abs(pull) - 1, 0), pull - np.sign(model.coef_))
    assert model.converged_
    assert abs(np.delete(miss, [] if model.offset is None else model.offset, axis=1)).max() < 0.02
    assert not model.fit_intercept or abs(residuals.sum(axis=1)).max() < 0.02 * l1


def test_a_lasso_on_a_blur_takes_few_passes_and_no_more_for_a_looser_tol(work):
    X, y = tables.blurred(10_000)
    assert_optimal(jg.LogisticRegression(1, 1).fit(X, y), X, y)
    usual = work.copy()
    assert usual["sweep"] <= 18
    assert 0 < usual["times"] <= 1600
    for tol in (1e-6, 1e-3, 0.1):
        work.clear()
        assert jg.LogisticRegression(1, 1, tol=tol).fit(X, y).converged_
        assert work <= usual


@pytest.mark.parametrize("seed", range(12))
def test_any_table_on_a_working_set_meets_the_optimality_conditions(seed, work):
    rng = np.random.default_rng(seed)
    classes = 2 if seed % 3 else 3
    X, y = tables.dense(int(rng.integers(150, 500)), 220, classes=classes, seed=seed)
    X[:, 1], X[:, 2] = X[:, 0], 3
    X = sparse.csr_array(X * (rng.random(X.shape) < rng.choice([0.02, 0.3]))) if seed % 2 else X
    weights = rng.integers(0, 4, len(y)) if rng.random() < 0.5 else np.ones(len(y))
    model = jg.LogisticRegression(
        alpha=rng.uniform(1, 4),
        l1_ratio=rng.choice([0.5, 1]),
        fit_intercept=bool(rng.random() < 0.7),
        tol=1e-9,
        offset=7 if classes == 2 and rng.random() < 0.5 else None,
    )
    assert_optimal(model.fit(X, y, weights), X, y, weights)
    assert work["times"]


@pytest.mark.parametrize("seed", range(2))
def test_a_working_set_does_not_stall_on_sparse_columns_far_from_zero(seed, monkeypatch):
    every = auto.stages
    monkeypatch.setattr(auto, "stages", lambda *given: [next(every(*given))])
    monkeypatch.setattr("jaxgrad.logistic.problem._DENSE_CELLS", 0)
    rng = np.random.default_rng(seed)
    X, y = tables.dense(150, 250, "correlated", seed=seed)
    X = X / X.std(axis=0) + 10 ** rng.uniform(0, 3, 250) * (rng.random(250) < 0.3)
    X = sparse.csr_array(X * 10 ** rng.uniform(-3, 5, 250))
    assert jg.LogisticRegression(1, 1).fit(X, y).converged_


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("classes", [2, 4])
def test_a_dense_working_set_forms_its_hessian_for_any_classes(classes, intercept, monkeypatch):
    rng, count = np.random.default_rng(0), 1500
    X, targets = (
        rng.normal(1, size=(count, 6)),
        (rng.integers(0, classes, count), rng.random(count)),
    )
    problem = prepare(Source.of(X).with_targets(*targets), classes, intercept=intercept)
    mask = rng.random(problem.shape) < 0.6
    mask[:, -1] = True
    x, l2 = (mask * rng.normal(size=mask.shape)).ravel(), problem.penalty(2, 0.5).l2
    formed = lasso.WorkingSet(lasso.Columns(problem), problem.design, l2, x, mask)
    monkeypatch.setattr(lasso, "_DENSE_GRAM", 0)
    free = lasso.WorkingSet(lasso.Columns(problem), problem.design, l2, x, mask)
    np.testing.assert_allclose(formed.gram, [*map(free.times, np.eye(mask.sum()))], atol=1e-9)
    np.testing.assert_allclose(formed.diagonal, free.diagonal)


def test_the_active_set_method_minimises_a_quadratic_within_its_orthant():
    rng = np.random.default_rng(0)
    roots, grad = rng.normal(size=(60, 40)) @ tables.mixing(40), 9 * rng.normal(size=40)
    matrix, x = roots.T @ roots, rng.normal(size=40) * (rng.random(40) < 0.5)

    def solve(residual, free, _):
        step = np.zeros(40)
        step[free] = np.linalg.solve(matrix[np.ix_(free, free)], residual[free])
        return step, True

    side, free = lasso.sides(x, grad, np.ones(40))
    with np.errstate(all="ignore"):
        step = lasso.orthant_step(matrix.dot, solve, x, grad, side, free)
    inside, multipliers = (x + step) * side, (grad + matrix @ step) * side
    assert 0 < np.count_nonzero(inside) < 40
    assert inside.min() >= 0
    assert multipliers.min() > -1e-9
    np.testing.assert_allclose(inside * multipliers, 0, atol=1e-9)
