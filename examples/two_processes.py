"""Two processes bring unequal shares of a table, and end with the same model.

Run with no arguments, it starts both on this machine. docs/large-data.md has the lines for Slurm.
"""

import socket
import subprocess
import sys

import jax
from sklearn.datasets import load_breast_cancer

import jaxgrad as jg

SHARES = [slice(0, 150), slice(150, None)]


def work(address: str, rank: int) -> None:
    jax.distributed.initialize(
        address,
        len(SHARES),
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    X, y = (each[SHARES[rank]] for each in load_breast_cancer(return_X_y=True))
    model = jg.LogisticRegression().fit(X, y)
    print(f"process {rank}, {len(X)} rows: intercept {model.intercept_[0]:.6f}")


def launch() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [
        [sys.executable, __file__, "work", address, str(rank)] for rank in range(len(SHARES))
    ]
    workers = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    outputs = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        sys.exit("A process failed.")
    print(*(output.splitlines()[-1] for output in outputs), sep="\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(sys.argv[2], int(sys.argv[3]))
    else:
        launch()
