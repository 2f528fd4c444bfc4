import pickle
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxgrad as jg
from bench import tables

pytestmark = pytest.mark.usefixtures("quick_compiler")

X, y = tables.dense(400, 3)
FRAME = pd.DataFrame({"age": X[:, 0], "town": np.where(X[:, 1] > 0, "Ayr", "Bath"), "pay": X[:, 2]})


def fit(X=X, y=y, sample_weight=None, **options):
    return jg.LogisticRegression(**options).fit(X, y, sample_weight)


def assert_same_fit(model, other, atol=1e-7):
    np.testing.assert_allclose(model.coef_, other.coef_, atol=atol)
    np.testing.assert_allclose(model.intercept_, other.intercept_, atol=atol)


def changed(array, index, value):
    array = array.astype(type(value) if array.ndim == 1 else array.dtype)
    array[index] = value
    return array


@parametrize_with_checks([jg.LogisticRegression(), jg.LogisticRegressionCV(alphas=[1, 10], cv=2)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_pipelines_and_searches_work():
    pipeline = make_pipeline(StandardScaler(), jg.LogisticRegression())
    grid = {"logisticregression__alpha": [1, 1e5]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(X, y)
    assert search.best_params_ == {"logisticregression__alpha": 1}


def test_a_pickle_opens_and_holds_no_device_array():
    model = fit(FRAME, solver="sgd", max_iter=1)
    stored = pickle.dumps(model)
    assert b"jax._src" not in stored
    assert stored.count(b"jaxgrad") == 1
    np.testing.assert_array_equal(
        pickle.loads(stored).predict_proba(FRAME), model.predict_proba(FRAME)
    )


def test_a_weight_of_three_equals_three_copies_and_zero_drops_the_row():
    weights = np.arange(400) % 4
    junk = np.where(weights[:, None] > 0, X, 1e9).astype(np.float32)
    assert_same_fit(fit(junk, y, weights), fit(X.repeat(weights, axis=0), y.repeat(weights)))


def test_a_class_with_no_weight_is_dropped():
    three = np.where(np.arange(400) < 30, -1, y)
    model = fit(X, three, three >= 0)
    assert model.classes_.tolist() == [0, 1]
    assert_same_fit(model, fit(X[30:], y[30:]))


def test_class_weights_are_row_weights():
    assert_same_fit(fit(class_weight={1: 3}), fit(sample_weight=1 + 2 * y))
    assert_same_fit(fit(class_weight="balanced"), fit(sample_weight=200 / np.bincount(y)[y]))


@pytest.mark.parametrize(
    "labels",
    [
        np.where(y, "yes", "no"),
        np.where(y, "yes", "no").tolist(),
        pd.Series(np.where(y, "yes", "no"), dtype="category"),
        pd.Series(y, dtype="Int64"),
        y == 1,
        2.0 * y - 1,
        jnp.asarray(y),
    ],
)
def test_any_labels_give_the_same_fit_and_come_back(labels):
    model = fit(y=labels)
    assert_same_fit(model, fit())
    np.testing.assert_array_equal(model.predict(X) == np.asarray(labels), fit().predict(X) == y)


def test_labels_of_the_category_type_may_differ_by_case():
    labels = pd.Series(np.where(y, "aa", "Aa"), dtype="category")
    assert_same_fit(fit(y=labels), fit())


def test_a_column_of_labels_gives_the_same_fit():
    with pytest.warns(DataConversionWarning):
        assert_same_fit(fit(y=y[:, None]), fit())


def untidy_csr():
    halves = sparse.csr_array(np.hstack([X, X])[:, ::-1] / 2)
    arrays = halves.data, 2 - halves.indices.astype(np.int64) % 3, halves.indptr.astype(np.int64)
    return sparse.csr_array(arrays, shape=X.shape)


def read_only():
    table = X.copy()
    table.flags.writeable = False
    return table


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.asfortranarray(X),
        lambda: np.hstack([X, X])[:, 3:],
        lambda: X.repeat(2, axis=1)[:, ::2],
        lambda: X[::-1].copy()[::-1],
        lambda: X.astype(">f4"),
        lambda: X.tolist(),
        lambda: jnp.asarray(X),
        lambda: pd.DataFrame(X),
        lambda: sparse.coo_matrix(X),
        untidy_csr,
        read_only,
    ],
)
def test_any_layout_gives_the_same_fit_and_is_untouched(make, loop):
    table = make()
    before = pickle.dumps(table)
    model = fit(table)
    assert pickle.dumps(table) == before
    assert_same_fit(model, fit())
    np.testing.assert_allclose(model.predict_proba(table), fit().predict_proba(X), atol=1e-6)


def test_a_frame_is_one_hot_coded_and_named():
    model = fit(FRAME)
    assert model.coef_names_.tolist() == ["age", "town[Ayr]", "town[Bath]", "pay"]
    assert model.feature_names_in_.tolist() == ["age", "town", "pay"]
    assert_same_fit(model, fit(np.column_stack([X[:, 0], X[:, 1] > 0, X[:, 1] <= 0, X[:, 2]])))
    assert fit(FRAME, alpha=0).coef_names_.tolist() == ["age", "town[Bath]", "pay"]
    with pytest.raises(TypeError, match="not a data frame"):
        model.predict(np.zeros((1, 4)))


def test_a_polars_frame_gives_the_same_fit():
    frame = pl.DataFrame({name: column.to_numpy() for name, column in FRAME.items()})
    model = fit(frame, pl.Series(y))
    assert_same_fit(model, fit(FRAME))
    np.testing.assert_allclose(model.predict_proba(frame), model.predict_proba(FRAME))


def test_a_threshold_moves_the_decision():
    model = fit()
    p = model.predict_proba(X)[:, 1]
    np.testing.assert_array_equal(model.predict(X, threshold=0.8), p >= 0.8)
    np.testing.assert_array_equal(model.predict(X), p > 0.5)
    with pytest.raises(ValueError, match="threshold is 80"):
        model.predict(X, threshold=80)


@pytest.mark.parametrize("classes", [2, 3])
def test_huge_logits_keep_finite_log_probabilities(classes):
    model = fit(y=np.arange(400) % 2 * y + y * (classes - 2))
    logs = model.predict_log_proba(X * 1e4)
    assert np.isfinite(logs).all()
    assert logs.min() < -1e3
    np.testing.assert_allclose(np.exp(logs), model.predict_proba(X * 1e4), atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
def test_jax_input_gives_jax_output(classes):
    model = fit(y=y + np.arange(400) % 2 * y * (classes - 2))
    for method in (model.predict, model.predict_proba, model.decision_function):
        answer = method(jnp.asarray(X))
        assert isinstance(answer, jax.Array)
        np.testing.assert_allclose(answer, method(X), atol=1e-5)


def test_a_warm_start_saves_steps_and_survives_other_data():
    model = fit(warm_start=True)
    cold = model.n_iter_
    assert model.set_params(alpha=1.1).fit(X, y).n_iter_ < cold
    assert_same_fit(model.fit(-1e4 * X, y), fit(-1e4 * X, alpha=1.1))
    assert model.fit(X[:, :2], y).coef_.shape == (1, 2)


def test_progress_is_shown_only_on_request(capsys):
    fit()
    assert not capsys.readouterr().err
    fit(progress=True)
    assert "log_likelihood" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (
            {"X": changed(X, ([5, 9, 7], [1, 1, 2]), np.nan)},
            {},
            r"1 \(2 rows, the first is row 5\), column 2",
        ),
        ({"X": changed(X, (5, 1), np.inf)}, {"solver": "sgd"}, r"column 1 \(row 5\)"),
        ({"X": changed(X, (5, 1), np.inf)}, {"solver": "gd", "learning_rate": 1}, "column 1"),
        ({"X": sparse.csr_array(changed(X, (5, 1), np.nan))}, {}, r"column 1 \(row 5\)"),
        ({"X": pd.DataFrame(changed(X, (5, 1), np.nan), columns=list("abc"))}, {}, "column 'b'"),
        ({"X": np.ma.masked_greater(X, 3)}, {}, "X has NaN"),
        ({"X": X[:, 0]}, {}, "Reshape"),
        ({"X": X[:0], "y": y[:0]}, {}, "0 row"),
        ({"X": [["a", 1]] * 400}, {}, "not a number in column 0"),
        ({"X": sparse.eye_array(400, 9000)}, {"alpha": 0}, "limit is 8,192"),
        ({"y": y[1:]}, {}, "400 and 399"),
        ({"y": 0 * y}, {}, "only one class"),
        ({"y": changed(y, 399, np.nan)}, {}, r"y has NaN.*row 399"),
        ({"y": ["a", "b"] * 199 + ["a", np.nan]}, {}, r"y has NaN.*row 399"),
        ({"y": pd.Series(["a", None] * 200, dtype="string")}, {}, "y has NaN"),
        ({"y": ["Yes", "No", "yes ", "No"] * 100}, {}, "only by letter case"),
        ({"y": X[:, 0]}, {}, "continuous"),
        ({"y": np.arange(400)}, {}, "identifiers"),
        ({"X": np.ones((10**6, 1)), "y": np.arange(10**6)}, {}, "identifiers"),
        ({"y": np.ma.masked_array(y, np.arange(400) == 7)}, {}, r"y has NaN.*row 7"),
        ({"sample_weight": changed(y, 3, -1.0)}, {}, r"negative \(row 3\)"),
        ({"sample_weight": changed(y, 3, np.inf)}, {}, "sample_weight has NaN"),
        ({"sample_weight": y}, {}, "only one class"),
        ({}, {"class_weight": {"1": 2}}, "class_weight has the key '1'"),
        ({}, {"alpha": -1}, "alpha is -1"),
        ({}, {"l1_ratio": 2}, "l1_ratio is 2"),
        ({}, {"solver": "lbfgs"}, "solver is 'lbfgs'"),
        ({}, {"learning_rate": 0.1}, "learning_rate does nothing"),
        ({}, {"solver": "gd", "batch_size": 8}, "batch_size does nothing"),
        ({}, {"solver": "gd", "learning_rate": 1e30}, "learning_rate is so large"),
        ({}, {"max_iter": 2.5}, "max_iter is 2.5"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_model_whole(arguments, options, message):
    model = fit().set_params(**options)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": y} | arguments)
    assert pickle.dumps(model) == before


def test_bad_input_to_predict_is_refused():
    with pytest.raises(NotFittedError):
        jg.LogisticRegression().predict(X)
    with pytest.raises(ValueError, match=r"column 1 \(row 5\)"):
        fit().predict(changed(X, (5, 1), np.nan))
    with pytest.raises(ValueError, match="X has 2 features"):
        fit().predict(X[:, :2])


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_table_is_not_copied_and_a_similar_one_compiles_nothing(order, caplog, tmp_path):
    big, labels = tables.dense(250_000, 60, "independent")
    fit(np.array(big[:230_001], order=order), labels[:230_001])
    np.save(tmp_path / "X.npy", np.asarray(big, order=order))
    big = np.load(tmp_path / "X.npy", mmap_mode="r")
    tracemalloc.start()
    with jax.log_compiles():
        fit(big[3:], labels[3:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "Compiling" not in caplog.text
    assert peak < big.nbytes / 4 or jax.default_backend() != "cpu"


def test_cross_validation_scores_equal_separate_fits():
    folds, alphas = KFold(3), [1000, 10, 0.1]
    model = jg.LogisticRegressionCV(alphas[::-1], cv=folds).fit(X, y)
    for scores, (train, test) in zip(model.scores_, folds.split(X), strict=True):
        for score, alpha in zip(scores, alphas, strict=True):
            logs = fit(X[train], y[train], alpha=alpha).predict_log_proba(X[test])
            assert score == pytest.approx(logs[np.arange(len(test)), y[test]].mean(), rel=1e-5)
    assert model.alpha_ == alphas[model.scores_.mean(axis=0).argmax()]
    assert_same_fit(model, fit(alpha=model.alpha_))


def test_folds_may_be_masks_but_must_train_on_every_class():
    mask = np.arange(400) < 300
    folds = [(mask, ~mask), (np.arange(300), np.arange(300, 400))]
    scores = jg.LogisticRegressionCV([1, 10], cv=folds).fit(X, y).scores_
    np.testing.assert_array_equal(scores[0], scores[1])
    with (
        pytest.warns(UserWarning, match="label 2 only in row 399"),
        pytest.raises(ValueError, match=r"no training row.*class number 2"),
    ):
        jg.LogisticRegressionCV([1, 10], cv=folds).fit(X, changed(y, 399, 2))


def test_without_an_intercept_no_level_is_a_baseline():
    renamed = FRAME.replace({"Ayr": "York"})
    p, q = (fit(F, alpha=0, fit_intercept=False).predict_proba(F) for F in (FRAME, renamed))
    np.testing.assert_allclose(p, q, atol=1e-6)


def test_importing_loads_no_heavy_library_and_starts_no_back_end():
    script = (
        "import sys, jaxgrad, jax._src.xla_bridge as bridge;"
        "print(bridge.backends_are_initialized(),"
        " [name for name in ('sklearn', 'scipy', 'optax', 'matplotlib') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False []"
