"""What a run tells its user: the convergence warning and the progress bar."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PACKAGE = os.path.dirname(__file__) + os.sep


class ConvergenceWarning(UserWarning):
    """A run ended without reaching its answer. The message says what to try."""


def warn_unconverged(message: str) -> None:
    """Warn that a run did not converge."""
    warn(message, ConvergenceWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the line of the user's program that called jaxgrad."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def progress_bar(shown: bool, total: int | None, unit: str) -> Iterator[Callable[..., None]]:
    """Yield `report(done, **figures)`, which moves a bar, or does nothing unless `shown`."""
    if not shown:
        yield lambda done, **figures: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=unit) as bar:

        def report(done: int, **figures: float) -> None:
            bar.set_postfix(figures, refresh=False)
            bar.update(done - bar.n)

        yield report
