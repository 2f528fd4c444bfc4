import numpy as np
import pytest

from bench.baselines import logistic as baseline
from jaxgrad.data.sources import Source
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


@pytest.fixture(params=["NumPy", "resident", "read in place"])
def loop(request, monkeypatch):
    """Read every dense table in NumPy, or by compiled passes: from the device, or from the host."""
    if request.param != "NumPy":
        monkeypatch.setattr(Source, "suits_numpy", Source.is_sparse)
        resident = 1 << 40 if request.param == "resident" else 0
        monkeypatch.setattr(backend, "resident_bytes", lambda: resident)
