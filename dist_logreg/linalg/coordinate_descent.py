"""Coordinate descent: its update, and its epochs over a column-major copy of a shard's X."""

from collections.abc import Sequence

import numpy as np

from dist_logreg._utils.jit import jit_inline, jit_kernel
from dist_logreg.linalg.block_matrix import BlockMatrix

_TRANSPOSE_BATCH_COUNT = 16  # bounds the temporary memory


@jit_inline
def compute_coordinate_step(
    gradient: float,
    curvature: float,
    theta: float,
    step: float,
    l1: float,
    min_step: float,
    max_step: float,
) -> float:
    """Return the optimal step from `theta` in one coordinate, given the gradient at θ + `step`."""
    if_positive = step - (gradient + l1) / curvature
    if_negative = step - (gradient - l1) / curvature
    return min(max(if_positive, min(if_negative, -theta), min_step), max_step)


class ColumnMajorBlock:
    """The float64 CSC `arrays` (values, indices, indptr) of X − `shift`."""

    def __init__(self, block: BlockMatrix, shift: np.ndarray) -> None:
        row_indices = np.arange(block.row_count, dtype=np.uint32)
        if block.storage.supports_shift:
            transposed = np.empty((block.column_count, block.row_count))
            for batch in np.array_split(row_indices, min(block.row_count, _TRANSPOSE_BATCH_COUNT)):
                shifted = block.take_rows(batch).to_dense() - shift
                transposed[:, batch[0] : batch[-1] + 1] = shifted.T
            values, indices = transposed.ravel(), np.tile(row_indices, block.column_count)
            indptr = np.arange(0, len(values) + 1, block.row_count)
        else:
            matrix = block.take_rows(row_indices).to_csc().astype(float, copy=False)
            matrix.sum_duplicates()
            values, indices, indptr = matrix.data, matrix.indices, matrix.indptr
        self.arrays = values, indices.view(f"u{indices.itemsize}"), indptr.astype(np.uint64)


class ColumnHessian:
    """The implicit matrix XᵀDX for D = diag(`curvature`), with columns centered if `is_centered`.

    Each diagonal entry is increased by at least `ridge`, and to at least `min_diagonal`.
    """

    def __init__(
        self,
        columns: ColumnMajorBlock,
        curvature: np.ndarray,
        min_diagonal: np.ndarray,
        ridge: np.ndarray,
        is_centered: bool,
    ) -> None:
        sums, squares = _compute_moments(*columns.arrays, curvature)
        means = sums * is_centered / max(curvature.sum(), np.finfo(float).tiny)
        variances = np.maximum(squares - sums * means, 0)
        added = np.maximum(min_diagonal - variances, ridge)
        # The change of each row's logit under the step so far; the last entry is their mean.
        changes = np.zeros(len(curvature) + 1)
        self._state = *columns.arrays, curvature, sums, means, variances + added, added, changes

    def run_epoch(
        self, order: np.ndarray, gradient: np.ndarray, terms: Sequence[np.ndarray], step: np.ndarray
    ) -> float:
        """Minimize along each coordinate in `order`, and return twice the model's decrease.

        `terms` holds θ, the L1 weights, and the lower and upper bounds of `step`.
        `step` is updated in place, and must be zero or the result of the previous call.
        """
        return _run_epoch(*self._state, order, gradient, *terms, step)


Array = np.ndarray


@jit_kernel
def _compute_moments(values: Array, indices: Array, indptr: Array, curvature: Array) -> Array:
    moments = np.empty((2, len(indptr) - 1))
    for j in range(len(indptr) - 1):
        first = second = 0.0
        for entry in range(indptr[j], indptr[j + 1]):
            first += curvature[indices[entry]] * values[entry]
            second += curvature[indices[entry]] * values[entry] * values[entry]
        moments[0, j], moments[1, j] = first, second
    return moments


@jit_kernel
def _run_epoch(
    values: Array,
    indices: Array,
    indptr: Array,
    curvature: Array,
    sums: Array,
    means: Array,
    diagonal: Array,
    added_diagonal: Array,
    logit_change: Array,
    order: Array,
    gradient: Array,
    theta: Array,
    l1: Array,
    min_step: Array,
    max_step: Array,
    step: Array,
) -> float:
    decrease = 0.0
    for j in order:
        derivative = gradient[j] + added_diagonal[j] * step[j] - sums[j] * logit_change[-1]
        for entry in range(indptr[j], indptr[j + 1]):
            derivative += curvature[indices[entry]] * values[entry] * logit_change[indices[entry]]
        new_step = compute_coordinate_step(
            derivative, diagonal[j], theta[j], step[j], l1[j], min_step[j], max_step[j]
        )
        change, step[j] = new_step - step[j], new_step
        if change:
            decrease += diagonal[j] * change * change
            logit_change[-1] += change * means[j]
            for entry in range(indptr[j], indptr[j + 1]):
                logit_change[indices[entry]] += change * values[entry]
    return decrease
