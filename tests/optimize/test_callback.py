"""Watching a run, and stopping it: `callback=`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

ROWS = np.random.default_rng(0).normal(3, 1, 50)
BATCHES = {"data": ROWS, "batch_size": 16, "epochs": 6}


def valley(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def gap(x, row):
    return (x - row) ** 2


def test_it_sees_every_step_and_changes_none():
    seen = []
    result = jg.minimize(valley, [-1.2, 1.0], trace=True, callback=seen.append)
    plain = jg.minimize(valley, [-1.2, 1.0], trace=True)
    assert result.converged
    assert [each.steps for each in seen] == [*range(1, plain.steps + 1)]
    np.testing.assert_array_equal(result.trace.x, plain.trace.x)
    np.testing.assert_array_equal([each.x for each in seen], plain.trace.x[1:])
    np.testing.assert_allclose([each.value for each in seen], plain.trace.value[1:], rtol=1e-6)
    np.testing.assert_array_equal(seen[4].trace.value, plain.trace.value[:6])


def test_it_runs_under_the_callers_settings_and_sees_the_results_own_types():
    seen = []

    def look(result):
        seen.append((jnp.ones(1).dtype, jax.debug_nans.value, type(result.x["a"]), result.x["f"]))

    with jax.debug_nans(True):
        jg.maximize(lambda p: -valley(p["a"]), {"a": [0.0, 0.0], "f": "name"}, callback=look)
    assert set(seen) == {(np.dtype(np.float32), True, np.ndarray, "name")}


@pytest.mark.parametrize(
    ("fun", "x0", "options"),
    [(valley, [-1.2, 1.0], {}), (gap, 0.0, BATCHES)],
    ids=["steps", "epochs"],
)
def test_a_true_value_stops_the_run_in_silence_and_it_resumes_exactly(fun, x0, options):
    seen = []

    def stops(result):
        seen.append(pickle.dumps(result))
        return result.steps >= 8

    stopped, plain = (
        jg.minimize(fun, x0, callback=stops, **options),
        jg.minimize(fun, x0, **options),
    )
    assert (stopped.status, stopped.steps) == (jg.Status.STOPPED, 8)
    assert "callback" in stopped.message
    for saved in stopped, pickle.loads(seen[0]):
        resumed = jg.minimize(fun, x0, resume=saved, **options)
        np.testing.assert_array_equal(resumed.x, plain.x)
        assert (resumed.status, resumed.steps) == (plain.status, plain.steps)


def test_an_epochs_value_is_that_of_all_the_rows_and_costs_a_pass_only_if_it_is_read():
    batches, seen = [], []

    def counted(x, batch):
        jax.debug.callback(lambda: batches.append(1))
        return gap(x, batch).mean()

    jg.minimize(counted, 0.0, batched=True, callback=seen.append, **BATCHES)
    assert [each.steps for each in seen] == [4, 8, 12, 16, 20, 24]
    x = float(seen[2].x)
    jax.effects_barrier()
    assert len(batches) == 25 + 4
    np.testing.assert_allclose(seen[2].value, gap(x, ROWS).mean(), rtol=1e-5)
    np.testing.assert_allclose(seen[2].grad, 2 * (x - ROWS.mean()), rtol=1e-5)
    jax.effects_barrier()
    assert len(batches) == 25 + 8


def test_a_run_that_is_resumed_within_an_epoch_is_shown_at_the_ends_of_epochs():
    seen, begun = [], jg.minimize(gap, 0.0, max_steps=6, **BATCHES)
    jg.minimize(gap, 0.0, max_steps=15, resume=begun, callback=seen.append, **BATCHES)
    assert [each.steps for each in seen] == [8, 12]


def test_a_schedule_free_optimiser_shows_its_average():
    seen, method = [], optax.contrib.schedule_free_sgd(0.1)
    result = jg.minimize(gap, 0.0, method=method, callback=seen.append, **BATCHES)
    np.testing.assert_allclose(seen[-1].x, result.x, rtol=1e-6)


def test_it_hides_no_failure():
    with pytest.warns(jg.ConvergenceWarning, match="NaN"):
        result = jg.minimize(jnp.log, -1.0, callback=lambda result: True)
    assert result.status == jg.Status.NOT_FINITE
    with pytest.warns(jg.ConvergenceWarning, match="out of steps"):
        jg.minimize(valley, [-1.2, 1.0], max_steps=3, callback=lambda result: False)


def test_it_is_refused_where_it_cannot_be_called():
    def solve(x0):
        return jg.minimize(jnp.square, x0, callback=print).x

    for transformed in jax.jit(solve), jax.grad(solve), lambda x: jax.vmap(solve)(jnp.full(2, x)):
        with pytest.raises(ValueError, match="callback cannot be called inside jit"):
            transformed(1.0)
    with pytest.raises(ValueError, match="Leave out callback"):
        jg.multistart(jg.minimize, jnp.square, [1.0, 2.0], callback=print)
    with pytest.raises(TypeError, match="callback is list"):
        jg.minimize(jnp.square, 1.0, callback=[print])
