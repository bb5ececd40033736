"""Accuracy, precision, recall and F1 from the confusion sums.

`confusion_sums` has shape (3, classes): each class's weight of true positives, of predicted rows
and of true rows (its support). As in scikit-learn, a rate of 0 / 0 is 0.
"""

import numpy as np

RATE_NAMES = "precision", "recall", "f1"
AVERAGES = "macro", "weighted", "micro"


def compute_accuracy(confusion_sums: np.ndarray) -> float:
    return float(confusion_sums[0].sum() / confusion_sums[2].sum())


def compute_balanced_accuracy(confusion_sums: np.ndarray) -> float:
    """Return the mean recall of the classes with positive support."""
    return float(compute_rates(*confusion_sums)[1, confusion_sums[2] > 0].mean())


def compute_rates(
    true_positives: np.ndarray, predicted: np.ndarray, support: np.ndarray
) -> np.ndarray:
    """Return precision, recall and F1, stacked along a new first axis."""
    divisors = np.array(np.broadcast_arrays(predicted, support, (predicted + support) / 2), float)
    return np.divide(true_positives, divisors, out=np.zeros_like(divisors), where=divisors > 0)


def average_rates(
    confusion_sums: np.ndarray, average: str, class_indices: np.ndarray | None = None
) -> np.ndarray:
    """Return precision, recall and F1, averaged over `class_indices`.

    The default is the classes that occur in the labels or in the predictions.
    """
    if average == "binary":
        return compute_rates(*confusion_sums[:, 1])
    sums = confusion_sums[:, confusion_sums.any(axis=0) if class_indices is None else class_indices]
    if average == "micro":
        return compute_rates(*sums.sum(axis=1))
    weights = sums[2] if average == "weighted" and sums[2].any() else None
    return np.average(compute_rates(*sums), axis=1, weights=weights)
