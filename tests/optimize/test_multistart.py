"""`multistart` reads its starts as users write them, and hides no better value."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

PLACES = (0.0, 6.0, 12.0)


def wells(x):
    return -sum(jnp.cos(leaf).sum() for leaf in jax.tree.leaves(x))


@pytest.mark.parametrize(
    "form",
    [
        lambda at: np.full(2, at),
        lambda at: jnp.full(2, at),
        lambda at: [at, int(at)],
        lambda at: (at, at),
        lambda at: {"a": at, "b": [at]},
    ],
    ids=["numpy", "jax", "lists", "tuples", "dicts"],
)
def test_a_list_enumerates_the_starts(form):
    found = jg.multistart(jg.minimize, wells, [form(at + 0.25) for at in PLACES])
    ends = sorted(np.hstack(jax.tree.leaves(each.x)).tolist() for each in found)
    np.testing.assert_allclose(ends, np.outer([0, 1, 2], [2 * np.pi] * 2), atol=1e-3)


def test_a_tuple_is_one_pytree_and_an_iterator_enumerates():
    assert len(jg.multistart(jg.minimize, wells, (np.array(PLACES) + 0.25,) * 2)) == 3
    assert len(jg.multistart(jg.minimize, wells, itertools.product([0.25], [0.25, 6, 12]))) == 3


def test_a_list_of_unlike_starts_is_refused():
    with pytest.raises(ValueError, match=r"starts is a list.* pass a tuple or a dict"):
        jg.multistart(jg.minimize, wells, [np.zeros(2), np.zeros(3)])


@pytest.mark.parametrize(("solver", "sign"), [(jg.minimize, 1), (jg.maximize, -1)])
def test_a_run_that_did_better_without_converging_is_reported(solver, sign):
    def fun(x):
        return sign * jnp.where(x > 0, (x - 5) ** 2 + 5.4, 1e-3 * (x + 100) ** 2 - 371)

    options = {"method": "gd", "learning_rate": 0.4, "max_steps": 50}
    expected = rf"value {5.4 * sign}, but 2 of 3 runs .* start 2 reached {-370 * sign}.*MAX_STEPS"
    with pytest.warns(jg.ConvergenceWarning, match=expected):
        (found,) = jg.multistart(solver, fun, [4, -50, -90], **options)
    np.testing.assert_allclose(found.x, 5, rtol=1e-3)


def test_solutions_are_ranked_with_their_penalty():
    def fun(x):
        return jnp.minimum((x - 1) ** 2, (x - 9) ** 2 - 1)

    found = jg.multistart(jg.minimize, fun, [10, 2], l1=0.5)
    np.testing.assert_allclose([each.x for each in found], [0.75, 8.75], rtol=1e-3)


def rastrigin(x):
    return (x**2 + 10 - 10 * jnp.cos(2 * np.pi * x)).sum()


def test_generations_find_the_minimum_of_rastrigin_and_compile_nothing_more(compiled):
    def search(**options):
        box = {"lower": np.full(10, -4.0), "upper": 6}
        return jg.multistart(jg.minimize, rastrigin, 64, **box, **options)

    assert search()[0].value > 5
    compiled.clear()
    found = search(generations=15, seed=1)
    assert found[0].converged
    np.testing.assert_allclose(found[0].x, 0, atol=1e-7)
    assert not compiled
    assert len(np.unique(np.round([each.x for each in found]), axis=0)) == len(found)
    values = [[each.value for each in search(generations=2, seed=seed)] for seed in (1, 1, 2)]
    assert values[0] == values[1] != values[2]


def test_a_count_takes_the_form_of_the_bounds_and_fills_them_evenly():
    found = jg.multistart(
        jg.find_root, lambda p: jnp.sin(p["angle"]), 32, lower=0.5, upper={"angle": 26}
    )
    np.testing.assert_allclose([each.x["angle"] for each in found], np.pi * np.arange(1, 9))


def test_the_tip_of_a_cone_comes_first_with_a_warning():
    def fun(x):
        return jnp.minimum(jnp.linalg.norm(x - 0.3) ** 0.5, ((x - 3) ** 2).sum() + 1)

    with pytest.warns(jg.ConvergenceWarning, match="first result has the best value.*STALLED"):
        tip, smooth = jg.multistart(jg.minimize, fun, 16, lower=[-1, -1], upper=4)
    np.testing.assert_allclose([tip.x, smooth.x], [[0.3, 0.3], [3, 3]], atol=1e-5)
    assert smooth.converged


def test_given_starts_are_bred_within_constraints():
    far_out = jg.Constraint(lambda x: x[0], lower=1.5)
    starts = np.random.default_rng(0).uniform(-4, 4, (16, 2))
    found = jg.multistart(jg.minimize, rastrigin, starts, generations=6, constraints=far_out)
    np.testing.assert_allclose(found[0].x, [1.99, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower": 0}, "starts is a count.*finite lower and upper"),
        ({"lower": [0, -np.inf], "upper": 1}, "starts is a count.*finite lower and upper"),
        ({"lower": 0, "upper": 1, "generations": 0}, "generations"),
        ({"lower": 0, "upper": 1, "seed": -1}, "seed"),
    ],
)
def test_a_count_without_a_box_or_with_bad_options_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jg.multistart(jg.minimize, wells, 8, **options)
