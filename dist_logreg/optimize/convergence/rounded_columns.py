"""Detection of columns that are linear combinations of others, apart from rounding to float32.

Without a penalty the optimum would fit that rounding error, with huge coefficients that cancel.
Fixing such a column's coefficient at zero gives the fit that the same data has in float64.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.convergence.quadratic import Hessian
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.preconditioners.config import OperationCosts, configure_sampled
from dist_logreg.optimize.preconditioners.row_sums import sample_rows, sum_outer_products

_MAX_COLUMNS, _PROBED_ROWS, _COLUMNS_PER_BATCH = 4000, 64, 8
_NNZ_PER_BATCH = 1 << 20
# Bounds on the residual of a combination. The first two are relative to the magnitudes of its
# terms: float64 rounding, which the solvers handle, and float32 rounding, which must hold in every
# row. The third is relative to the column's standard deviation, so that a column with a small
# variance is not taken for a constant.
_MIN_ERROR, _MAX_ERROR, _MAX_UNEXPLAINED = 1e-12, 2.0**-22, 0.01


@dataclass(frozen=True)
class RoundedColumns:
    """The redundant columns, and how each is computed from the others."""

    indices: np.ndarray
    # (d + 1, len(indices)): the coefficients on (x − shift, 1) that give each of these columns.
    combinations: np.ndarray

    def exclude_from(
        self, objective: Objective, theta: DistributedValue | None
    ) -> tuple[Objective, DistributedValue | None]:
        """Return the objective on a copy of X, and `theta`, with these columns set to zero."""
        coordinator, column_count = objective.coordinator, objective.layout.column_count
        mask = objective.scatter_columns(~np.isin(np.arange(column_count), self.indices))
        X = coordinator.apply(BlockMatrix.mask_columns, objective.X, mask)
        masked_theta = theta and coordinator.apply(_mask_coefficients, theta, mask)
        return replace(objective, X=X, warm_start_cache=None, known_shift=None), masked_theta

    def restore_collinearity(self, matrix: np.ndarray) -> np.ndarray:
        """Return the information `matrix` as it would be if the combinations were exact."""
        size = len(self.combinations)
        transform = np.eye(size)
        transform[:, self.indices] = self.combinations
        full_transform = np.kron(np.eye(len(matrix) // size), transform)
        return full_transform.T @ matrix @ full_transform


def find_rounded_columns(objective: Objective) -> RoundedColumns | None:
    """Search the rows with a positive weight. The result is cached for these targets."""
    return objective.cache.get_or_compute(
        _search_columns, objective, objective.X, objective.targets
    )


def _search_columns(objective: Objective) -> RoundedColumns | None:
    """Candidates come from a sample of the rows, and are checked on all of them."""
    coordinator, column_count = objective.coordinator, objective.layout.column_count
    if not 1 < column_count <= _MAX_COLUMNS or objective.layout.is_on_disk:
        return None
    centers, scales = objective.scaling or (np.zeros(column_count), np.ones(column_count))
    scaling = objective.scatter_columns(np.column_stack([centers, scales]))
    counts = coordinator.apply(
        _count_single_precision, objective.X, scaling, into=PartitionAxis.FEATURES
    )
    value_counts, single_counts = objective.gather_columns(counts).T
    # A majority suffices, because imputed values are float64.
    if not (is_single := 2 * single_counts > value_counts).any():
        return None

    sample_config = configure_sampled(
        OperationCosts.from_objective(objective), single_precision=False
    )
    row_mask = coordinator.apply(_get_row_mask, objective.targets)
    sample, _ = sample_rows(objective, row_mask, sample_config.row_fraction)
    shift = objective.gather_columns(objective.shift)
    gram = sum_outer_products(
        sample, coordinator.apply(_get_unit_weights, sample.targets), shift, [0]
    )
    gram /= gram[-1, -1]
    means, squares = gram[-1, :-1], gram.diagonal()[:-1]
    if not np.isfinite(gram).all():
        return None
    center = means * objective.config.fit_intercept
    covariance = gram[:-1, :-1] - np.outer(center, center)
    variances = np.maximum(squares - means**2, 0)
    magnitudes = np.sqrt(variances + (means + shift + centers / scales) ** 2)

    hessian = Hessian(covariance, False, np.where(magnitudes > 0, magnitudes, 1))
    upper, order = hessian.compute_factor(np.arange(column_count))
    basic, candidates = np.split(order, [len(upper)])
    if not len(candidates):
        return None
    combinations = np.zeros((column_count + 1, len(candidates)))
    combinations[basic] = solve_triangular(*np.hsplit(upper, [len(upper)]))
    combinations[:-1] *= hessian.scale[candidates] / hessian.scale[:, None]
    combinations[-1] = center[candidates] - center @ combinations[:-1]
    differences = combinations.copy()
    differences[candidates, np.arange(len(candidates))] = -1
    # Typical values bound the error of the fitted combination. Unlike means, they ignore outliers.
    typical = objective.gather_columns(objective.magnitudes.typical)
    floors = typical + np.abs(centers / scales)
    weights = np.abs(differences[:-1])
    rounded_weights = _MAX_ERROR * weights * is_single[:, None]
    bounds = np.vstack([rounded_weights, floors @ rounded_weights])
    residuals, excess_counts = _measure_residuals(objective, differences, shift, bounds)
    is_rounded = (residuals > _MIN_ERROR * magnitudes @ weights) & (excess_counts == 0)
    is_rounded &= residuals <= _MAX_UNEXPLAINED * np.sqrt(variances[candidates])
    if not is_rounded.any():
        return None
    return RoundedColumns(candidates[is_rounded], combinations[:, is_rounded])


def _mask_coefficients(theta: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return theta * np.append(mask, True)[:, None]


def _count_single_precision(block: BlockMatrix, scaling: np.ndarray) -> np.ndarray:
    """Count, in a few rows, each column's values that are not small integers, and of those the
    ones that float32 represents exactly. Returns shape (columns, 2).
    """
    sample = block.take_rows(
        np.unique(np.linspace(0, block.row_count - 1, _PROBED_ROWS).astype(np.intp))
    )
    centers, scales = scaling.T
    values = sample.to_dense() * scales + centers
    tolerance = 1e-14 * (np.abs(values) + np.abs(centers))
    with np.errstate(all="ignore"):
        is_inexact = (np.abs(values - np.rint(values)) > tolerance) | (np.abs(values) > 2**24)
        is_single = is_inexact & (np.abs(values - values.astype(np.float32)) <= tolerance)
    return np.column_stack([is_inexact.sum(axis=0), is_single.sum(axis=0)])


def _get_row_mask(targets: Targets) -> np.ndarray:
    return 1.0 * (targets.weights[:, None] > 0)


def _get_unit_weights(targets: Targets) -> tuple[np.ndarray, ...]:
    return (_get_row_mask(targets),) * 3


def _measure_residuals(
    objective: Objective, differences: np.ndarray, shift: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """For each column of (x − shift, 1) · differences, return its root mean square and the number
    of rows where it exceeds (|x|, 1) · bounds.
    """
    coordinator, results = objective.coordinator, []
    for start in range(0, differences.shape[1], _COLUMNS_PER_BATCH):
        batch = slice(start, start + _COLUMNS_PER_BATCH)
        residuals = objective.matvec(objective.scatter_shifted(differences[:, batch], shift))
        weights = objective.scatter_shifted(bounds[:, batch], np.zeros_like(shift))
        row_bounds = coordinator.apply(
            _multiply_magnitudes, objective.X, weights, into=PartitionAxis.SAMPLES
        )
        squares, excess_counts, counts = coordinator.reduce_sum(
            _sum_residuals, residuals, row_bounds, objective.targets
        ).get()
        results.append([np.sqrt(squares / counts), excess_counts])
    return np.hstack(results)


def _multiply_magnitudes(block: BlockMatrix, weights: np.ndarray) -> np.ndarray:
    batch_count = min(block.nnz // _NNZ_PER_BATCH + 1, block.row_count)
    batches = np.array_split(np.arange(block.row_count), batch_count)
    return (
        np.vstack([abs(block.take_rows(batch)) @ weights[:-1] for batch in batches]) + weights[-1]
    )


def _sum_residuals(residuals: np.ndarray, bounds: np.ndarray, targets: Targets) -> np.ndarray:
    terms = residuals**2, np.abs(residuals) > bounds, np.ones_like(residuals)
    return np.array([_get_row_mask(targets)[:, 0] @ term for term in terms])
