"""The default grid of C. It is derived from the data, so it is invariant to the columns' units."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dist_logreg.optimize.coefficient_options import CoefficientOptions
from dist_logreg.optimize.minimize import minimize_objective
from dist_logreg.optimize.objective import ObjectiveConfig
from dist_logreg.optimize.penalties.base import Penalty
from dist_logreg.optimize.penalties.columnwise import ColumnwisePenalty
from dist_logreg.optimize.penalties.elastic_net import ElasticNet
from dist_logreg.optimize.preconditioners.proximal import (
    ProximalMetric,
    build_proximal_preconditioner,
)
from dist_logreg.optimize.problem import Problem
from dist_logreg.optimize.solvers.initialization import build_null_theta
from dist_logreg.optimize.solvers.interface import SolverConfig
from dist_logreg.optimize.solvers.loop import StoppingCriteria

# Ranges of C × a typical column's curvature. At 1, L2 halves that column's coefficient.
_RIDGE_RANGE, _WIDE_RIDGE_RANGE = (1e-3, 1e5), (1e-4, 1e2)
# Under L1, a typical column of pure noise becomes nonzero at about C = 1 / √curvature. The grid
# ends at these multiples of that value, and spans at least a factor of `_MIN_LASSO_SPAN`.
_LASSO_END, _WIDE_LASSO_END, _MIN_LASSO_SPAN = 60, 6, 100
# If a column is nonzero in `_COMMON_FRACTION` of the rows, a low curvature is due to its units and
# not to sparsity. The grid is extended once it is `_SMALL_UNITS_FACTOR` below the typical one.
_COMMON_FRACTION, _SMALL_UNITS_FACTOR = 0.05, 30
_INTERCEPT_ONLY_PENALTY = ElasticNet(l1=1e100, l2=0.0)


def build_strength_grid(problem: Problem, count: int, l1_ratios: Sequence[float]) -> np.ndarray:
    """Return `count` log-spaced values of C that cover every one of `l1_ratios`.

    Under L1, the grid starts at the C at which the first coefficient becomes nonzero.
    """
    max_gradient, log_curvature_sum, varying_count, min_curvature = _profile_null_model(problem)
    if not varying_count:
        return np.geomspace(*_RIDGE_RANGE, count)
    typical_curvature = np.exp(log_curvature_sum / varying_count)
    # A column in small units requires a large C before it has any effect.
    low_curvature = min(typical_curvature, _SMALL_UNITS_FACTOR * min_curvature)
    is_wide = varying_count / problem.loss.output_count > max(
        problem.class_weight_sums.sum(), problem.coordinator.layout.row_count
    )
    ridge_start, ridge_end = _WIDE_RIDGE_RANGE if is_wide else _RIDGE_RANGE
    bounds: list[float] = []
    for l1_ratio in l1_ratios:
        min_C, max_C = ridge_start / typical_curvature, ridge_end / low_curvature
        if l1_ratio and max_gradient:
            min_C = l1_ratio / max_gradient
            lasso_C = (_WIDE_LASSO_END if is_wide else _LASSO_END) / low_curvature**0.5
            interpolated_C = lasso_C**l1_ratio * max_C ** (1 - l1_ratio)
            max_C = max(lasso_C, interpolated_C, _MIN_LASSO_SPAN * min_C)
        bounds += [min_C, max_C]
    Cs = np.geomspace(min(bounds), max(bounds), count if count > 1 else 3)
    return Cs if count > 1 else Cs[1:2]


def _profile_null_model(problem: Problem) -> tuple[float, float, float, float]:
    """Return `_profile_columns` at the model of the strongest penalty, reduced over the slices."""
    objective = replace(problem, coefficient_options=None).build_objective(np.inf, 0)
    null = replace(
        objective, config=replace(objective.config, penalty=_build_null_penalty(problem))
    )
    # With offsets or unpenalized columns, that model has no closed form.
    stopping = StoppingCriteria(1e-6, max_iter=100, is_final=False)
    _, result = minimize_objective(null, SolverConfig("lbfgs"), stopping, build_null_theta(null))
    coordinator, point = objective.coordinator, objective.evaluate_point(result.theta)
    is_common = coordinator.apply(
        np.greater_equal, objective.magnitudes.counts, _COMMON_FRACTION * objective.layout.row_count
    )
    metric = build_proximal_preconditioner(objective, point).metric
    config = problem.build_objective(1, 1).slice_config
    profiles = coordinator.apply(_profile_columns, metric, point.gradient, is_common, config)
    gradients, log_sums, counts, curvatures = np.transpose(coordinator.gather(profiles))
    return gradients.max(), log_sums.sum(), counts.sum(), curvatures.min()


def _build_null_penalty(problem: Problem) -> Penalty:
    """Return the limit of the penalty as C tends to 0. It holds coefficients nearest to zero."""
    penalty = problem.build_objective(1, 1).config.penalty
    if not isinstance(penalty, ColumnwisePenalty):
        return _INTERCEPT_ONLY_PENALTY
    nearest = np.clip(0, penalty.lower, penalty.upper)
    bounds = (np.where(penalty.factors, nearest, bound) for bound in (penalty.lower, penalty.upper))
    options = CoefficientOptions(next(bounds), next(bounds))
    return replace(problem, coefficient_options=options).build_objective(np.inf, 0).config.penalty


def _profile_columns(
    metric: ProximalMetric, gradient: np.ndarray, is_common: np.ndarray, config: ObjectiveConfig
) -> list[float]:
    """Return four statistics of one slice's penalized columns, relative to their penalty factors.

    They are the maximum absolute gradient, the sum and the count of the log curvatures of the
    non-constant columns, and the minimum curvature of the columns that are `is_common`.
    """
    factors = config.penalty.factors if isinstance(config.penalty, ColumnwisePenalty) else 1
    inverses = metric.diagonal.inverse_diagonal[:-1] * factors
    log_curvatures = -np.log(inverses[inverses > 0])
    min_curvature = 1 / inverses[is_common].min(axis=1).max(initial=np.float64(0))
    magnitudes = config.penalty.scale_gradient(metric.center_gradient(gradient))
    max_gradient = magnitudes.max(initial=0, where=np.greater(factors, 0))
    return [max_gradient, log_curvatures.sum(), len(log_curvatures), min_curvature]
