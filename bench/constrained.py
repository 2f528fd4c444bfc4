"""Constrained problems and bracketed roots in float64, beside SciPy and slsqp-jax."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from scipy.optimize import elementwise

import jaxgrad as jg
from bench.timing import Case, Contender

_ASSETS, _LEAST_RETURN = 20, 0.1
_LOWEST, _HIGHEST = 1e-4, 5.0


def _vmapped(solve: Callable[..., Any], *batch: np.ndarray) -> Callable[[], Any]:
    compiled = jax.jit(jax.vmap(solve))
    return jax.enable_x64(True)(lambda: compiled(*batch))


def portfolios(scale: float) -> Case:
    rng, count = np.random.default_rng(1), max(round(1000 * scale), 1)
    factors = rng.normal(0, 0.1, (count, _ASSETS, 3))
    own = np.eye(_ASSETS) * rng.uniform(0.01, 0.09, (count, _ASSETS, 1))
    risks, returns = factors @ factors.mT + own, rng.normal(0.08, 0.04, (count, _ASSETS))
    start, few = np.full(_ASSETS, 1 / _ASSETS), min(count, 50)

    def ours(risk: jax.Array, gains: jax.Array) -> jax.Array:
        limits = [jg.Constraint(jnp.sum, 1, 1), jg.Constraint(lambda w: w @ gains, _LEAST_RETURN)]
        return jg.minimize(lambda w: w @ risk @ w, start, lower=0, constraints=limits).x

    def slsqp(risk: np.ndarray, gains: np.ndarray, tol: float) -> np.ndarray:
        limits = [
            {"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like},
            {"type": "ineq", "fun": lambda w: w @ gains - _LEAST_RETURN, "jac": lambda _: gains},
        ]
        return scipy.optimize.minimize(
            lambda w: (w @ risk @ w, 2 * risk @ w),
            start,
            method="SLSQP",
            jac=True,
            bounds=[(0, None)] * _ASSETS,
            constraints=limits,
            tol=tol,
        ).x

    def looped(tol: float) -> np.ndarray:
        return np.array([slsqp(risks[index], returns[index], tol) for index in range(few)])

    def slsqp_jax(risk: jax.Array, gains: jax.Array) -> jax.Array:
        import optimistix
        from slsqp_jax import SLSQP

        solver = SLSQP(
            eq_constraint_fn=lambda w, _: w.sum(keepdims=True) - 1,
            n_eq_constraints=1,
            ineq_constraint_fn=lambda w, _: (w @ gains)[None] - _LEAST_RETURN,
            n_ineq_constraints=1,
            bounds=np.array([[0, np.inf]] * _ASSETS),
        )
        return optimistix.minimise(
            lambda w, _: (w @ risk @ w, None), solver, jnp.array(start), has_aux=True, throw=False
        ).value

    def error(found: Any) -> float:
        return np.abs(np.asarray(found)[:few] - looped(1e-16)).max()

    def field() -> Iterator[Contender]:
        yield Contender("jaxgrad", _vmapped(ours, risks, returns), error)
        yield Contender("SciPy SLSQP", lambda: looped(1e-12), error, 10, few / count)
        if importlib.util.find_spec("slsqp_jax"):
            run = _vmapped(slsqp_jax, risks[:few], returns[:few])
            yield Contender("slsqp-jax", run, error, 1, few / count, compiles=True)

    title = f"{count:,} vmapped long-only portfolios of {_ASSETS} assets"
    return Case(title, "largest error of a weight", field())


def many_unknowns(scale: float) -> Case:
    rng, size, count = np.random.default_rng(0), round(10_000 * scale), 100
    rows, centre = rng.normal(size=(count, size)) / size**0.5, rng.normal(size=size)
    weights, start = 10 ** rng.uniform(-1, 1, size), np.zeros(size)
    lower = np.where(np.arange(count) % 2, 0.5, -np.inf)

    def value(x: Any, xp: Any = jnp) -> Any:
        return (weights * (xp.hypot(1, x - centre) + (x - centre) ** 2 / 10)).sum()

    def slopes(x: np.ndarray) -> np.ndarray:
        return weights * (x - centre) * (1 / np.hypot(1, x - centre) + 0.2)

    def ours() -> Any:
        limits = jg.Constraint(lambda x: rows @ x, lower, 0.5)
        result = jg.minimize(value, start, constraints=limits)
        assert result.converged, result.message
        return result.x

    def trust_constr() -> np.ndarray:
        return scipy.optimize.minimize(
            lambda x: value(x, np),
            start,
            method="trust-constr",
            jac=slopes,
            hessp=lambda x, v: weights * (np.hypot(1, x - centre) ** -3 + 0.2) * v,
            constraints=scipy.optimize.LinearConstraint(rows, lower, 0.5),
        ).x

    def error(x: Any) -> float:
        active = rows[rows @ x > 0.5 - 1e-4]
        left = slopes(x) - np.linalg.lstsq(active.T, slopes(x))[0] @ active
        return max(np.abs(left).max(), np.abs(rows @ x - (rows @ x).clip(lower, 0.5)).max())

    field = [
        Contender("jaxgrad", ours, error),
        Contender("SciPy trust-constr", trust_constr, error, 2),
    ]
    return Case(f"{size:,} unknowns under {count} dense constraints", "largest KKT error", field)


def _call_price(volatility: Any, strike: Any, years: Any, xp: Any, cdf: Any) -> Any:
    spread = volatility * xp.sqrt(years)
    d = (xp.log(100 / strike) + 0.02 * years) / spread + spread / 2
    return 100 * cdf(d) - strike * xp.exp(-0.02 * years) * cdf(d - spread)


def volatilities(scale: float) -> Case:
    rng, count = np.random.default_rng(1), round(100_000 * scale)
    strikes, years = rng.uniform(75, 130, count), rng.uniform(0.2, 2, count)
    truth = rng.uniform(0.12, 0.8, count)
    prices = _call_price(truth, strikes, years, np, scipy.special.ndtr)

    def ours(strike: jax.Array, years: jax.Array, price: jax.Array) -> jax.Array:
        def gap(volatility: jax.Array) -> jax.Array:
            return _call_price(volatility, strike, years, jnp, jax.scipy.special.ndtr) - price

        result = jg.find_root(gap, 0.3, lower=_LOWEST, upper=_HIGHEST)
        return jnp.where(result.converged, result.x, jnp.nan)

    def chandrupatla() -> np.ndarray:
        return elementwise.find_root(
            lambda x, strike, years, price: (
                _call_price(x, strike, years, np, scipy.special.ndtr) - price
            ),
            (_LOWEST, _HIGHEST),
            args=(strikes, years, prices),
        ).x

    def error(found: Any) -> float:
        return np.abs(np.asarray(found) - truth).max()

    field = [
        Contender("jaxgrad", _vmapped(ours, strikes, years, prices), error),
        Contender("SciPy elementwise.find_root", chandrupatla, error, 2),
    ]
    return Case(f"{count:,} implied volatilities", "largest error", field)


CASES = {"portfolios": portfolios, "unknowns": many_unknowns, "volatilities": volatilities}
