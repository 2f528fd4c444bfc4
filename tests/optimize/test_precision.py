"""Precision follows the start."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

SINGLE = np.zeros(2, np.float32)
STEPS = np.arange(50)
SECONDS, MILLISECONDS = 1.7e9 + STEPS, 1_700_000_000_000 + STEPS
LINE = 3 + 0.1 * STEPS


def gap(x, centre=1 / 3):
    return jnp.square(x - centre).sum()


@pytest.mark.parametrize("x0", [0, [0.0, 0.0], np.zeros(2)])
def test_python_numbers_and_float64_are_solved_in_float64_and_answered_in_numpy(x0):
    result = jg.minimize(gap, x0, covariance=True, trace=True)
    np.testing.assert_allclose(result.x, 1 / 3, rtol=1e-12)
    assert all(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(result))
    assert result.std_err.dtype == np.float64
    assert not jax.config.jax_enable_x64


def scanned(x):
    return jax.lax.scan(lambda total, _: (total + gap(x), None), jnp.float32(0), length=1)[0]


@pytest.mark.parametrize(
    "solve",
    [
        lambda: jg.minimize(gap, SINGLE),
        lambda: jg.minimize(gap, jnp.zeros(2)),
        lambda: jg.minimize(lambda p: gap(p[0]) + gap(p[1]), (0.0, jnp.zeros(2))),
        lambda: jax.jit(lambda: jg.minimize(gap, [0, 0]))(),
        lambda: jg.minimize(gap, [0, 0], data=np.full(4, 1 / 3), batch_size=2),
        lambda: jg.minimize(lambda x: gap(x.astype(jnp.float32)), [0, 0]),
        lambda: jg.minimize(jax.jit(lambda x: gap(jnp.float32(x)).astype(x.dtype)), [0, 0]),
        lambda: jg.minimize(scanned, [0, 0]),
    ],
    ids=["float32", "jax", "mixed", "jit", "minibatch", "cast", "inner cast", "only float32"],
)
def test_other_calls_keep_the_setting_of_jax(solve):
    for leaf in jax.tree.leaves(solve().x):
        assert isinstance(leaf, jax.Array)
        assert leaf.dtype == np.float32
        np.testing.assert_allclose(leaf, 1 / 3, rtol=1e-3)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_a_function_draws_the_numbers_that_it_draws_outside(make):
    result = jg.minimize(lambda x: gap(x, jax.random.normal(make(0), (2,))), [0, 0])
    np.testing.assert_allclose(result.x, jax.random.normal(make(0), (2,)), rtol=1e-5)


def test_float32_that_does_not_follow_from_x_leaves_the_run_in_float64():
    weights = jnp.ones(2)

    @jax.jit
    def fun(x, centre):
        return (jnp.where(x > -9, weights, 0.0) * (x - centre.astype(jnp.float32)) ** 2).sum()

    assert jg.minimize(fun, [0, 0], args=(np.ones(2),)).x.dtype == np.float64


@pytest.mark.parametrize("x0", [[0, 0], SINGLE], ids=["float64", "float32"])
def test_a_call_traces_the_function_once(x0):
    calls, centre = [], np.linspace(1, 2, 9)[:, None]
    jg.minimize(lambda x: calls.append(x) or gap(x, centre), x0)
    assert len(calls) == 1


def test_an_array_is_exact_in_float64_and_still_serves_in_float32():
    centre = np.array([1 / 3, 1 / 7])
    before, after = (jax.jit(lambda x: gap(x, centre)) for _ in range(2))
    before(SINGLE)
    np.testing.assert_allclose(jg.minimize(before, [0, 0]).x, centre, rtol=1e-12)
    centre = np.array([1 / 3, 1 / 7])
    result = jg.minimize(after, [0, 0])
    assert after(result.x).dtype == (jnp.ones(2) * centre).dtype == np.float32


def test_multistart_follows_its_starts_and_resume_the_stored_result():
    for starts, dtype in ([0, 1], np.float64), (jnp.arange(2.0), np.float32), (SINGLE, np.float32):
        assert jg.multistart(jg.minimize, gap, starts)[0].x.dtype == dtype
    options = {"method": "gd", "learning_rate": 0.25}
    for first, second in (SINGLE, [0, 0]), (np.zeros(2), jnp.zeros(2)):
        with pytest.warns(jg.ConvergenceWarning):
            half = pickle.loads(pickle.dumps(jg.minimize(gap, first, max_steps=2, **options)))
        result = jg.minimize(gap, second, resume=half, **options)
        assert result.x.dtype == first.dtype
        np.testing.assert_array_equal(result.x, jg.minimize(gap, first, **options).x)
    traced = jax.jit(lambda: jg.minimize(gap, [0, 0], resume=half, **options))()
    np.testing.assert_allclose(traced.x, 1 / 3, rtol=1e-3)


def line(p, t):
    return p[0] + p[1] * (t - t[0]) - LINE


@pytest.mark.parametrize(
    "times", [SECONDS, MILLISECONDS, 2**40 + STEPS], ids=["seconds", "milliseconds", "wraps to 0"]
)
@pytest.mark.parametrize("way", ["closure", "jitted closure", "args", "data"])
def test_timestamps_are_right_in_float64_and_refused_in_float32(times, way):
    def closure(p):
        return line(p, jnp.asarray(times))

    fun, options, name = {
        "closure": (closure, {}, "closes over"),
        "jitted closure": (jax.jit(closure), {}, "closes over"),
        "args": (line, {"args": (times,)}, "args"),
        "data": (
            lambda p, row: p[0] + p[1] * (row[0] - times[0]) - row[1],
            {"data": (times, LINE)},
            "data",
        ),
    }[way]
    np.testing.assert_allclose(jg.least_squares(fun, [0, 0], **options).x, [3, 0.1], rtol=1e-9)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{name} holds .* Subtract an offset"):
            jg.least_squares(fun, SINGLE, **options)


def test_one_column_of_a_table_is_enough_to_refuse_it():
    with pytest.raises(ValueError, match="data holds numbers from 1700000000 to 1700000049"):
        jg.minimize(gap, [0, 0], data=np.c_[LINE, SECONDS], batch_size=5)


def test_ordinary_float64_data_is_not_refused_in_float32():
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.ones(7), 50)
    harmless = [
        rng.normal(size=(2, 5000)),
        np.c_[np.ones(50), np.full(50, 0.1), shares.sum(axis=1), np.zeros(50), np.full(50, np.nan)],
        np.c_[2000 + STEPS / 12, 2_460_000.5 + STEPS, rng.normal(1013, 0.5, 50), 1e-60 * STEPS],
        1.7e9 + 86_400 * STEPS,
        np.array([1.00001, 1.00002]),
    ]

    def fun(x, passed):
        closed = sum(jnp.nanmean(jnp.asarray(each)) for each in [*harmless, STEPS])
        return gap(x, 1) + 0 * closed + 0 * jnp.sum(SECONDS - SECONDS[0])

    np.testing.assert_allclose(jg.minimize(fun, SINGLE, args=(harmless,)).x, 1, rtol=1e-5)
