"""Functions that JAX can differentiate in only one mode, or only once."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from jaxgrad.optimize import differences
from jaxgrad.optimize.pytrees import layout_of
from jaxgrad.optimize.start import read_start
from jaxgrad.optimize.tracing import make_objective

pytestmark = pytest.mark.usefixtures("quick_compiler")


def on_host(function, x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(function, shape, x, vmap_method="broadcast_all")


def looped(x):
    """exp(x), as the square of the square ... of a short series."""
    small = x / 16
    series = sum(small**power / np.prod(np.arange(1.0, power + 1)) for power in range(9))
    return jax.lax.while_loop(lambda c: c[0] < 4, lambda c: (c[0] + 1, c[1] ** 2), (0, series))[1]


@jax.custom_jvp
def called(x):
    return on_host(np.exp, x)


called.defjvps(lambda rate, _, x: rate * on_host(np.exp, x))


@jax.custom_vjp
def backward(x):
    return jnp.exp(x)


backward.defvjp(lambda x: (backward(x),) * 2, lambda y, rate: (y * rate,))


@jax.custom_vjp
def backward_once(x):
    return jnp.exp(x)


def _looped_product(x, rate):
    return (jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (1, c[1] * jnp.exp(x)), (0, rate))[1],)


backward_once.defvjp(lambda x: (backward_once(x), x), _looped_product)

# Each is exp, with whether it can be differentiated in reverse, forward and twice.
KINDS = {
    "plain": (jnp.exp, (True, True, True)),
    "while_loop": (looped, (False, True, True)),
    "callback": (called, (True, True, False)),
    "custom_vjp": (backward, (True, False, True)),
    "custom_vjp once": (backward_once, (True, False, False)),
}
IRREGULAR = [name for name in KINDS if name != "plain"]


def objective_of(fun, x, data=None):
    options = {"has_aux": False, "sign": 1, "squares": True, "exact": True}
    return make_objective(fun, read_start("x0", x), layout_of(x), (), data, **options)


@pytest.mark.parametrize(("count", "as_data"), [(6, False), (400, False), (6, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_derivative_matches_the_closed_form(kind, count, as_data):
    (exp, modes), x = KINDS[kind], np.float32([2, -0.5])
    t = np.linspace(0, 2, count, dtype=np.float32)

    def fun(p, t=t):
        return p[0] * exp(p[1] * t) - 1

    def derivatives(objective, x):
        product = objective.hessian_product(x)(jnp.array([1.0, -2]))
        residuals, columns, _ = objective.linearise(x)
        gradients = objective.evaluate(x).grad, 2 * columns @ residuals
        return gradients, columns @ columns.T, objective.hessian(x), product

    objective = objective_of(fun, x, t if as_data else None)
    assert (objective.modes.reverse, objective.modes.forward, objective.modes.twice) == modes
    gradients, normal, hessian, product = jax.jit(derivatives)(objective, x)

    curve, weight = np.exp(-0.5 * np.float64(t)), 1 / count if as_data else 1
    r, J = 2 * curve - 1, np.c_[curve, 2 * t * curve]
    bend = np.array([[0, r @ (t * curve)], [r @ (t * curve), r @ (2 * t * t * curve)]])
    exact = 2 * weight * (J.T @ J + bend)
    np.testing.assert_allclose(gradients, [2 * weight * r @ J] * 2, rtol=1e-4)
    np.testing.assert_allclose(normal, weight * J.T @ J, rtol=1e-3)
    np.testing.assert_allclose(hessian, exact, rtol=1e-3)
    np.testing.assert_allclose(product, exact @ [1, -2], rtol=1e-3)


@pytest.mark.parametrize("kind", IRREGULAR)
def test_a_likelihood_has_its_error_bar_and_a_root_is_found_from_many_starts(kind):
    exp, counts = KINDS[kind][0], np.array([3.0, 5, 4, 8])
    fit = jg.maximize(
        lambda x, count: count * x - exp(x), 0.0, data=counts, method="newton", covariance=True
    )
    np.testing.assert_allclose([fit.x, fit.std_err], [np.log(5), 20**-0.5], rtol=1e-3)
    (root,) = jg.multistart(jg.find_root, lambda x: exp(x) - 2, [0, 1, 2])
    np.testing.assert_allclose(root.x, np.log(2), rtol=1e-4)


@pytest.mark.parametrize("kind", ["while_loop", "callback", "custom_vjp once"])
def test_a_solution_has_derivatives_under_jit_vmap_and_grad(kind):
    def outputs(inputs):
        def fun(x, level):
            return KINDS[kind][0](x).sum() - level * x.sum(), level * x[0]

        options = {"upper": [None, inputs[1]], "has_aux": True, "covariance": True}
        result = jg.minimize(fun, jnp.zeros(2), args=(inputs[0],), **options)
        return jnp.hstack([result.x, result.value, result.aux])

    found = jax.jit(jax.vmap(jax.jacrev(outputs)))(jnp.array([[2, 0.5], [4, 0.5]]))
    for level, slopes in zip([2, 4], found, strict=True):
        x = np.log(level)
        exact = [[1 / level, 0], [0, 1], [-x - 0.5, np.exp(0.5) - level], [x + 1, 0]]
        np.testing.assert_allclose(slopes, exact, atol=2e-3)


def test_a_loop_of_many_parameters_and_a_line_search_of_optax_go_forward():
    levels = np.linspace(1, 2, 300)
    result = jg.minimize(lambda x: (looped(x) - levels * x).sum(), np.zeros(300), tol=1e-6)
    np.testing.assert_allclose(result.x, np.log(levels), atol=1e-5)
    result = jg.minimize(lambda x: looped(x) - 2 * x, 0.0, method=optax.lbfgs(), tol=1e-6)
    np.testing.assert_allclose(result.x, np.log(2), atol=1e-5)


def test_a_rule_may_close_over_a_value_of_the_trace():
    def fun(x, level):
        half = jnp.asarray(level) / 2
        scaled = jax.custom_vjp(lambda x: half * x)
        scaled.defvjp(lambda x: (half * x, None), lambda _, rate: (half * rate,))
        return jnp.exp(x) - 2 * scaled(x)

    for level in 2.0, 3.0:
        np.testing.assert_allclose(jg.minimize(fun, 0.0, args=(level,)).x, np.log(level))
    slope = jax.jacfwd(lambda level: jg.minimize(lambda x: fun(x, 2.0) - level * x, 0.0).x)
    with pytest.raises(TypeError, match="Pass that in args"):
        slope(1.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("at", "length"), [(1, 1), (0, 1), (1e-20, 1), (1e-6, 1e-6), (0, 1e-2), (0, 1e3), (1e3, 1)]
)
def test_differences_find_their_own_step(dtype, at, length):
    with jax.enable_x64(True):
        x = np.full(1, at, dtype)
        found = differences.jacobian(lambda moved: jnp.exp((moved - x) / length), x, None)
        np.testing.assert_allclose(found * length, 1, rtol=2 * np.finfo(dtype).eps ** (1 / 3))


def test_differences_stay_within_the_bounds():
    bounds = np.float32([0, 1, 2]), np.float32([1, 1, 3])

    def inside(x):
        return jnp.where(((bounds[0] <= x) & (x <= bounds[1])).all(), x**2 + x, jnp.nan)

    found = differences.jacobian(inside, jnp.array([0.0, 1, 3]), bounds)
    np.testing.assert_allclose(found, np.diag([1, 0, 7]), rtol=2e-2)


def test_keys_may_be_in_data_args_and_closures():
    keys = jax.random.split(jax.random.key(0), 7)
    closed, passed = keys[0], keys[1]

    def fun(x, row, key):
        inner = jax.jit(lambda: jax.random.normal(closed))()
        return (x - row[1] - jax.random.normal(row[0]) - jax.random.normal(key) - inner) ** 2

    draws = np.array(jax.vmap(jax.random.normal)(keys))
    result = jg.minimize(fun, 0.0, data=(keys[2:], np.ones(5)), args=(passed,))
    np.testing.assert_allclose(result.x, 1 + draws[:2].sum() + draws[2:].mean(), rtol=1e-5)
