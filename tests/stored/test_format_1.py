"""What release 0.1.0 pickled still opens, answers as it did, and goes on from where it stopped."""

import pathlib
import pickle

import numpy as np
import pytest

import jaxgrad as jg
from tests.stored.format_1 import cases

pytestmark = [
    pytest.mark.usefixtures("quick_compiler"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]

FOLDER = pathlib.Path(__file__).parent / "format_1"
SEARCHED = [name for name, run in cases.RUNS.items() if run.optimum is not None]
PRESCRIBED = [name for name, run in cases.RUNS.items() if run.optimum is None]
stages = pytest.mark.parametrize("stage", ["half", "ended"])


def stored(name):
    """Return an object that 0.1.0 pickled, and a record of the answers that it gave there."""
    with np.load(FOLDER / "answers.npz") as answers:
        return pickle.loads((FOLDER / f"{name}.pickle").read_bytes()), answers[name]


def assert_same(found, expected, rtol=1e-12):
    assert np.shape(found) == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=rtol, atol=rtol)
    else:
        np.testing.assert_array_equal(found, expected)


def assert_attributes(thing, answers, names, rtol=1e-12):
    for name in names:
        assert_same(getattr(thing, name), answers[name], rtol)


def assert_prints(thing, answers):
    """Every line that was printed still is. There may be new ones."""
    old = str(answers["repr"]).splitlines()
    assert [line for line in repr(thing).splitlines() if line in old] == old


def assert_classifies(model, answers, rows):
    for method in "predict", "predict_proba", "decision_function":
        assert_same(getattr(model, method)(rows), answers[method])
    fitted = [name for name in answers.dtype.names if name.endswith("_")]
    assert_attributes(model, answers, fitted)
    assert_prints(model, answers)


@pytest.mark.parametrize("name", cases.CLASSIFIERS)
def test_a_classifier_predicts_as_it_did_and_has_every_option(name):
    model, answers = stored(f"logistic_{name}")
    case = cases.CLASSIFIERS[name]
    assert type(model) is type(case.model)
    assert model.get_params() == case.model.get_params()
    assert_classifies(model, answers, case.new)
    assert_classifies(pickle.loads(pickle.dumps(model)), answers, case.new)


def test_a_frames_coding_knows_levels_by_name_and_not_by_their_order():
    model, answers = stored("logistic_frame_with_baseline")
    rows = cases.CLASSIFIERS["frame_with_baseline"].new
    assert rows["town"].isna().any()
    assert_same(model.predict_proba(rows.astype({"dose": str})), answers["predict_proba"])
    assert_same(model.predict_proba(rows[5:6]), answers["predict_proba"][5:6])
    with pytest.raises(ValueError, match="town"):
        model.predict(rows.drop(columns="town"))


def test_partial_fit_goes_on_to_the_end_of_the_unbroken_run():
    model, answers = stored("logistic_partial_fit")
    assert_classifies(model, answers, cases.NEW_X)
    cases.feed(model, [60, 90])
    assert_same(model.coef_, answers["final_coef"], 1e-9)
    assert_same(model.intercept_, answers["final_intercept"], 1e-9)


@pytest.mark.parametrize("name", cases.UNPENALISED)
def test_a_summary_prints_as_it_did_and_its_model_gives_it_again(name):
    summary, answers = stored(f"summary_{name}")
    case, columns = cases.CLASSIFIERS[name], ["names", "coef", "std_err", "z", "p_value", "ci"]
    assert_attributes(summary, answers, columns)
    assert_prints(summary, answers)
    again = stored(f"logistic_{name}")[0].summary(case.X, case.y)
    assert_attributes(again, answers, columns, 1e-8)


def test_only_what_was_not_stored_needs_a_new_summary_or_fit():
    summary, _ = stored("summary_frame_with_baseline")
    np.testing.assert_array_equal(summary.to_frame()["odds_ratio"], np.exp(summary.coef))
    with pytest.raises(AttributeError, match="summary again"):
        _ = summary.cov
    with pytest.raises(TypeError, match=r"stored by 0\.1\.0 again"):
        jg.plot.path(stored("logistic_cv")[0])


def test_a_penalised_model_still_refuses_a_summary():
    model, _ = stored("logistic_frame")
    with pytest.raises(ValueError, match="alpha"):
        model.summary(cases.FRAME, cases.TWO)


@pytest.mark.parametrize("name", cases.CLUSTERERS)
def test_a_clusterer_predicts_and_transforms_as_it_did(name):
    model, answers = stored(f"modes_{name}")
    options, rows = cases.CLUSTERERS[name]
    assert repr(model) == repr(jg.ModeShift(k=7, **options))
    for each in model, pickle.loads(pickle.dumps(model)):
        assert_attributes(each, answers, ["labels_", "n_clusters_", "total_shift_", "k_"])
        assert_same(cases.plain(each.cluster_centers_), answers["cluster_centers_"])
        assert_same(each.predict(rows[40:]), answers["predict"])
        assert_same(cases.plain(each.transform(rows[40:])), answers["transform"], 1e-9)


def test_a_shift_reads_and_prints_as_it_did():
    shift, answers = stored("shift")
    assert isinstance(shift, jg.Shift)
    assert_attributes(shift, answers, ["points", "total_shift", "steps", "converged", "trace"])
    assert_prints(shift, answers)


@stages
@pytest.mark.parametrize("name", cases.RUNS)
def test_a_result_reads_and_prints_as_it_did(name, stage):
    result, answers = stored(f"result_{name}_{stage}")
    assert isinstance(result, jg.Result)
    assert_attributes(result, answers, ["value", "steps", "evaluations", "status", "message"])
    for tree in {"x", "grad", "aux", "covariance", "trace", "std_err"} & {*answers.dtype.names}:
        assert_same(cases.flat(getattr(result, tree)), answers[tree], 1e-7)
    assert result.converged == (stage == "ended" and "minibatch" not in name)
    assert_prints(result, answers)


def resumed(name, result, **options):
    """Go on from `result`, with another `x0` so that a run that starts again ends elsewhere."""
    return cases.RUNS[name].solve(offset=1, resume=result, **options)


@stages
@pytest.mark.parametrize("name", PRESCRIBED)
def test_prescribed_steps_go_on_to_the_end_of_the_unbroken_run(name, stage):
    result = resumed(name, stored(f"result_{name}_{stage}")[0])
    _, unbroken = stored(f"result_{name}_ended")
    assert_attributes(result, unbroken, ["steps", "status"])
    for tree in "x", "trace":
        assert_same(cases.flat(getattr(result, tree)), unbroken[tree], 1e-5)


@stages
@pytest.mark.parametrize("name", SEARCHED)
def test_a_search_goes_on_to_the_optimum(name, stage):
    run, (before, _) = cases.RUNS[name], stored(f"result_{name}_{stage}")
    result, (_, unbroken) = resumed(name, before), stored(f"result_{name}_ended")
    assert result.converged
    assert result.steps >= before.steps + (stage == "half")
    np.testing.assert_allclose(cases.flat(result.x), run.optimum, atol=1e-8 if run.x64 else 1e-3)
    for tree in "aux", "covariance":
        np.testing.assert_allclose(cases.flat(getattr(result, tree)), unbroken[tree], rtol=1e-2)


@pytest.mark.parametrize("name", SEARCHED)
def test_a_search_goes_on_from_its_own_point_and_step_count(name):
    before, answers = stored(f"result_{name}_half")
    with pytest.warns(jg.ConvergenceWarning, match="steps"):
        result = resumed(name, before, **cases.RUNS[name].half)
    assert result.steps == answers["steps"]
    assert_same(cases.flat(result.x), answers["x"])
