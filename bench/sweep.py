"""`python -m bench.sweep [text]`: every public call at three sizes, beside its nearest peer.

The sizes are tiny, usual and ten times that. Peers run at their own defaults, or as noted, so this
finds slow corners; the other benchmarks compare at equal accuracy.
"""

import argparse
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.optimize
import scipy.stats
from scipy import sparse
from sklearn import cluster, linear_model

import jaxgrad as jg
from bench import modes, optimize, tables
from bench.timing import clock, duration

Call = Callable[[], Any]
# From a size to jaxgrad's call and the peer's, if it has one.
Entry = Callable[[int], tuple[Call, Call | None]]

# A peer that took this long at the usual size is not run at the largest.
_SLOW_SECONDS = 0.5
_TABLE_SIZES, _POINT_SIZES = (200, 20_000, 200_000), (100, 3000, 30_000)
_ROWS: dict[str, Callable[[np.ndarray], Any]] = {
    "float32": np.asarray,
    "float64": lambda X: X.astype(float),
    "column-major": np.asfortranarray,
    "JAX": jnp.asarray,
    "CSR": lambda X: sparse.csr_array(X * (X > 1)),
    "pandas with text": lambda X: pd.DataFrame(X).add_prefix("x").assign(x0=_text(X[:, 0])),
}


def _text(column: np.ndarray) -> np.ndarray:
    return np.array(["low", "mid", "high"])[np.digitize(column, [-0.5, 0.5])]


def _coded(X: Any) -> Any:
    return pd.get_dummies(X) if isinstance(X, pd.DataFrame) else X


def minimize(method: str, size: int) -> tuple[Call, Call]:
    rng = np.random.default_rng(0)
    args = tuple(jnp.asarray(each) for each in (rng.normal(size=size), rng.lognormal(size=size)))
    x0, both = np.zeros(size), jax.jit(jax.value_and_grad(optimize.roughness))

    def in_float64(x: np.ndarray) -> Any:
        return [np.asarray(each, float) for each in both(x, *args)]

    return (
        lambda: jg.minimize(optimize.roughness, x0, args=args, method=method).x,
        lambda: scipy.optimize.minimize(in_float64, x0, jac=True, method="L-BFGS-B"),
    )


def likelihood(rows: int) -> tuple[Call, Call]:
    values = np.random.default_rng(0).standard_t(5, rows).astype(np.float32) * 3 + 10

    def density(p: jax.Array, value: jax.Array) -> jax.Array:
        return jax.scipy.stats.t.logpdf(value, *p)

    return (
        lambda: jg.maximize(density, [3, 0, 1], data=values, lower=[0.1, None, 0.1]).x,
        lambda: scipy.stats.t.fit(values),
    )


def residuals(
    ours: Any, peer: Any, fun: Any, x0: np.ndarray, given: np.ndarray
) -> tuple[Call, Call]:
    value, slopes = jax.jit(fun), jax.jit(jax.jacfwd(fun))
    options = {"args": (jnp.asarray(given),), "method": "lm"}
    return lambda: ours(fun, x0, **options).x, lambda: peer(value, x0, jac=slopes, **options)


def least_squares(rows: int) -> tuple[Call, Call]:
    noise = np.random.default_rng(0).normal(0, 0.1, rows)
    observed = optimize.peak_residuals(jnp.array([3, 0.5, 0.8, 1]), noise)
    solvers = jg.least_squares, scipy.optimize.least_squares
    return residuals(*solvers, optimize.peak_residuals, np.array([2.0, 0, 1, 0]), observed)


def find_root(size: int) -> tuple[Call, Call]:
    def balance(x: jax.Array, load: jax.Array) -> jax.Array:
        return x**3 + 3 * x - jnp.roll(x, 1) - load

    return residuals(jg.find_root, scipy.optimize.root, balance, np.ones(size), np.arange(size) % 5)


def multistart(count: int) -> tuple[Call, Call]:
    starts = np.random.default_rng(0).uniform(-2, 2, (count, 4))
    options = {"jac": scipy.optimize.rosen_der, "method": "L-BFGS-B"}
    return (
        lambda: jg.multistart(jg.minimize, optimize.rosenbrock, starts),
        lambda: [scipy.optimize.minimize(scipy.optimize.rosen, x0, **options) for x0 in starts],
    )


def logistic(call: str, form: str, rows: int) -> tuple[Call, Call]:
    X, y = tables.dense(rows, 20)
    X = _ROWS[form](X)
    ours, peer = jg.LogisticRegression(), linear_model.LogisticRegression(solver="newton-cholesky")
    if call == "fit":
        return lambda: ours.fit(X, y), lambda: peer.fit(_coded(X), y)
    if call == "fit_batches":
        parts = [np.array_split(each, 4) for each in (X, y)]
        return (
            lambda: ours.fit_batches(lambda: zip(*parts, strict=True)),
            lambda: peer.fit(*map(np.concatenate, parts)),
        )
    if call == "partial_fit":
        peer = linear_model.SGDClassifier("log_loss")
        return lambda: ours.partial_fit(X, y, [0, 1]), lambda: peer.partial_fit(X, y, [0, 1])
    if call == "CV":
        peer = linear_model.LogisticRegressionCV(solver="newton-cholesky", scoring="neg_log_loss")
        return lambda: jg.LogisticRegressionCV().fit(X, y), lambda: peer.fit(X, y)
    if call == "fit and summary":
        from statsmodels.api import Logit, add_constant

        return (
            lambda: ours.set_params(alpha=0).fit(X, y).summary(X, y).std_err,
            lambda: Logit(y, add_constant(X.astype(float))).fit(disp=False).bse,
        )
    ours.fit(X, y), peer.fit(_coded(X), y)
    return lambda: ours.predict_proba(X), lambda: peer.predict_proba(_coded(X))


def shift(kernel: str, rows: int) -> tuple[Call, Call | None]:
    points = modes.mixture(rows, 2)
    if kernel != "knn":
        return lambda: jg.mode_shift(points, kernel=kernel).points, None
    return (
        lambda: jg.mode_shift(points, k=modes.K).points,
        lambda: modes.looped(modes.tree_step(points), modes.KNN_TOL)(points),
    )


def clustering(call: str, metric: str, rows: int) -> tuple[Call, Call | None]:
    points = modes.mixture(rows, 16 if metric == "hamming" else 3)
    points = points > 0 if metric == "hamming" else points
    ours, peer = jg.ModeShift(metric=metric), cluster.HDBSCAN(metric=metric)
    if call == "fit":
        return lambda: ours.fit(points), lambda: peer.fit(points)
    ours.fit(points)
    return lambda: ours.predict(points), None


def entries() -> Iterator[tuple[str, tuple[int, ...], Entry]]:
    """Yield each call's name with its peer's, its sizes, and how to make both."""
    of = functools.partial
    for method in ("lbfgs", "newton"):
        yield f"minimize, {method}; L-BFGS-B", (3, 1000, 10_000), of(minimize, method)
    yield "maximize, data; t.fit", (50, 5000, 50_000), likelihood
    yield "least_squares; MINPACK", (30, 3000, 30_000), least_squares
    yield "find_root; MINPACK", (1, 30, 300), find_root
    yield "multistart; a SciPy loop", (3, 100, 1000), multistart
    for call in ("fit", "predict_proba"):
        for form in _ROWS:
            yield f"{call}, {form}; scikit-learn", _TABLE_SIZES, of(logistic, call, form)
    for call in ("fit_batches", "partial_fit", "CV"):
        yield f"{call}; scikit-learn", _TABLE_SIZES, of(logistic, call, "float32")
    yield "fit and summary; statsmodels", _TABLE_SIZES, of(logistic, "fit and summary", "float32")
    yield "mode_shift, knn; a k-d tree loop", _POINT_SIZES, of(shift, "knn")
    for kernel in ("gaussian", "flat", "sigmoid"):
        yield f"mode_shift, {kernel}", _POINT_SIZES, of(shift, kernel)
    yield "ModeShift.predict", _POINT_SIZES, of(clustering, "predict", "euclidean")
    for metric in ("euclidean", "cosine", "manhattan", "hamming"):
        sizes = _POINT_SIZES if metric in ("euclidean", "cosine") else (100, 1000, 10_000)
        yield f"ModeShift.fit, {metric}; HDBSCAN", sizes, of(clustering, "fit", metric)


def _later(call: Call, first: float) -> float:
    seconds = [clock(call)[0]]
    while sum(seconds) < 0.1 or (len(seconds) < 2 and first < _SLOW_SECONDS):
        seconds.append(clock(call)[0])
    return float(np.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("texts", nargs="*", help="run the calls whose name has one of these")
    texts = parser.parse_args().texts or [""]
    warnings.simplefilter("ignore")
    print("Each cell has the first call, a later call, and the peer's time over that.\n")
    print("| call; peer | sizes | tiny | usual | tenfold |\n|" + "---|" * 5)
    for name, sizes, entry in entries():
        if not any(text in name for text in texts):
            continue
        cells, theirs = [], 0.0
        for size in sizes:
            ours, peer = entry(size)
            first = clock(ours)[0]
            later = _later(ours, first)
            cells.append(f"{first:.1f} s, {duration(later)}")
            if peer and theirs < _SLOW_SECONDS:
                theirs = clock(peer)[0]
                theirs = _later(peer, theirs) if theirs < 2 * _SLOW_SECONDS else theirs
                cells[-1] += f", {theirs / later:.2g}×"
        listed = "; ".join(f"{size:,}" for size in sizes)
        print(f"| {name} | {listed} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
