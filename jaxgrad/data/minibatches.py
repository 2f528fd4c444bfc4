"""Which rows make up each minibatch: a new shuffle every epoch, with no state and no sort."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.data.blocks import Chunk, HostChunk, on_device, pick
from jaxgrad.data.padding import padded, power_of_two
from jaxgrad.data.sources import Source
from jaxgrad.runtime.programs import jitted
from jaxgrad.runtime.threads import ahead

# Each round scrambles over half of the rows, so few rows escape all of them.
_ROUNDS = 8
# A slab of a file is made of this many runs of neighbouring rows. A single row costs a seek too.
_RUNS = 256

Slab = tuple[Chunk | HostChunk, int, bool]  # The rows, their count, and whether an epoch ends.


def steps_per_epoch(count: int, batch_size: int) -> int:
    """Return how many batches show each of `count` rows once."""
    return -(-count // batch_size)


def batch_at(
    step: jax.Array | int, seed: jax.Array | int, count: jax.Array | int, batch_size: int
) -> tuple[jax.Array, jax.Array]:
    """Return the row numbers of batch `step`, and a mask that is false where they are padding.

    Only an epoch's last batch is padded, with repeats of real rows. Only `batch_size` is static.
    """
    rows = jnp.asarray(count).astype(jnp.uint32)
    size = jnp.uint32(batch_size)
    epoch, batch = jnp.divmod(jnp.asarray(step).astype(jnp.uint32), (rows + size - 1) // size)
    places = batch * size + jnp.arange(batch_size, dtype=jnp.uint32)
    key = hashed(hashed(jnp.asarray(seed).astype(jnp.uint32)) + epoch)
    return _shuffle(jnp.minimum(places, rows - 1), key, rows).astype(jnp.int32), places < rows


def _shuffle(places: jax.Array, key: jax.Array, rows: jax.Array) -> jax.Array:
    """Apply the permutation of `range(rows)` that `key` picks. Every line is one-to-one."""
    bits = 31 - jax.lax.clz(rows)
    low = (jnp.uint32(1) << bits) - 1
    for _ in range(_ROUNDS):
        key = hashed(key)
        mixed = ((places ^ key) * (key >> 7 | 1)) & low
        places = jnp.where(places <= low, mixed ^ (mixed >> (bits // 2 + 1)), places)
        # Reflect about a random row, which brings rows from above `low` under it.
        pivot = hashed(key + 1) % rows
        places = jnp.where(places <= pivot, pivot - places, pivot + rows - places)
    return places


def hashed(word: jax.Array) -> jax.Array:
    """Return 32 well-mixed bits for each of `word`."""
    word = word + jnp.uint32(0x9E3779B9)
    for odd in (0x85EBCA6B, 0xC2B2AE35):
        word = (word ^ (word >> 15)) * jnp.uint32(odd)
    return word ^ (word >> 16)


_rows_at = jitted(batch_at, ["batch_size"])


def shuffled_slabs(source: Source, batch_size: int, seed: int, epochs: int) -> Iterator[Slab]:
    """Yield slabs of shuffled rows, in which each minibatch is a run of neighbours.

    Each slab is drawn from the whole table, so sorted rows are no worse than any others.
    """
    count, table = source.count, source.whole
    batches = min(source.slab_rows, count) // batch_size + 1
    size = power_of_two(batches) * batch_size
    is_file = source.is_mapped and not size % _RUNS
    slabs = steps_per_epoch(count, size)

    def gather(step: int) -> Slab:
        if is_file:
            indices, filled = _runs_at(step, seed, count, size)
        else:
            indices = _rows_at(step, seed, count, size)[0]
            filled = min(size, count - step % slabs * size)
        if not isinstance(table, jax.Array):
            indices = np.asarray(indices)
        cells, ends = source.at(indices), (step + 1) % slabs == 0
        targets = jax.tree.map(lambda vector: pick(vector, indices), source.targets)
        if source.is_sparse:
            return HostChunk(cells, targets).window(0, filled), filled, ends
        return on_device(cells, targets, filled), filled, ends

    return ahead(gather, range(epochs * slabs), 2)


def _runs_at(step: int, seed: int, count: int, size: int) -> tuple[np.ndarray, int]:
    """Return a run of rows from each stretch of the table, mixed and padded, and their count."""
    slabs, run = steps_per_epoch(count, size), size // _RUNS
    turns = np.random.default_rng([seed, step // slabs]).integers(slabs, size=_RUNS)
    starts = (np.arange(_RUNS) * slabs + (turns + step) % slabs) * run
    indices = (starts[:, None] + np.arange(run)).ravel()
    indices = np.random.default_rng([seed, 0, step]).permutation(indices[indices < count])
    return padded(indices, size), len(indices)
