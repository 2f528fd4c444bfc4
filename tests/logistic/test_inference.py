import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse

import jaxgrad as jg
from bench import tables
from jaxgrad.runtime import backend

pytestmark = pytest.mark.usefixtures("quick_compiler")

X, y = tables.dense(400, 3, "raw")


def summary(X, y, **options):
    return jg.LogisticRegression(alpha=0, **options).fit(X, y).summary(X, y)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_table_equals_statsmodels(intercept):
    table = summary(X, y, fit_intercept=intercept)
    truth = sm.Logit(y, sm.add_constant(X.astype(float)) if intercept else X.astype(float)).fit(
        disp=0
    )
    assert table.names == ["intercept", "x0", "x1", "x2"][not intercept :]
    ours = table.coef, table.std_err, table.z, table.p_value, table.ci, table.log_likelihood
    theirs = truth.params, truth.bse, truth.tvalues, truth.pvalues, truth.conf_int(), truth.llf
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-6)
    assert len(str(table).splitlines()) == len(table.names) + 4


def test_many_classes_are_set_against_the_first_as_in_statsmodels():
    X, y = tables.dense(400, 3, "raw", classes=3)
    table, truth = summary(X, y), sm.MNLogit(y, sm.add_constant(X.astype(float))).fit(disp=0)
    assert table.names[4] == "2: intercept"
    np.testing.assert_allclose(table.coef, truth.params.T.ravel(), rtol=1e-6)
    np.testing.assert_allclose(table.std_err, truth.bse.T.ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    ("extra", "named"), [(2 * X[:, 1], "'b', 'd'"), (np.full(400, 7), "'intercept', 'd'")]
)
def test_collinear_columns_are_named_and_the_others_keep_their_errors(extra, named):
    frame = pd.DataFrame(X, columns=list("abc")).assign(d=extra)
    with pytest.warns(UserWarning, match=f"columns {named} are collinear"):
        table = summary(frame, y)
    assert np.isnan(table.std_err).sum() == 2
    np.testing.assert_allclose(table.std_err[[1, 3]], summary(X, y).std_err[[1, 3]], rtol=1e-6)


def test_a_level_with_no_weight_is_not_the_baseline():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "town": np.array(list("PQRR") * 100)})
    kept = (frame["town"] != "P").to_numpy()
    model = jg.LogisticRegression(alpha=0).fit(frame, y, kept)
    with pytest.warns(UserWarning, match=r"columns 'town\[P\]' are"):
        table = model.summary(frame, y, kept)
    columns = np.column_stack([X[:, :2], frame["town"] == "R"]).astype(float)
    truth = sm.Logit(y[kept], sm.add_constant(columns[kept])).fit(disp=0)
    np.testing.assert_allclose(table.std_err[:4], truth.bse, rtol=1e-6)


def test_a_separating_column_is_named():
    frame = pd.DataFrame(X, columns=list("abc")).assign(leak=y * (np.arange(400) < 20))
    with pytest.warns(jg.ConvergenceWarning):
        model = jg.LogisticRegression(alpha=0).fit(frame, y)
    with pytest.warns(UserWarning, match="separation: 'leak' predict"):
        assert np.isnan(model.summary(frame, y).std_err).tolist() == [False] * 4 + [True]


def test_a_penalised_fit_and_other_rows_are_refused():
    model = jg.LogisticRegression().fit(X, y)
    with pytest.raises(ValueError, match="alpha=0"):
        model.summary(X, y)
    with pytest.raises(ValueError, match="alpha=0"):
        model.set_params(alpha=0).summary(X, y)
    with pytest.raises(ValueError, match="not at the optimum"):
        model.fit(X, y).summary(X, y[::-1])


GROUPS = np.random.default_rng(0).integers(0, 37, 400)
WIDE = sm.add_constant(X.astype(float))


def options_of(cov_type, groups=GROUPS):
    """Ours, and those of statsmodels."""
    if cov_type != "cluster":
        return {"cov_type": cov_type}, {"cov_type": cov_type}
    return {"cov_type": cov_type, "groups": groups}, {
        "cov_type": cov_type,
        "cov_kwds": {"groups": groups},
    }


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "cluster"])
def test_covariances_and_criteria_equal_statsmodels_with_an_offset(cov_type, form):
    rows, (ours, theirs) = np.c_[X, np.log(1 + GROUPS) - 3], options_of(cov_type)
    model = jg.LogisticRegression(alpha=0, offset=3).fit(form(rows), y)
    table = model.set_params(offset=None).summary(form(rows), y, level=0.9, **ours)
    truth = sm.Logit(y, WIDE, offset=rows[:, 3]).fit(disp=0, **theirs)
    assert table.names == ["intercept", "x0", "x1", "x2"]
    for mine, other in [
        (table.cov, truth.cov_params()),
        (table.ci, truth.conf_int(0.1)),
        (table.odds_ratio, np.exp(truth.params)),
        ([table.log_likelihood, table.aic, table.bic], [truth.llf, truth.aic, truth.bic]),
    ]:
        np.testing.assert_allclose(mine, other, rtol=1e-6)


@pytest.mark.parametrize("cov_type", ["HC0", "cluster"])
def test_many_classes_get_the_sandwich_of_statsmodels(cov_type):
    (X, y), (ours, theirs) = tables.dense(400, 3, "raw", classes=3), options_of(cov_type)
    table = jg.LogisticRegression(alpha=0).fit(X, y).summary(X, y, **ours)
    truth = sm.MNLogit(y, sm.add_constant(X.astype(float))).fit(disp=0, **theirs)
    np.testing.assert_allclose(table.std_err, truth.bse.T.ravel(), rtol=1e-6)
    np.testing.assert_allclose([table.aic, table.bic], [truth.aic, truth.bic])


def test_hc1_is_hc0_times_n_over_n_less_k():
    model = jg.LogisticRegression(alpha=0).fit(X, y)
    hc0, hc1 = (model.summary(X, y, cov_type=each).cov for each in ("HC0", "HC1"))
    np.testing.assert_allclose(hc1, hc0 * 400 / 396)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1", "cluster"])
def test_weights_count_as_rows_whole_or_in_batches(cov_type, monkeypatch):
    weights, towns = np.arange(400) % 3 * (GROUPS != 5), np.char.add("town ", GROUPS.astype(str))
    repeated = [np.repeat(each, weights, axis=0) for each in (X, y, towns)]
    model = jg.LogisticRegression(alpha=0).fit(X, y, weights)
    expected = model.summary(*repeated[:2], **options_of(cov_type, repeated[2])[0])
    monkeypatch.setattr(backend, "KEPT_BYTES", 0)
    batches = list(zip(*(np.split(each, [150]) for each in (X, y, weights)), strict=True))
    for rows in (X, y, weights), (lambda: batches,):
        table = model.summary(*rows, **options_of(cov_type, towns)[0])
        np.testing.assert_allclose(table.cov, expected.cov, rtol=1e-6)
        assert table.bic == pytest.approx(expected.bic)


def test_groups_still_count_an_empty_row():
    model = jg.LogisticRegression(alpha=0).fit(X, y)
    rows, labels, groups = (np.insert(1.0 * each, 7, np.nan, axis=0) for each in (X, y, GROUPS))
    np.testing.assert_allclose(
        model.summary(rows, labels, cov_type="cluster", groups=pd.Series(groups)).cov,
        model.summary(X, y, cov_type="cluster", groups=GROUPS).cov,
    )


def test_robust_errors_survive_a_redundant_and_a_separating_column():
    rows = np.c_[X, 2 * X[:, 0], y * (np.arange(400) < 20)]
    with pytest.warns(UserWarning, match="separation|collinear"):
        table = jg.LogisticRegression(alpha=0).fit(rows, y).summary(rows, y, cov_type="HC0")
    kept = rows[:, 4] == 0
    truth = sm.Logit(y[kept], WIDE[kept]).fit(disp=0, cov_type="HC0")
    expected = [truth.bse[0], np.nan, *truth.bse[2:], np.nan, np.nan]
    np.testing.assert_allclose(table.std_err, expected, rtol=1e-6)


def test_the_table_prints_its_class_and_level_and_becomes_a_frame():
    labels = np.array(["died", "lived"])[y]
    table = jg.LogisticRegression(alpha=0).fit(X, labels).summary(X, labels, level=0.9)
    heading, titles, *_ = str(pickle.loads(pickle.dumps(table))).splitlines()
    assert heading == "Log-odds of 'lived' against 'died'"
    assert titles.split()[-2:] == ["5%", "95%"]
    frame = table.to_frame()
    assert list(frame.index) == table.names
    np.testing.assert_array_equal(frame[["ci_lower", "ci_upper"]], table.ci)
    np.testing.assert_array_equal(frame["odds_ratio"], table.odds_ratio)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "HC3"}, "cov_type is 'HC3'"),
        ({"cov_type": "cluster"}, "needs groups"),
        ({"groups": GROUPS}, "groups does nothing"),
        ({"cov_type": "cluster", "groups": GROUPS[1:]}, "400 and 399"),
        ({"cov_type": "cluster", "groups": 0 * GROUPS}, "only one value"),
        ({"cov_type": "cluster", "groups": np.where(GROUPS, GROUPS, np.nan)}, "groups has NaN"),
        ({"cov_type": "HC1", "sample_weight": np.full(400, 1 / 400)}, "Scale the weights up"),
        ({"level": 95}, "level is 95"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jg.LogisticRegression(alpha=0).fit(X, y).summary(X, y, **options)
