"""Text is read as levels, as numbers or not at all, alike in every library and by every call."""

import io
import pickle
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, PredefinedSplit

import jaxgrad as jg
from jaxgrad.data.one_hot import coded_names, encode, learn_and_encode
from jaxgrad.data.stream import BatchReader
from jaxgrad.logistic.inputs import read_batches
from jaxgrad.metrics.choice import open_space
from jaxgrad.runtime import backend

pytestmark = pytest.mark.usefixtures("quick_compiler")

ROWS = 120
rng = np.random.default_rng(0)
TIDY = {
    "x": rng.normal(size=ROWS).round(2).tolist(),
    "town": rng.choice(["Ayr", "Orléans", "St Ives"], ROWS).tolist(),
    "zip": np.repeat(["10001", "94110", "02134"], ROWS // 3).tolist(),
    "owner": (rng.random(ROWS) < 0.5).tolist(),
    "smokes": rng.choice([True, False, None], ROWS).tolist(),
    "y": rng.choice(["refusé", "accepté"], ROWS).tolist(),
}
# Where empty rows are put in, and their numbers once they are. One batch of 40 rows is all empty.
GAPS = [0, 7, 7, *[77] * 40, ROWS]
EMPTY = np.add(GAPS, range(len(GAPS)))


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def make(request):
    return request.param


def untidy(values):
    forms = [str, " {}".format, "{}\xa0".format, lambda each: unicodedata.normalize("NFD", each)]
    return [forms[i % 4](each) for i, each in enumerate(values)]


def with_gaps(values):
    return np.insert(np.array(values, object), GAPS, None).tolist()


UNTIDY = TIDY | {label: untidy(TIDY[label]) for label in ("town", "zip", "y")}
UNTIDY["x"] = [f" {each}" for each in TIDY["x"]]
GAPPED = {label: with_gaps(values) for label, values in TIDY.items()}


def split(make, table, rows=slice(None)):
    X = make({label: values[rows] for label, values in table.items() if label != "y"})
    return X, make({"y": table["y"][rows]})["y"]


def batches(make, table):
    return [split(make, table, slice(at, at + 40)) for at in range(0, len(table["y"]), 40)]


def learn(X):
    return learn_and_encode(X, baseline=False, weigh=lambda count: None)


def readers(make, values):
    """Return the ways to learn a column's levels: whole, a few rows at a time, and for a metric."""
    X = make({"c": values})
    stream = [(X[at : at + 7], [0] * len(X[at : at + 7])) for at in range(0, len(X), 7)]
    return [
        lambda: learn(X)[1]["levels"]["c"],
        lambda: read_batches(BatchReader(stream), baseline=False).encoding["levels"]["c"],
        lambda: open_space("mixed", "X", X).coding[0],
    ]


@pytest.mark.parametrize("pad", ["{}", " {} "])
@pytest.mark.parametrize(
    "levels",
    [
        ["0", "1", "2", "3+"],
        ["<1", *map(str, range(1, 10)), "10+", "?"],
        ["K", *map(str, range(1, 13))],
        [*map(str, range(1, 23)), "X", "Y", "MT"],
        ["A1", "1", "2"],
        ["10001", "94110", "02134"],
        [f"{code:05}" for code in range(9950, 10050)],
        ["1.2.3", "3.10.12", "1.2", "2.0"],
        ["10-10-10", "20-10-10", "5-10-5"],
        [f"{row}{seat}" for row in range(1, 13) for seat in "AE"],
        [f"BIO {number}" for number in range(100, 112)],
        ["E11.9", "I10", "J45.909"],
        [*(f"{code}.0" for code in range(390, 460)), "V58.69", "E849.0", "?"],
        ["<$10", "$10-$20", ">$20"],
        ["10%", "20%", "36 months"],
        ["10.0.0.1", "192.168.1.20"],
        ["Male", "<b>Male</b>", "**Male**"],
    ],
    ids=lambda levels: levels[-1],
)
def test_codes_and_numbered_levels_are_levels(make, levels, pad):
    for read in readers(make, [pad.format(level) for level in levels for _ in range(2)]):
        assert sorted(read()) == sorted(levels)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        *[
            (values, "numbers written as text")
            for values in (
                ["1,5", "2"],
                ["1.234,5", "980"],
                ["1,200", "35"],
                ["1\u202f200", "35"],
                ["1.200.000", "350"],
                ["$19", "-$4.50"],
                ["19 €", "4 €"],
                *([" 1", " 2.5", mark] for mark in ("?", "-", "n/a", "NULL", "#DIV/0!")),
                [*map(str, range(18, 80)), "refused"],
                [f"{rate / 10}%" for rate in range(50, 150)],
            )
        ],
        (["AA", "Aa", "aa"], "letter case"),
        (["Évry", "e\u0301vry "], "letter case"),
    ],
)
def test_ambiguous_text_is_refused_by_name(make, values, cause):
    for read in readers(make, values * 2):
        with pytest.raises(ValueError, match=f"{cause} in column 'c'.*category type"):
            read()


@pytest.mark.parametrize("table", [UNTIDY, GAPPED], ids=["spaces and accents", "empty rows"])
def test_every_call_gives_the_tidy_tables_model(make, table, monkeypatch):
    (X, y), (tidy_X, tidy_y) = split(make, table), split(pd.DataFrame, TIDY)

    def check(call):
        found, expected = call(X, y), call(tidy_X, tidy_y)
        assert_array_equal(found.classes_, ["accepté", "refusé"])
        assert_array_equal(found.coef_names_, expected.coef_names_)
        assert_allclose(found.coef_, expected.coef_, atol=1e-6)
        return found, expected

    def twice(X, y):
        model = jg.LogisticRegression(random_state=0).partial_fit(X, y, ["accepté", "refusé"])
        return model.partial_fit(X, y)

    check(twice)
    check(lambda X, y: jg.LogisticRegression(class_weight={"refusé ": 2}).fit(X, y))
    found, expected = check(lambda X, y: jg.LogisticRegressionCV([1, 10], cv=3).fit(X, y))
    assert_allclose(found.scores_, expected.scores_, atol=1e-6)
    model, expected = check(lambda X, y: jg.LogisticRegression(alpha=0).fit(X, y))
    errors = expected.summary(tidy_X, tidy_y).std_err
    assert_allclose(model.summary(X, y).std_err, errors, rtol=1e-5)
    assert_allclose(model.summary(batches(make, table)).std_err, errors, rtol=1e-5)
    monkeypatch.setattr(backend, "KEPT_BYTES", 0)
    streamed = jg.LogisticRegression(alpha=0).fit_batches(batches(make, table))
    assert_array_equal(streamed.coef_names_, expected.coef_names_)
    assert_allclose(streamed.coef_, expected.coef_, atol=1e-3)


def test_untidy_rows_are_predicted_and_scored_as_tidy_ones(make):
    model = jg.LogisticRegression(alpha=0).fit(*split(make, TIDY))
    for rows in slice(None), slice(1, 2), slice(3, 4):
        (X, y), (tidy_X, tidy_y) = split(make, UNTIDY, rows), split(make, TIDY, rows)
        assert_allclose(model.predict_proba(X), model.predict_proba(tidy_X), atol=1e-6)
        assert model.score(X, y) == model.score(tidy_X, tidy_y)


def test_labels_that_are_all_padded_alike_are_predicted_as_they_are_spelled():
    X, tidy = split(pd.DataFrame, TIDY)
    model = jg.LogisticRegression(alpha=0).fit(X, " " + tidy)
    assert model.classes_.tolist() == [" accepté", " refusé"]
    assert_array_equal(model.summary(X, tidy).coef, model.summary(X, " " + tidy).coef)


def test_listed_classes_may_be_untidy_too():
    X, y = split(pd.DataFrame, UNTIDY)
    model = jg.LogisticRegression()
    for _ in range(2):
        assert model.partial_fit(X, y, y.unique()).classes_.tolist() == ["accepté", "refusé"]


def test_a_category_keeps_its_spellings_and_is_matched_by_them_first():
    levels = ["a", " a", "é", "e\u0301"]
    matrix, encoding = learn(pd.DataFrame({"c": pd.Categorical(levels, levels)}))
    assert_array_equal(matrix, np.eye(4))
    assert_array_equal(encode(pl.DataFrame({"c": levels}), encoding), matrix)


def test_a_stored_model_finds_its_untidy_levels(make):
    stored = {"labels": ["c"], "levels": {"c": {" a": 0, "e\u0301": 1}}, "baseline": False}
    matrix = encode(make({"c": [" a", "e\u0301", "a", "é"]}), pickle.loads(pickle.dumps(stored)))
    assert matrix.tolist() == [[1, 0], [0, 1]] * 2


def test_zip_codes_that_lost_their_zeros_are_refused(make):
    with pytest.raises(TypeError, match=r"numbers in column 'c', such as '2134'.*text in fit"):
        encode(make({"c": [2134, 10001]}), learn(make({"c": ["02134", "10001"]}))[1])


def test_padded_numbers_are_numbers_beside_batches_of_plain_ones(make):
    stream = [(make({"x": x}), [0, 1]) for x in ([" 1.5", "2"], [3.0, 0.1], [" 4", " 5"])]
    assert read_batches(BatchReader(stream), baseline=False).source.whole.ravel().tolist() == [
        1.5,
        2,
        3,
        0.1,
        4,
        5,
    ]


@pytest.mark.parametrize("repeats", [1, 100])
def test_booleans_with_a_missing_entry_are_three_levels(make, repeats):
    X = make({"b": [True, False, None] * repeats})
    matrix, encoding = learn(X)
    assert coded_names(encoding) == ["b[False]", "b[True]", "b[<missing>]"]
    for rows in slice(1), slice(2), slice(2, 3), slice(None):
        assert_array_equal(encode(X[rows], encoding), matrix[rows])
    stream = [(make({"b": b}), [0] * len(b)) for b in ([True, False], [None], [True])]
    assert_array_equal(
        read_batches(BatchReader(stream), baseline=False).source.whole, np.eye(3)[[1, 0, 2, 1]]
    )


def test_an_empty_row_is_refused_at_predict_or_with_a_label(make):
    X, y = split(make, GAPPED)
    model = jg.LogisticRegression().fit(X, y)
    with pytest.raises(ValueError, match=r"empty in every column \(44 rows, the first is row 0"):
        model.predict(X)
    with pytest.raises(ValueError, match=r"empty in every column \(row 1\)"):
        encode(make({"c": ["a", None]}), learn(make({"c": ["a", "b"]}))[1])
    with pytest.raises(ValueError, match=r"NaN or inf in column 'x' \(row 0\)"):
        model.fit(X, ["refusé", *GAPPED["y"][1:]])


def test_a_table_of_empty_rows_alone_is_refused(make):
    with pytest.raises(ValueError, match="nothing in column 'x'"):
        jg.LogisticRegression().fit(*split(make, GAPPED, slice(80, 120)))


def test_messages_count_the_empty_rows(make):
    for label, value, message in [("x", None, "'x'"), ("y", None, "y has"), ("town", "AYR", "AYR")]:
        table = GAPPED | {label: [*GAPPED[label][:130], value, *GAPPED[label][131:]]}
        with pytest.raises(ValueError, match=rf"{message}.*\(row 130\)"):
            jg.LogisticRegression().fit(*split(make, table))
    with pytest.raises(ValueError, match=r"'AYR' \(row 130\)"):
        jg.LogisticRegression().fit_batches(batches(make, table))


def test_weights_groups_and_listed_folds_count_the_empty_rows():
    weights, groups = 1 + np.arange(ROWS) % 2, np.arange(ROWS) % 3

    def scores(table, gaps):
        own, folds = (np.insert(each * 1.0, gaps, np.nan) for each in (weights, groups))
        listed = PredefinedSplit(np.nan_to_num(folds))
        X, y = split(pd.DataFrame, table)
        grouped = jg.LogisticRegressionCV([1], cv=GroupKFold(3)).fit(X, y, own, folds)
        others = (jg.LogisticRegressionCV([1], cv=cv) for cv in (listed, listed.split()))
        return [grouped.scores_, *(model.fit(X, y, own).scores_ for model in others)]

    assert_allclose(scores(GAPPED, GAPS), scores(TIDY, []), atol=1e-6)


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize("separator", [",", ", "])
def test_a_file_with_blank_rows_gives_the_same_fit(read, separator):
    def fit(text):
        table = read(io.StringIO("x,c,y\n" + text))
        return jg.LogisticRegression().fit(table[["x", "c"]], table["y"])

    text = "1.5,a,no\n2,b,yes\n3,a,yes\n0.5,b,no\n"
    assert_allclose(fit((text + ",,\n").replace(",", separator)).coef_, fit(text).coef_, atol=1e-6)


def test_an_array_and_a_batch_may_have_empty_rows_too():
    X, y = np.array(GAPPED["x"], float)[:, None], np.array(GAPPED["owner"], float)
    expected = jg.LogisticRegression().fit(np.delete(X, EMPTY, 0), np.delete(y, EMPTY))
    for labels in y, GAPPED["owner"]:
        model = jg.LogisticRegression().fit(X, labels)
        assert_array_equal(model.coef_, expected.coef_)
    assert_array_equal(model.partial_fit(X[:1], y[:1]).coef_, expected.coef_)


@pytest.mark.parametrize("layout", [pa.string_view(), pa.dictionary(pa.int32(), pa.string())])
def test_empty_rows_leave_any_arrow_layout(layout):
    table = pa.table({label: GAPPED[label] for label in ("x", "town", "y")})
    expected = jg.LogisticRegression().fit(table.select(["x", "town"]), table["y"]).coef_
    table = table.cast(pa.schema({"x": pa.float64(), "town": layout, "y": layout}))
    frame = table.to_pandas(types_mapper=pd.ArrowDtype)
    for X, y in (table.select(["x", "town"]), table["y"]), (frame[["x", "town"]], frame["y"]):
        assert_allclose(jg.LogisticRegression().fit(X, y).coef_, expected)


def test_the_chunks_of_an_arrow_column_share_their_levels():
    X = pa.table({"c": pa.chunked_array([["b"] * 50, ["a", "b", None] * 20])})
    assert learn(X)[0].argmax(axis=1).tolist() == [1] * 50 + [0, 1, 2] * 20


def test_a_long_padded_column_is_numbers_unless_one_has_a_leading_zero(make):
    values = [f" {number}" for number in range(10_000, 12_000)] * 2
    assert learn(make({"c": values}))[0].shape == (4000, 1)
    assert learn(make({"c": [*values, " 02134"]}))[0].shape == (4001, 2001)


def test_a_missing_label_in_an_arrow_dictionary_is_refused():
    y = pa.chunked_array([pa.array(["a", None, "b"]).dictionary_encode()])
    with pytest.raises(ValueError, match=r"y has NaN.*\(row 1\)"):
        jg.LogisticRegression().fit(np.eye(3), y)


@pytest.mark.parametrize("metric", ["mixed", "hamming"])
def test_a_metric_gives_the_tidy_tables_clusters(make, metric):
    labels = ["town", "zip", "owner", "smokes", *["x"] * (metric == "mixed")]
    X, tidy_X = (make({label: table[label] for label in labels}) for table in (UNTIDY, TIDY))
    model, expected = (jg.ModeShift(metric=metric).fit(each) for each in (X, tidy_X))
    assert_array_equal(model.labels_, expected.labels_)
    assert_array_equal(expected.predict(X), expected.predict(tidy_X))
    assert sorted(model._space.coding[3], key=str) == [False, None, True]
    found, wanted = (pa.table(each.cluster_centers_).to_pydict() for each in (model, expected))
    assert (found["town"], found["zip"]) == (wanted["town"], wanted["zip"])
