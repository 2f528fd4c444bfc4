"""The three jobs, on real data that scikit-learn ships. Each is timed twice: the first compiles."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets
from sklearn.metrics.cluster import contingency_matrix

import jaxgrad as jg


def timed(title: str, work: Callable[[], Any]) -> Any:
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        answer = jax.block_until_ready(work())
        seconds.append(time.perf_counter() - start)
    print(f"\n{title}\n  first call {seconds[0]:.1f} s, later calls {seconds[1] * 1e3:.1f} ms")
    return answer


def gamma_log_likelihood(p: dict[str, jax.Array], value: jax.Array) -> jax.Array:
    return jax.scipy.stats.gamma.logpdf(value, p["shape"], scale=p["scale"])


print(f"jaxgrad on JAX {jax.__version__}, {jax.devices()[0].device_kind}")

progression = jnp.asarray(datasets.load_diabetes().target)
start = {"shape": 1.0, "scale": 100.0}
result = timed(
    "1. Maximise a gamma likelihood: the progression of diabetes in 442 patients",
    lambda: jg.maximize(gamma_log_likelihood, start, data=progression, covariance=True),
)
for name, estimate in result.x.items():
    print(f"  {name} = {estimate:.3f} ± {result.std_err[name]:.3f}")
print(f"  {result.message}")

X, y = datasets.load_breast_cancer(return_X_y=True)
X = X.astype(np.float32)
model = timed(
    "2. Fit logistic regression: 569 breast tumours, 30 raw float32 columns",
    lambda: jg.LogisticRegression().fit(X, y),
)
first, last = model.log_likelihoods_[[0, -1]]
print(f"  mean log-likelihood {first:.4f} -> {last:.4f} in {model.n_iter_} steps")
print(f"  optimum proved: {model.converged_}; accuracy on these rows {model.score(X, y):.1%}")

digits, truth = datasets.load_digits(return_X_y=True)
shift = timed(
    "3. Shift points to their density modes: 1,797 handwritten digits of 64 pixels",
    lambda: jg.mode_shift(digits),
)
print(f"  {shift.converged.sum():,} settled, in {shift.steps.mean():.1f} steps on average")
modes, ends = np.unique(shift.points.round(2), axis=0, return_inverse=True)
agreeing = contingency_matrix(truth, ends).max(axis=0).sum() / len(digits)
print(f"  on {len(modes)} modes; {agreeing:.1%} of the images show their mode's commonest digit")
