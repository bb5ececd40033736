"""Newton's step with the full, undamped Hessian, for any penalty and layout.

It is solved on the coordinator, so it is limited to a few thousand coefficients. `certificate`
bounds the gap with it, and `exact_newton` finishes fits that the cheaper solvers cannot.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import qr

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.convergence.penalty_bound import SubgradientSums, sum_subgradients
from dist_logreg.optimize.convergence.quadratic import Hessian, minimize_quadratic
from dist_logreg.optimize.losses import Loss, SoftmaxLoss
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.objective_config import ObjectiveConfig
from dist_logreg.optimize.penalties.columnwise import ColumnwisePenalty
from dist_logreg.optimize.penalties.proximal_terms import flatten_outputs
from dist_logreg.optimize.preconditioners.config import OperationCosts
from dist_logreg.optimize.preconditioners.row_sums import (
    PairWeights,
    reduce_rows,
    sum_outer_products,
)
from dist_logreg.optimize.solvers.restricted_problem import (
    RestrictedProblem,
    choose_columns,
    convert_mask_to_indices,
    count_violations,
    supports_working_set,
)

# A class whose logit is this far below the label's gets zero curvature, and contributes less than
# the second value to the gradient.
_NEGLIGIBLE_LOGIT, _NEGLIGIBLE_GRADIENT = 150.0, 1e-50
# The rounding error of Σ (h − y)x over this many rows, relative to √(Σ weight · Σ curvature · x²).
# If the labels are sorted, it grows in proportion to the rows.
_GRADIENT_ROUNDING, _ROUNDING_ROWS = 4e-15, 500
_MIN_COLUMNS = 128  # under L1, a step may always change this many zero columns
_QR_BUDGET_FACTOR = 10  # a QR factorization is seldom needed, so it may exceed the budget
_MIN_SPREAD = 1e-7  # of a column, relative to its magnitude
_QR_BATCH_SIZE = 1 << 20
# Below 1/2, every probability that the quadratic model predicts stays positive.
_MAX_LOGIT_CHANGE = 0.45


@dataclass(frozen=True)
class NewtonStep:
    """A Newton step. If it is exact, −`derivative` is the decrement."""

    direction: DistributedValue
    derivative: float  # see `Penalty.compute_directional_derivative`
    is_exact: bool  # whether it minimizes the quadratic model
    # The error that rounding θ may add to the objective. It is large where coefficients cancel.
    rounding_error: float = 0.0
    excluded_gap: float = 0.0  # the penalty's bound for the columns that a partial step holds fixed


def compute_newton_step(
    objective: Objective, point: Point, logits: DistributedValue, budget: float
) -> NewtonStep:
    """Return the step for `point`'s gradient and the Hessian of `objective` at `logits`.

    `objective` may have fewer rows than `point`. `budget` limits the cost of a QR factorization,
    in the unit of `OperationCosts`.
    """
    coordinator, config = objective.coordinator, objective.config
    curvature = coordinator.apply(_compute_curvature, logits, objective.targets, config.loss)
    subset = None
    if count_newton_columns(objective, point.theta) < objective.layout.column_count:
        columns = coordinator.apply(
            choose_columns, point.gradient, point.theta, None, _MIN_COLUMNS, objective.slice_config
        )
        subset = RestrictedProblem.from_columns(objective, columns, np.inf, rebalance=False)
    if not subset:
        return _solve_model(objective, point.gradient, point.theta, curvature, budget)
    step, predicted_gradient = _solve_on_subset(objective, subset, point, curvature, budget)
    violation_count = coordinator.reduce_sum(
        count_violations, predicted_gradient, subset.columns, objective.slice_config
    )
    return replace(step, is_exact=step.is_exact and not violation_count.get())


def compute_partial_step(
    objective: Objective, point: Point, logits: DistributedValue, budget: float
) -> NewtonStep:
    """Like `compute_newton_step`, but change only the intercept and the unpenalized columns.

    The step balances their gradient, and the penalty balances the one that it predicts elsewhere.
    """
    coordinator, config = objective.coordinator, objective.slice_config
    loss = objective.config.loss
    curvature = coordinator.apply(_compute_curvature, logits, objective.targets, loss)
    columns = coordinator.apply(_list_unpenalized_columns, config)
    subset = RestrictedProblem.from_columns(objective, columns, np.inf, rebalance=False)
    assert subset
    step, predicted_gradient = _solve_on_subset(objective, subset, point, curvature, budget)
    sums = coordinator.reduce_sum(_sum_excluded, predicted_gradient, point.theta, columns, config)
    gap = SubgradientSums(*sums.get().tolist()).bound_penalized_gap(point.value)
    return replace(step, excluded_gap=gap)


def _list_unpenalized_columns(config: ObjectiveConfig) -> np.ndarray:
    assert isinstance(config.penalty, ColumnwisePenalty)
    return convert_mask_to_indices(config.penalty.is_unpenalized)


def _sum_excluded(
    gradient: np.ndarray, theta: np.ndarray, columns: np.ndarray, config: ObjectiveConfig
) -> np.ndarray:
    rows = np.delete(np.arange(len(theta)), columns)
    penalty = config.select_columns(rows[:-1]).penalty
    return np.array(sum_subgradients(penalty, theta[rows], gradient[rows], gradient[rows]))


def _solve_on_subset(
    objective: Objective,
    subset: RestrictedProblem,
    point: Point,
    curvature: DistributedValue,
    budget: float,
) -> tuple[NewtonStep, DistributedValue]:
    """Return the step that changes only `subset`, and the gradient that it predicts."""
    step = _solve_model(
        subset.restrict_objective(objective),
        subset.restrict_vector(point.gradient),
        subset.restrict_vector(point.theta),
        curvature,
        budget,
    )
    direction = subset.expand_vector(step.direction)
    predicted_gradient = objective.coordinator.apply(
        np.add, point.gradient, objective.hessian_matvec(curvature, direction)
    )
    return replace(step, direction=direction), predicted_gradient


def count_newton_columns(objective: Objective, theta: DistributedValue) -> int:
    """Return how many columns a step may change. Under L1 it is computed on a copy of those."""
    layout = objective.layout
    if not supports_working_set(objective) or layout.column_count <= _MIN_COLUMNS:
        return layout.column_count
    count = objective.coordinator.reduce_sum(_count_nonzero_columns, theta).get()
    return min(count + max(count, _MIN_COLUMNS), layout.column_count)


def _count_nonzero_columns(theta: np.ndarray) -> int:
    return int(np.count_nonzero(theta[:-1].any(axis=1)))


def _compute_curvature(logits: np.ndarray, targets: Targets, loss: Loss) -> np.ndarray:
    """Set negligible curvatures to zero. The loss floors them, and a huge x² would amplify that."""
    return loss.compute_curvature(logits, targets) * (
        loss.compute_gains(logits, targets) <= _NEGLIGIBLE_LOGIT
    )


def _solve_model(
    objective: Objective,
    gradient: DistributedValue,
    theta: DistributedValue,
    curvature: DistributedValue,
    budget: float,
) -> NewtonStep:
    config = objective.config
    weights = objective.coordinator.apply(_get_pair_weights, curvature, config.loss)
    shift = objective.gather_columns(objective.shift)
    # Both have shape (K, d + 1). The gradient is converted to the columns x − shift.
    gradients, thetas = (
        objective.layout.join_with_intercept(objective.coordinator.gather(value)).T
        for value in (gradient, theta)
    )
    gradients[:, :-1] -= np.outer(gradients[:, -1], shift)
    steps, is_exact, rounding_error = np.zeros_like(gradients), True, 0.0
    is_coupled, all_outputs = config.loss.couples_classes, list(range(config.loss.output_count))
    may_use_qr = (
        OperationCosts.from_objective(objective).get_newton_cost(is_coupled, use_qr=True)
        <= _QR_BUDGET_FACTOR * budget
    )
    for outputs in [all_outputs] if is_coupled else [[k] for k in all_outputs]:
        gram = sum_outer_products(objective, weights, shift, outputs)
        if config.prior_block:
            gram += config.prior_block.compute_hessian(shift, outputs)
        step, is_solved = _solve_outputs(
            objective, weights, gram, shift, outputs, gradients[outputs].ravel(), thetas, may_use_qr
        )
        rounding_error += np.sum(
            (np.finfo(float).eps * thetas[outputs].ravel() * _get_norms(gram, shift)[1]) ** 2
        )
        steps[outputs] = step.reshape(len(outputs), -1)
        is_exact &= is_solved
    derivative = config.penalty.compute_directional_derivative(gradients.T, thetas.T, steps.T)
    return NewtonStep(
        objective.scatter_shifted(steps.T, shift), derivative, is_exact, rounding_error
    )


def _solve_outputs(
    objective: Objective,
    weights: DistributedValue,
    gram: np.ndarray,
    shift: np.ndarray,
    outputs: list[int],
    gradient: np.ndarray,
    thetas: np.ndarray,
    may_use_qr: bool,
) -> tuple[np.ndarray, bool]:
    """Minimize the model over a group of coupled `outputs`, whose `gradient` is concatenated.

    `thetas` has shape (K, d + 1).
    If the Gram matrix cannot resolve the problem, it is solved again by QR factorization.
    """
    step, penalty = np.zeros_like(gradient), objective.config.penalty
    if not np.isfinite(gram).all():
        return step, False
    is_coefficient = np.tile(np.arange(len(shift) + 1) < len(shift), len(outputs))
    is_free, block = is_coefficient | objective.config.fit_intercept, objective.config.prior_block
    terms = penalty.get_proximal_terms(thetas.T)
    ridge, l1, min_step, max_step = (
        flatten_outputs(array, len(shift), outputs, intercept_value)
        for array, intercept_value in zip(
            (penalty.get_curvature(), *terms[1:]), (0.0, 0.0, -np.inf, np.inf), strict=True
        )
    )
    # The gradient is summed over x itself, so its rounding error grows with the shift.
    norms, unshifted_norms = _get_norms(gram, shift)
    # The gradient covers all rows, even if the norms are those of a sample.
    row_count = objective.coordinator.layout.row_count
    weight = objective.class_weight_sums.sum() * row_count / objective.layout.row_count
    weight += 4 * block.moments[-1, 1].sum() if block else 0  # that of the prior's own rows
    noise = _GRADIENT_ROUNDING * max(1, row_count / _ROUNDING_ROWS) * weight**0.5 * unshifted_norms
    noise += _NEGLIGIBLE_GRADIENT * weight
    vectors: list[Any] = [
        array[is_free] for array in (gradient, thetas[outputs].ravel(), l1, noise)
    ]
    vectors.append((min_step[is_free], max_step[is_free]))

    scale = _get_scale(np.maximum(norms, _MIN_SPREAD * unshifted_norms), ridge)
    matrix = (gram + np.diag(ridge))[np.ix_(is_free, is_free)]
    step[is_free], is_solved = minimize_quadratic(Hessian(matrix, False, scale[is_free]), *vectors)
    if is_solved or not may_use_qr:
        return step, is_solved
    root = reduce_rows(objective, _compute_root, weights, shift, outputs, combine=_merge_roots)
    if block:
        root = _merge_roots(root, block.compute_root(shift, outputs))
    root = _merge_roots(root, np.diag(np.sqrt(ridge)))[:, is_free]
    hessian = Hessian(root, True, _get_scale(unshifted_norms, ridge)[is_free])
    step[is_free], is_solved = minimize_quadratic(hessian, *vectors)
    return step, is_solved


def _get_norms(gram: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted norm of each column of (x − shift, 1), and a bound on that of (x, 1)."""
    norms = np.sqrt(gram.diagonal()).reshape(-1, len(shift) + 1)
    return norms.ravel(), (norms + norms[:, -1:] * np.append(np.abs(shift), 0)).ravel()


def _get_scale(norms: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    scale = np.hypot(norms, np.sqrt(ridge))
    return np.where(scale > 0, scale, 1)


def _get_pair_weights(curvature: np.ndarray, loss: Loss) -> PairWeights:
    if not isinstance(loss, SoftmaxLoss):
        return curvature, curvature, curvature  # only the diagonal is read
    probabilities = loss.recover_probabilities(curvature)
    # 1 − h as the sum of the other classes, which avoids cancellation where h is close to 1.
    complements = probabilities @ (1 - np.eye(loss.output_count))
    return curvature * complements, -curvature, probabilities


def _compute_root(
    block: BlockMatrix, weights: PairWeights, shift: np.ndarray, outputs: Sequence[int]
) -> np.ndarray:
    """Return a triangular R with RᵀR = H, by QR factorization of the weighted rows (x − shift, 1).

    Forming H itself would square the condition number.
    """
    size = len(outputs) * (block.column_count + 1)
    root, batch_size = np.zeros((size, size)), max(_QR_BATCH_SIZE // size, size) // len(outputs)
    identity = np.eye(len(outputs))
    for start in range(0, block.row_count, batch_size):
        row_indices = np.arange(start, min(start + batch_size, block.row_count))
        rows = block.take_rows(row_indices).to_dense() - shift
        rows = np.column_stack([rows, np.ones(len(rows))])
        diagonal, left, right = (array[row_indices][:, outputs] for array in weights)
        if len(outputs) == 1:
            factors = np.sqrt(diagonal)[..., None]
        else:  # diag(a) − ahᵀ = Σₖ aₖ (eₖ − h)(eₖ − h)ᵀ
            differences = np.where(identity, (right @ (1 - identity))[..., None], -right[:, None])
            factors = np.sqrt(-left)[..., None] * differences
        root = _merge_roots(root, (factors[..., None] * rows[:, None, None]).reshape(-1, size))
    return root


def _merge_roots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return qr(np.vstack([first, second]), mode="raw", overwrite_a=True, check_finite=False)[1]


def relax_moved_logits(
    objective: Objective, logits: DistributedValue, direction: DistributedValue
) -> tuple[DistributedValue, int]:
    """Drop a class from a row's loss where `direction` moves its logit beyond the quadratic model.

    This lowers the objective everywhere, so lower bounds remain valid. It also removes an outlier's
    curvature, which would otherwise hide the decrease that is available on the other rows.
    Returns the relaxed targets, and the number of logits that move too far.
    """
    arguments = objective.matvec(direction), logits, objective.targets, objective.config.loss
    targets, moved_count = objective.coordinator.apply(
        _relax_targets, *arguments, into=(PartitionAxis.SAMPLES, PartitionAxis.REDUCED)
    )
    return targets, moved_count.get()


def _relax_targets(
    change: np.ndarray, logits: np.ndarray, targets: Targets, loss: Loss
) -> tuple[Targets, int]:
    has_weight = targets.weights[:, None] > 0
    if targets.counts is not None:
        has_weight = has_weight & (targets.counts > 0)
    is_moved = has_weight & ~(loss.compute_gains(logits, targets) > _NEGLIGIBLE_LOGIT)
    is_moved &= ~(np.abs(loss.compute_gains(change, targets)) <= _MAX_LOGIT_CHANGE)
    if is_moved.any():  # a large offset gives these classes a probability of zero
        gains = is_moved * (2 * _NEGLIGIBLE_LOGIT - loss.compute_gains(logits, targets))
        targets = replace(targets, offset=targets.add_offset(loss.invert_gains(gains, targets)))
    return targets, int(np.count_nonzero(is_moved))
