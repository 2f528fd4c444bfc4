"""Proxies, Arrow's layouts and masked arrays, through the public calls."""

import weakref

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GroupKFold

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

rng = np.random.default_rng(0)
X = rng.normal(size=(100, 2))
y = (X[:, 0] + rng.logistic(size=100) > 0).astype(int)
FRAME = pd.DataFrame(X, columns=["a", "b"])
TOWNS = pa.array([None, *np.where(X[1:, 1] > 0, "Ayr", "Bath").tolist()])


class Measured(pd.DataFrame):
    def __init__(self, data, unit):
        super().__init__(data)


class Forwarder:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return getattr(self.target, name)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda frame: formulaic.model_matrix(" + ".join(frame) + " - 1", frame),
        lambda frame: formulaic.ModelMatrix(pl.from_pandas(frame)),
        lambda frame: formulaic.ModelMatrix(pa.table(frame)),
        lambda frame: Measured(frame, "m"),
        pa.RecordBatch.from_pandas,
        weakref.proxy,
        Forwarder,
    ],
)
def test_a_proxy_or_a_subclass_keeps_its_names_and_a_swap_is_refused(wrap):
    other = FRAME[["b", "a"]]
    frame, swapped = wrap(FRAME), wrap(other)
    for model in (
        jg.LogisticRegression().fit(frame, y),
        jg.LogisticRegression().fit_batches([(frame, y)]),
        jg.ModeShift().fit(frame),
    ):
        assert model.feature_names_in_.tolist() == ["a", "b"]
        assert_array_equal(model.predict(frame), model.predict(FRAME))
        with pytest.raises(ValueError, match="same order"):
            model.predict(swapped)
    assert_array_equal(jg.mode_shift(frame).points["b"], jg.mode_shift(FRAME).points["b"])
    with pytest.raises(ValueError, match="same order"):
        jg.mode_shift(swapped, frame)


@pytest.mark.parametrize("in_pandas", [False, True])
@pytest.mark.parametrize(
    "towns",
    [
        TOWNS.cast(pa.string_view()),
        TOWNS.cast(pa.large_string()),
        TOWNS.dictionary_encode(),
        TOWNS.dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string_view())),
        pc.run_end_encode(TOWNS),
    ],
    ids=lambda towns: str(towns.type),
)
def test_every_arrow_layout_of_text_is_read_as_plain_text(towns, in_pandas):
    plain, frame = (pa.table({"town": each, "a": X[:, 0]}) for each in (TOWNS, towns))
    frame = frame.to_pandas(types_mapper=pd.ArrowDtype) if in_pandas else frame
    chances = jg.LogisticRegression().fit(plain, y).predict_proba(plain)
    model = jg.LogisticRegression().fit_batches([(frame, y)])
    np.testing.assert_allclose(model.predict_proba(frame), chances)
    np.testing.assert_allclose(model.predict_proba(frame[:3]), chances[:3])
    assert model.fit(X[1:], frame[1:]["town"]).classes_.tolist() == ["Ayr", "Bath"]
    ends = [pa.table(jg.mode_shift(each, metric="mixed").points) for each in (frame, plain)]
    assert ends[0].to_pydict() == ends[1].to_pydict()


def masked(array):
    array = np.ma.array(array, copy=True)
    array[(7, 0)[: array.ndim]] = np.ma.masked
    return array


def distance(a, b):
    return float(np.abs(np.asarray(a) - b).sum())


MASKED_CALLS = {
    "X": lambda model, m: model.fit(m(X), y),
    "y": lambda model, m: model.fit(X, m(y)),
    "y as text": lambda model, m: model.fit(X, m(y.astype(str))),
    "sample_weight": lambda model, m: model.fit(X, y, m(1 + y)),
    "X in batches": lambda model, m: model.fit_batches([(m(X), y)]),
    "X to predict": lambda model, m: model.predict(m(X)),
    "X to summary": lambda model, m: model.summary(m(X), y),
    "y to score": lambda model, m: model.score(X, m(y)),
    "sample_weight to score": lambda model, m: model.score(X, y, m(1 + y)),
    "classes": lambda model, m: model.partial_fit(X, y, m(np.arange(9))),
    "groups": lambda _, m: jg.LogisticRegressionCV(cv=GroupKFold(2)).fit(X, y, groups=m(y)),
    "X to cluster": lambda _, m: jg.ModeShift().fit(m(X)),
    "reference": lambda _, m: jg.mode_shift(X, m(X)),
    "points as text": lambda _, m: jg.mode_shift(m(np.where(X > 0, "a", "b")), metric="hamming"),
    "points as objects": lambda _, m: jg.mode_shift(m(X[:, 0]), metric=distance),
}


@pytest.mark.parametrize("form", [masked, lambda array: list(masked(array))], ids=["array", "list"])
@pytest.mark.parametrize("case", MASKED_CALLS)
def test_a_masked_entry_is_refused_with_its_row(case, form):
    model = jg.LogisticRegression(alpha=0).fit(X, y)
    with pytest.raises(ValueError, match=rf"{case.split()[0]} has .*row 7"):
        MASKED_CALLS[case](model, form)


def test_masked_rows_that_hide_nothing_are_data():
    model = jg.LogisticRegression().fit(list(np.ma.array(X, mask=False)), np.ma.array(y))
    assert_array_equal(model.coef_, jg.LogisticRegression().fit(X, y).coef_)
