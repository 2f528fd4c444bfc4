"""Which leaves of a start are fitted."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad.optimize.start import read_start

pytestmark = pytest.mark.usefixtures("quick_compiler")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    first: Any
    second: Any


ARRAY = np.ones(2)


@pytest.mark.parametrize(
    ("start", "fitted"),
    [
        ({"a": 1, "b": True, "c": ARRAY, "d": np.arange(2)}, 4),
        ({"a": 1, "b": jnp.tanh, "c": "name", "d": None}, 1),
        (Pair(1, 0.5), 2),
        (Pair(1, True), 1),
        (Pair(ARRAY, 0.5), 2),
        (Pair(ARRAY, (3, [2, 3], np.arange(2))), 1),
        (Pair(ARRAY, Pair(0.5, 0.5)), 3),
        (Pair(ARRAY, Pair(0.5, False)), 1),
    ],
)
def test_a_model_keeps_its_sizes_and_settings(start, fitted):
    read = read_start("x0", start)
    assert len(jax.tree.leaves(read.x)) == fitted
    assert jax.tree.structure(read.completed(read.x)) == jax.tree.structure(start)


def test_jit_does_not_change_what_is_fitted():
    def count(start):
        return len(jax.tree.leaves(read_start("x0", start).x))

    assert jax.jit(count)(Pair(1, 0.5)) == 2
    assert jax.jit(count)(Pair(ARRAY, 3)) == 1


def fun(p):
    return (p["link"](p["a"]) - 0.5) ** 2 + (p["b"] - 2) ** 2


def test_other_leaves_come_back_and_bounds_may_name_some_keys():
    start = {"a": 0, "b": 0, "link": jnp.tanh}
    result = jg.minimize(fun, start, upper={"b": 1})
    assert result.x == {"a": pytest.approx(np.arctanh(0.5)), "b": 1, "link": jnp.tanh}
    assert result.grad["link"] is None
    (best,) = jg.multistart(jg.minimize, fun, [start, start | {"a": 1}])
    assert best.x == result.x | {"a": pytest.approx(np.arctanh(0.5)), "b": pytest.approx(2)}
    with pytest.raises(ValueError, match=r"upper does not fit x0 \(x0 has no 'c', only 'a', 'b'"):
        jg.minimize(fun, start, upper={"c": 1})
    with pytest.raises(ValueError, match="starts differ in a leaf that is not fitted"):
        jg.multistart(jg.minimize, fun, [start, start | {"link": jnp.sin}])


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_a_key_is_refused_by_name(make):
    with pytest.raises(TypeError, match=r"x0\['noise'\] is a PRNG key"):
        jg.minimize(fun, {"a": 0.0, "noise": make(0)})
