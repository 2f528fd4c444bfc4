"""What a solver returns, and how it explains itself."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgrad.optimize.methods import FIXED_RATE_METHODS
from jaxgrad.optimize.pytrees import Layout, is_traced, layout_of
from jaxgrad.optimize.status import Status
from jaxgrad.runtime.programs import host_or_device

_OUTCOMES = {
    Status.CONVERGED: "converged",
    Status.MAX_STEPS: "ran out of steps",
    Status.DIVERGED: "diverged",
    Status.NOT_FINITE: "met NaN or inf at the start",
    Status.STALLED: "stalled",
    Status.NO_ROOT: "found no root",
    Status.FLAT: "ended on a plateau",
    Status.STOPPED: "stopped at the callback's request",
    Status.INFEASIBLE: "could not meet the constraints",
}
_ADVICE = {
    Status.MAX_STEPS: "Raise max_steps (resume= goes on from here), or try another method.",
    Status.DIVERGED: (
        "The objective improves without end. Check its sign (minimize or maximize), "
        "or pass lower and upper."
    ),
    Status.NOT_FINITE: (
        "Start where the value and the gradient are finite, those of any constraints too, and "
        "check args and data for NaN."
    ),
    Status.STALLED: (
        "No better point could be found, yet the stop rule does not hold. Loosen any tolerance you "
        "passed, use float64 if the run did not, rescale x, or check that the function is smooth "
        "and has a finite optimum."
    ),
    Status.NO_ROOT: (
        "The function is not zero here, though it may jump across zero. Tighten any tol or "
        "step_tol that you passed, try other starts with multistart, or use least_squares if the "
        "nearest to zero will do."
    ),
    Status.FLAT: (
        "The function has stopped responding to a parameter, so it may be lower elsewhere. Start "
        "where every parameter has an effect, or pass lower and upper to keep them there."
    ),
    Status.STOPPED: "resume= goes on from here.",
    Status.INFEASIBLE: (
        "No point near x violates them less. Check that they and the bounds can all hold, or "
        "start nearer to where they do."
    ),
}
_RATE_ADVICE = _ADVICE | {
    Status.MAX_STEPS: (
        "Raise max_steps or epochs, change the learning rate, or go on from x with no method and "
        "no batch_size, which needs no rate."
    ),
    Status.DIVERGED: "Lower the learning rate, or pass no method and no batch_size.",
}


class Trace(NamedTuple):
    """The start and every step, along a new axis. `trace="value"` leaves `x` and `grad` None."""

    x: Any
    value: Array
    grad: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The end of a run: a pytree of arrays, so under `vmap` each has a leading batch axis.

    Attributes:
        x: The solution, shaped like `x0`. After a failure other than `MAX_STEPS`, the best point.
        value: The function at `x`, without any `l1` penalty.
        grad: Its gradient, shaped like `x`.
        steps: How many times `x` moved.
        evaluations: How many times the function and its derivative were computed.
        status: A `Status`, as an integer array.
        aux: The function's second output at `x`, with `has_aux=True`.
        covariance: With `covariance=True`, a matrix over the entries of `jax.tree.leaves(x)`.
        trace: With `trace`, the history.
        state: What `resume` needs. Its contents are private.
        carry: With `carry`, what the steps that led to `x` have made of it.
        multipliers: With `constraints`, the derivative of `value` by the end that each rests on,
            or zero. They are shaped like the constraints' outputs.
        violation: With `constraints`, the most that any is outside its ends.
    """

    x: Any
    value: Array
    grad: Any
    steps: Array
    evaluations: Array
    status: Array
    aux: Any
    covariance: Array | None
    trace: Trace | None
    # One entry, under the method's name: the "solution_tolerance" and any "std_err" of each entry
    # of `x`, and the run as `resume.py` saves it.
    state: dict[str, dict[str, Any]]
    carry: Any = dataclasses.field(default_factory=lambda: None)
    multipliers: Any = dataclasses.field(default_factory=lambda: None)
    violation: Array | None = dataclasses.field(default_factory=lambda: None)

    @classmethod
    def deferred(cls, known: dict[str, Any], whole: Callable[[], "Result"]) -> "Result":
        """Return a result with the `known` fields, which calls `whole` once another is read."""
        result = object.__new__(cls)
        vars(result).update(known, _whole=whole)
        return result

    if not TYPE_CHECKING:  # A type checker would then allow any attribute.

        def __getattr__(self, name: str) -> Any:
            if name not in self.__dataclass_fields__ or "_whole" not in vars(self):
                raise AttributeError(f"'Result' object has no attribute {name!r}")
            vars(self).update(vars(self._whole()) | vars(self))
            del vars(self)["_whole"]
            return vars(self)[name]

    @property
    def converged(self) -> Array:
        """Whether the status is `CONVERGED`."""
        return self.status == int(Status.CONVERGED)

    @property
    def std_err(self) -> Any:
        """The standard errors, shaped like `x`."""
        if self.covariance is None:
            raise ValueError("std_err needs the covariance. Pass covariance=True to the solver.")
        batch = self.status.ndim
        one = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[batch:], leaf.dtype), self.grad
        )
        (state,) = self.state.values()
        return _shaped(state["std_err"], layout_of(one))

    @property
    def message(self) -> str:
        """How the run ended and what to try; for a batch, how many ended in each way."""
        if is_traced(self.status):
            raise TypeError("message is not known inside jit, vmap or grad. Read it afterwards.")
        (method,) = self.state
        advice = _RATE_ADVICE if method in FIXED_RATE_METHODS else _ADVICE
        statuses = np.asarray(self.status)
        if not statuses.ndim:
            status, steps = Status(int(statuses)), int(self.steps)
            when = f" after {steps:,} step{'s' * (steps != 1)}" * (status != Status.NOT_FINITE)
            outcome = _OUTCOMES[status]
            return f"{outcome[0].upper()}{outcome[1:]}{when}. {advice.get(status, '')}".strip()
        failures = [
            f"{count:,} of {statuses.size:,} {_OUTCOMES[status]}. {advice[status]}"
            for status in advice
            if (count := int((statuses == status).sum()))
        ]
        return " ".join(failures) or f"All {statuses.size:,} converged."

    def __repr__(self) -> str:
        names = ["x", "value", "evaluations"]
        if not is_traced(self.status) and hasattr(self.status, "ndim"):
            names = [
                "message",
                *names[:1],
                *["std_err"] * (self.covariance is not None),
                *["violation"] * (self.violation is not None),
                *names[1:],
            ]
        with np.printoptions(precision=6, threshold=12, edgeitems=2):
            lines = [f"  {name:<12} {_show(getattr(self, name))}" for name in names]
        return "\n".join(["Result", *lines])

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # A result stored by 0.1.0 has only the covariance.
        if fields["covariance"] is not None:
            ((method, state),) = fields["state"].items()
            roots = fields["covariance"].diagonal(axis1=-2, axis2=-1) ** 0.5
            fields["state"] = {method: {"std_err": roots} | state}
        vars(self).update(dict.fromkeys(("carry", "multipliers", "violation")) | fields)

    def __getstate__(self) -> dict[str, Any]:
        # NumPy arrays open under any JAX, with any devices, and in their own precision.
        return jax.device_get({name: getattr(self, name) for name in self.__dataclass_fields__})


@host_or_device()
def _shaped(flat: Any, layout: Layout) -> Any:
    return layout.unflatten(flat)


def _show(tree: Any) -> str:
    shown = jax.tree.map(lambda leaf: " ".join(str(leaf).split()), tree)
    return shown if isinstance(shown, str) else str(shown).replace("'", "")
