import contextlib
import gc
import os

# Test workers share one GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# They share the cores too, which the idle threads of a BLAS would spin on.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

# Tracing makes many short-lived objects, and each collection walks all the programs kept so far.
gc.set_threshold(100_000)


@pytest.fixture
def x64():
    """Run a test in float64."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def jax_precision(monkeypatch):
    """Solve a start of Python numbers as a JAX array would be: in float32, unless x64 is on."""
    monkeypatch.setattr("jaxgrad.optimize.precision.asks_for_float64", lambda *_: False)


@pytest.fixture
def quick_compiler():
    """Leave out most of XLA's optimisations, for tests that compile much and compute little."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@contextlib.contextmanager
def recording_compilations():
    """Yield a list that gains the name of each program that XLA compiles, on any thread."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def compiled():
    """The names of the programs compiled since the test began, or since it cleared this list."""
    with recording_compilations() as names:
        yield names
