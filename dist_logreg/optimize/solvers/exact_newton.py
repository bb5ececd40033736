"""Newton's method with the undamped Hessian, for any layout and penalty.

`solver="auto"` switches to it when a cheaper solver cannot finish. It is also "newton-cholesky"
under bounds, penalty factors or a prior.
"""

from collections.abc import Iterator
from dataclasses import replace

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.convergence.newton_step import (
    NewtonStep,
    compute_newton_step,
    relax_moved_logits,
)
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.preconditioner import SAFETY_FACTOR_SAMPLING
from dist_logreg.optimize.preconditioners.proximal import (
    ProximalMetric,
    build_proximal_preconditioner,
)
from dist_logreg.optimize.solvers.interface import Iterate
from dist_logreg.optimize.solvers.line_search import find_line_minimum, search_line

_MAX_STEPS = 500  # a fit that needs more is limited by rounding error, and each step is costly
_SMALL_DECREMENT = 1e-6  # relative to the objective
_MIN_RELAXED_LENGTH = 0.01  # a shorter step was blocked by an outlier that the relaxation ignored


def iterate_exact_newton(
    objective: Objective, theta: DistributedValue, budget: float
) -> Iterator[Iterate]:
    """`budget` is passed to `compute_newton_step`."""
    point = objective.evaluate_point(theta)
    for _ in range(_MAX_STEPS):
        diagonal = build_proximal_preconditioner(objective, point)
        diagonal_step, sums = diagonal.solve(point)
        estimate = diagonal.estimate_convergence(sums, point)
        step = compute_newton_step(objective, point, point.logits, budget)
        if not step.is_exact and -step.derivative < estimate.decrement:
            # The quadratic model could not be minimized: use the safeguarded diagonal step.
            direction = objective.coordinator.apply(
                ProximalMetric.center_step, diagonal.metric, diagonal_step, -1
            )
            step = NewtonStep(direction, -estimate.decrement, is_exact=False)
        decrement = abs(step.derivative)
        yield Iterate(
            point, replace(estimate, decrement=decrement, safety_factor=SAFETY_FACTOR_SAMPLING)
        )
        next_point = _try_relaxed_step(objective, point, step, budget)
        if not next_point and step.derivative < 0:
            next_point = find_line_minimum(
                objective,
                point,
                objective.center_step(point.theta, step.direction),
                step.derivative,
            )
        if not next_point:
            return
        point = next_point


def _try_relaxed_step(
    objective: Objective, point: Point, step: NewtonStep, budget: float
) -> Point | None:
    """Try a step that ignores outliers. If they dominate H, `step` only moves their logits by 1."""
    if -step.derivative > _SMALL_DECREMENT * point.value:
        return None
    targets, moved_count = relax_moved_logits(objective, point.logits, step.direction)
    if not moved_count:
        return None
    relaxed = objective.with_targets(targets)
    relaxed_point = relaxed.evaluate_point(point.theta)
    step = compute_newton_step(relaxed, relaxed_point, relaxed_point.logits, budget)
    if not -step.derivative > _SMALL_DECREMENT * point.value:
        return None
    direction = objective.center_step(point.theta, step.direction)
    accepted = search_line(objective, point, direction, step.derivative, max_trials=2)
    return accepted[0] if accepted and accepted[1] > _MIN_RELAXED_LENGTH else None
