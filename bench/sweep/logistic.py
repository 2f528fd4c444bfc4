"""The logistic estimators on 20 correlated columns. scikit-learn uses newton-cholesky."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse
from sklearn import linear_model
from sklearn.preprocessing import StandardScaler
from statsmodels.api import Logit, add_constant

import jaxgrad as jg
from bench import tables
from bench.sweep import Pair, Row

_SIZES = (200, 20_000, 200_000)
_FORMS: dict[str, Callable[[np.ndarray], Any]] = {
    "float32": np.asarray,
    "float64": lambda X: X.astype(float),
    "column-major": np.asfortranarray,
    "JAX": jnp.asarray,
    "list": np.ndarray.tolist,
    "CSR": lambda X: sparse.csr_array(X * (X > 1)),
    "pandas with text": lambda X: pd.DataFrame(_with_text(X)),
    "polars with text": lambda X: pl.DataFrame(_with_text(X)),
}


def _with_text(X: np.ndarray) -> dict[str, np.ndarray]:
    text = np.array(["low", "mid", "high"])[np.digitize(X[:, 0], [-0.5, 0.5])]
    return {f"x{j}": column for j, column in enumerate([text, *X.T[1:]])}


def _coded(X: Any) -> Any:
    if isinstance(X, pl.DataFrame):
        return X.to_dummies("x0")
    return pd.get_dummies(X) if isinstance(X, pd.DataFrame) else X


def _models() -> tuple[Any, Any]:
    return jg.LogisticRegression(), linear_model.LogisticRegression(solver="newton-cholesky")


def fit(form: str, rows: int, classes: int = 2) -> Pair:
    (ours, peer), (X, y) = _models(), tables.dense(rows, 20, classes=classes)
    X = _FORMS[form](X)
    return Pair(lambda: ours.fit(X, y), lambda: peer.fit(_coded(X), y))


def predict(method: str, form: str, rows: int) -> Pair:
    (ours, peer), (X, y) = _models(), tables.dense(rows, 20)
    some, X, labels = _FORMS[form](X[:200]), _FORMS[form](X), [y] * (method == "score")
    ours, peer = ours.fit(some, y[:200]), peer.fit(_coded(some), y[:200])
    return Pair(
        lambda: getattr(ours, method)(X, *labels), lambda: getattr(peer, method)(_coded(X), *labels)
    )


def fit_batches(rows: int) -> Pair:
    (ours, peer), parts = _models(), [np.array_split(each, 4) for each in tables.dense(rows, 20)]
    return Pair(
        lambda: ours.fit_batches(lambda: zip(*parts, strict=True)),
        lambda: peer.fit(*map(np.concatenate, parts)),
    )


def partial_fit(rows: int) -> Pair:
    ours, (X, y) = jg.LogisticRegression(), tables.dense(rows, 20)
    scaler, peer = StandardScaler(), linear_model.SGDClassifier("log_loss", average=True)
    return Pair(
        lambda: ours.partial_fit(X, y, [0, 1]),
        lambda: peer.partial_fit(scaler.partial_fit(X).transform(X), y, [0, 1]),
    )


def cross_validation(rows: int) -> Pair:
    X, y = tables.dense(rows, 20)
    peer = linear_model.LogisticRegressionCV(solver="newton-cholesky", scoring="neg_log_loss")
    return Pair(lambda: jg.LogisticRegressionCV().fit(X, y), lambda: peer.fit(X, y))


def summary(rows: int) -> Pair:
    X, y = tables.dense(rows, 20)
    return Pair(
        lambda: jg.LogisticRegression(alpha=0).fit(X, y).summary(X, y).std_err,
        lambda: Logit(y, add_constant(X.astype(float))).fit(disp=False).bse,
    )


def log_likelihood(rows: int) -> Pair:
    (X, y), coef = tables.dense(rows, 20), np.full(20, 0.1, np.float32)
    return Pair(
        partial(jax.jit(jg.logistic.log_likelihood), *jax.device_put((coef, 0.0, X, y))),
        lambda: -np.logaddexp(0, np.where(y, -1, 1) * (X @ coef)).mean(),
    )


def rows() -> Iterator[Row]:
    calls = {f"fit, {form}; scikit-learn": partial(fit, form) for form in _FORMS}
    calls["fit, 4 classes; scikit-learn"] = partial(fit, "float32", classes=4)
    for form in _FORMS:
        calls[f"predict_proba, {form}; scikit-learn"] = partial(predict, "predict_proba", form)
    for method in ("predict", "predict_log_proba", "decision_function", "score"):
        calls[f"{method}, float32; scikit-learn"] = partial(predict, method, "float32")
    calls |= {
        "fit_batches; scikit-learn on the joined rows": fit_batches,
        "partial_fit; a scaler and SGDClassifier": partial_fit,
        "LogisticRegressionCV; scikit-learn": cross_validation,
        "fit and summary; statsmodels": summary,
        "log_likelihood under jit; NumPy": log_likelihood,
    }
    return (Row(name, _SIZES, make) for name, make in calls.items())
