"""What `x0`, `args` and bounds may be, and the errors for what they may not."""

import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")


def bowl(x):
    return jnp.square(x - 1.5).sum()


@pytest.mark.parametrize("x0", [3, True, np.int64(3), np.float16(3), [0, 0], (np.arange(2))])
def test_any_real_start_is_solved_in_floats(x0):
    result = jg.minimize(bowl, x0)
    dtype = np.float32 if isinstance(x0, np.float16) else np.float64
    assert (result.x.dtype, result.x.shape) == (dtype, np.shape(x0))
    np.testing.assert_allclose(result.x, 1.5, rtol=1e-5)


def test_a_pytree_with_an_empty_leaf_and_bounds_on_branches():
    def fun(p, power, label):
        assert label == "kept"
        return -(bowl(p["a"]) + bowl(p["b"][0]) + ((p["b"][1] - 1.5) ** power).sum())

    x0 = {"a": 0, "b": (np.zeros((2, 1)), [0, 0]), "none": np.zeros(0)}
    upper = {"a": None, "b": (1.0, [None, 0.5]), "none": None}
    result = jg.maximize(fun, x0, args=(2, "kept"), upper=upper, trace="value")
    np.testing.assert_allclose(result.x["a"], 1.5, rtol=1e-4)
    np.testing.assert_array_equal(result.x["b"][0], [[1], [1]])
    np.testing.assert_allclose(result.x["b"][1], [1.5, 0.5], rtol=1e-4)
    assert result.x["none"].shape == (0,)
    # Values and gradients are the function's own, not those of its negative.
    np.testing.assert_allclose([result.value, result.grad["b"][1][1]], [-1.5, 2], rtol=1e-4)
    assert result.trace.x is None
    assert result.trace.value[-1] == result.value


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fun": 3.0}, "fun is float"),
        ({"fun": lambda x: x}, "shape .2,., not one number"),
        ({"fun": lambda x: None}, "returns nothing"),
        ({"fun": lambda x: (x[0], x[1])}, "has_aux=True"),
        ({"fun": lambda x: x.argmax()}, "no slope"),
        ({"fun": lambda x: np.exp(x).sum()}, "Use jax.numpy"),
        ({"fun": lambda x: math.exp(x[0])}, "Use jax.numpy"),
        ({"fun": lambda x: x[0] if x[0] > 0 else x[1]}, "jnp.where"),
        ({"has_aux": True}, "must return a pair"),
        ({"x0": "3"}, "x0 holds str"),
        ({"x0": 1j}, "x0 holds complex"),
        ({"x0": []}, "x0 holds no numbers"),
        ({"x0": [[1], [1, 2]]}, "x0 has lists of unequal"),
        ({"args": 3}, "args is int"),
        ({"method": "BFGS"}, "method is 'BFGS'"),
        ({"method": "lm"}, "method is 'lm'"),
        ({"method": optax.adam}, "an Optax optimiser such as"),
        ({"method": optax.lbfgs(), "lower": 0}, "evaluates the function itself"),
        ({"method": "gd", "learning_rate": -1}, "learning_rate is -1"),
        ({"lower": 2, "upper": 1}, "lower is 2.0 and upper is 1.0"),
        ({"lower": [0, 0, 0]}, "lower does not fit x0"),
        ({"upper": np.nan}, "upper has NaN"),
        ({"l1": -1}, "l1 is negative"),
        ({"l1": 1, "lower": 0}, "l1 cannot be combined"),
        ({"tol": -1}, "tol is -1"),
        ({"target": "low"}, "target is 'low'"),
        ({"max_steps": 1.5}, "max_steps is 1.5"),
        ({"trace": "all"}, "trace is 'all'"),
        ({"resume": 3}, "resume is int"),
        ({"epochs": 3}, "Pass data="),
        ({"data": (np.ones(3), np.ones(4))}, "3, 4 rows"),
        ({"data": np.ones(0)}, "no rows"),
        ({"data": np.ones(3), "batch_size": 2, "tol": 1e-3}, "cannot be judged"),
        ({"maxiter": 3}, "'maxiter' is not an option"),
    ],
)
def test_bad_input_is_refused_by_name(changes, message):
    call = {"fun": bowl, "x0": [0.0, 0.0]} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        jg.maximize(call.pop("fun"), call.pop("x0"), **call)


def test_a_failure_warns_at_the_callers_line():
    with pytest.warns(jg.ConvergenceWarning, match="Raise max_steps") as caught:
        jg.minimize(bowl, [0, 0], max_steps=0)
    assert caught[0].filename == __file__
