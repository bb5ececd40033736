"""Copies of a sliced vector that survive a lost worker, and never pass through the coordinator.

Each copy of a slice is a Dask future, so Dask transfers it between workers, and frees it when it
is dropped or its client is lost. The tasks name a shard by its key, and not by its future: Dask
would otherwise reload X to recompute a lost copy.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, Self
from urllib.parse import urlsplit

import distributed
import numpy as np
from distributed.utils import sync

from dist_logreg.distributed.backend import Backend, WorkerFuture, WorkerLostError
from dist_logreg.distributed.coordinator import get_identity
from dist_logreg.distributed.layout import fill_ranges
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import Shard
from dist_logreg.distributed.slicing import build_ranges

# Consecutive rows that two slices share: their indices in the source, and in the target.
type Overlap = tuple[slice, slice]


@dataclass(frozen=True, repr=False)
class ReplicatedArray:
    """An array with one row for each column of X, whose slices are on the workers."""

    backend: Backend
    shape: tuple[int, ...]
    column_ranges: list[list[range]]  # of each slice
    copies: list[list[WorkerFuture]]  # of each slice

    @classmethod
    def from_value(cls, backend: Backend, value: DistributedValue) -> Self:
        """Keep each slice of `value` on its worker and on one other, beyond the current attempt.

        The slices must never be modified. If a fault interrupts this method, no copy is kept.
        """
        shapes = value.coordinator.gather(value.coordinator.apply(np.shape, value))
        addresses = _locate_slices(backend, value)
        replica_workers, copies = choose_replica_workers(backend.workers), []
        with backend.batch_tasks():
            for worker, shard_key in addresses:
                # Dask would delete one of two replicas of a key, so each copy has its own.
                source = backend.submit_task(worker, _read_slice, shard_key, value.key)
                holders = dict.fromkeys([worker, replica_workers[worker]])
                copies.append([backend.submit_task(name, get_identity, source) for name in holders])
        futures = [future for slice_copies in copies for future in slice_copies]
        if not all(backend.summarize_values(_is_present, futures)):
            raise WorkerLostError("lost the state of a worker during a snapshot")
        backend.retain_futures(futures)
        layout = value.layout
        return cls(backend, (layout.column_count, *shapes[0][1:]), layout.column_ranges, copies)

    def drop_lost_copies(self) -> bool:
        """Release the copies that are lost, and return whether each slice still has one."""
        futures = [future for slice_copies in self.copies for future in slice_copies]
        held = [*compress(futures, self.backend.find_available(futures))]
        # If a worker restarts at the same address, Dask recomputes its copies, which gives None.
        valid = set(compress(held, self.backend.summarize_values(_is_present, held)))
        self.copies[:] = [[copy for copy in copies if copy in valid] for copies in self.copies]
        return all(self.copies)

    def write_slices(self, value: DistributedValue) -> None:
        """Overwrite the leading rows of each slice of `value`, which may have any layout."""
        backend, coordinator = self.backend, value.coordinator
        coordinator.gather(coordinator.apply(len, value))  # runs the calls that compute `value`
        addresses = _locate_slices(backend, value)
        overlaps = find_overlaps(self.column_ranges, value.layout.column_ranges)
        with backend.batch_tasks():
            writes = [
                backend.submit_task(
                    worker, _write_rows, shard_key, value.key, self._select_rows(sources, worker)
                )
                for (worker, shard_key), sources in zip(addresses, overlaps, strict=True)
            ]
        backend.gather_results(writes)

    def gather_array(self) -> np.ndarray:
        """Return the array in this process, for a layout that keeps θ on the coordinator."""
        array = np.empty(self.shape)
        slices = self.backend.gather_results([copies[0] for copies in self.copies])
        for ranges, rows in zip(self.column_ranges, slices, strict=True):
            fill_ranges(array, ranges, _require_present(rows))
        return array

    def _select_rows(
        self, sources: dict[int, list[Overlap]], worker: str
    ) -> list[tuple[WorkerFuture, list[Overlap]]]:
        """Select rows where they are, so that `worker` receives only those that it needs."""
        selections = []
        for index, overlaps in sources.items():
            copy = min(self.copies[index], key=lambda future: future.worker != worker)
            rows = self.backend.submit_task(copy.worker, _take_rows, copy, overlaps)
            selections.append((rows, overlaps))
        return selections


def choose_replica_workers(workers: Sequence[str]) -> dict[str, str]:
    """Map each of the sorted `workers` to another, on another host if there is one."""
    hosts = {worker: urlsplit(worker).hostname for worker in workers}

    @cache
    def list_remote_workers(host: str | None) -> list[str]:
        return [worker for worker in workers if hosts[worker] != host]

    return {
        worker: remote[index % len(remote)]
        if (remote := list_remote_workers(hosts[worker]))
        else workers[(index + 1) % len(workers)]
        for index, worker in enumerate(workers)
    }


def find_overlaps(
    source_ranges: list[list[range]], target_ranges: list[list[range]]
) -> list[dict[int, list[Overlap]]]:
    """Return for each target slice its overlaps, by the index of the source slice."""
    runs = sorted(
        (span.start, span.stop, index, rows.start - span.start)
        for index, ranges in enumerate(source_ranges)
        for span, rows in _pair_with_rows(ranges)
    )
    starts, results = [run[0] for run in runs], []
    for ranges in target_ranges:
        overlaps = defaultdict(list)
        for span, rows in _pair_with_rows(ranges):
            first, last = (bisect_right(starts, column) for column in (span[0], span[-1]))
            for run_start, run_stop, index, source_offset in runs[first - 1 : last]:
                start, stop = max(run_start, span.start), min(run_stop, span.stop)
                source, target = (
                    slice(start + offset, stop + offset)
                    for offset in (source_offset, rows.start - span.start)
                )
                overlaps[index].append((source, target))
        results.append(dict(overlaps))
    return results


def _pair_with_rows(ranges: list[range]) -> list[tuple[range, range]]:
    """Pair each non-empty range of columns with its rows in the slice."""
    pairs = zip(ranges, build_ranges(list(map(len, ranges))), strict=True)
    return [(span, rows) for span, rows in pairs if span]


def _locate_slices(backend: Backend, value: DistributedValue) -> list[tuple[str, Any]]:
    """Return the worker and the key of the shard that owns each slice of `value`."""
    slicing, grid_column_count = value.layout.get_slicing(value.axis), value.layout.shape[1]
    assert slicing
    return [
        backend.shard_addresses[row * grid_column_count + column]
        for row, column in slicing.list_owners()
    ]


# The functions below run on the workers. None stands for a slice that no longer exists.


def _read_slice(shard_key: Any, key: int) -> np.ndarray | None:
    return _call_with_shard(shard_key, lambda shard: shard.get_value(key))


def _take_rows(rows: np.ndarray | None, overlaps: list[Overlap]) -> list[np.ndarray]:
    return [_require_present(rows)[source] for source, _ in overlaps]


def _write_rows(
    shard_key: Any, key: int, selections: list[tuple[list[np.ndarray], list[Overlap]]]
) -> None:
    def write_selections(shard: Shard) -> np.ndarray:
        array = _require_present(shard.get_value(key))
        for parts, overlaps in selections:
            for rows, (_, target) in zip(parts, overlaps, strict=True):
                array[target] = rows
        return array

    _require_present(_call_with_shard(shard_key, write_selections))


def _call_with_shard(shard_key: Any, function: Callable[[Shard], Any]) -> Any:
    """Call `function` in the worker's event loop, where Dask cannot spill the shard meanwhile."""
    worker = distributed.get_worker()

    async def call_function() -> Any:
        if not isinstance(shard := worker.data.get(shard_key), Shard):
            return None
        result = function(shard)
        worker.data[shard_key] = shard  # replaces any copy on disk
        return result

    return sync(worker.loop, call_function)


def _is_present(rows: np.ndarray | None) -> bool:
    return rows is not None


def _require_present(rows: np.ndarray | None) -> np.ndarray:
    if rows is None:
        raise WorkerLostError("lost the state of a worker while restoring a snapshot")
    return rows
