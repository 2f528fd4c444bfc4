"""Any Python objects under a `Metric`. Each distance between reference objects is found once."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxgrad.data.frames import is_frame
from jaxgrad.metrics.arrays import Arrays
from jaxgrad.metrics.custom import Metric, checked, medoids, not_one_number
from jaxgrad.metrics.space import Data, Geometry, check_size

# A float64 distance, and whether it is known yet.
_BYTES_PER_PAIR = 9
# A Python call takes as long as this many operations on arrays, at the least.
_CALL_COST = 1000


class Objects(NamedTuple):
    """The entries of a list."""

    metric: Metric

    def read(self, name: str, given: Any) -> Data:
        ordered = isinstance(given, Sequence) or len(getattr(given, "shape", ())) > 0
        if isinstance(given, str | bytes) or not ordered:
            raise TypeError(f"{name} is a {type(given).__name__}. Pass a list of objects.")
        if is_frame(given):
            raise TypeError(
                f"{name} is a data frame, but the reference is a list of objects. "
                "Pass a list of the same kind, such as one column's tolist()."
            )
        if not len(given):
            raise ValueError(f"{name} is empty. Check how it was loaded or filtered.")

        def as_given(ends: np.ndarray) -> Any:
            if isinstance(given, np.ndarray) and given.dtype.kind in "SU":
                return np.array(ends.tolist())
            if isinstance(given, np.ndarray) and given.ndim == 1:
                return ends.copy()
            if hasattr(given, "iloc") and len(ends) == len(given):
                return type(given)(ends, index=given.index, name=given.name)
            return ends.tolist()

        # Equal texts become one object, and so share their distances and their climb.
        texts: dict[str, str] = {}
        entries = [texts.setdefault(each, each) if type(each) is str else each for each in given]
        return Data(boxed(entries), (), np.dtype(np.float64), as_given, None)

    def geometry(self, reference: np.ndarray) -> Geometry:
        count = len(reference)
        check_size(
            _BYTES_PER_PAIR * count**2,
            f"metric is plain Python, and its distances among {count:,} reference objects",
            "Pass a sample as the reference, or an array with a JAX function.",
        )
        cache, average = _DistanceCache(self.metric, reference), self.metric.average

        def averages(points: np.ndarray, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
            windows = zip(members, weights, weights > 0, strict=True)
            return boxed([average(list(reference[m[real]]), w[real]) for m, w, real in windows])  # type: ignore

        return Geometry(
            cache.distances,
            cache.paired,
            averages if average else partial(medoids, cache.distances, reference),
            _CALL_COST,
            threads=1,
        )


class RowObjects(NamedTuple):
    """The rows of a numeric array, under functions that JAX cannot trace."""

    metric: Metric

    def read(self, name: str, given: Any) -> Data:
        data = Arrays(self.metric).read(name, given)
        rows = np.array(data.rows)
        rows.flags.writeable = False
        return data._replace(
            rows=boxed(list(rows)),
            as_given=lambda ends: data.as_given(np.array(ends.tolist())),
            as_array=lambda ends: data.as_array(np.array(ends.tolist())),  # type: ignore[misc]
        )

    def geometry(self, reference: np.ndarray) -> Geometry:
        distance, average = self.metric.distance, self.metric.average
        stacked = average and (lambda rows, weights: average(np.array(rows), weights))
        return Objects(Metric(distance, stacked)).geometry(reference)


def boxed(entries: list[Any]) -> np.ndarray:
    """Return an array with one object for each entry, even if the entries are sequences."""
    return np.fromiter(entries, object, len(entries))


class _DistanceCache:
    """A distance function that remembers its answers for pairs of reference objects."""

    def __init__(self, metric: Metric, reference: np.ndarray) -> None:
        self.distance = metric.distance
        self.reference = reference  # Kept alive, so that no other object can take one's id.
        self.places = {id(each): place for place, each in enumerate(reference)}
        # One spare row and column stand for all other objects, and are never known.
        self.values = np.zeros((len(reference) + 1,) * 2)
        self.known = np.zeros(self.values.shape, bool)

    def distances(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        here, there = ([self.places.get(id(each), -1) for each in side] for side in (points, rows))
        pairs = np.ix_(here, there)
        found, wanted = self.values[pairs], np.nonzero(~self.known[pairs])
        if len(wanted[0]):
            found[wanted] = self._measure(points[wanted[0]], rows[wanted[1]])
            self.values[pairs], self.known[pairs] = found, True
            self.known[-1, there] = self.known[here, -1] = False
        return found

    def paired(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.array([self.distances(first[[i]], second[[i]])[0, 0] for i in range(len(first))])

    def _measure(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        found = list(map(self.distance, first, second))
        if np.ndim(found[0]) or not hasattr(found[0], "__float__"):
            raise not_one_number(found[0])
        return checked(np.array(found, np.float64))
