"""Piecewise polynomial interpolation of the mean shift vector, for smooth kernels in few columns.

The vector m(x) is the same function at every step, and is smooth on the scale of the bandwidth h.
So space is cut into cubes of side 2h. In a cube that holds enough points to repay it, m is summed
exactly at the approximate Fekete points of the polynomials of total degree 8, and their interpolant
p then serves every step that starts there. It is kept only if, at 16 other places in the cube,

    ‖p(x) - m(x)‖ ≤ tol / 2,

where tol is the move at which a point stops. Everywhere else a step is exact. Where the iteration
contracts by ρ, an error ε in each step moves the end by at most ε / (1 - ρ). That is half of what
stopping at tol may leave between an exact end and its mode.
"""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data.padding import power_of_two
from jaxgrad.data.validation import Table
from jaxgrad.metrics.euclidean import Position
from jaxgrad.modes.kernels import Kernel
from jaxgrad.modes.search.brute_force import map_chosen
from jaxgrad.modes.search.choice import NeighbourSearch
from jaxgrad.modes.search.kd_tree import TreeSearch
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import jitted
from jaxgrad.runtime.threads import ahead

# In more columns a cube has more nodes than its points take steps.
_MOST_COLUMNS = 3
# Measured: at this degree, the cubes that pass the default check hold nine points in ten.
_DEGREE, _CHECKS = 8, 16
# About how many steps a point takes. Interpolation also magnifies rounding this many times.
_STEPS, _LEBESGUE = 40, 16
# Under this product of points and rows, exact steps take less time than compiling these.
_LEAST_PAIRS = 1 << 24
# Few shapes are compiled: the points and the cubes in one call, and the fewest cubes in a table.
_BLOCK, _BATCH, _FEWEST_CUBES = 128, 16, 1024
# Odd multipliers that hash a cube's place in the grid.
_PRIMES = np.array([73856093, 19349663, 83492791], np.int32)
# Rounding may put a point this far out in its own cube, whose faces lie at ±1.
_EDGE = 1.02


class Cubes(NamedTuple):
    """Cubes of a grid, in the order of their keys, each with a polynomial."""

    origin: Array
    half: Array  # Half a side.
    keys: Array
    centres: Array
    coefficients: Array  # (cubes, columns, monomials)
    radius: Array  # Of the window, squared.

    def evaluate(self, points: Position) -> tuple[Array, Array]:
        """Return p(x) for each point, and whether it lies in one of the cubes."""
        keys = _keys(jnp.floor(-points.to(self.origin) / (2 * self.half)))
        cubes = jnp.searchsorted(self.keys[:-1], keys)
        places = -points.to(self.centres[cubes]) / self.half
        monomials = math.prod(
            jnp.where(powers >> bit & 1, places[:, column, None] ** 2**bit, 1)
            for column, powers in enumerate(_powers(places.shape[1]).T)
            for bit in range(_DEGREE.bit_length())
        )
        shifts = jnp.einsum("ijk,ik->ij", self.coefficients[cubes], monomials)
        return shifts, abs(places).max(axis=1) <= _EDGE


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InterpolatedSearch:
    """Polynomials inside the `cubes`, and the `exact` search elsewhere."""

    exact: TreeSearch
    cubes: Cubes

    def mean_shift(
        self, kernel: Kernel, points: Position, radius: Array, moving: Array
    ) -> tuple[Array, Array]:
        blank = jnp.zeros_like(points.value), jnp.zeros_like(moving)
        shift, is_inside = map_chosen(self.cubes.evaluate, points, moving, _BLOCK, blank)
        rest, radius = self.exact.mean_shift(kernel, points, radius, moving & ~is_inside)
        radius = jnp.where(is_inside, self.cubes.radius, radius)
        return jnp.where(is_inside[:, None], shift, rest), radius


def interpolated(
    exact: NeighbourSearch, kernel: Kernel, width: float, points: Table, tol: float, steps: int
) -> NeighbourSearch:
    """Return the quicker search for `points` that stop at a move of `tol`, or after `steps`.

    The `kernel` is smooth, and its bandwidth is `width` as the search measures it.
    """
    dtype, columns = points.dtype, points.shape[1]
    is_resolved = tol / 2 > _LEBESGUE * np.finfo(dtype).eps * width
    if not (isinstance(exact, TreeSearch) and columns <= _MOST_COLUMNS and is_resolved):
        return exact
    if len(points) * (rows := exact.tree.leaves.size // columns) < _LEAST_PAIRS:
        return exact
    (nodes, fit, check), origin = _nodes(columns), np.median(points, axis=0)
    offsets = points - origin.astype(float)
    # In cubes much larger than the data, rounding would swamp its moves.
    half = min(width, 2 * float(abs(offsets).max())) or width
    places = np.floor(offsets / (2 * half)).clip(-(2**30), 2**30)
    keys, firsts, counts = np.unique(_keys(places), return_index=True, return_counts=True)
    pays = counts * min(steps / 2, _STEPS) > len(nodes)
    if counts[pays].sum() * rows < _LEAST_PAIRS:
        return exact
    keys, centres = keys[pays], (origin + (2 * places[firsts[pays]] + 1) * half).astype(dtype)
    shifts = _shifts_around(exact, kernel, centres, (nodes * half).astype(dtype))
    kept = np.flatnonzero(np.linalg.norm(shifts @ check, axis=1).max(axis=1) <= tol / 2)
    if not len(kept):
        return exact
    # Copies of the last cube fill the table.
    kept = kept.take(np.arange(max(power_of_two(len(kept)), _FEWEST_CUBES)), mode="clip")
    table = keys[kept], centres[kept], (shifts[kept] @ fit).astype(dtype)
    cubes = Cubes(origin, dtype.type(half), *table, dtype.type(width * width))  # type: ignore
    return InterpolatedSearch(exact, cubes)


def _shifts_around(
    search: TreeSearch, kernel: Kernel, centres: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return m at each of `offsets` from each of `centres`, shaped (centres, columns, offsets)."""
    search, residues = jax.device_put(search), np.tile(offsets, (_BATCH, 1))

    def batch(first: int) -> np.ndarray:
        cubes = np.arange(first, first + _BATCH).repeat(len(offsets))
        points = Position(centres.take(cubes, axis=0, mode="clip"), residues)  # type: ignore
        with jax.enable_x64(centres.dtype == np.float64):
            return np.asarray(_exact_shifts(search, kernel, points, cubes < len(centres)))

    shifts = np.concatenate([*ahead(batch, range(0, len(centres), _BATCH), 2 * backend.cores())])
    return shifts.reshape(-1, *offsets.shape)[: len(centres)].transpose(0, 2, 1)


@functools.partial(jitted, options=lambda _: backend.shift_tuning().options)
def _exact_shifts(search: TreeSearch, kernel: Kernel, points: Position, chosen: Array) -> Array:
    return search.mean_shift(kernel, points, -jnp.ones_like(points.value[:, 0]), chosen)[0]


def _keys(places: Table) -> Table:
    return (places.astype("int32") * _PRIMES[: places.shape[-1]]).sum(axis=-1, dtype="int32")


def _powers(columns: int) -> np.ndarray:
    """Return the exponents of the monomials, shaped (monomials, columns)."""
    every = np.array([*itertools.product(range(_DEGREE + 1), repeat=columns)])
    return every[every.sum(axis=1) <= _DEGREE]


@functools.cache
def _nodes(columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return places in [-1, 1]ᵈ, and the maps from values there to coefficients and to errors.

    The nodes are those of a Chebyshev grid that a pivoted QR picks. The checks follow them.
    """
    from scipy.linalg import qr

    powers, angles = _powers(columns), (np.arange(_DEGREE + 4) + 0.5) * math.pi / (_DEGREE + 4)
    grid = np.array([*itertools.product(angles, repeat=columns)])
    order = qr(np.cos(grid[:, None] * powers).prod(axis=2).T, mode="r", pivoting=True)[1]
    checks = np.random.default_rng(0).uniform(0, math.pi, (_CHECKS, columns))
    nodes = np.cos(np.vstack([grid[order[: len(powers)]], checks]))
    basis = (nodes[:, None] ** powers).prod(axis=2).T
    fit = np.pad(np.linalg.inv(basis[:, : len(powers)]), ((0, _CHECKS), (0, 0)))
    return nodes, fit, (fit @ basis - np.eye(len(nodes)))[:, len(powers) :]
