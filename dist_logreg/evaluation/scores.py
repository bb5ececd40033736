"""The `scoring` options that are computed on the workers, under scikit-learn's names.

A higher score is always better.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logit

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation import confusion, sums
from dist_logreg.evaluation.ranking import ScoreSketch, average_areas, compute_curves
from dist_logreg.evaluation.scored import PredictFunction, Reducer, ScoredBatch, make_reducer
from dist_logreg.optimize import link


@dataclass(frozen=True)
class Score:
    """A score in three stages: `predict` and `summarize` per partition, then `finalize` once."""

    predict: PredictFunction
    # (batches, class_count) -> a summary that can be added to those of other partitions
    summarize: Callable[[Sequence[ScoredBatch], int], Any]
    # (the sum of the summaries, a reducer for a second pass, class_count) -> the score
    finalize: Callable[[Any, Reducer, int], float]
    multiclass_alternative: str | None = None  # set if this score requires two classes

    def with_threshold(self, threshold: float) -> "Score":
        """Return this score with the positive class predicted above the probability `threshold`."""
        if self.predict is not _predict_labels:
            return self
        return replace(self, predict=partial(_predict_labels, logit_threshold=logit(threshold)))

    def compute_value(self, batches: DistributedValue, class_count: int) -> float:
        """Return the score of `batches`, which holds a list of `ScoredBatch` per partition."""
        reduce_sum = make_reducer(batches)
        summary = reduce_sum(self.summarize, class_count)
        return float(self.finalize(summary, reduce_sum, class_count))


def predict_probabilities(logits: np.ndarray, one_vs_rest: bool) -> tuple[np.ndarray, None]:
    is_binary = logits.shape[1] == 1
    return expit(logits) if is_binary else link.compute_probabilities(logits, one_vs_rest), None


def _predict_ranking_scores(logits: np.ndarray, one_vs_rest: bool) -> tuple[np.ndarray, None]:
    return (logits, None) if logits.shape[1] == 1 else predict_probabilities(logits, one_vs_rest)


def _predict_logits(logits: np.ndarray, one_vs_rest: bool) -> tuple[np.ndarray, None]:
    return logits, None


def _predict_labels(
    logits: np.ndarray, one_vs_rest: bool, logit_threshold: float = 0.0
) -> tuple[None, np.ndarray]:
    return None, link.predict_labels(logits - logit_threshold)


def _negate_mean(loss_sums: np.ndarray, reduce_sum: Reducer, class_count: int) -> float:
    return -loss_sums[0] / loss_sums[1]


def _build_confusion_score(
    metric: Callable[[np.ndarray], float], alternative: str | None = None
) -> Score:
    """Return the score that applies `metric` to the confusion sums."""
    return Score(
        _predict_labels, sums.sum_class_outcomes, lambda summary, *_: metric(summary), alternative
    )


def _build_rate_score(rate: str, average: str, include_absent_classes: bool = False) -> Score:
    def compute_rate(confusion_sums: np.ndarray) -> float:
        class_indices = np.arange(confusion_sums.shape[1]) if include_absent_classes else None
        rates = confusion.average_rates(confusion_sums, average, class_indices)
        return rates[confusion.RATE_NAMES.index(rate)]

    return _build_confusion_score(compute_rate, f"{rate}_macro" if average == "binary" else None)


def _build_roc_auc_score(is_weighted: bool = False, alternative: str | None = None) -> Score:
    def compute_area(sketch: ScoreSketch, reduce_sum: Reducer, class_count: int) -> float:
        curves = compute_curves(reduce_sum, class_count, sketch)
        return average_areas(curves, "roc_auc", is_weighted)

    return Score(_predict_ranking_scores, ScoreSketch.from_batches, compute_area, alternative)


def _compute_average_precision(sketch: ScoreSketch, reduce_sum: Reducer, class_count: int) -> float:
    """Return the macro average. As in scikit-learn, a class with zero support counts as 0."""
    areas = [curve.average_precision for curve in compute_curves(reduce_sum, class_count, sketch)]
    return float(np.nan_to_num(areas).mean())


SCORES: dict[str, Score] = {
    "neg_log_loss": Score(predict_probabilities, sums.sum_log_loss, _negate_mean),
    "neg_brier_score": Score(predict_probabilities, sums.sum_brier_loss, _negate_mean),
    "accuracy": _build_confusion_score(confusion.compute_accuracy),
    "balanced_accuracy": _build_confusion_score(confusion.compute_balanced_accuracy),
    "roc_auc": _build_roc_auc_score(alternative="roc_auc_ovr"),
    "roc_auc_ovr": _build_roc_auc_score(),
    "roc_auc_ovr_weighted": _build_roc_auc_score(is_weighted=True),
    # scikit-learn's scorer ranks by `decision_function`, whose order differs from the softmax's.
    "average_precision": Score(
        _predict_logits, ScoreSketch.from_batches, _compute_average_precision
    ),
    **{rate: _build_rate_score(rate, "binary") for rate in confusion.RATE_NAMES},
    **{
        f"{rate}_{average}": _build_rate_score(rate, average)
        for rate in confusion.RATE_NAMES
        for average in confusion.AVERAGES
    },
}
# In a fold, scikit-learn's macro averages include the classes that are neither true nor predicted.
_FOLD_SCORES = SCORES | {
    f"{rate}_macro": _build_rate_score(rate, "macro", include_absent_classes=True)
    for rate in confusion.RATE_NAMES
}


def get_score(name: str, class_count: int, is_for_folds: bool) -> Score:
    """Return the score `name`, or raise `ValueError` if it is undefined for `class_count`."""
    score = (_FOLD_SCORES if is_for_folds else SCORES)[name]
    if score.multiclass_alternative and class_count > 2:
        raise ValueError(
            f"`scoring={name!r}` requires two classes, but there are {class_count}; "
            f"use `scoring={score.multiclass_alternative!r}`"
        )
    return score


def is_worker_score(scoring: Any) -> bool:
    """Return whether `scoring` names a score that is computed on the workers."""
    return isinstance(scoring, str) and scoring in SCORES
