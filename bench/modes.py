"""Whole mode shifts on a CPU, beside the NumPy baseline, SciPy, faiss and other peers."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
from scipy.spatial import cKDTree

import jaxgrad as jg
from bench.baselines.modes import Step, alignment, gaussian_step, knn_step, shift
from bench.timing import Case, Contender
from jaxgrad.metrics.euclidean import Euclidean
from jaxgrad.modes.density import default_bandwidth, default_k
from jaxgrad.modes.shift import density_of

K = 64
# Every contender stops a KNN shift at this move, and a smooth one at this share of the bandwidth.
KNN_TOL, SMOOTH_TOL = 1e-5, 1e-3
ACCURACY = "share of points off the float64 path"
# Points that are followed in float64, and how far from its end there a point counts as off.
_CHECKED, _OFF = 100, 0.01


def mixture(rows: float, columns: int) -> np.ndarray:
    """Return float32 rows in random order from twelve tilted Gaussians of unequal size."""
    rng, count = np.random.default_rng(0), max(int(rows), 3 * K)
    groups = rng.choice(12, count, p=rng.dirichlet(np.full(12, 3)))
    points = rng.normal(size=(count, columns))
    for group in range(12):
        rotation = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
        shape = rng.uniform(0.5, 1.5, (columns, 1)) * rotation
        points[groups == group] = points[groups == group] @ shape + rng.normal(0, 4, columns)
    return points.astype(np.float32)


def checker(points: np.ndarray, step: Step, tol: float) -> Callable[[Any], float]:
    """Return the measure of `ACCURACY`, from a float64 `step`."""
    truth = shift(points[:_CHECKED].astype(np.float64), step, tol).points

    def error(ends: Any) -> float:
        ends = np.asarray(ends[:_CHECKED])
        return float(np.mean(~(np.linalg.norm(ends - truth[: len(ends)], axis=1) <= _OFF)))

    return error


def on_share(
    name: str,
    climb: Callable[[np.ndarray], Any],
    points: np.ndarray,
    count: float,
    error: Callable[[Any], float],
    target: float | None = None,
) -> Contender:
    """Return a contender that moves only the first `count` points, against all of them."""
    some = points[: max(int(count), _CHECKED)]
    return Contender(name, lambda: climb(some), error, target, len(some) / len(points))


def looped(step: Step, tol: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda points: shift(points, step, tol).points


def tree_step(reference: np.ndarray) -> Step:
    tree = cKDTree(reference)
    return lambda points: reference[np.sort(tree.query(points, K, workers=-1)[1])].mean(axis=1)


def faiss_step(reference: np.ndarray) -> Step:
    import faiss

    index = faiss.IndexFlatL2(reference.shape[1])
    index.add(reference)
    return lambda points: reference[np.sort(index.search(points, K)[1])].mean(axis=1)


def knn(rows: int, columns: int, baseline: float | None, peer: float | None, scale: float) -> Case:
    points = mixture(rows * scale, columns)
    error = checker(points, knn_step(points.astype(np.float64), K), KNN_TOL)
    pairs = 2e7 / len(points)  # Points that keep a dense search busy for a second or two.
    loops = [("NumPy baseline", partial(knn_step, k=K), pairs, baseline)]
    if columns <= 16:
        loops.append(("cKDTree loop", tree_step, 3e4 / columns**1.5, peer))
    if columns > 4 and find_spec("faiss"):
        loops.append(("faiss flat loop", faiss_step, max(4 * pairs, 2000), peer))
    contenders = [
        Contender("jaxgrad", lambda: jg.mode_shift(points, k=K, tol=KNN_TOL).points, error),
        *(
            on_share(name, looped(step(points), KNN_TOL), points, count, error, target)
            for name, step, count, target in loops
        ),
    ]
    return Case(f"KNN shift, {len(points):,} × {columns}, k = {K}", ACCURACY, contenders)


def gaussian(bandwidth: float, scale: float) -> Case:
    points, tol = mixture(20_003 * scale, 3), SMOOTH_TOL * bandwidth
    error = checker(points, gaussian_step(points.astype(np.float64), bandwidth), tol)
    run = partial(jg.mode_shift, points, kernel="gaussian", bandwidth=bandwidth)
    baseline = looped(gaussian_step(points, bandwidth), tol)
    contenders = [
        Contender("jaxgrad", lambda: run().points, error),
        on_share("NumPy baseline", baseline, points, 400, error, 20),
    ]
    return Case(f"Gaussian shift, {len(points):,} × 3, bandwidth {bandwidth}", ACCURACY, contenders)


def growth(kernel: str, columns: int, scale: float) -> Case:
    """Shifts at the default bandwidth, of some rows and of ten times as many."""

    def contender(rows: float) -> Contender:
        points = mixture(rows, columns)
        density = density_of(Euclidean(), points, points.dtype, jax.devices()[:1])
        width = default_bandwidth(kernel, density, default_k(len(points)))

        def error(ends: np.ndarray) -> float:
            # So few points take exact steps.
            parts = np.split(points[:1000], range(_CHECKED, min(len(points), 1000), _CHECKED))
            exact = [jg.mode_shift(each, points, kernel=kernel, bandwidth=width) for each in parts]
            offsets = np.concatenate([each.points for each in exact]) - ends[:1000]
            return float(np.mean(np.linalg.norm(offsets, axis=1) > _OFF * width))

        return Contender(
            f"{len(points):,} rows", lambda: jg.mode_shift(points, kernel=kernel).points, error
        )

    contenders = [contender(3000 * scale), contender(30_000 * scale)]
    accuracy = "share of points off the exact end by 0.01 bandwidths"
    return Case(f"Default {kernel} shift in {columns} columns", accuracy, contenders)


def flat(bandwidth: float, scale: float) -> Case:
    from sklearn.cluster import MeanShift

    points, tol = mixture(20_003 * scale, 2), SMOOTH_TOL * bandwidth
    run = partial(jg.mode_shift, points, kernel="flat", bandwidth=bandwidth, tol=tol)
    seeds = points[:400]
    peer = MeanShift(bandwidth=bandwidth, seeds=seeds)  # With n_jobs=-1 it is slower.
    tree, wide = cKDTree(points), points.astype(np.float64)

    def step(block: np.ndarray) -> np.ndarray:
        return np.array(
            [wide[rows].mean(axis=0) for rows in tree.query_ball_point(block, bandwidth)]
        )

    contenders = [
        Contender("jaxgrad", lambda: run().points, checker(points, step, tol)),
        Contender("MeanShift", lambda: peer.fit(points), None, 50, len(seeds) / len(points)),
    ]
    return Case(f"Flat shift, {len(points):,} × 2, bandwidth {bandwidth}", ACCURACY, contenders)


def leiden(points: np.ndarray) -> np.ndarray:
    """Return igraph's communities, by modularity, on faiss's exact graph of 15 neighbours."""
    import faiss
    import igraph

    neighbours = faiss.knn(points, points, 16)[1][:, 1:]
    edges = np.column_stack([np.arange(len(points)).repeat(15), neighbours.ravel()])
    graph = igraph.Graph(len(points), edges).simplify()
    return np.array(graph.community_leiden("modularity").membership)


def clustering_case(title: str, points: np.ndarray) -> Case:
    contenders = [Contender("jaxgrad", lambda: jg.ModeShift().fit(points))]
    if points.shape[1] <= 5 and find_spec("fast_hdbscan"):

        def hdbscan() -> Any:
            from fast_hdbscan import HDBSCAN

            return HDBSCAN(min_cluster_size=15).fit(points)

        contenders.append(Contender("fast_hdbscan", hdbscan, target=2, compiles=True))
    if points.shape[1] > 5 and find_spec("faiss") and find_spec("igraph"):
        contenders.append(Contender("faiss, then Leiden", partial(leiden, points), target=2))
    return Case(f"Clustering {title}, {len(points):,} × {points.shape[1]}", "", contenders)


def clustering(rows: int, columns: int, scale: float) -> Case:
    return clustering_case("twelve Gaussians", mixture(rows * scale, columns))


def one_blob(scale: float) -> Case:
    shape = max(int(100_003 * scale), 3 * K), 30
    return clustering_case("one Gaussian", np.random.default_rng(0).standard_normal(shape, "f"))


def photograph(scale: float) -> Case:
    from sklearn.datasets import load_sample_image

    side = max(int(400 * scale**0.5), 16)
    image = load_sample_image("china.jpg")[:side, :side] / np.float32(255)
    # The five features that quickshift is given: colour, row and column.
    pixels = np.dstack([100 * image, *np.indices((side, side))]).reshape(-1, 5).astype("f")
    contenders = [Contender("jaxgrad", lambda: jg.ModeShift().fit(pixels))]
    if find_spec("skimage"):
        from skimage.segmentation import quickshift

        contenders.append(
            Contender("quickshift", lambda: quickshift(100 * image, convert2lab=False))
        )
    return Case(f"Segmenting a photograph of {len(pixels):,} pixels", "", contenders)


def warping(scale: float) -> Case:
    rng = np.random.default_rng(0)
    series = rng.normal(size=(max(int(1000 * scale), 2), 128, 1)).cumsum(axis=1)
    truth = [alignment(series[0], other)[0] for other in series[:2]]
    density = density_of(jg.metrics.DTW(), series, series.dtype, jax.devices()[:1])

    def ours() -> np.ndarray:
        return density.index_of(series).each(lambda _, distances: (distances,), series)[0]

    def error(distances: np.ndarray) -> float:
        return float(np.abs(distances[0, :2] - truth).max())

    contenders = [Contender("jaxgrad", ours, error)]
    if find_spec("tslearn"):
        from tslearn.metrics import cdist_dtw

        # Among one set of series it measures each pair once, where jaxgrad does twice.
        some = series[:300]
        share = len(some) * (len(some) - 1) / (len(series) * (len(series) - 1))
        peer = partial(cdist_dtw, some, n_jobs=-1)
        contenders.append(Contender("tslearn", peer, error, 2, share, compiles=True))
    return Case(f"DTW distances among {len(series):,} float64 series of 128", "error", contenders)


CASES = {
    "knn": partial(knn, 20_003, 3, 100, None),
    "knn-2": partial(knn, 100_003, 2, None, 3),
    "knn-3": partial(knn, 100_003, 3, None, 3),
    "knn-5": partial(knn, 20_003, 5, None, 2),
    "knn-8": partial(knn, 20_003, 8, None, 2),
    "knn-32": partial(knn, 20_003, 32, None, 2),
    "knn-128": partial(knn, 10_003, 128, None, 2),
    "gaussian": partial(gaussian, 0.5),
    **{
        f"{kernel}-{columns}": partial(growth, kernel, columns)
        for kernel in ("gaussian", "sigmoid")
        for columns in (2, 3)
    },
    "flat": partial(flat, 1.0),
    "clustering": partial(clustering, 100_003, 2),
    "clustering-5": partial(clustering, 100_003, 5),
    "clustering-40": partial(clustering, 25_003, 40),
    "clustering-blob": one_blob,
    "photograph": photograph,
    "dtw": warping,
}
