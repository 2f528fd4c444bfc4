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
