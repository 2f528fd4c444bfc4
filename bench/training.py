"""The training loop beside two written by hand, on the network of `examples/training.py`.

Each contender trains for the same epochs on every row, and scores the held-out rows after each.
`python -m bench.training` times each one's first call, in a process of its own.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

import jaxgrad as jg
from bench.timing import Case, Contender, clock, duration
from examples import training as network
from examples.training import BATCH_SIZE, OPTIMISER, Carry, Rows, Weights

State = tuple[Weights, Carry, optax.OptState]


@jax.jit
def step(state: State, batch: Rows) -> State:
    weights, carry, memory = state
    grad, carry = jax.grad(network.loss, has_aux=True)(weights, batch, carry)
    updates, memory = OPTIMISER.update(grad, memory, weights)
    return optax.apply_updates(weights, updates), carry, memory


def epoch_by_steps(state: State, rows: Rows, order: np.ndarray) -> State:
    """Call a jitted step for each batch, which NumPy slices from the shuffled rows."""
    X, y = rows[0][order], rows[1][order]
    for at in range(0, len(order), BATCH_SIZE):
        state = step(state, (X[at : at + BATCH_SIZE], y[at : at + BATCH_SIZE]))
    return state


@jax.jit
def epoch_by_scan(state: State, rows: Rows, order: jax.Array) -> State:
    """Scan the whole batches, and then take the short one."""

    def on(state: State, picked: jax.Array) -> tuple[State, None]:
        return step(state, (rows[0][picked], rows[1][picked])), None

    whole = len(order) // BATCH_SIZE * BATCH_SIZE
    state = jax.lax.scan(on, state, order[:whole].reshape(-1, BATCH_SIZE))[0]
    return on(state, order[whole:])[0] if whole < len(order) else state


def by_hand(
    epoch: Callable[..., State], rows: Rows, seed: int = 0
) -> Iterator[tuple[Weights, Carry]]:
    """Yield the weights and the carry after each epoch."""
    weights, carry = network.initial(seed)
    state, rng = (weights, carry, jax.jit(OPTIMISER.init)(weights)), np.random.default_rng(seed)
    while True:
        state = epoch(state, rows, rng.permutation(len(rows[0])))
        yield state[:2]


def digits(scale: float) -> Case:
    epochs, (rows, held_out, test) = max(round(50 * scale), 1), network.digits()

    def watch(weights: Weights, carry: Carry) -> None:
        float(network.assess(weights, carry, held_out)[0])

    def ours() -> Any:
        weights, carry = network.initial(0)
        result = jg.minimize(
            network.loss,
            weights,
            data=rows,
            batched=True,
            carry=carry,
            method=OPTIMISER,
            batch_size=BATCH_SIZE,
            epochs=epochs,
            callback=lambda result: watch(result.x, result.carry),
        )
        return result.x, result.carry

    def theirs(epoch: Callable[..., State]) -> Any:
        each = by_hand(epoch, rows)
        for _ in range(epochs):
            watch(*(trained := next(each)))
        return trained

    def error(trained: tuple[Weights, Carry]) -> float:
        return 1 - float(network.assess(*trained, test)[1])

    return Case(
        f"{epochs} epochs of a network with dropout and BatchNorm, on {len(rows[0]):,} digits",
        "test error",
        [
            Contender("jaxgrad", ours, error),
            Contender(
                "Optax, a jitted step", lambda: theirs(epoch_by_steps), error, 1, compiles=True
            ),
            Contender(
                "Optax, a scanned epoch", lambda: theirs(epoch_by_scan), error, compiles=True
            ),
        ],
    )


CASES = {"digits": digits}

if __name__ == "__main__":
    contenders = [*digits(1).contenders]
    if sys.argv[1:]:
        chosen = contenders[int(sys.argv[1])]
        print(f"{chosen.name}: {duration(clock(chosen.run)[0])}")
    else:
        for index in range(len(contenders)):
            subprocess.run([sys.executable, "-m", "bench.training", str(index)], check=True)
