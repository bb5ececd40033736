"""`TermBounds`: the bounds of a model's coefficients, in the units of `coef_`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from dist_logreg.tabular.encoding import serialization as rules

# Scaling a bound and unscaling the coefficient round once each.
_ROUNDING_ERROR = 2 * np.finfo(float).eps


@dataclass(frozen=True, repr=False)
class TermBounds:
    lower: np.ndarray  # of shape (terms,), and infinite where there is no bound
    upper: np.ndarray

    @classmethod
    def create_unbounded(cls, term_count: int) -> Self:
        return cls(np.full(term_count, -np.inf), np.full(term_count, np.inf))

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], term_count: int) -> Self | None:
        """Read and validate what `serialize_metadata` returned. Return None for no bounds."""
        if not (runs := metadata.get("bounds")):
            return None
        bounds = cls.create_unbounded(term_count)
        for start, stop, *interval in runs:
            lower, upper = map(float, interval)
            rules.require_member(
                0 <= start < stop <= term_count and lower <= upper,
                "fit.bounds",
                "ranges of terms, each with a lower and an upper bound",
            )
            bounds.lower[start:stop], bounds.upper[start:stop] = lower, upper
        return bounds

    @property
    def is_bounded(self) -> np.ndarray:
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    def serialize_metadata(self) -> dict[str, Any]:
        """Return [start, stop, lower, upper] for each run of terms with the same bounds."""
        lower, upper, is_bounded = self.lower, self.upper, self.is_bounded
        changes = np.flatnonzero((lower[1:] != lower[:-1]) | (upper[1:] != upper[:-1])) + 1
        runs = [
            [start, stop, lower[start], upper[start]]
            for start, stop in pairwise([0, *changes.tolist(), len(lower)])
            if is_bounded[start]
        ]
        return {"bounds": runs} if runs else {}


def round_to_bounds(coef: np.ndarray, metadata: Mapping[str, Any]) -> np.ndarray:
    """Return the unscaled `coef`, with each coefficient at a bound exactly equal to it."""
    if bounds := TermBounds.from_metadata(metadata, coef.shape[1]):
        for bound in bounds.lower, bounds.upper:
            coef = np.where(np.isclose(coef, bound, _ROUNDING_ERROR, 0), bound, coef)
    return coef
