"""Rows that each stand for several trials, whose label counts successes or is their proportion."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dist_logreg._utils.messages import log_warning
from dist_logreg.io.labels import SampleArrays, validate_finite

# Takes "y" or "trials", a mask of its invalid rows and their problem. It raises if there are any.
type RowRejecter = Callable[[str, np.ndarray, str], None]


@dataclass(frozen=True)
class SuccessSummary:
    """What decides between counts and proportions. Adding two merges their partitions."""

    has_fractions: bool = False
    maximum: float = 0.0
    total: float = 0.0

    @classmethod
    def from_values(cls, successes: np.ndarray) -> "SuccessSummary":
        has_fractions = bool((successes != np.rint(successes)).any())
        return cls(has_fractions, float(successes.max(initial=0)), float(successes.sum()))

    def __add__(self, other: "SuccessSummary") -> "SuccessSummary":
        return SuccessSummary(
            self.has_fractions or other.has_fractions,
            max(self.maximum, other.maximum),
            self.total + other.total,
        )

    @property
    def has_total(self) -> bool:
        """Whether one value is the sum of all the others."""
        return 0 < 2 * self.maximum == self.total

    def detect_proportions(self, name: str, default: bool | None = None) -> bool:
        """Return whether `name` holds proportions. `default` decides if it has only 0 and 1."""
        if self.maximum > 1 or self.has_fractions:
            return self.maximum <= 1
        if default is None:
            log_warning(
                f"{name} holds only 0 and 1, which `trials` reads as counts of successes. If all "
                "trials of a row have the same outcome, pass their number as its weight instead"
            )
        return bool(default)


def compute_proportions(
    successes: np.ndarray, trials: np.ndarray, is_proportion: bool, reject_rows: RowRejecter
) -> np.ndarray:
    """Return each row's fraction of successes; 0 for a row with no trials."""
    reject_rows("trials", (trials < 0) | (trials != np.rint(trials)), "is not a count of `trials`")
    reject_rows("y", successes < 0, "is a negative number of successes")
    if is_proportion:
        reject_rows("y", successes > 1, "is above 1, but the label holds proportions of `trials`")
        return successes * (trials > 0)
    reject_rows(
        "y", successes != np.rint(successes), "is not whole, but the label counts successes"
    )
    reject_rows("y", successes > trials, "exceeds the row's `trials`")
    return successes / np.maximum(trials, 1)


def summarize_successes(sample_arrays: SampleArrays) -> SuccessSummary:
    return SuccessSummary.from_values(_validate_numbers(sample_arrays.y, "y"))


def convert_successes(sample_arrays: SampleArrays, is_proportion: bool) -> SampleArrays:
    """Return the caller's `sample_arrays` with the successes in `y` moved to `proportions`."""
    assert sample_arrays.trials is not None
    arrays = {
        "y": sample_arrays.y.astype(np.float64),
        "trials": _validate_numbers(sample_arrays.trials, "trials"),
    }

    def reject_rows(name: str, is_invalid: np.ndarray, problem: str) -> None:
        if is_invalid.any():
            y, trials = (array[is_invalid.argmax()] for array in arrays.values())
            subject = f"y={y:g} with trials={trials:g}" if name == "y" else f"trials={trials:g}"
            raise ValueError(f"{subject} {problem}")

    proportions = compute_proportions(arrays["y"], arrays["trials"], is_proportion, reject_rows)
    labels = (proportions > 0).astype(np.int32)
    return replace(sample_arrays, y=labels, trials=arrays["trials"], proportions=proportions)


def _validate_numbers(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"with `trials`, {name} must hold numbers, but has dtype {values.dtype}")
    validate_finite(values, name)
    return values.astype(np.float64, copy=False)
