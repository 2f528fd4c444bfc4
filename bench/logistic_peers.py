"""Find the peers, and the loosest tolerance for each, that reach the optimum soonest."""

import functools
import importlib.util
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from bench.timing import Contender, clock
from jaxgrad.runtime.threads import serial_blas

# A peer counts once it is this close to the optimum, relatively.
EQUAL = 1e-6

_TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8)
# A peer's limit on steps grows by a factor, so that a hopeless one is found out cheaply.
_FIRST_STEPS, _MORE_STEPS, _MOST_STEPS = 3, 4, 5000
# The longest that a run may take until some peer has finished: on all the rows, and in a trial.
_PATIENCE_SECONDS, _TRIAL_SECONDS = 30, 1
# A peer stays on the shortlist if it takes at most this many times as long as the fastest.
_NEAR = 2


def shortlist(X: Any, y: np.ndarray, error: Callable[[Any], float], **penalty: float) -> list[str]:
    """Return the peers that come near the fastest on these rows, a trial for many more."""
    times: dict[str, float] = {}
    for name, fit in _peers(X, y, **penalty):
        if found := _tune(fit, error, _NEAR * min(times.values(), default=_TRIAL_SECONDS)):
            times[name] = found[0]
    near = [name for name in times if times[name] <= _NEAR * min(times.values())]
    return sorted(near, key=times.__getitem__)


def fastest_peers(
    X: Any,
    y: np.ndarray,
    error: Callable[[Any], float],
    target: float,
    among: list[str] | None = None,
    **penalty: float,
) -> Iterator[Contender]:
    """Yield the peer that is fastest to the optimum, and name those that lost to it."""
    best, winner, peers = _PATIENCE_SECONDS, None, dict(_peers(X, y, **penalty))
    for name in among or peers:
        if found := _tune(peers[name], error, best):
            best, tol, steps = found
            winner = name, tol, functools.partial(peers[name], tol, steps)
    losers = [name for name in among or peers if not winner or name != winner[0]]
    print(f"\nSlower, or short of the optimum: {'; '.join(losers)}.")
    if winner:
        yield Contender(f"{winner[0]}, tol={winner[1]:g}", winner[2], error, target)


def _tune(fit: Callable[..., Any], error: Callable[[Any], float], limit: float) -> Any:
    """Return the seconds, tolerance and steps of the first run to the optimum within `limit`."""
    steps = _FIRST_STEPS
    for tol in _TOLERANCES:
        while True:
            try:
                seconds, model = clock(functools.partial(fit, tol, steps))
            except np.linalg.LinAlgError:
                return None
            if seconds > limit:
                return None
            if error(model) <= EQUAL:
                return seconds, tol, steps
            if np.max(model.n_iter_) < steps or steps >= _MOST_STEPS:
                break
            steps = int(steps * np.clip(1.2 * limit / seconds, 1.5, _MORE_STEPS))
    return None


def _peers(X: Any, y: np.ndarray, **penalty: float) -> Iterator[Any]:
    """Yield the peers whose names match the pattern in JAXGRAD_PEERS, or all."""
    pattern = os.environ.get("JAXGRAD_PEERS", "")
    return (peer for peer in _all_peers(X, y, **penalty) if re.search(pattern, peer[0]))


def _all_peers(X: Any, y: np.ndarray, alpha: float = 1.0, l1_ratio: float = 0.0) -> Iterator[Any]:
    """Yield each peer that can fit this, the likeliest winner first."""

    def quietly(make: Callable[..., Any], blas: Any = nullcontext) -> Callable[[float, int], Any]:
        def fit(tol: float, steps: int) -> Any:
            with warnings.catch_warnings(action="ignore"), blas():
                return make(tol, steps).fit(X, y)

        return fit

    def scikit(solver: str, tol: float, steps: int) -> Any:
        options = {"solver": solver, "tol": tol, "max_iter": steps}
        if solver == "liblinear" and l1_ratio:
            options["intercept_scaling"] = 100  # It penalises the intercept, by this much less.
        return LogisticRegression(C=1 / alpha, l1_ratio=l1_ratio, **options)

    def glum(tol: float, steps: int) -> Any:
        from glum import GeneralizedLinearRegressor

        options = {"gradient_tol": tol, "max_iter": steps, "l1_ratio": l1_ratio}
        return GeneralizedLinearRegressor(family="binomial", alpha=alpha / len(y), **options)

    def skglm(tol: float, steps: int) -> Any:
        from skglm import SparseLogisticRegression

        return SparseLogisticRegression(alpha / len(y), tol=tol * alpha / len(y), max_iter=steps)

    binary, narrow = y.max() == 1, not sparse.issparse(X) and X.shape[1] <= 1000
    solvers = [] if l1_ratio else ["newton-cholesky"] * narrow + ["lbfgs", "newton-cg"]
    # The threads of NumPy's BLAS and of SciPy's can get in each other's way.
    for solver in solvers:
        yield (
            f"scikit-learn {solver}, one thread",
            quietly(functools.partial(scikit, solver), serial_blas),
        )
    for solver in solvers:
        yield f"scikit-learn {solver}", quietly(functools.partial(scikit, solver))
    if binary and not sparse.issparse(X) and importlib.util.find_spec("glum"):
        yield "glum", quietly(glum)
    for solver in ["liblinear"] * int(binary) + ["sag"] * (not l1_ratio) + ["saga"]:
        yield f"scikit-learn {solver}", quietly(functools.partial(scikit, solver))
    if binary and l1_ratio == 1 and importlib.util.find_spec("skglm"):
        quietly(skglm)(1, 1)  # It compiles.
        yield "skglm", quietly(skglm)
