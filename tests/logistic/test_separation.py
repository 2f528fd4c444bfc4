import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import linalg, optimize, sparse
from sklearn import datasets

import jaxgrad as jg
from bench import tables
from jaxgrad.logistic import separation, working_set

RANDOM = np.random.default_rng(0)
NOISE, TOWN = RANDOM.normal(size=500), RANDOM.choice(list("PQRS"), 500)
FRAME, EVENT = pd.DataFrame({"noise": NOISE, "town": TOWN}), RANDOM.random(500) < 0.4


def fitted(X, y, weights=None, **options):
    """Return the model, its table if it has one, and all that they warned of."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = jg.LogisticRegression(alpha=0, **options).fit(X, y, weights)
        table = None if "max_iter" in options else model.summary(X, y, weights)
    return model, table, [str(each.message) for each in caught]


def blamed(X, y, **options):
    model, table, (at_fit, *_, note) = fitted(X, y, **options)
    assert not model.converged_
    assert "There is separation" in at_fit
    return note.split("separation: ")[1].split(" predict")[0], table


def by_linear_programme(X, y):
    """Whether any constraint can be strict, and which coefficients the ties leave open."""
    classes, y = np.unique(y, return_inverse=True)
    ones = np.eye(len(classes))[:, 1:]
    rivals = [np.delete(ones, label, axis=0) for label in y]
    A = np.vstack([np.kron(ones[k] - rest, x) for x, k, rest in zip(X, y, rivals, strict=True)])
    count, size = A.shape
    found = optimize.linprog(
        np.r_[np.zeros(size), -np.ones(count)],
        sparse.hstack([-A, sparse.eye(count)]),
        np.zeros(count),
        bounds=[(None, None)] * size + [(0, 1)] * count,
    )
    strict = found.x[size:] > 0.5
    null = linalg.null_space(np.vstack([A[~strict], np.zeros(size)]), 1e-10)
    return strict.any(), np.abs(null).max(axis=1, initial=0) > 1e-8


@pytest.mark.parametrize("few_rows", [False, True])
def test_the_verdict_and_the_lost_errors_are_those_of_a_linear_programme(few_rows, monkeypatch):
    if few_rows:
        monkeypatch.setattr(working_set, "_LEAST_PAIRS", 1)
        monkeypatch.setattr(working_set, "_ROWS_EACH", 1)
    verdicts = []
    for seed in range(40):
        random = np.random.default_rng([seed, few_rows])
        classes, shape = random.choice([2, 2, 3]), (random.integers(30, 70), random.integers(1, 6))
        X = [random.integers(-2, 3, shape), random.random(shape) < 0.2, random.normal(size=shape)]
        X = X[seed % 3].astype(float)
        margins = X @ random.normal(size=(shape[1], classes)) * random.choice([0.5, 2, 8])
        y = (margins + random.gumbel(size=margins.shape)).argmax(axis=1)
        weights, intercept = random.integers(0, 9, len(y)), seed % 5 > 0
        used = weights > 0
        expected, lost = by_linear_programme(
            sm.add_constant(X, has_constant="add")[used, 1 - intercept :], y[used]
        )
        raw = (sparse.csr_array if seed % 2 else np.asarray)(
            X * 2.0 ** random.integers(-20, 20, shape[1])
        )
        model, table, notes = fitted(raw, y, weights, fit_intercept=intercept)
        assert any("separation" in note for note in notes) == expected != model.converged_, seed
        np.testing.assert_array_equal(np.isnan(table.std_err), lost, str(seed))
        # The verdict needs no fit.
        notes = fitted(raw, y, weights, fit_intercept=intercept, max_iter=0)[2]
        assert any("separation" in note for note in notes) == expected, seed
        verdicts.append(expected)
    assert 10 < sum(verdicts) < 30


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_that_is_positive_only_in_one_class_is_named(dtype):
    random = np.random.default_rng(0)
    spent = np.where(random.random(1319) < 0.76, random.lognormal(4.8, 1.3, 1319), 0)
    card = (spent > 0) | (random.random(1319) < 0.07)
    names, table = blamed(pd.DataFrame({"expenditure": spent.astype(dtype)}), card)
    assert names == "'expenditure'"
    counts = np.bincount(card[spent == 0])
    np.testing.assert_allclose(table.std_err, [np.sqrt(sum(1 / counts)), np.nan], rtol=1e-6)


@pytest.mark.parametrize("empty", ["P", "R", "PR"])
def test_levels_with_no_events_are_named_and_the_noise_keeps_its_error(empty):
    kept = ~np.isin(TOWN, list(empty))
    names, table = blamed(FRAME, EVENT & kept)
    assert names == ", ".join(f"'town[{level}]'" for level in empty)
    truth = sm.Logit(EVENT[kept], pd.get_dummies(FRAME[kept]).astype(float)).fit(disp=0)
    expected = truth.params["noise"], truth.bse["noise"]
    np.testing.assert_allclose([table.coef[1], table.std_err[1]], expected, rtol=1e-6)
    assert np.isnan(table.std_err).sum() == (4 if "P" in empty else 1)


def test_the_right_dummy_is_named_although_it_is_redundant():
    for level in "PQRS":
        assert blamed(pd.get_dummies(FRAME), EVENT & (level != TOWN))[0] == f"'town_{level}'"


def test_a_level_that_lacks_one_of_three_classes_spoils_only_that_class():
    y = np.arange(500) % np.where(TOWN == "P", 2, 3)
    names, table = blamed(FRAME, y)
    assert names == "'town[P]'"
    assert np.isnan(table.std_err).tolist() == [False] * 5 + [True, False, True, True, True]


def test_complete_separation_is_blamed_on_the_columns_that_it_needs():
    X, _ = tables.dense(500, 10, "independent")
    assert blamed(X, X[:, 3] > 0.2)[0] == "'x3'"
    assert blamed(X, X[:, 3] + X[:, 5] > 0.2)[0] == "'x3', 'x5'"
    iris = datasets.load_iris(return_X_y=True, as_frame=True)
    assert blamed(*iris)[0] == "'petal length (cm)', 'petal width (cm)'"


@pytest.mark.parametrize("overlap", [1e-3, 1e-8, 0, -1e-8])
def test_the_least_overlap_of_the_classes_decides(overlap):
    x = np.r_[0.3, 0.3 + overlap, NOISE]
    model, _, notes = fitted(x[:, None], np.r_[1, 0, NOISE > 0.3])
    assert model.converged_ == (overlap > 0) == (not notes)


@pytest.mark.parametrize("exception", [False, True])
def test_one_row_among_many_decides(exception):
    X, y = tables.dense(20_000, 3)
    X[:, 2] = y * (np.arange(20_000) % 7 == 0)
    X[np.flatnonzero(y == 0)[5001], 2] = exception
    model, table, _ = fitted(X, y)
    assert model.converged_ == exception
    assert np.isnan(table.std_err).tolist() == [False] * 3 + [not exception]


def test_a_fit_that_is_not_separated_is_its_own_proof(monkeypatch):
    monkeypatch.delattr(separation, "widest")
    monkeypatch.delattr(working_set, "extended")
    for classes in 2, 3:
        assert fitted(*tables.dense(20_000, 10, "raw", classes=classes))[0].converged_


def test_a_small_gradient_does_not_pass_for_convergence_under_separation():
    options = {"solver": "gd", "tol": 1e-3, "max_iter": 1000}
    assert "separation" in fitted(FRAME, EVENT & (TOWN != "P"), **options)[2][0]


@pytest.mark.parametrize("seed", [6, 20, 24])
def test_summary_takes_a_fit_that_has_run_far_along_a_separation(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(40, 2))
    y = (10 * X @ random.normal(size=(2, 4)) + random.gumbel(size=(40, 4))).argmax(axis=1)
    names, table = blamed(np.c_[X, random.random((40, 3)) < 0.1], y)
    assert names
    assert np.isnan(table.std_err).any()
