"""A run saves itself after every epoch, is killed, and goes on to the same result."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_diabetes

import jaxgrad as jg

EPOCHS = 300
X, y = load_diabetes(return_X_y=True)


def loss(p: dict[str, jax.Array], row: tuple[jax.Array, jax.Array]) -> jax.Array:
    return (row[0] @ p["slopes"] + p["level"] - row[1]) ** 2


def train(**options: Any) -> jg.Result:
    start = {"slopes": np.zeros(X.shape[1]), "level": 0.0}
    return jg.minimize(loss, start, data=(X, y), batch_size=32, epochs=EPOCHS, **options)


def train_with_checkpoints(file: Path) -> None:
    def save(result: jg.Result) -> None:
        # Written aside and then renamed, so that a kill never leaves half a file.
        file.with_suffix(".part").write_bytes(pickle.dumps(result))
        file.with_suffix(".part").replace(file)
        print(result.steps, flush=True)

    train(callback=save)


def kill_and_resume() -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run.pickle")
        command = [sys.executable, __file__, "work", file]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
            for _ in range(10):
                worker.stdout.readline()
            worker.kill()
        saved = pickle.loads(file.read_bytes())
    resumed, unbroken = train(resume=saved), train()
    np.testing.assert_array_equal(resumed.x["slopes"], unbroken.x["slopes"])
    print(f"Killed at step {saved.steps}; by step {resumed.steps} the same as an unbroken run.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        train_with_checkpoints(Path(sys.argv[2]))
    else:
        kill_and_resume()
