"""The main function of the cluster process, which hosts the scheduler and the nannies.

It prints the scheduler's address and the worker count, and runs until its standard input closes.
"""

import gc
import logging
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import dask
from dask.system import CPU_COUNT
from distributed import LocalCluster, Scheduler, Security

from dist_logreg.distributed.local_cluster.cluster import DIRECTORY_PREFIX, KEY_FILE, build_security
from dist_logreg.distributed.local_cluster.process import get_default_worker_count

_DASK_CONFIG = {
    # TLS does not cover the HTTP servers, so they serve nothing.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Dask restarts a worker with no heartbeat for this long, and checks at the same interval.
    "distributed.scheduler.worker-ttl": "25s",
    # This long after a loss, Dask removes the worker permanently if it is down again just then.
    "distributed.deploy.lost-worker-timeout": "365d",
    # These feed only the dashboard, and would use 3% of a core in each idle worker. Spilling,
    # pausing and the nannies measure the memory themselves.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "2s",
    "distributed.admin.tick.cycle": "10s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}
# Dask's 0.5 s would make heartbeats most of the scheduler's work during a fit. A dead worker is
# detected by its closed connection, so this interval delays nothing.
_HEARTBEAT_SECONDS = 3


def dask_teardown(server: object = None) -> None:
    """Silence the errors of connections that close at shutdown. Dask calls this preload hook."""
    logging.disable(logging.ERROR)
    gc.freeze()  # the final garbage collection would dominate the exit time


def _set_heartbeat_interval(scheduler: Scheduler) -> None:
    """Dask has no setting for it: each worker uses the interval in the scheduler's response."""

    def handle_heartbeat(**message: Any) -> dict[str, Any]:
        return scheduler.heartbeat_worker(**message) | {"heartbeat-interval": _HEARTBEAT_SECONDS}

    scheduler.handlers["heartbeat_worker"] = handle_heartbeat


def _write_credentials(path: Path) -> Path:
    security: Any = Security.temporary()
    path.write_text(security.tls_client_key + security.tls_client_cert)
    return path


def run_cluster(caller_pipe: TextIO) -> None:
    """Run the cluster that `ClusterProcess` describes in `sys.argv`; 0 means the default."""
    worker_count = int(sys.argv[1]) or get_default_worker_count()
    threads_per_worker = int(sys.argv[2]) or max(1, CPU_COUNT // worker_count)
    # Batch systems signal every process of a job. Unwinding removes the key and the spilled data.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    with (
        tempfile.TemporaryDirectory(prefix=DIRECTORY_PREFIX) as directory,
        dask.config.set(_DASK_CONFIG),
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=threads_per_worker,
            memory_limit=sys.argv[3],
            host="127.0.0.1",
            protocol="tls://",
            security=build_security(_write_credentials(Path(directory, KEY_FILE))),
            local_directory=directory,
            silence_logs=logging.ERROR,
            preload=[__name__],
            scheduler_kwargs={"dashboard": False},
            # Without these, the scheduler's and workers' HTTP servers listen on every interface.
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
    ):
        # The scheduler logs errors for a lost worker's data, which a fit reloads with a warning.
        logging.getLogger("distributed.scheduler").setLevel(logging.CRITICAL)
        _set_heartbeat_interval(cluster.scheduler)
        Path(directory, f"port-{cluster.scheduler.port}").touch()
        with suppress(BrokenPipeError), caller_pipe:  # the caller may have been killed meanwhile
            print(cluster.scheduler_address, worker_count, file=caller_pipe)
        sys.stdin.read()
        dask_teardown()
