import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgrad.data.blocks import sum_blocks


@pytest.mark.parametrize("count", [1, 31, 64, 101])
def test_the_sum_and_its_gradient_count_every_row_once(count):
    rng = np.random.default_rng(count)
    X, y = rng.normal(size=(count, 3)), rng.normal(size=count)

    def total(w):
        rows = {"X": jnp.asarray(X), "y": jnp.asarray(y)}
        return sum_blocks(lambda b: jnp.sum((b["X"] * w).sum(axis=1) * b["y"]), rows, 16)

    value, grad = jax.value_and_grad(total)(jnp.ones(3))
    np.testing.assert_allclose(value, (y @ X).sum(), atol=1e-4)
    np.testing.assert_allclose(grad, y @ X, atol=1e-4)
