"""The linear algebra that methods, gradients and error bars share."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.optimize.branches import namespace
from jaxgrad.runtime import backend
from jaxgrad.runtime.programs import standard_jax

# Up to this many entries a product is left to fuse with its neighbours. Under `vmap` a library
# call for each tiny matrix costs many times the arithmetic.
_FUSED_ENTRIES = 4096
# Up to this many columns a factorisation is written out, for the same reason.
_UNROLLED_COLUMNS = 8
# Up to this many terms a sum may be taken in order, which rounds worse than in pairs.
_CHAINED_ENTRIES = 256
# An eigenvalue or a singular value of a balanced matrix is zero under this many units of rounding.
FLAT_ULPS = 8

Vector = TypeVar("Vector", np.ndarray, Array)


def tolerance(x: Array) -> float:
    """Return √ε for the type of `x`: the relative distance at which a minimum's value shows."""
    return float(np.finfo(x.dtype).eps) ** 0.5


def dot(a: Vector, b: Vector) -> Vector:
    """Return `a @ b`, where one or both are vectors, never in reduced precision."""
    if namespace(a) is namespace(b) is np or max(a.size, b.size) > _FUSED_ENTRIES:
        return times(a, b)
    return (a * b).sum(axis=-1) if b.ndim == 1 else (a[:, None] * b).sum(axis=0)


@jax.custom_jvp
def dots(vectors: Sequence[Array] | Array, other: Array) -> Array:
    """Return the product of each of `vectors` with `other`."""
    if len(vectors) > _UNROLLED_COLUMNS + 1 or len(other) > _CHAINED_ENTRIES:
        return dot(jnp.asarray(vectors), other)
    return jnp.stack(_reduce_each([each * other for each in vectors], jnp.add))


# JAX's own rule for a reduction of several operands fails when one of them is constant.
@dots.defjvp
@standard_jax()
def _dots_derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return jax.jvp(lambda vectors, other: dot(jnp.asarray(vectors), other), primals, tangents)


def largest(vector: Array) -> Array:
    """Return the largest magnitude."""
    return abs(vector).max()


def largest_each(*vectors: Array) -> list[Array]:
    """Return the largest magnitude in each of several vectors of one length."""
    if all(namespace(each) is np for each in vectors):
        return [*map(largest, vectors)]
    return _reduce_each([*map(jnp.abs, vectors)], jnp.maximum)


def _reduce_each(vectors: list[Array], join: Callable[[Array, Array], Array]) -> list[Array]:
    """Reduce all of `vectors` from zero in one loop, which XLA fuses with whatever makes them."""
    zeros = [np.zeros((), each.dtype) for each in vectors]
    return jax.lax.reduce(vectors, zeros, lambda a, b: [*map(join, a, b)], (0,))


def diagonal(matrix: Array) -> Array:
    """Return the diagonal of a square matrix as a slice. JAX's own gather is slow to compile."""
    return matrix.ravel()[:: len(matrix) + 1]


def is_few(columns: Sequence[Array] | Array) -> bool:
    """Whether so many columns are quicker as separate vectors than as a matrix."""
    return len(columns) <= _UNROLLED_COLUMNS


def triangulate(columns: Sequence[Array] | Array, target: Array) -> tuple[Array, Array]:
    """Return R and Qᵀ`target`, where QR is the matrix whose columns are the rows of `columns`."""
    count = len(columns)
    if not is_few(columns):
        both = jnp.linalg.qr(jnp.vstack([jnp.asarray(columns), target]).T, mode="r")[:count]
        both = jnp.pad(both, ((0, count - len(both)), (0, 0)))
        return both[:, :count], both[:, count]
    # Modified Gram-Schmidt, which solves least squares stably when it sweeps the target too.
    left, rows = [*columns, target], []
    for done in range(count):
        products = dots(left, left[0])
        inverse = jnp.where(products[0] > 0, 1 / products[0], 0)
        rows.append(jnp.pad(products * jnp.sqrt(inverse), (done, 0)))
        pairs = zip(left[1:], products[1:], strict=True)
        left = [column - product * inverse * left[0] for column, product in pairs]
    both = jnp.stack(rows)
    return both[:, :count], both[:, count]


def back_substitute(triangle: Array, target: Array) -> Array:
    """Solve `triangle @ x = target` for an upper triangle."""
    if len(target) > _UNROLLED_COLUMNS:
        return jax.scipy.linalg.solve_triangular(triangle, target)
    known: list[Array] = []
    for row in reversed(range(len(target))):
        rest = sum(triangle[row, row + 1 + offset] * each for offset, each in enumerate(known))
        known.insert(0, (target[row] - rest) / triangle[row, row])
    return jnp.stack(known)


def balanced_eigh(matrix: Array, free: Array) -> tuple[Array, Array]:
    """Return `values` and `vectors` with which the inverse is `vectors / values @ vectors.T`.

    The symmetric matrix is restricted to its `free` coordinates, and balanced first, so that
    the units of a coordinate cost no digits and the largest value is near 1.
    """
    matrix = jnp.where(free[:, None] & free, matrix, 0)
    roots = jnp.sqrt(jnp.abs(jnp.diag(matrix)))
    # An indefinite matrix can have a diagonal far smaller than the rest of its row.
    rivals = jnp.where(roots[:, None] <= roots, jnp.abs(matrix) / jnp.where(roots, roots, 1), 0)
    roots = jnp.maximum(roots, rivals.max(axis=1))
    roots = jnp.where(roots > 0, roots, 1)
    values, vectors = jnp.linalg.eigh(matrix / roots[:, None] / roots + jnp.diag(~free))
    return values, jnp.where(free[:, None], vectors / roots[:, None], 0)


def balanced_svd(matrix: Array, squares: Array | float = 0) -> tuple[Array, Array]:
    """Return `values` and `vectors` with which `vectors / values**2 @ vectors.T` inverts MᵀM.

    Each column is first divided by its length, to the square of which `squares` is added.
    """
    lengths = jnp.sqrt(jnp.square(matrix).sum(axis=0) + squares)
    lengths = jnp.where(lengths > 0, lengths, 1)
    _, values, rows = jnp.linalg.svd(matrix / lengths)
    return values, (rows / lengths).T


def times(a: Vector, b: Vector) -> Vector:
    """Return the product of two matrices, never in reduced precision."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    if a.ndim == b.ndim == 2 and max(a.size, b.size) <= _FUSED_ENTRIES:
        return (a[:, None] * b.T).sum(axis=2)
    return jnp.dot(a, b, precision=backend.tuning().precision)


class CgState(NamedTuple, Generic[Vector]):
    """An iterate of preconditioned conjugate gradients for A x = b, in NumPy or in JAX."""

    x: Vector
    residual: Vector  # r = b - A x.
    direction: Vector  # p.
    square: Vector  # rᵀM⁻¹r, a scalar, for the preconditioner M.


def cg_start(
    target: Vector, precondition: Callable[[Vector], Vector] | None = None
) -> CgState[Vector]:
    """Return the iterate x = 0. `precondition` multiplies by M⁻¹, which by default is I."""
    direction = precondition(target) if precondition else target
    zeros = namespace(target).zeros_like(target)
    return CgState(zeros, target, direction, dot(target, direction))


def cg_step(
    state: CgState[Vector],
    product: Callable[[Vector], Vector],
    precondition: Callable[[Vector], Vector] | None = None,
) -> tuple[CgState[Vector], Vector]:
    """Return the next iterate, from one `product` with A, and the curvature pᵀAp that it met.

        t = rᵀM⁻¹r / |pᵀAp|,    x' = x + t p,    r' = r - t Ap,
        p' = M⁻¹r' + (r'ᵀM⁻¹r' / rᵀM⁻¹r) p.

    The caller decides when to stop, and must once the curvature is not positive.
    """
    x, residual, direction, square = state
    xp, image = namespace(x), product(direction)
    curvature = dot(direction, image)
    length = xp.where(abs(curvature) > 0, square / abs(curvature), 0)
    residual = residual - length * image
    scaled = precondition(residual) if precondition else residual
    following = dot(residual, scaled)
    x, direction = x + length * direction, scaled + following / square * direction
    return CgState(x, residual, direction, following), curvature


def conjugate_gradient(
    product: Callable[[Array], Array], target: Array, reduction: Array | float, most: Array | int
) -> tuple[Array, Array]:
    """Solve `product(x) = target` until the residual falls by `reduction`; say if it did.

    It ends early at a direction of negative curvature, whose sign it turns round, so that the
    answer always has a positive product with `target`.
    """
    unit = jnp.maximum(largest(target), jnp.finfo(target.dtype).tiny)
    first = cg_start(target / unit)
    goal = reduction**2 * first.square

    def iterate(carry: tuple[CgState[Array], Array]) -> tuple[CgState[Array], Array]:
        state, curvature = cg_step(carry[0], product)
        return state, jnp.where(curvature > 0, carry[1] + 1, most)

    last, _ = jax.lax.while_loop(
        lambda carry: (carry[0].square > goal) & (carry[1] < most), iterate, (first, jnp.int32(0))
    )
    return last.x * unit, last.square <= goal
