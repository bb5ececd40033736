"""The middle of the cluster-robust sandwich: Σ ssᵀ over the clusters, where s = Σ r ⊗ u.

A cluster's rows may be on any grid rows, and their columns are on all grid columns. The hash of
its key assigns each cluster to one shard, where two all-to-all exchanges assemble its score s:

1. Each shard sums its block's rows by cluster, and sends the sums along its grid column.
2. The recipient adds the sums of equal clusters, and sends them along its grid row.
3. The recipient joins the columns, and adds ssᵀ to its accumulator.

The clusters go through these steps in batches, which bounds the memory. The sums stay sparse if X
is, and only the accumulators reach the coordinator.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse

from dist_logreg._utils.sampling import hash_integers
from dist_logreg._utils.thread_pool import parallel_map, split_evenly
from dist_logreg.distributed.layout import Layout, build_even_ranges
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.distributed.slicing import Slices
from dist_logreg.evaluation.covariance import compute_score_residuals
from dist_logreg.io.labels import Targets
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.conversion import as_block, concatenate_blocks
from dist_logreg.optimize.objective import Objective

# Entries of X: for each shard and output in one batch of clusters, and in one copy of rows.
_BATCH_SIZE, _CHUNK_SIZE = 1 << 23, 1 << 19

# Sorted, distinct hashes, and a dense or CSR matrix with a row for each.
type _ClusterSums = tuple[np.ndarray, Any]


@dataclass(frozen=True)
class _SortedRows:
    """One block's rows with a positive weight, in the order of the hashes of their keys."""

    hashes: np.ndarray
    indices: np.ndarray
    residuals: np.ndarray  # (n, classes − 1), in the order of the block
    shift: np.ndarray


def sum_cluster_products(
    objective: Objective, logits: DistributedValue, clusters: DistributedValue
) -> tuple[np.ndarray, int]:
    """Return Σ ssᵀ, ordered like the information matrix, and the number of clusters."""
    coordinator, layout, X = objective.coordinator, objective.layout, objective.X
    loss, (grid_row_count, grid_column_count) = objective.config.loss, layout.shape
    residuals = coordinator.apply(compute_score_residuals, logits, objective.targets, loss)
    row_arrays = coordinator.apply(_collect_rows, clusters, residuals, objective.targets)
    rows = coordinator.apply(_sort_rows, X, row_arrays, objective.shift)

    output_count, shard_count = max(loss.output_count - 1, 1), math.prod(layout.shape)
    entry_count = (layout.nnz + layout.row_count) * output_count
    part_count = math.ceil(entry_count / shard_count / _BATCH_SIZE) * grid_row_count
    boundaries = [(part << 64) // part_count for part in range(part_count + 1)]
    size = output_count * (layout.column_count + grid_column_count)
    exchange, accumulator = _build_exchange_layout(layout), None
    for start in range(0, part_count, grid_row_count):
        sums = coordinator.apply(
            _sum_block,
            X,
            rows,
            boundaries[start : start + grid_row_count + 1],
            into=PartitionAxis.FEATURES,
            combine=None,
            layout=exchange,
        )
        sums = coordinator.apply(
            _merge_grid_rows, sums, grid_column_count, into=PartitionAxis.SAMPLES, combine=None
        )
        accumulator = coordinator.apply(_accumulate_products, sums, accumulator, size)
    gram = coordinator.apply(np.asarray, accumulator, into=PartitionAxis.REDUCED, combine=np.add)
    lower, order = gram.get(), _find_parameter_order(layout, output_count)
    return (lower + np.tril(lower, -1).T)[np.ix_(order, order)], round(lower[-1, -1])


def _build_exchange_layout(layout: Layout) -> Layout:
    """Return a layout of the same grid in which every shard owns a slice along both axes."""
    grid_row_count, grid_column_count = layout.shape
    ranges = build_even_ranges(math.prod(layout.shape), math.prod(layout.shape))
    slice_counts = [grid_column_count] * grid_row_count, [grid_row_count] * grid_column_count
    return replace(
        layout,
        row_ranges=ranges,
        column_ranges=ranges,
        slice_counts=slice_counts,
        has_long_vectors=True,
    )


def _find_parameter_order(layout: Layout, output_count: int) -> np.ndarray:
    """Return each parameter's index among the joined sums, which have an intercept per block."""
    order, start = np.empty((output_count, layout.column_count + 1), np.intp), 0
    for ranges in layout.block_ranges[1]:
        columns = np.concatenate([*ranges, [-1]])
        size = output_count * len(columns)
        order[:, columns] = np.arange(start, start := start + size).reshape(output_count, -1)
    return order.ravel()


def _collect_rows(
    keys: np.ndarray, residuals: np.ndarray, targets: Targets
) -> tuple[np.ndarray, ...]:
    # The hash is a bijection, so it spreads the keys evenly and merges no clusters.
    return hash_integers(keys, 0), residuals, targets.weights > 0


def _sort_rows(
    block: BlockMatrix, row_arrays: tuple[np.ndarray, ...], shift: np.ndarray
) -> _SortedRows:
    hashes, residuals, has_weight = row_arrays
    indices = np.flatnonzero(has_weight)
    indices = indices[hashes[indices].argsort()]
    return _SortedRows(hashes[indices], indices, residuals, shift)


def _sum_block(block: BlockMatrix, rows: _SortedRows, boundaries: list[int]) -> Slices:
    """Return, for each range of hashes between `boundaries`, a list of `_ClusterSums`."""
    chunk_length = max(1, _CHUNK_SIZE * block.row_count // max(block.nnz, block.row_count))
    positions = [
        rows.hashes.searchsorted(np.uint64(boundary)) if boundary < 2**64 else len(rows.hashes)
        for boundary in boundaries
    ]
    parts = []
    for start, stop in pairwise(positions):
        starts = range(start, stop, chunk_length)
        chunks = [slice(first, min(first + chunk_length, stop)) for first in starts]
        parts.append(parallel_map(lambda chunk: _sum_chunk(block, rows, chunk), chunks))
    return Slices(parts)


def _sum_chunk(block: BlockMatrix, rows: _SortedRows, chunk: slice) -> _ClusterSums:
    order = rows.indices[chunk].argsort()
    indices = rows.indices[chunk][order]
    hashes, codes = np.unique(rows.hashes[chunk], return_inverse=True)
    codes, selection = codes[order], block.take_rows(indices)
    is_dense = block.storage.supports_shift
    matrix, parts = selection.to_dense() if is_dense else selection.to_csc(), []
    for residuals in rows.residuals[indices].T:
        sums = _build_summation(codes, residuals, len(hashes)) @ matrix
        totals = np.bincount(codes, residuals)[:, None]
        if is_dense:
            sums -= totals * rows.shift
        parts += [as_block(sums), as_block(totals)]
    return hashes, concatenate_blocks(parts, axis=1).matrix


def _build_summation(codes: np.ndarray, factors: np.ndarray, code_count: int) -> Any:
    """Return the matrix that multiplies rows by their `factors`, and sums those of equal codes."""
    shape = code_count, len(codes)
    return scipy.sparse.csc_array((factors, codes, np.arange(len(codes) + 1)), shape)


def _merge_grid_rows(received: list[list[_ClusterSums]], part_count: int) -> Slices:
    """Add the sums of each cluster, and split the clusters alike in every grid column."""
    chunks = [chunk for sender_chunks in received for chunk in sender_chunks]
    if not chunks:
        return Slices([None] * part_count)
    hashes, codes = np.unique(np.concatenate([chunk[0] for chunk in chunks]), return_inverse=True)
    stacked = concatenate_blocks([as_block(chunk[1]) for chunk in chunks], axis=0).matrix
    summation = _build_summation(codes, np.ones(len(codes)), len(hashes)).tocsr()
    spans = split_evenly(len(hashes), part_count)
    return Slices([summation[span] @ stacked if span.stop > span.start else None for span in spans])


def _accumulate_products(parts: list[Any], accumulator: np.ndarray | None, size: int) -> np.ndarray:
    """Add the lower triangle of Σ (s, 1)(s, 1)ᵀ, whose last entry counts the clusters."""
    accumulator = np.zeros((size + 1, size + 1)) if accumulator is None else accumulator
    if parts[0] is not None:
        scores = BlockMatrix([parts])
        count = scores.row_count
        scores.add_gram(np.arange(count), np.ones(count), np.zeros(size), accumulator)
    return accumulator
