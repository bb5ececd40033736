"""Preconditioned L-BFGS in vector-free form.

Each slice of θ stores its part of the past steps s, and of u = M⁻¹y, where y is the change of the
gradient over a step. The coordinator receives only their dot products with the newest gradient,
and returns the weights that combine them into the next direction.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy.linalg.blas import dtrsv

from dist_logreg._utils.thread_pool import get_thread_slices, parallel_map
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.config import STEP_OVERHEAD, OperationCosts, Structure
from dist_logreg.optimize.preconditioners.preconditioner import Preconditioner
from dist_logreg.optimize.preconditioners.proximal_schedule import ProximalSchedule
from dist_logreg.optimize.preconditioners.schedule import SmoothSchedule
from dist_logreg.optimize.solvers.interface import Iterate, SolverConfig
from dist_logreg.optimize.solvers.merged_columns import iterate_on_merged_columns
from dist_logreg.optimize.solvers.newton import choose_first_length
from dist_logreg.optimize.solvers.proximal_lbfgs import (
    allocate_history,
    get_restart_scale,
    iterate_proximal_lbfgs,
    prefetch_iteration,
)
from dist_logreg.optimize.solvers.rounded_search import RoundedLineSearch
from dist_logreg.optimize.solvers.working_set import iterate_on_working_set
from dist_logreg.optimize.vectors import compute_dot

# The number of (s, u) pairs. For a large θ it is lower, as reading them rivals a pass over X.
_LONG_HISTORY, _SHORT_HISTORY, _MAX_SMALL_THETA_SIZE = 30, 8, 1 << 17
# With Newton's step lengths, two pairs already give conjugate directions, and more help only a slow
# fit. A further pair is kept if an iteration costs this much for each of its coefficients.
_MIN_HISTORY, _ITERATION_COST_PER_PAIR = 2, 32
_HISTORY_GROWTH_INTERVAL = 10  # a pair is added after this many iterations; the interval doubles
# If the directional derivative changes by a smaller fraction over a step, the history is reset.
_MIN_RELATIVE_CURVATURE = 1e-6


def iterate_lbfgs(
    objective: Objective, theta: DistributedValue, config: SolverConfig, tol: float
) -> Iterator[Iterate]:
    """Run L-BFGS, or its proximal variant if the penalty needs that."""
    # With solver="lbfgs" the preconditioner stays diagonal, so all layouts give the same iterates.
    options = tol, config.seed, config.name != "auto"
    if objective.config.penalty.requires_proximal_steps:
        solver = partial(iterate_proximal_lbfgs, schedule=ProximalSchedule(objective, *options))
        return iterate_on_working_set(objective, theta, solver, tol)

    def iterate_subset(subset: Objective, start: DistributedValue) -> Iterator[Iterate]:
        search = RoundedLineSearch(subset, tol, may_use_curvature=config.name == "auto")
        table = _build_table(subset, may_shorten=config.name == "auto")
        return _iterate_steps(subset, start, SmoothSchedule(subset, *options), search, table)

    return iterate_on_merged_columns(objective, theta, iterate_subset)


def _build_table(objective: Objective, may_shorten: bool) -> "_DotProductTable":
    """Choose the length of the history. It stays full where an iteration must also exchange θ."""
    layout, costs = objective.layout, OperationCosts.from_objective(objective)
    theta_size = layout.column_count * costs.output_count
    capacity = _LONG_HISTORY if theta_size <= _MAX_SMALL_THETA_SIZE else _SHORT_HISTORY
    is_local = layout.shape == (1, 1) and not layout.has_long_vectors
    if not (may_shorten and is_local and costs.is_line_curvature_cheap):
        return _DotProductTable(capacity, capacity)
    cheap_count = (costs.pass_cost + STEP_OVERHEAD) / (_ITERATION_COST_PER_PAIR * theta_size)
    return _DotProductTable(capacity, int(cheap_count))


def _iterate_steps(
    objective: Objective,
    theta: DistributedValue,
    schedule: SmoothSchedule,
    search: RoundedLineSearch,
    table: "_DotProductTable",
) -> Iterator[Iterate]:
    coordinator = objective.coordinator
    point = search.evaluate_start(
        theta if objective.get_cached_loss(theta) else objective.center_one_hot_sets(theta)
    )
    history = coordinator.apply(allocate_history, theta, table.capacity)
    preconditioner = schedule.build_preconditioner(objective, point)
    preconditioned, sums = preconditioner.solve(point)
    estimate = preconditioner.estimate_convergence(sums, point)
    if preconditioner.config.structure is not Structure.DIAGONAL and objective.layout.has_full_rows:
        table.scale = choose_first_length(objective, estimate.decrement)
    while True:
        weights, derivative = table.compute_direction(estimate.decrement)
        model_estimate = replace(
            estimate, solver_decrement=-derivative, is_conclusive=search.is_exact
        )
        yield Iterate(point, schedule.adjust_for_drift(point, model_estimate))
        direction = objective.center_one_hot_sets(
            coordinator.apply(_combine_history, history, weights, preconditioned, table.scale)
        )
        # A rejected trial only overwrites the slot that the accepted one will use.
        pair = history, *table.reserve_slot(), direction, preconditioned
        prepare_step = lru_cache(1)(partial(_queue_pair, preconditioner, pair))
        prefetch = partial(prefetch_iteration, schedule, prepare_step)
        accepted = search.search_line(point, direction, derivative, model_estimate, prefetch)
        if not accepted and not table.slots:
            return
        point, length = accepted or (point, 0.0)
        if not length or schedule.is_stale(point, estimate, length * table.scale):
            del prepare_step, prefetch  # frees the old M and its results
            preconditioner = schedule.build_preconditioner(search.objective, point)
            table.clear_pairs()  # a new M supersedes the curvature in the stored pairs
            preconditioned, sums = preconditioner.solve(point)
            estimate = preconditioner.estimate_convergence(sums, point)
            continue
        previous_decrement = estimate.decrement
        preconditioned, sums, dots = prepare_step(point, length)
        estimate = preconditioner.estimate_convergence(sums, point)
        table.add_pair(dots.get(), length * derivative, estimate.decrement - previous_decrement)


def _queue_pair(
    preconditioner: Preconditioner, pair: tuple[Any, ...], point: Point, length: float
) -> tuple[DistributedValue, DistributedValue, DistributedValue]:
    """Queue M⁻¹g at `point` with its sums, and `_store_pair` for the step that reached it."""
    preconditioned, sums = preconditioner.solve(point)
    dots = sums.coordinator.reduce_sum(_store_pair, *pair, length, preconditioned, point.gradient)
    return preconditioned, sums, dots


class _DotProductTable:
    """The coordinator's state: sᵢ·yⱼ and uᵢ·yⱼ for the stored pairs, indexed by slot."""

    def __init__(self, capacity: int, min_pair_count: int) -> None:
        self.capacity, self._min_pair_count, self._step_count = capacity, min_pair_count, 0
        self.scale = 1.0  # γ, in the initial matrix γM⁻¹
        self._change_dots = np.zeros((capacity, 2, capacity))
        self._gradient_dots = np.zeros((capacity, 2))
        self.clear_pairs()

    def clear_pairs(self) -> None:
        self.slots: list[int] = []  # oldest first
        self._written_count = 0
        self.scale = get_restart_scale(self.scale)

    def reserve_slot(self) -> tuple[int, int]:
        """Return the slot for the next pair, and how many slots will then have been written."""
        self._step_count += 1
        grown_count = _MIN_HISTORY + int(math.log2(1 + self._step_count / _HISTORY_GROWTH_INTERVAL))
        if len(self.slots) == min(max(self._min_pair_count, grown_count), self.capacity):
            self.slots.pop(0)
        self._slot = min(set(range(self.capacity)) - set(self.slots))
        self._written_count = max(self._written_count, self._slot + 1)
        return self._slot, self._written_count

    def add_pair(
        self, dots: np.ndarray, previous_derivative: float, decrement_change: float
    ) -> None:
        """`dots` holds each (s·g, u·g) for the new gradient g. Products with y are differences."""
        slot, count = self._slot, self._written_count
        change_dots = dots - self._gradient_dots[:count]
        change_dots[slot] = (
            dots[slot, 0] - previous_derivative,
            2 * dots[slot, 1] - decrement_change,
        )
        self._gradient_dots[:count] = dots
        self._change_dots[:count, :, slot] = change_dots
        self._change_dots[slot, 1, :count] = change_dots[:, 1]
        curvature, squared_change = change_dots[slot]
        if curvature > -_MIN_RELATIVE_CURVATURE * previous_derivative and squared_change > 0:
            self.slots.append(slot)
            self.scale = curvature / squared_change
        else:
            self.clear_pairs()

    def compute_direction(self, decrement: float) -> tuple[np.ndarray, float]:
        """Return the weights of (s, u) in the direction p, apart from its term −γM⁻¹g, and gᵀp."""
        weights = np.zeros((self._written_count, 2))
        if self.slots:
            # The two-loop recursion, in the compact form of Byrd, Nocedal and Schnabel.
            order = np.array(self.slots)
            table = self._change_dots[order][:, :, order]
            s_y, u_y = np.triu(table[:, 0]), table[:, 1]
            s_g, u_g = self._gradient_dots[order].T
            alphas = dtrsv(s_y, s_g)
            right_side = s_y.diagonal() * alphas + self.scale * (u_y @ alphas - u_g)
            weights[order, 0] = -dtrsv(s_y, right_side, trans=1)
            weights[order, 1] = self.scale * alphas
        derivative = (
            compute_dot(weights, self._gradient_dots[: len(weights)]) - self.scale * decrement
        )
        if not derivative < 0 and self.slots:
            self.clear_pairs()
            return self.compute_direction(decrement)
        return weights, derivative


def _store_pair(
    history: np.ndarray,
    slot: int,
    written_count: int,
    direction: np.ndarray,
    previous: np.ndarray,
    length: float,
    preconditioned: np.ndarray,
    gradient: np.ndarray,
) -> np.ndarray:
    """Write s and u to rows 2 · slot and 2 · slot + 1, and return all products with `gradient`."""

    def store_range(span: slice) -> np.ndarray:
        np.multiply(direction.ravel()[span], length, out=history[2 * slot, span])
        np.subtract(
            preconditioned.ravel()[span], previous.ravel()[span], out=history[2 * slot + 1, span]
        )
        return history[: 2 * written_count, span] @ gradient.ravel()[span]

    spans = get_thread_slices(gradient.size, written_count * gradient.size)
    return np.sum(parallel_map(store_range, spans), axis=0).reshape(written_count, 2)


def _combine_history(
    history: np.ndarray, weights: np.ndarray, preconditioned: np.ndarray, scale: float
) -> np.ndarray:
    direction = np.empty_like(preconditioned)

    def combine_range(span: slice) -> None:
        output = np.multiply(preconditioned.ravel()[span], -scale, out=direction.ravel()[span])
        if weights.size:
            output += weights.ravel() @ history[: weights.size, span]

    parallel_map(combine_range, get_thread_slices(direction.size, len(weights) * direction.size))
    return direction
