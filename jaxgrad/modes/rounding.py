"""Undo the rounding of a column, such as an age in years, whose steps would pass for gaps."""

import numpy as np

# A column with fewer values holds categories, and the gaps between them are real.
_LEAST_VALUES = 5
# Steps this close differ only by the rounding of floats.
_SAME_STEP = 1.01


def unrounded(rows: np.ndarray, units: np.ndarray, finest: float) -> np.ndarray | None:
    """Return `rows` with each coarse column spread evenly over its steps, or None if none is.

    A column is coarse if its usual step, times its entry of `units`, is longer than `finest`.
    """
    counts, steps = np.array([_spacing(column) for column in rows.T]).T
    lengths = steps * units
    # Beside a rounded column, a category's gap is no more real than an equal step of that one.
    widest = lengths.max(where=counts >= _LEAST_VALUES, initial=0)
    if widest <= finest:
        return None
    coarse = (lengths > finest) & (lengths <= widest * _SAME_STEP)
    return rows + steps * coarse * np.random.default_rng(0).uniform(-0.5, 0.5, rows.shape)


def _spacing(column: np.ndarray) -> tuple[int, float]:
    """Return how many values there are, and the median distance from a cell to the next one."""
    values, counts = np.unique(column, return_counts=True)
    gaps = np.diff(values.astype(float), prepend=-np.inf, append=np.inf)
    nearest = np.minimum(gaps[:-1], gaps[1:]).repeat(counts)
    return len(values), float(np.median(nearest)) if len(values) > 1 else 0.0
