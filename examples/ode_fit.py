"""Fit an epidemic's rates through an ODE solver, with error bars. It needs diffrax.

The model is SIR in a town of 1,000, and the counts of the ill are simulated with noise.
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad as jg

PEOPLE = 1000
DAYS = np.arange(1.0, 21.0)
TRUTH = {"infection": 1.2, "recovery": 0.3, "first_cases": 3.0}


def sir(day: jax.Array, state: jax.Array, p: dict[str, jax.Array]) -> jax.Array:
    susceptible, ill = state
    infections = p["infection"] * susceptible * ill / PEOPLE
    return jnp.stack([-infections, infections - p["recovery"] * ill])


def ill_on_each_day(p: dict[str, jax.Array]) -> jax.Array:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(sir),
        diffrax.Tsit5(),
        t0=0,
        t1=DAYS[-1],
        dt0=0.1,
        y0=jnp.stack([PEOPLE - p["first_cases"], p["first_cases"]]),
        args=p,
        saveat=diffrax.SaveAt(ts=DAYS),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
        # Any adjoint works. With few parameters, forward mode is the quickest.
        adjoint=diffrax.ForwardMode(),
        # A trial that the solver cannot finish gives inf, and the fit steps back from it.
        throw=False,
    )
    return solution.ys[:, 1]


counts = np.asarray(ill_on_each_day(TRUTH)) + np.random.default_rng(0).normal(0, 5, len(DAYS))

# A start of Python numbers is solved in float64.
start = {"infection": 1.0, "recovery": 0.5, "first_cases": 1.0}
fit = jg.least_squares(lambda p: ill_on_each_day(p) - counts, start, lower=0, covariance=True)

print(fit.message)
for name, truth in TRUTH.items():
    print(f"{name}: {fit.x[name]:.3f} ± {fit.std_err[name]:.3f} (the truth is {truth})")
