"""Every method honours each option or refuses it."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgrad as jg
from jaxgrad import Status

pytestmark = [
    pytest.mark.usefixtures("quick_compiler", "x64"),
    pytest.mark.filterwarnings("ignore::jaxgrad.ConvergenceWarning"),
]

METHODS = {
    "lm": {"method": "lm"},
    "lbfgs": {"method": "lbfgs"},
    "newton": {"method": "newton"},
    "gd": {"method": "gd"},
    "fixed gd": {"method": "gd", "learning_rate": 0.02},
    "optax": {"method": optax.sgd(0.02, momentum=0.5)},
}
methods = pytest.mark.parametrize("name", METHODS)

CENTRE = np.array([1.0, -0.5, 0.1])
WEIGHTS = np.array([1.0, 2.0, 1.5])
START = np.array([0.3, 0.4, 1.0])


def residuals(x):
    # The last makes the least value 1, and the hyperbolic sine keeps Newton from ending at once.
    return (WEIGHTS * jnp.sinh(x - CENTRE), 1.0), 2 * x


def solve(name, x0=START, **options):
    # The same options in every test, so that each method compiles few times.
    shared = {"lower": -np.inf, "upper": np.inf, "has_aux": True, "trace": True, "covariance": True}
    return jg.least_squares(residuals, x0, **METHODS[name] | shared | options)


@methods
def test_default_rule_aux_and_trace(name):
    result = solve(name)
    assert result.converged
    np.testing.assert_allclose(result.x, CENTRE, atol=1e-7)
    np.testing.assert_allclose(result.aux, 2 * result.x)
    np.testing.assert_allclose(result.std_err, 1 / WEIGHTS)
    assert result.trace.x.shape == (result.steps + 1, 3)
    np.testing.assert_array_equal(result.trace.x[[0, -1]], [START, result.x])
    values = 1 + np.square(WEIGHTS * np.sinh(result.trace.x - CENTRE)).sum(axis=1)
    np.testing.assert_allclose(result.trace.value, values)


@methods
def test_bounds_hold_and_clip_the_start(name):
    result = solve(name, [-3.0, 0.4, 1.0], lower=[0, 0, None], upper=[0.7, None, None])
    assert result.converged
    np.testing.assert_allclose(result.x, [0.7, 0, 0.1], atol=1e-7)
    np.testing.assert_array_equal(result.trace.x[0], [0, 0.4, 1])
    assert np.isnan(result.std_err).tolist() == [True, True, False]


@methods
def test_resume_goes_on_exactly_even_from_a_pickle(name):
    whole, part = solve(name), solve(name, max_steps=2)
    assert (part.status, part.steps) == (Status.MAX_STEPS, 2)
    rest = solve(name, resume=pickle.loads(pickle.dumps(part)))
    jax.tree.map(np.testing.assert_array_equal, rest, whole)


@methods
def test_the_first_tolerance_that_holds_stops_the_run(name):
    tight = {"tol": 1e-300, "step_tol": 1e-300, "target": -1.0}
    slopes = np.abs(solve(name, **tight | {"tol": 1e-2}).trace.grad).max(axis=1)
    moves = np.abs(np.diff(solve(name, **tight | {"step_tol": 1e-2}).trace.x, axis=0)).max(axis=1)
    excess = solve(name, **tight | {"target": 1.01}).trace.value - 1
    for history in (slopes, moves, excess):
        assert history[-1] <= 1e-2 < history[:-1].min()


@pytest.mark.parametrize("name", ["lbfgs", "fixed gd"])
def test_zero_tol_runs_every_step(name):
    result = solve(name, tol=0, max_steps=150)
    assert (result.status, result.steps) == (Status.MAX_STEPS, 150)
    assert len(result.trace.value) == 151


@methods
def test_l1_is_honoured_or_refused(name):
    def lasso():
        return jg.least_squares(lambda x: WEIGHTS * (x - CENTRE), START, l1=0.8, **METHODS[name])

    if name in ("lm", "newton", "optax"):
        with pytest.raises(ValueError, match="l1 is not honoured"):
            lasso()
        return
    result = lasso()
    assert result.converged
    np.testing.assert_allclose(result.x[:2], [0.6, -0.4], atol=1e-7)
    assert result.x[2] == 0


@pytest.mark.parametrize("name", ["lm", "lbfgs", "newton", "optax"])
def test_a_rate_is_refused_where_it_has_no_use(name):
    with pytest.raises(ValueError, match="learning_rate"):
        solve(name, learning_rate=0.1)


@pytest.mark.parametrize("name", ["lm", "lbfgs", "newton", "gd"])
def test_minibatches_are_refused_by_methods_that_search(name):
    with pytest.raises(ValueError, match="batch_size"):
        solve(name, data=np.ones(5), batch_size=2)


@methods
def test_the_function_is_never_called_outside_the_bounds(name):
    seen = []

    def watched(x):
        jax.debug.callback(lambda x: seen.append(np.array(x)), x)
        return jnp.stack([x[0] + x[1] + 1, x[0] - 2 * x[1] + 1])

    result = jg.least_squares(watched, [5.0, -5.0], lower=0, upper=1, **METHODS[name])
    jax.effects_barrier()
    np.testing.assert_allclose(result.x, [0, 0.2], atol=1e-7)
    assert 0 <= np.min(seen) <= np.max(seen) <= 1


def test_progress_shows_the_steps(capsys):
    result = solve("lbfgs", progress=True)
    assert f"{result.steps}step" in capsys.readouterr().err


def test_a_result_pickles_as_numpy_and_a_foreign_state_is_refused():
    result = pickle.loads(pickle.dumps(solve("lbfgs", max_steps=1)))
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(result))
    assert "Ran out of steps after 1 step. Raise max_steps" in repr(result)
    with pytest.raises(ValueError, match="resume comes from"):
        solve("newton", resume=result)
    with pytest.raises(ValueError, match="resume comes from"):
        solve("lbfgs", resume=dataclasses.replace(result, state={"lbfgs": {"run": []}}))


def test_resume_refuses_a_function_that_has_changed():
    def fun(x, centre):
        return (x - centre) ** 2

    done = jg.minimize(fun, 0.0, args=(1.0,))
    assert jg.minimize(fun, 0.0, args=(1.0,), resume=done).steps == done.steps
    with pytest.raises(ValueError, match="resume comes from a run on another function"):
        jg.minimize(fun, 0.0, args=(2.0,), resume=done)


def test_resume_with_a_tighter_tolerance_goes_on():
    options = {"step_tol": 1e-300, "target": -1.0}
    rough = solve("lbfgs", tol=1e-1, **options)
    assert np.abs(solve("lbfgs", tol=1e-6, resume=rough, **options).grad).max() <= 1e-6
