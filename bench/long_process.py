"""`python -m bench.long_process`: memory, maps and files over calls of ever new shapes.

It fails unless each has levelled off: its peak over the last third of the calls must be within a
tenth of its peak over the third before.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import jaxgrad as jg

rng = np.random.default_rng(0)


def logistic_fit(size: int) -> None:
    X = rng.normal(size=(300, size))
    model = jg.LogisticRegression().fit(X, X[:, 0] + rng.normal(size=300) > 0)
    model.predict(jax.device_put(X))


def curve_fit(size: int) -> None:
    t = np.linspace(0, 4, 10 + size)
    y = 3 * np.exp(-0.7 * t) + rng.normal(0, 0.01, len(t))
    jg.least_squares(lambda p: p[0] * jnp.exp(-p[1] * t) - y, [1, 1], covariance=True)


def many_starts(size: int) -> None:
    jg.multistart(jg.minimize, lambda x: jnp.cos(x), np.linspace(1, 9, size))


def jitted_closure(size: int) -> None:
    values = rng.random(2_000_000 + size, np.float32)
    jg.minimize(jax.jit(lambda x: jnp.square(x - values).mean()), 0.0, tol=1e-3)


def memory_map(size: int) -> None:
    with tempfile.TemporaryFile() as file:
        rows = np.memmap(file, np.float64, "w+", shape=2_000_000 + size)
    jg.minimize(lambda x, row: jnp.square(x - row), 1.0, data=rows, tol=1e-3)


def clustering(size: int) -> None:
    jg.ModeShift().fit(rng.normal(size=(100 + size, 4 + size)))


CALLS: list[Callable[[int], None]] = [
    logistic_fit,
    curve_fit,
    clustering,
    many_starts,
    jitted_closure,
    memory_map,
]


def usage() -> tuple[float, int, int]:
    """Return this process's resident megabytes, memory maps and open files."""
    process = psutil.Process()
    return process.memory_info().rss / 1e6, len(process.memory_maps(False)), process.num_fds()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.long_process", description=__doc__)
    parser.add_argument("--calls", type=int, default=600)
    count = parser.parse_args().calls
    print("| calls | MB | memory maps | open files |\n|---|---|---|---|")
    seen = []
    for done, call in zip(range(1, count + 1), itertools.cycle(CALLS), strict=False):
        call(2 + done // len(CALLS))
        if not done % len(CALLS):
            seen.append(usage())
        if not done % (10 * len(CALLS)):
            print("| {} | {:,.0f} | {:,} | {} |".format(done, *seen[-1]), flush=True)
    _, middle, last = (third.max(axis=0) for third in np.array_split(np.array(seen), 3))
    if (last > 1.1 * middle).any():
        raise SystemExit(f"Still growing: from {middle.round()} to {last.round()}.")


if __name__ == "__main__":
    main()
