"""The default rule: it claims a stationary point when there is one, and only then."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import rosen_der, rosen_hess

import jaxgrad as jg
from jaxgrad import Status

pytestmark = [
    pytest.mark.usefixtures("jax_precision"),
    pytest.mark.filterwarnings("ignore::jaxgrad.ConvergenceWarning"),
]


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def rastrigin(x):
    return (x**2 - 10 * jnp.cos(2 * jnp.pi * x) + 10).sum()


@jax.jit
def solve_batch(starts, is_rosenbrock, factor, offset):
    def fun(x):
        return factor * jnp.where(is_rosenbrock, rosenbrock(x), rastrigin(x)) + offset

    return jax.vmap(lambda x0: jg.minimize(fun, x0))(starts)


def newton_step(x, is_rosenbrock):
    if is_rosenbrock:
        return np.linalg.solve(rosen_hess(x), rosen_der(x))
    angle = 2 * np.pi * x
    return (2 * x + 20 * np.pi * np.sin(angle)) / (2 + 40 * np.pi**2 * np.cos(angle))


@pytest.mark.parametrize("is_rosenbrock", [True, False])
@pytest.mark.parametrize(("factor", "offset"), [(1.0, 0.0), (1e-6, 0.0), (1e20, 0.0), (1.0, 1e3)])
def test_float32_runs_converge_and_only_at_stationary_points(is_rosenbrock, factor, offset):
    starts = np.random.default_rng(1).uniform(-4, 4, (1000, 10))
    for _ in ("from afar", "from the solutions"):
        result = solve_batch(starts, is_rosenbrock, factor, offset)
        assert result.converged.mean() >= 0.99
        starts = np.asarray(result.x, float)
        claimed = starts[np.asarray(result.converged)]
        assert max(np.abs(newton_step(x, is_rosenbrock)).max() for x in claimed) < 2e-3


# Each with its start, its status and its solution. One `switch` serves all with one compilation.
CURVES = {
    "at the minimum": (lambda x: (x - 2) ** 2, 2.0, Status.CONVERGED, 2.0),
    "NaN beyond zero": (lambda x: x - jnp.log(x), 10.0, Status.CONVERGED, 1.0),
    "flat minimum": (lambda x: x**4, 7.0, Status.CONVERGED, 0.0),
    "kink": (lambda x: abs(x - 1), 7.3, Status.CONVERGED, 1.0),
    "far away": (lambda x: (x - 1e9) ** 2, 1.0, Status.CONVERGED, 1e9),
    "NaN value": (jnp.log, -1.0, Status.NOT_FINITE, -1.0),
    "infinite slope": (jnp.sqrt, 0.0, Status.NOT_FINITE, 0.0),
    "line": (lambda x: -x, 0.0, Status.DIVERGED, None),
    "ever slower": (lambda x: -jnp.log(x), 1.0, Status.DIVERGED, None),
    "ever faster": (lambda x: -jnp.exp(x), 1.0, Status.DIVERGED, None),
    "edge of the domain": (jnp.sqrt, 3.0, Status.STALLED, 0.0),
}


def solve_curve(name, x0):
    curves, index = [curve for curve, *_ in CURVES.values()], np.array([*CURVES].index(name))
    return jg.minimize(lambda x: jax.lax.switch(jnp.asarray(index), curves, x), x0)


@pytest.mark.parametrize("name", CURVES)
def test_status_of_a_curve(name):
    _, x0, status, solution = CURVES[name]
    result = solve_curve(name, x0)
    assert result.status == status
    assert np.isfinite(result.x)
    if solution is not None:
        np.testing.assert_allclose(result.x, solution, rtol=1e-5, atol=1e-5)


def test_a_start_at_the_minimum_takes_no_step():
    result = solve_curve("at the minimum", 2.0)
    assert (result.steps, result.value, result.grad) == (0, 0, 0)


def test_a_gradient_that_underflows_on_the_way_out_is_no_solution():
    assert not jg.minimize(lambda x: jnp.exp(-x), 0.0).converged


def valley(x, turn, stiffness):
    across, along = (turn * (x - jnp.array([2.0, -1.0]))).sum(axis=1)
    return stiffness * across**2 + along**2


TURNS = [np.eye(2), np.array([[0.6, 0.8], [-0.8, 0.6]])]


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("stiffness", [1.0, 1e3, 1e6])
def test_the_floor_of_a_narrow_valley_is_not_its_end(turn, stiffness):
    solved = jg.minimize(valley, [0, 0], args=(turn, stiffness))
    assert solved.converged
    np.testing.assert_allclose(solved.x, [2, -1], atol=2e-3)
    # A fixed rate that suits the walls only crawls along the floor.
    rate = 0.3 / stiffness
    crawled = jg.minimize(valley, [0, 0], args=(turn, stiffness), method="gd", learning_rate=rate)
    assert crawled.converged or stiffness > 1
    assert not crawled.converged or np.allclose(crawled.x, [2, -1], atol=2e-3)


@pytest.mark.parametrize(
    ("rate", "status"),
    [(1e-9, Status.MAX_STEPS), (0.1, Status.CONVERGED), (1.02, Status.DIVERGED)],
)
def test_a_fixed_rate_crawls_converges_or_diverges(rate, status):
    result = jg.minimize(lambda x: x**2, 1.0, method="gd", learning_rate=rate)
    assert result.status == status
    assert result.steps < 200 or status == Status.MAX_STEPS


@pytest.mark.parametrize("columns", [6, 70])
def test_raw_float32_columns_reach_the_float64_optimum(columns):
    rng = np.random.default_rng(columns)
    plain = rng.normal(size=(1500, columns))
    y = rng.random(1500) < 1 / (1 + np.exp(-plain[:, :4].sum(axis=1)))
    X = np.float32((plain + 1) * 10 ** rng.uniform(-1, 4, columns)).astype(float)

    def loss(w, xp=jnp):
        return (xp.logaddexp(0, X @ w) - y * (X @ w)).sum()

    best = np.zeros(columns)
    for _ in range(15):
        p = 1 / (1 + np.exp(-X @ best))
        best -= np.linalg.solve(X.T * p * (1 - p) @ X, (p - y) @ X)
    result = jg.minimize(loss, np.zeros(columns))
    assert result.converged
    assert loss(np.asarray(result.x, float), np) - loss(best, np) < 1e-3


def test_weight_decay_shrinks_x_under_maximize_too():
    result = jg.maximize(
        lambda x: -((x - 2) ** 2),
        2.0,
        method=optax.adamw(0.01, weight_decay=1.0),
        tol=0,
        max_steps=9,
    )
    assert result.status == Status.MAX_STEPS
    assert 1.8 < result.x < 1.99
