"""The local cluster of a command, which starts while the command imports and validates."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from dist_logreg._utils.messages import format_bytes
from dist_logreg.distributed.local_cluster.process import ClusterProcess, get_default_worker_count

_CLIENT_BYTES = 500 << 20  # of the command's process and the scheduler's
_BYTES_PER_THREAD = 1 << 30  # Dask cannot spill a worker's libraries, or a running task's data


class CommandCluster:
    """The cluster that a command runs on, if any. `stack` stops a local one."""

    def __init__(self, stack: ExitStack, is_selected: bool) -> None:
        self._stack, self.is_selected = stack, is_selected
        self._process: ClusterProcess | None = None

    def start_process(
        self, workers: int | None, threads: int | None = None, memory_limit: str | int = "auto"
    ) -> None:
        process = ClusterProcess(workers, threads, memory_limit)
        self._process, self.is_selected = self._stack.enter_context(closing(process)), True

    def select_by_memory(self, required_bytes: float) -> str:
        """Start a local cluster unless `required_bytes` are available. Describe the choice."""
        from dist_logreg._utils.memory import get_available_memory

        available_bytes = get_available_memory()
        reason = "the size of the data is unknown"
        if math.isfinite(required_bytes):
            reason = (
                f"it needs up to about {format_bytes(int(required_bytes))} of memory, "
                f"and {format_bytes(available_bytes)} is available"
            )
        if required_bytes <= available_bytes:
            return f"training on threads: {reason}"
        from dask.system import CPU_COUNT

        cluster_bytes = max(_BYTES_PER_THREAD, available_bytes - _CLIENT_BYTES)
        max_threads = cluster_bytes // _BYTES_PER_THREAD
        worker_count = min(get_default_worker_count(), max_threads)
        threads_per_worker = max(1, min(CPU_COUNT, max_threads) // worker_count)
        self.start_process(worker_count, threads_per_worker, cluster_bytes // worker_count)
        return f"training on a local cluster that spills to disk: {reason}"

    def connect_client(self) -> None:
        """Wait for the local cluster, if one was started, and make its client the current one."""
        if self._process:
            from dist_logreg.distributed.local_cluster.cluster import LocalClient

            self._stack.enter_context(LocalClient(self._process))


@contextmanager
def start_cluster(
    workers: int | None, scheduler: str | None, *, is_default: bool
) -> Iterator[CommandCluster]:
    """Start a local cluster if the flags ask for one.

    `is_default` says whether the command uses a local cluster when neither flag is set.
    """
    if workers is not None and scheduler is not None:
        raise ValueError("set --workers or --scheduler, not both")
    with ExitStack() as stack:
        cluster = CommandCluster(stack, is_selected=(workers, scheduler) != (None, None))
        if scheduler is None and (is_default if workers is None else workers):
            cluster.start_process(workers)
        yield cluster
