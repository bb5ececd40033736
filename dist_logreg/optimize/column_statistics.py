"""Sums over the rows of each column of X, which are taken about a typical value, its shift."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dist_logreg.distributed.queued_calls import Compression, DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.linalg.block_matrix import BlockMatrix

_PROBED_ROW_COUNT = 256
_MAX_ROW_SHARE = 0.15  # of a column's sum of squares over those rows; about 0.05 if it is normal
_MAX_VARIANCE_RATIO = 3  # of all rows to those rows


class ColumnMagnitudes(NamedTuple):
    """Statistics of each column's entries that differ from `Objective.shift`."""

    # Approximately the geometric mean of |x − shift|, which is robust to outliers.
    typical: DistributedValue
    counts: DistributedValue


def compute_shift(X: DistributedValue, fit_intercept: bool) -> DistributedValue:
    """Queue `Objective.shift` for the columns of `X`."""
    coordinator, layout, axis = X.coordinator, X.layout, PartitionAxis.FEATURES
    if fit_intercept and layout.storage.supports_shift:
        return coordinator.apply(BlockMatrix.compute_column_shift, X, into=axis, combine=np.maximum)
    return coordinator.apply(np.zeros, coordinator.scatter(axis, layout.column_counts, layout))


def sum_about_shift(
    function: Callable[..., Any],
    X: DistributedValue,
    shift: DistributedValue,
    *arguments: Any,
    may_round: bool = False,
) -> DistributedValue:
    """Queue the sum of `function(block, *arguments, shift)` over each grid column.

    `may_round` applies only if the shift is zero, since a rounded shift would be another one.
    """
    coordinator, axis = X.coordinator, PartitionAxis.FEATURES
    if X.layout.storage.supports_shift:
        return coordinator.apply(function, X, *arguments, shift, into=axis)
    zeros = coordinator.apply(_build_zero_shift, X)  # `shift` would need an all-gather
    compression = Compression(may_round)
    return coordinator.apply(function, X, *arguments, zeros, into=axis, compression=compression)


def compute_magnitudes(X: DistributedValue, shift: DistributedValue) -> ColumnMagnitudes:
    # The logarithms are far less accurate than float32.
    sums, axis = sum_about_shift(_sum_magnitudes, X, shift, may_round=True), PartitionAxis.FEATURES
    return ColumnMagnitudes(*X.coordinator.apply(_average_magnitudes, sums, into=(axis, axis)))


def detect_regular_columns(X: DistributedValue, output_count: int) -> DistributedValue:
    """Queue whether no column of the dense `X` is rare, is heavy-tailed or has an outlier."""
    axis = PartitionAxis.REDUCED
    return X.coordinator.apply(_has_regular_columns, X, output_count, into=axis, combine=min)


def _has_regular_columns(block: BlockMatrix, output_count: int = 1) -> bool:
    row_indices = np.arange(0, block.row_count, 1 + block.row_count // _PROBED_ROW_COUNT)
    rows = block.take_rows(row_indices).to_dense()
    squares = np.square(rows - (means := rows.mean(axis=0, dtype=float)))
    if not (squares.max(axis=0) < _MAX_ROW_SHARE * squares.sum(axis=0)).all():
        return False
    # With the fit's `output_count`, no other kernel is compiled.
    weights = np.full((block.row_count, output_count), 1 / block.row_count)
    mean_squares = block.compute_moments(weights, means)[:-1, 1, 0]
    return bool((mean_squares < _MAX_VARIANCE_RATIO * squares.mean(axis=0)).all())


def _build_zero_shift(block: BlockMatrix) -> np.ndarray:
    return np.zeros(block.column_count)


def _sum_magnitudes(block: BlockMatrix, shift: np.ndarray) -> np.ndarray:
    return block.compute_magnitudes(shift).T  # slices divide the first axis


def _average_magnitudes(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    log_sums, counts = sums.T
    return np.exp2(log_sums / np.maximum(counts, 1)), counts
