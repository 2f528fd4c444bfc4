"""Three rates on one parabola: one converges, one crawls and one diverges."""

import warnings

import jax
import matplotlib.pyplot as plt

import jaxgrad as jg


def parabola(x: jax.Array) -> jax.Array:
    return x**2 + x + 1


# Two of the runs fail, and their messages are printed below.
warnings.simplefilter("ignore", jg.ConvergenceWarning)
options = {"method": "gd", "step_tol": 1e-5, "max_steps": 100, "trace": True}
runs = {
    f"rate {rate}": jg.minimize(parabola, 3.0, learning_rate=rate, **options)
    for rate in (0.2, 0.002, 1.1)
}
for name, run in runs.items():
    print(f"{name}: x = {run.x:.4g}. {run.message}")

_, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
jg.plot.convergence(runs, ax=right)
jg.plot.descent(parabola, {name: runs[name] for name in ("rate 0.2", "rate 0.002")}, ax=left)
middle.set_prop_cycle(color=["tab:green"])  # As on the right.
jg.plot.descent(parabola, {"rate 1.1": runs["rate 1.1"]}, ax=middle)
plt.show()
