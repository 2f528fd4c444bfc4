"""`LogisticRegression`: checks its options and hands the data to a solver."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxgrad.data import distributed
from jaxgrad.data.blocks import Matrix
from jaxgrad.data.distributed import in_float64
from jaxgrad.data.encoding import Encoding
from jaxgrad.data.sources import Source
from jaxgrad.data.stream import BatchReader
from jaxgrad.data.validation import (
    check_choice,
    check_count,
    check_number,
    counting_dropped,
    refuse_masked,
)
from jaxgrad.logistic import inputs, labels, sandwich
from jaxgrad.logistic.classifier import Classifier, Training
from jaxgrad.logistic.inference import Summary
from jaxgrad.logistic.solvers import degenerate, firth, gd, sgd
from jaxgrad.logistic.solvers.auto import MAX_STEPS, blas_for, refuse_too_many
from jaxgrad.logistic.solvers.outcome import OnProgress, Outcome, reporter
from jaxgrad.logistic.wald import Request, summarise
from jaxgrad.reporting import warn

_DEFAULT_STEPS = {"auto": MAX_STEPS, "gd": 1000, "sgd": 10}


class FitOptions(NamedTuple):
    solver: str
    alpha: float
    l1_ratio: float
    tol: float | None
    max_steps: int
    rate: float | None
    batch_size: int | None
    firth: bool
    baseline: bool  # Whether the intercept stands for the first level of each text column.


class LogisticRegression(Classifier):
    """Logistic regression, for two classes or more, that reaches the optimum on raw columns.

    It minimises the summed weighted log-loss plus
    `alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) / 2 * |w|^2)`. The intercept is not penalised.

    Args:
        alpha: The penalty's strength; scikit-learn's `1 / C`.
        l1_ratio: 0 for a ridge, 1 for a lasso, or anything between.
        fit_intercept: Whether the model has one.
        class_weight: "balanced", or a dict from labels to weights.
        solver: "auto" stops on a proof that it has the optimum. "gd" is textbook gradient ascent
            from zero, and "sgd" takes minibatch steps in standardised coordinates.
        learning_rate: For "gd" and "sgd", which otherwise choose their own.
        batch_size: For "sgd", which otherwise chooses its own.
        max_iter: The most steps (10,000 for "auto", 1,000 for "gd"), or epochs (10 for "sgd").
        tol: For "auto", the share of the objective by which it may miss the optimum. For the
            others, stop when no entry of the mean gradient is this large.
        warm_start: Start from the last fit, if that had the same columns and classes.
        random_state: Seeds the shuffle of "sgd".
        progress: Show a progress bar.
        offset: The name or index of a column of `X` whose coefficient is fixed at 1. Two classes.
        firth: Firth's bias reduction, which stays finite under separation. Two classes, `alpha=0`.

    Attributes:
        coef_, intercept_: In float64, with one row for two classes, or one for each of more.
        classes_, coef_names_: The labels in order, and the names of the columns of `coef_`.
        converged_: Whether the optimum is proved, or `tol` is met.
        n_iter_: The steps or epochs taken.
        log_likelihoods_: The mean, without the penalty, at the start and after each of those.
    """

    firth: bool = False
    _alpha: float
    _firth: bool = False
    _history: sgd.SgdHistory

    def __init__(
        self,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = "auto",
        learning_rate: float | None = None,
        batch_size: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        warm_start: bool = False,
        random_state: Any = None,
        progress: bool = False,
        offset: str | int | None = None,
        firth: bool = False,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.solver = solver
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.random_state = random_state
        self.progress = progress
        self.offset = offset
        self.firth = firth

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to `X`: a NumPy or JAX array, a memory map, a sparse matrix or a data frame."""
        with inputs.opening("fit", X, y, sample_weight):
            options = self._check_options(self.solver)
            empty = inputs.empty_rows(X, y)
            empty, X, y, sample_weight = inputs.without_rows(empty, X, y, sample_weight)
        with in_float64(), counting_dropped(empty):
            matrix, encoding = inputs.learn_matrix(X, sample_weight, baseline=options.baseline)
            return self._fit(options, matrix, encoding, y, sample_weight)

    def fit_batches(self, make_batches: Callable[[], Iterable[Any]]) -> Self:
        """Fit to more rows than memory holds, with the result that `fit` would give.

        `make_batches()` is called for each pass, and returns an iterator over the same batches in
        the same order. Each is `(X, y)` or `(X, y, sample_weight)`, with any `X` that `fit` takes.
        """
        with distributed.opening("fit_batches"):
            options, stream = self._check_options(self.solver), BatchReader(make_batches)
        source, encoding, y, weights, empty = inputs.read_batches(
            stream, baseline=options.baseline, at_random=options.solver == "sgd"
        )
        with in_float64(), counting_dropped(empty):
            return self._fit(options, source, encoding, y, weights)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Make one epoch of "sgd" over these rows, going on from the model so far.

        The first call needs `classes`, every label that any call will bring. Rows that all have
        a weight of zero move no coefficient.
        """
        options = self._check_options("sgd")._replace(max_steps=1, tol=None)
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"class_weight is {self.class_weight!r}, but partial_fit cannot see all the "
                "labels. Pass a dict from labels to weights."
            )
        refuse_masked("classes", classes)
        fitted = self.__sklearn_is_fitted__()
        if classes is None and not fitted:
            raise ValueError(
                "classes must be passed on the first call to partial_fit: every label."
            )
        if (
            classes is not None
            and fitted
            and not labels.are_classes(np.unique(classes), self.classes_)
        ):
            raise ValueError(
                f"classes is {classes!r}, but the model has {self.classes_!r}. "
                "Pass the same classes every time, or start a new model."
            )
        if len(empty := inputs.empty_rows(X, y)) and fitted and len(empty) == np.shape(X)[0]:
            return self
        empty, X, y, sample_weight = inputs.without_rows(empty, X, y, sample_weight)
        with in_float64(), counting_dropped(empty):
            if fitted:
                matrix, encoding, classes = self._known_matrix(X), self._coding, self.classes_
            else:
                matrix, encoding = inputs.learn_matrix(X, sample_weight, baseline=options.baseline)
            training = self._read(matrix, encoding, y, sample_weight, classes, solver="sgd")
            x = training.problem.centred(self.coef_, self.intercept_) if fitted else None
            outcome, history = self._sgd(training, options, x, self._history if fitted else {})
        self._keep(training, outcome, options, history)
        return self

    def summary(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        cov_type: str = "nonrobust",
        groups: Any = None,
        level: float = 0.95,
    ) -> Summary:
        """Return the coefficients with their standard errors, given the rows that were fitted.

        Args:
            X, y, sample_weight: As in the fit, or in place of all three a function that makes
                batches. Weights count as numbers of rows.
            cov_type: "nonrobust", the sandwich "HC0" or "HC1", or "cluster".
            groups: For "cluster", a label for each row. Rows of one group may be dependent.
            level: That of the confidence intervals.
        """
        with inputs.opening("summary", X, y, sample_weight):
            level = self._check_summary(cov_type, groups, level)
            stream = BatchReader(X) if inputs.is_stream(X, y) else None
            if stream and not (y is None and sample_weight is None):
                raise ValueError(
                    "X makes batches, which bring their own y and sample_weight. "
                    "Leave those two out."
                )
            empty = inputs.empty_rows(X, y)
            empty, X, y, sample_weight = inputs.without_rows(empty, X, y, sample_weight)
        if stream:
            X, _, y, sample_weight, empty = inputs.read_batches(
                stream, baseline=False, encoding=self._coding
            )
        with in_float64(), counting_dropped(empty):
            matrix = distributed.agreed(lambda: self._known_matrix(X))
            problem, classes, *_ = self._read(
                matrix, self._coding, y, sample_weight, like=self.classes_
            )
            source = problem.source
            if source.shares.is_joint:
                distributed.refuse_differences({"cov_type": cov_type})
            if not np.array_equal(classes, self.classes_):
                raise ValueError(
                    f"y has the classes {classes.tolist()}, but the model has "
                    f"{self.classes_.tolist()}. Pass the rows and weights that were fitted."
                )
            refuse_too_many(problem)
            if groups is not None:
                groups = source.shares.agreed(
                    lambda: inputs.own_groups(groups, matrix, source, empty)
                )
                groups = sandwich.number_groups(groups, source)
            request = Request(cov_type, groups, level, self._firth)
            coefs = np.column_stack([self.coef_, self.intercept_])
            with inputs.refusing_not_finite(source, self._coding), blas_for(problem):
                table, notes = summarise(problem, coefs, self._coding, self.classes_, request)
        for note in notes:
            warn(note)
        return table

    def _check_summary(self, cov_type: str, groups: object, level: float) -> float:
        """Refuse a fit or options that would give no honest table. Return `level`."""
        check_is_fitted(self)
        if self.class_weight is not None:
            raise ValueError(
                "class_weight counts rows that were never seen, so the p-values would not be "
                "honest. Fit without it for a summary."
            )
        if self._alpha:
            raise ValueError(
                f"alpha was {self._alpha:g}, and a penalised fit has no honest p-values. "
                "Fit with alpha=0 for a summary."
            )
        check_choice("cov_type", cov_type, sandwich.COV_TYPES)
        if cov_type == "cluster" and groups is None:
            raise ValueError("cov_type='cluster' needs groups. Pass a label for each row.")
        if cov_type != "cluster" and groups is not None:
            raise ValueError(f"groups does nothing for cov_type={cov_type!r}. Use 'cluster'.")
        if self._firth and cov_type != "nonrobust":
            raise ValueError(
                f"cov_type is {cov_type!r}, but the fit has firth=True, and a sandwich is far too "
                "small where rows are nearly separated. Leave out one or the other."
            )
        if (share := check_number("level", level, positive=True)) >= 1:
            raise ValueError(f"level is {level!r}. Pass a number between 0 and 1, such as 0.95.")
        return share

    def _fit(
        self,
        options: FitOptions,
        matrix: Matrix | Source,
        encoding: Encoding | None,
        y: Any,
        sample_weight: Any,
    ) -> Self:
        training = self._read(matrix, encoding, y, sample_weight, solver=options.solver)
        unit = "epoch" if options.solver == "sgd" else "step"
        with (
            reporter(self.progress, unit, training.problem.total_weight) as report,
            inputs.refusing_not_finite(training.problem.source, encoding),
        ):
            outcome, history = self._solve(training, options, report)
        self._keep(training, outcome, options, history)
        return self

    def _keep(
        self, training: Training, outcome: Outcome, options: FitOptions, history: sgd.SgdHistory
    ) -> None:
        # Finishing its epochs is all that "sgd" was asked to do, unless it was given a tolerance.
        quiet = options.solver == "sgd" and not options.tol
        more: dict[str, Any] = {
            "_history": history,
            "_alpha": options.alpha,
            "_firth": options.firth,
        }
        self._store(training, outcome, quiet=quiet, **more)

    def _check_options(self, solver: str) -> FitOptions:
        check_choice("solver", self.solver, _DEFAULT_STEPS)
        l1_ratio, tol, max_steps = self._check_shared_options()
        rate, batch_size = self.learning_rate, self.batch_size
        if rate is not None and solver == "auto":
            raise ValueError(
                "learning_rate does nothing for solver='auto'. Use 'gd' or 'sgd' with it."
            )
        if batch_size is not None and solver != "sgd":
            raise ValueError(f"batch_size does nothing for solver={solver!r}. Use 'sgd' with it.")
        if solver == "sgd" and distributed.are_joined():
            raise ValueError(
                "solver='sgd' and partial_fit take their steps one after another, on one process. "
                "Use solver='auto' on several, or fit apart under `with jaxgrad.one_process():`."
            )
        alpha = check_number("alpha", self.alpha)
        if self.firth and alpha:
            raise ValueError(
                f"firth=True is a penalty of its own, but alpha is {alpha:g}. Pass alpha=0 with it."
            )
        if self.firth and solver != "auto":
            raise ValueError(
                "firth=True needs all the rows at every step. Use fit or fit_batches, with "
                "solver='auto'."
            )
        return FitOptions(
            solver,
            alpha,
            l1_ratio,
            tol,
            _DEFAULT_STEPS[solver] if max_steps is None else max_steps,
            None if rate is None else check_number("learning_rate", rate, positive=True),
            None if batch_size is None else check_count("batch_size", batch_size),
            bool(self.firth),
            bool(self.alpha == 0 and self.fit_intercept),
        )

    def _solve(
        self, training: Training, options: FitOptions, report: OnProgress
    ) -> tuple[Outcome, sgd.SgdHistory]:
        problem, x = training.problem, self._warm_start(training)
        alpha, l1_ratio, limits = options.alpha, options.l1_ratio, (options.tol, options.max_steps)
        history = sgd.history_of_fit(problem)
        if options.solver == "auto":
            if alpha:
                (outcome,) = degenerate.fit_penalised(
                    problem, [alpha], l1_ratio, x, *limits, report
                )
                return outcome, history
            refuse_too_many(problem)
            with blas_for(problem):
                if options.firth:
                    return firth.fit(problem, *limits, report), history
                return degenerate.fit_unpenalised(problem, x, *limits, report), history
        if options.solver == "sgd":
            outcome, history = self._sgd(training, options, x, {}, report)
        else:
            penalty = problem.penalty(alpha, l1_ratio)
            outcome = gd.descend(problem, penalty, x, options.rate, *limits, report)
        return outcome if alpha else degenerate.confirmed(problem, outcome, options.tol), history

    def _sgd(
        self,
        training: Training,
        options: FitOptions,
        x: np.ndarray | None,
        history: sgd.SgdHistory,
        report: OnProgress = None,
    ) -> tuple[Outcome, sgd.SgdHistory]:
        seed = int(check_random_state(self.random_state).randint(2**31))
        own = sgd.SgdOptions(options.rate, options.batch_size, seed, options.max_steps, options.tol)
        penalty = training.problem.penalty(options.alpha, options.l1_ratio)
        return sgd.descend(training.problem, penalty, x, history, own, report)

    def _warm_start(self, training: Training) -> np.ndarray | None:
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return None
        problem, classes, encoding, _ = training
        same = (
            self.coef_.shape[1] == problem.source.width
            and np.array_equal(classes, self.classes_)
            and encoding == self._coding
        )
        return problem.centred(self.coef_, self.intercept_) if same else None
