"""Read the columns of a data frame, whichever library made it, as numbers or as text."""

import datetime
import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxgrad.data.arrow import plain_series, plain_table, takeable
from jaxgrad.data.text import MISSING, Count, parse_numbers
from jaxgrad.data.validation import as_table, unwrapped

# An open frame: that of pandas, or any other as narwhals wraps it. Neither is imported until met.
Frame: TypeAlias = Any

# Up to this many rows, plain Python reads a column sooner than the frame's library can start to.
_FEW_ROWS = 64
# Nearly always, every value of a column first appears among this many rows.
_HEAD_ROWS = 4096


class Text(NamedTuple):
    """A column of text or categories, in which row `i` holds `values[codes[i]]`."""

    values: list[str]  # Distinct, each in some row, and with any stray spaces.
    codes: np.ndarray
    category: bool = False  # Declared as categories by the user.
    declared: Sequence[object] | None = None  # All the categories, if they have their own order.
    boolean: bool = False  # The values spell booleans.

    def order(self) -> list[str] | None:
        """Return the declared categories, as the values spell them."""
        if self.declared is None:
            return None
        return list(map(spell, np.asarray(self.declared, object).tolist()))

    def firsts(self) -> np.ndarray:
        """Return the first row that holds each value."""
        firsts = np.full(len(self.values), len(self.codes))
        for codes in self.codes[:_HEAD_ROWS], self.codes:
            np.minimum.at(firsts, codes, np.arange(len(codes)))
            if firsts.max() < len(self.codes):
                break
        return firsts

    def counts(self, weights: np.ndarray | None = None) -> dict[str, Count]:
        """Return the rows that hold each value."""
        rows = np.bincount(self.codes)
        totals = rows if weights is None else np.bincount(self.codes, weights)
        counts = zip(rows.tolist(), self.firsts().tolist(), totals.tolist(), strict=True)
        return dict(zip(self.values, counts, strict=True))


Column = np.ndarray | Text


def is_pandas(frame: object) -> bool:
    """Tell whether `frame` has the interface of pandas."""
    return hasattr(type(frame), "iloc")


def by_position(frame: Frame) -> Any:
    """Return what indexes an open frame, or an array, by the numbers of its rows and columns."""
    return frame.iloc if is_pandas(frame) else frame


def native(X: Any) -> Any:
    """Return a frame as its own library's plain object, and all else as it is."""
    return plain_table(unwrapped(X))


def is_category(column: Any) -> bool:
    """Tell whether a column of pandas, polars or Arrow is declared to hold categories."""
    kind = column.dtype if hasattr(column, "dtype") else getattr(column, "type", "")
    return str(kind).lower().startswith(("categor", "enum", "dictionary"))


def open_frame(X: Any) -> tuple[Frame, list[str]]:
    """Return a frame that `read_columns` can read, and its column labels as text."""
    import narwhals.stable.v2 as nw

    X = native(X)
    try:
        # pandas is read directly: narwhals hides its object, sparse and category storage.
        frame = X if is_pandas(X) else nw.from_native(X, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"X has repeated column names. Rename or drop them. {error}") from None
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("X is a lazy frame, whose rows are not yet known. Pass X.collect().")
    if not is_pandas(frame) and not isinstance(frame, nw.DataFrame):
        raise TypeError(f"X is of type {type(X).__name__}. Pass a pandas or polars data frame.")
    if 0 in frame.shape:
        as_table("X", np.empty(frame.shape))  # Refuses it as it would an array.
    labels = [str(label) for label in np.asarray(frame.columns, object)]
    if len(set(labels)) < len(labels):
        repeated = [label for label, count in Counter(labels).items() if count > 1]
        raise ValueError(f"X has repeated column names: {repeated}. Rename or drop them.")
    return frame, labels


def has_names(frame: Frame) -> bool:
    """Tell whether an open frame names its columns. As in scikit-learn, only text is a name."""
    return any(isinstance(label, str) for label in frame.columns)


def read_columns(frame: Frame, labels: list[str]) -> Iterator[Column]:
    """Yield each column as an array of numbers, with NaN for the missing ones, or as `Text`."""
    if is_pandas(frame):
        return map(_read_pandas, labels, (series for _, series in frame.items()))
    return map(_read_narwhals, labels, frame.iter_columns())


def read_values(frame: Frame, labels: list[str]) -> Iterator[Column]:
    """Do as `read_columns`, far sooner for a few rows, but without telling categories from text."""
    import narwhals.stable.v2 as nw

    if len(frame) > _FEW_ROWS:
        yield from read_columns(frame, labels)
        return
    table: Iterable[Sequence[Any]]
    if is_pandas(frame):
        table = _as_lists(frame)
        singles = [dtype == np.float32 for dtype in frame.dtypes]
    else:
        table = zip(*frame.rows(), strict=True)
        singles = [dtype == nw.Float32 for dtype in frame.schema.dtypes()]
    for j, (label, entries, single) in enumerate(zip(labels, table, singles, strict=True)):
        kinds = set(map(type, entries))
        if kinds == {str}:
            yield _text(*factorise(entries))
        elif kinds == {float}:
            yield np.array(entries, np.float32 if single else np.float64)
        elif kinds in ({int}, {bool}) and (whole := np.array(entries)).dtype != object:
            yield whole
        else:
            yield from read_columns(by_position(frame)[:, [j]], [label])


def as_text(column: Column) -> Text:
    """Return a column with any numbers or booleans as the text that spells them."""
    if isinstance(column, Text):
        return column
    if column.dtype == bool and column.any() and not column.all():
        return Text(["False", "True"], column.astype(np.uint8), boolean=True)
    distinct, codes = np.unique(column, return_inverse=True)
    return _text(distinct.tolist(), codes, boolean=column.dtype == bool)


def as_numbers(column: Column) -> np.ndarray | None:
    """Return a column as numbers, with NaN for the missing, or None if it holds any other text."""
    if not isinstance(column, Text):
        return column
    if column.boolean:
        values = np.array([value == "True" if value else np.nan for value in column.values], float)
    elif (parsed := parse_numbers(column.values)) is None:
        return None
    else:
        values = parsed
    return _narrow(values)[column.codes]


def matrix_type(columns: Iterable[np.ndarray]) -> np.dtype:
    """Return the float type for a matrix with these numeric columns."""
    exact = all(each.dtype != np.float64 and _fits_float32(each) for each in columns)
    return np.dtype(np.float32 if exact else np.float64)


def _fits_float32(values: np.ndarray) -> bool:
    """Tell whether float32 holds every digit of `values`."""
    if np.can_cast(values.dtype, np.float32):
        return True
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float32) == values).all())


def empty_rows(frame: Frame, labels: list[str]) -> np.ndarray:
    """Return the numbers of the rows that are missing in every column."""
    # One column nearly always rules out every row, and numbers are the quickest to read.
    if is_pandas(frame):
        numeric = [dtype.kind in "iuf" for dtype in frame.dtypes]
    else:
        numeric = [dtype.is_numeric() for dtype in frame.schema.dtypes()]
    empty = np.ones(len(frame), bool)
    for j in sorted(range(len(labels)), key=lambda j: not numeric[j]):
        read = _read_pandas if is_pandas(frame) else _read_narwhals
        column = read(labels[j], by_position(frame)[:, j])
        if isinstance(column, Text):
            empty &= np.array([value == MISSING for value in column.values])[column.codes]
        else:
            empty &= np.isnan(column)
        if not empty.any():
            break
    return np.flatnonzero(empty)


def take_rows(values: Any, rows: np.ndarray) -> Any:
    """Return these rows of a frame, a column, an array or a list, with the types that they had."""
    values = takeable(native(values))
    if isinstance(values, list | tuple):
        return [values[row] for row in rows.tolist()]
    if type(values).__module__.startswith("pyarrow"):
        return values.take(rows)
    return by_position(values)[rows]


def _narrow(values: np.ndarray) -> np.ndarray:
    """Return `values` as float32 if that loses no digit, else as they are."""
    return values.astype(np.float32) if _fits_float32(values) else values


def _as_lists(frame: Frame) -> list[list[Any]]:
    """Return the columns of a pandas frame as lists."""
    try:
        return frame.to_numpy(object).T.tolist()
    except NotImplementedError:  # A layout of Arrow's that lacks a kernel.
        return [series.tolist() for _, series in frame.items()]


def _read_pandas(label: str, series: Any) -> Column:
    dtype = series.dtype
    if dtype.kind in "biuf" and not (dtype.kind == "b" and series.hasnans):
        return np.asarray(series.to_numpy())
    if dtype.name == "category":
        codes, used = series.factorize()
        return _text(used.tolist(), codes, category=True, declared=dtype.categories)
    try:
        codes, distinct = plain_series(series).factorize()
    except (TypeError, NotImplementedError):
        raise _unusable(label, series.dropna().iloc[0]) from None
    if is_category(series):
        return _text(distinct.tolist(), codes, category=True)
    return _classify(label, distinct.tolist(), codes)


def _read_narwhals(label: str, series: Any) -> Column:
    import narwhals.stable.v2 as nw

    dtype = series.dtype
    whole = dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)
    if whole or dtype.is_float() or (dtype == nw.Boolean and not series.null_count()):
        return series.to_numpy()
    category = dtype in (nw.Categorical, nw.Enum)
    # Arrow's categories need not be text, and its cast would spell them in its own way.
    strings = dtype == nw.String or (
        category
        and (
            series.implementation.is_polars()
            or "string" in str(getattr(series.to_native(), "type", ""))
        )
    )
    if strings and len(series) > _FEW_ROWS:
        text = series.cast(nw.String) if category else series
        text = text.fill_null(MISSING) if text.null_count() else text
        if text.implementation.is_pyarrow():
            # Through narwhals this takes several times as long.
            coded = text.to_native().dictionary_encode().combine_chunks()
            distinct, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
        else:
            distinct = text.unique(maintain_order=True).to_list()
            places = list(range(len(distinct)))
            codes = text.replace_strict(distinct, places, return_dtype=nw.Int32).to_numpy()
    else:
        entries = series.to_list()
        try:
            distinct, codes = factorise(entries)
        except TypeError:
            raise _unusable(label, next(entry for entry in entries if entry is not None)) from None
    if not category:
        return _classify(label, distinct, codes)
    declared = dtype.categories if isinstance(dtype, nw.Enum) else None
    return _text(distinct, codes, category=True, declared=declared)


def factorise(entries: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """Return the distinct entries in order of appearance, and which of them each is."""
    index: dict[Any, int] = {}
    codes = np.array([index.setdefault(entry, len(index)) for entry in entries])
    return list(index), codes


def _classify(label: str, distinct: list[Any], codes: np.ndarray) -> Column:
    """Tell from its distinct values whether a column is numbers or text. Code -1 is missing."""
    examples = {type(value): value for value in distinct if value is not None}.values()
    for value in examples:
        if not isinstance(value, str | numbers.Real | Decimal | np.bool_):
            raise _unusable(label, value)
    if not examples or any(isinstance(value, str) for value in examples):
        return _text(distinct, codes)
    if all(isinstance(value, bool | np.bool_) for value in examples):
        column = _text(distinct, codes, boolean=True)
        return column if MISSING in column.values else np.array(distinct, bool)[codes]
    return _narrow(np.array([*distinct, None], np.float64)[codes])


def _text(distinct: list[Any], codes: np.ndarray, **kind: Any) -> Text:
    """Spell the values, and merge those that are spelled alike. Code -1 is missing."""
    has_missing = codes.min() < 0
    if (
        not has_missing
        and set(map(type, distinct)) == {str}
        and not any(map(str.isspace, distinct))
    ):
        return Text(distinct, codes, **kind)
    spelled = [spell(value) for value in distinct] + [MISSING] * int(has_missing)
    values, merged = factorise(spelled)
    return Text(values, merged[codes], **kind)


def spell(value: object) -> str:
    """Return the text that stands for an entry, whichever library held it."""
    if isinstance(value, str):
        return MISSING if value.isspace() else str(value)
    if value is None or value != value:
        return MISSING
    # One missing entry makes pandas read a column of whole numbers as floats.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _unusable(label: str, value: object) -> TypeError:
    times = datetime.date | datetime.time | datetime.timedelta | np.datetime64 | np.timedelta64
    if isinstance(value, times):
        return TypeError(
            f"X has dates or durations in column {label!r}. Convert them to numbers, such as days "
            "since a start, or to categories, such as the month."
        )
    return TypeError(
        f"X has values that are neither real numbers nor text in column {label!r}, such as "
        f"{value!r}. Convert the column to numbers or categories, or drop it."
    )


def is_frame(X: object) -> bool:
    """Tell whether `X` is a data frame."""
    # Asked of the type, because a lazy frame works out its columns when they are read.
    return hasattr(type(unwrapped(X)), "columns")


def spell_ends(X: Any) -> str:
    """Return the first and the last row of a frame as text."""
    frame, _ = open_frame(X)
    if not is_pandas(frame):
        return repr(frame[[0, len(frame) - 1]].rows())
    # Slices, as pandas cannot pick rows from all of Arrow's layouts.
    return repr((_as_lists(frame.iloc[:1]), _as_lists(frame.iloc[-1:])))


@contextmanager
def speaking_of(name: str) -> Iterator[None]:
    """Put `name` in the errors of the frame reader, which calls every frame X."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not str(error).startswith("X "):
            raise
        raise type(error)(name + str(error)[1:]) from None
