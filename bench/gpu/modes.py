"""Whole mode shifts on a GPU, beside PyTorch and KeOps loops that also retire settled points."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np

import jaxgrad as jg
from bench.baselines.modes import gaussian_step, knn_step
from bench.modes import ACCURACY, KNN_TOL, SMOOTH_TOL, K, checker, looped, mixture, on_share
from bench.timing import Case, Contender

# Distances that PyTorch holds at once, and that make one sweep over its share of the points.
_TORCH_BLOCK, _TORCH_PAIRS = 1 << 29, 4e9
# Distances in one sweep over the NumPy baseline's share.
_NUMPY_PAIRS = 2e7
# Enough to give every thread of an H100 a point.
_KEOPS_POINTS = 132 * 2048


def torch_knn(points: Any, reference: Any) -> Any:
    import torch

    def step(block: Any) -> Any:
        nearest = torch.cdist(block, reference).topk(K, largest=False, sorted=False).indices
        return reference[nearest.sort().values].mean(dim=1)

    return torch.cat([step(block) for block in points.split(_TORCH_BLOCK // len(reference))])


def torch_gaussian(bandwidth: float, points: Any, reference: Any) -> Any:
    import torch

    scaled = reference / bandwidth**2
    bias = -(reference * scaled).sum(dim=1) / 2
    blocks = points.split(_TORCH_BLOCK // len(reference))
    return torch.cat([torch.addmm(bias, each, scaled.T).softmax(1) @ reference for each in blocks])


def keops_distances(points: Any, reference: Any) -> Any:
    from pykeops.torch import LazyTensor

    return LazyTensor(points[:, None]).sqdist(LazyTensor(reference[None]))


def keops_knn(points: Any, reference: Any) -> Any:
    nearest = keops_distances(points, reference).argKmin(K, dim=1)
    return reference[nearest.sort().values].mean(dim=1)


def keops_gaussian(bandwidth: float, points: Any, reference: Any) -> Any:
    import torch

    scale = 0.5**0.5 / bandwidth
    weights = (-keops_distances(points * scale, reference * scale)).exp()
    sums = weights @ torch.nn.functional.pad(reference, (0, 1), value=1)
    return sums[:, :-1] / sums[:, -1:]


def torch_loop(
    step: Callable[..., Any], rows: np.ndarray, tol: float, steps: int = 1000
) -> Callable[[Any], Any]:
    """Return a whole shift of the first so many rows, which are already on the device."""
    import torch

    reference = torch.from_numpy(rows).to("cuda" if torch.cuda.is_available() else "cpu")
    for count in (K, 1):  # KeOps compiles here, and once more for a single point.
        step(reference[:count], reference)

    def climb(some: np.ndarray) -> Any:
        points = reference[: len(some)].clone()
        moving = torch.arange(len(some), device=reference.device)
        for _ in range(steps):
            before = points[moving]
            points[moving] = means = step(before, reference)
            moving = moving[(means - before).norm(dim=1) > tol]
            if not len(moving):
                break
        return points[:1000].cpu()

    return climb


def case(title: str, points: np.ndarray, options: dict[str, Any]) -> Case:
    if "k" in options:
        numpy_step, torch_step, keops_step = partial(knn_step, k=K), torch_knn, keops_knn
    else:
        bandwidth = options["bandwidth"]
        numpy_step = partial(gaussian_step, bandwidth=bandwidth)
        torch_step, keops_step = (partial(f, bandwidth) for f in (torch_gaussian, keops_gaussian))
    tol, count, on_device = options["tol"], len(points), jax.device_put(points)
    error = checker(points, numpy_step(points.astype(np.float64)), tol)
    baseline = looped(numpy_step(points), tol)
    contenders = [
        Contender("jaxgrad", lambda: jg.mode_shift(on_device, **options).points, error),
        Contender(
            "jaxgrad, from and to NumPy", lambda: jg.mode_shift(points, **options).points, error
        ),
        on_share("NumPy baseline", baseline, points, _NUMPY_PAIRS / count, error),
    ]
    if find_spec("torch"):
        climb = torch_loop(torch_step, points, tol)
        contenders.append(on_share("PyTorch", climb, points, _TORCH_PAIRS / count, error, 5))
    # KeOps gives each point a thread, so a small share of the points would leave the card idle.
    if find_spec("torch") and find_spec("pykeops") and "k" in options:
        # Its KNN shift takes minutes. Time one step, and count every step as no dearer.
        some, climb = points[:_KEOPS_POINTS], torch_loop(keops_step, points, tol, steps=1)
        share = len(some) / int(jg.mode_shift(on_device, **options).steps.sum())
        contenders.append(Contender("KeOps, first step", lambda: climb(some), None, 2, share))
    elif find_spec("torch") and find_spec("pykeops"):
        climb = torch_loop(keops_step, points, tol)
        contenders.append(on_share("KeOps", climb, points, count, error, 1))
    return Case(title.format(f"{count:,} × {points.shape[1]}"), ACCURACY, contenders)


def knn(rows: int, columns: int, scale: float) -> Case:
    points = mixture(rows * scale, columns)
    return case(f"KNN shift, {{}}, k = {K}", points, {"k": K, "tol": KNN_TOL})


def gaussian(bandwidth: float, scale: float) -> Case:
    options = {"kernel": "gaussian", "bandwidth": bandwidth, "tol": SMOOTH_TOL * bandwidth}
    points = mixture(200_000 * scale, 3)
    return case(f"Gaussian shift, {{}}, bandwidth {bandwidth}", points, options)


CASES = {
    "shift-knn-3": partial(knn, 1_000_000, 3),
    "shift-knn-64": partial(knn, 200_000, 64),
    "shift-gaussian": partial(gaussian, 0.5),
    # So wide that no tile can be skipped: the worst case for a tree.
    "shift-gaussian-wide": partial(gaussian, 3.0),
}
