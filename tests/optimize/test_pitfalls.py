"""Calls that could go wrong in silence, or fail without naming the cure."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler", "jax_precision")

STAMPS = np.array([1_700_000_000_000, 1_800_000_000_000])


def gap(x, value):
    return jnp.square(x - value).sum()


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint64])
def test_wide_numpy_data_is_narrowed_without_a_warning(dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = jg.minimize(gap, 0.0, data=np.arange(5, dtype=dtype))
    np.testing.assert_allclose(result.x, 2, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"data": STAMPS},
        {"data": {"time": (-STAMPS).tolist()}},
        {"data": STAMPS.astype(np.uint64)},
        {"args": (STAMPS,)},
        {"args": (STAMPS[0],)},
    ],
)
def test_integers_that_would_wrap_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} holds integers .* Subtract"):
        jg.minimize(lambda x, given: gap(x, *jax.tree.leaves(given)), 0.0, **options)


def test_wide_integers_are_kept_in_64_bits(x64):
    result = jg.minimize(lambda x, row: gap(x, row / 1e12), 0.0, data=STAMPS)
    np.testing.assert_allclose(result.x, 1.75)


def test_a_start_of_wide_integers_does_not_wrap():
    np.testing.assert_allclose(jg.minimize(jnp.sum, STAMPS, lower=STAMPS).x, STAMPS, rtol=1e-6)


@pytest.mark.parametrize(
    ("fun", "options", "message"),
    [
        (lambda x, row: x - np.ones(3)[row], {"data": np.arange(3)}, "array in jnp.asarray"),
        (gap, {"args": (pd.Series([1.0, 2.0]),)}, "args holds a Series.* jnp.asarray"),
        (lambda x, row: x - row["a"], {"data": pd.DataFrame({"a": [1.0]})}, r"dict\(frame\)"),
        (lambda x, row: x - row.a, {"data": pd.DataFrame({"a": [1.0]})}, r"dict\(frame\)"),
        (jnp.square, {"l1": 1, "covariance": True}, "covariance does not hold .* l1"),
        (jnp.square, {"seed": 1}, "seed only shuffles"),
    ],
)
def test_a_refusal_names_the_cure(fun, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jg.minimize(fun, 0.0, **options)


def test_a_frame_as_a_dict_has_named_columns():
    frame = pd.DataFrame({"a": [1.0, 3.0], "b": [0, 0]})
    result = jg.minimize(lambda x, row: gap(x, row["a"]), 0.0, data=dict(frame))
    np.testing.assert_allclose(result.x, 2, rtol=1e-5)


def test_nan_keeps_its_capitals():
    with pytest.warns(jg.ConvergenceWarning, match="Met NaN or inf"):
        jg.minimize(gap, 0.0, args=(np.nan,))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"upper": 5}, {"upper": 1}),
        ({"upper": 1}, {"upper": 5}),
        ({"upper": 1}, {"upper": None}),
        ({}, {"lower": [None, 3]}),
        ({}, {"l1": 2}),
    ],
)
def test_resume_refuses_another_region(before, after):
    done = jg.minimize(gap, [0, 0], args=(2.0,), **before)
    with pytest.raises(ValueError, match=f"with another {next(iter(after))}.* x0=resume.x"):
        jg.minimize(gap, [0, 0], args=(2.0,), resume=done, **after)


@pytest.mark.parametrize("change", [{"seed": 1}, {"batch_size": 3}, {"data": np.ones(7)}])
def test_resume_refuses_other_batches(change):
    options = {"data": np.ones(6), "batch_size": 2}
    part = jg.minimize(gap, 0.0, epochs=1, **options)
    with pytest.raises(ValueError, match=f"with another .*{next(iter(change))}"):
        jg.minimize(gap, 0.0, epochs=2, resume=part, **options | change)


def test_a_traced_resume_does_not_keep_the_verdict_of_another_problem():
    done = jg.minimize(gap, [0, 0], args=(2.0,), upper=5)

    @jax.jit
    def again(centre, upper):
        return jg.minimize(gap, [9, 9], args=(centre,), upper=upper, resume=done)

    assert again(2.0, 5.0).evaluations == done.evaluations
    np.testing.assert_allclose(again(2.0, 1.0).x, 1)
    np.testing.assert_allclose(again(3.0, 5.0).x, 3, rtol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda upper: again(2.0, upper).x[0])(1.0), 1)


@pytest.mark.parametrize(("intercept", "slope"), [(100, 3), (-1e4, 3), (5, 1e3)])
def test_default_minibatches_reach_a_distant_line_and_resume_exactly(intercept, slope):
    t, noise = np.random.default_rng(0).normal(size=(2, 200))
    y = intercept + slope * t + noise

    def loss(p, row):
        return (p[0] + p[1] * row[0] - row[1]) ** 2

    def fit(**options):
        return jg.minimize(loss, [0, 0], data=(t, y), batch_size=1, **options)

    whole = fit()
    np.testing.assert_allclose(whole.x, np.polyfit(t, y, 1)[::-1], atol=0.05)
    np.testing.assert_array_equal(fit(resume=fit(epochs=1)).x, whole.x)


@pytest.mark.parametrize("method", ["lbfgs", "newton", "gd"])
def test_an_infinite_slope_may_press_against_a_bound(method):
    def solve(x0, sign):
        return jg.minimize(
            lambda x: sign * jnp.sqrt(x[0]) + gap(x[1], 1), x0, lower=0, method=method
        )

    for x0 in ([1, 3], [0, 3]):
        result = solve(x0, 1.0)
        assert result.converged
        np.testing.assert_allclose(result.x, [0, 1], atol=1e-3)
    with pytest.warns(jg.ConvergenceWarning, match="NaN or inf"):
        solve([0, 3], -1.0)
