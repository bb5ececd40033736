"""Dask tasks that are pinned to workers, and the backend's own functions that run on workers."""

import asyncio
import pickle
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import distributed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from dask.utils import funcname
from distributed.protocol.pickle import dumps

from dist_logreg.distributed.backend import TaskFunction, run_task
from dist_logreg.distributed.dask.calls import run_on_workers
from dist_logreg.distributed.dask.monitor import trim_heap

_KEEP_ALIVE_POLL_SECONDS, _SCRATCH_POLL_SECONDS = 0.25, 0.1


class TaskSubmitter:
    """Sends tasks in batches. For the scheduler, each graph costs more than each task in it."""

    def __init__(self, client: distributed.Client, validate_tasks: Callable[[Any], None]) -> None:
        self._validate_tasks = validate_tasks
        self._client, self._batch_depth = client, 0
        # The future is kept, since its release must not reach the scheduler before its task.
        self._pending: list[tuple[str, Task, distributed.Future]] = []

    @contextmanager
    def batch_tasks(self) -> Iterator[None]:
        """Hold back the tasks until the outermost context exits or `flush_tasks` is called."""
        self._batch_depth += 1
        try:
            yield
            if self._batch_depth == 1:
                self.flush_tasks()
        finally:
            self._batch_depth -= 1
            if not self._batch_depth:
                self._pending.clear()

    def submit_task(
        self, worker: str, function: TaskFunction, template: Any, dependencies: list[Any]
    ) -> distributed.Future:
        key = f"dist-logreg-{funcname(function)}-{uuid.uuid4().hex}"
        task = Task(key, run_task, function, template, *dependencies)
        future: distributed.Future = distributed.Future(key, self._client)
        with self.batch_tasks():
            self._pending.append((worker, task, future))
        return future

    def flush_tasks(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            self._validate_tasks([task for _, task, _ in pending])
            workers = {task.key: worker for worker, task, _ in pending}
            layer = MaterializedLayer(
                {task.key: task for _, task, _ in pending}, annotations={"workers": workers.get}
            )
            graph = HighLevelGraph({"dist-logreg": layer}, {"dist-logreg": set()})
            self._client.get(graph, list(workers), sync=False, fifo_timeout="100 ms")


async def fetch_summaries(
    client: distributed.Client,
    locations: Sequence[tuple[str, Any]],
    function: TaskFunction,
    arguments: Sequence[Any],
) -> list[Any] | None:
    """Return `function(value, *arguments)` for each (worker, key), or None if one is absent."""
    keys_by_worker: dict[str, list[Any]] = {}
    for worker, key in locations:
        keys_by_worker.setdefault(worker, []).append(key)
    calls = (
        run_on_workers(client, [worker], _summarize_local_values, keys, function, arguments)
        for worker, keys in keys_by_worker.items()
    )
    try:
        replies = await asyncio.gather(*calls)
    except OSError:  # a worker is unreachable
        return None
    summaries = {key: value for [reply] in replies for key, value in pickle.loads(reply).items()}
    if any(key not in summaries for _, key in locations):
        return None
    return [summaries[key] for _, key in locations]


# The functions below run on the workers.


async def _summarize_local_values(
    keys: list[Any],
    function: TaskFunction,
    arguments: Sequence[Any],
    dask_worker: distributed.Worker,
) -> bytes:
    def summarize_value(value: Any) -> Any:
        if isinstance(value, Exception):
            return value
        return run_task(lambda: function(value, *arguments), ())

    summaries, loop = {}, asyncio.get_running_loop()
    for key in keys:  # one at a time, since Dask may have to read each from disk
        if key in dask_worker.data:
            summaries[key] = await loop.run_in_executor(
                dask_worker.executor, summarize_value, dask_worker.data[key]
            )
    return dumps(summaries)


def create_scratch_directory() -> str:
    return tempfile.mkdtemp(prefix="dist-logreg-", dir=distributed.get_worker().local_directory)


def keep_worker_busy(key: str, scratch_directory: str | None = None) -> None:
    """Run for as long as this worker holds `key`, and then remove `scratch_directory`.

    Rounds are not tasks, so without this one an adaptive cluster would retire the worker as idle.
    The task takes a key, since a future would be a dependency that Dask could never release.
    """
    worker = distributed.get_worker()
    distributed.secede()
    while key in worker.data and worker.status.name in ("running", "paused"):
        if scratch_directory:  # X is on disk because memory is scarce
            trim_heap()
        time.sleep(_SCRATCH_POLL_SECONDS if scratch_directory else _KEEP_ALIVE_POLL_SECONDS)
    if scratch_directory:
        shutil.rmtree(scratch_directory, ignore_errors=True)
