import datetime
import io
import json
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from jaxgrad.data.frames import is_frame
from jaxgrad.data.one_hot import coded_names, encode, learn_and_encode

PEOPLE = {"Gender": ["Male", "Female", "Male"], "Age": [19, 35, 26], "Member": [True, False, True]}


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def make(request):
    return request.param


@pytest.fixture(params=[pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
def read(request):
    return lambda text: request.param(io.StringIO(text))


def learn(X, baseline=False):
    return learn_and_encode(X, baseline=baseline, weigh=lambda count: None)


def categories(make, values):
    """Return a frame whose one column, `c`, has its library's category type."""
    if make is pa.table:
        return make({"c": pa.array(values).dictionary_encode()})
    if make is pl.DataFrame:
        return make({"c": pl.Series(values, dtype=pl.Categorical)})
    return make({"c": pd.Categorical(values)})


def test_frames_are_told_from_arrays(make):
    assert is_frame(make(PEOPLE))
    others = [np.eye(2), jnp.eye(2), sparse.eye_array(2), [[1]], pd.Series([1]), pl.Series([1])]
    assert not any(map(is_frame, others))


def test_asking_about_an_array_imports_no_frame_library():
    code = (
        "import sys, numpy; from jaxgrad.data.frames import is_frame; is_frame(numpy.eye(2)); "
        "print({'narwhals', 'pandas', 'polars', 'scipy.sparse'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("repeats", [1, 2000])
def test_text_is_one_hot_coded_in_the_frames_order(make, repeats):
    X = make({label: entries * repeats for label, entries in PEOPLE.items()})
    matrix, encoding = learn(X)
    assert encoding["labels"] == ["Gender", "Age", "Member"]
    assert coded_names(encoding) == ["Gender[Female]", "Gender[Male]", "Age", "Member"]
    assert matrix.tolist() == [[0, 1, 19, 1], [1, 0, 35, 0], [0, 1, 26, 1]] * repeats
    assert matrix.flags.c_contiguous
    assert_array_equal(encode(X, encoding), matrix, strict=True)


@pytest.mark.parametrize("number", [np.float32, np.float64, np.int64])
def test_a_few_rows_are_coded_as_they_are_among_many(make, number):
    entries = {"c": ["b", None, "a"], "x": np.array([0.1, 2, 3], number), "d": [Decimal(1)] * 3}
    X = make({label: [*values] * 100 for label, values in (PEOPLE | entries).items()})
    matrix, encoding = learn(X)
    for rows in (slice(1), slice(1, 2), slice(3)):
        assert_array_equal(encode(X[rows], encoding), matrix[rows], strict=True)


def test_the_baseline_gets_no_column(make):
    matrix, encoding = learn(make({"one": ["a"] * 3, **PEOPLE}), baseline=True)
    assert coded_names(encoding) == ["Gender[Male]", "Age", "Member"]
    assert matrix.tolist() == [[1, 19, 1], [0, 35, 0], [1, 26, 1]]


def test_an_encoding_is_plain_values_that_any_library_can_use(make):
    matrix, encoding = learn(pd.DataFrame(PEOPLE))
    assert_array_equal(encode(make(PEOPLE), json.loads(json.dumps(encoding))), matrix)


@pytest.mark.parametrize("repeats", [1, 200])
def test_missing_and_blank_entries_are_one_level(make, repeats):
    matrix, encoding = learn(make({"c": [None, "b", "", "a", " "] * repeats}))
    assert coded_names(encoding) == ["c[a]", "c[b]", "c[<missing>]"]
    assert matrix.argmax(axis=1).tolist() == [2, 1, 2, 0, 2] * repeats
    for empty in (None, float("nan")):
        assert encode(make({"c": [empty]}), encoding).tolist() == [[0, 0, 1]]


def test_an_unseen_level_has_no_effect_or_is_refused_with_a_baseline(make):
    X, new = make({"c": ["a", "b"]}), make({"c": ["b", "z"]})
    with pytest.warns(UserWarning, match=r"column 'c', such as 'z' \(row 1\)"):
        assert encode(new, learn(X)[1]).tolist() == [[0, 1], [0, 0]]
    with pytest.raises(ValueError, match=r"column 'c', such as 'z' \(row 1\).*alpha"):
        encode(new, learn(X, baseline=True)[1])


@pytest.mark.parametrize("spelling", ["MALE", "male\xa0"])
def test_a_level_in_another_case_is_refused(make, spelling):
    with pytest.raises(ValueError, match="letter case in column 'c'"):
        learn(make({"c": ["Male", "Female", spelling]}))
    with pytest.raises(ValueError, match=r"column 'c'.*the level 'Male'"):
        encode(make({"c": [spelling]}), learn(make({"c": ["Male", "Female"]}))[1])


@pytest.mark.parametrize("levels", [["female", "Male"], ["Female", " Male"]])
def test_case_and_spaces_do_not_change_the_baseline(make, levels):
    assert learn(make({"c": levels}), baseline=True)[0].tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["1,5", "2", "3,25"], r"numbers written as text.*'1,5' \(row 0\)"),
        (["1", "2", "?", "?"], r"numbers written as text.*'\?' \(2 rows, the first is row 2\)"),
        (["0", "0", "0", "1", "?", "n/a"], "numbers written as text"),
        (["$1,200", "$35"], "numbers written as text"),
        (["1 200 €", "35 €"], "numbers written as text"),
        ([f"user {i}" for i in range(50)], "nearly every row.*'user 0'"),
        (["", " "], "nothing in column 'c'"),
    ],
)
def test_text_that_is_not_levels_is_refused_unless_it_is_a_category(make, entries, message):
    with pytest.raises(ValueError, match=message):
        learn(make({"c": entries}))
    assert learn(categories(make, entries))[0].sum(axis=1).tolist() == [1] * len(entries)


def test_every_faulty_text_column_is_named_at_once(make):
    with pytest.raises(ValueError, match=r"(?s)column 'a'.*column 'b'"):
        learn(make({"a": ["1,5", "2"], "b": ["x", "X"]}))


def test_levels_that_contain_digits_are_levels(make):
    entries = [
        "10th",
        "1st-4th",
        "18-25",
        "basic.9y",
        "?",
        "0",
        "36 months",
        "60 months",
        "A+",
        "A-",
    ]
    assert learn(make({"c": entries}))[0].shape == (10, 10)


def test_categories_may_differ_by_case_alone(make):
    matrix, encoding = learn(categories(make, ["ab", "aB"]))
    assert matrix.tolist() == [[0, 1], [1, 0]]
    with pytest.warns(UserWarning, match="'AB'"):
        assert not encode(categories(make, ["AB"]), encoding).any()


ORDER = ["none", "low", "mid", "high"]
RISKS = ["high", "low", None, "mid"]


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"c": pd.Categorical(RISKS, ORDER)}),
        pl.DataFrame({"c": pl.Series(RISKS, dtype=pl.Enum(ORDER))}),
    ],
)
def test_a_category_keeps_its_order_and_loses_its_unused_levels(X):
    matrix, encoding = learn(X, baseline=True)
    assert coded_names(encoding) == ["c[mid]", "c[high]", "c[<missing>]"]
    assert matrix.tolist() == [[0, 1, 0], [0, 0, 0], [0, 0, 1], [1, 0, 0]]


def test_a_category_of_numbers_matches_plain_numbers(make):
    _, encoding = learn(pd.DataFrame({"c": pd.Categorical([10, 2, None])}))
    assert coded_names(encoding) == ["c[2]", "c[10]", "c[<missing>]"]
    assert encode(make({"c": [10, None]}), encoding).tolist() == [[0, 1, 0], [0, 0, 1]]
    with pytest.warns(UserWarning, match="'3'"):
        assert not encode(make({"c": [3]}), encoding).any()


@pytest.mark.parametrize("baseline", [False, True])
def test_many_levels_give_the_same_matrix_sparsely(make, baseline):
    rng = np.random.default_rng(0)
    shops, x = rng.permutation(np.arange(5000) % 100), rng.integers(3, size=5000)
    X = make({"x": x, "shop": [f"shop {i:02}" for i in shops], "y": -x})
    matrix, _ = learn(X, baseline)
    assert isinstance(matrix, sparse.csr_array)
    assert matrix.has_canonical_format
    assert matrix.data.all()
    assert_array_equal(matrix.toarray(), np.c_[x, np.eye(100)[shops, baseline:], -x])


@pytest.mark.parametrize(
    ("levels", "others", "is_sparse"), [(64, 0, False), (65, 0, True), (65, 7, False)]
)
def test_the_matrix_is_sparse_only_when_wide_beside_the_frame(levels, others, is_sparse):
    X = pd.DataFrame(np.ones((levels, others))).assign(c=pd.Categorical(range(levels)))
    assert sparse.issparse(learn(X)[0]) == is_sparse


def test_a_level_for_every_row_needs_memory_in_step_with_the_rows():
    X = pd.DataFrame({"c": pd.Categorical(range(100_000))})
    tracemalloc.start()
    matrix, _ = learn(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(matrix.indices, np.arange(100_000))
    assert peak < 500 * 100_000


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([1, 2**24]), np.float32),
        (np.array([1, 2**24 + 1]), np.float64),
        (np.array([0.1, 2], np.float32), np.float32),
        (np.array([1.0, 2.0]), np.float64),
    ],
)
def test_precision_is_the_least_that_keeps_every_digit(make, values, dtype):
    matrix, _ = learn(make({"x": values, "c": ["a", "b"]}))
    assert matrix.dtype == dtype
    assert matrix[:, 0].tolist() == values.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_frame_around_a_float_array_gives_that_array(dtype):
    array = np.array([[1, 2], [3, np.nan]], dtype)
    X = pd.DataFrame(array, copy=False)
    matrix, encoding = learn(X)
    assert coded_names(encoding) == ["0", "1"]
    assert np.shares_memory(matrix, array)
    assert np.shares_memory(encode(X, encoding), array)


def test_missing_numbers_are_refused_with_every_column_and_its_first_row(make):
    X = make({"c": list("aba"), "i": [1, None, None], "x": [0.0, 1, np.inf]})
    with pytest.raises(ValueError, match=r"'i' \(2 rows, the first is row 1\).*'x' \(row 2\)"):
        learn(X)


@pytest.mark.parametrize(
    "dtype",
    [object, "Int64", "UInt8", "Float32", "boolean", "float16", "int64[pyarrow]", "bool[pyarrow]"],
)
def test_every_pandas_type_of_number_is_read(dtype):
    column = pd.Series([True, False, None], dtype="boolean").astype(dtype)
    assert learn(pd.DataFrame({"x": column[:2]}))[0].tolist() == [[1], [0]]
    encoding = learn(pd.DataFrame({"w": 1, "x": column[:2]}))[1]
    with pytest.raises(ValueError, match=r"NaN or inf in column 'x' \(row 2\)"):
        encode(pd.DataFrame({"w": 1, "x": column}), encoding)


@pytest.mark.parametrize("dtype", [object, "string[python]", pd.ArrowDtype(pa.string())])
def test_every_pandas_type_of_text_is_read_and_left_untouched(dtype):
    X = pd.DataFrame({"c": pd.Series(["b", None, "a"], dtype=dtype)}).set_axis([7, 7, 0])
    before = X.copy()
    assert learn(X)[0].argmax(axis=1).tolist() == [1, 2, 0]
    pd.testing.assert_frame_equal(X, before)


def test_integers_wider_than_numpys_are_numbers():
    X = pl.DataFrame({"x": pl.Series([1, 2**70], dtype=pl.Int128)})
    assert learn(X)[0].tolist() == [[1], [2**70]]


def test_a_category_of_booleans_matches_plain_booleans():
    matrix, encoding = learn(categories(pa.table, [True, False] * 50))
    assert_array_equal(encode(pa.table({"c": [True]}), encoding), matrix[:1])


def test_decimals_are_numbers(make):
    assert learn(make({"x": [Decimal("0.1"), Decimal("2.5")]}))[0].tolist() == [[0.1], [2.5]]


def test_an_object_column_of_mixed_types_goes_by_what_it_mostly_holds():
    assert learn(pd.DataFrame({"x": [1, 2.5, Decimal(3)]}))[0].tolist() == [[1], [2.5], [3]]
    assert coded_names(learn(pd.DataFrame({"c": ["a", "b", 0]}))[1]) == ["c[0]", "c[a]", "c[b]"]
    with pytest.raises(ValueError, match=r"numbers written as text in column 'x'.*'\?'"):
        learn(pd.DataFrame({"x": [1, 2.5, "?"]}))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (datetime.date(2024, 1, 31), "dates or durations in column 'c'. Convert"),
        (datetime.datetime(2024, 1, 31), "dates or durations in column 'c'. Convert"),
        (datetime.timedelta(1), "dates or durations in column 'c'. Convert"),
        ([1, 2], "neither real numbers nor text in column 'c'"),
        (b"a", "neither real numbers nor text in column 'c'"),
    ],
)
def test_dates_and_other_objects_are_refused(make, cell, message):
    with pytest.raises(TypeError, match=message):
        learn(make({"c": [None, cell]}))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("ba", "Feature names must be in the same order as they were in fit.\nX has 'b' where 'a'"),
        ("a", "Feature names seen at fit time, yet now missing:\n- b\n"),
        ("abc", "Feature names unseen at fit time:\n- c\n"),
    ],
)
def test_other_columns_than_in_fit_are_refused_by_name(make, labels, message):
    _, encoding = learn(make({"a": [1.0], "b": [1.0]}))
    with pytest.raises(ValueError, match=f"those that were passed during fit.\n{message}"):
        encode(make({label: [1.0] for label in labels}), encoding)


def test_a_column_that_changed_its_kind_is_refused(make):
    _, encoding = learn(make(PEOPLE))
    with pytest.raises(TypeError, match=r"numbers in column 'Gender'.*text in fit"):
        encode(make(PEOPLE | {"Gender": [1, 0, 1]}), encoding)
    with pytest.raises(TypeError, match=r"text in column 'Age'.*'old' \(row 1\)"):
        encode(make(PEOPLE | {"Age": ["19", "old", "26"]}), encoding)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), r"repeated column names: \['a'\]"),
        (pa.table([[1], [2]], names=["a", "a"]), "(?s)repeated column names.*'a'"),
        (pd.DataFrame({"a": []}), r"0 row\(s\)"),
        (pd.DataFrame(index=[0]), r"0 feature\(s\)"),
        (pl.DataFrame({"a": ["x", "x"]}), "single level in every column"),
        (pl.LazyFrame({"a": [1]}), r"Pass X.collect\(\)"),
    ],
)
def test_a_frame_without_usable_rows_and_columns_is_refused(X, message):
    assert is_frame(X)
    with pytest.raises((TypeError, ValueError), match=message):
        learn(X, baseline=True)


def test_a_file_with_spaces_after_its_commas_gives_the_same_matrix(read):
    text = "age,job,hours\n39,Clerk,40.5\n50,?,13\n"
    matrix, encoding = learn(read(text.replace(",", ", ")))
    assert_array_equal(matrix, learn(read(text))[0])
    assert coded_names(encoding) == ["age", " job[?]", " job[Clerk]", " hours"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Survey,\nsex,age\n" + "".join(f"m,{age}\n" for age in range(40)), "'age'.*header line"),
        ('sex,age\nm,"19,5"\nf,35\n', r"column 'age'.*'19,5'.*decimal"),
        ("sex;age\n" + "".join(f"m;{age}\n" for age in range(30)), "column 'sex;age'.*separator"),
    ],
)
def test_a_misread_file_is_refused_with_its_column_and_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        learn(read(text))


def test_marks_that_are_part_of_a_level_keep_it_apart(make):
    levels = ["*", "**", "***", "A", "A*", "A**", "<A", "A>", "A<B>", "A<U>", "A_", "<b>", "<i>"]
    assert len(coded_names(learn(make({"c": levels}))[1])) == len(levels)
