"""A line search that takes inexact shortcuts while the optimum is far away.

It exchanges long vectors in float32. It reads a 16-bit copy of a large dense X. And where the two
products of a pass are as fast apart as fused, it chooses the step length between them, which saves
L-BFGS a fifth to a third of its steps. The logits are then updated, and not computed from θ.

Rounding changes the objective only slightly, unless the terms of the logits cancel. Any sign of
that, like the approach of the optimum, ends all shortcuts for the rest of the solve. No inexact
evaluation can end a fit, so rounding affects only its speed.
"""

import math
from dataclasses import replace

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.convergence.certificate import NEAR_BOUND_FACTOR
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.penalties.base import PenaltyTerm
from dist_logreg.optimize.preconditioners.config import OperationCosts
from dist_logreg.optimize.preconditioners.preconditioner import ConvergenceEstimate
from dist_logreg.optimize.quantization import is_quantization_worthwhile, quantize_objective
from dist_logreg.optimize.solvers.line_search import ROUNDING_TOLERANCE, Prefetcher, search_line
from dist_logreg.optimize.solvers.loop import N_ITER_NO_CHANGE, StallDetector

# Within this factor of the tolerance the next point may be the last, so it is evaluated exactly.
# The second applies if only the step's length is at stake, since unit steps converge more slowly.
_NEAR_GAP_FACTOR, _UNROUNDED_NEAR_GAP_FACTOR = 100, 5
_MIN_RELATIVE_DECREASE = 1e-8  # in one step; a smaller one is too close to the rounding error
_MAX_ROUNDED_TRIALS = 3

# Relative to the objective: the decrement from which the 16-bit copy repays its cost, the
# copy's error, and the decrement below which its optimum is no nearer to the exact one.
_MIN_INITIAL_DECREMENT, _QUANTIZATION_ERROR, _MIN_QUANTIZED_DECREMENT = 0.05, 1e-5, 1e-11


class RoundedLineSearch:
    """The line searches of one solve. `is_exact` describes the last point that it returned."""

    def __init__(self, objective: Objective, tol: float, may_use_curvature: bool) -> None:
        # Without a ridge, nothing bounds the cancellation between nearly collinear columns.
        penalty, layout = objective.config.penalty, objective.layout
        self._exact, self._tol = objective, tol
        self._rounded = replace(objective, may_round=layout.has_long_vectors and bool(penalty.l2))
        is_ridge = may_use_curvature and penalty.terms is PenaltyTerm.L2
        self._uses_curvature = (
            is_ridge
            and not layout.is_on_disk
            and OperationCosts.from_objective(objective).is_line_curvature_cheap
        )
        self._may_round = self._rounded.may_round or self._uses_curvature
        self._may_quantize = is_ridge and is_quantization_worthwhile(objective)
        self._lowest_bound, self._stall_detector = math.inf, StallDetector(N_ITER_NO_CHANGE // 2)
        self.is_exact = not self._rounded.may_round

    @property
    def objective(self) -> Objective:
        """The objective on which the next trials are evaluated."""
        return self._rounded if self._may_round else self._exact

    def evaluate_start(self, theta: DistributedValue) -> Point:
        return self._rounded.evaluate_point(theta)

    def search_line(
        self,
        point: Point,
        direction: DistributedValue,
        derivative: float,
        estimate: ConvergenceEstimate,
        prefetch: Prefetcher,
    ) -> tuple[Point, float] | None:
        """Like `search_line`. A length of 0 means that `point` had to be evaluated again."""
        is_far = estimate.solver_decrement > _MIN_INITIAL_DECREMENT * point.value
        if self._may_quantize and is_far and (quantized := quantize_objective(self._exact)):
            self._rounded, self._may_round = quantized, True
        self._may_quantize, is_quantized = False, self._rounded.X is not self._exact.X
        if is_quantized:
            self._may_round &= self._is_copy_useful(point, estimate)
        else:
            factor = _NEAR_GAP_FACTOR if self._rounded.may_round else _UNROUNDED_NEAR_GAP_FACTOR
            self._may_round &= estimate.optimality_gap > factor * self._tol**2 * point.value
        if self.is_exact and not self._may_round:
            return search_line(self._exact, point, direction, derivative, prefetch=prefetch)
        accepted = search_line(
            self.objective,
            point,
            direction,
            derivative,
            _MAX_ROUNDED_TRIALS,
            prefetch,
            uses_curvature=self._uses_curvature and self._may_round,
            rounding_tolerance=_QUANTIZATION_ERROR if is_quantized else ROUNDING_TOLERANCE,
        )
        self.is_exact = not (self._may_round and accepted)
        if not accepted:
            self._may_round = False
            return self._exact.evaluate_point(point.theta), 0.0
        decrease = point.value - accepted[0].value
        self._may_round &= is_quantized or decrease > _MIN_RELATIVE_DECREASE * point.value
        return accepted

    def _is_copy_useful(self, point: Point, estimate: ConvergenceEstimate) -> bool:
        """Return whether, at the last step's rate, the next point will still lack a proof.

        An exact pass costs about three on the copy, so this margin is as small as possible.
        """
        previous, self._lowest_bound = (
            self._lowest_bound,
            min(self._lowest_bound, estimate.gap_bound),
        )
        max_bound = self._tol**2 * point.value
        awaits_newton_proof = (
            estimate.optimality_gap <= max_bound < estimate.gap_bound / NEAR_BOUND_FACTOR
        )
        return (
            estimate.gap_bound**2 > min(previous, _NEAR_GAP_FACTOR * estimate.gap_bound) * max_bound
            and estimate.gap_bound > max_bound
            and not awaits_newton_proof
            and estimate.solver_decrement > _MIN_QUANTIZED_DECREMENT * point.value
            and not self._stall_detector.has_stalled(point.value, estimate.decrement)
        )
