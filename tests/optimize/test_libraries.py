"""Objectives from diffrax, and models from Equinox and Flax."""

import pathlib
import pickle
import runpy

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize

import jaxgrad as jg
from jaxgrad.runtime.capture import capture

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = np.random.default_rng(0).normal(size=(30, 2)).astype(np.float32)
Y = X @ np.float32([2, -1]) + 0.5


def test_the_ode_example_agrees_with_scipy():
    example = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples/ode_fit.py"))

    def ill(days, first_cases, infection, recovery):
        def sir(_, y):
            return [-infection * y[0] * y[1] / 1000, (infection * y[0] / 1000 - recovery) * y[1]]

        start, accuracy = [1000 - first_cases, first_cases], {"rtol": 1e-11, "atol": 1e-11}
        return scipy.integrate.solve_ivp(sir, (0, 20), start, "DOP853", days, **accuracy).y[1]

    x, covariance = scipy.optimize.curve_fit(ill, example["DAYS"], example["counts"], [3, 1.2, 0.3])
    np.testing.assert_allclose(jax.tree.leaves(example["fit"].x), x, rtol=1e-5)
    np.testing.assert_allclose(example["fit"].covariance, covariance, rtol=1e-3)


def decayed(rate, adjoint):
    term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 1 / 8, 1.0, rate, adjoint=adjoint).ys[0]


def test_the_default_adjoint_fits_with_an_error_bar_and_compiles_once(compiled):
    def fit(left):
        adjoint = diffrax.RecursiveCheckpointAdjoint()
        return jg.minimize(lambda rate: (decayed(rate, adjoint) - left) ** 2, 1.0, covariance=True)

    fit(0.3)
    compiled.clear()
    result = fit(0.5)
    assert not compiled
    # Euler's method gives (1 - rate / 8)⁸.
    np.testing.assert_allclose(result.x, 8 * (1 - 0.5 ** (1 / 8)), rtol=1e-7)
    np.testing.assert_allclose(result.std_err, 2**-0.5 / 0.5 ** (7 / 8), rtol=1e-6)


@pytest.mark.parametrize("adjoint", [diffrax.BacksolveAdjoint(), diffrax.DirectAdjoint()], ids=str)
def test_other_adjoints_keep_their_gradient_when_captured(adjoint):
    captured, _ = capture(lambda rate: decayed(rate, adjoint), 1.0)
    slope = jax.jit(jax.grad(lambda rate, function: function(rate)))(0.1, captured)
    # Backsolve integrates the adjoint equation, so it is only as exact as Euler's method.
    np.testing.assert_allclose(slope, -((1 - 0.1 / 8) ** 7), rtol=2e-2)


def test_a_value_in_a_rule_of_equinox_is_never_stale(compiled):
    def slope(value):
        same = eqx.filter_custom_vjp(lambda x: x)
        same.def_fwd(lambda perturbed, x: (x, None))
        same.def_bwd(lambda _, rate, perturbed, x: value * rate)
        return gradient(capture(same, 1.0)[0])

    gradient = jax.jit(lambda function: jax.grad(function)(1.0))
    assert [slope(2.0), slope(3.0)] == [2, 3]
    compiled.clear()
    slope(3.0)
    assert not compiled


class Regression(eqx.Module):
    network: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    columns: jax.Array
    power: int


def test_an_equinox_model_is_fitted_and_comes_back_whole():
    network = eqx.nn.MLP(2, "scalar", 1, 0, key=jax.random.key(0))
    model = Regression(network, eqx.nn.Dropout(0.3, inference=True), jnp.array([1, 0]), 1)

    def residual(model, row):
        return model.network(model.dropout(row[0][model.columns])) ** model.power - row[1]

    def fit(model, **options):
        return jg.least_squares(residual, model, data=(X, Y), covariance=True, **options)

    for result in fit(model), eqx.filter_jit(fit)(model):
        np.testing.assert_allclose(result.x.network.layers[0].weight, [[-1, 2]], rtol=1e-4)
        assert result.x.network.activation is network.activation
        assert (result.x.dropout, result.x.power) == (model.dropout, 1)
        assert result.std_err.network.layers[0].weight.shape == (1, 2)
        assert "Converged" in repr(result)
    capped = fit(model, upper={"network": {"layers": {0: {"bias": 0.25}}}})
    assert capped.x.network.layers[0].bias == 0.25


def test_a_flax_model_has_only_its_params_fitted():
    # Flax uses JAX's private names, so it may not import under the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs, plain = nnx.Rngs(0), {"use_bias": False, "use_scale": False, "epsilon": 0}
    norm = nnx.BatchNorm(2, use_running_average=True, rngs=rngs, **plain)
    model = nnx.Sequential(norm, nnx.Linear(2, 1, rngs=rngs))
    result = jg.least_squares(lambda model: model(X)[:, 0] - Y, model)
    result = pickle.loads(pickle.dumps(result))
    np.testing.assert_allclose(result.x.layers[1].kernel[...], [[2], [-1]], rtol=1e-4)
    np.testing.assert_array_equal(result.x.layers[0].var[...], 1)
    with pytest.raises(TypeError, match=r"x0\.rngs.* is a PRNG key"):
        jg.minimize(lambda model: 0.0, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
