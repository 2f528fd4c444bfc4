"""All three jobs work under JAX's strict settings, which still hold for the user's own code."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

STRICT = {
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_numpy_dtype_promotion": "strict",
    "jax_numpy_rank_promotion": "raise",
    "jax_custom_vjp3": True,
}
CENTRE = np.array([1.0, 2.0], np.float32)


@contextlib.contextmanager
def configured(settings):
    """Change the settings for every thread, as a user's script does."""
    before = {name: jax.config.values[name] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@pytest.fixture(autouse=True)
def _strict():
    with configured(STRICT):
        yield


def gap(x, centre=CENTRE):
    return jnp.square(x - centre).sum()


@pytest.mark.parametrize(
    "options",
    [
        {"trace": True, "covariance": True, "lower": -9},
        {"method": optax.adam(0.1), "tol": 1e-3},
        {"data": CENTRE + np.linspace(-1e-3, 1e-3, 9)[:, None], "batch_size": 4},
    ],
    ids=["lbfgs", "optax", "minibatches"],
)
@pytest.mark.parametrize("x0", [[0, 0], np.zeros(2, np.float32)], ids=["float64", "float32"])
def test_minimize(options, x0):
    result = jg.minimize(gap, x0, **options)
    np.testing.assert_allclose(result.x, CENTRE, atol=2e-3)
    assert result.message in repr(result)


def test_a_rule_in_reverse_mode_only():
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (x * x, x), lambda x, rate: (2 * x * rate,))
    found = jg.multistart(jg.find_root, lambda x: square(x) - 4, [-1, 0, 1])
    np.testing.assert_allclose([each.x for each in found], [-2, 2], rtol=1e-5)


def test_a_solver_under_jit_vmap_and_grad_returns_no_nan():
    def solve(square):
        result = jg.find_root(lambda x: x**2 - square, 1.0)
        return result.x, result

    with configured({"jax_debug_infs": False}):  # A result holds its bounds, which are infinite.
        slopes, _ = jax.jit(jax.vmap(jax.grad(solve, has_aux=True)))(jnp.array([4.0, 9.0]))
    np.testing.assert_allclose(slopes, [1 / 4, 1 / 6], rtol=1e-4)


def test_the_users_own_function_is_still_checked():
    with pytest.raises(ValueError, match="rank_promotion"):
        jg.minimize(lambda x: gap(x, np.ones((3, 2), np.float32)), [0, 0])


@pytest.mark.parametrize(("solver", "classes", "atol"), [("auto", 3, 1e-3), ("sgd", 2, 0.05)])
def test_logistic_regression(solver, classes, atol):
    X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    y = np.arange(200, dtype=np.int32) % classes
    model = jg.LogisticRegression(solver=solver, random_state=0).fit(jnp.asarray(X), jnp.asarray(y))
    expected = LogisticRegression(tol=1e-8).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(model.predict_proba(jnp.asarray(X)), expected, atol=atol)
    slope = jax.grad(jg.logistic.log_likelihood, 1)(model.coef_, model.intercept_, X, y)
    np.testing.assert_allclose(slope, 0, atol=atol)


@pytest.mark.parametrize(
    ("columns", "options"),
    [(2, {}), (9, {}), (2, {"kernel": lambda u: jnp.exp(-u * u)}), (9, {"metric": "manhattan"})],
)
def test_mode_shift(columns, options):
    sides = np.arange(60) % 2
    X = np.random.default_rng(0).normal(30 * sides[:, None], size=(60, columns)).astype(np.float32)
    shift = jg.mode_shift(jnp.asarray(X), k=30, **options)
    np.testing.assert_allclose(np.asarray(shift.points).mean(axis=1), 30 * sides, atol=1)
