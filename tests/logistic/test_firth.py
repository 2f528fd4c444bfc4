import numpy as np
import pytest
from scipy import optimize, sparse, special

import jaxgrad as jg
from bench import tables


def firth(**options):
    return jg.LogisticRegression(alpha=0, firth=True, **options)


def by_definition(X, y, offset=0):
    """The penalised likelihood's maximum, by SciPy and without derivatives."""
    Z = np.c_[np.ones(len(X)), X]

    def objective(coefs):
        z = Z @ coefs + offset
        information = Z.T * (special.expit(z) * special.expit(-z)) @ Z
        return np.logaddexp(0, (1 - 2 * y) * z).sum() - np.linalg.slogdet(information)[1] / 2

    return optimize.minimize(objective, np.zeros(Z.shape[1]), jac="3-point", tol=1e-9).x


@pytest.mark.parametrize("counts", [[30, 10, 5, 15], [12, 3, 0, 9], [1, 0, 0, 1], [9e5, 2, 7e4, 0]])
def test_a_two_by_two_table_gets_a_half_added_to_each_cell(counts):
    X, y = np.array([[0], [0], [1], [1]]), [0, 1, 0, 1]
    table, halves = firth().fit(X, y, counts).summary(X, y, counts), np.add(counts, 0.5)
    a, b, c, d = halves
    np.testing.assert_allclose(table.coef, np.log([b / a, a * d / (b * c)]), rtol=1e-7)
    np.testing.assert_allclose(table.std_err**2, [1 / a + 1 / b, sum(1 / halves)], rtol=1e-7)
    assert "Firth" in str(table)


@pytest.mark.parametrize("separated", [False, True])
def test_it_maximises_the_penalised_likelihood(separated, loop):
    X, y = tables.dense(60, 3, "independent")
    y = (X[:, 0] > 0).astype(int) if separated else y
    model = firth().fit(X, y)
    assert model.converged_
    np.testing.assert_allclose(model.summary(X, y).coef, by_definition(X, y), atol=1e-5)


def test_units_redundant_columns_sparse_rows_and_batches_change_no_probability():
    X, y = tables.dense(60, 3, "independent")
    expected = firth().fit(X, y).predict_proba(X)
    raw = np.c_[X * [1e-6, 1, 86400] + [0, 0, 1.7e9], 2 * X[:, 1]]
    for model in (
        firth().fit(raw, y),
        firth().fit(sparse.csr_array(raw), y),
        firth().fit_batches([(raw[:25], y[:25]), (raw[25:], y[25:])]),
    ):
        np.testing.assert_allclose(model.predict_proba(raw), expected, atol=1e-6)


def test_it_takes_an_offset():
    X, y = tables.dense(60, 3, "independent")
    table = firth(offset=0).fit(X, y).summary(X, y)
    np.testing.assert_allclose(table.coef, by_definition(X[:, 1:], y, X[:, 0]), atol=1e-5)


def test_what_it_cannot_do_is_refused():
    X, y = tables.dense(60, 3)
    for message, call in [
        ("Pass alpha=0", lambda: jg.LogisticRegression(firth=True).fit(X, y)),
        ("needs two classes", lambda: firth().fit(X, np.arange(60) % 3)),
        ("solver='auto'", lambda: firth(solver="gd").fit(X, y)),
        ("Use fit", lambda: firth().partial_fit(X, y, [0, 1])),
        ("firth=True", lambda: firth().fit(X, y).summary(X, y, cov_type="HC0")),
        ("NaN.* in column 1", lambda: firth().fit(X * [1, np.nan, 1], y)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.warns(jg.ConvergenceWarning, match="max_iter"):
        assert not firth(max_iter=1).fit(X, y).converged_
