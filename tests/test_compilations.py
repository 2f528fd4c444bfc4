"""A first call compiles a few programs, and a call on similar data compiles none."""

import json
import os
import pathlib
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from bench import tables

pytestmark = pytest.mark.usefixtures("quick_compiler")


# Each job takes a row count and a seed, which gives new values to its data and its options.
# The optimiser's programs are for one shape of data, so its jobs keep their row count.


def minimize(_, seed):
    centre, data = 1.0 + seed, np.random.default_rng(seed).standard_normal((400, 2), np.float32)
    start = np.full(2, seed, np.float32)
    jg.minimize(lambda x, row: jnp.cosh(x - row - centre).sum(), start, data=data)


def least_squares(_, seed):
    t = np.linspace(0, 4, 30, dtype=np.float32)
    y = (3 + seed) * np.exp(-0.7 * t)
    jg.least_squares(lambda p: p[0] * jnp.exp(-p[1] * t) - y, np.float32([1 + seed, 1]))


def gradient_ascent(rows, seed):
    X, y = tables.dense(rows, 3, seed=seed)
    jg.LogisticRegression(alpha=1 + seed, solver="gd").fit(X, y).predict_proba(X)


def mode_shift(rows, seed):
    jg.mode_shift(tables.dense(rows, 2, seed=seed)[0], k=15 + seed)


def clustering(rows, seed):
    X, _ = tables.dense(rows, 3, seed=seed)
    model = jg.ModeShift().fit(X)
    model.predict(model.transform(X[: 20 + seed]))  # Only the shift compiles.


# The most programs that each compiles, when they are called in this order in a new process.
MOST = {
    minimize: 4,
    least_squares: 4,
    gradient_ascent: 2,
    mode_shift: 1,
    clustering: 1,
}

FIRST_CALLS = """
import json
from tests.conftest import recording_compilations
from tests.test_compilations import MOST

compiled = {}
for job in MOST:
    with recording_compilations() as compiled[job.__name__]:
        job(400, 0)
print(json.dumps(compiled))
"""


def test_a_first_call_compiles_few_programs():
    """It runs in a process of its own, where no earlier test has compiled any of them."""
    settings = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", FIRST_CALLS],
        env=os.environ | settings,
        cwd=pathlib.Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    for job, most in MOST.items():
        assert 0 < len(compiled[job.__name__]) <= most, (job.__name__, compiled[job.__name__])


@pytest.mark.parametrize("job", MOST)
def test_new_values_and_a_similar_row_count_compile_nothing(job, compiled):
    job(400, 0)
    compiled.clear()
    job(390, 1)
    assert not compiled
