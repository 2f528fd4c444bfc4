"""The convergence test: is x the minimum of a local quadratic model that probes confirm?

`quadratic.py` measures the model, f + bᵀc + cᵀAc / 2, over the coordinates that no bound holds.
With ε the machine precision, V = min(|f|, the decrease since the start), and R = Σ Hᵢᵢ (ε xᵢ)² what
rounding x does to f, the point has converged when all three of these hold.

1. Bracket. Along each coordinate, f slopes upward on both sides of x. A coordinate that has no
   effect at any distance is left out. One that has an effect only elsewhere is on a plateau.

2. Curvature. Each eigenvalue of A is positive, by three times its noise. Or it is flat: it and the
   slope along its eigenvector are within that noise, under short probes and two sets of longer ones,
   and no coordinate that it moves has a plateau within 90% of its value.

3. Step. Newton's step d ends among the probes, and with the decrement D = bᵀA⁻¹b / 2,

       |dᵢ| <= √ε scaleᵢ   and   D <= √ε V + 16 R.

   The scale is |xᵢ|, plus the move at which xᵢ matters as much as all of x does. Once the method
   has been given d and has gained nothing by it, noise is what stops it, and it is enough that one
   of the two holds with 1e-3 in place of √ε.

A fit whose Jacobian has full rank is its own model: if Gauss-Newton's D is within ε f + R, the
probes need only find no way down.

The first probes are the coordinates, √ε of their scale long. Until the test is decided, each further
pass sizes them to raise f equally, and then turns them to the eigenvectors of A, where differences
resolve a weak curvature beside a strong one. For many parameters `newton_cg.py` chooses three probes.

It needs only first derivatives, and is written for NumPy as well as JAX: outside a trace it compiles
nothing but the evaluation of the probes.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxgrad.optimize.branches import only_if, select
from jaxgrad.optimize.convergence import quadratic
from jaxgrad.optimize.convergence.quadratic import CLEAR, Model, Spectrum
from jaxgrad.optimize.linalg import diagonal, times, tolerance
from jaxgrad.optimize.methods.descent import NOISE_ULPS
from jaxgrad.optimize.region import Region

# A measurement is real at this many times its noise.
_SIGNAL = 3
# The accuracy that is asked of a function too noisy for √ε.
LOOSE = 1e-3
# The most passes. The rise that probes aim at grows from ε V to V over them.
_PASSES = 8
# A coordinate is unused if it has no effect this many times further out than its extent.
FAR = 1e3

# How a test stands. `NOISY` is a pass that needed the looser bound, or has a flat direction.
OPEN, PASSED, NOISY, FAILED, PLATEAU = map(np.int32, range(5))
# What the probes are: the coordinates; eigenvectors, no longer than those were; eigenvectors of any
# length; or the coordinates that a flat direction moves, far out.
_COORDINATES, _TURNED, _LENGTHENED, _AFAR = map(np.int32, range(4))


class Candidate(NamedTuple):
    """A point to test, and what the run knows of it."""

    region: Region
    x: Array
    origin: Array
    scale: Array  # No less than that of condition 3, which needs the model.
    progress: Array  # The decrease since the start, over |f|.
    is_stuck: Array  # Whether the step of the last test gained nothing.
    is_fitted: Array  # Whether Gauss-Newton's own model finds nothing to gain.
    can_improve: Array  # False for a fixed rate, which is held to the bound on the step alone.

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
        xp = self.x.__array_namespace__()
        has_vanished = abs(self.x) <= tolerance(self.x) ** 0.5 * xp.minimum(self.extent, 1)
        return xp.where(has_vanished, -self.x, 0)


class Coordinates(NamedTuple):
    """What the last pass along the coordinates found."""

    bracketed: Array  # Condition 1.
    on_plateau: Array  # Whether one failed it because the value does not respond.
    rounding: Array  # R.
    scale: Array
    units: Array  # The move of each that raises f by 1, or 0 if that is not known.
    spacing: Array  # The move of each that just shows in f.


class WayDown(NamedTuple):
    """What a method can do about a point that has failed."""

    step: Array  # Newton's, or if `escapes` a probe that is lower than that would be.
    escapes: Array
    axes: Array  # P, for the inverse Hessian PᵀP.


class Test(NamedTuple):
    probes: Array  # Of the next pass. A row of zeros is left out.
    stage: Array
    coordinates: Coordinates
    way_down: WayDown
    flat_passes: Array  # How many in a row have found the same directions flat.
    passes: Array
    outcome: Array


def begin(probes: Array, scale: Array, rounding: Array, on_plateau: Array) -> Test:
    """Return a test whose first `probes` are the coordinates, if there are as many."""
    stage, zero = _COORDINATES if len(probes) == len(scale) else _TURNED, np.int32(0)
    known = Coordinates(
        ~on_plateau, on_plateau, rounding, scale, 0 * scale, tolerance(scale) * scale
    )
    return Test(probes, stage, known, WayDown(0 * scale, np.False_, probes), zero, zero, OPEN)


class _Pass(NamedTuple):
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
        return self.spectrum.curvatures > _SIGNAL * self.spectrum.curvature_noise

    @property
    def is_concave(self) -> Array:
        return self.spectrum.curvatures < -_SIGNAL * self.spectrum.curvature_noise

    @property
    def is_sloped(self) -> Array:
        return abs(self.spectrum.slopes) > _SIGNAL * self.spectrum.slope_noise

    @property
    def firmness(self) -> Array:
        """The size of each curvature, or a clear multiple of its noise if that is more."""
        _, curvatures, _, noise, _ = self.spectrum
        return noise.__array_namespace__().maximum(abs(curvatures), CLEAR * noise)

    @property
    def brackets(self) -> Array:
        """Whether f slopes upward at both ends of each probe, and about equally."""
        one, other = self.model.outward
        return self.model.is_finite & (8 * one > other) & (8 * other > one)


def advance(
    candidate: Candidate, grad: Array, test: Test, at: Array, values: Array, grads: Array
) -> Test:
    """Take in the `values` and `grads` at the `quadratic.places` of one pass."""
    xp, first = candidate.x.__array_namespace__(), test.stage == _COORDINATES
    model = quadratic.measure(candidate.region, grad, candidate.scale, at, values, grads)
    now = _read(candidate, test, model)
    known = select(first, _by_coordinates(candidate, test, now), test.coordinates)
    after = test._replace(coordinates=known, passes=test.passes + np.int32(1))

    # Nearly every point passes at once, with no flat direction.
    step, decrement, is_among = _newton(now, np.False_)
    is_close, is_near = _is_short(candidate, known, now, step, decrement)
    is_even = diagonal(model.bends) <= xp.maximum(model.own / 2, _SIGNAL * now.noise)
    is_felt = ~model.is_numb | ~model.probes.any(axis=1) | _is_far(candidate, test)
    is_sound = (model.is_finite & xp.where(first, is_felt, is_even)).all()
    # Eigenvectors that span all the coordinates bracket them too.
    spans = model.probes.any(axis=1).sum() == candidate.region.movable(candidate.x, grad).sum()
    holds = (
        is_sound
        & (known.bracketed | (spans & ~first))
        & now.is_curved.all()
        & is_among
        & (is_close | is_near)
    )
    is_fitted = candidate.is_fitted & ~now.is_concave.any() & ~(model.rises < -now.blur).any()
    outcome = xp.where(holds & is_close, PASSED, xp.where(holds | is_fitted, NOISY, OPEN))
    after = after._replace(outcome=xp.where(test.stage == _AFAR, OPEN, outcome))
    return only_if(
        after.outcome == OPEN, lambda: _go_on(candidate, test, after, now, is_sound), after
    )


def _read(candidate: Candidate, test: Test, model: Model) -> _Pass:
    x, known, xp = candidate.x, test.coordinates, candidate.x.__array_namespace__()
    eps, size = float(np.finfo(x.dtype).eps), xp.fmin(candidate.progress, 1) * abs(model.value)
    digits = (eps * x / xp.where(model.probes != 0, model.probes, np.inf)) ** 2
    rounding = xp.where(test.stage == _COORDINATES, (model.own[:, None] * digits).sum(), 0)
    rounding = xp.maximum(rounding, known.rounding)
    terms = xp.where(known.units > 0, xp.sqrt(size) / known.units, 0)
    noise = quadratic.noise_of(model, rounding, terms)
    # In a close fit, the value's noise is that of the far larger model.
    blur = NOISE_ULPS * eps * abs(model.value) + 4 * xp.sqrt(size) * xp.sqrt(rounding)
    least = eps * size + xp.clip(size, 2 * CLEAR * rounding, CLEAR**2 * rounding)
    least = xp.where(least > 0, least, model.own.max())
    is_left_out = xp.where(test.stage == _COORDINATES, model.is_numb, ~model.probes.any(axis=1))
    spectrum = quadratic.diagonalise(model, noise, model.is_finite & ~is_left_out)
    return _Pass(model, noise, spectrum, size, rounding, blur, least)


def _by_coordinates(candidate: Candidate, test: Test, now: _Pass) -> Coordinates:
    """Judge condition 1, for probes that are the coordinates."""
    x, model, xp = candidate.x, now.model, candidate.x.__array_namespace__()
    if len(test.probes) < len(x):
        return test.coordinates
    lengths = abs(diagonal(model.probes))
    is_met = now.brackets | (lengths == 0) | (model.is_numb & _is_far(candidate, test))
    is_deaf = (abs(model.rises) <= now.blur) & (
        (lengths > LOOSE * candidate.extent) | (model.outward == 0)
    )
    is_deaf = is_deaf.any(axis=0)
    on_plateau = ~is_met.all() & (test.coordinates.on_plateau | (is_deaf & ~is_met).any())
    units = xp.where(now.brackets, lengths / xp.sqrt(model.own), 0)
    scale = abs(x) + units * xp.sqrt(now.rounding) / np.finfo(x.dtype).eps
    scale = xp.where(scale > 0, xp.minimum(scale, candidate.scale), candidate.scale)
    spacing = units * xp.sqrt(now.least)
    return Coordinates(is_met.all(), on_plateau, now.rounding, scale, units, spacing)


def _is_far(candidate: Candidate, test: Test) -> Array:
    if len(test.probes) < len(candidate.x):
        return np.False_
    is_long = abs(diagonal(test.probes)) > FAR / 2 * (1 + candidate.extent)
    return is_long & (test.stage == _COORDINATES)


def _newton(now: _Pass, is_flat: Array) -> tuple[Array, Array, Array]:
    """Return Newton's step for |A|, its decrement, and whether it ends among the probes."""
    vectors, curvatures, slopes, noise, _ = now.spectrum
    xp = slopes.__array_namespace__()
    moves = xp.where(is_flat, 0, -slopes / xp.maximum(abs(curvatures), noise))
    shares = (moves[:, None] * vectors).sum(axis=0)
    step = (shares[:, None] * now.model.probes).sum(axis=0)
    return step, -(moves * slopes).sum() / 2, (abs(shares) <= 1).all()


def _is_short(
    candidate: Candidate, known: Coordinates, now: _Pass, step: Array, decrement: Array
) -> tuple[Array, Array]:
    """Judge condition 3: by its tight bounds, and by those for a run that is stuck."""
    xp, tight = step.__array_namespace__(), tolerance(step)
    excess = decrement - CLEAR * now.rounding
    scale = xp.where(candidate.can_improve, known.scale, candidate.scale)
    is_close = (abs(step) <= tight * scale).all()
    is_close &= (excess <= tight * now.size) | ~candidate.can_improve
    is_near = (abs(step) <= LOOSE * scale + tight * xp.minimum(candidate.extent, 1)).all()
    return is_close, candidate.is_stuck & (is_near | (excess <= LOOSE * now.size))


def _go_on(candidate: Candidate, before: Test, test: Test, now: _Pass, is_sound: Array) -> Test:
    """Look for a flat direction, a plateau and a way down, and choose the next probes."""
    x, known, xp = candidate.x, test.coordinates, candidate.x.__array_namespace__()
    model, spectrum, value = now.model, now.spectrum, abs(now.model.value)
    axes = times(spectrum.vectors, model.probes)

    # Only a short probe along an eigenvector shows how little noise its slope has, and that noise
    # must be too small to hide a real decrease.
    hidden = _SIGNAL * spectrum.slope_noise / abs(axes / known.scale).max(axis=1)
    is_flat = ~(now.is_curved | now.is_concave | now.is_sloped) & (test.stage == _TURNED)
    is_flat &= (hidden <= LOOSE * value) | (value <= CLEAR * now.rounding)
    step, decrement, is_among = _newton(now, is_flat)
    is_close, is_near = _is_short(candidate, known, now, step, decrement)
    is_resolved = (model.is_finite & (now.is_curved | is_flat)).all()
    looks_flat = is_sound & known.bracketed & is_resolved & is_among & (is_close | is_near)
    real_step, real_decrement, _ = _newton(now, ~now.is_sloped)
    stays_flat = (test.flat_passes > 0) & ~(now.is_sloped & ~now.is_curved).any()
    stays_flat &= real_decrement - CLEAR * now.rounding <= LOOSE * now.size
    stays_flat &= candidate.is_stuck | (abs(real_step) <= LOOSE * known.scale).all()
    flat_passes = xp.where(looks_flat | stays_flat, test.flat_passes + 1, 0)

    # Where the model is no minimum, a probe may be lower than Newton's step would be.
    rises = xp.where(model.is_finite & ~_is_far(candidate, test), model.rises, 0).ravel()
    escapes = -rises.min() > xp.maximum(decrement, now.blur)
    step = _newton(now, ~now.is_curved & ~now.is_sloped)[0]
    step = xp.where(escapes, model.offsets.reshape(len(rises), -1)[rises.argmin()], step)
    leaps = -model.leap_rise > xp.maximum(xp.minimum(decrement, value) / 2, now.blur)
    step, escapes = xp.where(leaps, model.leap, step), escapes | leaps
    # A method should not be sent along a direction whose curvature is only noise.
    firmness = xp.where(now.is_curved | now.is_sloped, now.firmness, 1)
    way_down = WayDown(step, escapes, axes / xp.sqrt(firmness)[:, None])
    is_futile = (test.passes >= _PASSES) | (is_resolved & ~is_close & ~candidate.is_stuck)
    outcome = xp.where(escapes | (is_futile & (flat_passes == 0)), FAILED, OPEN)
    test = test._replace(way_down=way_down, flat_passes=flat_passes, outcome=outcome)

    test = _with_next_probes(candidate, test, now, axes, decrement)
    # The last probe of a flat direction is as long as x.
    long = axes * (0.9 / abs(axes / candidate.extent).max(axis=1, keepdims=True))
    is_long = (flat_passes == 2) & ~now.is_curved[:, None]
    is_lopsided = (before.flat_passes == 2) & _runs_off(candidate, now)
    outcome = xp.where(is_lopsided, PLATEAU, outcome)
    test = test._replace(probes=xp.where(is_long, long, test.probes), outcome=outcome)
    flat_passes = xp.where(is_lopsided, 0, flat_passes)
    if len(axes) < len(x):
        return test._replace(outcome=xp.where(flat_passes > 2, NOISY, outcome))
    moves = xp.where(~now.is_curved[:, None] & (known.units > 0), abs(axes) / known.units, 0)
    is_moved = (10 * moves > moves.max(axis=1, keepdims=True)).any(axis=0)
    afar = test._replace(probes=xp.diag(xp.where(is_moved, 0.9 * x, 0)), stage=_AFAR)
    test = select(flat_passes > 2, afar, test)
    has_faded = xp.isfinite(model.rises) & (
        abs(model.outward) < LOOSE * (abs(model.rises) - now.blur)
    )
    ended = before._replace(passes=test.passes, outcome=xp.where(has_faded.any(), PLATEAU, NOISY))
    test = test._replace(
        outcome=xp.where(_is_lost(candidate, before, model), PLATEAU, test.outcome)
    )
    return select(before.stage == _AFAR, ended, test)


def _runs_off(candidate: Candidate, now: _Pass) -> Array:
    """Whether a long probe rises on one side only, or rises along the way that x grew."""
    x, S, rises = candidate.x, now.model.probes, now.model.rises
    low, high, travel = abs(rises).min(axis=0), rises.max(axis=0), x - candidate.origin
    along = (S * travel).sum(axis=1, keepdims=True) / (S * S).sum(axis=1, keepdims=True) * S
    was_followed = 2 * abs(travel - along).max(axis=1) < abs(travel).max()
    was_followed &= abs(x).max() > 4 * (1 + abs(candidate.origin).max())
    # A value that has fallen to nothing has no further to go.
    was_followed &= ~(candidate.progress * np.finfo(x.dtype).eps > 1)
    was_followed &= high > now.blur + LOOSE * now.size
    is_long = abs(S / candidate.extent).max(axis=1) > 0.8
    return (is_long & (was_followed | (low + now.blur < LOOSE * high))).any()


def _is_dead(candidate: Candidate, test: Test, model: Model) -> Array:
    """Return which coordinates change nothing when they move by their whole extent."""
    is_long = abs(diagonal(model.probes)) > 0
    is_long &= abs(diagonal(test.probes)) > candidate.extent / 2
    return model.is_numb & is_long & (test.stage == _COORDINATES)


def _is_lost(candidate: Candidate, test: Test, model: Model) -> Array:
    """Whether a dead coordinate had an effect on the way, or has one far off; or all are dead."""
    is_dead = _is_dead(candidate, test, model)
    is_felt_afar = _is_far(candidate, test) & ~model.is_numb
    return ((is_dead & (candidate.x != candidate.origin)) | is_felt_afar).any() | is_dead.all()


def _with_next_probes(
    candidate: Candidate, test: Test, now: _Pass, axes: Array, decrement: Array
) -> Test:
    x, model, known = candidate.x, now.model, test.coordinates
    xp, tight, extent = x.__array_namespace__(), tolerance(x), candidate.extent
    first, exists = test.stage == _COORDINATES, model.probes.any(axis=1)
    # They aim at a rise that grows with each pass, and that brackets Newton's step. Downhill, they
    # aim at a fall that the value can show.
    done = (test.passes - 1).astype(x.dtype)
    growth = tight ** (-2 * done / xp.where(candidate.is_stuck, 5, _PASSES).astype(x.dtype))
    aim = xp.maximum(now.least * 2**done, tight**2 * now.size * growth)
    aim = xp.maximum(aim, CLEAR * xp.minimum(decrement, LOOSE * now.size))
    fall = xp.maximum(aim, CLEAR * now.blur + tight * abs(model.value))

    # A probe that has left a narrow peak has no slope, but the value shows that it was too long.
    shown = xp.maximum(model.own, 2 * (abs(model.rises).max(axis=0) - abs(model.slopes) - now.blur))
    factors = xp.sqrt(xp.where(model.outward.max(axis=0) > 0, aim, fall) / shown)
    is_sized = ~exists | ((factors < 1 / tight) & (model.own > CLEAR * now.noise))
    factors = xp.maximum(factors, (exists & model.is_numb).any())
    factors = xp.where(model.is_finite, xp.fmin(factors, 1 / tight), tight**0.5)
    resized = factors[:, None] * test.probes
    resized = xp.where(now.brackets[:, None], resized, _capped(resized, 1 + extent))
    if len(resized) == len(x):
        # A numb coordinate is probed out to its extent, then far off, and then no more.
        lengths = xp.clip(abs(diagonal(test.probes)) / tight**0.5, tight * extent, extent)
        lengths = xp.where(_is_dead(candidate, test, model), FAR * (1 + extent), lengths)
        is_unused = ~exists | _is_far(candidate, test)
        further = xp.diag(xp.where(is_unused, 0, lengths))
        resized, is_sized = (
            xp.where((first & model.is_numb)[:, None], further, resized),
            is_sized | is_unused,
        )

    turned = axes * xp.sqrt(xp.where(now.is_concave, fall, aim) / now.firmness)[:, None]
    short = xp.maximum(abs(resized).sum(axis=0), tight * known.scale)
    turned = _capped(turned, xp.where(first, short, 1 + extent + known.spacing / tight))
    is_local = abs(model.rises) <= abs(model.matrix).max(axis=1) + abs(model.slopes) + now.blur
    is_ready = (known.bracketed & is_sized.all()) | (now.is_concave.any() & is_local.all())
    turns = ~first | is_ready | (2 * test.passes > _PASSES)
    turns &= model.is_finite.all()
    stage = xp.where(first, xp.where(turns, _TURNED, _COORDINATES), _LENGTHENED)
    return test._replace(probes=xp.where(turns, turned, resized), stage=stage)


def _capped(probes: Array, most: Array) -> Array:
    """Shorten each probe that would move a coordinate by more than its `most`."""
    return probes / abs(probes / most).max(axis=1, keepdims=True, initial=1)
