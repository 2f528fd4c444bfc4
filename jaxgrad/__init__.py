"""Gradient ascent and descent with JAX: optimisers, logistic regression and mode shift."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxgrad import logistic, metrics
from jaxgrad.data.distributed import one_process
from jaxgrad.modes import Shift, mode_shift
from jaxgrad.optimize.api import find_root, least_squares, maximize, minimize
from jaxgrad.optimize.constraints import Constraint
from jaxgrad.optimize.multistart import multistart
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.status import Status
from jaxgrad.reporting import ConvergenceWarning

if TYPE_CHECKING:
    from jaxgrad import plot
    from jaxgrad.logistic.cv_estimator import LogisticRegressionCV
    from jaxgrad.logistic.estimator import LogisticRegression
    from jaxgrad.modes.estimator import ModeShift

__all__ = [
    "Constraint",
    "ConvergenceWarning",
    "LogisticRegression",
    "LogisticRegressionCV",
    "ModeShift",
    "Result",
    "Shift",
    "Status",
    "find_root",
    "least_squares",
    "logistic",
    "maximize",
    "metrics",
    "minimize",
    "mode_shift",
    "multistart",
    "one_process",
    "plot",
]

# The estimators need scikit-learn, which takes longer to import than JAX does.
_LAZY = {
    "LogisticRegression": "jaxgrad.logistic.estimator",
    "LogisticRegressionCV": "jaxgrad.logistic.cv_estimator",
    "ModeShift": "jaxgrad.modes.estimator",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("jaxgrad.plot")
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxgrad' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
