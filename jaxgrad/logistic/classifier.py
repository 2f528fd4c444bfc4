"""What the logistic estimators share: reading the data to fit, storing a fit, and predicting."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_is_fitted

from jaxgrad.data import distributed
from jaxgrad.data.blocks import Matrix, Vector
from jaxgrad.data.encoding import Encoding
from jaxgrad.data.one_hot import spread_columns
from jaxgrad.data.sources import Source
from jaxgrad.data.validation import check_count, check_number, on_host_if_cpu, refuse_masked, tidied
from jaxgrad.logistic import inputs, labels, prediction
from jaxgrad.logistic.problem import LogisticProblem, check_memory, prepare
from jaxgrad.logistic.solvers.degenerate import nearly_collinear
from jaxgrad.logistic.solvers.outcome import Outcome
from jaxgrad.optimize.status import Status
from jaxgrad.reporting import warn_unconverged

_ADVICE = {
    Status.MAX_STEPS: "It used up max_iter. Raise that; only the default solver needs few steps.",
    Status.STALLED: (
        "Rounding hides any further gain, so columns are nearly collinear or hold extreme values. "
        "Raise alpha, or drop or rescale those columns."
    ),
}
_SEPARATION_ADVICE = (
    "There is separation: the columns predict some rows perfectly, so at alpha=0 there are no "
    "finite coefficients. Use alpha > 0, or for two classes firth=True, or drop the columns that "
    "summary(X, y) names."
)
# Processes that fit one model together must agree on these.
_SHARED_OPTIONS = (
    "alpha",
    "alphas",
    "l1_ratio",
    "fit_intercept",
    "class_weight",
    "solver",
    "learning_rate",
    "max_iter",
    "offset",
    "firth",
    "tol",
)


class Training(NamedTuple):
    """Checked data to fit."""

    problem: LogisticProblem
    classes: np.ndarray
    encoding: Encoding | None
    offset: int | None  # Its column in the matrix.


class Classifier(ClassifierMixin, BaseEstimator):
    """A fitted linear model of the log-odds. It holds only NumPy arrays and plain values."""

    l1_ratio: float
    fit_intercept: bool
    class_weight: Any
    max_iter: int | None
    tol: float | None
    _coding: Encoding | None
    # A model stored by 0.1.0 lacks the attributes that have a default here, or in a subclass.
    offset: str | int | None = None
    _offset: int | None = None  # Its column in `coef_`.

    @property
    def coef_(self) -> np.ndarray:
        """The coefficients, with a column for each of `coef_names_`."""
        if "coef_" not in self.__dict__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'coef_'")
        # scikit-learn's selectors take coefficient j for column j of X. They check no length and
        # offer no hook, so only the reader's name can keep them from picking the wrong columns.
        if sys._getframe(1).f_code.co_name == "_get_feature_importances":
            _refuse_selection(self.__dict__.get("_coding"), self._offset)
        return self.__dict__["coef_"]

    @coef_.setter
    def coef_(self, value: np.ndarray) -> None:
        self.__dict__["coef_"] = value

    @coef_.deleter
    def coef_(self) -> None:
        del self.__dict__["coef_"]

    def decision_function(self, X: Any) -> Any:
        """Return the log-odds of the second class, or with more classes a margin for each."""
        return self._predict(X, prediction.scores)

    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each of `classes_`, shaped (rows, classes)."""
        return self._predict(X, lambda margins: prediction.probabilities(margins, False))

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithms of those, which stay finite where a probability rounds to 0."""
        return self._predict(X, lambda margins: prediction.probabilities(margins, True))

    def predict(self, X: Any, threshold: float | None = None) -> Any:
        """Return the likeliest label, or the second of two wherever it is `threshold` likely."""
        if threshold is not None:
            check_is_fitted(self)
            threshold = _check_share("threshold", threshold)
            if len(self.classes_) > 2:
                raise ValueError(
                    f"threshold needs two classes, but the model has {len(self.classes_)}. "
                    "Leave it out, or compare a column of predict_proba yourself."
                )
        numbers = self._predict(X, lambda margins: prediction.choices(margins, threshold))
        return prediction.labels_of(self.classes_, numbers)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy."""
        check_is_fitted(self)
        refuse_masked("y", y)
        refuse_masked("sample_weight", sample_weight)
        return super().score(X, labels.spelled_as(y, self.classes_), sample_weight)

    def __sklearn_is_fitted__(self) -> bool:
        return "coef_" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _predict(self, X: Any, from_margins: Callable[[Vector], Vector]) -> Any:
        matrix = self._known_matrix(X)
        with prediction.arithmetic(matrix):
            margins = prediction.margins(matrix, self.coef_, self.intercept_, self._sizes)
            answer = from_margins(margins)
            if not prediction.all_finite(margins):
                inputs.refuse_not_finite(matrix, self._coding)
        return answer

    def _known_matrix(self, X: Any) -> Matrix:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return inputs.known_matrix(X, self._coding, self.coef_.shape[1], type(self).__name__)

    def _check_shared_options(self) -> tuple[float, float | None, int | None]:
        """Return `l1_ratio`, `tol` and `max_iter`."""
        for name in ("fit_intercept", "warm_start", "progress", "firth"):
            if not isinstance(value := getattr(self, name, False), bool | np.bool_):
                raise TypeError(f"{name} is {value!r}. Pass True or False.")
        return (
            _check_share("l1_ratio", self.l1_ratio),
            None if self.tol is None else check_number("tol", self.tol),
            None if self.max_iter is None else check_count("max_iter", self.max_iter, least=0),
        )

    def _read(
        self,
        matrix: Matrix | Source,
        encoding: Encoding | None,
        y: Any,
        sample_weight: Any,
        known: Any = None,
        *,
        like: np.ndarray | None = None,
        solver: str = "auto",
        kept_fits: int = 0,
    ) -> Training:
        """Check the labels and weights, and lay out the rows. `known` classes are all kept.

        Labels are spelled as the classes `like` are, if they are those classes.
        """
        labels.warn_if_column(y, DataConversionWarning)
        setting = {name: getattr(self, name, None) for name in _SHARED_OPTIONS}
        if getattr(self, "warm_start", False):
            setting["the fit that warm_start goes on from"] = getattr(self, "coef_", None)
        if like is not None:
            setting["the fit to summarise"] = self.coef_, self.intercept_
        matrix = tidied(on_host_if_cpu(matrix))
        source, y, sample_weight = inputs.make_source(matrix, y, sample_weight, setting)
        shares = source.shares
        classes, numbers, declared = labels.number_labels(y, source.count, known, like)
        weights = labels.weigh(classes, numbers, sample_weight, self.class_weight, shares)
        classes, numbers = labels.present_classes(
            classes, numbers, weights if known is None else None, shares
        )
        if not declared:
            labels.warn_of_strays(classes, numbers, weights, shares)
        if not isinstance(source.whole, jax.Array):
            numbers = np.asarray(numbers)
        distributed.agreed(lambda: check_memory(source.width, len(classes), solver, kept_fits))
        offset = self._offset if like is not None else self._find_offset(source, encoding, classes)
        problem = prepare(
            source.with_targets(numbers, weights),
            len(classes),
            intercept=self.fit_intercept,
            centre=solver != "gd",
            offset=offset,
        )
        return Training(problem, classes, encoding, offset)

    def _find_offset(
        self, source: Source, encoding: Encoding | None, classes: np.ndarray
    ) -> int | None:
        """Return the offset's column, and refuse the options that need two classes."""
        offset = inputs.offset_column(self.offset, encoding, source.width)
        if len(classes) > 2 and (offset is not None or getattr(self, "firth", False)):
            raise ValueError(
                f"{'firth=True' if offset is None else 'offset'} needs two classes, but y has "
                f"{len(classes)}. Leave it out, or fit one class against the rest."
            )
        return offset

    def _store(
        self, training: Training, outcome: Outcome, *, quiet: bool = False, **more: Any
    ) -> None:
        """Replace the fit in one step, once nothing more can go wrong."""
        (problem, classes, encoding, offset), status = training, outcome.status
        names = inputs.coefficient_names(encoding, problem.source.width)
        if status is Status.NOT_FINITE:
            inputs.refuse_not_finite(problem.source, encoding)
        if status is Status.DIVERGED and not outcome.separated:
            raise ValueError("learning_rate is so large that the fit overflowed. Lower it.")
        if status is not Status.CONVERGED and not quiet:
            advice = _SEPARATION_ADVICE if outcome.separated else _ADVICE[status]
            if status is Status.STALLED and len(columns := nearly_collinear(problem)):
                advice = (
                    f"The columns {[names[j] for j in columns]} are nearly collinear, and rounding "
                    "hides their difference. Replace one of them by that difference."
                )
            warn_unconverged(f"The fit did not reach the optimum. {advice}")
        coef, intercept = problem.uncentred(outcome.x)
        fitted = {
            "coef_": coef,
            "intercept_": intercept,
            "classes_": classes,
            "coef_names_": np.array(names, object),
            "n_features_in_": coef.shape[1] if encoding is None else len(encoding["labels"]),
            "n_iter_": len(outcome.losses) - 1,
            "converged_": status is Status.CONVERGED,
            "log_likelihoods_": -outcome.losses / (problem.total_weight or 1),
            "_coding": encoding,
            "_offset": offset,
            "_sizes": np.abs(problem.probe).mean(axis=0, dtype=np.float64),
        }
        self.__dict__.pop("feature_names_in_", None)
        if encoding is not None and "unnamed" not in encoding:
            fitted["feature_names_in_"] = np.array(encoding["labels"], object)
        self.__dict__.update(fitted, **more)


def _refuse_selection(encoding: Encoding | None, offset: int | None) -> None:
    if offset is not None:
        raise ValueError(
            "offset is a column of X, which a feature selector would drop or renumber. Select "
            "without it, or fit with l1_ratio=1 and keep the columns whose coef_ is not 0."
        )
    if encoding and (spread := spread_columns(encoding)):
        raise ValueError(
            f"X has text or categories in column {spread[0]!r}, so coef_ has an entry for each "
            "level, but a feature selector needs one for each column. One-hot code X before the "
            "selector, as with pandas.get_dummies or OneHotEncoder."
        )


def _check_share(name: str, value: Any) -> float:
    if (share := check_number(name, value)) > 1:
        raise ValueError(f"{name} is {value!r}. Pass a number from 0 to 1.")
    return share
