"""Calls never answer from stale values, and new values compile nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from jaxgrad.runtime.capture import capture

pytestmark = pytest.mark.usefixtures("quick_compiler")


def test_new_values_are_seen_and_compile_nothing(compiled):
    closed, setting = np.array([1.0, 2.0]), {"shift": 1.0}

    def solve(x0, extra, tol, method):
        def fun(x, extra):
            return jnp.square(x - closed - setting["shift"] - extra).sum() + jax.nn.relu(x[0] - 99)

        return np.asarray(jg.minimize(fun, np.float32(x0), args=(extra,), tol=tol, **method).x)

    def methods(rate):
        return [{}, {"method": "gd", "learning_rate": rate}, {"method": optax.sgd(rate, 0.5)}]

    for method in methods(0.1):
        np.testing.assert_allclose(solve([0, 0], 0.0, 1e-3, method), [2, 3], atol=1e-3)
    assert compiled
    compiled.clear()
    closed[:], setting["shift"] = [5.0, 6.0], 2.0
    for method in methods(0.2):
        np.testing.assert_allclose(solve([1, 1], 0.5, 1e-4, method), [7.5, 8.5], atol=1e-3)
    assert not compiled


def in_a_scan(x, value):
    return jax.lax.scan(lambda total, _: (total + x * value, None), 0.0, length=1)[0]


def in_a_jit(x, value):
    return jax.jit(lambda x: (x * np.full(2, value / 2)).sum())(x)


def in_a_forward_rule(x, value):
    same = jax.custom_jvp(lambda x: x)
    same.defjvps(lambda rate, out, x: value * rate)
    return same(x)


def in_a_backward_rule(x, value):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (same(x), None), lambda _, rate: (value * rate,))
    return same(x)


def in_an_exponent(x, value):
    return x**value


@pytest.mark.parametrize(
    "fun", [in_a_scan, in_a_jit, in_a_forward_rule, in_a_backward_rule, in_an_exponent]
)
def test_a_value_buried_in_the_function_is_never_stale(fun, compiled):
    slope = jax.jit(lambda function: jax.grad(function)(1.0))

    def captured(value):
        return capture(lambda x: fun(x, value), 1.0)[0]

    assert [slope(captured(value)) for value in (2.0, 3.0)] == [2, 3]
    compiled.clear()
    slope(captured(3.0))
    assert not compiled


@pytest.mark.parametrize("wrap", [lambda solve: solve, jax.vmap])
def test_a_large_array_changed_in_place_is_seen(wrap):
    closed, passed = np.ones(9000), np.ones(9000)

    def solve(x0):
        def fun(x, passed):
            return jnp.square(x - closed - passed).mean()

        return jg.minimize(fun, x0, args=(passed,), method="gd", learning_rate=0.5, tol=1e-3).x

    for value in (1.0, 2.0, 5.0):
        closed[:], passed[:] = value, 10 * value
        np.testing.assert_allclose(wrap(solve)(np.zeros(1)), 11 * value, rtol=1e-4)
