"""The loop that all solvers share: it records their iterations and decides when to stop.

A solver's own estimate of the optimality gap only triggers the checks in `convergence`. A fit is
reported as converged when those checks accept it.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.traffic import Traffic
from dist_logreg.optimize.callbacks import Callback
from dist_logreg.optimize.convergence.certificate import (
    DEFAULT_GAP,
    Certifier,
    Verdict,
    is_bounded_by_penalty,
)
from dist_logreg.optimize.convergence.separation import SeparationDetector
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.preconditioner import ConvergenceEstimate
from dist_logreg.optimize.solvers.exact_newton import iterate_exact_newton
from dist_logreg.optimize.solvers.interface import Iterate

_ROUNDING_DECREMENT = 1e-26  # relative to the objective; a smaller decrement is rounding error
# The smallest relative gap that is certified. Below it, the solver's estimate decides.
_MIN_PROOF_GAP = 1e-10
_SWITCH_INTERVAL = 50  # iterations between checks of whether exact Newton steps would be cheaper
N_ITER_NO_CHANGE = 25  # iterations allowed without a new lowest objective or decrement


class Status(Enum):
    """Why a solve ended. Checkpoints store these values."""

    CONVERGED = "converged"
    OUT_OF_ITERATIONS = "out of iterations"
    STALLED = "stalled"
    SEPARATED = "separated"
    INTERRUPTED = "interrupted"  # by the callback


class NotFiniteError(ArithmeticError):
    """The objective or its gradient is NaN or infinite."""

    def __init__(self, iteration: int) -> None:
        super().__init__(iteration)
        self.iteration = iteration


class IterationRecord(NamedTuple):
    """One row of `history_`. Time and traffic are cumulative, and exclude the set-up."""

    iteration: int
    objective: float
    gradient_norm: float
    seconds: float
    rounds: int
    bytes: int
    coordinator_bytes: int


@dataclass(frozen=True)
class StoppingCriteria:
    """Stop at a relative gap of tol², where the coefficients' error is proportional to tol."""

    tol: float
    max_iter: int
    is_final: bool = True  # False if the result is only a starting point, and needs no checks


@dataclass(frozen=True)
class OptimizeResult:
    """The last iterate of a solve, which is still distributed, and why the solve ended."""

    theta: DistributedValue
    logits: DistributedValue
    status: Status
    history: list[IterationRecord]
    separating_columns: list[int]


def run_iterations(
    objective: Objective,
    iterates: Iterator[Iterate],
    stopping: StoppingCriteria,
    callback: Callback | None = None,
    may_switch: bool = False,
) -> OptimizeResult:
    """Consume `iterates` until `stopping` is satisfied.

    With `may_switch`, exact Newton steps take over if certification fails or the solver is slow.
    """
    loop = _SolverLoop(objective, stopping, callback)
    may_switch = may_switch and stopping.is_final
    status = loop.run_solver(iterates, may_switch)
    if status is Status.STALLED and may_switch and loop.can_benefit_from_newton():
        status = loop.run_solver(loop.start_newton(), may_switch=False)
    return loop.build_result(status)


class _SolverLoop:
    """The state of `run_iterations`, which persists across a switch of solver."""

    def __init__(
        self, objective: Objective, stopping: StoppingCriteria, callback: Callback | None
    ) -> None:
        self._objective, self._stopping, self._callback = objective, stopping, callback
        self._start_time, self._setup_traffic = time.perf_counter(), objective.coordinator.traffic
        self._history: list[IterationRecord] = []
        self._separation = SeparationDetector(objective, stopping.is_final)
        self._certifier = Certifier(objective)
        self._verdict = Verdict.UNKNOWN if stopping.is_final else Verdict.BOUNDED
        self._proof_gap = max(stopping.tol**2, _MIN_PROOF_GAP)
        self._checked_point: Point | None = None

    def run_solver(self, iterates: Iterator[Iterate], may_switch: bool) -> Status:
        coordinator, stall_detector = self._objective.coordinator, StallDetector(N_ITER_NO_CHANGE)
        has_conclusive_step = False
        for step_count, self._iterate in enumerate(iterates):
            point, estimate, _ = self._iterate
            gap = estimate_relative_gap(point, estimate, len(self._history) + bool(step_count))
            if not step_count:  # the starting point
                continue
            if estimate.is_conclusive and not has_conclusive_step:
                # Inexact evaluations so far may have given values below the exact optimum.
                stall_detector, has_conclusive_step = StallDetector(N_ITER_NO_CHANGE), True
            iteration_traffic, is_interrupted = self._record_iteration()
            if estimate.is_conclusive and point.value:
                gap = min(gap, estimate.partial_gap / point.value)
            is_done = self._check_convergence(gap <= self._stopping.tol**2)
            should_switch = may_switch and not is_done and self._should_switch()
            # The traffic of the callback and of the checks counts as set-up.
            self._setup_traffic = coordinator.traffic.subtract_counts(iteration_traffic)
            if is_done or self._separation.columns:
                return Status.CONVERGED
            if is_interrupted:
                return Status.INTERRUPTED
            if len(self._history) >= self._stopping.max_iter:
                return Status.OUT_OF_ITERATIONS
            if should_switch or stall_detector.has_stalled(point.value, estimate.decrement):
                break
        return Status.STALLED

    def can_benefit_from_newton(self) -> bool:
        return (
            self._verdict is not Verdict.BOUNDED
            and not is_bounded_by_penalty(self._iterate, self._proof_gap)
            and self._certifier.can_afford_newton(self._iterate, len(self._history))
        )

    def start_newton(self) -> Iterator[Iterate]:
        budget = self._certifier.get_budget(len(self._history))
        self._certifier = Certifier(self._objective)
        return iterate_exact_newton(self._objective, self._iterate.get_full_theta(), budget)

    def build_result(self, status: Status) -> OptimizeResult:
        """Run the final checks on a solve that ended early, which may change its `status`."""
        point, estimate, _ = self._iterate
        if not self._history:  # no step was possible from the starting point
            self._record_iteration()
        if status is not Status.CONVERGED:
            max_gap = max(self._stopping.tol**2, DEFAULT_GAP * (status is Status.STALLED))
            is_close = estimate_relative_gap(point, estimate, 1) <= max_gap
            may_be_close = is_close or (status is Status.STALLED and estimate.is_conclusive)
            if may_be_close and self._confirm_verdict(max(max_gap, self._proof_gap)):
                status = Status.CONVERGED
            self._separation.run_detection(self._iterate, pass_budget=len(self._history))
        status = Status.SEPARATED if self._separation.columns else status
        theta = self._iterate.get_full_theta()
        return OptimizeResult(theta, point.logits, status, self._history, self._separation.columns)

    def _record_iteration(self) -> tuple[Traffic, bool]:
        """Return the traffic of all iterations so far, and whether the callback ends the solve."""
        traffic = self._objective.coordinator.traffic.subtract_counts(self._setup_traffic)
        record = IterationRecord(
            iteration=len(self._history) + 1,
            objective=self._objective.scale * self._iterate.point.value,
            gradient_norm=self._objective.scale * self._iterate.estimate.gradient_norm,
            seconds=time.perf_counter() - self._start_time,
            rounds=traffic.rounds,
            bytes=traffic.bytes,
            coordinator_bytes=traffic.coordinator_bytes,
        )
        self._history.append(record)
        callback, get_theta = self._callback, self._iterate.get_full_theta
        return traffic, bool(callback and callback.on_iteration(record, get_theta))

    def _check_convergence(self, is_close: bool) -> bool:
        """Return whether to stop. `is_close` says that the solver's estimate is within tol²."""
        (point, estimate, _), separation = self._iterate, self._separation
        if separation.detect_perfect_fit(self._iterate):
            return True
        is_check_due = is_close or separation.is_due(point, estimate.decrement)
        if is_check_due and self._verdict is not Verdict.BOUNDED:
            self._verdict = self._certifier.check_gap(
                self._iterate, len(self._history), self._proof_gap
            )
            self._checked_point = point
            if self._certifier.is_dual_interior:
                separation.accept_interior_proof(point)
        if self._stopping.is_final:  # if tol² is below the certified gap, the estimate must agree
            is_close = self._verdict is Verdict.BOUNDED and (
                is_close or self._proof_gap <= self._stopping.tol**2
            )
        # An outlier's logit drifts like a separated row's, but in that case the gap is not small.
        if self._verdict is Verdict.REFUTED:
            return False
        is_done = separation.check_step(self._iterate, is_close) and is_close
        return is_done and (bool(separation.columns) or self._confirm_verdict(self._proof_gap))

    def _confirm_verdict(self, max_gap: float) -> bool:
        """Return whether the last iterate is within `max_gap`.

        An earlier proof still holds only with a penalty. Without one, later steps may have drifted
        along a flat direction, to coefficients so large that rounding them loses the optimum.
        """
        penalty = self._objective.config.penalty
        is_current = self._checked_point is self._iterate.point or penalty.is_coercive
        if self._stopping.is_final and not (self._verdict is Verdict.BOUNDED and is_current):
            self._verdict = self._certifier.check_last_iterate(
                self._iterate, len(self._history), max_gap
            )
            self._checked_point = self._iterate.point
        return self._verdict is Verdict.BOUNDED

    def _should_switch(self) -> bool:
        iteration = len(self._history)
        return self._verdict is Verdict.REFUTED or (
            iteration % _SWITCH_INTERVAL == 0
            and self.can_benefit_from_newton()
            and self._certifier.is_newton_cheaper(self._iterate, iteration)
        )


def estimate_relative_gap(point: Point, estimate: ConvergenceEstimate, iteration: int) -> float:
    """Estimate (objective − optimum) / optimum, or raise `NotFiniteError(iteration)`."""
    if not math.isfinite(point.value + estimate.gradient_norm + estimate.decrement):
        raise NotFiniteError(iteration)
    if not estimate.is_conclusive:
        return math.inf
    if estimate.decrement <= _ROUNDING_DECREMENT * point.value:
        return 0.0
    gap = estimate.optimality_gap
    return gap / (point.value - gap) if gap < point.value else math.inf


@dataclass
class StallDetector:
    """Counts consecutive iterations that improve neither the objective nor the decrement."""

    n_iter_no_change: int
    _best_value: float = math.inf
    _best_decrement: float = math.inf
    _no_change_count: int = 0

    def has_stalled(self, value: float, decrement: float) -> bool:
        """Record one iteration, and return whether the count has reached `n_iter_no_change`."""
        has_improved = value < self._best_value or decrement < self._best_decrement
        self._no_change_count = 0 if has_improved else self._no_change_count + 1
        self._best_value = min(self._best_value, value)
        self._best_decrement = min(self._best_decrement, decrement)
        return self._no_change_count >= self.n_iter_no_change
