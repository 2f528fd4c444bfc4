"""Sum a function over rows one block at a time, so that temporaries stay small and in cache."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad.runtime import backend

# With fewer rows, adding up the blocks' results costs as much as computing them.
_LEAST_ROWS = 16


def block_rows(row_bytes: int) -> int:
    """Return how many rows of this size make a block: a power of two."""
    return 1 << max(backend.tuning().block_bytes // max(row_bytes, 1), _LEAST_ROWS).bit_length() - 1


def sum_blocks(score: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """Add up `score(block)` over consecutive blocks of `rows`. Traceable and differentiable.

    `rows` is a pytree of arrays with equal row counts, and `score` returns a pytree. Rows that
    fill no block form a shorter one, so `score` sees every row once and never sees padding.
    """
    whole, left = divmod(len(jax.tree.leaves(rows)[0]), size)
    if whole < 2:
        return score(rows)

    def score_from(start: Any, length: int) -> Any:
        return score(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length), rows))

    total = accumulate(lambda index: score_from(index * size, size), whole)
    return jax.tree.map(jnp.add, total, score_from(whole * size, left)) if left else total


def add_up(terms: Iterable[Any]) -> Any:
    """Return the sum of some pytrees, in order, holding one at a time."""
    return functools.reduce(lambda total, term: jax.tree.map(operator.add, total, term), terms)


def accumulate(term: Callable[[jax.Array], Any], count: int | jax.Array) -> Any:
    """Return the sum of the pytrees `term(0)` to `term(count - 1)`."""
    term = jax.jit(term)  # Traced once, for the shapes and for the loop.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, 0))
    return lax.fori_loop(0, count, lambda i, total: jax.tree.map(jnp.add, total, term(i)), zeros)
