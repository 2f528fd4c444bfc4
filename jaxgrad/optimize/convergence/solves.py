"""What the linear solves of a matrix-free method add to the convergence test.

The test's few products with JᵀJ cannot resolve the weak directions of a large system, and the
method's own solves can. So a minimum stands only after a whole solve, and a root is no nearer than
Newton's step is long.
"""

import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace
from jaxgrad.optimize.convergence.passes import FAILED, LOOSE, NOISY, PASSED, PLATEAU, Scalar, Test
from jaxgrad.optimize.linalg import tolerance
from jaxgrad.optimize.stepper import Run


def tight(x: Array) -> float:
    """Return the error of a root that is always enough."""
    return tolerance(x) / 64


def loose(x: Array) -> float:
    """Return the error of a root that is enough where the function's noise allows no less."""
    return min(float(np.finfo(x.dtype).eps) ** (1 / 3), LOOSE)


def review(run: Run, test: Test, error: Scalar) -> tuple[Test, Scalar]:
    """Return the `test` of `run` and the `error` of its root, amended if it is matrix-free."""
    if (solves := getattr(run.method, "krylov", None)) is None:
        return test, error
    xp, norm = namespace(run.point.x), run.point.evaluation.curvature.norm
    has_passed = (test.outcome == PASSED) | (test.outcome == NOISY)
    outcome = xp.where(has_passed & (norm < xp.asarray(solves.solved_above)), FAILED, test.outcome)
    if error is not None:
        error = xp.maximum(error, xp.asarray(solves.root.distance))
        # Each further round would cost a solve, to gain digits that the function's noise hides.
        error = xp.where(error <= tight(norm), 0, error)
        outcome = xp.where((error <= loose(norm)) & (outcome != PLATEAU), NOISY, outcome)
    return test._replace(outcome=outcome), error
