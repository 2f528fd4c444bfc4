"""Start k-means from the modes of the data, and let their number choose k."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

import jaxgrad as jg

centres = 7 * np.mgrid[:4, :3].reshape(2, -1).T
X, truth = make_blobs([90] * 4 + [15] * 8, centers=centres, random_state=0)

modes = jg.ModeShift().fit(X)
print(f"{modes.n_clusters_} clusters found, of {len(centres)}")

for name, init in [("k-means++", "k-means++"), ("modes", modes.cluster_centers_)]:
    fits = [KMeans(modes.n_clusters_, init=init, random_state=seed).fit(X) for seed in range(10)]
    scores = [adjusted_rand_score(truth, fit.labels_) for fit in fits]
    print(f"from {name:9}: adjusted Rand index {min(scores):.2f} to {max(scores):.2f}")
