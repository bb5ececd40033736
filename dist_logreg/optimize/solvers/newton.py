"""Newton's method with a line search, and two ways to solve for its step.

"newton-cholesky" factors the exact Hessian on the coordinator, which needs a row layout.
"newton-cg" runs conjugate gradients on Hessian-vector products, and never forms H.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from dist_logreg.distributed.layout import MAX_FACTOR_SIZE
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.convergence.certificate import NEAR_BOUND_FACTOR
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.config import (
    DIAGONAL,
    STEP_OVERHEAD,
    OperationCosts,
    PreconditionerConfig,
    configure_exact,
)
from dist_logreg.optimize.preconditioners.preconditioner import ConvergenceEstimate, Preconditioner
from dist_logreg.optimize.preconditioners.smooth import build_preconditioner
from dist_logreg.optimize.solvers.interface import Iterate, SolverConfig
from dist_logreg.optimize.solvers.line_search import search_line
from dist_logreg.optimize.vectors import add_scaled, compute_dot

type _Solve = tuple[Preconditioner, DistributedValue, DistributedValue]  # M, M⁻¹g and its sums

_MAX_CG_ITERATIONS = 500
# The fraction of the decrement that a solve may leave. It shrinks towards the optimum.
_MIN_CG_TOLERANCE, _MAX_CG_TOLERANCE = 1e-4, 0.1
# Newton's method takes few steps, and is the fastest while its Hessian costs this many passes.
_MAX_CHEAP_PASSES = 3
_REUSE_SLOWDOWN = 4  # M is twice as far from the Hessian's mean over the next step as over the last
_MAX_EXPLAINED_FRACTION = 0.6  # limits the first step to 2.5 times Newton's


def is_hessian_cheap(objective: Objective, config: PreconditionerConfig) -> bool:
    """Whether building `config` for every step costs less than the iterations that it saves."""
    excess_passes = config.passes - _MAX_CHEAP_PASSES
    if excess_passes <= 0:
        return True
    # L-BFGS would reuse its matrix along a path, and proximal Newton steps have more overhead.
    if objective.warm_start_cache or objective.config.penalty.requires_proximal_steps:
        return False
    return excess_passes * OperationCosts.from_objective(objective).pass_cost <= STEP_OVERHEAD / 2


def iterate_newton_cholesky(
    objective: Objective, theta: DistributedValue, config: SolverConfig, tol: float
) -> Iterator[Iterate]:
    hessian_config = configure_exact(
        replace(objective, layout=objective.layout.merge_column_slices())
        if objective.layout.has_sliced_theta_blocks
        else objective
    )
    if hessian_config.size > MAX_FACTOR_SIZE:
        raise ValueError(
            f"`solver='newton-cholesky'` needs a Hessian of {hessian_config.size:,} entries, above "
            f"the limit of {MAX_FACTOR_SIZE:,}; set `solver='auto'` or `solver='newton-cg'`"
        )
    return _iterate_steps(objective, theta, hessian_config, None, tol)


def iterate_newton_cg(
    objective: Objective, theta: DistributedValue, config: SolverConfig, tol: float
) -> Iterator[Iterate]:
    return _iterate_steps(objective, theta, DIAGONAL, _run_cg)


def _iterate_steps(
    objective: Objective,
    theta: DistributedValue,
    config: PreconditionerConfig,
    solve_step: Callable[..., tuple[DistributedValue, float]] | None,
    tol: float = 0.0,
) -> Iterator[Iterate]:
    """Without `solve_step`, M is the Hessian itself, so the step is a multiple of −M⁻¹g.

    A point that is predicted to be within `tol` keeps the previous M, which saves the last Hessian.
    """

    @lru_cache(1)
    def queue_solve(point: Point, is_last: bool) -> _Solve:
        M = preconditioner if is_last else build_preconditioner(objective, point, config)
        return M, *M.solve(point)

    def prefetch_solve(trial: Point, length: float) -> None:
        # Sharing the trial's round halves the rounds, and wastes a sum only if it is rejected.
        if length == 1 and (is_last or is_cheap):
            queue_solve(trial, is_last)

    preconditioner: Preconditioner
    is_cheap = is_hessian_cheap(objective, config)
    point, previous_decrement, is_last = objective.evaluate_point(theta), 0.0, False
    while True:
        preconditioner, preconditioned, sums = queue_solve(point, is_last)
        estimate = preconditioner.estimate_convergence(sums, point)
        yield Iterate(point, estimate)
        decrement = estimate.decrement
        if solve_step:
            step, derivative = solve_step(preconditioner, point, preconditioned, decrement)
        else:
            length = 1.0 if previous_decrement else choose_first_length(objective, decrement)
            step = objective.coordinator.apply(np.multiply, preconditioned, -length)
            derivative = -length * decrement
        ratio = decrement / previous_decrement if decrement < previous_decrement else 1.0
        # Convergence is quadratic with a new M, and linear with the previous one.
        reduction = _REUSE_SLOWDOWN * ratio if is_last else ratio**2
        is_last = reduction < 1 and _will_converge(estimate, reduction, tol**2 * point.value)
        previous_decrement = decrement
        accepted = search_line(objective, point, step, derivative, prefetch=prefetch_solve)
        if not accepted:
            return
        point, is_last = accepted[0], is_last and accepted[1] == 1


def choose_first_length(objective: Objective, decrement: float) -> float:
    """Return 1 / (1 − R²), which turns the step from the null model into the linear discriminant.

    Newton's own step is too short there, because the curvature decreases along it. Its decrement
    is R² times the total weight. Near the optimum, as in a warm start, the length is about 1.
    """
    total_weight = objective.class_weight_sums.sum() * objective.config.loss.output_count
    return 1 / (1 - min(decrement / total_weight, _MAX_EXPLAINED_FRACTION))


def _will_converge(estimate: ConvergenceEstimate, reduction: float, gap: float) -> bool:
    """Predict whether a step that multiplies the gap by `reduction` ends the fit within `gap`."""
    # Near the penalty's bound, the fit continues until that bound holds.
    awaits_bound = gap < reduction * estimate.gap_bound <= NEAR_BOUND_FACTOR * gap
    return not awaits_bound and reduction * estimate.optimality_gap < gap


def _run_cg(
    preconditioner: Preconditioner, point: Point, preconditioned: DistributedValue, decrement: float
) -> tuple[DistributedValue, float]:
    """Solve Hp = −g approximately, given `preconditioned` = M⁻¹g. Return p and gᵀp."""
    objective, coordinator = preconditioner.objective, preconditioner.objective.coordinator
    curvature = objective.compute_curvature(point.logits)
    tolerance = np.clip(np.sqrt(decrement / point.value), _MIN_CG_TOLERANCE, _MAX_CG_TOLERANCE)
    target_decrement = tolerance * decrement
    step, derivative = objective.build_constant_theta(), 0.0
    residual, direction = point.gradient, preconditioned
    for _ in range(_MAX_CG_ITERATIONS):
        product = objective.hessian_matvec(curvature, direction)
        second_derivative = coordinator.reduce_sum(compute_dot, direction, product).get()
        if not second_derivative > 0:
            break
        length = decrement / second_derivative
        step = coordinator.apply(add_scaled, step, -length, direction)
        derivative -= length * decrement
        residual = coordinator.apply(add_scaled, residual, -length, product)
        preconditioned, sums = preconditioner.solve(replace(point, gradient=residual))
        previous, decrement = decrement, preconditioner.estimate_convergence(sums, point).decrement
        if decrement <= target_decrement:
            break
        direction = coordinator.apply(add_scaled, preconditioned, decrement / previous, direction)
    return step, derivative
