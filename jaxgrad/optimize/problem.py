"""A checked call to a solver, as one pytree from which the stepper's three parts are made."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgrad.data.sources import Operand
from jaxgrad.optimize.carry import Carried, Carrying
from jaxgrad.optimize.convergence.stopping import Stopping, Tolerances
from jaxgrad.optimize.methods import FIXED_RATE_METHODS
from jaxgrad.optimize.methods.augmented_lagrangian import AugmentedLagrangian
from jaxgrad.optimize.methods.descent import Descent
from jaxgrad.optimize.methods.gauss_newton_krylov import GaussNewtonKrylov
from jaxgrad.optimize.methods.gd import GradientDescent, SteepestDescent
from jaxgrad.optimize.methods.lbfgs import bfgs
from jaxgrad.optimize.methods.levenberg_marquardt import LevenbergMarquardt
from jaxgrad.optimize.methods.newton import Newton
from jaxgrad.optimize.methods.newton_krylov import NewtonKrylov
from jaxgrad.optimize.methods.optax import OptaxMethod
from jaxgrad.optimize.objective import Objective
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.result import Result
from jaxgrad.optimize.stepper import Evaluation, Method
from jaxgrad.runtime.capture import Captured

# Shows the user a result, of which some fields are known and the rest are made on demand, and
# returns whether to stop.
Observer = Callable[[dict[str, Any], Callable[[], Result]], bool]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that change the compiled program."""

    # "lbfgs", "newton", "lm", "gd" (which searches), "fixed_gd" or "optax".
    method: str
    batch_size: int | None
    seeks_root: bool
    covariance: bool
    # Whether each step sees another function: that of a minibatch, or of a new carry.
    is_stochastic: bool
    is_bracketed: bool  # Whether it first looks for a change of sign.
    is_matrix_free: bool = False  # For "lm".


class Schedule(NamedTuple):
    """How long to run, and what to show of it."""

    max_steps: Any  # An int, or a traced one.
    # Whether the user gave the length, and whether running all of it is the expected end.
    is_given: bool
    is_planned: bool
    trace: bool | str
    progress: bool
    resume: Result | None
    callback: Observer | None = None


class Problem(NamedTuple):
    """It holds each array once, and makes the parts, which repeat them, only inside a trace."""

    plan: Plan
    objective: Objective
    region: Region
    tolerances: Tolerances
    rate: Array | None
    optax: OptaxMethod | None
    seed: Array | None
    preconditioner: Captured | None = None
    # Whether a traced run ends as `STOPPED` where it comes to rest. Only `multistart` sets it.
    skips_test: np.bool_ | None = None

    def evaluate(self, state: Any, count: Array) -> Evaluation:
        if self.plan.is_stochastic:
            carry = getattr(state, "carry", None)
            evaluation, following = self.objective.with_carry(carry).evaluate_step(
                state.trial, count, self.seed, self.plan.batch_size
            )
            if carry is None:
                return evaluation
            return evaluation._replace(aux=Carried(carry, following, evaluation.aux))
        if self.objective.constraints:
            return self.lagrangian.evaluate(self._evaluate, state)
        return self._evaluate(self.objective, state)

    def _evaluate(self, objective: Objective, state: Any) -> Evaluation:
        if self.plan.method == "lm":
            return self._levenberg_marquardt(objective).evaluate(objective, state)
        return objective.evaluate(state.trial)

    def bare(self) -> "Problem":
        """Return it without its function, for a program that all of one shape can then share."""
        dropped: dict[str, Any] = dict.fromkeys(("function", "args", "data", "batches"))
        return self._replace(objective=dataclasses.replace(self.objective, **dropped))

    def with_data(self, data: Operand) -> "Problem":
        """Return it with its rows in another store."""
        return self._replace(objective=dataclasses.replace(self.objective, data=data))

    @property
    def is_tested(self) -> bool:
        """Whether the stop rule may pause a run to have it tested."""
        return not (self.tolerances.are_given and self.plan.method in FIXED_RATE_METHODS)

    @property
    def rule(self) -> Stopping:
        return Stopping(self.tolerances, self.region, self.plan.is_stochastic)

    def _levenberg_marquardt(self, objective: Objective) -> LevenbergMarquardt | GaussNewtonKrylov:
        data, equations = self.objective.data, None
        if self.plan.seeks_root:
            rows = self.objective.rows
            if data is not None and not self.objective.batches:  # Padding has equations too.
                rows = len(jax.tree.leaves(data.whole()[0])[0])
            equations = rows * self.objective.outputs
        if not self.plan.is_matrix_free:
            return LevenbergMarquardt(self.region, equations)
        if equations:
            return NewtonKrylov(objective, self.region, equations, self.preconditioner)
        return GaussNewtonKrylov(objective, self.region, None)

    @property
    def method(self) -> Method:
        if self.objective.constraints:
            return self.lagrangian
        method, carry = self._method(self.objective), self.objective.carry
        return method if carry is None else Carrying(method, carry)

    @property
    def lagrangian(self) -> AugmentedLagrangian:
        return AugmentedLagrangian(self.objective, self._method)

    def _method(self, objective: Objective) -> Method:
        match self.plan.method:
            case "lbfgs":
                return Descent(bfgs(self.objective.layout.size), self.region)
            case "newton":
                return Descent(Newton(objective), self.region)
            case "lm":
                return self._levenberg_marquardt(objective)
            case "gd":
                return Descent(SteepestDescent(), self.region)
            case "fixed_gd":
                assert self.rate is not None
                return GradientDescent(self.rate, self.region)
        assert self.optax is not None
        return dataclasses.replace(self.optax, region=self.region)
