"""The average that needs only a distance: the member that is nearest to all the others."""

from collections.abc import Callable

import numpy as np

from jaxgrad.metrics.space import TIED

# Distances among members that are held at once.
_CELLS = 1 << 21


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
        blocks = np.array_split(rows, min(len(rows), 1 + len(rows) ** 2 // _CELLS))
        sums = np.hstack([shares @ distances(block, rows).T for block in blocks])
        sums[shares == 0] = np.inf
        for index, least in zip(group, sums <= sums.min(axis=1)[:, None] * (1 + TIED), strict=True):
            tied = union[least]
            nearest = distances(points[[index]], reference[tied]).argmin() if len(tied) > 1 else 0
            chosen.append(tied[nearest])
    return reference[chosen]
