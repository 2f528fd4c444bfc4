"""Each method against an independent solver or a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn.linear_model import LassoLars

import jaxgrad as jg
from jaxgrad.optimize import linalg
from jaxgrad.optimize.methods import lbfgs

pytestmark = pytest.mark.usefixtures("quick_compiler")


def test_the_ring_of_pairs_equals_bfgs_on_the_last_useful_ones(x64):
    rng = np.random.default_rng(0)
    root, grad = rng.normal(size=(30, 15)), rng.normal(size=15)
    pairs, useful = lbfgs.no_pairs(jnp.zeros(15)), []
    for sign in rng.choice([1, 1, 1, 0, -1], 30):
        step = rng.normal(size=15)
        pairs = jax.jit(lbfgs.remember)(pairs, step, sign * root.T @ root @ step)
        useful += [step] * int(sign > 0)
    inverse = 0.1 * np.eye(15)
    for step in useful[-10 if sign > 0 else -9 :]:
        change = root.T @ root @ step
        sweep = np.eye(15) - np.outer(step, change) / (step @ change)
        inverse = sweep @ inverse @ sweep.T + np.outer(step, step) / (step @ change)
    np.testing.assert_allclose(lbfgs.corrected(pairs, grad, lambda v: 0.1 * v), inverse @ grad)


@pytest.mark.parametrize("columns", [3, 12])
def test_both_factorisations_solve_least_squares(x64, columns):
    rng = np.random.default_rng(0)
    matrix, target = rng.normal(size=(20, columns)), rng.normal(size=20)
    found = jax.jit(lambda *args: linalg.back_substitute(*linalg.triangulate(*args)))(
        matrix.T, target
    )
    np.testing.assert_allclose(found, np.linalg.lstsq(matrix, target)[0])


@pytest.mark.parametrize("size", [2, 140])
def test_newton_leaves_a_saddle_for_a_minimum(size):
    x0 = np.random.default_rng(0).uniform(0.01, 0.1, size).astype(np.float32)
    x0[0] = 2
    result = jg.minimize(lambda x: ((x**2 - 1) ** 2).sum(), x0, method="newton")
    assert result.converged
    np.testing.assert_allclose(np.abs(result.x), 1, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("columns", [9, 70])
def test_bounds_and_l1_match_exact_solvers(seed, columns):
    rng = np.random.default_rng(seed)
    A, b = rng.normal(size=(100, columns)) + 0.5, 3 * rng.normal(size=100)

    def fun(x):
        return jnp.square(A @ x - b).sum()

    boxed = jg.minimize(fun, jnp.zeros(columns), lower=-0.1, upper=0.3)
    exact = scipy.optimize.lsq_linear(A, b, (-0.1, 0.3), method="bvls").x
    np.testing.assert_allclose(boxed.x, exact, atol=1e-3)
    sparse = jg.minimize(fun, jnp.ones(columns), l1=30.0)
    exact = LassoLars(30 / 200, fit_intercept=False).fit(A, b).coef_
    np.testing.assert_allclose(sparse.x, exact, atol=1e-3)
    np.testing.assert_array_equal(sparse.x == 0, exact == 0)


def test_least_squares_keeps_a_weak_parameter_off_its_plateau():
    t = np.array([1.0, 2, 4, 6, 9, 12])
    result = jg.least_squares(
        lambda p: p[0] * (1 - jnp.exp(-p[1] * t)) - 300 * (1 - 0.6**t), jnp.ones(2)
    )
    np.testing.assert_allclose(result.x, [300, -np.log(0.6)], rtol=1e-4)


@pytest.mark.filterwarnings("ignore::jaxgrad.ConvergenceWarning")
@pytest.mark.parametrize("method", ["lm", "lbfgs"])
@pytest.mark.parametrize("steepness", [1.0, 1e3])
def test_a_system_converges_only_where_every_equation_is_zero(method, steepness):
    def solve(square):
        return jg.find_root(
            lambda x: (steepness * (x[0] - 0.3), x[1] ** 2 - square),
            jnp.array([1, 2.5]),
            method=method,
        )

    np.testing.assert_allclose(np.abs(solve(2.0).x), [0.3, 2**0.5], rtol=1e-4)
    assert solve(2.0).converged
    assert solve(-1.0).status == jg.Status.NO_ROOT


def test_an_optax_optimiser_may_search_for_itself():
    result = jg.minimize(
        lambda x: jnp.cosh(x - 2).sum(), jnp.arange(2.0), method=optax.lbfgs(), tol=1e-4
    )
    np.testing.assert_allclose(result.x, 2, atol=1e-3)


def test_multistart_ranks_distinct_optima_and_warns_of_none():
    def fun(x, tilt):
        return -((x**2 - 1) ** 2) + tilt * x

    starts = np.linspace(-2, 2, 20, dtype=np.float32)
    peaks = jg.multistart(jg.maximize, fun, starts, args=(0.2,))
    exact = np.sort(np.roots([-4, 0, 4, 0.2]))[[2, 0]]
    np.testing.assert_allclose([peak.x for peak in peaks], exact, rtol=1e-4)
    with pytest.warns(jg.ConvergenceWarning, match="20 of 20 met NaN"):
        assert jg.multistart(jg.maximize, fun, starts, args=(np.nan,)) == []
