"""Pose a family's problems in random units, solve them, and judge each verdict with SciPy.

Half of the problems have each parameter in a unit from 1e-6 to 1e6. All have the value, or each
equation, times such a factor, and a quarter of those for `minimize` have a constant added.

A run is *solved* if its value in float64 is within 1% of a local minimum's, or half a nat for a
likelihood. To that is added what rounding `x` by four last digits would do, and sixteen last digits
of any constant. A root is solved if each unknown is within 1%. The solution is the one that SciPy
reaches from the truth, or else one that it finds to be strict at the run's own `x`.
"""

import functools
import operator
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array

import jaxgrad as jg
from bench.convergence.families import Draw, Family

_SHARE = 0.01


class Posed(NamedTuple):
    """A draw as a solver sees it: `factor * function(x / units) + offset`."""

    draw: Draw
    units: np.ndarray
    factor: np.ndarray
    offset: float


class Verdicts(NamedTuple):
    """An entry for each run."""

    status: np.ndarray
    solved: np.ndarray
    condition: np.ndarray  # Of the Hessian at the solution, scaled to a unit diagonal.
    evaluations: np.ndarray

    @property
    def false_claims(self) -> np.ndarray:
        return (self.status == jg.Status.CONVERGED) & ~self.solved

    @property
    def false_failures(self) -> np.ndarray:
        return (self.status != jg.Status.CONVERGED) & self.solved


class Trial:
    """So many problems of one family. Their numbers are exact in float32."""

    def __init__(self, family: Family, count: int, seed: int) -> None:
        self.family, rng = family, np.random.default_rng(seed)
        self.problems = [self._pose(rng) for _ in range(count)]
        self._residuals = jax.jit(family.function)
        self._jacobian = jax.jit(jax.jacfwd(family.function))
        self._value_and_grad = jax.jit(jax.value_and_grad(self._loss))
        self._hessian = jax.jit(jax.hessian(self._loss))

    @property
    def solvers(self) -> list[str]:
        others = {"fit": ["least_squares"], "loss": []}
        return (
            ["find_root"] if self.family.kind == "root" else ["minimize", *others[self.family.kind]]
        )

    def solve(self, solver: str, posed: Posed, **options: Any) -> jg.Result:
        """Run one problem, in the precision of its arrays."""

        def fun(x: Array) -> Array:
            z, data = x / posed.units, posed.draw.data
            if solver == "minimize":
                return posed.factor * (self._loss(z, data) + posed.offset)
            return posed.factor * self.family.function(z, data)

        lower = self.family.lower
        lower = None if lower is None else posed.units * np.float32(lower)
        return getattr(jg, solver)(fun, posed.draw.start * posed.units, lower=lower, **options)

    def run(self, solver: str, dtype: str, *, batched: bool = True, **options: Any) -> Verdicts:
        """Solve all the problems, under `vmap` or by plain calls, and judge the results."""
        batch = jax.tree.map(lambda *leaves: np.array(leaves, dtype), *self.problems)

        def solve(posed: Posed) -> tuple[Any, Any, Any]:
            result = self.solve(solver, posed, **options)
            return result.x, result.status, result.evaluations

        with jax.enable_x64(dtype == "float64"), warnings.catch_warnings():
            warnings.simplefilter("ignore", jg.ConvergenceWarning)
            if batched:
                x, status, evaluations = map(np.array, jax.jit(jax.vmap(solve))(batch))
            else:
                each = map(operator.itemgetter, range(len(self.problems)))
                runs = [solve(jax.tree.map(pick, batch)) for pick in each]
                x, status, evaluations = map(np.array, zip(*runs, strict=True))
        eps = float(np.finfo(dtype).eps)
        with jax.enable_x64(True), np.errstate(all="ignore"):
            ends = x.astype(float) / batch.units
            solved = [
                self._is_solved(index, z, eps, solver == "minimize") for index, z in enumerate(ends)
            ]
            conditions = [self._solution(index)[1] for index in range(len(ends))]
        return Verdicts(status, np.array(solved), np.array(conditions), evaluations)

    def _pose(self, rng: np.random.Generator) -> Posed:
        draw = self.family.draw(rng)
        size = len(draw.truth)
        units = 10 ** (rng.uniform(-6, 6, size) * rng.integers(2))
        factor = 10 ** rng.uniform(-6, 6, size if self.family.kind == "root" else None)
        offset = 10 ** rng.uniform(0, 4) * (rng.random() < 0.25)
        posed = Posed(draw, units, factor, offset)
        return jax.tree.map(lambda leaf: np.float32(leaf).astype(float), posed)

    def _loss(self, z: Array, data: Any) -> Array:
        output = self.family.function(z, data)
        return output if self.family.kind == "loss" else jnp.square(output).sum()

    @functools.cache  # noqa: B019
    def _solution(self, index: int) -> tuple[np.ndarray, float]:
        """Return the solution near the truth, and its scaled condition number."""
        truth, _, data = self.problems[index].draw
        z = self._polished(truth, data)
        return z, self._condition(z, data)

    def _condition(self, z: np.ndarray, data: Any) -> float:
        if self.family.kind == "root":
            terms = np.asarray(self._jacobian(z, data)) * z
            matrix = terms / np.abs(terms).sum(axis=1, keepdims=True)
            return np.linalg.cond(matrix) if np.isfinite(matrix).all() else np.inf
        hessian, grad = np.asarray(self._hessian(z, data)), self._value_and_grad(z, data)[1]
        free = (z > self._lower(z)) | (np.asarray(grad) <= 0)
        hessian = hessian[np.ix_(free, free)]
        hessian = hessian / np.sqrt(np.outer(np.diag(hessian), np.diag(hessian)))
        if not np.isfinite(hessian).all() or (np.diag(hessian) < 0).any():
            return np.inf
        values = np.linalg.eigvalsh(hessian)
        return values[-1] / values[0] if values[0] > 0 else np.inf

    def _lower(self, z: np.ndarray) -> np.ndarray:
        return (
            np.full_like(z, -np.inf) if self.family.lower is None else np.float32(self.family.lower)
        )

    def _polished(self, z: np.ndarray, data: Any) -> np.ndarray:
        lower = self._lower(z)
        if self.family.kind != "loss":
            rows = np.abs(self._jacobian(z, data)) @ np.abs(z) if self.family.kind == "root" else 1
            return scipy.optimize.least_squares(
                lambda z: np.asarray(self._residuals(z, data)) / rows,
                np.maximum(z, lower),
                lambda z: (np.asarray(self._jacobian(z, data)).T / rows).T,
                (lower, np.inf),
                "lm" if self.family.lower is None else "dogbox",
                *[1e-15] * 3,
                x_scale="jac",
                max_nfev=300,
            ).x
        scale = np.abs(np.diag(self._hessian(z, data))).clip(1e-300) ** -0.5

        def scaled(u: np.ndarray) -> tuple[float, np.ndarray]:
            value, grad = self._value_and_grad(u * scale, data)
            return float(value), np.asarray(grad) * scale

        how: dict[str, Any] = {"method": "SLSQP", "bounds": [(low, None) for low in lower / scale]}
        if self.family.lower is None:
            how = {
                "method": "trust-exact",
                "hess": lambda u: (
                    np.outer(scale, scale) * np.asarray(self._hessian(u * scale, data))
                ),
            }
        return scipy.optimize.minimize(scaled, z / scale, jac=True, tol=1e-10, **how).x * scale

    def _is_solved(self, index: int, z: np.ndarray, eps: float, has_offset: bool) -> bool:
        data, unseen = self.problems[index].draw.data, 16 * eps * self.problems[index].offset
        is_near = functools.partial(
            self._is_near, z, data=data, eps=eps, unseen=unseen * has_offset
        )
        if is_near(self._solution(index)[0]):
            return True
        # Any other solution is one only if it is strict, and SciPy goes no further from it.
        if not self._condition(z, data) < 1e12:
            return False
        other = self._polished(z, data)
        stays = np.abs(other - z).max() <= 0.1 * np.abs(z).max()
        if self.family.kind == "root":
            terms = np.abs(self._jacobian(other, data)) @ np.abs(other)
            stays &= (np.abs(self._residuals(other, data)) <= 1e-12 * terms).all()
        return bool(stays and is_near(other))

    def _is_near(
        self, z: np.ndarray, best: np.ndarray, data: Any, eps: float, unseen: float
    ) -> bool:
        if self.family.kind == "root":
            return bool((np.abs(z - best) <= _SHARE * np.abs(best)).all())
        value, least = (float(self._value_and_grad(each, data)[0]) for each in (z, best))
        rounding = np.abs(np.diag(self._hessian(best, data))) @ np.square(4 * eps * best)
        # A likelihood's size says nothing, so it is held to half a nat. A fit with no noise has
        # no value to take a share of, and is held to the digits of its parameters.
        allowed = 0.5 if self.family.kind == "loss" else _SHARE * least
        is_exact = np.abs(z - best) <= eps**0.5 * (np.abs(best) + (best == 0))
        return bool(value - least <= allowed + rounding + unseen or is_exact.all())
