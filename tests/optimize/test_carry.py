"""State that is threaded through the steps: `carry=`."""

import itertools
import pathlib
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from bench import training as loops
from examples import training as network

pytestmark = pytest.mark.usefixtures("quick_compiler")

ROWS = np.random.default_rng(0).normal(3, 2, (50, 2)).astype(np.float32)
DESCENT = {"method": "gd", "learning_rate": 0.1}


def noisy(x, carry, centre=2.0):
    key, drawn = jax.random.split(carry["key"])
    noise = jax.random.normal(drawn)
    return (x - centre - noise) ** 2, ({"key": key, "calls": carry["calls"] + 1}, noise)


def first(key=None):
    return {"key": jax.random.key(1) if key is None else key, "calls": 0}


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for pair in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert pair[0].dtype == pair[1].dtype
        assert (pair[0] == pair[1]).all()


@pytest.mark.parametrize("key", [jax.random.key, jax.random.PRNGKey])
def test_a_run_is_the_loop_that_one_would_write(key):
    x, carry, values = 0.0, first(key(1)), []
    for _ in range(5):
        (value, (carry, _)), grad = jax.value_and_grad(noisy, has_aux=True)(x, carry)
        x, values = x - 0.1 * grad, [*values, value]
    value, (_, noise) = noisy(x, carry)
    result = jg.minimize(
        noisy, 0.0, carry=first(key(1)), has_aux=True, max_steps=5, trace=True, **DESCENT
    )
    np.testing.assert_allclose([result.x, result.value, result.aux], [x, value, noise], rtol=1e-5)
    np.testing.assert_allclose(result.trace.value, [*values, value], rtol=1e-5)
    assert_same(result.carry["key"], carry["key"])
    assert result.carry["calls"] == result.steps == 5


def test_a_monte_carlo_objective_is_solved_at_default_settings_under_jit_and_vmap():
    def solve(key, centre):
        return jg.minimize(noisy, 0.0, carry=first(key), args=(centre,), has_aux=True)

    keys, centres = jax.random.split(jax.random.key(0), 3), jnp.array([-5.0, 1.0, 20.0])
    batch, one = jax.jit(jax.vmap(solve))(keys, centres), solve(keys[1], centres[1])
    np.testing.assert_allclose(batch.x, centres, atol=0.15)
    np.testing.assert_allclose(batch.x[1], one.x, atol=1e-3)
    assert_same(batch.carry["key"][1], one.carry["key"])


def with_rows(x, batch, carry):
    return noisy(x, carry, batch.mean())


@pytest.mark.parametrize(
    ("fun", "options"),
    [
        (noisy, {}),
        (with_rows, {"data": ROWS, "batched": True}),
        (with_rows, {"data": ROWS, "batched": True, "batch_size": 16}),
    ],
)
def test_a_pickled_run_resumes_exactly(fun, options):
    def solve(steps, resume=None):
        shared = {"carry": first(), "has_aux": True, "trace": True} | options
        return jg.minimize(fun, 0.0, max_steps=steps, resume=resume, **shared)

    half = pickle.loads(pickle.dumps(solve(7)))
    assert_same(half.carry, solve(7).carry)
    assert_same(solve(20, half), solve(20))
    np.testing.assert_allclose(jax.jit(lambda half: solve(20, half).x)(half), solve(20).x, 1e-5)


def test_the_carry_is_not_differentiated_and_its_other_leaves_pass_through():
    def fun(x, carry):
        return carry["act"](x - 1) + carry["last"], carry | {"last": 100 * x}

    carry = {"act": jnp.square, "last": 0.0}
    result = jg.minimize(fun, 0.0, carry=carry, max_steps=2, **DESCENT)
    np.testing.assert_allclose([result.x, result.carry["last"]], [0.36, 20], rtol=1e-6)
    assert result.carry["act"] is jnp.square


def test_a_batch_that_is_passed_over_spoils_no_statistics():
    def fun(x, batch, mean):
        return jnp.mean((x - batch) ** 2), 0.9 * mean + 0.1 * batch.mean()

    rows, method = np.r_[np.nan, np.full(19, 3.0)], optax.apply_if_finite(optax.sgd(0.1), 5)
    options = {"data": rows, "batched": True, "batch_size": 4, "epochs": 60}
    result = jg.minimize(fun, 0.0, carry=0.0, method=method, **options)
    np.testing.assert_allclose([result.x, result.carry], 3, rtol=1e-4)


def test_a_run_that_blows_up_returns_the_carry_of_its_best_point():
    with pytest.warns(jg.ConvergenceWarning, match="Diverged"):
        result = jg.minimize(lambda x, k: (x**2, k + 1), 1.0, carry=0, method="gd", learning_rate=2)
    assert (result.x, result.carry) == (1, 0)


def test_equinox_state_is_a_carry():
    def fun(model, batch, state):
        out, state = jax.vmap(model, (0, None), (0, None), axis_name="rows")(batch, state)
        return jnp.mean((out - 1) ** 2), state

    make = eqx.nn.make_with_state(eqx.nn.BatchNorm)
    model, state = make(2, "rows", mode="ema", momentum=0.9)
    options = {"data": ROWS, "batched": True, "batch_size": 25, "epochs": 100}
    result = jg.minimize(fun, model, carry=state, **options)
    mean, _ = pickle.loads(pickle.dumps(result)).carry.get(model.ema_state_index)
    np.testing.assert_allclose(mean, ROWS.mean(axis=0), atol=0.1)
    np.testing.assert_allclose(result.x.bias, 1, atol=0.05)


def test_flax_statistics_and_keys_are_a_carry():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(2, momentum=0.9, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    graph, weights, rest = nnx.split(model, nnx.Param, ...)

    def fun(weights, batch, rest):
        model = nnx.merge(graph, weights, rest)
        return jnp.mean((model(batch) - 1) ** 2), nnx.split(model, nnx.Param, ...)[2]

    options = {"data": ROWS, "batched": True, "batch_size": 25, "epochs": 200}
    result = jg.minimize(fun, weights, carry=rest, **options)
    norm, dropout = nnx.merge(graph, result.x, result.carry).layers
    np.testing.assert_allclose(norm.mean[...], ROWS.mean(axis=0), atol=0.1)
    assert dropout.rngs.count[...] == result.steps == 400


def test_a_network_with_dropout_and_batch_norm_is_as_accurate_as_a_loop_by_hand():
    rows, held_out, test = network.digits()
    best, last = network.train(rows, held_out)
    assert last.status == jg.Status.STOPPED
    epochs = int(last.steps) // -(-len(rows[0]) // network.BATCH_SIZE)
    each = itertools.islice(loops.by_hand(loops.epoch_by_steps, rows), epochs)
    theirs = min(each, key=lambda trained: float(network.assess(*trained, held_out)[0]))
    accuracy = network.assess(best.x, best.carry, test)[1]
    assert accuracy > max(0.95, network.assess(*theirs, test)[1] - 0.015)


def test_a_result_of_the_first_release_has_no_carry():
    file = pathlib.Path(__file__).parents[1] / "stored/format_1/result_optax_half.pickle"
    assert pickle.loads(file.read_bytes()).carry is None


@pytest.mark.parametrize(
    ("fun", "options", "message"),
    [
        (lambda x, c: x**2, {}, "return value, carry"),
        (lambda x, c: (x**2, c), {"has_aux": True}, r"return value, \(carry, aux\)"),
        (lambda x, c: (x**2, (c, x)), {}, "the same form"),
        (lambda x, c: (x**2, c + x), {}, "0.0 for a float"),
        (lambda x, c: (x**2, jnp.stack([c, c])), {}, r"int32\[2\]"),
        (None, {"data": ROWS}, "Pass batched=True"),
        (None, {"covariance": True}, "carry changes it"),
        (None, {"method": "lbfgs"}, "carry is too noisy"),
        (None, {"tol": 1e-3}, "With carry"),
        (None, {"seed": 1}, "seed only shuffles"),
    ],
)
def test_what_cannot_be_right_is_refused(fun, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jg.minimize(fun, 1.0, carry=0, **options)
