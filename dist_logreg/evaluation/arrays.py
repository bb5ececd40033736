"""Validate label and score arrays on the workers, and convert them to `ScoredBatch`."""

from typing import Any

import numpy as np

from dist_logreg._utils.messages import format_list
from dist_logreg.evaluation.outcomes import split_batch_by_outcome
from dist_logreg.evaluation.scored import PredictFunction, ScoredBatch
from dist_logreg.io.labels import (
    SampleArrays,
    factorize_labels,
    get_row_weights,
    validate_finite,
    validate_sample_weight,
)
from dist_logreg.optimize import link

Factorization = tuple[np.ndarray, np.ndarray]  # the unique labels, and each row's index into them
_PROBABILITY_SUM_TOLERANCE = 1e-3  # per class


def factorize_label_columns(
    columns: dict[str, np.ndarray],
) -> tuple[dict[str, Factorization], list[dict[str, Any]]]:
    """Return the factorizations of `y_true` and `y_pred`, and this partition's metadata.

    The factorizations stay on the worker. The metadata holds each column's unique labels and the
    `score_count` per row; it is a one-item list, so that the reduction concatenates it.
    """
    factorizations: dict[str, Factorization] = {
        name: factorize_labels(columns[name]) for name in ("y_true", "y_pred") if name in columns
    }
    unique_labels = {name: factorization[0] for name, factorization in factorizations.items()}
    score_count = columns["y_score"][0].size if "y_score" in columns else 0
    return factorizations, [unique_labels | {"score_count": score_count}]


def encode_labels(factorization: Factorization, classes: np.ndarray, name: str) -> np.ndarray:
    """Return each row's index into `classes`. `name` identifies the input in error messages."""
    unique_labels, codes = factorization
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    if unknown := [label for label in unique_labels.tolist() if label not in index_by_label]:
        raise ValueError(
            f"{name} contains the label {unknown[0]!r}, "
            f"but the classes are {format_list(classes.tolist())}"
        )
    indices = np.array([index_by_label[label] for label in unique_labels.tolist()], np.int32)
    return codes if (indices == np.arange(len(indices))).all() else indices[codes]


def build_batches_from_columns(
    columns: dict[str, np.ndarray],
    factorizations: dict[str, Factorization],
    classes: np.ndarray,
    are_probabilities: bool = False,
    threshold: float | None = None,
) -> list[ScoredBatch]:
    """Return `columns` as one batch. With a `threshold`, predictions are derived from `y_score`."""
    labels, *predictions = (
        encode_labels(value, classes, key) for key, value in factorizations.items()
    )
    weights = validate_sample_weight(SampleArrays(labels, columns.get("sample_weight")))
    if (scores := columns.get("y_score")) is not None:
        scores = scores.reshape(len(scores), -1)
        scores = scores if scores.dtype in (np.float32, np.float64) else scores.astype(float)
        validate_finite(scores, "y_score")
        if are_probabilities:
            _validate_probabilities(scores)
        if threshold is not None and len(classes) > 2:
            predictions = [scores.argmax(axis=1)]
        elif threshold is not None:
            predictions = [(scores[:, -1] > np.float64(threshold)).view(np.int8)]
    return [ScoredBatch(labels, weights, scores, *predictions)]


def _validate_probabilities(scores: np.ndarray) -> None:
    for extreme in scores.min(), scores.max():
        if not 0 <= extreme <= 1:
            raise ValueError(f"probabilities must be from 0 to 1; got {extreme:g}")
    if scores.shape[1] > 1:
        row_sums = scores @ np.ones(scores.shape[1], scores.dtype)
        worst_sum = row_sums[np.abs(row_sums - 1).argmax()]
        if abs(worst_sum - 1) > _PROBABILITY_SUM_TOLERANCE * scores.shape[1]:
            raise ValueError(f"the probabilities of each row must sum to 1; got {worst_sum:g}")


def _predict_all(logits: np.ndarray, one_vs_rest: bool) -> tuple[np.ndarray, np.ndarray]:
    return link.compute_probabilities(logits, one_vs_rest), link.predict_labels(logits)


def build_batches_from_logits(
    logits: np.ndarray,
    sample_arrays: SampleArrays,
    classes: np.ndarray,
    one_vs_rest: bool,
    predict: PredictFunction = _predict_all,
) -> list[ScoredBatch]:
    """Return batches with the scores and predictions that `predict` derives from `logits`.

    The default is both probabilities and predictions, as `Evaluation` requires.
    """
    labels = encode_labels(factorize_labels(sample_arrays.y), classes, "y")
    has_trials = sample_arrays.trials is not None
    weights = (get_row_weights if has_trials else validate_sample_weight)(sample_arrays)
    batch = ScoredBatch(labels, weights, *predict(logits, one_vs_rest))
    return split_batch_by_outcome(batch, sample_arrays.proportions)
