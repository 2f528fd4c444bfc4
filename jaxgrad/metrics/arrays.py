"""A user's metric in its fast form: JAX functions on the rows of an array."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad.data.frames import is_frame
from jaxgrad.data.padding import power_of_two
from jaxgrad.metrics.containers import like, read_numbers
from jaxgrad.metrics.custom import ROUNDING, Metric, checked, medoids, not_one_number
from jaxgrad.metrics.space import Data, Geometry
from jaxgrad.metrics.tiles import Tiled, map_rows
from jaxgrad.runtime.capture import capture

# Windows are padded to a power of two, at least this; and this many numbers are averaged at once.
_LEAST_WINDOW, _AVERAGED = 32, 1 << 16


class Arrays(NamedTuple):
    """The rows of a numeric array under a `Metric`."""

    metric: Metric

    def read(self, name: str, given: Any) -> Data:
        data = read_numbers(name, given, series=True)
        whole = np.asarray(given) if getattr(given, "ndim", 0) and not is_frame(given) else None
        if self.metric.average or whole is None or whole.dtype.kind not in "biu":
            return data._replace(rows=np.asarray(data.rows).reshape(-1, *data.shape))
        # A medoid of integers is one, and the distance may index or mask with them.
        # Unsigned and narrow ones are widened, or their differences and squares would wrap around.
        rows = whole if whole.dtype == bool else whole.astype(np.int64)

        def as_array(ends: np.ndarray) -> np.ndarray:
            narrow = ends.astype(whole.dtype)
            return narrow if (narrow == ends).all() else ends

        return data._replace(
            rows=rows, as_given=lambda ends: like(given, as_array(ends)), as_array=as_array
        )

    def geometry(self, reference: np.ndarray) -> Geometry:
        x64 = reference.dtype.itemsize == 8
        row = jax.ShapeDtypeStruct(reference.shape[1:], reference.dtype)
        with jax.enable_x64(x64):
            distance, returned = capture(self.metric.distance, row, row)
        if getattr(returned, "shape", None) != ():
            raise not_one_number(returned)
        tiled = Tiled(distance, x64)

        def distances(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return checked(tiled.distances(points, rows))

        return Geometry(
            distances,
            lambda first, second: checked(tiled.paired(first, second)),
            _averaging(self.metric.average, reference)
            if self.metric.average
            else partial(medoids, distances, reference),
            4 * reference[0].size,
        )


def _averaging(
    average: Callable[..., jax.Array], reference: np.ndarray
) -> Callable[..., np.ndarray]:
    """Return `Geometry.average` for a user's JAX function."""
    dtype, shape = reference.dtype, reference.shape[1:]
    captured: dict[int, Callable[..., jax.Array]] = {}

    def apply(points: np.ndarray | None, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
        width = max(power_of_two(members.shape[1]), _LEAST_WINDOW)
        spare = ((0, 0), (0, width - members.shape[1]))
        windows = (
            reference[np.pad(members, spare, mode="edge")],
            np.pad(weights, spare).astype(dtype),
        )
        with jax.enable_x64(dtype == np.float64):
            if width not in captured:
                function, returned = capture(average, *(each[0] for each in windows))
                if getattr(returned, "shape", None) != shape:
                    raise ValueError(
                        f"average must return one point, shaped {shape}. Reduce rows over axis 0."
                    )
                captured[width] = function
            size = max(_AVERAGED // (width * reference[0].size), 1)
            found = map_rows(captured[width], size, *windows).astype(dtype)
        if not np.isfinite(found).all():
            raise ValueError("average returned NaN or inf. It must accept weights of 0.")
        return found

    # The first row has all the weight, beside copies of itself or of the row least like it.
    other = np.abs(reference - reference[0]).reshape(len(reference), -1).sum(axis=1).argmax()
    alone, beside = apply(None, np.array([[0, 0], [0, other]]), np.array([[1.0, 0.0]] * 2))
    if np.abs(beside - alone).max() > ROUNDING * np.abs(reference[[0, other]]).max():
        raise ValueError(
            "average depends on rows whose weight is 0, which pad its windows. Use the weights, "
            "as in jnp.average(rows, axis=0, weights=weights)."
        )
    return apply
