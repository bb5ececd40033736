"""Reductions that need complete rows of X, in any layout. Throughout, u = (x − shift, 1)."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from dist_logreg._utils.sampling import draw_rows
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.conversion import as_block, concatenate_blocks
from dist_logreg.optimize.objective import Objective

_JOINED_BATCH_SIZE = 1 << 22  # entries of X that the coordinator gathers at a time

# (diagonal, left, right), each (rows, outputs). A row's weight for outputs k ≠ l is
# left[k] · right[l], and for k = l it is diagonal[k].
PairWeights = tuple[np.ndarray, np.ndarray, np.ndarray]


def sample_rows(
    objective: Objective, importance: DistributedValue, fraction: float
) -> tuple[Objective, DistributedValue]:
    """Return the objective on a copy of sampled rows, which are not reweighted, and their indices.

    A row is drawn in proportion to its sum of `importance`. Nothing is copied if `fraction` is 1.
    """
    coordinator = objective.coordinator
    row_indices = coordinator.apply(_draw_indices, importance, fraction)
    if fraction == 1:
        return objective, row_indices
    targets = coordinator.apply(Targets.take_rows, objective.targets, row_indices)
    X = objective.copy_rows(row_indices, coordinator.gather(coordinator.apply(len, row_indices)))
    return objective.with_data(X, targets), row_indices


def _draw_indices(importance: np.ndarray, fraction: float) -> np.ndarray:
    output_count = importance.shape[1]
    row_sums = importance @ np.ones(output_count) if output_count > 1 else importance[:, 0]
    return draw_rows(row_sums, fraction, seed=0)[0]


def reduce_rows(
    objective: Objective,
    function: Callable[..., Any],
    row_arrays: DistributedValue,
    *arguments: Any,
    combine: Callable[[Any, Any], Any] = np.add,
) -> Any:
    """Combine `function(block, row_arrays, *arguments)` over blocks of complete rows.

    `row_arrays` is a tuple of arrays, each with one entry for each row.
    """
    if objective.layout.has_full_rows:
        return objective.coordinator.apply(
            function,
            objective.X,
            row_arrays,
            *arguments,
            into=PartitionAxis.REDUCED,
            combine=combine,
        ).get()
    return reduce(
        combine, (function(*batch, *arguments) for batch in _join_rows(objective, row_arrays))
    )


def sum_outer_products(
    objective: Objective, weights: DistributedValue, shift: np.ndarray, outputs: Sequence[int]
) -> np.ndarray:
    """Return Σ W ⊗ uuᵀ over the rows. `weights` holds the `PairWeights` of the matrices W."""
    grams = reduce_rows(objective, _compute_pair_grams, weights, shift, outputs)
    output_count, size = len(outputs), len(shift) + 1
    matrix = np.empty((output_count, size, output_count, size))
    pairs = combinations_with_replacement(range(output_count), 2)
    for (first, second), lower in zip(pairs, grams, strict=True):
        matrix[first, :, second] = matrix[second, :, first] = lower + np.tril(lower, -1).T
    return matrix.reshape(output_count * size, -1)


def _compute_pair_grams(
    block: BlockMatrix, weights: PairWeights, shift: np.ndarray, outputs: Sequence[int]
) -> np.ndarray:
    diagonal, left, right = weights
    pairs = list(combinations_with_replacement(outputs, 2))
    grams = np.zeros((len(pairs), block.column_count + 1, block.column_count + 1))
    for (first, second), gram in zip(pairs, grams, strict=True):
        pair_weights = diagonal[:, first] if first == second else left[:, first] * right[:, second]
        for sign in 1, -1:  # `add_gram` takes only positive weights
            if len(row_indices := np.flatnonzero(sign * pair_weights > 0)):
                gram *= sign
                block.add_gram(row_indices, sign * pair_weights[row_indices], shift, gram)
                gram *= sign
    return grams


def _join_rows(
    objective: Objective, row_arrays: DistributedValue
) -> Iterator[tuple[BlockMatrix, Any]]:
    """Gather X on the coordinator in batches, for layouts in which no shard has complete rows."""
    coordinator, layout = objective.coordinator, objective.layout.merge_row_slices()
    row_arrays = coordinator.redistribute_value(row_arrays, layout)
    grid_row_count, grid_column_count = layout.shape
    entry_count = max(layout.nnz, layout.row_count)
    batch_size = max(1, _JOINED_BATCH_SIZE * layout.row_count // (grid_row_count * entry_count))
    column_order = np.argsort(np.concatenate(layout.split_columns(np.arange(layout.column_count))))
    for start in range(0, max(layout.row_counts), batch_size):
        row_slice = slice(start, start + batch_size)
        chunks = coordinator.gather(coordinator.apply(_slice_block, objective.X, row_slice))
        sliced_arrays = coordinator.gather(coordinator.apply(_slice_arrays, row_arrays, row_slice))
        for index, arrays in enumerate(sliced_arrays):
            if len(arrays[0]):
                chunk_row = chunks[index * grid_column_count : (index + 1) * grid_column_count]
                joined = concatenate_blocks(list(map(as_block, chunk_row)), axis=1)
                yield BlockMatrix([[joined.take_columns(column_order)]]), arrays


def _slice_block(block: BlockMatrix, row_slice: slice) -> Any:
    row_indices = np.arange(row_slice.start, min(row_slice.stop, block.row_count))
    return block.take_rows(row_indices).matrix if len(row_indices) else None


def _slice_arrays(arrays: tuple[np.ndarray, ...], row_slice: slice) -> tuple[np.ndarray, ...]:
    return tuple(array[row_slice] for array in arrays)
