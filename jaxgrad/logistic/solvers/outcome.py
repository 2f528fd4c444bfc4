"""What a solver hands back to the estimator, and tells it on the way."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgrad.reporting import progress_bar

# Told of the steps taken and the summed loss, for a progress bar.
OnProgress = Callable[[int, float], None] | None


class Ending(enum.Enum):
    CONVERGED = enum.auto()
    MAX_STEPS = enum.auto()
    STALLED = enum.auto()
    SEPARATED = enum.auto()
    DIVERGED = enum.auto()
    NOT_FINITE = enum.auto()


class Outcome(NamedTuple):
    x: Any
    losses: np.ndarray  # Summed, at the start and after each step or epoch.
    ending: Ending


@contextlib.contextmanager
def reporter(shown: bool, unit: str, total_weight: float) -> Iterator[OnProgress]:
    """Yield a report that moves a progress bar, or None, which costs a solver nothing."""
    with progress_bar(shown, None, unit) as move:
        yield (
            (lambda steps, loss: move(steps, log_likelihood=-loss / total_weight))
            if shown
            else None
        )
