"""Functions of a whole batch: `batched=True`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad.data.blocks import Shards
from jaxgrad.optimize.batches import all_rows
from jaxgrad.runtime import backend, memory

pytestmark = pytest.mark.usefixtures("quick_compiler")

RNG = np.random.default_rng(0)
T = np.sort(RNG.normal(size=53))
Y = 3 * T - 2 + RNG.normal(0, 0.3, 53)
DESCENT = {"method": "gd", "learning_rate": 0.1}


def residuals(p, rows):
    return p[0] * rows[0] + p[1] - rows[1]


def loss(p, rows):
    """It serves for a row and for a batch."""
    return jnp.mean(residuals(p, rows) ** 2), jnp.mean(rows[0] > 0)


@pytest.mark.parametrize("batch_size", [1, 10, 52, 100])
def test_a_mean_over_each_batch_takes_the_steps_of_a_function_of_one_row(batch_size):
    options = {"data": (T, Y), "batch_size": batch_size, "epochs": 3, "has_aux": True} | DESCENT
    rows, batches = (jg.minimize(loss, [0, 0], batched=each, **options) for each in (False, True))
    np.testing.assert_allclose(batches.x, rows.x, rtol=1e-5)
    np.testing.assert_allclose(batches.grad, rows.grad, atol=1e-5)
    np.testing.assert_allclose(batches.value, loss(np.asarray(batches.x), (T, Y))[0], rtol=1e-5)
    np.testing.assert_allclose(batches.aux, np.mean(T > 0), rtol=1e-6)


def test_each_row_is_in_one_batch_of_an_epoch_and_no_batch_is_padded():
    def count(x, batch, seen):
        return x**2, (seen[0].at[batch].add(1), seen[1].at[len(batch)].add(1))

    carry = np.zeros(10, int), np.zeros(5, int)
    options = {"data": np.arange(10), "batch_size": 4, "epochs": 3, "batched": True}
    rows, lengths = jg.minimize(count, 1.0, carry=carry, **options).carry
    np.testing.assert_array_equal(rows, 3)
    np.testing.assert_array_equal(lengths, [0, 0, 3, 0, 6])


def spread(x, batch):
    return (x - batch.var()) ** 2


def test_the_last_pass_over_sorted_rows_takes_batches_like_those_of_the_steps():
    rows = np.linspace(-3, 3, 1100)
    result = jg.minimize(spread, 0.0, data=rows, batched=True, batch_size=100, epochs=100)
    np.testing.assert_allclose(result.x, rows.var(), rtol=0.03)
    assert result.value < 0.2  # Runs of neighbours would give 8.8.


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_CPU", backend.tuning()._replace(slab_bytes=1 << 10))
    rows = np.memmap(tmp_path / "rows", np.float64, "w+", shape=1001)
    rows[:] = np.linspace(-3, 3, 1001)
    return rows


def test_without_batch_size_the_batch_is_every_row_of_a_file_too(file):
    result = jg.minimize(spread, jnp.zeros(()), data=file, batched=True)
    assert result.converged
    np.testing.assert_allclose(result.x, file.var(), rtol=1e-5)


def test_a_streamed_file_gives_the_batches_of_rows_in_memory(file):
    options = {"batched": True, "batch_size": 300, "epochs": 2}
    read, held = (jg.minimize(spread, 0.0, data=rows, **options) for rows in (file, np.array(file)))
    np.testing.assert_allclose([read.x, read.value], [held.x, held.value], rtol=1e-5)


def test_a_file_that_cannot_be_one_batch_is_refused(file, monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_on_host", lambda: 1000)
    monkeypatch.setattr(backend, "free_on_device", lambda: 1000)
    with pytest.raises(ValueError, match=r"batched=True and no batch_size.* Pass batch_size"):
        jg.minimize(spread, 0.0, data=file, batched=True)


def test_the_padding_of_unequal_shards_is_left_out_of_the_batch():
    shards = Shards(jnp.array([0, 1, 1, 2, 3, 4]), (2, 3))
    np.testing.assert_array_equal(all_rows(shards), [0, 1, 2, 3, 4])


@pytest.mark.parametrize("options", [{}, {"batch_size": 10, "epochs": 300}])
def test_batched_residuals_give_the_regression_table(options):
    result = jg.least_squares(
        residuals, jnp.zeros(2), data=(T, Y), batched=True, covariance=True, **options
    )
    line, covariance = np.polyfit(T, Y, 1, cov=True)
    np.testing.assert_allclose(result.x, line, rtol=2e-3)
    np.testing.assert_allclose(result.covariance, covariance, rtol=2e-3)
    np.testing.assert_allclose(result.value, np.mean(residuals(line, (T, Y)) ** 2), rtol=1e-3)


def test_a_batched_likelihood_has_error_bars_and_derivatives_by_its_rows():
    def fit(rows):
        def log_likelihood(mean, batch):
            return -jnp.mean((batch - mean) ** 2) / 2

        return jg.maximize(log_likelihood, 0.0, data=rows, batched=True, covariance=True)

    np.testing.assert_allclose(fit(Y).std_err, len(Y) ** -0.5)
    np.testing.assert_allclose(jax.grad(lambda rows: fit(rows).x)(Y), 1 / len(Y), rtol=1e-5)


@pytest.mark.parametrize(
    ("solver", "fun", "options", "message"),
    [
        (jg.minimize, spread, {"data": None}, "Pass data="),
        (jg.minimize, spread, {"batched": 32}, "a size is batch_size"),
        (jg.minimize, lambda x, rows: x - rows, {}, "not one number"),
        (jg.least_squares, spread, {}, "residuals of every row"),
        (
            jg.minimize,
            lambda x, rows: (x, rows),
            {"has_aux": True, "batch_size": 10},
            "aux changes",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(solver, fun, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solver(fun, 0.0, **{"data": T, "batched": True} | options)
