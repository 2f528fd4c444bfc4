"""Get past cells so large, such as a fill value of 1e37, that a line search cannot.

Such a row makes up all of its column's curvature until its margin is in the hundreds. Newton's step
adds 1 to that margin, and from about 70 on, what it gains is lost in the rounding of the rest.
"""

import numpy as np

from jaxgrad.logistic.certificate import Certificate
from jaxgrad.logistic.goal import Goal
from jaxgrad.logistic.likelihood import diagonal_terms
from jaxgrad.logistic.objective import PenalisedLoss, Penalty, evaluate, level, noise
from jaxgrad.logistic.passes import Design


def pull(goal: Goal, proof: Certificate) -> bool:
    """Whether the proof leaves more gradient than all the rows could make with usual cells."""
    return bool((np.abs(proof.left) > goal.weight * goal.sizes).any())


def step_past(design: Design, penalty: Penalty, goal: Goal, x: np.ndarray) -> np.ndarray | None:
    """Move only the coefficients of such columns, while their curvature fades. None if none did."""
    objective = PenalisedLoss(design.in_float64(), penalty.l2, diagonal_terms)
    here, usual, passed = evaluate(objective, x), goal.weight * goal.sizes, None
    fading = np.True_
    with np.errstate(all="ignore"):
        while (wild := fading & (here.curvature.diagonal.ravel() > usual * goal.sizes)).any():
            diagonal = here.curvature.diagonal.ravel()
            slope = here.grad + penalty.lasso_slope(x)
            # The slope falls as e to the minus margin, so this many steps leave it a usual one.
            steps = np.maximum(np.log(np.abs(slope) / usual) / wild.sum(), 1)
            step = np.where(wild, -steps * slope / diagonal, 0)
            x = x + level(step, len(here.curvature.edge), penalty.l1)
            ceiling, here = here.value * (1 + noise(objective.design)), evaluate(objective, x)
            if not here.value <= ceiling:
                break
            fading = wild & (here.curvature.diagonal.ravel() < diagonal / 2)
            passed = x if passed is not None or fading.any() else None
    return passed
