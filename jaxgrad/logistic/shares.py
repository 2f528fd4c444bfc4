"""Join the rows of several devices or processes into one matrix, which stays where it lies.

Only the labels and the weights are gathered, so every process draws the same samples.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgrad.data import processes
from jaxgrad.data.meshes import is_spread, on_host, shards_of
from jaxgrad.data.pieces import Pieces, as_pieces
from jaxgrad.data.rows import fingerprint
from jaxgrad.logistic import labels


def join(matrix: Any, y: Any, weights: Any, setting: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Return the whole matrix, labels and weights. Processes must agree on the `setting`."""
    y, weights = on_host(y), on_host(weights)
    if is_spread(matrix):
        shards, is_global = shards_of(matrix), not matrix.is_fully_addressable
        matrix = Pieces(lambda: shards, matrix.shape, matrix.dtype, None, True, is_global)
        if is_global:
            return matrix, y, weights
    if not processes.are_joined():
        return matrix, y, weights
    own = as_pieces(matrix)
    count, width = own.shape

    def describe() -> tuple[Any, ...]:
        found = labels.number_share(y, count), labels.row_weights(weights, count)
        form = {"the number of columns": width, "being sparse": own.holds_sparse, **setting}
        return *found, form, own.dtype, own.nnz, fingerprint([matrix, found[0].numbers, found[1]])

    ys, all_weights, forms, dtypes, nnzs, marks = zip(*processes.together(describe), strict=True)
    for name in forms[0]:
        if len(values := {repr(form[name]) for form in forms}) > 1:
            raise ValueError(
                f"The processes differ in {name} ({', '.join(sorted(values))}), but fit one model "
                "together. Make them agree, or fit apart under `with jaxgrad.one_process():`."
            )
    if len(set(marks)) == 1:
        return matrix, y, weights  # All have brought the same rows, which count once.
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
