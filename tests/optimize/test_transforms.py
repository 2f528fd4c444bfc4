"""Solvers under `jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler", "x64")


def differences(function, at):
    steps = 1e-4 * np.eye(len(at))
    return np.stack([(function(at + step) - function(at - step)) / 2e-4 for step in steps], axis=-1)


def coupled(x, theta, closed):
    misfit = jnp.stack([x[0] + x[1] - theta, jnp.sinh(x[0] - closed * x[1]), x[1] - 1, x[2] - 0.01])
    return misfit, jnp.sin(x[0]) * theta


def summed(sign):
    return lambda *args: (sign * jnp.square(coupled(*args)[0]).sum(), coupled(*args)[1])


@pytest.mark.parametrize(
    ("solver", "fun", "option"),
    [
        (jg.minimize, summed(1), "l1"),
        (jg.maximize, summed(-1), "upper"),
        (jg.least_squares, coupled, "upper"),
    ],
)
def test_derivatives_match_finite_differences(solver, fun, option):
    def outputs(inputs):
        theta, closed, setting = inputs
        options = {option: setting, "has_aux": True, "args": (theta,)}
        result = solver(lambda x, theta: fun(x, theta, closed), np.zeros(3), **options)
        return jnp.hstack([result.x, result.value, result.aux])

    def twice(inputs):
        return (outputs(inputs),) * 2

    both = jax.jit(jax.jacrev(twice, has_aux=True))
    at = np.array([2.0, 0.5, 0.9])
    jacobian, values = both(at)
    assert values[2] == 0 if option == "l1" else values[1] == 0.9
    np.testing.assert_allclose(jacobian, differences(lambda at: both(at)[1], at), atol=1e-4)


def test_a_root_has_first_and_second_derivatives_and_no_root_has_none():
    def root(square):
        return jg.find_root(lambda x: x**2 - square, 1.0).x

    slope, bend = jax.vmap(jax.value_and_grad(jax.grad(root)))(np.array([4.0, -1.0]))
    np.testing.assert_allclose([slope[0], bend[0]], [1 / 4, -1 / 32], rtol=1e-6)
    assert np.isnan(slope[1])


def test_derivatives_are_nan_short_of_a_stationary_point():
    def solution(centre, steps):
        options = {"method": "gd", "learning_rate": 0.1, "tol": 0, "max_steps": steps}
        return jg.minimize(lambda x: (x - centre) ** 2, 0.0, **options).x

    slopes = jax.vmap(jax.jacfwd(solution), (None, 0))(3.0, np.array([3, 200]))
    np.testing.assert_allclose(slopes, [np.nan, 1])


def test_derivatives_through_many_parameters_and_rows_of_data():
    rows = np.random.default_rng(0).normal(size=(7, 300))

    def total(ridge):
        def fun(x, row):
            return jnp.square(x - row).sum() + ridge * jnp.square(x).sum()

        return jg.minimize(fun, np.zeros(300), data=rows, method="newton").x.sum()

    np.testing.assert_allclose(jax.grad(total)(1.0), -rows.mean(axis=0).sum() / 4)


def test_a_function_with_only_a_backward_rule_is_solved_and_differentiated():
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (cube(x), x), lambda x, rate: (3 * x**2 * rate,))
    found = jax.value_and_grad(lambda c: jg.find_root(lambda x: cube(x) - c, 1.0).x)(8.0)
    np.testing.assert_allclose(found, [2, 1 / 12], rtol=1e-7)


def test_a_batch_has_padded_traces_and_counts_its_failures():
    def solve(x0):
        return jg.minimize(lambda x: x - jnp.log(x), x0, trace=True, max_steps=40)

    batch = jax.jit(jax.vmap(solve))(np.array([9.0, 0.3, -1.0]))
    assert batch.message.startswith("1 of 3 met NaN or inf at the start.")
    alone = solve(9.0)
    np.testing.assert_allclose(batch.trace.x[0, : alone.steps + 1], alone.trace.x)
    assert np.isnan(batch.trace.x[0, alone.steps + 1 :]).all()


@pytest.mark.parametrize(("option", "message"), [("trace", "max_steps"), ("progress", "progress")])
def test_what_needs_the_host_is_refused_under_jit(option, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda: jg.minimize(jnp.square, 1.0, **{option: True}))()
