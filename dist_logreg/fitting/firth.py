"""Firth's penalized likelihood for two classes: minimize Σ weight · loss − ½ log det I(θ).

I = Σ weight · h(1 − h) · uuᵀ is the Fisher information, for u = (x − shift, 1). It vanishes where θ
diverges, so the optimum is finite even under separation. The exact Hessian of the penalty would
cost d times as much as I. The steps therefore use I, corrected by the secants of the penalty's
gradient, which matter only where there are few rows for each coefficient.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from scipy.linalg import lapack

from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation.covariance import GeneralizedInverse, compute_information_matrix
from dist_logreg.evaluation.inference import MAX_PARAMETERS
from dist_logreg.evaluation.refinement import gather_shifted_gradient
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize import link
from dist_logreg.optimize.callbacks import Callback
from dist_logreg.optimize.convergence.rounded_columns import find_rounded_columns
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.row_sums import reduce_rows
from dist_logreg.optimize.problem import Problem
from dist_logreg.optimize.solvers.initialization import build_null_theta
from dist_logreg.optimize.solvers.loop import (
    IterationRecord,
    NotFiniteError,
    OptimizeResult,
    StallDetector,
    Status,
    StoppingCriteria,
)

FIRTH_SOLVER = "firth"

# At convergence, a step is below this many standard errors, and changes a typical logit by less.
_STEP_TOLERANCE, _LOGIT_TOLERANCE = 1e-4, 1e-6
_STALLED_TOLERANCE = 1e-2  # in standard errors; it applies if rounding error prevents a step
_SUFFICIENT_DECREASE, _ROUNDING_TOLERANCE = 1e-4, 1e-7
_MAX_HALVINGS, _SECANT_COUNT = 40, 8
_MIN_CURVATURE = 0.05  # along a secant, relative to that of I. The objective is not convex
_CHUNK_SIZE = 1 << 18


def validate_firth(problem: Problem) -> None:
    if (class_count := len(problem.classes)) > 2:
        raise ValueError(f"`firth=True` needs two classes, but there are {class_count}")
    if (count := problem.coordinator.layout.column_count + 1) > MAX_PARAMETERS:
        raise ValueError(
            f"`firth=True` would invert a matrix of {count:,} coefficients; the limit is "
            f"{MAX_PARAMETERS:,}. Use fewer columns or levels, or a finite `C` instead"
        )


@dataclass(frozen=True)
class _FirthPoint:
    """The penalized objective at `point`. Vectors and matrices cover the free parameters."""

    point: Point
    value: float
    gradient: np.ndarray
    penalty_gradient: np.ndarray
    information: np.ndarray
    root: np.ndarray  # root · rootᵀ is the inverse of `information`
    curvature_sum: float  # Σ weight · h(1 − h)

    @property
    def decrement(self) -> float:
        return float(np.sum((self.gradient @ self.root) ** 2))


class _FirthObjective:
    """Adds the penalty to `objective`. Collinear columns keep their initial coefficients."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._shift = objective, objective.gather_columns(objective.shift)
        zero_logits = objective.matvec(objective.build_constant_theta())
        information = compute_information_matrix(objective, zero_logits, self._shift)
        if not np.isfinite(information).all():
            raise NotFiniteError(0)
        is_free = np.append(np.ones(len(self._shift), bool), objective.config.fit_intercept)
        if rounded := find_rounded_columns(objective):
            is_free[rounded.indices] = False
        inverse = GeneralizedInverse.from_information(information, is_free[None])
        self._free_indices = np.flatnonzero(inverse.matrix.diagonal())

    def evaluate_point(self, theta: DistributedValue) -> _FirthPoint | None:
        """Return None where the information is singular, so that the objective is infinite."""
        objective, shift, free = self._objective, self._shift, self._free_indices
        point = objective.evaluate_point(theta)
        full_information = compute_information_matrix(objective, point.logits, shift)
        information = full_information[np.ix_(free, free)]
        upper, error_code = lapack.dpotrf(information)
        if error_code or not math.isfinite(point.value + upper.sum()):
            return None
        root = np.zeros((len(shift) + 1, len(free)))
        root[free] = lapack.dtrtri(upper)[0] if len(free) else 0
        factors = objective.coordinator.apply(_compute_row_factors, point.logits, objective.targets)
        penalty_gradient = reduce_rows(objective, _sum_penalty_gradient, factors, root, shift)[free]
        return _FirthPoint(
            point,
            float(point.value - np.log(upper.diagonal()).sum()),
            gather_shifted_gradient(objective, point, shift)[free] + penalty_gradient,
            penalty_gradient,
            information,
            root[free],
            full_information[-1, -1],
        )

    def search_line(
        self, start: _FirthPoint, step: np.ndarray
    ) -> tuple[_FirthPoint, np.ndarray] | None:
        """Halve `step` until the objective decreases. Return the new point and the step taken."""
        objective, full_step = self._objective, np.zeros((len(self._shift) + 1, 1))
        noise = _ROUNDING_TOLERANCE * (1 + start.point.value)
        for _ in range(_MAX_HALVINGS):
            full_step[self._free_indices, 0] = step
            change = objective.scatter_shifted(full_step, self._shift)
            trial = self.evaluate_point(
                objective.coordinator.apply(np.add, start.point.theta, change)
            )
            derivative = start.gradient @ step
            if trial and -derivative < noise:  # the values cannot resolve so small a decrease
                if trial.value < start.value + noise and trial.gradient @ step < -derivative * 0.9:
                    return trial, step
            elif trial and trial.value <= start.value + _SUFFICIENT_DECREASE * derivative:
                return trial, step
            step = step / 2
        return None


def minimize_firth(
    objective: Objective,
    stopping: StoppingCriteria,
    theta: DistributedValue | None,
    callback: Callback,
) -> OptimizeResult:
    """Minimize the unpenalized `objective` plus Firth's penalty, from `theta` if it is not None."""
    coordinator, firth = objective.coordinator, _FirthObjective(objective)
    current = theta and firth.evaluate_point(theta)
    if not (current := current or firth.evaluate_point(build_null_theta(objective))):
        raise NotFiniteError(0)
    start_time, setup_traffic = time.perf_counter(), coordinator.traffic
    history, status = list[IterationRecord](), Status.OUT_OF_ITERATIONS
    steps = _iterate_steps(firth, current)
    for current, is_stalled in islice(steps, stopping.max_iter):
        traffic, gradient_norm = (
            coordinator.traffic.subtract_counts(setup_traffic),
            math.hypot(*current.gradient),
        )
        counts = traffic.rounds, traffic.bytes, traffic.coordinator_bytes
        seconds = time.perf_counter() - start_time
        history.append(
            IterationRecord(len(history) + 1, current.value, gradient_norm, seconds, *counts)
        )
        is_interrupted = callback.on_iteration(
            history[-1], partial(getattr, current.point, "theta")
        )
        limit = min(_STEP_TOLERANCE**2, _LOGIT_TOLERANCE**2 * current.curvature_sum)
        if current.decrement <= (_STALLED_TOLERANCE**2 if is_stalled else limit):
            status = Status.CONVERGED
            break
        if is_interrupted or is_stalled:
            status = Status.INTERRUPTED if is_interrupted else Status.STALLED
            break
    return OptimizeResult(current.point.theta, current.point.logits, status, history, [])


def _iterate_steps(
    firth: _FirthObjective, current: _FirthPoint
) -> Iterator[tuple[_FirthPoint, bool]]:
    """Yield the point after each step, and whether progress has ended."""
    secants = deque[tuple[np.ndarray, np.ndarray]](maxlen=_SECANT_COUNT)
    stall_detector = StallDetector(_SECANT_COUNT)
    while accepted := firth.search_line(current, _compute_step(current, secants)):
        trial, step = accepted
        secants.append((step, trial.penalty_gradient - current.penalty_gradient))
        current = trial
        yield current, stall_detector.has_stalled(current.value, current.decrement)
    yield current, True


def _compute_step(
    current: _FirthPoint, secants: deque[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """L-BFGS's two loops, from I⁻¹. A secant's change of the loss's gradient uses the current I."""
    vector, updates = -current.gradient, []
    for step, penalty_change in reversed(secants):
        loss_change = current.information @ step
        change = loss_change + penalty_change
        if (curvature := step @ change) > _MIN_CURVATURE * (step @ loss_change):
            factor = step @ vector / curvature
            vector = vector - factor * change
            updates.append((step, change / curvature, factor))
    vector = current.root @ (vector @ current.root)
    for step, scaled_change, factor in reversed(updates):
        vector += (factor - scaled_change @ vector) * step
    return vector


def _compute_row_factors(logits: np.ndarray, targets: Targets) -> tuple[np.ndarray]:
    """Return weight · h(1 − h)(h − ½), which is −½ the derivative of a row's curvature."""
    complements, h = link.compute_probabilities(logits, one_vs_rest=False).T
    return (targets.weights * h * complements * (h - 0.5),)


def _sum_penalty_gradient(
    block: BlockMatrix, row_arrays: tuple[np.ndarray], root: np.ndarray, shift: np.ndarray
) -> np.ndarray:
    """Return Σ factor · uᵀI⁻¹u · u."""
    constant, length = root[-1] - shift @ root[:-1], max(256, _CHUNK_SIZE // len(root))

    def compute_norms(start: int) -> np.ndarray:
        rows = block.take_rows(np.arange(start, min(start + length, block.row_count)))
        whitened = rows @ root[:-1] + constant
        return np.einsum("ij,ij->i", whitened, whitened)

    norms = np.concatenate(parallel_map(compute_norms, range(0, block.row_count, length)))
    sums = block.rmatvec((row_arrays[0] * norms)[:, None])[:, 0]
    return sums - np.append(shift, 0) * sums[-1]
