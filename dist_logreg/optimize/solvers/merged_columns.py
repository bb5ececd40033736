"""Under L2, the columns whose only entry is in the same row can be replaced by one column.

Their optimal coefficients are proportional to their values x, so a column with the value ‖x‖ gives
the same logits and the same penalty. More than half of the words of a corpus occur in one document.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import scipy.sparse

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.solvers.interface import Iterate
from dist_logreg.optimize.solvers.restricted_problem import (
    RestrictedProblem,
    SubsetSolver,
    convert_mask_to_indices,
    iterate_on_nonempty_columns,
    may_reduce_columns,
)

# With fewer entries of X for each coefficient, operations on θ take most of an iteration.
_NNZ_PER_COEFFICIENT = 4
_MIN_COEFFICIENTS = 1 << 17
_MAX_KEPT_FRACTION = 0.7
_MAX_MAGNITUDE = 1e15  # of a merged value, and of its inverse; float32 must be able to hold ‖x‖


@dataclass(frozen=True)
class _MergedProblem:
    subset: RestrictedProblem  # has one column of each group, rescaled
    basis: DistributedValue  # for each slice, orthonormal columns that map its merged θ to its θ

    def restrict_theta(self, theta: DistributedValue) -> DistributedValue:
        coordinator, layout = theta.coordinator, self.subset.selected_layout
        merged = coordinator.apply(_multiply_basis, self.basis, theta, True, layout=layout)
        return coordinator.redistribute_value(merged, self.subset.X.layout)

    def expand_theta(self, theta: DistributedValue) -> DistributedValue:
        coordinator, layout = theta.coordinator, self.basis.layout
        theta = coordinator.redistribute_value(theta, self.subset.selected_layout)
        return coordinator.apply(_multiply_basis, self.basis, theta, False, layout=layout)


def iterate_on_merged_columns(
    objective: Objective, theta: DistributedValue, solver: SubsetSolver
) -> Iterator[Iterate]:
    """Run `solver` with those columns merged, or else as `iterate_on_nonempty_columns` does."""
    # Merging costs several passes whatever the number of outputs, which one output rarely repays.
    may_merge = (
        objective.layout.storage.supports_scaling
        and objective.config.loss.output_count > 1
        and may_reduce_columns(objective, _MIN_COEFFICIENTS, _NNZ_PER_COEFFICIENT)
    )
    if not (may_merge and (merged := objective.get_or_compute(_merge_columns))):
        return iterate_on_nonempty_columns(objective, theta, solver)
    iterates = solver(merged.subset.restrict_objective(objective), merged.restrict_theta(theta))
    return (
        Iterate(point, estimate, partial(merged.expand_theta, point.theta))
        for point, estimate, _ in iterates
    )


def _merge_columns(objective: Objective) -> _MergedProblem | None:
    coordinator, layout = objective.coordinator, objective.layout
    bounds = list(pairwise(accumulate(layout.row_counts, initial=0)))
    row_numbers = coordinator.apply(
        _number_rows, coordinator.scatter(PartitionAxis.SAMPLES, bounds, layout)
    )
    columns, scales, basis = coordinator.apply(
        _group_columns,
        objective.magnitudes.counts,
        objective.rmatvec(row_numbers),
        into=(PartitionAxis.FEATURES,) * 3,
    )
    max_columns = _MAX_KEPT_FRACTION * layout.column_count
    if not (subset := RestrictedProblem.from_columns(objective, columns, max_columns)):
        return None
    factors = coordinator.apply(_remove_intercept, subset.restrict_vector(scales))
    X = coordinator.apply(BlockMatrix.mask_columns, subset.X, factors)
    return _MergedProblem(replace(subset, X=X), basis)


def _number_rows(bounds: tuple[int, int]) -> np.ndarray:
    """Return (1, index) for each row. A column's only entry x then has the sums (x, x · index)."""
    indices = np.arange(*bounds, dtype=float)
    return np.column_stack([np.ones_like(indices), indices])


def _group_columns(counts: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return the columns to keep, a factor for each row of θ, and `_MergedProblem.basis`."""
    magnitudes = np.abs(sums[:-1, 0])
    is_single = (counts == 1) & (magnitudes < _MAX_MAGNITUDE) & (magnitudes > 1 / _MAX_MAGNITUDE)
    singles = np.flatnonzero(is_single)
    values = sums[singles, 0]
    _, first_members, groups, _ = np.unique_all(np.rint(sums[singles, 1] / values))
    norms, leaders = np.sqrt(np.bincount(groups, values**2)), singles[first_members]

    is_kept, scales = (counts != 0) & ~is_single, np.ones((len(sums), 1))
    is_kept[leaders], scales[leaders, 0] = True, norms / values[first_members]
    entries, targets = np.ones(len(sums)), np.arange(len(sums))
    entries[singles], targets[singles] = values / norms[groups], leaders[groups]
    basis = scipy.sparse.csr_array((entries, targets, np.arange(len(sums) + 1)), (len(sums),) * 2)
    columns = convert_mask_to_indices(is_kept)
    return columns, scales, basis[:, np.append(columns, len(counts))]


def _remove_intercept(scales: np.ndarray) -> np.ndarray:
    return scales[:-1, 0]


def _multiply_basis(basis: Any, theta: np.ndarray, is_transposed: bool) -> np.ndarray:
    return (basis.T if is_transposed else basis) @ theta
