"""However a source is made, it yields the same rows, with their own labels and weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

from jaxgrad.data.blocks import HostChunk
from jaxgrad.data.distributed import Shares
from jaxgrad.data.sources import Callback, Source
from jaxgrad.data.stream import spilled
from jaxgrad.runtime import backend

pytestmark = pytest.mark.usefixtures("quick_compiler")

RNG = np.random.default_rng(0)
X = RNG.integers(-3, 4, (301, 4)).astype(np.float32)
LABELS, WEIGHTS = RNG.integers(5, size=301).astype(np.int8), RNG.integers(9, size=301) * 1.0


def streamed(form):
    def read():
        buffer = np.empty_like(X)
        for start, stop in (0, 1), (1, 200), (200, 301):
            buffer[: stop - start] = X[start:stop]
            yield form(buffer[: stop - start])

    return Source(read, Shares((301,)), 4, X.dtype, getattr(form(X), "nnz", None))


MAKERS = {
    "memory": lambda: Source.of(X),
    "columns": lambda: Source.of(np.asfortranarray(X)),
    "device": lambda: Source.of(jnp.asarray(X)),
    "sparse": lambda: Source.of(sparse.csr_array(X)),
    "stream": lambda: streamed(np.asarray),
    "sparse stream": lambda: streamed(sparse.csr_array),
    "spilled": lambda: Source.of(spilled(streamed(np.asarray))),
    "spilled sparse": lambda: Source.of(spilled(streamed(sparse.csr_array))),
}


@pytest.fixture(params=MAKERS)
def source(request, monkeypatch):
    monkeypatch.setattr(backend, "_CPU", backend._CPU._replace(slab_bytes=1 << 10))
    return MAKERS[request.param]().with_targets(LABELS, WEIGHTS)


def moments(chunk):
    """Return Σ label weight x."""
    if isinstance(chunk, HostChunk):
        return np.prod(chunk.targets, axis=0) @ chunk.cells

    def score(block, real):
        cells, (labels, weights) = block
        return (labels * weights * real) @ (cells.T if chunk.order == "columns" else cells)

    return jax.jit(lambda rows: rows.sum(score, 50))(chunk)


def sums(rows):
    """Return the moments by each way in which these rows can be summed."""
    if not isinstance(rows, Source):
        return [moments(rows)]
    in_numpy = [rows.sum_in_numpy(moments, cost) for cost in (1, 1e5) if rows.suits_numpy]
    return in_numpy if rows.is_sparse else [*in_numpy, rows.sum(moments)]


def test_a_sum_meets_each_row_once_with_its_label_and_weight(source):
    for found in sums(source):
        np.testing.assert_array_equal(found, LABELS * WEIGHTS @ X)


@pytest.mark.parametrize("kept", [0, 1 << 20])
def test_a_sample_has_the_rows_asked_for_whether_or_not_it_is_kept(source, monkeypatch, kept):
    monkeypatch.setattr(backend, "KEPT_BYTES", kept)
    rows = np.arange(0, 301, 3)
    taken = source.take(rows, (LABELS[rows], WEIGHTS[rows]))
    for found in sums(taken):
        np.testing.assert_array_equal(found, (LABELS * WEIGHTS)[rows] @ X[rows])


def test_rows_come_in_the_order_asked_for(source):
    found = source.at(rows := np.array([300, 0, 7, 7, 199, 200]))
    np.testing.assert_array_equal(found.toarray() if source.is_sparse else found, X[rows])


def test_slabs_of_a_pytree_are_whole_and_unpadded():
    slabs = list(Source.of({"X": X, "y": LABELS}).slabs(128))
    assert [len(slab["y"]) for slab in slabs] == [128, 128, 45]
    np.testing.assert_array_equal(np.concatenate([slab["X"] for slab in slabs]), X)


def test_a_compiled_loop_that_calls_back_meets_each_row_once(monkeypatch):
    monkeypatch.setattr(backend, "_CPU", backend._CPU._replace(slab_bytes=1 << 10))
    rows = Callback.of(Source.of((X, LABELS)))
    total = jax.jit(lambda rows: rows.sum(lambda block, real: (block[1] * real) @ block[0], 16))
    assert rows.slab < len(X)
    np.testing.assert_array_equal(total(rows), LABELS @ X)


@pytest.mark.parametrize("size", [0, 1, 31, 500, 9999])
def test_processes_draw_a_sample_between_them_in_proportion_to_their_rows(size):
    counts = (0, 3, 1000, 1, 250)
    draws = [Shares(counts, rank).draw(size) for rank in range(len(counts))]
    assert sum(map(len, draws)) == min(size, 1254)
    for own, drawn in zip(counts, draws, strict=True):
        assert len(set(drawn.tolist()) & set(range(own))) == len(drawn)
        assert abs(len(drawn) - own * min(size / 1254, 1)) < 1
