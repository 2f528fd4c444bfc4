"""Work that cannot fit is refused before it starts, and a long process keeps no more and more."""

import gc
import pathlib
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import pytest
from scipy import sparse

import jaxgrad as jg
from jaxgrad.runtime import backend, memory, programs

pytestmark = pytest.mark.usefixtures("quick_compiler")


def gap(x, value=1.0):
    return jnp.square(x - value).sum()


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(memory, "free_on_host", lambda: 10**8)
    monkeypatch.setattr(backend, "free_on_device", lambda: None if backend.on_cpu() else 10**8)


def wide_fit(model):
    return model.fit(sparse.eye_array(60, 200_000, format="csr"), np.arange(60) % 3)


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jg.least_squares(jnp.sin, np.ones(200_000)), "x0 has 200,000 entries"),
        (lambda: jg.least_squares(jnp.sin, np.ones(3000), covariance=True), "Leave covariance out"),
        (lambda: jax.jit(lambda x: jg.find_root(jnp.sin, x))(np.ones(10**6)), "1,000,000 entries"),
        (lambda: jg.least_squares(jnp.subtract, np.ones(99), data=np.ones(4999)), "Jacobian"),
        (lambda: jg.multistart(jg.find_root, jnp.sin, np.ones((900, 99))), "for 900 starts"),
        (lambda: jg.minimize(gap, np.ones(9000), covariance=True), "Leave covariance out"),
        (lambda: jg.minimize(gap, np.ones(10**6)), "x0 has 1,000,000 entries"),
        (lambda: jg.minimize(gap, np.ones(9000), tol=0, trace=True), "trace='value'"),
        (
            lambda: jax.jit(lambda x: jg.minimize(gap, x, trace=True, max_steps=9999))(
                np.ones(999)
            ),
            "trace",
        ),
        (lambda: wide_fit(jg.LogisticRegression()), "200,000 columns and y has 3 classes"),
        (lambda: wide_fit(jg.LogisticRegression(solver="sgd")), "Drop rare columns"),
        (lambda: wide_fit(jg.LogisticRegressionCV()), "Drop rare columns"),
        (lambda: jg.mode_shift(np.ones((99, 10**5))), "shift of 99 points"),
        (lambda: jg.mode_shift(np.ones((9999, 2)), tol=0, trace=True), "trace of 1,000 steps"),
    ],
)
def test_work_that_cannot_fit_is_refused_before_anything_compiles(call, message, compiled):
    with pytest.raises(ValueError, match=message) as caught:
        call()
    assert "GB of memory, and 0.1 GB is free" in str(caught.value)
    assert not compiled


@pytest.mark.usefixtures("small_machine")
def test_a_function_whose_own_arrays_cannot_fit_is_refused():
    def energy(x):
        return jnp.square(jnp.sin(x[:, None] * x) @ jnp.cos(x[:, None] + x)).sum()

    with pytest.raises(ValueError, match="arrays that one step of this call computes"):
        jg.minimize(energy, np.ones(9000))
    with pytest.raises(ValueError, match="arrays that one step of this call computes"):
        jg.multistart(jg.minimize, energy, np.ones((1, 9000)), method=optax.sgd(1.0), tol=1)


@pytest.mark.usefixtures("small_machine")
def test_a_trace_that_may_end_early_is_not_refused():
    assert jg.minimize(gap, np.zeros(9000), trace=True).converged


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(programs, "_cache", programs._Cache())
    monkeypatch.setattr(programs, "_CACHE_BYTES", 0)
    monkeypatch.setattr(programs, "_LEAST_KEPT", 4)


def live_programs():
    gc.collect()
    return len(backend.default_device().client.live_executables())


@pytest.mark.usefixtures("small_cache")
def test_the_least_recently_used_program_goes_and_the_users_own_stay(compiled):
    ours, theirs = programs.jitted(lambda x: x + 1), jax.jit(lambda x: x + 2)
    theirs(np.ones(3))
    before = live_programs()
    for size in range(1, 12):
        ours(np.ones(size))
        ours(np.ones(99))
    assert live_programs() <= before + 4
    compiled.clear()
    theirs(np.ones(3)), ours(np.ones(99)), ours(np.ones(11))
    assert not compiled
    ours(np.ones(1))
    assert compiled


def short_descent(fun, x0, **options):
    return jg.minimize(fun, x0, method=optax.sgd(0.5), tol=1e-3, **options)


def shift(size):
    jg.mode_shift(np.eye(9, size), metric="manhattan")


@pytest.mark.usefixtures("small_cache")
@pytest.mark.parametrize(
    "call",
    [
        lambda size: short_descent(gap, np.zeros(size)),
        lambda size: jg.multistart(jg.minimize, gap, np.zeros(size), method=optax.sgd(0.5), tol=1),
        lambda size: jg.LogisticRegression(solver="gd").fit(np.eye(40, size), np.arange(40) % 2),
        lambda size: [shift(4 * size + more) for more in range(4)],
    ],
    ids=["minimize", "multistart", "logistic", "mode_shift"],
)
def test_calls_of_ever_new_shapes_keep_no_more_programs(call):
    counts = []
    for size in range(9, 13):
        call(size)
        counts.append(live_programs())
    assert counts[-1] <= counts[-2]


@pytest.mark.usefixtures("small_cache")
def test_an_array_that_a_jitted_function_holds_leaves_with_its_programs():
    def solve(value):
        values = jnp.asarray(np.full(7, value, np.float32))
        short_descent(jax.jit(lambda x: jnp.square(x - values).mean()), 0.0)
        return weakref.ref(values)

    first, _, _ = solve(1), solve(2), solve(3)
    gc.collect()
    assert first() is None


@pytest.mark.skipif(not backend.on_cpu(), reason="A GPU would hold so few rows.")
def test_a_streamed_file_is_let_go_and_its_programs_serve_the_next(tmp_path, monkeypatch, compiled):
    monkeypatch.setattr(backend, "_CPU", backend.tuning()._replace(slab_bytes=1 << 10))

    def mapped(value):
        rows = np.memmap(tmp_path / str(value), np.float64, "w+", shape=999)
        rows[:] = value
        return rows

    assert short_descent(gap, 0.0, data=mapped(2)).x == 2
    compiled.clear()
    assert short_descent(gap, 0.0, data=mapped(3)).x == 3
    assert not compiled
    assert jax.vmap(lambda x0: short_descent(gap, x0, data=mapped(5)).x)(np.zeros(1)) == 5
    gc.collect()
    assert not [each for each in psutil.Process().open_files() if str(tmp_path) in each.path]

    later = jax.jit(lambda x0: short_descent(gap, x0, data=mapped(4)).x).lower(0.0).compile()
    gc.collect()
    assert later(0.0) == 4


WIDE_SHIFT = """
import resource, numpy as np, jaxgrad as jg
X = np.random.default_rng(0).standard_normal((24, 1_000_000), np.float32)
X[::2] += 1
jg.mode_shift(X[:, :9])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
ends = jg.mode_shift(X, k=12, max_steps=1, tol=0).points
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / X.nbytes)
print(np.abs(ends[:2] - X.reshape(12, 2, -1).mean(axis=0)).max())
"""


@pytest.mark.skipif(sys.platform != "linux" or not backend.on_cpu(), reason="Reads Linux's units.")
def test_a_shift_of_few_wide_rows_takes_a_small_multiple_of_their_memory():
    root = pathlib.Path(__file__).parent.parent
    output = subprocess.check_output([sys.executable, "-c", WIDE_SHIFT], cwd=root, text=True)
    multiple, error = map(float, output.split())
    assert multiple < 14
    assert error < 1e-5
