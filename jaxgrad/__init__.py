"""Gradient ascent and descent with JAX: optimisers, logistic regression and mode shift."""

from jaxgrad.modes import Shift, mode_shift
from jaxgrad.reporting import ConvergenceWarning

__all__ = [
    "ConvergenceWarning",
    "Shift",
    "mode_shift",
]
