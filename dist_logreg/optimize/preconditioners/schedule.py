"""When L-BFGS rebuilds its preconditioner, and which approximation it builds.

A better approximation is built once the iterations without it have cost about as much as building
it: its cost in passes over X must be at most max(`INITIAL_PASS_BUDGET`, iteration count).
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from dist_logreg.distributed.layout import MAX_FACTOR_SIZE
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.config import (
    DIAGONAL,
    INITIAL_PASS_BUDGET,
    MAX_CORE_SIZE,
    OperationCosts,
    PreconditionerConfig,
    Structure,
    configure_core,
    configure_exact,
    configure_low_rank,
    configure_sampled,
)
from dist_logreg.optimize.preconditioners.preconditioner import ConvergenceEstimate, Preconditioner
from dist_logreg.optimize.preconditioners.smooth import SmoothPreconditioner, build_preconditioner

# The objective decreases by half the curvature-weighted sum of the squared logit changes, so after
# this relative decrease the curvature has changed too.
STALE_DECREASE = 0.05
_SLOW_ITERATION_COUNT = 30  # on one matrix
_NEAR_GAP_FACTOR = 1e4  # from this multiple of the tolerance, one step with a matrix may end a fit
_FINAL_BOUND_FACTOR = 100  # from this multiple of the tolerance, a few steps end a fit


@dataclass
class Schedule[P: Preconditioner](ABC):
    """The rebuild policy of one fit. Subclasses supply the candidates and build them."""

    _objective: Objective
    _tol: float
    _seed: int
    _diagonal_only: bool

    def __post_init__(self) -> None:
        self._costs = OperationCosts.from_objective(self._objective)  # of the candidates
        self._config, self._stale_decrease = DIAGONAL, STALE_DECREASE
        self._sample_multiplier = 1.0
        self._iteration, self._may_end_soon = 0, False

    def build_preconditioner(self, objective: Objective, point: Point) -> P:
        """Build the scheduled preconditioner. `objective` may be restricted to a working set."""
        self._built_value = point.reduced_value
        self._queue_drift = lru_cache(1)(
            partial(self._objective.compute_max_logit_change, previous=point.logits)
        )
        # The iterations since this build, and an estimate of how many a rebuild would have saved.
        self._age, self._wasted_iterations = 0, 0.0
        return self._build_next(objective, point, self._seed + self._iteration)

    def prefetch_step(self, trial: Point) -> None:
        """Queue what this schedule may need if `trial` is accepted, to share the trial's round."""
        if self._may_end_soon:
            self._queue_drift(trial.logits)

    def adjust_for_drift(self, point: Point, estimate: ConvergenceEstimate) -> ConvergenceEstimate:
        """Before `estimate` ends the fit, scale it by the curvature's possible decrease.

        A row's curvature changes by at most a factor of exp(its logit's change). The rows of a rare
        column can change greatly while the objective hardly does.
        """
        max_gap = self._tol**2 * point.value
        near_gap = min(estimate.gap_bound, _NEAR_GAP_FACTOR * max_gap)
        self._may_end_soon = estimate.optimality_gap < near_gap
        if not self._age or estimate.optimality_gap > max_gap or estimate.gap_bound <= max_gap:
            return estimate
        drift = self._queue_drift(point.logits).get()
        # Otherwise the penalty's bound will end the fit before a rebuild could repay its cost.
        self._wasted_iterations += estimate.gap_bound > _FINAL_BOUND_FACTOR * max_gap
        return replace(estimate, safety_factor=estimate.safety_factor * math.exp(min(drift, 100)))

    def is_stale(self, point: Point, estimate: ConvergenceEstimate, step_length: float) -> bool:
        """Record a step that ended at `point`, and return whether to rebuild."""
        self._record_step(point, estimate, step_length)
        self._iteration += 1
        self._age += 1
        current = self._config
        if current.structure is Structure.DIAGONAL:
            # A rebuild discards the correction pairs of L-BFGS, so the interval keeps growing.
            is_slow = self._age >= max(3 * _SLOW_ITERATION_COUNT, self._iteration / 2)
        else:
            is_slow = self._age >= max(_SLOW_ITERATION_COUNT, 2 * current.passes)
            if is_slow and self._sample_multiplier < self._iteration:
                self._sample_multiplier *= 4
        self._config = self._choose_config()
        has_moved = self._built_value.get() - point.value > self._stale_decrease * point.value
        return (
            self._config != current
            or is_slow
            or (has_moved and self._age >= current.passes / 2)
            or self._wasted_iterations >= current.passes / 2
        )

    def _choose_config(self) -> PreconditionerConfig:
        # Independent column blocks treat equal columns unequally. The diagonal does not, so it is
        # tried first if iterations are very cheap.
        prefers_diagonal = not self._objective.layout.has_full_rows and self._costs.is_tiny
        if self._diagonal_only or (prefers_diagonal and self._iteration < _SLOW_ITERATION_COUNT):
            return DIAGONAL
        budget = max(INITIAL_PASS_BUDGET, self._iteration)
        return next(
            config
            for config in self._list_candidates()
            if config.passes <= budget and config.size <= MAX_FACTOR_SIZE
        )

    @abstractmethod
    def _list_candidates(self) -> list[PreconditionerConfig]:
        """Return configurations, the most accurate first. The last must be within the budget."""

    @abstractmethod
    def _record_step(self, point: Point, estimate: ConvergenceEstimate, step_length: float) -> None:
        """Update the subclass's state, before `_age` and `_iteration` are incremented."""

    @abstractmethod
    def _build_next(self, objective: Objective, point: Point, seed: int) -> P: ...


# Dominant eigenvectors depend more on X than on the curvature, so they stay valid for longer,
# whether they are in a low-rank term or in the correction pairs of L-BFGS.
LOW_RANK_STALE_DECREASE = 1.0
# The correction pairs, which a rebuild discards, hold much of what a diagonal lacks.
_DIAGONAL_STALE_DECREASE = 0.3
MIN_DIAGONAL_STEP_LENGTH = 0.15  # a shorter first step reveals dominant eigenvectors
_MIN_CORE_ITERATION = 20  # weakly correlated columns need no more
_MIN_LOW_RANK_ITERATION = 3  # a good initial point may need no more iterations than this


@dataclass
class SmoothSchedule(Schedule[SmoothPreconditioner]):
    """The schedule without L1. The first step after a build is −`step_length` · M⁻¹g."""

    _single_precision: bool = True
    # For the recent iterations, the running minimum of the optimality gap over its tolerance.
    _gap_ratios: deque[float] = field(default_factory=lambda: deque(maxlen=_SLOW_ITERATION_COUNT))

    def _build_next(self, objective: Objective, point: Point, seed: int) -> SmoothPreconditioner:
        if not self._iteration:
            self._config = self._choose_config()
        config = self._config
        is_diagonal = config == DIAGONAL or config.has_core_matrix
        if is_diagonal and objective.config.penalty and not self._diagonal_only:
            config = replace(config, is_damped=True)
        return build_preconditioner(objective, point, config, seed, may_reuse=not self._iteration)

    def _record_step(self, point: Point, estimate: ConvergenceEstimate, step_length: float) -> None:
        if not self._age:
            if self._config.structure is not Structure.DIAGONAL:
                self._stale_decrease = STALE_DECREASE
            elif self._config.is_low_rank or step_length < MIN_DIAGONAL_STEP_LENGTH:
                self._stale_decrease = LOW_RANK_STALE_DECREASE
            else:
                self._stale_decrease = _DIAGONAL_STALE_DECREASE
        self._single_precision &= estimate.is_resolved
        ratio = estimate.optimality_gap / max(self._tol**2 * point.value, math.ulp(0))
        self._gap_ratios.append(min([ratio, *self._gap_ratios]))

    def _list_candidates(self) -> list[PreconditionerConfig]:
        if self._config.is_low_rank and self._is_nearly_converged():
            return [self._config]
        configs = [configure_sampled(self._costs, self._single_precision, self._sample_multiplier)]
        if self._sample_multiplier > 1 and self._objective.layout.has_full_rows:
            configs.insert(0, configure_exact(self._objective))
        if self._objective.layout.has_sliced_theta_blocks:
            configs.clear()
        # With rare columns the spectrum decays too slowly for a low-rank term to repay its cost.
        if not self._costs.storage.has_rare_columns and self._iteration >= _MIN_LOW_RANK_ITERATION:
            configs.append(configure_low_rank(self._costs))
        # Discarding the correction pairs would only delay a fit that is about to end.
        if self._costs.storage.has_rare_columns and (
            self._iteration >= _MIN_CORE_ITERATION and not self._is_nearly_converged()
        ):
            configs.append(configure_core(self._costs, MAX_CORE_SIZE))
        return [*configs, self._config]

    def _is_nearly_converged(self) -> bool:
        """Return whether, at the recent rate, under half as many iterations again are needed."""
        first, last, count = self._gap_ratios[0], self._gap_ratios[-1], len(self._gap_ratios)
        return 0 < last < first < math.inf and (
            count * math.log(last) < self._iteration / 2 * math.log(first / last)
        )
