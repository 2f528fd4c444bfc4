"""Each row's weight, from `sample_weight` and `class_weight`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgrad.data.validation import are_numbers, row_weights


def weigh(
    classes: np.ndarray, labels: Any, sample_weight: Any, class_weight: Any
) -> np.ndarray | None:
    """Return each row's weight in float64, or None if all are 1."""
    weights = row_weights(sample_weight, len(labels))
    if class_weight is not None:
        factors = _class_factors(classes, np.asarray(labels), weights, class_weight)
        weights = factors[np.asarray(labels)] * (1 if weights is None else weights)
    return weights


def _class_factors(
    classes: np.ndarray, labels: np.ndarray, weights: np.ndarray | None, class_weight: Any
) -> np.ndarray:
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(labels, weights, len(classes))
        return totals.sum() / max(np.count_nonzero(totals), 1) / np.where(totals > 0, totals, 1)
    cure = "Pass 'balanced', or a dict from labels to weights of 0 or more."
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight is {class_weight!r}. {cure}")
    names = classes.tolist()
    strangers = [label for label in class_weight if label not in names]
    # A fold may lack a class, so a spare key is a mistake only if some class has none.
    if strangers and any(name not in class_weight for name in names):
        raise ValueError(f"class_weight has the key {strangers[0]!r}, but y has {names}. {cure}")
    factors = np.array([class_weight.get(name, 1) for name in names], object)
    if not are_numbers(factors) or not all(0 <= factor < np.inf for factor in factors):
        raise ValueError(f"class_weight is {class_weight!r}. {cure}")
    return factors.astype(np.float64)
