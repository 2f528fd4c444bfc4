"""Check labels, and number the classes. Labels on a GPU stay there."""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from jaxgrad.data.columns import is_category
from jaxgrad.data.levels import find_twins
from jaxgrad.data.picking import pick, scattered
from jaxgrad.data.validation import are_numbers, as_vector, refuse_missing
from jaxgrad.reporting import warn

# Classes are first looked for in this many rows: sorting every label would cost more than a pass.
_GLANCE_ROWS = 512
# Up to this many distinct labels are classes, whatever they look like.
_MANY_CLASSES = 50
# A numbering counts up from -1, 0 or 1, but a sample lacks its rare classes: a few at the start,
# and any share of a thousand. Prices start later, or skip thousands of values in their thin tail.
_LATEST_START, _MOST_SKIPPED = 9, 1000
# A label in one row is a stray if every other class has this many. A long tail has sizes between.
_COMMON_ROWS = 20
_NAMED_STRAYS = 5
# Up to this many, comparing every label with each class is quicker than a search.
_COMPARED_CLASSES = 32
_MIXED = "Unknown label type: y mixes text with other values. Convert it to one type."


class Numbered(NamedTuple):
    """Labels as their sorted classes, and each row's place among them."""

    classes: np.ndarray
    numbers: Any
    declared: bool = False  # By the category type or a list of classes, so none is in doubt.


def number_labels(y: Any, count: int, known: Any = None) -> Numbered:
    """Number the labels of all the rows. The classes are `known`, if that is given."""
    classes, numbers, declared = y if isinstance(y, Numbered) else _number(y, count, known)
    if not declared:
        if known is None:
            _refuse_amounts(classes, count)
        _refuse_twins([each for each in classes.tolist() if isinstance(each, str)])
    return Numbered(classes, numbers, declared or known is not None)


def number_share(y: Any, count: int) -> Numbered:
    """Number the labels of some of the rows, on the host."""
    share = y if isinstance(y, Numbered) else _number(y, count, None)
    return share._replace(numbers=np.asarray(share.numbers))


def joined(ys: Sequence[Numbered], weights: Sequence[Any]) -> tuple[Numbered, np.ndarray | None]:
    """Return the labels and the weights of several shares of the rows, end to end."""
    if len({isinstance(each.classes[0], str) for each in ys}) > 1:
        raise ValueError(_MIXED)
    classes = _classes(np.concatenate([each.classes for each in ys]))
    numbers = np.concatenate([_numbers(own, classes)[numbers] for own, numbers, _ in ys])
    whole = Numbered(classes, numbers, all(each.declared for each in ys))
    if all(each is None for each in weights):
        return whole, None
    pairs = zip(ys, weights, strict=True)
    filled = [np.ones(len(y.numbers)) if each is None else each for y, each in pairs]
    return whole, np.concatenate(filled)


def _number(y: Any, count: int, known: Any) -> Numbered:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None. Pass the labels.")
    declared, y = is_category(y), as_vector("y", y, count)
    try:
        glance = np.asarray(pick(y, scattered(count, min(count, _GLANCE_ROWS))))
        classes = _classes(glance if known is None else np.asarray(known))
        numbers = _numbers(y, classes)
        if numbers.min() < 0:
            rows = np.flatnonzero(np.asarray(numbers) < 0)
            others = np.asarray(y)[rows]
            classes = _classes(np.concatenate([classes, others]))
            if known is not None:
                raise ValueError(
                    f"y has the label {others[:1].tolist()[0]!r}, which is not among the classes "
                    f"{np.unique(known).tolist()}, in row {rows[0]}. Correct it, or pass every "
                    "class to the first partial_fit."
                )
            numbers = _numbers(y, classes)
    except (TypeError, ValueError) as error:
        refuse_missing("y", np.asarray(y))
        if isinstance(error, ValueError):
            raise
        raise ValueError(_MIXED) from error
    return Numbered(classes, numbers, declared)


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


def warn_of_strays(classes: np.ndarray, labels: Any, weights: np.ndarray | None) -> None:
    """Warn of labels that stand in one row each, where all other classes, two or more, are common.

    That is how a typing slip or a row of totals looks. Rows without weight do not count.
    """
    if len(classes) < 3:
        return
    labels = np.asarray(labels)
    kept = labels if weights is None else labels[weights > 0]
    glance = kept[scattered(len(kept), min(len(kept), _GLANCE_ROWS))]
    if np.bincount(glance, minlength=len(classes)).min() > 1:
        return
    sizes = np.bincount(kept, minlength=len(classes))
    others = sizes[sizes > 1]
    if not 2 <= len(others) < len(classes) or others.min() < _COMMON_ROWS:
        return
    rows = np.flatnonzero((sizes == 1)[labels] & (True if weights is None else weights > 0))
    names = classes.tolist()
    found = [f"{names[labels[row]]!r} only in row {row}" for row in rows[:_NAMED_STRAYS]]
    found += [f"and {len(rows) - len(found):,} more such"] * (len(rows) > len(found))
    warn(
        f"y has the label {', '.join(found)}, while every other class has {others.min():,} rows or "
        "more. If that is a typing slip or a row of totals, correct or drop the row. If it is a "
        "class, give y the category type."
    )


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


def _refuse_amounts(classes: np.ndarray, count: int) -> None:
    """Refuse more classes than n rows bear out: n / 2 if they are names or a numbering, else √n."""
    if len(classes) <= _MANY_CLASSES:
        return
    low, high = classes[[0, -1]].tolist()
    may_be_amounts = isinstance(low, int | float | Decimal) and not (
        -1 <= low <= _LATEST_START and high - len(classes) <= _MOST_SKIPPED
    )
    if len(classes) > (math.isqrt(count) if may_be_amounts else count // 2):
        raise ValueError(
            f"y has {len(classes):,} different values in {count:,} rows, from {low!r} to {high!r}, "
            "so they look like identifiers or the amounts of a regression target. Pass class "
            "labels, or use a regressor. If these are classes, give y the category type."
        )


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
