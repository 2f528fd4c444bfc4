"""Constrained solutions meet the KKT conditions, and have the right multipliers and derivatives."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxgrad as jg
from jaxgrad import Constraint, Status

pytestmark = [
    pytest.mark.usefixtures("quick_compiler"),
    pytest.mark.filterwarnings("ignore::jaxgrad.ConvergenceWarning"),
]

precisions = pytest.mark.parametrize("dtype", [np.float64, np.float32])
FACES = np.arange(1, 7)


def nearest_in_ball(centre, radius=1.0, x0=(0.0, 0.0), **options):
    ball = Constraint(lambda x: x @ x, upper=radius**2)
    return jg.minimize(lambda x: jnp.square(x - centre).sum(), [*x0], constraints=ball, **options)


@precisions
def test_a_long_only_portfolio_is_that_of_slsqp_in_any_units(dtype):
    rng = np.random.default_rng(0)
    for _ in range(10):
        factors, returns = rng.normal(0, 0.1, (8, 2)), np.linspace(0, 0.15, 8)
        risks, start = factors @ factors.T + np.diag(rng.uniform(0.01, 0.1, 8)), np.full(8, 1 / 8)
        expected = scipy.optimize.minimize(
            lambda w, risks=risks: w @ risks @ w,
            start,
            method="SLSQP",
            bounds=[(0, None)] * 8,
            constraints=[
                scipy.optimize.LinearConstraint(8 * start, 1, 1),
                scipy.optimize.LinearConstraint(returns, 0.12),
            ],
            tol=1e-15,
        )
        money, risk, gain = 10 ** rng.uniform(-4, 4, 3)
        constraints = [
            Constraint(lambda w, *_: w.sum(), money, money),
            Constraint(lambda w, _, returns: w @ returns, lower=0.12 * gain * money),
        ]
        args = dtype(risk * risks), dtype(gain * returns)
        result = jg.minimize(
            lambda w, risks, _: w @ risks @ w,
            dtype(money * start),
            args=args,
            lower=0,
            constraints=constraints,
        )
        assert result.converged
        np.testing.assert_allclose(
            result.x / money, expected.x, atol=1e-6 + np.finfo(dtype).eps ** 0.5
        )
        np.testing.assert_allclose(result.value, expected.fun * risk * money**2, rtol=1e-4)


@precisions
def test_a_die_of_greatest_entropy_has_the_multipliers_of_the_gibbs_distribution(dtype):
    def gibbs(rate):
        return scipy.special.softmax(rate * FACES)

    rate = scipy.optimize.brentq(lambda rate: gibbs(rate) @ FACES - 4.5, 0, 1, xtol=1e-15)
    moments = Constraint(
        lambda p: {"total": p.sum(), "mean": p @ FACES}, *[{"total": 1, "mean": 4.5}] * 2
    )
    result = jg.maximize(
        lambda p: jax.scipy.special.entr(p).sum(),
        np.full(6, 0.1, dtype),
        lower=0,
        constraints=moments,
    )
    close = {"rtol": 4 * np.finfo(dtype).eps ** 0.5}
    assert result.converged
    assert result.violation <= 10 * np.finfo(dtype).eps ** (2 / 3)
    np.testing.assert_allclose(result.x, gibbs(rate), **close)
    np.testing.assert_allclose(result.grad, -np.log(gibbs(rate)) - 1, atol=close["rtol"])
    np.testing.assert_allclose(result.multipliers["mean"], -rate, **close)
    total = scipy.special.logsumexp(rate * FACES) - 1
    np.testing.assert_allclose(result.multipliers["total"], total, **close)


@pytest.mark.parametrize("method", ["lbfgs", "newton"])
def test_an_inequality_binds_only_where_it_must(method):
    for centre, multiplier in ([3.0, 4.0], -4), ([0.3, 0.4], 0), ([0.6, 0.8], 0):
        result = nearest_in_ball(np.array(centre), method=method)
        assert result.converged
        np.testing.assert_allclose(
            result.x, np.divide(centre, max(1, np.linalg.norm(centre))), 1e-7
        )
        np.testing.assert_allclose(result.multipliers, multiplier, atol=1e-7)


@precisions
def test_a_peak_of_the_lagrangian_is_left(dtype):
    circle = Constraint(lambda x: x @ x, 1, 1)
    for x0 in dtype([[0, 0], [1, 0], [5, 0]]):
        result = jg.minimize(lambda x: 3 * x[0] ** 2 + x[1] ** 2, x0, constraints=circle)
        assert result.converged
        np.testing.assert_allclose(abs(result.x), [0, 1], atol=1e-3)


@precisions
def test_linear_programmes_are_solved_or_found_infeasible(dtype):
    rng, seen = np.random.default_rng(0), set()
    for _ in range(30):
        costs, rows, ends = map(
            dtype, (rng.normal(size=4), rng.normal(size=(8, 4)), rng.normal(0.3, 1, 8))
        )
        expected = scipy.optimize.linprog(costs, rows, ends, bounds=(-3, 3))
        within = Constraint(lambda x, _, rows: rows @ x, upper=ends)
        options = {"args": (costs, rows), "lower": -3, "upper": 3, "constraints": within}
        result = jg.minimize(lambda x, costs, _: costs @ x, np.zeros(4, dtype), **options)
        assert result.converged == expected.success
        assert (
            result.status == Status.INFEASIBLE or result.violation < 20 * np.finfo(dtype).eps ** 0.5
        )
        seen.add(int(result.status))
        if expected.success:
            np.testing.assert_allclose(result.x, expected.x, atol=2e-3)
            np.testing.assert_allclose(result.multipliers, expected.ineqlin.marginals, 1e-2, 1e-2)
    assert seen >= {Status.CONVERGED, Status.INFEASIBLE}


@pytest.mark.parametrize(("offset", "gap"), [(1.7e9, 10), (1.7e9, 0.05), (1e-15, 3)])
def test_a_first_penalty_that_is_far_too_weak_is_raised(offset, gap):
    apart = Constraint(lambda x: x[1] - x[0], lower=gap)
    start = offset * np.array([1, 1 + 1e-15])
    result = jg.minimize(lambda x: jnp.square(x - offset).sum(), start, constraints=apart)
    assert result.converged
    np.testing.assert_allclose(result.value, gap**2 / 2, rtol=0.03)


@precisions
def test_a_first_penalty_that_is_far_too_strong_does_not_blur_the_multiplier(dtype):
    for start, radius in (1, 200), (0.01, 3):
        ball = Constraint(lambda x: x @ x, upper=3 * radius**2)
        result = jg.minimize(jnp.sum, np.full(3, start, dtype), constraints=ball)
        assert result.converged
        np.testing.assert_allclose(result.multipliers, -0.5 / radius, rtol=1e-3)


def test_a_function_that_outruns_the_penalty_is_held_and_an_unbounded_one_diverges():
    result = jg.minimize(lambda x: -(x**5), 0.1, constraints=Constraint(lambda x: x, upper=2))
    assert result.converged
    np.testing.assert_allclose((result.x, result.multipliers), (2, -80))
    line = Constraint(lambda x: x[0] - x[1], 1, 1)
    assert not jg.minimize(jnp.sum, [0, 0], constraints=line).converged


def test_many_parameters_and_repeated_constraints():
    rng = np.random.default_rng(0)
    rows, centre = rng.normal(size=(5, 200)), rng.normal(size=200)
    plane = Constraint(lambda x: rows @ x, 1, 1)
    result = jg.minimize(
        lambda x: jnp.square(x - centre).sum(), np.zeros(200), constraints=[plane, plane]
    )
    assert result.converged
    np.testing.assert_allclose(
        result.x, centre + np.linalg.lstsq(rows, 1 - rows @ centre)[0], atol=1e-7
    )


def test_a_constrained_fit_has_the_error_bars_of_the_model_with_the_constraint_put_in():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 3))
    y = X @ [0.2, 0.3, 0.5] + rng.normal(0, 0.1, 30)
    basis = np.array([[1.0, 0], [0, 1], [-1, -1]])
    free, (squares,), *_ = np.linalg.lstsq(X @ basis, y - X[:, 2])
    inverse = basis @ np.linalg.inv(basis.T @ X.T @ X @ basis) @ basis.T
    constraints = [Constraint(jnp.sum, 1, 1), Constraint(lambda p: p[0], upper=9)]
    options = {"data": (X, y), "constraints": constraints, "covariance": True}
    fit = jg.least_squares(lambda p, row: row[0] @ p - row[1], np.zeros(3), **options)
    assert fit.converged
    np.testing.assert_allclose(fit.x, basis @ free + [0, 0, 1], rtol=1e-8)
    np.testing.assert_allclose(fit.value, squares / 30)
    np.testing.assert_allclose(fit.covariance, squares / 28 * inverse, rtol=1e-6)
    likely = jg.minimize(lambda p, row: (row[0] @ p - row[1]) ** 2 / 2, np.zeros(3), **options)
    np.testing.assert_allclose(likely.std_err, np.sqrt(np.diag(inverse)), rtol=1e-6)


def test_derivatives_under_vmap_are_those_of_the_closed_form():
    def solve(inputs):
        result = nearest_in_ball(inputs[:2], inputs[2])
        return jnp.stack([*result.x, result.value, result.multipliers])

    def closed(inputs):
        centre, radius = inputs[:2], inputs[2]
        length = jnp.maximum(jnp.linalg.norm(centre), radius)
        return jnp.stack([*centre * radius / length, (length - radius) ** 2, 1 - length / radius])

    inputs = jnp.array([[3.0, 4.0, 2.0], [0.3, -0.4, 1.0]])
    found, expected = (jax.vmap(jax.jacrev(each))(inputs) for each in (solve, closed))
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_constrained_run_is_traced_and_resumed_in_the_users_own_values():
    centre = np.array([3.0, 4.0])
    whole = nearest_in_ball(centre, trace=True)
    np.testing.assert_allclose(whole.trace.value, np.square(whole.trace.x - centre).sum(axis=1))
    for steps in range(1, 8):
        part = pickle.loads(pickle.dumps(nearest_in_ball(centre, trace=True, max_steps=steps)))
        rest = nearest_in_ball(centre, trace=True, resume=part)
        np.testing.assert_array_equal(rest.trace.x, whole.trace.x)
    for changed in (centre + 1, 1.0), (centre, 2.0):
        with pytest.raises(ValueError, match="resume comes from a run"):
            nearest_in_ball(*changed, trace=True, resume=whole)


def test_a_tolerance_is_met_only_at_a_feasible_point():
    result = nearest_in_ball(np.array([3.0, 4.0]), target=100)
    assert result.converged
    assert result.violation <= 1e-9


UNIT = Constraint(jnp.sum, 1, 1)


@pytest.mark.parametrize(
    ("solver", "options", "words"),
    [
        (jg.find_root, {}, "find_root takes no constraints"),
        (jg.minimize, {"l1": 1}, "l1 cannot be combined with constraints"),
        (jg.minimize, {"method": optax.adam(0.1)}, "finds its own steps"),
        (jg.minimize, {"carry": 0.0}, "noisy steps"),
        (jg.minimize, {"constraints": Constraint(jnp.sum)}, "constraints has no end"),
        (jg.minimize, {"constraints": [UNIT, jnp.sum]}, r"constraints\[1\] is no Constraint"),
        (jg.minimize, {"constraints": {"type": "eq", "fun": jnp.sum}}, "is no Constraint"),
        (jg.minimize, {"constraints": Constraint(jnp.sum, 2, 1)}, "nothing lies between"),
        (jg.minimize, {"constraints": Constraint(jnp.cos, [0, 0, 0])}, "does not fit the output"),
        (jg.minimize, {"constraints": Constraint(lambda x: x > 0, 1)}, "has no slope"),
        (jg.minimize, {"constraints": Constraint(np.cos, 0)}, "A constraint calls NumPy"),
    ],
)
def test_what_cannot_be_honoured_is_refused(solver, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        solver(lambda x: x @ x, [1.0, 2.0], **{"constraints": UNIT} | options)
