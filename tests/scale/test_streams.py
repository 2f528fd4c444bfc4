"""Rows that arrive in batches or lie in a file give the fit that they would give in memory."""

import _thread
import itertools
import signal
import threading
import time
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from scipy import sparse

import jaxgrad as jg
from bench import tables
from bench.baselines import logistic as baseline
from jaxgrad.data.minibatches import shuffled_slabs
from jaxgrad.data.sources import Source
from jaxgrad.runtime import backend

pytestmark = pytest.mark.usefixtures("quick_compiler")

X, Y = tables.dense(3000, 6, "raw")
X, Y = X[np.argsort(Y, kind="stable")], np.sort(Y)
EDGES = [0, 900, 900, 1500, 2400, 3000]


def batches(*columns):
    return lambda: (tuple(each[a:b] for each in columns) for a, b in itertools.pairwise(EDGES))


def excess(model, X=X, y=Y):
    best = baseline.objective(X, y, *baseline.newton(X, y, 1.0))
    return baseline.objective(X, y, model.coef_, model.intercept_) - best


@pytest.fixture(params=["kept", "streamed"])
def length(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(backend, "KEPT_BYTES", 0)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_batches_sorted_by_label_reach_the_optimum(length, form):
    model = jg.LogisticRegression().fit_batches(batches(form(X), Y))
    assert model.converged_
    assert excess(model) < 1e-3


@pytest.fixture
def small_slabs(monkeypatch):
    tuning = backend.tuning()._replace(slab_bytes=1 << 16)
    monkeypatch.setattr(backend, "tuning", lambda: tuning)
    monkeypatch.setattr(backend, "host_tuning", backend.tuning)


def with_blank_rows(folder, X, y, gaps):
    np.save(folder / "rows.npy", np.insert(X, gaps, np.nan, axis=0))
    return np.load(folder / "rows.npy", mmap_mode="r"), np.insert(1.0 * y, gaps, np.nan)


def test_a_file_with_blank_rows_gives_the_results_of_the_tidy_table(tmp_path, small_slabs):
    # At both ends, and more in a row than a slab holds.
    rows, y = with_blank_rows(tmp_path, X, Y, [0, 0, 17, *[1000] * 5000, 2999, 3000])
    assert excess(jg.LogisticRegression().fit(rows, y)) < 1e-3
    assert excess(jg.LogisticRegression(solver="sgd", random_state=0).fit(rows, y)) < 0.1
    model = jg.LogisticRegression(alpha=0).fit(X, Y)
    np.testing.assert_allclose(model.summary(rows, y).std_err, model.summary(X, Y).std_err, 1e-4)
    tuned = jg.LogisticRegressionCV([1], 2)
    np.testing.assert_allclose(tuned.fit(rows, y).scores_, tuned.fit(X, Y).scores_, atol=1e-4)
    spoiled = np.array(rows)
    spoiled[7000, 2] = np.nan
    with pytest.raises(ValueError, match=r"column 2 \(row 7000\)"):
        model.fit(spoiled, y)


def test_a_blank_row_does_not_make_a_fit_copy_a_file(tmp_path, small_slabs):
    rows, y = with_blank_rows(tmp_path, *tables.dense(64_000, 40, "raw"), [30_000])
    jg.LogisticRegression().fit(rows, y)  # Compiling takes memory too.
    tracemalloc.start()
    jg.LogisticRegression().fit(rows, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 2


def test_a_long_stream_is_sampled_and_may_reuse_its_buffer(monkeypatch):
    monkeypatch.setattr(backend, "KEPT_BYTES", 0)
    X, y = tables.dense(64_000, 40, "raw")

    def reusing():
        buffer = np.empty((8000, 40), np.float32)
        for at in range(0, len(X), len(buffer)):
            buffer[:] = X[at : at + len(buffer)]
            yield buffer, y[at : at + len(buffer)]

    model = jg.LogisticRegression().fit_batches(reusing)
    assert model.converged_
    assert excess(model, X, y) < 1e-3


@pytest.mark.parametrize("solver", ["auto", "gd", "sgd"])
def test_each_solver_gives_its_fit_in_memory(solver):
    weights = np.random.default_rng(0).integers(3, size=len(X))
    options = {"solver": solver, "class_weight": "balanced", "random_state": 0}
    options["tol"] = None if solver != "gd" else 1e3
    model = jg.LogisticRegression(**options).fit_batches(batches(X, Y, weights))
    whole = jg.LogisticRegression(**options).fit(X, Y, weights)
    np.testing.assert_array_equal(model.coef_, whole.coef_)


def test_gd_reads_a_long_stream_at_every_step_of_the_textbook_ascent(monkeypatch):
    monkeypatch.setattr(backend, "KEPT_BYTES", 0)
    X, y = tables.dense(3000, 6)
    reads = []

    def make_batches():
        reads.append(None)
        return batches(X, y)()

    model = jg.LogisticRegression(solver="gd", learning_rate=0.1, max_iter=25, tol=1e-9)
    with pytest.warns(jg.ConvergenceWarning, match="max_iter"):
        model.fit_batches(make_batches)
    assert 25 < len(reads) <= 30
    coef, intercept = baseline.gradient_ascent(X.astype(np.float64), y, 0.1, 25)
    np.testing.assert_allclose(
        np.append(model.coef_, model.intercept_), [*coef, intercept], atol=1e-6
    )


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_sgd_shuffles_a_long_sorted_stream(monkeypatch, form):
    monkeypatch.setattr(backend, "KEPT_BYTES", 0)
    model = jg.LogisticRegression(solver="sgd", batch_size=256, max_iter=8, random_state=0)
    assert excess(model.fit_batches(batches(form(X), Y))) < 1.0


@pytest.mark.parametrize("count", [300, 4096, 70_001])
def test_an_epoch_of_a_file_has_every_row_once_and_mixes_its_ends(tmp_path, monkeypatch, count):
    monkeypatch.setattr(backend, "_CPU", backend.tuning()._replace(slab_bytes=1 << 14))
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(count, 1))
    rows[:, 0] = np.arange(count)
    slabs = shuffled_slabs(Source.of(rows).with_targets(np.zeros(count), None), 64, 0, 1)
    seen = [np.asarray(slab.cells)[:filled, 0] for slab, filled, _ in slabs]
    np.testing.assert_array_equal(np.sort(np.concatenate(seen)), range(count))
    assert all(abs(each[:256].mean() / count - 0.5) < 0.1 for each in seen)


def frame():
    table = pd.DataFrame(X[:, :3].astype(float), columns=["a", "b", "c"])
    towns = np.random.default_rng(0).choice(["Ayr", "Bath"], len(X)).astype(object)
    towns[:900], towns[-700::3] = None, "Aberdeen"
    return table.assign(town=towns), np.array(["no", "yes"])[Y]


@pytest.mark.parametrize("reader", ["parquet", "csv", "polars"])
def test_levels_are_learned_from_all_the_batches(tmp_path, monkeypatch, reader):
    monkeypatch.setattr(backend, "KEPT_BYTES", 0)
    table, y = frame()
    file = tmp_path / "rows"
    if reader == "csv":
        table.assign(y=y).to_csv(file, index=False)
    else:
        table.assign(y=y).to_parquet(file)

    def make_batches():
        if reader == "csv":
            with pd.read_csv(file, chunksize=800) as chunks:
                yield from ((each.drop(columns="y"), each["y"]) for each in chunks)
        elif reader == "polars":
            yield from ((e.drop("y"), e["y"]) for e in pl.read_parquet(file).iter_slices(800))
        else:
            with pq.ParquetFile(file) as opened:
                yield from ((e.drop_columns("y"), e["y"]) for e in opened.iter_batches(800))

    model, whole = jg.LogisticRegression().fit_batches(make_batches), jg.LogisticRegression()
    np.testing.assert_array_equal(model.coef_names_, whole.fit(table, y).coef_names_)
    np.testing.assert_allclose(model.predict_proba(table), whole.predict_proba(table), atol=1e-6)


def spoiled(change):
    return lambda: (change(*b) if n == 3 else b for n, b in enumerate(batches(X, Y)()))


def fail(*_):
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("make_batches", "message"),
    [
        (spoiled(fail), "batch 3 .*the disk is gone"),
        (spoiled(lambda X, y: (X[:, 1:], y)), "batch 3 .* 5 columns"),
        (spoiled(lambda X, y: (np.where(np.arange(6) == 2, np.nan, X), y)), "batch 3 .* column 2"),
        (spoiled(lambda X, y: (X, y * np.nan)), "batch 3 .* y has NaN"),
        (spoiled(lambda X, y: (X, y[1:])), "batch 3 .* inconsistent numbers"),
        (spoiled(lambda X, y: X), r"batch 3 .* tuple \(X, y\)"),
        (spoiled(lambda X, y: (X, y.astype(str))), "mixes text"),
        (batches(X, Y)(), "read only once"),
        (lambda once=batches(X, Y)(): once, "4 batches at first, and then 0"),  # noqa: B008
        (lambda turns=itertools.count(): [(np.roll(X, next(turns), 0), Y)], "batch 0 .* differs"),  # noqa: B008
        (list, "no rows"),
    ],
)
def test_a_bad_stream_is_named_and_leaves_the_model_whole(make_batches, message):
    model = jg.LogisticRegression().fit(X, Y)
    before = dict(vars(model))
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        model.fit_batches(make_batches)
    assert all(value is before[name] for name, value in vars(model).items())


def test_weights_in_a_reused_buffer_are_each_batchs_own():
    weights = np.random.default_rng(0).integers(1, 9, len(X)) * (1.0 + 5 * Y)

    def reusing():
        buffer = np.empty(1000)
        for at in range(0, len(X), len(buffer)):
            buffer[:] = weights[at : at + len(buffer)]
            yield X[at : at + len(buffer)], Y[at : at + len(buffer)], buffer

    model, whole = jg.LogisticRegression().fit_batches(reusing), jg.LogisticRegression()
    np.testing.assert_array_equal(model.coef_, whole.fit(X, Y, weights).coef_)


def test_a_stream_has_the_baseline_and_the_summary_of_the_whole_frame():
    order = ["none", "low", "mid", "high"]
    doses = pd.Categorical(np.repeat(["high", "none", "low", "mid"], 750), order, ordered=True)
    table, y = frame()[0].assign(town=doses), np.random.default_rng(0).permutation(Y)
    weights = (doses != "none") * 1.0
    model = jg.LogisticRegression(alpha=0).fit_batches(batches(table, y, weights))
    whole = jg.LogisticRegression(alpha=0).fit(table, y, weights)
    assert [*model.coef_names_[3:5]] == ["town[mid]", "town[high]"]
    with pytest.warns(UserWarning, match=r"town\[none\]"):
        found = model.summary(batches(table, y, weights)), whole.summary(table, y, weights)
    np.testing.assert_allclose(found[0].std_err, found[1].std_err, rtol=1e-6)


def test_a_stray_text_in_one_batch_is_quoted():
    clean = pd.DataFrame({"age": [1.0, 2.0]})
    stream = [(clean, [0, 1]), (pd.DataFrame({"age": ["3", "?"]}), [0, 1])]
    with pytest.raises(ValueError, match=r"batch 1 .* 'age', but text here.* '\?' \(row 1\)"):
        jg.LogisticRegression().fit_batches(stream)


def test_spellings_that_differ_between_batches_are_refused():
    table, y = frame()
    table.loc[2400:, "town"] = "ayr"
    with pytest.raises(ValueError, match=r"only by letter case.* first is row 2400"):
        jg.LogisticRegression().fit_batches(batches(table, y))


@pytest.mark.parametrize("options", [{"covariance": True}, {"batch_size": 100, "epochs": 2}])
def test_minimize_streams_a_file_that_it_cannot_share(tmp_path, monkeypatch, options):
    monkeypatch.setattr(backend, "_CPU", backend.tuning()._replace(slab_bytes=1 << 12))
    rows = np.memmap(tmp_path / "rows", np.float64, "w+", shape=(1001, 2))
    rows[:] = np.random.default_rng(0).normal(3, size=rows.shape)
    kept = rows[:, 0] > 3

    def loss(x, row):
        return jnp.square(x - row[0]).sum() * row[1] / 2

    result = jg.minimize(loss, [0, 0], data=(rows, kept), **options)
    if "covariance" in options:
        np.testing.assert_allclose(result.x, rows[kept].mean(axis=0), rtol=1e-5)
        np.testing.assert_allclose(result.std_err, kept.sum() ** -0.5, rtol=1e-5)
    else:
        whole = jg.minimize(loss, [0, 0], data=(np.array(rows), kept), **options)
        np.testing.assert_allclose(result.x, whole.x, rtol=1e-5)


def test_ctrl_c_ends_a_run_that_would_go_on_for_minutes(request):
    # A process that was started in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def crawl(steps):
        return jg.minimize(
            jnp.square, 1.0, method="gd", learning_rate=1e-12, tol=0, max_steps=steps
        )

    with pytest.warns(jg.ConvergenceWarning):
        crawl(1)
    threading.Timer(0.3, _thread.interrupt_main).start()
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        crawl(2 * 10**9)
    assert time.monotonic() - began < 30
