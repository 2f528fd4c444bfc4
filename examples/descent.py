"""Textbook gradient descent: its history, three rates, and both roots of a quadratic."""

import warnings

import jax

import jaxgrad as jg


def parabola(x: jax.Array) -> jax.Array:
    return x**2 + x + 1


result = jg.minimize(parabola, 3.0, method="gd", learning_rate=0.1, step_tol=1e-5, trace=True)
for step in range(0, len(result.trace.x), 10):
    x, value, slope = (column[step] for column in result.trace)
    print(f"step {step:2}: x = {x:8.5f}, value = {value:8.5f}, slope = {slope:7.5f}")

with warnings.catch_warnings(action="ignore", category=jg.ConvergenceWarning):
    for rate in (0.1, 1e-6, 1.1):
        print(f"rate {rate}: {jg.minimize(parabola, 3.0, method='gd', learning_rate=rate).message}")

roots = jg.multistart(jg.find_root, lambda x: 3 + 14 * x - 5 * x**2, range(-10, 11))
print("roots of 3 + 14x - 5x²:", *(f"{root.x:.5g}" for root in roots))
