"""Dequantise a rounded column, such as an age in years, whose steps would pass for gaps.

Each entry gains uniform noise of up to half a step either way, from a fixed seed.
"""

import numpy as np

# A column with fewer values holds categories, and the gaps between them are real.
_LEAST_VALUES = 5
# Steps this close differ only by the rounding of floats.
_SAME_STEP = 1.01
# So many entries may be nearer to the next value, as imputed ones are, and as many further.
_ODD_SHARE = 0.25


def dequantised(rows: np.ndarray, units: np.ndarray, finest: float) -> np.ndarray | None:
    """Return `rows` with each coarse column spread evenly over its steps, or None if none is.

    A column is coarse if its usual step, times its entry of `units`, is longer than `finest`.
    """
    steps, is_rounded = np.array([_spacing(column) for column in rows.T]).T
    lengths = steps * units
    # Beside a rounded column, a category's gap is no more real than an equal step of that one.
    widest = (lengths * is_rounded).max()
    if widest <= finest:
        return None
    coarse = (lengths > finest) & (lengths <= widest * _SAME_STEP)
    return rows + steps * coarse * np.random.default_rng(0).uniform(-0.5, 0.5, rows.shape)


def _spacing(column: np.ndarray) -> tuple[float, bool]:
    """Return the median distance from an entry to the next value, and whether it is rounded."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) == 1:
        return 0.0, False
    gaps = np.diff(values.astype(float), prepend=-np.inf, append=np.inf)
    nearest = np.minimum(gaps[:-1], gaps[1:]).repeat(counts)
    low, step, high = np.quantile(nearest, [_ODD_SHARE, 0.5, 1 - _ODD_SHARE]).tolist()
    return step, len(values) >= _LEAST_VALUES and high <= low * _SAME_STEP
