"""What a fit chooses on held-out folds of the scattered data: the penalty and the threshold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from dist_logreg._utils.imports import is_dask_collection
from dist_logreg._utils.messages import log_warning
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation.scores import get_score
from dist_logreg.evaluation.thresholds import ThresholdRule
from dist_logreg.fitting.config import FitConfig, FixedPenalty, SearchConfig
from dist_logreg.fitting.diagnostics import describe_termination, explain_non_finite_errors
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.fitting.recovery.fingerprints import fingerprint_splits
from dist_logreg.fitting.result import FitResult, SearchResult
from dist_logreg.fitting.solve import FitContext, fit_penalty, run_solver
from dist_logreg.model_selection.folds import AssignedFolds, Folds, SplitterFolds
from dist_logreg.model_selection.held_out import compute_out_of_fold_curve, get_score_weights
from dist_logreg.model_selection.path import PathResult, build_training_problem, fit_path
from dist_logreg.model_selection.penalty_grid import build_strength_grid
from dist_logreg.optimize.callbacks import SolveTask, Stage
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.problem import Problem, Solution

_MIN_TRUE_POSITIVES = 10  # a threshold that is estimated from fewer gets a warning


@dataclass(repr=False)
class CachedSplitter:
    """Runs `cv` only once, because a retry needs the same folds and `cv` may not repeat them."""

    cv: Any  # a scikit-learn splitter, or an iterable of (train, test) indices
    X: Any
    split_params: dict[str, Any]  # the keyword arguments of `cv.split`

    def build_folds(self, problem: Problem) -> SplitterFolds:
        split_params = {
            name: value.compute() if is_dask_collection(value) else value
            for name, value in self.split_params.items()
        }
        if "groups" in split_params:
            split_params["groups"] = np.asarray(split_params["groups"])
        X = None if is_dask_collection(self.X) else self.X
        folds = SplitterFolds.from_splitter(problem, self.cv, X, split_params)
        self.cv = folds.splits
        return folds


def run_search(problem: Problem, search: SearchConfig, context: FitContext) -> FitResult:
    """Score every penalty on every fold, and fit all the rows with the best one.

    If the refit converges but a fold's fit did not, the result carries that fit's warning.
    """
    config, folds = context.config, _build_folds(problem, context)
    solver_names: list[str] = []
    path_warnings: list[str] = []

    def solve_folds(
        objective: Objective, theta: DistributedValue | None, l1_ratio: float, C: float
    ) -> Solution:
        task = SolveTask(Stage.PATH, problem, objective, C, l1_ratio, theta)
        solution = run_solver(task, context)
        solver_names.append(solution.solver)
        if warning := describe_termination(solution, config, context.dataset.feature_names):
            path_warnings.append(f"In cross-validation, at {task.format_penalty()}: {warning}")
        return solution

    Cs, path = _score_path(problem, folds, search, context, solve_folds)
    ratio_index, C_index = best_indices = find_best_penalty(path.scores.sum(axis=0))
    penalty = FixedPenalty(float(Cs[C_index]), search.l1_ratios[ratio_index])
    best_coefficients = path.coefficients[:, ratio_index, C_index]
    context, threshold_choice = _choose_threshold(problem, folds, best_coefficients, context)
    if search.refit:
        start = _average_folds(problem, best_coefficients, config)
        result = fit_penalty(problem, penalty, start, Stage.REFIT, context)
    else:
        by_fold = path.coefficients[np.arange(folds.fold_count), *find_best_by_fold(path.scores)]
        result = FitResult(
            predictor=_average_folds(problem, by_fold, config),
            penalty=penalty,
            solver=solver_names[-1],
            partition=problem.coordinator.layout.shape,
            partition_reason=problem.coordinator.layout.reason,
            history=[],
            traffic=problem.coordinator.traffic,
        )
    return replace(
        result,
        search=SearchResult(Cs, search.l1_ratios, path, best_indices),
        threshold_choice=threshold_choice,
        convergence_warning=result.convergence_warning or next(iter(path_warnings), None),
    )


def fit_with_threshold(problem: Problem, penalty: FixedPenalty, context: FitContext) -> FitResult:
    """Fit without the first fold and choose the threshold on it; then fit all the rows."""
    folds, start = _build_folds(problem, context), context.dataset.warm_start
    training_problem, _ = build_training_problem(problem, folds, slice(0, 1))
    fold_context = context.replace_config(covariance_type=None)
    fold_fit = fit_penalty(training_problem, penalty, start, Stage.THRESHOLD, fold_context)
    coefficients = np.column_stack([fold_fit.predictor.coef, fold_fit.predictor.intercept])
    context, threshold_choice = _choose_threshold(problem, folds, coefficients[None], context)
    start = fold_fit.predictor if fold_fit.converged else start
    result = fit_penalty(problem, penalty, start, Stage.FIT, context)
    return replace(result, threshold_choice=threshold_choice)


def find_best_penalty(scores: np.ndarray) -> tuple[int, int]:
    """Return the indices of the maximum of `scores`, which has shape (n_l1_ratios, n_Cs).

    A tie goes to the first C, as in scikit-learn.
    """
    C_index, ratio_index = np.unravel_index(scores.T.argmax(), scores.T.shape)
    return int(ratio_index), int(C_index)


def find_best_by_fold(scores: np.ndarray) -> np.ndarray:
    """Return each fold's result of `find_best_penalty`, as an array of shape (2, n_folds)."""
    return np.transpose([find_best_penalty(fold_scores) for fold_scores in scores])


def _score_path(
    problem: Problem,
    folds: Folds,
    search: SearchConfig,
    context: FitContext,
    solve: Callable[..., Solution],
) -> tuple[np.ndarray, PathResult]:
    """Return the values of C, and the fits and scores of every fold at every penalty."""
    config, Cs, score = context.config, search.Cs, None
    if isinstance(Cs, int):
        with explain_non_finite_errors(problem, config, context.dataset.feature_names):
            Cs = build_strength_grid(problem, Cs, search.l1_ratios)
    if not search.path_scorer:
        score = get_score(str(search.scoring), len(problem.classes), is_for_folds=True)
        score = score.with_threshold(config.fixed_threshold)
    is_balanced, is_auto = config.class_weight == "balanced", config.solver.name == "auto"
    weights = get_score_weights(problem, bool(config.resampling), is_balanced)
    path = fit_path(problem, folds, search.l1_ratios, Cs, score, weights, solve, is_auto)
    if search.path_scorer:
        path = replace(path, scores=search.path_scorer(problem, folds, weights, path.coefficients))
    if len(nan_folds := np.flatnonzero(np.isnan(path.scores).any(axis=(1, 2)))):
        cause = "hold only one class" if score else "score NaN"
        raise ValueError(
            f"the test rows of fold {nan_folds[0] + 1} {cause}, so `scoring={search.scoring!r}` "
            "is undefined. Use fewer folds in `cv`"
        )
    return Cs, path


def _average_folds(
    problem: Problem, coefficients: np.ndarray, config: FitConfig
) -> LinearPredictor:
    """`coefficients` has shape (n_folds, K, d + 1), with the intercept last."""
    # A rounded mean could leave the range of its values, and with it a bound.
    mean = coefficients.mean(axis=0).clip(coefficients.min(axis=0), coefficients.max(axis=0))
    return LinearPredictor(
        problem.classes, mean[:, :-1].copy(), mean[:, -1].copy(), config.one_vs_rest
    )


def _choose_threshold(
    problem: Problem, folds: Folds, coefficients: np.ndarray, context: FitContext
) -> tuple[FitContext, dict[str, Any] | None]:
    """Return `context` with any threshold rule replaced by its choice, and `threshold_choice`.

    `coefficients` has shape (fitted folds, 1, d + 1), with the intercept last.
    """
    if not isinstance(rule := context.config.threshold, ThresholdRule):
        return context, None
    curve = compute_out_of_fold_curve(problem, folds, coefficients)
    threshold, rates = rule.select_threshold(curve)
    if (count := rates["recall"] * curve.true_positives[-1]) < _MIN_TRUE_POSITIVES:
        log_warning(f"the threshold is estimated from only {count:.3g} held-out true positives")
    return context.replace_config(threshold=threshold), {"rule": str(rule), **rates}


def _build_folds(problem: Problem, context: FitContext) -> Folds:
    config, penalty = context.config, context.config.penalty
    if isinstance(penalty, SearchConfig) and isinstance(penalty.cv, CachedSplitter):
        folds = penalty.cv.build_folds(problem)
        if context.recovery.checkpoint:
            context.recovery.verify_fingerprint("folds", partial(fingerprint_splits, folds.splits))
        return folds
    if context.dataset.has_folds:
        fold_indices = problem.coordinator.apply(attrgetter("fold"), problem.sample_arrays)
        return AssignedFolds(config.fold_count, fold_indices, context.dataset.has_chained_folds)
    return AssignedFolds.assign_stratified(problem, config.fold_count, config.solver.seed)
