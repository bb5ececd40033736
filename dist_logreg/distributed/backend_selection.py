"""Choose and open the backend of a job."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from dist_logreg._utils.thread_pool import get_default_thread_count, use_threads
from dist_logreg.distributed.backend import Backend
from dist_logreg.distributed.threads import ThreadBackend


@contextmanager
def open_backend(
    scheduler: str | None, n_jobs: int | None, use_client: bool = True
) -> Iterator[Backend]:
    """Yield the backend of `connect_backend`, within a single attempt."""
    with connect_backend(scheduler, n_jobs, use_client) as backend, backend.open_attempt():
        yield backend


@contextmanager
def connect_backend(
    scheduler: str | None, n_jobs: int | None, use_client: bool = True
) -> Iterator[Backend]:
    """Use `scheduler`; else the current Dask client, if `use_client`; else this process's threads.

    `n_jobs` limits the threads of each process. A negative value counts back from the number of
    cores, as in joblib. The caller must enter `Backend.open_attempt` for each attempt.
    """
    thread_count = get_default_thread_count()
    thread_limit = None if n_jobs in (None, -1) else n_jobs
    if thread_limit is not None:
        thread_limit = thread_limit if thread_limit > 0 else max(1, thread_count + 1 + thread_limit)
        thread_count = min(thread_count, thread_limit)
    with use_threads(thread_count), ExitStack() as stack:
        backend: Backend = ThreadBackend(thread_count)
        # If `distributed` is not imported there is no client, and its slow import is avoided.
        if scheduler is not None or (use_client and "distributed" in sys.modules):
            from dist_logreg.distributed.dask.backend import DaskBackend
            from dist_logreg.distributed.dask.connection import open_client

            if client := stack.enter_context(open_client(scheduler)):
                backend = stack.enter_context(closing(DaskBackend(client, thread_limit)))
        yield backend
