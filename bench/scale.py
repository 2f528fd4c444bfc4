"""`python -m bench.scale FOLDER`: fit a float32 memory map, and the same kind of rows otherwise.

FOLDER needs room for the files, which are kept for the next run. Memory is measured on Linux.
"""

import argparse
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxgrad as jg
from bench import tables
from bench.timing import clock

_COLUMNS, _ROWS_A_GIGABYTE, _BATCH_ROWS = 100, 2_500_000, 65_536


def write(folder: Path, gigabytes: int) -> None:
    """Write one gigabyte of raw columns over and over, with a tenth of the labels drawn anew."""
    X, y = tables.dense(_ROWS_A_GIGABYTE, _COLUMNS, "raw")
    rng = np.random.default_rng(0)
    shape = (gigabytes * len(X), _COLUMNS)
    rows = np.lib.format.open_memmap(folder / "X.npy", "w+", X.dtype, shape)
    for start in range(0, len(rows), len(X)):
        rows[start : start + len(X)] = X
    rows.flush()
    labels = [np.where(rng.random(len(y)) < 0.1, rng.permutation(y), y) for _ in range(gigabytes)]
    np.save(folder / "y.npy", np.concatenate(labels).astype(np.int8))


def own_megabytes() -> float:
    """Return the memory of this process that no file stands behind."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def report(name: str, gigabytes: float, fit: Callable[[], Any]) -> None:
    peak, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.is_set():
            peak[0] = max(peak[0], own_megabytes())
            time.sleep(0.01)

    threading.Thread(target=watch).start()
    try:
        (first, _), (seconds, model) = clock(fit), clock(fit)
    finally:
        done.set()
    print(
        f"| {name}, {gigabytes} GB | {first:.1f} s | {seconds:.2f} s | {gigabytes / seconds:.2f} | "
        f"{peak[0]:,.0f} MB | {model.n_iter_} | {model.converged_} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=int, default=10)
    options = parser.parse_args()
    if not (options.folder / "y.npy").exists():
        write(options.folder, options.gigabytes)
    X, y = (np.load(options.folder / name, mmap_mode="r") for name in ("X.npy", "y.npy"))
    model, head = jg.LogisticRegression(), slice(_ROWS_A_GIGABYTE)

    def make_batches() -> Any:
        return zip(
            *(np.array_split(a[head], head.stop // _BATCH_ROWS) for a in (X, y)), strict=True
        )

    print("| rows | first fit | later fit | GB/s | own memory | steps | proved |\n|" + "---|" * 7)
    report("memory map", len(X) // _ROWS_A_GIGABYTE, lambda: model.fit(X, y))
    report("memory map", 1, lambda: model.fit(X[head], y[head]))
    report("batches", 1, lambda: model.fit_batches(make_batches))
    held = np.array(X[head]), np.array(y[head])
    report("in memory", 1, lambda: model.fit(*held))


if __name__ == "__main__":
    main()
