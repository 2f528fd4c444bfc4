"""A call answers for its inputs as they are now, and for all that they hold."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

ROWS = np.random.default_rng(0).normal(3, 2, 200)
ZERO = np.float32(0)


def gap(x, value):
    return jnp.square(x - value).sum()


@pytest.mark.parametrize(
    ("solver", "fun", "options"),
    [
        (jg.minimize, gap, {}),
        (jg.minimize, gap, {"step_tol": 1e-5}),
        (jg.minimize, gap, {"method": "gd", "learning_rate": 0.3, "step_tol": 1e-5}),
        (jg.minimize, gap, {"method": optax.sgd(0.3), "tol": 1e-4}),
        (jg.least_squares, jnp.subtract, {}),
    ],
    ids=["lbfgs", "step_tol", "gd", "optax", "lm"],
)
def test_resume_finds_the_new_solution_after_a_change_too_small_to_refuse(solver, fun, options):
    done = pickle.loads(pickle.dumps(solver(fun, ZERO, data=ROWS, **options)))
    same = solver(fun, ZERO, data=ROWS, resume=done, **options)
    assert (same.x, same.steps, same.evaluations) == (done.x, done.steps, done.evaluations)
    moved = solver(fun, ZERO, data=ROWS + 0.02, resume=done, **options)
    assert moved.converged
    np.testing.assert_allclose(moved.x, ROWS.mean() + 0.02, atol=2e-4)


@pytest.mark.parametrize("wrap", [lambda solve: solve, jax.jit], ids=["plain", "jit"])
def test_a_large_constant_in_the_loss_does_not_hide_a_change_from_resume(wrap):
    def solve(rows, resume=None):
        return jg.minimize(lambda x, row: gap(x, row) + 1e4, ZERO, data=rows, resume=resume)

    result = wrap(solve)(ROWS + 1, solve(ROWS))
    np.testing.assert_allclose(result.x, ROWS.mean() + 1, atol=1e-3)


def test_resume_does_not_keep_the_verdict_on_data_that_has_been_mended():
    with pytest.warns(jg.ConvergenceWarning):
        failed = jg.minimize(gap, 0.0, data=np.append(ROWS[1:], np.nan))
    with pytest.raises(ValueError, match="other args or data"):
        jg.minimize(gap, 0.0, data=ROWS, resume=failed)


@pytest.mark.parametrize("size", [200, 20_000])
def test_an_array_that_another_jit_has_used_is_read_anew(size):
    values = np.ones(size)
    other = jax.jit(lambda x: x + values)
    other(1.0)
    values[:] = 5
    np.testing.assert_allclose(jg.minimize(gap, ZERO, args=(values,)).x, 5, rtol=1e-4)
    np.testing.assert_allclose(jg.minimize(gap, ZERO, data=values).x, 5, rtol=1e-4)
    assert jg.minimize(gap, values, args=(5.0,), tol=1e-3).steps == 0


MASKED = np.ma.masked_equal([1.0, 2, 3, -9999], -9999)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("data", MASKED),
        ("data", {"y": MASKED}),
        ("args", (MASKED,)),
        ("args", ([np.ma.masked],)),
        ("x0", MASKED),
        ("lower", MASKED),
    ],
)
def test_masked_entries_are_refused(name, given):
    with pytest.raises(ValueError, match=f"{name} has masked entries"):
        jg.minimize(gap, **{"x0": np.zeros(4), name: given})


def test_a_mask_that_hides_nothing_is_dropped():
    whole = np.ma.masked_less(ROWS, -99)
    for options in ({"data": whole}, {"args": (whole,)}):
        np.testing.assert_allclose(jg.minimize(gap, 0.0, **options).x, ROWS.mean(), rtol=1e-5)


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_derivatives_by_the_start_and_the_rate_are_nan_until_the_run_converges(differentiate):
    def end(route, steps):
        options = {"method": "gd", "learning_rate": route[1], "max_steps": steps}
        return jg.minimize(gap, route[0], args=(2.0,), **options).x

    assert np.isnan(differentiate(end)((0.0, 0.1), 3)).all()
    assert differentiate(end)((0.0, 0.1), 999) == (0, 0)


def test_derivatives_by_an_optax_rate_and_of_a_trace_are_nan():
    def run(rate):
        return jg.minimize(gap, 0.0, args=(2.0,), method=optax.sgd(rate), max_steps=3, trace=True)

    assert np.isnan(jax.grad(lambda rate: run(rate).value)(0.1))
    assert np.isnan(jax.grad(lambda rate: run(rate).trace.value[-1])(0.1))


@pytest.mark.parametrize("differentiate", [jax.jacrev, jax.jacfwd])
def test_an_unconverged_start_or_a_trace_does_not_spoil_a_solutions_derivative(differentiate):
    def solve(centre):
        rough = jg.minimize(gap, 0.0, args=(centre,), method="gd", learning_rate=0.1, max_steps=3)
        result = jg.minimize(gap, rough.x, args=(centre,), trace="value", max_steps=9)
        return result.x, result.trace.value[0]

    np.testing.assert_allclose(differentiate(solve)(3.0), [1, np.nan], rtol=1e-5)


def test_resume_gives_the_aux_of_the_new_args():
    def solve(factor, resume=None):
        def fun(x, factor):
            return gap(x, 3), factor * x

        return jg.minimize(fun, 0.0, args=(factor,), has_aux=True, resume=resume)

    np.testing.assert_allclose(solve(10.0, solve(1.0)).aux, 30, rtol=1e-5)
