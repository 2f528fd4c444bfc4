import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import jaxgrad as jg
from bench import tables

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
