"""Logistic regression: the likelihood, its solvers and the estimators."""

from jaxgrad.logistic.likelihood import log_likelihood

__all__ = ["log_likelihood"]
