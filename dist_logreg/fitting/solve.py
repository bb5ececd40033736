"""A fit with one penalty: the warm start, the resumable solve, and the standard errors."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dist_logreg._utils.messages import log_warning
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation.inference import flag_active_bounds
from dist_logreg.evaluation.observations import Observations, inspect_observations
from dist_logreg.evaluation.refinement import get_bounds
from dist_logreg.evaluation.standard_errors import run_inference
from dist_logreg.fitting.config import FitConfig, FixedPenalty
from dist_logreg.fitting.data import Dataset
from dist_logreg.fitting.diagnostics import (
    describe_collinearity,
    describe_termination,
    explain_non_finite_errors,
    format_columns,
)
from dist_logreg.fitting.firth import FIRTH_SOLVER, minimize_firth, validate_firth
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.fitting.recovery.manager import RecoveryManager, RestoredState
from dist_logreg.fitting.result import FitResult, continue_record, get_history_traffic
from dist_logreg.model_selection.resampling import drop_zero_weight_rows
from dist_logreg.optimize.cache import WarmStartCache
from dist_logreg.optimize.callbacks import Callback, SolveTask, Stage, ThetaGetter
from dist_logreg.optimize.minimize import minimize_objective
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.problem import Problem, Solution
from dist_logreg.optimize.solvers.loop import IterationRecord, Status

_MIN_CLUSTER_COUNT = 50  # below this, clustered errors get a notice


@dataclass(frozen=True)
class FitContext:
    """What all the solves of one attempt share. The defaults observe and restore nothing."""

    config: FitConfig
    dataset: Dataset
    callback: Callback = field(default_factory=Callback)
    recovery: RecoveryManager = field(default_factory=RecoveryManager)

    def replace_config(self, **changes: Any) -> Self:
        return replace(self, config=replace(self.config, **changes))


def fit_penalty(
    problem: Problem,
    penalty: FixedPenalty,
    warm_start: LinearPredictor | None,
    stage: Stage,
    context: FitContext,
) -> FitResult:
    """Minimize the objective with `penalty`, and add standard errors if they are configured."""
    config, coordinator = context.config, problem.coordinator
    observations = _validate_problem(problem, stage, config)
    objective = problem.build_objective(penalty.C, penalty.l1_ratio)
    if config.covariance_type:  # the inference reuses the solver's last Hessian
        objective = replace(objective, warm_start_cache=WarmStartCache())
    elif config.resampling and config.resampling.is_under:
        objective = drop_zero_weight_rows(objective)
    theta = _scatter_warm_start(warm_start, problem, objective) if warm_start else None
    task = SolveTask(stage, problem, objective, penalty.C, penalty.l1_ratio, theta)
    solution = run_solver(task, context)
    restored_traffic = get_history_traffic(solution.restored_history)
    result = FitResult(
        predictor=_build_predictor(problem, solution.coef, solution.intercept, config),
        penalty=penalty,
        solver=solution.solver,
        partition=coordinator.layout.shape,
        partition_reason=coordinator.layout.reason,
        history=solution.result.history,
        traffic=restored_traffic.add_counts(coordinator.traffic),
        convergence_warning=describe_termination(solution, config, context.dataset.feature_names),
        is_interrupted=solution.result.status is Status.INTERRUPTED,
    )
    if observations and config.covariance_type:
        result = _add_inference(result, task, solution, observations, context)
        result = replace(result, traffic=restored_traffic.add_counts(coordinator.traffic))
    if bounds := get_bounds(problem.coefficient_options):
        result = replace(
            result, active_bounds=flag_active_bounds(result.predictor.coef.T, bounds).T
        )
    return result


def _validate_problem(problem: Problem, stage: Stage, config: FitConfig) -> Observations | None:
    """Raise `ValueError` if the options cannot be honored on this data, before any solve."""
    if config.firth:
        validate_firth(problem)
    class_count = len(problem.classes)
    if config.covariance_type and class_count > 2 and get_bounds(problem.coefficient_options):
        raise ValueError(
            f"`standard_errors` with bounds needs two classes, but there are {class_count}: the "
            "errors are those of differences between classes, which the bounds do not describe"
        )
    # The fit for a threshold precedes the one whose errors are computed.
    if config.covariance_type or stage is Stage.THRESHOLD:
        is_robust = config.covariance_type == "robust"
        return inspect_observations(problem, config.weight_type, is_robust, config.cluster_column)
    return None


def run_solver(task: SolveTask, context: FitContext) -> Solution:
    """Minimize `task.objective`, starting from where an earlier attempt or run stopped."""
    context.callback.on_solve_begin(task)
    with explain_non_finite_errors(task.problem, context.config, context.dataset.feature_names):
        state = context.recovery.restore_state(task)
        solution = state.solution or _minimize_from(state, task.objective, context)
    context.callback.on_solve_end(task, solution)
    return solution


def _minimize_from(state: RestoredState, objective: Objective, context: FitContext) -> Solution:
    config, callback = context.config, _ResumedCallback(context.callback, state.history)
    stopping = config.stopping
    if state.history:
        stopping = replace(stopping, max_iter=stopping.max_iter - len(state.history))
    if config.firth:
        solver, result = FIRTH_SOLVER, minimize_firth(objective, stopping, state.theta, callback)
    else:
        solver, result = minimize_objective(
            objective, config.solver, stopping, state.theta, callback
        )
    if state.history:
        records = [continue_record(state.history, record) for record in result.history]
        result = replace(result, history=state.history + records)
    coef, intercept = objective.gather_theta(result.theta)
    return Solution(solver, result, coef, intercept, state.history)


@dataclass(frozen=True)
class _ResumedCallback(Callback):
    """Forwards each iteration with its counts continuing from `restored_history`."""

    callback: Callback
    restored_history: list[IterationRecord]

    def on_iteration(self, record: IterationRecord, get_theta: ThetaGetter) -> bool:
        return self.callback.on_iteration(continue_record(self.restored_history, record), get_theta)


def _build_predictor(
    problem: Problem, coef: np.ndarray, intercept: np.ndarray, config: FitConfig
) -> LinearPredictor:
    """Transpose the solver's (d, K) `coef`, and remove the resampling bias from `intercept`."""
    return LinearPredictor(
        problem.classes,
        np.ascontiguousarray(coef.T),
        intercept - problem.sampling_bias,
        config.one_vs_rest,
        config.fixed_threshold if len(problem.classes) == 2 else None,
    )


def _scatter_warm_start(
    start: LinearPredictor, problem: Problem, objective: Objective
) -> DistributedValue:
    classes, shape = problem.classes, (problem.loss.output_count, objective.layout.column_count)
    if start.coef.shape != shape or not np.array_equal(start.classes, classes):
        raise ValueError(
            "`warm_start` needs the classes and columns of the previous fit "
            f"({start.classes.tolist()}, {start.coef.shape[1]} columns), "
            f"but got {classes.tolist()} and {shape[1]} columns"
        )
    return objective.scatter_theta(start.coef.T, start.intercept + problem.sampling_bias)


def _add_inference(
    result: FitResult,
    task: SolveTask,
    solution: Solution,
    observations: Observations,
    context: FitContext,
) -> FitResult:
    """Refine the coefficients with Newton steps, and add the unscaled columns' standard errors."""
    if result.is_interrupted:
        message = "`standard_errors` needs the optimum, but a callback ended the fit early"
        return replace(result, inference_warning=message)
    problem, objective, names = task.problem, task.objective, context.dataset.feature_names
    column_count = objective.layout.column_count
    refined = run_inference(problem, objective, solution.result, observations, context.config.firth)
    if (count := refined.inference.cluster_count) and count < _MIN_CLUSTER_COUNT:
        log_warning(
            f"`cluster_by` gives only {count} clusters. With fewer than about "
            f"{_MIN_CLUSTER_COUNT}, the standard errors and p-values tend to be too small"
        )
    warning = result.convergence_warning
    if divergent := [column for column in refined.divergent_columns if column < column_count]:
        warning = f"{warning}. No standard error is given for {format_columns(divergent, names)}"
    if not (warning or refined.is_refined):
        warning = (
            "the coefficients did not converge to within 0.001 standard errors. "
            "Check for collinear columns"
        )
    return replace(
        result,
        predictor=_build_predictor(problem, *objective.gather_theta(refined.theta), context.config),
        inference=refined.inference,
        convergence_warning=warning,
        inference_warning=describe_collinearity(refined.collinear_columns, column_count, names),
    )
