"""The one interface through which progress output, snapshots and scikit-learn observe a fit.

A fit consists of one or more solves, each of which minimizes one objective. Every hook runs in
the caller's process.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the solver loop imports this module
    from dist_logreg.distributed.queued_calls import DistributedValue
    from dist_logreg.optimize.objective import Objective
    from dist_logreg.optimize.problem import Problem, Solution
    from dist_logreg.optimize.solvers.loop import IterationRecord

# Returns the current θ. This can cost work on the workers, so call it only when θ is needed.
type ThetaGetter = Callable[[], DistributedValue]


class Stage(Enum):
    """The purpose of a solve."""

    FIT = auto()  # the final model, with the penalty that the caller set
    PATH = auto()  # cross-validation folds, at one penalty of a search
    REFIT = auto()  # the final model, with the penalty that a search chose
    THRESHOLD = auto()  # a model without one fold, on which a threshold is then chosen


@dataclass(frozen=True)
class SolveTask:
    """One objective to minimize, which `problem` built from `C` and `l1_ratio`."""

    stage: Stage
    problem: Problem
    objective: Objective
    C: float
    l1_ratio: float
    initial_theta: DistributedValue | None  # None lets the solver choose

    def format_penalty(self) -> str:
        return f"C={self.C:.4g}, l1_ratio={self.l1_ratio:g}"


class Callback:
    """The base class of callbacks. Its hooks do nothing.

    If a worker is lost, the fit starts again from its first solve, and the solve that was running
    gets no `on_solve_end`. The iterations since its last snapshot are then reported again.
    """

    def on_solve_begin(self, task: SolveTask) -> None:
        """Called before each solve, even one whose solution is restored from a snapshot."""

    def on_iteration(self, record: IterationRecord, get_theta: ThetaGetter) -> bool:
        """Called after each iteration of the current solve. Return True to end the solve."""
        return False

    def on_solve_end(self, task: SolveTask, solution: Solution) -> None:
        """Called after each solve, whether or not it converged."""


@dataclass(frozen=True)
class CallbackList(Callback):
    """Calls each of `callbacks` in order, except that a request to end the solve skips the rest."""

    callbacks: Sequence[Callback] = ()

    def on_solve_begin(self, task: SolveTask) -> None:
        for callback in self.callbacks:
            callback.on_solve_begin(task)

    def on_iteration(self, record: IterationRecord, get_theta: ThetaGetter) -> bool:
        return any(callback.on_iteration(record, get_theta) for callback in self.callbacks)

    def on_solve_end(self, task: SolveTask, solution: Solution) -> None:
        # Reversed, so that the last callback stores its snapshot before a user's hook can raise.
        for callback in reversed(self.callbacks):
            callback.on_solve_end(task, solution)
