"""Score the test rows of the folds, to select a penalty or a decision threshold."""

from dataclasses import replace
from operator import add, attrgetter, getitem

import numpy as np

from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation.outcomes import split_batch_by_outcome
from dist_logreg.evaluation.ranking import Curve, compute_curves
from dist_logreg.evaluation.scored import PredictFunction, ScoredBatch, make_reducer
from dist_logreg.evaluation.scores import Score, predict_probabilities
from dist_logreg.io.labels import SampleArrays, Targets, compute_balanced_weights, get_row_weights
from dist_logreg.model_selection.folds import Folds
from dist_logreg.optimize.problem import Problem


def get_score_weights(problem: Problem, is_resampled: bool, is_balanced: bool) -> DistributedValue:
    """Return each row's weight in a fold's score: sample × class weight, as in scikit-learn."""
    if is_resampled:
        return problem.coordinator.apply(get_row_weights, problem.sample_arrays)
    # One-vs-rest balances the classes inside its loss, so the targets lack the class weights.
    is_in_loss = is_balanced and problem.is_one_vs_rest
    class_weights = compute_balanced_weights(problem.class_weight_sums) if is_in_loss else None
    return problem.coordinator.apply(_scale_weights, problem.targets, class_weights)


def score_folds(
    problem: Problem,
    logits: DistributedValue,
    test_counts: DistributedValue,
    fold_count: int,
    score: Score,
    weights: DistributedValue,
) -> list[float]:
    """Return the scores of `fold_count` folds, from `logits` of shape (n, fold_count × K)."""
    coordinator, class_count = problem.coordinator, len(problem.classes)
    all_batches = coordinator.apply(
        _build_test_batches,
        logits,
        problem.targets,
        weights,
        test_counts,
        score.predict,
        problem.sampling_bias,
        problem.is_one_vs_rest,
    )
    by_fold = [coordinator.apply(getitem, all_batches, fold) for fold in range(fold_count)]
    # Every summary is queued before the first is read, so that they share one round.
    summaries = [
        coordinator.reduce_sum(score.summarize, batches, class_count) for batches in by_fold
    ]
    return [
        score.finalize(summary.get(), make_reducer(batches), class_count)
        for summary, batches in zip(summaries, by_fold, strict=True)
    ]


def compute_out_of_fold_curve(problem: Problem, folds: Folds, coefficients: np.ndarray) -> Curve:
    """Return the curve of the test rows, each scored by the model of its fold.

    `coefficients` has the shape (fitted folds, 1, d + 1), with the intercept last.
    """
    coordinator, objective = problem.coordinator, problem.build_objective(np.inf, 0)
    # No class weights: the rates at a threshold must reflect the actual class frequencies.
    targets = coordinator.apply(_remove_class_weights, problem.targets, problem.sample_arrays)
    weights = coordinator.apply(attrgetter("weights"), targets)
    batches: DistributedValue | list = []
    for fold, theta in enumerate(coefficients):
        products = objective.matvec(objective.scatter_theta(theta[:, :-1].T, theta[:, -1]))
        logits = coordinator.apply(Targets.add_offset, problem.targets, products)
        test_counts = folds.get_row_counts(range(fold, fold + 1))[1]
        by_fold = coordinator.apply(
            _build_test_batches,
            logits,
            targets,
            weights,
            test_counts,
            predict_probabilities,
        )
        batches = coordinator.apply(add, batches, coordinator.apply(getitem, by_fold, 0))
        # Run the queued calls now. Otherwise the logits of all folds would be in memory at once.
        coordinator.reduce_sum(len, batches).get()
    assert isinstance(batches, DistributedValue)
    return compute_curves(make_reducer(batches), 2)[0]


def _scale_weights(targets: Targets, class_weights: np.ndarray | None) -> np.ndarray:
    if class_weights is None:
        return targets.weights
    return targets.scale_classes(class_weights).weights


def _remove_class_weights(targets: Targets, sample_arrays: SampleArrays) -> Targets:
    weights = get_row_weights(sample_arrays)
    return replace(targets, weights=weights, proportions=sample_arrays.proportions)


def _build_test_batches(
    logits: np.ndarray,
    targets: Targets,
    weights: np.ndarray,
    test_counts: np.ndarray,
    predict: PredictFunction,
    sampling_bias: np.ndarray | float = 0.0,
    one_vs_rest: bool = False,
) -> list[list[ScoredBatch]]:
    """Return each fold's test rows, weighted by `weights` × `test_counts`."""
    logits_by_fold = np.hsplit(logits, test_counts.shape[1])

    def build_batches(fold: int) -> list[ScoredBatch]:
        row_indices = np.flatnonzero(test_counts[:, fold])
        test_weights = test_counts[row_indices, fold] * weights[row_indices]
        outputs = predict(logits_by_fold[fold][row_indices] - sampling_bias, one_vs_rest)
        batch = ScoredBatch(targets.labels[row_indices], test_weights, *outputs)
        proportions = None if targets.proportions is None else targets.proportions[row_indices]
        return split_batch_by_outcome(batch, proportions)

    return parallel_map(build_batches, range(test_counts.shape[1]), 10 * len(test_counts))
