"""Shuffled rows, a slab at a time, so that each minibatch is a run of neighbouring rows."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgrad.data import chunks
from jaxgrad.data.minibatches import batch_at, steps_per_epoch
from jaxgrad.data.padding import padded, power_of_two
from jaxgrad.data.picking import pick
from jaxgrad.data.rows import Part
from jaxgrad.data.sparse import SparseChunk
from jaxgrad.data.validation import is_sparse
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import jitted
from jaxgrad.runtime.threads import ahead

# A slab of a file is made of this many runs of neighbouring rows. A single row costs a seek too.
_RUNS = 256

_rows_at = jitted(batch_at, ["batch_size"])


def shuffled_slabs(
    table: Any, extras: tuple[Any, ...], batch_size: int, seed: int, epochs: int
) -> Iterator[tuple[Part, int, bool]]:
    """Yield shuffled slabs: the rows, their count, and whether an epoch ends.

    Each slab is drawn from the whole table, so sorted rows are no worse than any others.
    """
    count = table.shape[0]
    row_bytes = max((table.data if is_sparse(table) else table).nbytes // count, 1)
    batches = min(backend.tuning().slab_bytes // row_bytes, count) // batch_size + 1
    size = power_of_two(batches) * batch_size
    is_file = chunks.is_mapped(table.data if is_sparse(table) else table) and not size % _RUNS
    slabs = steps_per_epoch(count, size)

    def gather(step: int) -> tuple[Part, int, bool]:
        if is_file:
            indices, filled = _runs_at(step, seed, count, size)
        else:
            indices = _rows_at(step, seed, count, size)[0]
            filled = min(size, count - step % slabs * size)
        if not isinstance(table, jax.Array):
            indices = np.asarray(indices)
        cells, columns = pick(table, indices), jax.tree.map(lambda a: pick(a, indices), extras)
        if is_sparse(table):
            rows: Part = SparseChunk.of(cells, columns, 0, filled)
        else:
            rows = chunks.on_device(cells, columns, filled)
        return rows, filled, (step + 1) % slabs == 0

    return ahead(gather, range(epochs * slabs), 2)


def _runs_at(step: int, seed: int, count: int, size: int) -> tuple[np.ndarray, int]:
    """Return a run of rows from each stretch of the table, mixed and padded, and their count."""
    slabs, run = steps_per_epoch(count, size), size // _RUNS
    turns = np.random.default_rng([seed, step // slabs]).integers(slabs, size=_RUNS)
    starts = (np.arange(_RUNS) * slabs + (turns + step) % slabs) * run
    indices = (starts[:, None] + np.arange(run)).ravel()
    indices = np.random.default_rng([seed, 0, step]).permutation(indices[indices < count])
    return padded(indices, size), len(indices)
