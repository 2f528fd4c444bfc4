"""Check what the processes of a joint fit have brought: other rows, and all else the same."""

import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgrad.data import processes
from jaxgrad.data.pieces import as_pieces
from jaxgrad.data.validation import is_sparse
from jaxgrad.runtime import backend


def have_same_rows(tables: list[Any]) -> bool:
    """Whether every process has these very rows, which then count once."""
    # Different rows nearly always differ early, so few are read unless all are the same.
    runs, size = (cells for table in tables for cells in _runs(table)), 1
    while True:
        marks = set(processes.together(lambda size=size: _next_mark(runs, size)))  # type: ignore[misc]
        if len(marks) > 1 or marks == {()}:
            return len(marks) == 1
        size *= 4


def refuse_differences(setting: dict[str, Any]) -> None:
    """Refuse a joint fit unless each entry, a pytree, is the same on all the processes."""
    marks = processes.together(lambda: {name: _mark(tree) for name, tree in setting.items()})
    for name in setting:
        if any(each[name] != marks[0][name] for each in marks):
            raise ValueError(
                f"The processes differ in {name}, but fit one model together. Make them agree, "
                "or fit apart under `with jaxgrad.one_process():`."
            )


def _runs(table: Any) -> Iterator[Any]:
    yield table.shape
    for _, piece in as_pieces(table).each():
        for cells in (piece.indptr, piece.indices, piece.data) if is_sparse(piece) else (piece,):
            rows = len(cells) * backend.tuning().slab_bytes // max(cells.nbytes, 1) + 1
            yield from (cells[at : at + rows] for at in range(0, len(cells), rows))


def _next_mark(runs: Iterator[Any], count: int) -> tuple[Any, ...]:
    return tuple(_mark(run) for _, run in zip(range(count), runs, strict=False))


def _mark(tree: Any) -> tuple[Any, ...]:
    def mark(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True):
            return None
        if isinstance(leaf, np.ndarray | jax.Array):
            return zlib.crc32(np.asarray(leaf).tobytes())
        return leaf if isinstance(leaf, str | int | float | np.generic) else None

    leaves = jax.tree.leaves_with_path(tree)
    return tuple((jax.tree_util.keystr(path), mark(leaf)) for path, leaf in leaves)
