"""Write the pickles of this folder, and the answers that their objects gave.

It is run on the release that it pins, 0.1.0 (commit 5fa6a3c), and on no later code. With a checkout
of that commit in RELEASE, from the root of this repository:

    PYTHONPATH=RELEASE:. python tests/stored/format_1/write.py
"""

import pathlib
import pickle
import subprocess
import warnings

import numpy as np

import jaxgrad as jg
from tests.stored.format_1 import cases

FOLDER = pathlib.Path(__file__).parent
COMMIT = "5fa6a3c"


def read(thing, *names):
    return {name: getattr(thing, name) for name in names}


def of_classifier(model, rows):
    answers = read(model, "coef_", "intercept_", "classes_", "n_iter_", "converged_")
    answers |= read(model, "log_likelihoods_", "n_features_in_")
    if isinstance(model, jg.LogisticRegressionCV):
        answers |= read(model, "alpha_", "alphas_", "scores_")
    for method in "predict", "predict_proba", "decision_function":
        answers[method] = getattr(model, method)(rows)
    return answers | {"coef_names_": model.coef_names_.astype(str), "repr": repr(model)}


def of_summary(summary):
    return read(summary, "names", "coef", "std_err", "z", "p_value", "ci") | {"repr": repr(summary)}


def logistic():
    for name, (model, X, y, new) in cases.CLASSIFIERS.items():
        yield f"logistic_{name}", model.fit(X, y), of_classifier(model, new)
        if name in cases.UNPENALISED:
            summary = model.summary(X, y)
            yield f"summary_{name}", summary, of_summary(summary)
    half, whole = (
        cases.feed(jg.LogisticRegression(batch_size=8, random_state=0), range(0, stop, 30))
        for stop in (60, 120)
    )
    ends = {"final_coef": whole.coef_, "final_intercept": whole.intercept_}
    yield "logistic_partial_fit", half, of_classifier(half, cases.NEW_X) | ends


def modes():
    for name, (options, rows) in cases.CLUSTERERS.items():
        model = jg.ModeShift(k=7, **options).fit(rows[:40])
        answers = read(model, "labels_", "n_clusters_", "total_shift_", "k_")
        answers["cluster_centers_"] = cases.plain(model.cluster_centers_)
        answers["transform"] = cases.plain(model.transform(rows[40:]))
        yield f"modes_{name}", model, answers | {"predict": model.predict(rows[40:])}
    shift = jg.mode_shift(cases.POINTS[40:], cases.POINTS[:40], k=7, trace=True)
    yield "shift", shift, shift._asdict() | {"repr": repr(shift)}


def of_result(result):
    answers = read(result, "value", "steps", "evaluations", "status", "message")
    trees = read(result, "x", "grad", "aux", "covariance", "trace")
    if result.covariance is not None:
        trees["std_err"] = result.std_err
    answers |= {name: cases.flat(tree) for name, tree in trees.items()}
    return answers | {"repr": repr(result)}


def results():
    for name, run in cases.RUNS.items():
        with warnings.catch_warnings(action="ignore", category=jg.ConvergenceWarning):
            half = run.solve(**run.half)
        for stage, result in ("half", half), ("ended", run.solve()):
            yield f"result_{name}_{stage}", result, of_result(result)


def as_record(answers):
    arrays = {name: np.asarray(value) for name, value in answers.items()}
    fields = [(name, array.dtype, array.shape) for name, array in arrays.items()]
    return np.array(tuple(arrays.values()), fields)


def main():
    source = pathlib.Path(jg.__file__).parent
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=7", "--exclude=*"]
    if (found := subprocess.check_output(describe, cwd=source, text=True).strip()) != COMMIT:
        raise SystemExit(f"jaxgrad is at {found}. Put a checkout of {COMMIT} first on PYTHONPATH.")
    warnings.simplefilter("error")
    records = {}
    for job in logistic, modes, results:
        for name, thing, answers in job():
            (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(thing, protocol=5))
            records[name] = as_record(answers)
    np.savez_compressed(FOLDER / "answers.npz", allow_pickle=False, **records)


if __name__ == "__main__":
    main()
