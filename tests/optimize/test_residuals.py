"""Roots and fits far from zero, badly conditioned or badly scaled, and noisy batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad import Status

pytestmark = [
    pytest.mark.usefixtures("quick_compiler", "jax_precision"),
    pytest.mark.filterwarnings("ignore::jaxgrad.ConvergenceWarning"),
]

T = np.linspace(0, 1, 40)


def parabola(x, centre, height):
    return (x - centre) ** 2 + height


def line(x, slope, root):
    return slope * (x - root)


@pytest.mark.parametrize("method", ["lm", "lbfgs"])
@pytest.mark.parametrize(
    ("x0", "centre", "height"),
    [(100001.0, 1e5, 0.1), (2021.0, 2020.0, 1e-4), (1e6 + 5, 1e6, 1.0), (1.0, 0.0, 1e-8)],
)
def test_a_near_miss_is_no_root(x0, centre, height, method):
    result = jg.find_root(parabola, x0, args=(centre, height), method=method)
    assert result.status == Status.NO_ROOT
    np.testing.assert_allclose(result.x, centre, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("method", ["lm", "lbfgs"])
@pytest.mark.parametrize("centre", [0.0, 1.0, 2020.0])
def test_a_double_root_is_a_root(centre, method):
    result = jg.find_root(parabola, centre + 1.3, args=(centre, 0.0), method=method)
    assert result.converged
    np.testing.assert_allclose(result.x, centre, rtol=4e-4, atol=1e-5)


@pytest.mark.parametrize("solver", [jg.find_root, jg.least_squares])
@pytest.mark.parametrize(("x0", "slope", "root"), [(1e6, 1.0, 1e6 + 5), (1.0, 1e-10, 6e23)])
def test_a_large_root_is_found_to_its_last_digits(solver, x0, slope, root):
    result = solver(line, x0, args=(slope, root))
    assert result.converged
    np.testing.assert_allclose(result.x, root, rtol=3e-7)


def test_timestamps_are_resolved(x64):
    now = 1.7e9
    assert jg.find_root(parabola, now + 3, args=(now, 0.1)).status == Status.NO_ROOT
    t = np.linspace(-3, 3, 61)
    root = jg.find_root(parabola, now + 3, args=(now, -1.0))
    pulse = jg.least_squares(
        lambda c: jnp.exp(-((t + now - c) ** 2)) - np.exp(-((t - 1) ** 2)), now
    )
    for result in root, pulse:
        assert result.converged
        assert abs(result.x - now - 1) < 1e-5


def test_a_root_is_found_through_the_rounding_of_its_function():
    targets = np.linspace(1.01, 1.5, 200)
    result = jax.vmap(lambda c: jg.find_root(lambda x: jnp.exp(x) - c + x / 7, 1.0))(targets)
    assert result.converged.all()


@pytest.mark.parametrize("solver", [jg.find_root, jg.least_squares])
@pytest.mark.parametrize("slope", [1e-10, 1e-18, 1.6e-19, 1e-21, 1e-25, 1e20])
def test_residuals_of_any_size_are_solved(solver, slope):
    result = solver(line, 1.0, args=(slope, 3.0))
    assert result.converged
    np.testing.assert_allclose(result.x, 3, rtol=1e-6)


def test_tiny_residuals_keep_the_value_error_bars_and_derivatives_of_their_fit():
    y = np.array([1.0, 2.0, 6.0])

    def fit(y):
        result = jg.least_squares(lambda x: 1e-15 * (x - y), 0.0, covariance=True)
        return result.x, result

    slopes, result = jax.grad(fit, has_aux=True)(y)
    np.testing.assert_allclose(slopes, 1 / 3, rtol=1e-5)
    np.testing.assert_allclose(result.value, 1e-30 * 3 * y.var(), rtol=1e-5)
    np.testing.assert_allclose(result.std_err, y.std(ddof=1) / 3**0.5, rtol=1e-5)


def test_residuals_that_fall_out_of_range_reach_their_root_from_a_second_start():
    def fun(x):
        return jnp.exp(x) - 1e-30

    first = jg.find_root(fun, jnp.float32(0))
    second = jg.find_root(fun, first.x)
    assert first.converged == (abs(first.x - np.log(1e-30)) < 1e-3)
    assert second.converged
    np.testing.assert_allclose(second.x, np.log(1e-30), atol=1e-3)


def test_a_root_is_found_from_a_start_with_no_slope():
    result = jg.find_root(parabola, 0.0, args=(0.0, -2.0))
    assert result.converged
    np.testing.assert_allclose(abs(result.x), 2**0.5, rtol=1e-5)


@pytest.mark.parametrize("method", ["lbfgs", "newton"])
def test_a_parameter_with_a_large_offset_is_found_to_its_last_digits(x64, method):
    now = 1.7e9
    result = jg.maximize(lambda c: jnp.exp(-((c - now - 0.7) ** 2)), now, method=method)
    assert result.converged
    assert abs(result.x - now - 0.7) < 1e-5


def test_multistart_leaves_a_peak_that_it_starts_on():
    found = jg.multistart(jg.minimize, lambda x: (x * x - 1) ** 2, [-2, 0, 2])
    np.testing.assert_allclose(sorted(each.x for each in found), [-1, 1], rtol=1e-5)


def test_multistart_tells_close_roots_far_from_zero_apart():
    found = jg.multistart(jg.find_root, parabola, [2015, 2019, 2025], args=(2020.5, -0.25))
    np.testing.assert_allclose([each.x for each in found], [2020, 2021])


def test_each_lane_of_a_large_nested_batch_gets_its_own_solution_and_derivative():
    squares = np.random.default_rng(0).uniform(1, 9, (2, 601))

    def root(square):
        return jg.find_root(parabola, 1.0, args=(0.0, -square)).x

    roots, slopes = jax.vmap(jax.vmap(jax.value_and_grad(root)))(squares)
    np.testing.assert_allclose(roots, squares**0.5, rtol=1e-4)
    np.testing.assert_allclose(slopes, squares**-0.5 / 2, rtol=1e-4)


@pytest.mark.parametrize("bend", [0.0, 1.0])
def test_derivatives_of_a_badly_conditioned_root(bend):
    matrix = np.array([[1, 1], [1, 1.001]])

    def root(b):
        return jg.find_root(lambda x: matrix @ (x + bend * x**3) - b, np.zeros(2)).x

    found, x = jax.jacobian(lambda b: (root(b),) * 2, has_aux=True)(jnp.array([2, 2.001]))
    np.testing.assert_allclose(found, np.linalg.inv(matrix * (1 + 3 * bend * x**2)), rtol=5e-3)


@pytest.mark.parametrize("matrix", [np.vander(T, 7), np.vander(2020 + 5 * T, 2)])
def test_a_badly_conditioned_linear_fit_converges_and_has_derivatives(matrix):
    def fit(y):
        result = jg.least_squares(lambda p: matrix @ p - y, np.zeros(matrix.shape[1]))
        return result.x, result

    found, result = jax.jacobian(fit, has_aux=True)(jnp.sin(3 * T))
    inverse = np.linalg.pinv(matrix)
    assert result.converged
    for ours, exact in (result.x, inverse @ np.sin(3 * T)), (found, inverse):
        assert np.linalg.norm(ours - exact) < 1e-2 * np.linalg.norm(exact)


def test_a_fit_does_not_move_along_a_flat_direction():
    def fit(c):
        return jg.least_squares(lambda p: (p[0] + p[1]) * T - c * T, np.zeros(2)).x

    np.testing.assert_allclose(jax.jacobian(fit)(2.0), [0.5, 0.5], rtol=1e-4)


def test_batches_that_differ_are_no_divergence_but_a_high_rate_is():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(1000) < 0.5, 0, rng.exponential(1e4, 1000))

    def descend(rate, **options):
        options |= {"data": y, "batch_size": 1, "method": "gd", "learning_rate": rate}
        return jg.minimize(lambda m, v: (m - v) ** 2, 0.0, **options)

    for seed in range(4):
        result = descend(1e-3, seed=seed)
        assert result.status == Status.MAX_STEPS
        np.testing.assert_allclose(result.x, y.mean(), rtol=0.1)
    assert descend(0.9).status == Status.MAX_STEPS
    for result in descend(1.5), descend(1.5, max_steps=20):
        assert result.status == Status.DIVERGED
        assert abs(result.x) < 1e5


def growth(p, t):
    return p[0] * jnp.exp(p[1] * t) - 2 * jnp.exp(t / 20)


@pytest.mark.parametrize("method", ["lm", "lbfgs"])
@pytest.mark.parametrize("end", [10, 20, 40, 80])
def test_a_value_that_has_fallen_far_is_not_yet_least(end, method):
    result = jg.least_squares(growth, [1, 1], args=(end * T,), method=method)
    assert result.converged or end > 40
    assert not result.converged or np.allclose(result.x, [2, 0.05], rtol=1e-3)


@pytest.mark.parametrize("x0", [40.0, 60.0, 69.0, 71.0, 75.0])
def test_a_start_too_far_for_one_unit_makes_no_false_claim(x0):
    result = jg.find_root(lambda x: jnp.exp(x) - 2, x0)
    assert result.status in (Status.CONVERGED, Status.STALLED)
    assert result.converged or x0 > 60
    assert not result.converged or abs(result.x - np.log(2)) < 1e-5
    np.testing.assert_allclose(result.value, (np.exp(float(result.x)) - 2) ** 2, 1e-2, 1e-12)


@pytest.mark.parametrize(
    ("centre", "width"), [(1.7e9, 86400.0), (2459000.0, 100.0), (2020.0, 0.05), (6563.0, 0.05)]
)
def test_a_narrow_peak_far_from_zero_is_fitted_in_float32(centre, width):
    def misfit(p, t, y):
        return jnp.square(p[0] * jnp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) - y).sum()

    t = np.float32(centre + width * (8 * T - 4))
    truth = np.float32([3, centre, width])
    for seed in range(8):
        y = 3 * np.exp(-0.5 * ((t - centre) / width) ** 2)
        y = np.float32(y + np.random.default_rng(seed).normal(0, 0.05, len(t)))
        result = jg.minimize(misfit, [2, centre + width / 2, 1.3 * width], args=(t, y))
        assert result.converged
        assert result.value < 1.02 * misfit(truth, t, y)


def test_a_system_leaves_a_saddle_in_one_coordinate_and_on_a_bound():
    result = jg.find_root(lambda x: (x[0] ** 2 - 2, x[1] - 1), [0, 0], upper=[0, None])
    np.testing.assert_allclose(result.x, [-(2**0.5), 1], rtol=1e-5)


def test_tolerances_hold_for_the_residuals_as_given_and_may_change_on_resuming():
    options = {"args": (1e-9, 3.0)}
    part = jg.least_squares(line, 1.0, max_steps=1, **options)
    result = jg.least_squares(line, 1.0, resume=part, tol=1e-23, **options)
    assert result.converged
    assert abs(part.grad) > 1e-23 >= abs(result.grad)


def test_multistart_with_a_tolerance_keeps_neighbouring_minima():
    found = jg.multistart(jg.minimize, jnp.cos, np.linspace(391, 419, 40), tol=1e-3)
    turns = {round(float(each.x) / np.pi) for each in found}
    assert len(turns) == len(found)
    assert turns >= {125, 127, 129, 131, 133}


def test_error_bars_of_an_orthogonal_design_have_derivatives():
    def std_err(stretch):
        def residuals(p):
            return p[0] + p[1] * stretch * (T - 0.5) - np.sin(5 * T)

        return jg.least_squares(residuals, [0, 0], covariance=True).std_err[1]

    value, slope = jax.value_and_grad(std_err)(2.0)
    np.testing.assert_allclose(slope, -value / 2, rtol=1e-3)


def test_a_function_may_ask_which_lane_it_is_in():
    def solve(x0):
        return jg.minimize(lambda x: (x - jax.lax.axis_index("lane")) ** 2, x0, tol=1e-3).x

    np.testing.assert_allclose(jax.vmap(solve, axis_name="lane")(np.ones(300)), range(300), 0, 1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_a_close_fit_is_not_stopped_by_the_rounding_of_its_model(x64, seed):
    def decays(p, y):
        return (p[:3] * jnp.exp(-p[3:] * 1.2 * T[:, None])).sum(axis=1) - y

    truth = np.array([0.1, 0.9, 1.5, 1, 3, 5])
    y = decays(truth, np.random.default_rng(seed).normal(0, 1e-6, len(T)))
    result = jg.least_squares(decays, [0.5, 3, 4, 0.7, 4, 6], args=(y,))
    assert result.converged
    np.testing.assert_allclose(result.x, truth, rtol=0.02)
