"""`ModeShift`: clustering and denoising by mode shift, as a scikit-learn estimator.

A fit finds the basins of the modes in the distinct rows' neighbour graph (`clustering.graph`),
and joins those that no valley of density parts (`clustering.valleys` and `clustering.merging`).
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Self, cast

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxgrad.data.frames import empty_rows, is_frame, is_pandas, native, open_frame, take_rows
from jaxgrad.data.validation import check_count, counting_dropped, row_weights
from jaxgrad.metrics.choice import MetricLike, open_space
from jaxgrad.metrics.dtw import DTW
from jaxgrad.metrics.space import Data, check_magnitude, check_shape, check_size
from jaxgrad.modes.arguments import Options, check_concrete, check_k, check_options
from jaxgrad.modes.clustering.fitting import fit_hierarchy, knn_centres, nearest_distinct
from jaxgrad.modes.clustering.graph import NEAREST, log_distances
from jaxgrad.modes.clustering.hierarchy import Hierarchy, Labelling
from jaxgrad.modes.density import default_bandwidth, default_k
from jaxgrad.modes.kernels import Profile
from jaxgrad.modes.loop import ShiftState
from jaxgrad.modes.shift import density_of, on_devices_of, run_shift
from jaxgrad.reporting import warn


class ModeShift(OneToOneFeatureMixin, ClusterMixin, TransformerMixin, BaseEstimator):
    """Find the modes of the density, and join those that no real valley separates.

    Args:
        kernel, k, bandwidth, metric, tol, max_steps, progress: As for `mode_shift`. A `k` also
            sets the scale at which valleys are judged, so it may go with a `bandwidth`.
        n_clusters: The number of clusters. By default the valleys decide.
        min_cluster_size: The fewest rows in a cluster. The default is five distinct ones, or
            from three in a table of under fifty.
        noise: Label -1 the rows of the thin background, and of groups that are too small.
            Otherwise they join a neighbouring cluster.

    Attributes:
        labels_: Each row's cluster. Cluster 0 is the largest, by weight.
        cluster_centers_: The mode that each cluster's densest row climbs to, in the form that
            `transform` returns. A cluster with no KNN mode of its own has the average of its rows
            around the densest.
        n_clusters_: Their number.
        k_, bandwidth_: The values that shifts use. `bandwidth_` is None for the KNN kernel.
    """

    def __init__(
        self,
        kernel: str | Profile = "knn",
        k: int | None = None,
        bandwidth: float | None = None,
        metric: MetricLike = "euclidean",
        n_clusters: int | None = None,
        *,
        min_cluster_size: int | None = None,
        noise: bool = False,
        tol: float | None = None,
        max_steps: int | None = None,
        progress: bool = False,
    ) -> None:
        self.kernel = kernel
        self.k = k
        self.bandwidth = bandwidth
        self.metric = metric
        self.n_clusters = n_clusters
        self.min_cluster_size = min_cluster_size
        self.noise = noise
        self.tol = tol
        self.max_steps = max_steps
        self.progress = progress

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`. `y` is ignored.

        Weights move the centres, and are no evidence of a valley. A row of weight 0 is labelled as
        a new one would be. A row that is empty in every column is left out, and labelled -1.
        """
        X = native(X)
        check_concrete("X", X)
        empty = blank_rows(X)
        filled = np.delete(np.arange(len(X)), empty) if len(empty) else None
        # On a blank model, so that this one stays whole if anything fails.
        model = ModeShift(**{name: getattr(self, name) for name in ModeShift._get_param_names()})
        if filled is not None and (weights := row_weights(sample_weight, len(X))) is not None:
            sample_weight = weights[filled]
        with counting_dropped(empty):
            model._fit(X if filled is None else take_rows(X, filled), sample_weight, empty)
        for name in ("n_features_in_", "feature_names_in_", "total_shift_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(vars(model))
        return self

    def transform(self, X: Any) -> Any:
        """Return `X` shifted on the density of the fitted rows: as an array, if it is numeric."""
        data = self._read(X)
        with on_devices_of(native(X)) as devices:
            return _plain(data, np.asarray(self._shift(np.asarray(data.rows), devices).position))

    def fit_transform(self, X: Any, y: object = None, sample_weight: Any = None) -> Any:
        """Cluster the rows of `X`, and return them shifted."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the label of the nearest fitted row, or -1 in the background if `noise` is set."""
        rows = np.asarray(self._read(X).rows)
        with on_devices_of(native(X)) as devices:
            if self._hierarchy is not None:
                return self._labels_of(rows, self._labelling, devices)
            # A model of 0.1.0 holds its modes, where a later one holds its distinct rows.
            ends = np.asarray(self._shift(rows, devices).position)
            density = density_of(self._space, self._reference, rows.dtype, devices)
            index = density.index_of(self._modes.astype(density.reference.dtype, copy=False))
            return self._mode_labels[index.nearest(ends, 1)[1][:, 0]]

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the log density at each row of `X`, up to a constant, from its k nearest rows."""
        rows, hierarchy = np.asarray(self._read(X).rows), self._fitted_hierarchy("score_samples")
        with on_devices_of(native(X)) as devices:
            k = min(max(self.k_, NEAREST + 1), len(self._distinct))
            distances, nearest = nearest_distinct(self._space, self._distinct, rows, k, devices)
        return hierarchy.log_density(log_distances(distances), nearest)

    def cut(self, n_clusters: int) -> np.ndarray:
        """Return the `labels_` that a fit with `n_clusters` would give. The model is unchanged."""
        self._fitted_hierarchy("cut")
        with on_devices_of() as devices:
            return self._label(check_count("n_clusters", n_clusters), devices)[1]

    @functools.cached_property
    def total_shift_(self) -> np.ndarray:
        """How far each fitted row climbs. It costs a whole shift when it is first read."""
        check_is_fitted(self)
        with on_devices_of() as devices:
            lengths = np.asarray(self._shift(self._reference, devices).total_shift)
        return self._with_empty_rows(lengths.astype(self._precision), np.nan)

    def _fit(self, X: Any, sample_weight: Any, empty: np.ndarray) -> None:
        space = open_space(self.metric, "X", X)
        data = space.read("X", X)
        rows = np.array(data.rows)
        _check_magnitude(rows)
        weights = row_weights(sample_weight, len(rows))
        if weights is not None and not weights.any():
            raise ValueError("sample_weight is zero for every row. Give some row a weight above 0.")
        self._weights = weights = None if weights is None else weights / weights.max()
        kept = slice(None) if weights is None else weights > 0
        count = None if self.n_clusters is None else check_count("n_clusters", self.n_clusters)
        self._options = self._check_options(len(rows[kept]))
        if len(data.shape) == 1 and not isinstance(space, DTW):
            validate_data(self, X, skip_check_array=True)
        self._space, self._shape, self._precision = space, data.shape, data.precision
        self._metric, self._reference, self._empty = self.metric, rows, empty

        with on_devices_of(X) as devices:
            centres = self._cluster(count, devices)
        centres = (
            _plain(data, centres) if len(centres) else take_rows(_plain(data, rows), empty[:0])
        )
        self.cluster_centers_ = centres.reset_index(drop=True) if is_pandas(centres) else centres
        self.n_clusters_ = len(self._labelling.peaks)
        self.k_: int = cast(int, self._options.k)
        self.bandwidth_ = self._options.bandwidth

    def _check_options(self, rows: int) -> Options:
        options = check_options(self.kernel, None, self.bandwidth, self.tol, self.max_steps, rows)
        k, least = check_k(self.k, rows) or default_k(rows), self.min_cluster_size
        need = f"k is {k:,}, and that many neighbours for each of {rows:,} rows"
        check_size(4 * rows * k, need, "Pass a smaller k, or fit a sample and predict the rest.")
        self._least = None if least is None else check_count("min_cluster_size", least)
        if self._least and self._least > rows:
            raise ValueError(
                f"min_cluster_size is {least:,}, but there are only {rows:,} rows. "
                "Pass a smaller size, or leave it out."
            )
        if not isinstance(self.noise, bool | np.bool_):
            raise TypeError(f"noise is {self.noise!r}. Pass True or False.")
        self._noise = bool(self.noise)
        return options._replace(k=k, progress=bool(self.progress))

    def _cluster(self, count: int | None, devices: Sequence[jax.Device]) -> np.ndarray:
        """Label the rows, and return the clusters' centres."""
        space, (rows, weights), options = self._space, self._kept(), self._options
        k = cast(int, options.k)
        if options.kernel != "knn" and options.bandwidth is None:
            density = density_of(space, rows, rows.dtype, devices)
            options = options._replace(bandwidth=default_bandwidth(options.kernel, density, k))
        fit = fit_hierarchy(space, rows, weights, options, k if self.k else None, devices)
        self._options, self._distinct, self._copies = options, fit.distinct, fit.copies
        self._hierarchy: Hierarchy | None = fit.hierarchy
        self._labelling, self.labels_ = self._label(count, devices)
        if fit.ends is None and len(self._labelling.peaks):
            return knn_centres(space, rows, weights, options, fit, self._labelling, devices)
        return (fit.distinct if fit.ends is None else fit.ends)[self._labelling.peaks]

    def _label(
        self, count: int | None, devices: Sequence[jax.Device]
    ) -> tuple[Labelling, np.ndarray]:
        """Return the clusters of the distinct rows, and the label of every row."""
        labelling = self._fitted_hierarchy("cut").label(count, self._least, self._noise)
        if count is not None and (found := len(labelling.peaks)) < count:
            sizes = ["bandwidth"] * (self._options.kernel != "knn")
            sizes += ["min_cluster_size"] * bool(self._least)
            warn(
                f"n_clusters is {count}, but the data has only {found} mode(s) at this "
                f"scale. Pass a smaller {' or '.join([*sizes, 'n_clusters'])}."
            )
        labels = labelling.labels[self._copies]
        if self._weights is not None and (is_left := self._weights == 0).any():
            left = self._labels_of(self._reference[is_left], labelling, devices)
            labels = _inserted(labels, np.flatnonzero(is_left), left)
        return labelling, self._with_empty_rows(labels, -1)

    def _labels_of(
        self, rows: np.ndarray, labelling: Labelling, devices: Sequence[jax.Device]
    ) -> np.ndarray:
        distances, nearest = nearest_distinct(self._space, self._distinct, rows, 1, devices)
        is_far = distances > labelling.reaches[nearest]
        return np.where(is_far, -1, labelling.labels[nearest])[:, 0]

    def _read(self, X: Any) -> Data:
        check_is_fitted(self)
        X = native(X)
        check_concrete("X", X)
        if hasattr(self, "n_features_in_") and len(getattr(X, "shape", ())) == 2:
            validate_data(self, X, reset=False, skip_check_array=True)
        data = self._space.read("X", X)
        check_shape("X", data.shape, self._shape)
        _check_magnitude(np.asarray(data.rows))
        return data

    def _shift(self, rows: np.ndarray, devices: Sequence[jax.Device]) -> ShiftState:
        reference, weights = self._kept()
        density = density_of(self._space, reference, rows.dtype, devices)
        return run_shift(density, rows, weights, self._options)[0]

    def _kept(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the fitted rows that have any weight, and their weights."""
        if self._weights is None:
            return self._reference, None
        return self._reference[self._weights > 0], self._weights[self._weights > 0]

    def _with_empty_rows(self, values: np.ndarray, filler: float) -> np.ndarray:
        return _inserted(values, self._empty, filler)

    def _fitted_hierarchy(self, method: str) -> Hierarchy:
        check_is_fitted(self, "_hierarchy")
        if self._hierarchy is None:
            raise ValueError(f"{method} needs more than jaxgrad 0.1.0 stored. Fit the model again.")
        return self._hierarchy

    def __dir__(self) -> list[str]:
        # scikit-learn reads every attribute to list or display a model, and this one costs a shift.
        unread = {"total_shift_"} - vars(self).keys()
        return [name for name in object.__dir__(self) if name not in unread and hasattr(self, name)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # 0.1.0 had neither these options nor, in a fitted model, weights and a hierarchy.
        added: dict[str, Any] = {"min_cluster_size": None, "noise": False}
        if "_modes" in state:
            added |= {"_weights": None, "_hierarchy": None}
        if "_space" in state:
            added["_metric"] = state["metric"]
        super().__setstate__(added | state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _plain(data: Data, rows: np.ndarray) -> Any:
    return (data.as_array or data.as_given)(rows)


def _check_magnitude(rows: np.ndarray) -> None:
    if rows.dtype.kind == "f":
        check_magnitude("X", float(max(np.nanmax(rows), -np.nanmin(rows))))


def _inserted(values: np.ndarray, places: np.ndarray, fillers: float | np.ndarray) -> np.ndarray:
    """Return `values` with `fillers` among them, which end up at the rising `places`."""
    return np.insert(values, places - np.arange(len(places)), fillers)


def blank_rows(X: Any) -> np.ndarray:
    """Return the rows that hold nothing, as blank lines do; none, if that is all of them."""
    rows = np.empty(0, int)
    # Faulty input is refused later, by its cause.
    with contextlib.suppress(TypeError, ValueError):
        if is_frame(X):
            rows = empty_rows(*open_frame(X))
        elif isinstance(X, np.ndarray) and X.ndim == 2 and X.size and X.dtype.kind == "f":
            rows = np.flatnonzero(np.isnan(X[:, 0]))
            rows = rows[np.isnan(X[rows]).all(axis=1)]
    return rows[:0] if len(rows) and len(rows) == len(X) else rows
