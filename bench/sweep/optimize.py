"""The five solvers. SciPy gets its functions and their derivatives compiled already."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.stats
from jax.flatten_util import ravel_pytree

import jaxgrad as jg
from bench import optimize
from bench.sweep import Pair, Row

# How jaxgrad is called: from a solver, a function, a start and its args to a call.
Form = Callable[..., Callable[[], Any]]
_FORMS: dict[str, Form] = {
    "plain function": lambda solve, fun, x0, args: lambda: solve(fun, x0, args=args).x,
    "jitted function": lambda solve, fun, *rest: _FORMS["plain function"](
        solve, jax.jit(fun), *rest
    ),
    "under jit": lambda solve, fun, x0, args: partial(
        jax.jit(lambda x0, args: solve(fun, x0, args=args).x), x0, args
    ),
}


def minimize(form: str, size: int, *, method: str = "lbfgs", is_tree: bool = False) -> Pair:
    rng = np.random.default_rng(0)
    args = tuple(jnp.asarray(each) for each in (rng.normal(size=size), rng.lognormal(size=size)))
    fun, x0, both = (
        optimize.roughness,
        np.zeros(size),
        jax.jit(jax.value_and_grad(optimize.roughness)),
    )
    start: Any = x0
    if is_tree:
        start = dict(enumerate(np.array_split(x0, 3)))

        def fun(tree: Any, *args: Any) -> jax.Array:
            return optimize.roughness(ravel_pytree(tree)[0], *args)

    def in_float64(x: np.ndarray) -> Any:
        return [np.asarray(each, float) for each in both(x, *args)]

    return Pair(
        _FORMS[form](partial(jg.minimize, method=method), fun, start, args),
        lambda: scipy.optimize.minimize(in_float64, x0, jac=True, method="L-BFGS-B"),
    )


def likelihood(rows: int) -> Pair:
    values = np.random.default_rng(0).standard_t(5, rows).astype(np.float32) * 3 + 10

    def density(p: jax.Array, value: jax.Array) -> jax.Array:
        return jax.scipy.stats.t.logpdf(value, *p)

    return Pair(
        lambda: jg.maximize(density, [3, 0, 1], data=values, lower=[0.1, None, 0.1]).x,
        lambda: scipy.stats.t.fit(values),
    )


def least_squares(form: str, rows: int) -> Pair:
    noise = np.random.default_rng(0).normal(0, 0.1, rows)
    observed = optimize.peak_residuals(jnp.array([3, 0.5, 0.8, 1]), noise)
    solvers, x0 = (jg.least_squares, scipy.optimize.least_squares), np.array([2.0, 0, 1, 0])
    return _residuals(form, *solvers, optimize.peak_residuals, x0, observed)


def find_root(form: str, size: int) -> Pair:
    def balance(x: jax.Array, load: jax.Array) -> jax.Array:
        return x**3 + 3 * x - jnp.roll(x, 1) - load

    solvers = jg.find_root, scipy.optimize.root
    return _residuals(form, *solvers, balance, np.ones(size), np.arange(size) % 5)


def _residuals(form: str, ours: Any, peer: Any, fun: Any, x0: np.ndarray, given: Any) -> Pair:
    value, slopes, args = jax.jit(fun), jax.jit(jax.jacfwd(fun)), (jnp.asarray(given),)
    return Pair(
        _FORMS[form](ours, fun, x0, args),
        lambda: peer(value, x0, jac=slopes, args=args, method="lm"),
    )


def multistart(count: int) -> Pair:
    starts = np.random.default_rng(0).uniform(-2, 2, (count, 4))
    options = {"jac": scipy.optimize.rosen_der, "method": "L-BFGS-B"}
    some = starts[:20]
    return Pair(
        lambda: jg.multistart(jg.minimize, optimize.rosenbrock, starts),
        lambda: [scipy.optimize.minimize(scipy.optimize.rosen, x0, **options) for x0 in some],
        len(some) / count,
    )


def rows() -> Iterator[Row]:
    sizes = (3, 1000, 10_000)
    for form in _FORMS:
        yield Row(f"minimize, {form}; L-BFGS-B", sizes, partial(minimize, form))
    plain = partial(minimize, "plain function")
    yield Row("minimize, a pytree; L-BFGS-B", sizes, partial(plain, is_tree=True))
    yield Row("minimize, newton; L-BFGS-B", sizes, partial(plain, method="newton"))
    yield Row("maximize, data; t.fit", (50, 5000, 50_000), likelihood)
    for form in _FORMS:
        yield Row(
            f"least_squares, {form}; MINPACK", (30, 3000, 30_000), partial(least_squares, form)
        )
    for form in _FORMS:
        yield Row(f"find_root, {form}; MINPACK", (1, 30, 300), partial(find_root, form))
    yield Row("multistart; a SciPy loop", (3, 100, 1000), multistart)
