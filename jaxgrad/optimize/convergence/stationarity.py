"""The convergence test: is x the minimum of a local quadratic model that probes confirm?

`quadratic.py` measures the model, f + bᵀc + cᵀAc / 2, over the coordinates that no bound holds.
With ε the machine precision, V = min(|f|, the decrease since the start), and R = Σ Hᵢᵢ (ε xᵢ)² what
rounding x does to f, the point has converged when all three of these hold.

1. Bracket. Along each coordinate, or else each eigenvector, f slopes upward on both sides of x, and
   about equally. A coordinate that has no effect at any distance is left out. One that has an
   effect only elsewhere is on a plateau.

2. Curvature. Each eigenvalue of A is positive, by three times its noise; or its direction is flat.
   Flat means that curvature and slope are within that noise under a short probe, and the slope
   stays so under longer ones. It is harmless unless a move of 90% of x shows a plateau: f rises on
   one side only, or along a way that the run has followed, or a coordinate's slope fades away.

3. Step. Newton's step d ends among the probes, and with the decrement D = bᵀA⁻¹b / 2,

       |dᵢ| <= √ε scaleᵢ   and   D <= √ε V + 4 R.

   The scale is |xᵢ|, plus the move at which xᵢ matters as much as all of x does, up to 1. Once the
   method has been given d and has gained nothing by it, noise is what stops it. Then either of

       |dᵢ| <= 1e-3 scaleᵢ + √ε min(extentᵢ, 1)   or   D <= 1e-3 V + 16 R

   is enough. A fixed rate cannot be given d, and is held to the first bound on it alone.

A fit whose Jacobian has full rank is its own model: if Gauss-Newton's D is within ε f + R, the
probes need only find no slope and no way down. A root whose backward error is a few ε needs none.

`passes.py` chooses the probes. For many parameters `newton_cg.py` chooses only three, so that no
coordinate is probed alone. `confirm.py` turns the outcome into a status.
All this needs only first derivatives, and is written for NumPy as well as JAX, so outside a trace
it compiles nothing but the evaluation of the probes.
"""

import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace, only_if, select
from jaxgrad.optimize.convergence import quadratic
from jaxgrad.optimize.convergence.passes import (
    AFAR,
    COORDINATES,
    FAILED,
    FAR,
    LENGTHENED,
    LOOSE,
    MOST_PASSES,
    NOISY,
    OPEN,
    PASSED,
    PLATEAU,
    SIGNAL,
    TURNED,
    Candidate,
    Coordinates,
    Pass,
    Scalar,
    Test,
    WayDown,
    are_far,
    are_insensitive,
    read,
    with_next_probes,
)
from jaxgrad.optimize.convergence.quadratic import CLEAR, Model
from jaxgrad.optimize.linalg import diagonal, times, tolerance

# The longest probe, as a share of x. It changes no sign, so it stays in the usual domains.
_LONG = 0.9
# From a random start, the growths of a few dozen coordinates seldom differ by this factor.
_DRIFT = 1e5


def advance(
    candidate: Candidate, grad: Array, test: Test, at: Array, values: Array, grads: Array
) -> Test:
    """Take in the `values` and `grads` at the `quadratic.places` of one pass."""
    xp, first = namespace(candidate.x), test.stage == COORDINATES
    model = quadratic.measure(candidate.region, grad, candidate.scale, at, values, grads)
    now = read(candidate, test, model)
    known = select(first, _by_coordinates(candidate, test, now), test.coordinates)
    after = test._replace(coordinates=known, passes=test.passes + np.int32(1))

    # Nearly every point passes at once, with no flat direction.
    step, decrement, is_among = _newton(now, np.False_)
    is_close, is_near = _is_short(candidate, known, now, step, decrement)
    is_even = diagonal(model.bends) <= xp.maximum(model.own / 2, SIGNAL * now.noise)
    is_felt = ~model.has_no_effect | ~model.probes.any(axis=1) | are_far(candidate, test)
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
    # One vast residual can hide all the others from that model.
    is_fitted &= (abs(model.slopes) <= CLEAR * (model.own + now.noise)).all() & (test.passes == 0)
    outcome = xp.where(holds & is_close, PASSED, xp.where(holds | is_fitted, NOISY, OPEN))
    after = after._replace(outcome=xp.where(test.stage == AFAR, OPEN, outcome))
    return only_if(
        after.outcome == OPEN, lambda: _go_on(candidate, test, after, now, is_sound), after
    )


def _by_coordinates(candidate: Candidate, test: Test, now: Pass) -> Coordinates:
    """Judge condition 1, for probes that are the coordinates."""
    x, model, xp = candidate.x, now.model, namespace(candidate.x)
    if len(test.probes) < len(x):
        return test.coordinates
    lengths = abs(diagonal(model.probes))
    is_met = now.brackets | (lengths == 0) | (model.has_no_effect & are_far(candidate, test))
    is_unresolved = (abs(model.rises) <= now.blur) & (
        (lengths > LOOSE * candidate.extent) | (model.outward == 0)
    )
    is_unresolved = is_unresolved.any(axis=0)
    on_plateau = ~is_met.all() & (test.coordinates.on_plateau | (is_unresolved & ~is_met).any())
    units = xp.where(now.brackets, lengths / xp.sqrt(model.own), 0)
    scale = abs(x) + units * xp.sqrt(now.rounding) / np.finfo(x.dtype).eps
    scale = xp.where(scale > 0, xp.minimum(scale, candidate.scale), candidate.scale)
    spacing = units * xp.sqrt(now.least)
    return Coordinates(is_met.all(), on_plateau, now.rounding, scale, units, spacing)


def _newton(now: Pass, is_flat: Scalar) -> tuple[Array, Array, Array]:
    """Return Newton's step for |A|, its decrement, and whether it ends among the probes."""
    vectors, curvatures, slopes, noise, _ = now.spectrum
    xp = namespace(slopes)
    moves = xp.where(is_flat, 0, -slopes / xp.maximum(abs(curvatures), noise))
    shares = (moves[:, None] * vectors).sum(axis=0)
    step = (shares[:, None] * now.model.probes).sum(axis=0)
    # The probe of a flat direction may be of any length.
    is_among = (abs(shares) <= 1) | (is_flat.any() & (now.model.own <= CLEAR * now.noise))
    return step, -(moves * slopes).sum() / 2, is_among.all()


def _is_short(
    candidate: Candidate, known: Coordinates, now: Pass, step: Array, decrement: Array
) -> tuple[Array, Array]:
    """Judge condition 3: by its tight bounds, and by those for a run that is stuck."""
    xp, tight = namespace(step), tolerance(step)
    excess = decrement - xp.where(candidate.is_stuck, CLEAR * now.rounding, 4 * now.rounding)
    scale = xp.where(candidate.can_improve, known.scale, candidate.scale)
    is_close = (abs(step) <= tight * scale).all()
    is_close &= (excess <= tight * now.size) | ~candidate.can_improve
    is_near = (abs(step) <= LOOSE * scale + tight * xp.minimum(candidate.extent, 1)).all()
    return is_close, candidate.is_stuck & (is_near | (excess <= LOOSE * now.size))


def _go_on(candidate: Candidate, before: Test, test: Test, now: Pass, is_sound: Array) -> Test:
    """Return `test` after a pass that has not simply passed: failed, or with its next probes."""
    xp, axes = namespace(candidate.x), times(now.spectrum.vectors, now.model.probes)
    is_flat = _is_flat(test, now, axes)
    step, decrement, is_among = _newton(now, is_flat)
    is_close, is_near = _is_short(candidate, test.coordinates, now, step, decrement)
    is_resolved = (now.model.is_finite & (now.is_curved | is_flat)).all()
    holds = is_sound & test.coordinates.bracketed & is_resolved & is_among & (is_close | is_near)
    flat_passes = xp.where(holds | _stays_flat(candidate, test, now), test.flat_passes + 1, 0)

    way_down = _way_down(candidate, test, now, axes, decrement)
    is_futile = (test.passes >= MOST_PASSES) | (is_resolved & ~is_close & ~candidate.is_stuck)
    outcome = xp.where(way_down.escapes | (is_futile & (flat_passes == 0)), FAILED, OPEN)
    test = test._replace(way_down=way_down, flat_passes=flat_passes, outcome=outcome)
    test = with_next_probes(candidate, test, now, axes, decrement)
    return _look_afar(candidate, before, test, now, axes)


def _is_flat(test: Test, now: Pass, axes: Array) -> Array:
    """Return which eigenvectors have neither curvature nor slope.

    Only a short probe along one shows how little noise its slope has. Where rounding is a visible
    share of the value, but not all of it, that noise must be too small to hide a real decrease.
    """
    hidden = SIGNAL * now.spectrum.slope_noise / abs(axes / test.coordinates.scale).max(axis=1)
    value = abs(now.model.value)
    is_blurred = (now.rounding > LOOSE**2 * value) & (value > CLEAR * now.rounding)
    is_quiet = ~is_blurred | (hidden <= LOOSE * value)
    return ~(now.is_curved | now.is_concave | now.is_sloped) & is_quiet & (test.stage == TURNED)


def _stays_flat(candidate: Candidate, test: Test, now: Pass) -> Array:
    """Whether longer probes of flat directions have found no slope that matters."""
    step, decrement, _ = _newton(now, ~now.is_sloped)
    is_short = candidate.is_stuck | (abs(step) <= LOOSE * test.coordinates.scale).all()
    is_small = decrement - candidate.is_stuck * now.rounding <= LOOSE * now.size
    is_level = ~now.is_curved.all() & ~(now.is_sloped & ~now.is_curved).any()
    return (test.flat_passes > 0) & is_level & is_short & is_small


def _way_down(
    candidate: Candidate, test: Test, now: Pass, axes: Array, decrement: Array
) -> WayDown:
    """Return Newton's step; or a probe, or the leap to zero, that is lower than that would be."""
    model, xp, is_real = now.model, namespace(axes), now.is_curved | now.is_sloped
    rises = xp.where(model.is_finite & ~are_far(candidate, test), model.rises, 0).ravel()
    lowest = model.offsets.reshape(len(rises), -1)[rises.argmin()]
    # A run that is stuck has had Newton's step, and any lower probe is better than that.
    escapes = -rises.min() > xp.maximum(xp.where(candidate.is_stuck, 0, decrement), now.blur)
    leaps = -model.leap_rise > xp.maximum(xp.minimum(decrement, abs(model.value)) / 2, now.blur)
    leaps |= (model.value > 0) & (model.leap_rise == -model.value)  # Zero is no noise.
    step = xp.where(leaps, model.leap, xp.where(escapes, lowest, _newton(now, ~is_real)[0]))
    # A method should not be sent far along a direction whose curvature is only noise.
    return WayDown(
        step, escapes | leaps, axes / xp.sqrt(xp.where(is_real, now.firmness, 1))[:, None]
    )


def _look_afar(candidate: Candidate, before: Test, test: Test, now: Pass, axes: Array) -> Test:
    """Tell a harmless flat direction from a plateau: probe it at length, then its coordinates."""
    x, model, units, xp = candidate.x, now.model, test.coordinates.units, namespace(axes)
    is_flat = ~now.is_curved[:, None]
    long = axes * (_LONG / abs(axes / candidate.extent).max(axis=1, keepdims=True))
    test = test._replace(probes=xp.where(is_flat & (test.flat_passes == 2), long, test.probes))
    moves = xp.where(is_flat & (units > 0), abs(axes) / units, 0)
    is_moved = (10 * moves > moves.max(axis=1, keepdims=True)).any(axis=0)
    is_long = abs(model.probes / candidate.extent).max(axis=1) > _LONG**2
    low, high = abs(model.rises).min(axis=0), model.rises.max(axis=0)
    is_lopsided = (low + now.blur < LOOSE * high) & (low <= now.blur + now.size)
    rises = high > now.blur + LOOSE * now.size
    has_run_off = (before.flat_passes == 2) & _was_followed(candidate, model, is_moved, rises)
    is_lost = is_long & (is_lopsided | has_run_off)
    is_lost = is_lost.any() & is_flat.any() & (before.stage == LENGTHENED) & ~test.way_down.escapes
    if len(axes) < len(x):
        outcome = xp.where(test.flat_passes > 2, NOISY, test.outcome)
        return test._replace(outcome=xp.where(is_lost, PLATEAU, outcome))

    afar = test._replace(probes=xp.diag(xp.where(is_moved, _LONG * x, 0)), stage=AFAR)
    test = select(test.flat_passes > 2, afar, test)
    is_lost |= _is_lost(candidate, before, model)
    test = test._replace(outcome=xp.where(is_lost, PLATEAU, test.outcome))
    # Any term can be made to vanish. This one was about to, if that costs less than V.
    has_faded = abs(model.outward) < LOOSE * (abs(model.rises) - now.blur)
    has_faded &= abs(model.rises) < now.size
    ended = before._replace(passes=test.passes, outcome=xp.where(has_faded.any(), PLATEAU, NOISY))
    return select(before.stage == AFAR, ended, test)


def _was_followed(candidate: Candidate, model: Model, is_moved: Array, rises: Array) -> Array:
    """Return whether x grew along each probe, or the coordinates that are moved drifted apart.

    A method wanders some way along a level valley, so more is asked unless the probe `rises`.
    """
    x, origin, S = candidate.x, candidate.origin, model.probes
    travel = x - origin
    along = (S * travel).sum(axis=1, keepdims=True) / (S * S).sum(axis=1, keepdims=True) * S
    has_grown = 2 * abs(travel - along).max(axis=1) < abs(travel).max()
    has_grown &= abs(x).max() > namespace(x).where(rises, 4, FAR) * (1 + abs(origin).max())
    ratios, counts = abs(x / origin), is_moved & (origin != 0)
    has_drifted = ratios.max(where=counts, initial=0) > _DRIFT * ratios.min(where=counts, initial=1)
    # A value that has fallen to nothing has no further to go.
    return (has_grown | (has_drifted & rises)) & ~(candidate.progress * np.finfo(x.dtype).eps > 1)


def _is_lost(candidate: Candidate, test: Test, model: Model) -> Array:
    """Whether a coordinate with no effect had one on the way, or has one far off; or none has."""
    is_insensitive = are_insensitive(candidate, test, model)
    is_felt_afar = are_far(candidate, test) & ~model.has_no_effect
    return (
        (is_insensitive & (candidate.x != candidate.origin)) | is_felt_afar
    ).any() | is_insensitive.all()
