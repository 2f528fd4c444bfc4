"""Runs whose every digit is known."""

import numpy as np
import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("x64")


def quadratic(x):
    return 3 + 14 * x - 5 * x**2


def descend(x0, rate=1e-3, **options):
    return jg.find_root(quadratic, x0, method="gd", learning_rate=rate, target=1e-11, **options)


def test_descent_on_a_parabola():
    result = jg.minimize(
        lambda x: x**2 + x + 1, 3.0, method="gd", learning_rate=0.1, step_tol=1e-5, trace=True
    )
    assert result.converged
    assert result.steps == 51
    # A device may fuse a product and a sum, which moves the last bit.
    found = [result.x, result.value, result.grad]
    known = [-0.49996003706460423, 0.7500000015970362, 7.992587079153068e-05]
    np.testing.assert_allclose(found, known, rtol=0, atol=5e-16)
    np.testing.assert_allclose(result.trace.x, -0.5 + 3.5 * 0.8 ** np.arange(52), atol=1e-14)
    np.testing.assert_allclose(result.trace.grad, 2 * result.trace.x + 1, atol=1e-14)


@pytest.mark.parametrize(
    ("x0", "steps", "root"), [(2.0, 26, 2.9999998636518503), (0.0, 20, -0.1999998248731598)]
)
def test_descent_to_each_root(x0, steps, root):
    result = descend(x0)
    assert result.converged
    assert result.steps == steps
    np.testing.assert_allclose(result.x, root, rtol=4e-16)


@pytest.mark.parametrize(("x0", "rate"), [(10.0, 1e-3), (0.0, 0.01)])
def test_a_high_rate_diverges_early_and_keeps_the_best_point(x0, rate):
    with pytest.warns(jg.ConvergenceWarning, match="Lower the learning rate"):
        result = descend(x0, rate, trace=True)
    assert result.status == jg.Status.DIVERGED
    assert result.steps <= 5
    assert result.x == x0
    assert len(result.trace.x) == result.steps + 1
    np.testing.assert_allclose(result.trace.x[1], x0 - rate * 2 * quadratic(x0) * (14 - 10 * x0))


@pytest.mark.parametrize("x0", [0, 2, 10, 1e6])
def test_default_settings_find_a_root(x0):
    result = jg.find_root(quadratic, x0)
    assert result.converged
    assert min(abs(result.x - 3), abs(result.x + 0.2)) < 1e-8


def test_multistart_finds_exactly_the_two_roots():
    roots = jg.multistart(jg.find_root, quadratic, range(-10, 11))
    np.testing.assert_allclose([root.x for root in roots], [-0.2, 3], atol=1e-8)
