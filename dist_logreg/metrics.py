"""scikit-learn's classification metrics, for Dask collections and in-memory arrays.

Dask input is computed once, on the current client's workers or otherwise on threads, and only
summaries are sent to the client. The inputs may be chunked differently; rows are paired by
position.

Curves and areas are exact up to 1,048,576 rows. Above that, the thresholds are quantiles of the
scores: every point of a curve is still exact, and areas are approximate.
"""

from typing import Any

import numpy as np

from dist_logreg._utils.options import validate_choice
from dist_logreg.distributed.retry import retry_on_worker_loss
from dist_logreg.evaluation import confusion, results, sums
from dist_logreg.evaluation.inputs import count_predictions, scatter_scores
from dist_logreg.evaluation.ranking import Curve, average_areas, compute_curves
from dist_logreg.evaluation.results import Evaluation

__all__ = [
    "Evaluation",
    "accuracy_score",
    "average_precision_score",
    "balanced_accuracy_score",
    "brier_score_loss",
    "calibration_curve",
    "confusion_matrix",
    "evaluate",
    "f1_score",
    "log_loss",
    "precision_recall_curve",
    "precision_recall_fscore_support",
    "precision_score",
    "recall_score",
    "roc_auc_score",
    "roc_curve",
]

_MAX_BINS = 100_000


@retry_on_worker_loss
def evaluate(
    y_true: Any,
    y_proba: Any,
    *,
    labels: Any = None,
    pos_label: Any = None,
    sample_weight: Any = None,
    threshold: float | None = None,
) -> Evaluation:
    """Compute every metric and curve, in two passes over the rows.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_proba : array-like or Dask collection of shape (n_samples,) or (n_samples, n_classes)
        Probabilities of each class, or of the positive class of two.
    labels : array-like of shape (n_classes,), optional
        The class of each column, in any order. By default, the sorted labels in `y_true`.
    pos_label : class label, optional
        The class that a single column of scores refers to. By default, the last in sorted order.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.
    threshold : float, optional
        With two classes, the probability above which a row is predicted positive; 0.5 by default.
        With more classes it must be None, and the most probable class is predicted.

    Returns
    -------
    Evaluation
        The metrics, curves and confusion matrix.

    Examples
    --------
    >>> evaluate([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).roc_auc
    0.75
    """
    if threshold is not None and not 0 < threshold < 1:
        raise ValueError(f"`threshold` must be between 0 and 1; got {threshold!r}")
    binary_threshold = threshold or 0.5
    with scatter_scores(
        y_true,
        y_proba,
        sample_weight,
        labels=labels,
        pos_label=pos_label,
        threshold=binary_threshold,
    ) as (reduce_sum, classes):
        if threshold:
            results.validate_threshold_classes(classes)
        return Evaluation(reduce_sum, classes, binary_threshold if len(classes) == 2 else None)


def confusion_matrix(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    sample_weight: Any = None,
    normalize: str | None = None,
) -> np.ndarray:
    """Compute the confusion matrix.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_pred : array-like or Dask collection of shape (n_samples,)
        Predicted labels.
    labels : array-like of shape (n_classes,), optional
        The classes to include, in order. By default, the sorted labels in `y_true` and `y_pred`.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.
    normalize : {"true", "pred", "all"}, optional
        Divide by the sum of each row, of each column, or of the whole matrix.

    Returns
    -------
    ndarray of shape (n_classes, n_classes)
        Entry (i, j) is the weight of the rows of class i that were predicted as class j.
    """
    validate_choice("normalize", normalize, ("true", "pred", "all", None))
    matrix, _, indices = count_predictions(
        y_true, y_pred, sample_weight, labels, sums.sum_confusion_matrix
    )
    matrix = matrix[np.ix_(indices, indices)]
    if not normalize:
        return results.cast_integral_weights(matrix)
    divisors = matrix.sum(axis={"true": 1, "pred": 0, "all": None}[normalize], keepdims=True)
    return matrix / np.where(divisors, divisors, 1)


def accuracy_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Compute the fraction of correct predictions.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_pred : array-like or Dask collection of shape (n_samples,)
        Predicted labels.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.

    Returns
    -------
    float
        The weighted accuracy, from 0 to 1.
    """
    return confusion.compute_accuracy(count_predictions(y_true, y_pred, sample_weight)[0])


def balanced_accuracy_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Compute the mean recall of the classes in `y_true`.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_pred : array-like or Dask collection of shape (n_samples,)
        Predicted labels.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.

    Returns
    -------
    float
        The balanced accuracy, from 0 to 1.
    """
    return confusion.compute_balanced_accuracy(count_predictions(y_true, y_pred, sample_weight)[0])


def precision_recall_fscore_support(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = None,
    sample_weight: Any = None,
    zero_division: int = 0,
) -> tuple[Any, ...]:
    """Compute precision, recall, F1 and support.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_pred : array-like or Dask collection of shape (n_samples,)
        Predicted labels.
    labels : array-like of shape (n_classes,), optional
        The classes to include, in order. By default, the sorted labels in `y_true` and `y_pred`.
        Ignored with `average="binary"`.
    pos_label : class label, default=1
        The positive class, for `average="binary"`.
    average : {"binary", "macro", "weighted", "micro"}, optional
        `"binary"` reports `pos_label` only. `"macro"` is the unweighted mean over the classes,
        `"weighted"` weights them by support, and `"micro"` pools their counts. By default, each
        class is reported.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.
    zero_division : {0}, default=0
        The value of a rate of 0 / 0. Only 0 is supported.

    Returns
    -------
    precision, recall, f1 : float or ndarray of shape (n_classes,)
        Arrays if `average` is None.
    support : ndarray of shape (n_classes,) or None
        The weight of each class in `y_true`. None if `average` is set.
    """
    validate_choice("average", average, ("binary", *confusion.AVERAGES, None))
    validate_choice("zero_division", zero_division, (0,))
    labels = [pos_label] if average == "binary" else labels
    counts, classes, indices = count_predictions(y_true, y_pred, sample_weight, labels)
    if average == "binary" and len(classes) > 2:
        raise ValueError(
            f"`average='binary'` requires two classes that include `pos_label={pos_label!r}`; "
            f"got {classes[:12].tolist()}. Set `pos_label`, or another `average`"
        )
    if average is None:
        support = results.cast_integral_weights(counts[2, indices])
        return *confusion.compute_rates(*counts[:, indices]), support
    rates = confusion.average_rates(counts, "macro" if average == "binary" else average, indices)
    return *rates.tolist(), None


def precision_score(y_true: Any, y_pred: Any, *, average: Any = "binary", **options: Any) -> Any:
    """Compute the precision: true positives / predicted positives.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_pred : array-like or Dask collection of shape (n_samples,)
        Predicted labels.
    average : {"binary", "macro", "weighted", "micro"} or None, default="binary"
        How to average over the classes; see `precision_recall_fscore_support`.
    **options
        `labels`, `pos_label`, `sample_weight` and `zero_division`, as for that function.

    Returns
    -------
    float or ndarray of shape (n_classes,)
        An array if `average` is None.
    """
    return precision_recall_fscore_support(y_true, y_pred, average=average, **options)[0]


def recall_score(y_true: Any, y_pred: Any, *, average: Any = "binary", **options: Any) -> Any:
    """Compute the recall: true positives / actual positives.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_pred : array-like or Dask collection of shape (n_samples,)
        Predicted labels.
    average : {"binary", "macro", "weighted", "micro"} or None, default="binary"
        How to average over the classes; see `precision_recall_fscore_support`.
    **options
        `labels`, `pos_label`, `sample_weight` and `zero_division`, as for that function.

    Returns
    -------
    float or ndarray of shape (n_classes,)
        An array if `average` is None.
    """
    return precision_recall_fscore_support(y_true, y_pred, average=average, **options)[1]


def f1_score(y_true: Any, y_pred: Any, *, average: Any = "binary", **options: Any) -> Any:
    """Compute the F1 score: the harmonic mean of precision and recall.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_pred : array-like or Dask collection of shape (n_samples,)
        Predicted labels.
    average : {"binary", "macro", "weighted", "micro"} or None, default="binary"
        How to average over the classes; see `precision_recall_fscore_support`.
    **options
        `labels`, `pos_label`, `sample_weight` and `zero_division`, as for that function.

    Returns
    -------
    float or ndarray of shape (n_classes,)
        An array if `average` is None.
    """
    return precision_recall_fscore_support(y_true, y_pred, average=average, **options)[2]


@retry_on_worker_loss
def log_loss(y_true: Any, y_proba: Any, *, labels: Any = None, sample_weight: Any = None) -> float:
    """Compute the mean negative log-probability of the true class.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_proba : array-like or Dask collection of shape (n_samples,) or (n_samples, n_classes)
        Probabilities of each class, or of the positive class of two.
    labels : array-like of shape (n_classes,), optional
        The class of each column, in sorted order. By default, the labels in `y_true`.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.

    Returns
    -------
    float
        The log-loss. Probabilities are clipped to [eps, 1 - eps] of their dtype.
    """
    with scatter_scores(y_true, y_proba, sample_weight, labels=labels) as (reduce_sum, _):
        return results.compute_mean_loss(reduce_sum(sums.sum_log_loss))


@retry_on_worker_loss
def brier_score_loss(
    y_true: Any,
    y_proba: Any,
    *,
    labels: Any = None,
    pos_label: Any = None,
    sample_weight: Any = None,
) -> float:
    """Compute the mean squared error of the probabilities.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_proba : array-like or Dask collection of shape (n_samples,) or (n_samples, n_classes)
        Probabilities of each class, or of the positive class of two.
    labels : array-like of shape (n_classes,), optional
        The class of each column, in sorted order. By default, the labels in `y_true`.
    pos_label : class label, optional
        The class that a single column of scores refers to. By default, the last in sorted order.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.

    Returns
    -------
    float
        With two classes, the error of the positive class, from 0 to 1. With more, the sum over
        the classes, from 0 to 2.
    """
    with scatter_scores(
        y_true,
        y_proba,
        sample_weight,
        labels=labels,
        pos_label=pos_label,
    ) as (reduce_sum, classes):
        return results.compute_mean_loss(reduce_sum(sums.sum_brier_loss, len(classes)))


@retry_on_worker_loss
def calibration_curve(
    y_true: Any, y_prob: Any, *, pos_label: Any = None, n_bins: int = 5, sample_weight: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the calibration curve of a binary classifier.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_prob : array-like or Dask collection of shape (n_samples,)
        Probabilities of the positive class.
    pos_label : class label, optional
        The class that a single column of scores refers to. By default, the last in sorted order.
    n_bins : int, default=5
        Number of equal-width bins on [0, 1]; at most 100,000.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.

    Returns
    -------
    prob_true : ndarray of shape (n_nonempty_bins,)
        The fraction of positive rows in each non-empty bin.
    prob_pred : ndarray of shape (n_nonempty_bins,)
        The mean probability in each non-empty bin.
    """
    if not (isinstance(n_bins, int | np.integer) and 1 <= n_bins <= _MAX_BINS):
        raise ValueError(f"`n_bins` must be an integer from 1 to {_MAX_BINS:,}; got {n_bins!r}")
    with scatter_scores(
        y_true, y_prob, sample_weight, pos_label=pos_label, is_binary_curve=True
    ) as (reduce_sum, _):
        bins = results.average_calibration_bins(
            reduce_sum(sums.sum_calibration_bins, 2, n_bins)[:, 0]
        )
    return bins["observed"], bins["predicted"]


def roc_curve(
    y_true: Any, y_score: Any, *, pos_label: Any = None, sample_weight: Any = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the ROC curve of a binary classifier.

    Every point is a point of scikit-learn's curve. Consecutive negative rows produce one point.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_score : array-like or Dask collection of shape (n_samples,)
        Probabilities or decision values of the positive class.
    pos_label : class label, optional
        The class that a single column of scores refers to. By default, the last in sorted order.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.

    Returns
    -------
    fpr, tpr : ndarray of shape (n_thresholds,)
        False-positive and true-positive rates of the rule `y_score >= threshold`.
    thresholds : ndarray of shape (n_thresholds,)
        Decreasing thresholds. The first is infinity.
    """
    [curve] = _compute_input_curves(
        y_true, y_score, sample_weight, pos_label=pos_label, is_binary_curve=True
    )
    return curve.get_roc_points()


def precision_recall_curve(
    y_true: Any, y_score: Any, *, pos_label: Any = None, sample_weight: Any = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the precision-recall curve of a binary classifier.

    Every point is a point of scikit-learn's curve. Consecutive negative rows produce one point.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_score : array-like or Dask collection of shape (n_samples,)
        Probabilities or decision values of the positive class.
    pos_label : class label, optional
        The class that a single column of scores refers to. By default, the last in sorted order.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.

    Returns
    -------
    precision, recall : ndarray of shape (n_thresholds + 1,)
        Rates of the rule `y_score >= threshold`, followed by precision 1 at recall 0.
    thresholds : ndarray of shape (n_thresholds,)
        Increasing thresholds.
    """
    [curve] = _compute_input_curves(
        y_true, y_score, sample_weight, pos_label=pos_label, is_binary_curve=True
    )
    return curve.get_precision_recall_points()


def roc_auc_score(
    y_true: Any,
    y_score: Any,
    *,
    average: str | None = "macro",
    multi_class: str = "ovr",
    labels: Any = None,
    sample_weight: Any = None,
) -> Any:
    """Compute the area under the ROC curve.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_score : array-like or Dask collection of shape (n_samples,) or (n_samples, n_classes)
        Probabilities or decision values of each class, or of the positive class of two.
    average : {"macro", "weighted"} or None, default="macro"
        How to average the one-vs-rest areas of more than two classes: unweighted, by support, or
        not at all. An average excludes the classes whose area is undefined.
    multi_class : {"ovr"}, default="ovr"
        Only one-vs-rest is supported.
    labels : array-like of shape (n_classes,), optional
        The class of each column, in sorted order. By default, the labels in `y_true`.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.

    Returns
    -------
    float or ndarray of shape (n_classes,)
        An array if `average` is None and there are more than two classes. The area of a class
        without both positive and negative rows is NaN.
    """
    validate_choice("multi_class", multi_class, ("ovr",))
    return _compute_area("roc_auc", average, y_true, y_score, sample_weight, labels=labels)


def average_precision_score(
    y_true: Any,
    y_score: Any,
    *,
    average: str | None = "macro",
    pos_label: Any = 1,
    labels: Any = None,
    sample_weight: Any = None,
) -> Any:
    """Compute the average precision: the mean of the precisions, weighted by the gains in recall.

    Parameters
    ----------
    y_true : array-like or Dask collection of shape (n_samples,)
        True labels.
    y_score : array-like or Dask collection of shape (n_samples,) or (n_samples, n_classes)
        Probabilities or decision values of each class, or of the positive class of two.
    average : {"macro", "weighted"} or None, default="macro"
        How to average the one-vs-rest areas of more than two classes: unweighted, by support, or
        not at all. An average excludes the classes whose area is undefined.
    pos_label : class label, default=1
        The class that a single column of scores refers to.
    labels : array-like of shape (n_classes,), optional
        The class of each column, in sorted order. By default, the labels in `y_true`.
    sample_weight : array-like or Dask collection of shape (n_samples,), optional
        Non-negative row weights.

    Returns
    -------
    float or ndarray of shape (n_classes,)
        An array if `average` is None and there are more than two classes. The area of a class
        without positive rows is NaN.
    """
    has_column_per_class = np.ndim(y_score) == 2 and np.shape(y_score)[1] > 1
    pos_label = None if has_column_per_class and pos_label == 1 else pos_label
    return _compute_area(
        "average_precision",
        average,
        y_true,
        y_score,
        sample_weight,
        labels=labels,
        pos_label=pos_label,
    )


def _compute_area(area_name: str, average: str | None, *inputs: Any, **options: Any) -> Any:
    validate_choice("average", average, ("macro", "weighted", None))
    curves = _compute_input_curves(*inputs, **options)
    if average is None and len(curves) > 1:
        return np.array([getattr(curve, area_name) for curve in curves])
    return average_areas(curves, area_name, average == "weighted")


@retry_on_worker_loss
def _compute_input_curves(*inputs: Any, **options: Any) -> list[Curve]:
    """`inputs` and `options` are the arguments of `scatter_scores`."""
    with scatter_scores(*inputs, are_probabilities=False, **options) as (reduce_sum, classes):
        curves = compute_curves(reduce_sum, len(classes))
    results.require_positive_weight(len(curves[0].min_scores))  # zero-weight bins are dropped
    return curves
