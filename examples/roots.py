"""Both roots of a quadratic, found from many starts at once."""

import jax
import matplotlib.pyplot as plt

import jaxgrad as jg


def quadratic(x: jax.Array) -> jax.Array:
    return 3 + 14 * x - 5 * x**2


roots = jg.multistart(jg.find_root, quadratic, [-2, -1, 0, 1, 2, 4, 5], max_steps=30, trace=True)
print("The roots of 3 + 14x - 5x² are", " and ".join(f"{root.x:.5g}" for root in roots))

jg.plot.descent(quadratic, {f"to {root.x:.5g}": root for root in roots})
plt.show()
