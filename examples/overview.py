"""The three jobs in one picture. `python examples/overview.py docs/overview.png` saves it.

The flowers are Fisher's irises, as scikit-learn ships them. The points on the right are synthetic.
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from sklearn.datasets import load_iris, make_blobs

import jaxgrad as jg


def rosenbrock(x: jax.Array) -> jax.Array:
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


plt.rc("font", size=9)
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.5), dpi=110, layout="constrained")

result = jg.minimize(rosenbrock, [-1.2, 1.0], trace=True)
jg.plot.descent(rosenbrock, result, ax=left).set_title("minimize: Rosenbrock's valley")

iris = load_iris(as_frame=True)
X, y = iris.data[["petal length (cm)", "petal width (cm)"]], iris.target_names[iris.target]
model = jg.LogisticRegression().fit(X, y)
jg.plot.decision_boundary(model, X, y, ax=middle).set_title("LogisticRegression: three irises")

points, _ = make_blobs(600, centers=[(0, 0), (3.5, 4), (6, -0.5), (10, 3)], random_state=0)
shift = jg.mode_shift(points, kernel="gaussian", bandwidth=0.8, trace=True)
jg.plot.shift(shift, points, ax=right).set_title("mode_shift: four modes")

print(f"L-BFGS took {result.steps} steps; the model labels {model.score(X, y):.0%} of its rows")
if sys.argv[1:]:
    figure.canvas.draw()
    picture = Image.fromarray(np.asarray(figure.canvas.buffer_rgba())).convert("RGB")
    # A palette keeps the file small.
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=200).save(sys.argv[1], optimize=True)
else:
    plt.show()
