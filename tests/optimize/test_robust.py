"""Known errors and robust losses give SciPy's fit, and the right error bars."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

RNG = np.random.default_rng(0)
T = np.linspace(0, 4, 40)
SIGMA = RNG.uniform(0.02, 0.1, 40)
Y = 3 * np.exp(-0.7 * T) + 2 * SIGMA * RNG.normal(size=40)
SPOILED = Y + 3 * (np.arange(40) % 9 == 4)


def decay(p, t, y):
    return p[0] * jnp.exp(-p[1] * t) - y


def by_scipy(kept=slice(None), **options):
    fit, covariance = scipy.optimize.curve_fit(
        lambda t, a, k: a * np.exp(-k * t), T[kept], Y[kept], xtol=1e-14, ftol=1e-14, **options
    )
    return fit, np.sqrt(np.diag(covariance))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_known_errors_give_absolute_error_bars_and_an_infinite_one_drops_its_point(dtype):
    for kept in np.full(40, True), np.arange(40) % 3 > 0:
        args = dtype(T), dtype(np.where(kept, Y, np.nan))
        sigma = dtype(np.where(kept, SIGMA, np.inf))
        fit = jg.least_squares(decay, dtype([1, 1]), args=args, sigma=sigma, covariance=True)
        expected = by_scipy(kept, sigma=SIGMA[kept], absolute_sigma=True)
        np.testing.assert_allclose((fit.x, fit.std_err), expected, rtol=2e-5)


@pytest.mark.parametrize("batched", [False, True])
def test_errors_go_with_the_rows_of_data(batched):
    options = {"data": (T, Y), "sigma": SIGMA, "covariance": True, "batched": batched}
    fit = jg.least_squares(lambda p, row: decay(p, *row), [1, 1], **options)
    expected = by_scipy(sigma=SIGMA, absolute_sigma=True)
    np.testing.assert_allclose((fit.x, fit.std_err), expected, rtol=1e-6)


def test_points_with_no_weight_do_not_count():
    kept = np.arange(40) % 3 == 0
    fit = jg.least_squares(lambda p: kept * decay(p, T, Y), [1, 1], covariance=True)
    np.testing.assert_allclose((fit.x, fit.std_err), by_scipy(kept), rtol=1e-6)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
def test_a_robust_fit_is_scipys(loss):
    options = {"loss": loss, "args": (T, SPOILED)}
    fit = jg.least_squares(decay, [1, 1], sigma=SIGMA, loss_scale=2, **options)
    expected = scipy.optimize.least_squares(
        lambda p, t, y: (p[0] * np.exp(-p[1] * t) - y) / SIGMA,
        [3, 0.7],
        f_scale=2,
        xtol=1e-14,
        ftol=1e-14,
        **options,
    )
    assert fit.converged
    np.testing.assert_allclose(fit.x, expected.x, rtol=1e-6)
    np.testing.assert_allclose(fit.value, 2 * expected.cost, rtol=1e-10)


def test_huber_error_bars_are_those_of_statsmodels():
    X = np.vander(T, 3)
    expected = sm.RLM(SPOILED, X, sm.robust.norms.HuberT(1.345)).fit(tol=1e-14, conv="coefs")
    options = {"loss": "huber", "loss_scale": 1.345 * expected.scale, "covariance": True}
    fit = jg.least_squares(
        lambda p, row: row[0] @ p - row[1], [0, 0, 0], data=(X, SPOILED), **options
    )
    np.testing.assert_allclose((fit.x, fit.std_err), (expected.params, expected.bse), rtol=1e-6)


def test_error_bars_of_a_robust_fit_match_the_spread_of_many_fits():
    rng, t = np.random.default_rng(1), np.linspace(0, 4, 100)
    draws = 3 * np.exp(-0.7 * t) + 0.05 * rng.standard_t(2, (400, 100))

    def solve(y):
        options = {"sigma": 0.05, "loss": "cauchy", "loss_scale": 2, "covariance": True}
        return jg.least_squares(decay, jnp.array([2.5, 1.0]), args=(t, y), **options)

    fits = jax.vmap(solve)(draws)
    assert fits.converged.all()
    np.testing.assert_allclose(fits.std_err.mean(axis=0), fits.x.std(axis=0), rtol=0.12)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sigma": np.r_[SIGMA[1:], 0]}, "sigma is 0.0 in entry 39"),
        ({"sigma": np.nan}, "sigma is nan"),
        ({"sigma": SIGMA[1:]}, r"sigma has the shape \(39,\)"),
        ({"sigma": np.ones((40, 40))}, "Cholesky"),
        ({"loss": "tukey"}, "loss is 'tukey'"),
        ({"loss_scale": 2}, "loss_scale has no use"),
        ({"loss": "huber", "loss_scale": 0}, "loss_scale"),
    ],
)
def test_bad_errors_and_losses_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        jg.least_squares(decay, [1, 1], args=(T, Y), **options)
    with pytest.raises(TypeError, match="is not an option"):
        jg.maximize(jnp.cos, 1, **options)


def test_a_scale_under_nearly_every_residual_gives_no_error_bars_and_a_fill_value_no_false_fit():
    options = {"loss": "huber", "covariance": True}
    assert np.isnan(
        jg.least_squares(decay, [1, 1], args=(T, Y), loss_scale=1e-5, **options).std_err
    ).all()
    with warnings.catch_warnings(action="ignore", category=jg.ConvergenceWarning):
        fit = jg.least_squares(decay, [1, 1], args=(T, np.r_[Y[:-1], 1e37]), **options)
    assert not fit.converged or abs(fit.x[0] - 3) < 0.5
