"""The starting point of each fit on a path of penalties.

Where the classes are nearly separable, θ grows about linearly in log C. The line through the last
two solutions then passes much closer to the next one than the last solution is.
"""

from typing import NamedTuple, cast

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.solvers.loop import OptimizeResult

# Positions on that line, where the two solutions are at 0 and 1.
_FRACTIONS = np.array([1, 1.3, 1.7, 2.1, 2.6])
# The search and the new start cost about three iterations, which a shorter fit would not repay.
_MIN_ITERATION_COUNT = 10


class _PathPoint(NamedTuple):
    """The fields of a `Point` that `Objective.evaluate_between` reads."""

    theta: DistributedValue
    logits: DistributedValue


class PathStarts:
    """Holds the last solution, and the one before it if that is worth an extrapolation."""

    def __init__(self) -> None:
        self._points: list[_PathPoint] = []

    def add_result(self, result: OptimizeResult) -> None:
        earlier = self._points[-1:] if len(result.history) >= _MIN_ITERATION_COUNT else []
        self._points = [*earlier, _PathPoint(result.theta, result.logits)]

    def choose_start(self, objective: Objective) -> DistributedValue | None:
        """Return the best of a few points on the line, which are compared without reading X."""
        if not self._points:
            return None
        *earlier, last = self._points
        self._points = [last]
        # An extrapolation would cross zeros and bounds, and saves proximal steps almost nothing.
        if not earlier or objective.config.penalty.requires_proximal_steps:
            return last.theta
        values = objective.evaluate_between(cast(Point, earlier[0]), cast(Point, last), _FRACTIONS)
        if not (index := np.nan_to_num(values, nan=np.inf).argmin()):
            return last.theta  # whose loss and gradient are cached
        fraction = float(_FRACTIONS[index])
        return objective.coordinator.apply(
            _extrapolate_theta, earlier[0].theta, last.theta, fraction
        )


def _extrapolate_theta(earlier: np.ndarray, last: np.ndarray, fraction: float) -> np.ndarray:
    return earlier + fraction * (last - earlier)
