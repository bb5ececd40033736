"""The backend without a cluster: shards are views of the caller's arrays, run on threads."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from dist_logreg._utils.thread_pool import parallel_map
from dist_logreg.distributed.backend import (
    Backend,
    TaskFunction,
    TaskInput,
    WorkerFuture,
    run_single_threaded,
    run_task,
)
from dist_logreg.distributed.coordinator import RoundRunner
from dist_logreg.distributed.execution import run_local_round
from dist_logreg.distributed.local_shard import LocalShard


class ThreadBackend(Backend):
    """Tasks run as soon as they are submitted, so a future's reference is the value itself."""

    def __init__(self, thread_count: int) -> None:
        self.workers = [f"thread-{index}" for index in range(thread_count)]
        self.thread_count = thread_count

    def map_tasks(self, function: TaskFunction, inputs: Iterable[TaskInput]) -> list[WorkerFuture]:
        tasks = dict(enumerate(inputs))

        def run_task_at(index: int) -> WorkerFuture:
            worker, arguments = tasks.pop(index)  # so that they are freed when the task ends
            return self.submit_task(worker, run_single_threaded, function, *arguments)

        return parallel_map(run_task_at, range(len(tasks)))

    def scatter_value(self, worker: str, value: Any) -> WorkerFuture:
        return WorkerFuture(worker, value)

    def compute_delayed(self, delayed_values: Sequence[Any]) -> list[WorkerFuture]:
        import dask

        values = dask.compute(*delayed_values, num_workers=self.thread_count)
        return [WorkerFuture(self.workers[0], value) for value in values]

    def _start_task(
        self, worker: str, function: TaskFunction, template: Any, references: list[Any]
    ) -> Any:
        return run_task(function, template, *references)

    def _fetch_values(self, references: list[Any]) -> list[Any]:
        return references

    def connect_shards(self, shards: Sequence[WorkerFuture]) -> RoundRunner:
        values = self.gather_results(shards)
        return LocalShard(values[0]) if len(values) == 1 else partial(run_local_round, values)
