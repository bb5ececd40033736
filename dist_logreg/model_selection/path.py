"""Fit every fold along a path of penalties, warm-starting each fit from the previous one.

A test row has a training weight of zero, so no fold copies X, and the fit itself computes the
logits of the test rows.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dist_logreg._utils.thread_pool import split_evenly
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation.scores import Score
from dist_logreg.io.labels import SampleArrays, Targets, validate_sample_weight
from dist_logreg.model_selection.folds import Folds
from dist_logreg.model_selection.held_out import score_folds
from dist_logreg.model_selection.path_starts import PathStarts
from dist_logreg.optimize.cache import WarmStartCache
from dist_logreg.optimize.losses import FoldedLogisticLoss, Loss
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.penalties.base import PenaltyTerm
from dist_logreg.optimize.problem import Problem, Solution, require_two_classes
from dist_logreg.optimize.solvers.initialization import should_use_row_space

# Takes (objective, initial θ or None, l1_ratio, C), and minimizes the objective.
PathSolver = Callable[[Objective, DistributedValue | None, float, float], Solution]

_MAX_GROUP_SIZE, _MIN_ROWS_PER_SPARSE_COLUMN = 8, 50
_MAX_SHORT_THETA_COLUMNS = 4000  # operations on such a θ cost less than their Python overhead
# Each fold in a group stores this many floats per row and per column.
_FLOATS_PER_ROW, _FLOATS_PER_COLUMN = 7, 30
# A group's memory budget is this fraction of the nnz of X, but at least this many floats.
_BUDGET_FRACTION, _MIN_BUDGET = 0.4, 1 << 24


@dataclass(frozen=True)
class PathResult:
    scores: np.ndarray  # (folds, l1_ratios, Cs)
    iteration_counts: np.ndarray  # (folds, l1_ratios, Cs)
    coefficients: np.ndarray  # (folds, l1_ratios, Cs, K, d + 1), with the intercept last


def fit_path(
    problem: Problem,
    folds: Folds,
    l1_ratios: Sequence[float],
    Cs: np.ndarray,
    score: Score | None,
    score_weights: DistributedValue,
    solver: PathSolver,
    is_auto_solver: bool,
) -> PathResult:
    """Fit every fold at every penalty. If `score` is None, the result's `scores` are NaN."""
    output_count, column_count = problem.loss.output_count, problem.coordinator.layout.column_count
    shape = folds.fold_count, len(l1_ratios), len(Cs)
    coefficients = np.zeros((*shape, output_count, column_count + 1))
    path = PathResult(np.full(shape, np.nan), np.empty(shape, np.int32), coefficients)
    for group in _group_folds(problem, folds.fold_count, Cs, max(l1_ratios)):
        training_problem, test_counts = build_training_problem(problem, folds, group)
        group_size = group.stop - group.start
        for ratio_index, l1_ratio in enumerate(l1_ratios):
            starts, cache = PathStarts(), WarmStartCache()
            for C_index in np.argsort(Cs):  # the strongest penalty first: it is the fastest to fit
                objective = replace(
                    training_problem.build_objective(Cs[C_index], l1_ratio), warm_start_cache=cache
                )
                # XXᵀ is cached by the first fit, and gives a better start than the previous θ.
                uses_row_space = is_auto_solver and should_use_row_space(objective)
                start = None if uses_row_space else starts.choose_start(objective)
                solution = solver(objective, start, l1_ratio, Cs[C_index])
                starts.add_result(solution.result)
                index = group, ratio_index, C_index
                if score:
                    path.scores[index] = score_folds(
                        problem,
                        solution.result.logits,
                        test_counts,
                        group_size,
                        score,
                        score_weights,
                    )
                path.iteration_counts[index] = len(solution.result.history)
                intercept = solution.intercept - problem.sampling_bias
                coefficients[*index, :, :-1] = solution.coef.T.reshape(group_size, output_count, -1)
                coefficients[*index, :, -1] = intercept.reshape(group_size, output_count)
                del solution  # free its coefficients before the next fit allocates new ones
    return path


def _group_folds(
    problem: Problem, fold_count: int, Cs: np.ndarray, max_l1_ratio: float
) -> list[slice]:
    """Return the groups of folds that are fitted together.

    With two classes, the folds of a group are the columns of one θ, so they share each pass over X
    and each round.
    """
    layout = problem.coordinator.layout
    budget = max(_BUDGET_FRACTION * layout.nnz, _MIN_BUDGET)
    floats_per_fold = _FLOATS_PER_ROW * layout.row_count + _FLOATS_PER_COLUMN * layout.column_count
    group_size = min(budget // floats_per_fold, _MAX_GROUP_SIZE)
    # A group's working set is the union of its folds', and takes many more iterations to solve.
    has_wide_working_set = (
        problem.build_objective(np.min(Cs), max_l1_ratio).config.penalty.requires_proximal_steps
        and layout.storage.has_rare_columns
        and layout.column_count
        > max(layout.row_count / _MIN_ROWS_PER_SPARSE_COLUMN, _MAX_SHORT_THETA_COLUMNS)
    )
    # With an unpenalized column, each fold needs a separate check for separation. A prior's
    # matrix is for one output.
    penalty = problem.build_objective(np.max(Cs), 0).config.penalty
    is_separate = not penalty.is_coercive or PenaltyTerm.PRIOR in penalty.terms
    if problem.loss.output_count > 1 or has_wide_working_set or is_separate:
        group_size = 1
    return split_evenly(fold_count, -int(-fold_count // max(group_size, 1)))


def build_training_problem(
    problem: Problem, folds: Folds, group: slice
) -> tuple[Problem, DistributedValue]:
    """Return the problem on the training rows of the folds in `group`, and their test counts."""
    coordinator, classes = problem.coordinator, problem.classes
    train_counts, test_counts = folds.get_row_counts(range(group.start, group.stop))
    weight_sums = coordinator.reduce_sum(
        _sum_fold_weights,
        problem.targets,
        problem.sample_arrays,
        train_counts,
        test_counts,
        len(classes),
    ).get()
    for fold, sums in enumerate(weight_sums, start=group.start + 1):
        require_two_classes(classes, sums[:-1], f"the training rows of fold {fold} hold")
        if absent := classes[(sums[:-1] == 0) & (problem.class_weight_sums > 0)].tolist():
            warnings.warn(
                f"fold {fold} has no training rows of class {absent[0]!r}, so it cannot predict "
                "that class, which may bias the selection of `C`",
                stacklevel=1,
            )
        if not sums[-1]:
            raise ValueError(f"fold {fold} has no test row with a weight above zero")
    loss: Loss = FoldedLogisticLoss(len(weight_sums)) if len(weight_sums) > 1 else problem.loss
    targets = coordinator.apply(_build_training_targets, problem.targets, train_counts)
    mean_sums = weight_sums[:, :-1].mean(axis=0)
    return replace(problem, loss=loss, targets=targets, class_weight_sums=mean_sums), test_counts


def _sum_fold_weights(
    targets: Targets,
    sample_arrays: SampleArrays,
    train_counts: np.ndarray,
    test_counts: np.ndarray,
    class_count: int,
) -> np.ndarray:
    """Return (folds, classes + 1): each class's training weight, followed by the test weight."""
    weights = validate_sample_weight(sample_arrays)
    test_sums = [
        np.sum(counts if weights is None else counts * weights) for counts in test_counts.T
    ]
    class_sums = [targets.sum_by_class(class_count, counts) for counts in train_counts.T]
    return np.column_stack([class_sums, test_sums])


def _build_training_targets(targets: Targets, train_counts: np.ndarray) -> Targets:
    if train_counts.shape[1] > 1:
        return replace(targets, counts=train_counts)
    return replace(targets, weights=targets.weights * train_counts[:, 0])
