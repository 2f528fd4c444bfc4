"""The cosine and haversine distances between unit vectors, whose average is the spherical mean.

Both rise with the chord c = ‖x - y‖, so a Euclidean search finds their neighbours:

    cosine:  1 - cos θ = c² / 2,        haversine:  θ = 2 arcsin(c / 2).

The spherical mean (the mean direction) is Σ wᵢ yᵢ / ‖Σ wᵢ yᵢ‖. It minimises Σ wᵢ cᵢ² on the sphere,
and not the sum of squared angles. Where Σ wᵢ yᵢ vanishes to rounding, the point stays.
"""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.validation import Table, describe_rows
from jaxgrad.metrics.containers import read_numbers
from jaxgrad.metrics.euclidean import Euclidean
from jaxgrad.metrics.space import Data, Geometry

_Lengths = TypeVar("_Lengths", np.ndarray, Array)

# A right angle or a full turn that was rounded to float32 may lie this far beyond the true one.
_ROUNDING = 1 + 1e-6
# A mean this many roundings from the centre of the sphere has no direction.
_NO_DIRECTION = 64


class _UnitVectors:
    def geometry(self, reference: np.ndarray) -> Geometry:
        """Return the operations on the host, which measure chords."""
        flat = Euclidean().geometry(reference)

        def average(points: np.ndarray, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
            means = flat.average(points, members, weights)
            lengths = np.linalg.norm(means, axis=1, keepdims=True)
            has_direction = lengths > _NO_DIRECTION * np.finfo(points.dtype).eps
            return np.divide(means, lengths, out=points.astype(float), where=has_direction)

        return flat._replace(average=average)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Cosine(_UnitVectors):
    """One minus the cosine of the angle between two vectors."""

    def read(self, name: str, given: Any) -> Data:
        data = read_numbers(name, given)
        rows = np.asarray(data.rows)
        largest = np.abs(rows).max(axis=1, keepdims=True).astype(np.float64)
        if len(zero := np.flatnonzero(largest == 0)):
            raise ValueError(
                f"{name} is zero in every column ({describe_rows(len(zero), zero[0])}), which has "
                'no direction for metric="cosine". Drop such rows.'
            )
        return data._replace(rows=_unit(rows / largest).astype(rows.dtype))

    def distance(self, chord: _Lengths) -> _Lengths:
        return chord * chord / 2

    def chord(self, distance: _Lengths) -> _Lengths:
        xp = distance.__array_namespace__()
        return xp.sqrt(2 * xp.minimum(distance, 2))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Haversine(_UnitVectors):
    """The angle between two places, each a latitude and a longitude in radians."""

    def read(self, name: str, given: Any) -> Data:
        data = read_numbers(name, given)
        # Always float64: on the Earth, a float32 unit vector is off by decimetres.
        places = np.asarray(data.rows, np.float64)
        _check_places(name, places)
        latitude, longitude = places.T
        ring = np.cos(latitude)
        rows = np.stack([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)], 1)
        eastward = longitude.min() >= 0 and longitude.max() > np.pi * _ROUNDING

        def angles(ends: Table) -> np.ndarray:
            x, y, z = np.asarray(ends).T
            around = np.arctan2(y, x) % (2 * np.pi) if eastward else np.arctan2(y, x)
            found = np.stack([np.arctan2(z, np.hypot(x, y)), around], axis=1)
            if len(found) != len(rows):
                return found
            return np.where((np.asarray(ends) == rows).all(axis=1, keepdims=True), places, found)

        return data._replace(
            rows=rows,
            as_given=lambda ends: data.as_given(angles(ends)),
            as_array=lambda ends: data.as_array(angles(ends)),  # type: ignore[misc]
        )

    def distance(self, chord: _Lengths) -> _Lengths:
        xp = chord.__array_namespace__()
        return 2 * xp.arcsin(xp.minimum(chord / 2, 1))

    def chord(self, distance: _Lengths) -> _Lengths:
        xp = distance.__array_namespace__()
        return 2 * xp.sin(xp.minimum(distance, np.pi) / 2)


Sphere = Cosine | Haversine


def along_sphere(points: Array, shift: Array) -> Array:
    """Return the move from each point to where `points + shift` projects onto its sphere.

    With x a point, m its shift and ρ = ‖x + m‖ / ‖x‖, that is (m - (ρ - 1) x) / ρ. Taking
    ρ - 1 = (2x + m)ᵀm / (‖x‖² (1 + ρ)) avoids the cancellation.
    The result is as exact as `shift` is, however short that is beside the sphere's radius.
    """

    def dot(first: Array, second: Array) -> Array:
        return (first * second).sum(axis=1, keepdims=True)

    size = dot(points, points)
    growth = dot(2 * points + shift, shift) / size
    ratio = jnp.sqrt(dot(points + shift, points + shift) / size)
    move = (shift - points * (growth / (1 + ratio))) / ratio
    return jnp.where(ratio > _NO_DIRECTION * jnp.finfo(shift.dtype).eps, move, 0)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _check_places(name: str, places: np.ndarray) -> None:
    if places.shape[1] != 2:
        raise ValueError(
            f'{name} has {places.shape[1]} columns, but metric="haversine" takes two. '
            "Pass latitude, then longitude, in radians."
        )
    for angles, label, limit in zip(places.T, ("latitude", "longitude"), (0.5, 2), strict=True):
        if len(bad := np.flatnonzero(np.abs(angles) > limit * np.pi * _ROUNDING)):
            raise ValueError(
                f"{name} has a {label} of {angles[bad[0]]:.4g} "
                f'({describe_rows(len(bad), bad[0])}), but metric="haversine" takes radians, up to '
                f"{limit}π. Convert degrees with np.radians, and put latitude first."
            )
