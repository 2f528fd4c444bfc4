"""Logistic regression beside NumPy, scikit-learn, glum and skglm.

JAXGRAD_DATA is a folder that adds a case for each of adult.data, flights.csv.zip and banking77.npz
that it holds. JAXGRAD_PEERS is a regular expression that limits the peers by name.
"""

import functools
import os
import pathlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from sklearn import linear_model

import jaxgrad as jg
from bench import tables
from bench.baselines import logistic as baseline
from bench.logistic_peers import EQUAL, fastest_peers, shortlist
from bench.timing import Case, Contender
from jaxgrad.data.sources import Source
from jaxgrad.logistic.objective import PenalisedLoss, evaluate
from jaxgrad.logistic.problem import prepare
from jaxgrad.runtime.threads import serial_blas

# Gradient ascent gets this many steps. If it is still short, its ratio is a lower bound.
_ASCENT_STEPS = 150
# On a large tall table the peers first race on a share of the rows, where losing takes less long.
_TRIAL_SHARE, _TRIAL_ROWS_EACH, _TRIAL_CELLS = 10, 20, 10_000_000
_SGD_EXCESS = 1e-3
EXCESS = "relative excess over the optimum"


def one_pass(X: Any, y: Any, coef: np.ndarray) -> Callable[[], Any]:
    """Return a call that makes the fit's own pass over `X`, and gives the gradient by `coef`."""
    with jax.enable_x64(True):
        problem = prepare(Source.of(X).with_targets(y.astype(np.int8), None), 2, intercept=True)
        x = problem.centred(coef[None], np.zeros(1))
        objective = PenalisedLoss(problem.design, np.zeros_like(x))

    def run() -> np.ndarray:
        with jax.enable_x64(True):
            grad = evaluate(objective, x).grad
        return grad[:-1] + grad[-1] * problem.design.center

    return run


def gradient_case(scale: float) -> Case:
    X, y = tables.dense(max(int(1_000_000 * scale), 500), 100)
    coef, targets = np.linspace(-0.1, 0.1, 100, dtype=np.float32), y.astype(np.float32)
    truth = -baseline.value_and_gradient(X.astype(np.float64), y, coef, 0.0)[1]

    def error(grad: np.ndarray) -> float:
        return np.linalg.norm(grad - truth) / np.linalg.norm(truth)

    return Case(
        f"Value and gradient, {len(X):,} × 100 float32",
        "relative error of the gradient",
        [
            Contender("jaxgrad", one_pass(X, y, coef), error),
            Contender("NumPy `X @ w` alone", lambda: X @ coef, target=1 / 1.5),
            Contender(
                "NumPy", lambda: -baseline.value_and_gradient(X, targets, coef, 0.0)[1], error
            ),
        ],
    )


def excess(
    X: Any, y: np.ndarray, **penalty: float
) -> tuple[Callable[[Any], float], Callable[[], float]]:
    """Return the excess of a fitted model over the optimum, and the optimum."""

    def value(model: Any) -> float:
        coef, intercept = model if isinstance(model, tuple) else (model.coef_, model.intercept_)
        return baseline.objective(X, y, coef, intercept, **penalty)

    @functools.cache
    def optimum() -> float:
        # A peer that finds a lower value shows up with a negative excess.
        return value(jg.LogisticRegression(**penalty, tol=1e-11).fit(X.astype(np.float64), y))

    return lambda model: value(model) / optimum() - 1, optimum


def ascent_contender(X: np.ndarray, y: np.ndarray, steps: int, target: float | None) -> Contender:
    """Return NumPy's gradient ascent at the best safe rate, to the accuracy asked of peers."""
    error, optimum = excess(X, y)
    rate, goal = 8 / np.linalg.eigvalsh(np.cov(X[:20_000].T)).max(), optimum() * (1 + EQUAL)
    run = functools.partial(baseline.gradient_ascent, X, y, float(rate), steps, goal=goal)
    return Contender(f"NumPy gradient ascent, {steps} steps at most", run, error, target)


def ascent_case(scale: float) -> Case:
    X, y = tables.dense(max(int(1_000_000 * scale), 500), 100)

    def contenders() -> Iterator[Contender]:
        yield Contender("jaxgrad", lambda: jg.LogisticRegression().fit(X, y), excess(X, y)[0])
        yield ascent_contender(X, y, _ASCENT_STEPS, 20)

    return Case(f"A whole fit, {len(X):,} × 100 correlated", EXCESS, contenders())


def fit_case(title: str, X: Any, y: np.ndarray, target: float, **penalty: float) -> Case:
    error, _ = excess(X, y, **penalty)

    def contenders() -> Iterator[Contender]:
        yield Contender("jaxgrad", lambda: jg.LogisticRegression(**penalty).fit(X, y), error)
        among = None
        if X.shape[0] > _TRIAL_SHARE * _TRIAL_ROWS_EACH * X.shape[1] and X.size > _TRIAL_CELLS:
            few = X[::_TRIAL_SHARE].copy(), y[::_TRIAL_SHARE]
            scaled = penalty | {"alpha": penalty.get("alpha", 1) / _TRIAL_SHARE}
            among = shortlist(*few, excess(*few, **scaled)[0], **scaled)
        yield from fastest_peers(X, y, error, target, among, **penalty)

    return Case(f"{title}, {X.shape[0]:,} × {X.shape[1]:,}", EXCESS, contenders())


def dense_case(
    rows: int, columns: int, kind: str, target: float, classes: int = 2, **penalty: float
) -> Callable[[float], Case]:
    def case(scale: float) -> Case:
        X, y = tables.dense(max(int(rows * scale), 400), columns, kind, classes)
        details = [f"{classes} classes"] * (classes > 2) + [
            f"{k}={v:g}" for k, v in penalty.items()
        ]
        return fit_case(
            ", ".join([f"{kind.capitalize()} columns", *details]), X, y, target, **penalty
        )

    return case


def sparse_case(scale: float) -> Case:
    return fit_case("Sparse tf-idf", *tables.tfidf(max(int(90_000 * scale), 400), 50_000), 2)


def sparse_lasso_case(
    title: str, table: Callable[[int], Any], rows: int, alpha: float
) -> Callable[[float], Case]:
    def case(scale: float) -> Case:
        X, y = table(max(int(rows * scale), 1000))
        return fit_case(f"{title}, L1 at alpha={alpha:g}", X, y, 1, alpha=alpha, l1_ratio=1)

    return case


def embeddings_case(alpha: float) -> Case:
    table = np.load(pathlib.Path(os.environ["JAXGRAD_DATA"], "banking77.npz"))
    X, y = table["X"].astype(np.float32), table["y"].astype(int)
    return fit_case(f"Banking77, 77 classes, alpha={alpha:g}", X, y, 3, alpha=alpha)


def sgd_case(scale: float) -> Case:
    X, y = tables.dense(max(int(530_000 * scale), 2000), 100, "raw")
    order, mean, spread = np.argsort(y, kind="stable"), X.mean(axis=0), X.std(axis=0)
    standard, by_label = (X - mean) / spread, (X[order], y[order])
    error, _ = excess(X, y)
    # The penalty means something else on standardised columns, so each has its own optimum.
    peer_error, _ = excess(standard, y)

    def ours(epochs: int) -> Any:
        return jg.LogisticRegression(solver="sgd", max_iter=epochs, random_state=0).fit(*by_label)

    def peer(epochs: int, **options: Any) -> Any:
        options |= {"alpha": 1 / len(y), "max_iter": epochs, "tol": None, "random_state": 0}
        return linear_model.SGDClassifier("log_loss", **options).fit(standard, y)

    def soonest(name: str, fit: Any, error: Any, target: float | None = None) -> Contender:
        epochs = next((each for each in (1, 2, 3, 5) if error(fit(each)) < _SGD_EXCESS), 5)
        return Contender(f"{name}, {epochs} epochs", lambda: fit(epochs), error, target)

    def contenders() -> Iterator[Contender]:
        yield soonest("jaxgrad, raw and sorted", ours, error)
        yield Contender("the same, 5 epochs", lambda: ours(5), error)
        yield soonest("SGDClassifier, standardised and shuffled", peer, peer_error, 3)
        tuned = functools.partial(peer, learning_rate="constant", eta0=1e-3, average=len(y) // 10)
        yield soonest("the same, averaged at a tuned rate", tuned, peer_error)

    return Case(
        f"Minibatches to a relative excess of 0.001, {len(y):,} × 100", EXCESS, contenders()
    )


def path_case(scale: float) -> Case:
    X, y = tables.dense(max(int(50_000 * scale), 2000), 100)
    alphas = np.logspace(4, -4, 100)

    def error(model: Any) -> float:
        alpha = model.alpha_ if hasattr(model, "alpha_") else 1 / np.ravel(model.C_)[0]
        return excess(X, y, alpha=float(alpha))[0](model)

    def peer(solver: str, tol: float) -> Contender:
        def run() -> Any:
            with warnings.catch_warnings(action="ignore"), serial_blas():
                options = {
                    "Cs": 1 / alphas,
                    "solver": solver,
                    "tol": tol,
                    "max_iter": 1000,
                    "scoring": "neg_log_loss",
                }
                return linear_model.LogisticRegressionCV(**options).fit(X, y)

        return Contender(f"scikit-learn {solver}, tol={tol:g}", run, error, 3)

    ours = Contender("jaxgrad", lambda: jg.LogisticRegressionCV(alphas).fit(X, y), error)
    return Case(
        f"100 penalties on five folds, {len(X):,} × 100 correlated",
        EXCESS,
        [ours, peer("lbfgs", 1e-4), peer("newton-cholesky", 1e-4)],
    )


def predict_case(rows: int) -> Callable[[float], Case]:
    def case(scale: float) -> Case:
        X, y = tables.dense(max(int(rows * scale), 5000), 100, "raw")
        ours = jg.LogisticRegression().fit(X, y)
        theirs = linear_model.LogisticRegression()
        theirs.coef_, theirs.intercept_ = (a.astype(X.dtype) for a in (ours.coef_, ours.intercept_))
        theirs.classes_, theirs.n_features_in_, X = ours.classes_, 100, X[:rows]
        truth = 1 / (1 + np.exp(-(X @ ours.coef_[0] + ours.intercept_)))

        def error(p: np.ndarray) -> float:
            return np.abs(p[:, 1] - truth).max()

        contenders = [
            Contender("jaxgrad", lambda: ours.predict_proba(X), error),
            Contender("scikit-learn", lambda: theirs.predict_proba(X), error, 1),
        ]
        return Case(f"`predict_proba`, {len(X):,} × 100 raw", "largest error", contenders)

    return case


def file_case(name: str) -> Case:
    import pandas as pd

    folder = pathlib.Path(os.environ["JAXGRAD_DATA"])
    if name == "adult":
        frame = pd.read_csv(folder / "adult.data")
        frame, y = frame.iloc[:, :-1], frame.iloc[:, -1].str.contains(">")
    else:
        frame = pd.read_csv(folder / "flights.csv.zip").dropna(subset="arr_delay")
        numbers = ["month", "day", "sched_dep_time", "sched_arr_time", "distance", "dep_delay"]
        frame, y = frame[[*numbers, "carrier", "origin", "dest"]], frame["arr_delay"] > 15
    X = np.ascontiguousarray(pd.get_dummies(frame), np.float32)
    return fit_case(f"{name.capitalize()}, one-hot and unscaled", X, y.to_numpy(int), 2)


CASES: dict[str, Callable[[float], Case]] = {
    "gradient": gradient_case,
    "ascent": ascent_case,
    "raw-20": dense_case(2_600_000, 20, "raw", 5),
    "correlated-100": dense_case(530_000, 100, "correlated", 5),
    "raw-500": dense_case(105_000, 500, "raw", 5),
    "independent-20": dense_case(2_600_000, 20, "independent", 3),
    "independent-100": dense_case(530_000, 100, "independent", 3),
    "independent-500": dense_case(105_000, 500, "independent", 3),
    "classes": dense_case(200_000, 100, "correlated", 3, classes=10),
    "classes-independent": dense_case(200_000, 100, "independent", 3, classes=10),
    "classes-raw": dense_case(200_000, 100, "raw", 3, classes=10),
    "path": path_case,
    "sgd": sgd_case,
    "lasso": dense_case(210_000, 100, "correlated", 2, alpha=300, l1_ratio=1),
    "lasso-wide": dense_case(1000, 5000, "correlated", 2, alpha=10, l1_ratio=1),
    "lasso-blur": sparse_lasso_case("A Gaussian blur", tables.blurred, 10_000, 1),
    "lasso-copies": sparse_lasso_case(
        "Near copies", lambda rows: tables.near_copies(rows, 1000), 20_000, 5
    ),
    "lasso-tfidf": sparse_lasso_case(
        "Sparse tf-idf", lambda rows: tables.tfidf(rows, 30_000, 60), 20_000, 1
    ),
    "sparse": sparse_case,
    "wide": dense_case(1000, 5000, "correlated", 2),
    "small": dense_case(400, 3, "raw", 1),
    "predict-one": predict_case(1),
    "predict-many": predict_case(1_000_000),
}
_FILE_CASES: dict[str, tuple[str, Callable[[float], Case]]] = {
    "adult": ("adult.data", lambda _: file_case("adult")),
    "flights": ("flights.csv.zip", lambda _: file_case("flights")),
    "banking77": ("banking77.npz", lambda _: embeddings_case(1)),
    "banking77-weak": ("banking77.npz", lambda _: embeddings_case(0.01)),
}
if folder := os.environ.get("JAXGRAD_DATA"):
    CASES |= {
        name: case
        for name, (file, case) in _FILE_CASES.items()
        if pathlib.Path(folder, file).exists()
    }
