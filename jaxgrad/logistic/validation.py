"""A path of penalties on each fold, scored on the rows held out. Folds are weights, not copies."""

from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from jaxgrad.logistic.likelihood import Terms, gradient_terms
from jaxgrad.logistic.problem import LogisticProblem
from jaxgrad.logistic.solvers.auto import AutoSolver
from jaxgrad.logistic.solvers.outcome import Ending, Outcome


def fit_path(
    problem: LogisticProblem,
    rows: np.ndarray,
    alphas: Iterable[float],
    l1_ratio: float,
    tol: float | None,
    max_steps: int,
) -> list[Outcome]:
    """Fit `rows` under each penalty in turn, each fit starting from the one before."""
    solver = AutoSolver(_restricted(problem, rows, "training"), tol)
    outcomes: list[Outcome] = []
    for alpha in alphas:
        start = outcomes[-1].x if outcomes else None
        outcomes.append(solver.solve(problem.penalty(alpha, l1_ratio), start, max_steps))
        if outcomes[-1].ending is Ending.NOT_FINITE:
            break
    return outcomes


def score_path(problem: LogisticProblem, rows: np.ndarray, path: list[Outcome]) -> np.ndarray:
    """Return the mean log-likelihood of `rows` under each fit, from one pass."""
    held_out = _restricted(problem, rows, "test")
    coefs = np.concatenate([outcome.x.reshape(problem.shape) for outcome in path])
    losses = held_out.design.sweep(_path_terms, coefs, np.zeros(len(path))).total
    return -np.asarray(losses) / held_out.total_weight


def _restricted(problem: LogisticProblem, rows: np.ndarray, role: str) -> LogisticProblem:
    counts = np.bincount(np.arange(problem.count)[rows], minlength=problem.count)
    weights = counts * (1.0 if problem.weights is None else problem.weights)
    totals = np.bincount(np.asarray(problem.labels), weights, problem.classes)
    if not (totals.all() if role == "training" else totals.any()):
        lack = f"class number {totals.argmin()}, in sorted order" if totals.any() else "any class"
        raise ValueError(
            f"cv has a fold with no {role} row, or none with weight, of {lack}. "
            "Drop or merge very rare classes, or use stratified folds."
        )
    return problem.reweighted(weights)


def _path_terms(margins: Array, labels: Array, weights: Array, zeros: Array) -> Terms:
    fits = margins.reshape(len(zeros), -1, margins.shape[1])
    return Terms(jax.vmap(lambda fit: gradient_terms(fit, labels, weights).total)(fits))
