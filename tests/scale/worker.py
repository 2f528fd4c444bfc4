"""The checks that test_devices.py runs in new processes, which have their own devices."""

import contextlib
import sys
import tracemalloc
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from scipy import sparse
from sklearn import model_selection

import jaxgrad as jg
from bench import tables
from bench.baselines import logistic as baseline
from jaxgrad.runtime import memory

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


def check_training(rows):
    def spread(x, batch, steps=None):
        value = ((x - batch.var(axis=0)) ** 2).sum()
        return value if steps is None else (value, steps + 1)

    options = {"data": rows, "batched": True}
    result = jg.minimize(spread, [0, 0], tol=1e-5, **options)
    np.testing.assert_allclose(result.x, POINTS.var(axis=0), rtol=1e-4)

    def stops(result):  # One process's word is enough, and only that one reads the value.
        return jax.process_index() == 0 and float(result.value) >= 0

    options |= {"carry": 0, "batch_size": 16}
    stopped = jg.minimize(spread, [0, 0], callback=stops, **options)
    assert int(stopped.status) == jg.Status.STOPPED
    assert int(stopped.carry) == -(-len(POINTS) // 16)
    result = jg.minimize(spread, [0, 0], max_steps=600, resume=stopped, **options)
    np.testing.assert_allclose(result.x, POINTS.var(axis=0), rtol=0.2)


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
        check_training(by_rows(POINTS, explicit))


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
    check_training(POINTS[:301] if rank == 0 else POINTS[301:])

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
    with_faults_on_one(rank)
    # Rows that differ only at their very end are not copies, which would count once.
    almost = np.zeros(5_000_000, np.float32)
    almost[-1] = 1e7 * rank
    mean = jg.minimize(lambda x, row: (x - row) ** 2, 0.0, data=almost).x
    np.testing.assert_allclose(mean, 1, rtol=1e-3)
    if rank == 0:
        with jg.one_process():
            check_optimum(jg.LogisticRegression().fit(X, Y))


def with_faults_on_one(rank):
    """Each call is faulty on the second process only. It raises on both, and both go on."""
    X, y = POINTS[rank::2], (POINTS[rank::2, 0] > 3).astype(int)
    plain, tuned = jg.LogisticRegression, jg.LogisticRegressionCV

    def refused(message, call, good, bad):
        with pytest.raises((TypeError, ValueError), match=message):
            call(bad if rank else good)

    refused("alpha is -1", lambda alpha: plain(alpha).fit(X, y), 1, -1)
    refused("alphas is empty", lambda alphas: tuned(alphas).fit(X, y), 3, [])
    refused("one after another", lambda name: plain(solver=name).fit(X, y), "auto", "sgd")
    refused("differ in .* warm_start", lambda warm: plain(warm_start=warm).fit(X, y), False, True)
    refused("differ in whether X is a frame", lambda X: plain().fit(X, y), X, pd.DataFrame(X))
    refused("is an iterator", plain().fit_batches, [(X, y)], iter([(X, y)]))
    fits = lambda: plain().fit(X, y), lambda: plain().fit_batches([(X, y)])
    refused("differ in the function", lambda fit: fit(), *fits)
    models = [plain(0), plain(0)]
    for model, labels in zip(models, (y, 1 - y), strict=True):
        alone(lambda model=model, labels=labels: model.fit(X, labels))
    refused("not fitted", lambda model: model.summary(X, y), models[0], plain(0))
    refused("differ in the fit to", lambda model: model.summary(X, y), *models)

    def solve(options):
        given = {"fun": lambda x, row: (x - row[1]) ** 2, "x0": 0.0, "data": (X, y)} | options
        return jg.minimize(**given)

    for message, options in {
        "500, 499 rows": {"data": (X, y[:-1])},
        "x0 holds": {"x0": "zero"},
        "differ in the precision": {"x0": np.float32(0)},
        "method is": {"method": "none"},
        "callback is": {"callback": 1},
        "differ in having a callback": {"callback": print},
        "not one number": {"fun": lambda x, row: x - row[0]},
        "max_steps is": {"max_steps": -1},
    }.items():
        refused(message, solve, {}, options)
    # The first process has few rows, but no room to pad them to the other's, which take 2 GB.
    many = np.broadcast_to(np.float32(rank), (1 << 19 if rank else 3, 1024))
    with mock.patch.object(memory, "free_on_host", return_value=1 << (40 if rank else 30)):
        refused("524,288 rows of the largest share", solve, {"data": many}, {"data": many})


def alone(fit):
    with jg.one_process():
        return fit()


def check_same(model, expected, *names):
    assert model.converged_
    for name in ("coef_", "intercept_", *names):
        np.testing.assert_allclose(getattr(model, name), getattr(expected, name), atol=2e-3)


def with_lopsided_shares(rank):
    """Each fit is compared with that of all the rows on one process."""
    X, y = tables.dense(9000, 3, classes=3)
    X, y = (
        X.astype(float),
        np.where((np.arange(9000) < 2000) | (np.arange(9000) % 40 > 0), y % 2, 2),
    )
    own, weights = slice(None, 2000) if rank == 0 else slice(2000, None), 1.0 + y
    mesh = Mesh(jax.devices(), ("rows",))

    def check(X, y, weights=None, own_weights=None, **options):
        model = jg.LogisticRegression(**options).fit(X[own], y[own], own_weights)
        check_same(model, alone(lambda: jg.LogisticRegression(**options).fit(X, y, weights)))
        return model

    # The first process lacks the third class, which is rare enough to be sampled apart.
    names = np.array(["b", "c", "a"])[y]
    assert check(X, names, class_weight="balanced").classes_.tolist() == ["a", "b", "c"]
    # It has no weight; or it gives none, and the other does.
    silent = np.where(np.arange(9000) < 2000, 0, weights)
    check(X, y, silent, silent[own])
    check(X, y, np.where(silent, silent, 1), silent[own] if rank else None)
    wide, labels = tables.tfidf(9000, 3000, 10)
    check(sparse.csr_array(wide), labels, silent, silent[own], tol=1e-10)
    with pytest.raises(ValueError, match="Every sample weight is zero"):
        jg.LogisticRegression().fit(X[own], y[own], 0 * weights[own])
    with pytest.warns(UserWarning, match="label 7 only in row 5 of process 1"):
        jg.LogisticRegression().fit(X[own], np.where(np.arange(9000) == 2005, 7, y)[own])

    # Labels and weights may be sharded or whole, and one process may hold no row of its own.
    expected = alone(lambda: jg.LogisticRegression().fit(X, y, weights))
    copied = jax.make_array_from_callback(
        X.shape, NamedSharding(mesh, PartitionSpec()), X.__getitem__
    )
    check_same(jg.LogisticRegression().fit(by_rows(X, mesh), y, by_rows(weights, mesh)), expected)
    check_same(jg.LogisticRegression().fit(copied, by_rows(y, mesh), weights), expected)
    with pytest.raises(ValueError, match="differ in y"):
        jg.LogisticRegression().fit(by_rows(X, mesh), np.roll(y, rank))

    # Rows that are empty in every column, on one process only.
    gaps = [] if rank else [0, 7, 7, 2000]
    gapped = pd.DataFrame(np.insert(X[own], gaps, np.nan, axis=0))
    labels = np.insert(1.0 * y[own], gaps, np.nan)
    expected = alone(lambda: jg.LogisticRegression(alpha=0).fit(X, y))
    model = jg.LogisticRegression(alpha=0).fit(gapped, labels)
    check_same(model, expected)
    check_same(jg.LogisticRegression(alpha=0).fit_batches([(gapped, labels)]), expected)
    table = model.summary(gapped, labels)
    assert table.rows == 9000
    np.testing.assert_allclose(table.std_err, alone(lambda: expected.summary(X, y)).std_err, 1e-4)
    groups = np.arange(len(y)) % 50
    clustered = expected.summary(X[own], y[own], cov_type="cluster", groups=groups[own]).cov
    whole = alone(lambda: expected.summary(X, y, cov_type="cluster", groups=groups))
    np.testing.assert_allclose(clustered, whole.cov, 1e-6)
    # An offset, a redundant column, and one that separates two rows of one process.
    two = y == 1
    leak = np.isin(np.arange(len(y)), np.flatnonzero(two)[-2:])
    more, options = np.c_[X, 2 * X[:, 1], leak], {"alpha": 0, "offset": 0}
    with pytest.warns(jg.ConvergenceWarning, match="separation"):
        jg.LogisticRegression(**options).fit(more[own], two[own])
    firth = jg.LogisticRegression(firth=True, **options)
    whole = alone(lambda: firth.fit(more, two).decision_function(more))
    shared = firth.fit(more[own], two[own]).decision_function(more)
    np.testing.assert_allclose(shared, whole, atol=1e-4)
    with pytest.raises(ValueError, match="NaN"):
        jg.LogisticRegression().fit(*(each * (1 if rank else np.nan) for each in (gapped, labels)))
    with pytest.raises(ValueError, match="has 2 features"):
        expected.summary(X[own, rank:], y[own])
    spoiled = X.copy()
    spoiled[2003, 1] = np.nan
    with pytest.raises(ValueError, match=r"column 1 \(row 3\)"):
        jg.LogisticRegression().fit(spoiled[own], y[own])
    if rank:
        with pytest.raises(ValueError, match="NaN"):  # A prediction waits for nobody.
            expected.predict(spoiled)

    def tuned(cv, X, y, groups=None):
        return jg.LogisticRegressionCV([1, 100], cv, tol=1e-10).fit(X, y, groups=groups)

    def check_folds(model, cv, groups=None):
        expected = alone(lambda: tuned(cv, X, y, groups))
        np.testing.assert_allclose(model.scores_, expected.scores_, atol=1e-5)

    groups, by_group = np.arange(9000) % 7, model_selection.GroupKFold(2)
    check_folds(tuned(4, gapped, labels), 4)
    check_folds(tuned(by_group, X[own], y[own], groups), by_group, groups)
    check_folds(tuned(by_group, by_rows(X, mesh), y, groups), by_group, groups)
    in_time = model_selection.TimeSeriesSplit(2)
    check_folds(tuned(in_time, X[own], y[own]), in_time)
    listed = model_selection.PredefinedSplit(np.insert(groups % 2, [0, 7, 7, 2000], 0))
    check_folds(tuned(listed, gapped, labels), model_selection.PredefinedSplit(groups % 2))
    # Any other splitter folds each process's rows apart.
    halves = np.r_[np.arange(2000) // 1000, np.arange(7000) // 3500]
    by_half = model_selection.PredefinedSplit(halves)
    check_folds(tuned(model_selection.KFold(2), X[own], y[own]), by_half)
    left_out = model_selection.LeaveOneGroupOut()
    check_folds(tuned(left_out, X[own], y[own], halves[own] + 2 * rank), by_half)
    with pytest.raises(ValueError, match=r"groups has \d on 2 processes"):
        tuned(by_group, X[own], y[own], groups[own])
    # Copies of one table are fitted apart, so their folds need not agree.
    check_folds(tuned(2 + rank, X, y), 2 + rank)
    shuffled = model_selection.StratifiedKFold(3, shuffle=True, random_state=0)
    scores = tuned(shuffled, X[own], y[own]).scores_
    np.testing.assert_allclose(scores, alone(lambda: tuned(shuffled, X, y)).scores_, atol=0.04)


@contextlib.contextmanager
def metered():
    """Yield a list, which gets the bytes that JAX exchanges, and then the most that were held."""
    sizes, costs = [], []

    def counted(module, name):
        def call(*args, **options):
            sizes.append((array := exchange(*args, **options)).nbytes)
            return array

        exchange = getattr(module, name)
        return mock.patch.object(module, name, call)

    with (
        counted(multihost_utils, "process_allgather"),
        counted(jax, "make_array_from_process_local_data"),
    ):
        tracemalloc.start()
        yield costs
        costs += sum(sizes), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


def as_the_other_grows(rank):
    """The first process keeps 4,000 rows, while the second goes from 20,000 to 400,000."""
    X, y = tables.dense(404_000, 3)
    weights, mesh = 1.0 + np.arange(len(y)) % 3, Mesh(jax.devices(), ("rows",))

    def costs(count):
        own = [each[:4000] if rank == 0 else each[4000:count] for each in (X, y, weights)]
        # Shards are equal, so there the rows of both grow.
        sharded = [by_rows(each[:count], mesh) for each in (X, y, weights)]
        plain = jg.LogisticRegression(alpha=0).fit(*own)
        shuffled = model_selection.KFold(2, shuffle=True, random_state=0)
        jobs = {
            "fit": lambda: jg.LogisticRegression(class_weight="balanced").fit(*own),
            "fit_batches": lambda: jg.LogisticRegression().fit_batches([tuple(own)]),
            "summary": lambda: plain.summary(*own),
            "stratified folds": lambda: jg.LogisticRegressionCV([1], 2).fit(*own),
            "a splitter": lambda: jg.LogisticRegressionCV([1], shuffled).fit(*own),
            "sharded": lambda: jg.LogisticRegression().fit(*sharded),
        }
        found = {}
        for name, job in jobs.items():
            job()  # Compiling takes memory too.
            with metered() if rank == 0 else contextlib.nullcontext() as found[name]:
                job()
        return found

    few, many = costs(24_000), costs(404_000)
    if rank:
        return
    print("Bytes exchanged and held:", few, many, file=sys.stderr)
    # One byte for each new row would be 380,000.
    for name in few:
        assert 0 < many[name][0] < few[name][0] + 10_000, name
        if name != "sharded":
            assert many[name][1] < few[name][1] + 100_000, name
    # The labels and weights of all the rows, 16 bytes each as given, would not fit in this.
    assert many["sharded"][1] < 12 * len(y)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 1 if sys.argv[1:] else 4)
    if sys.argv[1:]:
        address, rank = sys.argv[1], int(sys.argv[2])
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, 2, rank, **options)
        globals()[sys.argv[3]](rank)
    else:
        on_four_devices()
