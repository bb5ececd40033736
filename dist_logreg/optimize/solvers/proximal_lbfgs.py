"""L-BFGS under L1 or bounds: each step minimizes a quadratic model plus those terms themselves.

The model's Hessian is B = M / γ − Vᵀ·N⁻¹·V, where V holds M·s and y for each stored step s and
change of gradient y (Byrd, Nocedal and Schnabel). Its minimizer p is a proximal step in the metric
M alone, from a gradient corrected by a few weights a = N⁻¹·V·p. Newton's method on the coordinator
finds those weights (Kanzow and Lechner), so V stays with the slices of θ and only small tables are
sent.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.proximal import ProximalMetric
from dist_logreg.optimize.preconditioners.proximal_schedule import ProximalSchedule
from dist_logreg.optimize.preconditioners.schedule import Schedule
from dist_logreg.optimize.solvers.interface import Iterate
from dist_logreg.optimize.solvers.line_search import Prefetcher, search_line

# The number of pairs. With few entries per column it is lower, as reading them rivals a pass.
_LONG_HISTORY, _SHORT_HISTORY, _MIN_TALL_NNZ_PER_COLUMN = 25, 10, 500
_MAX_NEWTON_STEPS = 8
_MODEL_TOLERANCE = 0.03  # the fraction of the model's decrease that a step may leave
_MIN_RESTART_SCALE, _MIN_SCALE = 0.1, 1e-7  # γ after a restart; the γ that forces one
_MIN_RELATIVE_CURVATURE = 1e-8  # s·y / s·Ms of a valid pair


def iterate_proximal_lbfgs(
    objective: Objective, point: Point, schedule: ProximalSchedule
) -> Iterator[Iterate]:
    coordinator, layout = objective.coordinator, objective.layout
    is_tall = layout.nnz >= _MIN_TALL_NNZ_PER_COLUMN * layout.column_count
    table = _PairTable(_LONG_HISTORY if is_tall else _SHORT_HISTORY)
    history = coordinator.apply(_History.allocate_arrays, point.theta, table.capacity)
    preconditioner = schedule.build_preconditioner(objective, point)
    while True:
        metric = preconditioner.metric
        base_step, sums = preconditioner.solve(point, table.scale)
        step, derivative = _minimize_model(metric, point, history, table, base_step)
        estimate = preconditioner.estimate_convergence(sums, point)
        model_estimate = replace(estimate, solver_decrement=-derivative)
        yield Iterate(point, schedule.adjust_for_drift(point, model_estimate))
        direction = objective.center_one_hot_sets(
            coordinator.apply(ProximalMetric.get_direction, metric, step, point.theta)
        )
        # A rejected trial only overwrites the slot that the accepted one will use.
        store_pair = lru_cache(1)(partial(_queue_pair, metric, history, table.pair_count, point))
        prefetch = partial(prefetch_iteration, schedule, store_pair)
        accepted = search_line(objective, point, direction, derivative, prefetch=prefetch)
        if not accepted and not table.pair_count:
            return
        point, length = accepted or (point, 0.0)
        if not accepted or schedule.is_stale(point, estimate, length) or table.scale < _MIN_SCALE:
            preconditioner = schedule.build_preconditioner(objective, point)
            table.clear_pairs()
            continue
        table.add_pair(store_pair(point, length).get())


def _queue_pair(
    metric: DistributedValue,
    history: DistributedValue,
    pair_count: int,
    previous: Point,
    point: Point,
    length: float,
) -> DistributedValue:
    vectors = previous.theta, point.theta, previous.gradient, point.gradient
    return metric.coordinator.reduce_sum(_store_pair, metric, history, pair_count, *vectors)


def prefetch_iteration(
    schedule: Schedule[Any], queue_pair: Prefetcher, trial: Point, length: float
) -> None:
    """The `Prefetcher` of L-BFGS. With θ on the coordinator, a pair costs no round."""
    schedule.prefetch_step(trial)
    if not trial.theta.is_local:
        queue_pair(trial, length)


def allocate_history(theta: np.ndarray, capacity: int) -> np.ndarray:
    """Allocate one slice's storage for `capacity` pairs. Slot i has rows 2i and 2i + 1."""
    return np.empty((2 * capacity, theta.size))


def get_restart_scale(scale: float) -> float:
    """Keep γ across a restart, within limits: a new diagonal overshoots as the old one did."""
    return min(max(scale, _MIN_RESTART_SCALE), 1.0)


class _History(NamedTuple):
    """One slice's part of V, and its V·D·Vᵀ, where D is M⁻¹'s diagonal on the latest support."""

    vectors: np.ndarray
    diagonal: np.ndarray
    products: np.ndarray

    @staticmethod
    def allocate_arrays(theta: np.ndarray, capacity: int) -> "_History":
        products = np.zeros((2 * capacity, 2 * capacity))
        return _History(allocate_history(theta, capacity), np.zeros(theta.size), products)

    def update_products(self, diagonal: np.ndarray, row_count: int) -> np.ndarray:
        """Replace D, and return V·D·Vᵀ. The support changes slowly, so few entries of D differ."""
        changed = np.flatnonzero(diagonal != self.diagonal)
        columns = self.vectors[:row_count].take(changed, axis=1)
        products = self.products[:row_count, :row_count]
        products += columns * (diagonal[changed] - self.diagonal[changed]) @ columns.T
        self.diagonal[changed] = diagonal[changed]
        return products


class _PairTable:
    """The coordinator's state: γ, and the dot products that make up N, in a ring of slots."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.pair_count, self.scale = capacity, 0, 1.0
        self._dots = np.zeros((2 * capacity, 2 * capacity))

    def clear_pairs(self) -> None:
        self.pair_count, self.scale = 0, get_restart_scale(self.scale)

    @property
    def row_count(self) -> int:
        """The number of rows of V that are in use."""
        return 2 * min(self.pair_count, self.capacity)

    def add_pair(self, dots: np.ndarray) -> None:
        """`dots` holds V·s for the newest s, followed by y·M⁻¹y."""
        row = 2 * (self.pair_count % self.capacity)
        step_dots, squared_change = dots[:-1], dots[-1]
        curvature = step_dots[row + 1]
        if not (curvature > _MIN_RELATIVE_CURVATURE * step_dots[row] > 0 and squared_change > 0):
            self.clear_pairs()
            return
        self.pair_count += 1
        self.scale = curvature / squared_change
        self._dots[row + 1] = self._dots[:, row + 1] = 0
        self._dots[row, : self.row_count] = self._dots[: self.row_count, row] = step_dots
        self._dots[row, row + 1] = self._dots[row + 1, row] = 0
        self._dots[row + 1, row + 1] = -curvature

    def build_middle_matrix(self) -> np.ndarray:
        """Return N."""
        middle = self.scale * self._dots[: self.row_count, : self.row_count]
        np.fill_diagonal(middle[1::2, 1::2], self._dots.diagonal()[1 : self.row_count : 2])
        return middle


def _minimize_model(
    metric: DistributedValue,
    point: Point,
    history: DistributedValue,
    table: _PairTable,
    base_step: DistributedValue,
) -> tuple[DistributedValue, float]:
    """Return the model's minimizer and its directional derivative. `base_step` is for a = 0."""
    coordinator, middle, scale = metric.coordinator, table.build_middle_matrix(), table.scale
    inputs, row_count = (metric, history, point.gradient, point.theta), table.row_count
    weights, step, best_value = np.zeros(row_count), base_step, 0.0
    for attempt in range(_MAX_NEWTON_STEPS):
        sums = coordinator.reduce_sum(_compute_model_sums, *inputs, row_count, step).get()
        (derivative, squared_norm), step_dots = sums[:2], sums[2 : 2 + row_count]
        if not attempt:
            best = step, derivative
        if not row_count:
            break
        # The Jacobian of V·p with respect to the weights, valid while the support is unchanged.
        jacobian = scale * sums[2 + row_count :].reshape(middle.shape)
        try:
            residual = (implied_weights := np.linalg.solve(middle, step_dots)) - weights
            update = np.linalg.solve(middle - jacobian, middle @ residual)
        except np.linalg.LinAlgError:
            break
        value = derivative + (squared_norm / scale - step_dots @ implied_weights) / 2
        if value < best_value and derivative < 0:
            best, best_value = (step, derivative), value
            remaining_decrease = residual @ jacobian @ update / 2
            if abs(remaining_decrease) <= -_MODEL_TOLERANCE * value:
                break
        if attempt + 1 < _MAX_NEWTON_STEPS:
            weights = weights + update
            step = coordinator.apply(
                _compute_corrected_step, *inputs, weights, scale, step, into=PartitionAxis.FEATURES
            )
    return best


def _compute_model_sums(
    metric: ProximalMetric,
    history: _History,
    gradient: np.ndarray,
    theta: np.ndarray,
    row_count: int,
    step: np.ndarray,
) -> np.ndarray:
    """Return the directional derivative, p·Mp, V·p, and V·M⁻¹·Vᵀ on the support, concatenated."""
    penalty, V = metric.config.penalty, history.vectors[:row_count]
    derivative = penalty.compute_directional_derivative(
        metric.center_gradient(gradient), theta, step
    )
    if not row_count:
        return np.array([derivative, 0.0])
    is_supported = penalty.get_proximal_terms(theta).find_support(step[:-1])
    products = history.update_products(metric.mask_inverse_diagonal(is_supported), row_count)
    products = products + metric.compute_matrix_products(V, is_supported)
    squared_norm = np.vdot(step, metric.matvec(step))
    return np.concatenate([[derivative, squared_norm], V @ step.ravel(), products.ravel()])


def _compute_corrected_step(
    metric: ProximalMetric,
    history: _History,
    gradient: np.ndarray,
    theta: np.ndarray,
    weights: np.ndarray,
    scale: float,
    initial_step: np.ndarray,
) -> np.ndarray:
    correction = (weights @ history.vectors[: len(weights)]).reshape(theta.shape)
    corrected = metric.center_gradient(gradient) - correction
    return metric.compute_proximal_step(corrected, theta, scale, initial_step)


def _store_pair(
    metric: ProximalMetric,
    history: _History,
    pair_count: int,
    previous_theta: np.ndarray,
    theta: np.ndarray,
    previous_gradient: np.ndarray,
    gradient: np.ndarray,
) -> np.ndarray:
    """Write M·s and y to the next slot, and return this slice's part of `add_pair`'s `dots`."""
    V, diagonal, products = history
    row, row_count = 2 * pair_count % len(V), min(2 * pair_count + 2, len(V))
    step = metric.center_step(theta - previous_theta)
    V[row] = metric.matvec(step).ravel()
    V[row + 1] = metric.center_gradient(gradient - previous_gradient).ravel()
    is_supported = metric.config.penalty.get_proximal_terms(theta).find_support()
    change, inverse = V[row + 1 : row + 2], metric.mask_inverse_diagonal(is_supported)
    squared_change = change**2 @ inverse + metric.compute_matrix_products(change, is_supported)
    for index in row, row + 1:
        dots = V[:row_count] @ (V[index] * diagonal)
        products[index, :row_count] = products[:row_count, index] = dots
    return np.append(V[:row_count] @ step.ravel(), squared_change)
