"""A minibatch run that ends far from stationary says so, and no other does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from bench import minibatches

pytestmark = pytest.mark.usefixtures("quick_compiler")

RNG = np.random.default_rng(0)
YEARS = np.sort(RNG.uniform(1985, 2021, 1000))
NOISE = RNG.normal(size=1000)
Y = 2 * (YEARS - 2000) + 50 + NOISE
STANDARD = (YEARS - YEARS.mean()) / YEARS.std()


def loss(p, rows):
    return jnp.mean((p[0] * rows[0] + p[1] - rows[1]) ** 2)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("solver", "scale", "shift"), [(jg.minimize, 1, 0), (jg.maximize, -9, 1e3)]
)
def test_a_raw_column_of_years_draws_a_warning(solver, scale, shift, batched):
    def solve(t):
        options = {"data": (t, Y), "batch_size": 32, "batched": batched}
        return solver(
            lambda p, rows: scale * loss(p, rows) + shift * rows[1].mean(), [0, 0], **options
        )

    with pytest.warns(jg.ConvergenceWarning, match="far from stationary"):
        assert loss(solve(YEARS).x, (YEARS, Y)) > 100
    assert loss(solve(STANDARD).x, (STANDARD, Y)) < 1.1


def test_a_fit_with_no_noise_is_silent_once_its_parameters_are_right():
    options = {"method": "gd", "learning_rate": 0.01, "batch_size": 32, "max_steps": 500}
    result = jg.minimize(loss, [0, 0], data=(STANDARD, 3 * STANDARD), **options)
    assert 1e-10 < result.value < 1e-7


def test_a_likelihood_whose_value_is_near_zero_is_silent():
    def log_likelihood(p, row):
        return jax.scipy.stats.norm.logpdf(row, p[0], jnp.exp(p[1]))

    rows = 5 + NOISE / NOISE.std() / np.sqrt(2 * np.pi * np.e)
    assert abs(jg.maximize(log_likelihood, [0, 0], data=rows, batch_size=32).value) < 1e-3


@pytest.mark.parametrize(
    "options", [{"upper": [1, None]}, {"l1": [30, 0], "method": "gd", "learning_rate": 0.01}]
)
def test_a_slope_that_a_bound_or_a_penalty_holds_is_no_alarm(options):
    result = jg.minimize(loss, [0, 0], data=(STANDARD, Y), batch_size=32, **options)
    assert result.grad[0] < -25


def test_one_draw_of_a_carried_key_is_no_alarm():
    def shaken(p, rows, key):
        key, drawn = jax.random.split(key)
        return loss(p + 5 * jax.random.normal(drawn, (2,)), rows), key

    options = {"batch_size": 50, "batched": True, "carry": jax.random.key(0)}
    result = jg.minimize(shaken, [0, 0], data=(STANDARD, Y), **options)
    np.testing.assert_allclose(result.x, np.polyfit(STANDARD, Y, 1), atol=1)
    with pytest.warns(jg.ConvergenceWarning, match="far from stationary"):
        jg.minimize(shaken, [0, 0], data=(STANDARD, Y), learning_rate=1e-3, **options)


@pytest.mark.parametrize("family", ["logistic", "Huber", "network"])
@pytest.mark.parametrize("seed", range(2))
def test_a_generated_run_warns_if_it_is_far_and_not_if_it_is_close(family, seed):
    assert minibatches.judge(family, seed) not in [("far", False), ("close", True)]
