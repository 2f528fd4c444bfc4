"""Maximise a likelihood with error bars, then check the bars on 10,000 simulated data sets.

The data are the areas of the cell nuclei in 212 malignant breast tumours (Wisconsin diagnostic
data, as scikit-learn ships it), unscaled, and the model is a gamma distribution.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import gamma
from sklearn.datasets import load_breast_cancer

import jaxgrad as jg

SIMULATIONS = 10_000


def log_likelihood(p: dict[str, jax.Array], area: jax.Array) -> jax.Array:
    return gamma.logpdf(area, p["shape"], scale=p["mean"] / p["shape"])


def fit(areas: jax.Array) -> jg.Result:
    start = {"mean": jnp.median(areas), "shape": 1.0}
    return jg.maximize(log_likelihood, start, data=areas, lower=1e-3, covariance=True)


tumours = load_breast_cancer()
areas = tumours.data[tumours.target == 0, list(tumours.feature_names).index("mean area")]
real = fit(areas)
print(real)

shape, mean = float(real.x["shape"]), float(real.x["mean"])
simulated = np.random.default_rng(0).gamma(shape, mean / shape, (SIMULATIONS, len(areas)))
began = time.perf_counter()
fits = jax.block_until_ready(jax.vmap(fit)(simulated))
print(f"\n{fits.message} That took {time.perf_counter() - began:.1f} s, with compilation.")
for name, truth in real.x.items():
    covered = abs(fits.x[name] - truth) < 1.96 * fits.std_err[name]
    print(
        f"{name}: error bar {real.std_err[name]:.3g}, spread of the fits {fits.x[name].std():.3g}, "
        f"95% intervals cover the truth in {covered.mean():.1%}"
    )
