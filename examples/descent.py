"""Textbook gradient descent on a parabola, with its history as a table and as pictures."""

import jax
import matplotlib.pyplot as plt

import jaxgrad as jg


def parabola(x: jax.Array) -> jax.Array:
    return x**2 + x + 1


result = jg.minimize(parabola, 3.0, method="gd", learning_rate=0.1, step_tol=1e-5, trace=True)
for step in range(0, len(result.trace.x), 10):
    x, value, slope = (column[step] for column in result.trace)
    print(f"step {step:2}: x = {x:8.5f}, value = {value:8.5f}, slope = {slope:7.5f}")
print(result.message)

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
jg.plot.descent(parabola, result, ax=left)
jg.plot.convergence(result, ax=right)
plt.show()
