"""The batches of a function that scores many rows at once (`batched=True`).

Such a function may mix its rows, as BatchNorm does, so it never sees padding, and the rows that
share a batch are part of the objective: all of them, or `batch_size` of them drawn at random. A
pass over all the rows therefore takes the shuffled batches of the first epoch, and not runs of
neighbours, which in sorted data would be unlike any batch of the training.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.data.blocks import accumulate
from jaxgrad.data.minibatches import batch_at, steps_per_epoch
from jaxgrad.data.sources import Operand
from jaxgrad.runtime.capture import Captured

# A function of a batch's rows, and of how many there are.
Score = Callable[[Any, int], Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batches:
    """Batches of `size` rows. The last of an epoch has those that are left."""

    size: int = dataclasses.field(metadata={"static": True})
    seed: Array | None  # None if the one batch is all the rows, in their order.
    short: Captured | None  # The function, traced for a last batch that is shorter.

    def score_step(self, data: Operand, step: Array, score: Score) -> Any:
        """Return the `score` of the batch of this step."""
        rows, left = self._rows(data, step), data.count % self.size
        if not left:
            return score(rows, self.size)
        is_last = (step + 1) % steps_per_epoch(data.count, self.size) == 0
        return jax.lax.cond(
            is_last, lambda: score(_first(rows, left), left), lambda: score(rows, self.size)
        )

    def sum(self, data: Operand, score: Score) -> Any:
        """Add up `score` over a pass."""
        whole, left = divmod(data.count, self.size)
        total = accumulate(lambda step: score(self._rows(data, step), self.size), whole)
        if not left:
            return total
        return jax.tree.map(jnp.add, total, score(_first(self._rows(data, whole), left), left))

    def each(self, data: Operand, score: Score) -> list[Any]:
        """Return the `score` of each batch of a pass, stacked for each of the two lengths."""
        whole, left = divmod(data.count, self.size)

        def stacked(steps: Array, length: int) -> Any:
            return jax.lax.map(lambda k: score(_first(self._rows(data, k), length), length), steps)

        steps = jnp.arange(whole + 1)
        return [stacked(steps[:-1], self.size), *([stacked(steps[-1:], left)] if left else [])]

    def _rows(self, data: Operand, step: Array | int) -> Any:
        assert self.seed is not None
        return data.at(batch_at(step, self.seed, data.count, self.size)[0])


def all_rows(data: Any) -> Any:
    """Return the rows as one batch, without the padding of unequal shards."""
    rows, real = data.whole()
    return rows if real is None else data.at(jnp.arange(data.count))


def batch_of(row: Any, length: int) -> Any:
    """Return the shapes of a batch of rows with these shapes."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((length, *leaf.shape), leaf.dtype), row)


def _first(rows: Any, length: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[:length], rows)
