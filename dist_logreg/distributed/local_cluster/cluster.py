"""`local_cluster`, its client, and the TLS credentials that the client needs."""

import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import distributed

from dist_logreg.distributed.local_cluster.process import ClusterProcess, initialize_numba

# A cluster keeps its key and scratch files in a temporary directory that only its user can read.
DIRECTORY_PREFIX, KEY_FILE = "dist-logreg-cluster-", "key.pem"
_WORKER_TIMEOUT_SECONDS, _POLL_SECONDS = 30, 0.05


def build_security(key_path: Path) -> distributed.Security:
    """Use the self-signed certificate in `key_path` as the authority, and for every role."""
    files = {
        f"tls_{role}_{kind}": str(key_path)
        for role in ("client", "scheduler", "worker")
        for kind in ("cert", "key")
    }
    return distributed.Security(require_encryption=True, tls_ca_file=str(key_path), **files)


def find_local_security(address: str) -> distributed.Security | None:
    """Return the credentials of this user's local cluster at `address`, if there is one.

    Any process may have started it: its directory has an empty file named after its port.
    """
    if not (match := re.fullmatch(r"(?:tls://)?(?:127\.0\.0\.1|localhost):(\d+)", address)):
        return None
    user_id = getattr(os, "getuid", int)()
    port_files = [
        path
        for path in Path(tempfile.gettempdir()).glob(f"{DIRECTORY_PREFIX}*/port-{match[1]}")
        if path.parent.lstat().st_uid == user_id
    ]
    newest = max(port_files, key=os.path.getmtime, default=None)
    return build_security(newest.with_name(KEY_FILE)) if newest else None


class LocalClient(distributed.Client):
    """A client of the cluster in `cluster_process`. Closing the client stops the cluster."""

    def __init__(self, cluster_process: ClusterProcess) -> None:
        self._cluster_process = cluster_process
        initialize_numba()  # while the cluster starts
        address, worker_count = cluster_process.wait_until_started()
        super().__init__(address, direct_to_workers=True, security=find_local_security(address))
        try:
            self._require_workers(worker_count)
        except BaseException:
            self.close()
            raise

    @property
    def directory(self) -> Path:
        """The cluster's private directory."""
        return Path(self.security.tls_ca_file).parent

    def _require_workers(self, expected_count: int) -> None:
        """`LocalCluster` returns normally even if a worker has left since it registered."""
        # `wait_for_workers` would not count a worker that is paused for lack of memory.
        deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
        while (worker_count := len(self.nthreads())) < expected_count:
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"the local Dask cluster has only {worker_count} of {expected_count} workers "
                    f"after {_WORKER_TIMEOUT_SECONDS} s"
                )
            time.sleep(_POLL_SECONDS)

    def close(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().close(*arguments, **options)
        finally:
            self._cluster_process.close()


def local_cluster(
    workers: int | None = None,
    threads_per_worker: int | None = None,
    memory_limit: str | int = "auto",
) -> distributed.Client:
    """Start a Dask cluster of worker processes on this machine, and return its client.

    The client becomes the current Dask client, so later fits use the cluster. Close the client,
    or leave its ``with`` block, to stop the cluster. The cluster listens only on 127.0.0.1, uses
    mutual TLS, and exits when the calling process does. A script needs no
    ``if __name__ == "__main__"`` guard.

    Parameters
    ----------
    workers : int, optional
        Number of worker processes. The default is one per core, at least 2 and at most 4.
    threads_per_worker : int, optional
        Number of threads in each worker. The default divides the cores among the workers.
    memory_limit : str or int, default="auto"
        Memory limit of each worker, in bytes or as a string such as ``"4GB"``. ``"auto"`` gives
        each worker a fraction of the machine's memory, in proportion to its threads.

    Returns
    -------
    distributed.Client
        A client that is connected to the cluster, with all workers running.

    Raises
    ------
    ValueError
        If `workers` or `threads_per_worker` is not a positive integer, or `memory_limit` cannot
        be parsed.
    RuntimeError
        If the scheduler or any worker fails to start.

    Examples
    --------
    >>> from dist_logreg import LogisticRegression, local_cluster
    >>> with local_cluster(workers=2):
    ...     model = LogisticRegression(partition="row").fit([[0], [1], [2], [3]], [0, 1, 0, 1])
    >>> model.partition_
    (2, 1)
    """
    for name, count in ("workers", workers), ("threads_per_worker", threads_per_worker):
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise ValueError(f"`{name}` must be a positive integer; got {count!r}")
    # Raise for an invalid `memory_limit` here, and not in the cluster process.
    distributed.worker_memory.parse_memory_limit(memory_limit, 1, logger=distributed.worker.logger)
    cluster_process = ClusterProcess(workers, threads_per_worker, memory_limit)
    try:
        return LocalClient(cluster_process)
    except BaseException:
        cluster_process.close()
        raise
