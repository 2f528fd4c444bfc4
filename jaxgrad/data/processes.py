"""What the processes of a `jax.distributed` job exchange. All must make the same calls."""

import contextlib
import contextvars
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Found = TypeVar("Found")

_is_alone = contextvars.ContextVar("is_alone", default=False)


@contextlib.contextmanager
def one_process() -> Iterator[None]:
    """Fit this process's rows alone, although it is one of several under `jax.distributed`."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def are_joined() -> bool:
    """Whether the rows at hand are this process's share of those of several."""
    return jax.process_count() > 1 and not _is_alone.get()


def all_sum(tree: Any) -> Any:
    """Return the sum of every process's pytree of NumPy arrays, in float64, by one all-reduce."""
    leaves, structure = jax.tree.flatten(tree)
    flat = _reduced(np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=np.float64))
    pieces = np.split(flat, np.cumsum([np.size(leaf) for leaf in leaves]))
    shaped = (piece.reshape(np.shape(leaf)) for piece, leaf in zip(pieces, leaves, strict=False))
    return jax.tree.unflatten(structure, shaped)


def gathered(array: jax.Array) -> np.ndarray:
    """Return the whole of an array whose shards lie on several processes."""
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(array, tiled=True)


def together(work: Callable[[], Found]) -> list[Found]:
    """Return what `work()` gives on each process. If it fails on one, it raises on all."""
    if not are_joined():
        return [work()]
    try:
        found = work()
    except Exception as error:
        _exchange((None, str(error)))
        raise
    outcomes = _exchange((found, None))
    for rank, (_, fault) in enumerate(outcomes):
        if fault is not None:
            raise ValueError(f"Process {rank} failed: {fault}")
    return [found for found, _ in outcomes]


def agreed(work: Callable[[], Found]) -> Found:
    """Return this process's `work()`, unless that fails on any process."""
    found: list[Found] = []
    together(lambda: found.append(work()))
    return found[0]


def _exchange(value: Any) -> list[Any]:
    mine, rank = np.frombuffer(pickle.dumps(value), np.uint8), jax.process_index()
    lengths = _reduced(len(mine) * (np.arange(jax.process_count()) == rank))
    ends = np.cumsum(lengths)
    # A power of two, so that few sizes are compiled.
    message = np.zeros(1 << int(ends[-1]).bit_length(), np.uint8)
    message[ends[rank] - len(mine) : ends[rank]] = mine
    return [pickle.loads(each.tobytes()) for each in np.split(_reduced(message), ends)[:-1]]


def _reduced(vector: np.ndarray) -> np.ndarray:
    mesh, add = _reducer()
    with jax.enable_x64(True), jax.set_mesh(mesh):
        rows = jax.make_array_from_process_local_data(
            NamedSharding(mesh, PartitionSpec("processes")), vector[None]
        )
        return np.asarray(add(rows))


@functools.cache
def _reducer() -> tuple[Mesh, Callable[[jax.Array], jax.Array]]:
    firsts = [jax.local_devices(rank)[0] for rank in range(jax.process_count())]
    mesh = Mesh(np.array(firsts), ("processes",))
    everywhere = NamedSharding(mesh, PartitionSpec())
    return mesh, jax.jit(lambda rows: rows.sum(axis=0, dtype=rows.dtype), out_shardings=everywhere)
