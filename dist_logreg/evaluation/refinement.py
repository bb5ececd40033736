"""Newton steps that refine a converged solution until its standard errors are accurate.

A solver's tolerance bounds the objective, which is a weaker condition than inference requires.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation.inference import flag_active_bounds
from dist_logreg.optimize.coefficient_options import CoefficientOptions
from dist_logreg.optimize.convergence.separation import build_check_preconditioner
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.config import (
    DIAGONAL,
    configure_exact,
    configure_within_budget,
)
from dist_logreg.optimize.preconditioners.smooth import build_preconditioner
from dist_logreg.optimize.solvers.line_search import search_line

# The remaining Newton step must be below `_STEP_TOLERANCE` standard errors, and change a typical
# logit by less than `_LOGIT_TOLERANCE`. The standard errors change by about as much as the logits.
_STEP_TOLERANCE, _LOGIT_TOLERANCE = 1e-3, 1e-5
_STEPS_PER_HESSIAN, _PRECONDITIONED_STEPS = 5, 12
_HESSIAN_PASSES = 6  # a costlier Hessian is sampled, because a few more steps cost less


def refine_with_preconditioner(objective: Objective, point: Point) -> Point:
    """Take steps with a cached or a sampled Hessian, which often saves an exact one."""
    config, cache = configure_within_budget(objective, _HESSIAN_PASSES), objective.warm_start_cache
    cached_config: Any = cache and cache.curvature and cache.curvature.config
    if config is DIAGONAL or cached_config == configure_exact(objective):
        preconditioner = build_check_preconditioner(objective, point, may_reuse=True)
    else:
        preconditioner = build_preconditioner(objective, point, config, may_reuse=True)
    for _ in range(_PRECONDITIONED_STEPS):
        solution, sums = preconditioner.solve(point)
        decrement = preconditioner.estimate_convergence(sums, point).decrement
        if decrement < _STEP_TOLERANCE**2 / 10:
            break
        direction = objective.coordinator.apply(np.negative, solution)
        point = (search_line(objective, point, direction, -decrement) or [point])[0]
    return point


@dataclass(frozen=True)
class NewtonRefiner:
    """Newton's method with a fixed inverse Hessian, on the features u = (x − shift, 1)."""

    objective: Objective
    inverse_hessian: np.ndarray
    shift: np.ndarray
    variances: np.ndarray
    intercept_curvatures: np.ndarray  # (classes − 1,)

    def compute_step(self, point: Point) -> tuple[np.ndarray, bool]:
        """Return the (classes − 1, d + 1) Newton step, and whether it is within the tolerances."""
        gradient = gather_shifted_gradient(self.objective, point, self.shift)
        step = -self.inverse_hessian @ gradient
        # No linear combination of the parameters moves by more than √decrement classical errors.
        decrement = -step @ gradient
        limit = min(_STEP_TOLERANCE**2, _LOGIT_TOLERANCE**2 * self.intercept_curvatures.min())
        is_small = (step**2 <= _STEP_TOLERANCE**2 * np.abs(self.variances)).all()
        return step.reshape(-1, len(self.shift) + 1), is_small and decrement <= limit

    def refine_solution(self, point: Point) -> Point:
        for _ in range(_STEPS_PER_HESSIAN):
            step, is_refined = self.compute_step(point)
            derivative = step.ravel() @ gather_shifted_gradient(self.objective, point, self.shift)
            if is_refined or not (
                result := search_line(self.objective, point, self.scatter_step(step), derivative)
            ):
                break
            point = result[0]
        return point

    def scatter_step(self, step: np.ndarray) -> DistributedValue:
        """Return `step` in the layout of θ: unshifted, and with zeros for the reference class."""
        if self.objective.config.loss.output_count > 1:
            step = np.vstack([np.zeros(step.shape[1]), step])
        return self.objective.scatter_theta(step[:, :-1].T, step[:, -1] - step[:, :-1] @ self.shift)


def gather_shifted_gradient(objective: Objective, point: Point, shift: np.ndarray) -> np.ndarray:
    """Return the flattened gradient for (x − shift, 1) and the classes other than the first."""
    gradient = objective.layout.join_with_intercept(objective.coordinator.gather(point.gradient))
    gradient[:-1] -= np.outer(shift, gradient[-1])
    return gradient.T[int(gradient.shape[1] > 1) :].ravel()


class ActiveSet:
    """The parameters that refinement holds fixed: those at a bound, and an intercept of zero.

    Bounds are supported for two classes. Refinement minimizes an `objective` that lacks them.
    """

    def __init__(self, objective: Objective, options: CoefficientOptions | None) -> None:
        self._objective, self._bounds = objective, get_bounds(options)
        class_count = max(objective.config.loss.output_count, 2)
        self.is_free = np.ones((class_count - 1, objective.layout.column_count + 1), bool)
        self.is_free[:, -1] = objective.config.fit_intercept

    def clip_theta(self, theta: DistributedValue) -> DistributedValue:
        """Return `theta` within the bounds, and fix the coefficients that are at one."""
        if not self._bounds:
            return theta
        coef, intercept = self._objective.gather_theta(theta)
        clipped = np.clip(coef, *self._bounds)
        self.is_free[:, :-1] = (flag_active_bounds(clipped, self._bounds) == 0).T
        shift = self._objective.gather_columns(self._objective.shift)
        return self._objective.scatter_theta(clipped, intercept + shift @ (coef - clipped))

    def release_coefficient(self, point: Point, shift: np.ndarray, diagonal: np.ndarray) -> bool:
        """Free the coefficient that would gain most by leaving its bound. Return False if none.

        `diagonal` is that of the information matrix, in the shape of `is_free`.
        """
        if not self._bounds:
            return False
        lower, upper = self._bounds
        signs = flag_active_bounds(self._objective.gather_theta(point.theta)[0], self._bounds)
        gradient = gather_shifted_gradient(self._objective, point, shift)[:-1]
        scales = np.sqrt(np.where(diagonal > 0, diagonal, np.inf))[0, :-1]
        gains = (signs * (lower < upper))[:, 0] * ~self.is_free[0, :-1] * gradient / scales
        is_released = bool(gains.max() > _STEP_TOLERANCE)
        self.is_free[0, gains.argmax()] |= is_released
        return is_released


def get_bounds(options: CoefficientOptions | None) -> tuple[Any, Any] | None:
    """Return the lower and upper bounds, each of shape (d, K) or infinite; None for no bounds."""
    if not options or (options.lower is None and options.upper is None):
        return None
    return (
        -np.inf if options.lower is None else options.lower,
        np.inf if options.upper is None else options.upper,
    )
