"""Partitioned data with encoded labels, from which the objective for any penalty is built."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from dist_logreg.distributed.coordinator import Coordinator
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.cache import DataCache
from dist_logreg.optimize.coefficient_options import CoefficientOptions
from dist_logreg.optimize.losses import LogisticLoss, Loss
from dist_logreg.optimize.objective import Objective, ObjectiveConfig
from dist_logreg.optimize.one_hot import OneHotSets
from dist_logreg.optimize.penalties.base import Penalty, PenaltyTerm
from dist_logreg.optimize.penalties.columnwise import ColumnwisePenalty, apply_coefficient_options
from dist_logreg.optimize.penalties.registry import DEFAULT_PENALTY, build_penalty
from dist_logreg.optimize.solvers.loop import IterationRecord, OptimizeResult


@dataclass(frozen=True)
class Problem:
    """Everything that defines an objective except the strength of its penalty.

    Attributes
    ----------
    sample_arrays : DistributedValue
        The labels, weights and offsets as the caller gave them.
    targets : DistributedValue
        The same arrays, encoded for the loss.
    penalty_name : str
        A key of `PENALTIES`.
    one_hot_sets : OneHotSets or None
        Set if the caller knows them. Otherwise they are detected when first needed.
    sampling_bias : ndarray of shape (K,) or float
        The shift of the logits that resampling causes, from the log of each class's sampling rate.
    scaling : tuple of two ndarrays, or None
        See `Objective`.
    shift : DistributedValue or None
        `Objective.shift`, if it was computed in an earlier round.
    has_proportions : bool or None
        For an estimator with trials, whether the caller's y held proportions and not counts.
    """

    coordinator: Coordinator
    X: DistributedValue
    sample_arrays: DistributedValue
    targets: DistributedValue
    classes: np.ndarray
    class_weight_sums: np.ndarray
    loss: Loss
    fit_intercept: bool
    penalty_name: str = DEFAULT_PENALTY
    cache: DataCache = field(default_factory=DataCache)
    one_hot_sets: OneHotSets | None = None
    sampling_bias: np.ndarray | float = 0.0
    scaling: tuple[np.ndarray, np.ndarray] | None = None
    shift: DistributedValue | None = None
    coefficient_options: CoefficientOptions | None = None
    has_proportions: bool | None = None

    @property
    def is_one_vs_rest(self) -> bool:
        return isinstance(self.loss, LogisticLoss) and len(self.classes) > 2

    def build_objective(self, C: float, l1_ratio: float) -> Objective:
        """Return Σ weight · loss + penalty / C.

        Dividing the penalty, instead of multiplying the loss, keeps the sums over the data valid
        along a path of penalties.
        """
        layout, base = self.coordinator.layout, build_penalty(self.penalty_name, C, l1_ratio)
        penalty = apply_coefficient_options(base, self.coefficient_options, layout.column_count)
        return Objective(
            self.coordinator,
            layout,
            self.X,
            self.targets,
            ObjectiveConfig(self.loss, penalty, self.fit_intercept, len(layout.column_ranges)),
            self.class_weight_sums,
            scale=float(C) if base else 1.0,
            cache=self.cache,
            get_one_hot_sets=self._bind_one_hot_sets(penalty),
            scaling=self.scaling,
            known_shift=self.shift,
        )

    def _bind_one_hot_sets(self, penalty: Penalty) -> Callable[[], OneHotSets | None]:
        """Return the function that finds the sets whose optimal coefficients sum to zero."""
        excluded_terms = PenaltyTerm.L1 | PenaltyTerm.QUADRATIC | PenaltyTerm.PRIOR
        is_ridge = PenaltyTerm.L2 in penalty.terms and not penalty.terms & excluded_terms
        if not (is_ridge and self.fit_intercept):
            return lambda: None
        if isinstance(penalty, ColumnwisePenalty):
            return cache(
                lambda: (sets := self._get_one_hot_sets()) and sets.select_sets(penalty.is_uniform)
            )
        return self._get_one_hot_sets

    def _get_one_hot_sets(self) -> OneHotSets | None:
        return self.one_hot_sets or self.cache.get_or_compute(_detect_one_hot_sets, self, self.X)


def _detect_one_hot_sets(problem: Problem) -> OneHotSets | None:
    return OneHotSets.detect_in_matrix(problem.X, problem.targets)


@dataclass(frozen=True)
class Solution:
    """The result of one solve, with θ gathered in the caller's process."""

    solver: str  # the solver that ran; "auto" only with max_iter=0
    result: OptimizeResult
    coef: np.ndarray  # (d, K)
    intercept: np.ndarray  # (K,), which includes `Problem.sampling_bias`
    restored_history: list[IterationRecord]  # the leading iterations, from earlier attempts


def require_two_classes(classes: np.ndarray, weight_sums: np.ndarray, subject: str) -> None:
    """Raise `ValueError` unless two classes have weight. `subject` reads like "y holds"."""
    present = classes[weight_sums > 0].tolist()
    if not present:
        raise ValueError(f"{subject} no class: every weight is zero, so there is nothing to fit")
    if len(present) == 1:
        raise ValueError(f"a fit needs two classes, but {subject} only one class: {present[0]!r}")
