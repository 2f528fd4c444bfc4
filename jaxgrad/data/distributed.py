"""Rows on several devices or processes: where they lie, and all that the processes exchange.

Every process must make the same exchanges in the same order, and only from the main thread.
A process that fails sends its fault in place of a value, so the others raise at their next gather.
"""

import contextlib
import contextvars
import functools
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgrad.data.blocks import Matrix, Tree, scattered
from jaxgrad.data.validation import is_sparse
from jaxgrad.runtime import backend
from jaxgrad.runtime.x64 import local_x64

Found = TypeVar("Found")

_is_alone = contextvars.ContextVar("is_alone", default=False)
# The attribute that marks an error of which every process has heard.
_KNOWN_TO_ALL = "_is_known_to_all"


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
    # Counting the processes would start JAX's back end.
    return jax.distributed.is_initialized() and jax.process_count() > 1 and not _is_alone.get()


class Shares(NamedTuple):
    """How many rows of a table each process holds. With one count, nothing is ever exchanged."""

    counts: tuple[int, ...]
    rank: int = 0  # This process's place among them.

    @property
    def own(self) -> int:
        return self.counts[self.rank]

    @property
    def before(self) -> int:
        return sum(self.counts[: self.rank])

    @property
    def total(self) -> int:
        return sum(self.counts)

    @property
    def is_joint(self) -> bool:
        return len(self.counts) > 1

    def sum(self, tree: Tree) -> Tree:
        """Add up every process's pytree of NumPy arrays, by one all-reduce in float64."""
        if not self.is_joint:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        flat = _all_reduce(np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=np.float64))
        runs = np.split(flat, np.cumsum([np.size(leaf) for leaf in leaves]))
        return jax.tree.unflatten(structure, map(np.reshape, runs, map(np.shape, leaves)))

    def gather(self, value: Found) -> list[Found]:
        """Return every process's `value`."""
        return all_gather(value) if self.is_joint else [value]

    def agreed(self, work: Callable[[], Found]) -> Found:
        """Return `work()`, unless that fails on any process that shares the table."""
        return agreed(work) if self.is_joint else work()

    def among(self, own: int) -> "Shares":
        """Return the shares of some of the rows, of which this process has `own`."""
        return Shares(tuple(self.gather(own)), self.rank)

    def draw(self, size: int) -> np.ndarray:
        """Return this process's part of `size` scattered rows, or of all, numbered as its own."""
        before, total = self.before, max(self.total, 1)
        size = min(size, total)
        return scattered(self.own, (before + self.own) * size // total - before * size // total)


@contextlib.contextmanager
def opening(call: str, kinds: dict[str, Tree] | None = None) -> Iterator[None]:
    """Open a public call: run its local checks within, and raise on all processes if any fails.

    They must also agree on the call and on the `kinds` of its arguments, which decide the exchanges
    that follow.
    """
    with _telling_of_faults():
        yield
    if are_joined():
        refuse_differences({"the function that they call": call} | (kinds or {}))


def together(work: Callable[[], Found]) -> list[Found]:
    """Return what `work()` gives on each process. If it fails on one, it raises on all.

    The work may itself gather, but not sum: a sum has no room for a fault.
    """
    with _telling_of_faults():
        found = work()
    return all_gather(found) if are_joined() else [found]


def agreed(work: Callable[[], Found]) -> Found:
    """Return this process's `work()`, unless that fails on any process."""
    found: list[Found] = []
    together(lambda: found.append(work()))
    return found[0]


def all_gather(value: Found) -> list[Found]:
    """Return every process's `value`, which may be anything that pickles."""
    outcomes = _exchange((value, None))
    for rank, (_, fault) in enumerate(outcomes):
        if fault is not None:
            error = ValueError(f"Process {rank} failed: {fault}")
            setattr(error, _KNOWN_TO_ALL, True)
            raise error
    return [found for found, _ in outcomes]


@contextlib.contextmanager
def _telling_of_faults() -> Iterator[None]:
    """Send an error to the other processes, once. Their next exchange must be a gather."""
    try:
        yield
    except Exception as error:
        if are_joined() and not hasattr(error, _KNOWN_TO_ALL):
            _exchange((None, str(error)))
            setattr(error, _KNOWN_TO_ALL, True)
            rank = jax.process_index()
            error.add_note(f"This is process {rank}, which numbers its own rows from 0.")
        raise


def _exchange(value: Found) -> list[Found]:
    mine = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(mine))).max())
    # A power of two, so that few sizes are compiled. A pickle knows where it ends.
    message = np.pad(mine, (0, (1 << longest.bit_length()) - len(mine)))
    return [pickle.loads(each.tobytes()) for each in multihost_utils.process_allgather(message)]


def _all_reduce(vector: np.ndarray) -> np.ndarray:
    """Gathering would bring each process a Hessian from every other, where this brings it one."""
    mesh, add = _reducer()
    with jax.enable_x64(True), jax.set_mesh(mesh):
        sharding = NamedSharding(mesh, PartitionSpec("processes"))
        return np.asarray(add(jax.make_array_from_process_local_data(sharding, vector[None])))


@functools.cache
def _reducer() -> tuple[Mesh, Callable[[jax.Array], jax.Array]]:
    firsts = [jax.local_devices(rank)[0] for rank in range(jax.process_count())]
    mesh = Mesh(np.array(firsts), ("processes",))
    everywhere = NamedSharding(mesh, PartitionSpec())
    return mesh, jax.jit(lambda rows: rows.sum(axis=0), out_shardings=everywhere)


def have_same_rows(tables: Iterable[Matrix]) -> bool:
    """Whether every process has these very arrays. Only checksums are exchanged."""
    # Different rows nearly always differ early, so few are read unless all are the same.
    runs, size = itertools.chain.from_iterable(map(_runs, tables)), 1
    while True:
        marks = set(together(functools.partial(tuple, map(_mark, itertools.islice(runs, size)))))
        if len(marks) > 1 or marks == {()}:
            return len(marks) == 1
        size *= 4


def refuse_differences(setting: dict[str, Tree]) -> None:
    """Refuse a joint fit unless all the processes have the same entries, with the same values."""
    marks = together(lambda: {name: _mark(tree) for name, tree in setting.items()})
    for name in dict.fromkeys(itertools.chain(*marks)):
        if any(each.get(name) != marks[0].get(name) for each in marks):
            raise ValueError(
                f"The processes differ in {name}, but fit one model together. Make them agree, "
                "or fit apart under `with jaxgrad.one_process():`."
            )


def _runs(table: Matrix) -> Iterator[Tree]:
    yield table.shape
    for cells in (table.indptr, table.indices, table.data) if is_sparse(table) else (table,):
        rows = len(cells) * backend.tuning().slab_bytes // max(cells.nbytes, 1) + 1
        yield from (cells[at : at + rows] for at in range(0, len(cells), rows))


def _mark(tree: Tree) -> tuple[tuple[str, object], ...]:
    def mark(leaf: object) -> object:
        if isinstance(leaf, jax.core.Tracer) or is_global(leaf):
            return None
        if isinstance(leaf, np.ndarray | jax.Array):
            return zlib.crc32(np.asarray(leaf).tobytes())
        return leaf if isinstance(leaf, str | int | float | np.generic) else None

    leaves = jax.tree.leaves_with_path(tree)
    return tuple((jax.tree_util.keystr(path), mark(leaf)) for path, leaf in leaves)


def is_spread(array: object) -> bool:
    """Whether `array` is known to lie on several devices."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return False
    return len(array.sharding.device_set) > 1


def is_global(array: Tree) -> bool:
    """Whether `array` lies on the devices of several processes."""
    return is_spread(array) and not array.is_fully_addressable


def on_host(array: Tree) -> Tree:
    """Return an array that lies on several devices as a NumPy array, and anything else as it is."""
    if is_global(array):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array) if is_spread(array) else array


def by_rows(devices: np.ndarray) -> NamedSharding:
    """Return the sharding that gives each row of `devices` a run of rows, on automatic axes."""
    return NamedSharding(Mesh(devices, ("rows", "copies")), PartitionSpec("rows"))


def rows_like(array: jax.Array) -> NamedSharding:
    """Return the sharding that splits rows as that of `array` does, and nothing else."""
    places = array.sharding.devices_indices_map(array.shape)
    devices = sorted(places, key=lambda device: places[device][0].start or 0)
    return by_rows(np.reshape(devices, (len({at[0].start for at in places.values()}), -1)))


def own_shards(array: jax.Array | np.ndarray, like: jax.Array) -> list[Matrix]:
    """Return the runs of rows of `array` that this process holds of `like`. None is repeated."""
    sharding = rows_like(like)
    owners = sharding.mesh.devices[:, 0].tolist()
    if is_spread(array):
        runs = {
            each.device: each.data for each in jax.device_put(array, sharding).addressable_shards
        }
    else:
        runs = dict(zip(owners, np.split(array, len(owners)), strict=True))
    return [runs[device] for device in owners if device.process_index == jax.process_index()]


def without_mesh() -> contextlib.AbstractContextManager[object]:
    """Leave the mesh of `jax.set_mesh`, under which no program could run on one device."""
    mesh = jax.sharding.get_abstract_mesh()
    return contextlib.nullcontext() if mesh.empty else jax.set_mesh(None)  # type: ignore[arg-type]


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Enable x64, outside any mesh."""
    with local_x64(), without_mesh():
        yield


def on_automatic_axes(solve: Callable[[Tree, Tree], Found], data: Tree, rest: Tree) -> Found:
    """Return `solve(data, rest)`, with the compiler left to place what follows from sharded `data`.

    Explicit axes would ask the user's function of one row to say how its sums are sharded.
    """
    leaves = jax.tree.leaves(data)
    if any(map(is_spread, leaves)):
        with without_mesh():
            return solve(data, jax.tree.map(on_host, rest))
    traced = (leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer))
    for mesh in (jax.typeof(leaf).sharding.mesh for leaf in traced):
        if mesh.explicit_axes:
            whole = NamedSharding(mesh, PartitionSpec())
            return jax.sharding.auto_axes(lambda data: solve(data, rest), out_sharding=whole)(data)
    return solve(data, rest)
