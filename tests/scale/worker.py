"""The checks that test_devices.py runs in new processes, which have their own devices."""

import sys

import jax
import numpy as np
import pandas as pd
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxgrad as jg
from bench import tables
from bench.baselines import logistic as baseline
from jaxgrad.data.agreement import have_same_rows

X, Y = tables.dense(48_000, 40, "raw")
X, Y = X[np.argsort(Y, kind="stable")], np.sort(Y)
BEST = baseline.objective(X, Y, *baseline.newton(X, Y, 1.0))
POINTS = np.random.default_rng(0).normal(3, size=(1000, 2))


def check_optimum(model):
    assert model.converged_
    assert baseline.objective(X, Y, model.coef_, model.intercept_) - BEST < 1e-3


def check_mean(rows):
    result = jg.minimize(lambda x, row: ((x - row) ** 2).sum(), [0, 0], data=rows, tol=1e-5)
    np.testing.assert_allclose(result.x, POINTS.mean(axis=0), rtol=1e-5)


def by_rows(array, mesh):
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def on_four_devices():
    explicit, automatic = jax.make_mesh((4,), ("rows",)), Mesh(jax.devices(), ("rows",))
    check_optimum(jg.LogisticRegression().fit(by_rows(X, automatic), Y))
    with jax.set_mesh(explicit):
        sharded = by_rows(X, explicit)
        model = jg.LogisticRegression().fit(sharded, by_rows(Y, explicit))
        check_optimum(model)
        chances = model.predict_proba(sharded)
        assert len(chances.sharding.device_set) == 4
        np.testing.assert_allclose(chances, model.predict_proba(X), atol=1e-4)
        assert (np.asarray(model.predict(sharded)) == model.predict(X)).mean() > 0.9999
        check_mean(by_rows(POINTS, explicit))


def on_two_processes(rank):
    # The first process has only one class.
    own = slice(None, 9001) if rank == 0 else slice(9001, None)
    model = jg.LogisticRegression().fit(X[own], Y[own])
    check_optimum(model)
    print(model.coef_.tobytes().hex())
    check_optimum(jg.LogisticRegression().fit_batches(lambda: [(pd.DataFrame(X[own]), Y[own])]))
    check_optimum(jg.LogisticRegression().fit(X, Y))
    mesh = Mesh(jax.devices(), ("rows",))
    check_optimum(jg.LogisticRegression().fit(by_rows(X, mesh), by_rows(Y, mesh)))
    check_mean(POINTS[:301] if rank == 0 else POINTS[301:])

    with pytest.raises(ValueError, match="y has NaN"):
        jg.LogisticRegression().fit(X[own], Y[own] * (np.nan if rank else 1))
    with pytest.raises(ValueError, match="differ in alpha"):
        jg.LogisticRegression(alpha=rank + 1).fit(X[own], Y[own])
    with pytest.raises(ValueError, match="differ in class_weight"):
        jg.LogisticRegression(class_weight={rank: 5}).fit(X[own], Y[own])
    with pytest.raises(ValueError, match="differ in the folds"):
        jg.LogisticRegressionCV(cv=3 + rank).fit(X[own], Y[own])
    with pytest.raises(ValueError, match="differ in x0"):
        jg.minimize(lambda x, row: (x - row) ** 2, rank, data=np.arange(rank + 2.0))
    almost = np.zeros((5_000_000, 1))
    assert have_same_rows([almost])
    almost[-1] = rank
    assert not have_same_rows([almost])
    if rank == 0:
        with jg.one_process():
            check_optimum(jg.LogisticRegression().fit(X, Y))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 1 if sys.argv[1:] else 4)
    if sys.argv[1:]:
        address, rank = sys.argv[1], int(sys.argv[2])
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, 2, rank, **options)
        on_two_processes(rank)
    else:
        on_four_devices()
