"""Optax optimisers give what a hand-written loop gives, or are refused."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

CENTRE = np.array([1.0, -2.0], np.float32)
ROWS = np.random.default_rng(0).normal(CENTRE, 1, (64, 2)).astype(np.float32)


def gap(x, centre=CENTRE):
    return jnp.square(x - centre).sum()


def by_hand(optimiser, params, loss, steps):
    def step(_, carry):
        updates, state = optimiser.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, optimiser.init(params)))


@pytest.mark.parametrize(
    "method",
    [
        optax.adam(optax.linear_schedule(0, 0.05, 50)),
        optax.adam(optax.linear_schedule(0, 1e-2, 100_000)),
        optax.MultiSteps(optax.sgd(0.1), 4),
        optax.MultiSteps(optax.sgd(optax.linear_schedule(0, 0.1, 300)), 3),
        optax.sgd(lambda step: jnp.where(step % 20 < 10, 0, 0.1)),
        optax.adam(optax.piecewise_constant_schedule(1e-7, {20: 1e5})),
        optax.contrib.prodigy(),
        optax.contrib.dog(),
    ],
    ids=[
        "warm-up",
        "slow warm-up",
        "accumulation",
        "both",
        "pauses",
        "tiny at first",
        "prodigy",
        "dog",
    ],
)
def test_a_zero_update_or_a_warm_up_does_not_meet_step_tol(method):
    result = jg.minimize(gap, np.float32([3, 3]), method=method, step_tol=1e-6, max_steps=50_000)
    assert result.converged
    np.testing.assert_allclose(result.x, CENTRE, atol=1e-3)


@pytest.mark.parametrize(("offset", "step_tol"), [(0, 1e-6), (1e-6, 1e-6), (1, 1e-12)])
def test_step_tol_is_met_from_the_minimum_and_below_rounding(offset, step_tol):
    result = jg.minimize(gap, CENTRE + offset, method=optax.sgd(0.1), step_tol=step_tol)
    assert result.converged
    assert result.steps < (100 if offset == 1 else 9)


@pytest.mark.filterwarnings("ignore::jaxgrad.ConvergenceWarning")
def test_a_schedule_free_optimiser_returns_its_average():
    def loss(params):
        return gap(params["free"]) + gap(params["plain"])

    start = {"free": jnp.zeros(2), "plain": jnp.zeros(2)}
    inner = optax.contrib.schedule_free_adamw(0.3)
    method = optax.chain(
        optax.clip(9), optax.partition({0: inner, 1: optax.sgd(0.01)}, {"free": 0, "plain": 1})
    )
    iterate, state = by_hand(inner, start["free"], gap, 20)
    average = optax.contrib.schedule_free_eval_params(state, iterate)
    assert np.abs(average - iterate).max() > 1e-3

    half = jg.minimize(loss, start, method=method, max_steps=9)
    result = jg.minimize(
        loss, start, method=method, max_steps=20, resume=pickle.loads(pickle.dumps(half))
    )
    np.testing.assert_allclose(result.x["free"], average, rtol=1e-5)
    np.testing.assert_allclose(result.x["plain"], CENTRE * (1 - 0.98**20), rtol=1e-5)
    np.testing.assert_allclose(result.value, loss(result.x), rtol=1e-5)


def train(method, rows, loss=gap):
    return jg.minimize(loss, [0.0, 0.0], data=rows, method=method, batch_size=8, epochs=100)


@pytest.mark.parametrize(
    "method",
    [optax.apply_if_finite(optax.sgd(0.01), 5), optax.chain(optax.zero_nans(), optax.sgd(0.01))],
    ids=["apply_if_finite", "zero_nans"],
)
def test_a_guarded_optimiser_passes_over_a_bad_batch(method):
    rows = ROWS.copy()
    rows[5] = np.nan
    result = train(method, rows)
    assert (result.status, result.steps) == (jg.Status.MAX_STEPS, 800)
    np.testing.assert_allclose(result.x, np.nanmean(rows, axis=0), atol=0.1)
    with pytest.warns(jg.ConvergenceWarning, match="Diverged"):
        train(method, np.where(np.arange(64)[:, None] % 9, np.nan, rows))


def test_an_unguarded_optimiser_still_ends_at_a_bad_value_whose_gradient_is_finite():
    with pytest.warns(jg.ConvergenceWarning, match="Diverged"):
        result = train(optax.sgd(0.01), ROWS, lambda x, row: gap(x, row) + jnp.log(x[1] + 1))
    assert result.x[1] > -1


def test_sophia_gets_the_function_for_its_curvature():
    result = jg.minimize(
        gap, np.float32([3, 3]), method=optax.contrib.sophia(0.01, weight_decay=0), tol=1e-2
    )
    np.testing.assert_allclose(result.x, CENTRE, atol=1e-2)


@pytest.mark.parametrize(
    "method",
    [
        optax.lookahead(optax.sgd(0.1), 5, 0.5),
        optax.contrib.sophia(0.01),
        optax.contrib.dpsgd(0.1, 1.0, 1.0, 0),
    ],
    ids=["lookahead", "sophia", "dpsgd"],
)
def test_an_optimiser_that_needs_more_than_a_batch_gives_is_refused(method):
    with pytest.raises(ValueError, match=r"method is an Optax .* leave method out"):
        train(method, ROWS)
