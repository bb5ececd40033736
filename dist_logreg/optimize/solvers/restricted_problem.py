"""The objective on a subset of the columns, with all other coefficients fixed at zero."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dist_logreg.distributed.layout import Layout
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.objective import Objective, ObjectiveConfig, Point
from dist_logreg.optimize.penalties.base import PenaltyTerm
from dist_logreg.optimize.penalties.columnwise import ColumnwisePenalty
from dist_logreg.optimize.solvers.interface import Iterate

# Runs a solver on an objective, which may be restricted, from a starting θ.
type SubsetSolver = Callable[[Objective, DistributedValue], Iterator[Iterate]]

# L-BFGS stores as many bytes for one coefficient as X does for this many entries. With fewer
# entries per coefficient, dropping the empty columns saves more than copying X costs.
_NNZ_PER_COEFFICIENT = 16
_MIN_COEFFICIENTS = 1 << 15
# A column is a candidate once its gradient reaches this fraction of the L1 threshold.
_CANDIDATE_THRESHOLD = 0.75
# A gradient that was large is likely to change by more than that margin, as a frequent column's is.
_PREVIOUS_GRADIENT_WEIGHT = 0.1


@dataclass(frozen=True)
class RestrictedProblem:
    """A copy of some columns of X, and the mapping of vectors to and from them."""

    columns: DistributedValue  # sorted indices within each slice of the full θ, at least one each
    selected_layout: Layout  # in which each column stays in the slice that selected it
    X: DistributedValue  # its layout is that of the restricted vectors

    @staticmethod
    def from_columns(
        objective: Objective, columns: DistributedValue, max_columns: float, rebalance: bool = True
    ) -> "RestrictedProblem | None":
        """Copy `columns` of X, or return None if there are more than `max_columns`.

        With `rebalance`, the restricted θ is sliced anew. Only θ can then be restricted, and not a
        gradient, whose row for the intercept has another meaning.
        """
        coordinator = objective.coordinator
        if sum(column_counts := coordinator.gather(coordinator.apply(len, columns))) > max_columns:
            return None
        indices = coordinator.convert_to_block_indices(columns)
        X = coordinator.apply(BlockMatrix.select_columns, objective.X, indices)
        nnz = coordinator.reduce_sum(getattr, X, "nnz").get()
        X.layout = layout = objective.layout.with_column_counts(column_counts, nnz)
        if rebalance:
            X.layout = layout.balance_columns(objective.config.loss.output_count)
        return RestrictedProblem(columns, layout, X)

    def restrict_objective(self, objective: Objective) -> Objective:
        restricted = replace(objective.with_data(self.X, objective.targets), known_shift=None)
        if not isinstance(objective.config.penalty, ColumnwisePenalty):
            return restricted
        slices = objective.layout.split_columns(np.arange(objective.layout.column_count))
        indices = list(map(np.take, slices, objective.coordinator.gather(self.columns)))
        return replace(restricted, config=restricted.config.select_columns(np.concatenate(indices)))

    def restrict_point(self, objective: Objective, point: Point) -> tuple[Objective, Point]:
        """Return the restricted `objective` and `point`, whose θ is zero on the other columns."""
        restricted, theta = self.restrict_objective(objective), self.restrict_vector(point.theta)
        if self.X.layout.column_ranges != self.selected_layout.column_ranges:
            return restricted, restricted.evaluate_point(theta, point.logits)
        gradient = self.restrict_vector(point.gradient)
        return restricted, replace(point, theta=theta, gradient=gradient)

    def restrict_vector(self, theta: DistributedValue) -> DistributedValue:
        coordinator, layout = theta.coordinator, self.selected_layout
        restricted = coordinator.apply(_restrict_slice, theta, self.columns, layout=layout)
        return coordinator.redistribute_value(restricted, self.X.layout)

    def expand_vector(self, theta: DistributedValue) -> DistributedValue:
        coordinator, layout = theta.coordinator, self.columns.layout
        theta = coordinator.redistribute_value(theta, self.selected_layout)
        full_counts = coordinator.scatter(PartitionAxis.FEATURES, layout.column_counts, layout)
        return coordinator.apply(_expand_slice, theta, self.columns, full_counts, layout=layout)


def may_reduce_columns(
    objective: Objective, min_coefficients: int, nnz_per_coefficient: int
) -> bool:
    """Return whether a copy of X with fewer columns keeps the optimum, and θ is long enough."""
    layout, config = objective.layout, objective.config
    coefficient_count = layout.column_count * config.loss.output_count
    return (
        config.penalty.terms is PenaltyTerm.L2
        and not layout.is_on_disk
        and coefficient_count >= max(min_coefficients, layout.nnz / nnz_per_coefficient)
        and not objective.get_one_hot_sets()
    )


def iterate_on_nonempty_columns(
    objective: Objective, theta: DistributedValue, solver: SubsetSolver
) -> Iterator[Iterate]:
    """Run `solver` without the empty columns, if at least half of the columns are empty.

    That is common with hashed features. Under L2, an empty column's optimal coefficient is zero.
    """
    may_restrict = objective.layout.storage.has_rare_columns and may_reduce_columns(
        objective, _MIN_COEFFICIENTS, _NNZ_PER_COEFFICIENT
    )
    if not (may_restrict and (restricted := objective.get_or_compute(_drop_empty_columns))):
        return solver(objective, theta)
    iterates = solver(restricted.restrict_objective(objective), restricted.restrict_vector(theta))
    return (
        Iterate(point, estimate, partial(restricted.expand_vector, point.theta))
        for point, estimate, _ in iterates
    )


def supports_working_set(objective: Objective) -> bool:
    """Return whether a subset of the columns can be chosen by the L1 term, and copied."""
    terms = objective.config.penalty.terms
    is_elastic_net = PenaltyTerm.L1 in terms and not terms & (
        PenaltyTerm.QUADRATIC | PenaltyTerm.PRIOR
    )
    return is_elastic_net and not objective.layout.is_on_disk


def choose_columns(
    gradient: np.ndarray,
    theta: np.ndarray,
    required_columns: np.ndarray | None,
    min_size: int,
    config: ObjectiveConfig,
    previous_gradient: np.ndarray | None = None,
) -> np.ndarray:
    """Return one slice's nonzero columns, `required_columns`, and the best candidates.

    There are at most as many candidates as nonzero columns, or `min_size` over all slices.
    """
    scores = priorities = _compute_row_maxima(config.penalty.scale_gradient(gradient))
    is_chosen = _compute_row_maxima(theta[:-1] != 0)
    limit = max(min_size // config.slice_count, int(np.count_nonzero(is_chosen)), 1)
    if required_columns is not None:
        is_chosen[required_columns] = True
    if previous_gradient is not None:
        priorities = _compute_row_maxima(config.penalty.scale_gradient(previous_gradient))
        priorities *= _PREVIOUS_GRADIENT_WEIGHT
        priorities += scores
    candidates = np.flatnonzero(priorities > _CANDIDATE_THRESHOLD * config.penalty.l1)
    candidates = candidates[~is_chosen[candidates]]
    if len(candidates) > limit:
        candidates = candidates[np.argpartition(scores[candidates], -limit)[-limit:]]
    is_chosen[candidates] = True
    is_chosen[scores.argmax()] = True  # a block cannot be empty
    return np.flatnonzero(is_chosen)


def count_violations(gradient: np.ndarray, columns: np.ndarray, config: ObjectiveConfig) -> int:
    """Count the entries outside `columns` that violate |gradient| ≤ l1, the condition for zero."""
    is_violated = config.penalty.scale_gradient(gradient) > config.penalty.l1
    is_violated[columns] = False
    return int(np.count_nonzero(is_violated))


def _compute_row_maxima(magnitudes: np.ndarray) -> np.ndarray:
    """Return each column's largest value over the outputs."""
    return magnitudes[:, 0] if magnitudes.shape[1] == 1 else magnitudes.max(axis=1)


def _drop_empty_columns(objective: Objective) -> RestrictedProblem | None:
    coordinator, axis = objective.coordinator, PartitionAxis.FEATURES
    mask = coordinator.apply(
        BlockMatrix.find_nonempty_columns, objective.X, into=axis, combine=np.logical_or
    )
    columns = coordinator.apply(convert_mask_to_indices, mask)
    return RestrictedProblem.from_columns(objective, columns, objective.layout.column_count / 2)


def convert_mask_to_indices(mask: np.ndarray) -> np.ndarray:
    return np.flatnonzero(mask) if mask.any() else np.zeros(1, np.intp)  # a block cannot be empty


def _restrict_slice(theta: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return theta[np.append(columns, -1)]


def _expand_slice(theta: np.ndarray, columns: np.ndarray, column_count: int) -> np.ndarray:
    full_theta = np.zeros((column_count + 1, theta.shape[1]))
    full_theta[np.append(columns, -1)] = theta
    return full_theta
