"""The interface to a set of workers, which are threads or Dask worker processes.

A backend runs two kinds of work. Tasks read, encode and scatter the data; they follow Dask's
futures interface (submit, map, gather, scatter, broadcast). Rounds run the solver on the
scattered shards; `Backend.connect_shards` returns the function that runs one.

A task that fails on bad data returns its exception as its result, and `gather_results` raises it.
If the task raised it, a Dask worker would log it with the task's arguments, the user's data.
"""

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from operator import getitem
from typing import Any

from dist_logreg._utils.thread_pool import use_threads
from dist_logreg.distributed.coordinator import RoundRunner
from dist_logreg.distributed.lineage import ClientLineage, Lineage, RecordedChecksum, TaskLineage
from dist_logreg.distributed.network import Network

TaskFunction = Callable[..., Any]
TaskInput = tuple[str, Sequence[Any]]  # the worker that runs a task, and the task's arguments


@dataclass(frozen=True, eq=False)
class WorkerFuture:
    """A handle on a value on `worker`. The value is freed when the last handle is dropped.

    A task receives the value in place of the future, also inside a list, a tuple or a dict.
    """

    worker: str
    reference: Any  # a `distributed.Future`, or on threads the value itself
    lineage: Lineage | None = None

    def build_input(self, *arguments: Any) -> TaskInput:
        """Return the input of a task that runs on `worker`, with this value as first argument."""
        return self.worker, (self, *arguments)


class WorkerLostError(ConnectionError):
    """A worker or its data was lost. The job can continue after scattering the data again."""


class SchedulerLostError(ConnectionError):
    """The scheduler is unreachable. The job can only be resumed from a checkpoint."""


class WorkersJoinedError(Exception):
    """Ends an attempt, so that the next one scatters the data over the new workers too."""


class Backend(ABC):
    """Runs tasks and rounds. The defaults suit workers that are threads of this process."""

    workers: list[str]
    thread_count: int  # of all workers together
    is_remote = False
    # The worker and Dask key of each shard of the last `connect_shards`, in row-major order.
    shard_addresses: Sequence[tuple[str, Any]] = ()

    # Attempts

    def open_attempt(self) -> AbstractContextManager[None]:
        """Use the cluster's current workers, and on exit release the futures that were created.

        Tasks and rounds run only within this context. `workers` can differ between attempts.
        """
        return nullcontext()

    def retain_futures(self, futures: Iterable[WorkerFuture]) -> None:  # noqa: B027
        """Let `futures` outlive the attempt, until they are dropped or the backend closes."""

    def release_futures(self, futures: Iterable[WorkerFuture]) -> None:  # noqa: B027
        """Free the values of `futures` now, even if other references to them remain."""

    def find_available(self, futures: Sequence[WorkerFuture]) -> list[bool]:
        """Return for each of the retained `futures` whether its worker still holds its value."""
        return [True] * len(futures)

    # Tasks

    def submit_task(self, worker: str, function: TaskFunction, *arguments: Any) -> WorkerFuture:
        """Start `function(*arguments)` on `worker`. `gather_results` raises its data errors."""
        dependencies: list[WorkerFuture] = []
        template = _extract_futures(arguments, dependencies)
        references = [future.reference for future in dependencies]
        lineage = TaskLineage(worker, function, template, [item.lineage for item in dependencies])
        reference = self._start_task(worker, function, template, references)
        return WorkerFuture(worker, reference, lineage)

    def batch_tasks(self) -> AbstractContextManager[None]:
        """Allow the tasks that are submitted within this context to be sent together."""
        return nullcontext()

    def map_tasks(self, function: TaskFunction, inputs: Iterable[TaskInput]) -> list[WorkerFuture]:
        """Start a single-threaded task for each of `inputs`. The results stay on the workers."""
        with self.batch_tasks():
            return [
                self.submit_task(worker, run_single_threaded, function, *arguments)
                for worker, arguments in inputs
            ]

    def wait_for_futures(self, futures: Sequence[WorkerFuture]) -> None:  # noqa: B027
        """Wait until the tasks of `futures` have ended."""

    def gather_results(self, futures: Sequence[WorkerFuture]) -> list[Any]:
        """Wait for `futures` and return their values, or raise the first error among them."""
        results = self._fetch_values([future.reference for future in futures])
        raise_first_error(results)
        return results

    def gather_checksums(self, futures: Sequence[WorkerFuture]) -> list[Any]:
        """Gather tasks that each hash one value, which must match if it is ever recomputed."""
        results = self.gather_results(futures)
        for future, result in zip(futures, results, strict=True):
            task = future.lineage
            assert isinstance(task, TaskLineage)
            if lineage := task.dependencies[0]:
                lineage.checksums.append(RecordedChecksum(task.function, task.template, result))
        return results

    def run_tasks(self, function: TaskFunction, inputs: Iterable[TaskInput]) -> list[Any]:
        """Map `function` over `inputs`, and gather the results."""
        return self.gather_results(self.map_tasks(function, inputs))

    def summarize_values(
        self, function: TaskFunction, futures: Sequence[WorkerFuture], *arguments: Any
    ) -> list[Any]:
        """Return `function(value, *arguments)` for each of `futures`. It must be quick."""
        with self.batch_tasks():
            summaries = [
                self.submit_task(future.worker, function, future, *arguments) for future in futures
            ]
        return self.gather_results(summaries)

    def select_items(self, futures: Sequence[WorkerFuture], key: Any) -> list[WorkerFuture]:
        """Return a future of `value[key]` for the value of each of `futures`."""
        return self.map_tasks(getitem, [future.build_input(key) for future in futures])

    def map_pairs(
        self, function: TaskFunction, inputs: Iterable[TaskInput]
    ) -> tuple[list[WorkerFuture], list[Any]]:
        """Map a `function` that returns (data, summary). Only the summaries are gathered."""
        pairs = self.map_tasks(function, inputs)
        return self.select_items(pairs, 0), self.gather_results(self.select_items(pairs, 1))

    def stream_results(
        self, function: TaskFunction, inputs: Iterable[TaskInput]
    ) -> Iterator[tuple[WorkerFuture, Any]]:
        """Like `map_pairs`, but yield each (data future, summary), in the order of `inputs`.

        At most two tasks per thread are in flight, so memory is bounded and an error ends the
        stream early.
        """
        inputs, pending = iter(inputs), deque[tuple[list[WorkerFuture], list[WorkerFuture]]]()
        # Remote workers compute the next tasks meanwhile. Threads would only hold more results.
        prefetch_count = int(self.is_remote)
        while True:
            pairs = self.map_tasks(function, islice(inputs, self.thread_count))
            if pairs:
                pending.append((self.select_items(pairs, 0), self.select_items(pairs, 1)))
            if not pending:
                return
            must_gather = not pairs or len(pending) > prefetch_count
            del pairs
            if must_gather:
                yield from zip(
                    pending[0][0], self.gather_results(pending.popleft()[1]), strict=True
                )

    @abstractmethod
    def scatter_value(self, worker: str, value: Any) -> WorkerFuture:
        """Send `value` to `worker`."""

    def scatter_reloadable(
        self, worker: str, value: Any, load_value: Callable[[], Any]
    ) -> WorkerFuture:
        """Send `value` to `worker`. If it is lost, `load_value` must return it again."""
        lineage = ClientLineage(worker, load_value)
        return replace(self.scatter_value(worker, value), lineage=lineage)

    def broadcast_value(self, value: Any) -> dict[str, WorkerFuture]:
        """Send `value` to every worker once, for use in many tasks."""
        return {
            worker: self.scatter_reloadable(worker, value, lambda: value) for worker in self.workers
        }

    @abstractmethod
    def compute_delayed(self, delayed_values: Sequence[Any]) -> list[WorkerFuture]:
        """Compute `dask.delayed` values in one graph, on whichever workers Dask chooses."""

    def get_persisted_chunks(self, collection: Any) -> list[Any] | None:
        """Return the keys of a persisted `collection` in row-major order, for `compute_delayed`.

        They need no graph. With None, the caller must use `collection.to_delayed`.
        """
        return None

    @abstractmethod
    def _start_task(
        self, worker: str, function: TaskFunction, template: Any, references: list[Any]
    ) -> Any:
        """Start `run_task(function, template, *references)` on `worker`; return its reference."""

    @abstractmethod
    def _fetch_values(self, references: list[Any]) -> list[Any]:
        """Wait for `references`, and transfer their values to this process."""

    # Shards

    @abstractmethod
    def connect_shards(self, shards: Sequence[WorkerFuture]) -> RoundRunner:
        """Wait for `shards`. Return the function that runs a round on them and keeps them alive."""

    def is_resident(self, collection: Any) -> bool:
        """Whether `collection` is persisted on the workers, which then account for its memory."""
        return False

    def create_scratch_directory(self, worker: str) -> str:
        """Create a directory on `worker`, which is removed when the backend or client closes."""
        raise NotImplementedError

    # Cluster state

    def get_network(self) -> Network | None:
        """Return the measured latency and bandwidth, or None within one process."""
        return None

    def should_rebalance(self) -> bool:
        """Whether enough workers have joined to repay scattering the data again."""
        return False


def group_by_thread(
    backend: Backend, futures: Sequence[WorkerFuture]
) -> list[tuple[str, list[WorkerFuture]]]:
    """Divide `futures` among the threads of the workers that hold them, for one task each."""
    by_worker: dict[str, list[WorkerFuture]] = {}
    for future in futures:
        by_worker.setdefault(future.worker, []).append(future)
    thread_count = max(1, backend.thread_count // len(by_worker))
    return [
        (worker, held[index::thread_count])
        for worker, held in by_worker.items()
        for index in range(min(thread_count, len(held)))
    ]


@dataclass(frozen=True, slots=True)
class _Placeholder:
    index: int  # into the dependencies of a task


def _replace_instances(argument: Any, type_: type, convert: Callable[[Any], Any]) -> Any:
    """Return `argument` with `convert` applied to each `type_`, also in lists, tuples and dicts."""
    if isinstance(argument, type_):
        return convert(argument)
    if type(argument) in (list, tuple):
        return type(argument)([_replace_instances(item, type_, convert) for item in argument])
    if type(argument) is dict:
        return {key: _replace_instances(item, type_, convert) for key, item in argument.items()}
    return argument


def _extract_futures(arguments: Any, dependencies: list[WorkerFuture]) -> Any:
    """Move the futures in `arguments` to `dependencies`. Return a template with placeholders."""

    def extract_future(future: WorkerFuture) -> _Placeholder:
        dependencies.append(future)
        return _Placeholder(len(dependencies) - 1)

    return _replace_instances(arguments, WorkerFuture, extract_future)


def fill_template(template: Any, dependencies: Sequence[Any]) -> Any:
    """Return the arguments of a task: `template`, with `dependencies` for its placeholders."""
    return _replace_instances(template, _Placeholder, lambda item: dependencies[item.index])


def raise_first_error(results: Sequence[Any]) -> None:
    for result in results:
        if isinstance(result, Exception):
            raise result


def run_task(function: TaskFunction, template: Any, *dependencies: Any) -> Any:
    """Return the result of `function`, its data error, or the error of one of `dependencies`."""
    try:
        raise_first_error(dependencies)
        return function(*fill_template(template, dependencies))
    except (ValueError, OSError, MemoryError) as error:
        return error.with_traceback(None)  # the frames would keep `dependencies` alive


def run_single_threaded(function: TaskFunction, *arguments: Any) -> Any:
    """Run one of many parallel tasks, and release the buffers that it used for parsing."""
    try:
        with use_threads(1):
            return function(*arguments)
    finally:
        release_arrow_memory()


def release_arrow_memory() -> None:
    """Return Arrow's unused buffers to the operating system, without importing pyarrow."""
    # Another thread may be importing pyarrow, which then lacks the attribute.
    if get_memory_pool := getattr(sys.modules.get("pyarrow"), "default_memory_pool", None):
        get_memory_pool().release_unused()
