"""Check labels, number the classes, and weigh the rows. Labels on a GPU stay there.

Each process has the labels and weights of its own rows. They exchange classes and their totals.
"""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxgrad.data.blocks import Vector, pick, scattered
from jaxgrad.data.distributed import Shares
from jaxgrad.data.encoding import find_levels
from jaxgrad.data.frames import is_category
from jaxgrad.data.text import case_twins, tidy
from jaxgrad.data.validation import (
    are_numbers,
    as_vector,
    describe_rows,
    refuse_missing,
    row_weights,
)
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
    numbers: np.ndarray | jax.Array
    declared: bool = False  # By the category type or a list of classes, so none is in doubt.


def number_labels(
    y: Any, count: int, known: ArrayLike | None = None, like: np.ndarray | None = None
) -> Numbered:
    """Settle the classes of a table of `count` rows. They are `known`, if that is given.

    Otherwise they are those of `y`, spelled as in `like` if they are the same but for that.
    """
    labels = y if isinstance(y, Numbered) else _number(y, count)
    if like is not None and are_classes(labels.classes, like):
        return Numbered(like, _renumbered(labels, like), labels.declared)
    classes = labels.classes if known is None else _classes(np.asarray(known).ravel())
    if not labels.declared:
        classes = _merged_spellings(classes)
        if known is None:
            _refuse_regression_target(classes, count)
        _refuse_twins([tidy(each) for each in classes.tolist() if isinstance(each, str)])
    return Numbered(classes, _renumbered(labels, classes), labels.declared or known is not None)


def _merged_spellings(classes: np.ndarray) -> np.ndarray:
    """Return the sorted classes: tidy, if any is spelled in two ways, and otherwise as they are.

    Labels that are all padded alike stay so, for predictions to compare equal to them.
    """
    if not isinstance(classes[0], str):
        return classes
    merged = np.unique(np.array(list(map(tidy, classes.tolist())), classes.dtype))
    return merged if len(merged) < len(classes) else classes


def _find_classes(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the place of each of a few distinct `labels` among `classes`, or -1."""
    places = {name: j for j, name in enumerate(classes.tolist())}
    if all(isinstance(each, str) for each in (*labels, classes[0])):
        return np.array(find_levels(labels.tolist(), places), int)
    return np.array([places.get(label, -1) for label in labels.tolist()], int)


def are_classes(labels: np.ndarray, classes: np.ndarray) -> bool:
    """Tell whether the distinct `labels` are all of `classes`, stray spaces aside."""
    return set(_find_classes(labels, classes).tolist()) == set(range(len(classes)))


def spelled_as(y: Any, classes: np.ndarray) -> Any:
    """Return `y` with each text label that is one of `classes` spelled as it is there."""
    if not isinstance(classes[0], str) or (values := np.asarray(y)).dtype.kind not in "OU":
        return y
    distinct = np.array(
        [each for each in set(values.ravel().tolist()) if isinstance(each, str)], object
    )
    pairs = zip(distinct, _find_classes(distinct, classes), strict=True)
    changes = {label: classes[at] for label, at in pairs if at >= 0 and label != classes[at]}
    if not changes:
        return y
    return np.array([changes.get(each, each) for each in values.ravel().tolist()], object)


def number_share(y: Any, count: int) -> Numbered:
    """Number the labels of some of the rows, on the host."""
    if not count and not isinstance(y, Numbered):
        return Numbered(y[:0], np.zeros(0, np.int8))
    share = y if isinstance(y, Numbered) else _number(y, count)
    return share._replace(numbers=np.asarray(share.numbers))


def joined(
    ys: Sequence[Numbered], weights: Sequence[np.ndarray | None]
) -> tuple[Numbered, np.ndarray | None]:
    """Return the labels and the weights of several shares of the rows, end to end."""
    if len({isinstance(first, str) for each in ys for first in each.classes[:1]}) > 1:
        raise ValueError(_MIXED)
    classes = _classes(np.concatenate([each.classes for each in ys]))
    numbers = np.concatenate([_numbers(own, classes)[numbers] for own, numbers, _ in ys])
    whole = Numbered(classes, numbers, all(each.declared for each in ys))
    if all(each is None for each in weights):
        return whole, None
    pairs = zip(ys, weights, strict=True)
    filled = [np.ones(len(y.numbers)) if each is None else each for y, each in pairs]
    return whole, np.concatenate(filled)


def among_processes(
    y: Numbered, weights: np.ndarray | None, shares: Shares
) -> tuple[Numbered, np.ndarray | None]:
    """Number this process's labels among the classes of all. If any has weights, each gets some."""
    bare = y._replace(numbers=y.numbers[:0]), None if weights is None else weights[:0]
    found = shares.gather(bare)
    found[shares.rank] = y, weights
    return joined(*zip(*found, strict=True))


def _number(y: Any, count: int) -> Numbered:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None. Pass the labels.")
    declared, y = is_category(y), as_vector("y", y, count)
    try:
        classes = _classes(np.asarray(pick(y, scattered(count, min(count, _GLANCE_ROWS)))))
        numbers = _numbers(y, classes)
        if numbers.min() < 0:
            others = np.asarray(y)[np.asarray(numbers) < 0]
            classes = _classes(np.concatenate([classes, others]))
            numbers = _numbers(y, classes)
    except (TypeError, ValueError) as error:
        refuse_missing("y", np.asarray(y))
        if isinstance(error, ValueError):
            raise
        raise ValueError(_MIXED) from error
    return Numbered(classes, numbers, declared)


def _renumbered(labels: Numbered, classes: np.ndarray) -> np.ndarray | jax.Array:
    """Return each row's place among `classes`, which must have every label."""
    if np.array_equal(labels.classes, classes):
        return labels.numbers
    places = _find_classes(labels.classes, classes).astype(np.min_scalar_type(-len(classes) - 1))
    numbers = places[np.asarray(labels.numbers)]
    if places.min() < 0:
        row = int(numbers.argmin())
        raise ValueError(
            f"y has the label {labels.classes.tolist()[labels.numbers[row]]!r}, which is not among "
            f"the classes {classes.tolist()}, in {describe_rows(1, row)}. Correct it, or pass "
            "every class to the first partial_fit."
        )
    return numbers


def weigh(
    classes: np.ndarray,
    labels: Vector,
    sample_weight: ArrayLike | None,
    class_weight: object,
    shares: Shares,
) -> np.ndarray | None:
    """Return each row's weight in float64, or None if all are 1."""
    weights = row_weights(sample_weight, len(labels))
    if class_weight is not None:
        factors = _class_factors(classes, np.asarray(labels), weights, class_weight, shares)
        weights = factors[np.asarray(labels)] * (1 if weights is None else weights)
    return weights


def present_classes(
    classes: np.ndarray, labels: Vector, weights: np.ndarray | None, shares: Shares
) -> tuple[np.ndarray, Vector]:
    """Drop the classes that have no weight, as dropping their rows would. Two must be left."""
    if weights is not None:
        kept = shares.sum(np.bincount(np.asarray(labels), weights, len(classes))) > 0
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


def warn_of_strays(
    classes: np.ndarray, labels: Vector, weights: np.ndarray | None, shares: Shares
) -> None:
    """Warn of labels that stand in one row each, where all other classes, two or more, are common.

    That is how a typing slip or a row of totals looks. Rows without weight do not count.
    """
    if len(classes) < 3:
        return
    labels = np.asarray(labels)
    kept = labels if weights is None else labels[weights > 0]
    glance = kept[scattered(len(kept), min(len(kept), _GLANCE_ROWS))]
    if shares.sum(np.bincount(glance, minlength=len(classes))).min() > 1:
        return
    sizes = shares.sum(np.bincount(kept, minlength=len(classes))).astype(int)
    others = sizes[sizes > 1]
    if not 2 <= len(others) < len(classes) or others.min() < _COMMON_ROWS:
        return
    rows = np.flatnonzero((sizes == 1)[labels] & (True if weights is None else weights > 0))
    names, whose = classes.tolist(), f" of process {shares.rank}" * shares.is_joint
    own = [
        f"{names[labels[row]]!r} only in {describe_rows(1, row)}{whose}"
        for row in rows[:_NAMED_STRAYS]
    ]
    found = [text for each in shares.gather(own) for text in each][:_NAMED_STRAYS]
    if more := np.count_nonzero(sizes == 1) - len(found):
        found.append(f"and {more:,} more such")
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


def _class_factors(
    classes: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None,
    class_weight: object,
    shares: Shares,
) -> np.ndarray:
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = shares.sum(np.bincount(labels, weights, len(classes)))
        return totals.sum() / max(np.count_nonzero(totals), 1) / np.where(totals > 0, totals, 1)
    cure = "Pass 'balanced', or a dict from labels to weights of 0 or more."
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight is {class_weight!r}. {cure}")
    keys = np.fromiter(class_weight, object)
    places = _find_classes(keys, classes).tolist()
    given = dict(zip(places, class_weight.values(), strict=True))
    # A fold may lack a class, so a spare key is a mistake only if some class has none.
    if -1 in given and len(given) <= len(classes):
        key = keys[places.index(-1)]
        raise ValueError(f"class_weight has the key {key!r}, but y has {classes.tolist()}. {cure}")
    factors = np.array([given.get(j, 1) for j in range(len(classes))], object)
    if not are_numbers(factors) or not all(0 <= factor < np.inf for factor in factors):
        raise ValueError(f"class_weight is {class_weight!r}. {cure}")
    return factors.astype(np.float64)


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


def _refuse_regression_target(classes: np.ndarray, count: int) -> None:
    """Refuse more classes than n rows bear out: n / 2 if they are names or a numbering, else √n."""
    if len(classes) <= _MANY_CLASSES:
        return
    low, high = classes[[0, -1]].tolist()
    may_be_measured = isinstance(low, int | float | Decimal) and not (
        -1 <= low <= _LATEST_START and high - len(classes) <= _MOST_SKIPPED
    )
    if len(classes) > (math.isqrt(count) if may_be_measured else count // 2):
        raise ValueError(
            f"y has {len(classes):,} different values in {count:,} rows, from {low!r} to {high!r}, "
            "so they look like identifiers or the values of a regression target. Pass class "
            "labels, or use a regressor. If these are classes, give y the category type."
        )


def _refuse_twins(names: list[str]) -> None:
    for name, other in case_twins(names):
        # Single letters, as in a set of characters, are classes in either case.
        if max(len(name), len(other)) > 1:
            raise ValueError(
                f"y has the labels {name!r} and {other!r}, which differ only by letter case. "
                "Spell each class one way, or give y the category type."
            )


def _numbers(y: Vector, classes: np.ndarray) -> Vector:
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
