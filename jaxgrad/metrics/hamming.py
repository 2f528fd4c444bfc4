"""Binary or categorical vectors: the share of columns that differ, and the majority of each."""

from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from jaxgrad.data.frames import Text
from jaxgrad.metrics.categorical import Codebook, encode, learn_codebook, one_hot_chart, open_sheet
from jaxgrad.metrics.space import TIED, Data, Geometry
from jaxgrad.metrics.tiles import Tiled

# With more distinct fractions than this, a column holds measurements and not levels.
_MOST_FRACTIONS = 32


class Hamming(NamedTuple):
    """Tables in which every column is a category."""

    coding: Codebook

    @classmethod
    def of(cls, name: str, reference: Any) -> "Hamming":
        sheet = open_sheet(name, reference)
        for label, column in zip(sheet.labels, sheet.columns, strict=True):
            if isinstance(column, Text) or column.dtype.kind != "f":
                continue
            if np.count_nonzero(np.modf(np.unique(column))[0]) > _MOST_FRACTIONS:
                raise ValueError(
                    f'{name} has measurements in column {label!r}, but metric="hamming" only asks '
                    'whether values are equal. Bin the column, or pass metric="mixed".'
                )
        return cls(learn_codebook(sheet, [True] * len(sheet.columns)))

    def read(self, name: str, given: Any) -> Data:
        data = encode(open_sheet(name, given), self.coding)
        return data._replace(rows=data.rows.astype(np.int32))

    def geometry(self, reference: np.ndarray) -> Geometry:
        def average(points: np.ndarray, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
            pairs = zip(points.T, reference.T, strict=True)
            return np.column_stack([majority(own, codes[members], weights) for own, codes in pairs])

        # Divided here, since XLA multiplies by a reciprocal, and 3 of 10 would not equal 0.3.
        tiled, columns = Tiled(Partial(_mismatches)), reference.shape[1]
        return Geometry(
            lambda points, rows: tiled.distances(points, rows) / columns,
            lambda first, second: _mismatches(first, second) / columns,
            average,
            columns,
            embedding=one_hot_chart(self.coding, 1.0, np.zeros(columns), np.ones(columns)),
        )


def majority(own: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the heaviest of each row of `codes`, or the point's `own` code if there is a tie."""
    codes = codes.astype(int)
    levels = codes.max() + 1
    slots = codes + levels * np.arange(len(codes))[:, None]
    votes = np.bincount(slots.ravel(), weights.ravel(), levels * len(codes)).reshape(-1, levels)
    leading = votes >= votes.max(axis=1, keepdims=True) - TIED
    return np.where(leading.sum(axis=1) > 1, own, leading.argmax(axis=1)).astype(own.dtype)


def _mismatches(first: Any, second: Any) -> Any:
    return (first != second).sum(axis=-1, dtype=np.int32)
