"""`LogisticRegressionCV`: chooses the penalty by cross-validation."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.model_selection import PredefinedSplit, StratifiedKFold, TimeSeriesSplit, check_cv
from sklearn.utils import check_random_state
from sklearn.utils.metadata_routing import get_routing_for_object

from jaxgrad.data import distributed
from jaxgrad.data.arrow import plain_series
from jaxgrad.data.blocks import Matrix, pick
from jaxgrad.data.distributed import Shares, in_float64, refuse_differences
from jaxgrad.data.frames import is_frame, take_rows
from jaxgrad.data.sources import Source
from jaxgrad.data.validation import (
    check_count,
    check_number,
    counting_dropped,
    refuse_masked,
    row_weights,
)
from jaxgrad.logistic import inputs, penalty_path
from jaxgrad.logistic.classifier import Classifier, Training
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.auto import MAX_STEPS
from jaxgrad.logistic.solvers.degenerate import fit_penalised
from jaxgrad.logistic.solvers.outcome import Outcome
from jaxgrad.optimize.status import Status
from jaxgrad.reporting import progress_bar, warn, warn_unconverged

# How many times each of this process's rows is trained on, and tested on.
Fold = tuple[np.ndarray, ...]
Scorer = Callable[..., float]

# Processes compare so many of their first groups, and of their last. Rows that were dealt out or
# cut without regard to the groups show there, and comparing all would grow with the rows.
_COMPARED_GROUPS = 256
# Scores within this share of each other differ only as the fits' tolerance allows.
_LEVEL = 1e-6


class LogisticRegressionCV(Classifier):
    """`LogisticRegression` at the `alpha` with the best held-out score.

    Args:
        alphas: The penalties to try, or how many to spread over a range taken from the data.
        cv: A number of stratified folds (5 by default), a splitter, or (train, test) pairs.
        l1_ratio, fit_intercept, class_weight, max_iter, tol, progress, offset: As for
            `LogisticRegression`.
        scoring: The name of a scikit-learn scorer, or a function `(model, X, y)` for which more is
            better. By default, the mean log-likelihood.

    Attributes:
        alpha_: The penalty chosen. The other attributes are those of a fit to all rows under it.
        alphas_: The penalties tried, largest first.
        coef_path_: The `coef_` of all the rows under each, shaped (alphas, *coef_.shape).
        l1_ratio_: That of the fit, by which `SelectFromModel` knows a lasso.
        scores_: The held-out scores, shaped (folds, alphas).
    """

    scoring: str | Scorer | None = None

    def __init__(
        self,
        alphas: Any = 10,
        cv: Any = None,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        max_iter: int | None = None,
        tol: float | None = None,
        progress: bool = False,
        offset: str | int | None = None,
        scoring: str | Scorer | None = None,
    ) -> None:
        self.alphas = alphas
        self.cv = cv
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.max_iter = max_iter
        self.tol = tol
        self.progress = progress
        self.offset = offset
        self.scoring = scoring

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit a path on each fold, then all the rows. `groups` are for the splitter."""
        with inputs.opening("fit", X, y, sample_weight):
            grid, scorer = _check_alphas(self.alphas), _check_scoring(self.scoring)
            l1_ratio, tol, max_steps = self._check_shared_options()
            groups = plain_series(groups)
            refuse_masked("groups", groups)
            empty, X, y, sample_weight, groups = inputs.without_rows(
                inputs.empty_rows(X, y), X, y, sample_weight, groups
            )
        max_steps = MAX_STEPS if max_steps is None else max_steps
        with in_float64(), counting_dropped(empty):
            matrix, encoding = inputs.learn_matrix(X, baseline=False)
            # A fold's path is held, and again to be scored, beside that of the fold before.
            kept_fits = 3 * (grid if isinstance(grid, int) else len(grid))
            training = self._read(matrix, encoding, y, sample_weight, kept_fits=kept_fits)
            problem, scores, statuses = training.problem, [], []
            if scorer and problem.source.shares.is_joint:
                raise ValueError(
                    "scoring needs all of a fold's rows, but they lie on several processes. Leave "
                    "it out, for the log-likelihood."
                )
            # A scorer of the user's own may read the frame's columns by name.
            table = X if callable(self.scoring) and is_frame(X) else matrix
            count, folds = _folds(self.cv, problem, groups, matrix, empty)
            with (
                inputs.refusing_not_finite(problem.source, encoding),
                progress_bar(self.progress, count, "fold") as report,
            ):
                alphas = grid
                if isinstance(alphas, int):
                    alphas = penalty_path.spread_alphas(problem, alphas, l1_ratio)
                options = alphas.tolist(), l1_ratio, None, tol, max_steps
                for train, test in folds:
                    path = fit_penalised(_restricted(problem, train, "training"), *options)
                    held_out = _restricted(problem, test, "test")
                    if scorer:
                        rows = _held_out_rows(training, table, sample_weight, test)
                        scores.append(self._scores(scorer, training, path, alphas, *rows))
                    else:
                        scores.append(penalty_path.log_likelihoods(held_out, path))
                    statuses += [outcome.status for outcome in path]
                    report(len(scores))
                best = _best(scores)
                path = fit_penalised(problem, *options)
        statuses += [outcome.status for outcome in path[:best] + path[best + 1 :]]
        if missed := len(statuses) - statuses.count(Status.CONVERGED):
            warn_unconverged(
                f"{missed} of the folds' fits and the path's did not reach their optimum, so "
                "alpha_ may not be the best. Raise max_iter, or leave out the smallest alphas."
            )
        if not isinstance(grid, int):
            _warn_if_at_end(alphas, np.mean(scores, axis=0), best)
        self._store(
            training,
            path[best],
            alpha_=float(alphas[best]),
            alphas_=alphas,
            coef_path_=np.array([problem.uncentred(outcome.x)[0] for outcome in path]),
            l1_ratio_=l1_ratio,
            scores_=np.array(scores),
        )
        return self

    def _scores(
        self,
        scorer: Scorer,
        training: Training,
        path: list[Outcome],
        alphas: np.ndarray,
        X: Any,
        y: np.ndarray,
        weights: np.ndarray | None,
    ) -> np.ndarray:
        """Return the score of each fit on these rows."""
        model, scores = copy.copy(self), []
        keywords = {} if weights is None else {"sample_weight": weights}
        coded = training if is_frame(X) else training._replace(encoding=None)
        for outcome, alpha in zip(path, alphas, strict=True):
            model._store(coded, outcome, quiet=True, alpha_=float(alpha))
            scores.append(scorer(model, X, y, **keywords))
        return np.array(scores, float)

    def get_metadata_routing(self) -> Any:
        """Ask for `groups` as the splitter does, unless `set_fit_request` has said otherwise."""
        request = get_routing_for_object(super().get_metadata_routing())  # A copy.
        if request.fit.requests.get("groups") is None:
            wanted = get_routing_for_object(self.cv).split.requests.get("groups", False)
            request.fit.add_request(param="groups", alias=wanted)
        return request

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A model stored by 0.1.0 has no `l1_ratio_`.
        super().__setstate__(
            {"l1_ratio_": state["l1_ratio"]} | state if "coef_" in state else state
        )


def _folds(
    cv: object, problem: LogisticProblem, groups: Any, X: Matrix, empty: np.ndarray
) -> tuple[int, Iterator[Fold]]:
    """Return how many folds there are, and this process's part of each."""
    shares, labels = problem.source.shares, np.asarray(problem.source.targets[0])
    splitter = shares.agreed(lambda: check_cv(cv, labels, classifier=True))
    # scikit-learn keeps listed pairs in `cv`.
    listed = isinstance(splitter, PredefinedSplit) or isinstance(getattr(splitter, "cv", 0), list)
    given = shares.among(shares.own + len(empty))
    has_all_groups = all(
        shares.gather(shares.agreed(lambda: np.shape(groups))[:1] == (given.total,))
    )
    needs_all = has_all_groups or isinstance(splitter, TimeSeriesSplit)
    # Such folds number all the rows as given: those of every process, and the empty ones.
    of_all = listed or (shares.is_joint and needs_all)
    seen = np.zeros(given.total, np.int8) if of_all else labels
    count = shares.agreed(lambda: splitter.get_n_splits(seen, seen, groups))
    if shares.is_joint:
        refuse_differences({"the folds of cv": (type(splitter).__name__, count, groups is None)})
        if type(splitter) is StratifiedKFold:
            return count, _stratified_folds(splitter, labels, problem.classes, shares)
        if groups is not None and not of_all:
            _refuse_shared_groups(groups, shares)

    def times(rows: np.ndarray) -> np.ndarray:
        refuse_masked("cv", rows)
        counts = np.bincount(np.arange(len(seen))[rows], minlength=len(seen))
        if not of_all:
            return counts
        if distributed.is_global(X):
            return inputs.own_entries(counts, X)
        return np.delete(counts[given.before :][: given.own], empty)

    def folds() -> Iterator[Fold]:
        pairs = ((pair, tuple(map(times, pair))) for pair in splitter.split(seen, seen, groups))
        while True:
            pair, fold = shares.agreed(lambda: next(pairs, (None, None)))
            if shares.is_joint:
                refuse_differences({"the folds of cv": pair if of_all else pair is None})
            if fold is None:
                return
            yield fold

    return count, folds()


def _stratified_folds(
    splitter: StratifiedKFold, labels: np.ndarray, classes: int, shares: Shares
) -> Iterator[Fold]:
    """Fold the rows of several processes from each one's counts of the classes.

    Unshuffled, these are scikit-learn's folds of all the rows: with the classes in order of first
    appearance, rows are dealt out in turn, and each class's hands are then sorted.
    """
    present, firsts = np.unique(labels, return_index=True)
    own = present[np.argsort(firsts)].tolist(), np.bincount(labels, minlength=classes)
    orders, counts = zip(*shares.gather(own), strict=True)
    size, random = splitter.n_splits, check_random_state(splitter.random_state)
    folds, dealt = np.empty(len(labels), int), 0
    for label in dict.fromkeys(itertools.chain(*orders)):
        members = np.flatnonzero(labels == label)
        among = Shares(tuple(each[label] for each in counts), shares.rank)
        places = among.before + np.arange(among.own)
        if splitter.shuffle:
            folds[random.permutation(members)] = (dealt + places) % size
        else:
            hands = [len(range((fold - dealt) % size, among.total, size)) for fold in range(size)]
            folds[members] = np.searchsorted(np.cumsum(hands), places, "right")
        dealt += among.total
    return ((folds != fold, folds == fold) for fold in range(size))


def _refuse_shared_groups(groups: ArrayLike, shares: Shares) -> None:
    """Refuse a group that lies on two processes, as far as their first and last groups show."""
    distinct = shares.agreed(lambda: np.unique(groups))
    ends = {*distinct[:_COMPARED_GROUPS].tolist(), *distinct[-_COMPARED_GROUPS:].tolist()}
    group, holders = Counter(itertools.chain(*shares.gather(list(ends)))).most_common(1)[0]
    if holders > 1:
        raise ValueError(
            f"groups has {group!r} on {holders} processes, which each fold their own rows, so it "
            "could be trained and tested on at once. Keep each group on one process, or give "
            "every process the groups of all the rows."
        )


def _held_out_rows(
    training: Training, table: Any, sample_weight: Any, times: np.ndarray
) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """Return the X, y and sample_weight of the rows that have weight, each so many `times`."""
    labels, weights = training.problem.source.targets
    rows = np.arange(len(times)).repeat(times * (True if weights is None else weights > 0))
    if isinstance(table, Source):
        X = table.at(rows)
    else:
        X = take_rows(table, rows) if is_frame(table) else pick(table, rows)
    own = row_weights(sample_weight, len(times))
    return X, training.classes[np.asarray(labels)[rows]], None if own is None else own[rows]


def _best(scores: list[np.ndarray]) -> int:
    """Return the place of the best mean score. Of equals, that is the largest penalty's."""
    if not scores:
        raise ValueError("cv gave no folds. Pass a number, a splitter or a list of pairs.")
    if np.isnan(scores).any():
        raise ValueError(
            f"scoring gave NaN on fold {np.isnan(scores).any(axis=1).argmax()}, as some scores do "
            "if a class is absent. Use fewer folds, stratified ones, or another score."
        )
    return int(np.mean(scores, axis=0).argmax())


def _warn_if_at_end(alphas: np.ndarray, means: np.ndarray, best: int) -> None:
    """Warn if the score is still rising where the grid ends. Two values are only a comparison."""
    if len(alphas) > 2 and best in (0, len(alphas) - 1):
        gain = means[best] - means[1 if best == 0 else -2]
        if gain > _LEVEL * abs(means[best]):
            end, beyond = ("largest", "larger") if best == 0 else ("smallest", "smaller")
            warn(
                f"The best of alphas is its {end}, {alphas[best]:g}, so a {beyond} one may be "
                "better. Extend alphas, or pass a count to take the range from the data."
            )


def _restricted(problem: LogisticProblem, rows: np.ndarray, role: str) -> LogisticProblem:
    """Return the problem with each row counted `rows` times, so that a fold copies none."""
    labels, weights = problem.source.targets
    weights = rows * (1.0 if weights is None else np.asarray(weights))
    totals = problem.source.shares.sum(np.bincount(np.asarray(labels), weights, problem.classes))
    if not (totals.all() if role == "training" else totals.any()):
        lack = f"class number {totals.argmin()}, in sorted order" if totals.any() else "any class"
        raise ValueError(
            f"cv has a fold with no {role} row, or none with weight, of {lack}. "
            "Drop or merge very rare classes, or use stratified folds."
        )
    return problem.reweighted(weights)


def _check_scoring(scoring: object) -> Scorer | None:
    if scoring is None or callable(scoring):
        return scoring
    if not isinstance(scoring, str) or scoring not in get_scorer_names():
        raise ValueError(
            f"scoring is {scoring!r}. Pass one of sklearn.metrics.get_scorer_names(), such as "
            "'roc_auc', or a function (model, X, y)."
        )
    return get_scorer(scoring)


def _check_alphas(alphas: Any) -> np.ndarray | int:
    if np.ndim(alphas) == 0:
        return check_count("alphas", alphas, least=2)
    if len(alphas) == 0:
        raise ValueError("alphas is empty. Pass the penalties to try, or how many.")
    return np.unique([check_number("alphas", each, positive=True) for each in alphas])[::-1].copy()
