"""Time dist-logreg's fits with default settings, on threads and on a local cluster."""

import ctypes
import re
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import dask.array as da
import distributed
import numpy as np
import scipy.sparse
from benchmarking.peer_timing import REPEATS, WARM_UP_SECONDS
from benchmarking.workloads import Workload

from dist_logreg import local_cluster
from dist_logreg._utils.thread_pool import (
    get_default_thread_count,
    parallel_map,
    split_evenly,
    use_threads,
)
from dist_logreg.linalg.conversion import as_block


@dataclass(frozen=True)
class Timing:
    model: Any
    seconds: float
    first_seconds: float  # of the first fit, including kernel compilation or loading
    extra_memory: float  # peak over all processes, as a fraction of the size of X


def time_on_threads(workload: Workload) -> Timing:
    return _time_fit(workload, workload.wrap(workload.X), workload.y, lambda probe: probe())


def time_on_cluster(workload: Workload, worker_count: int) -> dict[str, Timing]:
    """Time a fit with X sent from the client ("fed") and with X persisted ("resident").

    X is persisted in the layout that `partition="auto"` chose for the first fit.
    """

    def sum_over_processes(probe: Callable[[], int]) -> int:
        return probe() + sum(client.run(probe).values())

    with local_cluster(worker_count, threads_per_worker=1) as client:
        from_client = _time_fit(workload, workload.wrap(workload.X), workload.y, sum_over_processes)
        X, y = persist_workload(client, workload, from_client.model.partition_)
        return {"fed": from_client, "resident": _time_fit(workload, X, y, sum_over_processes)}


def persist_workload(
    client: distributed.Client, workload: Workload, grid_shape: tuple[int, int]
) -> Any:
    X = _scatter_matrix(client, workload.X, *grid_shape)
    y = da.from_array(workload.y, chunks=X.chunks[:1]).persist()
    distributed.wait(y)
    return X, y


def estimate_read_seconds(X: Any) -> float:
    """Return the time to read `X` once at the measured memory bandwidth."""
    return as_block(X).nbytes / _measure_bandwidth()


@cache
def _measure_bandwidth() -> float:
    """Return bytes per second, from the fastest of ten passes over 1 GB on all cores."""
    values = np.ones(1 << 27)
    chunks = np.array_split(values, get_default_thread_count())
    with use_threads(len(chunks)):
        read_chunks = partial(parallel_map, lambda chunk: chunk.dot(chunk), chunks)
        return values.nbytes / min(timeit.repeat(read_chunks, number=1, repeat=10))


def _scatter_matrix(
    client: distributed.Client, X: Any, grid_rows: int, grid_columns: int
) -> da.Array:
    is_sparse, workers = scipy.sparse.issparse(X), iter(client.nthreads())
    column_slices = split_evenly(X.shape[1], grid_columns)
    if is_sparse:
        ends = np.cumsum(X.getnnz(axis=0)).searchsorted(
            X.nnz * np.arange(1, grid_columns) / grid_columns
        )
        column_slices = list(map(slice, [0, *ends], [*ends, X.shape[1]]))

    def scatter_chunk(chunk: Any) -> da.Array:
        [future] = client.scatter([chunk.copy()], workers=[next(workers)], hash=False)
        return da.from_delayed(future, chunk.shape, meta=chunk[:0, :0])

    chunk_rows = [
        [scatter_chunk(X[row_slice, column_slice]) for column_slice in column_slices]
        for row_slice in split_evenly(X.shape[0], grid_rows)
    ]
    array = da.block(chunk_rows).persist()
    distributed.wait(array)
    return array


def _time_fit(
    workload: Workload, X: Any, y: Any, sum_over_processes: Callable[[Any], int]
) -> Timing:
    model = workload.make_estimator()

    def time_once() -> float:
        start_time = time.perf_counter()
        model.fit(X, y)
        return time.perf_counter() - start_time

    warm_up_deadline, first_seconds = time.perf_counter() + WARM_UP_SECONDS, time_once()
    while time.perf_counter() < warm_up_deadline:
        time_once()
    baseline_memory = sum_over_processes(_reset_peak_memory)
    seconds = [time_once()]
    extra_memory = (sum_over_processes(get_peak_memory) - baseline_memory) / as_block(
        workload.X
    ).nbytes
    seconds += [time_once() for _ in range(REPEATS - 1)]
    return Timing(model, statistics.median(seconds), first_seconds, extra_memory)


def get_peak_memory(pid: int | str = "self") -> int:
    """Return the peak resident set size of a process, in bytes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def _reset_peak_memory() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # memory retained from earlier fits would hide the peak
    Path("/proc/self/clear_refs").write_text("5")
    return get_peak_memory()
