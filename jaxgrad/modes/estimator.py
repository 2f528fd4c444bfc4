"""`ModeShift`: clustering and denoising by mode shift, as a scikit-learn estimator."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxgrad.data.checks import check_count
from jaxgrad.modes.arguments import check_options, check_table
from jaxgrad.modes.basins import landscape, nearest_mode
from jaxgrad.modes.density import default_k
from jaxgrad.modes.merging import merge
from jaxgrad.modes.shift import default_bandwidth, mode_shift


class ModeShift(OneToOneFeatureMixin, ClusterMixin, TransformerMixin, BaseEstimator):
    """Label each row by the mode it climbs to, after merging modes that no real dip separates.

    Args:
        kernel, k, bandwidth, metric, tol, max_steps, progress: As for `mode_shift`. `k` also sets
            the scale at which dips in density are judged, so it may stand beside a `bandwidth`.
        n_clusters: Merge down to this many clusters. By default the dips decide.

    Attributes:
        labels_: Each row's cluster. Cluster 0 is the largest.
        cluster_centers_: The densest mode of each cluster.
        n_clusters_: Their number.
        total_shift_: How far each row climbed.
        k_, bandwidth_: The values used. `bandwidth_` is None for the KNN kernel.
    """

    def __init__(
        self,
        kernel: str | Callable[..., Any] = "knn",
        k: int | None = None,
        bandwidth: float | None = None,
        metric: str = "euclidean",
        n_clusters: int | None = None,
        *,
        tol: float | None = None,
        max_steps: int | None = None,
        progress: bool = False,
    ) -> None:
        self.kernel = kernel
        self.k = k
        self.bandwidth = bandwidth
        self.metric = metric
        self.n_clusters = n_clusters
        self.tol = tol
        self.max_steps = max_steps
        self.progress = progress

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows of `X`. `y` is ignored."""
        self._fit(X)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the rows of `X`, shifted on the density of the fitted rows."""
        check_is_fitted(self)
        rows = np.asarray(check_table("X", X))
        validate_data(self, X, reset=False, skip_check_array=True)
        return mode_shift(rows, self._reference, **self._options).points

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Cluster the rows of `X`, and return them shifted."""
        return self._fit(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the cluster that each row of `X` climbs into."""
        ends = np.asarray(self.transform(X))
        return self._mode_labels[nearest_mode(self._modes, ends)]

    def _fit(self, X: Any) -> np.ndarray:
        rows = np.asarray(check_table("X", X))
        count = None if self.n_clusters is None else check_count("n_clusters", self.n_clusters)
        k = check_options(self.kernel, self.k, None, None, None, rows).k or default_k(len(rows))
        # In sorted order, so that not even a tie depends on the order the rows came in.
        order = np.lexsort(rows.T[::-1])
        reference, unsorted = rows[order], np.argsort(order)
        bandwidth = self.bandwidth
        if bandwidth is None and self.kernel != "knn":
            bandwidth = default_bandwidth(reference, k)
        shared = ("kernel", "metric", "tol", "max_steps", "progress")
        options = {name: getattr(self, name) for name in shared}
        options |= {"k": k} if bandwidth is None else {"bandwidth": bandwidth}

        shift = mode_shift(reference, **options)
        land = landscape(reference.astype(float), shift.points.astype(float), k, bandwidth)
        leaders, clusters = np.unique(merge(land, k, count), return_inverse=True)
        by_size = np.argsort(-np.bincount(clusters[land.basins]), kind="stable")
        if count is not None and len(leaders) < count:
            warnings.warn(
                f"n_clusters is {count}, but the data has only {len(leaders)} mode(s) at this "
                "scale. Pass a smaller k or bandwidth to find more.",
                stacklevel=3,
            )

        validate_data(self, X, skip_check_array=True)
        self._reference, self._options = reference, options
        self._modes, self._mode_labels = land.modes, np.argsort(by_size)[clusters]
        self.labels_ = self._mode_labels[land.basins[unsorted]]
        self.cluster_centers_ = land.modes[leaders[by_size]].astype(rows.dtype)
        self.n_clusters_, self.k_, self.bandwidth_ = len(leaders), k, bandwidth
        self.total_shift_ = shift.total_shift[unsorted]
        return shift.points[unsorted]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
