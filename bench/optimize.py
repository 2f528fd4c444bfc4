"""The optimiser beside Optax, Optimistix, SciPy and a NumPy baseline.

The first row is jaxgrad at its default settings, which go further than the peers are asked to.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad as jg
from bench import optimize_peers as peers
from bench.baselines import optimize as baseline
from bench.optimize_peers import Solver
from bench.timing import Case, Contender
from jaxgrad.runtime import backend

_ACCURACY = "largest gradient entry, 99th percentile"
_HAS_OPTIMISTIX = importlib.util.find_spec("optimistix") is not None
# For each precision: the gradient to reach, and the change that Optimistix stops at to reach it.
_TOLERANCES = {"float64": (1e-6, 1e-8), "float32": (1e-3, 1e-5)}


def rosenbrock(x: jax.Array) -> jax.Array:
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def populations(log_rates: jax.Array) -> jax.Array:
    """Integrate the Lotka-Volterra equations by 200 Runge-Kutta steps."""
    birth, hunt, death, feed = jnp.exp(log_rates)
    h = 0.02

    def slope(z: jax.Array) -> jax.Array:
        return z * jnp.stack([birth - hunt * z[1], feed * z[0] - death])

    def step(z: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        a = slope(z)
        b = slope(z + h / 2 * a)
        c = slope(z + h / 2 * b)
        return z + h / 6 * (a + 2 * b + 2 * c + slope(z + h * c)), z

    return jax.lax.scan(step, jnp.array([2.0, 1.0], log_rates.dtype), length=200)[1]


def population_misfit(log_rates: jax.Array, observed: jax.Array) -> jax.Array:
    return jnp.square(populations(log_rates) - observed).mean()


def roughness(x: jax.Array, signal: jax.Array, weights: jax.Array) -> jax.Array:
    """The objective of edge-preserving smoothing."""
    return (weights * (x - signal) ** 2).sum() + 20 * jnp.sqrt(1 + jnp.diff(x) ** 2).sum()


def peak_residuals(parameters: jax.Array, observed: jax.Array) -> jax.Array:
    height, centre, width, floor = parameters
    grid = jnp.linspace(-4, 4, len(observed), dtype=parameters.dtype)
    return height * jnp.exp(-0.5 * ((grid - centre) / width) ** 2) + floor - observed


class _Work:
    """A batch of starts and arguments for one function, and ways to enter solvers for it."""

    def __init__(self, fun: Callable[..., Any], *batch: np.ndarray, dtype: str = "float64") -> None:
        self.fun, self.dtype, self.size = fun, dtype, len(batch[0])
        self.batch = [each.astype(dtype) for each in batch]
        self.tol, self.change = _TOLERANCES[dtype]

    def compiled(self, name: str, solve: Solver, target: float | None = None) -> Contender:
        """Enter `solve` under `jit`, and under `vmap` if there is more than one start."""
        options = backend.tuning().loop_options or None
        solve = jax.jit(jax.vmap(solve) if self.size > 1 else solve, compiler_options=options)
        with jax.enable_x64(self.dtype == "float64"):
            batch = [jax.device_put(each if self.size > 1 else each[0]) for each in self.batch]
        return self.plain(name, lambda: solve(*batch), target)._replace(compiles=True)

    def on_host(
        self, name: str, solve: Solver, most: int, target: float | None = None
    ) -> Contender:
        """Enter a solver of batches, which is given `most` starts."""
        batch = [each[:most] for each in self.batch]
        return self.plain(name, lambda: solve(*batch), target)._replace(
            share=len(batch[0]) / self.size
        )

    def plain(self, name: str, run: Callable[[], Any], target: float | None = None) -> Contender:
        return Contender(name, jax.enable_x64(self.dtype == "float64")(run), self._error, target)

    def lbfgs_field(self, target: float) -> list[Contender]:
        def ours(tol: float | None) -> Solver:
            return lambda x0, *args: jg.minimize(self.fun, x0, args=args, tol=tol).x

        field = [
            self.compiled("jaxgrad", ours(None)),
            self.compiled(f"jaxgrad, tol={self.tol:g}", ours(self.tol)),
            self.compiled("Optax", peers.optax_lbfgs(self.fun, self.tol), target),
        ]
        if _HAS_OPTIMISTIX:
            solve = peers.optimistix_lbfgs(self.fun, self.change)
            field.append(self.compiled("Optimistix", solve, target))
        return field

    def scipy(self, most: int, target: float, value_and_grad: Any = None) -> Contender:
        solve = peers.scipy_lbfgs(value_and_grad or jax.jit(jax.value_and_grad(self.fun)), self.tol)
        return self.on_host("SciPy L-BFGS-B", peers.looped(solve), most, target)

    def numpy(self, most: int) -> Contender:
        def solve(starts: np.ndarray) -> np.ndarray:
            return baseline.lbfgs(baseline.rosenbrock, starts, self.tol, peers.MAX_STEPS)

        return self.on_host("NumPy baseline", solve, most)

    def _error(self, found: Any) -> float:
        found = np.atleast_2d(np.asarray(found, float))
        with jax.enable_x64(True):
            args = [each[: len(found)].astype(float) for each in self.batch[1:]]
            grads = np.asarray(jax.jit(jax.vmap(jax.grad(self.fun)))(found, *args))
        return float(np.quantile(np.nan_to_num(np.abs(grads), nan=1e30).max(axis=1), 0.99))


def _rosenbrock_starts(count: float, dtype: str) -> _Work:
    starts = np.random.default_rng(0).uniform(-2, 2, (max(round(count), 1), 10))
    return _Work(rosenbrock, starts, dtype=dtype)


def single(scale: float, dtype: str = "float64") -> Case:
    work = _rosenbrock_starts(1, dtype)
    field = [*work.lbfgs_field(1), work.scipy(1, 1, baseline.rosenbrock), work.numpy(1)]
    return Case(f"One 10-D Rosenbrock solve under jit, {dtype}", _ACCURACY, field)


def starts(scale: float, dtype: str = "float64") -> Case:
    work = _rosenbrock_starts(1000 * scale, dtype)
    field = [*work.lbfgs_field(1), work.scipy(100, 20, baseline.rosenbrock), work.numpy(work.size)]
    return Case(f"{work.size:,} vmapped starts, 10-D Rosenbrock, {dtype}", _ACCURACY, field)


def many_starts(scale: float) -> Case:
    work = _rosenbrock_starts(100_000 * scale, "float32")
    title = f"{work.size:,} vmapped L-BFGS solves, 10-D Rosenbrock, float32"
    return Case(title, _ACCURACY, [*work.lbfgs_field(2), work.numpy(5000)])


def costly(scale: float) -> Case:
    rng, count = np.random.default_rng(0), max(round(100 * scale), 2)
    truth = rng.normal(0, 0.2, (count, 4))
    observed = np.asarray(jax.vmap(populations)(truth)) + rng.normal(0, 0.1, (count, 200, 2))
    work = _Work(population_misfit, np.zeros_like(truth), observed)
    title = f"{count:,} vmapped fits of a differential equation, float64"
    return Case(title, _ACCURACY, [*work.lbfgs_field(3), work.scipy(count, 3)])


def large(scale: float) -> Case:
    rng, shape = np.random.default_rng(0), (1, max(round(100_003 * scale), 50))
    signal = rng.standard_t(2, shape).cumsum(axis=1) % 10 + rng.normal(size=shape)
    work = _Work(roughness, np.zeros(shape), signal, rng.lognormal(-1, 1, shape))
    title = f"Smoothing in {shape[1]:,} dimensions, float64"
    return Case(title, _ACCURACY, [*work.lbfgs_field(1), work.scipy(1, 1)])


def curves(scale: float, dtype: str = "float64") -> Case:
    rng, count = np.random.default_rng(0), max(round(1000 * scale), 2)
    truth = rng.uniform([1, -1, 0.5, -1], [5, 1, 1.5, 1], (count, 4))
    noise = rng.normal(0, 0.1, (count, 57))
    observed = np.asarray(jax.vmap(peak_residuals)(truth, noise))
    guesses = np.tile([2.0, 0.0, 1.0, 0.0], (count, 1))
    work = _Work(
        lambda *args: jnp.square(peak_residuals(*args)).sum(), guesses, observed, dtype=dtype
    )
    field = [
        work.compiled("jaxgrad", lambda x0, y: jg.least_squares(peak_residuals, x0, args=(y,)).x)
    ]
    if _HAS_OPTIMISTIX:
        field.append(
            work.compiled("Optimistix", peers.optimistix_lm(peak_residuals, work.change), 2)
        )
    field.append(work.on_host("SciPy", peers.looped(peers.scipy_lm(peak_residuals, 1e-12)), 100, 2))
    return Case(f"{count:,} vmapped curve fits by least_squares, {dtype}", _ACCURACY, field)


def plain_call(scale: float) -> Case:
    work = _rosenbrock_starts(1, "float64")
    x0, solve = work.batch[0][0], peers.scipy_lbfgs(jax.jit(jax.value_and_grad(rosenbrock)), 1e-6)

    def scipy_and_trace() -> np.ndarray:
        jax.make_jaxpr(lambda x: rosenbrock(x))(x0)
        return solve(x0)

    field = [
        work.plain("jaxgrad", lambda: jg.minimize(lambda x: rosenbrock(x), x0).x),
        work.plain("SciPy with a jitted gradient, and one trace", scipy_and_trace, 1),
    ]
    return Case("A repeated call with a new lambda and no outer jit, float64", _ACCURACY, field)


def first_call(scale: float) -> Case:
    work = _rosenbrock_starts(1, "float64")

    def cold(solve: Solver) -> Callable[[], Any]:
        return lambda: jax.clear_caches() or solve(work.batch[0][0])

    field = [
        work.plain("jaxgrad", cold(lambda x0: jg.minimize(rosenbrock, x0).x)),
        work.plain("jaxgrad, tol=1e-06", cold(lambda x0: jg.minimize(rosenbrock, x0, tol=1e-6).x)),
        work.plain("Optax", cold(jax.jit(peers.optax_lbfgs(rosenbrock, work.tol))), 1),
    ]
    return Case("A call with JAX's caches cleared, so with compilation, float64", _ACCURACY, field)


CASES = {
    "single": single,
    "single32": lambda scale: single(scale, "float32"),
    "starts": starts,
    "starts32": lambda scale: starts(scale, "float32"),
    "costly": costly,
    "large": large,
    "curves": curves,
    "curves32": lambda scale: curves(scale, "float32"),
    "plain": plain_call,
    "first": first_call,
}
GPU_CASES = {"solves": many_starts}
