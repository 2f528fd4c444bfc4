import numpy as np
import pytest

from bench.baselines import logistic as baseline
from jaxgrad.logistic import problem
from jaxgrad.runtime import backend


@pytest.fixture
def excess():
    """Nats by which a model misses the float64 optimum, as NumPy's Newton steps find it."""

    def measure(model, X, y, alpha=1.0):
        X, y = (X if hasattr(X, "tocsr") else np.asarray(X)), np.asarray(y).astype(int)
        best = baseline.objective(X, y, *baseline.newton(X, y, alpha), alpha)
        return baseline.objective(X, y, model.coef_, model.intercept_, alpha) - best

    return measure


@pytest.fixture(autouse=True)
def _keep_small_tables_sparse(monkeypatch):
    monkeypatch.setattr(problem, "_DENSE_CELLS", 0)


@pytest.fixture(params=["while_loop", "host loop"])
def loop(request, monkeypatch):
    """Hold every table on the device, or none."""
    monkeypatch.setattr(
        backend, "resident_bytes", lambda: 1 << 40 if request.param == "while_loop" else 0
    )
