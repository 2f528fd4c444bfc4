"""Group series of unequal length by their shape, wherever in time that shape lies."""

import numpy as np
from sklearn.metrics import adjusted_rand_score

import jaxgrad as jg

rng = np.random.default_rng(0)
SHAPES = {
    "peak": lambda time: np.exp(-(time**2)),
    "step": lambda time: np.tanh(time),
    "wave": lambda time: 2 * time * np.exp(-(time**2)),
}


def record(shape: str) -> np.ndarray:
    time = np.linspace(-5, 5, rng.integers(22, 32)) + rng.uniform(-2, 2)
    return SHAPES[shape](time) + rng.normal(0, 0.05, len(time))


truth = list(SHAPES) * 20
model = jg.ModeShift(metric="dtw", n_clusters=3).fit([record(shape) for shape in truth])
print(f"adjusted Rand index {adjusted_rand_score(truth, model.labels_):.2f}")

for shape, label in zip(SHAPES, model.predict([record(shape) for shape in SHAPES]), strict=True):
    centre = model.cluster_centers_[label]
    print(f"a new {shape} joins cluster {label}, from {centre.min():.1f} to {centre.max():.1f}")
