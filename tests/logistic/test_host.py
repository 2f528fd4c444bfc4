"""What a table on the host costs, and that no size threshold changes the model."""

import contextlib
import pathlib
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import jaxgrad as jg
from bench import tables
from bench.baselines import logistic as baseline
from jaxgrad.data import sources
from jaxgrad.logistic import passes
from jaxgrad.logistic.solvers import auto, preconditioners
from jaxgrad.runtime import backend
from jaxgrad.runtime.threads import serial_blas

EVERYDAY_CALLS = """
from jax._src import xla_bridge
from sklearn.datasets import load_breast_cancer
from sklearn.feature_selection import RFE
import jaxgrad as jg
from bench import tables

X, y = load_breast_cancer(return_X_y=True)
RFE(jg.LogisticRegression(), n_features_to_select=5).fit(X, y).score(X, y)
jg.LogisticRegressionCV(3, 2).fit(X, y).predict(X)
jg.LogisticRegression(alpha=0).fit(X[:, :3], y).summary(X[:, :3], y)
for X, y in tables.dense(20_000, 60, "raw"), tables.dense(900, 60, classes=4), tables.blurred(2000):
    for l1_ratio in 0, 1:
        jg.LogisticRegression(l1_ratio=l1_ratio).fit(X, y).predict_proba(X)
print(xla_bridge.backends_are_initialized())
"""


def test_small_tables_start_no_back_end_and_so_compile_nothing():
    root = pathlib.Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", EVERYDAY_CALLS], cwd=root, text=True)
    assert output.strip() == "False"


@pytest.mark.usefixtures("quick_compiler")
def test_a_heavy_table_compiles_only_its_pass_and_gives_the_same_model(
    monkeypatch, compiled, excess
):
    X, y = tables.dense(9001, 23, "raw", classes=4)
    assert excess(jg.LogisticRegression().fit(X, y), X, y) < 1e-3
    assert not compiled
    monkeypatch.setattr(passes, "_COMPILED_BYTES", 2 * X.nbytes)
    assert excess(jg.LogisticRegression().fit(X, y), X, y) < 1e-3
    assert len(compiled) == 1


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (auto, "_TINY_FLOPS", np.inf),
        (auto, "_THREADED_SIZE", 0),
        (passes, "_BLOCK_BYTES", 1 << 16),
        (sources, "_LEAST_CHUNK_BYTES", 1 << 16),
    ],
)
def test_both_sides_of_a_size_threshold_give_one_model(module, name, value, l1_ratio, monkeypatch):
    X, y = tables.dense(700, 210)

    def reached():
        model = jg.LogisticRegression(3, l1_ratio).fit(X, y)
        return baseline.objective(X, y, model.coef_, model.intercept_, 3, l1_ratio)

    usual = reached()
    monkeypatch.setattr(module, name, value)
    assert reached() == pytest.approx(usual, abs=1e-3)


def test_a_wide_fit_of_many_classes_holds_few_copies_of_its_coefficients(monkeypatch):
    # As on two cores with a hundred times the coefficients. scikit-learn holds 40 copies.
    monkeypatch.setattr(backend, "cores", lambda: 2)
    monkeypatch.setattr(passes, "_BLOCK_BYTES", 1 << 15)
    monkeypatch.setattr(preconditioners, "_PAIR_CELLS", 0)
    X, _ = tables.tfidf(1200, 4000, words=30)
    y = (X @ np.random.default_rng(0).normal(size=(4000, 30))).argmax(axis=1)
    tracemalloc.start()
    try:
        model = jg.LogisticRegression().fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert model.converged_
    assert peak < 32 * model.coef_.nbytes


def blas_threads():
    found = threadpoolctl.threadpool_info()
    return {each["num_threads"] for each in found if each["user_api"] == "blas"}


def test_the_threads_of_blas_come_back_when_the_outermost_caller_leaves():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = blas_threads()
        with serial_blas():
            jg.LogisticRegression().fit(*tables.dense(50, 2))
            assert blas_threads() == {1}
        assert blas_threads() == before


def test_the_threads_of_blas_come_back_when_another_thread_leaves_last():
    before, later = blas_threads(), contextlib.ExitStack()
    with ThreadPoolExecutor(1) as other:
        with serial_blas():
            other.submit(later.enter_context, serial_blas()).result()
        other.submit(later.close).result()
    assert blas_threads() == before
