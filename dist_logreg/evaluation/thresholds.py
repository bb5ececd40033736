"""Select a decision threshold: at the maximum F1, or at a required precision or recall."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from dist_logreg.evaluation.confusion import RATE_NAMES, compute_rates
from dist_logreg.evaluation.ranking import Curve

_RATE_TOLERANCE = 1e-12  # 9 / 10 must satisfy 0.9, in whatever order the weights were summed


@dataclass(frozen=True)
class ThresholdRule:
    """Maximize F1; or, subject to `rate` ≥ `min_value`, the other of precision and recall."""

    rate: str
    min_value: float = 0.0

    def __str__(self) -> str:
        return f"{self.rate}={self.min_value:g}" if self.min_value else self.rate

    def select_threshold(self, curve: Curve) -> tuple[float, dict[str, float]]:
        """Return the best threshold, midway between two adjacent scores, and its rates."""
        true_positives, false_positives = curve.true_positives, curve.false_positives
        if not (true_positives[-1] and false_positives[-1]):
            raise ValueError(f"selecting `threshold='{self}'` requires rows of both classes")
        rates = compute_rates(true_positives, true_positives + false_positives, true_positives[-1])
        precision, recall, f1 = rates
        criterion = {
            "f1": f1,
            "precision": np.where(precision >= self.min_value - _RATE_TOLERANCE, recall, -1),
            "recall": np.where(recall >= self.min_value - _RATE_TOLERANCE, precision, -1),
        }[self.rate]
        is_attainable = curve.min_scores > 0  # no threshold is below a probability of 0
        if (criterion := np.where(is_attainable, criterion, -1)).max() < 0:
            max_rate = rates[RATE_NAMES.index(self.rate)].max(initial=0, where=is_attainable)
            raise ValueError(
                f"`threshold='{self}'` is not attainable on these rows; "
                f"the maximum {self.rate} is {max_rate:.4g}"
            )
        best_index = int(criterion.argmax())
        upper, lower = curve.min_scores[best_index], np.append(curve.max_scores, 0)[best_index + 1]
        threshold = min((upper + lower) / 2, np.nextafter(upper, 0)) or upper
        return float(threshold), dict(zip(RATE_NAMES, rates[:, best_index].tolist(), strict=True))


def parse_threshold(threshold: Any) -> float | ThresholdRule:
    """Return the `threshold` option as a probability or as a rule."""
    text = "".join(threshold.lower().split()) if isinstance(threshold, str) else ""
    if text == "f1":
        return ThresholdRule(text)
    rate, value = None, threshold
    if match := re.fullmatch(r"(?:(precision|recall)=)?((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)", text):
        rate, value = match[1], float(match[2])
    if isinstance(value, Real) and (0 < float(value) < 1 or (rate and value == 1)):
        return ThresholdRule(rate, float(value)) if rate else float(value)
    raise ValueError(
        "`threshold` must be a number between 0 and 1, 'f1', or a constraint such as "
        f"'recall=0.9' or 'precision=0.9'; got {threshold!r}"
    )
