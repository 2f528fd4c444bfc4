"""Global minima of rugged functions beside SciPy: `python -m bench landscapes`.

A contender's time is for ten seeds, and its error is how many of them missed the minimum, 0. Each
function is written on an array namespace, so that SciPy gets it in NumPy.
"""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxgrad as jg
from bench.timing import Case, Contender

Landscape = Callable[[Any, ModuleType], Any]

SIZE, STARTS, GENERATIONS = 10, 64, 15
_SEEDS, _FOUND = 10, 1e-4


def rastrigin(x: Any, xp: ModuleType) -> Any:
    return (x**2 + 10 - 10 * xp.cos(2 * np.pi * x)).sum()


def ackley(x: Any, xp: ModuleType) -> Any:
    funnel = 20 * xp.exp(-0.2 * xp.sqrt((x**2).mean()))
    return 20 + np.e - funnel - xp.exp(xp.cos(2 * np.pi * x).mean())


def schwefel(x: Any, xp: ModuleType) -> Any:
    return (418.9828872724338 - x * xp.sin(xp.sqrt(abs(x)))).sum()


def griewank(x: Any, xp: ModuleType) -> Any:
    return 1 + (x**2).sum() / 4000 - xp.cos(x / np.sqrt(np.arange(1, len(x) + 1))).prod()


def levy(x: Any, xp: ModuleType) -> Any:
    w = 1 + (x - 1) / 4
    middle = ((w[:-1] - 1) ** 2 * (1 + 10 * xp.sin(np.pi * w[:-1] + 1) ** 2)).sum()
    last = (w[-1] - 1) ** 2 * (1 + xp.sin(2 * np.pi * w[-1]) ** 2)
    return xp.sin(np.pi * w[0]) ** 2 + middle + last


def moved(landscape: Landscape, reach: float) -> Landscape:
    """Return it shifted by up to half of `reach`, and rotated."""
    rng = np.random.default_rng(0)
    centre = rng.uniform(-reach / 2, reach / 2, SIZE)
    rotation = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
    return lambda x, xp: landscape(((x - centre) * rotation).sum(axis=1), xp)


# Each with the half-width of its usual box, and the least lead over the peers that is aimed at.
LANDSCAPES: dict[str, tuple[Landscape, float, float | None]] = {
    "rastrigin": (rastrigin, 5.12, 1),
    "ackley": (ackley, 32.768, 1),
    "schwefel": (schwefel, 500, 1),
    "rotated-rastrigin": (moved(rastrigin, 5.12), 5.12, None),
    "rotated-ackley": (moved(ackley, 32.768), 32.768, None),
    "griewank": (griewank, 600, None),
    "levy": (levy, 10, None),
}


def search(name: str, seed: int) -> jg.Result:
    """Return the best result. That of Ackley's cone has often stalled, which warns."""
    landscape, reach, _ = LANDSCAPES[name]
    box = {"lower": np.full(SIZE, -reach), "upper": reach}
    with warnings.catch_warnings(action="ignore", category=jg.ConvergenceWarning):
        return jg.multistart(
            jg.minimize,
            lambda x: landscape(x, jnp),
            STARTS,
            generations=GENERATIONS,
            seed=seed,
            **box,
        )[0]


def _case(name: str, scale: float) -> Case:
    landscape, reach, target = LANDSCAPES[name]
    seeds = range(max(round(_SEEDS * scale), 1))

    def missed(values: list[float]) -> float:
        return sum(value > _FOUND for value in values)

    def peer(solver: Callable[..., Any]) -> Contender:
        bounds = [(-reach, reach)] * SIZE
        solve = functools.partial(solver, lambda x: landscape(x, np), bounds)
        label = f"SciPy {solver.__name__}"
        return Contender(label, lambda: [solve(seed=seed).fun for seed in seeds], missed, target)

    ours = Contender("jaxgrad", lambda: [search(name, seed).value for seed in seeds], missed)
    peers = [peer(optimize.dual_annealing), peer(optimize.differential_evolution)]
    return Case(f"{name}, {SIZE}-D, {len(seeds)} seeds", "seeds that missed", [ours, *peers])


CASES = {name: functools.partial(_case, name) for name in LANDSCAPES}
