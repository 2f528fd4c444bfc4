"""Train a small neural network on handwritten digits, in minibatches, with Optax."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxgrad as jg

Layers = list[dict[str, jax.Array]]


def loss(layers: Layers, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Score one image: its cross-entropy, and whether it is read correctly."""
    (hidden, last), (pixels, digit) = layers, row
    logits = jax.nn.relu(pixels / 16 @ hidden["w"] + hidden["b"]) @ last["w"] + last["b"]
    return -jax.nn.log_softmax(logits)[digit], logits.argmax() == digit


X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
rng = np.random.default_rng(0)
start = [{"w": rng.normal(0, n**-0.5, (n, m)), "b": np.zeros(m)} for n, m in [(64, 48), (48, 10)]]
result = jg.minimize(
    loss, start, data=(X, y), batch_size=32, epochs=30, method=optax.adamw(3e-3), has_aux=True
)
correct = jax.vmap(loss, (None, 0))(result.x, (X_test, y_test))[1]
print(f"{result.steps} steps: loss {result.value:.3f}, training accuracy {result.aux:.1%}")
print(f"test accuracy {correct.mean():.1%}")
