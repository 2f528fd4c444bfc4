"""A local quadratic model from central differences of the gradient, with its noise.

The gradient is evaluated at x, and at x ± s for each probe s, a row of S. With Y the central
differences and Z the second differences,

    f(x + Sᵀc) ≈ f + bᵀc + cᵀAc / 2,    b = S g,    A = S Yᵀ.

Z is zero for a quadratic, so row j of b and of A has the noise max |sⱼᵀzₘ| over m ≠ j.
A probe's own second difference is left out, as it may be a kink.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace
from jaxgrad.optimize.linalg import diagonal, times
from jaxgrad.optimize.region import Region

# A probe measures its curvature well at this many times its noise. It takes as many last digits.
CLEAR = 16


class Model(NamedTuple):
    """The axes of its arrays are the two sides, the probes, and the coordinates."""

    value: Array
    offsets: Array  # From x, as rounding and bounds left them.
    rises: Array  # Of the value.
    outward: (
        Array  # The slope at each end, away from x. A side that a bound blocks has the other's.
    )
    probes: Array  # S.
    slopes: Array  # b.
    matrix: Array  # A.
    bends: Array  # |S Zᵀ|.
    least_noise: Array  # The rounding of the gradient itself.
    is_finite: Array
    has_no_effect: Array  # Whether the probe changed nothing at all.
    leap: Array  # One more move, and how it changed the value.
    leap_rise: Array

    @property
    def own(self) -> Array:
        """The size of each probe's own curvature."""
        return abs(diagonal(self.matrix))


def places(region: Region, x: Array, grad: Array, probes: Array, leap: Array) -> Array:
    """Return where to evaluate: x, x + S, x - S and x + `leap`. What a bound holds stays."""
    xp = namespace(x)
    probes = xp.where(region.movable(x, grad) & xp.isfinite(probes), probes, 0)
    offsets = xp.concatenate([xp.zeros_like(x)[None], probes, -probes, leap[None]])
    return region.confine(x + offsets, x, region.projected_gradient(x, grad))


def measure(
    region: Region, grad: Array, scale: Array, at: Array, values: Array, grads: Array
) -> Model:
    """Return the model from the `values` and `grads` at the `places` that `grad` gave."""
    x, count, xp = at[0], len(at) // 2 - 1, namespace(at)
    values, free = region.penalised(at, values), region.movable(x, grad)
    slope = xp.where(free, region.projected_gradient(x, grads[0]), 0)
    offsets = (at[1:-1] - x).reshape(2, count, -1)
    changes = xp.where(free, grads[1:-1] - grads[0], 0).reshape(2, count, -1)
    rises = (values[1:-1] - values[0]).reshape(2, count)
    outward = (offsets * (slope + changes)).sum(axis=2)
    total = (abs(changes[0]) + abs(changes[1])).sum(axis=1)
    total += abs(rises[0]) + abs(rises[1]) + abs(outward[0]) + abs(outward[1])
    is_finite = xp.isfinite(total)
    changes = xp.where(is_finite[:, None], changes, 0)
    lengths = abs(offsets / scale).sum(axis=2)
    is_open = 4 * lengths >= 3 * lengths[::-1]

    S, Y = (offsets[0] - offsets[1]) / 2, (changes[0] - changes[1]) / 2
    Z = xp.where((is_open[0] & is_open[1])[:, None], (changes[0] + changes[1]) / 2, 0)
    sizes = np.finfo(x.dtype).eps * (abs(slope) + abs(Y).max(axis=0))
    products = times(S, xp.concatenate([Y, Z, slope[None]]).T)
    return Model(
        value=values[0],
        offsets=offsets,
        rises=rises,
        outward=xp.where(is_open, outward, outward[::-1]),
        probes=S,
        slopes=products[:, -1],
        matrix=products[:, :count],
        bends=abs(products[:, count:-1]),
        least_noise=(abs(S) * sizes).sum(axis=1),
        is_finite=is_finite,
        has_no_effect=total == 0,
        leap=at[-1] - x,
        leap_rise=values[-1] - values[0],
    )


def noise_of(model: Model, rounding: Array, terms: Array) -> Array:
    """Return the noise of each row of the model.

    Second differences are few, and may all miss what is known to be there: the `rounding` that
    x brings to f, and that of the sums in the gradient, whose `terms` have these sizes.
    """
    xp, count = namespace(model.matrix), len(model.matrix)
    measured = xp.where(np.eye(count, dtype=bool), 0, model.bends).max(axis=1)
    sums = np.finfo(model.matrix.dtype).eps * (abs(model.probes) * terms).sum(axis=1)
    expected = (
        xp.sqrt(xp.where(model.has_no_effect, rounding, model.own)) * xp.sqrt(rounding) + sums / 2
    )
    return xp.maximum(measured, expected / 4) + model.least_noise


class Spectrum(NamedTuple):
    """The model along the eigenvectors of A, once that is scaled to a unit diagonal."""

    vectors: Array  # As rows, in units of the probes. Those of probes left out are zero.
    curvatures: Array
    slopes: Array
    curvature_noise: Array
    slope_noise: Array


def diagonalise(model: Model, noise: Array, used: Array) -> Spectrum:
    """Return the spectrum of the probes that are `used`."""
    A, xp = model.matrix, namespace(model.matrix)
    info, count = np.finfo(A.dtype), len(A)
    is_own = np.eye(count, dtype=bool)
    # A straight probe of a curved valley climbs its wall, and x may lie a little way up it. Neither
    # is any curvature of its floor.
    climbs = model.bends / (xp.maximum(model.own, noise) + info.tiny)[:, None]
    heights = model.bends + xp.minimum(abs(model.slopes), model.own)[:, None]
    walls = 2 * xp.where(is_own, 0, climbs * heights).sum(axis=0)
    least = CLEAR * (noise + walls) + info.eps * abs(A).max(axis=1) + info.tiny
    least = xp.where(model.has_no_effect, model.own.max() + info.tiny, least)
    inverse = xp.where(used, 1 / xp.sqrt(xp.maximum(model.own, least)), 0)
    # Each entry was measured twice, and the row with less noise has the better one.
    A = xp.where(noise[:, None] < noise, A, xp.where(noise[:, None] > noise, A.T, (A + A.T) / 2))
    # Probes that are left out get an eigenvalue that no other can have.
    A = xp.where(is_own & ~used, 4 * count, xp.clip(inverse[:, None] * A * inverse, -2, 2))
    curvatures, vectors = xp.linalg.eigh(xp.where(xp.isfinite(A), A, 0))
    vectors = xp.where((curvatures < 3 * count)[:, None], vectors.T, 0)
    shares, vectors = vectors**2, vectors * inverse

    errors = (inverse[:, None] * xp.minimum(noise[:, None], noise) * inverse) ** 2
    errors = xp.sqrt((times(shares, errors) * shares).sum(axis=1))
    errors += (vectors**2 * walls).sum(axis=1)
    slopes, slope_noise = (vectors * model.slopes).sum(axis=1), (abs(vectors) * noise).sum(axis=1)
    return Spectrum(vectors, curvatures, slopes, errors + count * info.eps, slope_noise)
