"""Check labels and weights, and number the classes. Labels on a GPU stay there."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data.checks import describe_rows
from jaxgrad.data.chunks import pick
from jaxgrad.data.rows import scattered
from jaxgrad.data.tables import on_host_if_cpu
from jaxgrad.reporting import warn

# Classes are first looked for in this many rows: sorting every label would cost more than a pass.
_GLANCE_ROWS = 512
# Past this many, and half of the rows, labels are taken to be identifiers or amounts.
_MANY_CLASSES = 50
_MIXED = "Unknown label type: y mixes text with other values. Convert it to one type."


class Numbered(NamedTuple):
    """Labels as their sorted classes, and each row's place among them."""

    classes: np.ndarray
    numbers: Any


def as_vector(name: str, values: Any, count: int) -> Any:
    """Return `values` as a NumPy or JAX vector with an entry for each of `count` rows."""
    vector = on_host_if_cpu(values) if isinstance(values, jax.Array) else np.asarray(values)
    if vector.dtype.kind == "U" and isinstance(values, list | tuple):
        # NumPy would spell a NaN among texts as "nan".
        _refuse_missing(name, np.asarray(values, object).ravel())
    if vector.ndim == 2 and vector.shape[1] == 1 and name == "y":
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise ValueError(
            f"{name} has shape {vector.shape}, but {name} should be a 1d array. "
            "Pass one entry for each row of X."
        )
    if len(vector) != count:
        raise ValueError(
            f"X and {name} have inconsistent numbers of samples: {count:,} and {len(vector):,}. "
            "Pass one entry for each row of X."
        )
    return vector


def number_labels(y: Any, count: int, known: Any = None) -> Numbered:
    """Number the labels of all the rows. The classes are `known`, if that is given."""
    classes, numbers = y if isinstance(y, Numbered) else _number(y, count, known)
    if len(classes) > max(_MANY_CLASSES, count // 2) and known is None:
        raise ValueError(
            f"y has {len(classes):,} different values in {count:,} rows, so they are identifiers "
            "or amounts. Pass class labels."
        )
    return Numbered(classes, numbers)


def number_share(y: Any, count: int) -> Numbered:
    """Number the labels of some of the rows, on the host."""
    classes, numbers = y if isinstance(y, Numbered) else _number(y, count, None)
    return Numbered(classes, np.asarray(numbers))


def joined(ys: Sequence[Numbered], weights: Sequence[Any]) -> tuple[Numbered, np.ndarray | None]:
    """Return the labels and the weights of several shares of the rows, end to end."""
    if len({isinstance(each.classes[0], str) for each in ys}) > 1:
        raise ValueError(_MIXED)
    classes = _classes(np.concatenate([each.classes for each in ys]))
    numbers = np.concatenate([_numbers(own, classes)[numbers] for own, numbers in ys])
    if all(each is None for each in weights):
        return Numbered(classes, numbers), None
    pairs = zip(ys, weights, strict=True)
    filled = [np.ones(len(y.numbers)) if each is None else each for y, each in pairs]
    return Numbered(classes, numbers), np.concatenate(filled)


def _number(y: Any, count: int, known: Any) -> tuple[np.ndarray, Any]:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None. Pass the labels.")
    y = as_vector("y", y, count)
    try:
        glance = np.asarray(pick(y, scattered(count, min(count, _GLANCE_ROWS))))
        classes = _classes(glance if known is None else np.asarray(known))
        numbers = _numbers(y, classes)
        if numbers.min() < 0:
            others = np.asarray(y)[np.asarray(numbers) < 0]
            classes = _classes(np.concatenate([classes, others]))
            if known is not None:
                raise ValueError(
                    f"y has the label {others[:1].tolist()[0]!r}, which is not among the classes "
                    f"{np.unique(known).tolist()}. Pass every class to the first partial_fit."
                )
            numbers = _numbers(y, classes)
    except (TypeError, ValueError) as error:
        _refuse_missing("y", np.asarray(y))
        if isinstance(error, ValueError):
            raise
        raise ValueError(_MIXED) from error
    return classes, numbers


def row_weights(sample_weight: Any, count: int) -> np.ndarray | None:
    """Return `sample_weight` checked and in float64, or None if there is none."""
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(count, sample_weight)
    weights = np.asarray(as_vector("sample_weight", sample_weight, count))
    _refuse_missing("sample_weight", weights)
    if weights.dtype.kind not in "biuf" and not _are_numbers(weights):
        raise TypeError("sample_weight holds text or dates. Pass numbers, 0 or more.")
    weights = weights.astype(np.float64, copy=False)
    if len(negative := np.flatnonzero(weights < 0)):
        where = describe_rows(len(negative), negative[0])
        raise ValueError(f"sample_weight is negative ({where}). Pass weights of 0 or more.")
    return weights


def weigh(
    classes: np.ndarray, labels: Any, sample_weight: Any, class_weight: Any
) -> np.ndarray | None:
    """Return each row's weight in float64, or None if all are 1."""
    weights = row_weights(sample_weight, len(labels))
    if class_weight is not None:
        factors = _class_factors(classes, np.asarray(labels), weights, class_weight)
        weights = factors[np.asarray(labels)] * (1 if weights is None else weights)
    return weights


def present_classes(
    classes: np.ndarray, labels: Any, weights: np.ndarray | None
) -> tuple[np.ndarray, Any]:
    """Drop the classes that have no weight, as dropping their rows would. Two must be left."""
    if weights is not None:
        kept = np.bincount(np.asarray(labels), weights, len(classes)) > 0
        if not kept.any():
            raise ValueError("Every sample weight is zero. Give some rows a weight above zero.")
        if not kept.all():
            renumbered = np.maximum(np.cumsum(kept) - 1, 0).astype(labels.dtype)
            classes, labels = classes[kept], renumbered[np.asarray(labels)]
    if len(classes) < 2:
        raise ValueError(
            f"y has only one class, {classes.tolist()[0]!r}"
            f"{'' if weights is None else ', among the rows with any weight'}. "
            "Pass rows of at least two classes."
        )
    return classes, labels


def warn_if_column(y: Any, category: type[Warning]) -> None:
    """Warn as scikit-learn's estimators do when the labels come as a column."""
    if getattr(y, "shape", ())[1:] == (1,):
        message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
        warn(message, category)


def _classes(values: np.ndarray) -> np.ndarray:
    _refuse_missing("y", values)
    classes = np.unique(values)
    if classes.dtype.kind == "O" and _are_numbers(classes):
        classes = np.array(classes.tolist())
    if classes.dtype.kind == "c" or (classes.dtype.kind == "f" and (classes % 1).any()):
        raise ValueError(
            f"Unknown label type: y is continuous ({classes[:3].tolist()}, ...). Pass class labels."
        )
    spellings: dict[str, str] = {}
    for label in classes.tolist():
        if isinstance(label, str):
            other = spellings.setdefault(label.strip().casefold(), label)
            # Single letters, as in a set of characters, are classes in either case.
            if other != label and (len(label.strip()) > 1 or other.strip() == label.strip()):
                raise ValueError(
                    f"y has the labels {other!r} and {label!r}, which differ only by case or "
                    "spaces. Spell each class one way, or number the classes."
                )
    return classes


def _numbers(y: Any, classes: np.ndarray) -> Any:
    """Return each label's place among `classes`, or -1."""
    dtype = np.min_scalar_type(-len(classes) - 1)
    numbers = (y == classes[0]).astype(dtype)
    for place, label in enumerate(classes[1:], 2):
        numbers += (y == label).astype(dtype) * dtype.type(place)
    return numbers - dtype.type(1)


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
    if not _are_numbers(factors) or not all(0 <= factor < np.inf for factor in factors):
        raise ValueError(f"class_weight is {class_weight!r}. {cure}")
    return factors.astype(np.float64)


def _refuse_missing(name: str, values: np.ndarray) -> None:
    if values.dtype.kind == "f":
        rows = np.flatnonzero(~np.isfinite(values))
    elif values.dtype.kind in "OU":
        rows = np.flatnonzero([_is_missing(value) for value in values.tolist()])
    else:
        return
    if len(rows):
        where = describe_rows(len(rows), rows[0])
        raise ValueError(f"{name} has NaN, inf or a blank ({where}). Drop those rows.") from None


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float | np.floating):
        return not np.isfinite(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _are_numbers(values: np.ndarray) -> bool:
    return all(isinstance(value, int | float | np.number | np.bool_) for value in values.tolist())
