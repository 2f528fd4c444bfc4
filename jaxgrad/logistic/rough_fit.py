"""A few of Newton's steps on a sample, to start the descent over all the rows from.

They are taken from the host: so few would not earn back the compilation of a loop of their own.
"""

import numpy as np

from jaxgrad.logistic.dense_model import DenseModel, newton_step
from jaxgrad.logistic.objective import PenalisedLoss, evaluate

# The shares of a step to try in turn. Only a long tail makes the first one fail, and then by far.
_LENGTHS = 0.25 ** np.arange(12)


def rough_fit(
    objective: PenalisedLoss, model: DenseModel, x: np.ndarray, steps: int, enough: float
) -> tuple[np.ndarray, np.ndarray]:
    """Step until no more than `enough` is promised. Return the point, and the Hessian there."""
    here, penalty = evaluate(objective, x), model.penalty
    for _ in range(steps):
        step, promise = newton_step(model, here.curvature, x, here.grad)
        if not promise > enough:
            break
        trials = ((at, evaluate(objective, at)) for at in (x + each * step for each in _LENGTHS))
        ceiling = here.value + penalty.lasso(x)
        lower = next((at for at in trials if at[1].value + penalty.lasso(at[0]) < ceiling), None)
        if lower is None:
            break
        x, here = lower
    return x, here.curvature
