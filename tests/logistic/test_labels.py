"""Stray labels draw a warning, and amounts are refused, while real classes pass in silence."""

from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxgrad as jg
from bench import tables
from jaxgrad.data.distributed import Shares
from jaxgrad.logistic import labels

pytestmark = pytest.mark.usefixtures("quick_compiler")

X, y = tables.dense(400, 3)
SLIP = np.where(np.arange(400) == 317, 5, y)
CATEGORIES = [
    lambda y: pd.Series(y, dtype="category"),
    lambda y: pl.Series(y).cast(pl.String).cast(pl.Categorical),
    lambda y: pa.array(y).dictionary_encode(),
    lambda y: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(y).dictionary_encode())),
]


def check(y, weights=None):
    classes, numbers, declared = labels.number_labels(y, len(y))
    if not declared:
        labels.warn_of_strays(classes, numbers, weights, Shares((len(y),)))
    return classes


def halves(X, y):
    return [(X[:200], y[:200]), (X[200:], y[200:])]


def long_tail(classes, rows, rng, power=1.0):
    shares = np.arange(1, classes + 1) ** -power
    return rng.choice(classes, rows, p=shares / shares.sum())


@pytest.mark.parametrize("form", [np.asarray, jnp.asarray, pl.Series, pa.array])
def test_a_mistyped_label_is_named_with_its_row(form):
    with pytest.warns(UserWarning, match="label 5 only in row 317"):
        jg.LogisticRegression().fit(X, form(SLIP))


def test_a_stream_counts_a_strays_row_over_all_its_batches():
    text = np.where(SLIP == 5, "05", SLIP.astype(str))
    with pytest.warns(UserWarning, match="label '05' only in row 317"):
        jg.LogisticRegression().fit_batches(halves(X, text))


def test_partial_fit_names_the_row_of_an_unlisted_label():
    with pytest.raises(ValueError, match=r"label 5,.* row 317"):
        jg.LogisticRegression().partial_fit(X, SLIP, classes=[0, 1])


def test_a_row_of_totals_is_named_beside_a_slip():
    with pytest.warns(UserWarning, match=f"5 only in row 317, {y.sum()} only in row 400"):
        check(np.append(SLIP, y.sum()))


def test_rows_without_weight_do_not_count_towards_a_class():
    jg.LogisticRegression().fit(X, SLIP, SLIP < 5)
    with pytest.warns(UserWarning, match="label 2 only in row 400, while"):
        check(np.append(y, [2, 2]), np.arange(402) < 401)


@pytest.mark.parametrize(
    "sizes", [(999, 1), (5, 4, 1), (7, 10, 3, 10, 1, 1), (9000, 900, 2), (900, 90, 9, 1)]
)
def test_small_and_imbalanced_classes_draw_no_warning(sizes):
    check(np.repeat(np.arange(len(sizes)), sizes))


@pytest.mark.parametrize(
    ("classes", "rows"), [(77, 500), (118, 2000), (1000, 5000), (5000, 100_000)]
)
def test_a_long_tail_of_numbered_or_named_classes_passes(classes, rows):
    rng = np.random.default_rng(0)
    codes = long_tail(classes, rows, rng)
    for each in (codes, codes + 1.0, rng.permutation(classes)[codes], (7 * codes).astype(str)):
        assert len(check(each)) == len(set(codes))


def test_a_steep_tail_may_lack_most_of_its_classes():
    assert len(check(long_tail(1000, 10_000, np.random.default_rng(0), 1.5))) < 500


def test_codes_of_any_spacing_pass_if_their_classes_are_large():
    assert len(check(np.repeat(np.arange(118) * 100 + 1000, 150))) == 118


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.lognormal(7, 0.6, n).astype(int),
        lambda rng, n: rng.normal(3000, 700, n).round(),
        lambda rng, n: rng.exponential(900, n).astype(int),
        lambda rng, n: rng.integers(100, 4268, n),
        lambda rng, n: 100 * rng.integers(0, 500, n) + 99,
        lambda rng, n: rng.normal(0, 300, n).astype(int),
        lambda rng, n: [Decimal(each) for each in rng.integers(100, 900, n).tolist()],
    ],
)
def test_whole_amounts_are_refused_as_a_regression_target(draw):
    with pytest.raises(ValueError, match=r"regression target.*category type"):
        check(draw(np.random.default_rng(0), 50_000))


def test_every_way_to_fit_refuses_amounts():
    prices = np.arange(400) % 100 * 10 + 99
    for call in (jg.LogisticRegression().fit, jg.LogisticRegressionCV().fit):
        with pytest.raises(ValueError, match="regression target"):
            call(X, prices)
    with pytest.raises(ValueError, match="regression target"):
        jg.LogisticRegression().fit_batches(halves(X, prices))


@pytest.mark.parametrize("declare", CATEGORIES)
def test_the_category_type_overrides_both_checks_in_batches_too(declare):
    assert len(check(declare(np.arange(400) * 10))) == 400
    assert len(jg.LogisticRegression().fit_batches(halves(X, declare(SLIP))).classes_) == 3
