"""Gradient ascent and descent with JAX: optimisers, logistic regression and mode shift."""

from jaxgrad.reporting import ConvergenceWarning

__all__ = [
    "ConvergenceWarning",
]
