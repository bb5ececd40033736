"""When proximal L-BFGS rebuilds its preconditioner, and which approximation it builds."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.objective import Objective, ObjectiveConfig, Point
from dist_logreg.optimize.preconditioners.config import (
    DIAGONAL,
    STEP_OVERHEAD,
    OperationCosts,
    PreconditionerConfig,
    Structure,
    configure_sampled,
)
from dist_logreg.optimize.preconditioners.preconditioner import ConvergenceEstimate
from dist_logreg.optimize.preconditioners.proximal import (
    ProximalPreconditioner,
    build_proximal_preconditioner,
    find_core_columns,
    select_active_set,
)
from dist_logreg.optimize.preconditioners.schedule import (
    LOW_RANK_STALE_DECREASE,
    MIN_DIAGONAL_STEP_LENGTH,
    STALE_DECREASE,
    Schedule,
)

# Without a ridge a matrix can be singular. Damping increases after a step shorter than
# `_SHORT_STEP_LENGTH`, and otherwise decreases.
_MAX_DAMPING, _MIN_DAMPING, _SHORT_STEP_LENGTH = 0.03, 1e-11, 0.3
# Without L1 the support is rarely larger than the rank, and damping would hide correlations.
_INITIAL_SMOOTH_DAMPING = 1e-7
_ACTIVE_SET_COUNT_INTERVAL = 5  # in iterations
_ITERATIONS_PER_EXTRA_NEWTON_STEP = 5  # inexact proximal steps may be the cause of a slow fit
# Proximal steps factor the matrices repeatedly. A factorization may cost this many diagonal
# iterations, or the iterations so far divided by the expected number of factorizations.
_INITIAL_FACTORIZATION_BUDGET, _EXPECTED_FACTORIZATION_COUNT = 1.5, 150
_MAX_SAMPLED_WIDTH = 130


@dataclass
class ProximalSchedule(Schedule[ProximalPreconditioner]):
    """The schedule of proximal steps, where each class's matrix covers only its active set.

    It keeps no reference to a working set's copy of X, which is freed before the next is made.
    """

    _damping: float = _MAX_DAMPING
    _had_short_step: bool = False
    _active_sizes: tuple[int, DistributedValue] | None = None  # the latest, by the key of its θ

    def _build_next(self, objective: Objective, point: Point, seed: int) -> ProximalPreconditioner:
        self._layout, self._full_costs = objective.layout, OperationCosts.from_objective(objective)
        self._slice_config = objective.slice_config  # a working set has its own slices
        self._core_count = int(np.count_nonzero(find_core_columns(objective.config.penalty)))
        if not (self._iteration or objective.config.penalty.l1):
            self._damping = _INITIAL_SMOOTH_DAMPING
        self._update_costs(point)
        self._config = self._choose_config()
        damping = self._damping * (10 if self._had_short_step else 0.1)
        self._damping, self._had_short_step = min(max(damping, _MIN_DAMPING), _MAX_DAMPING), False
        config = replace(
            self._config,
            damping=self._damping,
            extra_newton_steps=self._iteration // _ITERATIONS_PER_EXTRA_NEWTON_STEP,
        )
        return build_proximal_preconditioner(objective, point, config, seed)

    def _record_step(self, point: Point, estimate: ConvergenceEstimate, step_length: float) -> None:
        is_diagonal = self._config.structure is Structure.DIAGONAL
        if not self._age:
            is_correlated = is_diagonal and step_length < MIN_DIAGONAL_STEP_LENGTH
            self._stale_decrease = LOW_RANK_STALE_DECREASE if is_correlated else STALE_DECREASE
        if is_diagonal:
            if (self._age + 1) % _ACTIVE_SET_COUNT_INTERVAL == 0:
                self._update_costs(point)
        elif step_length < _SHORT_STEP_LENGTH and self._age:
            self._had_short_step = True
            self._wasted_iterations += _SHORT_STEP_LENGTH / max(step_length, 1e-9)
        if estimate.uncovered_fraction:
            self._wasted_iterations += 0.1 + 5 * estimate.uncovered_fraction

    def _list_candidates(self) -> list[PreconditionerConfig]:
        # The current configuration is no fallback: its cost was that of another active set.
        configs = self._configure_matrices(self._costs)
        if self._core_count:
            costs = replace(
                self._full_costs,
                block_width=self._core_count + 1,
                nnz_per_row=min(self._core_count, self._full_costs.nnz_per_row),
                slice_count=1,
            )
            configs += [
                replace(config, structure=Structure.DIAGONAL, has_core_matrix=True)
                for config in self._configure_matrices(costs)
            ]
        return [*configs, DIAGONAL]

    def _configure_matrices(self, costs: OperationCosts) -> list[PreconditionerConfig]:
        """Return the configuration for matrices of the size in `costs`, if it is affordable."""
        iteration_cost = self._full_costs.pass_cost + STEP_OVERHEAD
        cost = costs.output_count * costs.get_factorization_cost(costs.block_width) / iteration_cost
        budget = max(_INITIAL_FACTORIZATION_BUDGET, self._iteration / _EXPECTED_FACTORIZATION_COUNT)
        if cost > budget:
            return []
        # A sample could miss the few rows of a rare column that L1 retains.
        needs_all_rows = costs.storage.has_rare_columns and costs.block_width > _MAX_SAMPLED_WIDTH
        multiplier = math.inf if needs_all_rows else self._sample_multiplier
        return [configure_sampled(costs, single_precision=False, sample_multiplier=multiplier)]

    def prefetch_step(self, trial: Point) -> None:
        super().prefetch_step(trial)
        if not (trial.theta.is_local or self._diagonal_only):
            self._queue_active_sizes(trial)

    def _queue_active_sizes(self, point: Point) -> DistributedValue:
        if not self._active_sizes or self._active_sizes[0] != point.theta.key:
            sizes = self._objective.coordinator.reduce_sum(
                _sum_squared_active_sizes, point.gradient, point.theta, self._slice_config
            )
            self._active_sizes = point.theta.key, sizes
        return self._active_sizes[1]

    def _update_costs(self, point: Point) -> None:
        """Set `_costs` to those of a matrix that has only the active columns."""
        if self._diagonal_only:
            return
        layout, slice_count = self._layout, self._full_costs.slice_count
        squared_sizes = self._queue_active_sizes(point).get()
        size = math.ceil(math.sqrt(squared_sizes / slice_count / self._full_costs.output_count))
        fraction = min(1, size * slice_count / layout.column_count)
        # If many columns are rare, the active ones have more entries than the average.
        nnz = layout.nnz * (math.sqrt(fraction) if layout.storage.has_rare_columns else fraction)
        self._costs = replace(
            self._full_costs, block_width=size + 1, nnz_per_row=math.ceil(nnz) / layout.row_count
        )


def _sum_squared_active_sizes(
    gradient: np.ndarray, theta: np.ndarray, config: ObjectiveConfig
) -> int:
    return int(np.sum(select_active_set(gradient, theta, config).sum(axis=0) ** 2))
