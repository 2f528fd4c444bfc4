"""Join the rows of several devices or processes into one matrix, which stays where it lies.

The labels and the weights are gathered, so every process draws the same samples.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgrad.data import processes
from jaxgrad.data.agreement import have_same_rows, refuse_differences
from jaxgrad.data.meshes import is_spread, on_host, shards_of
from jaxgrad.data.pieces import Pieces, as_pieces
from jaxgrad.data.validation import row_weights
from jaxgrad.logistic import labels


def join(matrix: Any, y: Any, weights: Any, setting: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Return the whole matrix, labels and weights. Processes must agree on the `setting`."""
    y, weights = on_host(y), on_host(weights)
    if is_spread(matrix):
        shards, is_global = shards_of(matrix), not matrix.is_fully_addressable
        matrix = Pieces(lambda: shards, matrix.shape, matrix.dtype, None, True, is_global)
        if is_global:
            refuse_differences(setting | {"y": labels.number_share(y, matrix.shape[0]).numbers})
            return matrix, y, weights
    if not processes.are_joined():
        return matrix, y, weights
    own = as_pieces(matrix)
    count, width = own.shape
    y, weights = processes.agreed(
        lambda: (labels.number_share(y, count), row_weights(weights, count))
    )
    if have_same_rows([own, y.classes.astype(str), y.numbers, *[weights] * (weights is not None)]):
        return matrix, y, weights
    refuse_differences({"the number of columns": width, "being sparse": own.holds_sparse} | setting)
    found = processes.together(lambda: (y, weights, own.dtype, own.nnz))
    ys, all_weights, dtypes, nnzs = zip(*found, strict=True)
    counts = [len(each.numbers) for each in ys]
    before = sum(counts[: jax.process_index()])
    whole = dataclasses.replace(
        own,
        each=lambda: ((before + start, piece) for start, piece in own.each()),
        shape=(sum(counts), width),
        dtype=np.result_type(*dtypes),
        nnz=sum(nnzs) if own.holds_sparse else None,
        is_joint=True,
    )
    return whole, *labels.joined(ys, all_weights)
