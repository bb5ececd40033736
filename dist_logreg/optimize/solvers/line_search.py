"""Line searches along a descent direction.

The full step is evaluated first, together with its gradient, because it is nearly always accepted.
If it is rejected, the logits at its two ends give the objective in between without a pass over X.
On short rows those evaluations would cost more than a pass, so a small overshoot is interpolated.
"""

from collections.abc import Callable

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.io.labels import Targets
from dist_logreg.optimize.losses import Loss, compute_residuals
from dist_logreg.optimize.objective import Objective, ObjectiveConfig, Point
from dist_logreg.optimize.vectors import add_scaled, compute_dot

type Prefetcher = Callable[[Point, float], object]  # takes a trial and its step length

_SUFFICIENT_DECREASE = 1e-4  # the constant of the Armijo condition
_MAX_TRIALS = 22
# Fractions of a rejected step, evaluated in one round. The smallest handle a large overshoot.
_BACKTRACK_FRACTIONS = np.array([0.75, 0.5, 0.3, 0.17, 0.08, 0.03, 0.01, 1e-3, 1e-5])
# With fewer entries in a row, evaluating the loss at all those fractions costs more than a pass.
_MAX_SHORT_ROW_NNZ = 200
_MIN_INTERPOLATED_FRACTION = 0.1  # after a larger overshoot the objective is far from quadratic
_MAX_NEWTON_LENGTH = 10.0  # where the loss is flat, the quadratic model is unreliable
ROUNDING_TOLERANCE = 1e-9  # a smaller relative change of the objective may be rounding error
_MAX_BRACKETS, _BRACKET_SIZE = 20, 9
_CURVATURE_CONDITION = 0.3  # bracketing ends at this fraction of the initial derivative


def search_line(
    objective: Objective,
    point: Point,
    direction: DistributedValue,
    derivative: float,
    max_trials: int = _MAX_TRIALS,
    prefetch: Prefetcher | None = None,
    uses_curvature: bool = False,
    rounding_tolerance: float = ROUNDING_TOLERANCE,
) -> tuple[Point, float] | None:
    """Backtrack along `direction` until the objective decreases sufficiently.

    `derivative` is as in `Penalty.compute_directional_derivative`. Returns the accepted point and
    the step length, or None if all trials fail.

    `prefetch` is called on each trial before it is judged. What it queues for the next iteration
    then shares the trial's round.

    With `uses_curvature`, the first trial is Newton's step along the line, which takes one more
    round. The trials' logits are then updated from `point`'s, so their rounding errors accumulate.
    """
    coordinator, layout, length = objective.coordinator, objective.layout, 1.0
    has_short_rows = layout.nnz < _MAX_SHORT_ROW_NNZ * layout.row_count
    if logit_change := objective.matvec(direction) if uses_curvature else None:
        length = _compute_newton_length(objective, point, direction, logit_change, derivative)
    for _ in range(max_trials):
        trial = objective.evaluate_point(
            coordinator.apply(add_scaled, point.theta, length, direction),
            logit_change and coordinator.apply(add_scaled, point.logits, length, logit_change),
        )
        if prefetch:
            prefetch(trial, length)
        change = trial.value - point.value
        if change <= _SUFFICIENT_DECREASE * (length * derivative):
            return trial, length
        if abs(change) <= rounding_tolerance * point.value:
            # The derivatives at both ends give the change without cancellation.
            initial, final = _compute_end_derivatives(objective, point, trial) / length
            if initial + final <= 2 * _SUFFICIENT_DECREASE * max(derivative, initial):
                return trial, length
            length *= derivative / (derivative - final) if final > 0 else 0.5
        elif (
            has_short_rows
            and length == 1
            and 0 < change - derivative <= -derivative / (2 * _MIN_INTERPOLATED_FRACTION)
        ):
            length = derivative / (2 * (derivative - change))  # the minimum of the parabola
        else:
            values = objective.evaluate_between(point, trial, _BACKTRACK_FRACTIONS)
            length *= _BACKTRACK_FRACTIONS[
                np.nanargmin(values) if np.isfinite(values).any() else -1
            ]
    return None


def _compute_newton_length(
    objective: Objective,
    point: Point,
    direction: DistributedValue,
    logit_change: DistributedValue,
    derivative: float,
) -> float:
    """Return the minimizer of the quadratic model along `direction`, for a pure L2 penalty."""
    coordinator, config = objective.coordinator, objective.config
    curvature = objective.compute_curvature(point.logits)
    product = coordinator.apply(config.loss.hessian_matvec, curvature, logit_change)
    loss_term = coordinator.reduce_sum(compute_dot, logit_change, product)
    penalty = coordinator.reduce_sum(config.penalty.compute_value, direction)
    second_derivative = loss_term.get() + 2 * penalty.get()
    if not 0 < second_derivative < np.inf:
        return 1.0
    return min(-derivative / second_derivative, _MAX_NEWTON_LENGTH)


def find_line_minimum(
    objective: Objective, point: Point, direction: DistributedValue, derivative: float
) -> Point | None:
    """Return the full step if it is accepted, and otherwise a point near the line's minimum.

    An outlier's loss changes from flat to steep within a tiny fraction of a step. Backtracking
    would stop before that point, where the next Hessian would again ignore the outlier.
    """
    if accepted := search_line(objective, point, direction, derivative, max_trials=1):
        return accepted[0]
    coordinator, config = objective.coordinator, objective.config
    change = objective.matvec(direction)
    product = objective.compute_penalty_product(objective.build_constant_theta(), direction)
    penalty_curvature = coordinator.reduce_sum(compute_dot, direction, product)
    lower, upper = 0.0, 1.0
    for _ in range(_MAX_BRACKETS):
        if lower:
            lengths = np.linspace(lower, upper, _BRACKET_SIZE + 2)[1:-1]
        else:
            lengths = upper * 10.0 ** np.arange(-_BRACKET_SIZE, 0)
        increases = coordinator.reduce_sum(
            _compute_derivative_increases,
            point.logits,
            change,
            objective.targets,
            config.loss,
            lengths,
        )
        derivatives = derivative + increases.get() + penalty_curvature.get() * lengths
        descent_count = np.count_nonzero(derivatives <= 0)
        lower, upper = np.concatenate([[lower], lengths, [upper]])[
            descent_count : descent_count + 2
        ]
        if descent_count and derivatives[descent_count - 1] >= _CURVATURE_CONDITION * derivative:
            break
    if not lower:
        return None
    trial = objective.evaluate_point(coordinator.apply(add_scaled, point.theta, lower, direction))
    return trial if trial.value <= (1 + ROUNDING_TOLERANCE) * point.value else None


def is_no_higher(objective: Objective, point: Point, trial: Point) -> bool:
    """Return whether `trial`'s value is at most `point`'s, even where they agree to rounding."""
    change = trial.value - point.value
    if abs(change) <= ROUNDING_TOLERANCE * point.value:
        return _compute_end_derivatives(objective, point, trial).sum() <= 0
    return change <= 0


def _compute_derivative_increases(
    logits: np.ndarray, change: np.ndarray, targets: Targets, loss: Loss, lengths: np.ndarray
) -> np.ndarray:
    """Return the loss's directional derivative at each of `lengths`, minus that at zero."""
    start = compute_residuals(logits, targets, loss)
    ends = (
        compute_residuals(add_scaled(logits, length, change), targets, loss) for length in lengths
    )
    return np.array([compute_dot(end - start, change) for end in ends])


def _compute_end_derivatives(objective: Objective, start: Point, end: Point) -> np.ndarray:
    return objective.coordinator.reduce_sum(
        _compute_derivatives,
        objective.slice_config,
        start.theta,
        end.theta,
        start.gradient,
        end.gradient,
    ).get()


def _compute_derivatives(
    config: ObjectiveConfig, start: np.ndarray, end: np.ndarray, *gradients: np.ndarray
) -> np.ndarray:
    return np.array(
        [config.penalty.compute_directional_derivative(g, start, end - start) for g in gradients]
    )
