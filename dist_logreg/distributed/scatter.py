"""Build the grid of shards on the workers from a fit's inputs, and return its coordinator.

Chunks that are on the workers are sliced there and never pass through the client. Arrays in the
caller's memory are sliced by the caller and sent. After a fault, the regions that surviving shards
hold come from the `ShardCache` instead.
"""

import math
import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, product
from operator import attrgetter, getitem
from typing import Any

import cloudpickle
import numpy as np

from dist_logreg._utils.messages import log_warning
from dist_logreg._utils.thread_pool import split_evenly
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.distributed.chunked_array import ChunkedArray, load_chunked_arrays
from dist_logreg.distributed.coordinator import Coordinator
from dist_logreg.distributed.layout import Layout, Partition
from dist_logreg.distributed.partitioning import assign_workers, choose_layout, partition_axis
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.rebalancing import rebalance_layout
from dist_logreg.distributed.shard import Shard
from dist_logreg.distributed.shard_cache import Region, ShardCache, ShardInputs
from dist_logreg.distributed.slicing import Position, build_ranges
from dist_logreg.io.labels import SampleArrays
from dist_logreg.linalg.block import Block, Storage
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.conversion import as_block, as_column, slice_matrix, split_matrix
from dist_logreg.linalg.disk import DiskBlock

# Bounds each message with the caller's data, which may have to pass through the scheduler.
_MAX_MESSAGE_VALUES = 1 << 23
_MIN_SPLIT_COUNT = 3  # from this many column ranges, a chunk is read once for all of them

# In these two, the first item is a future on the client, and its value in the task.
Submatrix = tuple[Any, bool, Region]  # part of X, and whether it is an entire persisted chunk
ChunkSlice = tuple[Any, range]  # a chunk of a per-row array such as y, and the rows to take


def scatter_inputs(backend: Backend, inputs: dict[str, Any], partition: Partition) -> Coordinator:
    """Scatter in-memory or Dask `inputs`: "X", and some fields of `SampleArrays`."""
    is_resident = backend.is_resident(inputs["X"])
    return scatter_arrays(backend, load_chunked_arrays(backend, inputs), partition, is_resident)


def scatter_arrays(
    backend: Backend,
    arrays: dict[str, ChunkedArray],
    partition: Partition,
    is_resident: bool = False,
    cache: ShardCache | None = None,
    is_theta_dense: bool = False,
) -> Coordinator:
    """Scatter loaded `arrays`. `is_resident` says that the caller has persisted X on the workers.

    `arrays` is cleared, so that each chunk is freed as soon as the shards that need it are built.
    The shards take whatever data they can from `cache`, and then replace its contents.
    `choose_layout` describes `is_theta_dense`.
    """
    _validate_row_counts(arrays, "X")
    _validate_chunk_shapes(arrays["X"])
    if cache and cache.layout and cache.holders:
        survivors = {position: holder.worker for position, holder in cache.holders.items()}
        layout, workers = rebalance_layout(
            backend, arrays, partition, cache.layout, survivors, is_theta_dense
        )
    else:
        layout = choose_layout(backend, arrays, partition, partition_axis, is_theta_dense)
        workers = assign_workers(backend.workers, arrays["X"], layout)
    if layout.is_on_disk:
        log_warning(
            "X is too large for the workers' memory, so each pass reads it from their disks"
        )
    builder = _ShardBuilder(backend, arrays, layout, is_resident, cache or ShardCache())
    with backend.batch_tasks():
        shards = {
            position: builder.submit_shard(worker, position) for position, worker in workers.items()
        }
    arrays.clear()
    del builder  # its futures would keep the split chunks alive
    run_round = backend.connect_shards(list(shards.values()))
    if cache:
        cache.store_shards(backend, layout, shards)
    return Coordinator(layout, run_round)


def scatter_columns(
    backend: Backend, inputs: dict[str, Any]
) -> tuple[Coordinator, DistributedValue]:
    """Scatter per-row `inputs` by row, with no X. Each shard's value is a dict of its rows."""
    arrays = load_chunked_arrays(backend, inputs)
    largest_name = max(arrays, key=lambda name: arrays[name].nnz)
    _validate_row_counts(arrays, largest_name)
    largest = arrays[largest_name]
    if not (row_count := largest.get_length(0)):
        raise ValueError(f"{largest_name} is empty")
    row_ranges = partition_axis(largest, 0, min(len(backend.workers), row_count))
    layout, shards = Layout(row_ranges, [[range(1)]], row_count), []
    for position, worker in assign_workers(backend.workers, largest, layout).items():
        chunk_slices = {
            name: _select_rows(backend, worker, array, row_ranges[position[0]])
            for name, array in arrays.items()
        }
        shards.append(backend.submit_task(worker, build_column_shard, chunk_slices, position))
    coordinator = Coordinator(layout, backend.connect_shards(shards))
    return coordinator, coordinator.get_inputs()[0]


def _validate_row_counts(arrays: dict[str, ChunkedArray], reference_name: str) -> None:
    expected_count = arrays[reference_name].get_length(0)
    for name, array in arrays.items():
        if (row_count := array.get_length(0)) != expected_count:
            argument = "cluster_by" if name == "clusters" else name
            raise ValueError(  # scikit-learn's checks match the first words
                "Found input variables with inconsistent numbers of samples: "
                f"{reference_name} has {expected_count} rows, and {argument} has {row_count}"
            )


def _validate_chunk_shapes(X: ChunkedArray) -> None:
    if not X.get_length(0) or not X.get_length(1):
        raise ValueError(f"X is empty: it has {X.get_length(0)} rows and {X.get_length(1)} columns")
    for (i, row_range), (j, column_range) in product(
        enumerate(X.get_ranges(0)), enumerate(X.get_ranges(1))
    ):
        shape, expected_shape = X.chunks[i][j].metadata.shape, (len(row_range), len(column_range))
        if shape != expected_shape:
            raise ValueError(f"X chunk {i, j} has shape {shape}; expected {expected_shape}")


@dataclass(frozen=True)
class _ShardBuilder:
    backend: Backend
    arrays: dict[str, ChunkedArray]
    layout: Layout
    is_resident: bool
    cache: ShardCache
    # By chunk and rows, the future of all its column ranges, which one task selects.
    _splits: dict[tuple[int, int, range], WorkerFuture] = field(default_factory=dict)

    def submit_shard(self, worker: str, position: Position) -> WorkerFuture:
        """Start the tasks that build the shard at `position` on `worker`, and return its future."""
        backend, storage = self.backend, self.layout.storage
        submatrices = self._select_submatrices(worker, position)
        if self.layout.is_on_disk:
            # The generators are lazy, so each submatrix is written while the next one is sent.
            write_block = partial(backend.submit_task, worker, _write_block, storage)
            directory = backend.create_scratch_directory(worker)
            submatrices = (
                [(write_block(directory, value), False, region) for value, _, region in row]
                for row in submatrices
            )
        owned_rows = self.layout.get_owned_rows(position)
        chunk_slices = {
            name: self._select_sample_array(worker, name, owned_rows)
            for name in self.arrays
            if name != "X" and owned_rows
        }
        return backend.submit_task(
            worker, build_shard, list(submatrices), chunk_slices, owned_rows, position, storage
        )

    def _select_submatrices(self, worker: str, position: Position) -> Iterator[list[Submatrix]]:
        """Yield, row by row, the submatrices that make up one shard's block of X."""
        X = self.arrays["X"]
        row_ranges, column_ranges = (
            self.cache.split_ranges("X", axis, self.layout.block_ranges[axis][position[axis]])
            for axis in (0, 1)
        )
        column_overlaps = list(X.find_overlaps(1, column_ranges))
        for i, row_range in X.find_overlaps(0, row_ranges):
            message_count = 1
            if self.backend.is_remote and not X.is_on_workers:
                nnz = len(row_range) / X.get_length(0) * X.nnz
                message_count = min(len(row_range), math.ceil((nnz + 1) / _MAX_MESSAGE_VALUES))
            for row_slice in split_evenly(len(row_range), message_count):
                yield [
                    self._slice_chunk(worker, i, j, row_range[row_slice], column_range)
                    for j, column_range in column_overlaps
                ]

    def _slice_chunk(self, worker: str, i: int, j: int, rows: range, columns: range) -> Submatrix:
        """Select `rows` and `columns` within chunk (i, j) of X, for a task on `worker`."""
        backend, X = self.backend, self.arrays["X"]
        chunk, region = (
            X.chunks[i][j],
            Region(
                "X",
                X.get_ranges(0)[i][rows.start : rows.stop],
                X.get_ranges(1)[j][columns.start : columns.stop],
            ),
        )
        disk_worker = worker if self.layout.is_on_disk else None
        if cached := self.cache.select_region(backend, region, disk_worker):
            return *cached, region
        arguments = chunk.value, rows, columns
        if chunk.owner is None:
            return backend.scatter_value(worker, slice_matrix(*arguments)), False, region
        if (len(rows), len(columns)) == chunk.metadata.shape:
            return chunk.value, self.is_resident, region
        column_ranges = self._column_ranges[j]
        if len(column_ranges) < _MIN_SPLIT_COUNT or self.layout.is_on_disk:
            return backend.submit_task(chunk.owner, slice_matrix, *arguments), False, region
        if (i, j, rows) not in self._splits:
            self._splits[i, j, rows] = backend.submit_task(
                chunk.owner, split_matrix, chunk.value, rows, column_ranges
            )
        parts, index = self._splits[i, j, rows], column_ranges.index(columns)
        return backend.submit_task(chunk.owner, getitem, parts, index), False, region

    @cached_property
    def _column_ranges(self) -> dict[int, list[range]]:
        """For each chunk column of X, the sorted ranges of it that the shards take."""
        ranges = sorted(chain(*self.layout.block_ranges[1]), key=attrgetter("start"))
        by_chunk = defaultdict(list)
        for j, columns in self.arrays["X"].find_overlaps(
            1, self.cache.split_ranges("X", 1, ranges)
        ):
            by_chunk[j].append(columns)
        return by_chunk

    def _select_sample_array(
        self, worker: str, name: str, row_ranges: list[range]
    ) -> list[ChunkSlice]:
        """Return the slices of the per-row array `name` that cover `row_ranges`."""
        chunk_slices, uncached_ranges = list[ChunkSlice](), list[range]()
        select_uncached = partial(_select_rows, self.backend, worker, self.arrays[name])
        for rows in self.cache.split_ranges(name, 0, row_ranges):
            if cached := self.cache.select_region(self.backend, Region(name, rows)):
                chunk_slices += [*select_uncached(uncached_ranges), (cached[0], range(len(rows)))]
                uncached_ranges = []
            else:
                uncached_ranges.append(rows)
        return chunk_slices + select_uncached(uncached_ranges)


def _select_rows(
    backend: Backend, worker: str, array: ChunkedArray, row_ranges: list[range]
) -> list[ChunkSlice]:
    """Return the chunks of a per-row `array` that cover `row_ranges`, for a task on `worker`."""
    chunk_slices = [
        (array.chunks[i][0].value, row_range) for i, row_range in array.find_overlaps(0, row_ranges)
    ]
    if array.is_on_workers or not chunk_slices:
        return chunk_slices
    values = _concatenate_slices(chunk_slices)
    return [(backend.scatter_value(worker, values), range(len(values)))]


def _concatenate_slices(chunk_slices: list[ChunkSlice]) -> np.ndarray:
    """Join the selected rows of each chunk. A single slice is not copied."""
    slices = [chunk[row_range.start : row_range.stop] for chunk, row_range in chunk_slices]
    return slices[0] if len(slices) == 1 else np.concatenate(slices)


# The functions below are tasks, which run on the workers.


class DiskShard(Shard):
    """A shard whose blocks are in files. It unpickles as None where those files are missing.

    Dask copies a retiring worker's data to another worker, and would retry a failure for ever.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_disk_shard, (cloudpickle.dumps(vars(self)),)


def _load_disk_shard(serialized_state: bytes) -> DiskShard | None:
    shard = DiskShard.__new__(DiskShard)
    try:
        vars(shard).update(pickle.loads(serialized_state))
    except FileNotFoundError:
        return None
    return shard


def _write_block(storage: Storage, directory: str, submatrix: Any) -> Block | DiskBlock:
    block = as_block(submatrix, storage)
    return DiskBlock.from_block(block, directory) if block.nbytes else block  # already in a file


def build_shard(
    submatrices: list[list[Submatrix]],
    chunk_slices: dict[str, list[ChunkSlice]],
    owned_rows: list[range],
    position: Position,
    storage: Storage,
) -> Shard:
    inputs, nbytes = ShardInputs({}, set()), 0
    for value, is_persisted, region in chain.from_iterable(submatrices):
        inputs.values[region] = block = as_block(value, storage)
        # Dask already counts a persisted chunk. Counting it twice would make the worker spill.
        if is_persisted and block.matrix is value:
            inputs.persisted_regions.add(region)
        else:
            nbytes += block.nbytes
    is_in_memory = all(block.nbytes for block in inputs.values.values())
    X = BlockMatrix([[inputs.values[region] for _, _, region in row] for row in submatrices])
    columns = {
        name: values if name == "offset" else values.reshape(len(values))  # offsets may be (n, K)
        for name, values in _build_columns(chunk_slices).items()
    }
    for rows, span in zip(owned_rows, build_ranges(list(map(len, owned_rows))), strict=True):
        for name, values in columns.items():
            inputs.values[Region(name, rows)] = values[span.start : span.stop]
    shard_type = Shard if is_in_memory else DiskShard
    shard = shard_type(position, X, SampleArrays(**columns) if columns else None, nbytes)
    shard.inputs = inputs
    return shard


def build_column_shard(chunk_slices: dict[str, list[ChunkSlice]], position: Position) -> Shard:
    columns = _build_columns(chunk_slices)
    return Shard(position, columns, None, sum(values.nbytes for values in columns.values()))


def _build_columns(chunk_slices: dict[str, list[ChunkSlice]]) -> dict[str, np.ndarray]:
    return {
        name: _concatenate_slices(
            [(as_column(chunk, name), row_range) for chunk, row_range in slices]
        )
        for name, slices in chunk_slices.items()
    }
