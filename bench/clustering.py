"""`python -m bench.clustering`: how good the clusters are, by adjusted Rand index."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.cluster import DBSCAN, HDBSCAN, KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

import jaxgrad as jg
from bench import families, modes
from bench.timing import race

PEERS = {"euclidean": "HDBSCAN", "hamming": "k-modes", "mixed": "k-prototypes", "dtw": "tslearn"}


def score(truth: np.ndarray, labels: np.ndarray) -> float:
    """Rows whose true label is -1 are noise, and are not scored."""
    return adjusted_rand_score(truth[truth >= 0], labels[truth >= 0])


def print_scores(headings: list[str], rows: Iterable[tuple[str, list[float]]]) -> None:
    print("| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    seen = []
    for name, scores in rows:
        seen.append(scores)
        print(f"| {name} | " + " | ".join(f"{each:.2f}" for each in scores) + " |", flush=True)
    print("| mean | " + " | ".join(f"{each:.3f}" for each in np.mean(seen, axis=0)) + " |")


def peer_labels(metric: str, data: Any, count: int) -> np.ndarray:
    X = data["X"]
    if metric == "euclidean":
        return HDBSCAN(copy=True).fit_predict(X)
    if metric == "hamming":
        from kmodes.kmodes import KModes

        return KModes(count, random_state=0).fit_predict(X)
    if metric == "mixed":
        from kmodes.kprototypes import KPrototypes

        # It does not scale amounts itself, and does far worse on raw ones.
        scaled = np.where(data["categorical"], X, (X - X.mean(axis=0)) / X.std(axis=0))
        columns = np.flatnonzero(data["categorical"]).tolist()
        return KPrototypes(count, random_state=0).fit_predict(scaled, categorical=columns)
    from tslearn.clustering import TimeSeriesKMeans

    return TimeSeriesKMeans(count, metric="dtw", random_state=0).fit_predict(X)


def labelled_sets(folder: Path, names: list[str], metric: str) -> None:
    """Score `.npz` files of rows `X`, labels `y` and for "mixed" a mask `categorical`.

    Under "euclidean" both methods choose the number of clusters. Otherwise both are told it.
    """

    def scores(name: str) -> tuple[str, list[float]]:
        data = np.load(folder / f"{name}.npz")
        count = len(np.unique(data["y"][data["y"] >= 0]))
        model = jg.ModeShift(
            metric=jg.metrics.Mixed(data["categorical"]) if metric == "mixed" else metric,
            n_clusters=None if metric == "euclidean" else count,
        )
        labels = model.fit_predict(data["X"]), peer_labels(metric, data, count)
        return name, [score(data["y"], each) for each in labels]

    names = names or sorted(path.stem for path in folder.glob("*.npz"))
    print_scores(["set", "ModeShift", PEERS[metric]], map(scores, names))


def noisy_blobs(seeds: int = 3) -> None:
    """Score k-means and DBSCAN on six blobs in uniform noise, before and after a shift."""

    def trial(columns: int, noise: float, seed: int) -> list[float]:
        rng = np.random.default_rng(seed)
        truth = np.where(rng.random(2000) < noise, -1, rng.integers(6, size=2000))
        angles = truth * np.pi / 3
        X = rng.normal(size=(2000, columns))
        X[:, :2] += 4.5 * np.column_stack([np.cos(angles), np.sin(angles)])
        X[truth < 0] = rng.uniform(-12, 12, X[truth < 0].shape)
        # DBSCAN gets its best radius for each input, from multiples of the raw spacing.
        spacing = np.median(NearestNeighbors(n_neighbors=10).fit(X).kneighbors(X)[0][:, -1])
        radii = spacing * 2.0 ** np.arange(-2, 1.6, 0.5)
        inputs = X, jg.mode_shift(X, k=100).points
        means = [score(truth, KMeans(6, random_state=seed).fit_predict(each)) for each in inputs]
        return means + [
            max(score(truth, DBSCAN(radius, min_samples=10).fit_predict(each)) for radius in radii)
            for each in inputs
        ]

    headings = ["columns, noise", "k-means", "shifted first", "DBSCAN", "shifted first"]
    print_scores(
        headings,
        (
            (f"{d}, {noise:.0%}", np.mean([trial(d, noise, s) for s in range(seeds)], axis=0))
            for d in (2, 10)
            for noise in (0, 0.3)
        ),
    )


def generated(names: list[str], draws: int, seed: int) -> None:
    """Score generated families, beside HDBSCAN at two least sizes and Leiden on 15 neighbours."""

    def scores(X: np.ndarray, truth: np.ndarray) -> list[float]:
        peers = [HDBSCAN(size, copy=True).fit_predict(X) for size in (5, 15)]
        return [
            score(truth, each) for each in (jg.ModeShift().fit_predict(X), *peers, modes.leiden(X))
        ]

    print_scores(
        ["family", "ModeShift", "HDBSCAN, 5", "HDBSCAN, 15", "Leiden"],
        (
            (name, np.mean([scores(*each) for each in families.draws(name, draws, seed)], axis=0))
            for name in names or families.FAMILIES
        ),
    )


def timed_set(file: Path) -> None:
    """Time a fit of the rows `X` of one `.npz` file, beside the fastest peer."""
    race(modes.clustering_case(file.stem, np.load(file)["X"].astype(np.float32)))


def single_clusters() -> None:
    """Count the samples of one Gaussian or one uniform cube that `ModeShift()` splits."""
    rng = np.random.default_rng(12345)
    print("| rows | samples | Gaussians split | cubes split |\n|---|---|---|---|")
    for rows, repeats in [(100, 20), (300, 20), (1000, 10), (5000, 3), (20_000, 1), (100_000, 1)]:
        widths = (1, 2, 3, 5, 8, 20, 50, 200)[: 3 if rows > 20_000 else None]
        shapes = [(rows, columns) for columns in widths] * repeats
        split = [
            sum(jg.ModeShift().fit(draw(size=shape)).n_clusters_ > 1 for shape in shapes)
            for draw in (rng.normal, rng.uniform)
        ]
        print(f"| {rows:,} | {len(shapes)} of each | {split[0]} | {split[1]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.clustering", description=__doc__)
    jobs = parser.add_subparsers(required=True)
    sets = jobs.add_parser("sets", description=labelled_sets.__doc__)
    sets.add_argument("folder", type=Path)
    sets.add_argument(
        "names",
        nargs="*",
        help="files to score, without .npz (default: all, which must suit the metric)",
    )
    sets.add_argument("--metric", choices=PEERS, default="euclidean")
    sets.set_defaults(job=labelled_sets)
    jobs.add_parser("noise", description=noisy_blobs.__doc__).set_defaults(job=noisy_blobs)
    jobs.add_parser("single", description=single_clusters.__doc__).set_defaults(job=single_clusters)
    drawn = jobs.add_parser("families", description=generated.__doc__)
    drawn.add_argument("names", nargs="*", help="families to score (default: all)")
    drawn.add_argument("--draws", type=int, default=10)
    drawn.add_argument("--seed", type=int, default=100)
    drawn.set_defaults(job=generated)
    timed = jobs.add_parser("time", description=timed_set.__doc__)
    timed.add_argument("file", type=Path)
    timed.set_defaults(job=timed_set)
    options = vars(parser.parse_args())
    options.pop("job")(**options)


if __name__ == "__main__":
    main()
