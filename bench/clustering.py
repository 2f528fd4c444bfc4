"""`python -m bench.clustering FOLDER`: score `ModeShift()` on labelled sets, beside scikit-learn.

Each `.npz` file holds rows `X` and labels `y`, where -1 is noise and is not scored.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score

import jaxgrad as jg


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.clustering", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="files to score, without .npz (default: all)")
    options = parser.parse_args()

    print("| set | ModeShift | HDBSCAN |\n|---|---|---|")
    scores = []
    for name in options.names or sorted(path.stem for path in options.folder.glob("*.npz")):
        data = np.load(options.folder / f"{name}.npz")
        X, y = data["X"], data["y"]
        labels = [model.fit_predict(X) for model in (jg.ModeShift(), HDBSCAN(copy=True))]
        scores.append([adjusted_rand_score(y[y >= 0], each[y >= 0]) for each in labels])
        print(f"| {name} | {scores[-1][0]:.2f} | {scores[-1][1]:.2f} |")
    print("| mean adjusted Rand index | {:.3f} | {:.3f} |".format(*np.mean(scores, axis=0)))


if __name__ == "__main__":
    main()
