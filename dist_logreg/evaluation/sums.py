"""Weighted sums over one worker's batches. The workers' results are added by a `Reducer`."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add

import numpy as np

from dist_logreg.evaluation.ranking import ScoreSketch
from dist_logreg.evaluation.scored import ScoredBatch, get_curve_classes, iterate_chunks

CALIBRATION_BIN_COUNT = 10


def sum_confusion_matrix(batches: Sequence[ScoredBatch], class_count: int) -> np.ndarray:
    """Return the confusion matrix: rows are true classes, and columns are predicted classes."""
    cells = np.zeros(class_count * class_count)
    for labels, weights, _, predictions in iterate_chunks(batches):
        np.add.at(cells, labels.astype(np.intp) * class_count + predictions, weights)
    return cells.reshape(class_count, class_count)


def sum_class_outcomes(batches: Sequence[ScoredBatch], class_count: int) -> np.ndarray:
    """Return the (3, classes) confusion sums, without allocating the classes² matrix."""
    sums = np.zeros((3, class_count))
    for labels, weights, _, predictions in iterate_chunks(batches):
        sums += [
            np.bincount(labels, weights * (labels == predictions), class_count),
            np.bincount(predictions, weights, class_count),
            np.bincount(labels, weights, class_count),
        ]
    return sums


def sum_log_loss(batches: Sequence[ScoredBatch], class_count: int | None = None) -> np.ndarray:
    """Return (weighted log-loss sum, weight sum).

    `class_count` is unused. It gives every function of this module the same call signature.
    """
    sums = np.zeros(2)
    for labels, weights, scores, _ in iterate_chunks(batches):
        if scores.shape[1] == 1:
            likelihoods = np.abs(scores[:, 0] - (labels == 0))
        else:
            likelihoods = scores[np.arange(len(labels)), labels]
        epsilon = np.finfo(scores.dtype).eps  # scikit-learn's clipping bound
        log_likelihoods = np.log(np.clip(likelihoods, epsilon, 1 - epsilon), dtype=float)
        sums += -weights @ log_likelihoods, weights.sum()
    return sums


def sum_brier_loss(batches: Sequence[ScoredBatch], class_count: int) -> np.ndarray:
    """Return (weighted squared-error sum over the curve classes, weight sum)."""
    sums, curve_classes = np.zeros(2), get_curve_classes(class_count)
    for labels, weights, scores, _ in iterate_chunks(batches):
        residuals = scores[:, -len(curve_classes) :].astype(float) - (
            labels[:, None] == curve_classes
        )
        sums += weights @ np.einsum("ik,ik->i", residuals, residuals), weights.sum()
    return sums


def sum_calibration_bins(
    batches: Sequence[ScoredBatch], class_count: int, bin_count: int
) -> np.ndarray:
    """Return (3, curve classes, bins): the sums of weight, of probability and of outcome."""
    curve_classes, edges = get_curve_classes(class_count), np.linspace(0, 1, bin_count + 1)
    sums = np.zeros((3, len(curve_classes) * bin_count))
    for labels, weights, scores, _ in iterate_chunks(batches):
        scores = scores[:, -len(curve_classes) :].astype(float, copy=False)
        # A bin includes its upper edge. Rounding can put the first index off by one.
        indices = np.minimum((scores * bin_count).astype(np.intp), bin_count - 1)
        indices += scores > edges[indices + 1]
        indices -= (scores <= edges[indices]) & (indices > 0)
        indices += bin_count * np.arange(len(curve_classes))
        summands = 1, scores, labels[:, None] == curve_classes
        for accumulator, values in zip(sums, summands, strict=True):
            weighted = np.broadcast_to(weights[:, None] * values, indices.shape)
            accumulator += np.bincount(indices.ravel(), weighted.ravel(), len(accumulator))
    return sums.reshape(3, len(curve_classes), bin_count)


@dataclass(frozen=True, repr=False)
class EvaluationSums:
    """The first pass of an `Evaluation`: every statistic that one pass determines."""

    confusion_matrix: np.ndarray
    log_loss: np.ndarray
    brier_loss: np.ndarray
    calibration: np.ndarray
    sketch: ScoreSketch

    @staticmethod
    def from_batches(batches: Sequence[ScoredBatch], class_count: int) -> "EvaluationSums":
        return EvaluationSums(
            sum_confusion_matrix(batches, class_count),
            sum_log_loss(batches),
            sum_brier_loss(batches, class_count),
            sum_calibration_bins(batches, class_count, CALIBRATION_BIN_COUNT),
            ScoreSketch.from_batches(batches, class_count),
        )

    def __add__(self, other: "EvaluationSums") -> "EvaluationSums":
        return EvaluationSums(*map(add, vars(self).values(), vars(other).values()))
