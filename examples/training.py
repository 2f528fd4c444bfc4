"""Train a network with dropout and BatchNorm on handwritten digits, and stop early."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxgrad as jg

Weights = dict[str, Any]
Moments = tuple[Any, Any]  # The mean and the variance of each hidden unit.
Carry = tuple[jax.Array, Moments]  # The key of the next dropout mask, and the running moments.
Rows = tuple[Any, Any]

HIDDEN, KEPT, MOMENTUM = 64, 0.8, 0.9
BATCH_SIZE, EPOCHS, PATIENCE = 32, 200, 10
OPTIMISER = optax.adam(3e-3)


def digits() -> tuple[Rows, Rows, Rows]:
    """Return the rows to train on, to stop by and to test on."""
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(np.float32(X / 16), y, random_state=0)
    X, X_held, y, y_held = train_test_split(X, y, test_size=0.2, random_state=0)
    return (X, y), (X_held, y_held), (X_test, y_test)


def initial(seed: int) -> tuple[Weights, Carry]:
    rng, ones = np.random.default_rng(seed), np.ones(HIDDEN, np.float32)
    weights = {
        "hidden": np.float32(rng.normal(0, 64**-0.5, (64, HIDDEN))),
        "scale": ones,
        "shift": 0 * ones,
        "last": np.float32(rng.normal(0, HIDDEN**-0.5, (HIDDEN, 10))),
        "bias": np.zeros(10, np.float32),
    }
    return weights, (jax.random.key(seed), (0 * ones, ones))


def logits_of(w: Weights, hidden: jax.Array, moments: Moments, mask: Any = 1) -> jax.Array:
    normal = (hidden - moments[0]) * jax.lax.rsqrt(moments[1] + 1e-5)
    return (mask * jax.nn.relu(normal * w["scale"] + w["shift"])) @ w["last"] + w["bias"]


def loss(w: Weights, batch: Rows, carry: Carry) -> tuple[jax.Array, Carry]:
    """Score a batch in training: by its own moments, and with a new dropout mask."""
    (pixels, labels), (key, running) = batch, carry
    key, drawn = jax.random.split(key)
    hidden = pixels @ w["hidden"]
    moments = hidden.mean(axis=0), hidden.var(axis=0)
    logits = logits_of(w, hidden, moments, jax.random.bernoulli(drawn, KEPT, hidden.shape) / KEPT)
    running = optax.incremental_update(moments, running, 1 - MOMENTUM)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), (key, running)


@jax.jit
def assess(w: Weights, carry: Carry, rows: Rows) -> tuple[jax.Array, jax.Array]:
    """Return the loss and the accuracy in use: by the running moments, and with no dropout."""
    logits = logits_of(w, rows[0] @ w["hidden"], carry[1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows[1])
    return losses.mean(), jnp.mean(logits.argmax(axis=1) == rows[1])


def train(rows: Rows, held_out: Rows, seed: int = 0) -> tuple[jg.Result, jg.Result]:
    """Return the epoch with the least held-out loss, and the last."""
    best, least, waited = None, np.inf, 0

    def stops(result: jg.Result) -> bool:
        nonlocal best, least, waited
        waited += 1
        if (now := float(assess(result.x, result.carry, held_out)[0])) < least:
            best, least, waited = result, now, 0
        return waited >= PATIENCE

    weights, carry = initial(seed)
    last = jg.minimize(
        loss,
        weights,
        data=rows,
        batched=True,
        carry=carry,
        method=OPTIMISER,
        batch_size=BATCH_SIZE,
        epochs=EPOCHS,
        seed=seed,
        callback=stops,
    )
    return best, last


if __name__ == "__main__":
    rows, held_out, test = digits()
    best, last = train(rows, held_out)
    print(last.message)
    print(f"Step {best.steps} was best: test accuracy {assess(best.x, best.carry, test)[1]:.1%}.")
