"""The data, functions and options behind the stored pickles.

The pickles name this module's distance functions and hold answers for its data, so neither may move
or change. The data comes from `RandomState`, whose stream is the same in every NumPy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy import sparse
from scipy.spatial import distance

import jaxgrad as jg

# Logistic regression.

_rng = np.random.RandomState(0)
X = _rng.normal(size=(120, 3)) * [1, 2, 0.5] + [0, 1, -1]
NEW_X = _rng.normal(size=(8, 3))
TWO = (_rng.logistic(size=120) < X @ [1, -0.5, 1] + 1.5).astype(int)
THREE = np.array(["ant", "bee", "cat"])[(X - X.mean(0) + _rng.gumbel(size=(120, 3))).argmax(1)]
FRAME = pd.DataFrame(
    {
        "age": 40 + 10 * X[:, 0],
        "town": _rng.choice(np.array(["Ayr", "Bath", None]), 120),
        "dose": pd.Categorical.from_codes(_rng.randint(3, size=120), ["none", "low", "high"], True),
        "smokes": X[:, 1] > 1,
    }
)
NUMBERED = FRAME.set_axis([7, 0, 3, 1], axis=1)


class Fit(NamedTuple):
    model: Any
    X: Any
    y: Any
    new: Any  # Rows to predict.


CLASSIFIERS = {
    "two_classes": Fit(jg.LogisticRegression(alpha=0), X, TWO, NEW_X),
    "three_classes": Fit(jg.LogisticRegression(alpha=0), X, THREE, NEW_X),
    "gd": Fit(jg.LogisticRegression(solver="gd", tol=1e-4), X, TWO == 1, NEW_X),
    "sgd": Fit(jg.LogisticRegression(solver="sgd", random_state=0), X, TWO, NEW_X),
    "sparse_lasso": Fit(
        jg.LogisticRegression(l1_ratio=1, class_weight="balanced"),
        sparse.csr_array(X.clip(0)),
        TWO,
        sparse.csr_array(NEW_X.clip(0)),
    ),
    "cv": Fit(jg.LogisticRegressionCV([0.1, 1, 10], cv=3), X, TWO, NEW_X),
    "frame": Fit(jg.LogisticRegression(), FRAME, TWO, FRAME[:12]),
    "frame_with_baseline": Fit(jg.LogisticRegression(alpha=0), FRAME, TWO, FRAME[:12]),
    "frame_with_integer_labels": Fit(jg.LogisticRegression(), NUMBERED, TWO, NUMBERED[:12]),
}
UNPENALISED = ["two_classes", "three_classes", "frame_with_baseline"]


def feed(model, starts):
    """Give `model` the 30 rows from each of `starts`, one call after another."""
    for at in starts:
        model.partial_fit(X[at : at + 30], TWO[at : at + 30], classes=[0, 1])
    return model


# Mode shift. Rows alternate between two groups; the first 40 are fitted, and the rest are new.


def largest_gap(a, b):
    return jnp.abs(a - b).max()


def mean_row(rows, weights):
    return weights @ rows


def jaccard(a, b):
    return 1 - len(a & b) / len(a | b)


_rng = np.random.RandomState(1)
_GROUP = np.arange(46) % 2
POINTS = _rng.normal(size=(46, 3)) + 14 * np.eye(3)[_GROUP]
_PLACES = _rng.normal(0, 0.03, (46, 2)) + np.array([[1.2, 0.5], [-0.3, -2.0]])[_GROUP]
_BITS = _GROUP[:, None] ^ (_rng.random_sample((46, 20)) < 0.1)
_TABLE = np.column_stack([POINTS[:, :2], _GROUP])
# Its centres are pickled as a frame. Text held as objects keeps Arrow's buffers out of that.
_PEOPLE = pd.concat(
    [pd.Series(30 + 3 * POINTS[:, 1]), pd.Series(["office", "none"] * 23, dtype=object)], axis=1
).set_axis(pd.Index(["age", "work"], object), axis=1)
_SERIES = _rng.normal(size=(46, 7)) + 9 * _GROUP[:, None]
_SETS = [frozenset(np.flatnonzero(row != (np.arange(20) < 10)).tolist()) for row in _BITS]

CLUSTERERS = {
    "euclidean": ({}, POINTS),
    "gaussian_kernel": ({"kernel": "gaussian", "bandwidth": 2.0}, POINTS),
    "manhattan": ({"metric": "manhattan"}, POINTS),
    "cosine": ({"metric": "cosine"}, POINTS),
    "haversine": ({"metric": "haversine"}, _PLACES),
    "hamming": ({"metric": "hamming"}, _BITS),
    "mixed_array": ({"metric": jg.metrics.Mixed([False, False, True])}, _TABLE),
    "mixed_frame": ({"metric": "mixed"}, _PEOPLE),
    "dtw": ({"metric": jg.metrics.DTW(window=2)}, _SERIES),
    "jax_function": ({"metric": jg.metrics.Metric(largest_gap, mean_row)}, POINTS),
    "scipy_function": ({"metric": distance.chebyshev}, POINTS),
    "objects": ({"metric": jaccard}, _SETS),
}


def plain(rows):
    """Return an array, a frame or a list of sets as an array of numbers or of text."""
    if isinstance(rows, pd.DataFrame):
        return rows.round(6).to_numpy().astype(str)
    if isinstance(rows[0], frozenset):
        return np.array([str(sorted(each)) for each in rows])
    return np.asarray(rows)


# The optimiser.

_rng = np.random.RandomState(2)
_T = np.linspace(0, 4, 30, dtype=np.float32)
_ROWS = _T, np.float32(3 * _T - 2 + _rng.normal(0, 0.3, 30))
# Noise that is orthogonal to the slopes of `decay` at (3, 0.7), which leaves the optimum there.
_SLOPES = np.linalg.qr(np.column_stack([np.exp(-0.7 * _T), _T * np.exp(-0.7 * _T)]))[0]
_NOISE = np.float32((np.eye(30) - _SLOPES @ _SLOPES.T) @ _rng.normal(0, 0.05, 30))
_CENTRE = np.float32([1, -2, 0.25])
_STIFFNESS = np.float32([1, 4, 9])


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def bowl(x):
    return (_STIFFNESS * (x - _CENTRE) ** 2).sum() / 2


def long_bowl(x):
    return (np.arange(1, 41, dtype=np.float32) * (x - 1) ** 2).sum()


def named_valley(p):
    x = jnp.append(p["pair"], p["one"])
    return jnp.cosh(x - _CENTRE).sum(), {"sum": p["pair"].sum()}


def decay(p):
    return p[0] * jnp.exp(-p[1] * _T) - 3 * np.exp(-0.7 * _T) + _NOISE


def line_loss(p, row):
    return (p[0] * row[0] + p[1] - row[1]) ** 2


class Run(NamedTuple):
    solver: Callable[..., jg.Result]
    fun: Callable[..., Any]
    x0: Any
    options: dict[str, Any]
    half: dict[str, int]  # The limit that stops it half way.
    # What a line search must reach, flat. None for a run whose every step is prescribed.
    optimum: Any = None
    x64: bool = False

    def solve(self, offset=0, **options):
        with jax.enable_x64(self.x64):
            x0 = jax.tree.map(lambda leaf: jnp.asarray(leaf + offset), self.x0)
            return self.solver(self.fun, x0, **(self.options | options))


_ZEROS, _START = np.zeros(3, np.float32), np.float32([-1.2, 1])
_BATCHES = {"data": _ROWS, "batch_size": 8, "epochs": 6, "seed": 5}

RUNS = {
    "lbfgs_float64": Run(
        jg.minimize, rosenbrock, np.array([-1.2, 1]), {}, {"max_steps": 12}, [1, 1], x64=True
    ),
    "lbfgs_40_bounded": Run(
        jg.minimize,
        long_bowl,
        np.zeros(40, np.float32),
        {"lower": -1.0, "upper": np.float32([0.5, 2] * 20), "tol": 1e-3},
        {"max_steps": 2},
        [0.5, 1] * 20,
    ),
    "newton_tree_aux": Run(
        jg.minimize,
        named_valley,
        {"pair": np.float32([5, 5]), "one": np.float32(5)},
        {"method": "newton", "has_aux": True, "tol": 1e-4},
        {"max_steps": 3},
        [0.25, 1, -2],
    ),
    "lm_covariance": Run(
        jg.least_squares,
        decay,
        np.float32([1, 2]),
        {"covariance": True},
        {"max_steps": 2},
        [3, 0.7],
    ),
    "root": Run(jg.find_root, lambda x: x**2 - 2, np.float32(30), {}, {"max_steps": 3}, [2**0.5]),
    # The penalty draws each coordinate towards zero by l1 / stiffness, and no further.
    "gd_l1": Run(
        jg.minimize,
        bowl,
        np.ones(3, np.float32),
        {"method": "gd", "l1": 2.0, "tol": 1e-3},
        {"max_steps": 2},
        [0, -1.5, 0.25 - 2 / 9],
    ),
    "gd_rate_trace": Run(
        jg.maximize,
        lambda x: -bowl(x),
        _ZEROS,
        {"method": "gd", "learning_rate": 0.1, "tol": 1e-2, "trace": True},
        {"max_steps": 20},
    ),
    "optax": Run(
        jg.minimize, bowl, _ZEROS, {"method": optax.adam(0.1), "tol": 1e-2}, {"max_steps": 30}
    ),
    "minibatch_adam": Run(
        jg.minimize, line_loss, _START, _BATCHES | {"trace": "value"}, {"epochs": 3}
    ),
}


def flat(tree):
    """Return the leaves of `tree` end to end."""
    return np.concatenate([np.zeros(0), *map(np.ravel, jax.tree.leaves(tree))])
