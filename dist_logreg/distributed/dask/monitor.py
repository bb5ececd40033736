"""Detect lost, paused and unresponsive workers, and a lost scheduler, so that no wait hangs."""

import asyncio
import ctypes
import gc
import math
import sys
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import distributed

from dist_logreg._utils.messages import log_warning
from dist_logreg.distributed.backend import (
    SchedulerLostError,
    WorkerLostError,
    release_arrow_memory,
)

_CHECK_INTERVAL_SECONDS, _POLL_SECONDS = 1.0, 0.1
HEARTBEAT_WARNING_SECONDS = 15  # a worker with no heartbeat for this long is logged
_SCHEDULER_TIMEOUT_SECONDS = 60  # a scheduler with no response for this long counts as lost
_PAUSE_TIMEOUT_SECONDS = 60
# A nanny restarts its worker in about 2 s. Continuing without it would load the data twice.
_REPLACEMENT_TIMEOUT_SECONDS = 5
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Make glibc return freed memory, which Dask would count against the worker's limit."""
    getattr(_LIBC, "malloc_trim", int)(0)


def release_memory() -> None:
    gc.collect()
    release_arrow_memory()
    trim_heap()


class ClusterMonitor:
    """Tracks the workers of one backend, by polling the scheduler while the client waits."""

    def __init__(self, client: distributed.Client) -> None:
        self._client = client
        self.workers: dict[str, Any] = {}  # the scheduler's information on each tracked worker
        self._scheduler_address = client.scheduler.address if client.scheduler else None
        # For each worker: the scheduler's time of its last heartbeat, and our time of seeing it.
        self._heartbeats: dict[str, tuple[float, float]] = {}
        self._pause_times: dict[str, float] = {}

    def track_current_workers(self) -> bool:
        """Set `workers` to the cluster's current workers, and return whether there are any."""
        self._require_scheduler()
        self.workers = self._client.sync(self._fetch_workers)
        return bool(self.workers)

    def run_monitored(self, start: Callable[[], Any], may_cancel: bool = True) -> Any:
        """Await `start()` in the client's event loop, and raise if a tracked worker is lost."""
        return self._client.sync(self._await_monitored, start, may_cancel)

    def poll_cluster(self) -> set[str]:
        """Return all of the cluster's workers, or raise if a tracked one is lost."""
        self._require_scheduler()
        return self._client.sync(self._poll_cluster)

    def require_running_workers(self) -> None:
        """Raise if a worker is lost or stays paused. A paused worker runs no tasks."""
        self.poll_cluster()
        if paused_workers := list(self._pause_times):
            self.run_monitored(lambda: self._client.run(release_memory, workers=paused_workers))
        for worker, pause_time in list(self._pause_times.items()):
            if time.monotonic() - pause_time > _PAUSE_TIMEOUT_SECONDS:
                raise MemoryError(
                    f"worker {worker} has been paused for {_PAUSE_TIMEOUT_SECONDS} s for lack of "
                    "memory; its local directory may be full, or its memory limit too low"
                )

    def raise_if_lost(self, error: Exception) -> None:
        """If a loss caused `error`, wait for replacement workers and raise `WorkerLostError`."""
        loss = None
        if isinstance(error, WorkerLostError):
            loss = error
        elif isinstance(error, distributed.KilledWorker):
            loss = WorkerLostError("the workers that ran a task died")
        elif isinstance(error, CancelledError):
            loss = WorkerLostError(
                "lost data that Dask cannot recompute, such as a scattered chunk"
            )
        if loss or isinstance(error, OSError):
            time.sleep(_POLL_SECONDS)  # the scheduler may not have noticed the loss yet
        try:
            self.poll_cluster()
        except WorkerLostError as named_loss:
            loss = named_loss
        if loss:
            deadline = time.monotonic() + _REPLACEMENT_TIMEOUT_SECONDS
            while time.monotonic() < deadline and len(self._client.sync(self._fetch_workers)) < len(
                self.workers
            ):
                time.sleep(_POLL_SECONDS)
            raise loss

    async def _await_monitored(self, start: Callable[[], Any], may_cancel: bool) -> Any:
        task = asyncio.ensure_future(start())
        try:
            # `asyncio.wait` returns (done, pending), and does not cancel the task on a timeout.
            while not (await asyncio.wait([task], timeout=_CHECK_INTERVAL_SECONDS))[0]:
                await self._poll_cluster()
            return task.result()
        finally:
            # Retrieve the exception of an abandoned task, which asyncio would otherwise log.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            if may_cancel:
                task.cancel()

    async def _poll_cluster(self) -> set[str]:
        current_workers, now = await self._fetch_workers(), time.monotonic()
        if lost := sorted(self.workers.keys() - current_workers.keys()):
            raise WorkerLostError(f"lost worker{'s' * (len(lost) > 1)} {', '.join(lost)}")
        self._pause_times = {
            worker: self._pause_times.get(worker, now)
            for worker in self.workers
            if current_workers[worker]["status"] == "paused"
        }
        for worker in self.workers:
            heartbeat = current_workers[worker]["last_seen"]
            previous_heartbeat, seen_time = self._heartbeats.get(worker, (None, now))
            if heartbeat != previous_heartbeat:
                self._heartbeats[worker] = heartbeat, now
            elif now - seen_time > HEARTBEAT_WARNING_SECONDS:
                log_warning(
                    f"waiting for worker {worker}, with no heartbeat for {now - seen_time:.0f} s"
                )
                self._heartbeats[worker] = heartbeat, math.inf  # warn only once
        return set(current_workers)

    async def _fetch_workers(self) -> dict[str, Any]:
        """Return the scheduler's workers, except closing ones, which accept no more data."""
        self._require_scheduler()
        task = asyncio.ensure_future(self._client.scheduler.identity(n_workers=-1))
        try:
            for _ in range(int(_SCHEDULER_TIMEOUT_SECONDS / _POLL_SECONDS)):
                if (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                    return {
                        worker: info
                        for worker, info in task.result()["workers"].items()
                        if not info["status"].startswith(("closing", "closed"))
                    }
                self._require_scheduler()
        except OSError as error:
            raise self._build_scheduler_error() from error
        finally:
            task.cancel()
        raise self._build_scheduler_error()

    def _require_scheduler(self) -> None:
        if self._client.status != "running":
            raise self._build_scheduler_error()

    def _build_scheduler_error(self) -> SchedulerLostError:
        return SchedulerLostError(f"the Dask scheduler at {self._scheduler_address} is unreachable")
