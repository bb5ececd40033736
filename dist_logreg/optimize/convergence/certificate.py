"""Certification of the optimality gap by duality.

A solver underestimates the gap if an outlier holds nearly all of a column's curvature, or if its
preconditioner misses a flat direction. There are two proofs (see docs/maths.md):

- The penalty's bound, `ConvergenceEstimate.gap_bound`. It needs only the gradient, so it is free.
- Newton's bound. If the exact Newton step moves no logit far, the probabilities that it predicts
  are dual feasible, and the gap is at most its decrement. Any subset of the rows may supply H.

If H is too large and a few columns have no penalty, Newton's bound covers those and the penalty's
bound covers the others.

`Penalty` states what both proofs require of a penalty. Costs are in the unit of `OperationCosts`.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, lru_cache, partial

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.convergence.newton_step import (
    NewtonStep,
    compute_newton_step,
    compute_partial_step,
    count_newton_columns,
    relax_moved_logits,
)
from dist_logreg.optimize.convergence.proof_sample import draw_proof_sample
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.config import (
    INITIAL_PASS_BUDGET,
    MIN_BUDGET,
    STEP_OVERHEAD,
    OperationCosts,
)
from dist_logreg.optimize.preconditioners.preconditioner import SAFETY_FACTOR_COLUMN_COUPLING
from dist_logreg.optimize.preconditioners.proximal import (
    ProximalMetric,
    build_proximal_preconditioner,
    count_partial_columns,
)
from dist_logreg.optimize.solvers.interface import Iterate

_MAX_RELAXATIONS = 5
# A sample's decrement is about that of all rows divided by its fraction. These add a margin.
_SAMPLE_SAFETY_FACTOR, _SAMPLE_ROWS_PER_COLUMN, _MIN_SAMPLE_ROWS = 4, 10, 2000
_MAX_SAMPLE_FRACTION, _MAX_SAMPLE_ENTRIES = 0.25, 1 << 24
# Within this factor of the target, the penalty's bound will reach it in a few more iterations.
NEAR_BOUND_FACTOR = 1e4
_MAX_COEFFICIENTS = 8000  # the largest Hessian that is formed has this many rows
_NEWTON_STEP_COUNT = 10  # the expected length of a fit by exact Newton steps
DEFAULT_GAP = 1e-6


class Verdict(Enum):
    UNKNOWN = auto()  # no proof is affordable yet
    REFUTED = auto()  # Newton's bound failed with the Hessian of all rows
    BOUNDED = auto()  # the gap is at most the requested value


class Certifier:
    """Schedules the proofs of one solve. A proof runs once the iterations have cost as much.

    `is_dual_interior` is set if Newton's bound has held without relaxing any row.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.is_dual_interior = False
        self._min_fraction = 0.0
        self._wait_count = 0
        self._retry_iteration = 0.0  # after a refutation, no proof is attempted before this
        self._partial_retry_iteration = 0.0

    def check_gap(self, iterate: Iterate, iteration: int, max_gap: float) -> Verdict:
        """Check that the relative gap is at most `max_gap`, when the solver estimates it is."""
        if is_bounded_by_penalty(iterate, max_gap):
            return Verdict.BOUNDED
        if iteration < self._retry_iteration:
            return Verdict.REFUTED
        self._wait_count += 1
        is_near = iterate.estimate.gap_bound <= NEAR_BOUND_FACTOR * _get_absolute_gap(
            iterate, max_gap
        )
        budget = self._wait_count * self._pass_cost
        if not is_near:  # a proof is needed, but after another iteration its sample is smaller
            column_count = self._count_columns(iterate.point.theta)
            min_cost = self._get_newton_cost(column_count, self._choose_fraction(column_count, 0))
            budget += self._wait_count * STEP_OVERHEAD + min_cost
            budget = min(budget, self.get_budget(iteration))
        verdict = self._run_newton_proof(iterate, iteration, max_gap, budget)
        if verdict is Verdict.UNKNOWN and _is_gradient_negligible(iterate, max_gap):
            return self.check_last_iterate(iterate, iteration, max_gap)
        return verdict

    def check_last_iterate(self, iterate: Iterate, iteration: int, max_gap: float) -> Verdict:
        """Like `check_gap`, for use when more steps cannot help.

        If no proof is affordable, it accepts a point whose gradient is negligible. This is the only
        way in which a fit converges without a proof.
        """
        if is_bounded_by_penalty(iterate, max_gap):
            return Verdict.BOUNDED
        verdict = self._run_newton_proof(iterate, iteration, max_gap, self.get_budget(iteration))
        if verdict is Verdict.UNKNOWN and _is_gradient_negligible(iterate, max_gap):
            point = iterate.get_full_point(self._objective)
            return Verdict.BOUNDED if _is_stationary(self._objective, point) else verdict
        return verdict

    def is_newton_cheaper(self, iterate: Iterate, iteration: int) -> bool:
        """Return whether the iterations so far have cost as much as a fit by exact Newton steps."""
        cost = _NEWTON_STEP_COUNT * self._get_newton_cost(
            self._count_columns(iterate.point.theta), 1.0
        )
        # An iteration on a working set reads only that set's columns.
        layout, loss = iterate.point.theta.layout, self._objective.config.loss
        pass_cost = OperationCosts.from_layout(layout, loss.output_count).pass_cost
        return cost <= iteration * (pass_cost + STEP_OVERHEAD)

    def can_afford_newton(self, iterate: Iterate, iteration: int) -> bool:
        cost = self._get_newton_cost(self._count_columns(iterate.point.theta), 1.0)
        return cost <= self.get_budget(iteration)

    @cached_property
    def _pass_cost(self) -> float:
        return OperationCosts.from_objective(self._objective).pass_cost

    def get_budget(self, iteration: int) -> float:
        """Return the cost that one proof may have after `iteration` iterations."""
        return max(MIN_BUDGET, max(INITIAL_PASS_BUDGET, iteration) * self._pass_cost)

    def _run_newton_proof(
        self, iterate: Iterate, iteration: int, max_gap: float, budget: float
    ) -> Verdict:
        column_count = self._count_columns(iterate.point.theta)
        objective, point = self._objective, None
        allowed_gap = _get_absolute_gap(iterate, max_gap)
        decrement = max(iterate.estimate.decrement, iterate.estimate.solver_decrement)
        while True:
            fraction = self._choose_fraction(column_count, decrement / allowed_gap)
            if (cost := self._get_newton_cost(column_count, fraction)) > budget:
                return self._run_partial_proof(iterate, iteration, allowed_gap)
            point = point or iterate.get_full_point(objective)
            qr_budget = self.get_budget(iteration)
            if fraction == 1:
                verdict, self.is_dual_interior = _prove_on_all_rows(
                    objective, point, allowed_gap, qr_budget
                )
                self._retry_iteration = iteration + min(cost / self._pass_cost, iteration / 4)
                return verdict
            if _prove_on_sample(objective, point, allowed_gap, qr_budget, fraction):
                self.is_dual_interior = True
                return Verdict.BOUNDED
            self._min_fraction = 8 * fraction

    def _choose_fraction(self, column_count: int, gap_ratio: float) -> float:
        """Return the fraction of rows for a decrement of `gap_ratio` times the allowed gap."""
        layout = self._objective.layout
        # A smaller sample gives a longer step, which is more likely to move some logit too far.
        min_rows = max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * column_count)
        fraction = max(
            _SAMPLE_SAFETY_FACTOR * gap_ratio, min_rows / layout.row_count, self._min_fraction
        )
        max_fraction = min(_MAX_SAMPLE_FRACTION, _MAX_SAMPLE_ENTRIES / max(layout.nnz, 1))
        return 1.0 if fraction > max_fraction else fraction

    def _run_partial_proof(self, iterate: Iterate, iteration: int, allowed_gap: float) -> Verdict:
        """A failure refutes nothing, because the penalty's bound may be far above the gap."""
        objective, budget = self._objective, self.get_budget(iteration)
        is_due = iteration >= self._partial_retry_iteration and not objective.layout.is_on_disk
        if not (is_due and iterate.estimate.partial_gap <= allowed_gap):
            return Verdict.UNKNOWN
        if (cost := self._get_newton_cost(count_partial_columns(objective), 1.0)) > budget:
            return Verdict.UNKNOWN
        self._partial_retry_iteration = iteration + cost / self._pass_cost
        point = iterate.get_full_point(objective)
        verdict, self.is_dual_interior = _prove_on_all_rows(
            objective, point, allowed_gap, budget, compute_partial_step
        )
        return verdict if verdict is Verdict.BOUNDED else Verdict.UNKNOWN

    @cached_property
    def _count_columns(self) -> Callable[[DistributedValue], int]:
        """`count_newton_columns` can take a round, so its last result is cached."""
        return lru_cache(1)(partial(count_newton_columns, self._objective))

    def _get_newton_cost(self, column_count: int, fraction: float) -> float:
        layout, loss = self._objective.layout, self._objective.config.loss
        if column_count * (loss.output_count if loss.couples_classes else 1) > _MAX_COEFFICIENTS:
            return np.inf
        costs = OperationCosts.from_layout(layout, loss.output_count, fraction)
        nnz_per_row = min(costs.nnz_per_row, column_count)
        restricted = replace(
            costs, block_width=column_count / costs.slice_count + 1, nnz_per_row=nnz_per_row
        )
        return restricted.get_newton_cost(loss.couples_classes) + costs.pass_cost


def is_bounded_by_penalty(iterate: Iterate, max_gap: float) -> bool:
    estimate = iterate.estimate
    return estimate.is_conclusive and estimate.gap_bound <= _get_absolute_gap(iterate, max_gap)


def _get_absolute_gap(iterate: Iterate, max_gap: float) -> float:
    """Return the absolute gap at which the gap relative to the optimum is `max_gap`."""
    return iterate.point.value * max_gap / (1 + max_gap)


def _prove_on_sample(
    objective: Objective, point: Point, allowed_gap: float, qr_budget: float, fraction: float
) -> bool:
    """The sampled rows are not reweighted, so their Hessian is a lower bound on the full one."""
    sample, logits = draw_proof_sample(objective, point.logits, fraction)
    step = compute_newton_step(sample, point, logits, qr_budget)
    if not (step.is_exact and step.rounding_error / fraction - step.derivative <= allowed_gap):
        return False
    return not relax_moved_logits(sample, logits, step.direction)[1]


def _prove_on_all_rows(
    objective: Objective,
    point: Point,
    allowed_gap: float,
    qr_budget: float,
    compute_step: Callable[..., NewtonStep] = compute_newton_step,
) -> tuple[Verdict, bool]:
    """Relax outliers until Newton's bound holds. A relaxed objective's bound is also valid.

    Also return whether it held without a relaxation.
    """
    min_value = point.value - allowed_gap
    for relaxation_count in range(_MAX_RELAXATIONS):
        step = compute_step(objective, point, point.logits, qr_budget)
        gap = step.rounding_error + step.excluded_gap - step.derivative
        if not (step.is_exact and point.value - gap >= min_value):
            break
        targets, moved_count = relax_moved_logits(objective, point.logits, step.direction)
        if not moved_count:
            return Verdict.BOUNDED, not relaxation_count
        objective = objective.with_targets(targets)
        point = objective.evaluate_point(point.theta)
    return Verdict.REFUTED, False


def _is_gradient_negligible(iterate: Iterate, max_gap: float) -> bool:
    """Return whether the gap is small even if M overstates some curvature by a factor of 1e12."""
    gap = SAFETY_FACTOR_COLUMN_COUPLING * iterate.estimate.decrement / 2
    return gap <= max(max_gap, DEFAULT_GAP) * iterate.point.value


def _is_stationary(objective: Objective, point: Point) -> bool:
    """Return whether a new diagonal step moves no logit far. It would move that of an outlier."""
    diagonal, coordinator = build_proximal_preconditioner(objective, point), objective.coordinator
    step = coordinator.apply(
        ProximalMetric.center_step, diagonal.metric, diagonal.solve(point)[0], -1
    )
    return not relax_moved_logits(objective, point.logits, step)[1]
