"""The work of `solver="auto"`, counted in passes over all the rows.

A plan whose curvature is wrong still reaches the optimum, by many more steps or by falling back on
Newton's method. So only these counts show it.
"""

import collections

import jax
import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits

import jaxgrad as jg
from bench import tables
from jaxgrad.data.sources import Source
from jaxgrad.logistic.likelihood import hessian_terms
from jaxgrad.logistic.objective import PenalisedLoss, evaluate
from jaxgrad.logistic.passes import Design
from jaxgrad.logistic.problem import prepare
from jaxgrad.logistic.solvers.newton import NewtonOrBfgs, fit_roughly, newton_step


@pytest.fixture
def count_passes(monkeypatch):
    """Return a function that fits, and counts all the passes and those that sum a Hessian."""
    sweep, counts = Design.sweep, collections.Counter()

    def counted(design, *args, **options):
        sums = sweep(design, *args, **options)
        if design.rows.count == counts["rows"]:
            counts.update(passes=1, hessians=int(sums.outer is not None))
        return sums

    def count(X, y, model=None, **options):
        counts["rows"] = len(y)
        monkeypatch.setattr(Design, "sweep", counted)
        model = (model or jg.LogisticRegression(**options)).fit(X, y)
        assert model.converged_
        assert counts["passes"] > model.n_iter_, "Some passes were not counted."
        return counts["passes"], counts["hessians"]

    return count


def in_mixed_units(X, y):
    units = 10 ** np.random.default_rng(0).uniform(0, 2, X.shape[1])
    return sparse.csr_array(X * units), y


# Each bound is about a third over the count, which rounding moves by a pass or two.
@pytest.mark.parametrize(
    ("table", "options", "most"),
    [
        pytest.param(lambda: tables.dense(30_011, 60, "raw"), {}, 8, id="tall"),
        pytest.param(
            lambda: tables.dense(30_011, 60), {"alpha": 80, "l1_ratio": 1}, 12, id="lasso"
        ),
        pytest.param(lambda: tables.dense(12_000, 40, "raw", classes=6), {}, 16, id="many classes"),
        pytest.param(lambda: tables.dense(150, 700, "raw"), {}, 190, id="wide, raw"),
        pytest.param(lambda: tables.dense(150, 700), {}, 62, id="wide"),
        pytest.param(lambda: in_mixed_units(*tables.tfidf(2000, 20_000, 30)), {}, 60, id="sparse"),
    ],
)
def test_a_large_fit_takes_few_passes_and_no_hessian_of_all_rows(
    count_passes, table, options, most
):
    passes, hessians = count_passes(*table(), **options)
    assert hessians == 0
    assert passes <= most


def test_classes_that_grow_certain_take_few_passes(count_passes):
    passes, _ = count_passes(*load_digits(return_X_y=True))
    assert passes <= 90  # With the preconditioner of the start it takes 240.


def test_a_long_path_takes_under_two_passes_a_penalty(count_passes):
    model = jg.LogisticRegressionCV(np.logspace(3, -3, 40), cv=2)
    passes, _ = count_passes(*tables.dense(12_000, 30), model)
    assert passes <= 2 * 3 * 40


def test_a_small_fit_takes_a_few_newton_steps(count_passes):
    passes, _ = count_passes(*tables.dense(400, 3, "raw"))
    assert passes <= 10


@pytest.mark.parametrize("l1_ratio", [0, 0.5])
def test_a_rough_fit_recovers_from_newton_steps_that_overshoot(l1_ratio):
    X, y = tables.dense(400, 3)
    best = jg.LogisticRegression(l1_ratio=l1_ratio).fit(X, y)
    with jax.enable_x64(True):
        source = Source.of(X.astype(float)).with_targets(y.astype(np.int8), None)
        problem = prepare(source, 2, intercept=True)
        penalty, x = problem.penalty(1, l1_ratio), problem.centred(best.coef_, best.intercept_)
        objective = PenalisedLoss(problem.design, penalty.l2, hessian_terms)
        model, start = NewtonOrBfgs(None, penalty, 1e-12, 1), x + np.array([0, 0, 0, 12])
        here = evaluate(objective, start)
        step, _ = newton_step(model, here.curvature, start, here.grad)
        assert evaluate(objective, start + step).value > 10 * here.value
        found, _ = fit_roughly(objective, model, start, 14, 1e-9)
    np.testing.assert_allclose(found, x, atol=1e-4)
