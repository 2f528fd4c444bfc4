"""`python -m bench.hock_schittkowski`: the constrained problems of Hock and Schittkowski.

They come from the sif2jax package (`pip install sif2jax`). A run is solved if it violates no
constraint by 1e-6, and its value is at most the listed one, to 1e-5 of that or of 1. A claim is
false if the point is infeasible, or if no multipliers of the right signs balance its gradient.
"""

import argparse
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgrad as jg

# Those whose listed value no solver is known to reach from the listed start.
_SKIPPED = "20 21MOD 33 34 35MOD 55 87 88 89 101 102 103 108"
_FEASIBLE = 1e-6


class Problem:
    """One problem, with its constraints in one vector: equalities first, and the rest >= 0."""

    def __init__(self, source: Any) -> None:
        self.source, self.x0 = source, np.array(source.y0, float)
        ends = source.bounds or (-np.inf, np.inf)
        self.lower, self.upper = (np.broadcast_to(each, self.x0.shape) for each in ends)
        equalities = sum(map(np.size, jax.tree.leaves(source.constraint(source.y0)[0])))
        self.is_equality = np.arange(len(self.constrained(source.y0))) < equalities

    def value(self, x: jax.Array) -> jax.Array:
        return self.source.objective(x, self.source.args)

    def constrained(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(self.source.constraint(x)))])

    def by_jaxgrad(self) -> tuple[np.ndarray, bool, int]:
        constraint = jg.Constraint(self.constrained, 0, np.where(self.is_equality, 0, np.inf))
        result = jg.minimize(
            self.value, self.x0, lower=self.lower, upper=self.upper, constraints=constraint
        )
        return np.asarray(result.x), bool(result.converged), int(result.evaluations)

    def by_slsqp(self) -> tuple[np.ndarray, bool, int]:
        constraint = scipy.optimize.NonlinearConstraint(
            jax.jit(self.constrained),
            0,
            np.where(self.is_equality, 0, np.inf),
            jax.jit(jax.jacfwd(self.constrained)),
        )
        both = jax.jit(jax.value_and_grad(self.value))
        result = scipy.optimize.minimize(
            lambda x: tuple(map(np.array, both(x))),
            self.x0,
            method="SLSQP",
            jac=True,
            bounds=scipy.optimize.Bounds(self.lower, self.upper),
            constraints=constraint,
            options={"maxiter": 1000, "ftol": 1e-10},
        )
        return result.x, result.success, result.nfev

    def judge(self, x: np.ndarray) -> tuple[bool, bool]:
        """Return whether `x` solves it, and whether it is a KKT point."""

        def measure(x: jax.Array) -> Any:
            value, grad = jax.value_and_grad(self.value)(x)
            return value, grad, self.constrained(x), jax.jacfwd(self.constrained)(x)

        value, grad, c, jacobian = jax.device_get(jax.jit(measure)(x))
        if not np.where(self.is_equality, abs(c), -c).max() < _FEASIBLE:
            return False, False
        listed, scale = float(self.source.expected_objective_value), 1 + abs(x)
        near, axes = _FEASIBLE * scale, np.eye(len(x))
        normals = np.vstack(
            [
                jacobian[c <= abs(jacobian) @ near],
                -jacobian[self.is_equality],
                axes[x <= self.lower + near],
                -axes[x >= self.upper - near],
                np.zeros(len(x)),
            ]
        )
        left = scipy.optimize.nnls((normals * scale).T, grad * scale, maxiter=10_000)[1]
        is_stationary = left <= 1e-4 * max(1, np.linalg.norm(grad * scale))
        return bool(value <= listed + 1e-5 * max(1, abs(listed))), bool(is_stationary)


def problems() -> dict[str, Problem]:
    import sif2jax

    found = {}
    for source in sif2jax.constrained_minimisation_problems:
        name = source.name
        is_ours = name.startswith("HS") and name[2:] not in _SKIPPED.split()
        if is_ours and source.expected_objective_value is not None:
            found[name] = Problem(source)
    return found


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m bench.hock_schittkowski", description=__doc__
    ).parse_args()
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)
    every = problems()
    print(f"| of {len(every)} | solved | not claimed | claimed falsely | median evaluations |")
    print("|" + "---|" * 5)
    for solver, solve in ("jaxgrad", Problem.by_jaxgrad), ("SciPy SLSQP", Problem.by_slsqp):
        rows = []
        for problem in every.values():
            x, claims, evaluations = solve(problem)
            rows.append((*problem.judge(x), claims, evaluations))
        solved, stationary, claims, counts = map(np.array, zip(*rows, strict=True))
        names = np.array([*every])
        listed = (
            " ".join([str(each.sum()), *names[each]])
            for each in (solved & ~claims, claims & ~stationary)
        )
        print(f"| {solver} | {solved.sum()} | {' | '.join(listed)} | {np.median(counts):.0f} |")


if __name__ == "__main__":
    main()
