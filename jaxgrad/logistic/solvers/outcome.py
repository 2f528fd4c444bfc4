"""How a solver runs the stepper, what it tells the estimator on the way, and what it hands back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Point, Run, Stepper
from jaxgrad.reporting import progress_bar

# Told of the steps taken and the summed loss, for a progress bar.
OnProgress = Callable[[int, float], None] | None


class Outcome(NamedTuple):
    """The end of a fit."""

    x: np.ndarray
    losses: np.ndarray  # Summed, at the start and after each step or epoch.
    status: Status
    # The status is `DIVERGED` because the classes are separable, and not from an overflow.
    separated: bool = False


def drive(
    loop: Callable[..., tuple[Run, Any]],
    stepper: Stepper,
    origin: np.ndarray | Run,
    max_steps: int,
    report: OnProgress = None,
) -> tuple[Run, np.ndarray]:
    """Run in one of the stepper's loops. Return the run, and the loss at each new point."""

    def tell(run: Run) -> None:
        if report:
            report(int(run.steps), float(_loss(run.point)))

    return loop(stepper, origin, max_steps, _loss, tell)


@contextlib.contextmanager
def reporter(shown: bool, unit: str, total_weight: float) -> Iterator[OnProgress]:
    """Yield a report that moves a progress bar, or None, which costs a solver nothing."""
    with progress_bar(shown, None, unit) as move:
        yield (
            (lambda steps, loss: move(steps, log_likelihood=-loss / total_weight))
            if shown
            else None
        )


def _loss(point: Point) -> Array:
    return point.evaluation.aux
