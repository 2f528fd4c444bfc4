"""Large systems and fits beside SciPy: `python -m bench large_systems`.

Each problem is written once on an array namespace, so that SciPy gets it in NumPy. The error of a
root is its distance from the answer of Newton's method with a sparse or dense factorisation.
"""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import optimize, sparse

import jaxgrad as jg
from bench.timing import Case, Contender


class System(NamedTuple):
    """`fun(x, xp)` computes in the namespace `xp`. A fit has the `sparsity` of its Jacobian."""

    fun: Callable[[Any, ModuleType], Any]
    start: np.ndarray
    sparsity: Any = None


def _neighbours(u: Any, xp: ModuleType) -> tuple[Any, Any, Any, Any]:
    padded = xp.pad(u, 1)
    return padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]


def bratu(side: int, strength: float = 6.0) -> System:
    """Δu + λ exp(u) = 0 on the unit square, with u = 0 on its edge."""

    def fun(u: Any, xp: ModuleType) -> Any:
        return (sum(_neighbours(u, xp)) - 4 * u) * (side + 1) ** 2 + strength * xp.exp(u)

    return System(fun, np.zeros((side, side)))


def convection(side: int, speed: float = 100.0) -> System:
    """-Δu + c u (∂u/∂x + ∂u/∂y) = f by central differences: J is far from symmetric."""
    h = 1 / (side + 1)
    bump = np.sin(np.pi * h * np.arange(1, side + 1))
    source = 100 * np.outer(bump, bump**2)

    def fun(u: Any, xp: ModuleType) -> Any:
        north, south, west, east = _neighbours(u, xp)
        diffusion = (4 * u - north - south - west - east) / h**2
        return diffusion + speed * u * (south - north + east - west) / (2 * h) - source

    return System(fun, np.zeros((side, side)))


def broyden(size: int) -> System:
    """Broyden's tridiagonal system."""

    def fun(x: Any, xp: ModuleType) -> Any:
        padded = xp.pad(x, 1)
        return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1

    return System(fun, -np.ones(size))


def chandrasekhar(size: int, albedo: float = 0.99) -> System:
    """The H-equation of radiative transfer, an integral equation whose J is dense."""
    nodes = (np.arange(size) + 0.5) / size
    kernel = albedo / (2 * size) * nodes[:, None] / (nodes[:, None] + nodes)
    return System(lambda h, xp: h - 1 / (1 - xp.asarray(kernel, h.dtype) @ h), np.ones(size))


def _pattern(columns: np.ndarray, unknowns: int) -> sparse.csr_array:
    """Return the sparsity in which row i depends on `columns[i]`."""
    rows = np.repeat(np.arange(len(columns)), columns.shape[1])
    shape = len(columns), unknowns
    return sparse.csr_array((np.ones(columns.size), (rows, columns.ravel())), shape)


def bundle(cameras: int, points: int, views: int = 6) -> System:
    """Bundle adjustment: poses and points from noisy pixels, up to a similarity of the scene."""
    rng = np.random.default_rng(0)
    seen = np.repeat(np.arange(points), views)
    by = np.concatenate([rng.choice(cameras, views, replace=False) for _ in range(points)])

    def pixels(x: Any, xp: ModuleType) -> Any:
        poses, places = x[: 6 * cameras].reshape(-1, 6)[by], x[6 * cameras :].reshape(-1, 3)[seen]
        angle = xp.sqrt((poses[:, :3] ** 2).sum(axis=1, keepdims=True))
        axis, cos = poses[:, :3] / angle, xp.cos(angle)
        along = (axis * places).sum(axis=1, keepdims=True) * axis
        moved = cos * places + xp.sin(angle) * xp.cross(axis, places) + (1 - cos) * along
        moved = moved + poses[:, 3:]
        return (500 * moved[:, :2] / moved[:, 2:]).ravel()

    poses = rng.normal([0, 0, 0, 0, 0, 10], [0.4, 0.4, 0.4, 1, 1, 1], (cameras, 6))
    truth = np.concatenate([poses.ravel(), rng.normal(size=3 * points)])
    observed = rng.normal(pixels(truth, np), 0.5)
    columns = np.hstack([6 * by[:, None] + np.arange(6), 3 * seen[:, None] + np.arange(3)])
    columns[:, 6:] += 6 * cameras
    sparsity = _pattern(np.repeat(columns, 2, axis=0), len(truth))
    return System(lambda x, xp: pixels(x, xp) - observed, rng.normal(truth, 0.05), sparsity)


def decays(curves: int, times: int = 12) -> System:
    """Decays of sizes from 1e-3 to 1e3 and rates from 1e-4 to 1e4, with one relative floor."""
    rng = np.random.default_rng(0)
    sizes, rates = 10 ** rng.uniform([[-3], [-4]], [[3], [4]], (2, curves))
    at = np.linspace(0, 3, times)[:, None] / rates

    def model(x: Any, xp: ModuleType) -> Any:
        return (x[:curves] * xp.exp(-x[curves:-1] * at) / sizes + x[-1]).ravel()

    truth = np.concatenate([sizes, rates, [0.1]])
    observed = rng.normal(model(truth, np), 0.01)
    own = np.tile(np.arange(curves), times)
    sparsity = _pattern(np.stack([own, own + curves, 0 * own + 2 * curves], axis=1), len(truth))
    start = truth * rng.uniform(0.6, 1.5, len(truth))
    return System(lambda x, xp: model(x, xp) - observed, start, sparsity)


def _root_case(title: str, system: System, target: float | None = None) -> Case:
    fun, start = functools.partial(system.fun, xp=np), system.start

    def error(x: np.ndarray) -> float:
        return float(abs(fun(x)).max() / abs(fun(start)).max())

    def peer(goal: float) -> np.ndarray:
        try:
            return optimize.newton_krylov(
                fun, start, f_tol=goal * abs(fun(start)).max(), maxiter=500
            )
        except optimize.NoConvergence as failure:
            return failure.args[0]

    def contenders() -> Iterator[Contender]:
        ours = functools.partial(jg.find_root, lambda x: system.fun(x, jnp), start)
        yield Contender("jaxgrad", lambda: ours().x, error)
        level = 4 * error(ours().x)
        yield Contender("SciPy newton_krylov, as far", lambda: peer(level), error, target)
        yield Contender("SciPy newton_krylov, to 1e-6", lambda: peer(1e-6), error)

    return Case(title, "largest residual, over the start's", contenders())


def _fit_case(title: str, system: System, target: float | None = None) -> Case:
    fun = functools.partial(system.fun, xp=np)
    ours = functools.partial(jg.least_squares, lambda x: system.fun(x, jnp), system.start)
    least = functools.cache(lambda: np.square(fun(ours().x)).sum())

    def excess(x: np.ndarray) -> float:
        return float(np.square(fun(x)).sum() / least() - 1)

    def peer() -> np.ndarray:
        options = {"jac_sparsity": system.sparsity, "x_scale": "jac", "max_nfev": 200}
        return optimize.least_squares(fun, system.start, **options).x

    contenders = [
        Contender("jaxgrad", lambda: ours().x, excess),
        Contender("SciPy trf, given the sparsity", peer, excess, target),
    ]
    return Case(title, "sum of squares over jaxgrad's, less 1", contenders)


def _sized(size: int, scale: float, power: float = 1) -> int:
    return max(round(size * scale**power), 8)


def _grid(name: str, make: Callable[[int], System], side: int, target: float | None) -> Any:
    def case(scale: float) -> Case:
        length = _sized(side, scale, 0.5)
        return _root_case(f"{name} on {length} × {length}", make(length), target)

    return case


def _bundle(cameras: int, points: int, scale: float) -> Case:
    system = bundle(_sized(cameras, scale), _sized(points, scale))
    return _fit_case(f"Bundle adjustment, {len(system.start):,} parameters", system, 2)


CASES: dict[str, Callable[[float], Case]] = {
    "bratu": _grid("Bratu's equation", bratu, 100, 1),
    "bratu-500": _grid("Bratu's equation", bratu, 500, 1),
    "convection": _grid("Convection and diffusion", convection, 127, None),
    "broyden": lambda scale: _root_case("Broyden's system", broyden(_sized(100_003, scale))),
    "integral": lambda scale: _root_case("The H-equation", chandrasekhar(_sized(2003, scale))),
    "bundle": functools.partial(_bundle, 20, 460),
    "bundle-15000": functools.partial(_bundle, 100, 4800),
    "decays": lambda scale: _fit_case("Decays in raw units", decays(_sized(5003, scale))),
}
