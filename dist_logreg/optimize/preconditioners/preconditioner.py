"""The interface of all preconditioners, and the convergence estimate that they provide."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.preconditioners.config import PreconditionerConfig, Structure

# The quadratic model estimates the optimality gap as gᵀM⁻¹g / 2. That estimate is multiplied by
# one of these factors, according to the largest error in M.
SAFETY_FACTOR_SAMPLING = 10.0  # M is summed over a sample of the rows
_SAFETY_FACTOR_CLASS_COUPLING = 50.0  # M omits the terms between classes
_SAFETY_FACTOR_ROUNDING = 1e4  # some columns are collinear to float64 precision
SAFETY_FACTOR_COLUMN_COUPLING = 1e12  # M omits terms between columns


@dataclass(frozen=True)
class ConvergenceEstimate:
    """Measures of the distance from a point to the optimum.

    Attributes
    ----------
    decrement : float
        gᵀM⁻¹g, for the gradient g and the preconditioner M.
    gap_bound : float
        An upper bound on the optimality gap that follows from the penalty. Infinite without one.
    gradient_norm : float
        The norm of the gradient or, under L1, of the smallest subgradient.
    is_resolved : bool
        False if some columns are too nearly collinear for the precision of M.
    safety_factor : float
        The multiplier on `decrement` that allows for the errors in M.
    solver_decrement : float
        The decrement under the solver's own model, which may include flatter directions than M.
    uncovered_fraction : float
        The fraction of the non-zero or changing coefficients that are outside M's active set.
    partial_gap : float
        If only some columns have a penalty: its bound for those, plus an estimate for the others.
    is_conclusive : bool
        False while the columns outside a working set are unchecked, or if the gradient was
        exchanged in float32. Such an estimate cannot end a fit.
    """

    decrement: float
    gap_bound: float
    gradient_norm: float
    is_resolved: bool
    safety_factor: float
    solver_decrement: float = 0.0
    uncovered_fraction: float = 0.0
    partial_gap: float = math.inf
    is_conclusive: bool = True

    @property
    def optimality_gap(self) -> float:
        """A conservative estimate of how much the objective can still decrease."""
        by_matrix = min(self.safety_factor, SAFETY_FACTOR_COLUMN_COUPLING) * self.decrement
        by_solver = min(self.safety_factor, _SAFETY_FACTOR_CLASS_COUPLING) * self.solver_decrement
        return min(self.gap_bound, max(by_matrix, by_solver) / 2)


@dataclass(frozen=True)
class Preconditioner(ABC):
    """An approximate Hessian M of `objective`, distributed like θ.

    `solve` only queues work and `estimate_convergence` runs a round, so calls that a solver queues
    between the two share that round.
    """

    objective: Objective
    config: PreconditionerConfig

    @abstractmethod
    def solve(self, point: Point) -> tuple[DistributedValue, DistributedValue]:
        """Return the preconditioned gradient or step at `point`, and its convergence sums."""

    @abstractmethod
    def estimate_convergence(self, sums: DistributedValue, point: Point) -> ConvergenceEstimate:
        """Evaluate the `sums` that `solve` returned for `point`."""

    def _get_safety_factor(self, is_resolved: bool = True) -> float:
        config, objective = self.config, self.objective
        if config.structure is Structure.DIAGONAL or not objective.layout.has_whole_theta:
            return SAFETY_FACTOR_COLUMN_COUPLING
        if not is_resolved:
            return (
                SAFETY_FACTOR_COLUMN_COUPLING
                if config.single_precision
                else _SAFETY_FACTOR_ROUNDING
            )
        if config.structure is Structure.PER_CLASS and objective.config.loss.couples_classes:
            return _SAFETY_FACTOR_CLASS_COUPLING
        return SAFETY_FACTOR_SAMPLING
