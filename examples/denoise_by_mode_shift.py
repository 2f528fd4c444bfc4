"""Pull noisy points back onto the curves they came from, and cluster them more easily."""

import numpy as np
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score

import jaxgrad as jg

noisy, ring = make_circles(4000, noise=0.08, factor=0.5, random_state=0)

# A few steps thin the rings. Many more would break them into beads, one for each mode.
shift = jg.mode_shift(noisy, k=200, max_steps=2, tol=0)

for name, points in [("noisy", noisy), ("shifted", shift.points)]:
    radii = np.linalg.norm(points, axis=1)
    thickness = np.mean([radii[ring == each].std() for each in (0, 1)])
    score = adjusted_rand_score(ring, DBSCAN(eps=0.08).fit_predict(points))
    print(f"{name:8} ring thickness {thickness:.3f}, DBSCAN's adjusted Rand index {score:.2f}")
