"""Finite-difference Newton-CG: the few probes that test a point with many parameters.

Conjugate gradients solve H d = -g. Each product is a difference of gradients over a move v that is
√ε of the scale long,

    H v ≈ g(x + v) - g(x),

and they start from a random move, so that they meet negative curvature where g has no part along
it. The probes are d; the last direction, in which any valley or saddle that is left lies; and the
coordinates too weak to show in d, whose slope the random move hardly changed.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.data.minibatches import hashed
from jaxgrad.optimize.branches import namespace, select
from jaxgrad.optimize.convergence import passes
from jaxgrad.optimize.convergence.passes import FAR, Candidate, Test
from jaxgrad.optimize.linalg import CgState, cg_start, cg_step, largest, tolerance

# The share of the gradient that d may leave unexplained.
_UNEXPLAINED = 1e-3
# Each random move halves the orders of magnitude by which a coordinate's scale is too small.
_EQUILIBRATIONS = 8

# How many have been made, the scale, the factor that it should grow by, the change of gradient, and
# that of the first move, which alone is sure to be short.
_Move = tuple[Array, Array, Array, Array, Array]


class Search(NamedTuple):
    """The solve, in units of `scale` and of the first residual."""

    cg: CgState[Array]
    scale: Array
    unit: Array
    goal: Array
    left: Array  # How many more products it may take.
    made: Array
    weak: Array
    rounding: Array
    on_plateau: Array

    @property
    def goes_on(self) -> Array:
        return (self.cg.square > self.goal) & (self.left > 0)


def begin(
    gradient: Callable[[Array], Array], candidate: Candidate, grad: Array, most: Array, again: Array
) -> Search:
    """Make the random move. `grad` is the gradient at the candidate.

    A coordinate may have been held back by too small a scale. If the move shows that, or the run is
    tested `again`, more moves equilibrate the Hessian first.
    """
    region, x = candidate.region, candidate.x
    slope = region.projected_gradient(x, grad)
    free, tight = region.free(x, slope), tolerance(x)

    def random_signs(turn: Array) -> Array:
        places = jnp.arange(len(x), dtype=jnp.uint32) + turn.astype(jnp.uint32) * len(x)
        return jnp.where(free, 1 - 2 * (hashed(places) & 1).astype(x.dtype), 0)

    def equilibrate(carry: _Move) -> _Move:
        made, scale, lift, _, first = carry
        scale = jnp.minimum(scale * lift, FAR**2 * (1 + candidate.extent))
        change = _change(gradient, candidate, grad, tight * random_signs(made) * scale)
        effects = scale * jnp.maximum(jnp.abs(change), jnp.abs(slope))
        lift = jnp.sqrt(effects.mean() / effects).clip(min=1)
        first = jnp.where(made == 0, change, first)
        return made + 1, scale, jnp.where(jnp.isfinite(lift), lift, 1), change, first

    def goes_on(carry: _Move) -> Array:
        # By chance alone, one of n effects is about 1 / n of their mean.
        is_uneven = again | (largest(carry[2]) ** 2 > 10 * len(x))
        return (carry[0] == 0) | (is_uneven & (carry[0] <= _EQUILIBRATIONS))

    made, scale, _, change, first = jax.lax.while_loop(
        goes_on,
        equilibrate,
        (jnp.int32(0), candidate.scale, jnp.ones_like(x), x, x),
    )
    signs = random_signs(made - 1)
    rounding = tight**3 * jnp.abs(
        (random_signs(0 * made) * first * x * (x / candidate.scale)).sum()
    )
    has_no_effect = free & (change == 0) & (slope == 0)
    on_plateau = (has_no_effect & (x != candidate.origin)).any() | (
        (has_no_effect == free).all() & free.any()
    )
    weak = jnp.where(jnp.abs(first) < jnp.abs(slope), -jnp.sign(slope) * candidate.scale, 0)

    # No coordinate's scale is more than the move at which it matters as much as any other does.
    balanced = jnp.fmin(scale, jnp.abs(x) + largest(x * change) / jnp.abs(change))
    balanced = jnp.where(free, jnp.where(balanced > 0, balanced, scale), 0)
    steepest = largest(balanced * slope)
    share = jnp.where(steepest > 0, jnp.fmin(steepest / largest(balanced * change), 1), 1)
    residual = -balanced * (slope + share * change)
    unit = jnp.maximum(largest(residual), jnp.finfo(x.dtype).tiny)
    moved = jnp.where(free, share * tight * signs * scale / balanced, 0)
    cg = cg_start(residual / unit)._replace(x=moved)
    goal = _UNEXPLAINED**2 * cg.square
    return Search(cg, balanced, unit, goal, most, made, weak, rounding, on_plateau)


def go_on(
    gradient: Callable[[Array], Array],
    candidate: Candidate,
    grad: Array,
    search: Search,
    turns: Array | None = None,
) -> Search:
    """Go on to the end, or for so many `turns`."""
    scale, last = search.scale, search.made + (search.left if turns is None else turns)

    def product(direction: Array) -> Array:
        length = tolerance(scale) / largest(direction)
        change = _change(gradient, candidate, grad, length * direction * scale)
        return scale * change / search.unit / length

    def turn(now: Search) -> Search:
        cg, curvature = cg_step(now.cg, product)
        cg = select(curvature > 0, cg, now.cg)
        return now._replace(
            cg=cg, left=jnp.where(curvature > 0, now.left - 1, 0), made=now.made + 1
        )

    return jax.lax.while_loop(lambda now: now.goes_on & (now.made < last), turn, search)


def first_pass(candidate: Candidate, search: Search) -> Test:
    """Return the test whose probes the `search` found."""
    xp, tight = namespace(candidate.x), tolerance(candidate.x)
    probes = xp.stack([search.cg.x * search.scale, search.cg.direction * search.scale, search.weak])
    scale = xp.where(search.scale > 0, xp.minimum(search.scale, candidate.scale), candidate.scale)
    lengths = abs(probes / scale).max(axis=1, keepdims=True)
    probes = xp.where(lengths > 0, probes / lengths * tight, 0)
    return passes.begin(probes, scale, search.rounding, search.on_plateau)


def _change(
    gradient: Callable[[Array], Array], candidate: Candidate, grad: Array, move: Array
) -> Array:
    region, x = candidate.region, candidate.x
    slope = region.projected_gradient(x, grad)
    move = jnp.where(jnp.isfinite(move), move, 0)
    change = gradient(region.confine(x + move, x, slope)) - grad
    return jnp.where(region.free(x, slope) & jnp.isfinite(change), change, 0)
