"""A rank-one correction of the diagonal preconditioner, for rows whose sums are nearly constant.

Hashed categories and documents of equal length have such sums. Adding a constant to all the
coefficients then mostly changes the intercept, so that direction is far flatter than the diagonal
D predicts, and L-BFGS stalls until it has found it. For the column means μ, the direction is about
u = D⁻¹μ. With the gain c = 1 / uᵀHu − 1 / uᵀDu, the inverse D⁻¹ + c·uuᵀ has its true curvature.
"""

from dataclasses import replace

import numpy as np

from dist_logreg._utils.thread_pool import map_row_slices
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.preconditioners.factors import Factor, dot_columns

_SAMPLE_ROW_COUNT = 1000
_MIN_NNZ = 1 << 18  # with fewer entries, the sample costs more than the passes that it saves
# Bounds of uᵀHu / uᵀDu. Above the upper one, the correction would not repay its cost.
_MIN_CURVATURE_RATIO, _MAX_CURVATURE_RATIO = 1e-4, 0.5


def correct_row_sum_direction(
    objective: Objective, diagonal: DistributedValue, weights: DistributedValue
) -> DistributedValue:
    """Return the `Factor` that extends `diagonal`, for the rows' curvatures `weights`."""
    coordinator, layout, ridge = (
        objective.coordinator,
        objective.layout,
        objective.config.penalty.l2,
    )
    # Several shards would need more rounds, and a one-hot set is centered along this direction.
    if (
        layout.shape != (1, 1)
        or layout.nnz < _MIN_NNZ
        or not layout.storage.has_rare_columns
        or objective.get_one_hot_sets()
    ):
        return diagonal
    gains = coordinator.reduce_sum(_compute_gains, objective.X, diagonal, weights, ridge)
    return coordinator.apply(_attach_gains, diagonal, gains)


def _compute_gains(
    block: BlockMatrix, diagonal: Factor, weights: np.ndarray, ridge: float
) -> np.ndarray:
    """Return c for each class, with uᵀHu from a sample of the rows."""

    def fill_rows(direction: np.ndarray, means: np.ndarray, inverse: np.ndarray) -> np.ndarray:
        np.multiply(means, inverse, direction)
        return np.array([dot_columns(direction, means), dot_columns(direction, direction)])

    direction = np.empty_like(diagonal.means)
    sums = map_row_slices(fill_rows, direction, diagonal.means, diagonal.inverse_diagonal[:-1])
    predicted, squared_norm = np.sum(sums, axis=0).reshape(2, -1)
    row_indices = np.arange(0, block.row_count, 1 + block.row_count // _SAMPLE_ROW_COUNT)
    logits = block.take_rows(row_indices) @ direction - predicted  # μᵀu equals uᵀDu
    sample_weights = weights[row_indices]
    variances = (sample_weights * logits**2).sum(axis=0) / sample_weights.sum(axis=0)
    ratios = (diagonal.curvature_sum * variances + ridge * squared_norm) / predicted
    gains = (1 / np.maximum(ratios, _MIN_CURVATURE_RATIO) - 1) / predicted
    return np.where((ratios < _MAX_CURVATURE_RATIO) & np.isfinite(gains), gains, 0.0)


def _attach_gains(diagonal: Factor, gains: np.ndarray) -> Factor:
    return replace(diagonal, row_sum_gains=gains) if gains.any() else diagonal
