"""Any Optax optimiser as a method: x += update(grad), clipped to the bounds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad.optimize.linalg import largest
from jaxgrad.optimize.methods.gd import UpdateState
from jaxgrad.optimize.pytrees import Layout
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.stepper import Evaluation, Point, is_finite
from jaxgrad.runtime.capture import Captured, capture
from jaxgrad.runtime.programs import standard_jax

# Nothing is differentiated through the steps.
_capture = functools.partial(capture, is_differentiated=False)


class History(NamedTuple):
    """What is noted of an optimiser's updates."""

    # The largest entry of the update that leads to the trial, and of any update before it.
    length: Array
    longest: Array
    # How many batches were not finite: in all, and since the last that was.
    skipped: Array
    skipped_in_a_row: Array
    # For a schedule-free optimiser, from the current point to the average that is its answer.
    to_average: Array | None


class OptaxState(UpdateState):
    """Its `memory` is the optimiser's own state, and its `history` a `History`."""

    __slots__ = ()

    @property
    def is_slowing(self) -> Array:
        """Whether updates have shrunk. One that is zero, or was always short, proves nothing."""
        return (self.history.length > 0) & (self.history.length <= self.history.longest / 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OptaxMethod:
    """An optimiser's functions, over flat vectors. Make one with `optax_method`."""

    begin: Captured
    update: Captured
    average: Captured | None
    region: Region
    is_stochastic: bool = dataclasses.field(metadata={"static": True})
    # Its state would count a step twice if it were shown the same point again.
    counts_steps: ClassVar[bool] = True

    def init(self, x0: Array) -> OptaxState:
        zero, to_average = jnp.zeros((), x0.dtype), jnp.zeros_like(x0) if self.average else None
        history = History(zero, zero, jnp.int32(0), jnp.int32(0), to_average)
        return OptaxState(x0, self.begin(x0), history)

    def advance(self, state: OptaxState, here: Point, evaluation: Evaluation) -> OptaxState:
        x, (value, grad, *_) = state.trial, evaluation
        # A guard such as `optax.apply_if_finite` sees only the gradient, so a bad value goes there.
        grad = jnp.where(jnp.isfinite(value) | ~jnp.isfinite(grad).all(), grad, jnp.nan)
        move, memory = self.update(x, value, grad, state.memory)
        is_bad, past = ~is_finite(evaluation), state.history
        history = History(
            length=largest(move),
            longest=jnp.maximum(past.longest, past.length),
            skipped=past.skipped + is_bad,
            skipped_in_a_row=(past.skipped_in_a_row + 1) * is_bad,
            to_average=self.average(x, state.memory) - x if self.average else None,
        )
        return OptaxState(self.region.clip(x + move), memory, history)

    def bears(self, x: Array, evaluation: Evaluation, state: OptaxState) -> Array:
        """Whether the run can go on: after a bad minibatch, if the optimiser passed over it."""
        return is_finite(evaluation) | (jnp.isfinite(state.history.length) & self.is_stochastic)

    def bears_bad_rows(self, state: OptaxState, epoch: int) -> Array:
        """Whether it passes over bad batches, and has met a good one in the last `epoch` steps."""
        return (state.history.skipped > 0) & (state.history.skipped_in_a_row <= epoch)

    def answer(self, x: Array, state: OptaxState) -> Array:
        """Return what a run that is cut short at the iterate `x` should report."""
        return x + state.history.to_average if self.average else x


@standard_jax()
def optax_method(
    optimiser: Any,
    layout: Layout,
    value: Callable[[Array], Array],
    *,
    is_bounded: bool,
    is_stochastic: bool,
) -> OptaxMethod:
    """Wrap `optimiser`. A new one of the same kind compiles nothing.

    It sees parameters in the user's own pytree, so masks and per-layer rules work. `value` is the
    objective, which only optimisers with a line search or a curvature of their own call.
    """
    import optax

    optimiser = optax.with_extra_args_support(optimiser)

    def value_fn(params: Any, **ignored: Any) -> Array:
        if is_bounded or is_stochastic:
            raise ValueError(
                "it evaluates the function itself, for a line search or for its curvature, and "
                "knows nothing of lower, upper, batch_size or carry"
            )
        return value(layout.flatten(params))

    def begin(x: Array) -> Any:
        memory = optimiser.init(layout.unflatten(x))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), memory)

    def update(x: Array, value: Array, grad: Array, memory: Any) -> tuple[Array, Any]:
        params, grads = layout.unflatten(x), layout.unflatten(grad)
        extras = {"value": value, "grad": grads, "value_fn": value_fn}
        if _parts(memory, optax.contrib.HutchinsonState):
            extras["obj_fn"] = value_fn
        updates, following = optimiser.update(grads, memory, params, **extras)
        if jax.tree.map(jnp.shape, updates) != jax.tree.map(jnp.shape, params):
            raise ValueError("its updates are not shaped like x0")
        following = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), following, memory)
        return layout.flatten(updates), following

    vector, number = (jax.ShapeDtypeStruct(shape, layout.dtype) for shape in ((layout.size,), ()))
    try:
        captured_begin, memory = _capture(begin, vector)
        captured_update, _ = _capture(update, vector, number, vector, memory)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"method is an Optax optimiser that cannot be run here: {error}. Pass one that needs "
            "only x0's own pytree, its gradient and its value, or leave method out."
        ) from error
    average = None
    # The average is inferred from the iterate, which clipping to a bound would falsify.
    if _parts(memory, optax.contrib.ScheduleFreeState) and not is_bounded:
        average, _ = _capture(_schedule_free_average(layout), vector, memory)
    return OptaxMethod(captured_begin, captured_update, average, Region(), is_stochastic)


def _schedule_free_average(layout: Layout) -> Callable[[Array, Any], Array]:
    """Such an optimiser takes gradients at y = b x + (1 - b) z, and its answer is the average x."""
    import optax

    def average(y: Array, memory: Any) -> Array:
        params = layout.unflatten(y)
        for state in _parts(memory, optax.contrib.ScheduleFreeState):

            def evaluated(leaf: Array, z: Any, state: Any = state) -> Array:
                if isinstance(z, optax.MaskedNode):
                    return leaf
                return optax.contrib.schedule_free_eval_params(state._replace(z=z), leaf)

            params = jax.tree.map(evaluated, params, state.z)
        return layout.flatten(params)

    return average


def _parts(memory: Any, kind: type) -> list[Any]:
    """Return the states of this `kind`, however chains and wrappers nest them."""
    nodes = jax.tree.leaves(memory, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
