"""The shortlist on a Hopper GPU: tensor-core products that never leave the chip, as one kernel.

Each number is split into a high and a low float16 half, and three products give float32's accuracy:

    xᵀy ≈ x_lowᵀ y_high + x_highᵀ y_low + x_highᵀ y_high.

Rows rank by the score ‖y‖²/2 - xᵀy, and the kernel writes only the least of each group of rows. The
k nearest lie in the k groups with the least scores, so only a few more than those are read again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgrad.data.padding import round_up
from jaxgrad.metrics.euclidean import FAR, Position
from jaxgrad.modes.search.brute_force import BruteForceSearch, smallest, take
from jaxgrad.modes.search.products import sample, sample_median
from jaxgrad.runtime.programs import jitted

# A thread block multiplies _ROWS rows by _POINTS points at a time, _DEPTH columns deep.
_ROWS, _POINTS, _DEPTH = 64, 128, 64
# Rows in a group. More shrink what the kernel writes, and swell what is read again.
_GROUP = 8
# Tiles of rows on their way to shared memory.
_STAGES = 2
# float16 reaches 2 ** 16. Ordinary values are scaled to the first, and outliers cut to the second.
_ORDINARY, _LIMIT = 2.0**7, 2.0**15

# The rows of one thread block.
_SLAB = _ROWS * _GROUP


class SplitRows(NamedTuple):
    """Reference rows about their centre, scaled and split."""

    centre: Array
    unit: Array
    halves: Array  # (rows, high half then low half)
    half_lengths: Array  # Half the squared length; infinite for padding.

    def shortlist(
        self, brute_force: BruteForceSearch, block: Position
    ) -> tuple[Array, Array, Array]:
        halves, lengths = _split(-block.to(self.centre), self.unit)
        halves = jnp.pad(halves, ((0, -len(halves) % _POINTS), (0, 0)))
        minima = _group_minima(self.halves, self.half_lengths, halves)[:, : len(lengths)]
        groups, score = smallest(minima.T, brute_force.keep)
        firsts = groups // _ROWS * _SLAB + groups % _ROWS
        members = (firsts[:, None] + _ROWS * jnp.arange(_GROUP)[:, None]).reshape(len(groups), -1)
        distances = jnp.square(brute_force.offsets(block, members)).sum(axis=-1)
        places, inside = smallest(distances.astype(jnp.float32), brute_force.keep)
        area = self.unit * self.unit
        rest = jnp.minimum((2 * score + lengths) * area, inside)
        # Halves lose what lies under 2 ** -25, which is a rounding error of a vector of length 1.
        return take(members, places), rest, (lengths + 1) * area

    def scratch_bytes(self, keep: int) -> int:
        return max(self.half_lengths.nbytes // _GROUP, keep * self.centre.nbytes)


def suits(rows: int, columns: int, keep: int) -> bool:
    """Whether the tiles fit in shared memory, and the groups read again are a small share."""
    return columns <= 3 * _DEPTH and rows % _SLAB == 0 and rows >= 8 * keep * _GROUP


@jitted
def split_rows(rows: Array) -> SplitRows:
    """Prepare padded `rows` for the kernel."""
    centre, real = sample_median(rows), rows[:, 0] < FAR
    ordinary = jnp.quantile(jnp.abs(sample(rows) - centre).max(axis=1), 0.9)
    unit = jnp.maximum(ordinary / _ORDINARY, 2.0**-50).astype(rows.dtype)
    halves, lengths = _split(rows - centre, unit)
    return SplitRows(centre, unit, halves, jnp.where(real, lengths / 2, jnp.inf))


def _split(vectors: Array, unit: Array) -> tuple[Array, Array]:
    # Cutting can only shorten a distance, so a bound on the distance to the rest stays true.
    vectors = jnp.clip(vectors / unit, -_LIMIT, _LIMIT).astype(jnp.float32)
    vectors = jnp.pad(vectors, ((0, 0), (0, round_up(vectors.shape[1], _DEPTH) - vectors.shape[1])))
    # XLA may drop a conversion to float16 and back, but never this.
    high = lax.reduce_precision(vectors, exponent_bits=5, mantissa_bits=10)
    halves = jnp.concatenate([high, vectors - high], axis=1).astype(jnp.float16)
    return halves, jnp.square(vectors).sum(axis=1)


def _group_minima(rows: Array, half_lengths: Array, points: Array) -> Array:
    """Return the least |y|²/2 - x·y over each group's rows y, shaped (groups, points).

    A group is the rows that hold the same place in each of a slab's tiles.
    """
    width, depth = rows.shape[1], rows.shape[1] // 2
    swizzled = (plgpu.TilingTransform((8, _DEPTH)), plgpu.SwizzleTransform(128))
    high, low = pl.ds(0, depth), pl.ds(depth, depth)

    def body(*refs: Any) -> None:
        rows, half_lengths, points, minima, tiles, block, arrived = refs
        slab, chosen = lax.axis_index("slab"), pl.ds(lax.axis_index("block") * _POINTS, _POINTS)

        def span(tile: Any) -> Any:
            return pl.ds(slab * _SLAB + tile * _ROWS, _ROWS)

        def fetch(tile: Any, stage: Any) -> None:
            plgpu.copy_gmem_to_smem(rows.at[span(tile)], tiles.at[stage], arrived.at[stage])

        def lower(tile: Array, least: Array) -> Array:
            stage = lax.rem(tile, jnp.int32(_STAGES))
            by_row = plgpu.Layout.WGMMA.reduce(1)
            lengths = plgpu.load(half_lengths.at[span(tile)], layout=by_row, optimized=False)  # type: ignore
            plgpu.barrier_wait(arrived.at[stage])

            def multiply(total: Any) -> Array:
                # The small terms first, so that they round against a small sum.
                for left, right in [(low, high), (high, low), (high, high)]:
                    plgpu.wgmma(
                        total, tiles.at[stage, :, left], block.at[:, right].transpose((1, 0))
                    )
                return total[...]

            products = pl.run_scoped(multiply, plgpu.ACC((_ROWS, _POINTS), jnp.float32))
            pl.when(tile + _STAGES < _GROUP)(lambda: fetch(tile + _STAGES, stage))
            return jnp.minimum(least, lax.broadcast_in_dim(lengths, least.shape, [0]) - products)

        plgpu.copy_gmem_to_smem(points.at[chosen], block, arrived.at[_STAGES])
        for stage in range(_STAGES):
            fetch(stage, stage)
        plgpu.barrier_wait(arrived.at[_STAGES])
        start = plgpu.layout_cast(
            jnp.full((_ROWS, _POINTS), jnp.inf, "float32"), plgpu.Layout.WGMMA
        )
        least = lax.fori_loop(jnp.int32(0), jnp.int32(_GROUP), lower, start)
        minima[pl.ds(slab * _ROWS, _ROWS), chosen] = least

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(rows) // _GROUP, len(points)), jnp.float32),
        scratch_types=(
            plgpu.SMEM((_STAGES, _ROWS, width), jnp.float16, transforms=swizzled),
            plgpu.SMEM((_POINTS, width), jnp.float16, transforms=swizzled),
            plgpu.Barrier(num_barriers=_STAGES + 1),
        ),
        grid=(len(rows) // _SLAB, len(points) // _POINTS),
        grid_names=("slab", "block"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(rows, half_lengths, points)
