"""Which device computes, and the sizes and compiler options that suit it."""

import os
from typing import NamedTuple

import jax

# A sample or a short stream is read again and again, so up to this size it is kept in memory.
KEPT_BYTES = 96 << 20


class Tuning(NamedTuple):
    """The sizes and strategies that suit one kind of device."""

    # Bytes in one block of rows. A CPU reads a block twice, so it must stay in a core's cache;
    # a GPU only needs its temporaries bounded.
    block_bytes: int

    # Bytes copied from the host at once, where a table has to be copied.
    slab_bytes: int

    # The float64 operations of a matrix product that take as long as reading one byte.
    flops_per_byte: float

    # For float32 products. A GPU defaults to TF32; a CPU never does, and is slower if told not to.
    precision: str | None

    # For an outermost `jax.jit` around a `while_loop`; a nested `jit` refuses them.
    loop_options: dict[str, str | int]

    # The most vmapped solves that turn together, or 0 for all. More share the cost of
    # launching a kernel; fewer stay in cache.
    vmap_chunk: int


_CPU = Tuning(
    block_bytes=256 << 10,
    slab_bytes=8 << 20,
    flops_per_byte=2.0,
    precision=None,
    loop_options={},
    vmap_chunk=256,
)

_GPU = Tuning(
    block_bytes=512 << 20,
    slab_bytes=128 << 20,
    flops_per_byte=10.0,
    precision="highest",
    # Captured as a CUDA graph, a loop does not wait for the host on every turn.
    loop_options={
        "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE",
        "xla_gpu_graph_min_graph_size": 1,
    },
    vmap_chunk=0,
)


class ShiftTuning(NamedTuple):
    """The same for mode shift."""

    # The most points that climb together, and their size. A CPU gives each core one such chunk at
    # a time, and holds about ten copies of it.
    chunk_points: int
    chunk_bytes: int

    # Bytes of distances that a dense search holds at once, and the most points that share them.
    distance_bytes: int
    block_points: int

    # Strips of 32 rows in a leaf, for kernels with a bandwidth. Their windows are wide, so larger
    # leaves save more in walking than they cost in rows.
    wide_strips: int

    # The most thread blocks that share the points of a GPU's tree walk.
    thread_blocks: int

    # Pairs of series that are aligned side by side, and the time steps of all groups in a call.
    series_lanes: int
    series_steps: int

    # For the `jax.jit` around the shift loop, and around a tile of another metric's distances.
    options: dict[str, str | int]
    tile_options: dict[str, str | int]


# XLA otherwise hands sums to its matrix library too, which is ten times slower on a few columns.
_ONLY_PRODUCTS: dict[str, str | int] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}

_CPU_SHIFT = ShiftTuning(
    chunk_points=1024,
    chunk_bytes=4 << 20,
    distance_bytes=32 << 20,
    block_points=64,
    wide_strips=1,
    thread_blocks=0,
    series_lanes=128,
    series_steps=1024,
    # A maximum that must pass NaN on takes three instructions in place of one.
    options=_ONLY_PRODUCTS | {"xla_cpu_enable_fast_min_max": True},
    tile_options=_ONLY_PRODUCTS,
)

_GPU_SHIFT = ShiftTuning(
    chunk_points=1 << 22,
    chunk_bytes=1 << 30,
    distance_bytes=1 << 30,
    block_points=1 << 12,
    wide_strips=4,
    thread_blocks=1 << 15,
    series_lanes=1 << 16,
    series_steps=1,
    options={},
    tile_options={},
)


def on_cpu() -> bool:
    """Whether JAX computes in the host's own memory. Any other device is tuned for as a GPU."""
    return default_device().platform == "cpu"


def host_tuning() -> Tuning:
    """Return the tuning for work in NumPy. Unlike the rest, it starts none of JAX's back ends."""
    return _CPU


def shift_tuning() -> ShiftTuning:
    """Return mode shift's tuning for the device that JAX computes on."""
    return _CPU_SHIFT if on_cpu() else _GPU_SHIFT


def tuning() -> Tuning:
    """Return the tuning for the device that JAX computes on."""
    return _CPU if on_cpu() else _GPU


def quick_options() -> dict[str, str | int]:
    """Return the options with which an outermost program compiles soonest.

    JAX 0.10 still has an older code generator for CPUs. It takes half the time, and its code is as
    fast, except that scatters run at half the speed.
    """
    is_there = on_cpu() and jax.__version_info__ < (0, 11)
    return {"xla_cpu_use_fusion_emitters": False} if is_there else {}


def product_options() -> dict[str, str | int]:
    """Return the options that suit a loop of products with the Jacobian of a user's function."""
    return _ONLY_PRODUCTS if on_cpu() else {}


def resident_bytes() -> int:
    """Return the size up to which a host table is copied to the device for good.

    A CPU reads a larger one in place, on all cores. A GPU streams what would fill half its memory.
    """
    free = free_on_device()
    return tuning().slab_bytes if free is None else free // 2


def free_on_device() -> int | None:
    """Return how many more bytes the device can hold, if it keeps count. A CPU does not."""
    memory = default_device().memory_stats() or {}
    return memory["bytes_limit"] - memory["bytes_in_use"] if "bytes_limit" in memory else None


def default_device() -> jax.Device:
    """Return the device that new arrays go to, honouring `jax.default_device`."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def has_fused_kernels() -> bool:
    """Whether the Pallas kernels can run: they need a Hopper GPU, and JAX 0.11's way to load."""
    hopper = getattr(default_device(), "compute_capability", None) == "9.0"
    return hopper and jax.__version_info__ >= (0, 11)


def has_unchecked_kernels() -> bool:
    """Whether to use the kernels that compile for such a GPU, but were never checked on one."""
    return has_fused_kernels() and os.environ.get("JAXGRAD_UNCHECKED_KERNELS") == "1"


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
