"""The k-d tree search on a Hopper GPU: one warp for each point, as one Pallas kernel.

The kernel's body is scalar code. Each thread runs it on its own numbers, so a scalar here is one
of the traversal's lanes, and the few operations across lanes are the warp's own instructions.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jaxgrad.metrics.euclidean import Position
from jaxgrad.modes.kernels import Kernel
from jaxgrad.modes.search.kd_tree import KdTree, TreeQuery
from jaxgrad.modes.search.lanes import WIDTH
from jaxgrad.runtime import backend

_WARPS_IN_BLOCK = 4


class WarpLanes(NamedTuple):
    """Lanes as the threads of a warp."""

    lane: Array

    def full(self, value: Array) -> Array:
        return value

    def load(self, array: Any, index: Array) -> list[Array]:
        return [array[index, row, self.lane] for row in range(array.shape[1])]

    def once(self, values: Array) -> Array:
        return values

    def sum(self, values: Array) -> Array:
        if values.dtype == jnp.int32:
            return _reduce("add", values)
        return _butterfly(jnp.add, values)

    def max(self, values: Array) -> Array:
        return _reduce("max", values) if values.itemsize == 4 else _butterfly(jnp.maximum, values)

    def min(self, values: Array) -> Array:
        return _reduce("min", values) if values.itemsize == 4 else _butterfly(jnp.minimum, values)

    def ballot(self, votes: Array) -> Array:
        return self.sum(jnp.where(votes, jnp.int32(1) << (WIDTH - 1 - self.lane), jnp.int32(0)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WarpSearch:
    """On a Hopper GPU: warps walk the moving points, and pass over the others."""

    tree: KdTree

    def mean_shift(
        self, kernel: Kernel, points: Position, radius: Array, moving: Array
    ) -> tuple[Array, Array]:
        count, columns = points.value.shape
        blocks = min(count // _WARPS_IN_BLOCK, backend.shift_tuning().thread_blocks)
        turns = count // (blocks * _WARPS_IN_BLOCK)
        kernel = jax.tree.map(lambda scalar: scalar[None], kernel)
        inputs, layout = jax.tree.flatten(
            (self.tree, kernel, points, radius, moving.astype("int32"))
        )

        def body(*refs: Any) -> None:
            tree, kernel, points, radius, moving = jax.tree.unflatten(layout, refs[:-1])
            kernel = jax.tree.map(lambda ref: ref[0], kernel)
            thread = _instruction("mov.u32 $0, %tid.x;")
            warp = WarpLanes(thread & (WIDTH - 1))

            @pl.loop(jnp.int32(0), jnp.int32(turns))
            def _(turn: Array) -> None:
                group = lax.axis_index("block") * turns + turn
                i = group * _WARPS_IN_BLOCK + lax.div(thread, jnp.int32(WIDTH))

                @pl.when(moving[i] != 0)
                def _() -> None:
                    point = [Position(*(part[i, j] for part in points)) for j in range(columns)]
                    shift, new_radius = TreeQuery(tree, warp, point, radius[i]).mean_shift(kernel)
                    for j, value in enumerate([*shift, new_radius]):
                        refs[-1][i, j] = value

        found = plgpu.kernel(
            body,
            out_type=jax.ShapeDtypeStruct((count, columns + 1), radius.dtype),
            grid=(blocks,),
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                # The warps of a block go their own ways, and none reads what another writes.
                unsafe_no_auto_barriers=True,
                approx_math=radius.dtype == jnp.float32,
            ),
        )(*inputs)
        return jnp.where(moving[:, None], found[:, :-1], 0), jnp.where(moving, found[:, -1], radius)


def _reduce(operation: str, values: Array) -> Array:
    """Reduce 32-bit words across the warp. Floats that are not negative order as their bits do."""
    words = lax.bitcast_convert_type(values, jnp.int32)
    result = _instruction(f"redux.sync.{operation}.s32 $0, $1, 0xffffffff;", words)
    return lax.bitcast_convert_type(result, values.dtype)


def _butterfly(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """Reduce across the warp by swapping with ever nearer lanes; all end with the same bits."""
    for distance in (16, 8, 4, 2, 1):
        bits = lax.bitcast_convert_type(values, f"int{8 * values.itemsize}")
        swapped = _on_registers(partial(mgpu.utils.shfl_bfly, distance=distance), bits.dtype, bits)
        values = combine(values, lax.bitcast_convert_type(swapped, values.dtype))
    return values


def _instruction(ptx: str, *words: Array) -> Array:
    """Run one PTX instruction from 32-bit integers to another."""

    def emit(*registers: Any) -> Any:
        word, constraints = ir.IntegerType.get_signless(32), "=r" + ",r" * len(registers)
        return llvm.inline_asm(word, list(registers), ptx, constraints, has_side_effects=True)

    return _on_registers(emit, jnp.dtype(jnp.int32), *words)


def _on_registers(emit: Callable[..., Any], dtype: Any, *scalars: Array) -> Array:
    """Apply `emit`, which builds MLIR, to the registers that hold each thread's integers."""
    layout = plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(
        arg_types=(layout,) * len(scalars), return_type=plgpu.ShapeDtypeStruct((), dtype, layout)
    )
    def apply(context: Any, *arrays: Any) -> Any:
        result = emit(*(array.registers.item() for array in arrays))
        return mgpu.FragmentedArray.splat(result, (), is_signed=True)

    return apply(*scalars)
