import jax
import numpy as np
import pytest
from scipy import stats

from jaxgrad.data.minibatches import batch_at, steps_per_epoch


def epoch(number, seed, count, batch_size):
    steps = steps_per_epoch(count, batch_size)
    batches = jax.jit(jax.vmap(lambda step: batch_at(step, seed, count, batch_size)))
    rows, real = batches(number * steps + np.arange(steps))
    assert 0 <= rows.min() <= rows.max() < count
    return np.asarray(rows)[np.asarray(real)]


@pytest.mark.parametrize(("count", "batch_size"), [(1, 1), (3, 8), (64, 16), (1023, 1), (5001, 64)])
def test_an_epoch_shows_every_row_once(count, batch_size):
    np.testing.assert_array_equal(np.sort(epoch(3, 7, count, batch_size)), np.arange(count))


def test_the_order_changes_with_the_epoch_and_the_seed():
    orders = [epoch(0, 0, 2000, 50), epoch(1, 0, 2000, 50), epoch(0, 1, 2000, 50)]
    assert np.abs(np.corrcoef([np.arange(2000), *orders]) - np.eye(4)).max() < 0.1


@pytest.mark.parametrize("count", [65_536, 65_600, 131_000])
def test_batches_of_sorted_labels_are_as_mixed_as_random_ones(count):
    labels = epoch(0, 0, count, 100)[: count // 100 * 100].reshape(-1, 100) < count // 2
    binomial = stats.binom(100, 0.5)
    assert labels.sum(axis=1).std() == pytest.approx(binomial.std(), rel=0.15)
