"""The backend for a Dask cluster: tasks are pinned to workers, and shards are futures.

All state of a fit lives inside the shard futures, so releasing them, or losing the client,
frees it.
"""

import math
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import distributed
from dask import is_dask_collection
from dask.core import flatten

from dist_logreg.distributed.backend import Backend, TaskFunction, WorkerFuture, raise_first_error
from dist_logreg.distributed.coordinator import RoundRunner
from dist_logreg.distributed.dask import connection, packages, tasks
from dist_logreg.distributed.dask.monitor import ClusterMonitor
from dist_logreg.distributed.dask.rounds import DaskRoundRunner
from dist_logreg.distributed.execution import ShardResponse
from dist_logreg.distributed.lineage import DelayedLineage
from dist_logreg.distributed.local_cluster.cluster import LocalClient
from dist_logreg.distributed.local_cluster.transfer import send_value
from dist_logreg.distributed.network import Network
from dist_logreg.distributed.shard import ShardRequest
from dist_logreg.linalg.conversion import count_array_bytes

# A fit this short ends before an adaptive cluster can retire a worker, and needs no keep-alive.
_SHORT_FIT_SECONDS = 0.3
# The data is scattered again once the worker count has grown by `_MIN_GROWTH_FACTOR`.
_MIN_GROWTH_FACTOR, _GROWTH_POLL_SECONDS = 1.2, 2.0
# In each attempt, this many bytes of arrays travel inside task graphs, which the scheduler holds.
# A task that shares a graph costs a fraction of a transfer's calls.
_MAX_GRAPH_ARRAY_BYTES = 1 << 19


class DaskBackend(Backend):
    """Uses the workers of `client`, with at most `thread_limit` threads on each."""

    is_remote = True

    def __init__(self, client: distributed.Client, thread_limit: int | None) -> None:
        self._client, self._thread_limit = client, thread_limit
        self._submitter = tasks.TaskSubmitter(client, self._require_packages)
        # A traceback can keep a dropped future alive, so those that remain are released explicitly:
        # `_futures` at the end of an attempt, and `_retained_futures` by `close`.
        self._futures = weakref.WeakSet[distributed.Future]()
        # Maps to the worker's local directory, since a restarted worker may keep its address.
        self._retained_futures = weakref.WeakKeyDictionary[distributed.Future, str | None]()
        self._inherited_scratch_futures: list[WorkerFuture] = []

    @contextmanager
    def open_attempt(self) -> Iterator[None]:
        """Raise `WorkerLostError` or `SchedulerLostError` for an exception that a loss caused."""
        self._track_workers()
        try:
            if not isinstance(self._client, LocalClient):  # it runs the caller's own installation
                connection.get_or_compute(connection.check_packages, self._client, self.monitor)
            yield
        except Exception as error:
            # The next attempt keeps the surviving blocks in their files.
            self._inherited_scratch_futures += self._live_scratch_futures
            self.retain_futures(self._inherited_scratch_futures)
            self.monitor.raise_if_lost(error)
            raise
        finally:
            _release_futures(list(self._futures))

    def retain_futures(self, futures: Iterable[WorkerFuture]) -> None:
        for future in futures:
            if future.reference in self._futures:
                self._futures.remove(future.reference)
                self._retained_futures[future.reference] = self._get_local_directory(future.worker)

    def release_futures(self, futures: Iterable[WorkerFuture]) -> None:
        for future in futures:
            future.reference.release()

    def find_available(self, futures: Sequence[WorkerFuture]) -> list[bool]:
        holders = self._fetch_holders([future.reference for future in futures])
        return [
            future.worker in workers
            and self._retained_futures.get(future.reference, "")
            == self._get_local_directory(future.worker)
            for future, workers in zip(futures, holders, strict=True)
        ]

    def close(self) -> None:
        _release_futures([*self._futures, *self._retained_futures])

    def _require_packages(self, value: Any) -> None:
        if not isinstance(self._client, LocalClient):
            checked = connection.get_or_compute(
                connection.check_packages, self._client, self.monitor
            )
            packages.require_packages(self._client, self.monitor, value, checked)

    def _get_local_directory(self, worker: str) -> str | None:
        return self.monitor.workers.get(worker, {}).get("local_directory")

    def _track_workers(self) -> None:
        client, thread_limit = self._client, self._thread_limit
        self._scratch_futures: list[WorkerFuture] = []  # until `connect_shards` takes them over
        self._live_scratch_futures = weakref.WeakSet[WorkerFuture]()
        self.monitor, self._inline_budget = ClusterMonitor(client), _MAX_GRAPH_ARRAY_BYTES
        while not self.monitor.track_current_workers():
            self._worker_request = connection.wait_for_first_worker(client)
            self._futures.add(self._worker_request)
        thread_counts = {worker: info["nthreads"] for worker, info in self.monitor.workers.items()}
        self._round_thread_counts = {
            worker: min(count, thread_limit or count) for worker, count in thread_counts.items()
        }
        self.workers, self.thread_count = sorted(thread_counts), sum(thread_counts.values())
        self._start_time, self._next_poll_time = time.monotonic(), math.inf

    def scatter_value(self, worker: str, value: Any) -> WorkerFuture:
        if (byte_count := count_array_bytes(value)) <= self._inline_budget:
            self._inline_budget -= int(byte_count)
            # The copy is aligned, whereas the original may lie anywhere in a message's buffer.
            return WorkerFuture(worker, self._start_task(worker, deepcopy, (value,), []))
        self._submitter.flush_tasks()  # so that the workers run them during the transfer
        while True:
            try:
                future = self.monitor.run_monitored(lambda: self._send_value(worker, value))
            except TimeoutError:  # a paused worker accepts no data
                self.monitor.require_running_workers()
            else:
                self._futures.add(future)
                return WorkerFuture(worker, future)

    async def _send_value(self, worker: str, value: Any) -> distributed.Future:
        client = self._client
        if isinstance(client, LocalClient) and (future := await send_value(client, worker, value)):
            return future
        [future] = await client.scatter([value], [worker], hash=False, timeout=1, asynchronous=True)
        return future

    def compute_delayed(self, delayed_values: Sequence[Any]) -> list[WorkerFuture]:
        lazy_values = list(filter(is_dask_collection, delayed_values))
        self._require_packages(lazy_values)
        computed = iter(self._client.compute(lazy_values) if lazy_values else ())
        # A persisted chunk gets a future of its own, so that nothing refers to the caller's.
        futures: list[distributed.Future] = [
            next(computed) if is_dask_collection(value) else distributed.Future(value, self._client)
            for value in delayed_values
        ]
        self._futures.update(futures)
        self._wait_for_references(futures)
        # A holder may be closing, and then runs no more tasks. Dask moves or recomputes the value.
        owners = [
            min(filter(self.monitor.workers.__contains__, workers), default=self.workers[0])
            for workers in self._fetch_holders(futures)
        ]
        return [
            WorkerFuture(owner, future, DelayedLineage(owner, delayed))
            for owner, future, delayed in zip(owners, futures, delayed_values, strict=True)
        ]

    def get_persisted_chunks(self, collection: Any) -> list[Any] | None:
        futures = _find_persisted_futures(collection)
        if futures and all(future.client is self._client for future in futures):
            return [future.key for future in futures]
        return None  # only its own client receives the status of a future

    def batch_tasks(self) -> AbstractContextManager[None]:
        return self._submitter.batch_tasks()

    def _start_task(
        self, worker: str, function: TaskFunction, template: Any, references: list[Any]
    ) -> distributed.Future:
        future = self._submitter.submit_task(worker, function, template, references)
        self._futures.add(future)
        return future

    def summarize_values(
        self, function: TaskFunction, futures: Sequence[WorkerFuture], *arguments: Any
    ) -> list[Any]:
        """Call each worker once, which costs the scheduler far less than a task for each value."""
        self.wait_for_futures(futures)
        locations = [(future.worker, future.reference.key) for future in futures]
        summaries = self.monitor.run_monitored(
            partial(tasks.fetch_summaries, self._client, locations, function, arguments)
        )
        if summaries is None:  # Dask has moved or lost a value, and a task waits for it
            return super().summarize_values(function, futures, *arguments)
        raise_first_error(summaries)
        return summaries

    def wait_for_futures(self, futures: Sequence[WorkerFuture]) -> None:
        self._wait_for_references([future.reference for future in futures])

    def _fetch_values(self, references: list[Any]) -> list[Any]:
        self._wait_for_references(references)
        # A canceled gather logs tracebacks. It ends by itself once the futures are released.
        start_gather = partial(self._client.gather, references, asynchronous=True)
        return self.monitor.run_monitored(start_gather, may_cancel=False)

    def connect_shards(self, shards: Sequence[WorkerFuture]) -> RoundRunner:
        keys = self._locate_shards(shards)
        self.shard_addresses = [(shard.worker, shard.reference.key) for shard in shards]
        runner = DaskRoundRunner(self._client, self.monitor, keys, self._round_thread_counts)
        # The closure below keeps these futures alive for as long as the coordinator holds it.
        retained_futures, self._scratch_futures = [*shards, *self._scratch_futures], []
        now = time.monotonic()
        idle_workers = {} if isinstance(self._client, LocalClient) else dict(keys)  # never adaptive
        # Scattering again pays only if the fit has already run twice as long as scattering took.
        self._next_poll_time = now + max(_GROWTH_POLL_SECONDS, 2 * (now - self._start_time))

        def run_round(requests: list[ShardRequest]) -> list[ShardResponse]:
            if idle_workers and time.monotonic() > self._start_time + _SHORT_FIT_SECONDS:
                with self.batch_tasks():
                    retained_futures.extend(
                        self.submit_task(worker, tasks.keep_worker_busy, min(worker_keys.values()))
                        for worker, worker_keys in idle_workers.items()
                    )
                idle_workers.clear()
            return runner(requests)

        return run_round

    def _locate_shards(self, shards: Sequence[WorkerFuture]) -> dict[str, dict[int, Any]]:
        """Wait for `shards`, and return for each worker its shards' Dask keys, by shard index."""
        keys: dict[str, dict[int, Any]] = {}
        self.wait_for_futures(shards)
        for index, shard in enumerate(shards):
            # Dask reports the type of each result, so a shard never has to be transferred.
            if issubclass(shard.reference.type or object, Exception):
                self.gather_results([shard])  # raises the error
            keys.setdefault(shard.worker, {})[index] = shard.reference.key
        return keys

    def is_resident(self, collection: Any) -> bool:
        return bool(_find_persisted_futures(collection))

    def create_scratch_directory(self, worker: str) -> str:
        future = self.submit_task(worker, tasks.create_scratch_directory)
        [directory] = self.gather_results([future])
        cleanup = self.submit_task(worker, tasks.keep_worker_busy, future.reference.key, directory)
        self._scratch_futures += [future, cleanup]
        self._live_scratch_futures.update([future, cleanup])
        return directory

    def get_network(self) -> Network:
        return connection.get_or_compute(connection.measure_network, self._client, self.monitor)

    def should_rebalance(self) -> bool:
        if time.monotonic() < self._next_poll_time:
            return False
        self._next_poll_time = time.monotonic() + _GROWTH_POLL_SECONDS
        # This query costs the scheduler far less than `poll_cluster`, which then confirms it.
        thread_counts = self.monitor.run_monitored(self._client.scheduler.ncores)
        min_count = _MIN_GROWTH_FACTOR * len(self.workers)
        return len(thread_counts) >= min_count and len(self.monitor.poll_cluster()) >= min_count

    def _fetch_holders(self, futures: list[distributed.Future]) -> list[list[str]]:
        """Return for each of `futures` the workers that hold its value."""
        keys = [future.key for future in futures]
        holders = self.monitor.run_monitored(lambda: self._client.scheduler.who_has(keys=keys))
        return [holders[key] for key in keys]

    def _wait_for_references(self, futures: list[distributed.Future]) -> None:
        self._submitter.flush_tasks()
        # `distributed.wait` needs a default client, and never returns for a task that is pinned
        # to a dead worker.
        for future in futures:
            while not future.done():
                try:
                    future.exception(timeout=1)
                except TimeoutError:
                    self.monitor.require_running_workers()
            if future.status != "finished":
                future.result()  # raises the task's exception, or `CancelledError`


def _find_persisted_futures(collection: Any) -> list[distributed.Future] | None:
    """Return the future of each chunk of `collection`, or None unless all are persisted."""
    futures = {future.key: future for future in distributed.futures_of(collection)}
    keys = list(flatten(collection.__dask_keys__())) if futures else []
    return [futures[key] for key in keys] if keys and futures.keys() >= set(keys) else None


def _release_futures(futures: list[distributed.Future]) -> None:
    for future in futures:
        future.release()
