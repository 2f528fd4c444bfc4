"""`ModeShift`: clustering and denoising by mode shift, as a scikit-learn estimator.

A fit shifts every row to its mode, groups the rows into basins of attraction (`clustering.basins`),
and merges the basins whose persistence is within sampling noise (`clustering.merging`).
"""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxgrad.data.frames import is_pandas, native
from jaxgrad.data.validation import check_count
from jaxgrad.metrics.choice import MetricLike, open_space
from jaxgrad.metrics.dtw import DTW
from jaxgrad.metrics.space import Data, check_shape
from jaxgrad.metrics.sphere import Sphere
from jaxgrad.modes.arguments import check_concrete, check_k, check_options
from jaxgrad.modes.clustering.basins import basin_graph, check_graph_size, nearest_mode
from jaxgrad.modes.clustering.merging import merge
from jaxgrad.modes.density import Density, default_bandwidth, default_k
from jaxgrad.modes.kernels import Profile
from jaxgrad.modes.shift import density_of, on_devices_of, run_shift
from jaxgrad.reporting import warn


class ModeShift(OneToOneFeatureMixin, ClusterMixin, TransformerMixin, BaseEstimator):
    """Label each row by the mode it climbs to, and merge modes that no real valley separates.

    Args:
        kernel, k, bandwidth, metric, tol, max_steps, progress: As for `mode_shift`. `k` also sets
            the scale at which valleys of density are judged, so it may go with a `bandwidth`.
        n_clusters: Merge down to this many clusters. By default the valleys decide.

    Attributes:
        labels_: Each row's cluster. Cluster 0 is the largest.
        cluster_centers_: The densest mode of each cluster, in the form that `transform` returns.
        n_clusters_: Their number.
        total_shift_: How far each row climbed.
        k_, bandwidth_: The values used. `bandwidth_` is None for the KNN kernel.
    """

    def __init__(
        self,
        kernel: str | Profile = "knn",
        k: int | None = None,
        bandwidth: float | None = None,
        metric: MetricLike = "euclidean",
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

    def fit(self, X: Any, y: object = None) -> Self:
        """Cluster the rows of `X`. `y` is ignored."""
        self._fit(X)
        return self

    def transform(self, X: Any) -> Any:
        """Return `X` shifted on the density of the fitted rows: as an array, if it is numeric."""
        data, _, ends = self._shift(X)
        return _plain(data, ends)

    def fit_transform(self, X: Any, y: object = None) -> Any:
        """Cluster the rows of `X`, and return them shifted."""
        return _plain(*self._fit(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the cluster that each row of `X` climbs into."""
        _, density, ends = self._shift(X)
        modes = self._modes.astype(density.reference.dtype, copy=False)
        return self._mode_labels[nearest_mode(density.index_of(modes), ends)]

    def _shift(self, X: Any) -> tuple[Data, Density, np.ndarray]:
        check_is_fitted(self)
        X = native(X)
        check_concrete("X", X)
        if hasattr(self, "n_features_in_") and len(getattr(X, "shape", ())) == 2:
            validate_data(self, X, reset=False, skip_check_array=True)
        data = self._space.read("X", X)
        check_shape("X", data.shape, self._shape)
        rows = np.asarray(data.rows)
        with on_devices_of(X) as devices:
            density = density_of(self._space, self._reference, rows.dtype, devices)
            state, _ = run_shift(density, rows, None, self._options)
        return data, density, np.asarray(state.position)

    def _fit(self, X: Any) -> tuple[Data, np.ndarray]:
        X = native(X)
        check_concrete("X", X)
        space = open_space(self.metric, "X", X)
        data = space.read("X", X)
        rows = np.asarray(data.rows)
        count = None if self.n_clusters is None else check_count("n_clusters", self.n_clusters)
        options = check_options(
            self.kernel, None, self.bandwidth, self.tol, self.max_steps, len(rows)
        )
        k = check_k(self.k, len(rows)) or default_k(len(rows))
        options = options._replace(k=k, progress=bool(self.progress))
        check_graph_size(len(rows), k)
        # On a blank model, so that this one stays whole if anything fails.
        named = ModeShift()
        if len(data.shape) == 1 and not isinstance(space, DTW):
            validate_data(named, X, skip_check_array=True)
        # In sorted order, so that not even a tie depends on the order the rows came in.
        order = _sorting(rows)
        reference, unsorted = rows[order], np.argsort(order)
        with on_devices_of(X) as devices:
            density = density_of(space, reference, rows.dtype, devices)
            if options.kernel != "knn" and options.bandwidth is None:
                options = options._replace(bandwidth=default_bandwidth(options.kernel, density, k))
            state, _ = run_shift(density, reference, None, options)

        ends, index = np.asarray(state.position), density.index_of(reference)
        width = options.bandwidth
        if width and isinstance(space, Sphere):
            width = float(space.chord(np.array(width)))
        graph = basin_graph(index, ends, k, width, density.units)
        roots, clusters = np.unique(merge(graph, index, k, count), return_inverse=True)
        by_size = np.argsort(-np.bincount(clusters[graph.basins]), kind="stable")
        centres = _plain(data, graph.modes[roots[by_size]])
        if count is not None and len(roots) < count:
            warn(
                f"n_clusters is {count}, but the data has only {len(roots)} mode(s) at this "
                "scale. Pass a smaller k or bandwidth to find more."
            )

        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
            if hasattr(named, name):
                setattr(self, name, getattr(named, name))
        self._space, self._shape = space, data.shape
        self._reference, self._options = reference, options
        self._modes, self._mode_labels = graph.modes, np.argsort(by_size)[clusters]
        self.labels_ = self._mode_labels[graph.basins[unsorted]]
        self.cluster_centers_ = centres.reset_index(drop=True) if is_pandas(centres) else centres
        self.n_clusters_, self.k_, self.bandwidth_ = len(roots), k, options.bandwidth
        self.total_shift_ = np.asarray(state.total_shift)[unsorted].astype(data.precision)
        return data, ends[unsorted]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _plain(data: Data, rows: np.ndarray) -> Any:
    return (data.as_array or data.as_given)(rows)


def _sorting(rows: np.ndarray) -> np.ndarray:
    """Return the permutation that sorts `rows`; none, if they are objects without an order."""
    if rows.dtype != object:
        return np.lexsort(rows.reshape(len(rows), -1).T[::-1])
    try:
        return np.argsort(rows, kind="stable")
    except (TypeError, ValueError):
        return np.arange(len(rows))
