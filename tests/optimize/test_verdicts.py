"""`CONVERGED` is true: on plateaus, in valleys, on bounds, at saddles and along flat directions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxgrad as jg
from bench.convergence.design import DESIGN
from bench.convergence.trials import Trial
from jaxgrad import Status

pytestmark = [
    pytest.mark.usefixtures("quick_compiler"),
    pytest.mark.filterwarnings("ignore::jaxgrad.ConvergenceWarning"),
]

precisions = pytest.mark.parametrize("dtype", [np.float64, np.float32])
T = np.linspace(0, 1, 40)
LINE = 2 * T + 1 + np.random.default_rng(0).normal(0, 0.1, 40)


def cooling(p, t, y):
    return jnp.square(p[0] * jnp.exp(-p[1] * t) + p[2] - y).sum()


def linear(p, X, y):
    return jnp.square((X * p).sum(axis=1) - y).sum()


@precisions
def test_a_cooling_curve_is_found_from_starts_near_it_and_never_claimed_elsewhere(dtype):
    truth, t = np.array([60, 2e-4, 20]), 20_000 * T
    args = dtype(t), dtype(60 * np.exp(-2e-4 * t) + 20)
    starts = [[80, 1e-4, 30], *truth * 2 ** np.random.default_rng(0).uniform(-1, 1, (40, 3))]
    results = [jg.minimize(cooling, dtype(x0), args=args) for x0 in starts]
    found = [np.allclose(result.x, truth, rtol=1e-3) for result in results]
    assert found == [result.converged for result in results]
    assert found[0]
    assert sum(found) >= 39
    lost = jg.minimize(cooling, dtype([60, 50, 20]), args=args)
    assert lost.status == Status.FLAT


@precisions
@pytest.mark.parametrize("baseline", [0, 1])
def test_a_peak_that_the_start_cannot_see_is_flat(dtype, baseline):
    t = dtype(400 + 300 * T)
    y = 5 * np.exp(-0.5 * ((t - 550) / 20) ** 2)

    def residuals(p):
        return p[0] * jnp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3:].sum() - y

    start = np.ones(3 + baseline, dtype)
    result = jg.least_squares(residuals, start)
    assert result.status == Status.FLAT
    assert "stopped responding" in result.message
    assert jg.minimize(lambda p: jnp.square(residuals(p)).sum(), start).status == Status.FLAT


@precisions
@pytest.mark.parametrize("t", [2_460_000.0 + np.arange(50), 1.7e9 + 1792 * np.arange(50)])
def test_a_line_through_dates_is_found_or_in_float32_not_claimed(dtype, t):
    X, y = np.column_stack([np.ones(50), t]), np.linspace(20, 30, 50)
    for x0 in np.zeros(2, dtype), np.ones(2, dtype):
        result = jg.minimize(linear, x0, args=(dtype(X), dtype(y)))
        assert result.converged or dtype is np.float32
        assert not result.converged or np.isclose(result.x[1], 10 / np.ptp(t), rtol=0.03)


@precisions
def test_linear_fits_on_raw_columns_are_judged_rightly(dtype):
    rng, solved, unclaimed = np.random.default_rng(0), 0, 0
    for index in range(60):
        scaled = rng.normal(size=(40, 5)) * 10 ** rng.uniform(-3, 3, 5)
        offset = np.column_stack([np.ones(40), rng.normal(size=(40, 4)) + rng.uniform(0, 300, 4)])
        X = np.float32([scaled, offset, np.vander(T * 10 ** rng.uniform(0, 2), 5)][index % 3])
        X, y = X.astype(float), np.float32(rng.normal(size=40) + 5 * T).astype(float)
        units = np.abs(X).max(axis=0)
        least = np.linalg.lstsq(X / units, y)[1][0]
        result = jg.minimize(linear, np.zeros(5, dtype), args=(dtype(X), dtype(y)))
        is_solved = np.square(X @ np.asarray(result.x, float) - y).sum() < 1.01 * least
        assert is_solved or not result.converged
        solved, unclaimed = solved + is_solved, unclaimed + (is_solved and not result.converged)
    assert solved >= 58
    assert unclaimed <= 1


@precisions
@pytest.mark.parametrize("method", ["lm", "lbfgs"])
def test_a_fit_that_runs_off_is_not_claimed(dtype, method):
    def residuals(p, t, y):
        return p[0] * jnp.exp(-t / p[1]) + p[2] - y

    t = dtype(5 * np.arange(8))
    args = t, 80 * np.exp(-t / 15) + 20
    result = jg.least_squares(residuals, np.ones(3, dtype), args=args, method=method)
    assert result.converged == np.allclose(result.x, [80, 15, 20], rtol=1e-3)
    assert (
        result.status in (Status.CONVERGED, Status.DIVERGED)
        or dtype is np.float32
        or method != "lm"
    )
    # No positive b bends that way, so the best is the straight line at infinity.
    result = jg.least_squares(
        residuals, dtype([-50, 30, 50]), args=(t, t + t * t / 200), method=method
    )
    assert not result.converged or np.isclose(result.x[1], -142, rtol=0.2)


@precisions
@pytest.mark.parametrize("method", ["lbfgs", "newton", "gd"])
def test_a_peak_on_a_bound_is_left(dtype, method):
    for x0 in 1, 0, 7:
        result = jg.minimize(lambda s: (s * s - 0.1) ** 2, dtype(x0), lower=0, method=method)
        assert result.converged
        np.testing.assert_allclose(result.x, 0.1**0.5, rtol=1e-4)


@precisions
def test_each_equation_of_a_root_holds_on_its_own_scale(dtype):
    result = jg.find_root(lambda x: (x[0] * x[1] - 1e-14, x[0] - x[1] - 0.1), dtype([1e-7, 1e-7]))
    assert result.converged
    np.testing.assert_allclose(result.x, [0.1, 1e-13], rtol=1e-5)


@precisions
@pytest.mark.parametrize("x0", [0, 1, 1e-19])
def test_a_tiny_fit_has_its_error_bar(dtype, x0):
    y = dtype(1e-19 * np.array([1.6, 1.63, 1.58, 1.57, 1.62]))
    result = jg.least_squares(lambda q: q - y, dtype(x0), covariance=True)
    assert result.converged
    np.testing.assert_allclose(result.x, 1.6e-19, rtol=1e-4)
    np.testing.assert_allclose(result.std_err, y.astype(float).std(ddof=1) / 5**0.5, rtol=1e-3)


@precisions
@pytest.mark.parametrize("rows", [4, 30])
def test_a_factorisation_leaves_the_saddle_at_zero_and_ends_on_its_flat_minimum(dtype, rows):
    matrix = dtype(np.random.default_rng(0).normal(size=(rows, 4)))
    start = np.zeros((rows, 2), dtype), np.zeros((2, 4), dtype)
    result = jg.minimize(lambda p: jnp.square(p[0] @ p[1] - matrix).sum(), start)
    assert result.converged
    np.testing.assert_allclose(result.value, np.square(np.linalg.svd(matrix)[1][2:]).sum(), 1e-4)


REDUNDANT = {
    "sum": lambda p: (p[0] + p[1]) * T + p[2] - LINE,
    "product": lambda p: p[0] * p[1] * T + p[2] - LINE,
    "unused": lambda p: p[0] * T + p[2] - LINE,
}


@precisions
@pytest.mark.parametrize("name", REDUNDANT)
def test_a_direction_that_was_always_flat_is_harmless(dtype, name):
    for x0 in dtype(np.random.default_rng(0).uniform(0.5, 2, (5, 3))):
        result = jg.minimize(lambda p: jnp.square(REDUNDANT[name](p)).sum(), x0)
        assert result.converged
        np.testing.assert_allclose(result.value, np.polyfit(T, LINE, 1, full=True)[1][0], 1e-4)


@precisions
@pytest.mark.parametrize("is_baseline", [True, False])
def test_a_level_with_no_events_has_no_estimate(dtype, is_baseline):
    level = np.arange(60) % 3
    y = (level > 0) & (np.random.default_rng(0).random(60) < 0.5)
    X = np.column_stack([np.ones(60), level == 1, level == (2 if is_baseline else 0)])

    def loss(w, X):
        return (jnp.logaddexp(0, X @ w) - y * (X @ w)).sum()

    result = jg.minimize(loss, np.zeros(3, dtype), args=(dtype(X),))
    assert not result.converged
    assert result.status == Status.DIVERGED or dtype is np.float32


@precisions
def test_a_singular_minimum_at_zero_is_reached_exactly(dtype):
    def powell(x):
        pairs = x[0] + 10 * x[1], x[2] - x[3], (x[1] - 2 * x[2]) ** 2, (x[0] - x[3]) ** 2
        return jnp.stack(pairs)

    start = dtype([3, -1, 0, 1])
    for result in jg.find_root(powell, start), jg.minimize(lambda x: powell(x) @ powell(x), start):
        assert result.converged
        assert result.steps < 200
        np.testing.assert_allclose(result.x, 0, atol=1e-6)


def test_an_inflection_is_no_minimum():
    assert jg.minimize(lambda x: x**3, 0.0).status == Status.DIVERGED
    np.testing.assert_allclose(jg.find_root(lambda x: x**3 - 2, 0.0).x, 2 ** (1 / 3))


def test_a_fixed_rate_cannot_leave_a_peak_and_says_so():
    assert jg.minimize(jnp.cos, 0.0, method="gd", learning_rate=0.1).status == Status.STALLED


def test_kinks_are_claimed_only_at_the_optimum():
    X = np.column_stack([T, np.ones(40)])
    costs, rows = np.r_[0, 0, np.ones(80)], np.hstack([X, np.eye(40), -np.eye(40)])
    bounds = [(None, None)] * 2 + [(0, None)] * 80
    least = scipy.optimize.linprog(costs, A_eq=rows, b_eq=LINE, bounds=bounds).fun
    starts = np.random.default_rng(0).normal(size=(10, 2))
    results = [jg.minimize(lambda p: jnp.abs(X @ p - LINE).sum(), x0) for x0 in starts]
    claimed = [result.value for result in results if result.converged]
    assert claimed
    np.testing.assert_allclose(claimed, least, rtol=1e-4)


def test_members_of_a_batch_get_their_own_verdicts():
    def solve(x0):
        return jg.minimize(lambda x: (x * x - 1) ** 2 * jnp.exp(-x * x / 9), x0)

    result = jax.vmap(solve)(jnp.array([0.5, 0.0, 100.0, jnp.nan]))
    expected = [Status.CONVERGED, Status.CONVERGED, Status.FLAT, Status.NOT_FINITE]
    assert result.status.tolist() == expected
    np.testing.assert_allclose(abs(result.x[:2]), 1, rtol=1e-5)


@pytest.mark.parametrize("name", ["peak far from zero", "random effect", "solubility"])
def test_generated_problems_in_random_units_get_true_verdicts(name):
    trial = Trial(DESIGN[name], 25, seed=7)
    for dtype in "float64", "float32":
        verdicts = trial.run(trial.solvers[0], dtype, batched=False)
        assert not verdicts.false_claims.any()
        assert verdicts.false_failures.sum() <= 1
        assert verdicts.solved.sum() >= 20


def test_a_badly_conditioned_root_is_polished_and_a_missing_one_is_not_claimed():
    def bratu(u, heat):
        return jnp.diff(jnp.pad(u, 1), 2) * 101.0**2 + heat * jnp.exp(u)

    def solve(heat):
        return jg.find_root(bratu, np.zeros(100, np.float32), args=(np.float32(heat),))

    def in_numpy(u):
        return np.diff(np.pad(u, 1), 2) * 101.0**2 + 3.5 * np.exp(u)

    result = solve(3.5)
    assert result.converged
    np.testing.assert_allclose(result.x, scipy.optimize.fsolve(in_numpy, np.zeros(100)), atol=1e-4)
    assert not solve(3.7).converged


def test_a_jump_across_zero_is_no_root():
    assert not jg.find_root(lambda x: x - 1000 + jnp.where(x > 1000, 0.3, -0.3), 900.0).converged


@precisions
def test_one_tail_among_many_parameters_is_not_claimed(dtype):
    for seed in range(5):
        counts = dtype(np.random.default_rng(seed).poisson(20, 40) * (np.arange(40) > 0))
        result = jg.minimize(lambda p, y: (jnp.exp(p) - y * p).sum(), 0 * counts, args=(counts,))
        assert not result.converged


def test_newton_does_not_wander_along_a_softmax():
    for x0 in np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32):
        counts = np.float32([10, 20, 70])
        result = jg.minimize(
            lambda p, n: -n @ jax.nn.log_softmax(p), x0, args=(counts,), method="newton"
        )
        assert result.converged
        np.testing.assert_allclose(jax.nn.softmax(result.x), counts / 100, rtol=1e-3)


def test_equations_are_weighed_anew_when_their_terms_grow():
    def diode(x):
        return x[1] - 1e-14 * jnp.expm1(x[0] / 0.026), 5 - x[0] - 1000 * x[1]

    voltage = scipy.optimize.brentq(lambda v: 5 - v - 1e-11 * np.expm1(v / 0.026), 0, 1)
    result = jg.find_root(diode, [0.1, 0.0])
    assert result.converged
    assert result.steps < 1000
    np.testing.assert_allclose(result.x[0], voltage, rtol=1e-8)
