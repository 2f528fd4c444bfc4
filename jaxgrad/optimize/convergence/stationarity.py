"""The convergence test: is x the minimum of a local quadratic model that probes confirm?

The gradient is evaluated at x ± s for each of k probes s, the rows of S, over the coordinates that
no bound holds. Central differences Y, and second differences Z, give the model and its noise:

    f(x + Sᵀc) ≈ f + bᵀc + cᵀAc / 2,    b = S g,    A = S Yᵀ,    noise of row j: max over m |sⱼᵀzₘ|.

With ε the machine precision, V = min(|f|, the decrease since the start), and R = Σ Hᵢᵢ (ε xᵢ)² what
rounding x does to f, the point has converged when all of these hold:

1. Bracket. Along each coordinate, f slopes upward on both sides of x. A coordinate with no effect
   at any distance is left out. One that has an effect only elsewhere is on a plateau.
2. Curvature. Each eigenvalue of A is positive, by three times its noise; or it is within that
   noise, and so is the slope along its eigenvector.
3. Newton's step d = -Sᵀ A⁻¹b ends among the probes, and with the decrement D = bᵀA⁻¹b / 2,

       |dᵢ| <= √ε scaleᵢ   and   D <= √ε V + R.

   Once the method has been given d and has gained nothing by it, noise is what stops it, and it is
   enough that one of the two holds with 1e-3 in place of √ε.

The first probes are the coordinates, √ε of their scale long. Until the test is decided, each further
pass sizes them to raise f equally, and then turns them to the eigenvectors of A, where differences
resolve a weak curvature beside a strong one. For many parameters `newton_cg.py` chooses a few probes.

Only first derivatives are needed. It is written for NumPy as well as JAX, so that outside a trace
it compiles nothing but the evaluation of the probes.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxgrad.optimize.linalg import times, tolerance
from jaxgrad.optimize.methods.descent import NOISE_ULPS
from jaxgrad.optimize.region import Region

# A measurement is real at this many times its noise.
_SIGNAL = 3
# The accuracy that is asked of a function too noisy for √ε.
LOOSE = 1e-3
# The shortest probe, in last digits of x. The ratio of its signal to its noise is about the same.
_PROBE_ULPS = 16
# The most passes. The rise that probes aim at grows from ε V to V over them.
_PASSES = 8
_FLAT_PASSES = 2
# A coordinate is unused if it has no effect this many times further out than 1 + |x|.
_FAR = 1e3

# How a test stands. `NOISY` is a pass that needed the looser bound, or left an eigenvalue at zero.
OPEN, PASSED, NOISY, FAILED, PLATEAU = map(np.int32, range(5))
# What the probes are: the coordinates; eigenvectors, no longer than those were; eigenvectors of any
# length; or the coordinates that a flat direction moves, far out.
_COORDINATES, _TURNED, _LENGTHENED, _AFAR = map(np.int32, range(4))


class Candidate(NamedTuple):
    """A point to test, and what the run knows of it."""

    region: Region
    x: Array
    origin: Array
    scale: Array
    progress: Array  # V / |f|.
    is_stuck: Array  # Whether the step of the last test gained nothing.
    is_fitted: Array  # Whether Gauss-Newton's own model meets condition 3.
    can_improve: Array  # False for a fixed rate, which is held to the bound on the step alone.

    @property
    def extent(self) -> Array:
        """A move of each coordinate that is large for it."""
        size = abs(self.x) + abs(self.origin)
        return size + (size == 0)


class Test(NamedTuple):
    """What the passes so far have found."""

    probes: Array  # Of the next pass. A row of zeros is left out.
    stage: Array
    bracketed: Array  # Whether the coordinates met condition 1.
    on_plateau: Array  # Whether one failed it because the value does not respond.
    rounding: Array  # R.
    scale: Array
    units: Array  # The move of each coordinate that raises f by 1, or 0 if that is not known.
    spacing: Array  # The move that just shows in f.
    flat_passes: Array
    step: Array  # Newton's, or if `escapes` a probe that is lower than that would be.
    escapes: Array
    axes: Array  # P, for the inverse Hessian PᵀP.
    passes: Array
    outcome: Array


def begin(probes: Array, scale: Array, rounding: Array, on_plateau: Array) -> Test:
    """Return a test whose first `probes` are the coordinates, if there are as many."""
    stage = _COORDINATES if len(probes) == len(scale) else _TURNED
    found = (
        ~on_plateau,
        on_plateau,
        rounding,
        scale,
        0 * scale,
        tolerance(scale) * scale,
        np.int32(0),
    )
    return Test(probes, stage, *found, 0 * scale, np.False_, probes, np.int32(0), OPEN)


def places(candidate: Candidate, grad: Array, test: Test) -> Array:
    """Return where to evaluate: at x, at x + S, and at x - S."""
    region, x, xp = candidate.region, candidate.x, candidate.x.__array_namespace__()
    probes = xp.where(region.movable(x, grad) & xp.isfinite(test.probes), test.probes, 0)
    offsets = xp.concatenate([xp.zeros_like(x)[None], probes, -probes])
    return region.confine(x + offsets, x, region.projected_gradient(x, grad))


class _Model(NamedTuple):
    """What one pass measured. The axes of its arrays are the two sides, the probes, and x."""

    value: Array
    offsets: Array  # As rounding and bounds left them.
    rises: Array  # Of the value.
    outward: (
        Array  # The slope at each end, away from x. A side that a bound blocks has the other's.
    )
    probes: Array  # S.
    slopes: Array  # b.
    matrix: Array  # A.
    bends: Array  # |S Zᵀ|.
    noise: Array
    rounding: Array  # R.
    is_finite: Array
    is_numb: Array  # Whether the probe changed nothing at all.

    @property
    def own(self) -> Array:
        """The size of each probe's own curvature."""
        return abs(self.matrix.diagonal())


def _measure(
    candidate: Candidate, grad: Array, test: Test, at: Array, values: Array, grads: Array
) -> _Model:
    region, x, xp = candidate.region, candidate.x, candidate.x.__array_namespace__()
    values, count, eps = region.penalised(at, values), len(at) // 2, np.finfo(x.dtype).eps
    free = region.movable(x, grad)
    slope = xp.where(free, region.projected_gradient(x, grads[0]), 0)
    offsets = (at[1:] - x).reshape(2, count, -1)
    changes = xp.where(free, grads[1:] - grads[0], 0).reshape(2, count, -1)
    rises = (values[1:] - values[0]).reshape(2, count)
    is_finite = xp.isfinite(changes.sum(axis=(0, 2)) + rises.sum(axis=0))
    outward = (offsets * (slope + changes)).sum(axis=2)
    changes = xp.where(is_finite[:, None], changes, 0)
    is_numb = is_finite & ~(changes.any(axis=(0, 2)) | rises.any(axis=0) | outward.any(axis=0))
    lengths = abs(offsets / candidate.scale).sum(axis=2)
    is_open = 4 * lengths >= 3 * lengths.max(axis=0)

    S, Y = (offsets[0] - offsets[1]) / 2, (changes[0] - changes[1]) / 2
    Z = xp.where(is_open.all(axis=0)[:, None], (changes[0] + changes[1]) / 2, 0)
    A, bends = times(S, Y.T), abs(times(S, Z.T))
    grains = abs(A.diagonal()) * ((eps * x / xp.where(S != 0, S, np.inf)) ** 2).sum(axis=1)
    rounding = xp.maximum(xp.where(test.stage == _COORDINATES, grains.sum(), 0), test.rounding)
    # A probe's own second difference may be a kink, so only the others count as noise. They are
    # few, and may all miss the rounding of x, or that of the gradient itself.
    noise = xp.where(np.eye(count, dtype=bool), 0, bends).max(axis=1)
    noise = xp.maximum(noise, xp.sqrt(abs(A.diagonal())) * xp.sqrt(rounding) / 4)
    size = candidate.progress * abs(values[0])
    sums = xp.where(test.units > 0, xp.sqrt(size) / test.units / 4, 0)
    noise += eps * (abs(S) * (sums + abs(slope) + abs(Y).max(axis=0))).sum(axis=1)
    outward, b = xp.where(is_open, outward, outward[::-1]), (S * slope).sum(axis=1)
    return _Model(
        values[0], offsets, rises, outward, S, b, A, bends, noise, rounding, is_finite, is_numb
    )


class _Spectrum(NamedTuple):
    """The model along the eigenvectors of A, once that is scaled to a unit diagonal."""

    vectors: Array  # As rows, in units of the probes. Those of probes left out are zero.
    axes: Array  # The same in units of x.
    curvatures: Array
    slopes: Array
    curvature_noise: Array
    slope_noise: Array


def _diagonalise(model: _Model) -> _Spectrum:
    A, noise, xp = model.matrix, model.noise, model.matrix.__array_namespace__()
    info, count, used = np.finfo(A.dtype), len(A), model.is_finite & ~model.is_numb
    least = _PROBE_ULPS * noise + info.eps * abs(A).max(axis=1) + info.tiny
    inverse = xp.where(used, xp.maximum(model.own, least) ** -0.5, 0)

    def scaled(matrix: Array) -> Array:
        return inverse[:, None] * matrix * inverse

    # Each entry was measured twice, and the row with less noise has the better one.
    A = xp.where(noise[:, None] < noise, A, xp.where(noise[:, None] > noise, A.T, (A + A.T) / 2))
    # Probes that are left out get an eigenvalue that no other can have.
    apart = xp.diag(xp.where(used, 0, 4 * count)).astype(A.dtype)
    curvatures, vectors = xp.linalg.eigh(xp.clip(scaled(A), -2, 2) + apart)
    vectors = xp.where((curvatures < 3 * count)[:, None], vectors.T, 0)
    shares, vectors = vectors**2, vectors * inverse
    errors = (times(shares, scaled(xp.minimum(noise[:, None], noise)) ** 2) * shares).sum(axis=1)
    # A straight probe of a curved valley climbs its wall, which is no curvature of its floor.
    climbs = model.bends / xp.sqrt(xp.maximum(model.own, noise) + info.tiny)[:, None] * inverse
    walls = 2 * (xp.where(np.eye(count, dtype=bool), 0, climbs) ** 2).sum(axis=0)
    return _Spectrum(
        vectors,
        times(vectors, model.probes),
        curvatures,
        (vectors * model.slopes).sum(axis=1),
        xp.sqrt(errors) + (shares * walls).sum(axis=1) + count * info.eps,
        (abs(vectors) * noise).sum(axis=1),
    )


def advance(
    candidate: Candidate, grad: Array, test: Test, at: Array, values: Array, grads: Array
) -> Test:
    """Take in the `values` and `grads` at the `places` of one pass."""
    x, xp = candidate.x, candidate.x.__array_namespace__()
    eps, tight = float(np.finfo(x.dtype).eps), tolerance(x)
    model = _measure(candidate, grad, test, at, values, grads)
    spectrum = _diagonalise(model)
    vectors, axes, curvatures, slopes, curvature_noise, slope_noise = spectrum
    value, rounding, size = abs(model.value), model.rounding, candidate.progress * abs(model.value)
    # The least change that the value can show, and the least rise that probes aim at.
    blur = NOISE_ULPS * eps * value + 4 * xp.sqrt(size) * xp.sqrt(rounding)
    least = eps * size + xp.clip(size, 2 * _PROBE_ULPS * rounding, _PROBE_ULPS**2 * rounding)
    least = xp.where(least > 0, least, model.own.max())

    # Condition 1. A numb coordinate is probed out to its extent, and then far away.
    first, exists = test.stage == _COORDINATES, model.probes.any(axis=1)
    reach = abs(test.probes / candidate.extent).max(axis=1)
    is_far = first & (abs(test.probes / (1 + candidate.extent)).max(axis=1) > _FAR / 2)
    is_dead = exists & model.is_numb & (reach > 1 / 2)
    is_unused = ~exists | (is_dead & is_far)
    rises_evenly = model.is_finite & (8 * model.outward.min(axis=0) > model.outward.max(axis=0))
    has_moved = ((test.probes != 0) & (x != candidate.origin)).any(axis=1)
    is_lost = ((is_dead & has_moved) | (is_far & ~model.is_numb)).any() | is_dead.all()
    is_deaf = ~is_unused & (abs(model.rises).min(axis=0) <= blur) & (reach > LOOSE)
    bracketed = xp.where(first, (rises_evenly | is_unused).all(), test.bracketed)
    on_plateau = ~bracketed & (test.on_plateau | (first & (is_deaf & ~rises_evenly).any()))
    # The move of each coordinate that raises the value by 1.
    units = abs(model.probes) / xp.sqrt(xp.where(rises_evenly, model.own, np.inf))[:, None]
    units = xp.where(first, units.sum(axis=0), test.units)
    balanced = xp.minimum(abs(x) + units * xp.sqrt(rounding) / eps, candidate.scale)
    scale = xp.where(first, xp.where(balanced > 0, balanced, candidate.scale), test.scale)

    # Condition 2. Only a short probe along an eigenvector shows how little noise its slope has,
    # and that noise must be too small to hide a real decrease.
    is_curved = curvatures > _SIGNAL * curvature_noise
    is_level = (abs(curvatures) <= _SIGNAL * curvature_noise) & (test.stage == _TURNED)
    hidden = _SIGNAL * slope_noise / abs(axes / scale).max(axis=1)
    is_level &= abs(slopes) <= _SIGNAL * slope_noise
    is_level &= (hidden <= LOOSE * value) | (value <= _PROBE_ULPS * rounding)
    is_even = first | (model.bends.diagonal() <= xp.maximum(model.own / 2, _SIGNAL * model.noise))
    is_known = (model.is_finite & (is_curved | is_level) & (is_unused | ~model.is_numb)).all()

    # Condition 3.
    moves = xp.where(is_level, 0, -slopes / xp.maximum(abs(curvatures), curvature_noise))
    step, decrement = (moves[:, None] * axes).sum(axis=0), -(moves * slopes).sum() / 2
    is_among = abs((moves[:, None] * vectors).sum(axis=0)).max() <= 1
    excess = decrement - _PROBE_ULPS * rounding
    is_close = (abs(step) <= tight * xp.where(candidate.can_improve, scale, candidate.scale)).all()
    is_close &= (excess <= tight * size) | ~candidate.can_improve
    is_near = (abs(step) <= LOOSE * scale + tight * xp.minimum(candidate.extent, 1)).all()
    is_near = candidate.is_stuck & (is_near | (excess <= LOOSE * size))
    holds = bracketed & is_known & is_even.all() & is_among & (is_close | is_near)

    # Where the model is no minimum, a probe may be lower than Newton's step would be.
    rises = xp.where(model.is_finite & ~is_far, model.rises, 0).ravel()
    escapes = -rises.min() > xp.maximum(decrement, blur)
    step = xp.where(escapes, model.offsets.reshape(len(rises), -1)[rises.argmin()], step)
    # A flat direction must stay so under longer probes.
    is_real = abs(slopes) > _SIGNAL * slope_noise
    promised = -xp.where(is_real, moves * slopes, 0).sum() / 2 - _PROBE_ULPS * rounding
    stays = (test.flat_passes > 0) & ~(is_real & ~is_curved).any() & (promised <= LOOSE * size)
    flat_passes = xp.where(stays | (holds & is_level.any()), test.flat_passes + 1, 0)
    is_flat, holds = flat_passes > _FLAT_PASSES, holds & ~is_level.any()
    passes = test.passes + np.int32(1)
    has_failed = (passes >= _PASSES) | (is_known & ~is_close & ~candidate.is_stuck)
    has_failed = escapes | (has_failed & (flat_passes == 0))
    outcome = xp.where(holds & is_close, PASSED, NOISY)
    is_concave = curvatures < -_SIGNAL * curvature_noise
    is_fitted = candidate.is_fitted & ~escapes & ~is_concave.any()
    outcome = xp.where(holds | is_fitted | is_flat, outcome, xp.where(has_failed, FAILED, OPEN))

    # The next probes aim at a rise that grows with each pass, and brackets Newton's step.
    growth = eps ** (
        -test.passes.astype(x.dtype) / xp.where(candidate.is_stuck, 5, _PASSES).astype(x.dtype)
    )
    aim = xp.maximum(least * 2 ** test.passes.astype(x.dtype), eps * size * growth)
    aim = xp.maximum(aim, _PROBE_ULPS * xp.minimum(decrement, LOOSE * size))
    visible = xp.maximum(aim, _PROBE_ULPS * blur + tight * value)  # Downhill, at a fall that the value can show.
    shown = xp.maximum(model.own, 2 * (abs(model.rises).max(axis=0) - abs(model.slopes) - blur))
    factors = xp.sqrt(xp.where(model.outward.max(axis=0) > 0, aim, visible) / shown)
    is_sized = (factors < 1 / tight) & (model.own > _PROBE_ULPS * model.noise)
    factors = xp.maximum(factors, (exists & model.is_numb).any())
    factors = xp.where(model.is_finite, xp.fmin(factors, 1 / tight), tight**0.5)
    resized = factors[:, None] * test.probes
    resized = xp.where(rises_evenly[:, None], resized, _capped(resized, 1 + candidate.extent))
    further = xp.clip(abs(test.probes) * tight**-0.5, tight * candidate.extent, candidate.extent)
    further = xp.where(is_dead[:, None], _FAR * (1 + candidate.extent), further)
    resized = xp.where((first & model.is_numb)[:, None], xp.sign(test.probes) * further, resized)
    resized = xp.where(is_unused[:, None], 0, resized)

    firmness = xp.maximum(abs(curvatures), _PROBE_ULPS * curvature_noise)
    turned = axes * xp.sqrt(xp.where(is_concave, visible, aim) / firmness)[:, None]
    short = xp.maximum(abs(resized).sum(axis=0), tight * scale)
    turned = _capped(turned, xp.where(first, short, 1 + candidate.extent + test.spacing / tight))
    turns = ~first | (bracketed & (is_sized | is_unused).all()) | (2 * passes > _PASSES)
    turns &= model.is_finite.all()
    probes = xp.where(turns, turned, resized)
    stage = xp.where(first, xp.where(turns, _TURNED, _COORDINATES), _LENGTHENED)
    spacing = xp.where(first, units * xp.sqrt(least), test.spacing)
    if len(probes) == len(x):
        looks_afar = is_flat & ~holds & ~is_fitted
        shares = xp.where(~is_curved[:, None] & (spacing > 0), abs(axes) / spacing, 0)
        is_involved = (10 * shares > shares.max(axis=1, keepdims=True)).any(axis=0)
        probes = xp.where(looks_afar, xp.diag(0.9 * is_involved.astype(x.dtype) * x), probes)
        stage, outcome = xp.where(looks_afar, _AFAR, stage), xp.where(looks_afar, OPEN, outcome)
    outcome = xp.where(first & is_lost, PLATEAU, outcome)
    found = bracketed, on_plateau, rounding, scale, units, spacing, flat_passes, step, escapes
    after = Test(probes, stage, *found, axes / xp.sqrt(firmness)[:, None], passes, outcome)

    has_faded = xp.isfinite(model.rises) & (abs(model.outward) < LOOSE * (abs(model.rises) - blur))
    ended = test._replace(passes=passes, outcome=xp.where(has_faded.any(), PLATEAU, NOISY))
    return Test(*(xp.where(test.stage == _AFAR, *pair) for pair in zip(ended, after, strict=True)))


def _capped(probes: Array, most: Array) -> Array:
    """Shorten each probe that would move a coordinate by more than its `most`."""
    return probes / abs(probes / most).max(axis=1, keepdims=True, initial=1)
