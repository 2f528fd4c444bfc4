"""The passes of the convergence test: what one tells, and which probes the next should have.

The first probes are the coordinates, √ε of their scale long. Until the test is decided, each
further pass sizes them to raise f equally, and then turns them to the eigenvectors of the model,
where differences resolve a weak curvature beside a strong one. The symbols are those of
`stationarity.py`.

    stage         the next pass is                    when
    COORDINATES   the same, resized                   one is not yet bracketed or measured well
                  TURNED                              otherwise, or half of the passes are spent
    TURNED        LENGTHENED                          always
    LENGTHENED    the same, with flat axes 90% of x   they have been flat for two passes
                  AFAR                                they have been flat for three
    AFAR          none

The function is insensitive to a coordinate that has no effect over its whole extent, |x| + |x0|.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace
from jaxgrad.optimize.convergence import quadratic
from jaxgrad.optimize.convergence.quadratic import CLEAR, Model, Spectrum
from jaxgrad.optimize.linalg import diagonal, tolerance
from jaxgrad.optimize.methods.descent import NOISE_ULPS
from jaxgrad.optimize.region import Region

# A measurement is real at this many times its noise.
SIGNAL = 3
# The accuracy that is asked of a function too noisy for √ε.
LOOSE = 1e-3
# The most passes. The rise that probes aim at grows from ε V to V over them.
MOST_PASSES = 8
# A coordinate is unused if it has no effect this many times further out than its extent.
FAR = 1e3

# How a test stands. `NOISY` is any pass but a plain one: it rests on the looser bound, on a flat
# direction or on Gauss-Newton's model, and does not count if x was still running off.
OPEN, PASSED, NOISY, FAILED, PLATEAU = map(np.int32, range(5))
# What the probes are: the coordinates; eigenvectors, no longer than those were; eigenvectors of any
# length; or the coordinates that a flat direction moves, far out.
COORDINATES, TURNED, LENGTHENED, AFAR = map(np.int32, range(4))

# A flag or a count, of NumPy or of JAX.
Scalar = Any


class Candidate(NamedTuple):
    """A point to test, and what the run knows of it."""

    region: Region
    x: Array
    origin: Array
    scale: Array  # No less than that of condition 3, which needs the model.
    progress: Array  # The decrease since the start, over |f|.
    is_stuck: Scalar  # Whether the step of the last test gained nothing.
    is_fitted: Scalar  # Whether Gauss-Newton's own model finds nothing to gain.
    can_improve: Scalar  # False for a fixed rate, which is held to the bound on the step alone.

    @property
    def extent(self) -> Array:
        """A move of each coordinate that is large for it."""
        size = abs(self.x) + abs(self.origin)
        return size + (size == 0)

    @property
    def to_zero(self) -> Array:
        """The move to zero of the coordinates that have all but vanished.

        On the way there they never settle in their own digits, so zero itself is tried.
        """
        xp = namespace(self.x)
        size = xp.where(self.origin == 0, 1, xp.minimum(abs(self.origin), 1))
        has_vanished = abs(self.x) <= tolerance(self.x) ** 0.5 * size
        return xp.where(has_vanished, -self.x, 0)


class Coordinates(NamedTuple):
    """What the last pass along the coordinates found."""

    bracketed: Scalar  # Condition 1.
    on_plateau: Scalar  # Whether one failed it because the value does not respond.
    rounding: Array  # R.
    scale: Array
    units: Array  # The move of each that raises f by 1, or 0 if that is not known.
    spacing: Array  # The move of each that just shows in f.


class WayDown(NamedTuple):
    """What a method can do about a point that has failed."""

    step: Array  # Newton's, or if `escapes` a probe that is lower than that would be.
    escapes: Scalar
    axes: Array  # P, for the inverse Hessian PᵀP.


class Test(NamedTuple):
    probes: Array  # Of the next pass. A row of zeros is left out.
    stage: Scalar
    coordinates: Coordinates
    way_down: WayDown
    flat_passes: Scalar  # How many in a row have found the same directions flat.
    passes: Scalar
    outcome: Scalar


def begin(probes: Array, scale: Array, rounding: Array, on_plateau: Scalar) -> Test:
    """Return a test whose first `probes` are the coordinates, if there are as many."""
    stage, zero = COORDINATES if len(probes) == len(scale) else TURNED, np.int32(0)
    known = Coordinates(
        ~on_plateau, on_plateau, rounding, scale, 0 * scale, tolerance(scale) * scale
    )
    return Test(probes, stage, known, WayDown(0 * scale, np.False_, probes), zero, zero, OPEN)


class Pass(NamedTuple):
    """One pass, with the sizes in the value that it is judged by."""

    model: Model
    noise: Array
    spectrum: Spectrum
    size: Array  # V.
    rounding: Array  # R.
    blur: Array  # The least change that the value can show.
    least: Array  # The least rise that a probe should make.

    @property
    def is_curved(self) -> Array:
        return self.spectrum.curvatures > SIGNAL * self.spectrum.curvature_noise

    @property
    def is_concave(self) -> Array:
        return self.spectrum.curvatures < -SIGNAL * self.spectrum.curvature_noise

    @property
    def is_sloped(self) -> Array:
        return abs(self.spectrum.slopes) > SIGNAL * self.spectrum.slope_noise

    @property
    def firmness(self) -> Array:
        """The size of each curvature, or a clear multiple of its noise if that is more."""
        _, curvatures, _, noise, _ = self.spectrum
        return namespace(noise).maximum(abs(curvatures), CLEAR * noise)

    @property
    def brackets(self) -> Array:
        """Whether f slopes upward at both ends of each probe, and about equally."""
        one, other = self.model.outward
        return self.model.is_finite & (8 * one > other) & (8 * other > one)


def read(candidate: Candidate, test: Test, model: Model) -> Pass:
    x, known, xp = candidate.x, test.coordinates, namespace(candidate.x)
    eps, size = float(np.finfo(x.dtype).eps), xp.fmin(candidate.progress, 1) * abs(model.value)
    digits = (eps * x / xp.where(model.probes != 0, model.probes, np.inf)) ** 2
    rounding = xp.where(test.stage == COORDINATES, (model.own[:, None] * digits).sum(), 0)
    rounding = xp.maximum(rounding, known.rounding)
    terms = xp.where(known.units > 0, xp.sqrt(size) / known.units, 0)
    noise = quadratic.noise_of(model, rounding, terms)
    # In a close fit, the value's noise is that of the far larger model.
    blur = NOISE_ULPS * eps * abs(model.value) + 4 * xp.sqrt(size) * xp.sqrt(rounding)
    least = eps * size + xp.clip(size, 2 * CLEAR * rounding, CLEAR**2 * rounding)
    least = xp.where(least > 0, least, model.own.max())
    is_left_out = xp.where(
        test.stage == COORDINATES, model.has_no_effect, ~model.probes.any(axis=1)
    )
    spectrum = quadratic.diagonalise(model, noise, model.is_finite & ~is_left_out)
    return Pass(model, noise, spectrum, size, rounding, blur, least)


def are_far(candidate: Candidate, test: Test) -> Array | np.bool_:
    if len(test.probes) < len(candidate.x):
        return np.False_
    is_long = abs(diagonal(test.probes)) > FAR / 2 * (1 + candidate.extent)
    return is_long & (test.stage == COORDINATES)


def are_insensitive(candidate: Candidate, test: Test, model: Model) -> Array:
    """Return which coordinates change nothing when they move by their whole extent."""
    is_long = abs(diagonal(model.probes)) > 0
    is_long &= abs(diagonal(test.probes)) > candidate.extent / 2
    return model.has_no_effect & is_long & (test.stage == COORDINATES)


def with_next_probes(
    candidate: Candidate, test: Test, now: Pass, axes: Array, decrement: Array
) -> Test:
    x, model, known = candidate.x, now.model, test.coordinates
    xp, tight, extent = namespace(x), tolerance(x), candidate.extent
    first, exists = test.stage == COORDINATES, model.probes.any(axis=1)
    # They aim at a rise that grows with each pass, and that brackets Newton's step. Downhill, they
    # aim at a fall that the value can show.
    done = (test.passes - 1).astype(x.dtype)
    growth = tight ** (-2 * done / xp.where(candidate.is_stuck, 5, MOST_PASSES).astype(x.dtype))
    aim = xp.maximum(now.least * 2**done, tight**2 * now.size * growth)
    aim = xp.maximum(aim, CLEAR * xp.minimum(decrement, LOOSE * now.size))
    fall = xp.maximum(aim, CLEAR * now.blur + tight * abs(model.value))

    # A probe that has left a narrow peak has no slope, but the value shows that it was too long.
    shown = xp.maximum(model.own, 2 * (abs(model.rises).max(axis=0) - abs(model.slopes) - now.blur))
    factors = xp.sqrt(xp.where(model.outward.max(axis=0) > 0, aim, fall) / shown)
    is_sized = ~exists | ((factors < 1 / tight) & (model.own > CLEAR * now.noise))
    factors = xp.maximum(factors, (exists & model.has_no_effect).any())
    # One that met NaN is shortened, as far as the digits of x allow.
    shorter = xp.clip(
        CLEAR * tight**2 / abs(test.probes / x).max(axis=1, where=test.probes != 0, initial=0),
        tight**0.5,
        1,
    )
    factors = xp.where(model.is_finite, xp.fmin(factors, 1 / tight), shorter)
    resized = factors[:, None] * test.probes
    resized = xp.where(now.brackets[:, None], resized, _capped(resized, 1 + extent))
    if len(resized) == len(x):
        # A coordinate with no effect is probed out to its extent, then far off, and then no more.
        lengths = xp.clip(abs(diagonal(test.probes)) / tight**0.5, tight * extent, extent)
        lengths = xp.where(are_insensitive(candidate, test, model), FAR * (1 + extent), lengths)
        is_unused = ~exists | are_far(candidate, test)
        further = xp.diag(xp.where(is_unused, 0, lengths))
        resized, is_sized = (
            xp.where((first & model.has_no_effect)[:, None], further, resized),
            is_sized | is_unused,
        )

    turned = axes * xp.sqrt(xp.where(now.is_concave, fall, aim) / now.firmness)[:, None]
    short = xp.maximum(abs(resized).sum(axis=0), tight * known.scale)
    turned = _capped(turned, xp.where(first, short, 1 + extent + known.spacing / tight))
    is_local = abs(model.rises) <= abs(model.matrix).max(axis=1) + abs(model.slopes) + now.blur
    is_ready = (known.bracketed & is_sized.all()) | (now.is_concave.any() & is_local.all())
    turns = ~first | is_ready | (2 * test.passes > MOST_PASSES)
    turns &= model.is_finite.all()
    stage = xp.where(first, xp.where(turns, TURNED, COORDINATES), LENGTHENED)
    return test._replace(probes=xp.where(turns, turned, resized), stage=stage)


def _capped(probes: Array, most: Array) -> Array:
    """Shorten each probe that would move a coordinate by more than its `most`."""
    return probes / abs(probes / most).max(axis=1, keepdims=True, initial=1)
