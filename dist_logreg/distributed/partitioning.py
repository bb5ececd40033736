"""Choose the layout of X and the worker of each shard, to balance the load and move little data.

Everything here works on the metadata of the chunks. `scatter` then moves the data.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import cycle, pairwise, product

import numpy as np

from dist_logreg.distributed.backend import Backend
from dist_logreg.distributed.chunked_array import ChunkedArray
from dist_logreg.distributed.layout import (
    MIN_LONG_SIZE,
    DataProfile,
    Layout,
    Partition,
    build_even_ranges,
    get_grid_shape,
)
from dist_logreg.distributed.load_balancing import LoadFunction, redistribute_ranges, sum_load
from dist_logreg.io.labels import get_output_count
from dist_logreg.linalg.conversion import get_common_storage

# Chunks are not split while no partition has more than this multiple of the mean load.
_MAX_IMBALANCE = 1.35
# A solver's vector arithmetic on one column costs about as much as this many non-zeros.
_NONZEROS_PER_COLUMN = 24
# X goes to disk if a worker's part exceeds this fraction of its memory, less `_PROCESS_BYTES`.
# Dask begins to spill at 0.6, and a fit needs vectors as well as X.
_MAX_MEMORY_FRACTION, _PROCESS_BYTES = 0.5, 200e6
_ALWAYS_IN_MEMORY_BYTES = 32e6  # per worker; such a fit skips measuring the cluster


def build_data_profile(arrays: dict[str, ChunkedArray]) -> DataProfile:
    X = arrays["X"]
    chunks, nnz = X.list_metadata(), X.nnz
    labels = {label for chunk in arrays["y"].list_metadata() for label in chunk.sampled_labels}
    return DataProfile(
        row_count=X.get_length(0),
        column_count=X.get_length(1),
        nnz=nnz,
        storage=get_common_storage(chunk.storage for chunk in chunks),
        output_count=get_output_count(len(labels)),
        chunks=(len(X.chunks), len(X.chunks[0])) if X.is_on_workers else None,
        resident_fractions=(_compute_resident_fraction(X, 0), _compute_resident_fraction(X, 1)),
        itemsize=sum(chunk.itemsize * chunk.nnz for chunk in chunks) / max(nnz, 1),
    )


def _compute_resident_fraction(X: ChunkedArray, axis: int) -> float:
    """Return the fraction of X that stays if each chunk row (or column) goes to its main owner."""
    if not X.is_on_workers:
        return 1.0
    resident_nnz = 0
    for chunks in X.get_chunks_along(axis):
        nnz_by_owner = Counter[str | None]()
        for chunk in chunks:
            nnz_by_owner[chunk.owner] += chunk.metadata.nnz
        resident_nnz += max(nnz_by_owner.values())
    return resident_nnz / max(X.nnz, 1)


def choose_layout(
    backend: Backend,
    arrays: dict[str, ChunkedArray],
    partition: Partition,
    split_axis: Callable[[ChunkedArray, int, int], list[list[range]]],
    is_theta_dense: bool,
) -> Layout:
    """Resolve `partition` to a grid shape, partition both axes, and decide whether X needs disk.

    `split_axis` has the signature of `partition_axis`. `is_theta_dense` is false under an L1
    penalty, whose solvers spend their time on the working set and not on every column.
    """
    profile, worker_count, reason = build_data_profile(arrays), len(backend.workers), None
    if callable(partition):
        partition, reason = partition(profile, backend.get_network())
    grid_rows, grid_columns = profile.clip_shape(get_grid_shape(partition, worker_count))
    worker_bytes = profile.nbytes / min(worker_count, grid_rows * grid_columns)
    network = backend.get_network() if worker_bytes > _ALWAYS_IN_MEMORY_BYTES else None
    is_on_disk = bool(
        network and worker_bytes > _MAX_MEMORY_FRACTION * network.worker_memory - _PROCESS_BYTES
    )
    column_ranges = split_axis(arrays["X"], 1, grid_columns)
    is_theta_long = profile.column_count * profile.output_count >= MIN_LONG_SIZE
    if backend.is_remote and grid_columns > 1 and is_theta_long and is_theta_dense:
        column_ranges = balance_theta(arrays["X"], column_ranges)
    return Layout(
        split_axis(arrays["X"], 0, grid_rows),
        column_ranges,
        profile.nnz,
        profile.storage,
        reason,
        is_on_disk,
    ).slice_vectors(profile.output_count, backend.is_remote)


def partition_axis(X: ChunkedArray, axis: int, partition_count: int) -> list[list[range]]:
    """Return the index ranges of each partition: whole chunks if they balance, else equal loads."""
    if partition_count == 1:
        return [[range(X.get_length(axis))]]
    chunk_ranges, chunk_lists = X.get_ranges(axis), X.get_chunks_along(axis)
    loads = [sum(chunk.metadata.nnz for chunk in chunks) for chunks in chunk_lists]
    owners = [chunks[0].owner for chunks in chunk_lists]
    if groups := group_chunks(chunk_ranges, loads, owners, partition_count):
        return groups
    return partition_by_load(X.get_length(axis), partition_count, *sample_load(X, axis))


def balance_theta(X: ChunkedArray, column_ranges: list[list[range]]) -> list[list[range]]:
    """If a partition has far more columns than the others, divide its excess among them.

    With columns sorted by frequency, equal non-zeros would leave most of θ on one worker. Its rare
    columns hold few non-zeros, so little data moves, and the non-zeros stay nearly balanced.
    """
    get_load = build_load_function(X, 1, _NONZEROS_PER_COLUMN)
    loads, count = [sum_load(ranges, get_load) for ranges in column_ranges], len(column_ranges)
    if max(loads) <= _MAX_IMBALANCE * np.mean(loads):
        return column_ranges
    return redistribute_ranges(column_ranges, [*range(count)], count, get_load) or column_ranges


def build_load_function(X: ChunkedArray, axis: int, load_per_index: float = 0) -> LoadFunction:
    """Estimate the non-zeros along `axis` from their sample. A dense array has a uniform load."""
    indices, cumulative_load = sample_load(X, axis)
    if not len(indices):
        return float
    loads = np.concatenate([[0], cumulative_load])
    return lambda index: float(loads[np.searchsorted(indices, index)]) + load_per_index * index


def sample_load(X: ChunkedArray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices along `axis` of a sample of the non-zeros, and the load up to each.

    A dense array has no sample.
    """
    samples, weights = [], []
    for chunk_range, chunks in zip(X.get_ranges(axis), X.get_chunks_along(axis), strict=True):
        for chunk in chunks:
            sample = chunk.metadata.sampled_coordinates[axis]
            samples.append(chunk_range.start + sample)
            weights.append(np.full(len(sample), chunk.metadata.nnz / max(len(sample), 1)))
    indices = np.concatenate(samples)
    order = np.argsort(indices, kind="stable")
    return indices[order], np.cumsum(np.concatenate(weights)[order])


def group_chunks(
    chunk_ranges: Sequence[range],
    loads: Sequence[float],
    owners: Sequence[Hashable],
    partition_count: int,
) -> list[list[range]] | None:
    """Assign whole chunks to partitions, or return None if their `loads` cannot be balanced.

    Chunks start grouped by owner. Then the heaviest group gives one to the lightest, repeatedly.
    """
    groups: list[list[int]] = [[] for _ in range(partition_count)]
    owner_groups = dict(zip(dict.fromkeys(owners), cycle(groups)))
    for index, owner in enumerate(owners):
        if chunk_ranges[index]:
            owner_groups[owner].append(index)
    group_loads = np.array([sum(loads[index] for index in group) for group in groups], float)
    while group_loads.max() > _MAX_IMBALANCE * group_loads.mean() or not all(groups):
        heaviest, lightest = group_loads.argmax(), group_loads.argmin()
        difference = group_loads[heaviest] - group_loads[lightest]
        candidates = [index for index in groups[heaviest] if 0 < loads[index] < difference]
        if not candidates:
            return None
        index = min(candidates, key=lambda index: abs(loads[index] - difference / 2))
        groups[heaviest].remove(index)
        groups[lightest].append(index)
        group_loads[heaviest] -= loads[index]
        group_loads[lightest] += loads[index]
    return [[chunk_ranges[index] for index in sorted(group)] for group in groups]


def partition_by_load(
    length: int, partition_count: int, indices: np.ndarray, cumulative_load: np.ndarray
) -> list[list[range]]:
    """Split `range(length)` into non-empty ranges with about equal numbers of non-zeros.

    `indices` and `cumulative_load` are from `sample_load`. Without a sample, the split is even.
    """
    if not len(indices):
        return build_even_ranges(length, partition_count)
    ranks = np.arange(1, partition_count)
    target_loads = cumulative_load[-1] * ranks / partition_count
    quantiles = indices[np.searchsorted(cumulative_load, target_loads)]
    # Make the starts strictly increasing, and leave at least one index for each later range.
    starts = ranks + np.maximum.accumulate(quantiles - ranks).clip(0, length - partition_count)
    return [[range(*bounds)] for bounds in pairwise([0, *starts.tolist(), length])]


def assign_workers(
    workers: list[str], X: ChunkedArray, layout: Layout
) -> dict[tuple[int, int], str]:
    """Map each grid position to a worker with the fewest shards, preferring one with its data."""
    positions = product(range(layout.shape[0]), range(layout.shape[1]))
    if not X.is_on_workers:
        return dict(zip(positions, cycle(workers)))
    assignment: dict[tuple[int, int], str] = {}
    for row, column in positions:
        shard_counts, resident_nnz = (
            Counter(assignment.values()),
            defaultdict[str | None, float](float),
        )
        for (i, row_range), (j, column_range) in product(
            X.find_overlaps(0, layout.block_ranges[0][row]),
            X.find_overlaps(1, layout.block_ranges[1][column]),
        ):
            chunk = X.chunks[i][j]
            density = chunk.metadata.nnz / math.prod(chunk.metadata.shape)
            resident_nnz[chunk.owner] += density * len(row_range) * len(column_range)
        assignment[row, column] = min(
            workers, key=lambda worker: (shard_counts[worker], -resident_nnz[worker])
        )
    return assignment
