"""A change of sign between the bounds gives a root of a continuous function, and of no other."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxgrad as jg
from jaxgrad import Status

pytestmark = [
    pytest.mark.usefixtures("quick_compiler"),
    pytest.mark.filterwarnings("ignore::jaxgrad.ConvergenceWarning"),
]

ROOT = scipy.optimize.brentq(lambda x: x**3 - 2 * x + 2, -3, 3, xtol=1e-15)
# Each has its sign change at 0.3. They share one program.
SHAPES = {
    "vertical": (jnp.cbrt, True),
    "flat": (lambda u: u**5, True),
    "saturated": (lambda u: jnp.tanh(300 * u), True),
    "steep": (lambda u: jnp.expm1(25 * u), True),
    "wavy": (lambda u: u * (1.1 + jnp.cos(40 * u)), True),
    "level": (lambda u: jnp.clip(u, -0.01, 0.01), True),
    "jump": (lambda u: u + jnp.where(u > 0, 0.1, -0.1), False),
    "pole": (lambda u: 1 / u, False),
}


def cubic(x):
    return x**3 - 2 * x + 2


def shaped(x, which):
    return jax.lax.switch(which, [shape for shape, _ in SHAPES.values()], x - 0.3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_sign_change_is_a_root_unless_it_is_a_jump_or_a_pole(dtype):
    for which, (name, (_, is_continuous)) in enumerate(SHAPES.items()):
        for x0 in dtype([-2, 0, 0.31, 1.7, 3]):
            result = jg.find_root(shaped, x0, args=(np.array(which),), lower=-2, upper=3)
            assert result.status == (Status.CONVERGED if is_continuous else Status.NO_ROOT), name
            np.testing.assert_allclose(result.x, 0.3, rtol=8 * np.finfo(dtype).eps ** (2 / 3))


def test_a_cycle_of_newtons_method_is_left_and_can_be_traced_paused_and_resumed():
    options = {"lower": -3, "upper": 3, "trace": True}
    whole = jg.find_root(cubic, 0.0, **options)
    assert whole.converged
    np.testing.assert_allclose(whole.x, ROOT, rtol=1e-14)
    assert whole.trace.x[[0, -1]].tolist() == [0, whole.x]
    assert len(whole.trace.x) == whole.steps + 1
    part = pickle.loads(pickle.dumps(jg.find_root(cubic, 0.0, max_steps=3, **options)))
    assert part.status == Status.MAX_STEPS
    rest = jg.find_root(cubic, 0.0, resume=part, **options)
    np.testing.assert_array_equal(rest.trace.x, whole.trace.x)
    assert jg.find_root(cubic, 0.0, resume=whole, tol=1e-6, **options).converged
    seen = []
    jg.find_root(cubic, 0.0, callback=lambda result: seen.append(result.x), **options)
    np.testing.assert_array_equal(seen, whole.trace.x[1:])


def test_without_a_sign_change_at_the_bounds_the_root_near_the_start_is_found():
    def solve(x0, level):
        return jg.find_root(lambda x: jnp.cos(x) - level, x0, lower=-20, upper=20)

    np.testing.assert_allclose(solve(7.5, 0.0).x, 2.5 * np.pi)
    touching = solve(0.5, 1.0)
    assert touching.converged
    np.testing.assert_allclose(touching.x, 0, atol=1e-7)
    assert solve(0.5, 1.5).status == Status.NO_ROOT


def test_bracketed_roots_have_derivatives_and_their_own_verdicts_under_vmap():
    def solve(level):
        result = jg.find_root(lambda x: cubic(x) - level, 0.0, lower=-3, upper=3)
        return result.x, result

    slopes, result = jax.vmap(jax.grad(solve, has_aux=True))(jnp.array([0.0, 10.0, 99.0]))
    assert result.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.NO_ROOT]
    np.testing.assert_allclose(cubic(result.x[:2]), [0, 10], atol=1e-5)
    np.testing.assert_allclose(slopes[:2], 1 / (3 * result.x[:2] ** 2 - 2), rtol=1e-5)


def test_far_bounds_lend_no_root_to_a_jump_or_an_underflow_and_lose_none():
    def solve(fun, x0, lower, upper):
        return jg.find_root(fun, x0, lower=lower, upper=upper)

    assert not solve(lambda x: jnp.floor(x) - 2.5, 1.0, 0, 1e9).converged
    np.testing.assert_allclose(solve(lambda x: (x - 2) * jnp.exp(-x * x), 1.9, -50, 50).x, 2)
    np.testing.assert_allclose(solve(lambda x: jnp.sin(x) - 0.5, 0.42, -11, 14).x, np.pi / 6)
    np.testing.assert_allclose(solve(lambda x: jnp.sin(x) / x - 0.5, -5.0, -5, 1).x, -1.895494267)
