"""The preconditioner for proximal steps, which estimates convergence under any penalty.

Each class's matrix covers its active set: the columns in the support or likely to enter it.
If that is too large, it covers only the core columns, which a diagonal would serve worst.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import Targets
from dist_logreg.optimize.convergence.penalty_bound import SubgradientSums
from dist_logreg.optimize.losses import Loss, compute_residuals
from dist_logreg.optimize.objective import Objective, ObjectiveConfig, Point
from dist_logreg.optimize.penalties.base import Penalty, PenaltyTerm
from dist_logreg.optimize.penalties.columnwise import ColumnwisePenalty
from dist_logreg.optimize.preconditioners.config import DIAGONAL, PreconditionerConfig, Structure
from dist_logreg.optimize.preconditioners.core_matrix import sum_masked_grams
from dist_logreg.optimize.preconditioners.factors import (
    Factor,
    build_diagonal_factor,
    correct_covariance,
)
from dist_logreg.optimize.preconditioners.lasso import LassoSubproblem
from dist_logreg.optimize.preconditioners.preconditioner import (
    SAFETY_FACTOR_COLUMN_COUPLING,
    ConvergenceEstimate,
    Preconditioner,
)
from dist_logreg.optimize.preconditioners.proximal_metric import RESOLUTION_FACTOR, ProximalMetric
from dist_logreg.optimize.preconditioners.smooth import uncenter_sets

# A zero coefficient is active if its gradient exceeds this fraction of the L1 threshold.
_ACTIVE_GRADIENT_FRACTION = 0.6
_MAX_FULLY_ACTIVE_WIDTH = 128  # a slice this narrow gains nothing from excluding columns
# The largest change of a logit in one step: for a misclassified row, and due to the L1 term alone.
_MAX_RESIDUAL_LOGIT_CHANGE, _MAX_L1_LOGIT_CHANGE = 4, 2
# The safeguards overstate the curvature. Without a ridge, softmax can also be nearly flat in
# directions that involve several classes.
_MIN_SAFETY_FACTOR, _MIN_SOFTMAX_SAFETY_FACTOR = 100.0, 2e4


@dataclass(frozen=True)
class ProximalPreconditioner(Preconditioner):
    metric: DistributedValue  # a `ProximalMetric` for each slice of θ

    def solve(self, point: Point, scale: float = 1.0) -> tuple[DistributedValue, DistributedValue]:
        """Return the proximal step in M / `scale` for centered columns, and its sums."""
        axes = PartitionAxis.FEATURES, PartitionAxis.REDUCED
        return self.objective.coordinator.apply(
            ProximalMetric.solve, self.metric, point.gradient, point.theta, scale, into=axes
        )

    def add_matrices(
        self, point: Point, weights: DistributedValue, config: PreconditionerConfig, seed: int
    ) -> "ProximalPreconditioner":
        """Return this diagonal with the matrices of `config`, for the rows' curvature `weights`."""
        objective, apply = self.objective, self.objective.coordinator.apply
        if config.has_core_matrix:
            mask = apply(_select_core_set, point.theta, objective.slice_config)
        else:
            mask = apply(select_active_set, point.gradient, point.theta, objective.slice_config)
        grams = sum_masked_grams(objective, weights, mask, config.row_fraction, seed)
        metric = apply(_attach_matrices, self.metric, mask, grams, objective.shift, config)
        return ProximalPreconditioner(objective, config, metric)

    def estimate_convergence(self, sums: DistributedValue, point: Point) -> ConvergenceEstimate:
        decrement, intercept_term, *real_sums, moving_count, covered_count, flat_count = (
            sums.get().tolist()
        )
        subgradient_sums, loss = SubgradientSums(*real_sums), self.objective.config.loss
        penalized_bound = subgradient_sums.bound_penalized_gap(point.value) + intercept_term
        partial_gap = math.inf
        if count_partial_columns(self.objective):
            partial_gap = penalized_bound + _MIN_SAFETY_FACTOR * abs(decrement)
        uncovered_count = (moving_count - covered_count) * (
            self.config.structure is not Structure.DIAGONAL
        )
        return ConvergenceEstimate(
            abs(decrement),
            penalized_bound + subgradient_sums.unpenalized_gap,
            math.sqrt(subgradient_sums.squared_norm),
            is_resolved=True,
            safety_factor=max(
                self._get_safety_factor(),
                SAFETY_FACTOR_COLUMN_COUPLING if uncovered_count or flat_count else 0,
                _MIN_SOFTMAX_SAFETY_FACTOR if loss.couples_classes else _MIN_SAFETY_FACTOR,
            ),
            uncovered_fraction=uncovered_count / max(moving_count, 1),
            partial_gap=partial_gap,
        )


def count_partial_columns(objective: Objective) -> int:
    """Return the number of unpenalized columns if some other column has a penalty, and else 0."""
    penalty = objective.config.penalty
    if not isinstance(penalty, ColumnwisePenalty) or penalty.is_unpenalized.all():
        return 0
    return int(np.count_nonzero(penalty.is_unpenalized))


def build_proximal_preconditioner(
    objective: Objective, point: Point, config: PreconditionerConfig = DIAGONAL, seed: int = 0
) -> ProximalPreconditioner:
    """Build the approximation that `config` describes, from the curvature at `point`."""
    weights = compute_safeguarded_curvature(objective, point)
    is_diagonal = config.structure is Structure.DIAGONAL
    diagonal = build_diagonal_preconditioner(objective, point, weights, uncenters_sets=is_diagonal)
    if is_diagonal and not config.has_core_matrix:
        return replace(diagonal, config=config)
    return diagonal.add_matrices(point, weights, config, seed)


def build_diagonal_preconditioner(
    objective: Objective, point: Point, weights: DistributedValue, uncenters_sets: bool
) -> ProximalPreconditioner:
    """`weights` is from `compute_safeguarded_curvature`. A full matrix needs centered sets."""
    coordinator, slice_config = objective.coordinator, objective.slice_config
    moments = objective.compute_moments(weights)
    factor = coordinator.apply(_build_diagonal, moments, objective.shift, point.theta, slice_config)
    is_columnwise = isinstance(objective.config.penalty, ColumnwisePenalty)
    if is_columnwise and uncenters_sets and (sets := objective.get_one_hot_sets()):
        factor = coordinator.apply(uncenter_sets, factor, sets.column_bounds)
    metric = coordinator.apply(ProximalMetric, factor, slice_config)
    if objective.config.penalty.l1:
        metric = coordinator.apply(_apply_curvature_floor, metric, objective.magnitudes.typical)
    return ProximalPreconditioner(objective, DIAGONAL, metric)


def _build_diagonal(
    moments: np.ndarray, shift: np.ndarray, theta: np.ndarray, config: ObjectiveConfig
) -> Factor:
    if isinstance(penalty := config.penalty, ColumnwisePenalty):  # its `l2` is 0
        moments = moments + (penalty.block.shift_moments(shift) if penalty.block else 0)
        moments[:-1, 1] += penalty.curvature
    return build_diagonal_factor(moments, shift, theta, config)


def find_core_columns(penalty: Penalty) -> np.ndarray:
    """Return a mask of the columns that are bounded, unpenalized, or mostly in a prior's matrix."""
    if not isinstance(penalty, ColumnwisePenalty):
        return np.zeros(1, bool)
    is_core = penalty.is_bounded | penalty.is_unpenalized
    if penalty.block:
        is_core |= (penalty.block.moments[:-1, 1] > penalty.curvature).any(axis=1)
    return is_core


def _select_core_set(theta: np.ndarray, config: ObjectiveConfig) -> np.ndarray:
    return np.repeat(find_core_columns(config.penalty)[:, None], theta.shape[1], axis=1)


def select_active_set(
    gradient: np.ndarray, theta: np.ndarray, config: ObjectiveConfig
) -> np.ndarray:
    """Return a (columns, K) mask of the coefficients in the support or likely to enter it."""
    terms = config.penalty.get_proximal_terms(theta)
    if len(theta) - 1 <= _MAX_FULLY_ACTIVE_WIDTH:
        return np.ones(terms.coef.shape, bool)
    is_near_threshold = np.abs(gradient[:-1]) >= _ACTIVE_GRADIENT_FRACTION * terms.l1
    is_active = is_near_threshold | (terms.coef != 0)
    if PenaltyTerm.BOUNDS in config.penalty.terms:
        is_bound_active = np.where(gradient[:-1] > 0, terms.min_step, terms.max_step) == 0
        # These gradients change sign when correlated columns move, so a few are kept.
        if np.count_nonzero(is_bound_active) > _MAX_FULLY_ACTIVE_WIDTH * theta.shape[1]:
            is_active &= ~is_bound_active
    return is_active


def compute_safeguarded_curvature(objective: Objective, point: Point) -> DistributedValue:
    """Return the loss's second derivative by each logit, with a floor that bounds Newton's step.

    A badly misclassified row has a large gradient and almost no curvature. Without a ridge, its
    rare columns would take very large steps, and the line search would shorten all other steps.
    """
    return objective.coordinator.apply(
        _safeguard_curvature, point.logits, objective.targets, objective.config.loss
    )


def _safeguard_curvature(logits: np.ndarray, targets: Targets, loss: Loss) -> np.ndarray:
    floor = compute_residuals(logits, targets, loss)
    np.abs(floor, out=floor)
    floor /= _MAX_RESIDUAL_LOGIT_CHANGE
    return np.maximum(
        loss.get_hessian_diagonal(loss.compute_curvature(logits, targets)), floor, out=floor
    )


def _apply_curvature_floor(metric: ProximalMetric, magnitudes: np.ndarray) -> ProximalMetric:
    """Raise each column's curvature to about the minimum for a non-zero optimal coefficient.

    A column whose rows are all far from the decision boundary has almost no curvature. The L1 term
    would then move those rows across the boundary in one step.
    """
    exact, inverse = metric.diagonal.inverse_diagonal, metric.diagonal.inverse_diagonal.copy()
    l1 = metric.config.penalty.get_proximal_terms(exact).l1
    max_inverse = _MAX_L1_LOGIT_CHANGE / (l1 * magnitudes[:, None])
    np.minimum(inverse[:-1], max_inverse, out=inverse[:-1])
    return replace(
        metric,
        diagonal=replace(metric.diagonal, inverse_diagonal=inverse),
        overstated_indices=np.flatnonzero(exact > RESOLUTION_FACTOR * inverse),
    )


def _attach_matrices(
    metric: ProximalMetric,
    active_mask: np.ndarray,
    flat_grams: np.ndarray,
    shift: np.ndarray,
    config: PreconditionerConfig,
) -> ProximalMetric:
    sizes = active_mask.sum(axis=0) + 1
    grams = np.split(flat_grams, np.cumsum(sizes**2)[:-1])

    def build_subproblem(k: int) -> tuple[int, np.ndarray, LassoSubproblem]:
        active_set = np.flatnonzero(active_mask[:, k])
        inverse = metric.diagonal.inverse_diagonal[active_set, k]
        gram = grams[k].reshape(sizes[k], -1)
        if isinstance(penalty := metric.config.penalty, ColumnwisePenalty):
            gram = gram + penalty.select_columns(active_set).compute_hessian(shift[active_set], [k])
        covariance, scale, shrinkage = correct_covariance(gram, inverse, metric.config)
        shrinkage *= math.sqrt(1 - config.damping)
        matrix = np.where(np.tri(len(scale), dtype=bool), covariance, covariance.T)
        matrix *= np.outer(shrinkage, shrinkage)
        if len(non_constant := np.flatnonzero(inverse)) < len(inverse):
            matrix = matrix.take(non_constant, axis=0).take(non_constant, axis=1)
        np.fill_diagonal(matrix, 1 / scale[non_constant] ** 2)
        return k, active_set[non_constant], LassoSubproblem(matrix, config.extra_newton_steps)

    per_class = parallel_map(build_subproblem, range(len(grams)), 4 * flat_grams.size)
    return replace(metric, per_class=per_class, damping=config.damping)
