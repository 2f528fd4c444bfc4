"""Name the columns and levels that a separation is due to.

They are those that separate some rows alone, as a level does that lacks a class. If rows are left
that only a combination separates, the columns that lead in it are added until none is left.
"""

import numpy as np

from jaxgrad.data.blocks import Matrix
from jaxgrad.data.encoding import Encoding
from jaxgrad.data.text import name_level
from jaxgrad.logistic import working_set
from jaxgrad.logistic.basis import Basis
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.separation import TIE, Separation, constraints, widest

# A combination of more columns is no help to read, and slow to find: then all are named.
_MOST_COMBINED = 8


def find_culprits(
    problem: LogisticProblem,
    basis: Basis,
    separation: Separation,
    suspects: np.ndarray,
    names: list[str],
    encoding: Encoding | None,
) -> list[str]:
    """Return the names at fault. `suspects` are the columns that have no finite estimate."""
    rows = working_set.take(problem, separation.numbers)
    cells = rows.cells.tocsc() if problem.source.is_sparse else rows.cells
    wanted = separation.strict.reshape(len(rows.labels), -1)

    def separated(columns: Matrix) -> np.ndarray:
        """Which constraints these columns can make positive."""
        used, strict = columns.any(axis=1), np.zeros_like(wanted)
        sizes = working_set.typical_sizes(columns)
        A = constraints(columns[used], rows.labels[used], problem.classes, sizes)
        if found := widest(A, TIE):
            strict[used] = (A @ found[0] > TIE / 2).reshape(-1, wanted.shape[1])
        return strict

    def take(columns: list[int]) -> np.ndarray:
        return working_set.dense(cells[:, columns])

    def indicator(columns: list[int]) -> np.ndarray:
        """Whether each row has one of these levels."""
        return cells[:, columns].sum(axis=1) + problem.design.center[columns].sum() > 0.5

    alone: dict[str, np.ndarray] = {}
    numeric = set(suspects.tolist())
    for baseline, columns in _factors(encoding):
        if among := sorted(numeric.intersection(columns)):
            if baseline:
                alone[baseline] = separated(1.0 - indicator(columns)[:, None])
            alone |= {names[j]: separated(1.0 * indicator([j])[:, None]) for j in among}
            numeric -= set(columns)
    alone |= {names[j]: separated(take([j, -1])) for j in sorted(numeric)}
    # A column may separate the working set alone, but not the table.
    alone = {name: each for name, each in alone.items() if each.any() and (each <= wanted).all()}
    left = wanted.copy()
    for each in alone.values():
        left &= ~each
    if not left.any():
        return list(alone)

    direction = basis.rotation.outward(basis.widened(separation.direction[None])[0])
    parts = abs(direction).max(axis=0) * working_set.typical_sizes(rows.cells)
    others = [j for j in suspects[np.argsort(-parts[suspects])].tolist() if names[j] not in alone]
    # Rows that are separated already set no limit on the combination.
    limiting = (left | ~wanted).any(axis=1, keepdims=True)
    for count in range(1, min(len(others), _MOST_COMBINED + 1)):
        if (left <= separated(take([*others[:count], -1]) * limiting)).all():
            others = others[:count]
            break
    return [*alone, *(names[j] for j in sorted(others))]


def _factors(encoding: Encoding | None) -> list[tuple[str | None, list[int]]]:
    """Return the name of each text column's baseline, if it has one, and its coded columns."""
    if encoding is None:
        return []
    factors, start, skipped = [], 0, int(encoding["baseline"])
    for label in encoding["labels"]:
        levels = list(encoding["levels"].get(label, ()))
        width = len(levels) - skipped if levels else 1
        if levels:
            baseline = f"{label}[{name_level(levels[0])}]" if skipped else None
            factors.append((baseline, list(range(start, start + width))))
        start += width
    return factors
