"""Start a TLS cluster through the shell scripts in cluster/, as on separate hosts."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CLUSTER_DIRECTORY = Path(__file__).resolve().parents[2] / "cluster"
_LOOPBACK, _START_TIMEOUT = "127.0.0.1", 60


@dataclass(frozen=True)
class Cluster:
    address: str
    scheduler_pid: int
    client_prefix: list[Any]  # prepend to a client's command to give it the TLS certificate


@contextmanager
def run_process_group(*command: Any, **options: Any) -> Iterator[subprocess.Popen]:
    """Run `command` in a new process group, and kill the whole group on exit."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = os.environ | {"PATH": path}
    process = subprocess.Popen(command, env=environment, start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def start_tls_cluster(
    directory: Path,
    worker_prefixes: Sequence[Sequence[str]],
    scheduler_prefix: Sequence[str] = (),
    host: str = _LOOPBACK,
    worker_options: Sequence[str] = (),
) -> Iterator[Cluster]:
    """Start a scheduler, and one worker for each of `worker_prefixes`.

    A prefix is prepended to the command of its process, e.g. to enter a network namespace.
    """
    certificates = directory / "certificates"
    scheduler_file = directory / "scheduler.json"
    log_path = directory / "log"
    subprocess.run(
        [CLUSTER_DIRECTORY / "make-certificates.sh", certificates],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    with ExitStack() as stack:
        log_file = stack.enter_context(log_path.open("w"))

        def start_process(prefix: Sequence[str], role: str, *arguments: Any) -> subprocess.Popen:
            command = (
                *prefix,
                CLUSTER_DIRECTORY / f"start-{role}.sh",
                certificates / role,
                *arguments,
            )
            return stack.enter_context(run_process_group(*command, stderr=log_file))

        def wait_until(is_ready: Any) -> None:
            deadline = time.monotonic() + _START_TIMEOUT + 5 * len(worker_prefixes)
            while not is_ready():
                if time.monotonic() > deadline or any(p.poll() is not None for p in processes):
                    raise RuntimeError(f"the cluster did not start:\n{log_path.read_text()}")
                time.sleep(0.05)

        port_options = "--port", "0", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"
        processes = [
            start_process(
                scheduler_prefix,
                "scheduler",
                host,
                *port_options,
                "--scheduler-file",
                scheduler_file,
            )
        ]
        wait_until(
            lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}")
        )
        address = json.loads(scheduler_file.read_text())["address"]
        options = "--nthreads", "1", "--local-directory", directory, *worker_options
        options += ("--host", host) * (host == _LOOPBACK)  # the default is every interface
        processes += [
            start_process(prefix, "worker", address, *options) for prefix in worker_prefixes
        ]
        wait_until(
            lambda: log_path.read_text().count("Starting worker compute") >= len(worker_prefixes)
        )
        yield Cluster(
            address, processes[0].pid, [CLUSTER_DIRECTORY / "with-tls.sh", certificates / "client"]
        )
