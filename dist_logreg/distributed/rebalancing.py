"""Choose the layout and the workers after a fault, so that the surviving data stays in place."""

import math
from collections import Counter
from itertools import product

from dist_logreg.distributed.backend import Backend
from dist_logreg.distributed.chunked_array import ChunkedArray
from dist_logreg.distributed.layout import Layout, Partition
from dist_logreg.distributed.load_balancing import redistribute_ranges
from dist_logreg.distributed.partitioning import build_load_function, choose_layout, partition_axis
from dist_logreg.distributed.slicing import Position


def rebalance_layout(
    backend: Backend,
    arrays: dict[str, ChunkedArray],
    partition: Partition,
    old_layout: Layout,
    survivors: dict[Position, str],
    is_theta_dense: bool,
) -> tuple[Layout, dict[Position, str]]:
    """Return a layout and the worker of each shard. `survivors` locates those of `old_layout`."""
    origins: dict[int, dict[int, int]] = {}  # by axis: the old partition that a new one extends

    def repartition_axis(X: ChunkedArray, axis: int, partition_count: int) -> list[list[range]]:
        old_ranges = old_layout.block_ranges[axis]
        if partition_count == len(old_ranges):
            origins[axis] = {index: index for index in range(partition_count)}
            return old_ranges
        kept = sorted({position[axis] for position in survivors})[:partition_count]
        get_load = build_load_function(X, axis)
        if ranges := redistribute_ranges(old_ranges, kept, partition_count, get_load):
            origins[axis] = dict(enumerate(kept))
            return ranges
        origins[axis] = {}
        return partition_axis(X, axis, partition_count)

    layout = choose_layout(backend, arrays, partition, repartition_axis, is_theta_dense)
    preferred_workers = {
        (row, column): survivors.get((origins[0].get(row, -1), origins[1].get(column, -1)))
        for row, column in product(*map(range, layout.shape))
    }
    return layout, _assign_preferred_workers(backend.workers, preferred_workers)


def _assign_preferred_workers(
    workers: list[str], preferred_workers: dict[Position, str | None]
) -> dict[Position, str]:
    """Use each position's preferred worker while it has capacity, and else the least loaded."""
    capacity = math.ceil(len(preferred_workers) / len(workers))
    assignment, shard_counts = dict[Position, str](), Counter[str]()
    for position, worker in preferred_workers.items():
        if worker and shard_counts[worker] < capacity:
            assignment[position] = worker
            shard_counts[worker] += 1
    for position in preferred_workers:
        if position not in assignment:
            assignment[position] = min(workers, key=shard_counts.__getitem__)
            shard_counts[assignment[position]] += 1
    return dict(sorted(assignment.items()))
