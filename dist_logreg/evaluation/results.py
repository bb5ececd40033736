"""`Evaluation`: the metrics and curves of a classifier on labeled rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from dist_logreg._utils.messages import format_list
from dist_logreg.evaluation.confusion import (
    RATE_NAMES,
    average_rates,
    compute_accuracy,
    compute_rates,
)
from dist_logreg.evaluation.ranking import average_areas, compute_curves
from dist_logreg.evaluation.scored import Reducer, get_curve_classes
from dist_logreg.evaluation.sums import EvaluationSums
from dist_logreg.evaluation.thresholds import ThresholdRule, parse_threshold

if TYPE_CHECKING:  # the commands start faster without it
    import pandas as pd

_AREA_NAMES = "roc_auc", "average_precision"
METRIC_NAMES = "accuracy", "log_loss", *RATE_NAMES, *_AREA_NAMES, "brier_score"
_TABLE_THRESHOLDS = 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99


class Evaluation:
    """The metrics and curves of a classifier on labeled rows.

    `Model.evaluate`, `LogisticRegression.evaluate` and `metrics.evaluate` return instances; do not
    construct one directly. Every metric uses the sample weights. A rate of 0 / 0 is 0, and an area
    that the rows leave undefined is NaN.

    Attributes
    ----------
    rows : int
        Number of evaluated rows.
    weight : float
        Sum of their sample weights.
    classes : ndarray of shape (n_classes,)
        Class labels. With two classes, the last is the positive class.
    threshold : float or None
        Probability above which a row was predicted positive. None with more than two classes.
    confusion_matrix : ndarray of shape (n_classes, n_classes)
        Entry (i, j) is the weight of the rows of class i that were predicted as class j. The dtype
        is int64 if every entry is an integer.
    accuracy : float
        Fraction of correct predictions.
    log_loss : float
        Mean negative log-probability of the true class.
    brier_score : float
        Mean squared error of the probabilities.
    precision, recall, f1 : float
        Rates of the positive class. With more than two classes, the macro average over the
        classes that occur in the labels or in the predictions.
    roc_auc, average_precision : float
        Areas of the positive class. With more than two classes, the macro average of the
        one-vs-rest areas that are defined.
    """

    def __init__(self, reduce_sum: Reducer, classes: np.ndarray, threshold: float | None) -> None:
        sums: EvaluationSums = reduce_sum(EvaluationSums.from_batches, len(classes))
        self.rows, self.classes, self.threshold = sums.sketch.row_count, classes, threshold
        self.weight = float(sums.brier_loss[1])
        self.log_loss, self.brier_score = map(compute_mean_loss, (sums.log_loss, sums.brier_loss))
        self.confusion_matrix = matrix = cast_integral_weights(sums.confusion_matrix)
        self._confusion_sums = np.array([matrix.diagonal(), matrix.sum(axis=0), matrix.sum(axis=1)])
        self.accuracy = compute_accuracy(self._confusion_sums)
        average = "binary" if len(classes) == 2 else "macro"
        self.precision, self.recall, self.f1 = average_rates(self._confusion_sums, average).tolist()
        self._thresholds = [] if threshold is None else sorted({threshold, *_TABLE_THRESHOLDS})
        self._curves = compute_curves(reduce_sum, len(classes), sums.sketch, self._thresholds)
        self._calibration_sums = sums.calibration
        self.roc_auc, self.average_precision = (
            average_areas(self._curves, name) for name in _AREA_NAMES
        )

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name}={value:.4f}" for name, value in self.get_metrics().items())
        return f"Evaluation(rows={self.rows}, {metrics})"

    def get_metrics(self) -> dict[str, float]:
        """Return the scalar metrics.

        Returns
        -------
        dict of str to float
            `accuracy`, `log_loss`, `precision`, `recall`, `f1`, `roc_auc`, `average_precision` and
            `brier_score`.
        """
        return {name: getattr(self, name) for name in METRIC_NAMES}

    def per_class(self) -> pd.DataFrame:
        """Return the metrics of each class against the rest.

        Returns
        -------
        DataFrame
            One row per class, with the columns `class`, `precision`, `recall`, `f1` and `support`
            (the weight of the class's rows). With more than two classes, also `roc_auc` and
            `average_precision`.
        """
        import pandas as pd

        columns = dict(zip(RATE_NAMES, compute_rates(*self._confusion_sums), strict=True))
        for name in _AREA_NAMES if len(self.classes) > 2 else ():
            columns[name] = [getattr(curve, name) for curve in self._curves]
        return pd.DataFrame({"class": self.classes, **columns, "support": self._confusion_sums[2]})

    def averages(self) -> pd.DataFrame:
        """Return the metrics of `per_class`, averaged over the classes.

        Returns
        -------
        DataFrame
            The rows `macro` (unweighted) and `weighted` (by support), with the metric columns of
            `per_class`.
        """
        import pandas as pd

        table = {}
        for average in "macro", "weighted":
            rates = average_rates(self._confusion_sums, average)
            table[average] = dict(zip(RATE_NAMES, rates, strict=True))
            for name in _AREA_NAMES if len(self.classes) > 2 else ():
                table[average][name] = average_areas(self._curves, name, average == "weighted")
        return pd.DataFrame.from_dict(table, orient="index")

    def roc_curve(self, label: Any = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ROC curve of one class against the rest.

        Parameters
        ----------
        label : class label, optional
            The class; required with more than two. With two, only the positive class has a curve.

        Returns
        -------
        fpr, tpr : ndarray of shape (n_thresholds,)
            False-positive and true-positive rates of the rule `probability >= threshold`.
        thresholds : ndarray of shape (n_thresholds,)
            Decreasing thresholds. The first is infinity.
        """
        return self._curves[self._get_curve_index(label)].get_roc_points()

    def precision_recall_curve(self, label: Any = None) -> tuple[np.ndarray, ...]:
        """Return the precision-recall curve of one class against the rest.

        Parameters
        ----------
        label : class label, optional
            The class; required with more than two. With two, only the positive class has a curve.

        Returns
        -------
        precision, recall : ndarray of shape (n_thresholds + 1,)
            Rates of the rule `probability >= threshold`, followed by precision 1 at recall 0.
        thresholds : ndarray of shape (n_thresholds,)
            Increasing thresholds.
        """
        return self._curves[self._get_curve_index(label)].get_precision_recall_points()

    def calibration(self, label: Any = None) -> pd.DataFrame:
        """Return the calibration curve of one class, in ten probability bins of equal width.

        Parameters
        ----------
        label : class label, optional
            The class; required with more than two. With two, only the positive class has a curve.

        Returns
        -------
        DataFrame
            One row per non-empty bin, with the columns `predicted` (the mean probability),
            `observed` (the fraction of rows in the class) and `weight`.
        """
        import pandas as pd

        bin_sums = self._calibration_sums[:, self._get_curve_index(label)]
        return pd.DataFrame(average_calibration_bins(bin_sums))

    def threshold_table(self) -> pd.DataFrame:
        """Return rates and confusion counts at `threshold` and at 14 thresholds from 0.01 to 0.99.

        Returns
        -------
        DataFrame
            One row per threshold, with the columns `threshold`, `precision`, `recall`, `f1`,
            `true_positives`, `false_positives`, `false_negatives` and `true_negatives`.

        Raises
        ------
        ValueError
            If there are more than two classes.
        """
        import pandas as pd

        validate_threshold_classes(self.classes)
        [curve] = self._curves
        true_positives, false_positives = curve.count_above(np.array(self._thresholds))
        support = curve.true_positives[-1]
        rates = compute_rates(true_positives, true_positives + false_positives, support)
        counts = {
            "true_positives": true_positives,
            "false_positives": false_positives,
            "false_negatives": support - true_positives,
            "true_negatives": curve.false_positives[-1] - false_positives,
        }
        return pd.DataFrame(
            {"threshold": self._thresholds}
            | dict(zip(RATE_NAMES, rates, strict=True))
            | {name: cast_integral_weights(values) for name, values in counts.items()}
        )

    def best_threshold(self, rule: str = "f1") -> float:
        """Return the threshold that is optimal for `rule` on the evaluated rows.

        Parameters
        ----------
        rule : str, default="f1"
            `"f1"` maximizes F1. `"recall=0.9"` maximizes precision subject to a recall of at least
            0.9, and `"precision=0.9"` maximizes recall subject to that precision.

        Returns
        -------
        float
            A probability midway between two adjacent scores. Rows above it are positive.

        Raises
        ------
        ValueError
            If the rows do not have exactly two classes, or no threshold satisfies `rule`.
        """
        if isinstance(threshold := parse_threshold(rule), ThresholdRule):
            validate_threshold_classes(self.classes)
            return threshold.select_threshold(self._curves[0])[0]
        return threshold

    def to_dict(self) -> dict[str, Any]:
        """Return the results as JSON-serializable values, with None in place of NaN.

        Returns
        -------
        dict
            `rows`, `weight`, the items of `get_metrics`, `threshold`, `classes`,
            `confusion_matrix`, `per_class` (a list of records), and the rows `macro` and `weighted`
            of `averages`.
        """
        averages = self.averages().to_dict("index")
        return {
            "rows": self.rows,
            "weight": self.weight,
            **replace_non_finite(self.get_metrics()),
            "threshold": self.threshold,
            "classes": self.classes.tolist(),
            "confusion_matrix": self.confusion_matrix.tolist(),
            "per_class": list(map(replace_non_finite, self.per_class().to_dict("records"))),
            **{name: replace_non_finite(row) for name, row in averages.items()},
        }

    def _get_curve_index(self, label: Any) -> int:
        labels = self.classes[get_curve_classes(len(self.classes))].tolist()
        if label is None and len(labels) == 1:
            return 0
        if label not in labels:
            raise ValueError(f"`label` must be one of {format_list(labels, 20)}; got {label!r}")
        return labels.index(label)


def validate_threshold_classes(classes: np.ndarray) -> None:
    if len(classes) > 2:
        raise ValueError(f"a threshold requires two classes, but there are {len(classes)}")


def require_positive_weight(weight_sum: float) -> None:
    if not weight_sum > 0:
        raise ValueError("there is no row with a label and a weight above zero to evaluate")


def compute_mean_loss(loss_sums: np.ndarray) -> float:
    """Return the weighted mean from `loss_sums`, which is (loss sum, weight sum)."""
    require_positive_weight(loss_sums[1])
    return float(loss_sums[0] / loss_sums[1])


def average_calibration_bins(bin_sums: np.ndarray) -> dict[str, np.ndarray]:
    """Return the means and weights of the non-empty bins, from one class's (3, bins) sums."""
    weights, probability_sums, outcome_sums = bin_sums[:, bin_sums[0] > 0]
    return {
        "predicted": probability_sums / weights,
        "observed": outcome_sums / weights,
        "weight": cast_integral_weights(weights),
    }


def cast_integral_weights(weights: np.ndarray) -> np.ndarray:
    """Return `weights` as int64 if every value is an integer, and otherwise unchanged."""
    is_integral = (weights == np.rint(weights)).all() and weights.max(initial=0) < 2**53
    return weights.astype(np.int64) if is_integral else weights


def replace_non_finite(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return `metrics` with None in place of NaN and infinity, which JSON cannot represent."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in metrics.items()
    }
