"""A user's own metric, the checks on what it returns, and its default average, the medoid.

The weighted medoid of a window is the member yⱼ with the least Σᵢ wᵢ d(yⱼ, yᵢ). It needs only the
distance. `arrays` runs a metric that JAX can trace, and `objects` any other.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgrad.metrics.space import TIED

# Formulas such as 1 - cos round to a little under 0. Beyond this, a distance is really negative.
ROUNDING = 1e-5
# Distances among members that are held at once.
_BLOCK_ENTRIES = 1 << 21


@dataclasses.dataclass(frozen=True)
class Metric:
    """A distance, and the average that belongs to it.

    On the rows of an array they are JAX functions. On a list they are plain Python, and the
    entries may be any objects.

    Args:
        distance: `distance(a, b)` returns one finite number, 0 or more.
        average: `average(rows, weights)` returns one point. The weights sum to 1; for a JAX
            function some may be 0. The default is the medoid: the row with the least weighted
            sum of distances to the others.
    """

    distance: Callable[[Any, Any], Any]
    average: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.distance):
            raise TypeError(f"distance is {self.distance!r}. Pass a function of two points.")
        if not (self.average is None or callable(self.average)):
            raise TypeError(f"average is {self.average!r}. Pass a function of rows and weights.")


def checked(distances: np.ndarray) -> np.ndarray:
    """Return a user's `distances`, with 0 for those that only rounding made negative."""
    if not (np.isfinite(distances.max()) and distances.min() >= -ROUNDING):
        raise ValueError(
            "metric returned a distance that is negative, NaN or infinite. It must return a finite "
            "number, 0 or more, for every pair, and for a point with itself too."
        )
    return np.maximum(distances, 0)


def not_one_number(returned: object) -> TypeError:
    """Return the error for a distance function that returned something else than a distance."""
    shape = getattr(returned, "shape", None)
    found = f"an array of shape {shape}" if shape else f"a {type(returned).__name__}"
    return TypeError(f"metric returned {found}. It must take two points and return one number.")


def medoids(
    distances: Callable[[np.ndarray, np.ndarray], np.ndarray],
    reference: np.ndarray,
    points: np.ndarray,
    members: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return for each point the member whose weighted distances to its members sum least.

    Of several such members it is the nearest to the point, so a point that is one of them stays.
    """
    # Wide windows overlap, and then measure their members' distances once for all the points.
    sizes = np.count_nonzero(weights, axis=1)
    overlap = len(np.unique(members[weights > 0])) ** 2 <= np.square(sizes).sum()
    chosen = []
    for group in np.array_split(np.arange(len(points)), 1 if overlap else len(points)):
        point, slot = np.nonzero(weights[group])
        union, place = np.unique(members[group][point, slot], return_inverse=True)
        shares, rows = np.zeros((len(group), len(union))), reference[union]
        shares[point, place] = weights[group][point, slot]
        blocks = np.array_split(rows, min(len(rows), 1 + len(rows) ** 2 // _BLOCK_ENTRIES))
        sums = np.hstack([shares @ distances(block, rows).T for block in blocks])
        sums[shares == 0] = np.inf
        for index, least in zip(group, sums <= sums.min(axis=1)[:, None] * (1 + TIED), strict=True):
            tied = union[least]
            nearest = distances(points[[index]], reference[tied]).argmin() if len(tied) > 1 else 0
            chosen.append(tied[nearest])
    return reference[chosen]
