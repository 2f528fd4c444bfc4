"""Several devices, and Ctrl-C. Both need a process of their own."""

import os
import pathlib
import subprocess
import sys

import pytest

SHARDED = """
import jax, numpy as np, jaxgrad as jg
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxgrad.modes import compiled

X = np.random.default_rng(0).normal(size=(4000, 2)).astype(np.float32)
alone = jg.mode_shift(X, X[:400], trace=True)
medians = jg.mode_shift(X[:256], metric="manhattan")

advance, used = compiled._advance, set()
def watched(climb, *rest):
    used.update(climb.moving.devices())
    return advance(climb, *rest)
compiled._advance = watched

for mesh in jax.make_mesh((4,), ("rows",)), Mesh(np.array(jax.devices()), ("rows",)):
    rows = NamedSharding(mesh, PartitionSpec("rows"))
    points, reference, few = jax.device_put((X, X[:400], X[:256]), rows)
    used.clear()
    with jax.set_mesh(mesh):
        shift = jg.mode_shift(points, reference, trace=True)
    assert len(used) == 4
    assert shift.points.sharding == shift.steps.sharding == rows
    jax.tree.map(np.testing.assert_array_equal, shift, alone)
    jax.tree.map(np.testing.assert_array_equal, jg.mode_shift(few, metric="manhattan"), medians)
"""

INTERRUPTED = """
import os, signal, threading, time, numpy as np, jaxgrad as jg

signal.signal(signal.SIGINT, signal.default_int_handler)
X = np.random.default_rng(0).normal(size=(60_000, 2)).astype(np.float32)
for metric in "euclidean", "manhattan":
    options = dict(kernel="gaussian", bandwidth=1, tol=0, metric=metric)
    jg.mode_shift(X[:1], X, max_steps=1, **options)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        jg.mode_shift(X, **options)
    except KeyboardInterrupt:
        continue
    raise SystemExit("The shift was not interrupted.")
"""


def run(script, **settings):
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | settings,
        cwd=pathlib.Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr


def test_sharded_points_climb_on_every_device_to_the_same_ends():
    run(SHARDED, JAX_NUM_CPU_DEVICES="4")


@pytest.mark.skipif(os.name != "posix", reason="A process sends itself SIGINT.")
def test_ctrl_c_ends_a_shift_and_its_threads():
    """The process cannot exit, and so runs out of time, if its threads go on working."""
    run(INTERRUPTED)
