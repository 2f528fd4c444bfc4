"""The stepper with parts of the test's own, as another job would use it."""

import itertools
from typing import NamedTuple

import numpy as np
import optax
import pytest
from jax.tree_util import Partial

from jaxgrad.optimize.loops import run_compiled, run_in_numpy, run_on_host
from jaxgrad.optimize.methods.descent import Descent
from jaxgrad.optimize.methods.gd import GradientDescent
from jaxgrad.optimize.methods.lbfgs import DenseBfgs, LimitedMemoryBfgs
from jaxgrad.optimize.methods.optax import optax_method
from jaxgrad.optimize.pytrees import layout_of
from jaxgrad.optimize.region import Region
from jaxgrad.optimize.status import Status
from jaxgrad.optimize.stepper import Evaluation, Stepper, status_if
from jaxgrad.runtime import pacing

pytestmark = pytest.mark.usefixtures("x64")
drivers = pytest.mark.parametrize("drive", [run_compiled, run_on_host])

CURVATURE = np.array([1.0, 3.0, 0.5])
CENTRE = np.array([2.0, -1.0, 4.0])


def bowl(centre, state, count):
    offset = state.trial - centre
    value = 0.5 * (CURVATURE * offset**2).sum()
    return Evaluation(value, CURVATURE * offset, aux=2 * value)


def aux_of(point):
    return point.evaluation.aux


class SmallGradient(NamedTuple):
    tol: float

    def init(self, x0):
        return None

    def check(self, before, run):
        small = abs(run.point.evaluation.grad).max() < self.tol
        return run._replace(status=status_if(small, Status.CONVERGED, run.status))


class Scaled(NamedTuple):
    factor: float

    def init(self, x0):
        return None

    def propose(self, memory, move):
        return None, -self.factor * move.grad


@drivers
def test_gradient_descent_follows_the_closed_form_across_chunks(drive):
    stepper = Stepper(Partial(bowl, CENTRE), GradientDescent(1e-3), SmallGradient(0.0))
    run, trace = drive(stepper, np.zeros(3), 1500, aux_of)
    offsets = -CENTRE * (1 - 1e-3 * CURVATURE) ** np.arange(1501)[:, None]
    assert (run.status, run.steps, run.evaluations) == (Status.MAX_STEPS, 1500, 1501)
    np.testing.assert_allclose(trace, (CURVATURE * offsets**2).sum(axis=1), rtol=1e-10)


@pytest.mark.parametrize("drive", [run_compiled, run_in_numpy])
@pytest.mark.parametrize("factor", [1e-9, 1.0, 1e9])
def test_the_line_search_finds_the_length_of_any_direction(drive, factor):
    stepper = Stepper(Partial(bowl, CENTRE), Descent(Scaled(factor)), SmallGradient(1e-9))
    run, trace = drive(stepper, np.zeros(3), 1000, aux_of)
    assert run.status == Status.CONVERGED
    np.testing.assert_allclose(run.point.x, CENTRE, atol=1e-8)
    assert len(trace) == run.steps + 1
    assert (np.diff(trace) < 0).all()


@pytest.mark.parametrize(
    ("model", "region"),
    [
        (DenseBfgs(), Region(bounds=(np.full(3, -0.5), np.full(3, 3.0)))),
        (LimitedMemoryBfgs(), Region(l1=np.array([0.5, 4.0, 0.0]))),
    ],
)
def test_numpy_takes_the_compiled_steps_and_compiles_nothing(model, region, compiled):
    stepper = Stepper(Partial(bowl, CENTRE), Descent(model, region), SmallGradient(0.0))
    run, trace = run_in_numpy(stepper, np.ones(3), 4, aux_of)
    assert not compiled
    expected, expected_trace = run_compiled(stepper, np.ones(3), 4, aux_of)
    np.testing.assert_allclose(trace, expected_trace, rtol=1e-10)
    np.testing.assert_allclose(run.point.x, expected.point.x, rtol=1e-10)


@drivers
def test_a_run_goes_on_as_if_it_had_not_stopped(drive):
    layout = layout_of(np.zeros(3))
    method = optax_method(optax.adam(0.1), layout, None, is_bounded=False, is_stochastic=False)
    stepper = Stepper(Partial(bowl, CENTRE), method, SmallGradient(0.0))
    whole, whole_trace = drive(stepper, np.zeros(3), 30, aux_of)
    half, head = drive(stepper, np.zeros(3), 12, aux_of)
    rest, tail = drive(stepper, half, 30, aux_of)
    np.testing.assert_array_equal(rest.point.x, whole.point.x)
    np.testing.assert_array_equal(np.concatenate([head, tail]), whole_trace)
    assert drive(stepper, rest, 30, aux_of)[1].shape == (0,)


def test_a_slow_loop_is_entered_for_few_turns_and_its_pace_is_remembered(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(pacing.time, "perf_counter", lambda: clock[0])

    def lengths(seconds_each, work):
        found = []
        for turns in itertools.islice(pacing.paced(1, work), 3):
            found.append(turns)
            clock[0] += turns * seconds_each
        return found

    assert lengths(5.0, "slow") == [1, 1, 1]
    assert lengths(2**-14, "quick") == [1, 1638, 1638]
    assert lengths(5.0, "quick") == [256, 1, 1]
    assert lengths(5.0, "quick") == [1, 1, 1]
