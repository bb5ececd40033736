"""LIBLINEAR's method: coordinate descent on Newton's quadratic model, then a line search.

Each column block minimizes its own part of the model. A narrow block forms its Hessian, from a
sample if the rows are many, and a wide one reads its columns. If the rows are partitioned too, each
wide block scales its rows up to represent all rows, and the steps of a grid column are averaged.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.distributed.layout import MAX_FACTOR_SIZE
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.linalg.coordinate_descent import ColumnHessian, ColumnMajorBlock
from dist_logreg.optimize.losses import Loss
from dist_logreg.optimize.objective import Objective, ObjectiveConfig, Point
from dist_logreg.optimize.penalties.columnwise import ColumnwisePenalty
from dist_logreg.optimize.penalties.proximal_terms import ProximalTerms
from dist_logreg.optimize.preconditioners.config import configure_per_class
from dist_logreg.optimize.preconditioners.lasso import run_gram_epoch
from dist_logreg.optimize.preconditioners.proximal import (
    ProximalMetric,
    build_diagonal_preconditioner,
    compute_safeguarded_curvature,
)
from dist_logreg.optimize.solvers.interface import Iterate, SolverConfig
from dist_logreg.optimize.solvers.line_search import search_line
from dist_logreg.optimize.solvers.restricted_problem import iterate_on_nonempty_columns
from dist_logreg.optimize.solvers.working_set import iterate_on_working_set
from dist_logreg.optimize.vectors import add_scaled

_MAX_GRAM_PASSES = 30  # the maximum cost of forming the Hessian, in passes over X
# With this many sampled rows, the Hessian's error is below that of the inexact descent.
_SAMPLE_ROWS_PER_COLUMN = 200
_MIN_DECREMENT_RATIO = 4  # between consecutive iterations
_MAX_EPOCHS = 1000
# Stop when doubling the epochs would add about this fraction to the model's decrease.
_MIN_RELATIVE_DECREASE = 0.03


def iterate_coordinate_descent(
    objective: Objective, theta: DistributedValue, config: SolverConfig, tol: float
) -> Iterator[Iterate]:
    solver = partial(_iterate_steps, first_seed=config.seed)
    if objective.config.penalty.l1:
        return iterate_on_working_set(objective, theta, solver, tol)
    return iterate_on_nonempty_columns(
        objective, theta, lambda subset, start: solver(subset, subset.evaluate_point(start))
    )


def _iterate_steps(objective: Objective, point: Point, first_seed: int) -> Iterator[Iterate]:
    coordinator, layout = objective.coordinator, objective.layout
    hessian_config, columns = configure_per_class(objective), None
    if hessian_config.passes > _MAX_GRAM_PASSES or hessian_config.size > MAX_FACTOR_SIZE:
        columns = coordinator.apply(ColumnMajorBlock, objective.X, objective.shift)
    is_model_exact = layout.has_whole_theta and not objective.config.loss.couples_classes
    is_model_exact &= columns is None or layout.has_full_columns
    previous_theta, previous_decrement = point.theta, math.inf
    sample_size = _SAMPLE_ROWS_PER_COLUMN * (max(layout.column_counts) + 1)
    for seed in count(first_seed):
        weights = compute_safeguarded_curvature(objective, point)
        diagonal = build_diagonal_preconditioner(objective, point, weights, columns is not None)
        diagonal_step, sums = diagonal.solve(point)
        yield Iterate(point, estimate := diagonal.estimate_convergence(sums, point))
        metric, vectors = diagonal.metric, (point.gradient, point.theta, diagonal_step)
        if columns is None:
            # Slow progress may be due to the sample, so it grows until it has every row.
            if _MIN_DECREMENT_RATIO * estimate.decrement > previous_decrement:
                sample_size = min(2 * sample_size, layout.row_count)
            fraction, previous_decrement = sample_size / layout.row_count, estimate.decrement
            config = replace(hessian_config, row_fraction=fraction if fraction < 0.5 else 1.0)
            metric = diagonal.add_matrices(point, weights, config, seed).metric
            step = coordinator.apply(_descend_on_gram, metric, *vectors, seed)
        else:
            step = _queue_column_descent(objective, columns, weights, metric, vectors, seed)
        direction = coordinator.apply(ProximalMetric.get_direction, metric, step, point.theta)
        accepted = (
            None if is_model_exact else _search_plane(objective, point, direction, previous_theta)
        )
        if not accepted:
            derivative = _compute_derivative(objective, point, direction)
            accepted = search_line(objective, point, direction, min(derivative, 0))
        if not accepted:
            return
        previous_theta, point = point.theta, accepted[0]


def _queue_column_descent(
    objective: Objective,
    columns: DistributedValue,
    weights: DistributedValue,
    metric: DistributedValue,
    vectors: tuple[DistributedValue, ...],
    seed: int,
) -> DistributedValue:
    """Return the mean of the blocks' steps. `vectors` has the gradient, θ and the diagonal step."""
    apply, block_count = objective.coordinator.apply, objective.layout.shape[0]
    (_, theta, diagonal_step), config, terms = vectors, objective.config, None
    inputs = apply(_select_column_vectors, metric, *vectors)
    if isinstance(config.penalty, ColumnwisePenalty):  # a block needs all its slices' terms
        terms = apply(_select_column_terms, objective.slice_config, theta)
        config = replace(config, penalty=config.penalty.base)
    arguments = columns, weights, block_count, inputs, terms, config, seed
    sums = apply(_descend_on_columns, *arguments, into=PartitionAxis.FEATURES)
    return apply(_compute_mean_step, sums, block_count, theta, diagonal_step)


def _compute_derivative(objective: Objective, point: Point, step: DistributedValue) -> float:
    arguments = objective.slice_config, point.gradient, point.theta, step
    return objective.coordinator.reduce_sum(_compute_slice_derivative, *arguments).get()


def _compute_slice_derivative(config: ObjectiveConfig, *vectors: np.ndarray) -> float:
    return config.penalty.compute_directional_derivative(*vectors)


def _run_epochs(run_epoch: Callable[[np.ndarray], float], order: np.ndarray, seed: int) -> None:
    """`run_epoch` updates the coordinates in the given order, and returns the model's decrease."""
    rng, total_decrease = np.random.default_rng(seed), 0.0
    for epoch_count in range(1, _MAX_EPOCHS + 1):
        rng.shuffle(order)  # a fixed order converges slowly on strongly correlated columns
        total_decrease += (decrease := run_epoch(order))
        if not epoch_count * decrease > _MIN_RELATIVE_DECREASE * total_decrease:
            return


def _descend_on_gram(
    metric: ProximalMetric,
    gradient: np.ndarray,
    theta: np.ndarray,
    diagonal_step: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Return the step. Coordinates outside the active sets keep `diagonal_step`."""
    centered, step = metric.center_gradient(gradient), diagonal_step.copy()
    terms = metric.config.penalty.get_proximal_terms(theta)
    for k, active, subproblem in metric.per_class:
        active_step = np.zeros(len(active))
        state = centered[active, k], *terms.select_entries((active, k)), active_step
        _run_epochs(
            partial(_run_gram_epoch, subproblem.matrix, state), np.arange(len(active)), seed
        )
        step[active, k] = active_step
    return step


def _run_gram_epoch(matrix: np.ndarray, state: tuple[object, ...], order: np.ndarray) -> float:
    return run_gram_epoch(matrix, order, *state)[1]


def _select_column_vectors(
    metric: ProximalMetric, gradient: np.ndarray, theta: np.ndarray, diagonal_step: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the inputs of `_descend_on_columns`, which have no row for the intercept."""
    centered, inverses = metric.center_gradient(gradient), metric.diagonal.inverse_diagonal
    return tuple(vector[:-1] for vector in (inverses, centered, theta, diagonal_step))


def _select_column_terms(config: ObjectiveConfig, theta: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the ridge, the L1 weight and the two bounds of the step, for each coefficient."""
    coef, *terms = config.penalty.get_proximal_terms(theta)
    arrays = config.penalty.get_curvature(), *terms
    return tuple(np.broadcast_to(array, coef.shape) for array in arrays)


def _descend_on_columns(
    columns: ColumnMajorBlock,
    weights: np.ndarray,
    block_count: int,
    vectors: tuple[np.ndarray, ...],
    terms: tuple[np.ndarray, ...] | None,
    config: ObjectiveConfig,
    seed: int,
) -> np.ndarray:
    """Return the coefficients after this block's step. Unlike steps, their mean keeps zeros."""
    inverses, centered, theta, diagonal_step = vectors
    next_theta = theta + diagonal_step
    ridge, *limits = terms or _select_column_terms(config, np.vstack([theta, theta[0]]))

    def descend_output(k: int) -> None:
        inverse = inverses[:, k]
        hessian = ColumnHessian(
            columns,
            block_count * weights[:, k],
            1 / inverse,
            ridge[:, k],
            config.fit_intercept,
        )
        # A zero coefficient that the diagonal step leaves unchanged waits for the next iteration.
        active = np.flatnonzero((inverse > 0) & ((theta[:, k] != 0) | (diagonal_step[:, k] != 0)))
        step = np.zeros(len(inverse))
        state = centered[:, k].copy(), [array[:, k].copy() for array in (theta, *limits)], step
        _run_epochs(lambda order: hessian.run_epoch(order, *state), active, seed)
        next_theta[active, k] = theta[active, k] + step[active]

    parallel_map(descend_output, range(theta.shape[1]))
    return next_theta


def _compute_mean_step(
    coefficient_sums: np.ndarray, block_count: int, theta: np.ndarray, diagonal_step: np.ndarray
) -> np.ndarray:
    return np.vstack([coefficient_sums / block_count - theta[:-1], diagonal_step[-1]])


def _search_plane(
    objective: Objective,
    point: Point,
    direction: DistributedValue,
    previous_theta: DistributedValue,
) -> tuple[Point, float] | None:
    """Try Newton's step in the plane of `direction` and the previous step.

    Steps that ignore the coupling between blocks or classes oscillate. This makes them conjugate.
    """
    coordinator, config = objective.coordinator, objective.slice_config
    axes = PartitionAxis.FEATURES, PartitionAxis.REDUCED
    plane, sums = coordinator.apply(
        _build_plane, point.gradient, point.theta, direction, previous_theta, config, into=axes
    )
    curvature = objective.compute_curvature(point.logits)
    loss_hessian = coordinator.reduce_sum(
        _compute_plane_hessian, objective.matvec(plane), curvature, objective.config.loss
    )
    hessian, derivatives = loss_hessian.get() + sums.get()[:2], sums.get()[2]
    scale = np.maximum(hessian.diagonal(), np.finfo(float).tiny) ** -0.5
    scaled_hessian = hessian * np.outer(scale, scale) + 1e-8 * np.eye(2)
    lengths = -scale * np.linalg.solve(scaled_hessian, scale * derivatives)
    if not derivatives @ lengths < 0:
        return None
    step = coordinator.apply(_combine_in_orthant, point.theta, direction, plane, lengths, config)
    derivative = _compute_derivative(objective, point, step)
    return search_line(objective, point, step, derivative, max_trials=1) if derivative < 0 else None


def _build_plane(
    gradient: np.ndarray,
    theta: np.ndarray,
    direction: np.ndarray,
    previous_theta: np.ndarray,
    config: ObjectiveConfig,
) -> tuple[np.ndarray, np.ndarray]:
    """Return both steps side by side, and the L2 term's 2 × 2 Hessian above their derivatives."""
    previous_step, penalty = theta - previous_theta, config.penalty
    terms = penalty.get_proximal_terms(theta)
    previous_step[:-1] *= terms.find_support() & _find_unchanged(terms, direction[:-1])
    basis = np.stack([direction[:-1], previous_step[:-1]])
    l1_derivative = np.vdot(terms.l1 * np.sign(theta[:-1]), previous_step[:-1])
    derivatives = (
        penalty.compute_directional_derivative(gradient, theta, direction),
        np.vdot(gradient, previous_step) + l1_derivative,
    )
    sums = np.vstack(
        [np.tensordot(penalty.get_curvature() * basis, basis, ((1, 2), (1, 2))), derivatives]
    )
    return np.hstack([direction, previous_step]), sums


def _find_unchanged(terms: ProximalTerms, step: np.ndarray) -> np.ndarray:
    """Return a mask of the coefficients that `step` leaves in the support, with their L1 sign."""
    return terms.find_support(step) & (terms.l1 * terms.coef * (terms.coef + step) >= 0)


def _compute_plane_hessian(
    logit_changes: np.ndarray, curvature: np.ndarray, loss: Loss
) -> np.ndarray:
    changes = np.hsplit(logit_changes, 2)
    products = [loss.hessian_matvec(curvature, change) for change in changes]
    return np.array([[np.vdot(change, product) for change in changes] for product in products])


def _combine_in_orthant(
    theta: np.ndarray,
    direction: np.ndarray,
    plane: np.ndarray,
    lengths: np.ndarray,
    config: ObjectiveConfig,
) -> np.ndarray:
    """Return the combined step, on the support and with the signs of `theta` + `direction`."""
    step = add_scaled(lengths[0] * direction, lengths[1], np.hsplit(plane, 2)[1])
    terms = config.penalty.get_proximal_terms(theta)
    coef_step = np.where(terms.find_support(direction[:-1]), step[:-1], direction[:-1])
    is_crossing = terms.l1 * (terms.coef + direction[:-1]) * (terms.coef + coef_step) < 0
    step[:-1] = np.where(is_crossing, -terms.coef, coef_step).clip(terms.min_step, terms.max_step)
    return step
