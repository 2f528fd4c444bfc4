"""Tables of numeric and categorical columns, averaged by their mean and their majority."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxgrad.data.encoding import ColumnStatistics, choose_levels
from jaxgrad.data.frames import Text, is_frame
from jaxgrad.metrics.categorical import (
    Codebook,
    Sheet,
    encode,
    learn_codebook,
    one_hot_chart,
    open_sheet,
)
from jaxgrad.metrics.hamming import majority
from jaxgrad.metrics.space import Data, Geometry, check_magnitude, suits_tree
from jaxgrad.metrics.tiles import Tiled

# Two levels lie this many ranges apart, about one standard deviation of a normal column. With more,
# every combination of levels is a cluster, even of columns that are pure noise.
_MISMATCH = 0.2
# Every distance in a tree reads an axis for each level.
_TREE_LEVELS = 24


@dataclasses.dataclass(frozen=True, eq=False)
class Mixed:
    """The metric for tables that hold both numeric and categorical columns.

    The distance is the root of a sum of squares, one for each column. Numbers are divided by the
    reference's range from its 1st to its 99th percentile; two different levels are 0.2 apart.

    Args:
        categorical: True or False for each column, or the names of a frame's categorical columns.
            By default they are those that hold text, categories or booleans.
    """

    categorical: ArrayLike | None = None


class MixedSpace(NamedTuple):
    """The levels and ranges of a reference."""

    coding: Codebook
    ranges: np.ndarray

    @classmethod
    def of(cls, metric: Mixed, name: str, reference: Any) -> "MixedSpace":
        sheet = open_sheet(name, reference)
        mask = _inferred(sheet) if metric.categorical is None else _mask(sheet, metric.categorical)
        ranges = [1.0 if chosen else _range(sheet.numbers(j)) for j, chosen in enumerate(mask)]
        return cls(learn_codebook(sheet, mask), np.array(ranges))

    def read(self, name: str, given: Any) -> Data:
        data = encode(open_sheet(name, given), self.coding)
        check_magnitude(name, float(np.abs(data.rows).max()) / min(float(self.ranges.min()), 1))
        return data

    def geometry(self, reference: np.ndarray) -> Geometry:
        categorical = np.array([levels is not None for levels in self.coding])

        def average(points: np.ndarray, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
            columns = zip(categorical, points.T, reference.T, strict=True)
            return np.column_stack(
                [
                    (majority if chosen else _mean)(own, values[members], weights)
                    for chosen, own, values in columns
                ]
            )

        distance = Partial(_distance, categorical, 1 / self.ranges)
        embedding = one_hot_chart(self.coding, _MISMATCH, np.median(reference, axis=0), self.ranges)
        # A level costs a tree far less than a numeric column does.
        has_tree = suits_tree(len(reference), self.coding.count(None), has_products=False)
        has_tree &= sum(len(levels or ()) for levels in self.coding) <= _TREE_LEVELS
        return Geometry(
            Tiled(distance).distances,
            distance,
            average,
            2 * len(categorical),
            chart=embedding if has_tree else None,
            embedding=embedding,
        )


def _distance(categorical: Any, scales: Any, first: Any, second: Any) -> Any:
    xp = first.__array_namespace__()
    gaps = xp.where(categorical, _MISMATCH * (first != second), (first - second) * scales)
    return xp.sqrt(xp.square(gaps).sum(axis=-1))


def _mean(own: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # From differences, so that the mean of equal values is that value.
    return own + (weights * (values - own[:, None])).sum(axis=1)


def _range(values: np.ndarray) -> float:
    # Rounded inward, so that one extreme value has no say even among a few rows.
    inner = np.percentile(values, 99, method="lower") - np.percentile(values, 1, method="higher")
    return float(inner if inner > 0 else np.ptp(values) or 1)


def _inferred(sheet: Sheet) -> list[bool]:
    columns = dict(zip(sheet.labels, sheet.columns, strict=True))
    texts = {k: ColumnStatistics.of(each) for k, each in columns.items() if isinstance(each, Text)}
    chosen = choose_levels(sheet.name, texts)
    mask = [
        label in chosen if isinstance(column, Text) else column.dtype == bool
        for label, column in columns.items()
    ]
    if not any(mask) and not is_frame(sheet.given):
        raise ValueError(
            f'{sheet.name} holds only numbers, so metric="mixed" cannot tell which columns are '
            "categories. Pass a data frame, or metric=jg.metrics.Mixed(categorical=mask)."
        )
    return mask


def _mask(sheet: Sheet, categorical: ArrayLike) -> list[bool]:
    chosen = np.asarray(categorical)
    if chosen.dtype == bool and chosen.shape == (len(sheet.labels),):
        return chosen.tolist()
    names = chosen.ravel().tolist()
    if all(isinstance(each, str) and each in sheet.labels for each in names):
        return [label in names for label in sheet.labels]
    raise ValueError(
        f"categorical is {categorical!r}. Pass True or False for each of the {len(sheet.labels)} "
        f"columns of {sheet.name}, or names of a data frame's columns."
    )
