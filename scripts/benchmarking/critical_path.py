"""A model of the speed-up on many workers, from CPU seconds measured on few cores. Linux only.

The critical path is the CPU time of the client, plus the scheduler's, plus the busiest worker's.
It leaves out waiting and the network, so it is a model and not a wall time.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import dask
import dask.array as da
import distributed
import numpy as np
from benchmarking.workloads import (
    MAX_GAP,
    Workload,
    draw_labels,
    make_dense,
    make_factor_data,
    make_sparse_data,
)

from dist_logreg._utils.thread_pool import split_evenly
from dist_logreg.distributed import coordinator
from dist_logreg.distributed.traffic import Traffic
from dist_logreg.fitting import fit, solve
from dist_logreg.optimize import minimize
from dist_logreg.optimize.objective import Objective

_CPU_CLOCK_TYPE = 2  # CPUCLOCK_SCHED, in the encoding of clock_getcpuclockid(3)
# A phase starts when its function is last called. The solves of the start also run iterations.
_PHASE_STARTS = {
    "scatter": (fit, "scatter_arrays"),
    "labels": (fit, "build_problem"),
    "start": (solve, "minimize_objective"),
    "iterations": (minimize, "run_iterations"),
    "result": (Objective, "gather_theta"),
}


def make_tall(rng: np.random.Generator, rows: float, columns: float) -> Workload:
    return make_dense(int(3_000_000 * rows), int(90 * columns), rng)


def make_softmax(rng: np.random.Generator, rows: float, columns: float) -> Workload:
    X, _ = make_factor_data(int(150_000 * rows), int(400 * columns), 8, 1.0, rng)
    return Workload(X, draw_labels(X, rng.standard_normal((X.shape[1], 8)), rng), C=1.0)


def make_wide(rng: np.random.Generator, rows: float, columns: float) -> Workload:
    shape = int(2_400 * rows), int(80_000 * columns)
    return Workload(*make_factor_data(*shape, 20, 0.2, rng), C=0.01)


def make_sparse(rng: np.random.Generator, rows: float, columns: float, **penalty: Any) -> Workload:
    data = make_sparse_data(int(900_000 * rows), int(1_100_000 * columns), 70, rng)
    return Workload(*data, **{"C": 10.0} | penalty)


# Each case is a partition, and a function of a generator and two factors on the shape.
CASES: dict[str, tuple[str, Callable[..., Workload]]] = {
    "tall": ("row", make_tall),
    "softmax": ("row", make_softmax),
    "wide": ("column", make_wide),
    "sparse-row": ("row", make_sparse),
    "sparse-column": ("column", make_sparse),
    "sparse-l1": ("row", partial(make_sparse, C=1.0, l1_ratio=1.0)),
}


@dataclass(frozen=True)
class Measurement:
    """One fit on the cluster. Each array has the CPU seconds of client, scheduler and workers."""

    model: Any
    phases: dict[str, np.ndarray]
    wall_seconds: float
    rounds: list[Traffic]

    @property
    def process_seconds(self) -> np.ndarray:
        return sum(self.phases.values(), np.zeros(1))

    @property
    def critical_seconds(self) -> float:
        client, scheduler, *workers = self.process_seconds
        return client + scheduler + max(workers)

    def format_breakdown(self) -> str:
        """Return a table by phase, for the client, the scheduler and the busiest worker."""
        busiest = 2 + int(self.process_seconds[2:].argmax())
        lines = [f"{'CPU ms':>12} {'client':>9} {'scheduler':>9} {'busiest':>9} {'mean':>9}"]
        for name, seconds in (self.phases | {"total": self.process_seconds}).items():
            cells = *seconds[[0, 1, busiest]], seconds[2:].mean()
            lines.append(f"{name:>12} " + " ".join(f"{1000 * cell:9.0f}" for cell in cells))
        return "\n".join(lines)


def read_cpu_seconds(pids: list[int]) -> np.ndarray:
    """Read the CPU clock of each process, which costs that process nothing."""
    return np.array([time.clock_gettime(~pid << 3 | _CPU_CLOCK_TYPE) for pid in pids])


def persist_workload(client: distributed.Client, workload: Workload, partition: str) -> Workload:
    """Return `workload` as Dask arrays, with one chunk of X on each worker."""
    workers, X = sorted(client.nthreads()), workload.X

    def persist_chunks(chunks: Iterator[Any], axis: int) -> da.Array:
        arrays = []
        for worker, chunk in zip(workers, chunks, strict=True):
            [future] = client.scatter([chunk], [worker], hash=False)
            arrays.append(da.from_delayed(dask.delayed(future), chunk.shape, meta=chunk[:0]))
        array = da.concatenate(arrays, axis).persist()
        distributed.wait(array)
        return array

    row_slices = split_evenly(X.shape[0], len(workers))
    y = persist_chunks((workload.y[rows] for rows in row_slices), 0)
    if partition == "row":
        return replace(workload, X=persist_chunks((X[rows] for rows in row_slices), 0), y=y)
    column_slices = _split_columns(X, len(workers))
    chunks = (X[:, columns].copy() for columns in column_slices)
    return replace(workload, X=persist_chunks(chunks, 1), y=y)


def _split_columns(X: Any, count: int) -> list[slice]:
    """Return ranges of columns with about equally many entries."""
    if isinstance(X, np.ndarray):
        return split_evenly(X.shape[1], count)
    cumulative = np.bincount(X.indices, minlength=X.shape[1]).cumsum()
    starts = cumulative.searchsorted(np.arange(1, count) * X.nnz / count).tolist()
    return list(map(slice, [0, *starts], [*starts, X.shape[1]]))


@contextmanager
def record_phases(pids: list[int]) -> Iterator[dict[str, np.ndarray]]:
    """Yield a dict that afterwards holds the CPU seconds of `pids` in each phase of a fit."""
    starts, phases = dict[str, np.ndarray](), dict[str, np.ndarray]()

    def wrap_function(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(*arguments: Any, **options: Any) -> Any:
            starts[name] = read_cpu_seconds(pids)
            return function(*arguments, **options)

        return call_function

    with ExitStack() as stack:
        for name, (owner, attribute) in _PHASE_STARTS.items():
            wrapper = wrap_function(name, getattr(owner, attribute))
            stack.enter_context(mock.patch.object(owner, attribute, wrapper))
        starts["load"] = read_cpu_seconds(pids)
        yield phases
        end = read_cpu_seconds(pids)
    names = ["load", *_PHASE_STARTS]
    differences = np.diff([*(starts[name] for name in names), end], axis=0)
    phases.update(zip(names, differences, strict=True))


@contextmanager
def record_rounds() -> Iterator[list[Traffic]]:
    """Yield a list that receives the traffic of each round."""
    rounds, count_traffic = list[Traffic](), coordinator.count_traffic

    def record_traffic(*arguments: Any) -> Traffic:
        rounds.append(count_traffic(*arguments))
        return rounds[-1]

    with mock.patch.object(coordinator, "count_traffic", record_traffic):
        yield rounds


def measure_case(
    client: distributed.Client, workload: Workload, partition: str, repeat_count: int
) -> tuple[float, Measurement]:
    """Return the best CPU seconds on one thread, and the best fit on the cluster, alternating."""
    resident = persist_workload(client, workload, partition)
    pids = [os.getpid(), client.run_on_scheduler(os.getpid), *client.run(os.getpid).values()]
    thread_seconds, measurements = [], []
    for _ in range(repeat_count + 1):  # the first pair loads the kernels and opens connections
        with mock.patch.object(distributed.Client, "current", side_effect=ValueError):
            start_time = time.thread_time()  # without the idle client's event loop
            reference = workload.make_estimator(n_jobs=1).fit(workload.X, workload.y)
            thread_seconds.append(time.thread_time() - start_time)
        model, start_time = resident.make_estimator(partition=partition), time.perf_counter()
        with record_phases(pids) as phases, record_rounds() as rounds:
            model.fit(resident.X, resident.y)
        measurements.append(Measurement(model, phases, time.perf_counter() - start_time, rounds))
    best = min(measurements[1:], key=lambda measurement: measurement.critical_seconds)
    error, description = workload.compute_error(best.model, reference)
    if not (best.model.converged_ and reference.converged_ and abs(error) <= 1):
        raise RuntimeError(f"the fits differ by more than a gap of {MAX_GAP}: {description}")
    return min(thread_seconds[1:]), best
