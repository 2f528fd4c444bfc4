"""The two-class loss and gradient as one Pallas kernel for Hopper GPUs: it reads `X` once.

XLA's own code reads `X` for the margins and again for the gradient. Here a row stays in registers
between the two. The XLA path in `passes.py` is the reference, and serves every other case.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgrad.data.blocks import Chunk
from jaxgrad.logistic.likelihood import Terms

# The kernel takes the rows in whole multiples of this, and always leaves the last ones to XLA.
TILE_ROWS = 128
_THREADS = 128
# Each of a thread's columns takes four registers: cell, centre, coefficient and gradient.
_COLUMNS_EACH = 16
_MOST_COLUMNS = 1024
# The kernel takes a moment to compile, which a small table would never earn back.
_LEAST_CELLS = 1 << 24
# Programs that share the rows: enough to keep every multiprocessor of a large card loaded.
_PROGRAMS = 132 * 20


def suits(chunk: Chunk, slopes: Array) -> bool:
    """Whether the kernel can make this pass."""
    cells = chunk.cells
    is_plain = cells.ndim == 2 and cells.dtype == slopes.dtype == jnp.float32 and len(slopes) == 1
    return is_plain and cells.size >= _LEAST_CELLS and 8 <= chunk.width <= _MOST_COLUMNS


def gradient_sums(
    chunk: Chunk, center: Array, slopes: Array, intercept: Array
) -> tuple[Terms, Chunk]:
    """Return the sums over the leading rows of `chunk`, and a chunk of the few that are left."""
    width = chunk.width
    vector = math.gcd(width, 4)
    wanted = max(pl.next_power_of_2(-(-width // _COLUMNS_EACH)), 32 // vector if width > 32 else 2)
    lanes = min(wanted, 32, 1 << (width // vector).bit_length() - 1)
    # A tile is cut into strips of columns. The last slides back to end with the row, and the
    # columns that it repeats get no coefficient.
    strip = (_THREADS // lanes, lanes * vector)
    starts = [min(start, width - strip[1]) for start in range(0, width, strip[1])]
    columns = np.add.outer(starts, np.arange(strip[1]))
    fresh = columns >= np.arange(0, width, strip[1])[:, None]

    def spread(values: Array) -> Array:
        return jnp.broadcast_to(values[:, None], (len(starts), *strip))

    done = (chunk.place[1] - 1) // TILE_ROWS * TILE_ROWS
    tiles = (done // strip[0]).astype(jnp.int32)
    labels, weights = chunk.targets
    signs = (labels,) if weights is None else (labels, weights.astype(jnp.float32))
    with jax.enable_x64(False):
        strips = plgpu.kernel(
            functools.partial(_kernel, _layout(strip, vector), starts),
            out_type=jax.ShapeDtypeStruct((_PROGRAMS, 2 + len(starts), *strip), jnp.float32),
            grid=(_PROGRAMS,),
            grid_names=("program",),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(
            tiles[None],
            intercept,
            spread(slopes[columns] * fresh),
            spread(center[columns]),
            chunk.cells,
            *signs,
        )
    totals = strips.sum(axis=(0, 2), dtype=jnp.float64)
    sums = Terms(totals[0, 0], (totals[2:][fresh][None], totals[1, :1]))
    return sums, dataclasses.replace(chunk, place=chunk.place.at[0].set(done))


def _layout(strip: tuple[int, int], vector: int) -> Any:
    """Give each warp whole rows of a strip, and each lane `vector` neighbouring cells of one."""
    rows, width = strip
    tiling: Any
    lanes: Any
    if rows == 4:
        tiling, warps, lanes = (strip, (vector,)), (-3,), (-2,)
    else:
        tiling, warps, lanes = (strip, (rows // 4, width), (vector,)), (-5,), (-3, -2)
    return plgpu.Layout.TILED(plgpu.Tiling(tiling), warp_dims=warps, lane_dims=lanes, vector_dim=-1)


def _kernel(layout: Any, starts: list[int], *refs: Any) -> None:
    tiles, intercept, slopes, center, cells, labels, *weights, out = refs
    strip = slopes.shape[1:]
    program = lax.axis_index("program")
    load_strip: Any = functools.partial(plgpu.load, layout=layout, optimized=False)
    load_rows: Any = functools.partial(plgpu.load, layout=layout.reduce(1), optimized=False)
    slopes, center = (
        [load_strip(ref.at[i]) for i in range(len(starts))] for ref in (slopes, center)
    )
    intercept = intercept[0]

    def widen(rows: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(rows, strip, (0,)), layout)

    def add_tile(index: Array, sums: Any) -> Any:
        rows = pl.ds((program + index * _PROGRAMS) * strip[0], strip[0])
        X = [
            load_strip(cells.at[rows, pl.ds(at, strip[1])]) - c
            for at, c in zip(starts, center, strict=True)
        ]
        sign = 2 * load_rows(labels.at[rows]).astype(jnp.int32).astype(jnp.float32) - 1
        weight = load_rows(weights[0].at[rows]) if weights else 1.0
        margin = sign * (
            functools.reduce(jnp.add, map(jnp.multiply, X, slopes)).sum(axis=1) + intercept
        )
        tail = jnp.exp(-jnp.abs(margin))
        loss = weight * (jnp.log(1 + tail) - jnp.minimum(margin, 0))
        residual = -weight * sign * jnp.where(margin > 0, tail, 1.0) / (1 + tail)
        across = widen(residual)
        return jax.tree.map(jnp.add, sums, (loss, residual, [across * x for x in X]))

    no_rows = plgpu.layout_cast(jnp.zeros(strip[0], jnp.float32), layout.reduce(1))
    no_strip = plgpu.layout_cast(jnp.zeros(strip, jnp.float32), layout)
    count = lax.div(tiles[0] - program + (_PROGRAMS - 1), _PROGRAMS)
    sums = lax.fori_loop(0, count, add_tile, (no_rows, no_rows, [no_strip] * len(starts)))
    # Only whole strips can be stored, so the loss and the residual fill one each.
    for index, total in enumerate([widen(sums[0]), widen(sums[1]), *sums[2]]):
        out[program, index] = total
