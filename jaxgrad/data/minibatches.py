"""Which rows make up each minibatch: a new shuffle every epoch, with no state and no sort."""

import jax
import jax.numpy as jnp

# Each round scrambles over half of the rows, so few rows escape all of them.
_ROUNDS = 8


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
    key = _hash(_hash(jnp.asarray(seed).astype(jnp.uint32)) + epoch)
    return _shuffle(jnp.minimum(places, rows - 1), key, rows).astype(jnp.int32), places < rows


def _shuffle(places: jax.Array, key: jax.Array, rows: jax.Array) -> jax.Array:
    """Apply the permutation of `range(rows)` that `key` picks. Every line is one-to-one."""
    bits = 31 - jax.lax.clz(rows)
    low = (jnp.uint32(1) << bits) - 1
    for _ in range(_ROUNDS):
        key = _hash(key)
        mixed = ((places ^ key) * (key >> 7 | 1)) & low
        places = jnp.where(places <= low, mixed ^ (mixed >> (bits // 2 + 1)), places)
        # Reflect about a random row, which brings rows from above `low` under it.
        pivot = _hash(key + 1) % rows
        places = jnp.where(places <= pivot, pivot - places, pivot + rows - places)
    return places


def _hash(word: jax.Array) -> jax.Array:
    word = word + jnp.uint32(0x9E3779B9)
    for odd in (0x85EBCA6B, 0xC2B2AE35):
        word = (word ^ (word >> 15)) * jnp.uint32(odd)
    return word ^ (word >> 16)
