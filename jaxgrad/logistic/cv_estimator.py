"""`LogisticRegressionCV`: chooses the penalty by cross-validation."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from sklearn.model_selection import PredefinedSplit, StratifiedKFold, TimeSeriesSplit, check_cv
from sklearn.utils import check_random_state
from sklearn.utils.metadata_routing import get_routing_for_object

from jaxgrad.data import distributed
from jaxgrad.data.arrow import plain_series
from jaxgrad.data.blocks import Matrix
from jaxgrad.data.distributed import Shares, in_float64, refuse_differences
from jaxgrad.data.validation import check_count, check_number, counting_dropped, refuse_masked
from jaxgrad.logistic import inputs
from jaxgrad.logistic.classifier import Classifier
from jaxgrad.logistic.likelihood import Terms, gradient_terms
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.auto import MAX_STEPS, AutoSolver
from jaxgrad.logistic.solvers.outcome import Outcome
from jaxgrad.optimize.status import Status
from jaxgrad.reporting import progress_bar, warn_unconverged

# How many times each of this process's rows is trained on, and tested on.
Fold = tuple[np.ndarray, ...]

# Processes compare so many of their first groups, and of their last. Rows that were dealt out or
# cut without regard to the groups show there, and comparing all would grow with the rows.
_COMPARED_GROUPS = 256


class LogisticRegressionCV(Classifier):
    """`LogisticRegression` at the `alpha` with the best held-out log-likelihood.

    Args:
        alphas: The penalties to try, or how many to space evenly on a log scale from 1e4 to 1e-4.
        cv: A number of stratified folds (5 by default), a splitter, or (train, test) pairs.
        l1_ratio, fit_intercept, class_weight, max_iter, tol, progress, offset: As for
            `LogisticRegression`.

    Attributes:
        alpha_: The penalty chosen. The other attributes are those of a fit to all rows under it.
        alphas_: The penalties tried, largest first.
        l1_ratio_: That of the fit, by which `SelectFromModel` knows a lasso.
        scores_: The mean held-out log-likelihood, shaped (folds, alphas).
    """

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

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit a path on each fold, then all the rows. `groups` are for the splitter."""
        with inputs.opening("fit", X, y, sample_weight):
            alphas = _check_alphas(self.alphas)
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
            training = self._read(matrix, encoding, y, sample_weight, kept_fits=3 * len(alphas))
            problem, scores, missed = training.problem, [], 0
            count, folds = _folds(self.cv, problem, groups, matrix, empty)
            with progress_bar(self.progress, count, "fold") as report:
                for train, test in folds:
                    path = _fit_path(problem, train, alphas, l1_ratio, tol, max_steps)
                    if path[-1].status is Status.NOT_FINITE:
                        inputs.refuse_not_finite(problem.source, training.encoding)
                    scores.append(_score_path(problem, test, path))
                    missed += sum(outcome.status is not Status.CONVERGED for outcome in path)
                    report(len(scores))
            if not scores:
                raise ValueError("cv gave no folds. Pass a number, a splitter or a list of pairs.")
            best = int(np.mean(scores, axis=0).argmax())
            penalty = problem.penalty(alphas[best], l1_ratio)
            solver = AutoSolver(problem, tol)
            outcome = solver.solve(penalty, solver.unless_far(path[best].x), max_steps)
        if missed:
            warn_unconverged(
                f"{missed} of the folds' fits did not reach their optimum, so alpha_ may not be "
                "the best. Raise max_iter, or leave out the smallest alphas."
            )
        chosen: dict[str, Any] = {"alpha_": float(alphas[best]), "l1_ratio_": l1_ratio}
        self._store(training, outcome, alphas_=alphas, scores_=np.array(scores), **chosen)
        return self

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


def _fit_path(
    problem: LogisticProblem,
    rows: np.ndarray,
    alphas: Iterable[float],
    l1_ratio: float,
    tol: float | None,
    max_steps: int,
) -> list[Outcome]:
    """Fit the regularisation path on `rows`: each penalty in turn, warm-started from the last."""
    solver = AutoSolver(_restricted(problem, rows, "training"), tol)
    outcomes: list[Outcome] = []
    for alpha in alphas:
        start = outcomes[-1].x if outcomes else None
        outcomes.append(solver.solve(problem.penalty(alpha, l1_ratio), start, max_steps))
        if outcomes[-1].status is Status.NOT_FINITE:
            break
    return outcomes


def _score_path(problem: LogisticProblem, rows: np.ndarray, path: list[Outcome]) -> np.ndarray:
    """Return the mean log-likelihood of `rows` under each fit, from one pass."""
    held_out = _restricted(problem, rows, "test")
    coefs = np.concatenate([outcome.x.reshape(problem.shape) for outcome in path])
    losses = held_out.design.sweep(_path_terms, coefs, np.zeros(len(path))).total
    return -np.asarray(losses) / held_out.total_weight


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


def _path_terms(margins: Array, labels: Array, weights: Array, zeros: Array) -> Terms:
    fits = margins.reshape(len(zeros), -1, margins.shape[1])
    if isinstance(fits, np.ndarray):
        return Terms(np.array([gradient_terms(fit, labels, weights).total for fit in fits]))
    return Terms(jax.vmap(lambda fit: gradient_terms(fit, labels, weights).total)(fits))


def _check_alphas(alphas: Any) -> np.ndarray:
    if np.ndim(alphas) == 0:
        return np.logspace(4, -4, check_count("alphas", alphas, least=2))
    if len(alphas) == 0:
        raise ValueError("alphas is empty. Pass the penalties to try, or how many.")
    return np.unique([check_number("alphas", each, positive=True) for each in alphas])[::-1].copy()
