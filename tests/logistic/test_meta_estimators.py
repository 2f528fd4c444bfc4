"""The models inside scikit-learn's selectors, and under its metadata routing."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.feature_selection import RFE, RFECV, SelectFromModel
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 3))
y = X @ [4, 1, -1] + rng.logistic(size=400) > 0
GROUPS, WEIGHTS = np.arange(400) % 5, rng.random(400)
FRAME = pd.DataFrame({"town": np.where(X[:, 0] > 0, "Ayr", "Bath"), "a": X[:, 1], "b": X[:, 2]})


def tuner(cv=2, **options):
    return jg.LogisticRegressionCV([0.1, 1], cv=cv, **options)


def test_a_tuned_lasso_selects_every_column_that_it_uses_even_if_stored_without_l1_ratio_():
    selector = SelectFromModel(tuner(l1_ratio=1)).fit(X, y)
    assert selector.get_support().all()
    del selector.estimator_.l1_ratio_
    assert pickle.loads(pickle.dumps(selector)).get_support().all()
    assert not hasattr(pickle.loads(pickle.dumps(tuner())), "l1_ratio_")


@pytest.mark.parametrize("selector", [SelectFromModel, RFE, RFECV])
def test_a_selector_refuses_a_column_with_several_coefficients(selector):
    # Before 1.10, scikit-learn's RFE refuses the text itself.
    with pytest.raises(ValueError, match=r"column 'town'.*One-hot|could not convert string"):
        selector(jg.LogisticRegression()).fit(FRAME, y).get_support()


def test_a_selector_needs_one_coefficient_for_each_column_and_not_just_as_many():
    frame = FRAME.assign(town=np.array(["x", "y", "z"])[GROUPS % 3], a="same")
    selector = SelectFromModel(jg.LogisticRegression(alpha=0)).fit(frame, y)
    assert selector.estimator_.coef_.shape[1] == frame.shape[1]
    with pytest.raises(ValueError, match="column 'town'"):
        selector.get_support()
    assert selector.fit(FRAME, y).get_feature_names_out().tolist() == ["town"]


def test_integer_labels_are_positions_and_not_names():
    frame = pd.DataFrame(X)
    assert SelectFromModel(jg.LogisticRegression()).fit(frame, y).transform(frame).shape == (400, 1)
    model = jg.LogisticRegression().fit_batches([(frame, y)])
    assert not hasattr(model, "feature_names_in_")
    assert (model.predict(frame.set_axis([5, 6, 7], axis=1)) == model.predict(X)).all()
    with pytest.warns(UserWarning, match="fitted without feature names"):
        model.predict(frame.add_prefix("x"))
    with pytest.warns(UserWarning, match="not have valid feature names"):
        jg.LogisticRegression().fit(frame.add_prefix("x"), y).predict(frame)
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[[1, 0, 2]])
    with pytest.raises(ValueError, match="X has 2 features"):
        model.predict(frame[[0, 1]])


@pytest.mark.parametrize("alias", ["groups", "site"])
def test_routed_groups_reach_the_splitter_and_requested_weights_the_fit(alias):
    direct = tuner(GroupKFold(2)).fit(X, y, WEIGHTS, GROUPS)
    with sklearn.config_context(enable_metadata_routing=True):
        model = tuner(GroupKFold(2).set_split_request(groups=alias))
        pipeline = make_pipeline(model.set_fit_request(sample_weight=True))
        pipeline.fit(X, y, sample_weight=WEIGHTS, **{alias: GROUPS})
    np.testing.assert_array_equal(model.scores_, direct.scores_)


@pytest.mark.parametrize("inner", [2, GroupKFold(2)])
def test_groups_are_routed_to_only_the_splitters_that_want_them(inner):
    with sklearn.config_context(enable_metadata_routing=True):
        found = cross_validate(tuner(inner), X, y, cv=GroupKFold(2), params={"groups": GROUPS})
    assert found["test_score"].min() > 0.8
