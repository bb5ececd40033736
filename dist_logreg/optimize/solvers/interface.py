"""The interface that every solver implements."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.penalties.base import PenaltyTerm
from dist_logreg.optimize.preconditioners.preconditioner import ConvergenceEstimate


@dataclass(frozen=True)
class SolverConfig:
    """The options that select and configure a solver."""

    name: str
    learning_rate: float | None = None
    seed: int = 0


class Iterate(NamedTuple):
    """What a solver yields: a point, and its estimate of the distance to the optimum.

    If `point` belongs to a `RestrictedProblem`, `expand_theta` computes its θ on all columns. That
    is deferred because most iterations never need it. Read it through the two methods.
    """

    point: Point
    estimate: ConvergenceEstimate
    expand_theta: Callable[[], DistributedValue] | None = None

    def get_full_theta(self) -> DistributedValue:
        return self.expand_theta() if self.expand_theta else self.point.theta

    def get_full_point(self, objective: Objective) -> Point:
        return objective.evaluate_point(self.expand_theta()) if self.expand_theta else self.point


@dataclass(frozen=True)
class Solver:
    """An entry of the solver registry: an algorithm and its capabilities.

    Attributes
    ----------
    iterate : callable
        `iterate(objective, theta, config, tol)` returns an iterator. It yields the starting point
        and then the point after each step, and ends only if rounding error leaves no step to take.
        The caller decides when to stop; `tol` only lets the solver plan its work.
    penalty_terms : PenaltyTerm
        The kinds of penalty term that it minimizes correctly.
    accepts_learning_rate : bool
        Whether it reads `SolverConfig.learning_rate`.
    requires_full_rows : bool
        Whether it runs only in a row layout.
    copies_data : bool
        Whether it keeps a copy of X in memory, and so cannot run on data that is on disk.
    starts_at_zero : bool
        Whether the default start is θ = 0, instead of the intercept-only model.
    """

    iterate: Callable[[Objective, DistributedValue, SolverConfig, float], Iterator[Iterate]]
    penalty_terms: PenaltyTerm
    accepts_learning_rate: bool = False
    requires_full_rows: bool = False
    copies_data: bool = False
    starts_at_zero: bool = False
