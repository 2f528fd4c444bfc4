"""Large fits and systems are solved from products with the Jacobian, and claim only what is so."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.sparse.linalg import spsolve

import jaxgrad as jg
from bench import large_systems
from jaxgrad.optimize import krylov

pytestmark = pytest.mark.usefixtures("quick_compiler")

SIZE = 601
TRUTH = np.random.default_rng(0).uniform(1, 2, SIZE)


def bratu(u, strength=6.0):
    return large_systems.bratu(len(u), strength).fun(u, jnp)


def factored_bratu(side):
    """Return the root by Newton's method with a sparse LU, and its derivative by the strength."""
    line = sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(side, side))
    laplacian, u = sparse.kronsum(line, line) * (side + 1) ** 2, np.zeros(side**2)
    for _ in range(6):
        jacobian = (laplacian + sparse.diags_array(6 * np.exp(u))).tocsc()
        u -= spsolve(jacobian, laplacian @ u + 6 * np.exp(u))
    return u.reshape(side, side), -spsolve(jacobian, np.exp(u))


def chain(x, cube=lambda x: x**3):
    return cube(x) + 0.5 * jnp.roll(x, 1) - (TRUTH**3 + 0.5 * np.roll(TRUTH, 1))


@pytest.mark.parametrize(("dtype", "accuracy"), [("float64", 1e-11), ("float32", 3e-4)])
def test_bratu_is_solved_and_a_close_guess_is_not_taken_for_its_root(dtype, accuracy):
    root, _ = factored_bratu(100)
    for start in 0 * root, 0.997 * root:
        result = jg.find_root(bratu, start.astype(dtype))
        assert result.converged
        np.testing.assert_allclose(result.x, root, atol=accuracy)


def test_a_run_resumes_exactly_and_keeps_its_trace():
    start = np.ones(SIZE)
    whole = jg.find_root(chain, start, trace=True)
    with pytest.warns(jg.ConvergenceWarning):
        part = jg.find_root(chain, start, trace=True, max_steps=2)
    rest = jg.find_root(chain, start, trace=True, resume=pickle.loads(pickle.dumps(part)))
    np.testing.assert_array_equal(rest.trace.x, whole.trace.x)
    np.testing.assert_allclose(rest.x, TRUTH, rtol=1e-12)


def test_roots_have_derivatives_under_jit_and_vmap():
    def mean(strength):
        return jg.find_root(bratu, jnp.zeros((25, 25)), args=(strength,)).x.mean()

    root, rate = factored_bratu(25)
    means, rates = jax.jit(jax.vmap(jax.value_and_grad(mean)))(jnp.array([6.0, 0.0]))
    np.testing.assert_allclose(means, [root.mean(), 0], rtol=1e-3)
    np.testing.assert_allclose(rates[0], rate.mean(), rtol=2e-3)


def test_the_verdict_holds_for_shuffled_singular_unsolvable_and_ill_scaled_systems():
    def fun(x, order, units, singular, gap):
        y = x / units
        own = (1 - singular) * ((y - TRUTH + 1) ** 2 - 1 + gap) / 2
        return (own + singular * (y - TRUTH - jnp.roll(y - TRUTH, 1)))[order]

    rng, plain, ones = np.random.default_rng(0), np.arange(SIZE), np.ones(SIZE)

    def solve(order=plain, units=ones, singular=0.0, gap=0.0):
        return jg.find_root(fun, 3 * units, args=(order, units, singular, gap))

    shuffled = solve(order=rng.permutation(SIZE))
    np.testing.assert_allclose(abs(shuffled.x - TRUTH + 1), 1, rtol=1e-12)  # Either root.
    units = 10 ** rng.uniform(-6, 6, SIZE)
    np.testing.assert_allclose(solve(units=units).x, TRUTH * units, rtol=1e-12)
    assert np.ptp(solve(singular=1.0).x - TRUTH) < 1e-10
    with pytest.warns(jg.ConvergenceWarning):
        assert not solve(gap=1.001 * (plain == 7)).converged


def test_noise_in_the_function_ends_the_run_soon_and_a_kink_is_no_root():
    def fun(x, offset, gap):
        return jnp.where(gap > 0, abs(x - TRUTH) + gap, (x + offset) ** 2 - offset**2 - 3 * TRUTH)

    noisy = jg.find_root(fun, np.ones(SIZE), args=(30.0, 0.0))
    np.testing.assert_allclose(noisy.x, np.sqrt(900 + 3 * TRUTH) - 30, rtol=1e-11)
    assert noisy.steps < 12
    with pytest.warns(jg.ConvergenceWarning):
        jg.find_root(fun, np.ones(SIZE), args=(0.0, 1e-11), max_steps=100)


def test_a_preconditioner_solves_what_is_too_badly_conditioned_without():
    rng = np.random.default_rng(0)
    left, right = np.linalg.qr(rng.normal(size=(2, SIZE, SIZE)))[0]
    matrix = left * np.logspace(0, -6, SIZE) @ right
    inverse = np.linalg.inv(matrix)
    result = jg.find_root(
        lambda p: matrix @ (p["x"] ** 3 - TRUTH**3),
        {"x": np.ones(SIZE)},
        preconditioner=lambda v: {"x": inverse @ v["x"]},
        max_steps=30,
    )
    np.testing.assert_allclose(result.x["x"], TRUTH, rtol=1e-8)


@pytest.mark.parametrize(
    ("solver", "fun", "options", "message"),
    [
        (jg.least_squares, chain, {}, "'preconditioner' is not an option"),
        (jg.find_root, chain, {"method": "lbfgs"}, "preconditioner has no use"),
        (jg.find_root, jnp.diff, {}, "600 equations in 601 unknowns"),
        (jg.find_root, chain, {"preconditioner": np.eye(2)}, "preconditioner is ndarray"),
        (jg.find_root, chain, {"preconditioner": jnp.diff}, "returns 600 numbers"),
        (jg.find_root, chain, {"preconditioner": np.fft.fft}, "Use jax.numpy"),
    ],
)
def test_a_preconditioner_that_cannot_serve_is_refused(solver, fun, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solver(fun, np.ones(SIZE), **{"preconditioner": lambda v: v} | options)


def forward_only(x):
    return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * x), (0, x))[1]


reverse_only = jax.custom_vjp(lambda x: x**3)
reverse_only.defvjp(lambda x: (x**3, x), lambda x, u: (3 * x**2 * u,))


@pytest.mark.parametrize("cube", [forward_only, reverse_only], ids=["forward", "reverse"])
def test_one_mode_of_differentiation_is_enough(cube):
    result = jg.find_root(lambda x: chain(x, cube), np.ones(SIZE))
    np.testing.assert_allclose(result.x, TRUTH, rtol=1e-12)


def test_bundle_adjustment_reaches_scipys_minimum_despite_its_gauge_freedom():
    fun, start, sparsity = large_systems.bundle(20, 480)
    peer = optimize.least_squares(fun, start, args=(np,), jac_sparsity=sparsity, x_scale="jac")
    result = jg.least_squares(lambda x: fun(x, jnp), start)
    np.testing.assert_allclose(result.value, 2 * peer.cost, rtol=1e-8)


def test_a_badly_conditioned_fit_in_float32_is_solved_before_it_is_claimed():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 520)))[0] for rows in (600, 520))
    matrix, y = left * np.logspace(0, -3, 520) @ right, rng.normal(size=600)
    result = jg.least_squares(lambda x: matrix @ x - y, jnp.zeros(520))
    expected = np.linalg.lstsq(matrix, y)[0]
    np.testing.assert_allclose(result.x, expected, atol=1e-3 * abs(expected).max())


def test_rows_and_bounds_in_float32_give_the_clipped_group_means():
    groups = np.arange(3 * SIZE) % SIZE
    values = np.random.default_rng(0).normal(size=3 * SIZE).astype("float32")
    result = jg.least_squares(
        lambda x, row: x[row[0]] - row[1], jnp.ones(SIZE), data=(groups, values), lower=0
    )
    np.testing.assert_allclose(result.x, values.reshape(3, -1).mean(axis=0).clip(0), atol=1e-4)


def test_a_large_fit_meets_a_constraint():
    result = jg.least_squares(
        lambda x: x - TRUTH, np.ones(SIZE), constraints=jg.Constraint(jnp.mean, 1, 1)
    )
    np.testing.assert_allclose(result.x, TRUTH - TRUTH.mean() + 1, atol=1e-6)


def test_sizes_whose_jacobian_would_not_fit_are_solved():
    for solver, size in (jg.least_squares, 200_000), (jg.find_root, 30_000):
        np.testing.assert_allclose(solver(jnp.sin, np.full(size, 3.0)).x, np.pi)


@pytest.mark.usefixtures("x64")
def test_the_krylov_solvers_agree_with_a_factorisation():
    @jax.jit
    def solve(A, b):
        square, _ = krylov.bicgstab(A.dot, b, 1e-12)
        damped, _ = krylov.cgls(A.dot, A.T.dot, b, jnp.array(0.1), 0, lambda _: np.False_, b @ A)
        return square, damped

    for seed in range(5):
        rng = np.random.default_rng(seed)
        skew, b = rng.normal(size=(40, 40)), np.linalg.qr(rng.normal(size=(40, 1)))[0][:, 0]
        A = np.eye(40) + 0.3 * (skew - skew.T)
        expected = np.linalg.solve(A, b), np.linalg.solve(A.T @ A + 0.1 * np.eye(40), b @ A)
        np.testing.assert_allclose(solve(A, b), expected, atol=1e-9)
