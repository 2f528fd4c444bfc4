"""`python -m bench.first_calls [case ...]`: the first logistic fit of a process, beside a peer's.

The clock starts after the imports and the data. Each time is the median of several processes.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn import datasets, linear_model
from sklearn.feature_selection import RFE
from sklearn.model_selection import GridSearchCV

from bench import tables
from bench.timing import duration
from jaxgrad import LogisticRegression


class FirstCall(NamedTuple):
    """A table, scikit-learn's best solver for it, and what is done with a model."""

    title: str
    table: Callable[[], tuple[np.ndarray, np.ndarray]]
    solver: str = "lbfgs"
    wrap: Callable[[Any], Any] = lambda model: model


def cancer(*, standardise: bool = True) -> tuple[np.ndarray, np.ndarray]:
    X, y = datasets.load_breast_cancer(return_X_y=True)
    return (X - X.mean(axis=0)) / X.std(axis=0) if standardise else X, y


def generated(rows: int, columns: int, classes: int = 2) -> FirstCall:
    title = f"{rows:,} × {columns:,}, standardised" + f", {classes} classes" * (classes > 2)
    return FirstCall(title, lambda: tables.dense(rows, columns, "independent", classes))


def grid_search(model: Any) -> GridSearchCV:
    return GridSearchCV(model, {"C" if hasattr(model, "C") else "alpha": [0.01, 0.1, 1, 10, 100]})


CASES = {
    "100": generated(100, 5),
    "cancer": FirstCall("breast cancer, 569 × 30, standardised", cancer),
    "cancer-raw": FirstCall("the same, raw", lambda: cancer(standardise=False), "newton-cholesky"),
    "3000": generated(3000, 50),
    "30000": generated(30_000, 100),
    "rfe": FirstCall(
        "`RFE` to 5 columns", cancer, wrap=lambda model: RFE(model, n_features_to_select=5)
    ),
    "grid": FirstCall("a grid search, 5 penalties on 5 folds", cancer, wrap=grid_search),
    "tall": generated(530_000, 100),
    "classes": generated(530_000, 100, 4),
}


def first_fit(case: FirstCall, *, is_peer: bool) -> float:
    """Return the seconds of one fit in this process."""
    X, y = case.table()
    peer = linear_model.LogisticRegression(solver=case.solver, max_iter=1000)
    model = case.wrap(peer if is_peer else LogisticRegression())
    with warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        model.fit(X, y)
        return time.perf_counter() - start


def in_new_processes(name: str, who: str, repeats: int, **settings: str) -> float:
    command = [sys.executable, "-m", "bench.first_calls", name, f"--only={who}"]
    runs = (subprocess.check_output(command, env=os.environ | settings) for _ in range(repeats))
    return statistics.median(map(float, runs))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.first_calls", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["jaxgrad", "peer"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(first_fit(CASES[options.cases[0]], is_peer=options.only == "peer"))
        return
    print("| case | work | jaxgrad | scikit-learn | times faster |\n|---|---|---|---|---|")
    for name in options.cases or CASES:
        ours = in_new_processes(name, "jaxgrad", options.repeats)
        # The threads of NumPy's BLAS and of SciPy's can get in each other's way.
        theirs = min(
            in_new_processes(name, "peer", options.repeats, **threads)
            for threads in ({}, {"OPENBLAS_NUM_THREADS": "1"})
        )
        times = f"{duration(ours)} | {duration(theirs)} | {theirs / ours:.2g}"
        print(f"| `{name}` | {CASES[name].title} | {times} |", flush=True)


if __name__ == "__main__":
    main()
