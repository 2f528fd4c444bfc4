"""Work that cannot succeed is refused, and leaves the earlier fit."""

import errno
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

import jaxgrad as jg
from jaxgrad.logistic.solvers import gd

pytestmark = pytest.mark.usefixtures("quick_compiler")

WIDE, y = np.random.default_rng(0).normal(size=(30, 800)), np.arange(30) % 2


@pytest.mark.parametrize(
    "arguments",
    [
        (WIDE, y),
        (sparse.csr_array(WIDE), y),
        (WIDE, y, np.full(30, 1000)),
        (WIDE[:, :30], y),
        (WIDE[:, :20], y, np.arange(30) < 10),
        (WIDE[:, :20], np.arange(30) % 3),
    ],
)
def test_more_coefficients_than_rows_need_a_penalty(arguments):
    with pytest.raises(ValueError, match=r"more coefficients .* than rows .*alpha > 0"):
        jg.LogisticRegression(alpha=0).fit(*arguments)
    with pytest.raises(ValueError, match="more coefficients"):
        jg.LogisticRegression(alpha=0).fit_batches([arguments])


@pytest.mark.parametrize("copies", [1, 3])
def test_a_saturated_table_of_counts_fits_even_with_redundant_columns(copies):
    X, counts = np.tile(np.eye(2).repeat(2, axis=0), copies), [30, 10, 5, 15]
    model = jg.LogisticRegression(alpha=0).fit(X, y[:4], counts)
    np.testing.assert_allclose(model.predict_proba(X)[::2, 1], [0.25, 0.75], atol=1e-6)


def test_textbook_ascent_on_wide_rows_attempts_no_proof(monkeypatch):
    monkeypatch.delattr(gd, "AutoSolver")
    model = jg.LogisticRegression(alpha=0, solver="gd", learning_rate=0.1, max_iter=20)
    with pytest.warns(jg.ConvergenceWarning):
        assert model.fit(WIDE, y).score(WIDE, y) == 1
    with pytest.raises(ValueError, match="more coefficients"):
        model.summary(WIDE, y)


FULL_FOLDER = """
import pickle, resource, sys
import numpy as np
from scipy import sparse
from jaxgrad.runtime import backend

model, backend.KEPT_BYTES = pickle.load(sys.stdin.buffer), 0
before = pickle.dumps(model)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
for form in (np.asarray, sparse.csr_array):
    try:
        model.fit_batches([(form(np.ones((100, 8))), np.arange(100) % 2)] * 20)
    except OSError as error:
        print(error.errno, pickle.dumps(model) == before, error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no limit on the size of files.")
def test_a_full_temporary_folder_raises_and_leaves_the_earlier_fit():
    model = jg.LogisticRegression().fit(WIDE[:, :2], y).set_params(solver="sgd")
    told = subprocess.check_output([sys.executable, "-c", FULL_FOLDER], input=pickle.dumps(model))
    dense, csr = told.decode().splitlines()
    for line in (dense, csr):
        assert line.startswith(f"{errno.EFBIG} True")
        assert "TMPDIR" in line
