"""Attach to a Dask cluster: connect, wait for a worker, check packages, measure the network."""

import asyncio
import math
import pydoc
import ssl
import timeit
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import dask
import distributed
from dask.utils import format_time, parse_timedelta
from distributed.system import MEMORY_LIMIT

from dist_logreg._utils.messages import format_count, log_warning
from dist_logreg.distributed.dask.calls import run_on_worker, run_on_workers
from dist_logreg.distributed.dask.monitor import ClusterMonitor
from dist_logreg.distributed.local_cluster.cluster import find_local_security
from dist_logreg.distributed.network import Network

CONNECT_TIMEOUT_SECONDS = 5
_TIMEOUT_SETTING, _DEFAULT_TIMEOUT = "dist-logreg.worker-timeout", "5 minutes"
_REQUIRED_PACKAGES = "dask", "distributed", "numpy", "scipy", "numba", "pyarrow"
_PING_COUNT, _PROBE_BYTES = 3, 1 << 21
_MAX_CACHE_ENTRIES = 64
# A function and its argument, for a remote call that imports this package and returns its version.
# The function is in the standard library, and returns None where the package is missing.
_VERSION_CALL = pydoc.locate, "dist_logreg.__version__"

_cluster_cache: dict[Any, Any] = {}


def get_current_client() -> distributed.Client | None:
    """Return the current client, or None inside a task, which should use only its own worker."""
    try:
        return None if _is_in_task() else distributed.Client.current()
    except ValueError:
        return None


@contextmanager
def open_client(address: str | None) -> Iterator[distributed.Client | None]:
    """Yield a temporary client of the scheduler at `address`, or with None the current client."""
    if address is None:
        yield get_current_client()
        return
    # `worker_client` secedes: a task that kept its thread could deadlock the tasks it submits.
    secession = distributed.worker_client() if _is_in_task() else nullcontext()
    with secession, closing(connect_client(address)) as client:
        yield client


def _is_in_task() -> bool:
    try:
        distributed.get_worker()
    except ValueError:
        return False
    return True


def connect_client(address: str) -> distributed.Client:
    """Return a client that is not the default one, or raise `ConnectionError` with the cause."""
    security: Any = find_local_security(address) or distributed.Security()
    is_tls = address.startswith("tls://") or ("://" not in address and security.require_encryption)
    if is_tls and not (security.tls_ca_file and security.tls_client_cert):
        raise ConnectionError(
            f"{address} needs a certificate: set distributed.comm.tls.ca-file, .client.cert and "
            ".client.key in Dask's configuration"
        )
    try:
        return distributed.Client(
            address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False, security=security
        )
    except RuntimeError as error:  # such as tcp:// where the configuration requires encryption
        raise ConnectionError(f"cannot connect to {address}: {error}") from error
    except OSError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLError | FileNotFoundError):
            cause = cause.__cause__ or cause.__context__
        if cause:
            raise ConnectionError(f"TLS connection to {address} failed: {cause}") from error
        hint = "it may have rejected the certificate" if is_tls else "one with TLS needs tls://"
        raise ConnectionError(f"no Dask scheduler responds at {address}; {hint}") from error


def wait_for_first_worker(client: distributed.Client) -> distributed.Future:
    """Submit a task so that an adaptive cluster scales up, and wait for a worker.

    Return the task's future. The cluster keeps the worker for as long as the caller keeps that.
    """
    timeout = parse_timedelta(dask.config.get(_TIMEOUT_SETTING, _DEFAULT_TIMEOUT))
    log_warning(
        f"the cluster has no workers yet; requesting one, and waiting up to {format_time(timeout)}"
    )
    future = client.submit(int, key=f"dist-logreg-needs-a-worker-{uuid.uuid4().hex}")
    try:
        client.wait_for_workers(1, timeout=timeout)
    except TimeoutError:
        future.release()
        raise TimeoutError(
            f"no worker joined the Dask cluster within {format_time(timeout)}. "
            f"To wait longer, set {_TIMEOUT_SETTING} in Dask's configuration"
        ) from None
    return future


def get_or_compute[Result](
    compute: Callable[[distributed.Client, ClusterMonitor], Result],
    client: distributed.Client,
    monitor: ClusterMonitor,
) -> Result:
    """Return `compute(client, monitor)`, cached for as long as the cluster has the same workers."""
    # A restarted worker may keep its address, but not its local directory.
    workers = frozenset(
        (worker, info["local_directory"]) for worker, info in monitor.workers.items()
    )
    if (key := (compute, client.direct_to_workers, workers)) not in _cluster_cache:
        if len(_cluster_cache) >= _MAX_CACHE_ENTRIES:
            _cluster_cache.clear()
        _cluster_cache[key] = compute(client, monitor)
    return _cluster_cache[key]


def check_packages(client: distributed.Client, monitor: ClusterMonitor) -> set[str]:
    """Raise if a process lacks a package or has another dist-logreg; warn of other mismatches.

    Return the names of the packages that every process is now known to have.
    """
    local_versions, remote_versions = _fetch_versions(client, monitor)
    for package in "dist-logreg", *_REQUIRED_PACKAGES:
        local_version, mismatches = local_versions[package], defaultdict(list)
        for process, versions in remote_versions.items():
            if (version := versions.get(package)) != local_version:
                mismatches[version].append(process)
        for version, (process, *others) in mismatches.items():
            if others:
                process += f" and {format_count(len(others), 'more worker')}"
            message = f"{package} is {version or 'missing'} on {process}, but {local_version} here"
            if version is None or package == "dist-logreg":
                raise ImportError(f"{message}. Install the same version everywhere")
            log_warning(message)
    # `_fetch_versions` imported this package, which applies `tls_errors`, except in the nannies.
    if tls_workers := [worker for worker in monitor.workers if worker.startswith("tls://")]:
        monitor.run_monitored(lambda: client.run(_import_in_nanny, workers=tls_workers))
    return {"dist_logreg", *_REQUIRED_PACKAGES}


def _fetch_versions(
    client: distributed.Client, monitor: ClusterMonitor
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the package versions of this process, and of the scheduler and each worker by name."""
    report = monitor.run_monitored(lambda: client.get_versions(packages=_REQUIRED_PACKAGES))
    # Dask reads installation metadata, which a checkout of this package on PYTHONPATH lacks.
    scheduler_version = monitor.run_monitored(lambda: client.run_on_scheduler(*_VERSION_CALL))
    worker_versions = monitor.run_monitored(
        lambda: client.run(*_VERSION_CALL, workers=sorted(monitor.workers))
    )
    remote_versions = {
        "the scheduler": report["scheduler"]["packages"] | {"dist-logreg": scheduler_version}
    } | {
        f"worker {worker}": info["packages"] | {"dist-logreg": worker_versions[worker]}
        for worker, info in report["workers"].items()
        if worker in worker_versions
    }
    local_version = pydoc.locate(_VERSION_CALL[1])
    return report["client"]["packages"] | {"dist-logreg": local_version}, remote_versions


async def _import_in_nanny(dask_worker: distributed.Worker) -> None:
    """Runs on the worker, since a firewall may close the nanny's port to other hosts."""
    nanny_address: Any = dask_worker.nanny  # which Dask annotates as a `Nanny`
    if nanny_address:
        with suppress(OSError):  # a fit does not need the nanny
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
                await run_on_worker(dask_worker.rpc, nanny_address, *_VERSION_CALL)


def measure_network(client: distributed.Client, monitor: ClusterMonitor) -> Network:
    def time_round_trip(workers: list[str], byte_count: int) -> float:
        start_call = partial(run_on_workers, client, workers, len, bytes(byte_count))
        return min(
            timeit.repeat(partial(monitor.run_monitored, start_call), number=1, repeat=_PING_COUNT)
        )

    workers, infos = sorted(monitor.workers), monitor.workers.values()
    latency = time_round_trip(workers, 0)
    hop_latency = time_round_trip(workers[-1:], 0)
    probe_seconds = time_round_trip(workers[-1:], _PROBE_BYTES)
    return Network(
        worker_count=len(workers),
        threads_per_worker=min(info["nthreads"] for info in infos),
        latency=latency,
        hop_latency=hop_latency,
        # Timing noise can make the difference tiny or negative, so it has a lower bound.
        bandwidth=_PROBE_BYTES / max(probe_seconds - hop_latency, probe_seconds / 10),
        worker_memory=min(info["memory_limit"] or math.inf for info in infos),
        coordinator_memory=MEMORY_LIMIT,
    )
