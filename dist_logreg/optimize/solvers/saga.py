"""Mini-batch SAGA: a sum of stored gradients, corrected at each step by one recomputed batch.

A row's gradient is its residual times x, so only the residual is stored. Steps use Nesterov
momentum, and are scaled by the Hessian's diagonal for centered columns. An iteration is one epoch
over all batches. An epoch that increases the objective is discarded.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from dist_logreg._utils.sampling import assign_buckets
from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.losses import Loss, compute_residuals
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.proximal import (
    ProximalMetric,
    ProximalPreconditioner,
    build_proximal_preconditioner,
)
from dist_logreg.optimize.preconditioners.schedule import STALE_DECREASE
from dist_logreg.optimize.solvers.gradient_descent import estimate_max_eigenvalue
from dist_logreg.optimize.solvers.interface import Iterate, SolverConfig
from dist_logreg.optimize.solvers.line_search import is_no_higher

_MIN_BATCHES, _MAX_BATCHES = 4, 32
# A batch needs enough entries to amortize a round and the step's arithmetic on θ.
_MIN_BATCH_NNZ, _MIN_BATCH_NNZ_PER_COLUMN = 40_000, 10
_POWER_ITERATIONS = 4
_MAX_FAILED_EPOCHS = 40


class _BatchedBlock(NamedTuple):
    """One block's rows, copied into batches. A batch with no local rows is None."""

    column_count: int
    batches: list[BlockMatrix | None]

    @staticmethod
    def from_block(
        block: BlockMatrix, assignments: np.ndarray, batch_count: int
    ) -> "_BatchedBlock":
        def copy_rows(row_indices: np.ndarray) -> BlockMatrix | None:
            return BlockMatrix([[block.take_rows(row_indices)]]) if len(row_indices) else None

        batch_rows = _list_batch_rows(assignments, batch_count)
        return _BatchedBlock(block.column_count, parallel_map(copy_rows, batch_rows, block.nnz))

    def matvec(self, batch_index: int, theta: np.ndarray) -> np.ndarray:
        batch = self.batches[batch_index]
        return batch.matvec(theta) if batch else np.empty((0, theta.shape[1]))

    def rmatvec(self, batch_index: int, residuals: np.ndarray) -> np.ndarray:
        batch, shape = self.batches[batch_index], (self.column_count + 1, residuals.shape[1])
        return batch.rmatvec(residuals) if batch else np.zeros(shape)


class _Batches:
    """A random partition of the rows into `count` batches, with a copy of X in that order."""

    def __init__(self, objective: Objective, seed: int) -> None:
        coordinator, layout, self._objective = objective.coordinator, objective.layout, objective
        min_nnz = max(_MIN_BATCH_NNZ, _MIN_BATCH_NNZ_PER_COLUMN * layout.column_count)
        self.count = min(max(layout.nnz // min_nnz, _MIN_BATCHES), _MAX_BATCHES, layout.row_count)
        row_ranges = coordinator.scatter(PartitionAxis.SAMPLES, layout.row_ranges, layout)
        assignments = coordinator.apply(_assign_rows, row_ranges, self.count, seed)
        self._batch_rows = coordinator.apply(_list_batch_rows, assignments, self.count)
        self._targets = coordinator.apply(_split_targets, objective.targets, self._batch_rows)
        self._X = coordinator.apply(_BatchedBlock.from_block, objective.X, assignments, self.count)
        sizes = coordinator.apply(partial(np.bincount, minlength=self.count), assignments)
        row_counts = np.transpose(coordinator.gather(sizes)).tolist()
        self._layouts = list(map(layout.with_row_counts, row_counts))

    def split_residuals(self, residuals: DistributedValue) -> DistributedValue:
        """Return a list with the `residuals` of each batch, which `update_residuals` modifies."""
        return self._objective.coordinator.apply(_split_rows, residuals, self._batch_rows)

    def update_residuals(
        self, index: int, theta: DistributedValue, residuals: DistributedValue
    ) -> DistributedValue:
        """Store the residuals of batch `index` at `theta`, and return its gradient's change."""
        objective, apply = self._objective, self._objective.coordinator.apply
        axis, layout = PartitionAxis.SAMPLES, self._layouts[index]
        products = apply(_BatchedBlock.matvec, self._X, index, theta, into=axis, layout=layout)
        change = apply(
            _replace_residuals, products, index, residuals, self._targets, objective.config.loss
        )
        return apply(_BatchedBlock.rmatvec, self._X, index, change, into=PartitionAxis.FEATURES)


def iterate_saga(
    objective: Objective, theta: DistributedValue, config: SolverConfig, tol: float
) -> Iterator[Iterate]:
    coordinator, loss = objective.coordinator, objective.config.loss
    axes = (PartitionAxis.FEATURES,) * 3
    point = objective.evaluate_point(theta)
    batches, rng = _Batches(objective, config.seed), np.random.default_rng(config.seed)
    preconditioner, step_size = _build_scaling(objective, point)
    value_at_build, damping, failure_count = point.value, 1.0, 0
    yield Iterate(point, preconditioner.estimate_convergence(preconditioner.solve(point)[1], point))
    while failure_count < _MAX_FAILED_EPOCHS:  # each pass resets the stored gradients and momentum
        if value_at_build - point.value > STALE_DECREASE * point.value:
            preconditioner, step_size = _build_scaling(objective, point)
            value_at_build = point.value
        residuals = coordinator.apply(compute_residuals, point.logits, objective.targets, loss)
        state, step_count = (point.theta, point.theta, objective.rmatvec(residuals)), 0
        residuals = batches.split_residuals(residuals)
        while value_at_build - point.value <= STALE_DECREASE * point.value:
            for index in rng.permutation(batches.count).tolist():
                _, lookahead, _ = state
                change = batches.update_residuals(index, lookahead, residuals)
                state = coordinator.apply(
                    _take_step,
                    preconditioner.metric,
                    *state,
                    change,
                    batches.count,
                    step_size * damping,
                    step_count / (step_count + 3),
                    into=axes,
                )
                step_count += 1
            trial = objective.evaluate_point(state[0])
            _, sums = preconditioner.solve(trial)
            if not is_no_higher(objective, point, trial):
                failure_count += 1
                damping *= 0.5 if step_count <= 2 * batches.count else 0.8
                break
            point, failure_count, damping = trial, 0, min(1.0, damping * 1.02)
            yield Iterate(point, preconditioner.estimate_convergence(sums, point))


def _build_scaling(objective: Objective, point: Point) -> tuple[ProximalPreconditioner, float]:
    """Return a diagonal preconditioner at `point`, and a step size that is stable with it."""
    preconditioner = build_proximal_preconditioner(objective, point)
    apply_inverse = partial(objective.coordinator.apply, _scale_gradient, preconditioner.metric)
    curvature = objective.compute_curvature(point.logits)
    eigenvalue = estimate_max_eigenvalue(objective, curvature, apply_inverse, _POWER_ITERATIONS)
    return preconditioner, 1 / max(eigenvalue, 1)


def _scale_gradient(metric: ProximalMetric, gradient: np.ndarray) -> np.ndarray:
    return metric.center_step(
        metric.center_gradient(gradient) * metric.diagonal.inverse_diagonal, -1
    )


def _take_step(
    metric: ProximalMetric,
    theta: np.ndarray,
    lookahead: np.ndarray,
    gradient_sum: np.ndarray,
    change: np.ndarray,
    batch_count: int,
    step_size: float,
    momentum: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the next `theta`, `lookahead` (where gradients are evaluated) and `gradient_sum`."""
    gradient = metric.config.add_penalty_gradient(gradient_sum + batch_count * change, lookahead)
    step = metric.compute_proximal_step(metric.center_gradient(gradient), lookahead, step_size)
    next_theta = lookahead + metric.get_direction(step, lookahead)
    return next_theta, next_theta + momentum * (next_theta - theta), gradient_sum + change


def _assign_rows(row_ranges: list[range], batch_count: int, seed: int) -> np.ndarray:
    """Assign rows by their index in X, so that every layout has the same batches."""
    row_indices = np.concatenate([np.arange(span.start, span.stop) for span in row_ranges])
    return assign_buckets(row_indices, batch_count, seed)


def _list_batch_rows(assignments: np.ndarray, batch_count: int) -> list[np.ndarray]:
    return [np.flatnonzero(assignments == index) for index in range(batch_count)]


def _split_targets(targets: Targets, batch_rows: list[np.ndarray]) -> list[Targets]:
    return list(map(targets.take_rows, batch_rows))


def _split_rows(array: np.ndarray, batch_rows: list[np.ndarray]) -> list[np.ndarray]:
    return [array.take(row_indices, axis=0) for row_indices in batch_rows]


def _replace_residuals(
    products: np.ndarray,
    batch_index: int,
    residuals: list[np.ndarray],
    batch_targets: list[Targets],
    loss: Loss,
) -> np.ndarray:
    targets = batch_targets[batch_index]
    updated = compute_residuals(targets.add_offset(products), targets, loss)
    change, residuals[batch_index] = updated - residuals[batch_index], updated
    return change
