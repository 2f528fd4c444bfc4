"""Check labels, and number the classes. Labels on a GPU stay there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgrad.data.levels import find_twins
from jaxgrad.data.picking import pick, scattered
from jaxgrad.data.vectors import are_numbers, as_vector, refuse_missing
from jaxgrad.reporting import warn

# Classes are first looked for in this many rows: sorting every label would cost more than a pass.
_GLANCE_ROWS = 512
# Past this many, and half of the rows, labels are taken to be identifiers or amounts.
_MANY_CLASSES = 50
# Up to this many, comparing every label with each class is quicker than a search.
_COMPARED_CLASSES = 32
_MIXED = "Unknown label type: y mixes text with other values. Convert it to one type."


class Numbered(NamedTuple):
    """Labels as their sorted classes, and each row's place among them."""

    classes: np.ndarray
    numbers: Any


def number_labels(y: Any, count: int, known: Any = None) -> Numbered:
    """Number the labels of all the rows. The classes are `known`, if that is given."""
    classes, numbers = y if isinstance(y, Numbered) else _number(y, count, known)
    if len(classes) > max(_MANY_CLASSES, count // 2) and known is None:
        raise ValueError(
            f"y has {len(classes):,} different values in {count:,} rows, so they are identifiers "
            "or amounts. Pass class labels."
        )
    if not str(getattr(y, "dtype", "")).lower().startswith(("categor", "enum")):
        _refuse_twins([each for each in classes.tolist() if isinstance(each, str)])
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
        refuse_missing("y", np.asarray(y))
        if isinstance(error, ValueError):
            raise
        raise ValueError(_MIXED) from error
    return classes, numbers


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
    refuse_missing("y", values)
    classes = np.unique(values)
    if classes.dtype.kind == "O" and are_numbers(classes):
        classes = np.array(classes.tolist())
    if classes.dtype.kind == "c" or (classes.dtype.kind == "f" and (classes % 1).any()):
        raise ValueError(
            f"Unknown label type: y is continuous ({classes[:3].tolist()}, ...). Pass class labels."
        )
    return classes


def _refuse_twins(names: list[str]) -> None:
    for name, other in find_twins(names):
        # Single letters, as in a set of characters, are classes in either case.
        if max(len(name), len(other)) > 1:
            raise ValueError(
                f"y has the labels {name!r} and {other!r}, which differ only by case, spaces or "
                "stray marks. Spell each class one way, or give y the category type."
            )


def _numbers(y: Any, classes: np.ndarray) -> Any:
    """Return each label's place among `classes`, or -1."""
    dtype = np.min_scalar_type(-len(classes) - 1)
    if len(classes) > _COMPARED_CLASSES:
        y = np.asarray(y)
        places = np.searchsorted(classes, y).clip(max=len(classes) - 1)
        return np.where(classes[places] == y, places, -1).astype(dtype)
    numbers = (y == classes[0]).astype(dtype)
    for place, label in enumerate(classes[1:], 2):
        numbers += (y == label).astype(dtype) * dtype.type(place)
    return numbers - dtype.type(1)
