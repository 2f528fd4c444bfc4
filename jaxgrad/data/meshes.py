"""Read how a user's arrays lie on a mesh of devices, whichever kind of axes it has."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgrad.data import processes


def is_spread(array: Any) -> bool:
    """Whether `array` is known to lie on several devices."""
    known = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return known and len(array.sharding.device_set) > 1


def on_host(array: Any) -> Any:
    """Return an array that lies on several devices as a NumPy array, and anything else as it is."""
    if not is_spread(array):
        return array
    return np.asarray(array) if array.is_fully_addressable else processes.gathered(array)


def by_rows(devices: np.ndarray) -> NamedSharding:
    """Return the sharding that gives each row of `devices` a run of rows, on automatic axes."""
    return NamedSharding(Mesh(devices, ("rows", "copies")), PartitionSpec("rows"))


def rows_like(array: jax.Array) -> NamedSharding:
    """Return the sharding that splits rows as that of `array` does, and nothing else."""
    places = array.sharding.devices_indices_map(array.shape)
    devices = sorted(places, key=lambda device: places[device][0].start or 0)
    return by_rows(np.reshape(devices, (len({at[0].start for at in places.values()}), -1)))


def shards_of(array: jax.Array) -> list[tuple[int, jax.Array]]:
    """Return this process's runs of rows, each with the number of its first. None is repeated."""
    shards = jax.device_put(array, rows_like(array)).addressable_shards
    return [(each.index[0].start or 0, each.data) for each in shards if each.replica_id == 0]


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Leave the mesh of `jax.set_mesh`, under which no program could run on one device."""
    mesh = jax.sharding.get_abstract_mesh()
    return contextlib.nullcontext() if mesh.empty else jax.set_mesh(None)  # type: ignore[arg-type]


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Enable x64, outside any mesh."""
    with jax.enable_x64(True), without_mesh():
        yield


def on_automatic_axes(solve: Callable[[Any, Any], Any], data: Any, rest: Any) -> Any:
    """Return `solve(data, rest)`, with the compiler left to place what follows from sharded `data`.

    Explicit axes would ask the user's function of one row to say how its sums are sharded.
    """
    leaves = jax.tree.leaves(data)
    if any(map(is_spread, leaves)):
        with without_mesh():
            return solve(data, jax.tree.map(on_host, rest))
    for leaf in leaves:
        if (
            isinstance(leaf, jax.core.Tracer)
            and (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes
        ):
            everywhere = NamedSharding(mesh, PartitionSpec())
            return jax.sharding.auto_axes(lambda data: solve(data, rest), out_sharding=everywhere)(
                data
            )
    return solve(data, rest)
