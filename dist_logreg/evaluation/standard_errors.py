"""Compute the standard errors, deviance, null deviance and AIC of an unpenalized fit."""

from dataclasses import dataclass, replace

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation.cluster_scores import sum_cluster_products
from dist_logreg.evaluation.covariance import (
    GeneralizedInverse,
    compute_information_matrix,
    compute_variances,
    sum_score_products,
)
from dist_logreg.evaluation.inference import Covariance, Inference
from dist_logreg.evaluation.observations import Observations
from dist_logreg.evaluation.refinement import (
    ActiveSet,
    NewtonRefiner,
    get_bounds,
    refine_with_preconditioner,
)
from dist_logreg.io.labels import Targets
from dist_logreg.optimize.convergence.rounded_columns import find_rounded_columns
from dist_logreg.optimize.convergence.separation import flag_separated
from dist_logreg.optimize.losses import Loss
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.problem import Problem
from dist_logreg.optimize.solvers.loop import OptimizeResult, Status

_MAX_HESSIANS, _MAX_BOUNDED_HESSIANS = 10, 40
_MIN_ANONYMOUS_COUNT = 3
_SATURATED_LOGIT = 1e4  # a logit difference at which the smaller probability underflows to zero


@dataclass(frozen=True)
class InferenceResult:
    """The refined θ and its statistics. In the lists of columns, index d is the intercept."""

    theta: DistributedValue
    inference: Inference
    collinear_columns: list[int]
    divergent_columns: list[int]  # unidentified because of separation
    is_refined: bool  # whether the Newton steps reached their tolerances


@dataclass(frozen=True)
class _Estimate:
    """A point, the matrices at it, and the Newton step that remains."""

    point: Point
    inverse: GeneralizedInverse
    covariance: np.ndarray  # for independent observations
    step: DistributedValue
    is_refined: bool


def run_inference(
    problem: Problem,
    objective: Objective,
    result: OptimizeResult,
    observations: Observations,
    is_firth: bool,
) -> InferenceResult:
    """Refine `result` with exact Newton steps, and compute the unscaled columns' standard errors.

    A coefficient that is at a bound, or that the data does not identify, has a standard error of
    NaN. With `is_firth`, `result` is not the optimum of `objective`, and is left as it is.
    """
    estimator = _CovarianceEstimator(problem, objective, observations)
    is_converged, shift = result.status is Status.CONVERGED, estimator.shift
    should_refine = is_converged and not is_firth
    estimate = estimator.refine_estimate(result.theta, should_refine)
    matrix, cluster_count = estimator.apply_clusters(estimate)
    is_refined, is_free = estimate.is_refined or is_firth, estimator.active_set.is_free
    inverses = [estimate.inverse]  # the null space of the last is due to collinearity alone
    if result.status is Status.SEPARATED:
        inverses += estimator.analyze_separation(estimate)
    elif not (is_converged and is_refined):
        matrix = np.full_like(matrix, np.nan)
    null_space = np.concatenate([inverse.null_space for inverse in inverses])

    centers, scales = problem.scaling or (np.zeros(len(shift)), np.ones(len(shift)))
    # The reported intercept is the logit at the point where the unscaled columns are zero.
    contrast = np.append(-centers / scales - shift, 1)
    masks = [inverse.flag_unidentified(contrast) for inverse in inverses]
    is_collinear, is_unidentified = masks[-1], np.any(masks, axis=0)
    standard_errors = np.sqrt(np.abs(compute_variances(matrix, contrast, is_free.shape)))
    standard_errors[is_unidentified | ~is_free] = np.nan

    theta, deviance = estimate.point.theta, float(2 * estimate.point.value)
    if should_refine:
        theta = problem.coordinator.apply(np.add, theta, estimate.step)
        theta = estimator.active_set.clip_theta(theta)
    # Only a table's model is written to a file that must hold no rows.
    rare_columns = _find_rare_columns(objective, observations) if problem.scaling else ()
    inference = Inference(
        standard_errors / np.append(scales, 1),
        observations.is_robust,
        deviance,
        _compute_null_deviance(objective),
        aic=float(deviance + 2 * inverses[-1].rank),
        covariance=Covariance(matrix, shift, null_space.reshape(-1, len(matrix)), rare_columns),
        weight_type=observations.weight_type,
        cluster_count=cluster_count,
    )
    return InferenceResult(
        theta,
        inference,
        collinear_columns=np.flatnonzero(is_collinear.any(axis=0)).tolist(),
        divergent_columns=np.flatnonzero((is_unidentified & ~is_collinear).any(axis=0)).tolist(),
        is_refined=is_refined,
    )


class _CovarianceEstimator:
    """The passes over the data that one call of `run_inference` makes."""

    def __init__(self, problem: Problem, objective: Objective, observations: Observations) -> None:
        self._has_bounds = bool(get_bounds(problem.coefficient_options))
        if self._has_bounds:
            objective = replace(problem, coefficient_options=None).build_objective(np.inf, 0)
        self._objective, self._observations = objective, observations
        self._rounded = find_rounded_columns(objective)
        self.shift = objective.gather_columns(objective.shift)
        self.active_set = ActiveSet(objective, problem.coefficient_options)

    def refine_estimate(self, theta: DistributedValue, should_refine: bool) -> _Estimate:
        objective, observations, shift = self._objective, self._observations, self.shift
        point = objective.evaluate_point(self.active_set.clip_theta(theta))
        if should_refine and not (self._rounded or self._has_bounds):
            point = refine_with_preconditioner(objective, point)
        for _ in range(_MAX_BOUNDED_HESSIANS if self._has_bounds else _MAX_HESSIANS):
            inverse = self._invert_information(point.logits)
            covariance = inverse.matrix
            # A cluster-robust variance can be zero, so it cannot set the tolerance of a step.
            if observations.is_robust and not observations.clusters:
                products = sum_score_products(objective, point.logits, observations.counts, shift)
                covariance = covariance @ products @ covariance
            refiner = NewtonRefiner(
                objective, inverse.matrix, shift, covariance.diagonal(), inverse.diagonal[:, -1]
            )
            step, is_refined = refiner.compute_step(point)
            estimate = _Estimate(point, inverse, covariance, refiner.scatter_step(step), is_refined)
            if not should_refine:
                return estimate
            if not is_refined:
                point = refiner.refine_solution(point)
                if self._has_bounds:
                    point = objective.evaluate_point(self.active_set.clip_theta(point.theta))
            elif not self.active_set.release_coefficient(point, shift, inverse.diagonal):
                return estimate
        return replace(estimate, is_refined=False)

    def apply_clusters(self, estimate: _Estimate) -> tuple[np.ndarray, int | None]:
        """Return the final covariance, and the number of clusters if there are any."""
        observations, inverse = self._observations, estimate.inverse
        if not observations.clusters:
            return estimate.covariance, None
        products, count = sum_cluster_products(
            self._objective, estimate.point.logits, observations.clusters
        )
        # The small-sample correction that statsmodels and Stata apply by default.
        degrees = observations.total - inverse.rank
        factor = count / (count - 1) * (observations.total - 1) / degrees if degrees > 0 else np.nan
        return factor * inverse.matrix @ products @ inverse.matrix, count

    def analyze_separation(self, estimate: _Estimate) -> list[GeneralizedInverse]:
        """Return the inverse information of the overlapping rows, and then that of all rows."""
        objective, logits = self._objective, estimate.point.logits
        arguments = objective.matvec(estimate.step), logits, objective.targets
        # Only the overlapping rows identify coefficients.
        overlap_logits = objective.coordinator.apply(
            _build_overlap_logits, *arguments, objective.config.loss
        )
        # Separated rows have no curvature, which resembles collinearity. At logits of 0 every row
        # has curvature, so only true collinearity remains.
        zero_logits = objective.coordinator.apply(np.zeros_like, logits)
        return [self._invert_information(overlap_logits), self._invert_information(zero_logits)]

    def _invert_information(self, logits: DistributedValue) -> GeneralizedInverse:
        information = compute_information_matrix(self._objective, logits, self.shift)
        if self._rounded:
            information = self._rounded.restore_collinearity(information)
        return GeneralizedInverse.from_information(information, self.active_set.is_free)


def _find_rare_columns(objective: Objective, observations: Observations) -> tuple[int, ...]:
    """Return the columns that fewer than `_MIN_ANONYMOUS_COUNT` observations set."""
    row_counts = objective.gather_columns(objective.magnitudes.counts)
    is_rare = (row_counts > 0) & (row_counts < _MIN_ANONYMOUS_COUNT)
    if is_rare.any():  # with trials or frequencies, one row can stand for many
        counts = objective.coordinator.apply(_build_count_weights, observations.counts)
        sums = objective.coordinator.apply(_get_square_sums, objective.compute_moments(counts))
        weighted, unweighted = objective.gather_columns(sums).T
        is_rare &= row_counts * weighted < (_MIN_ANONYMOUS_COUNT - 0.5) * unweighted
    return tuple(np.flatnonzero(is_rare).tolist())


def _build_count_weights(counts: np.ndarray) -> np.ndarray:
    """Return each row's number of observations, beside a column of ones."""
    return np.column_stack([counts.sum(axis=1), np.ones(len(counts))])


def _get_square_sums(moments: np.ndarray) -> np.ndarray:
    return moments[:-1, 1]


def _build_overlap_logits(
    change: np.ndarray, logits: np.ndarray, targets: Targets, loss: Loss
) -> np.ndarray:
    """Return logits at which, in each row, only the classes that overlap have curvature."""
    is_separated = flag_separated(change, logits, targets, loss)
    return loss.invert_gains(_SATURATED_LOGIT * is_separated, targets)


def _compute_null_deviance(objective: Objective) -> float:
    """Return the deviance of the intercept-only model, which has no closed form with offsets."""
    from scipy.optimize import minimize  # slow to import

    loss, weight_sum = objective.config.loss, objective.class_weight_sums.sum()

    def compute_mean_loss(intercept: np.ndarray) -> tuple[float, np.ndarray]:
        sums = objective.coordinator.reduce_sum(_sum_null_loss, objective.targets, loss, intercept)
        return sums.get()[0] / weight_sum, sums.get()[1:] / weight_sum

    if not objective.config.fit_intercept:
        return float(2 * weight_sum * compute_mean_loss(np.zeros(loss.output_count))[0])
    initial_intercept = loss.compute_null_intercept(objective.class_weight_sums)
    result = minimize(compute_mean_loss, initial_intercept, jac=True, options={"gtol": 1e-9})
    return float(2 * weight_sum * result.fun)


def _sum_null_loss(targets: Targets, loss: Loss, intercept: np.ndarray) -> np.ndarray:
    """Return the loss of the intercept-only model, followed by its gradient."""
    logits = targets.add_offset(np.tile(intercept, (len(targets.labels), 1)))
    residuals = np.empty_like(logits)
    return np.append(loss.evaluate_rows(logits, targets, residuals), residuals.sum(axis=0))
