"""The entry point of the optimizer: choose a start and a solver, then run the shared loop."""

import math
from dataclasses import replace

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.callbacks import Callback
from dist_logreg.optimize.column_statistics import detect_regular_columns
from dist_logreg.optimize.convergence.rounded_columns import find_rounded_columns
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.penalties.base import PenaltyTerm
from dist_logreg.optimize.solvers.initialization import build_null_theta, choose_initial_theta
from dist_logreg.optimize.solvers.interface import SolverConfig
from dist_logreg.optimize.solvers.loop import (
    NotFiniteError,
    OptimizeResult,
    Status,
    StoppingCriteria,
    run_iterations,
)
from dist_logreg.optimize.solvers.registry import SOLVERS, choose_solver, validate_penalty_support

# Bounds and factors are set on coefficients that will be read, and often on correlated columns,
# where a gap of tol² leaves errors above tol. So "auto" scales tol, down to the second value.
_CONSTRAINED_TOL_FACTOR, _MIN_CONSTRAINED_TOL = 0.03, 3e-5


def minimize_objective(
    objective: Objective,
    config: SolverConfig,
    stopping: StoppingCriteria,
    theta: DistributedValue | None = None,
    callback: Callback | None = None,
) -> tuple[str, OptimizeResult]:
    """Minimize `objective` from `theta`, or from the solver's default start if it is None.

    Returns
    -------
    solver : str
        The name of the solver that ran. It is "auto" only with max_iter=0.
    result : OptimizeResult
    """
    is_auto, penalty = config.name == "auto", objective.config.penalty
    validate_penalty_support(config.name, penalty.terms)
    if not stopping.max_iter:
        return config.name, _evaluate_start(objective, theta)
    if stopping.is_final and not penalty and (rounded := find_rounded_columns(objective)):
        objective, theta = rounded.exclude_from(objective, theta)
    if not theta:
        objective, theta = _build_start(objective, config, stopping.tol)
    if is_auto and stopping.is_final and penalty.terms & (PenaltyTerm.BOUNDS | PenaltyTerm.FACTORS):
        tol = max(_CONSTRAINED_TOL_FACTOR * stopping.tol, _MIN_CONSTRAINED_TOL)
        stopping = replace(stopping, tol=min(tol, stopping.tol))
    if PenaltyTerm.QUADRATIC in penalty.terms:
        # Softmax steps preserve each column's mean over the classes, so it must start optimal.
        theta = objective.center_coefficients(theta)
    name = choose_solver(objective) if is_auto else config.name
    if SOLVERS[name].copies_data and objective.layout.is_on_disk:
        raise ValueError(
            f"`solver={name!r}` copies X, which is too large for memory; set `solver='auto'`"
        )
    iterates = SOLVERS[name].iterate(objective, theta, config, stopping.tol)
    return name, run_iterations(objective, iterates, stopping, callback, may_switch=is_auto)


def _build_start(
    objective: Objective, config: SolverConfig, tol: float
) -> tuple[Objective, DistributedValue]:
    """Return the initial θ, and `objective` with what a sample of rows has revealed about X."""
    if config.name != "auto":
        if SOLVERS[config.name].starts_at_zero:
            return objective, objective.build_constant_theta()
        return objective, build_null_theta(objective)
    layout, is_regular = objective.layout, None

    def solve_subproblem(subproblem: Objective, stopping: StoppingCriteria) -> DistributedValue:
        nonlocal is_regular
        if layout.storage.has_blas_gram and subproblem.layout.row_count < layout.row_count:
            is_regular = detect_regular_columns(subproblem.X, objective.config.loss.output_count)
        _, result = minimize_objective(subproblem, config, stopping, build_null_theta(subproblem))
        return result.theta

    theta = choose_initial_theta(objective, solve_subproblem, tol, config.seed)
    # At a sample's optimum, an outlier outside it has a large logit and no curvature.
    if is_regular and is_regular.get():
        objective = replace(objective, is_sample_representative=True)
    return objective, theta


def _evaluate_start(objective: Objective, theta: DistributedValue | None) -> OptimizeResult:
    """Return the result of max_iter=0: `theta`, or zeros as in scikit-learn."""
    point = objective.evaluate_point(theta or objective.build_constant_theta())
    if not math.isfinite(point.value):
        raise NotFiniteError(0)
    return OptimizeResult(point.theta, point.logits, Status.OUT_OF_ITERATIONS, [], [])
