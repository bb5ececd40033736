"""Textbook gradient descent on J, the objective divided by the total weight of the rows."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.optimize.objective import Objective, ObjectiveConfig
from dist_logreg.optimize.preconditioners.proximal import build_proximal_preconditioner
from dist_logreg.optimize.solvers.interface import Iterate, SolverConfig
from dist_logreg.optimize.solvers.loop import NotFiniteError
from dist_logreg.optimize.vectors import compute_dot

_POWER_ITERATIONS = 15


def take_gradient_step(
    theta: np.ndarray,
    gradient: np.ndarray,
    alpha: float,
    total_weight: float,
    config: ObjectiveConfig,
) -> np.ndarray:
    """θ ← θ − α∇J. L1 and bounds are not differentiable, so they are applied by a proximal step."""
    mean_gradient = config.convert_to_step(gradient) / total_weight
    return config.penalty.apply_prox(theta - alpha * mean_gradient, alpha / total_weight)


def iterate_gradient_descent(
    objective: Objective, theta: DistributedValue, config: SolverConfig, tol: float
) -> Iterator[Iterate]:
    # Not a generator, so that the power iteration counts as set-up and not as an iteration.
    learning_rate = config.learning_rate or compute_safe_learning_rate(objective)
    return _iterate_steps(objective, theta, learning_rate)


def _iterate_steps(
    objective: Objective, theta: DistributedValue, alpha: float
) -> Iterator[Iterate]:
    total_weight = objective.class_weight_sums.sum()
    point = objective.evaluate_point(theta)
    # The preconditioner only estimates the gap. It does not affect the steps.
    preconditioner = build_proximal_preconditioner(objective, point)
    while True:
        _, sums = preconditioner.solve(point)
        theta = objective.coordinator.apply(
            take_gradient_step,
            point.theta,
            point.gradient,
            alpha,
            total_weight,
            objective.slice_config,
        )
        next_point = objective.evaluate_point(theta)  # queued now to share a round with `sums`
        yield Iterate(point, preconditioner.estimate_convergence(sums, point))
        point = next_point


def compute_safe_learning_rate(objective: Objective) -> float:
    """Return 1 / L, where L bounds the curvature of J. Any rate below 2 / L converges."""
    coordinator, config = objective.coordinator, objective.config
    shapes = [(row_count, config.loss.output_count) for row_count in objective.layout.row_counts]
    curvature = objective.compute_curvature(
        coordinator.apply(
            np.zeros, coordinator.scatter(PartitionAxis.SAMPLES, shapes, objective.layout)
        )
    )
    convert_to_step = partial(
        coordinator.apply, ObjectiveConfig.convert_to_step, objective.slice_config
    )
    eigenvalue = estimate_max_eigenvalue(objective, curvature, convert_to_step, _POWER_ITERATIONS)
    if not eigenvalue:  # J is constant
        return 1.0
    return objective.class_weight_sums.sum() / (eigenvalue * config.loss.peak_curvature)


def estimate_max_eigenvalue(
    objective: Objective,
    curvature: DistributedValue,
    apply_inverse: Callable[[DistributedValue], DistributedValue],
    iteration_count: int,
) -> float:
    """Run power iteration on M⁻¹H, whose largest eigenvalue limits a first-order step size.

    `apply_inverse` maps a gradient g to the step M⁻¹g.
    """
    coordinator = objective.coordinator
    columns = objective.scatter_slices(objective.layout.column_ranges)
    step = apply_inverse(coordinator.apply(_build_start_vector, columns, objective.slice_config))
    eigenvalue = 1.0
    for _ in range(iteration_count):
        product = objective.hessian_matvec(
            curvature, coordinator.apply(np.divide, step, eigenvalue)
        )
        step = apply_inverse(product)
        eigenvalue = math.sqrt(abs(coordinator.reduce_sum(compute_dot, product, step).get()))
        if not math.isfinite(eigenvalue):
            raise NotFiniteError(0)
        if not eigenvalue:
            break
    return eigenvalue


def _build_start_vector(column_ranges: list[range], config: ObjectiveConfig) -> np.ndarray:
    """Return pseudorandom values that depend only on the column index, and not on the layout."""
    indices = np.concatenate(
        [*(np.arange(span.start, span.stop) + 1 for span in column_ranges), [0]]
    )
    return np.cos(np.outer(indices + 0.5, 2.4 + np.arange(config.loss.output_count)) ** 2 % 7)
