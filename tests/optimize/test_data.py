"""Objectives over rows of data, in full and in minibatches, and their error bars."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

RNG = np.random.default_rng(0)
T = np.sort(RNG.normal(size=50))
Y = 3 * T - 2 + RNG.normal(0, 0.3, 50)


def line_residual(p, row):
    t, y = row
    return p[0] * t + p[1] - y


def line_loss(p, row):
    return line_residual(p, row) ** 2


def test_a_normal_mean_has_its_standard_error_and_aux_is_averaged(x64):
    # Enough rows for several blocks and a short one.
    rows = RNG.normal(5, 2, 70_001)

    def log_likelihood(p, row):
        return jax.scipy.stats.norm.logpdf(row, p["mean"], p["sigma"]), row > 5

    result = jg.maximize(
        log_likelihood, {"mean": 0, "sigma": 1}, data=rows, has_aux=True, covariance=True
    )
    np.testing.assert_allclose([*result.x.values()], [rows.mean(), rows.std()], rtol=1e-7)
    errors = rows.std() / np.sqrt([len(rows), 2 * len(rows)])
    np.testing.assert_allclose([*result.std_err.values()], errors, rtol=1e-6)
    np.testing.assert_allclose(result.aux, (rows > 5).mean())


def test_least_squares_on_rows_gives_the_regression_table():
    result = jg.least_squares(line_residual, jnp.zeros(2), data=(T, Y), covariance=True)
    line, covariance = np.polyfit(T, Y, 1, cov=True)
    np.testing.assert_allclose(result.x, line, rtol=1e-4)
    np.testing.assert_allclose(result.covariance, covariance, rtol=1e-3)


@pytest.mark.parametrize("solver", [jg.least_squares, jg.minimize])
def test_parameters_that_the_data_leave_open_have_no_error_bar(solver):
    def fun(p, row):
        residual = line_residual((p[0], p[1] + 2 * p[2]), row)
        return residual if solver is jg.least_squares else residual**2

    result = solver(fun, jnp.zeros(3), data=(T, Y), covariance=True)
    assert result.converged
    assert np.isnan(result.std_err).tolist() == [False, True, True]


def test_single_rows_find_the_least_squares_line_and_resume_exactly():
    def fit(**options):
        return jg.minimize(line_loss, [0, 0], data=(T, Y), batch_size=1, **options)

    result = fit()
    assert result.status == jg.Status.MAX_STEPS
    np.testing.assert_allclose(result.x, np.polyfit(T, Y, 1), atol=0.02)
    np.testing.assert_allclose(result.value, line_loss(np.asarray(result.x), (T, Y)).mean(), 1e-5)
    np.testing.assert_array_equal(fit(epochs=3, resume=fit(epochs=1)).x, fit(epochs=3).x)
    assert (fit(epochs=1, seed=1).x != fit(epochs=1).x).any()


def test_the_rows_of_a_short_batch_count_as_much_as_the_others():
    options = {"method": "gd", "learning_rate": 4.0, "batch_size": 4, "epochs": 3}
    result = jg.maximize(lambda x, row: x[row], np.zeros(10), data=np.arange(10), **options)
    assert result.steps == 9
    np.testing.assert_array_equal(result.x, 3)


def test_optax_trains_a_network_with_a_rule_for_each_layer():
    points = RNG.normal(size=(400, 2))
    labels = (points.prod(axis=1) > 0).astype(int)

    def loss(p, row):
        logits = jnp.tanh(row[0] @ p["hidden"] + p["bias"]) @ p["out"]
        return -jax.nn.log_softmax(logits)[row[1]], logits.argmax() == row[1]

    shapes = {"hidden": (2, 16), "bias": 16, "out": (16, 2)}
    x0 = {name: RNG.normal(size=shape) for name, shape in shapes.items()}
    rules = {"hidden": optax.adam(0.03), "bias": optax.set_to_zero(), "out": optax.adam(0.03)}
    method = optax.multi_transform(rules, {name: name for name in rules})
    result = jg.minimize(
        loss, x0, data=(points, labels), batch_size=32, epochs=40, method=method, has_aux=True
    )
    assert result.aux > 0.95
    np.testing.assert_array_equal(result.x["bias"], np.float32(x0["bias"]))
