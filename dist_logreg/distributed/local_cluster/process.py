"""Start and stop the subprocess that hosts a local cluster.

Dask's own classes cannot replace this process. `LocalCluster` in the caller would import the
caller's script again in each worker, unless the script had a `__main__` guard. `SubprocessCluster`
has no fork server, does not run on Windows, and leaves orphans if the caller is killed. This
process exits when its standard input closes, so it never outlives the caller.

This module has only light imports, so that the cluster starts while the caller imports the rest.
"""

import gc
import os
import subprocess
import sys
import tempfile
from importlib import import_module

_STOP_TIMEOUT_SECONDS = 15

# Dask makes glibc return freed memory immediately, so each large message causes new page faults,
# and an 8 MB round takes twice as long.
_ALLOCATOR_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # so that NumPy can reuse what Arrow has freed
}
# A nanny sets these for its worker, but the fork server loads its libraries before any nanny runs.
_NANNY_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "6640",
}
_MAX_SOCKET_DIRECTORY_LENGTH = 70  # the fork server's Unix socket has a limited path length
# Together, these modules import every module whose functions run on a worker.
_TASK_MODULES = (
    "distributed.local_cluster.host",
    "distributed.dask.backend",
    "evaluation.inputs",
    "fitting.prediction",
    "tabular.training",
)


class ClusterProcess:
    """A cluster that starts in the background. The parameters are those of `local_cluster`."""

    def __init__(
        self,
        workers: int | None,
        threads_per_worker: int | None = None,
        memory_limit: str | int = "auto",
    ) -> None:
        # Workers must be able to import the same modules as the caller.
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        arguments = map(str, (workers or 0, threads_per_worker or 0, memory_limit))
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-c",
                f"from {__name__} import run_host; run_host()",
                *arguments,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={
                **_ALLOCATOR_ENVIRONMENT,
                **_NANNY_ENVIRONMENT,
                **os.environ,
                "PYTHONPATH": python_path,
            },
            start_new_session=True,  # Ctrl-C must interrupt the caller, but not stop the cluster
        )

    def wait_until_started(self) -> tuple[str, int]:
        """Return the scheduler's address and the expected worker count. Call once."""
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("the local Dask cluster did not start; its error is shown above")
        address, worker_count = line.split()
        return address, int(worker_count)

    def close(self) -> None:
        """Close the standard input of the process, and wait until it has exited."""
        try:
            self._process.communicate(timeout=_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()  # workers exit when their parent does
            self._process.communicate()


def get_default_worker_count() -> int:
    from dask.system import CPU_COUNT

    return min(max(CPU_COUNT, 2), 4)


def import_task_modules() -> None:
    """Import `_TASK_MODULES`. Their objects are permanent, so garbage collection skips them."""
    gc.disable()
    try:
        for name in _TASK_MODULES:
            import_module(f"dist_logreg.{name}")
    finally:
        gc.freeze()
        gc.enable()


def initialize_numba() -> None:
    """Initialize numba by loading one kernel, which takes about 0.3 s."""
    import numpy as np

    from dist_logreg.linalg.block_matrix import BlockMatrix

    BlockMatrix([[np.ones((2, 2))]]).matvec(np.ones((3, 1)))


def run_host() -> None:
    """The entry point of the cluster process.

    On Linux, workers are forked from a fork server. They share its imports, and a lost worker is
    replaced immediately.
    """
    # Standard output is the pipe to the caller, which reads only one line. Redirect it before the
    # fork server inherits it, so that what tasks print goes to standard error.
    caller_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if sys.platform == "linux" and len(tempfile.gettempdir()) < _MAX_SOCKET_DIRECTORY_LENGTH:
        from multiprocessing import forkserver

        os.environ["DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD"] = "forkserver"
        forkserver.set_forkserver_preload([f"{__package__}.preload"])
        forkserver.ensure_running()
    import_task_modules()  # the scheduler unpickles tasks too
    from dist_logreg.distributed.local_cluster.host import run_cluster

    run_cluster(caller_pipe)
