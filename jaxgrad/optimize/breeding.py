"""Starts for `multistart`: a Sobol sequence, and then children of the best solutions so far.

With local solves between the generations this is a memetic algorithm. Parents a, b and c are drawn
with a bias to the best, and each child is one of

    crossover       each coordinate from a or from b;
    mutation        a, with one or two coordinates drawn anew;
    difference      a + F (b - c), as in differential evolution;
    recombination   the mean of the best few, plus F times a normal draw with their covariance,

with F uniform. The first two suit coordinates that act apart. The last two ignore the axes, and
the mean finds the bottom of a funnel that is covered in local minima.
"""

import numpy as np

Box = tuple[np.ndarray, np.ndarray]


def draw(count: int, box: Box, rng: np.random.Generator) -> np.ndarray:
    """Return `count` rows that fill the box evenly."""
    from scipy.stats import qmc  # It is slow to import, and only this needs it.

    low, high = box
    shares = qmc.Sobol(len(low), seed=rng).random_base2((count - 1).bit_length())[:count]
    return low + (high - low) * shares


def breed(parents: np.ndarray, count: int, box: Box, rng: np.random.Generator) -> np.ndarray:
    """Return `count` children of `parents`, which are distinct rows, best first."""
    shape = count, parents.shape[1]
    anew = rng.uniform(*box, shape)
    if len(parents) < 2:
        return anew
    a, b, c = parents[(len(parents) * rng.random((3, count)) ** 2).astype(int)]
    factors = rng.random((count, 1))
    best = parents[: max(2, min(len(parents) // 4, 4 * shape[1]))]
    spread = rng.normal(size=(count, len(best))) @ (best - best.mean(axis=0)) / len(best) ** 0.5
    is_mutated = (np.arange(shape[1]) == rng.integers(shape[1], size=(2, count, 1))).any(axis=0)
    kinds = [
        np.where(rng.random(shape) < 0.5, a, b),
        np.where(is_mutated, anew, a),
        a + (1 + factors) / 2 * (b - c),
        best.mean(axis=0) + factors * spread,
    ]
    return np.choose(rng.integers(len(kinds), size=(count, 1)), kinds)
